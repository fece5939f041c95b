import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from llmguard.records import Message, Prompt, Source, ToolCall, Transcript
from llmguard.settings import Settings
from llmguard.store import calls, retention, schema, text_nodes
from tests.support import get_telemetry
from tests.support.review import make_call


def make_messages(count, size=1000):
    return tuple(
        Message(("user", "assistant")[index % 2], f"message-{index}-".ljust(size, "x")) for index in range(count)
    )


def store_transcripts(store, transcripts, start=None, user_id=None):
    """Store one call per transcript, a second apart from `start`, and return the call ids."""
    start = start or time.time() - 3600
    records = [make_call(index, at=start + index, user_id=user_id) for index in range(len(transcripts))]
    rows = [calls.build_text_row(call.id, text, ["sampled"]) for call, text in zip(records, transcripts, strict=True)]
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        calls.insert_texts(db, rows)
    return [call.id for call in records]


def load_transcripts(store, call_ids):
    with store.read() as db:
        return [calls.get_transcript(db, call_id) for call_id in call_ids]


def read_node_contents(store):
    with store.read() as db:
        return b"".join(db.scalars(sa.select(schema.text_nodes.c.content)))


PROMPT_BUILDERS = {
    "full_history": lambda history: history,
    "changing_system_prompt": lambda history: (Message("system", f"This is turn {len(history)}."), *history),
    "sliding_window": lambda history: history[-200:],
}


@pytest.mark.parametrize("build_prompt", PROMPT_BUILDERS.values(), ids=PROMPT_BUILDERS)
def test_chat_is_stored_in_linear_space(store, build_prompt):
    messages, sizes = make_messages(800), []
    empty_size = retention._get_used_bytes(store)
    for first_turn in (0, 200):
        prompts = [Prompt(build_prompt(messages[: 2 * turn + 1])) for turn in range(first_turn, first_turn + 200)]
        transcripts = [Transcript("Yes.", prompt) for prompt in prompts]
        call_ids = store_transcripts(store, transcripts, start=time.time() - 3600 + first_turn)
        sizes.append(retention._get_used_bytes(store) - empty_size)
    assert sizes[1] < min(2.3 * sizes[0], 2_500_000)
    assert read_node_contents(store).count(b"message-7-") == 1
    assert load_transcripts(store, call_ids[::66]) == transcripts[::66]


def test_transcripts_round_trip(any_store):
    tool_messages = (
        Message("assistant", "", (ToolCall("search", '{"q": "é"}', id="call_1"),)),
        Message("tool", "nul \0 and 😀 " * 100, tool_call_id="call_1"),
    )
    transcripts = [
        Transcript("empty"),
        Transcript("short", Prompt(make_messages(2, size=20)), (Source("s"),)),
        Transcript("single", Prompt(make_messages(1), partial=True)),
        Transcript("tools", Prompt(tool_messages), (Source("a" * 600, "id", "tenant"), Source("a" * 600))),
        Transcript("repeated", Prompt(make_messages(1) * 100), (Source("b" * 600),) * 3),
        Transcript("long", Prompt(make_messages(1200, size=20))),
    ]
    assert load_transcripts(any_store, store_transcripts(any_store, transcripts)) == transcripts


def test_message_is_deleted_with_the_last_call_that_contains_it(any_store):
    messages = make_messages(60)
    old_transcripts = [Transcript("", Prompt(messages[:count])) for count in range(1, 61)]
    store_transcripts(any_store, old_transcripts, start=time.time() - 40 * 86_400, user_id="u1")
    recent = [Transcript("", Prompt(messages[20:]))]
    recent_ids = store_transcripts(any_store, recent, user_id="u1")
    retention.delete_expired_rows(any_store, Settings())
    assert b"message-19-" not in read_node_contents(any_store)
    assert load_transcripts(any_store, recent_ids) == recent
    retention.erase_user(any_store, "u1")
    assert read_node_contents(any_store) == b""


def test_size_limit_deletes_shared_messages(store):
    messages = make_messages(300, size=10_000)
    transcripts = [Transcript("", Prompt(messages[index : index + 5])) for index in range(296)]
    call_ids = store_transcripts(store, transcripts)
    retention.enforce_size_limit(store, Settings(limits={"store_megabytes": 2}), get_telemetry())
    assert 2**20 < retention._get_used_bytes(store) <= 2 * 2**20
    assert load_transcripts(store, [call_ids[0], call_ids[-1]]) == [None, transcripts[-1]]


def test_concurrent_writers_keep_reference_counts_exact(any_store):
    items = [b"item %d" % index for index in range(60)]

    def add_and_remove_trees(seed):
        generator = random.Random(seed)
        for _ in range(15):
            sequence = items[generator.randrange(3) : generator.choice((30, 31, 60))]
            root_id, nodes = text_nodes.build_tree(sequence)
            with any_store.write() as db:
                text_nodes.add_references(db, [root_id], nodes)
            with any_store.write() as db:
                assert text_nodes.load_items(db, root_id) == sequence
                text_nodes.remove_references(db, [root_id])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_and_remove_trees, range(4)))
    assert read_node_contents(any_store) == b""


def test_deleted_tree_loads_as_none(store):
    root_id, _ = text_nodes.build_tree([b"a", b"b"])
    with store.read() as db:
        assert text_nodes.load_items(db, root_id) is None
