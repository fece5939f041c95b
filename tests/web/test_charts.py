import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.records import Assessment, Claim, Estimate, Finding
from llmguard.web import formatting
from llmguard.web.calls import highlight_findings
from llmguard.web.charts import build_line_chart


def test_line_has_gap_at_missing_point():
    (line,) = build_line_chart("", list("abcd"), {"rate": [0.0, 0.04, None, 0.02], "never": [None] * 4}).lines
    assert line.path == "M12.5 100L37.5 0M87.5 50.0"


def test_tooltip_shows_interval_and_sample_size():
    chart = build_line_chart("", ["Monday"], {"v1": [Estimate(0.2, 0.1, 0.35, 1200)]})
    assert chart.columns[0][1] == "Monday\nv1: 20% (10% to 35%, n = 1,200)"


@given(st.lists(st.floats(-1, 1e9).map(lambda value: round(value, 9)), min_size=1, max_size=12))
def test_axis_range_includes_every_value(values):
    chart = build_line_chart("", [""] * len(values), {"": values}, repr)
    ticks = [float(text) for _, text in chart.y_ticks]
    tolerance = (ticks[-1] - ticks[0]) * 1e-6
    assert ticks[0] - tolerance <= min(values) <= max(values) <= ticks[-1] + tolerance
    assert 2 <= len(ticks) <= 7


@pytest.mark.parametrize(
    ("formatter", "value", "text"),
    [
        (formatting.format_percent, None, "–"),
        (formatting.format_percent, 0.00001, "<0.01%"),
        (formatting.format_percent, 0.99996, ">99.9%"),
        (formatting.format_percent, 1, "100%"),
        (formatting.format_dollars, 0.000123, "$0.00012"),
        (formatting.format_dollars, 1234.5, "$1,234"),
        (formatting.format_compact, 999_999, "1M"),
    ],
)
def test_formatting_does_not_round_to_zero_or_100_percent(formatter, value, text):
    assert formatter(value) == text


spans = st.tuples(st.integers(-3, 25), st.integers(-3, 25))


@given(st.text(max_size=20), st.lists(spans, max_size=4), st.lists(spans, max_size=2))
def test_overlapping_and_out_of_range_findings_preserve_answer_text(answer, finding_spans, claim_spans):
    findings = tuple(Finding("ungrounded", "", None, "low", "", *span) for span in finding_spans)
    highlighted = highlight_findings(
        answer, Assessment("review", findings=findings, claims=tuple(Claim("", *span, False) for span in claim_spans))
    )
    assert "".join(segment.text for segment in highlighted.segments) == answer
    flags = [segment.is_highlighted for segment in highlighted.segments for _ in segment.text]
    assert flags == [
        any(finding.start <= index < finding.end for finding in highlighted.findings) for index in range(len(answer))
    ]


def test_unsupported_claim_without_finding_is_highlighted():
    claims = (Claim("Yes.", 0, 4, True), Claim("No.", 5, 8, False, evidence="Yes."))
    assert [
        segment[:2] for segment in highlight_findings("Yes. No.", Assessment("review", claims=claims)).segments
    ] == [
        ("Yes. ", False),
        ("No.", True),
    ]
