"""Check the settings, and the workflow and check names that they refer to."""

import difflib
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

from llmguard.checks import BUILT_IN_CHECKS, DEFAULT_REGISTRY
from llmguard.cli.doctor.diagnostics import Diagnostic, format_count, format_names, make_ok, make_problem, make_warning
from llmguard.cli.doctor.storage import TrafficSummary
from llmguard.pipeline.calls import CONTENT_CHECK
from llmguard.settings import Settings, get_config_path
from llmguard.telemetry.metrics import OTHER

_CONTENT_CAPTURE_FIX = (
    "in the application, set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY (`true` for releases with "
    "per-message log records, and export logs too), TRACELOOP_TRACE_CONTENT=true for OpenLLMetry, "
    "OPENINFERENCE_HIDE_INPUTS=false and OPENINFERENCE_HIDE_OUTPUTS=false for OpenInference, include_content=True for "
    "Pydantic AI, or recordInputs and recordOutputs for the Vercel AI SDK; and unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"
)


def describe_settings_sources() -> str:
    path = get_config_path()
    variables = [name for name, value in os.environ.items() if value and _is_setting(name)]
    file_description = str(path.absolute()) if path.exists() else f"the defaults ({path.absolute()} does not exist)"
    return f"{file_description}, overridden by {format_names(variables)}" if variables else file_description


def check_settings(settings: Settings, traffic: TrafficSummary) -> Iterator[Diagnostic]:
    yield make_ok("settings", f"from {describe_settings_sources()}")
    if not settings.enabled:
        yield make_warning("settings", "llmguard is disabled", "remove `enabled = false`, or unset LLMGUARD_ENABLED")
    yield from _check_workflows(settings, traffic)
    yield from _check_configured_checks(settings, traffic)


def _is_setting(variable: str) -> bool:
    prefix, _, key = variable.partition("_")
    return prefix == "LLMGUARD" and key.partition("__")[0].lower() in Settings.model_fields


def _check_workflows(settings: Settings, traffic: TrafficSummary) -> Iterator[Diagnostic]:
    configured = [f"{name} ({settings.get_sample_rate(name) * 100:g}% sampled)" for name in settings.workflows]
    yield make_ok(
        "workflows", format_names(configured) or f"none configured; {settings.sample_rate * 100:g}% are sampled"
    )
    unconfigured = [name for name in traffic.workflows if name not in settings.workflows]
    for name in settings.workflows:
        if name not in traffic.workflows and (similar_names := difflib.get_close_matches(name, unconfigured, 1, 0.85)):
            message = f"{name} has settings but no calls, and {similar_names[0]} has calls but no settings"
            yield make_warning("workflows", message, "use the same name in the settings and in watch()")
    if overflow_count := traffic.models[OTHER]:
        message = (
            f"{format_count(overflow_count, 'call')} in the last day exceeded the label limit and are labeled `{OTHER}`"
        )
        yield make_warning(
            "workflows", message, "keep ids out of workflow and template names, or raise limits.label_sets"
        )


def _check_configured_checks(settings: Settings, traffic: TrafficSummary) -> Iterator[Diagnostic]:
    workflows = settings.workflows.values()
    references = dict.fromkeys(reference for workflow in workflows for reference in workflow.checks)
    for reference in references:
        yield _check_custom_check_import(reference)
    for name in dict.fromkeys(name for workflow in workflows for name in workflow.skip_checks):
        if name not in BUILT_IN_CHECKS and (similar_names := difflib.get_close_matches(name, BUILT_IN_CHECKS, 1, 0.8)):
            yield make_warning(
                "checks", f"skip_checks contains {name}, which is not built in", f"did you mean {similar_names[0]}?"
            )
    for name, count in traffic.check_errors.most_common():
        message = f"{name} could not run on {format_count(count, 'call')} in the last day"
        fix = "see the call's page in `llmguard ui` for the reason"
        if name == CONTENT_CHECK:
            message = f"{format_count(count, 'ingested call')} in the last day had missing or truncated content"
            fix = _CONTENT_CAPTURE_FIX
        yield make_warning("checks", message, fix)


def _check_custom_check_import(reference: str) -> Diagnostic:
    if ":" not in reference:
        return make_ok("checks", f"{reference} is registered by the application and cannot be verified here")
    sys.path.append(os.getcwd())  # Match the import path of an application started in this directory.
    try:
        with redirect_stdout(sys.stderr):
            reason = DEFAULT_REGISTRY.get_resolution_error(reference)
    except SystemExit:
        reason = f"importing {reference} raises SystemExit"
    finally:
        sys.path.pop()
    if reason:
        return make_problem("checks", reason, "correct its name in `checks`, or make its module importable")
    return make_ok("checks", f"{reference} imports")
