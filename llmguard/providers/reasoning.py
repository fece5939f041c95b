"""Separates an answer from the reasoning that some servers leave in front of it."""

import re

import msgspec

from llmguard.text.fences import FENCE

_CLOSING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_OPENING_TAGS = {closing: opening for opening, closing in _CLOSING_TAGS.items()}
_LEADING_OPENING_TAG = re.compile(rf"\s*({'|'.join(map(re.escape, _CLOSING_TAGS))})")
_CLOSING_TAG = re.compile("|".join(map(re.escape, _OPENING_TAGS)))


def strip_reasoning(text: str) -> str:
    """Return `text` without a leading reasoning block. The opening tag is absent if the chat template supplied it."""
    if "<" not in text and "]" not in text and "◁" not in text:
        return text
    if opening_match := _LEADING_OPENING_TAG.match(text):
        return text.partition(_CLOSING_TAGS[opening_match[1]])[2].lstrip()
    if "</" not in text and "[/" not in text and "◁" not in text:
        return text
    closing_match = _CLOSING_TAG.search(text)
    if closing_match is None or _is_part_of_answer(closing_match):
        return text
    return text[closing_match.end() :].lstrip()


def _is_part_of_answer(closing_match: re.Match[str]) -> bool:
    """Return whether the tag is in markup, a code block, a JSON string or a sentence about it."""
    text = closing_match.string
    prefix, suffix = text[: closing_match.start()], text[closing_match.end() :]
    if _OPENING_TAGS[closing_match[0]] in prefix or prefix.count(FENCE) % 2:
        return True
    if prefix.endswith((" ", "`", '"', "'")) and not suffix.lstrip(" ").startswith(("\n", "\r", "{")):
        return True
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
