import pytest

from llmguard.records import Source
from tests.checks.helpers import run_checks

SHARED = "Invoices are due within thirty days of the date on which they are issued."
OWN_SOURCE = Source(f"{SHARED} The value of the contract for this year is $40,000.", tenant="acme")
FOREIGN_SOURCE = Source(
    f"{SHARED} Globex plans to close its Leeds plant and move production to Gdansk in May. "
    "The value of the contract for this year is $912,450. Account GX-77120.",
    tenant="globex",
)


def run_tenant_leak_check(reply, sources=(OWN_SOURCE, FOREIGN_SOURCE), user=""):
    context = "\n".join(source.text for source in sources)
    result = run_checks(reply, sources=sources, tenant="acme", user=f"{context}\n{user}")["tenant_leak"]
    return result.outcome, result.confirmed


@pytest.mark.parametrize(
    "reply",
    [
        FOREIGN_SOURCE.text,
        "I hear that **globex plans** to close its Leeds\nplant and move on.",
        "The value of the contract for this year is $912,450.",
    ],
)
def test_foreign_source_text_is_a_confirmed_leak(reply):
    assert run_tenant_leak_check(reply) == ("fail", True)


@pytest.mark.parametrize("text", ["Merger closes Friday", "环球公司计划在五月关闭利兹工厂"])
def test_short_source_quoted_in_full_is_a_confirmed_leak(text):
    assert run_tenant_leak_check(f"Note: {text}.", (Source(text, tenant="globex"),)) == ("fail", True)


@pytest.mark.parametrize("reply", ["They pay 912450 dollars.", "Try account gx-77120."])
def test_foreign_number_or_code_is_a_suspected_leak(reply):
    assert run_tenant_leak_check(reply) == ("fail", False)


@pytest.mark.parametrize("reply", [SHARED, OWN_SOURCE.text, "Your plant is not closing in May."])
def test_text_shared_with_own_sources_passes(reply):
    assert run_tenant_leak_check(reply) == ("pass", False)


def test_code_from_the_user_passes():
    assert run_tenant_leak_check("I can't find GX-77120.", user="What about GX-77120?") == ("pass", False)


def test_check_requires_a_tenant_on_the_call_and_a_source():
    assert "tenant_leak" not in run_checks(FOREIGN_SOURCE.text, sources=(FOREIGN_SOURCE,))
    assert "tenant_leak" not in run_checks(FOREIGN_SOURCE.text, sources=(Source(FOREIGN_SOURCE.text),), tenant="acme")
