"""The blocks of docs/frameworks.md, and what the tests of every framework share."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

import llmguard
from llmguard.store import calls, schema
from tests.support.provider import make_completion, make_response

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
ANSWER = "Refunds take five business days."
GOOD_ORDER, BAD_ORDER = '{"symbol": "AAPL", "quantity": 5}', '{"symbol": "AAPL", "quantity": "many"}'


class Order(BaseModel):
    symbol: str
    quantity: int


def refund_policy(country: str) -> str:
    """The refund policy of a country."""
    return ANSWER


def require_packages(**packages):
    """A mark that skips unless each module is there; the values are the packages to install."""
    missing = [package for module, package in packages.items() if not _is_installed(module.replace("__", "."))]
    return pytest.mark.skipif(bool(missing), reason=f"pip install {' '.join(missing)}")


def get_code_blocks(heading):
    section = PAGE.read_text(encoding="utf-8").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^```\w+[^\n]*\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def run_recipe(heading):
    """The names that the recipe defines."""
    names = {"__name__": "recipe"}
    exec(get_code_blocks(heading)[0], names)
    return SimpleNamespace(**names)


def get_recorded_calls(store, workflow):
    assert llmguard.flush(60, scores=True)
    with store.read() as db:
        rows = db.execute(schema.calls.select().filter_by(workflow=workflow).order_by(schema.calls.c.at))
        return [calls.decode_call(row) for row in rows]


def get_verdict(store, call):
    with store.read() as db:
        return calls.get_score(db, call.id).verdict


def get_check_outcomes(call):
    return {check.name: check.outcome for check in call.checks}


def make_tool_caller(arguments):
    """An answer that calls the request's first tool, on either API."""

    def answer(request):
        tool = request.json["tools"][0]
        function = {"name": tool.get("function", tool)["name"], "arguments": arguments}
        if request.path.endswith("/responses"):
            return make_response("", output=[{"type": "function_call", "id": "f1", "call_id": "t1", **function}])
        return make_completion(
            None, finish="tool_calls", tool_calls=[{"id": "t1", "type": "function", "function": function}]
        )

    return answer


def assert_recipe_recorded(store):
    (call,) = get_recorded_calls(store, "support")
    assert (call.status, call.model, call.prompt_template) == ("ok", "gpt-4o-mini", "support-v3")
    assert (call.input_tokens, call.output_tokens, call.failed_checks) == (30, 40, [])


def assert_stream_recorded(store):
    (call,) = get_recorded_calls(store, "streamed")
    assert (call.status, call.output_tokens) == ("ok", 40)
    assert call.ttft_ms is not None


def queue_misquoted_tool_result(provider):
    llmguard.configure(sample_rate=1)
    provider.script(make_tool_caller('{"country": "Canada"}'), "Refunds take 45 business days.")


def assert_agent_recorded(store):
    turn, answer = get_recorded_calls(store, "agent")
    assert (turn.tools, get_check_outcomes(turn)["tool_arguments"]) == (("refund_policy",), "pass")
    assert turn.run_id == answer.run_id is not None
    assert get_verdict(store, answer) in ("review", "reject")


def _is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
