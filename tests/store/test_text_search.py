import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from llmguard.errors import InputError
from llmguard.masking import Masker
from llmguard.records import Message, Prompt, Source, ToolCall, Transcript
from llmguard.settings import Settings
from llmguard.store import Store, calls, retention, schema, search_index, text_search
from llmguard.store.call_filter import CallFilter
from llmguard.store.call_search import count_calls, list_calls
from llmguard.store.transfer import copy_store
from llmguard.telemetry import Telemetry
from tests.support.review import make_call

INSTRUCTIONS = Message("system", "Answer politely and briefly. " * 30)


def add_texts(store, transcripts, first_number=0, **fields):
    records = [make_call(first_number + index, **fields) for index in range(len(transcripts))]
    text_rows = [
        calls.build_text_row(call.id, Transcript(item) if isinstance(item, str) else item, ["sampled"])
        for call, item in zip(records, transcripts, strict=True)
    ]
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        calls.insert_texts(db, text_rows)
    return [call.id for call in records]


def make_transcript(answer, *questions):
    return Transcript(answer, Prompt((INSTRUCTIONS, *(Message("user", question) for question in questions))))


def find_ids(store, query):
    assert text_search.index_pending_texts(store)
    with store.read() as db:
        call_ids = {row.id for row in list_calls(db, CallFilter(q=query), page_size=400).rows}
        assert count_calls(db, CallFilter(q=query)) == len(call_ids)
    return call_ids


def read_index_content(store):
    if store.is_postgres:
        with store.read() as db:
            return repr(db.execute(sa.text("SELECT tokens FROM search_text")).all()).encode()
    return b"".join(path.read_bytes() for path in Path(".llmguard").glob("llmguard.db*") if path.suffix != ".db-shm")


def count_rows(store, table):
    with store.read() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(table))


def test_query_is_text_and_never_syntax(any_store):
    tool_call = ToolCall("issue_refund", '{"name": "Jos\\u00e9", "note": "first\\nsecond"}')
    transcripts = [
        make_transcript("Order ORD-1234 can't be returned, AND NOT exchanged.", "Where are my boots?"),
        Transcript("Ord 99 has 1234 items.", sources=(Source("Crème brûlée in der Straße, Łódź", "menu-7"),)),
        make_transcript("东京的退款已经处理。환불이 완료되었습니다 👍", "ｶﾞｲﾄﾞ and Возврат"),
        Transcript("", tool_calls=(tool_call,)),
    ]
    call_ids = add_texts(any_store, transcripts)
    expected = {
        0: ["ORD-1234", "ord-1234?", "can't", "can’t", "AND NOT", "boots returned", '"my boots"', '"boots', "(boots*"],
        1: ["creme BRULEE", "cre\u0300me", "strasse", "lodz", "menu-7", "^items:", "-99"],
        2: ["退款", "退", "东京 处理", "환불", "👍", "ガイド", "возврат"],
        3: ["issue_refund", "josé", "second", '{"name": "José"}'],
        None: [
            '"boots my"',
            "boots items",
            "款退",
            '"boot"',
            "boo",
            '"',
            "*",
            "'",
            "a:b & !c",
            "NEAR(a b)",
            "\\",
            "x" * 1999,
        ],
    }
    for index, queries in expected.items():
        for query in queries:
            assert find_ids(any_store, query) == (set() if index is None else {call_ids[index]}), query
    assert find_ids(any_store, "politely") == {call_ids[0], call_ids[2]}
    with pytest.raises(InputError, match="at most 2,000 characters"):
        find_ids(any_store, "x" * 2001)


def test_query_with_personal_data_finds_its_surrogate(store):
    masker = Masker(store.mask_key)
    call_ids = add_texts(store, [masker.mask(f"Sent to {name}@example.org today") for name in ("sam", "kim")])
    assert find_ids(store, "sent sam@example.org") == {call_ids[0]}


def test_phrase_is_found_anywhere_in_a_large_text(any_store):
    words = [f"word{index}" for index in range(120_000)]
    [call_id] = add_texts(any_store, [make_transcript("Done.", f"{' '.join(words)} {'é' * 5000}")])
    for start in (0, 8800, 8900, 9000, 119_800):
        assert find_ids(any_store, " ".join(words[start : start + 150])) == {call_id}


def test_search_equals_a_scan_after_random_writes_and_erasures(any_store, monkeypatch):
    monkeypatch.setattr(search_index, "DOCUMENTS_PER_SHARD", 40)
    rng, vocabulary, stored = random.Random(0), [f"w{index}" for index in range(150)], {}
    for round_number in range(8):
        questions = [" ".join(rng.sample(vocabulary, 2)) for _ in range(12)]
        transcripts = [make_transcript(rng.choice(vocabulary), *questions[:end]) for end in range(1, 13)]
        user_id = f"u{round_number % 3}"
        call_ids = add_texts(any_store, transcripts, 100 * round_number, user_id=user_id)
        for call_id, item in zip(call_ids, transcripts, strict=True):
            text = " ".join([item.answer, *(message.text for message in item.prompt.messages)])
            stored[call_id] = (user_id, set(text.split()))
        if round_number % 2:
            erased_id = f"u{rng.randrange(3)}"
            retention.erase_user(any_store, erased_id)
            stored = {call_id: item for call_id, item in stored.items() if item[0] != erased_id}
        for words in (rng.sample(rng.choice(questions).split(), 1), rng.choice(questions).split(), ["politely", "w7"]):
            expected = {call_id for call_id, (_, tokens) in stored.items() if tokens.issuperset(words)}
            assert find_ids(any_store, " ".join(words)) == expected
    for index in range(3):
        retention.erase_user(any_store, f"u{index}")
    assert [count_rows(any_store, table) for table in (schema.search_documents, schema.search_links)] == [0, 0]


@pytest.mark.parametrize("operation", ["erase", "retention"])
def test_deleted_text_leaves_no_trace_in_the_index(any_store, operation):
    old_time = time.time() - 40 * 86_400
    for index in range(20):  # Each batch is a segment of the index, and some of them get merged.
        add_texts(any_store, [make_transcript("quokka", "zebu")], index, user_id="u1", at=old_time)
        add_texts(any_store, [make_transcript("wombat", "yak")], 100 + index, user_id="u2")
        text_search.index_pending_texts(any_store)
    if operation == "erase":
        retention.erase_user(any_store, "u1")
    else:
        retention.delete_expired_rows(any_store, Settings())
    content = read_index_content(any_store)
    assert [word in content for word in (b"uokka", b"zebu", b"ombat")] == [False, False, True]
    with any_store.read() as db:
        assert not text_search.has_pending_texts(db)
    assert [len(find_ids(any_store, query)) for query in ("quokka", "wombat politely yak")] == [0, 20]


def test_size_limit_counts_the_index_and_keeps_the_newest_texts(store):
    rng, start = random.Random(0), time.time() - 3600
    for index in range(100):
        [newest_id] = add_texts(store, [f"marker {rng.randbytes(8000).hex(' ', 5)}"], index, at=start + index)
    text_search.index_pending_texts(store)
    retention.enforce_size_limit(store, Settings(limits={"store_megabytes": 2}), Telemetry())
    assert retention._get_used_bytes(store) <= 2 * 2**20
    call_ids = find_ids(store, "marker")
    assert newest_id in call_ids
    assert len(call_ids) == count_rows(store, schema.calls) > 20


def test_index_grows_linearly_with_the_length_of_a_run(store):
    row_counts = []
    for step_count in (20, 200):
        questions = [f"Step {index} of {step_count}" for index in range(step_count)]
        add_texts(store, [make_transcript("ok", *questions[: end + 1]) for end in range(step_count)], step_count)
        assert len(find_ids(store, f'"step 10 of {step_count}"')) == step_count - 10
        row_counts.append(count_rows(store, schema.search_documents) + count_rows(store, schema.search_links))
    assert row_counts[1] - row_counts[0] < 25 * row_counts[0]  # Quadratic growth would be 100 times.


def test_moved_store_is_searchable(store, postgres_url):
    add_texts(store, [make_transcript("quokka", "zebu")], user_id="u1")
    text_search.index_pending_texts(store)
    add_texts(store, [make_transcript("wombat", "zebu")], 1)
    copy_store(Settings().store, postgres_url, lambda *_: None)
    with closing(Store.open(postgres_url)) as target:
        assert [len(find_ids(target, query)) for query in ("quokka", "wombat", "zebu politely")] == [1, 1, 2]


def test_concurrent_indexing_writing_and_deletion_leave_a_consistent_index(any_store):
    def write_and_delete(user_number):
        for round_number in range(4):
            transcripts = [make_transcript("quokka", *map(str, range(end))) for end in range(1, 10)]
            add_texts(any_store, transcripts, 1000 * user_number + 10 * round_number, user_id=f"u{user_number}")
            text_search.index_pending_texts(any_store)
            with any_store.write() as db:
                query = sa.select(schema.calls.c.id).filter_by(user_id=f"u{user_number}")
                calls.delete_texts(db, db.scalars(query).all() if round_number < 3 else [])
            text_search.purge_deleted_texts(any_store)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(write_and_delete, range(3)))
    assert [len(find_ids(any_store, query)) for query in ("quokka politely 0", "8")] == [27, 3]


def test_word_finds_its_inflections_unless_it_is_quoted(any_store):
    answers = ["refund", "refunds", "refunded", "refundable", "policies", "boxes", "planes cared", "shipped"]
    call_ids = add_texts(any_store, answers)
    expected = {"refund": [0, 1, 2], "refunds": [0, 1, 2], '"refund"': [0], "policy": [4], "box": [5], "ship": [7]}
    for query, indexes in (expected | {"plan": [], "car": [], "plane care": [6]}).items():
        assert find_ids(any_store, query) == {call_ids[index] for index in indexes}, query


def test_retention_removes_expired_words_from_the_pages_of_the_postgres_index(postgres_url):
    def has_word(store):
        with store.read() as db:
            db.exec_driver_sql("CHECKPOINT")
            return b"quokka" in db.scalar(
                sa.text("SELECT pg_read_binary_file(pg_relation_filepath('search_text_by_token'))")
            )

    with closing(Store.open(postgres_url)) as store:
        add_texts(store, ["quokka"])
        text_search.index_pending_texts(store)
        assert has_word(store)
        retention.delete_expired_rows(store, Settings(), time.time() + 400 * 86400)
        assert not has_word(store)
