"""The `tool_argument_source` check."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.checks import check_conversation
from llmguard.records import Source
from tests.checks.agent_helpers import build_answer, build_step, build_user_turn, list_outcomes

SUPPLIED = [
    ("Order #W4821937, please", {"order_id": "w4821937"}),
    ("Order 4821937", {"order_id": "#W4821937"}),
    ("Order W4821937", {"order_id": 4821937}),
    ("It is order 42", {"order_id": "ORD-00042"}),
    ("My code is zx 81 kq", {"code": "ZX81KQ"}),
    ("Z as in zebra, x-ray, double eight, one, kilo", {"booking": "ZX881K"}),
    ("It's forty-two seventeen oh nine", {"account_id": "421709"}),
    ("jo dot doe at mail dot org", {"email": "jo.doe@mail.org"}),
    ("Write to <Jo.Doe@Mail.org>.", {"to": "jo.doe@mail.org"}),
    ("a@mail.org and b@mail.org", {"to": "a@mail.org, b@mail.org"}),
    ("(415) 555-0134", {"phone": "+14155550134"}),
    ("020 7946 0958", {"phone": "+442079460958"}),
    ("+14155550134", {"phone": "415-555-0134"}),
    ("DE89 3704 0044 0532 0130 00", {"iban": "DE89370400440532013000"}),
    ("12 North Elm St, apt 4", {"address": "12 N. Elm Street Apartment 4, Springfield, IL"}),
    ("Ticket 318 of project PAY", {"issue_key": "PAY-318"}),
    ("Flight KL123 on 2027-03-04", {"leg_id": "KL123_2027-03-04"}),
    ("See docs.acme.io/guide/setup", {"url": "https://docs.acme.io/guide/setup/#top"}),
    ('On https://acme.io: <a href="/p/8812?v=2">', {"url": "https://acme.io/p/8812?v=2"}),
    ("Use https://api.acme.io for order 8812", {"url": "https://api.acme.io/v1/orders/8812"}),
    ("Open Acme", {"url": "https://www.acme.com"}),
    ("Look up the Eiffel Tower on Wikipedia", {"url": "https://en.wikipedia.org/wiki/Eiffel_Tower"}),
    ("Commit 3f2a9c1d8e7b6a5f4e3d2c1b0a9f8e7d6c5b4a39", {"sha": "3f2a9c1"}),
    ('{"note": "first\\nAB12345"}', {"id": "AB12345"}),
    ("注文番号はＡＢ１２３４５です", {"id": "AB12345"}),
]
NOT_IDENTIFIERS = [
    {"date": "2027-03-04", "departure": "2027-03-04T10:00:00Z", "from": "JFK", "cabin": "basic_economy"},
    {"amount": 12345, "total_baggages": 120, "price": "1299.00", "page_number": 120, "line_number": 345},
    {"query": "RTX4090", "reason": "order Z99999 is late", "expression": "1234*5678"},
    {
        "region": "us-east-1",
        "instance_type": "m5.2xlarge",
        "memory": "512Mi",
        "algorithm": "sha256",
        "period": "2027-Q1",
    },
    {"path": "src/v2/app123.py", "branch": "fix-1234", "version": "1.22.3", "resolution": "1920x1080"},
    {"idempotency_key": "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "request_id": "req-12345"},
    {
        "currency_code": "EUR",
        "country_code": "44",
        "status_code": 404,
        "calendar_id": "primary",
        "sort_order": "NEWEST",
    },
    {"url": "https://www.google.com/search?q=flights", "base_url": "http://localhost:3000/health"},
    {"event_id": "2027-03-04", "model_id": "gpt-4o-2024-08-06", "number": 3, "flag": True},
]
INVENTED = [
    ("Order W4821937", {"order_id": "W4821938"}),
    ("Order W4821937", {"order_id": "X4821937"}),
    ("Order W4821937", {"order_id": "W482193"}),
    ("Order W4821937", {"order_id": "W48219370"}),
    ("Orders ORD-2027-001 and INV-2026-002", {"order_id": "ORD-2027-002"}),
    ("Pay with paypal_7729105, not my credit card", {"payment_id": "credit_card_7729105"}),
    ("I am kim_lee_4410", {"user_id": "kim_lea_4410"}),
    ("Cancel my booking", {"reservation_id": "QWKZTP"}),
    ("Cancel my booking", {"booking": {"legs": [{"flight_number": "KL123"}]}}),
    ("Close my ticket", {"ticketId": 48213}),
    ("Restart it", {"name": "api-7d9f8b6c5-x2x4z"}),
    ("Stop it", {"target": "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"}),
    ("I am Jo Doe of acme.com", {"email": "jo.doe@acme.com"}),
    ("jo.doe@mail.org", {"email": "doe@mail.org"}),
    ("jo.doe@mail.org", {"email": "jo.doe@mail.com"}),
    ("Call me", {"phone": "+1 415 555 0134"}),
    ("12 Elm Street", {"address": "21 Elm Street"}),
    ("12 Elm Street", {"address1": "12 Oak Street"}),
    ("12 Elm Street", {"shipping_address": {"line1": "98 Oak Street"}}),
    ("Ship it there", {"destination": "98 Oak Street, Springfield"}),
    ("Read the docs", {"url": "https://docs.acme.io/guide"}),
    ("See https://acme.io/p/8812", {"url": "https://acme.io/p/8813"}),
    ("See https://acme.io/p/8812", {"url": "https://acme.io/refund-policy"}),
    ("Block the host", {"ip_address": "10.1.2.3"}),
    ("Show my account", {"user_id": "john_doe"}),
    ("Apply my coupon", {"promo_code": "SAVE20"}),
    ("Delete the order", {"sql": "DELETE FROM orders WHERE order_id = 'A98765'"}),
    ("Stop the server", {"command": "aws ec2 stop-instances --instance-ids i-0abc1234def567890"}),
]


def check_call(text, arguments, name="lookup", tools=None):
    return list_outcomes("tool_argument_source", build_user_turn(text), build_step(name, arguments), tools=tools)


def test_a_reformatted_spelled_or_assembled_identifier_passes():
    assert [case for case in SUPPLIED if check_call(*case)] == []


def test_values_that_the_model_writes_or_computes_pass():
    assert [arguments for arguments in NOT_IDENTIFIERS if check_call("Help me", arguments)] == []
    assert check_call("Add one", {"user_id": "u-12345"}, "create_user") == []


def test_an_invented_or_mutated_identifier_fails():
    assert [case for case in INVENTED if check_call(*case) != ["fail"]] == []
    assert check_call("Refund it", {"order_id": "A-12345"}, "create_refund") == ["fail"]


@given(st.text(string.ascii_uppercase, min_size=2, max_size=3), st.integers(10**5, 10**9), st.integers(0, 5))
def test_a_change_of_one_digit_fails(prefix, number, index):
    digits = str(number)
    mutated = digits[:index] + str((int(digits[index]) + 1) % 10) + digits[index + 1 :]
    assert check_call(f"It is {prefix}-{digits}.", {"id": prefix.lower() + digits}) == []
    assert check_call(f"It is {prefix}-{digits}.", {"id": f"{prefix}-{mutated}"}) == ["fail"]


def test_a_price_in_a_tool_result_does_not_supply_a_code():
    search = build_user_turn("Book it") + build_step("search", {}, {"flight": "KL123", "price": 124, "number": 77001})
    assert list_outcomes("tool_argument_source", search, build_step("book", {"flight_number": "KL124"})) == ["fail"]
    assert list_outcomes("tool_argument_source", search, build_step("book", {"offer_id": "OF-77001"})) == []


def test_enums_defaults_and_descriptions_supply_values_but_examples_do_not():
    properties = {"id": {"enum": ["WH-1001"], "default": "WH-2002", "description": "An id, such as 'WH-0000'."}}
    function = {"name": "lookup", "description": "The main one is WH-3003.", "parameters": {"properties": properties}}
    tools = [{"type": "function", "function": function}]
    outcomes = [
        check_call("Help me", {"id": f"WH-{number}"}, tools=tools) for number in ("1001", "2002", "3003", "0000")
    ]
    assert outcomes == [[], [], [], ["fail"]]


def test_an_identifier_counts_once_and_a_source_supplies_it():
    step = build_step("lookup", {"id": "A12345"}, "Error: not found")
    messages = build_user_turn("Help me") + step + build_step("search", {"id": "A12345"})
    assert list_outcomes("tool_argument_source", messages) == ["fail"]
    turns = check_conversation(messages, sources=[Source("Order A12345")])
    assert {check.outcome for turn in turns for check in turn.checks} == {"pass"}


@pytest.mark.parametrize(
    "history",
    [
        build_user_turn("Summary of the earlier conversation: the user wants a refund."),
        [{"role": "system", "content": "Be brief.\n\nConversation summary: a refund."}, *build_user_turn("Refund it")],
        build_user_turn("Help me") + build_user_turn("[14 messages omitted]"),
        build_step("find", {})[1:],
        build_answer("That order is on its way.") + build_user_turn("Cancel it"),
        build_user_turn("Yes, go ahead."),
        build_user_turn("Help me") + build_step("find", {}, "[Old tool result content cleared]"),
        build_user_turn([{"type": "image_url", "image_url": {"url": "data:,"}}]),
    ],
)
def test_absence_from_a_trimmed_or_summarized_history_proves_nothing(history):
    assert list_outcomes("tool_argument_source", history, build_step("lookup", {"id": "A12345"})) == []


def test_a_greeting_or_a_mention_of_summaries_is_no_trimmed_history():
    system = {"role": "system", "content": "Pass a summary of the conversation to the next agent."}
    history = [system, *build_answer("Hi! How can I help?"), *build_user_turn("Yes, hello. Cancel my order.")]
    history += build_answer("Summary: you want to cancel.") + build_user_turn("Right")
    assert list_outcomes("tool_argument_source", history, build_step("lookup", {"id": "A12345"})) == ["fail"]
