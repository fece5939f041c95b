"""Custom checks: the `@check` decorator, and the registry that selects and runs them."""

import inspect
import os
import pkgutil
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, overload

from llmguard.checks.base import CheckContext
from llmguard.checks.builtin import BUILT_IN_CHECKS
from llmguard.checks.format import check_parse
from llmguard.errors import InputError, UnusableCheckError
from llmguard.masking import Masker
from llmguard.providers import ModelRequest
from llmguard.records import CheckResult, Choice, Prompt, Scope
from llmguard.text.fences import strip_code_fence

MAX_REASON_LENGTH = 500


class Output:
    """The argument of a custom check: one choice of one reply.

    `text` is the answer, `json` is the parsed answer or None, and `tool_calls` are the tools that it calls. `prompt`
    has `.system`, `.query` and `.messages`. `sources`, `workflow` and `tenant` are the arguments of `watch`.
    """

    def __init__(self, request: ModelRequest, choice: Choice, scope: Scope) -> None:
        self._request = request
        self.text = choice.answer
        self.tool_calls = choice.tool_calls
        self.sources = scope.sources
        self.workflow = scope.workflow
        self.tenant = scope.tenant

    @cached_property
    def json(self) -> Any:
        return check_parse(strip_code_fence(self.text))[1]

    @property
    def prompt(self) -> Prompt:
        return self._request.prompt


CheckFunction = Callable[[Output], bool | str | None]
F = TypeVar("F", bound=CheckFunction)


class _CustomCheck(NamedTuple):
    name: str
    function: CheckFunction | None  # None if the check could not be resolved, for the reason `resolution_error`.
    workflows: frozenset[str] | None = None
    tool_turns: bool = False
    resolution_error: str | None = None


class CheckRegistry:
    """The custom checks of one Monitor."""

    def __init__(self) -> None:
        self._checks_by_name: dict[str, _CustomCheck] = {}
        self._checks_by_reference: dict[str, _CustomCheck] = {}

    @property
    def is_empty(self) -> bool:
        return not self._checks_by_name

    def register_check(
        self,
        function: F,
        *,
        workflows: str | Iterable[str] | None = None,
        name: str | None = None,
        tool_turns: bool = False,
    ) -> F:
        """Add `function` and return it. `check` describes the parameters."""
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InputError("a check must be a synchronous function; options are keyword-only, as in @check(name=...)")
        name = name or getattr(function, "__name__", "")
        if not name or name in ("<lambda>", "grounding", *BUILT_IN_CHECKS):
            raise InputError(f"a check cannot be called {name!r}; choose another name with @check(name=...)")
        existing = self._checks_by_name.get(name)
        if existing and _get_definition_site(existing.function) != _get_definition_site(function):
            raise InputError(f"there is already a check called {name!r}; choose another name with @check(name=...)")
        if workflows is not None:
            workflows = frozenset([workflows] if isinstance(workflows, str) else workflows)
        self._checks_by_name[name] = _CustomCheck(name, function, workflows, tool_turns)
        return function

    def clear(self) -> None:
        self._checks_by_name.clear()
        self._checks_by_reference.clear()

    def get_resolution_error(self, reference: str) -> str | None:
        """Return why an entry of a workflow's `checks` setting cannot be resolved, or None if it can."""
        return self._resolve_reference(reference).resolution_error

    def run_checks(self, context: CheckContext) -> list[CheckResult]:
        if self.is_empty and not context.workflow.checks:
            return []
        output = Output(context.request, context.choice, context.scope)
        secrets = context.settings.registered_secrets + context.request.secrets
        return [
            _run_check(check, output, secrets)
            for check in self._select_checks(context)
            if check.name not in context.workflow.skip_checks and (check.tool_turns or not context.choice.tool_calls)
        ]

    def _select_checks(self, context: CheckContext) -> Iterable[_CustomCheck]:
        selected = {check.name: check for check in map(self._resolve_reference, context.workflow.checks)}
        references = (reference for workflow in context.settings.workflows.values() for reference in workflow.checks)
        configured_names = {self._resolve_reference(reference).name for reference in references}
        for check in list(self._checks_by_name.values()):
            is_global = check.workflows is None and check.name not in configured_names
            if is_global or context.scope.workflow in (check.workflows or ()):
                selected[check.name] = check
        return selected.values()

    def _resolve_reference(self, reference: str) -> _CustomCheck:
        """`reference` is the name of a registered check, or `module:function`."""
        if ":" not in reference:
            error = "no check has this name; is its module imported?"
            return self._checks_by_name.get(reference) or _CustomCheck(reference, None, resolution_error=error)
        if reference not in self._checks_by_reference:
            self._checks_by_reference[reference] = self._import_check(reference)
        return self._checks_by_reference[reference]

    def _import_check(self, reference: str) -> _CustomCheck:
        name = reference.rpartition(":")[2]
        try:
            function = pkgutil.resolve_name(reference)
        except Exception as error:
            message = f"importing {reference} raised {type(error).__name__}; is it on PYTHONPATH?"
            return _CustomCheck(name, None, resolution_error=message)
        # If the function is decorated with `@check`, its options are in the default registry.
        registered = (*self._checks_by_name.values(), *DEFAULT_REGISTRY._checks_by_name.values())
        return next((check for check in registered if check.function is function), _CustomCheck(name, function))


DEFAULT_REGISTRY = CheckRegistry()  # `@check` registers here, and the default Monitor uses it.


@overload
def check(function: F, /) -> F: ...
@overload
def check(
    *, workflows: str | Iterable[str] | None = None, name: str | None = None, tool_turns: bool = False
) -> Callable[[F], F]: ...
def check(
    function: F | None = None,
    /,
    *,
    workflows: str | Iterable[str] | None = None,
    name: str | None = None,
    tool_turns: bool = False,
) -> F | Callable[[F], F]:
    """Register a check. It takes an `Output`, and returns True or None to pass, or False or a reason to fail.

    Args:
        workflows: The workflows to run it in, besides those whose `checks` setting lists it. If there are none of
            either, it runs in every workflow.
        name: Its name in results and metrics. By default, the function's name.
        tool_turns: Whether it also runs on replies that call tools.
    """

    def register_function(function: F) -> F:
        return DEFAULT_REGISTRY.register_check(function, workflows=workflows, name=name, tool_turns=tool_turns)

    return register_function if function is None else register_function(function)


def clear_checks() -> None:
    """Remove all checks that `@check` has registered, for example between tests."""
    DEFAULT_REGISTRY.clear()


def _get_definition_site(function: CheckFunction | None) -> tuple[str, ...]:
    """Return an identity that is unchanged when a module is reloaded or a notebook cell is run again."""
    return tuple(getattr(function, name, "") for name in ("__module__", "__qualname__"))


def _run_check(check: _CustomCheck, output: Output, secrets: tuple[str, ...]) -> CheckResult:
    if check.function is None:
        return CheckResult(check.name, "error", check.resolution_error or "")
    try:
        value = check.function(output)
        if value is None or (not isinstance(value, str) and _convert_to_bool(value)):
            return CheckResult(check.name, "pass")
    except UnusableCheckError as error:
        return CheckResult(check.name, "error", str(error))
    except Exception as error:
        # The message is omitted because it may quote the reply.
        return CheckResult(check.name, "error", f"the check raised {type(error).__name__}")
    if not isinstance(value, str) or not value:
        return CheckResult(check.name, "fail", f"the reply did not pass the check {check.name}")
    return CheckResult(check.name, "fail", Masker(os.urandom(16), secrets).mask(value)[:MAX_REASON_LENGTH])


def _convert_to_bool(value: object) -> bool:
    """Reject containers and awaitables: `(False, "reason")` and a coroutine are truthy, but are not a pass."""
    if isinstance(value, tuple | list | dict | set) or inspect.isawaitable(value):
        raise UnusableCheckError(f"the check returned a {type(value).__name__}; return True, None, False or a reason")
    return bool(value)
