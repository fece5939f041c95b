"""Stored calls for the tests of review and of the pages."""

import random
import time

from starlette.testclient import TestClient

from llmguard._utils import ids
from llmguard.records import Assessment, Call, JudgeScore, Message, Prompt, Score, Source, Transcript
from llmguard.review import queue
from llmguard.review.routing import triage_pending_calls
from llmguard.settings import Settings
from llmguard.store import calls, metrics, review
from llmguard.telemetry.metrics import MetricBatch
from llmguard.web.app import build_app

PROMPT = Prompt((Message("system", "Answer from the sources."), Message("user", "How long do returns take?")))
SOURCE = Source("Returns are accepted for 30 days.", "policy")
JUDGE_VERSION = "judge@1"


def make_review_settings(**review):
    """Return settings with random review, audits and double review disabled, unless `review` enables them."""
    return Settings(review={"random_share": 0, "audit_share": 0, "double_share": 0, **review})


def make_call(number, at=None, **fields):
    """Return a call whose id, and therefore every sampling decision, is determined by `number`."""
    at = at or time.time() - 60
    defaults = {"workflow": "support", "model": "m", "prompt_template": "v1", "status": "ok", "latency_ms": 500}
    call_id = ids.get_id_prefix(at) + random.Random(number).randbytes(10).hex()
    return Call(id=call_id, at=at, **{**defaults, "sample_rate": 1.0, "sampled": True, **fields})


def store_call(db, call, confidence=0.5, *, answer="Returns take 90 days.", judge=None, score=None, reasons=None):
    transcript = answer if isinstance(answer, Transcript) else Transcript(answer, PROMPT, (SOURCE,))
    calls.insert_calls(db, [calls.build_call_row(call)])
    calls.insert_texts(db, [calls.build_text_row(call.id, transcript, reasons or ["sampled"])])
    if score is None and confidence is not None:
        verdict = "safe" if confidence >= 0.75 else "review"
        judged = () if judge is None else (JudgeScore("factuality", judge, "As the source has it.", "judge", "1"),)
        assessment = Assessment(verdict, 1 - confidence, 1 - confidence)
        score = Score(verdict, assessment, judged, JUDGE_VERSION if judged else None, confidence)
    if score:
        calls.insert_score(db, call, score)
    return score


def add_call(store, number=0, confidence=0.5, *, answer="Returns take 90 days.", judge=None, score=None, **fields):
    """Store a call with its text, score and metric rollups, and return its id."""
    reasons, batch = fields.pop("reasons", None), MetricBatch()
    call = make_call(number, **fields)
    batch.add_call(call.labels, call)
    with store.write() as db:
        if score := store_call(db, call, confidence, answer=answer, judge=judge, score=score, reasons=reasons):
            batch.add_score(call.labels, call, score, had_sources=True)
        metrics.add_rollups(db, [(call.at, batch)])
    return call.id


def add_unscored_call(store, number, reason, **fields):
    return add_call(store, number, score=Score("unscored", Assessment("unscored", unscored_reason=reason)), **fields)


def get_review_item(store, call_id):
    with store.read() as db:
        return review.get_item(db, call_id)


def label_queued_items(store, settings, get_label, reviewer="first", limit=10**6):
    """Label the items that the queue assigns to `reviewer`, and return their ids in order."""
    triage_pending_calls(store, settings, timeout_seconds=600)
    labeled_ids = []
    while len(labeled_ids) < limit and (call_id := queue.assign_next_item(store, settings, reviewer)):
        queue.submit_label(store, settings, reviewer, call_id, get_label(call_id))
        labeled_ids.append(call_id)
    return labeled_ids


def create_web_client(store, settings=None, access=None, **options):
    return TestClient(
        build_app(store, settings or make_review_settings(), access), **{"base_url": "http://localhost", **options}
    )


def post_form(client, path, headers=None, **fields):
    """Post a form with a valid CSRF token."""
    client.get("/calls")
    return client.post(path, data={"csrf": client.cookies["llmguard_csrf"], **fields}, headers=headers)
