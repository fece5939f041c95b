"""Find numbers, in digits or words, with their scale, unit and precision."""

import re
from collections.abc import Iterator

from llmguard.text.units import CURRENCY_PATTERN, UNIT_PATTERN, UNITS, is_currency
from llmguard.text.values import Measure, Value

_UNITS_AND_TEENS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: float(number) for number, word in enumerate(_UNITS_AND_TEENS.split())}
_NUMBER_WORDS |= {word: 10.0 * number for number, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"dozen": 12, "hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_SHORT_SCALES = {"k": 1e3, "m": 1e6, "mm": 1e6, "mn": 1e6, "mio": 1e6, "b": 1e9, "bn": 1e9, "tn": 1e12}
_FRACTIONS = {"½": 0.5, "¼": 0.25, "¾": 0.75, "⅓": 1 / 3, "⅔": 2 / 3}
_FREQUENCIES = {"once": 1.0, "twice": 2.0}

_WORD, _SCALE = "|".join(sorted(_NUMBER_WORDS, key=len, reverse=True)), "|".join(_SCALES)
# Only the unambiguous forms: 1.200,50, 1.200.000 and 9,99.
_DECIMAL_COMMA = r"""(?:\d{1,3}(?:[.\u00a0]\d{3}){1,6},\d\d?|\d{1,3}(?:\.\d{3}){2,6}|(?<!\d,)\d{1,9},\d\d?)
    (?!\d|[.,]\d)"""
# A plain space separates thousands only before a currency: "1 200 €", but not "room 4 200 guests".
_GROUPED_DIGITS = r"""\d{1,3}(?:[,'’\u00a0]\d{3}(?!\d)){1,6}|\d{1,2}(?:,\d\d){1,3},\d{3}(?!\d)
    |\d{1,3}(?:\ \d{3}){1,4}(?=\ ?(?:€|eur|kr|zł|kč|₽|chf|sek|nok|pln))"""
_QUANTITY = re.compile(
    rf"""(?<![\w.])(?P<sign>(?<![^\s(:])[-−](?=[\d$€£]))?(?:(?P<currency>{CURRENCY_PATTERN})\ ?\$?)?
    (?:(?P<digits>(?:\d{{1,3}}\ )?(?:1/[2348]|2/3|3/[48]|[57]/8)(?![\d/])|\d{{0,3}}\ ?[½¼¾⅓⅔]
        |(?P<decimal_comma>{_DECIMAL_COMMA})
        |(?:{_GROUPED_DIGITS}|\d{{1,24}})(?:\.\d{{1,18}})?(?!\d)|\.\d{{1,18}})(?:st|nd|rd|th)?
      |(?P<words>(?:{_WORD})(?:(?:[ -]|(?<=hundred)\ and\ |(?<=thousand)\ and\ )(?:{_WORD}|{_SCALE})\b){{0,12}}
        |twice|once(?=\ (?:a|per|daily|every|weekly)\b)
        |(?:half\ )?an?(?=\ (?:{_SCALE}|hour|week|fortnight|month|year|decade)\b))\b)
    (?P<half>\ and\ a\ half)?
    (?:[ -]?(?P<scale>{_SCALE}|bn|mn|mio|tn|k|(?<=\d)b)\b)?
    (?:\)?[ -]?(?P<unit>{UNIT_PATTERN})s?(?![^\W_]|(?<=[$€£¥])\ ?\d))?""",
    re.VERBOSE | re.IGNORECASE,
)
# Trying _QUANTITY only at these positions is several times faster than searching with it.
_QUANTITY_START = re.compile(
    rf"(?<![\w.])(?:[-−\d½¼¾⅓⅔.]|[^\w\s](?=\ ?\d)|[A-Za-z]{{1,3}}[$.]? ?\$?\d|(?i:(?:{_WORD}|twice|once|half|an?)\b))"
)
_POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_RANGE_SEPARATOR = re.compile(r" ?(?:-|–|—|to|and|or) ?")
_APPROXIMATIONS = (
    (re.compile(r"\b(?:over|more than|at least|above|exceed\w*|upwards of) $", re.I), (1.0, 1.5)),
    (re.compile(r"\b(?:under|less than|fewer than|below) $", re.I), (0.7, 1.0)),
    (re.compile(r"(?:\b(?:about|around|roughly|approx\w*\.?|nearly|almost|some|close to) |~ ?)$", re.I), (0.9, 1.1)),
)
_SCALE_CAPTION = re.compile(
    r"\bin (?:(?:[$€£]|[A-Z]{3}) ?)?(thousand|million|billion)s\b"
    r"|\((?:in )?(?:[$€£]|[A-Z]{3} )(?:in )?'?(000|k|m|mm|mn|bn)s?\)",
    re.IGNORECASE,
)
_DURATION_PREFIXES = frozenset(("within", "for", "in", "after", "to", "about", "than", "over", "takes", "is"))


def find_quantities(text: str) -> Iterator[Value]:
    matches = list(_iter_matches(text))
    for match, next_match in zip(matches, [*matches[1:], None], strict=False):
        scale, unit = match["scale"], match["unit"]
        if next_match and not scale and not unit and _RANGE_SEPARATOR.fullmatch(text, match.end(), next_match.start()):
            is_ascending = _parse_number(match) < _parse_number(next_match)
            scale, unit = (next_match["scale"] if is_ascending else None), next_match["unit"]  # "3 to 5 days"
        words = (match["words"] or "").lower()
        if words in ("one", "a", "an") and not scale and not unit:
            continue  # More often a pronoun or an article than a count.
        if words in ("a", "an") and not scale and _is_rate(text, match.start()):
            continue
        yield _build_value(match, (scale or "").lower(), (unit or "").lower())


def find_caption_scale(text: str) -> float | None:
    """Return the factor that a caption such as "Amounts in millions" or "Revenue ($m)" applies to later numbers."""
    if not (match := _SCALE_CAPTION.search(text)):
        return None
    scale = (match[1] or match[2]).lower()
    return (_SCALES | _SHORT_SCALES).get(scale, 1e3)


def _iter_matches(text: str) -> Iterator[re.Match[str]]:
    position = 0
    while candidate := _QUANTITY_START.search(text, position):
        match = _QUANTITY.match(text, candidate.start())
        position = match.end() if match else candidate.start() + 1
        if match:
            yield match


def _is_rate(text: str, start: int) -> bool:
    """Return True if "a month" at `start` means "per month"."""
    return _DURATION_PREFIXES.isdisjoint(text[max(0, start - 12) : start].lower().split()[-1:])


def _parse_number(match: re.Match[str]) -> float:
    number = _parse_digits(_get_digits(match)) if match["digits"] else _parse_words(match["words"].lower())
    return (number + (0.5 if match["half"] else 0)) * (-1 if match["sign"] else 1)


def _get_digits(match: re.Match[str]) -> str:
    digits = match["digits"] or ""
    return digits.replace(".", "").replace(",", ".") if match["decimal_comma"] else digits


def _parse_digits(digits: str) -> float:
    if digits[-1] in _FRACTIONS:
        return float(digits[:-1].strip() or 0) + _FRACTIONS[digits[-1]]
    if "/" in digits:
        *whole, numerator, denominator = map(float, re.split("[ /]", digits))
        return sum(whole) + numerator / denominator
    return float(re.sub(r"[^\d.]", "", digits))


def _parse_words(words: str) -> float:
    if words.startswith("half"):
        return 0.5
    total = group = 0.0
    for word in re.split("[ -]", words):
        if word not in _SCALES:
            group += _NUMBER_WORDS.get(word, _FREQUENCIES.get(word, word != "and"))
        elif _SCALES[word] < 1e3:
            group *= _SCALES[word]
        else:
            total, group = total + group * _SCALES[word], 0.0
    return total + group


def _build_value(match: re.Match[str], scale: str, unit: str) -> Value:
    currency = (match["currency"] or "").lower()
    if currency and unit in _SHORT_SCALES:
        scale, unit = unit, ""
    factor = _SCALES.get(scale) or _SHORT_SCALES.get(scale, 1)
    meanings = UNITS.get(currency or unit, [("", 1.0)])
    if currency and is_currency(unit):  # In "$100 CAD", the code disambiguates the symbol.
        meanings = [meaning for meaning in meanings if meaning in UNITS[unit]] or meanings
    numbers = [_parse_number(match)] if scale else _list_interpretations(match, is_currency(currency or unit))
    measures = [_build_measure(number * factor, *meaning) for number in numbers for meaning in meanings]
    if unit in ("m", "mm") and not scale:
        millions = _build_measure(numbers[0] * 1e6, "", 1.0)
        measures.insert(0 if unit == "m" and match[0][-2].isdigit() else 1, millions)
    dimension = measures[0].dimension
    is_year = re.fullmatch(r"(?:1[5-9]|20)\d\d", match[0])
    family = dimension.partition(":")[0] or ("year" if is_year else "number")
    tolerance = _get_tolerance(match, numbers[0], is_scaled=factor >= 1e3)
    key = f"#{measures[0].amount:.12g} {dimension}"
    return Value("quantity", match.start(), match.end(), (key,), family, tuple(measures), tolerance)


def _list_interpretations(match: re.Match[str], is_money: bool) -> list[float]:
    """Return the numbers that `match` may denote, the most likely first: "1.200" is 1200 in most of Europe."""
    number = _parse_number(match)
    if not _POINT_OR_THOUSANDS.fullmatch(match["digits"] or ""):
        return [number]
    thousands = float(round(number * 1000))
    if not match["digits"].endswith("0"):
        return [number, thousands]
    return [thousands] if is_money else [thousands, number]  # A price is not padded to three decimals.


def _build_measure(number: float, dimension: str, unit_size: float) -> Measure:
    if dimension == "fahrenheit":
        return Measure("celsius", (number - 32) / 1.8, 1 / 1.8, number)
    return Measure(dimension, number * unit_size, unit_size, number)


def _get_tolerance(match: re.Match[str], number: float, is_scaled: bool) -> tuple[float, float]:
    prefix = match.string[max(0, match.start() - 16) : match.start()]
    for pattern, tolerance in _APPROXIMATIONS:
        if pattern.search(prefix):
            return tolerance
    decimal_count = len(_get_digits(match).partition(".")[2])
    if number and (is_scaled or decimal_count):  # "1.2 million" covers every amount that rounds to it.
        margin = min(0.05, 0.5 * 10**-decimal_count / abs(number))
        return 1 - margin, 1 + margin
    return 1.0, 1.0
