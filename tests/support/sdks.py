"""Clients of the Anthropic, Google and AWS SDKs for a `FakeProvider`, and responses in their formats."""

import base64
import json
import os
import struct
import zlib
from unittest import mock

from tests.support.provider import RawResponse, encode_events, make_stream

API_KEY = "fakekey0a1b2c3d4e5f6a7b8c9d"
AWS_ACCESS_KEY_ID = "FAKEACCESSKEYID00001"
AWS_SECRET_KEY = "fakeawssecret0a1b2c3d4e5f6a7b"
AWS_SESSION_TOKEN = "fakeawssession0a1b2c3d4e5f6a7b"
CLAUDE_MODEL = "claude-haiku-4-5"
GEMINI_MODEL = "gemini-2.5-flash"
NOVA_MODEL = "us.amazon.nova-micro-v1:0"


def get_origin(provider):
    return provider.url.removesuffix("/v1")


def create_anthropic_client(base_url, class_name="Anthropic", **options):
    import anthropic

    if "Bedrock" in class_name:
        credentials = {"aws_access_key": AWS_ACCESS_KEY_ID, "aws_secret_key": AWS_SECRET_KEY}
        credentials |= {"aws_session_token": AWS_SESSION_TOKEN, "aws_region": "us-east-1"}
    elif "Vertex" in class_name:
        credentials = {"access_token": API_KEY, "region": "us-east5", "project_id": "project"}
    else:
        credentials = {"api_key": API_KEY}
    return getattr(anthropic, class_name)(base_url=base_url, **{"max_retries": 0, **credentials, **options})


def create_gemini_client(base_url, *, vertex=False, **http_options):
    from google import genai
    from google.oauth2.credentials import Credentials

    options = {"api_key": API_KEY}
    if vertex:
        options = {"vertexai": True, "project": "project", "location": "us-central1"}
        options["credentials"] = Credentials(API_KEY)
    return genai.Client(**options, http_options={"base_url": base_url, **http_options})


def create_bedrock_client(base_url, service_name="bedrock-runtime", attempts=1):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": attempts, "mode": "standard"})
    with mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"):
        return boto3.client(
            service_name,
            region_name="us-east-1",
            endpoint_url=base_url,
            aws_access_key_id=AWS_ACCESS_KEY_ID,
            aws_secret_access_key=AWS_SECRET_KEY,
            aws_session_token=AWS_SESSION_TOKEN,
            config=config,
        )


def make_message(*content, stop_reason="end_turn", **usage):
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": CLAUDE_MODEL}
    usage = {"input_tokens": 30, "output_tokens": 40, **usage}
    return {**head, "content": blocks, "stop_reason": stop_reason, "usage": usage}


def make_message_events(*texts):
    return [
        {"type": "message_start", "message": make_message(stop_reason=None, output_tokens=1)},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}} for text in texts),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 40}},
        {"type": "message_stop"},
    ]


def make_message_stream(events):
    return make_stream([f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events])


def make_candidate(*content, finish_reason="STOP", **usage):
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish_reason}
    usage = {"promptTokenCount": 30, "candidatesTokenCount": 40, **usage}
    return {"candidates": [candidate], "modelVersion": GEMINI_MODEL, "responseId": "r1", "usageMetadata": usage}


def make_candidate_stream(*texts):
    chunks = [make_candidate(text, finish_reason=None) for text in texts[:-1]]
    return make_stream(encode_events(*chunks, make_candidate(texts[-1])))


def make_converse_response(*content, stop_reason="end_turn", **usage):
    message = {"role": "assistant", "content": [{"text": item} if isinstance(item, str) else item for item in content]}
    usage = {"inputTokens": 30, "outputTokens": 40, "totalTokens": 70, **usage}
    return {"output": {"message": message}, "stopReason": stop_reason, "usage": usage, "metrics": {"latencyMs": 1}}


def encode_frame(event_type, payload, message_type="event"):
    """Encode one frame of an AWS event stream."""
    headers = {":message-type": message_type, f":{message_type}-type": event_type, ":content-type": "application/json"}
    header_bytes = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in headers.items()
    )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(header_bytes) + len(body), len(header_bytes))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + header_bytes + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def make_converse_frames(*texts):
    return [
        encode_frame("messageStart", {"role": "assistant"}),
        *(encode_frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}) for text in texts),
        encode_frame("messageStop", {"stopReason": "end_turn"}),
        encode_frame("metadata", {"usage": make_converse_response()["usage"], "metrics": {"latencyMs": 1}}),
    ]


def make_invoke_frames(events):
    return [encode_frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}) for event in events]


def make_frame_stream(frames, **options):
    return RawResponse(frames, headers={"content-type": "application/vnd.amazon.eventstream"}, **options)
