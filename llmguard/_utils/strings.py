"""String and regular expression helpers."""

import re
from collections.abc import Callable
from functools import cache
from typing import AnyStr


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, with `?`. The length does not change.

    Lone surrogates occur in text that was extracted from a PDF or truncated in the middle of an emoji.
    """
    return text.encode(errors="replace").decode()


def compile_lazily(pattern: AnyStr, flags: int = 0) -> Callable[[], re.Pattern[AnyStr]]:
    """Return a function that compiles `pattern` on its first call, which keeps import time low."""
    return cache(lambda: re.compile(pattern, flags))
