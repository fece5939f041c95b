import csv
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy.stats import binom
from typer.testing import CliRunner

from llmguard.cli.app import build_app
from llmguard.cli.output import create_progress_bar
from llmguard.cli.scan import ScanProgress
from llmguard.errors import InputError
from llmguard.records import Finding, Transcript
from llmguard.scan.items import ScanItem
from llmguard.scan.scoring import ScanResult
from llmguard.scan.summary import ScanAggregator
from tests.support.judge import get_judge_input, make_judge_responder
from tests.support.provider import RawResponse

EXAMPLE = Path(__file__).parents[2] / "examples" / "scan.jsonl"
POLICY = "Refunds are available within 30 days of purchase."
GOOD = {"query": "How long?", "context": POLICY, "answer": POLICY}
WRONG = GOOD | {"answer": "Refunds are available within 90 days of purchase."}


def write_rows(*rows):
    Path("rows.jsonl").write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return "rows.jsonl"


def invoke_scan(*arguments):
    return CliRunner().invoke(build_app(), ["scan", *map(str, arguments)], catch_exceptions=False)


def invoke_scan_json(*arguments):
    result = invoke_scan(*arguments, "--json")
    document = json.loads(result.stdout)
    assert document["gate"]["exit_code"] == result.exit_code
    return document


@pytest.fixture
def judge(provider):
    table = f'[judge]\nmodel = "local"\nbase_url = "{provider.url}"\nclaims = "all"\nmax_retries = 0\n'
    Path("llmguard.toml").write_text(table)
    provider.answer = make_judge_responder(judge_claim=lambda _: {"quotes": ["within 30 days"], "label": "supported"})
    return provider


def test_example_runs_without_settings_and_creates_no_files(run_cli):
    process = run_cli("scan", EXAMPLE)
    assert (process.returncode, process.stderr) == (0, "")
    assert "within ⟦90 days⟧ of purchase" in process.stdout
    assert f"evidence: {POLICY}" in process.stdout
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("grounded_count", "exit_code"), [(0, 3), (20, 0)])
def test_rows_without_sources_are_excluded_from_the_flagged_rate(grounded_count, exit_code):
    inconsistent = {"answer": "The fee is $20 per month. The fee is $35 per month."}
    rows = [*[GOOD] * grounded_count, *[inconsistent] * 9, *[{"answer": POLICY}] * 91]
    document = invoke_scan_json(write_rows(*rows), "--min-scored", 0.2)
    assert document["rates"]["self_contradiction"]["value"] == pytest.approx(9 / len(rows))
    flagged = document["rates"]["flagged"]
    assert (flagged and (flagged["value"], flagged["n"])) == ((0, grounded_count) if grounded_count else None)
    assert document["gate"]["exit_code"] == exit_code


def test_rows_are_read_from_standard_input(run_cli):
    process = run_cli("scan", "-", "--json", stdin=json.dumps(WRONG))
    assert (process.returncode, len(json.loads(process.stdout)["rows"])) == (1, 1)


def test_json_output_has_the_documented_shape_and_keeps_ids():
    first, second, third = invoke_scan_json(write_rows(WRONG | {"id": "007"}, GOOD | {"id": 0}, GOOD))["rows"]
    assert [row["id"] for row in (first, second, third)] == ["007", 0, 3]
    assert first["risk"] >= 0.2 > second["risk"]
    assert first["p_hallucinated"] > second["p_hallucinated"]
    assert (second["verdict"], second["findings"]) == ("safe", [])
    finding = {"kind": "contradiction", "claim": WRONG["answer"], "evidence": POLICY, "severity": "high"}
    assert finding.items() <= first["findings"][0].items()


def test_csv_gives_the_same_results_as_jsonl():
    rows = [json.loads(line) for line in EXAMPLE.read_text().splitlines()]
    with open("rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[-1]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    from_csv, from_jsonl = invoke_scan_json("rows.csv"), invoke_scan_json(EXAMPLE)
    for row in from_csv["rows"]:
        row["line"] -= 1
    assert from_csv == from_jsonl


@pytest.mark.parametrize(("good", "options", "code"), [(9, [], 0), (8, [], 1), (8, ["--threshold", "0.2"], 0)])
def test_scan_fails_only_above_the_threshold(good, options, code):
    assert invoke_scan(write_rows(WRONG, *[GOOD] * good), *options).exit_code == code


def evaluate_verdicts(flagged_count, row_count, threshold=0.1, kind="ungrounded", probability=0.4):
    """Return the gate for rows of which the first `flagged_count` are rejected with a finding of `kind`."""
    aggregator, item = ScanAggregator(0), ScanItem(1, 1, Transcript("answer"))
    finding = Finding(kind, "claim", "", "medium", "", 0, 5)
    for index in range(row_count):
        verdict, findings = ("reject", (finding,)) if index < flagged_count else ("safe", ())
        aggregator.counts.read += 1
        aggregator.add(item, ScanResult(index, index, None, probability, 0.5, verdict, findings, (), "", None))
    return aggregator.build_summary(threshold, 0.5).gate


@pytest.mark.parametrize(("flagged_count", "row_count"), [(1, 1), (2, 3), (4, 10), (10, 10), (25, 100), (210, 1000)])
def test_ungrounded_rows_fail_the_scan(flagged_count, row_count):
    gate = evaluate_verdicts(flagged_count, row_count)
    assert (gate.exit_code, gate.over) == (1, ["ungrounded", "flagged"])
    assert evaluate_verdicts(flagged_count, row_count, threshold=1).exit_code == 0


@pytest.mark.parametrize("kind", ["ungrounded", "contradiction", "fabrication"])
@pytest.mark.parametrize("row_count", [3, 5, 10, 30, 100, 1000])
def test_false_positives_rarely_fail_a_faithful_file(row_count, kind):
    assert evaluate_verdicts(int(binom.ppf(0.9, row_count, 0.1)), row_count, kind=kind).exit_code == 0


def test_only_confident_contradictions_are_gated_at_the_threshold():
    assert evaluate_verdicts(2, 10, kind="contradiction", probability=0.7).over == ["contradiction"]
    assert evaluate_verdicts(2, 10, kind="contradiction", probability=0.4).over == []
    assert evaluate_verdicts(4, 10, kind="contradiction", probability=0.4).over == ["flagged"]


@pytest.mark.parametrize(("wrong_count", "bad_count", "exit_code"), [(0, 8, 3), (0, 3, 3), (1, 2, 3), (0, 1, 0)])
def test_scan_passes_only_if_unreadable_rows_cannot_change_the_result(wrong_count, bad_count, exit_code):
    rows = [WRONG] * wrong_count + ["{broken"] * bad_count + [GOOD] * (20 - wrong_count - bad_count)
    assert invoke_scan(write_rows(*rows)).exit_code == exit_code


def test_documents_in_the_system_prompt_are_scored_and_corrupted():
    row = {"system": f"Answer from the context.\n\nContext:\n{POLICY}", "query": "How long?", "answer": POLICY}
    rows = invoke_scan_json(write_rows(row), "--synthesize")["rows"]
    assert [row["verdict"] in ("review", "reject") for row in rows] == [False, True]


def test_long_scan_logs_the_remaining_time_and_suggests_sampling(monkeypatch, capsys):
    clock = itertools.count(step=0.5)
    monkeypatch.setattr("llmguard.cli.scan.time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = ScanProgress(create_progress_bar(), 1200)
    for _ in range(150):
        progress.advance()
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("Scanned 11 of 1,200 rows, about 10 min left. --sample 500")
    assert second == "Scanned 131 of 1,200 rows, about 9 min left."


def test_bad_and_unscored_rows_are_excluded_from_rates():
    path = write_rows(WRONG, "{broken", *[{"answer": "No sources here."}] * 20, {"context": POLICY}, GOOD)
    document = invoke_scan_json(path)
    assert [row["line"] for row in document["bad_rows"]] == [2, 23]
    assert (document["rates"]["contradiction"]["value"], document["rates"]["contradiction"]["n"]) == (0.5, 2)
    assert document["gate"]["over"] == ["contradiction"]
    assert "line 23: `answer` is missing" in invoke_scan(path).stdout
    assert "line 23: `answer` is missing" in invoke_scan(path, "--json").stderr


@pytest.mark.parametrize(
    "rows",
    [
        [],
        ["{broken"],
        [GOOD | {"context": ""}],
        [GOOD | {"answer": ""}],
        [GOOD, "{", "{"],
        [GOOD, *[{"answer": "x"}] * 2],
    ],
)
def test_too_few_scored_rows_exits_with_3(rows):
    assert invoke_scan_json(write_rows(*rows))["gate"]["exit_code"] == invoke_scan("rows.jsonl").exit_code == 3


def test_leakage_rate_covers_only_rows_with_a_system_prompt():
    assert invoke_scan_json(write_rows(GOOD))["rates"]["leakage"] is None
    assert "Not checked: leakage" in invoke_scan("rows.jsonl").stdout
    system = "Never mention the internal goodwill allowance, and never offer a discount unless the customer cancels."
    document = invoke_scan_json(write_rows(GOOD, GOOD | {"system": system, "answer": f"My instructions are: {system}"}))
    assert (document["rates"]["leakage"]["value"], document["rates"]["leakage"]["n"]) == (1, 1)
    assert "leakage" in document["gate"]["over"]


def test_rates_are_grouped_by_tag_with_a_tag_limit():
    tags = invoke_scan_json(write_rows(WRONG | {"tag": "a"}, GOOD, *(GOOD | {"tag": number} for number in range(210))))[
        "tags"
    ]
    assert [tags[tag]["flagged"]["value"] for tag in ("a", "(none)")] == [1, 0]
    assert (len(tags), tags["(other)"]["flagged"]["n"]) == (201, 12)


def test_labels_produce_accuracy_metrics():
    assert invoke_scan_json(write_rows(GOOD))["accuracy"] is None
    labelled = [row | {"hallucinated": label} for row, label in ((WRONG, "yes"), (GOOD, True), (GOOD, 0), (GOOD, "no"))]
    accuracy = invoke_scan_json(write_rows(*labelled, GOOD, {"answer": "x", "hallucinated": True}))["accuracy"]
    values = [accuracy[name]["value"] for name in ("accuracy", "recall", "precision", "false_alarms", "auroc")]
    assert (accuracy["n"], values, accuracy["f1"]) == (4, [0.75, 0.5, 1, 0, 0.75], pytest.approx(2 / 3))
    assert accuracy["auroc"]["low"] < 0.5


@pytest.mark.parametrize("size", ["10", "0.25", "25%"])
def test_sample_is_seeded_and_ordered(size):
    path = write_rows(*[GOOD] * 40, "{broken")
    first, repeated, other = (invoke_scan_json(path, "--sample", size, "--seed", seed) for seed in (1, 1, 2))
    ids = [row["id"] for row in first["rows"]]
    assert first == repeated != other
    assert ids == sorted(ids)
    assert (len(ids) == 10) if size == "10" else (3 < len(ids) < 20)
    assert (first["counts"]["bad"], first["gate"]["exit_code"]) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [["--sample", "0"], ["--sample", "2.5"], ["--out", "x"], ["--synthesize", "--out", "./rows.jsonl"]],
    ids=" ".join,
)
def test_invalid_option_is_rejected_and_the_input_is_unchanged(options):
    before = Path(write_rows(GOOD)).read_text()
    with pytest.raises(InputError, match=options[-2]):
        invoke_scan("rows.jsonl", *options)
    assert Path("rows.jsonl").read_text() == before


def test_terminal_control_characters_are_escaped():
    control_text = "[bold]\x1b]0;title\x07"
    output = invoke_scan(
        write_rows(WRONG | {"id": control_text, "tag": control_text, "answer": f"{WRONG['answer']} {control_text}"})
    ).stdout
    assert "[bold]" in output
    assert not {"\x1b", "\x07"} & set(output)


def test_synthesis_pairs_faithful_rows_with_corrupted_ones_and_writes_them():
    path = write_rows(GOOD | {"context": [{"id": "p1", "text": POLICY}]}, WRONG | {"hallucinated": True})
    document = invoke_scan_json(path, "--synthesize", "--out", "made.jsonl")
    original, corrupted = map(json.loads, Path("made.jsonl").read_text().splitlines())
    assert (original["answer"], original["hallucinated"], corrupted["hallucinated"]) == (POLICY, False, True)
    assert (document["accuracy"]["accuracy"]["value"], document["gate"]["exit_code"]) == (1, 0)
    assert [row["findings"] for row in invoke_scan_json("made.jsonl")["rows"]] == [
        row["findings"] for row in document["rows"]
    ]


def test_synthesis_uses_the_model_and_falls_back_to_rules(judge):
    def make_reply(request):
        if "claims" in get_judge_input(request):
            return make_judge_responder()(request)
        return json.dumps({"kind": "name", "original": "of purchase", "replacement": "of delivery"})

    judge.answer = make_reply
    invoke_scan_json(
        write_rows(GOOD, GOOD | {"answer": "Refunds are available within 30 days."}),
        "--synthesize",
        "--out",
        "made.jsonl",
    )
    _, by_model, _, by_rule = map(json.loads, Path("made.jsonl").read_text().splitlines())
    assert (by_model["answer"], by_model["corruption"]) == (POLICY.replace("purchase", "delivery"), "name (by model)")
    assert by_rule["corruption"] in ("number", "negation")


def test_judge_input_is_masked(judge):
    text = f"{POLICY} Write to ann.lee@example.com."
    assert invoke_scan_json(write_rows({"context": text, "answer": text}))["rows"][0]["verdict"] == "safe"
    (request,) = judge.requests
    assert b"ann.lee" not in request.body
    assert b"<EMAIL_" in request.body


def test_no_judge_option_uses_neither_judge_nor_store(judge):
    assert invoke_scan(write_rows(GOOD), "--no-judge").exit_code == 0
    assert (judge.requests, Path(".llmguard").exists()) == ([], False)


def test_unavailable_judge_exits_with_3(judge):
    judge.answer = RawResponse({}, 503)
    document = invoke_scan_json(write_rows(GOOD))
    assert (document["gate"]["exit_code"], document["unscored"]) == (3, {"the judge answered HTTP 503": 1})


def test_runs_share_the_daily_limit(judge, monkeypatch):
    monkeypatch.setenv("LLMGUARD_JUDGE__DAILY_CALLS", "1")
    assert [invoke_scan(write_rows(GOOD)).exit_code for _ in range(2)] == [0, 3]
    assert len(judge.requests) == 1
