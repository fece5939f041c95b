"""The input of a built-in check, and the helpers for its results."""

from collections.abc import Iterable
from functools import cache

from msgspec import Struct

from llmguard.providers import ModelRequest
from llmguard.records import CheckResult, Choice, Scope
from llmguard.settings import Settings, Workflow

_OUTCOME_SEVERITY = {"pass": 0, "error": 1, "fail": 2}


class CheckContext(Struct, frozen=True):
    """One choice of a reply, with its request and settings."""

    request: ModelRequest
    choice: Choice
    scope: Scope
    settings: Settings
    workflow: Workflow


@cache
def get_pass_result(name: str) -> CheckResult:
    """Return a shared passing result for the built-in check `name`."""
    return CheckResult(name, "pass")


def select_worst_results(results: Iterable[CheckResult]) -> list[CheckResult]:
    """Return the most severe result for each check name. The first result wins a tie."""
    worst: dict[str, CheckResult] = {}
    for result in results:
        worst[result.name] = max(worst.get(result.name, result), result, key=_get_severity)
    return list(worst.values())


def _get_severity(result: CheckResult) -> tuple[int, bool]:
    return _OUTCOME_SEVERITY[result.outcome], result.confirmed
