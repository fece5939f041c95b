"""Selects the identifiers among a tool call's arguments, and decides whether a conversation supplies each of them."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import unquote_plus

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import iter_arguments, parse_arguments
from llmguard.checks.agent.known_text import KnownText, compact_text
from llmguard.masking.words import split_key
from llmguard.records import ToolCall
from llmguard.text.english import build_word_set

MAX_IDENTIFIER_LENGTH = 300
MAX_PARTS = 12
MIN_PHONE_DIGITS = 7

IdentifierKind = Literal["identifier", "e-mail address", "URL", "phone number", "street address"]
_KeyKind = Literal["id", "code", "phone", "address", "ignored", "other"]

_ID_WORDS = build_word_set("id ids uuid guid uid arn sku skus iban isbn asin vin pnr sha email")
_CODE_WORDS = build_word_set(
    """code codes number numbers no num ref reference confirmation locator account order orders ticket booking
    reservation invoice tracking serial zip zipcode postcode coupon voucher token cursor hash commit case policy card
    customer issue"""
)
_PHONE_WORDS = build_word_set("phone mobile tel telephone msisdn fax")
_ADDRESS_WORDS = build_word_set("address street addr")
# The last word of a key whose value the model writes or computes.
_FREE_WORDS = build_word_set(
    """query q search keyword keywords term text message body content subject title description summary note notes
    comment reason thought prompt expression formula command cmd script sql pattern regex selector xpath glob string str
    path paths file files filename dir directory branch label labels tag tags date time timestamp version model format
    type amount price total count quantity limit offset size color colour password slug alias unit timezone image seed
    port"""
)
# A word anywhere in a key whose value is generated, counted, or taken from a public standard.
_GENERATED_WORDS = build_word_set(
    """sort idempotency nonce correlation trace dedup page line row column step thought sequence max min of country
    currency language lang locale airport iata status exit error http color colour state region zone timezone model icd
    cpt mcc"""
)
_CREATION_VERBS = build_word_set("create add insert new generate register write save put upsert make rename start todo")
_NAME_WORDS = build_word_set("id ids uuid name key code")
_ADDRESS_TERMS = build_word_set(
    """st street ave avenue rd road dr drive ln lane blvd boulevard ct court pl place sq square hwy highway pkwy parkway
    way ter terrace cir circle apt apartment suite ste unit floor fl building bldg room box po n s e w north south east
    west ne nw se sw no number"""
)
_URL_TERMS = build_word_set("wiki search api docs blob tree main master issues pull pulls repos en www index html")
_STATEMENT_KEYS = ("sql", "query", "statement", "command", "cmd")
_SEARCH_HOSTS = ("google.", "bing.com", "duckduckgo.com")

_email = compile_lazily(r"[\w.+'-]+@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}")
_url = compile_lazily(
    r"(?i)(?:(?:https?|s3|gs|ftp)://|(?=www\.))(?:www\.)?([^/?#\s:]+)(?::\d+)?([^?#\s]*)\??([^#\s]*)\S*"
)
_phone = compile_lazily(r"\+?[\d ().-]{7,24}")
_code = compile_lazily(r"#?(?=(?:\D*\d){3})(?=.*[A-Za-z])[A-Za-z0-9][\w-]{4,}|#\d{4,}|\d{1,3}(?:\.\d{1,3}){3}")
_computed_value = compile_lazily(
    r"""(?ix) \d{4}-\d\d(?:-\d\d(?:[t_ ].*)?)? | \d\d?[-/.]\d\d?[-/.]\d{2,4} | \d\d?-?[a-z]{3}-?\d{2,4} | -?\d*\.\d+
    | v?\d+\.\d+\.\d+(?:-\w+)? | \d+x\d+ | -?[\d.]+-?(?:[kmgt]i?b?|m?[shdlm]|px|p|k?g|min|days?|usd|eur)
    | p[\dymwdths]+ | (?:0\.0\.0\.0|127\.0\.0\.1)
    | (?:fy|cy|[qhw]\d\d?)[-_]?(?:fy)?\d{2,4} (?<=20\d\d) | \d{4}[-_]?[qhw]\d\d? | [a-z_-]+[-_](?:19|20)\d\d
    | (?:sha|aes|rsa|iso|utf|rfc|[hre]s|cp|windows|ed|x|h)[-_]?(?:256|384|512|26[45]|509|1252|2048|4096|8601|8859
        |3339|25519|86).*
    | (?:last|next|past|top)[-_]?\d+.*"""
)
_part_separator = compile_lazily(r"[\W_]+")
_prefixed_number = compile_lazily(r"\W?[A-Za-z_-]*?[-_ ]?(\d[\d -]*)")
_short_hash = compile_lazily(r"[0-9a-f]{7,12}")
_date = compile_lazily(r"\d{4}-\d\d-\d\d")
_slug = compile_lazily(r"[A-Za-z]+(?:[_-][A-Za-z]+)+")
_street_address = compile_lazily(
    r"(?i)\d+\w? (?:[\w.]+ ){1,4}(?:st(?:reet)?|ave(?:nue)?|r(?:oa)?d|dr(?:ive)?|lane|ln|blvd|boulevard|court|way)\b"
)
# The identifiers that the syntax of a statement marks as such: an SQL condition on an id, and a cloud resource's id.
_embedded_identifier = compile_lazily(
    r"(?i)\b(?:where|and) (?:\w+\.)?(?:\w+_)?id ?= ?'?([\w#-]*\d{3}[\w-]*)"
    r"|\b((?:i|vol|sg|vpc|subnet|snap)-[0-9a-f]{8,17})\b"
)
_ordinal = compile_lazily(r"(?<=\d)(?:st|nd|rd|th)\b")


class Identifier(NamedTuple):
    key: str
    value: str
    kind: IdentifierKind


def iter_identifiers(call: ToolCall) -> Iterator[Identifier]:
    """Yield the arguments that the model must have copied, as opposed to those that it writes or computes."""
    arguments = parse_arguments(call)
    for key, value in iter_arguments(arguments) if isinstance(arguments, dict) else ():
        text = str(value).strip() if isinstance(value, str) or abs(value) < 10**30 else ""
        if not 2 <= len(text) <= MAX_IDENTIFIER_LENGTH:
            continue
        if key in _STATEMENT_KEYS and "<<" not in text:
            yield from (
                Identifier(key, match[1] or match[2], "identifier") for match in _embedded_identifier().finditer(text)
            )
        key_kind = _classify_key(call.name[:MAX_IDENTIFIER_LENGTH], key[:MAX_IDENTIFIER_LENGTH])
        # A field can hold a list of addresses or ids in one string.
        is_list = key_kind != "address" and "," in text and all(len(item.split()) == 1 for item in text.split(","))
        for item in text.split(",") if is_list and "://" not in text else (text,):
            if kind := _classify_value(item.strip(), key_kind):
                yield Identifier(key, item.strip(), kind)


@lru_cache(maxsize=2048)
def _classify_key(tool_name: str, key: str) -> _KeyKind:
    words, tool_words = split_key(key) or [""], split_key(tool_name) or [""]
    last_word = words[-1]
    # The model chooses the name of what it creates.
    is_own_name = last_word in _NAME_WORDS and words[:-1] in ([], ["new"], tool_words[-1:])
    if (is_own_name and not _CREATION_VERBS.isdisjoint(tool_words[:2])) or words in (
        ["request", "id"],
        ["client", "token"],
    ):
        return "ignored" if words[0] != "request" or "request" not in tool_words else "id"
    if not _PHONE_WORDS.isdisjoint(words):
        return "phone"
    if not _ADDRESS_WORDS.isdisjoint(words) and last_word not in (*_ID_WORDS, *_FREE_WORDS):
        return "address"
    if words == ["line"] and key[-1].isdigit():
        return "address"
    if last_word in _ID_WORDS:
        is_generated = not {"idempotency", "correlation", "model", "timezone", "zone", "locale"}.isdisjoint(words)
        return "ignored" if is_generated else "id"
    if last_word in _FREE_WORDS or not _GENERATED_WORDS.isdisjoint(words) or words == ["new", "name"]:
        return "ignored"
    return "code" if last_word in _CODE_WORDS else "other"


def _classify_value(value: str, key_kind: _KeyKind) -> IdentifierKind | None:
    if key_kind == "ignored":
        return None
    if "@" in value and _email().fullmatch(value):
        return "e-mail address"
    if _url().fullmatch(value):
        return "URL"
    digit_count = sum(map(str.isdigit, value))
    if digit_count >= MIN_PHONE_DIGITS and (key_kind == "phone" or value[0] == "+") and _phone().fullmatch(value):
        return "phone number"
    if " " in value or "\n" in value:
        if key_kind == "address" or _street_address().match(value):
            return "street address" if digit_count else None
        is_grouped_code = key_kind in ("id", "code") and digit_count >= 2 and value == value.upper()
        return "identifier" if is_grouped_code and value.replace(" ", "").isalnum() else None
    if key_kind in ("id", "code"):
        is_letter_code = value.isalpha() and value.isupper() and 5 <= len(value) <= 10
        has_digits = digit_count > 0 and len(value.lstrip("-")) >= (2 if key_kind == "id" else 3)
        is_name = (is_letter_code and len(value) == 6) or (
            key_kind == "id" and (is_letter_code or _slug().fullmatch(value))
        )
        is_identifier = is_name or (has_digits and "(" not in value and not _date().fullmatch(value))
        return "identifier" if is_identifier else None
    return "identifier" if _code().fullmatch(value) and not _computed_value().fullmatch(value) else None


def is_supplied(identifier: Identifier, text: KnownText) -> bool:
    """Return whether `text` has the identifier, possibly in another format, or has the parts that it is built from."""
    value = identifier.value
    if text.contains(value, "whole" if identifier.kind == "e-mail address" else "word"):
        return True
    if _short_hash().fullmatch(value) and text.contains(value, "hash_prefix"):
        return True
    if identifier.kind == "phone number":
        digits = compact_text(value).decode().lstrip("0")
        # Either spelling can omit the country code.
        code_lengths = range(4) if value.startswith(("+", "00")) or len(digits) > 10 else (0,)
        numbers = (digits[length:] for length in code_lengths)
        return any(len(number) >= MIN_PHONE_DIGITS and text.contains(number, "suffix") for number in numbers)
    if identifier.kind == "street address":
        # The model can complete the city, the state and the postcode, and abbreviate any word of `_ADDRESS_TERMS`.
        words = _part_separator().split(value.partition(",")[0].lower())
        words = [word for word in words if word not in _ADDRESS_TERMS]
        return all(text.contains(word) or text.contains(_ordinal().sub("", word)) for word in words)
    if identifier.kind == "URL":
        return _is_url_supplied(value, text)
    return identifier.kind == "identifier" and _is_built_from_parts(value, text)


def _is_url_supplied(url: str, text: KnownText) -> bool:
    match = _url().fullmatch(url)
    assert match is not None
    host, path, query = match[1].lower(), unquote_plus(match[2]), unquote_plus(match[3])
    if host in ("localhost", "127.0.0.1") or (host.startswith(_SEARCH_HOSTS) and path.strip("/") in ("", "search")):
        return True
    if not path.strip("/") and not query:
        return text.contains(host) or (host.count(".") == 1 and text.contains(host.partition(".")[0]))
    if not text.contains(host.removeprefix("en.")) and not (host.count(".") <= 2 and _is_named_site(host, text)):
        return False
    values = [item.partition("=")[2] for item in query.split("&")]
    segments = [segment for segment in path.split("/") if len(segment) > 2 and segment.lower() not in _URL_TERMS]
    segments += [value for value in values if _classify_value(value, "other")]
    return all(
        text.contains(each) or text.contains(each.removesuffix("s")) or _is_built_from_parts(each, text)
        for each in segments
    )


def _is_named_site(host: str, text: KnownText) -> bool:
    """Return whether `host` is a public site whose URLs follow a known template, and `text` mentions it."""
    name = host.split(".")[-2] if "." in host else host
    return name in ("wikipedia", "github", "pypi", "npmjs", "arxiv", "amazon", "youtube", "reddit") and text.contains(
        name
    )


def _is_built_from_parts(value: str, text: KnownText) -> bool:
    """Return whether `value` is a known number with a prefix, as in "ORD-0042", or a sequence of known parts."""
    if (match := _prefixed_number().fullmatch(value)) and text.contains_number(match[1]):
        return True
    parts = [part for part in _part_separator().split(value) if part]
    if not 2 <= len(parts) <= MAX_PARTS or not any(map(str.isdigit, value)):
        return False
    ends = [0]
    for end in range(1, len(parts) + 1):
        segments = (parts[start:end] for start in ends if end - start < len(parts))
        if any(_is_known_segment(segment, text) for segment in segments):
            ends.append(end)
    return ends[-1] == len(parts)


def _is_known_segment(parts: list[str], text: KnownText) -> bool:
    segment = "".join(parts)
    return text.contains_number(segment) if len(parts) == 1 and segment.isdigit() else text.contains(segment)
