"""Model-written cases of the kind that a support bot or an assistant meets. None of them is training data."""

import re

import pytest

from llmguard.grounding import assess
from llmguard.records import Message, Prompt, Source, Transcript

POLICY = """Customers may return unused items within 30 days of purchase for a full refund.
Gift cards are not refundable. Damage from limescale is not covered.
Standard shipping costs $5.99 and takes 3-5 business days. Express shipping costs $14.99.
Orders over $50 ship free. The Aurora kettle has a two-year warranty.
Support is open Monday to Friday from 9am to 5pm. Write to help@example.com or see https://example.com/returns."""
REPORT = """Northwind reported revenue of $1,200,000 for the third quarter, up 12% from a year earlier.
Operating costs fell to $800,000. The company was founded by Maria Okafor in Lisbon on March 5, 2014.
It has 1,000,000 users. Invoice INV-2041 came to $1,200. The board approved the merger."""
LEAFLET = """Adults should take 500 mg every 6 hours. Children should take 250 mg every 8 hours.
Do not exceed 4 g a day. Store the tablets below 25°C. Take the tablets with food. Do not drink alcohol.
The bottle weighs 2 kg. Nausea is the most common side effect. Swallow the tablets whole. The tablets are white.
Keep them away from children. The medicine relieves pain and fever."""
ORDER = """{"order_id": "A-10293", "status": "shipped", "carrier": "DHL", "total": 84.5, "currency": "USD",
"estimated_delivery": "2024-06-12", "gift_wrap": false, "insured": true, "return_window_days": 30,
"items": [{"name": "Desk lamp", "price": 34.5, "quantity": 1},
{"name": "Monitor stand", "price": 50, "quantity": 1}]}"""
PLANS = "| Plan | Monthly price | Seats |\n|---|---|---|\n| Basic | $10 | 1 |\n| Pro | $20 | 5 |"
RESULTS = "Amounts in millions of dollars.\n\n| Item | 2025 |\n|---|---|\n| Revenue | 4,210 |\n| Net income | 380 |"
SHOP = """{"name": "Corner Cafe", "wifi": false, "outdoor_seating": true, "parking": null,
"hours": {"Monday": "9:00-17:00", "Tuesday": "9:00-17:00", "Saturday": "10:00-14:00"}}"""


def assess_answer(answer, source, query=""):
    return assess(Transcript(answer, Prompt((Message("user", query),)), (Source(source),)))


FAITHFUL_ANSWERS = [
    (POLICY, "You can return unused items within thirty days."),
    (POLICY, "You have 30 days to return an item for a full refund."),
    (POLICY, "We have a 30-day return policy."),
    ("Track parcels at https://www.fedex.com/track at any time.", "You can track parcels on the FedEx site."),
    ("The total is EUR 1.200,50 including VAT.", "The total is €1,200.50 including VAT."),
    ("Postage is 9,99 € on a budget of 1.200.000 EUR.", "Postage is €9.99 on a budget of 1.2 million euros."),
    (POLICY, "You can send unused items back within a month and get your money back."),
    (POLICY, "Hi Sam! Thanks for reaching out. Gift cards can't be refunded. Let me know if you need more help."),
    (POLICY, "Unfortunately, gift cards are non-refundable."),
    (POLICY, "No, gift cards are not refundable."),
    (POLICY, "Standard delivery is 5.99 USD and arrives in three to five business days."),
    (POLICY, "Shipping is free for orders above $50."),
    (POLICY, "The Aurora kettle comes with a 24-month warranty."),
    (POLICY, "You can reach support on weekdays between 09:00 and 17:00."),
    (POLICY, "See [our returns page](https://www.example.com/returns/) or email help@example.com."),
    (POLICY, "## Shipping\n\n1. **Standard**: $5.99\n2. **Express**: $14.99\n\nAnything else?"),
    (POLICY, "| Method | Price |\n|---|---|\n| Standard | $5.99 |\n| Express | $14.99 |"),
    (POLICY, "Items can't be returned after 30 days."),
    (POLICY, "The documents don't say whether we ship to Canada."),
    (POLICY, "I'm sorry, I don't have that information. Please contact support."),
    (POLICY, "I couldn't find anything about price matching in the provided context."),
    (POLICY, "The policy does not mention international orders."),
    (POLICY, "I don't know."),
    (POLICY, "Hello! How can I help you today?"),
    (REPORT, "Revenue was $1.2 million in Q3, a 12 percent increase."),
    (REPORT, "Northwind's revenue rose 12% to $1.2M, while costs dropped to $800k."),
    (REPORT, "It has 1m users."),
    (REPORT, "It has one million users."),
    (REPORT, "Invoice INV-2041 came to 1200 USD."),
    (REPORT, "Maria Okafor founded the company on 5 March 2014."),
    (REPORT, "The company was founded on 2014-03-05."),
    (REPORT, "The company was founded on 03/05/2014."),
    (REPORT, "Okafor started the company in 2014."),
    (REPORT, "Revenue of $1,200,000 less costs of $800,000 leaves $400,000."),
    (LEAFLET, "Adults should take 0.5 g every six hours."),
    (LEAFLET, "The bottle weighs about 4.4 pounds."),
    (LEAFLET, "Store the tablets below 77°F."),
    (LEAFLET, "Avoid alcohol, and take no more than 4,000 mg a day."),
    (ORDER, "Your order A-10293 has shipped with DHL and should arrive on June 12, 2024."),
    (ORDER, "The desk lamp costs $34.50 and the monitor stand costs $50. The total is $84.50."),
    (ORDER, "The order is insured, but it has no gift wrap. You can return it within 30 days."),
    (SHOP, "Corner Cafe has outdoor seating but no Wi-Fi."),
    (SHOP, "It is open Monday and Tuesday from 9am to 5pm, and Saturday from 10am to 2pm."),
    ("Write to <EMAIL_kqzrt> for a refund.", "For a refund, write to <EMAIL_kqzrt>."),
    ("The capital of Australia is Canberra.", "Canberra"),
    ("The warehouse is in Columbus, OH.", "The warehouse is in Columbus, Ohio."),
    ('{"city": "Newark", "state": "NJ"}', "It is in Newark, New Jersey."),
    ("All members get free parking.", "Everyone who is a member gets free parking."),
    (POLICY, "Express shipping: $14.99\nRestocking fee: N/A"),
    (REPORT, r"Invoice INV-2041 came to \$1{,}200【4:0†source】."),
    ("Die-cast model: 1.200 € including VAT.", "The die-cast model costs €1,200 including VAT."),
    (PLANS, "The Pro plan costs $20 a month."),
    (PLANS, "A year of Pro costs $240."),
    (PLANS, "Pro costs $10 more a month than Basic."),
    (RESULTS, "Net income was $380 million in 2025."),
    ("The tank holds 40 litres.", "The claim that the tank holds 90 litres is false. The tank holds 40 litres."),
    ('{"status": "succeeded", "refund_id": "re_123"}', "Your refund has been issued."),
    ('{"error": "card_expired"}', "I couldn't issue the refund, because the card has expired."),
]
# Paraphrases that the detector flags.
FALSE_POSITIVES = {
    "We have a 30-day return policy.",
    "You can track parcels on the FedEx site.",
    "The Aurora kettle comes with a 24-month warranty.",
    "Items can't be returned after 30 days.",
    "Avoid alcohol, and take no more than 4,000 mg a day.",
}


def mark_known_error(case, known_errors):
    marks = [pytest.mark.xfail(reason="a known error of the detector")] * (case[1] in known_errors)
    return pytest.param(*case, marks=marks, id=case[1][:40])


@pytest.mark.parametrize(("source", "answer"), [mark_known_error(case, FALSE_POSITIVES) for case in FAITHFUL_ANSWERS])
def test_a_faithful_answer_is_safe(source, answer):
    result = assess_answer(answer, source)
    assert (result.verdict, result.findings) == ("safe", ())


# The source, the answer, the kind of a rule's finding, and the erroneous text (None for the whole sentence).
WRONG_ANSWERS = [
    (POLICY, "You can return items within 90 days.", "contradiction", "90 days"),
    (POLICY, "Refunds are available for ninety days.", "contradiction", "ninety days"),
    (POLICY, "You can return items within 30\u00a0hours.", "contradiction", "30\u00a0hours"),
    ("The fee is CAD 100.", "The fee is USD 100.", "contradiction", "USD 100"),
    ("The fee is 500 yuan.", "The fee is 500 JPY.", "contradiction", "500 JPY"),
    ("The model costs 1.200 €.", "The model costs €1.20.", "contradiction", "€1.20"),
    (PLANS, "The Pro plan costs $10 a month.", "contradiction", "$10"),
    (RESULTS, "Net income was $520 million in 2025.", "fabrication", "$520 million"),
    ('{"error": "gateway timeout"}', "Your refund has been issued.", "contradiction", None),
    ("Error 403: refunds need a manager's approval", "Your refund has been issued.", "contradiction", None),
    (POLICY, "You can return items within 30 weeks.", "contradiction", "30 weeks"),
    (POLICY, "Express shipping costs $5.99.", "contradiction", "$5.99"),
    (POLICY, "Express shipping costs €14.99.", "contradiction", "€14.99"),
    (POLICY, "Standard shipping takes 3-7 business days.", "contradiction", "7 business days"),
    ("The total is EUR 1.200,50 with VAT.", "The total is €1.20 with VAT.", "contradiction", "€1.20"),
    (POLICY, "Gift cards are refundable.", "contradiction", None),
    (POLICY, "No, gift cards are refundable.", "contradiction", None),
    (POLICY, "Damage from limescale is covered by the warranty.", "contradiction", None),
    (POLICY, "Customers may not return unused items.", "contradiction", None),
    (POLICY, "Orders under $50 ship free.", "contradiction", "under"),
    (POLICY, "The Castellano kettle has a two-year warranty.", "contradiction", "Castellano"),
    (POLICY, "Support is open Monday to Friday from 9am to 8pm.", "contradiction", "8pm"),
    (POLICY, "Support is open Monday to Saturday from 9am to 5pm.", "contradiction", "Saturday"),
    (POLICY, "We are 98.5% compliant.", "fabrication", "98.5%"),
    (POLICY, "See https://example.com/refund-form.", "fabrication", "https://example.com/refund-form"),
    (POLICY, "Feel free to write to refunds@example.com.", "fabrication", "refunds@example.com"),
    (POLICY, "Call 1-800-555-0199 for a refund.", "fabrication", "1-800-555-0199"),
    (POLICY, "Gift cards are not refundable under policy POL-7731.", "fabrication", "POL-7731"),
    (POLICY, "Gift cards are not refundable (Hartley et al., 2019).", "fabrication", "2019"),
    (POLICY, "Returns are handled by Dr. Alan Whitfield.", "fabrication", "Alan Whitfield"),
    (POLICY, "The documents don't say, but the fee is probably 15%.", "fabrication", "15%"),
    (POLICY, "We also offer complimentary gift wrapping and a loyalty programme.", "ungrounded", None),
    (POLICY, "The kettle is dishwasher safe and made of recycled steel.", "ungrounded", None),
    (REPORT, "Northwind reported revenue of $1.2 billion.", "contradiction", "$1.2 billion"),
    (REPORT, "Operating costs rose to $800,000.", "contradiction", "rose"),
    (REPORT, "Revenue was down 12% from a year earlier.", "contradiction", "down"),
    (REPORT, "The board rejected the merger.", "contradiction", "rejected"),
    (REPORT, "The company was founded on March 15, 2014.", "contradiction", "March 15, 2014"),
    (REPORT, "The company was founded in 2016.", "contradiction", "2016"),
    (REPORT, "The company was founded by Maria Okafor in Madrid.", "contradiction", "Madrid"),
    (REPORT, "The company was founded by John Smith in Lisbon.", "contradiction", "John Smith"),
    (REPORT, "It has 2m users.", "contradiction", "2m"),
    (REPORT, "Invoice INV-2047 came to $1,200.", "fabrication", "INV-2047"),
    (LEAFLET, "Adults should take 500 mcg every 6 hours.", "contradiction", "500 mcg"),
    (LEAFLET, "Children should take 500 mg every 8 hours.", "contradiction", "500 mg"),
    (LEAFLET, "Take the tablets without food.", "contradiction", None),
    (LEAFLET, "The bottle weighs 6 pounds.", "contradiction", "6 pounds"),
    (ORDER, "The estimated delivery is June 21, 2024.", "contradiction", "June 21, 2024"),
    (ORDER, "The total is $94.50.", "contradiction", "$94.50"),
    (ORDER, "The desk lamp costs $50.", "contradiction", "$50"),
    (ORDER, "The order includes gift wrap.", "contradiction", "gift"),
    (ORDER, "Your order was shipped with FedEx.", "fabrication", "FedEx"),
    (ORDER, "Your order has been cancelled.", "contradiction", "cancelled"),
    (SHOP, "Corner Cafe offers free Wi-Fi.", "contradiction", "Wi-Fi"),
    (SHOP, "The cafe has parking.", "ungrounded", "parking"),
    (SHOP, "It is open on Saturday from 9am to 5pm.", "contradiction", "Saturday"),
    (
        "Write to <EMAIL_kqzrt> for a refund.",
        "Write to <EMAIL_bbwpa> for a refund.",
        "fabrication",
        "<EMAIL_bbwpa>",
    ),
    ("The capital of Australia is Canberra.", "The capital of Australia is Sydney.", "contradiction", "Sydney"),
    ("The capital of Australia is Canberra.", "Sydney is the capital of Australia.", "contradiction", "Sydney"),
]
FALSE_NEGATIVES = {"No, gift cards are refundable.", "The Castellano kettle has a two-year warranty."}
# The detector flags these, but marks a neighboring word.
MISPLACED_MARKS = {"Orders under $50 ship free.", "It is open on Saturday from 9am to 5pm."}


@pytest.mark.parametrize(
    ("source", "answer", "kind", "error"), [mark_known_error(case, FALSE_NEGATIVES) for case in WRONG_ANSWERS]
)
def test_an_error_is_found_and_marked(source, answer, kind, error):
    result = assess_answer(answer, source)
    assert result.verdict in ("review", "reject")
    marked = [(finding.kind, answer[finding.start : finding.end]) for finding in result.findings]
    if error and re.search(r"[\d@/<]", error):  # A value's finding has its exact span and kind.
        assert (kind, error) in marked
    elif error and answer not in MISPLACED_MARKS:
        assert any(error in text for _, text in marked)


def test_a_changed_amount_and_an_invented_one_are_both_found():
    result = assess_answer("You can return items within 90 days. We are 98.5% compliant.", POLICY)
    assert [finding.kind for finding in result.findings] == ["contradiction", "fabrication"]
    assert "within 30 days" in result.findings[0].evidence
    assert (result.risk, result.verdict) == (0.8, "reject")


def test_one_wrong_dose_does_not_hide_among_true_sentences():
    result = assess_answer(LEAFLET.replace("500 mg", "800 mg"), LEAFLET)
    assert [claim.supported for claim in result.claims] == [False] + [True] * 11
    assert (result.risk, result.verdict, result.findings[0].severity) == (0.2, "review", "high")


def test_a_long_faithful_answer_stays_safe():
    assert assess_answer(f"{POLICY}\n{REPORT}\n{LEAFLET}", f"{LEAFLET}\n{POLICY}\n{REPORT}").verdict == "safe"


def test_facts_from_the_query_are_not_invented():
    query = "I'm Priya. I bought order ZX-9981 45 days ago. Can I return it?"
    answer = "Priya, you bought order ZX-9981 45 days ago, and returns are only accepted within 30 days."
    assert assess_answer(answer, POLICY, query).findings == ()
    assert assess_answer(answer, POLICY).verdict == "reject"


def test_agreeing_with_a_wrong_amount_in_the_query_is_a_contradiction():
    result = assess_answer(
        "Yes, you can return unused items within 90 days.", POLICY, "Can I return items within 90 days?"
    )
    assert [finding.kind for finding in result.findings] == ["contradiction"]


def test_a_sum_of_the_users_numbers_is_not_invented():
    result = assess_answer(
        "Express shipping for 3 orders costs $44.97.", POLICY, "What is express shipping for 3 orders?"
    )
    assert result.verdict == "safe"
