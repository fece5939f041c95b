"""The simulated model, and a Chat Completions server for it."""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from llmguard.demo.agent import AGENT_PROMPT, SimulatedAgent, serialize_reply
from llmguard.demo.workflows import (
    BAD_TEMPLATE,
    GOOD_TEMPLATE,
    TRADE_PROMPTS,
    Trade,
    cycle_booleans,
    cycle_shuffled,
    generate_trades,
    load_questions,
)
from llmguard.errors import InputError
from llmguard.providers import OPENAI_CHAT, ModelRequest
from llmguard.records import Choice, Prompt

MODEL_NAME = "simulated"

_PARSE_FAILURES_PER_100 = {GOOD_TEMPLATE: 2, BAD_TEMPLATE: 15}
_NON_JSON_TEMPLATES = (
    "Hello! Here is the order that I found:\n{order}",
    "Hi there, thanks for your message. I read it as:\n{order}",
    "Good morning! This is what you asked for:\n{order}",
    "Happy to help. Your order is:\n{order}",
    "```json\n{order}\n```",
    "{order}\n\nI took the size and the ticker straight from the message.",
)
_FALLBACK_ANSWER = (
    "This is llmguard's simulated provider. It is not a model, and recognizes only the demo's own messages."
)

MAX_REQUEST_BYTES = 2**20
_CHUNK_CHARACTERS = 24
_CHARACTERS_PER_TOKEN = 4


class SimulatedModel:
    """Looks up the answer to a known message, and injects errors at fixed rates. Not thread-safe."""

    def __init__(self) -> None:
        self._parse_failures = {
            name: cycle_booleans(count, 100, name) for name, count in _PARSE_FAILURES_PER_100.items()
        }
        self._non_json_templates = cycle_shuffled(_NON_JSON_TEMPLATES, "chatter")
        self._drops_thousands = cycle_booleans(2, 5, "thousands")
        self._drops_limit = cycle_booleans(1, 25, "limit")
        self._swaps_side = cycle_booleans(1, 100, "side")
        self._hallucinates = cycle_booleans(1, 12, "hallucinations")
        self._agent = SimulatedAgent()

    def generate_reply(self, prompt: Prompt) -> Choice:
        if prompt.system == AGENT_PROMPT:
            return self._agent.generate_reply(prompt)
        return Choice(self._generate_answer(prompt))

    def _generate_answer(self, prompt: Prompt) -> str:
        if trade := generate_trades().get(prompt.query):
            return self._extract_order(
                trade, BAD_TEMPLATE if prompt.system == TRADE_PROMPTS[BAD_TEMPLATE] else GOOD_TEMPLATE
            )
        if question := load_questions().get(prompt.query):
            return question.hallucinated_answer if next(self._hallucinates) else question.faithful_answer
        return _FALLBACK_ANSWER

    def _extract_order(self, trade: Trade, template: str) -> str:
        order = dict(trade.order)
        if trade.in_thousands and next(self._drops_thousands):
            order["quantity"] //= 1000
        if next(self._drops_limit):
            order["limit_price"] = None
        if next(self._swaps_side):
            order["side"] = "sell" if order["side"] == "buy" else "buy"
        text = json.dumps(order)
        return next(self._non_json_templates).format(order=text) if next(self._parse_failures[template]) else text


class SimulatedProvider(ThreadingHTTPServer):
    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}/v1"
        self._model, self._lock = SimulatedModel(), threading.Lock()

    def generate_reply(self, request: ModelRequest) -> Choice:
        with self._lock:
            return self._model.generate_reply(request.prompt)


@contextmanager
def run_provider_thread() -> Iterator[str]:
    """Serve a simulated provider on loopback, and yield its base URL."""
    with SimulatedProvider() as provider:
        threading.Thread(target=provider.serve_forever, args=(0.05,), name="simulated-provider", daemon=True).start()
        try:
            yield provider.url
        finally:
            provider.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: SimulatedProvider
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # Buffer writes, so that the headers and the body are sent in one packet.

    def do_GET(self) -> None:
        if self.path == "/healthz":
            self._send_json({"status": "ok"})
        elif self.path == "/v1/models":
            self._send_json({"object": "list", "data": [{"id": MODEL_NAME, "object": "model"}]})
        else:
            self._send_error_json(404, "serves POST /v1/chat/completions")

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        if self.path != "/v1/chat/completions":
            self._send_error_json(404, "serves POST /v1/chat/completions")
        elif not length.isdecimal() or int(length) > MAX_REQUEST_BYTES:
            self._send_error_json(413, f"needs a Content-Length of {MAX_REQUEST_BYTES:,} or less")
        elif not (request := OPENAI_CHAT.parse_request(self.path, {}, self.rfile.read(int(length)))).readable:
            self._send_error_json(400, "could not read the request as JSON")
        elif request.stream:
            chunks = [*map(json.dumps, _build_chunks(request, self.server.generate_reply(request).text)), "[DONE]"]
            self._send_body(200, "text/event-stream", "".join(f"data: {chunk}\n\n" for chunk in chunks))
        else:
            self._send_json(_build_completion(request, self.server.generate_reply(request)))

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def log_message(self, *_: object) -> None:
        pass

    def _send_error_json(self, status: int, reason: str) -> None:
        self.close_connection = True
        self._send_json({"error": {"message": f"llmguard's simulated provider {reason}"}}, status)

    def _send_json(self, document: dict[str, Any], status: int = 200) -> None:
        self._send_body(status, "application/json", json.dumps(document))

    def _send_body(self, status: int, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _build_completion(request: ModelRequest, reply: Choice) -> dict[str, Any]:
    finish_reason = "tool_calls" if reply.tool_calls else "stop"
    choice = {"index": 0, "message": serialize_reply(reply), "finish_reason": finish_reason}
    output = reply.text + "".join(call.name + call.arguments for call in reply.tool_calls)
    return _build_envelope("chat.completion", choices=[choice], usage=_estimate_usage(request, output))


def _build_chunks(request: ModelRequest, answer: str) -> Iterator[dict[str, Any]]:
    kind = "chat.completion.chunk"
    for start in range(0, len(answer), _CHUNK_CHARACTERS):
        delta = {"role": "assistant", "content": answer[start : start + _CHUNK_CHARACTERS]}
        yield _build_envelope(kind, choices=[{"index": 0, "delta": delta, "finish_reason": None}])
    yield _build_envelope(
        kind, choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}], usage=_estimate_usage(request, answer)
    )


def _build_envelope(kind: str, **content: Any) -> dict[str, Any]:
    return {"id": "chatcmpl-simulated", "object": kind, "created": int(time.time()), "model": MODEL_NAME, **content}


def _estimate_usage(request: ModelRequest, answer: str) -> dict[str, int]:
    input_tokens = sum(len(message.text) for message in request.prompt.messages) // _CHARACTERS_PER_TOKEN
    output_tokens = len(answer) // _CHARACTERS_PER_TOKEN
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
