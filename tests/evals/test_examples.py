import json
import subprocess

import pytest

from llmguard.evals.golden import read_golden
from llmguard.testing import assert_eval
from tests.evals.helpers import EXAMPLES, get_last_message, write_golden_set
from tests.support import require_program

REQUIREMENT = """As a buyer, I want to save my basket so that I can pay later.
Acceptance criteria:
- The basket is there after I sign in again."""


@pytest.fixture(autouse=True)
def example_settings(monkeypatch):
    monkeypatch.setenv("LLMGUARD_CONFIG", str(EXAMPLES / "llmguard.toml"))
    monkeypatch.syspath_prepend(EXAMPLES / "domain_checks")


@pytest.mark.parametrize(
    ("workflow", "cases", "prompt"),
    [("trade_extraction", "golden.jsonl", "prompt.txt"), ("support_rag", "golden.yaml", "prompt.yaml")],
)
def test_expected_answers_meet_the_gates_of_each_example(provider, workflow, cases, prompt):
    rows = read_golden(EXAMPLES / workflow / cases)

    def make_expected_reply(request):
        case = next(case for case in rows if get_last_message(request).strip().endswith(case.messages[-1].text) and all(
            source.text in get_last_message(request) for source in case.sources
        ))  # fmt: skip
        if case.required_keywords:
            return next(part for part in case.sources[0].text.split(". ") if case.required_keywords[0] in part)
        return case.expected if isinstance(case.expected, str) else json.dumps(case.expected)

    provider.answer = make_expected_reply
    options = {"model": "m", "base_url": provider.url, "workflow": workflow, "prompt": EXAMPLES / workflow / prompt}
    run = assert_eval(EXAMPLES / workflow / cases, **options)
    assert len(run.cases) >= 20
    assert (run.metrics["pass_rate"].value, "adversarial" in run.categories) == (1, True)


@pytest.mark.parametrize(
    ("workflow", "answer", "expected_error"),
    [
        ("user_stories", REQUIREMENT, None),
        ("user_stories", REQUIREMENT.replace(" so that I can pay later", ""), "Valuable"),
        ("user_stories", REQUIREMENT.partition("\n")[0], "Testable"),
        ("user_stories", REQUIREMENT + "\n- It depends on the sign-in story, etc.", "Independent.*Estimable"),
        ("test_cases", "```python\ndef test_sum():\n    assert 1 + 1 == 2\n```", None),
        ("test_cases", "def test_zero():\n    with pytest.raises(ZeroDivisionError):\n        1 / 0", None),
        ("test_cases", "def test_sum():\n    # assert it works\n    assert True", "no assertion in test_sum"),
        ("test_cases", "Here you go!", "not Python"),
    ],
)
def test_domain_checks_run_in_eval(workflow, answer, expected_error):
    cases = write_golden_set([{"input": "Write one."}])
    if expected_error:
        with pytest.raises(AssertionError, match=expected_error):
            assert_eval(cases, lambda _: answer, workflow=workflow)
    else:
        assert assert_eval(cases, lambda _: answer, workflow=workflow).metrics["format"].value == 1


def test_github_actions_example_passes_actionlint():
    process = subprocess.run(
        [require_program("actionlint"), EXAMPLES / "github-actions/evals.yml"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (0, "")
