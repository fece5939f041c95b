import pytest

from llmguard.checks import check, clear_checks
from llmguard.errors import InputError
from llmguard.records import Source, ToolCall
from tests.checks.helpers import get_failed_checks, make_choice, run_checks


@pytest.fixture(autouse=True)
def _no_checks_left():
    clear_checks()
    yield
    clear_checks()


def never(output):
    return False


def test_the_plain_form_runs_on_every_workflow():
    @check
    def positive(output):
        return output.json["quantity"] > 0

    assert not get_failed_checks('{"quantity": 1}')
    assert get_failed_checks('{"quantity": 0}') == {"positive"}


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [(True, "pass"), (None, "pass"), (False, "fail"), ("why", "fail"), (0, "fail"), ((False, "why"), "error")],
)
def test_what_a_check_returns(answer, outcome):
    check(name="mine")(lambda output: answer)
    result = run_checks("Hi")["mine"]
    assert (result.outcome, bool(result.reason)) == (outcome, outcome != "pass")


def test_a_check_sees_the_call():
    seen = []
    check(name="look")(seen.append)
    run_checks("Hi", system="Be kind.", user="Hello", sources=(Source("doc"),), tenant="acme")
    (output,) = seen
    assert (output.text, output.json, output.prompt.query, output.tenant) == ("Hi", None, "Hello", "acme")
    assert output.sources == (Source("doc"),)


def test_a_check_that_raises_is_an_error_and_the_others_run():
    check(name="broken")(lambda output: {}[output.text])
    check(never)
    results = run_checks("private")
    assert (results["broken"].outcome, results["broken"].reason) == ("error", "the check raised KeyError")
    assert results["never"].outcome == "fail"


def test_a_reason_is_masked():
    check(name="echo")(lambda output: output.text)
    reason = run_checks("jane@acme.io blue-heron", settings={"secrets": ["blue-heron"]})["echo"].reason
    assert reason.startswith("<EMAIL_")
    assert "heron" not in reason


def test_a_check_for_some_workflows_runs_only_there():
    check(workflows=["default"], name="here")(never)
    check(workflows="other", name="there")(never)
    assert get_failed_checks("Hi") == {"here"}


@pytest.mark.parametrize("reference", ["never", f"{__name__}:never"])
def test_a_check_that_a_workflow_lists_runs_only_there(reference):
    check(never)
    assert get_failed_checks("Hi", workflow={"checks": [reference]}) == {"never"}
    assert not get_failed_checks("Hi", settings={"workflows": {"other": {"checks": [reference]}}})


def test_a_listed_function_is_imported(tmp_path, monkeypatch):
    (tmp_path / "house_rules.py").write_text("def polite(output):\n    return 'please' in output.text\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert get_failed_checks("Hi", workflow={"checks": ["house_rules:polite"]}) == {"polite"}


@pytest.mark.parametrize("reference", ["gone", "no_such_module:gone"])
def test_a_listed_check_that_is_missing_is_an_error(reference):
    assert run_checks("Hi", workflow={"checks": [reference]})["gone"].outcome == "error"


def test_tool_turns_are_checked_only_on_request():
    check(never)
    check(name="no_delete", tool_turns=True)(lambda output: output.tool_calls[0].name != "delete")
    results = run_checks(make_choice(tool_calls=(ToolCall("delete", "{}"),)))
    assert results["no_delete"].outcome == "fail"
    assert "never" not in results


def test_a_check_that_could_not_work_is_refused_at_once():
    async def later(output): ...

    check(never)
    for register in (lambda: check(later), lambda: check(name="pii")(never), lambda: check(name="never")(print)):
        with pytest.raises(InputError):
            register()
