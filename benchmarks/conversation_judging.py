"""Measure the CPU time to rebuild a stored run and to build the judge's input from it, by the run's length.

Usage: python benchmarks/conversation_judging.py
"""

import json
import tempfile
import time
import timeit

from llmguard._utils.ids import get_id_prefix
from llmguard.judge.conversation import build_conversation_input
from llmguard.records import Call, Message, Prompt, ToolCall, ToolResult, Transcript
from llmguard.review.subjects import build_reply_message, load_conversation
from llmguard.settings import JudgeSettings
from llmguard.store import Store, calls

STEP_COUNTS = (20, 200)
MAX_INPUT_CHARS = JudgeSettings(model="judge").max_input_chars


def store_run(store: Store, step_count: int) -> Call:
    """Store a simulated run in which every call has the whole history, and return its last call."""
    messages = [Message("system", "Follow the refund policy. " * 200), Message("user", "Refund my orders.")]
    started_at = time.time() - step_count
    with store.write() as db:
        for index in range(step_count):
            call = Call(
                f"{get_id_prefix(started_at + index)}{index:020x}",
                started_at + index,
                *("agent", "model", "v1"),
                status="ok",
                latency_ms=500,
                tools=("get_order",),
                tool_results=(ToolResult("get_order"),) if index else (),
                run_id="run",
            )
            tool_call = ToolCall("get_order", json.dumps({"order": index}), id=str(index))
            transcript = Transcript("", Prompt(tuple(messages)), tool_calls=(tool_call,))
            calls.insert_calls(db, [calls.build_call_row(call)])
            calls.insert_texts(db, [calls.build_text_row(call.id, transcript, ["sampled"])])
            result = Message("tool", f"Order {index} was delivered. " * 40, tool_call_id=tool_call.id)
            messages += [build_reply_message(transcript), result]
    return call


def measure_run(store: Store, step_count: int) -> None:
    last_call = store_run(store, step_count)

    def build_input() -> str:
        with store.read() as db:
            transcript = load_conversation(db, "run", last_call)
        assert transcript is not None
        return json.dumps(build_conversation_input(transcript.prompt, (), MAX_INPUT_CHARS)[0])

    seconds = min(timeit.repeat(build_input, timer=time.process_time, number=1, repeat=5))
    print(f"{step_count} steps: {1000 * seconds:.1f} ms, {len(build_input()):,} characters for the judge")


def main() -> None:
    for step_count in STEP_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            store = Store.open(f"sqlite:///{directory}/llmguard.db")
            measure_run(store, step_count)
            store.close()


if __name__ == "__main__":
    main()
