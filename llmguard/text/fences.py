"""Markdown code fences."""

FENCE = "```"
_JSON_LANGUAGE_TAGS = ("jsonc", "json5", "json")


def strip_code_fence(text: str) -> str:
    """Return the content of the first fenced block in `text`, or `text` itself if it is bare JSON or has no fence."""
    if "`" not in text or text.lstrip().startswith(("{", "[", '"')):
        return text
    remainder = text.partition(FENCE)[2]
    # Prefer a closing fence at the start of a line, because a JSON string can contain backticks.
    content, closing_fence, _ = remainder.partition(f"\n{FENCE}")
    if not closing_fence:
        content, closing_fence, _ = remainder.rpartition(FENCE)
    if not closing_fence:
        return text
    language_tag = next((tag for tag in _JSON_LANGUAGE_TAGS if content[: len(tag)].lower() == tag), "")
    return content[len(language_tag) :]
