"""Parse the times in command options and URL parameters."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from itertools import product

from llmguard.errors import InputError

MAX_TIMESTAMP = 253_402_300_799  # The end of the year 9999.

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_TERM = re.compile(
    r"(\d{1,6}(?:\.\d{1,3})?|an? )? ?((?:second|sec|minute|min|hour|hr|day|week)s?|[smhdw])(?![a-z]) ?"
)
_RELATIVE_TIME = re.compile(rf"(?:now ?- ?|-|last |past |pt?)?((?:{_DURATION_TERM.pattern}){{1,4}})(?:ago)?")
_CLOCK = r"(?P<hour>\d\d?)(?=:| ?[ap]m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)? ?(?P<period>[ap]m)?"
# An unescaped `+` in a query string is decoded as a space.
_OFFSET = r"(?: ?(?P<sign>[+-]| )(?P<offset>(?:0\d|1[0-4]):?\d\d|(?<=[+-])\d\d))?"
_CALENDAR_TIME = re.compile(rf"(?P<date>.*?)(?:(?:^|,? (?:at )?|(?<=\d)t){_CLOCK}{_OFFSET})?(?P<year> \d{{4}})?")
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
_NAMED_MONTH_FORMATS = ("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_MIN_EPOCH_SECONDS = 10_000  # A smaller number is more likely a duration without a unit, a time of day or a year.
_MAX_LENGTH = 60


def parse_time(name: str, text: str, now: float | None = None) -> float:
    """Return the timestamp of the parameter `name`. A time without an offset is in UTC.

    `text` is ISO 8601, epoch seconds or milliseconds, relative (`now-6h`, `1h30m`, `2 hours ago`), or a time of day
    with an optional date (`14:05`, `yesterday 3pm`, `7 Jan 14:05`). Without a day or a year, it is the latest such time
    before `now`.
    """
    words = " ".join(text.lower().split())
    try:
        timestamp = _parse_timestamp(words, time.time() if now is None else now) if len(words) <= _MAX_LENGTH else -1
    except (ValueError, OverflowError):
        timestamp = -1
    if not 0 <= timestamp <= MAX_TIMESTAMP:
        raise InputError(
            f"`{name}` must be an ISO 8601 time, a time in UTC (14:05, yesterday 3pm, 7 Jan 14:05), a relative time "
            f"(2h, 30 min ago, now-6h), or epoch seconds or milliseconds; got {text[:_MAX_LENGTH]!r}"
        )
    return timestamp


def _parse_timestamp(text: str, now: float) -> float:
    if re.fullmatch(r"[\d.]+(?:e\+?\d+)?", text):
        number = float(text)
        return -1 if 0 < number < _MIN_EPOCH_SECONDS else number / 1000 if number > MAX_TIMESTAMP else number
    text = re.sub(r" ?(?:utc|gmt|z)(?=[ +-]|$)", "", text)
    if text == "now":
        return now
    if (relative := _RELATIVE_TIME.fullmatch(text)) and not text.isalpha():
        terms = _DURATION_TERM.findall(relative[1])
        seconds = sum((float(count) if count[:1].isdigit() else 1) * _UNIT_SECONDS[unit[0]] for count, unit in terms)
        return max(0, now - seconds)
    try:
        return _resolve_calendar_time(text, now)
    except ValueError:  # The basic format of ISO 8601, for example.
        parsed = datetime.fromisoformat(text.upper())
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _resolve_calendar_time(text: str, now: float) -> float:
    if not text or not (match := _CALENDAR_TIME.fullmatch(_WEEKDAY.sub("", text))):
        raise ValueError(text)
    hour, minute, second = int(match["hour"] or 0), int(match["minute"] or 0), float(match["second"] or 0)
    if match["period"] and hour <= 12:
        hour = hour % 12 + (12 if match["period"] == "pm" else 0)
    digits = (match["offset"] or "").replace(":", "").ljust(4, "0")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:])) * (-1 if match["sign"] == "-" else 1)
    current = datetime.fromtimestamp(now, timezone(offset))
    clock = current.timetz().replace(hour, minute, int(second), min(999_999, round(second % 1 * 1e6)))
    days = _list_days(match["date"].replace(",", "") + (match["year"] or ""), current.date())
    timestamps = [datetime.combine(day, clock).timestamp() for day in days]
    return next((timestamp for timestamp in timestamps if timestamp <= now), timestamps[-1])


def _list_days(text: str, today: date) -> list[date]:
    """Return the days that `text` can mean, latest first. Raise ValueError if it is not a date."""
    yesterday = today - timedelta(days=1)
    if days := {"": [today, yesterday], "today": [today], "yesterday": [yesterday]}.get(text):
        return days
    if numbers := re.fullmatch(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", text):
        return [date(*map(int, numbers.groups()))]
    days = []
    for spelling, pattern in product((text, f"{text} {today.year}", f"{text} {today.year - 1}"), _NAMED_MONTH_FORMATS):
        with suppress(ValueError):
            days.append(datetime.strptime(spelling, pattern).replace(tzinfo=UTC).date())
    if not days:
        raise ValueError(text)
    return days
