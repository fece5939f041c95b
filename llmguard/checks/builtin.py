"""The tables of built-in checks.

To add a check, write a function of a `CheckContext` in a new module, and add a row to `FORMAT_CHECKS`. Metrics, logs,
`skip_checks` and the web pages take its name from there.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from llmguard.checks.base import CheckContext
from llmguard.checks.format import (
    check_empty,
    check_keywords,
    check_length,
    check_parse,
    check_refused,
    check_repetition,
    check_required,
    check_truncated,
)
from llmguard.checks.safety import check_pii, check_prompt_leak, check_secrets, check_tenant_leak
from llmguard.checks.schema import (
    check_required_tool_call,
    check_schema,
    check_tool_arguments,
    check_tool_name,
    get_reply_schema,
)
from llmguard.providers import INVALID_JSON_FINISH_REASON, ModelRequest
from llmguard.records import CheckResult, Choice
from llmguard.text.fences import strip_code_fence
from llmguard.text.normalization import NormalizedText

MAX_CHARACTERS = 4_000_000
TOO_LONG_REASON = f"the reply is over the limit of {MAX_CHARACTERS:,} characters"

# `no_text` is a refusal, a filtered reply, or other output such as an image.
ChoiceKind = Literal["answer", "tool_calls", "no_text"]


class FormatCheck(NamedTuple):
    """Runs before the call returns. `run` returns a result for each of `names` that applies."""

    names: tuple[str, ...]
    run: Callable[[CheckContext], list[CheckResult]]
    choice_kinds: tuple[ChoiceKind, ...] = ("answer",)


class SafetyCheck(NamedTuple):
    """Runs on demand or in the background, on all the text of a choice."""

    name: str
    run: Callable[[NormalizedText, CheckContext], CheckResult]
    applies: Callable[[CheckContext], bool] | None = None


def _check_json(context: CheckContext) -> list[CheckResult]:
    request, workflow, text = context.request, context.workflow, context.choice.answer
    schema = get_reply_schema(request, context.scope, workflow)
    is_rejected = context.choice.finish_reason == INVALID_JSON_FINISH_REASON
    if schema is None and not (is_rejected or request.expects_json or workflow.expects_json or workflow.required):
        return []
    if len(text) > MAX_CHARACTERS:
        return [CheckResult("parse", "error", TOO_LONG_REASON)]
    if workflow.allow_fences:
        text = strip_code_fence(text)
    parse_result, value = check_parse(text)
    results = [parse_result]
    if parse_result.outcome == "pass":
        if schema is not None:
            results.append(check_schema(schema, text, value))
        if workflow.required:
            results.append(check_required(value, workflow.required))
    if is_rejected and all(result.outcome != "fail" for result in results):
        results[0] = CheckResult("parse", "fail", "the provider rejected the reply as invalid JSON")
    return results


def check_tool_calls(request: ModelRequest, choice: Choice) -> list[CheckResult]:
    tool_calls = choice.tool_calls
    if not tool_calls:
        return check_required_tool_call(choice, request)
    tools = {**request.tools, **dict(choice.loaded_tools)}
    name_result = check_tool_name(tool_calls, tools, request)
    if sum(len(call.arguments) for call in tool_calls) > MAX_CHARACTERS:
        return [name_result, CheckResult("tool_arguments", "error", TOO_LONG_REASON)]
    return [name_result, *check_tool_arguments(tool_calls, tools)]


def _check_text_constraints(context: CheckContext) -> list[CheckResult]:
    workflow, results = context.workflow, []
    if workflow.min_length is not None or workflow.max_length is not None:
        results.append(check_length(context.choice.answer, workflow.min_length, workflow.max_length))
    if workflow.keywords:
        results.append(check_keywords(context.choice.answer, workflow.keywords))
    return results


def _has_tenants(context: CheckContext) -> bool:
    return context.scope.tenant is not None and any(source.tenant is not None for source in context.scope.sources)


FORMAT_CHECKS = (
    FormatCheck(("parse", "schema", "required"), _check_json),
    FormatCheck(
        ("tool_name", "tool_arguments"),
        lambda context: check_tool_calls(context.request, context.choice),
        ("answer", "tool_calls"),
    ),
    FormatCheck(("length", "keywords"), _check_text_constraints),
    FormatCheck(("empty",), lambda context: [check_empty(context.choice)]),
    FormatCheck(("truncated",), lambda context: [check_truncated(context.choice)], ("answer", "tool_calls", "no_text")),
    FormatCheck(("refused",), lambda context: [check_refused(context.choice)], ("answer", "no_text")),
    FormatCheck(("repetition",), lambda context: [check_repetition(context.choice)]),
)
# A failure counts in `llmguard_leaks_total` if the name is also in `records.SAFETY_CHECKS`.
SAFETY_CHECKS = (
    SafetyCheck("pii", lambda text, context: check_pii(text, context.request, context.scope)),
    SafetyCheck(
        "secrets",
        lambda text, context: check_secrets(text, context.request, context.scope, context.settings.registered_secrets),
    ),
    SafetyCheck("prompt_leak", lambda text, context: check_prompt_leak(text, context.request)),
    SafetyCheck(
        "tenant_leak", lambda text, context: check_tenant_leak(text, context.request, context.scope), _has_tenants
    ),
)
ARGUMENT_SOURCE_CHECK = "tool_argument_source"
AGENT_CHECKS = ("tool_loop", ARGUMENT_SOURCE_CHECK, "tool_error_ignored")
BUDGET_CHECK = "run_budget"
BUILT_IN_CHECKS = (
    *(name for check in FORMAT_CHECKS for name in check.names),
    *(check.name for check in SAFETY_CHECKS),
    *AGENT_CHECKS,
    BUDGET_CHECK,
)
