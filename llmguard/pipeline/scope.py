"""`Watch`: a block or decorator that sets the scope of the calls inside it and collects their results."""

from __future__ import annotations

import functools
import inspect
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import msgspec

from llmguard._utils.ids import generate_call_id
from llmguard.records import CheckResult, Scope, Status
from llmguard.sources import parse_sources

if TYPE_CHECKING:
    from llmguard.pipeline.calls import CallResult
    from llmguard.pipeline.recorder import CallRecorder

F = TypeVar("F", bound=Callable[..., Any])
MAX_LISTED_CALLS = 1000
DEFAULT_SCOPE = Scope()

current_watch: ContextVar[Watch | None] = ContextVar("llmguard_watch", default=None)


def build_scope_overrides(sources: Any = None, schema: Any = None, **names: object) -> dict[str, Any]:
    """Convert the keyword arguments of `watch` to fields of `Scope`, omitting those that are None or empty."""
    overrides: dict[str, Any] = {key: str(value) for key, value in names.items() if value is not None and value != ""}
    if sources is not None:
        overrides["sources"] = parse_sources(sources)
    if schema is not None:
        overrides["schema"] = schema
    return overrides


def merge_scope(outer: Scope, overrides: dict[str, Any]) -> Scope:
    """Apply `overrides` to `outer`. A different workflow does not inherit the template, sources or schema."""
    if outer.workflow not in (DEFAULT_SCOPE.workflow, overrides.get("workflow", outer.workflow)):
        overrides = {"prompt_template": None, "sources": (), "schema": None, **overrides}
    return msgspec.structs.replace(outer, **overrides)


class Watch:
    """A block of calls. `id`, `status`, `output`, `checks`, `passed` and `receipt` are those of its latest call.

    `on_call` receives the recorder of each call that starts in the block.
    """

    def __init__(self, overrides: dict[str, Any], on_call: Callable[[CallRecorder], None] | None = None) -> None:
        self._overrides = overrides
        self._on_call = on_call
        self._outer: Watch | None = None
        self._calls: deque[CallResult] = deque(maxlen=MAX_LISTED_CALLS)
        self._scope = DEFAULT_SCOPE
        self.has_exited = False

    @property
    def scope(self) -> Scope:
        return self._scope

    @property
    def run_id(self) -> str | None:
        """The id of the run that the block's calls form."""
        return self._scope.run_id

    @property
    def calls(self) -> list[CallResult]:
        """The latest 1,000 calls, including those of nested blocks."""
        return list(self._calls)

    @property
    def id(self) -> str | None:
        return self._calls[-1].id if self._calls else None

    @property
    def status(self) -> Status | None:
        return self._calls[-1].status if self._calls else None

    @property
    def output(self) -> str:
        return self._calls[-1].output if self._calls else ""

    @property
    def checks(self) -> list[CheckResult]:
        return self._calls[-1].checks if self._calls else []

    @property
    def passed(self) -> bool:
        return bool(self._calls) and self._calls[-1].passed

    @property
    def receipt(self) -> str | None:
        return self._calls[-1].receipt if self._calls else None

    def bind(self, function: F) -> F:
        """Return a function that runs `function` in this block on any thread, as in `pool.map(block.bind(f), items)`.

        A block that has not been entered is nested in the current one, so `watch().bind(f)` works anywhere.
        """
        block = self._attach() if self._scope is DEFAULT_SCOPE else self
        context, decorated = copy_context(), _wrap_in_activation(function, lambda: _Activation(block))

        @functools.wraps(function)
        def run_in_context(*args: Any, **kwargs: Any) -> Any:
            return context.copy().run(decorated, *args, **kwargs)  # Two threads cannot enter one Context.

        return cast("F", run_in_context)

    def add_call(self, call: CallResult, recorder: CallRecorder | None = None) -> None:
        """Add `call` to this block and to all enclosing blocks. A call that has already ended has no `recorder`."""
        self._calls.append(call)
        if self._on_call is not None and recorder is not None:
            self._on_call(recorder)
        if self._outer is not None:
            self._outer.add_call(call, recorder)

    def get_outermost(self) -> Watch:
        return self if self._outer is None else self._outer.get_outermost()

    def has_ended(self, run_id: str, call_count: int) -> bool:
        """Return whether this block has exited from the run `run_id` with exactly `call_count` calls."""
        return self.has_exited and self._scope.run_id == run_id and len(self._calls) == call_count

    def __enter__(self) -> Self:
        current_watch.set(self._attach())
        return self

    def __exit__(self, *_: object) -> None:
        # `ContextVar.reset` would raise if a framework exits the block in another context than it entered it in.
        current_watch.set(self._outer)
        self.has_exited = True

    def __call__(self, function: F) -> F:
        """Decorate `function`, so that each invocation is a separate block."""
        is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        return _wrap_in_activation(function, lambda: _Activation(Watch(self._overrides)._attach(), not is_generator))

    def _attach(self) -> Self:
        outer = current_watch.get()
        if outer is not self:
            self._outer = outer
        outer_scope = self._outer.scope if self._outer else Scope(run_id=generate_call_id(time.time()))
        self._scope = merge_scope(outer_scope, self._overrides)
        self.has_exited = False
        return self


class _Activation:
    """Swaps `current_watch` on entry and exit. A generator enters it per step, so its consumer is not in the block."""

    def __init__(self, watch: Watch, exits_block: bool = False) -> None:
        self._inactive: Watch | None = watch
        self._exiting_block = watch if exits_block else None

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        if self._exiting_block is not None:
            self._exiting_block.has_exited = True

    def _swap(self) -> None:
        active = current_watch.get()
        current_watch.set(self._inactive)
        self._inactive = active


def _wrap_in_activation(function: F, create_activation: Callable[[], _Activation]) -> F:
    def call_function(*args: Any, **kwargs: Any) -> Any:
        with create_activation():
            return function(*args, **kwargs)

    async def await_coroutine(*args: Any, **kwargs: Any) -> Any:
        with create_activation():
            return await function(*args, **kwargs)

    def iterate_generator(*args: Any, **kwargs: Any) -> Any:
        activation, generator = create_activation(), function(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with activation:
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:
                resume, value = generator.throw, error

    async def iterate_async_generator(*args: Any, **kwargs: Any) -> Any:
        activation, generator = create_activation(), function(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with activation:
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item)
            except BaseException as error:
                resume, value = generator.athrow, error

    wrapper: Callable[..., Any] = call_function
    if inspect.isasyncgenfunction(function):
        wrapper = iterate_async_generator
    elif inspect.iscoroutinefunction(function):
        wrapper = await_coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = iterate_generator
    return cast("F", functools.wraps(function)(wrapper))
