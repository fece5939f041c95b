import pytest

import llmguard
from tests.frameworks import recipes
from tests.frameworks.recipes import ANSWER, BAD_ORDER, GOOD_ORDER, Order, get_check_outcomes, get_recorded_calls

pytestmark = recipes.require_packages(agents="openai-agents")


@pytest.fixture(params=["chat_completions", "responses"])
def recipe(request, loop):
    import agents

    agents.set_tracing_disabled(True)
    agents.set_default_openai_api(request.param)
    return recipes.run_recipe("OpenAI Agents SDK")


def test_recipe_records_call(recipe, store):
    assert recipe.result.final_output == ANSWER
    recipes.assert_recipe_recorded(store)


def test_streamed_run_keeps_its_labels_when_read_after_the_block(recipe, store, loop):
    async def read_stream():
        with llmguard.watch("streamed"):
            run = recipe.Runner.run_streamed(recipe.agent, "Refunds?")
        async for _ in run.stream_events():
            pass
        return run.final_output

    assert loop.run_until_complete(read_stream()) == ANSWER
    recipes.assert_stream_recorded(store)


def test_output_type_is_checked_against_its_schema(recipe, store, provider):
    from agents import ModelBehaviorError

    provider.script(GOOD_ORDER, BAD_ORDER)
    extractor = recipe.agent.clone(output_type=Order)
    with llmguard.watch("structured"):
        assert recipe.Runner.run_sync(extractor, "Buy 5 AAPL").final_output == Order(symbol="AAPL", quantity=5)
        with pytest.raises(ModelBehaviorError):
            recipe.Runner.run_sync(extractor, "Buy many AAPL")
    assert [get_check_outcomes(call)["schema"] for call in get_recorded_calls(store, "structured")] == ["pass", "fail"]


def test_agent_answer_is_grounded_against_tool_result(recipe, store, provider):
    from agents import function_tool

    recipes.queue_misquoted_tool_result(provider)
    with llmguard.watch("agent"):
        recipe.Runner.run_sync(recipe.agent.clone(tools=[function_tool(recipes.refund_policy)]), "Refunds?")
    recipes.assert_agent_recorded(store)
