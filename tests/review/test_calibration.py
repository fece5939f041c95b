import json
import random
import time
from pathlib import Path

import pytest
from scipy.stats import spearmanr

from llmguard.errors import InputError, NotScored
from llmguard.grounding import recalibrate_assessment
from llmguard.records import Assessment, JudgeScore, Score
from llmguard.review import calibration
from llmguard.review.calibration import (
    compute_calibration,
    compute_spearman_history,
    compute_stored_calibration,
    get_current_judge_versions,
)
from llmguard.review.calibration_file import calibrate_file
from llmguard.review.queue import ReviewLabel
from llmguard.review.recalibration import load_adjustment, recalibrate_detector
from llmguard.review.statistics import publish_gauges
from llmguard.settings import Settings
from tests.support import get_metric_value, get_telemetry
from tests.support.review import (
    JUDGE_VERSION,
    add_call,
    add_unscored_call,
    create_web_client,
    label_queued_items,
    make_call,
    make_review_settings,
    store_call,
)

RATINGS = [1 + index % 5 for index in range(60)]


def write_file(name, text):
    Path(name).write_text(text)
    return name


def write_rows(items):
    return write_file("rows.jsonl", "".join(json.dumps(row) + "\n" for row in items))


def label_judged_calls(store, version, judge_scores, human_scores, start_index=0):
    labels = {}
    with store.write() as db:
        for number, (judge, human) in enumerate(zip(judge_scores, human_scores, strict=True), start=start_index):
            call, judge_score = (
                make_call(number, time.time() - 9000 + 10 * number),
                JudgeScore("f", (judge - 1) / 4, "", "", ""),
            )
            store_call(db, call, score=Score("review", Assessment("unscored"), (judge_score,), version, 0.5))
            labels[call.id] = (
                ReviewLabel("approve", score=human) if human >= 4 else ReviewLabel("reject", "tone", human)
            )
    label_queued_items(store, make_review_settings(), labels.get)


def test_trust_requires_spearman_above_threshold_and_50_items():
    assert compute_calibration("", range(50), range(50)).trusted
    assert not compute_calibration("", range(49), range(49)).trusted
    assert not compute_calibration("", [1] * 50, range(50)).trusted
    at_threshold = compute_calibration("", [1, 2, 3, 4] * 15, [1, 3, 2, 4] * 15)
    assert (at_threshold.spearman.value, at_threshold.trusted) == (0.8, False)


def test_file_yields_spearman_kappa_and_inflation_across_scales(run_cli):
    judge = [min(1, (rating - 1) / 4 + 0.25) for rating in RATINGS]
    process = run_cli(
        "calibrate", write_rows({"judge": j, "human": h} for j, h in zip(judge, RATINGS, strict=True)), "--json"
    )
    document = json.loads(process.stdout)
    assert (process.returncode, document["n"], document["trusted"]) == (0, 60, True)
    assert document["spearman"] == pytest.approx(spearmanr(judge, RATINGS).statistic)
    assert document["inflation"]["value"] == pytest.approx(0.2)
    assert document["kappa"]["value"] == pytest.approx((0.8 - 0.48) / 0.52)


def test_gate_fails_for_untrusted_judge_and_reports_invalid_rows(run_cli):
    process = run_cli("calibrate", write_file("r.csv", "Human;Judge Score\n1;4,5\n2;1\n3;high\n;2\n"), "--gate")
    assert process.returncode == 1
    assert "not trusted" in process.stdout
    assert "line 4: `judge` is not a number" in process.stderr
    assert "line 5: `human` is missing" in process.stderr


def test_ratings_are_averaged_per_judge_and_criterion():
    def make_row(rating):
        return {"ratings": {"tone": [rating, rating]}, "judges": {"a": {"tone": rating}, "b": {"tone": 6 - rating}}}

    calibrations = calibrate_file(write_rows(map(make_row, RATINGS))).calibrations
    assert {entry.name: entry.spearman.value for entry in calibrations} == {"a / tone": 1, "b / tone": -1}
    assert [entry.name for entry in calibrate_file("rows.jsonl", only=["a"]).calibrations] == ["a / tone"]
    with pytest.raises(InputError, match=r"\(available: a, b, tone\)"):
        calibrate_file("rows.jsonl", only=["c"])


def test_outlier_zero_does_not_change_inferred_scale():
    result = calibrate_file(
        write_rows([{"judge": 0, "human": 1}, *({"judge": rating, "human": rating} for rating in RATINGS * 3)])
    )
    assert result.judge_scale == result.human_scale == (1, 5)


def test_summary_row_is_skipped():
    result = calibrate_file(write_file("r.csv", "id,judge,human\na,1,2\nb,5,4\nTotal,6,6\n"))
    assert (result.calibrations[0].n, [row.line for row in result.invalid_rows]) == (2, [4])


def test_nonstandard_scale_must_be_explicit():
    path = write_rows({"judge": rating - 3, "human": rating > 3} for rating in RATINGS)
    with pytest.raises(InputError, match="--judge-scale"):
        calibrate_file(path)
    assert calibrate_file(path, judge_scale=(-2, 2)).calibrations[0].kappa.value == 1


def test_length_bias_is_computed_from_answer_text():
    items = (
        {"judge": 1 + word_count // 20, "human": 3, "answer": "word " * word_count} for word_count in range(1, 100)
    )
    assert calibrate_file(write_rows(items)).calibrations[0].length_bias.found


def test_calibration_is_computed_per_judge_version(any_store, run_cli):
    settings = Settings(judge={"model": "judge-2026-01-01"})
    version = get_current_judge_versions(settings)[0]
    label_judged_calls(any_store, "older@1", RATINGS[:10], RATINGS[:10][::-1])
    label_judged_calls(any_store, version, RATINGS[:50], RATINGS[:50], start_index=100)
    publish_gauges(any_store, settings, get_telemetry())
    gauges = [
        get_metric_value(f"llmguard_judge_{name}", judge_version=version) for name in ("trusted", "labels", "spearman")
    ]
    assert gauges == [1, 50, 1]
    document = json.loads(run_cli("calibrate", "--json").stdout)
    assert (document["name"], document["n"], document["trusted"]) == (version, 50, True)
    assert [entry["spearman"] for entry in document["compared"]] == [1, -1]


def test_history_shows_loss_of_trust_after_judge_change(store, monkeypatch):
    monkeypatch.setattr(calibration, "WINDOW_ITEMS", 50)
    label_judged_calls(store, JUDGE_VERSION, RATINGS + RATINGS[:30][::-1], RATINGS + RATINGS[:30])
    with store.read() as db:
        history = [entry.value for entry in compute_spearman_history(db, JUDGE_VERSION).values()]
        assert not compute_stored_calibration(db, JUDGE_VERSION).trusted
    assert history[:6] == [1] * 6
    assert history[-1] < 0


def test_store_without_labels_exits_with_code_3(store, run_cli):
    process = run_cli("calibrate", "--json")
    assert (process.returncode, process.stdout) == (3, "")


def make_score(probability, detector_version):
    assessment = Assessment("review", probability, probability, detector_version=detector_version)
    return Score("review", assessment, confidence=1 - probability)


def label_detector_calls(store, true_probability, detector_version="rules-1", start_index=0):
    rng, labels = random.Random(0), {}
    with store.write() as db:
        for number in range(start_index, start_index + 150):
            call, probability = make_call(number), rng.uniform(0.3, 0.75)
            store_call(db, call, score=make_score(probability, detector_version))
            labels[call.id] = (
                ReviewLabel("reject", "factual_error")
                if rng.random() < true_probability(probability)
                else ReviewLabel("approve")
            )
    label_queued_items(store, make_review_settings(), lambda call_id: labels.get(call_id, ReviewLabel("approve")))


def test_overestimating_detector_is_recalibrated_on_request(store):
    label_detector_calls(store, lambda probability: probability**3)
    assert load_adjustment(store, "support", recalibrate_assessment) is None
    assert recalibrate_detector(store, "support").applied
    adjusted = load_adjustment(store, "support", recalibrate_assessment)(Assessment("review", 0.5, 0.5))
    assert (adjusted.p_raw, adjusted.p_hallucinated) == (0.5, pytest.approx(0.125, abs=0.07))
    assert load_adjustment(store, "another", recalibrate_assessment) is None
    assert not recalibrate_detector(store, "support").applied


def test_calibrated_detector_is_not_recalibrated(store):
    label_detector_calls(store, lambda probability: probability)
    assert not recalibrate_detector(store, "support").applied
    assert load_adjustment(store, "support", recalibrate_assessment) is None


def test_recalibration_requires_minimum_label_count(store):
    add_call(store)
    label_queued_items(store, make_review_settings(), lambda _: ReviewLabel("approve"))
    with pytest.raises(NotScored, match="`support` has 1, and 0"):
        recalibrate_detector(store, "support")


def test_recalibration_is_fitted_and_applied_only_within_detector_version(store, run_cli):
    label_detector_calls(store, lambda probability: probability**3, "old-1")
    assert recalibrate_detector(store, "support").applied
    add_unscored_call(store, 500, "cpu_limit")
    client = create_web_client(store)
    assert "no longer applies" not in client.get("/calibration").text

    add_call(store, 501, workflow="other", score=make_score(0.5, "new-2"))
    adjust = load_adjustment(store, "support", recalibrate_assessment)
    old_assessment, new_assessment = (make_score(0.5, version).assessment for version in ("old-1", "new-2"))
    assert adjust(old_assessment).p_hallucinated < 0.25
    assert adjust(new_assessment) == new_assessment
    process = run_cli("calibrate", "--detector", "--workflow", "support")
    assert (process.returncode, "`support` has 0" in process.stderr) == (3, True)
    for text in (process.stderr, client.get("/calibration").text, client.get("/").text):
        assert "fitted to detector old-1 and no longer applies, because the detector is now new-2" in text

    label_detector_calls(store, lambda probability: probability**3, "new-2", start_index=1000)
    result = recalibrate_detector(store, "support")
    assert (result.applied, result.labels, result.stale_version) == (True, 150, "old-1")
    adjust = load_adjustment(store, "support", recalibrate_assessment)
    assert adjust(old_assessment) == old_assessment
    assert adjust(new_assessment).p_hallucinated < 0.25
    assert "no longer applies" not in client.get("/").text
