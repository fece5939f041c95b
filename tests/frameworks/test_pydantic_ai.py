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

pytestmark = recipes.require_packages(pydantic_ai="'pydantic-ai-slim[openai]'")


@pytest.fixture(params=["OpenAIChatModel", "OpenAIResponsesModel"])
def agent_with(request, loop):
    from pydantic_ai.models import openai

    recipe = recipes.run_recipe("Pydantic AI")
    model = getattr(openai, request.param)("gpt-4o-mini", provider=recipe.provider)
    return lambda **options: recipe.Agent(model, **options)


def test_recipe_records_call(store, loop):
    assert recipes.run_recipe("Pydantic AI").result.output == ANSWER
    recipes.assert_recipe_recorded(store)


def test_streamed_run_is_recorded(agent_with, store, loop):
    async def read_stream():
        async with agent_with().run_stream("Refunds?") as run:
            return await run.get_output()

    with llmguard.watch("streamed"):
        assert loop.run_until_complete(read_stream()) == ANSWER
    recipes.assert_stream_recorded(store)


def test_output_tool_failure_before_retry_is_recorded(agent_with, store, provider):
    provider.script(make_tool_caller(BAD_ORDER), make_tool_caller(GOOD_ORDER))
    with llmguard.watch("structured"):
        assert agent_with(output_type=Order).run_sync("Buy 5 AAPL").output == Order(symbol="AAPL", quantity=5)
    assert [call.failed_checks for call in get_recorded_calls(store, "structured")] == [["tool_arguments"], []]


def test_native_output_is_checked_against_its_schema(agent_with, store, provider):
    from pydantic_ai import NativeOutput

    provider.script(BAD_ORDER, GOOD_ORDER)
    with llmguard.watch("structured"):
        assert agent_with(output_type=NativeOutput(Order)).run_sync("Buy 5 AAPL").output.quantity == 5
    assert [get_check_outcomes(call)["schema"] for call in get_recorded_calls(store, "structured")] == ["fail", "pass"]


def test_agent_answer_is_grounded_against_tool_result(agent_with, store, provider):
    recipes.queue_misquoted_tool_result(provider)
    with llmguard.watch("agent"):
        agent_with(tools=[recipes.refund_policy]).run_sync("Refunds?")
    recipes.assert_agent_recorded(store)
