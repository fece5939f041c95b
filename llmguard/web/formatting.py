"""Format numbers and timestamps for templates. None is rendered as a dash, never as zero."""

import shlex
import time
from datetime import UTC, datetime

UNKNOWN = "–"


def format_percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    if 0 < abs(share) < 0.001:
        return f"{share:.2%}" if abs(share) >= 0.0001 else "<0.01%"
    return ">99.9%" if 0.9994 < share < 1 else f"{share:.1%}".replace(".0%", "%")


def format_number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value == round(value) or abs(value) >= 100 else f"{value:.3g}"


def format_compact(value: float | None) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value is not None and value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return format_number(value)


def format_score(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.2f}"


def format_dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    if 0 < amount < 0.1:
        return "$" + f"{float(f'{amount:.2g}'):.9f}".rstrip("0")
    return f"${amount:,.2f}" if 0 < amount < 1000 else f"${amount:,.0f}"


def format_milliseconds(duration: float | None) -> str:
    if duration is None:
        return UNKNOWN
    for size, unit in ((3_600_000, "h"), (60_000, "min")):
        if duration >= 2 * size:
            return f"{duration / size:.1f} {unit}"
    return f"{round(duration, 1 if duration < 10 else 0):g} ms" if duration < 1000 else f"{duration / 1000:.1f} s"


def format_day(timestamp: float) -> str:
    parsed = datetime.fromtimestamp(timestamp, UTC)
    return f"{parsed.day} {parsed:%b}"


def format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%H:%M}"


def format_datetime(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_age(timestamp: float) -> str:
    seconds = time.time() - timestamp
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"


def format_since(timestamp: float) -> str:
    """Return "since 14:05" for a time today, and include the day otherwise."""
    is_today = timestamp // 86_400 == time.time() // 86_400
    return f"since {'' if is_today else format_day(timestamp) + ' '}{format_time(timestamp)}"


def format_plural(count: float, noun: str) -> str:
    return f"{format_number(count)} {noun}{'' if count == 1 else 's'}"


def format_identifier(name: str) -> str:
    return name.replace("_", " ")


TEMPLATE_FILTERS = {
    "percent": format_percent,
    "number": format_number,
    "compact": format_compact,
    "score": format_score,
    "dollars": format_dollars,
    "milliseconds": format_milliseconds,
    "day": format_day,
    "datetime": format_datetime,
    "age": format_age,
    "since": format_since,
    "plural": format_plural,
    "command": shlex.join,
    "humanize": format_identifier,
}
