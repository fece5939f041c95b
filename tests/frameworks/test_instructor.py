import pytest

import llmguard
from tests.frameworks import recipes
from tests.frameworks.recipes import (
    ANSWER,
    BAD_ORDER,
    GOOD_ORDER,
    Order,
    get_check_outcomes,
    get_recorded_calls,
    make_tool_caller,
)
from tests.support import get_metric_value

pytestmark = recipes.require_packages(instructor="instructor")


@pytest.fixture
def recipe(provider):
    provider.script(make_tool_caller(GOOD_ORDER))
    return recipes.run_recipe("Instructor")


def build_arguments(response_model=Order):
    return {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Buy."}], "response_model": response_model}


def create_schema_mode_client(recipe):
    return recipe.instructor.from_openai(recipe.client.client, mode=recipe.instructor.Mode.JSON_SCHEMA)


def test_recipe_records_call_and_edited_field(recipe, store):
    (call,) = get_recorded_calls(store, "trade_extraction")
    assert (recipe.order.quantity, call.tools, get_check_outcomes(call)["tool_arguments"]) == (5, ("Order",), "pass")
    assert get_metric_value("llmguard_field_feedback_total", field="quantity", outcome="edited") == 1
    assert get_metric_value("llmguard_field_feedback_total", field="symbol", outcome="kept") == 1


def test_plain_call_is_recorded(recipe, store):
    with llmguard.watch("support", prompt_template="support-v3"):
        assert recipe.client.create(**build_arguments(None)).choices[0].message.content == ANSWER
    recipes.assert_recipe_recorded(store)


def test_failure_before_reask_is_recorded(recipe, store, provider):
    provider.script(make_tool_caller(BAD_ORDER), make_tool_caller(GOOD_ORDER))
    with llmguard.watch("structured"):
        assert recipe.client.create(**build_arguments(), max_retries=2).quantity == 5
    assert [call.failed_checks for call in get_recorded_calls(store, "structured")] == [["tool_arguments"], []]


def test_schema_mode_is_checked_as_an_answer(recipe, store, provider):
    provider.script(BAD_ORDER, GOOD_ORDER)
    with llmguard.watch("structured"):
        assert create_schema_mode_client(recipe).create(**build_arguments(), max_retries=2).quantity == 5
    assert [get_check_outcomes(call)["schema"] for call in get_recorded_calls(store, "structured")] == ["fail", "pass"]


def test_partial_stream_is_checked_when_complete(recipe, store, provider):
    provider.script(GOOD_ORDER)
    with llmguard.watch("streamed"):
        *_, last = create_schema_mode_client(recipe).create_partial(**build_arguments())
    assert last.quantity == 5
    recipes.assert_stream_recorded(store)
    assert get_check_outcomes(get_recorded_calls(store, "streamed")[0])["schema"] == "pass"
