"""The part of a store transaction that concerns runs. A batch of single calls without tools costs no statement."""

from collections.abc import Sequence

import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.pipeline.call_record import MAX_WHOLE_RUN_STEPS, is_sampled
from llmguard.pipeline.recent_calls import RecentCalls
from llmguard.pipeline.storage_policy import PendingCall
from llmguard.records import RUN_TEXT_REASON
from llmguard.settings import Settings
from llmguard.store import Store, calls, run_lifecycle, sql
from llmguard.store.run_lifecycle import ParentCall, ParentIndex, RunUpdate
from llmguard.store.schema import texts
from llmguard.telemetry import Telemetry
from llmguard.telemetry.metrics import MetricBatch


class RunWriter:
    """Prepares `pending_calls` outside the transaction. Insert those, and then call `write_runs` inside it."""

    def __init__(
        self, store: Store, pending_calls: Sequence[PendingCall], settings: Settings, recent_calls: RecentCalls
    ) -> None:
        self._settings = settings
        call_ids: list[str] = []
        if any(call.parent_key or call.parent_id for call in pending_calls):
            with store.read() as db:
                pending_calls = _link_calls(db, pending_calls, settings)
        if settings.store_text and any(call.record.step > 1 for call in pending_calls):
            with store.read() as db:
                call_ids = _list_missing_steps(db, pending_calls)
        self.pending_calls = [_omit_single_run_id(call) for call in pending_calls]
        self._text_rows = [
            calls.build_text_row(call_id, transcript, [RUN_TEXT_REASON])
            for call_id in call_ids
            if (content := recent_calls.load_content(call_id)) and (transcript := content.mask(store.mask_key))
        ]

    def list_step_texts(self, db: sa.Connection) -> list[calls.TextRow]:
        """Return the texts that complete failed runs, except those of calls that are deleted or already have one."""
        call_ids = [row.values["call_id"] for row in self._text_rows]
        missing_ids = calls.find_stored_ids(db, call_ids)
        for batch in sql.iter_batches(call_ids):
            missing_ids.difference_update(db.scalars(sa.select(texts.c.call_id).where(texts.c.call_id.in_(batch))))
        rows = [row for row in self._text_rows if row.values["call_id"] in missing_ids]
        return [row._replace(values=row.values | {"triaged": True}) for row in rows]  # Only failed calls are reviewed.

    def write_runs(
        self, db: sa.Connection, final_call_ids: Sequence[str], telemetry: Telemetry, now: float
    ) -> MetricBatch | None:
        """Update the rows of runs and sessions. Return the metrics of finished runs, to publish after the commit."""
        settings = self._settings
        run_calls = [call for call in self.pending_calls if call.is_in_run]
        updates = [self._build_update(call, now) for call in run_calls]
        if settings.judge is not None:  # Only the judge needs to know when a session is idle.
            records = [call.record for call in self.pending_calls]
            due_at = now + settings.session_idle_seconds
            updates += [RunUpdate("session", item.session_id, item, due_at) for item in records if item.session_id]
        if updates:
            run_lifecycle.open_runs(db, updates)
        if any(call.is_linked for call in run_calls):  # A fragment may have been waiting for one of these calls.
            run_lifecycle.join_fragments(db, settings, now)
        return (
            run_lifecycle.finish_runs_of_calls(db, final_call_ids, settings, telemetry, now) if final_call_ids else None
        )

    def _build_update(self, call: PendingCall, now: float) -> RunUpdate:
        timeout = run_lifecycle.JOIN_TIMEOUT_SECONDS if call.parent_key else self._settings.run_idle_seconds
        record = call.record
        return RunUpdate("run", record.run_id or record.id, record, now + timeout, call.awaits_tool, call.parent_key)


def _omit_single_run_id(call: PendingCall) -> PendingCall:
    """Keep a call that is its own run out of the index of runs. `open_runs` sets the id when the run continues."""
    if call.record.run_id != call.record.id or call.is_in_run:
        return call
    return replace(call, record=replace(call.record, run_id=None))


def _list_missing_steps(db: sa.Connection, pending_calls: Sequence[PendingCall]) -> list[str]:
    """Return the ids of the calls that have no text although a check has failed in their run."""
    candidates = [call for call in pending_calls if call.record.step <= MAX_WHOLE_RUN_STEPS]
    run_ids = sorted({call.record.run_id or call.record.id for call in candidates if call.record.step > 1})
    new_failures = {call.record.run_id for call in candidates if call.record.failed_checks}
    failed_ids = [run_id for run_id in run_ids if run_id in new_failures]
    all_failed_ids = {*failed_ids, *run_lifecycle.find_failed_runs(db, run_ids)}
    stored_ids = run_lifecycle.list_calls_without_text(db, failed_ids, MAX_WHOLE_RUN_STEPS)
    new_ids = [call.record.id for call in candidates if call.content is None and call.record.run_id in all_failed_ids]
    return list(dict.fromkeys([*stored_ids, *new_ids]))


def _link_calls(db: sa.Connection, pending_calls: Sequence[PendingCall], settings: Settings) -> list[PendingCall]:
    """Move each call of a provisional run to the run of its parent, which is stored or is among `pending_calls`."""
    parents = run_lifecycle.load_parents(db, [call.parent_id for call in pending_calls if call.parent_id])
    orphans = [call.record for call in pending_calls if call.parent_key] or [pending_calls[0].record]
    min_timestamp = min(record.at for record in orphans) - settings.session_idle_seconds
    keys = [call.parent_key for call in pending_calls if call.parent_key]
    index = ParentIndex(db, keys, min_timestamp, max(record.id for record in orphans))
    linked_calls = []
    for call in sorted(pending_calls, key=lambda call: call.record.at):
        parent = (
            index.claim_parent(call.parent_key, call.record) if call.parent_key else parents.get(call.parent_id or "")
        )
        linked = call if parent is None else _move_call(call, parent)
        record = linked.record
        parents[record.id] = ParentCall(record.id, record.run_id or record.id, record.step)
        index.add_call(record)
        linked_calls.append(linked)
    return linked_calls


def _move_call(call: PendingCall, parent: ParentCall) -> PendingCall:
    """Return `call` in the run of `parent`, with that run's sampling decision."""
    record = call.record
    step = max(record.step, parent.step + (record.retry_of is None))
    if call.alternative and record.sampled != is_sampled(record.id, parent.run_id, step, record.sample_rate):
        other = call.alternative
        call = replace(other, template=call.template, awaits_tool=call.awaits_tool)
    record = replace(call.record, run_id=parent.run_id, step=step)
    return replace(call, record=record, parent_key=None, alternative=None, is_linked=True)
