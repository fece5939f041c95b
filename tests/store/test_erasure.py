import json
import time
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from msgspec.structs import asdict

from llmguard.pipeline.labels import sanitize_identifier
from llmguard.records import SCORE_JOB, Feedback, Job, Labels, Message, Prompt, Run, Source, Transcript
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from llmguard.settings import Settings
from llmguard.store import Store, calls, jobs, retention, schema, text_search
from llmguard.telemetry import Telemetry
from tests.support.review import add_call, make_review_settings


def store_user_data(store, index, user_id, marker, **call_fields):
    """Write `marker` to every column that can contain a user's text."""
    messages = (Message("system", "Shared instructions. " * 30), Message("user", f"{marker} question"))
    transcript = Transcript(f"{marker} answer", Prompt(messages), (Source(f"{marker} source " * 50),))
    run_ids = {"run": f"{marker[:20]}-run-id", "session": f"{marker[:20]}-session-id"}
    call_fields |= {"run_id": run_ids["run"], "session_id": run_ids["session"]}
    call_id = add_call(store, index, answer=transcript, user_id=user_id, **call_fields)
    store_conversation_rows(store, call_id, run_ids, user_id, marker)
    text_search.index_pending_texts(store)
    label = ReviewLabel("edit", "tone", note=f"{marker[:20]} note", correction=f"{marker} correction")
    queue.submit_label(store, make_review_settings(), "first", call_id, label)
    with store.write() as db:
        jobs._insert_embedded_jobs(db, [Job(SCORE_JOB, call_id)])
        for feedback_id in (call_id, f"{call_id[:-4]}elsewhere"):
            calls.upsert_feedback(
                db,
                Feedback(feedback_id, time.time(), Labels("w", "m", "p"), "edited", final=f"{marker} final"),
                user_id,
            )
    return call_id


def store_conversation_rows(store, call_id, run_ids, user_id, marker):
    with store.write() as db:
        at = calls.get_call(db, call_id).at
        for kind, run_id in run_ids.items():
            run = Run(kind, run_id, "w", "m", "p", at, at + 1)  # It has no `user_id`, so only its calls lead to it.
            db.execute(schema.runs.insert().values(**asdict(run), awaits_tool=False))
            score = {"kind": kind, "conversation_id": run_id, "at": at, "workflow": "w", "verdict": "safe"}
            db.execute(
                schema.conversation_scores.insert().values(call_id=f"{call_id}-{kind}", score=marker.encode(), **score)
            )
        db.execute(schema.review_skips.insert().values(call_id=call_id, reviewer=marker[:20], at=at))
        template = {"workflow": "w", "name": call_id, "at": at, "instructions": marker, "schema": "", "tools": ""}
        db.execute(schema.prompt_templates.insert().values(user_id=user_id, **template))


def dump_all_rows(store):
    with store.read() as db:
        return repr([db.execute(table.select()).all() for table in schema.metadata.sorted_tables])


def test_erase_deletes_only_the_user_from_every_table(any_store, run_cli):
    stored_id = sanitize_identifier("sam@example.org")
    erased_id, retained_id = (
        store_user_data(any_store, 0, stored_id, "quokka"),
        store_user_data(any_store, 1, "another", "wombat"),
    )
    marker_count = dump_all_rows(any_store).count("wombat")
    assert json.loads(run_cli("erase", "sam@example.org", "--dry-run", "--json").stdout) == {
        "calls": 2,
        "deleted": {},
        "calls_without_user": 0,
    }
    assert run_cli("erase", "sam@example.org").returncode == 0
    remaining_rows = dump_all_rows(any_store)
    assert not any(value in remaining_rows for value in ("quokka", erased_id, stored_id))
    assert retained_id in remaining_rows
    assert remaining_rows.count("wombat") == marker_count > 0
    assert "Shared instructions" in remaining_rows


def test_erase_deletes_labels_of_expired_calls(any_store):
    store_user_data(any_store, 0, "u1", "quokka", at=time.time() - 40 * 86_400)
    retention.delete_expired_rows(any_store, make_review_settings())
    assert "'u1'" in dump_all_rows(any_store)
    retention.erase_user(any_store, "u1")
    assert not any(value in dump_all_rows(any_store) for value in ("quokka", "'u1'", "'tone'"))


def count_conversation_rows(store):
    tables = (schema.runs, schema.conversation_scores, schema.review_skips, schema.prompt_templates)
    with store.read() as db:
        return [db.scalar(sa.select(sa.func.count()).select_from(table)) for table in tables]


def test_retention_deletes_expired_runs_and_templates(any_store):
    store_user_data(any_store, 0, "u1", "quokka", at=time.time() - 40 * 86_400)
    store_user_data(any_store, 1, "u2", "wombat")
    retention.delete_expired_rows(any_store, make_review_settings())
    assert count_conversation_rows(any_store) == [2, 2, 1, 1]


def test_size_limit_deletes_runs_and_templates_with_their_calls(store):
    store_user_data(store, 0, "u1", "quokka " * 10_000, at=time.time() - 7200)
    store_user_data(store, 1, "u2", "wombat")
    megabytes = retention._get_used_bytes(store) // 2**20
    retention.enforce_size_limit(store, Settings(limits={"store_megabytes": megabytes}), Telemetry())
    assert count_conversation_rows(store) == [2, 2, 1, 1]


def test_erase_removes_words_from_the_file_of_the_postgres_index(postgres_url):
    read_file = "SELECT pg_read_binary_file(pg_relation_filepath('search_text_by_token'))"
    with closing(Store.open(postgres_url)) as store:
        for index, marker in enumerate(("quokka", "wombat")):
            store_user_data(store, index, f"u{index}", marker)
        retention.erase_user(store, "u0")
        with store.write() as db:
            db.exec_driver_sql("CHECKPOINT")
            content = db.scalar(sa.text(read_file))
    assert (b"quokka" in content, b"wombat" in content) == (False, True)


def test_erase_overwrites_text_in_sqlite_files(store):
    store_user_data(store, 0, "user-quokka", "quokka " * 3000)
    store_user_data(store, 1, "another", "wombat")
    retention.erase_user(store, "user-quokka")
    content = b"".join(path.read_bytes() for path in Path(".llmguard").glob("llmguard.db*") if path.suffix != ".db-shm")
    assert b"wombat" in content
    assert b"quokka" not in content


def test_erase_reports_calls_without_a_user(any_store, run_cli):
    call_ids = [add_call(any_store, index, user_id=user_id) for index, user_id in enumerate([None, None, None, "u2"])]
    with any_store.write() as db:
        calls.upsert_feedback(db, Feedback(call_ids[0], time.time(), Labels("w", "m", "p"), "accepted"), "u3")
    assert "no user id, and so were not searched: 2." in run_cli("erase", "u1").stdout
