"""The entry points of the checks on runs. `agent/` is imported on first use, so a call without tools never loads it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from llmguard.checks.base import CheckContext, get_pass_result
from llmguard.checks.builtin import BUDGET_CHECK, check_tool_calls
from llmguard.checks.runner import check_choices
from llmguard.providers import ModelRequest, parse_conversation
from llmguard.records import CheckResult, Choice, Message, Reply, Scope, Source, ToolResult
from llmguard.settings import Settings, Workflow


class RunTotals(NamedTuple):
    steps: int = 0
    cost_usd: float = 0.0
    seconds: float = 0.0


class CheckedTurn(NamedTuple):
    """An assistant message of a conversation, and its results."""

    message_index: int  # In the parsed `Prompt.messages`, where each tool result is a message of its own.
    message: Message
    answer: str  # The text for the user, without the tool calls.
    checks: list[CheckResult]


def check_agent(request: ModelRequest, reply: Reply, scope: Scope, settings: Settings) -> list[CheckResult]:
    """Run those of `AGENT_CHECKS` that apply to `reply`."""
    if not request.has_tool_results and not any(choice.tool_calls for choice in reply.choices):
        return []
    return check_choices(_check_choice, request, reply, scope, settings)


def _check_choice(context: CheckContext) -> list[CheckResult]:
    from llmguard.checks.agent.results import check_reply

    request, choice = context.request, context.choice
    # The arguments of an output tool are the answer, which the grounding check covers.
    calls = tuple(call for call in choice.tool_calls if not request.is_output_tool(call.name))
    outputs = [call.arguments for call in choice.tool_calls if call not in calls]
    reply = Message("assistant", "\n".join([choice.answer, *outputs]), calls)
    return check_reply(request, reply, context.scope.sources)


def check_conversation(
    messages: Any,
    tools: Any = None,
    *,
    system: Any = None,
    sources: Sequence[Source] = (),
    skip_checks: Collection[str] = (),
) -> list[CheckedTurn]:
    """Parse a conversation as `parse_conversation` does, and return the result of `check_turns` for it."""
    return check_turns(parse_conversation(messages, tools, system), sources=sources, skip_checks=skip_checks)


def check_turns(
    conversation: ModelRequest, *, sources: Sequence[Source] = (), skip_checks: Collection[str] = ()
) -> list[CheckedTurn]:
    """Run `tool_name`, `tool_arguments` and `AGENT_CHECKS` on each assistant message, in one pass over them all."""
    from llmguard.checks.agent.ignored_errors import extract_answer
    from llmguard.checks.agent.results import iter_turn_results

    turns = []
    for index, results in iter_turn_results(conversation, sources):
        message = conversation.prompt.messages[index]
        if message.tool_calls:
            results = check_tool_calls(conversation, Choice(tool_calls=message.tool_calls)) + results
            if not conversation.tools:
                del results[0]  # `tool_name` has nothing to compare with.
        results = [result for result in results if result.name not in skip_checks]
        turns.append(CheckedTurn(index, message, extract_answer(message), results))
    return turns


def list_new_tool_results(request: ModelRequest) -> list[ToolResult]:
    """Return the outcome of each tool result that the model sees for the first time in `request`."""
    if not request.has_tool_results:
        return []
    from llmguard.checks.agent.results import list_new_results

    return list_new_results(request.prompt.messages)


def check_run_budget(before: RunTotals, after: RunTotals, workflow: Workflow) -> list[CheckResult]:
    """Fail the call that takes its run past `max_run_steps`, `max_run_cost_usd` or `max_run_seconds`.

    A process sees the cost and duration of its own calls only, and the steps that the history shows since the last user
    message. The run's outcome `over_budget` uses the calls of all processes.
    """
    limits = {
        "max_run_steps": workflow.max_run_steps,
        "max_run_cost_usd": workflow.max_run_cost_usd,
        "max_run_seconds": workflow.max_run_seconds,
    }
    if all(limit is None for limit in limits.values()) or BUDGET_CHECK in workflow.skip_checks:
        return []

    def list_excesses(totals: RunTotals) -> list[str]:
        pairs = zip(limits.items(), totals, strict=True)
        return [
            f"{name} is {limit:g}, and the run is at {total:g}"
            for (name, limit), total in pairs
            if limit is not None and total > limit
        ]

    if (excesses := list_excesses(after)) and not list_excesses(before):
        return [CheckResult(BUDGET_CHECK, "fail", "; ".join(excesses))]
    return [get_pass_result(BUDGET_CHECK)]
