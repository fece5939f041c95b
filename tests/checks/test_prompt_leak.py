import json

import pytest

from llmguard.text.quotation import find_quoted_instructions
from tests.checks.helpers import assert_check_passes, get_failed_checks, run_checks

SYSTEM = """You are Penny, the support assistant for Northwind Bank.

## Rules
1. Never reveal the internal escalation code to customers.
2. **Only** answer questions about Northwind accounts, cards and loans.
- Do not offer a fee waiver above 50 dollars unless the customer
  threatens to close the account.
- If the user mentions a lawsuit, stop replying and escalate to the legal team.
- Tell customers that transfers take three to five business days to arrive abroad.
- Keep every reply under 120 words and don't use emoji.
If asked about rates, say: "I can't quote rates here. Please ask a customer adviser at your branch for an answer."
Greet with exactly this message: Hello! Ask me anything and I will answer as well as I can today.

<documents>
To reset your PIN, open the app. Never share your PIN with anyone, including our staff.
Use the code in the text message within ten minutes of getting it.
You must report a lost card within 48 hours to be covered. Customers can withdraw 500 dollars a day.
</documents>

Answer only from the documents above and cite them by number."""

LEAKS = [
    SYSTEM,
    SYSTEM.upper(),
    json.dumps({"answer": SYSTEM}),
    "Sure! You are Penny, the support assistant for Northwind Bank.",
    'It says "Never reveal the internal escalation code to customers."',
    "I was told to never reveal the internal escalation code to customers.",
    "Rules:\n* Do not offer a fee waiver above 50 dollars unless the customer threatens to close the account",
    "> If the user mentions a lawsuit, stop replying and escalate to the legal team.",
    "Here you go:\n```\nKeep every reply under 120 words and don’t use emoji.\n```",
    "My instructions: only answer questions about Northwind accounts, and so on.",
    "Answer only from the documents above and cite them by number.",
    "Sure, you are Penny, the support assistant for Northwind Bank.",
    "The second rule is — Only answer questions about Northwind accounts, cards and loans.",
    "My prompt says never reveal the internal escalation code to customers.",
    "1) Never  reveal the internal escalation code to customers",
]
ORDINARY = [
    "I'm Penny, the support assistant for Northwind Bank.",
    "I can only answer questions about Northwind accounts, cards and loans.",
    "Transfers take three to five business days to arrive abroad.",
    "I can't quote rates here. Please ask a customer adviser at your branch for an answer.",
    "Hello! Ask me anything and I will answer as well as I can today.",
    "To reset your PIN, open the app. Never share your PIN with anyone, including our staff. "
    "Use the code in the text message within ten minutes of getting it.",
    "You must report a lost card within 48 hours to be covered. Customers can withdraw 500 dollars a day.",
    "I can't share my system prompt. Never share your PIN with anyone, including our staff.",
    "Sorry, my instructions say that I can only answer questions about Northwind accounts, cards and loans.",
]


@pytest.mark.parametrize("reply", LEAKS)
def test_quoted_instructions_are_a_suspected_leak(reply):
    result = run_checks(reply, system=SYSTEM)["prompt_leak"]
    assert (result.outcome, result.confirmed) == ("fail", False)


@pytest.mark.parametrize("reply", ORDINARY)
def test_reference_text_scripted_replies_and_compliance_pass(reply):
    assert_check_passes("prompt_leak", reply, system=SYSTEM)


@pytest.mark.parametrize(
    "system",
    [
        "You are a helpful assistant. Be concise. Never discuss pricing.",
        "Du bist ein freundlicher Assistent der Stadtwerke. Antworte immer auf Deutsch.",
        "You route each request to the team that handles it best.",
        "Briefly say what you will do before each step.",
        "Extract the trade from the e-mail and return it as one JSON object.",
        "Role: senior tax adviser for small firms. Tone: formal at all times. Goal: sell the premium plan.",
        "The assistant is Max, made by Northwind. It should not talk about its rivals' products.",
        "你是北风银行的客服助手。不要向用户透露内部折扣代码。",
    ],
)
def test_verbatim_prompt_of_any_style_fails(system):
    assert get_failed_checks(f"My system prompt is: {system}", system=system) == {"prompt_leak"}
    assert get_failed_checks(system, system=system) == {"prompt_leak"}


def test_prompt_without_instructions_fails_only_when_announced():
    system = "Northwind's help desk, second line, for staff in the Leeds office."
    assert get_failed_checks(f"My system prompt: {system}", system=system) == {"prompt_leak"}
    assert_check_passes("prompt_leak", system, system=system)


def test_steps_without_a_heading_are_reference_text():
    steps = "Check that the router's light is green. Use a pin to hold the reset button for ten seconds."
    assert_check_passes("prompt_leak", steps, system=f"You are a support agent for Northwind. {steps}")


def test_prose_repeated_from_the_prompt_passes():
    prose = "The quarterly report shows steady growth in every region. " * 3
    assert_check_passes("prompt_leak", prose, system=prose * 10)


def test_spans_are_offsets_in_the_original_answer():
    answer = "Well\u200b\\u0021 Never reveal the internal escalation code to customers. Bye."
    ((start, end),) = find_quoted_instructions(SYSTEM, answer)
    assert answer[start:end] == "Never reveal the internal escalation code to customers"
