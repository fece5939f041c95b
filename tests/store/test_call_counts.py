import random
import time

import pytest

from llmguard.store.call_counts import CallCounter
from llmguard.store.call_filter import CallFilter
from llmguard.store.call_search import count_calls
from tests.support.review import make_call
from tests.web.helpers import store_feedback, store_traffic


@pytest.mark.parametrize("workflow", [None, "a"])
def test_totals_equal_those_of_call_list_at_edges_of_window(any_store, workflow):
    generator, until = random.Random(0), time.time() // 60 * 60 - 600
    since = until - 86_400
    starts = [edge + offset for edge in (since, until) for offset in (-3601, -3000, -1, 0, 0.5, 1, 60)]
    traffic = [
        make_call(number, start, workflow=generator.choice("ab"), latency_ms=generator.choice([0, 2000, 3_100_000]))
        for number, start in enumerate(starts * 4)
    ]
    store_traffic(any_store, [(call, None) for call in traffic])
    for call in traffic:
        outcome = generator.choice(["accepted", "edited", "edited", "rejected"])
        fields = tuple((name, outcome == "edited" and generator.random() < 0.7) for name in ("side", "side", "size"))
        store_feedback(any_store, call, outcome, call.at, fields)
    selections = [
        {"time": "end"},
        {"time": "feedback", "feedback": "negative"},
        *({"time": "feedback", "signal": "fields", "subject": name} for name in ("side", "size", "any")),
    ]
    filters = [CallFilter(workflow=workflow, since=since, until=until, **fields) for fields in selections]
    with any_store.read() as db:
        expected = [count_calls(db, call_filter) for call_filter in filters]
        assert list(map(CallCounter(db).count_calls, filters)) == expected and all(expected)
