"""Runs the agent checks on the reply to a request, or on each reply of a recorded conversation."""

from collections.abc import Iterator, Sequence

from llmguard.checks.agent.argument_sources import ArgumentSourceChecker
from llmguard.checks.agent.claims import parse_answer
from llmguard.checks.agent.history import Step, StepMatcher
from llmguard.checks.agent.ignored_errors import IgnoredErrorDetector, extract_answer
from llmguard.checks.agent.loops import LoopDetector, may_continue_loop
from llmguard.checks.base import get_pass_result
from llmguard.checks.builtin import ARGUMENT_SOURCE_CHECK
from llmguard.providers import ModelRequest
from llmguard.providers.base import RETRY_OPENING
from llmguard.records import CheckResult, Message, Source, ToolCall, ToolResult
from llmguard.text.field_names import get_declared_names

UNKNOWN_TOOL = "unknown"


def check_reply(request: ModelRequest, reply: Message, sources: Sequence[Source]) -> list[CheckResult]:
    """Check `reply` against the history in `request`. The history is replayed only if the reply can show a defect."""
    messages, results = request.prompt.messages, []
    # A retry replaces the failed reply, so repeating its defect must fail again.
    while len(messages) > 1 and messages[-1].role == "user" and messages[-1].text.startswith(RETRY_OPENING):
        messages = messages[:-2]
    if reply.tool_calls:
        loop_reason = None
        if may_continue_loop(messages, reply.tool_calls):
            *_, loop_reason = map(LoopDetector(request.prompt.partial).add_message, (*messages, reply))
        checker = ArgumentSourceChecker(request, sources)
        for message in messages:
            checker.add_message(message)
        results += [_build_loop_result(loop_reason), *_check_arguments(checker, reply.tool_calls, request)]
    if request.has_tool_results and (answer := extract_answer(reply)):
        failed_step = None
        is_first_answer = not reply.tool_calls and any(message.role == "tool" for message in messages[-2:])
        if is_first_answer or parse_answer(answer)[0]:
            *_, failed_step = map(IgnoredErrorDetector().add_message, (*messages, reply))
        results.append(_build_ignored_error_result(failed_step, request))
    return results


def iter_turn_results(conversation: ModelRequest, sources: Sequence[Source]) -> Iterator[tuple[int, list[CheckResult]]]:
    """Yield the index of each assistant message, with the results that `check_reply` gives for it, in one pass."""
    loop_detector, error_detector = LoopDetector(conversation.prompt.partial), IgnoredErrorDetector()
    checker, has_tool_results = ArgumentSourceChecker(conversation, sources), False
    for index, message in enumerate(conversation.prompt.messages):
        loop_reason, failed_step = loop_detector.add_message(message), error_detector.add_message(message)
        if message.role == "assistant":
            results = []
            if message.tool_calls:
                results += [
                    _build_loop_result(loop_reason),
                    *_check_arguments(checker, message.tool_calls, conversation),
                ]
            if has_tool_results and extract_answer(message):
                results.append(_build_ignored_error_result(failed_step, conversation))
            yield index, results
        checker.add_message(message)
        has_tool_results = has_tool_results or message.role == "tool"


def list_new_results(messages: Sequence[Message]) -> list[ToolResult]:
    """Return the outcomes of the tool results that follow the last assistant message."""
    start = len(messages)
    while start and messages[start - 1].role != "assistant":
        start -= 1
    first_call = start
    while first_call and messages[first_call - 1].role == "assistant":
        first_call -= 1
    steps = filter(None, map(StepMatcher().add_message, messages[first_call:]))
    return [ToolResult(step.call.name or UNKNOWN_TOOL, step.has_failed) for step in steps]


def _build_loop_result(reason: str | None) -> CheckResult:
    return CheckResult("tool_loop", "fail", reason) if reason else get_pass_result("tool_loop")


def _build_ignored_error_result(step: Step | None, request: ModelRequest) -> CheckResult:
    if step is None:
        return get_pass_result("tool_error_ignored")
    reason = f"{_format_tool(step.call, request)} failed, but the reply says that the action was done"
    return CheckResult("tool_error_ignored", "fail", reason)


def _check_arguments(
    checker: ArgumentSourceChecker, calls: Sequence[ToolCall], request: ModelRequest
) -> list[CheckResult]:
    """Return no result if an identifier may come from text that `request` does not show."""
    unsupplied = checker.find_unsupplied(calls)
    if unsupplied is None:
        return [get_pass_result(ARGUMENT_SOURCE_CHECK)]
    if checker.is_history_hidden():
        return []
    call, identifier = unsupplied
    # The model writes the keys too, so a key is quoted only if the tool's schema declares it.
    is_declared = identifier.key in get_declared_names(request.tools.get(call.name))
    argument = f"the argument {identifier.key}" if is_declared else "an argument"
    subject = f"the {identifier.kind} in {argument} of {_format_tool(call, request)}"
    return [CheckResult(ARGUMENT_SOURCE_CHECK, "fail", f"{subject} is nowhere in the conversation or its sources")]


def _format_tool(call: ToolCall, request: ModelRequest) -> str:
    return call.name if call.name in request.tools else "a tool"
