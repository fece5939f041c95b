"""Recognizers for dates of birth and card expiry dates. Other dates are not personal data."""

import re
from collections.abc import Callable, Iterator, Sequence

from llmguard._utils.strings import compile_lazily
from llmguard.masking.fields import LABEL_QUALIFIER, Field, compile_key_pattern
from llmguard.masking.matches import KindLookup, SensitiveMatch, has_digit, iter_matches, slice_before
from llmguard.text.prefilters import compile_prefilter

MAX_LABEL_DISTANCE = 72
MAX_DATE_LENGTH = 32
CARD_CONTEXT_LENGTH = 160

# English, German, French, Spanish, Italian, Portuguese, Dutch and Russian.
_MONTH_NAMES = (
    "jan january januar janvier enero gennaio janeiro januari января",
    "feb february februar février fevrier febrero febbraio fevereiro februari февраля",
    "mar march märz mars marzo março maart марта",
    "apr april avril abril aprile апреля",
    "may mai mayo maggio maio mei мая",
    "jun june juni juin junio giugno junho июня",
    "jul july juli juillet julio luglio julho июля",
    "aug august août aout agosto augustus августа",
    "sep sept september septembre septiembre settembre setembro сентября",
    "oct october oktober octobre octubre ottobre outubro октября",
    "nov november novembre noviembre novembro ноября",
    "dec december dezember décembre diciembre dicembre dezembro декабря",
)
_MONTHS = {name: number for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_MONTH = rf"(?:{'|'.join(_MONTHS)})(?![^\W\d])\.?"
_DAY = r"(?:3[01]|[12][0-9]|0?[1-9])(?![0-9])"
_ORDINAL = r"(?:st|nd|rd|th|er|º|\.)?"
_YEAR = r"(?:19|20)[0-9]{2}"

_number = compile_lazily(r"[0-9]++")
_date = compile_lazily(
    rf"""(?<![0-9a-z])(?:
      (?P<y1>{_YEAR})[ ]?[-/.年년][ ]?(?P<a1>{_DAY})[ ]?[-/.月월][ ]?(?P<b1>{_DAY})[日일]?
    | (?P<y2>{_YEAR})(?P<a2>0[1-9]|1[0-2])(?P<b2>[0-3][0-9])
    | (?P<a3>{_DAY})(?P<gap>[-/. ]|\.[ ])(?P<b3>{_DAY})(?P=gap)(?P<y3>{_YEAR}|[0-9]{{2}})
    | (?P<a4>{_DAY}){_ORDINAL}(?:[ ](?:of|de)[ ]|[ /-])?(?P<b4>{_MONTH})
      (?:(?:,?[ ](?:del?[ ])?|[/-])?(?P<y4>{_YEAR}|(?<![ ])[0-9]{{2}}))?
    | (?P<a5>{_MONTH})[ ](?:the[ ])?(?P<b5>{_DAY})(?:st|nd|rd|th)?(?:,?[ ](?P<y5>{_YEAR}))?
    )(?![0-9])""",
    re.VERBOSE | re.IGNORECASE,
)
_month_before = compile_lazily(rf"(?i)\b{_MONTH} (?:the )?$")
_year = compile_lazily(_YEAR)
_BIRTH_LABEL = (
    r"(?:\bd\.? ?o\.? ?b\b|birth ?(?:date|day)|(?:date|year) ?of ?birth|\bborn\b|\bb-?day\b|\bgeb\b|\(b\."
    r"|geburts(?:datum|tag)|geboren|geboortedatum|naissance|\bnée?\b|nacimiento|\bnac[ií]\b|nacid[oa]"
    r"|nascita|\bnat[oa] il|nascimento|nascid[oa]|рождения|родил(?:ся|ась)"
    r"|出生(?:日期|年月日?|于)?|生年月日|生日|誕生日|생년월일|생일)"
)
_search_birth_key = compile_key_pattern(rf"{_BIRTH_LABEL}(?: date)?$")
_birth_label = compile_lazily(
    rf"""(?i-x:{_BIRTH_LABEL}{LABEL_QUALIFIER})
    (?:[ ](?:in|for|of)[ ](?:[A-Z][\w'-]*,?[ ]){{1,4}}|[ ]?\([^()]{{1,16}}\))?
    (?:[\W是为為は은는]|\b(?:is|was|on|in|the|as|to|of|file|record|listed|recorded|we|have|am|ist|der|le|est|el|es|em|il|op
        |é|è|[A-Z][a-z]{{2,5}}day)\b)*$""",
    re.VERBOSE,
)
_BIRTH_SUFFIX = r"生まれ|出生|生\b|생|geboren|года рождения|г\. ?р\.|\((?:DOB|date of birth)\)"
_birth_suffix = compile_lazily(rf" ?(?:{_BIRTH_SUFFIX})")
_has_birth_label = compile_prefilter(f"(?i){_BIRTH_LABEL}|{_BIRTH_SUFFIX}")

_expiry_year = compile_lazily(r"[/2-](?:(?<!2) ?|(?<=2)0)[1-4][0-9]")
_month_and_year = compile_lazily(
    rf"""(?<![\w/.-])(?:(?P<month>0?[1-9]|1[0-2])[ ]?[/-][ ]?(?P<year>(?:20)?[1-4][0-9])
    | (?P<name>{_MONTH}),?[ ](?P<named_year>20[1-4][0-9]) | (?P<iso_year>20[1-4][0-9])-(?P<iso_month>0[1-9]|1[0-2])
    )(?![0-9]|[/.-][0-9])""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_EXPIRY_LABEL = (
    r"(?:\bexp\b|expir[a-zé]*|valid ?(?:thru|through|until|to)|good thru|gültig bis|ablaufdatum|caduc[a-z]*|vencimiento"
    r"|vence|validade|scadenza|有效期至?|有効期限|유효기간|срок действия)(?: ?date)?"
)
_search_expiry_key = compile_key_pattern(rf"{_EXPIRY_LABEL}$")
_expiry_label = compile_lazily(
    rf"(?i){_EXPIRY_LABEL}{LABEL_QUALIFIER}"
    r"(?:[\W是为は]|\b(?:is|was|on|in|of|at|the|end|to|en|le|mm|yy)\b)*$"
)
_expiry_fields = compile_lazily(
    r"""(?i)exp\w{0,8}month[ ]?["']?[ ]?[:=][ ]{0,2}["']?([0-9]{1,2})\b[^a-z0-9]{1,24}"""
    r"""\w{0,8}exp\w{0,8}year[ ]?["']?[ ]?[:=][ ]{0,2}["']?([0-9]{2,4})\b"""
)
_card_context = compile_lazily(
    r"(?i)card|visa|amex|\bcc|cv[vc]|security code|karte|carte|tarjeta|cartão|carta|карт|卡|カード|카드"
    r"|[0-9]{4}[ -]?[0-9]{4}[ -]?[0-9]{4}"
)
_has_expiry_label = compile_prefilter(f"(?i){_EXPIRY_LABEL}")
_has_month_field = compile_prefilter("(?i)month")
_card_number_before = compile_lazily(r"(?:[0-9][ -]?){13}[0-9][ ,;|/]{1,3}$")


def find_sensitive_dates(text: str, fields: Sequence[Field]) -> Iterator[SensitiveMatch]:
    birth_offsets = {field.start for field in fields if _search_birth_key(field.key)}
    if birth_offsets or (has_digit(text) and _has_birth_label(text)):
        for date in _iter_dates(text, lambda start: _may_be_birth_date(text, start, birth_offsets)):
            has_label = _birth_label().search(slice_before(text, date.start, MAX_LABEL_DISTANCE))
            is_labelled = date.start in birth_offsets or has_label or _birth_suffix().match(text, date.end)
            if is_labelled:
                yield date
    expiry_offsets = {field.start for field in fields if _search_expiry_key(field.key)}
    for date in _iter_months(text):
        preceding_text = slice_before(text, date.start, MAX_LABEL_DISTANCE)
        if date.start in expiry_offsets or (
            _has_expiry_label(preceding_text) and _expiry_label().search(preceding_text)
        ):
            context = text[max(date.start - CARD_CONTEXT_LENGTH, 0) : date.end + CARD_CONTEXT_LENGTH]
            is_card_field = date.start in expiry_offsets and re.fullmatch(r"\d\d/\d\d", text[date.start : date.end])
            if _card_context().search(context) or (is_card_field and "expires" not in preceding_text[-12:].lower()):
                yield date
        elif _card_number_before().search(preceding_text[-32:]):
            yield date
    for match in _expiry_fields().finditer(text) if _has_month_field(text) else ():
        value = _format_expiry(int(match[1]), match[2])
        yield from (SensitiveMatch(*match.span(group), "EXPIRY", value) for group in (1, 2))


def _may_be_birth_date(text: str, start: int, field_offsets: set[int]) -> bool:
    """Return whether a label or a field is near enough to apply to a date that has a number at `start`."""
    if _has_birth_label(text[max(start - MAX_LABEL_DISTANCE - MAX_DATE_LENGTH, 0) : start + 2 * MAX_DATE_LENGTH]):
        return True
    return bool(field_offsets) and not field_offsets.isdisjoint(range(start - MAX_DATE_LENGTH, start + MAX_DATE_LENGTH))


def find_known_dates(text: str, get_kind: KindLookup) -> Iterator[SensitiveMatch]:
    """Find other spellings of the dates that `get_kind` reports."""
    for date in (*_iter_dates(text), *_iter_months(text)):
        if not is_partial_date(date.value) and get_kind(date.value):
            yield date


def is_partial_date(value: str) -> bool:
    """Return whether the canonical `value` is a date of birth that lacks the year, or has only the year."""
    return value.startswith("dob:") and "*" in value


def get_partial_dates(value: str) -> tuple[str, str]:
    """Return the canonical values of the year, and of the day and month, of the date of birth `value`."""
    _, year, day_and_month = value.split(":")
    return f"dob:{year}:*", f"dob:*:{day_and_month}"


def _iter_dates(text: str, is_candidate: Callable[[int], bool] | None = None) -> Iterator[SensitiveMatch]:
    """Yield every date and year. The canonical value has the day and month sorted, since their order is ambiguous."""
    position = 0
    for number in iter_matches(_number(), text):
        start = number.start()
        if start < position or len(number[0]) not in (1, 2, 4, 8) or (is_candidate and not is_candidate(start)):
            continue
        preceding_text = slice_before(text, start, 16)
        month = _month_before().search(preceding_text) if preceding_text[-1:] == " " else None
        match = (month and _date().match(text, start - len(month[0]))) or _date().match(text, start)
        if match:
            parts = {name[0]: part for name, part in match.groupdict().items() if part}
            first, second = sorted(_parse_day_or_month(parts[name]) for name in "ab")
            position = match.end() - match[0].endswith(".")
            yield SensitiveMatch(match.start(), position, "DOB", f"dob:{parts.get('y', '*')[-2:]}:{first}-{second}")
        elif _year().fullmatch(number[0]):
            yield SensitiveMatch(start - len(month[0] if month else ""), number.end(), "DOB", f"dob:{number[0][2:]}:*")


def _parse_day_or_month(part: str) -> int:
    return int(part) if part.isdigit() else _MONTHS.get(part.lower().rstrip("."), 0)


def _iter_months(text: str) -> Iterator[SensitiveMatch]:
    """Yield every month with a year, as an expiry date."""
    position = 0
    for year in iter_matches(_expiry_year(), text, has_digit):
        match = _month_and_year().search(text, max(year.start() - 12, position), year.end() + 8)
        if match and match.start() <= year.start() < match.end() and _month_and_year().match(text, match.start()):
            position = match.end()
            month = _parse_day_or_month(match["month"] or match["iso_month"] or match["name"])
            if not (match["name"] and re.search(r"[0-9](?:st|nd|rd|th)? $", slice_before(text, match.start(), 4))):
                value = _format_expiry(month, match["year"] or match["named_year"] or match["iso_year"])
                yield SensitiveMatch(*match.span(), "EXPIRY", value)


def _format_expiry(month: int, year: str) -> str:
    return f"expiry:{month}/{year[-2:]}"
