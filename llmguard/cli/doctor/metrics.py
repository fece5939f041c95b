"""Check the multiprocess metrics configuration and the health counters of a running application."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from llmguard.cli.doctor.diagnostics import (
    Diagnostic,
    find_unwritable_ancestor,
    format_count,
    format_names,
    make_ok,
    make_problem,
    make_warning,
)
from llmguard.telemetry import catalog
from llmguard.telemetry.prometheus import MULTIPROCESS_HINT

_SCRAPE_TIMEOUT_SECONDS = 10
_MAX_SCRAPE_BYTES = 64 << 20
_MULTIPROC_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SERVE_METRICS_FIX = "call llmguard.serve_metrics() in the app, and pass its /metrics URL"


def check_metrics(url: str | None, directory: str | None) -> Iterator[Diagnostic]:
    yield _check_multiproc_directory(directory)
    if url:
        yield from _check_metrics_url(url)


def _check_multiproc_directory(directory: str | None) -> Diagnostic:
    if directory:
        if find_unwritable_ancestor(Path(directory)) is None:  # The application creates a missing one.
            return make_ok("metrics", f"multiprocess mode uses {directory}; empty it before each start")
        return make_problem(
            "metrics",
            f"{_MULTIPROC_VARIABLE} is {directory}, which is not a writable directory",
            "set it to a directory that the application can write to",
        )
    worker_count = os.environ.get("WEB_CONCURRENCY", "")
    if worker_count.isdecimal() and int(worker_count) > 1:
        message = f"WEB_CONCURRENCY is {worker_count}, so a scrape would return only one worker's metrics"
        return make_problem("metrics", message, f"set {_MULTIPROC_VARIABLE} to an empty directory")
    return make_ok("metrics", f"single-process mode; an app with several workers requires {_MULTIPROC_VARIABLE}")


def _check_metrics_url(url: str) -> Iterator[Diagnostic]:
    # Messages omit the URL, which may contain a password.
    try:
        totals = _sum_counters(_fetch_metrics(url))
    except httpx.HTTPStatusError as error:
        yield make_problem("metrics", f"--metrics-url returned HTTP {error.response.status_code}", _SERVE_METRICS_FIX)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        yield make_problem("metrics", f"--metrics-url is unreachable ({type(error).__name__})", _SERVE_METRICS_FIX)
    except ValueError as error:
        yield make_problem("metrics", f"--metrics-url returned no metrics: {error}", _SERVE_METRICS_FIX)
    else:
        yield from _check_health_counters(totals)


def _fetch_metrics(url: str) -> str:
    body = bytearray()
    address = url if "://" in url else f"http://{url}"
    with httpx.stream("GET", address, timeout=_SCRAPE_TIMEOUT_SECONDS, follow_redirects=True) as response:
        for chunk in response.raise_for_status().iter_bytes():
            body += chunk
            if len(body) > _MAX_SCRAPE_BYTES:
                raise ValueError(f"the response exceeds {_MAX_SCRAPE_BYTES >> 20} MB")
    return body.decode(errors="replace")


def _sum_counters(exposition: str) -> dict[str, Counter[str]]:
    """Return the total of each llmguard counter, grouped by its `reason` or `part` label."""
    llmguard_lines = "\n".join(line for line in exposition.splitlines() if line.startswith("llmguard_"))
    if not llmguard_lines:
        raise ValueError("the response has no llmguard_* series")
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for family in text_string_to_metric_families(llmguard_lines):
        for name, labels, value, *_ in family.samples:
            if name.endswith("_total") and value:
                totals[name][labels.get("reason") or labels.get("part", "")] += round(value)
    return totals


def _check_health_counters(totals: dict[str, Counter[str]]) -> Iterator[Diagnostic]:
    yield make_ok(
        "metrics",
        f"--metrics-url is reachable and has counted {format_count(totals[catalog.CALLS.name].total(), 'call')}",
    )
    error_counts = totals[catalog.INTERNAL_ERRORS.name]
    if error_counts.pop("multiprocess", 0):
        message = (
            f"the app set {_MULTIPROC_VARIABLE} after importing prometheus_client, or cannot write to that directory, "
            "so a scrape returns only one process's metrics"
        )
        yield make_problem("metrics", message, MULTIPROCESS_HINT)
    if push_count := error_counts.pop("push", 0):
        message = f"{format_count(push_count, 'Pushgateway request')} failed"
        yield make_warning("metrics", message, "check `push_gateway`; the app's log has the error")
    for metric, description in ((catalog.DROPPED, "dropped records"), (catalog.INTERNAL_ERRORS, "internal errors")):
        if causes := [f"{cause} ({count:,})" for cause, count in totals[metric.name].items()]:
            fix = "the app's log has an llmguard_warning event for each cause"
            yield make_warning("metrics", f"llmguard has {description}: {format_names(causes)}", fix)
