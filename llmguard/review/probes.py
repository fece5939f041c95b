"""Send the judge test cases with known results, to detect a model change behind an unchanged name."""

import functools
import time
import tomllib
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from llmguard.judge import Judge
from llmguard.records import Message, Outcome, Prompt, Source, Transcript
from llmguard.scoring import Scorer
from llmguard.scoring.scorer import SAFE_THRESHOLD
from llmguard.settings import Settings
from llmguard.store import Store, calibrations
from llmguard.store.metrics import HOUR
from llmguard.telemetry import Telemetry
from llmguard.telemetry.catalog import JUDGE_PROBES

MAX_PROBES_PER_RUN = 3
# At low traffic, run one probe per hour if the judge has scored this many answers since the last probe.
MIN_ANSWERS_FOR_HOURLY_PROBE = 10


class Probe(NamedTuple):
    name: str
    criterion: str
    should_pass: bool
    transcript: Transcript


@functools.cache
def load_probes() -> list[Probe]:
    cases = tomllib.loads(Path(__file__).with_name("probe_cases.toml").read_text(encoding="utf-8"))
    return [
        Probe(
            f"{name}-{kind}",
            case["criterion"],
            kind == "good",
            Transcript(case[kind], Prompt((Message("user", case["question"]),)), (Source(case["source"]),)),
        )
        for name, case in cases.items()
        for kind in ("bad", "good")
    ]


def probe_judge(store: Store, settings: Settings, telemetry: Telemetry) -> None:
    """Run the probes that are due. They count against the same budget as regular judge requests."""
    if not settings.judge or not settings.review.probe_share:
        return
    # Skip criteria with a custom rubric, under which the expected results may not hold.
    probes = [probe for probe in load_probes() if probe.criterion not in settings.judge.rubrics]
    due_count, last_name = _count_due_probes(store, settings.review.probe_share)
    if not due_count or not probes:
        return
    start_index = next((index + 1 for index, probe in enumerate(probes) if probe.name == last_name), 0)
    with closing(Scorer(settings, store, telemetry=telemetry)) as scorer:
        assert scorer.judge is not None
        for index in range(start_index, start_index + due_count):
            probe = probes[index % len(probes)]
            outcome = _run_probe(scorer.judge, probe)
            telemetry.increment(JUDGE_PROBES, outcome)
            with store.write() as db:
                calibrations.insert_probe(db, scorer.judge.version, probe.name, outcome)


def _count_due_probes(store: Store, share: float) -> tuple[int, str | None]:
    with store.read() as db:
        last_probe = calibrations.get_latest_probe(db)
        last_timestamp = last_probe.at if last_probe else 0
        judged_count = calibrations.count_judged_scores(db, last_timestamp, scan_limit=5000)
    is_hourly_probe_due = judged_count >= MIN_ANSWERS_FOR_HOURLY_PROBE and time.time() - last_timestamp > HOUR
    due_count = min(MAX_PROBES_PER_RUN, max(int(judged_count * share), is_hourly_probe_due))
    return due_count, last_probe.name if last_probe else None


def _run_probe(judge: Judge, probe: Probe) -> Outcome:
    """Score `probe`. The configured criteria are included, so that the request matches regular traffic."""
    scores = judge.score_criteria(probe.transcript, (*judge.settings.criteria, probe.criterion))
    score = next(result.score for result in scores if result.criterion == probe.criterion)
    return "error" if score is None else "pass" if (score >= SAFE_THRESHOLD) == probe.should_pass else "fail"
