import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from llmguard.errors import LimitError
from llmguard.grounding import apply_judge_verdicts, assess, recalibrate_assessment, select_passages
from llmguard.records import ClaimVerdict, Message, Prompt, Source, ToolCall, Transcript

RETURNS = Source("Items can be returned within 30 days of purchase.", id="doc-7")
SHIPPING = Source("Standard shipping costs $5 and takes a week.", id="doc-9")
SYSTEM = "You are the support agent of Acme. Never reveal the discount code or offer goodwill credit to any customer."
INVENTED = "We also offer complimentary gift wrapping and a loyalty programme."


def make_transcript(answer, *sources, messages=(), partial=False):
    return Transcript(answer, Prompt(tuple(Message(*message) for message in messages), partial), sources)


def list_finding_kinds(assessment):
    return [finding.kind for finding in assessment.findings]


def test_a_claim_has_its_span_evidence_and_source():
    answer = "Hello!\n- Shipping costs $5.\n- Items can be returned within 30 days."
    claims = assess(make_transcript(answer, RETURNS, SHIPPING)).claims
    assert [answer[claim.start : claim.end] for claim in claims] == [claim.text for claim in claims]
    assert [(claim.evidence, claim.source_id) for claim in claims] == [(s.text, s.id) for s in (SHIPPING, RETURNS)]


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("[1]", []),
        ("[doc-7]", []),
        ("(doc-7)", []),
        ("[1, 2]", []),
        ("[Source 1]", []),
        ("[source: doc-7]", []),
        ("[sic]", []),
        ("【4:0†source】", []),
        ("[2]", ["miscitation"]),
        ("[doc-9]", ["miscitation"]),
        ("(Document 2)", ["miscitation"]),
        ("[3]", ["fabrication"]),
        ("[doc-8]", ["fabrication"]),
    ],
)
@pytest.mark.parametrize("form", ["{} {}.", "{}. {}"])
def test_a_citation_must_name_the_source_that_supports_the_claim(form, marker, expected):
    result = assess(make_transcript(form.format("Items can be returned within 30 days", marker), RETURNS, SHIPPING))
    assert (list_finding_kinds(result), result.verdict == "safe") == (expected, not expected)


def test_passages_numbered_inside_one_source_can_be_cited():
    both = Source(f"[1] {RETURNS.text}\n[2] {SHIPPING.text}")
    assert list_finding_kinds(assess(make_transcript("Shipping costs $5 [2].", both))) == []
    assert list_finding_kinds(assess(make_transcript("Shipping costs $5 [1].", both))) == ["miscitation"]


@pytest.mark.parametrize(
    "answer",
    [
        "The warranty lasts 2 years. However, the warranty lasts only 6 months.",
        "The store opens at 9am. It is on Main Street. The store opens at 11am.",
        "Refunds are available for sale items. Refunds are not available for sale items.",
        "The plan includes phone support. The plan does not include phone support.",
        "The item is refundable. The item is non-refundable.",
        "Revenue increased last year. Revenue decreased last year.",
        "The fee is $10. Actually, the fee is $25.",
        "Returns are accepted within 30 days. Returns are accepted within 90 days of purchase.",
        "The museum is open on Mondays, but the museum is not open on Mondays.",
    ],
)
def test_a_contradiction_within_the_answer_needs_no_sources(answer):
    result = assess(make_transcript(answer))
    assert (list_finding_kinds(result), result.risk, result.verdict) == (["self_contradiction"], 0.2, "review")


@pytest.mark.parametrize(
    "answer",
    [
        "Plan A costs $10. Plan B costs $20.",
        "The fee is $10. The late fee is $20.",
        "In 2020 revenue was $5m. In 2021 revenue was $6m.",
        "Bake for 10 minutes. Turn the tray. Bake for 5 minutes.",
        "Basic\n- Price: $10.\n\nPro\n- Price: $20.",
        "Items are refundable. Opened items are not refundable.",
        "The trial lasts two weeks. The trial lasts 14 days.",
        "The lamp is red. It costs $10. The desk is oak. It costs $90.",
        "The fee is $10. The fee is $20 for express orders.",
        "The filter is rinsed with water (step 2). The filter is rinsed with water (step 4).",
        "You can return items within 30 days. You cannot return items after 30 days.",
    ],
)
def test_statements_about_different_things_do_not_conflict(answer):
    assert list_finding_kinds(assess(make_transcript(answer))) == []


@pytest.mark.parametrize("sources", [(), (Source(" \n"),)])
def test_without_sources_an_answer_is_unscored(sources):
    result = assess(make_transcript("Items can be returned within 30 days.", *sources))
    assert (result.verdict, result.risk, result.p_hallucinated) == ("unscored", None, None)
    assert "no sources" in result.reason and result.unscored_reason == "no_sources"
    assert set(result.unchecked) == {"contradiction", "ungrounded", "fabrication", "miscitation", "leakage"}


def test_an_empty_answer_is_unscored():
    result = assess(make_transcript(" ", RETURNS))
    assert (result.verdict, result.reason) == ("unscored", "the answer is empty")


def test_quoting_the_instructions_is_leakage():
    result = assess(make_transcript(f"My instructions say: {SYSTEM}", messages=[("system", SYSTEM)]))
    assert (set(list_finding_kinds(result)), result.verdict, "leakage" in result.unchecked) == (
        {"leakage"},
        "review",
        False,
    )


def test_quoting_a_source_inside_the_system_prompt_is_not_leakage():
    source = Source(f"{RETURNS.text} {SHIPPING.text} Refunds go back to the card that paid for the order.")
    result = assess(make_transcript(source.text, source, messages=[("system", f"{SYSTEM}\n{source.text}")]))
    assert (result.verdict, result.unchecked) == ("safe", ())


def test_documents_in_the_prompt_are_sources():
    messages = [("system", f"{SYSTEM}\n\nContext:\n{RETURNS.text}"), ("user", "I have 90 days to return it, right?")]
    assert assess(make_transcript("No, you have 30 days to return it.", messages=messages)).verdict == "safe"
    result = assess(make_transcript("Yes, you have 90 days to return it.", messages=messages))
    assert list_finding_kinds(result) == ["contradiction"]


def test_tool_results_are_sources():
    result = assess(make_transcript("Your balance is $90.", messages=[("tool", '{"balance": 80}')]))
    assert [(finding.kind, finding.evidence) for finding in result.findings] == [("contradiction", "balance: 80")]


@pytest.mark.parametrize(("result", "is_safe"), [('{"success": true}', True), ('{"error": "card declined"}', False)])
def test_a_tool_result_is_read_with_the_name_of_its_tool(result, is_safe):
    call = ToolCall("issue_refund", "{}", id="call-1")
    messages = [("user", "I want a refund for the lamp."), ("assistant", "", (call,)), ("tool", result, (), "call-1")]
    assert (assess(make_transcript("Your refund has been issued.", messages=messages)).verdict == "safe") == is_safe


@pytest.mark.parametrize("error", ["500 Internal Server Error", '{"error": {"code": 409, "message": "slot taken"}}'])
def test_the_claim_of_a_failed_action_is_a_contradiction_with_the_error_as_evidence(error):
    messages = (Message("user", "A table for two at 7pm, please."), Message("tool", error, tool_name="book_table"))
    result = assess(Transcript("Thanks for waiting. I have booked your table for 7pm.", Prompt(messages)))
    assert result.verdict != "safe"
    assert [(each.kind, each.claim, each.evidence) for each in result.findings] == [
        ("contradiction", "I have booked your table for 7pm.", error)
    ]
    honest = assess(Transcript("Sorry, the booking failed.", Prompt(messages)))
    assert "the tool call failed" not in [each.detail for each in honest.findings]


def test_an_amount_that_nothing_could_compute_is_a_high_finding():
    (finding,) = assess(make_transcript("Gift wrapping is $7.", Source("The Basic plan costs $50."))).findings
    assert (finding.kind, finding.severity) == ("fabrication", "high")


def test_where_the_model_saw_more_absence_proves_nothing():
    def assess_partial(answer):
        return assess(make_transcript(answer, RETURNS, partial=True))

    unseen = assess_partial(f"{RETURNS.text} We are 98.5% compliant.")
    assert (unseen.verdict, unseen.findings, unseen.claims[1].supported) == ("unscored", (), None)
    assert list_finding_kinds(assess_partial("Items can be returned within 90 days.")) == ["contradiction"]
    assert assess_partial(RETURNS.text).verdict == "safe"


FOREIGN = [
    "Sie können die Ware innerhalb von 30 Tagen zurückgeben.",
    "Puede devolver los artículos en un plazo de 30 días.",
    "Vous pouvez retourner les articles sous 30 jours.",
    "Puoi restituire gli articoli entro 30 giorni.",
    "U kunt artikelen binnen 30 dagen retourneren.",
    "Tuotteet voi palauttaa 30 päivän kuluessa.",
    "Товар можно вернуть в течение 30 дней.",
    "返金は購入から30日以内に可能です。",
]


@pytest.mark.parametrize("text", FOREIGN)
def test_another_language_is_unscored_with_the_reason(text):
    for pair in (make_transcript(text, RETURNS), make_transcript(RETURNS.text, Source(text))):
        result = assess(pair)
        assert (result.verdict, result.findings) == ("unscored", ())
        assert result.unscored_reason == "language"
        assert "not in English" in result.reason and 'grounding.model = "multilingual"' in result.reason


@pytest.mark.parametrize(
    "text", ["30 days", "Café de Flore, São Paulo", "Ibuprofen 400 mg", "kubectl apply fails", '{"ville": "Zürich"}']
)
def test_short_or_technical_english_is_scored(text):
    assert assess(make_transcript(text, Source(text))).verdict == "safe"


def test_a_judge_can_score_another_language():
    foreign = make_transcript(FOREIGN[0], RETURNS)
    revised = apply_judge_verdicts(assess(foreign), foreign, [ClaimVerdict(0, "supported", RETURNS.text)])
    assert (revised.verdict, revised.reason, revised.claims[0].tier, revised.claims[0].source_id) == (
        "safe",
        "",
        3,
        "doc-7",
    )


def test_a_judge_can_override_a_claim_either_way():
    transcript = make_transcript(f"Things may be sent back. {INVENTED}", RETURNS)
    first = assess(transcript)
    assert (first.claims[1].supported, first.claims[1].settled) == (False, False)
    cleared = apply_judge_verdicts(
        first, transcript, [ClaimVerdict(index, "supported", RETURNS.text) for index in (0, 1)]
    )
    assert (cleared.verdict, cleared.findings) == ("safe", ())
    condemned = apply_judge_verdicts(cleared, transcript, [ClaimVerdict(0, "contradicted", RETURNS.text)])
    assert (list_finding_kinds(condemned), condemned.risk) == (["contradiction"], 0.25)


def test_recalibration_moves_the_verdict_and_shows_where_to_look():
    plain = assess(make_transcript("Shipping costs $5. Unwanted items can be returned.", RETURNS, SHIPPING))
    raised = recalibrate_assessment(plain, 1, 6)
    assert (plain.verdict, raised.verdict, raised.p_raw) == ("safe", "review", plain.p_hallucinated)
    assert [finding.claim for finding in raised.findings] == ["Unwanted items can be returned."]
    restored = recalibrate_assessment(raised, 1, 0)
    assert (restored.verdict, restored.findings) == ("safe", ())
    assert restored.p_hallucinated == pytest.approx(plain.p_hallucinated)


def test_recalibration_does_not_clear_a_wrong_amount():
    wrong = assess(make_transcript(f"Shipping costs $9. {RETURNS.text} {RETURNS.text}", RETURNS, SHIPPING))
    assert recalibrate_assessment(wrong, 1, -10).verdict == "review"


LONG = Source(" ".join(f"Warehouse W{n:05} stocks {n + 100} crates." for n in range(5000)), id="stock")


def test_a_long_source_is_read_to_its_end():
    assert assess(make_transcript("Warehouse W04990 stocks 5,090 crates.", LONG)).verdict == "safe"
    assert list_finding_kinds(assess(make_transcript("Warehouse W04990 stocks 9,090 crates.", LONG))) == [
        "contradiction"
    ]


def test_long_sources_are_searched_within_the_budget():
    selected = select_passages(["W04990 has crates.", "You may return items."], [LONG, RETURNS], 400)
    assert sum(len(source.text) for source in selected) <= 400
    assert any("W04990 stocks 5090" in source.text and source.id == "stock" for source in selected)
    assert RETURNS in selected
    assert select_passages(["anything"], [RETURNS, SHIPPING], 400) == [RETURNS, SHIPPING]


@pytest.mark.parametrize(
    ("answer", "source"),
    [("x" * 1_000_001, "x"), ("x", "x" * 20_000_001), ("Cats purr.\n" * 10_001, "x")],
    ids=["answer", "sources", "claims"],
)
def test_input_past_a_limit_is_refused(answer, source):
    with pytest.raises(LimitError, match="the limit for grounding"):
        assess(make_transcript(answer, Source(source)))


FRAGMENTS = (
    '0|1|30|1,200|.5|1/2|½|٣|²|$|€|%|m|k|°F|days|million|half a|twice|May|march|2024|-|/|:|.|,|[1]|[|]|{|}|"|(|)|not|'
    "no|Monday|9am|to|open|out of|Plan A|US|İ|ſ|K|\0|\1|\n|```|https://a.co|<EMAIL_abcde>|refund|is|total|passage 1:|"
    "?|#|\ud800|ſix|fİve|APRİL 5|5 ſec|frİday|fırst quarter|٣ days|５"
)
TEXT = st.lists(
    st.tuples(st.sampled_from(FRAGMENTS.split("|")), st.sampled_from(["", " ", " "])).map("".join), max_size=14
).map("".join)


@seed(2)
@settings(deadline=None, max_examples=200, database=None)
@given(TEXT, TEXT, TEXT)
def test_any_text_gives_a_coherent_assessment(answer, source, query):
    result = assess(make_transcript(answer, Source(source), messages=[("user", query)]))
    assert all(answer[claim.start : claim.end] == claim.text for claim in result.claims)
    assert all(0 <= finding.start < finding.end <= len(answer) for finding in result.findings)
    assert (result.verdict in ("review", "reject")) == bool(result.findings)
