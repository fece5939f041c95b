"""Compares the tool calls that a target made with a case's expected and rejected ones."""

from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from llmguard.evals import matching
from llmguard.evals.golden import GoldenCase, ToolCallPattern
from llmguard.masking import Masker
from llmguard.records import ToolCall

_MAX_CALLS_NAMED = 5


def list_tool_call_problems(case: GoldenCase, calls: Sequence[ToolCall], masker: Masker) -> list[str]:
    """Require each expected call once, in any order, and no other call."""
    problems = [
        f"it repeats the rejected call of {pattern.name}"
        for pattern in case.rejected_tool_calls or ()
        if any(_is_repeated(case, pattern, call, masker) for call in calls)
    ]
    if case.expected_tool_calls is UNSET:
        return problems
    patterns = case.expected_tool_calls
    differences = [
        {
            index: _describe_difference(case, pattern, call, masker)
            for index, call in enumerate(calls)
            if call.name == pattern.name
        }
        for pattern in patterns
    ]
    patterns_by_call = _find_maximum_matching(
        [[index for index, difference in row.items() if not difference] for row in differences]
    )
    extra_calls = {index: call for index, call in enumerate(calls) if index not in patterns_by_call}
    for pattern_index in sorted(set(range(len(patterns))).difference(patterns_by_call.values())):
        name, row = patterns[pattern_index].name, differences[pattern_index]
        if (call_index := next((index for index in row if index in extra_calls), None)) is None:
            problems.append(f"it does not call {name}" + (" often enough" if row else ""))
        else:
            problems.append(f"in the call of {extra_calls.pop(call_index).name}, {row[call_index]}")
    problems += [f"the call of {call.name} is not expected" for call in extra_calls.values()]
    return list(dict.fromkeys(problems))[:_MAX_CALLS_NAMED]


def format_tool_calls(calls: Sequence[ToolCall | ToolCallPattern]) -> str:
    return "\n".join(f"{call.name}({'…' if call.arguments is None else call.arguments})" for call in calls)


def _mask_arguments(case: GoldenCase, pattern: ToolCallPattern, call: ToolCall, masker: Masker) -> str:
    return matching.mask_answer(replace(case, expected=pattern.arguments, rejected=UNSET), call.arguments, masker)


def _describe_difference(case: GoldenCase, pattern: ToolCallPattern, call: ToolCall, masker: Masker) -> str | None:
    if pattern.arguments is None or pattern.arguments.strip() == "{}":
        return None
    arguments = _mask_arguments(case, pattern, call, masker)
    if matching.is_structured(pattern.arguments):
        return matching.match_fields(pattern.arguments, None, arguments).problem
    return None if arguments.strip() == pattern.arguments.strip() else "the input differs"


def _is_repeated(case: GoldenCase, pattern: ToolCallPattern, call: ToolCall, masker: Masker) -> bool:
    """Compare all the arguments, because a correction may consist of adding one."""
    if call.name != pattern.name or pattern.arguments is None:
        return call.name == pattern.name
    return matching.has_same_fields(pattern.arguments, _mask_arguments(case, pattern, call, masker))


def _find_maximum_matching(candidates: Sequence[Sequence[int]]) -> dict[int, int]:
    """Given the indices of the calls that match each pattern, return pattern indices keyed by call index."""
    patterns_by_call: dict[int, int] = {}

    def assign_pattern(pattern_index: int, visited: set[int]) -> bool:
        for call_index in candidates[pattern_index]:
            if call_index not in visited:
                visited.add(call_index)
                if call_index not in patterns_by_call or assign_pattern(patterns_by_call[call_index], visited):
                    patterns_by_call[call_index] = pattern_index
                    return True
        return False

    for pattern_index in range(len(candidates)):
        assign_pattern(pattern_index, set())
    return patterns_by_call
