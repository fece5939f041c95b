"""Group the failures of a signal by symptom."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
import sqlalchemy as sa

from llmguard.alerting.explain.results import Example, Pattern
from llmguard.alerting.explain.samples import Sample
from llmguard.alerting.explain.segments import compute_log_likelihood_ratio
from llmguard.alerting.explain.symptoms import HIGH_QUANTILE, Failures, Symptom, select_ids
from llmguard.records import Call
from llmguard.store import calls, observations, schema
from llmguard.store.call_filter import FEEDBACK_SIGNALS
from llmguard.store.observations import SignalScope

MAX_PATTERNS, MAX_EXAMPLES, MAX_EXCERPT_LENGTH = 6, 3, 160
_MAX_TRANSCRIPTS, _MAX_PROMPT_CHARACTERS = 100, 500_000  # For shared sources, of the failures and of the others.
_MIN_SOURCE_EVIDENCE = 4.0  # A log-likelihood ratio, in addition to the log of the number of sources.
_MIN_SOURCE_SHARE = 0.2  # Of the failures.
_MIN_AMOUNT_PATTERN_SHARE = 0.25  # By definition, a tenth of ordinary calls exceed HIGH_QUANTILE.


def find_patterns(db: sa.Connection, scope: SignalScope, sample: Sample) -> tuple[int, tuple[Pattern, ...]]:
    """Return the number of failures examined, and their most frequent patterns.

    The failures of a signal that is a mean are the calls above the baseline's 90th percentile.
    """
    data, is_failed = sample.data, sample.is_failed
    if scope.is_amount and data.in_window.any():
        reference = data.values if data.in_window.all() else data.values[~data.in_window]
        is_failed = data.values > np.quantile(reference, HIGH_QUANTILE)
    failures = Failures(db, scope, sample, is_failed & data.in_window)
    members: dict[str, dict[str, Symptom]] = defaultdict(dict)
    for call in failures.calls:
        for symptom in failures.iter_symptoms(call):
            members[symptom.group or symptom.description].setdefault(call.id, symptom)
    patterns = [_build_pattern(symptoms, len(symptoms) / len(failures.calls)) for symptoms in members.values()]
    if scope.is_amount:
        patterns = [pattern for pattern in patterns if pattern.share >= _MIN_AMOUNT_PATTERN_SHARE]
    patterns.sort(key=lambda pattern: -pattern.count)
    if scope.is_sampled or scope.signal in FEEDBACK_SIGNALS:
        # Nearly every wrong answer has one of a few findings, so a shared source is the more specific pattern.
        patterns[:0] = _find_shared_sources(db, failures.calls, select_ids(sample, data.in_window & ~is_failed))
    return len(failures.calls), tuple(patterns[:MAX_PATTERNS])


def _build_pattern(symptoms: dict[str, Symptom], share: float) -> Pattern:
    descriptions = [text for text, _ in Counter(symptom.description for symptom in symptoms.values()).most_common(2)]
    by_excerpt: dict[str, Example] = {}
    for call_id, symptom in sorted(symptoms.items(), key=lambda item: not item[1].excerpt):
        if len(by_excerpt) < MAX_EXAMPLES:
            by_excerpt.setdefault(symptom.excerpt or call_id, Example(call_id, _format_excerpt(symptom.excerpt)))
    return Pattern("; or ".join(descriptions), len(symptoms), share, tuple(by_excerpt.values()))


def _format_excerpt(text: str) -> str:
    """Keep the start and the end of `text`, which is where a format usually breaks."""
    half = MAX_EXCERPT_LENGTH // 2
    return " ".join((text if len(text) <= MAX_EXCERPT_LENGTH else f"{text[:half]} … {text[-half:]}").split())


def _find_shared_sources(db: sa.Connection, failures: Sequence[Call], other_ids: Sequence[str]) -> list[Pattern]:
    """Return the sources that failures have significantly more often than the other answers."""
    failed_count, failed = _load_source_members(db, [call.id for call in failures])
    source_count = len(failed)
    failed = {key: symptoms for key, symptoms in failed.items() if len(symptoms) >= _MIN_SOURCE_SHARE * failed_count}
    other_count, others = _load_source_members(db, other_ids) if failed else (0, {})
    total = failed_count + other_count
    patterns: dict[frozenset[str], Pattern] = {}
    for key, symptoms in sorted(failed.items(), key=lambda item: -len(item[1])):
        size = len(symptoms) + len(others.get(key, ()))
        inside = (len(symptoms), size * failed_count / total, size)
        evidence = compute_log_likelihood_ratio(inside, (failed_count, failed_count, total), is_binary=True)
        if evidence >= _MIN_SOURCE_EVIDENCE + np.log(source_count):
            pattern = _build_pattern(symptoms, len(symptoms) / failed_count)
            description = f"{pattern.description}, against {(size - len(symptoms)) / other_count:.0%} of other answers"
            patterns.setdefault(frozenset(symptoms), msgspec.structs.replace(pattern, description=description))
    return list(patterns.values())[:2]


def _load_source_members(db: sa.Connection, call_ids: Sequence[str]) -> tuple[int, dict[str, dict[str, Symptom]]]:
    """Return the number of transcripts read, and the calls that have each source, keyed by its id and by its text."""
    from llmguard.evidence import find_sources  # Its import compiles patterns that most signals do not need.

    members: dict[str, dict[str, Symptom]] = defaultdict(dict)
    stored_ids = sorted(observations.load_by_call(db, schema.texts.c.scoring, call_ids))
    transcript_count = character_count = 0
    for call_id in np.random.default_rng(0).permutation(stored_ids)[:_MAX_TRANSCRIPTS].tolist():
        if character_count > _MAX_PROMPT_CHARACTERS or not (transcript := calls.get_transcript(db, call_id)):
            continue
        transcript_count += 1
        character_count += sum(
            len(part.text) for parts in (transcript.prompt.messages, transcript.sources) for part in parts
        )
        for source in find_sources(transcript):
            # An id that is only a position, as in "[1]", does not identify a document.
            has_name = source.id and not source.id.isdecimal()
            symptom = Symptom(f"given the source `{source.id}`" if has_name else "given the same source", source.text)
            for key in (f"id {source.id}",) * bool(has_name) + (f"text {source.text}",):
                members[key][call_id] = symptom
    return transcript_count, members
