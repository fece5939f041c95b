import math

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from scipy import stats

from llmguard.stats.agreement import compute_auroc, compute_ranks

SAMPLE = st.lists(st.integers(0, 5), min_size=1, max_size=20)


@seed(1)
@settings(deadline=None, max_examples=50, database=None)
@given(SAMPLE, SAMPLE)
def test_ranks_and_auroc_agree_with_scipy_under_ties(positives, negatives):
    scores, labels = positives + negatives, [True] * len(positives) + [False] * len(negatives)
    assert list(compute_ranks(scores)) == list(stats.rankdata(scores))
    wins = stats.mannwhitneyu(positives, negatives, method="exact").statistic
    assert compute_auroc(scores, labels) == pytest.approx(wins / len(positives) / len(negatives))


@pytest.mark.parametrize("labels", [[], [True, True], [False, False]])
def test_auroc_of_one_class_is_undefined(labels):
    assert math.isnan(compute_auroc(range(len(labels)), labels))
