"""A scripted OpenAI-compatible server on loopback."""

import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 30, "completion_tokens": 40, "total_tokens": 70}


@dataclass
class RawResponse:
    """An exact response. `body` is JSON data, bytes or chunks; `disconnect` drops the connection after it."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0
    disconnect: bool = False


@dataclass
class RecordedRequest:
    method: str
    path: str
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def make_completion(text, *, finish="stop", model="gpt-4o-mini", usage=USAGE, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}
    return {"id": "c1", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage}


def make_chunk(delta=None, finish=None, index=0, **extra):
    choices = [] if delta is None else [{"index": index, "delta": delta, "finish_reason": finish}]
    head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o-mini"}
    return {**head, "choices": choices, **extra}


def make_response(text, status="completed", **extra):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [{"type": "message", "id": "m1", "role": "assistant", "status": status, "content": content}]
    head = {"id": "r1", "object": "response", "created_at": 1, "model": "gpt-4o-mini", "status": status}
    return {**head, "output": output, "usage": {"input_tokens": 30, "output_tokens": 40, "total_tokens": 70}, **extra}


def encode_events(*data):
    return [b"data: %s\n\n" % (item if isinstance(item, bytes) else json.dumps(item).encode()) for item in data]


def make_stream(chunks, **options):
    return RawResponse(chunks, headers={"content-type": "text/event-stream", **options.pop("headers", {})}, **options)


def make_chat_events(text):
    deltas = [make_chunk({"content": text[start : start + 4]}) for start in range(0, len(text), 4)]
    return encode_events(
        make_chunk({"role": "assistant"}), *deltas, make_chunk({}, "stop"), make_chunk(usage=USAGE), b"[DONE]"
    )


def make_response_events(text):
    response = make_response(text)
    position = {"item_id": "m1", "output_index": 0, "content_index": 0}
    return encode_events(
        {"type": "response.created", "response": {**response, "status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**response["output"][0], "content": []}},
        {"type": "response.content_part.added", **position, "part": {"type": "output_text", "text": ""}},
        *(
            {"type": "response.output_text.delta", **position, "delta": text[start : start + 4]}
            for start in range(0, len(text), 4)
        ),
        {"type": "response.completed", "response": response},
    )


class FakeProvider:
    """Responds with the next answer that was passed to `script`, or with `answer` if none is left.

    An answer is a string (sent in the requested format), a dict (the JSON body), a `RawResponse`, or a function from a
    `RecordedRequest` to one of those.
    """

    def __init__(self):
        self.answer = "Hello there."
        self.requests = []
        self._script = deque()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def script(self, *answers):
        self._script.extend(answers)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def build_response(self, request):
        self.requests.append(request)
        answer = self._script.popleft() if self._script else self.answer
        answer = answer(request) if callable(answer) else answer
        if isinstance(answer, str):
            request_body = request.json if request.body.startswith(b"{") else {}
            responses = "/responses" in request.path
            if request_body.get("stream"):
                return make_stream(make_response_events(answer) if responses else make_chat_events(answer))
            answer = make_response(answer) if responses else make_completion(answer, model=request_body.get("model"))
        return answer if isinstance(answer, RawResponse) else RawResponse(answer)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Ignore the error: many tests disconnect before the response ends."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = self.server.provider.build_response(RecordedRequest(self.command, self.path, self.headers, body))
        time.sleep(reply.delay)
        self.send_response(reply.status)
        for name, value in {"content-type": "application/json", **reply.headers}.items():
            self.send_header(name, value)
        content = json.dumps(reply.body).encode() if isinstance(reply.body, dict) else reply.body
        if isinstance(content, bytes):
            self.send_header("content-length", str(len(content) + reply.disconnect))
            self.end_headers()
            self.wfile.write(content)
        else:
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            for data in content:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"" if reply.disconnect else b"0\r\n\r\n")
        self.close_connection = self.close_connection or reply.disconnect

    do_GET = do_DELETE = do_PUT = do_POST

    def log_message(self, *_):
        pass
