"""Send the demo's requests with the OpenAI SDK: one visit at a time, or continuously through a sidecar."""

import itertools
import json
import os
import random
import time
from collections.abc import Callable
from typing import Any

import openai

from llmguard._utils.net import is_http_url, redact_url
from llmguard.demo import agent
from llmguard.demo.provider import MODEL_NAME
from llmguard.demo.workflows import (
    BAD_TEMPLATE,
    GOOD_TEMPLATE,
    SUPPORT_WORKFLOW,
    TRADE_SCHEMA,
    TRADE_WORKFLOW,
    SimulatedUsers,
    Visit,
)
from llmguard.errors import InputError, NoCompletionError
from llmguard.llm_client import describe_http_error
from llmguard.records import Choice, ToolCall
from llmguard.store.metrics import MINUTE

KEY_VARIABLE = "OPENAI_API_KEY"
MAX_OUTPUT_TOKENS = 512

# GOOD_MINUTES must exceed the ten-minute delay with which the drift detector updates its baseline.
GOOD_MINUTES, BAD_MINUTES, CYCLE_MINUTES = 15, 10, 60
OUTAGE_MINUTES = range(35, 45)  # Of each cycle.
_QUESTION_RATIO = _AGENT_CALL_RATIO = 0.2
# Only for the simulated model: a reasoning model rejects a temperature, and needs more tokens.
_SAMPLING_PARAMETERS: dict[str, dict[str, float]] = {
    TRADE_WORKFLOW: {"temperature": 0, "max_completion_tokens": 256},
    SUPPORT_WORKFLOW: {"temperature": 0.7},
    agent.AGENT_WORKFLOW: {"temperature": 0.2},
}
_RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": TRADE_SCHEMA}}


def create_client(base_url: str, *, simulated: bool) -> openai.OpenAI:
    """With `simulated`, the client sends no API key and ignores the proxy variables."""
    if simulated:
        return openai.OpenAI(base_url=base_url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
    if not is_http_url(base_url):
        raise InputError(f"--base-url must be an http:// or https:// URL, got {redact_url(base_url)!r}")
    return openai.OpenAI(base_url=base_url, api_key=os.environ.get(KEY_VARIABLE, "").strip() or "none", timeout=300)


def request_completion(client: openai.OpenAI, model: str, visit: Visit, **options: Any) -> tuple[Choice, Any]:
    """Return the reply and the response headers. Raise NoCompletionError if there is no reply."""
    if visit.streamed:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    options |= {"model": model, "messages": visit.messages, "max_completion_tokens": MAX_OUTPUT_TOKENS}
    if visit.tools:
        options["tools"] = visit.tools
    if model == MODEL_NAME:
        options |= _SAMPLING_PARAMETERS[visit.workflow]
    try:
        response = client.chat.completions.with_raw_response.create(**options)
        return _extract_reply(response.parse(), streamed=visit.streamed), response.headers
    except openai.APIStatusError as error:
        raise NoCompletionError(describe_http_error(error.status_code, KEY_VARIABLE)) from None
    except openai.APIError as error:
        raise NoCompletionError(
            f"did not answer ({type(error).__name__}): check --base-url, and that it is running"
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError):
        # The SDK does not validate the body of a 200 response.
        raise NoCompletionError("sent no completion: check --base-url") from None


def _extract_reply(response: Any, *, streamed: bool) -> Choice:
    if streamed:
        deltas = (choice.delta for chunk in response for choice in chunk.choices or () if choice.delta)
        return Choice("".join(delta.content or "" for delta in deltas))
    message = response.choices[0].message
    calls = (ToolCall(call.function.name, call.function.arguments, id=call.id) for call in message.tool_calls or ())
    return Choice(message.content or "", tool_calls=tuple(calls))


def get_template(minute: int) -> str:
    return BAD_TEMPLATE if GOOD_MINUTES <= minute % CYCLE_MINUTES < GOOD_MINUTES + BAD_MINUTES else GOOD_TEMPLATE


def send_traffic(base_url: str, model: str, per_minute: int, print_line: Callable[[str], None]) -> None:
    """Send visits through a sidecar forever, as an application that does not import llmguard.

    Print a line each minute, and whenever the sidecar stops or starts responding.
    """
    sidecar, users = _SidecarClient(base_url, model, print_line), SimulatedUsers()
    question_count = round(per_minute * _QUESTION_RATIO)
    run_count, refunds = int(per_minute * _AGENT_CALL_RATIO / agent.CALLS_PER_RUN), agent.generate_refund_visits()
    order_count = per_minute - question_count - run_count * agent.CALLS_PER_RUN
    for minute in itertools.count():
        template = get_template(minute)
        print_line(f"Minute {minute}: {per_minute} calls of the demo's traffic, with the prompt {template}.")
        visits = [*users.generate_visits(template, order_count, question_count), *itertools.islice(refunds, run_count)]
        random.Random(minute).shuffle(visits)
        for visit in visits:
            next_send_time = time.monotonic() + MINUTE / len(visits)
            sidecar.handle_visit(visit, has_outage=minute % CYCLE_MINUTES in OUTAGE_MINUTES)
            time.sleep(max(0, next_send_time - time.monotonic()))


class _SidecarClient:
    def __init__(self, base_url: str, model: str, print_line: Callable[[str], None]) -> None:
        self._client, self._model, self._print_line = create_client(base_url, simulated=False), model, print_line
        self._feedback_url = base_url.rstrip("/").removesuffix("/v1") + "/llmguard/feedback"
        token = os.environ.get("LLMGUARD_TOKEN", "").strip()
        self._feedback_client = self._client.with_options(api_key=token or "none", max_retries=0)
        self._last_error = ""

    def handle_visit(self, visit: Visit, has_outage: bool) -> None:
        """Print a connection error instead of raising it, because the sidecar may still be starting."""
        try:
            error_message = self._send_visit(visit, has_outage)
        except NoCompletionError as error:
            error_message = str(error)
        except openai.APIConnectionError as error:
            error_message = f"did not receive feedback ({type(error).__name__})"
        if error_message != self._last_error:
            self._print_line(f"The sidecar {error_message or 'is answering'}.")
        self._last_error = error_message

    def _request_completion(self, visit: Visit) -> tuple[Choice, Any]:
        # The sidecar reads the schema from `response_format`.
        options = {"response_format": _RESPONSE_FORMAT} if visit.workflow == TRADE_WORKFLOW else {}
        reply, headers = request_completion(
            self._client, self._model, visit, extra_headers=_build_headers(visit), **options
        )
        if "x-llmguard-call-id" not in headers:
            raise InputError("--traffic-only needs the --base-url of `llmguard serve`, and this server is not one")
        return reply, headers

    def _send_visit(self, visit: Visit, has_outage: bool) -> str:
        if visit.tools:
            agent.run_agent(visit, lambda step: self._request_completion(step)[0], has_outage)
            return ""
        reply, headers = self._request_completion(visit)
        final = visit.get_submitted_order(reply.text)
        # Prefer the receipt to the call id, because every replica accepts it.
        call_id = headers.get("x-llmguard-receipt") or headers["x-llmguard-call-id"]
        return self._post_feedback(call_id, final) if final else ""

    def _post_feedback(self, call_id: str, final: dict[str, Any]) -> str:
        try:
            self._feedback_client.post(self._feedback_url, body={"call_id": call_id, "final": final}, cast_to=object)
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise InputError("the sidecar rejected feedback: set LLMGUARD_TOKEN to its token") from None
        except openai.APIStatusError as error:
            return f"answered feedback with HTTP {error.status_code}"
        return ""


def _build_headers(visit: Visit) -> dict[str, str]:
    return {
        "X-LLMGuard-Workflow": visit.workflow,
        "X-LLMGuard-Prompt-Template": visit.prompt_template,
        "X-LLMGuard-User-Id": visit.user_id,
        "X-LLMGuard-Tag": visit.tag,
        "X-LLMGuard-Sources": json.dumps([{"text": source.text, "id": source.id} for source in visit.sources]),
    } | ({"X-LLMGuard-Tenant": visit.tenant} if visit.tenant else {})
