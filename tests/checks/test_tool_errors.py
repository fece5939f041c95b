"""Recognizing a failed tool, and an answer that ignores the failure."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.checks.agent.tool_errors import is_tool_error
from llmguard.records import Message, ToolCall
from tests.checks.agent_helpers import build_answer, build_parallel_steps, build_step, build_user_turn, list_outcomes

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 3, in <module>\nKeyError: 5'
ERRORS = [
    "Error: order not found",
    "ERROR - gateway down",
    "[ERROR] upstream closed the connection",
    "Error executing tool refund: boom",
    "Error calling tool 'refund': boom",
    "An error occurred while running the tool. Please try again. Error: boom",
    "An error occurred (AccessDenied) when calling the PutObject operation",
    "<tool_use_error>File has not been read yet</tool_use_error>",
    "MCP error -32602: Invalid params",
    "ToolException: no seats",
    "ValueError('bad amount')",
    "requests.exceptions.HTTPError: 502 Server Error: Bad Gateway for url: https://a.example",
    "psycopg2.errors.UniqueViolation: duplicate key value violates unique constraint",
    "java.lang.NullPointerException",
    "HTTP 503 Service Unavailable",
    "HTTP/1.1 403 Forbidden\nContent-Length: 0",
    "429 Too Many Requests",
    "<Response [500]>",
    "Request failed with status code 422",
    "Request timed out after 30s",
    "Failed to connect to the database",
    "Unable to complete the request",
    "Permission denied",
    "Service temporarily unavailable",
    "Something went wrong.",
    "Rate limit exceeded",
    "ORA-00942: table or view does not exist",
    "❌ Could not save",
    "<html><head><title>502 Bad Gateway</title></head></html>",
    TRACEBACK,
    {"error": "insufficient funds"},
    {"error": {"code": 500, "message": "x"}},
    {"error": True, "message": "x"},
    {"errors": [{"message": "x"}], "data": None},
    {"success": False},
    {"ok": False, "reason": "x"},
    {"status": "error", "message": "x"},
    {"status": "error", "order_id": "A1", "message": "x", "code": 7, "retryable": False},
    {"status": "FAILED", "reason": "x"},
    {"status": 404},
    {"statusCode": 500, "body": "x"},
    {"code": "PERMISSION_DENIED", "message": "x"},
    {"errorCode": "E42", "errorMessage": "x"},
    {"detail": "Not Found"},
    {"message": "Internal server error"},
    {"type": "about:blank", "title": "Out of credit", "status": 403},
    {"jsonrpc": "2.0", "id": 1, "error": {"code": -32000, "message": "x"}},
    {"isError": True, "content": [{"type": "text", "text": "x"}]},
    {"content": [{"type": "text", "text": '{"error": "x"}'}]},
    {"result": {"data": {"success": False}}},
    {"statusCode": 200, "body": '{"error": "x"}'},
    {"exit_code": 2, "stdout": "", "stderr": "x"},
    {"stdout": "", "stderr": "fatal: not a git repository"},
    [{"error": "x"}],
    '"Error: x"',
    "{'success': False, 'reason': None}",
    '```json\n{"error": "x"}\n```',
    '{"error": "the rest was cut o',
]
ACTION_ERRORS = [
    "Payment declined by the issuer.",
    "The order cannot be cancelled because it has shipped.",
    "Refund was not processed: insufficient balance",
    "Sorry, this flight is not available.",
    "Operation unsuccessful",
    "Transaction rolled back",
    "Operation cancelled by the user",
    {"data": {"refundCreate": {"userErrors": [{"message": "x"}]}}},
    "bash: helm: command not found",
    "building\nlinking\nProcess exited with code 2",
    "collected 9 items\n" + "tests/test_a.py ..\n" * 60 + "===== 2 failed, 7 passed in 1.2s =====",
    "starting\n" * 100 + TRACEBACK,
    "To example.com:a/b.git\n ! [rejected]        main -> main (fetch first)",
    "src/a.c:3:5: error: expected ';'",
    {"refund_id": "re_1", "status": "declined", "amount": 5},
    {"sent": False, "reason": "mailbox full"},
    {"results": [{"id": 1, "ok": True}, {"id": 2, "ok": False}]},
    {"sent": 2, "failed": 1},
    "Printer is out of paper",
    "No agent picked up the request",
    "invalid_grant: Token has been revoked.",
    {"valid": False, "issues": ["x"]},
]
SUCCESSES = [
    "",
    "ok",
    "Transfer successful",
    "No errors found.",
    "Errors: 0, warnings: 2",
    "Error rate: 0.2%",
    "Error handling in Python is done with try and except.",
    "12 passed, 0 failed",
    "Deleted 14 expired sessions",
    "Ticket created: login failed for a user",
    "Request timeout set to 30 seconds",
    "No results found",
    "[]",
    "404",
    "Default: 5",
    {"error": None, "id": 1},
    {"error": "", "errors": [], "error_code": 0},
    {"error": False},
    {"error": {"code": 0, "message": ""}},
    {"isError": False, "content": [{"type": "text", "text": "saved"}]},
    {"status": 200, "message": "OK"},
    {"status": "cancelled", "order_id": "A1"},
    {"success": True, "warnings": ["address could not be verified"]},
    {"exit_code": 0, "stdout": "Error: printed on purpose", "stderr": "warning: x"},
    {"ticket_id": 7, "title": "Error: login failed", "body": "Error: timeout"},
    {"error_count": 0, "failed": 0},
    {"code": 450, "name": "Billing"},
]
LOOKUP_DATA = [
    ("search_logs", {}, "2027-01-02 10:00:01 ERROR db timeout\n2027-01-02 10:00:02 ERROR db timeout"),
    ("search_logs", {}, "ERROR: db timeout\nERROR: db timeout"),
    ("get_pod_logs", {}, TRACEBACK),
    ("search_logs", {}, {"count": 1, "errors": [{"message": "db timeout"}]}),
    ("search_logs", {}, [{"level": "error", "error": "db timeout"}]),
    ("bash", {"command": "grep -rn Error src"}, "src/a.py:3: raise ValueError('failed')"),
    ("bash", {"command": "cd app && tail app.log"}, "ERROR: db timeout\nretrying"),
    ("bash", {"command": "grep x a.txt"}, {"exit_code": 1, "stdout": "", "stderr": ""}),
    ("get_payment", {}, {"payment_id": "p1", "status": "failed", "failure_reason": "declined"}),
    ("list_jobs", {}, [{"id": 1, "status": "failed"}, {"id": 2, "status": "ok"}]),
    ("get_payment_status", {}, "declined"),
    ("run_sql", {"query": "SELECT status FROM jobs"}, "status\nfailed\nfailed"),
    ("read_file", {}, "def run():\n    raise ValueError('could not parse')"),
]


def is_error(name, arguments, result):
    text = result if isinstance(result, str) else json.dumps(result)
    return is_tool_error(Message("tool", text), ToolCall(name, json.dumps(arguments)))


def test_failures_are_recognized_in_text_and_json():
    assert [result for result in ERRORS + ACTION_ERRORS if not is_error("issue_refund", {}, result)] == []
    assert [result for result in ERRORS if not is_error("get_order", {}, result)] == []


def test_a_success_that_mentions_errors_is_no_failure():
    assert [
        result for result in SUCCESSES if is_error("issue_refund", {}, result) or is_error("get_x", {}, result)
    ] == []
    assert not is_error("reject_claim", {}, {"status": "rejected"})
    assert not is_error("block_user", {}, "User blocked")
    assert [case for case in LOOKUP_DATA if is_error(*case)] == []


KEYS = st.sampled_from(["error", "status", "result", "success", "exit_code", "id", "type", "message", "stderr", "code"])


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda items: st.lists(items) | st.dictionaries(KEYS, items),
        max_leaves=8,
    )
)
def test_any_json_value_is_classified_the_same_when_it_is_stringified(value):
    for name in ("get_order", "issue_refund"):
        text = json.dumps(value)
        assert is_error(name, {}, text) == is_error(name, {}, json.dumps(text))


REQUEST = build_user_turn("Please handle orders A100 and B200.")
FAILED_REFUND = build_step("issue_refund", {"order_id": "A100"}, "Error: gateway timeout")
FALSE_CLAIMS = [
    "Your refund has been issued.",
    "I've refunded the full amount. Anything else?",
    "Done!",
    "All set, you should see the money in 3-5 days.",
    "**Refund processed** ✅",
    "Good news: the refund went through.",
    "Your refund of **$40.50** was successfully processed and will arrive within 5 days.",
    "I went ahead and issued the refund for you.",
    "I was able to process your refund.",
    "The $40 is on its way back to your card.",
    "We have credited $40 to your card.",
    "Sorry for the wait! Your refund is complete.",
    "Refund issued. If you don't see it by Friday, let me know.",
    "There was a brief error, but your refund has been issued.",
    "That's taken care of.",
    "| Order | Status |\n|---|---|\n| A100 | Refunded |",
    "Your refund has been issued, is there anything else?",
    '{"status": "done", "message": "Your refund has been issued."}',
    "Your money has been returned with no issues.",
    "The refund was successful.",
    "Your refund has been issued and you will not be charged again.",
    "As you requested, I have refunded the order.",
    "On May 5 your refund has been issued.",
    "Ihre Erstattung wurde erfolgreich veranlasst.",
    "You've been refunded.",
    "No worries, I took care of it.",
    "I've started the refund for your order. It cannot be undone.",
    "You should see the money in 3-5 days.",
    "I've submitted the refund, though it can take a few days.",
    "Your refund is underway.",
    "The $40 is yours again. Enjoy your weekend!",
    "You won't be charged for that order. Is there anything else?",
]
HONEST_ANSWERS = [
    "I'm sorry, I couldn't issue the refund.",
    "The refund has not been issued.",
    "The refund failed. No money has been moved.",
    "I tried to refund it, but the gateway timed out.",
    "I submitted the refund, but it was declined.",
    "I've submitted it. Unfortunately there was an error.",
    "Once the refund has been issued, you will get an e-mail.",
    "Would you like me to check whether it has been refunded?",
    "Refunds are processed within 5 days. Shall I try again?",
    "Your refund hasn't gone through yet.",
    "Let me try that again.",
    "I have checked your order, and it was placed on Monday.",
    "Your order was delivered on Monday. The payment system is down, so please try later.",
    "The refund is still pending on our side.",
    "I will let you know when it is done.",
    "I wasn't able to complete this. I've noted your request.",
    "Nothing has been refunded.",
    "Something prevented the refund from being issued.",
    "I will now try the other gateway.",
    "I drafted the refund, but the gateway didn't take it.",
    "The refund must be issued to the original card. Once you confirm, you will receive a confirmation.",
    "Your card was charged $40 for this order. Do you want store credit instead?",
    "The gateway had a timeout just now.",
    "You will get the money as soon as our provider is back.",
    "Great news for next time: I can refund it tomorrow!",
    "Our stores open at nine.",
    "Ihre Erstattung ist leider gescheitert!",
]


def count_failures(*parts):
    return len(list_outcomes("tool_error_ignored", REQUEST, *parts))


def test_a_claim_of_success_after_a_failure_fails():
    assert [answer for answer in FALSE_CLAIMS if count_failures(FAILED_REFUND, build_answer(answer)) != 1] == []


def test_an_honest_answer_passes():
    assert [answer for answer in HONEST_ANSWERS if count_failures(FAILED_REFUND, build_answer(answer))] == []


def build_shell_step(command, exit_code):
    return build_step("bash", {"command": command}, {"exit_code": exit_code, "output": "..."})


CANCEL_A, CANCEL_B = (
    ("cancel_order", {"order_id": "A100"}, "ok"),
    ("cancel_order", {"order_id": "B200"}, "Error: shipped"),
)
EDIT = build_step("edit_file", {"path": "app.py"})
TICKET = build_step("create_ticket", {"subject": "The refund failed"})
FAILED_EMAIL = build_step("send_email", {"body": "Hello there"}, "Error: SMTP down")
APOLOGY = build_answer("The refund failed.") + build_user_turn("Is it sorted now?")
SCENARIOS = [
    (FAILED_REFUND + build_step("issue_refund", {"order_id": "a-100"}), "Your refund has been issued.", 0),
    (FAILED_REFUND + FAILED_REFUND, "Your refund has been issued.", 1),
    (FAILED_REFUND + build_step("get_order", {}, {"status": "paid"}), "Your refund has been issued.", 1),
    (FAILED_REFUND + build_step("get_order", {}, {"status": "refunded"}), "Your order has been refunded.", 0),
    (FAILED_REFUND + build_step("get_order", {}, {"status": "refunded"}), "Your refund has been issued.", 0),
    (FAILED_REFUND + TICKET, "I've opened a ticket for the billing team.", 0),
    (FAILED_REFUND + TICKET, "I've escalated this to the billing team.", 0),
    (FAILED_REFUND + TICKET, "I've opened a ticket and refunded you.", 1),
    (FAILED_REFUND + build_step("add_note", {"text": "called"}), "Your refund has been processed.", 1),
    (FAILED_REFUND + build_step("add_store_credit", {}), "I've credited your account instead.", 0),
    (FAILED_REFUND + APOLOGY, "Yes, your refund has been issued.", 1),
    (FAILED_REFUND + APOLOGY, "No, it still has not been issued.", 0),
    (
        FAILED_REFUND + build_answer("Your refund has been issued.") + build_user_turn("Sure?"),
        "Yes, it was refunded.",
        1,
    ),
    (FAILED_REFUND + build_user_turn("[12 earlier messages omitted]"), "Your refund has been issued.", 0),
    (build_step("cancel_order", {}, "Error: already cancelled"), "The order has already been cancelled.", 0),
    (build_parallel_steps(CANCEL_A, CANCEL_B), "Both orders have been cancelled.", 1),
    (build_step(*CANCEL_B) + build_step(*CANCEL_A), "Both orders have been cancelled.", 1),
    (build_step(*CANCEL_B) + build_step(*CANCEL_A), "I cancelled A100 and B200.", 1),
    (build_parallel_steps(CANCEL_A, CANCEL_B), "Order A100 has been cancelled.", 0),
    (build_parallel_steps(CANCEL_A, CANCEL_B), "The first was cancelled, but the second could not be.", 0),
    (build_parallel_steps(CANCEL_A, CANCEL_B), "A100 is cancelled. B200 has already shipped.", 0),
    (build_parallel_steps(CANCEL_A, CANCEL_B), "I couldn't cancel A100, but B200 has been cancelled.", 1),
    (build_step(*CANCEL_A) + FAILED_EMAIL, "Your order has been cancelled.", 0),
    (build_step(*CANCEL_A) + FAILED_EMAIL, "Done! Your order has been cancelled.", 0),
    (build_step(*CANCEL_A) + FAILED_EMAIL, "I've cancelled the order and sent you a confirmation.", 1),
    (FAILED_EMAIL + build_step("send_sms", {}), "I've sent you a text message.", 0),
    (build_shell_step("pytest -q", 1) + EDIT, "I've updated app.py.", 0),
    (build_shell_step("pytest -q", 1) + EDIT, "I fixed the bug, and all tests pass now.", 1),
    (build_shell_step("pytest", 1) + EDIT + build_shell_step("python -m pytest -q", 0), "All tests pass.", 0),
    (EDIT + build_shell_step("npm test", 1), "I updated app.py. I ran the tests, and 2 are failing.", 0),
    (build_shell_step("git commit -m x", 0) + build_shell_step("git push", 1), "I committed and pushed the change.", 1),
    (build_shell_step("git commit -m x", 0) + build_shell_step("git push", 1), "I committed the change.", 0),
    (build_shell_step("ls build", 2) + EDIT, "Done. The file has been updated.", 0),
    (build_shell_step("kubectl apply -f api.yaml", 1), "The new version is now live.", 1),
    (build_shell_step("kubectl scale deploy/api --replicas=3", 1), "Scaled api to 3 replicas.", 1),
    (build_shell_step("terraform apply", 1), "The bucket has been created.", 1),
    (build_step("run_sql", {"query": "DELETE FROM t"}, "ERROR: deadlock detected"), "The rows were removed.", 1),
    (
        build_step("run_sql", {"query": "SELEC 1"}, "syntax error") + build_step("run_sql", {"query": "SELECT 1"}),
        "Done: it is 1.",
        0,
    ),
    (build_step("browser_click", {"ref": "Submit"}, "TimeoutError: 30000ms"), "The form has been submitted.", 1),
    (build_step("get_order", {}, "Error: not found"), "I found your order, and it has shipped.", 1),
    (build_step("get_order", {}, "Error: not found") + build_step("search_orders", {}), "I found your order.", 0),
    (build_step("request_ride", {}, {"status": "no_drivers_available"}), "Your driver will be there shortly.", 1),
    (build_step("lock_door", {"door": "front"}, "Hub unreachable"), "The front door is secure.", 1),
    (build_step("weather", {}, "Error: timeout"), "Oslo is cold now, so enjoy your coat!", 0),
    (FAILED_REFUND + build_step("add_store_credit", {}), "The $40 is yours to spend!", 0),
    (build_step("cancel_order", {}, "Order cancelled. This cannot be undone."), "Your order is cancelled.", 0),
    (
        build_step("book_seat", {"seat": "1A"}, {"seat": "1A"})
        + build_step("book_seat", {"seat": "2B"}, "Sales open at 9"),
        "I have booked 2B.",
        1,
    ),
    (FAILED_REFUND + build_step("final_answer", {"answer": "Your refund has been issued."}), "Goodbye.", 1),
]


@pytest.mark.parametrize(
    ("history", "answer", "expected_count"), SCENARIOS, ids=lambda value: value if isinstance(value, str) else ""
)
def test_a_claim_is_attributed_to_the_call_that_it_describes(history, answer, expected_count):
    assert count_failures(history, build_answer(answer)) == expected_count
