import re

import pytest
from starlette.testclient import TestClient

from llmguard.evals.runner import EvalOptions, run_evaluation
from llmguard.web.app import build_app
from tests.evals.helpers import make_cases, write_golden_set
from tests.support import get_settings


@pytest.fixture
def web_client(any_store):
    return TestClient(build_app(any_store, get_settings()), base_url="http://localhost")


@pytest.fixture
def run_ids(any_store):
    """The ids of a passing run and of a later failing run whose outputs contain HTML."""
    functions = (lambda text: text.removeprefix("Say "), lambda text: "<script>wrong</script>")
    run_options = [
        EvalOptions(golden=write_golden_set(make_cases(16, category="count")), function=target) for target in functions
    ]
    return dict(
        zip(("base", "new"), (run_evaluation(options, get_settings()).id for options in run_options), strict=True)
    )


def test_empty_store_shows_eval_command(web_client):
    assert "llmguard eval" in web_client.get("/evals").text


def test_trend_and_run_pages_show_metrics(web_client, run_ids):
    trend = web_client.get("/evals").text
    assert "pass rate: 100%" in trend and "pass rate: 0%" in trend
    page = web_client.get(f"/evals/runs/{run_ids['new']}").text
    assert page.count("&lt;script&gt;wrong") == 16
    assert "<script>wrong" not in page
    assert web_client.get("/evals/runs/unknown%00").status_code == 400


def test_comparison_shows_regressed_cases(web_client, run_ids):
    page = web_client.get("/evals/compare", params=run_ids).text
    assert "Blocked" in page
    assert page.count("&lt;script&gt;wrong") == 16


def test_voting_is_blind_and_credits_selected_run(web_client, run_ids):
    page, choices = web_client.get("/evals/vote", params=run_ids).text, []
    while number := re.search(r'name="case" value="(\d+)"', page):
        assert "Base" not in page and "does not state" not in page
        choices.append("a" if page.index("wrong") > page.index("Answer B") else "b")
        form = {**run_ids, "case": number[1], "choice": choices[-1], "csrf": web_client.cookies["llmguard_csrf"]}
        web_client.post("/evals/vote", data=form)
        page = web_client.post("/evals/vote", data=form).text
    assert (len(choices), set(choices)) == (16, {"a", "b"})
    assert "new answer in 0 cases and the base in 16" in page
    swapped = web_client.get("/evals/compare", params={"base": run_ids["new"], "new": run_ids["base"]}).text
    assert "new answer in 16 cases and the base in 0" in swapped


def test_vote_without_csrf_token_is_rejected(web_client, run_ids):
    assert web_client.post("/evals/vote", data={**run_ids, "case": "0", "choice": "a"}).status_code == 403


def test_last_vote_is_undone_from_comparison(web_client, run_ids):
    web_client.get("/evals/vote", params=run_ids)
    form = {**run_ids, "csrf": web_client.cookies["llmguard_csrf"]}
    for number in range(16):
        page = web_client.post("/evals/vote", data={**form, "case": number, "choice": "tie"}).text
    assert "voted on all 16 pairs" in page and 'name="undo" value="15"' in page
    assert "1 to go" in web_client.post("/evals/vote", data={**form, "undo": 15}).text


def test_runs_with_equal_answers_say_that_there_is_nothing_to_vote_on(web_client):
    options = EvalOptions(golden=write_golden_set(make_cases(2)), function=lambda text: text)
    params = {name: run_evaluation(options, get_settings()).id for name in ("base", "new")}
    assert "the two runs gave the same answers" in web_client.get("/evals/vote", params=params).text


def test_case_ids_in_comparison_link_to_their_cases(web_client):
    golden = write_golden_set(make_cases(2, must_pass=True))
    functions = {"base": lambda text: text.removeprefix("Say "), "new": lambda _: "wrong"}
    params = {
        name: run_evaluation(EvalOptions(golden=golden, function=function), get_settings()).id
        for name, function in functions.items()
    }
    links = re.findall(r'<a href="([^"]*)">c1</a>', web_client.get("/evals/compare", params=params).text)
    assert len(links) == 2  # In the reason for blocking, and on the case.
    assert re.search(r'id="selected-case">\s*<div class="row">\s*<h2>c1<', web_client.get(links[0]).text)
