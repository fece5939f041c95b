"""Helpers that run the inline checks on a constructed request and reply."""

import json

from llmguard.checks import check_format, check_safety
from llmguard.providers.openai_chat import ChatRequest
from llmguard.records import Choice, Reply, Scope
from llmguard.settings import Settings


def make_choice(text="", finish_reason="stop", **fields):
    return Choice(text, text, finish_reason=finish_reason, **fields)


def run_checks(*choices, system="", user="Hello", body=None, workflow=None, settings=None, key=None, **scope):
    """Run all checks on a reply with `choices`, which are strings or `Choice`s, and return the results by name."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    request_body = json.dumps({"model": "m", "messages": messages, **(body or {})}).encode()
    arguments = (
        ChatRequest(request_body, (key,) if key else ()),
        Reply(tuple(make_choice(choice) if isinstance(choice, str) else choice for choice in choices)),
        Scope(**scope),
        Settings(**{"workflows": {"default": workflow or {}}, **(settings or {})}),
    )
    results = check_format(*arguments) + check_safety(*arguments)
    results_by_name = {result.name: result for result in results}
    assert len(results_by_name) == len(results)
    return results_by_name


def get_failed_checks(*choices, **options):
    """Return the names of the checks whose outcome is not `pass`."""
    return {name for name, result in run_checks(*choices, **options).items() if result.outcome != "pass"}


def assert_check_passes(name, *choices, **options):
    """Assert that the check `name` ran and passed, and that no other check failed."""
    results = run_checks(*choices, **options)
    assert results[name].outcome == "pass", results[name]
    assert [result for result in results.values() if result.outcome != "pass"] == []
