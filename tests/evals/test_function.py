import asyncio
import json
from pathlib import Path

import openai
import pytest
from pydantic import BaseModel

import llmguard
from llmguard.evals import reporting
from llmguard.evals.runner import EvalOptions, run_evaluation
from llmguard.store.schema import calls
from llmguard.testing import assert_eval
from tests.evals.helpers import make_cases, make_echo_reply, write_golden_set
from tests.support import get_metric_value, get_settings
from tests.support.provider import RawResponse


def strip_prefix(text):
    return text.removeprefix("Say ")


def test_function_output_does_not_corrupt_the_json(run_cli):
    Path("app.py").write_text("print('hi')\ndef answer(text, context):\n    print(text)\n    return context[0]\n")
    rows = [{"input": "Where?", "context": "Paris", "expected": "Paris"}]
    process = run_cli("eval", write_golden_set(rows), "--function", "app.py:answer", "--json")
    assert json.loads(process.stdout)["metrics"]["accuracy"]["value"] == 1
    assert "cannot import app:nothing" in run_cli("eval", write_golden_set(rows), "--function", "app:nothing").stderr


def test_function_can_be_async_and_return_a_model_or_none():
    class Order(BaseModel):
        n: int

    async def extract_order(order_data):
        await asyncio.sleep(0)
        return Order(n=order_data["n"]) if order_data else None

    run = assert_eval(
        write_golden_set([{"input": {"n": 1}, "expected": {"n": 1}}, {"input": {}, "expected": None}]), extract_order
    )
    assert [case.output for case in run.cases] == ['{"n": 1}', "null"]


def test_exception_fails_the_case_without_exposing_its_message():
    with pytest.raises(AssertionError, match="c0: the function raised ValueError at test_function") as raised:
        assert_eval(write_golden_set(make_cases(1)), lambda text: int(text))
    assert "Say" not in str(raised.value)


def test_wrapped_client_calls_are_priced_but_not_recorded(provider, store):
    client = llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="key", max_retries=0))

    def request_completion(text):
        with llmguard.watch("count") as call:
            client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": text}])
        return call.output

    provider.answer = make_echo_reply
    assert assert_eval(write_golden_set(make_cases(3)), request_completion).metrics["cost_usd"].value == pytest.approx(
        2.85e-5
    )
    llmguard.flush()
    with store.read() as connection:
        assert (connection.execute(calls.select()).all(), get_metric_value("llmguard_calls_total")) == ([], 0)
    provider.answer = RawResponse({}, 503)
    with pytest.raises(AssertionError, match="could not be scored"):
        assert_eval(write_golden_set(make_cases(3)), request_completion)


def test_assert_eval_requires_all_cases_without_gates_or_a_baseline():
    def fail_first_case(text):
        return "" if text == "Say 0" else strip_prefix(text)

    cases = write_golden_set(make_cases(40))
    with pytest.raises(AssertionError, match="39 of 40"):
        assert_eval(cases, fail_first_case)
    assert_eval(cases, fail_first_case, gates={"accuracy": 0.9})
    Path("base.json").write_bytes(reporting.encode_run(assert_eval(cases, strip_prefix)))
    assert_eval(cases, fail_first_case, baseline="base.json")
    with pytest.raises(AssertionError, match="pass rate fell by 100"):
        assert_eval(cases, lambda text: "No idea.", baseline="base.json")


@pytest.mark.parametrize(("resume", "pass_rate"), [(None, 0), (False, 0), (True, 0.5)])
def test_function_answers_are_reused_only_on_request(resume, pass_rate):
    def answer_from_prompt_file(text):
        if Path("prompt.txt").read_text() == "changed":
            return "No idea."
        if text == "Say 1":
            raise ConnectionError
        return strip_prefix(text)

    def evaluate_with_prompt(prompt, **options):
        Path("prompt.txt").write_text(prompt)
        golden = write_golden_set(make_cases(2))
        return run_evaluation(EvalOptions(golden=golden, function=answer_from_prompt_file, **options), get_settings())

    assert "--resume" in evaluate_with_prompt("original").notes[0]
    assert evaluate_with_prompt("changed", resume=resume).metrics["pass_rate"].value == pass_rate
