"""The system under evaluation: its interface, a model behind an HTTP API, and the user's own Python function."""

import asyncio
import copy
import inspect
import os
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmguard import checks, pricing
from llmguard._utils.net import is_http_url, redact_url
from llmguard._utils.strings import replace_surrogates
from llmguard.datasets.conversations import read_conversation
from llmguard.edits import as_text
from llmguard.errors import InputError
from llmguard.evals.golden import GoldenCase, is_message_list
from llmguard.llm_client import CompletionResult, RateLimiter, create_client
from llmguard.pipeline.calls import CallResult
from llmguard.records import CheckResult, Choice, Message, Prompt, Reply, ToolCall
from llmguard.runtime import get_default_monitor
from llmguard.settings import Price
from llmguard.settings.providers import PROVIDERS, ProviderName, infer_provider

MAX_RETRIES = 3

T = TypeVar("T")

# Matched by class name, so that no SDK has to be imported.
_PROVIDER_ERROR_CLASS_NAMES = {
    "APIStatusError",
    "APIConnectionError",
    "TransportError",
    "HTTPStatusError",
    "ConnectionError",
    "TimeoutError",
}


class TargetResult(Struct, frozen=True, omit_defaults=True):
    reply: Reply = Reply()
    latency_ms: float | None = None
    cost_usd: float | None = None
    provider_error: str | None = None  # The case is unscored.
    function_error: str | None = None  # The case fails.
    # A function can run several steps. These are their tool calls before `reply`, and the results of their checks.
    earlier_tool_calls: tuple[ToolCall, ...] = ()
    step_checks: tuple[CheckResult, ...] | None = None
    tool_results: tuple[Message, ...] = ()  # Those that the function returned. They are sources of its answer.

    @property
    def choice(self) -> Choice:
        return self.reply.choices[0] if self.reply.choices else Choice()

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return (*self.earlier_tool_calls, *self.choice.tool_calls)


class Target(Protocol):
    name: str
    identity: Any  # A checkpointed result is reused only if this value and the request are unchanged.

    def run_case(self, case: GoldenCase, body: bytes) -> TargetResult: ...

    def close(self) -> None: ...


class ModelTarget:
    def __init__(
        self,
        name: str,
        base_url: str | None,
        timeout_seconds: float,
        rate_limiter: RateLimiter,
        prices: Mapping[str, Price],
        provider_name: ProviderName | None = None,
    ) -> None:
        if provider_name is None:
            # A gateway in OPENAI_BASE_URL may serve every provider's models.
            base_url = os.environ.get(PROVIDERS["openai"].base_url_variable) if base_url is None else base_url
            provider_name = infer_provider(name, base_url)
        if provider_name not in PROVIDERS:
            raise InputError(f"--provider must be one of {', '.join(PROVIDERS)}, got {provider_name!r}")
        provider = PROVIDERS[provider_name]
        # An empty value, as from an unset shell variable, is an error: the cases must not go to OpenAI by mistake.
        self._base_url = provider.get_base_url() if base_url is None else base_url
        if not is_http_url(self._base_url):
            origin = f"--base-url or {provider.base_url_variable}"
            raise InputError(f"{origin} must be an http:// or https:// URL, got {redact_url(self._base_url)!r}")
        self.name, self.identity = name, (self._base_url, name)
        self._rate_limiter, self._prices = rate_limiter, prices
        self._accepts_error_flags = provider_name != "openai"
        self._client = create_client(
            provider_name,
            self._base_url,
            name,
            timeout_seconds=timeout_seconds,
            max_retries=MAX_RETRIES,
            api_key_variable=provider.get_key_variable(),
        )

    def run_case(self, case: GoldenCase, body: bytes) -> TargetResult:
        if not self._accepts_error_flags and any(message.is_error for message in case.messages):
            body = _remove_error_flags(body)

        def send_request() -> CompletionResult:
            self._rate_limiter.wait_for_slot()
            return self._client.send_request(body)

        result = self._client.run_with_retries(send_request)
        if result.failure:
            return TargetResult(provider_error=f"the provider {result.error_message}")
        cost_usd = pricing.compute_reply_cost(self.name, result.reply, self._prices, self._base_url)
        return TargetResult(result.reply, round(result.duration_seconds * 1000, 2), cost_usd)

    def close(self) -> None:
        self._client.close()


def _remove_error_flags(body: bytes) -> bytes:
    request = msgspec.json.decode(body)
    for message in request["messages"]:
        message.pop("is_error", None)
    return msgspec.json.encode(request)


class BackgroundEventLoop:
    """An event loop on a daemon thread, to which several threads can submit awaitables."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, daemon=True).start()

    def run_until_complete(self, awaitable: Awaitable[T]) -> T:
        async def await_result() -> T:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(await_result(), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()


class FunctionTarget:
    """Calls a Python function. Its calls through a wrapped client are checked, but not logged, counted or stored."""

    def __init__(self, function: str | Callable[..., Any], rate_limiter: RateLimiter) -> None:
        self._rate_limiter = rate_limiter
        with ExitStack() as stack:
            stack.enter_context(get_default_monitor().capture_events(all_threads=True))
            self._function = _import_function(function) if isinstance(function, str) else function
            self._accepts_context = _has_context_parameter(self._function)
            # One loop serves the whole run, because an async client is bound to the loop that first used it.
            self._loop = BackgroundEventLoop()
            stack.callback(self._loop.close)
            self._exit_stack = stack.pop_all()
        self.name = function if isinstance(function, str) else getattr(function, "__qualname__", "function")
        self.identity = self.name

    def run_case(self, case: GoldenCase, body: bytes) -> TargetResult:
        self._rate_limiter.wait_for_slot()
        context = {"context": [source.text for source in case.sources]} if self._accepts_context else {}
        start_time = time.monotonic()
        with get_default_monitor().capture_events() as captured:
            try:
                result = self._function(copy.deepcopy(case.input), **context)  # An agent appends to its messages.
                if inspect.isawaitable(result):
                    result = self._loop.run_until_complete(result)
                messages = _extract_messages(result) if case.uses_tools else None
                text = "" if messages else replace_surrogates(as_text(result))
            except (Exception, SystemExit) as error:
                return _build_error_result(error)
        latency_ms = round((time.monotonic() - start_time) * 1000, 2)
        try:
            answer = _parse_returned_messages(case, messages) if messages else _build_text_result(text, captured.calls)
        except ValueError as error:
            return TargetResult(function_error=f"the function returned invalid messages: {error}")
        return replace(answer, latency_ms=latency_ms, cost_usd=_sum_costs(captured.calls))

    def close(self) -> None:
        self._exit_stack.close()


def _extract_messages(result: Any) -> list[Any] | None:
    """Return the messages in a function's result, which may be one message, a list of them, or an SDK's response."""
    items = result if isinstance(result, list) else [result]
    items = [item.model_dump(mode="json") if hasattr(item, "model_dump") else item for item in items]
    if len(items) == 1 and isinstance(response := items[0], dict):
        if response.get("object") == "response":
            return list(response["output"])
        if response.get("choices") and "message" in response["choices"][0]:
            return [response["choices"][0]["message"]]
        if "role" not in response and response.get("tool_calls"):
            return [{"role": "assistant", **response}]
    return items if is_message_list(items) else None


def _parse_returned_messages(case: GoldenCase, items: list[Any]) -> TargetResult:
    """Return the result for the messages that a function added to the case's, which `items` may repeat."""
    if isinstance(case.input, list) and items[: len(case.input)] == case.input:
        items = items[len(case.input) :]
    conversation = read_conversation(items, {"tools": case.tools or None})
    history = Prompt((*case.messages, *conversation.prompt.messages), conversation.prompt.partial)
    turns = checks.check_turns(replace(conversation, prompt=history), sources=case.sources)
    turns = [turn for turn in turns if turn.message_index >= len(case.messages)]
    if not turns:
        return TargetResult(Reply((Choice(),), finished=True))
    *earlier_turns, last_turn = turns
    return TargetResult(
        Reply((Choice(last_turn.answer, last_turn.answer, tool_calls=last_turn.message.tool_calls),), finished=True),
        earlier_tool_calls=tuple(call for turn in earlier_turns for call in turn.message.tool_calls),
        step_checks=tuple(result for turn in turns for result in turn.checks),
        tool_results=tuple(message for message in conversation.prompt.messages if message.role == "tool"),
    )


def _build_text_result(text: str, calls: Sequence[CallResult]) -> TargetResult:
    """Return the result for a function's text, with the tool use of the calls that it made through a wrapped client."""
    choices = [choice for call in calls for choice in call.reply.choices[:1]]
    results = tuple(result for call in calls for result in call.checks if result.name in checks.AGENT_CHECKS)
    return TargetResult(
        Reply((Choice(text, text),), finished=True),
        earlier_tool_calls=tuple(tool_call for choice in choices for tool_call in choice.tool_calls),
        step_checks=results or None,
    )


def _import_function(reference: str) -> Callable[..., Any]:
    module, _, name = reference.rpartition(":")
    if not module:
        raise InputError(f"function must be module:name or file.py:name, got {reference!r}")
    directory, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    sys.path[:0] = [str(directory.absolute()), str(Path.cwd())]
    try:
        return pkgutil.resolve_name(f"{module}:{name}")  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(f"cannot import {reference}: {type(error).__name__}: {error}") from None


def _has_context_parameter(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(function)
        accepts_context = "context" in signature.parameters
        signature.bind("", **({"context": []} if accepts_context else {}))
    except (TypeError, ValueError):
        raise InputError(
            "function must accept the input as its only positional argument, and may accept `context`"
        ) from None
    return accepts_context


def _build_error_result(error: BaseException) -> TargetResult:
    """Describe `error` by type and location only, because its message can contain a prompt or an API key."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"the function raised {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    is_provider_error = any(error_class.__name__ in _PROVIDER_ERROR_CLASS_NAMES for error_class in type(error).__mro__)
    return TargetResult(provider_error=message) if is_provider_error else TargetResult(function_error=message)


def _sum_costs(calls: Sequence[CallResult]) -> float | None:
    costs = [call.cost_usd for call in calls if call.status == "ok"]
    return sum(filter(None, costs)) if costs and None not in costs else None
