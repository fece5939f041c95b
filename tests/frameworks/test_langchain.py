import pytest
from pydantic import ValidationError

import llmguard
from tests.frameworks import recipes
from tests.frameworks.recipes import ANSWER, BAD_ORDER, GOOD_ORDER, Order, get_check_outcomes, get_recorded_calls

pytestmark = recipes.require_packages(langchain="langchain", langchain_openai="langchain-openai")


@pytest.fixture(params=["chat", "responses"])
def model(request):
    return recipes.run_recipe("LangChain").model.model_copy(update={"use_responses_api": request.param == "responses"})


def test_recipe_records_call(store):
    assert recipes.run_recipe("LangChain").reply.text == ANSWER
    recipes.assert_recipe_recorded(store)


def test_async_calls_and_batches_on_threads_keep_their_labels(model, store, loop):
    with llmguard.watch("many"):
        model.batch(["one", "two", "three"])
        loop.run_until_complete(model.ainvoke("four"))
    assert [call.status for call in get_recorded_calls(store, "many")] == ["ok"] * 4


def test_stream_is_recorded_with_its_usage(model, store, provider):
    with llmguard.watch("streamed"):
        assert "".join(chunk.text for chunk in model.stream("Refunds?")) == ANSWER
    recipes.assert_stream_recorded(store)


def test_async_stream_is_recorded(model, store, loop):
    async def read_stream():
        return "".join([chunk.text async for chunk in model.astream("Refunds?")])

    with llmguard.watch("streamed"):
        assert loop.run_until_complete(read_stream()) == ANSWER
    recipes.assert_stream_recorded(store)


def test_structured_output_is_checked_against_its_schema(model, store, provider):
    provider.script(GOOD_ORDER, BAD_ORDER)
    extractor = model.with_structured_output(Order)
    with llmguard.watch("structured"):
        assert extractor.invoke("Buy 5 AAPL") == Order(symbol="AAPL", quantity=5)
        with pytest.raises(ValidationError):
            extractor.invoke("Buy many AAPL")
    assert [get_check_outcomes(call)["schema"] for call in get_recorded_calls(store, "structured")] == ["pass", "fail"]


def test_agent_answer_is_grounded_against_tool_result(model, store, provider):
    from langchain.agents import create_agent

    recipes.queue_misquoted_tool_result(provider)
    with llmguard.watch("agent"):
        create_agent(model, [recipes.refund_policy]).invoke({"messages": [("user", "Refunds?")]})
    recipes.assert_agent_recorded(store)
