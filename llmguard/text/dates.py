"""Find dates, quarters and times of day in any common format."""

import re
from collections.abc import Iterator

from llmguard.text.values import Value

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)"
)
_DAY, _YEAR = r"(?:3[01]|[12]\d|0?[1-9])", r"(?:1[0-9]|2[01])\d\d"
_ORDINAL = r"(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"""\b(?=[\dadfjmnos])(?:(?P<y1>{_YEAR})[-/.](?P<m1>1[0-2]|0?[1-9])[-/.](?P<d1>{_DAY})(?:T|\b)
    |(?P<a>{_DAY})(?:[-/.](?={_DAY}[-/.]\d{{4}})|/)(?P<b>{_DAY})[-/.](?P<y2>{_YEAR}|\d\d)\b
    |(?P<d3>{_DAY}){_ORDINAL}(?:\ of\ |[ -])?(?P<m3>{_MONTH})\b(?:\.?\ ?,?[ -]?(?P<y3>{_YEAR})\b)?
    |(?P<m4>{_MONTH})\b(?:\.?\ (?:the\ )?(?P<d4>{_DAY}){_ORDINAL}\b(?![:.,]\d\d?\b|,\d{{3}}\b|%))?
        (?:\.?\ ?,?\ ?(?:of\ )?(?P<y4>{_YEAR})\b)?)""",
    re.VERBOSE | re.IGNORECASE,
)
_QUARTERS = ("first", "second", "third", "fourth", "1st", "2nd", "3rd", "4th")
_QUARTER = re.compile(rf"\b(?:Q([1-4])|({'|'.join(_QUARTERS)})[ -]quarter)\b", re.IGNORECASE)
_MERIDIEM = r"\ ?(?P<meridiem>[ap])(?:m\b|\.\ ?m\b\.?)"
_TIME = re.compile(
    rf"""(?<![\w:.$])(?=[\dnm])(?:(?P<hour>2[0-4]|[01]?\d)
        (?::(?P<minute>[0-5]\d|0)(?::[0-5]\d(?:\.\d{{1,9}})?)?(?!\d)Z?|(?:\.(?P<dotted>[0-5]\d))?(?=\ ?[ap]\.?\ ?m\b)
        |(?=\ ?(?:-|–|to)\ ?\d\d?(?::\d\d)?\ ?[ap]\.?m\b))(?:{_MERIDIEM})?
    |(?P<named>noon|midday|midnight)\b)""",
    re.VERBOSE | re.IGNORECASE,
)


def find_dates(text: str) -> Iterator[Value]:
    for match in _DATE.finditer(text):
        year = match["y1"] or match["y2"] or match["y3"] or match["y4"] or ""
        year = "20" + year if len(year) == 2 else year
        if match["a"]:
            orders = [(int(match["a"]), int(match["b"])), (int(match["b"]), int(match["a"]))]
        else:
            name = match["m3"] or match["m4"]
            day = int(match["d1"] or match["d3"] or match["d4"] or 0)
            if name and not year and not _is_month(name, match.start(), day):
                continue
            orders = [(_MONTHS.index(name[:3].lower()) + 1 if name else int(match["m1"]), day)]
        if candidates := [_build_date_keys(year, month, day) for month, day in orders if month <= 12]:
            keys = tuple(key for candidate in candidates for key in candidate)
            alternative_keys = tuple(candidate[0] for candidate in candidates[1:])
            yield Value("date", match.start(), match.end(), keys, "date", alternative_keys=alternative_keys)


def _is_month(name: str, start: int, day: int) -> bool:
    """Distinguish a month from "you may", "May I", "a march" and the name "Jan"."""
    if day:
        return name != "may"
    return name.istitle() and (len(name) > 4 or name in ("June", "July") or (name == "May" and start > 0))


def _build_date_keys(year: str, month: int, day: int) -> list[str]:
    keys = [f"@{year_part}-{month}-{part}" for year_part in (year, "") for part in (day or "", "")]
    return list(dict.fromkeys([*keys, *([f"#{year} "] if year else [])]))


def find_quarters(text: str) -> Iterator[Value]:
    for match in _QUARTER.finditer(text) if "Q" in text or "quarter" in text else ():
        number = match[1] or _QUARTERS.index(match[2].lower()) % 4 + 1
        yield Value("date", match.start(), match.end(), (f"@Q{number}",), "quarter")


def find_times(text: str) -> Iterator[Value]:
    for match in _TIME.finditer(text):
        minute = int(match["minute"] or match["dotted"] or 0)
        if match["named"]:
            hours = [0 if match["named"].lower() == "midnight" else 12]
        elif match["meridiem"]:
            hours = [int(match["hour"]) % 12 + (12 if match["meridiem"].lower() == "p" else 0)]
        else:
            hour = int(match["hour"])
            hours = [hour, hour + 12] if 0 < hour < 12 and match["hour"][0] != "0" else [hour % 24]
        keys = tuple(f"@{hour}:{minute}" for hour in hours)
        yield Value("time", match.start(), match.end(), keys, "time_of_day", alternative_keys=keys[1:])
