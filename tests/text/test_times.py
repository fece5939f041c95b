from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.errors import InputError
from llmguard.text.times import parse_time

NOW = datetime.fromisoformat("2026-03-10T12:30:00Z").timestamp()


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("2026-03-10T12:30", ["now", " NOW ", "0s", f"{NOW:.0f}", f"{NOW * 1000:.0f}"]),
        ("2026-03-10T11:30", ["1h", "-1h", "now-60m", "an hour ago", "last hour", "60 min ago", "11:30", "11:30 UTC"]),
        ("2026-03-10T11:00", ["1h30m", "1.5h", "1 hour 30 minutes ago", "11am", "today at 11:00"]),
        ("2026-03-09T15:00", ["15:00", "3pm", "yesterday 3 PM", "2026-03-09 15:00:00 UTC", "2026-03-09T15:00Z"]),
        ("2026-03-09T13:00", ["2026-03-09T15:00+02:00", "2026-03-09T15:00:00 02:00", "2026-03-09 15:00 +0200"]),
        ("2026-03-10T11:30", ["past hour", "PT1H", "11:30+00:00", "06:30 -0500", "13:30 UTC+02", "20260310T113000Z"]),
        ("2026-03-09T09:05", ["9 Mar 09:05", "Mar 9 9:05", "March 9, 2026 at 9:05am", "2026/03/09 9:05"]),
        ("2026-03-09T09:05", ["Mon Mar  9 09:05:00 UTC 2026", "Mon, 09 Mar 2026 09:05:00 GMT"]),
        ("2026-03-09T09:05:00.25", ["2026-03-09 09:05:00.250 +0000 UTC", "2026-03-09T09:05:00.250000000Z"]),
        ("2025-12-31T00:00", ["31 Dec", "Dec 31 2025"]),
        ("2026-03-09T00:00", ["yesterday", "2026-03-09", "yesterday 12am"]),
    ],
)
def test_equivalent_spellings_give_one_timestamp(expected, texts):
    timestamp = datetime.fromisoformat(expected + "Z").timestamp()
    assert {text: parse_time("since", text, NOW) for text in texts} == dict.fromkeys(texts, timestamp)


@pytest.mark.parametrize(
    "text", ["", "soon", "nan", "25:00", "2026-13-01", "3 months ago", "h", "-5", "60", "1405", "9:05 EST", "3/9/2026"]
)
def test_invalid_time_is_rejected_with_parameter_name(text):
    with pytest.raises(InputError, match="`--since` must be an ISO 8601 time"):
        parse_time("--since", text, NOW)


@given(st.text("0123456789-:T Z+.enowhamgp", max_size=30) | st.text(max_size=10))
def test_any_text_gives_timestamp_or_input_error(text):
    try:
        assert 0 <= parse_time("since", text) < 2**38
    except InputError as error:
        assert "`since`" in str(error)
