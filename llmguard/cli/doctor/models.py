"""Check the judge, the grounding model, the scoring coverage and the prices of the models in use."""

import os
from collections.abc import Iterator
from contextlib import closing
from urllib.parse import urlsplit

from llmguard import pricing
from llmguard.cli.doctor.diagnostics import (
    Diagnostic,
    Status,
    format_count,
    format_names,
    make_ok,
    make_problem,
    make_warning,
)
from llmguard.cli.doctor.storage import TrafficSummary
from llmguard.errors import JudgeError, SettingsError
from llmguard.grounding import Detector
from llmguard.judge import Judge, get_model_warnings
from llmguard.records import Usage
from llmguard.review.coverage import CPU_LIMIT_REASON, ScoringCoverage
from llmguard.settings import JudgeSettings, Settings

_PING_TIMEOUT_SECONDS = 30
_HOSTS_REQUIRING_KEY = ("api.openai.com", ".openai.azure.com", "api.anthropic.com", ".googleapis.com")


def check_judge(settings: Settings, traffic: TrafficSummary) -> Iterator[Diagnostic]:
    judge = settings.judge
    if judge is None:
        yield make_ok("judge", "not configured, so answers are checked against their sources locally")
        return
    yield from _ping_judge(judge, settings)
    for warning in get_model_warnings(judge, [*traffic.models, *traffic.served_models]):
        yield make_warning("judge", warning)


def check_detector(settings: Settings) -> Iterator[Diagnostic]:
    try:
        detector = Detector(settings.grounding)
        for name in detector.model_names:
            detector.load_classifier(name)
        yield make_ok("grounding", f"the detector {detector.version} loads")
    except SettingsError as error:
        yield make_problem("grounding", str(error))


def check_scoring_coverage(coverage: ScoringCoverage | None) -> Iterator[Diagnostic]:
    """Yield the unscored share, then each reason with its fix. All are warnings if most answers are unscored."""
    if coverage is None:
        return
    rate = coverage.unscored_rate
    status: Status = "warning" if coverage.is_mostly_unscored else "ok"
    summary = f"{coverage.unscored_count:,} of {format_count(rate.n, 'sampled answer')} unscored in the last day"
    yield Diagnostic("scoring", status, f"{summary} ({rate.value:.0%})")
    for group in coverage.groups:
        message = f"{group.answer_count:,} unscored ({group.answer_count / rate.n:.0%}): {group.description}"
        if group.reason == CPU_LIMIT_REASON:
            message += f", which allows {coverage.scoring_share:.1%} of the scorable answers"
        yield Diagnostic("scoring", status, message, group.fix)


def check_prices(traffic: TrafficSummary, settings: Settings) -> Iterator[Diagnostic]:
    unpriced_counts = {name: count for name, count in traffic.without_price.items() if not _has_price(name, settings)}
    for name, count in unpriced_counts.items():
        yield make_warning(
            "prices",
            f"{name} has no known price, so the cost excludes {format_count(count, 'call')}",
            _format_price_fix(name),
        )
    if traffic.without_usage:
        calls = format_count(traffic.without_usage.total(), "call")
        message = f"{calls} of {format_names(traffic.without_usage)} had no usage"
        yield make_warning("prices", message, 'for a stream, pass stream_options={"include_usage": True}')
    if priced_models := traffic.models.keys() - unpriced_counts.keys() - traffic.without_usage.keys():
        yield make_ok("prices", f"every call of {format_names(priced_models)} is priced")


def _ping_judge(judge: JudgeSettings, settings: Settings) -> Iterator[Diagnostic]:
    """Send one request. Its response also determines the price, which depends on the host and the served model."""
    variable, host = judge.key_variable, urlsplit(judge.base_url).hostname or ""
    has_key = bool(os.environ.get(variable, "").strip())
    if not has_key and host.endswith(_HOSTS_REQUIRING_KEY):
        yield make_problem("judge", f"{host} requires an API key", f"set {variable or 'judge.api_key_env'}")
        return
    overrides = {"max_retries": 0, "timeout_seconds": min(judge.timeout_seconds, _PING_TIMEOUT_SECONDS)}
    try:
        with closing(Judge(judge.model_copy(update=overrides), prices=settings.prices)) as client:
            client.ping()
    except JudgeError as error:
        is_invalid = error.outcome == "invalid"
        fix = "choose a judge that supports JSON output" if is_invalid else "check the [judge] settings and the server"
        yield make_problem("judge", f"{judge.model} at {host}: {error}", fix)
        return
    credential = f"the key in {variable}" if has_key else "no key"
    yield make_ok("judge", f"{judge.model} at {host} responds, with {credential}")
    if not client.budget.has_price:
        message = f"{judge.model} has no known price, so only daily_calls and daily_tokens cap it"
        yield make_warning("judge", message, _format_price_fix(judge.model))


def _has_price(model: str, settings: Settings) -> bool:
    return pricing.compute_cost(model, Usage(1, 1), settings.prices) is not None


def _format_price_fix(model: str) -> str:
    return f'add [prices."{model}"] with `input` and `output` in dollars per million tokens (0 if it is free)'
