"""Pairwise preference between two runs' answers, from a judge or from voters."""

import hmac
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from llmguard.errors import JudgeError, SettingsError
from llmguard.evals import history
from llmguard.evals.gating import CasePair, Comparison, Preference
from llmguard.judge import Judge
from llmguard.settings import Gates, Settings
from llmguard.stats import intervals

Side = Literal["new", "base", "tie"]

PAIRWISE_INSTRUCTIONS = """\
Two answers to the same input are given, as `answer_a` and `answer_b`. Say which one serves the person who asked \
better: first by being correct, going by `reference` and `context` where they are given, and then by being complete \
and clear. Their order means nothing, and length is no merit. If neither is better, say "tie"."""


class _PairwiseJudgment(Struct):
    reason: str
    better: Literal["a", "b", "tie"]


def select_differing_pairs(pairs: Iterable[CasePair]) -> list[CasePair]:
    return [pair for pair in pairs if pair.base.output.strip() != pair.new.output.strip()]


def add_judge_preference(result: Comparison, pairs: Sequence[CasePair], settings: Settings, gates: Gates) -> Comparison:
    """Add the judge's preference to `result`. It is not gated, but too many judge failures make a pass unscored."""
    differing_pairs = select_differing_pairs(pairs)
    with history.open_scoring_context(settings) as (_, scorer, _):
        if not (judge := scorer.judge):
            raise SettingsError("--pairwise requires a [judge] table in the settings")
        with ThreadPoolExecutor(judge.settings.concurrency) as pool:
            sides = list(pool.map(lambda pair: _compare_in_both_orders(judge, pair), differing_pairs))
    preference = _count_preferences([*sides, *["tie"] * (len(pairs) - len(differing_pairs))])
    if result.status == "pass" and preference.unscored > gates.max_unscored * len(differing_pairs):
        reason = f"the judge could not compare {preference.unscored} of {len(differing_pairs)} pairs"
        result = replace(result, status="unscored", verdict="could not be scored", reasons=(reason,))
    return replace(result, pairwise=preference)


def count_votes(votes: Iterable[tuple[str, Side]]) -> Preference:
    """Count each case once, for the side that has more of its votes."""
    vote_margins = defaultdict[str, int](int)
    for case_id, side in votes:
        vote_margins[case_id] += (side == "new") - (side == "base")
    return _count_preferences(map(_get_leading_side, vote_margins.values()))


def shuffle_run_ids(key: bytes, run_ids: tuple[str, str], case_id: str, voter: str) -> tuple[str, str]:
    """Return `run_ids` in the order shown to `voter` for this case, which cannot be predicted without `key`."""
    first, second = sorted(run_ids)
    swap = hmac.digest(key, "\0".join((first, second, case_id, voter)).encode(), "sha256")[0] % 2
    return (second, first) if swap else (first, second)


def _compare_in_both_orders(judge: Judge, pair: CasePair) -> Side | None:
    """Judges have a position bias, so an answer wins only if it wins in both positions. Return None on failure."""
    case = pair.new
    common_input = {"input": case.input, "context": case.context, "reference": case.expected}
    common_input = {name: text for name, text in common_input.items() if text}
    try:
        choices = tuple(
            judge.request_structured_output(
                PAIRWISE_INSTRUCTIONS,
                {**common_input, "answer_a": first.output, "answer_b": second.output},
                _PairwiseJudgment,
            ).better
            for first, second in ((pair.base, pair.new), (pair.new, pair.base))
        )
    except JudgeError:
        return None
    return _get_leading_side((choices == ("b", "a")) - (choices == ("a", "b")))


def _get_leading_side(margin: int) -> Side:
    if margin == 0:
        return "tie"
    return "new" if margin > 0 else "base"


def _count_preferences(sides: Iterable[str | None]) -> Preference:
    counts = Counter(sides)
    new_share = intervals.estimate_rate(counts["new"], counts["new"] + counts["base"])
    return Preference(counts["new"], counts["base"], counts["tie"], counts[None], new_share)
