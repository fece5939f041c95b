"""Count the call lists that one page links to. The totals equal those of `call_search`, but take fewer reads."""

from collections import Counter
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from llmguard._utils.ids import get_id_prefix
from llmguard.store import call_search
from llmguard.store.call_conditions import IS_NEGATIVE, MAX_LATENCY_SECONDS, build_conditions
from llmguard.store.call_filter import ANY, CallFilter
from llmguard.store.schema import calls, feedback

_EDGE_SECONDS = MAX_LATENCY_SECONDS + 1  # A call that starts this long before the end of a window also ends in it.


class _NegativeFeedback(NamedTuple):
    by_workflow: Counter[str]
    by_field: Counter[tuple[str, str]]  # By workflow and edited field.


class CallCounter:
    """Counts the filters of one snapshot, and shares a scan between the filters that need the same rows."""

    def __init__(self, db: sa.Connection) -> None:
        self._db = db
        self._feedback: dict[tuple[float, float], _NegativeFeedback] = {}

    def count_calls(self, call_filter: CallFilter) -> int:
        workflow, since, until = call_filter.workflow, call_filter.since or 0, call_filter.until or 0
        window = CallFilter(workflow=workflow, since=since, until=until, time="feedback")
        if call_filter == replace(window, time="end") and until - since > 2 * _EDGE_SECONDS:
            return self._count_ended_calls(call_filter, since, until)
        if call_filter == replace(window, feedback="negative"):
            counts = self._load_negative_feedback(since, until).by_workflow
            return counts[workflow] if workflow else counts.total()
        field = call_filter.subject or ANY
        if workflow and field != ANY and call_filter == replace(window, signal="fields", subject=field):
            return self._load_negative_feedback(since, until).by_field[workflow, field]
        return call_search.count_calls(self._db, call_filter)

    def _count_ended_calls(self, call_filter: CallFilter, since: float, until: float) -> int:
        """Count the middle of the window as a plain index range, and compare end times only at its edges."""
        middle = replace(call_filter, time="start", since=since + 1, until=until - _EDGE_SECONDS)
        edges = replace(call_filter, until=None), replace(call_filter, since=None)
        bounds = calls.c.id < get_id_prefix(since + 1), calls.c.id >= get_id_prefix(until - _EDGE_SECONDS)
        queries = (
            sa.select(sa.func.count()).select_from(calls).where(bound, *build_conditions(edge))
            for edge, bound in zip(edges, bounds, strict=True)
        )
        return call_search.count_calls(self._db, middle) + sum(self._db.scalar(query) or 0 for query in queries)

    def _load_negative_feedback(self, since: float, until: float) -> _NegativeFeedback:
        if (since, until) not in self._feedback:
            keys = calls.c.workflow, feedback.c.fields
            query = sa.select(*keys, sa.func.count()).join_from(feedback, calls, calls.c.id == feedback.c.call_id + "")
            query = query.where(IS_NEGATIVE, feedback.c.at >= since)
            counts = self._feedback[since, until] = _NegativeFeedback(Counter(), Counter())
            for workflow, fields, count in self._db.execute(query.where(feedback.c.at < until).group_by(*keys)):
                counts.by_workflow[workflow] += count
                for label in {label for label, is_edited in msgspec.json.decode(fields or "[]") if is_edited}:
                    counts.by_field[workflow, label] += count
        return self._feedback[since, until]
