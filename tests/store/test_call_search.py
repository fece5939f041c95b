import itertools

import pytest

from llmguard.records import CheckResult
from llmguard.store import calls
from llmguard.store.call_filter import CallFilter
from llmguard.store.call_search import list_calls
from tests.support.review import make_call

CHECK_RESULTS = (CheckResult("parse", "fail"),), (CheckResult("tool_name", "fail"),), (), ()
CALLS = [
    make_call(
        index,
        at=1000 + index,
        workflow="abc"[index % 3],
        model="rare" if index < 4 else "common",
        user_id=f"u{index % 5}",
        status="error" if index % 7 == 0 else "ok",
        checks=CHECK_RESULTS[index % 4],
    )
    for index in range(90)
]
FILTERS = {"workflow": "a", "model": "rare", "user_id": "u0", "status": "error", "check": "parse"}


@pytest.fixture
def db(any_store):
    with any_store.write() as connection:
        calls.insert_calls(connection, [calls.build_call_row(call) for call in CALLS])
        yield connection


def fetch_all_pages(db, filters):
    call_ids, before_id = [], "g"
    while before_id:
        rows, before_id = list_calls(db, CallFilter(**filters), before_id, 4)
        call_ids += [row.id for row in rows]
    return call_ids


def test_pagination_returns_each_match_once_newest_first(db):
    for names in itertools.chain.from_iterable(itertools.combinations(FILTERS, size) for size in range(4)):
        filters = {name: FILTERS[name] for name in names}
        expected = [
            call.id
            for call in reversed(CALLS)
            if all(
                value in call.failed_checks if name == "check" else getattr(call, name) == value
                for name, value in filters.items()
            )
        ]
        assert fetch_all_pages(db, filters) == expected, filters


def test_check_filter_escapes_like_wildcards(db):
    assert [len(fetch_all_pages(db, {"check": name})) for name in ("%", "pars_", "tool", "tool_name", "any")] == [
        0,
        0,
        0,
        23,
        46,
    ]


def test_distinct_values_and_time_range(db):
    assert calls.list_distinct_values(db, "workflow") == ["a", "b", "c"]
    assert calls.get_time_range(db) == (1000, 1089)
