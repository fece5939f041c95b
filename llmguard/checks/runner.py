"""Run the checks that apply to a reply on each of its choices."""

from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from llmguard.checks.base import CheckContext, select_worst_results
from llmguard.checks.builtin import FORMAT_CHECKS, MAX_CHARACTERS, SAFETY_CHECKS, TOO_LONG_REASON, ChoiceKind
from llmguard.checks.custom import DEFAULT_REGISTRY, CheckRegistry
from llmguard.providers import ModelRequest
from llmguard.records import CheckResult, Choice, Reply, Scope
from llmguard.settings import Settings
from llmguard.text.normalization import NormalizedText

__all__ = ["MAX_CHARACTERS", "check_choices", "check_format", "check_safety"]

_FORMAT_CHECKS_BY_KIND = {
    kind: [check.run for check in FORMAT_CHECKS if kind in check.choice_kinds] for kind in get_args(ChoiceKind)
}


def check_format(
    request: ModelRequest, reply: Reply, scope: Scope, settings: Settings, registry: CheckRegistry = DEFAULT_REGISTRY
) -> list[CheckResult]:
    """Run the format checks, and then the custom checks of `registry` and of the workflow."""

    def check_choice(context: CheckContext) -> list[CheckResult]:
        kind = _classify_choice(context.choice)
        results: list[CheckResult] = []
        for run_check in _FORMAT_CHECKS_BY_KIND[kind]:
            results += run_check(context)
        return results if kind == "no_text" else results + registry.run_checks(context)

    return check_choices(check_choice, request, reply, scope, settings)


def check_safety(request: ModelRequest, reply: Reply, scope: Scope, settings: Settings) -> list[CheckResult]:
    return check_choices(_check_choice_safety, request, reply, scope, settings)


def check_choices(
    check_choice: Callable[[CheckContext], list[CheckResult]],
    request: ModelRequest,
    reply: Reply,
    scope: Scope,
    settings: Settings,
) -> list[CheckResult]:
    """Return each check's worst result over the choices of `reply`, without those in `skip_checks`."""
    if reply.pending:
        return []
    workflow = settings.get_workflow(scope.workflow)
    choices = reply.choices or (Choice(),)
    if len(choices) == 1:
        results = check_choice(CheckContext(request, choices[0], scope, settings, workflow))
    else:
        results = select_worst_results(
            replace(result, reason=f"choice {index}: {result.reason}") if result.reason else result
            for index, choice in enumerate(choices)
            for result in check_choice(CheckContext(request, choice, scope, settings, workflow))
        )
    if reply.hosted_tools:
        results = [_downgrade_absence(result) for result in results]
    if workflow.skip_checks:
        return [result for result in results if result.name not in workflow.skip_checks]
    return results


def _classify_choice(choice: Choice) -> ChoiceKind:
    if choice.tool_calls:
        return "tool_calls"
    if choice.refusal or choice.finish_reason == "content_filter" or (choice.other_output and not choice.answer):
        return "no_text"
    return "answer"


def _check_choice_safety(context: CheckContext) -> list[CheckResult]:
    """Run the safety checks on all the text that the application receives, including reasoning and tool input."""
    choice = context.choice
    text = choice.text or choice.answer
    if choice.tool_calls or choice.refusal or choice.other_text:
        arguments = (call.arguments for call in choice.tool_calls)
        text = "\n;".join(filter(None, [text, choice.refusal, choice.other_text, *arguments]))
    if not text:
        return []
    checks = [check for check in SAFETY_CHECKS if check.applies is None or check.applies(context)]
    if len(text) > MAX_CHARACTERS:
        return [CheckResult(check.name, "error", TOO_LONG_REASON) for check in checks]
    normalized = NormalizedText(text)
    return [check.run(normalized, context) for check in checks]


def _downgrade_absence(result: CheckResult) -> CheckResult:
    """The results of hosted tools are not visible, so a value that is absent from the request proves nothing."""
    if result.name not in ("pii", "tool_argument_source") or result.outcome != "fail":
        return result
    return CheckResult(result.name, "error", f"{result.reason}, but may come from a tool that the provider ran")
