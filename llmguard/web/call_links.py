"""Pair each count of the rollups with the list of the calls that it counts."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.records import Estimate
from llmguard.review.coverage import ScoringCoverage
from llmguard.store import summaries
from llmguard.store.call_counts import CallCounter
from llmguard.store.call_filter import CallFilter, TimeField
from llmguard.telemetry.metrics import OTHER
from llmguard.web.trends import Rate, Trends, label_subjects

MAX_BARS = 8

# For each rate, the timestamp by which the rollups count it, and the filter that selects its failures.
_RATE_FILTERS: dict[str, tuple[TimeField, dict[str, Any]]] = {
    "errors": ("end", {"status": "error"}),
    "parse": ("end", {"check": "parse", "retry": False}),
    "schema": ("end", {"check": "schema", "retry": False}),
    "edits": ("feedback", {"feedback": "negative"}),
    "risky": ("score", {"verdict": "risky", "sampled": True}),
    "unscored": ("score", {"verdict": "unscored", "sampled": True}),
}
TABLE_RATES = ("errors", "parse", "schema", "edits", "risky")


class CallLink(NamedTuple):
    path: str
    call_count: int  # The total of the list. It differs from the rollups' count after expiry or erasure.


class LinkedRate(NamedTuple):
    rate: Rate
    link: CallLink | None  # None if there is no failure, or if no filter selects the failures.

    @property
    def estimate(self) -> Estimate:
        return self.rate.estimate


class Summary(NamedTuple):
    """The totals and rates of all calls, or of one workflow or version."""

    call_count: int
    link: CallLink | None
    rates: dict[str, LinkedRate]  # Those of `_RATE_FILTERS` that have data.
    latency_ms: float | None
    cost_usd: float | None


class LinkBuilder:
    """Pairs each count of `trends` with the list of its calls."""

    def __init__(self, db: sa.Connection, trends: Trends, workflow: str | None) -> None:
        self._db, self._trends, self._workflow = db, trends, workflow
        # A link ends at the latest stored record, so that its list does not grow while the page is open.
        self._end_times = summaries.get_latest_times(db) | {"score": time.time()}
        self._counter = CallCounter(db)
        self._totals: dict[CallFilter, tuple[int, int]] = {}  # The rollups' count, and the total of its list.

    def build_summary(self, group: str | None = None) -> Summary:
        """Summarize one workflow, or one version if the page is about a workflow, or with None all of them."""
        trends = self._trends
        labels = {} if group is None else {"prompt_template" if self._workflow else "workflow": group}
        rates = {
            key: LinkedRate(rate, self._build_link(rate.failure_count, time_field, **labels, **fields))
            for key, (time_field, fields) in _RATE_FILTERS.items()
            if (group is None or key in TABLE_RATES) and (rate := trends.compute_rate(key, group))
        }
        call_count = round(trends.compute_value("calls", group) or 0)
        link = self._build_link(call_count, "end", **labels)
        return Summary(call_count, link, rates, *(trends.compute_value(key, group) for key in ("latency", "cost")))

    def build_check_rates(self) -> dict[str, LinkedRate]:
        check_rates = {}
        for check, rate in self._trends.compute_check_rates().items():
            if check == "grounding":
                link = self._build_link(rate.failure_count, "score", check=check)
            else:
                link = self._build_link(rate.failure_count, "end", check=check, retry=False)
            check_rates[check] = LinkedRate(rate, link)
        return check_rates

    def build_subject_rates(
        self, rates: Mapping[tuple[str, str], Rate], signal: str, time_field: TimeField
    ) -> dict[str, LinkedRate]:
        """Link the first `MAX_BARS` of `rates`, which are keyed by workflow and by a subject of `signal`."""
        return {
            label: LinkedRate(
                rate,
                self._build_link(rate.failure_count, time_field, workflow=workflow, signal=signal, subject=subject),
            )
            for label, ((workflow, subject), rate) in zip(label_subjects(rates)[:MAX_BARS], rates.items(), strict=False)
        }

    def build_unscored_links(self, coverage: ScoringCoverage | None) -> dict[str, CallLink | None]:
        return {
            group.reason: self._build_link(group.answer_count, "score", unscored_reason=group.reason, sampled=True)
            for group in (coverage.groups if coverage else ())
        }

    def _build_link(self, count: int, time_field: TimeField, **fields: Any) -> CallLink | None:
        if not count or OTHER in fields.values():  # `OTHER` replaces many values, and only in the metrics.
            return None
        until = math.floor((self._end_times[time_field] or 0) * 1000 + 2) / 1000
        fields = {"workflow": self._workflow, **fields}
        since = self._trends.window.since
        call_filter = CallFilter(**fields, since=since, until=max(since, until), time=time_field)
        return CallLink(call_filter.build_path(), self._count_stored_calls(call_filter, count))

    def _count_stored_calls(self, call_filter: CallFilter, count: int) -> int:
        # If all calls of a count are stored, so are those of each of its groups, and they need no query.
        parent_filter = replace(call_filter, workflow=self._workflow, prompt_template=None)
        parent_count, stored_count = self._totals.get(parent_filter, (0, -1))
        if parent_count == stored_count and OTHER not in self._trends.group_sums:
            return count
        self._totals[call_filter] = count, self._counter.count_calls(call_filter)
        return self._totals[call_filter][1]
