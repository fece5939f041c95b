import csv
import json
import stat
import time
from pathlib import Path

import pytest

from llmguard.cli.doctor import run_diagnostics
from llmguard.evals.golden import read_golden
from llmguard.records import Transcript
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from tests.support.review import PROMPT, SOURCE, add_call, create_web_client, make_review_settings


def add_labeled_call(store, number, label, **call):
    queue.submit_label(store, make_review_settings(), "first", add_call(store, number, **call), label)


def test_exported_corrections_and_rejections_are_readable_by_eval(any_store, run_cli):
    add_labeled_call(any_store, 0, ReviewLabel("edit", "factual_error", correction="Returns take 30 days."))
    add_labeled_call(any_store, 1, ReviewLabel("reject", "tone"))
    add_labeled_call(any_store, 2, ReviewLabel("edit", "incomplete", correction="null"), answer='{"days": 9}')
    add_labeled_call(any_store, 3, ReviewLabel("approve"))
    add_labeled_call(any_store, 4, ReviewLabel("reject", "tone"), answer=Transcript("It came with no prompt."))
    assert json.loads(run_cli("export", "--out", "golden.jsonl", "--json").stdout)["written"] == 3
    assert stat.S_IMODE(Path("golden.jsonl").stat().st_mode) == 0o600
    cases = {case.category: case for case in read_golden("golden.jsonl")}
    assert all(case.must_pass and case.sources == (SOURCE,) for case in cases.values())
    assert cases["tone"].messages == PROMPT.messages
    assert cases["tone"].rejected == "Returns take 90 days."
    assert cases["factual_error"].expected == "Returns take 30 days."
    assert cases["incomplete"].expected is None


@pytest.mark.parametrize("answer", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_csv_export_escapes_formula_prefixes(store, answer):
    add_labeled_call(store, 0, ReviewLabel("reject", "tone", note=answer), answer=answer)
    (row,) = csv.DictReader(
        create_web_client(store).get("/review/export?format=csv").content.decode("utf-8-sig").splitlines()
    )
    assert row["rejected_output"] == row["review_note"] == f"'{answer}"


def test_export_requires_force_to_overwrite(store, run_cli):
    Path("golden.jsonl").write_text("mine")
    assert run_cli("export", "--out", "golden.jsonl").returncode == 2
    assert Path("golden.jsonl").read_text() == "mine"


def list_expiry_warnings():
    return [diagnostic.message for diagnostic in run_diagnostics(None, None) if diagnostic.part == "review"]


@pytest.mark.parametrize("exporter", ["command", "download"])
def test_queue_and_doctor_warn_of_expiring_cases_until_they_are_exported(store, run_cli, exporter):
    client, rejection = create_web_client(store), ReviewLabel("reject", "tone")
    add_labeled_call(store, 0, rejection)
    assert list_expiry_warnings() == []
    add_labeled_call(store, 1, rejection, at=time.time() - 27 * 86_400)
    client.get("/review/export?workflow=another")
    assert "1 corrected or rejected answer has not been exported" in client.get("/review").text
    assert list_expiry_warnings()[0].startswith("the text of 1 unexported golden case expires")
    exported = run_cli("export").stdout if exporter == "command" else client.get("/review/export").text
    assert len(exported.splitlines()) == 2
    assert "not been exported" not in client.get("/review").text
    assert list_expiry_warnings() == []
