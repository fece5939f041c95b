"""Call ids: 12 hex digits of timestamp, so that ids sort by time, then 20 random hex digits, which decide sampling."""

import os

from llmguard._utils.fork import register_after_fork

_SUFFIX_BYTES = 10
_SUFFIXES_PER_READ = 64


class _SuffixPool:
    """Reads random bytes in bulk, because a system call for each id is a tenth of the wrapper's overhead."""

    def __init__(self) -> None:
        self.suffixes: list[str] = []

    def refill(self) -> str:
        """Refill `suffixes`, and return one more."""
        register_after_fork(self.clear)
        suffix, *self.suffixes = os.urandom(_SUFFIX_BYTES * _SUFFIXES_PER_READ).hex(" ", _SUFFIX_BYTES).split()
        return suffix

    def clear(self) -> None:
        self.suffixes = []


_pool = _SuffixPool()


def generate_call_id(timestamp: float) -> str:
    try:
        suffix = _pool.suffixes.pop()
    except IndexError:
        suffix = _pool.refill()
    return get_id_prefix(timestamp) + suffix


def get_id_prefix(timestamp: float) -> str:
    """Return a string that sorts before every id generated from `timestamp` on, and after every earlier id."""
    return (min(int(timestamp * 1000), 2**48 - 1) if timestamp > 0 else 0).to_bytes(6).hex()


def get_sampling_value(call_id: str) -> float:
    """Map `call_id` uniformly to [0, 1). A call is in the random sample if this value is below the sample rate."""
    return int(call_id[-8:], 16) / 2**32
