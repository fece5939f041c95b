import time
from concurrent.futures import ThreadPoolExecutor

from llmguard._utils.ids import generate_call_id
from llmguard.records import Call, Message, Prompt, ToolCall, ToolResult, Transcript
from llmguard.settings import Settings
from llmguard.store import calls, retention, run_lifecycle, runs
from llmguard.store.run_lifecycle import RunUpdate
from llmguard.store.timeline import load_timeline
from tests.support import get_metric_value, get_telemetry

NOW = time.time()


def build_call(run_id, step, at=NOW, **fields):
    return Call(generate_call_id(at + step), at + step, "w", "m", "t", "ok", 500, run_id=run_id, step=step, **fields)


def add_calls(store, records):
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        run_lifecycle.open_runs(db, [RunUpdate("run", call.run_id, call, call.at) for call in records])


def finish_runs(store, settings=None):
    return run_lifecycle.finish_idle_runs(store, settings or Settings(), get_telemetry(), NOW + 600)


def list_run_ids(store, **filters):
    with store.read() as db:
        found = runs.list_runs(db, "run", **filters)
        assert runs.count_runs(db, "run", **filters) == len(found)
    return [run.id for run in found]


def test_concurrent_workers_count_each_run_once(any_store):
    add_calls(any_store, [build_call(f"run {index}", step) for index in range(250) for step in (1, 2)])
    with ThreadPoolExecutor(4) as pool:
        row_counts = list(pool.map(finish_runs, [any_store] * 4))

    assert sum(row_counts) == get_metric_value("llmguard_runs_total", outcome="completed") == 250


def test_a_budget_applies_to_the_calls_of_all_processes(store):
    add_calls(
        store, [build_call(name, step, cost_usd=cost) for name, cost in (("a", 0.6), ("b", 0.4)) for step in (1, 2)]
    )
    finish_runs(store, Settings(workflows={"w": {"max_run_cost_usd": 1}}))

    assert list_run_ids(store, outcome="over_budget", workflow="w") == ["a"]


def test_erase_and_retention_delete_runs(any_store):
    old = NOW - 40 * 86400
    runs_by_id = {"erased": {"user_id": "u1"}, "expired": {"at": old}, "kept": {}}
    add_calls(any_store, [build_call(name, step, **fields) for name, fields in runs_by_id.items() for step in (1, 2)])
    finish_runs(any_store)
    retention.erase_user(any_store, "u1")
    retention.delete_expired_rows(any_store, Settings())

    assert list_run_ids(any_store) == ["kept"]


def test_one_stored_prompt_supplies_the_earlier_steps_and_pairs_parallel_results(store):
    tool_calls = tuple(ToolCall("search", f'{{"q": {index}}}', id=f"c{index}") for index in (1, 2))
    messages = (
        Message("user", "Search twice."),
        Message("assistant", 'On it.\n{"q": 1}\n{"q": 2}', tool_calls),
        Message("tool", "second", tool_call_id="c2"),
        Message("tool", "first", tool_call_id="c1"),
    )
    results = (ToolResult("search", True), ToolResult("search", False))
    records = [build_call("r", 1, tools=("search", "search")), build_call("r", 2, tool_results=results)]
    add_calls(store, records)
    with store.write() as db:
        calls.insert_texts(db, [calls.build_text_row(records[1].id, Transcript("Done.", Prompt(messages)), ["edited"])])
        first, second = load_timeline(db, "run", "r").steps

    assert (first.messages, first.answer, second.messages, second.answer) == (messages[:1], "On it.", (), "Done.")
    assert [(use.result, use.is_error) for use in first.tool_uses] == [("first", False), ("second", True)]
