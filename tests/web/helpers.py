"""Stored traffic and HTML parsing for the tests of the pages."""

import html
import re

from llmguard.records import Assessment, CheckResult, Feedback, Score
from llmguard.store import calls, metrics
from llmguard.telemetry.metrics import MetricBatch
from tests.support.review import make_call

FAILED, PASSED = (CheckResult("parse", "fail", "not JSON"),), (CheckResult("parse", "pass"),)


def extract_text(page):
    """Return the visible text of an HTML page, with single spaces."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


def get_page_text(client, path):
    return extract_text(client.get(path).raise_for_status().text)


def list_links(page):
    """Return the displayed count and the path of each link from a rate or a total."""
    links = re.findall(r'<a data-count="(\d+)" href="([^"]+)"', page)
    return [(int(count), html.unescape(path)) for count, path in links]


def make_score(verdict, grounding_verdict=None):
    reason = "language" if verdict == "unscored" else None
    return Score(verdict, Assessment(grounding_verdict or verdict, unscored_reason=reason))


def store_traffic(store, traffic, scoring_delay=0):
    """Store each pair of a call and its score or None, and count them as the pipeline and the worker do."""
    batches = []
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call, _ in traffic])
        for call, score in traffic:
            call_batch, score_batch, end_time = MetricBatch(), MetricBatch(), call.at + call.latency_ms / 1000
            call_batch.add_call(call.labels, call)
            if score:
                calls.insert_score(db, call, score, end_time + scoring_delay)
            if score and call.sampled:
                score_batch.add_score(call.labels, call, score, had_sources=True)
            batches += [(end_time, call_batch), (end_time + scoring_delay, score_batch)]
        metrics.add_rollups(db, batches)


def store_unevenly_sampled_traffic(store):
    """Store 1,500 calls, half wrong and sampled at 5%, and 402 calls, one wrong and all sampled."""
    traffic = [
        (make_call(number, workflow="a", sample_rate=0.05, sampled=number < 74), make_score(verdict))
        for number in range(1500)
        for verdict in ["reject" if number % 2 else "safe"]
    ]
    traffic += [(make_call(1500 + n, workflow="b"), make_score("safe" if n else "reject")) for n in range(402)]
    store_traffic(store, [(call, score if call.sampled else None) for call, score in traffic])


def store_feedback(store, call, outcome, timestamp, fields=()):
    feedback, batch = Feedback(call.id, timestamp, call.labels, outcome, fields=fields), MetricBatch()
    with store.write() as db:
        batch.add_feedback(call.labels, feedback, calls.get_feedback(db, call.id))
        calls.upsert_feedback(db, feedback)
        metrics.add_rollups(db, [(timestamp, batch)])
