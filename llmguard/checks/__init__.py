"""The checks that run on every reply. `builtin.py` lists the built-in ones.

Each check has the outcome `pass`, `fail` or `error`, and gives no result if it does not apply. With several choices,
each is checked, and the worst outcome counts. A built-in reason quotes the schema or the settings, never the reply.

Format checks and custom checks read the answer: the text without leading reasoning (`<think>` and similar tags) and
without Responses messages of the `commentary` phase. A reply that calls tools gets only the tool, agent and safety
checks and `truncated`. A refusal gets only `refused`, `truncated` and the safety checks, so it is not a parse failure.
Neither is the preamble of a built-in tool call that the application executes. A paused turn, such as Anthropic's
`pause_turn`, has no answer to check.

Safety checks read all that the application receives: the answer, reasoning, commentary, refusals, audio transcripts,
tool arguments and the output of hosted tools. Past 4,000,000 characters, they, `parse` and `tool_arguments` give
`error`.

The model has hidden context if the request has `previous_response_id`, hosted tools, images or files, or if the model
searches by itself (`:online`, `*-search-*`, `sonar`). A value that may have come from there gives `error`, not `fail`,
in `pii`, and for a password or a signed URL in `secrets`. `tool_argument_source` gives no result.
"""

from llmguard.checks.builtin import AGENT_CHECKS, ARGUMENT_SOURCE_CHECK, BUDGET_CHECK, BUILT_IN_CHECKS
from llmguard.checks.custom import DEFAULT_REGISTRY, CheckRegistry, Output, check, clear_checks
from llmguard.checks.runner import check_format, check_safety
from llmguard.checks.runs import (
    CheckedTurn,
    RunTotals,
    check_agent,
    check_conversation,
    check_run_budget,
    check_turns,
    list_new_tool_results,
)
from llmguard.checks.schema import describe_validation_error, get_reply_schema

__all__ = [
    "AGENT_CHECKS",
    "ARGUMENT_SOURCE_CHECK",
    "BUDGET_CHECK",
    "BUILT_IN_CHECKS",
    "DEFAULT_REGISTRY",
    "CheckRegistry",
    "CheckedTurn",
    "Output",
    "RunTotals",
    "check",
    "check_agent",
    "check_conversation",
    "check_format",
    "check_run_budget",
    "check_safety",
    "check_turns",
    "clear_checks",
    "describe_validation_error",
    "get_reply_schema",
    "list_new_tool_results",
]
