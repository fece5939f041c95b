"""Find links, addresses and identifiers, which match only if they are exactly equal."""

import re
from collections.abc import Iterator

from llmguard.text.units import is_currency
from llmguard.text.values import Value

_REFERENCE = re.compile(
    r"""(?P<surrogate><[A-Z][A-Z_]{1,30}_[a-z0-9]{3,16}>)
    |(?<![\w.+@-])(?:
      (?P<link>(?:https?://|www\.)[^\s<>"'`\])|]{1,2000})
     |(?P<email>[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,6})
     |(?P<site>(?:[A-Za-z0-9-]{1,63}\.){1,5}(?:com|org|net|io|gov|edu|ai|dev|co\.uk)\b(?:/[^\s<>"'`\])|]{0,2000})?)
     |(?P<doi>10\.\d{4,9}/[^\s<>"'\])]{1,200})
     |(?P<phone>(?:\+?1[ .-])?(?:\(\d{3}\)\ ?|\d{3}[.-])\d{3}[ .-]\d{4}\b|\+\d{1,3}(?:[ -]?\d){7,12}\b)
     |(?P<version>v?\d{1,4}(?:\.\d{1,4}){2,3}\b|v\d{1,4}(?:\.\d{1,4})?\b)
     |(?P<id>(?=[\w-]{0,40}\d)(?=[\w-]{0,40}[A-Za-z])[A-Za-z0-9]{1,40}(?:[-_][A-Za-z0-9]{1,40}){0,8}\b))""",
    re.VERBOSE,
)
_PREFILTER = re.compile(r"[\d<@/]|\.[a-z]{2}")
_NOT_AN_ID = re.compile(r"(?:\d+-)*\d+-?(?:[a-z]+|[A-Z][a-z]+|[A-Z]{1,3})(?:-\w+)*|[A-Za-z]?[a-z]+-\d+s?(?:-[a-z]+)*")
_DATE_LIKE = re.compile(r"\d{4}-\d\d-\d\dT\d\d|\d\d?-?[A-Za-z]{3}-?\d{4}")
_DATE_OR_AMOUNT = re.compile(r"\d\d?\.\d\d?\.\d{4}|\d{4}\.\d\d\.\d\d|\d{1,3}\.\d{3}\.\d{3}")
_ID_PREFIXES = ("doc", "kb", "ticket", "order", "case", "ref", "id", "inv", "policy", "source", "chunk")


def find_references(text: str) -> Iterator[Value]:
    if not _PREFILTER.search(text):
        return
    for match in _REFERENCE.finditer(text):
        family, literal = match.lastgroup or "", match[0].rstrip(".,;:!?*")
        if family == "id" and not _is_id(literal):
            continue
        if family == "version" and _DATE_OR_AMOUNT.fullmatch(literal):
            continue
        keys = _build_link_keys(literal) if family in ("link", "site") else (_build_key(family, literal),)
        if family == "surrogate":
            family = literal.rpartition("_")[0]
        yield Value("reference", match.start(), match.start() + len(literal), keys, family.replace("site", "link"))


def _is_id(literal: str) -> bool:
    """Distinguish "INV-2041" from "30-day", "mid-2020" and "USD500"."""
    if literal.lower().startswith(_ID_PREFIXES):
        return True
    is_amount = is_currency(literal.rstrip("0123456789"))
    return len(literal) > 2 and not (is_amount or _NOT_AN_ID.fullmatch(literal) or _DATE_LIKE.fullmatch(literal))


def _build_key(family: str, literal: str) -> str:
    if family == "phone":
        return "&" + re.sub(r"\D", "", literal)[-10:]
    if family == "id":
        return "&" + re.sub("[-_]", "", literal.lower())
    return "&" + (literal.removeprefix("v") if family == "version" else literal.lower())


def _build_link_keys(link: str) -> tuple[str, ...]:
    """Return the keys that `link` supports: itself with and without its query, its host, and the ids in its path."""
    url = re.sub(r"^(?:https?://)?(?:www\.)?", "", link.lower()).partition("#")[0].rstrip("/")
    host, _, path = url.partition("/")
    ids = (_build_key("id", part) for part in re.split("[/?&=.]", path) if any(map(str.isdigit, part)))
    return (*("&" + key for key in (url, url.partition("?")[0].rstrip("/"), host)), *ids)
