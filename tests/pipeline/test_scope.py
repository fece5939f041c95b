import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmguard
import llmguard.testing
from llmguard.pipeline.scope import current_watch
from tests.support import create_completion


def get_current_workflow():
    return current_watch.get() and current_watch.get().scope.workflow


def test_blocks_nest_and_share_a_run(client, get_log_events):
    with llmguard.watch("outer", prompt_template="v1", user_id="u1") as outer:
        with llmguard.watch(tag="fx"):
            create_completion(client)
        with llmguard.watch("inner") as inner:
            create_completion(client)
    create_completion(client)
    assert [(e["workflow"], e["prompt_template"], e["user_id"], e["tag"], e["run_id"]) for e in get_log_events()] == [
        ("outer", "v1", "u1", "fx", outer.run_id),
        ("inner", "unversioned", "u1", None, outer.run_id),
        ("default", "unversioned", None, None, get_log_events()[2]["call_id"]),
    ]
    assert (len(outer.calls), len(inner.calls), outer.id) == (2, 1, inner.id)


def test_block_with_no_call_has_not_passed():
    with llmguard.watch() as call:
        assert (call.id, call.output, call.checks, call.passed) == (None, "", [], False)


def test_watch_decorates_functions_coroutines_and_generators():
    @llmguard.watch("a")
    def run_function():
        return get_current_workflow()

    @llmguard.watch("b")
    async def run_coroutine():
        return get_current_workflow()

    @llmguard.watch("c")
    def iter_items():
        sent = yield get_current_workflow()
        yield sent, get_current_workflow()

    @llmguard.watch("d")
    async def iter_items_async():
        yield get_current_workflow()

    async def collect_items():
        return [(item, get_current_workflow()) async for item in iter_items_async()]

    steps = iter_items()
    assert (run_function(), asyncio.run(run_coroutine()), asyncio.run(collect_items())) == ("a", "b", [("d", None)])
    assert (next(steps), get_current_workflow(), steps.send(1)) == ("c", None, (1, "c"))


@pytest.mark.parametrize(
    ("value", "texts"), [("one", ["one"]), (iter(["a", llmguard.Source("b")]), ["a", "b"]), ({"k": 1}, ['{"k": 1}'])]
)
def test_watch_accepts_strings_iterables_and_dicts_as_sources(value, texts):
    with llmguard.watch(sources=value) as call:
        assert [source.text for source in call.scope.sources] == texts


def test_stable_prompt_is_named_by_its_fingerprint_and_a_changing_one_is_not(client, get_log_events):
    for workflow, instructions in [*[("stable", "Be brief.")] * 2, ("stable", "Be kind.")] + [
        ("changing", f"Today's context: {number}") for number in range(12)
    ]:
        with llmguard.watch(workflow):
            create_completion(client, messages=[{"role": "system", "content": instructions}])
    names = [event["prompt_template"] for event in get_log_events()]
    assert names[0] == names[1] != names[2]
    assert names[0].startswith("auto-") and names[2].startswith("auto-")
    assert set(names[5:]) == {"unversioned"}


def test_assert_passed_reports_each_reason(client):
    with llmguard.testing.capture() as captured:
        create_completion(client, response_format={"type": "json_object"})
    with pytest.raises(AssertionError, match=r"parse \(fail\)"):
        llmguard.testing.assert_passed(captured)


def test_bind_carries_the_block_into_a_thread_pool(client, get_log_events):
    def make_call(text):
        return create_completion(client, text)

    with ThreadPoolExecutor(4) as pool:
        with llmguard.watch("batch", user_id="u1") as block:
            list(pool.map(block.bind(make_call), "abcdef"))
            pool.submit(llmguard.watch(tag="nested").bind(make_call), "g").result()
        pool.submit(make_call, "h").result()
    assert len(block.calls) == 7
    labels = Counter((event["workflow"], event["user_id"], event["tag"]) for event in get_log_events())
    assert labels == {("batch", "u1", None): 6, ("batch", "u1", "nested"): 1, ("default", None, None): 1}
