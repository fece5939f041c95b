import pytest

import llmguard
from llmguard.records import Source
from llmguard.sources import parse_sources
from tests.support import create_completion, get_check_outcomes


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("one", [Source("one")]),
        (b"one", [Source("one")]),
        ([None, " ", {}, Source("one", 1, 2)], [Source("one", "1", "2")]),
        ({"text": "one", "id": 7, "tenant": "acme"}, [Source("one", "7", "acme")]),
        ({"title": "Returns", "page_content": "one", "url": "/a"}, [Source("Returns\none", "/a")]),
        ({"text": "one", "tenant": "a", "n": 2}, [Source('{"text": "one", "tenant": "a", "n": 2}', None, "a")]),
        ({"tenant": "Ann", "rent": 900}, [Source('{"tenant": "Ann", "rent": 900}')]),
    ],
)
def test_parse_sources(value, expected):
    assert list(parse_sources(value)) == expected


def test_tenant_leak_runs_for_dict_sources_in_watch(client, provider):
    provider.answer = text = "The Globex contract renews on the first of March at a price of 48,000 dollars a year."
    with llmguard.watch(tenant="acme", sources=[{"text": text, "id": "contract", "tenant": "globex"}]) as block:
        create_completion(client)
    assert block.scope.sources == (Source(text, "contract", "globex"),)
    assert get_check_outcomes(block)["tenant_leak"] == "fail"
