from collections import Counter

import pytest

from llmguard.errors import InputError
from llmguard.experiments.assignment import variant

USERS = [f"user-{number}" for number in range(5000)]


def assign_users(experiment, split):
    return [variant(experiment, user, split) for user in USERS]


def test_users_are_split_by_weight():
    counts = Counter(assign_users("e", {"a": 70, "b": 20, "c": 10, "off": 0}))
    assert [counts[name] / 5000 for name in ("a", "b", "c", "off")] == pytest.approx([0.7, 0.2, 0.1, 0], abs=0.02)


def test_assignment_ignores_split_order_weight_scale_and_id_type():
    assert assign_users("e", {"a": 0.9, "b": 0.1}) == assign_users("e", {"b": 10, "a": 90})
    assert all(variant("e", user, {"a": 1, "b": 1}) == variant("e", str(user), {"a": 1, "b": 1}) for user in range(50))


def test_raising_a_weight_moves_users_only_into_that_variant():
    moves = zip(
        assign_users("e", {"a": 45, "b": 10, "c": 45}), assign_users("e", {"a": 45, "b": 60, "c": 45}), strict=True
    )
    assert {after for before, after in moves if before != after} == {"b"}


def test_experiments_are_independent():
    pairs = Counter(zip(assign_users("one", {"a": 1, "b": 1}), assign_users("two", {"a": 1, "b": 1}), strict=True))
    assert [count / 5000 for count in pairs.values()] == pytest.approx([0.25] * 4, abs=0.02)


def test_assignments_are_stable_across_releases():
    assert "".join(assign_users("e", {"a": 1, "b": 1})[:24]) == "bbbbaabbababaaaababababb"


@pytest.mark.parametrize(
    ("user", "split"), [(None, {"a": 1}), ("", {"a": 1}), ("u", {}), ("u", {"a": 0}), ("u", {"a": 2, "b": -1})]
)
def test_missing_user_or_invalid_split_is_rejected(user, split):
    with pytest.raises(InputError):
        variant("e", user, split)
