"""The `tool_argument_source` check.

Fails if an identifier in a tool's arguments is in no earlier message, source or tool definition. An example in a tool's
description is not a source.

- Checked: values of keys such as `order_id` or `sku`, codes of letters and digits, email and street addresses, phone
  numbers, URLs, ids in SQL's `WHERE`, and AWS resource ids in a command.
- Not checked: dates, amounts, versions, file paths, free text, idempotency keys, and the id of what the tool creates.
- Equivalent: another case or other separators, a country code, a short commit hash, a dictated spelling, `ORD-0042` for
  "order 42", and a URL of a known host and known parts.
- Limits: 200 identifiers in a reply, and 300 characters in each. Beyond the last 1 MB of history, only whole words
  match.

A summary, a marker of omitted turns or a history that starts mid-conversation counts as hidden context. The earlier
steps of the run or session that this process saw are searched too, so a trimmed history can cause a false positive only
if another process made those steps.
"""

from collections.abc import Sequence

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.history import StepMatcher, is_summary
from llmguard.checks.agent.identifiers import Identifier, is_supplied, iter_identifiers
from llmguard.checks.agent.known_text import KnownText
from llmguard.providers import ModelRequest
from llmguard.records import Message, Source, ToolCall

MAX_LOOKUPS = 200  # Per reply. One identifier without a source is enough to fail it.
MAX_GREETING_LENGTH = 300

# A value that a tool's description gives as an example is no source: copying it is a common defect.
_example = compile_lazily(
    r"""(?i)(?:\b(?:such as|e\.g\.|for example|for instance|example:|like)[,:]? |"examples?": ?\[?)"""
    r"""(?:(?:\\?["'`]){0,1}[^\s"'`,)\\]+(?:\\?["'`])?(?:,? or |, )?){1,4}"""
)
_greeting = compile_lazily(
    r"(?i)\b(?:hi|hello|hey|welcome|good (?:morning|afternoon|evening)|(?:can|may) i (?:help|assist))\b"
)
_response_opening = compile_lazily(
    r"(?i)\W*(?:yes|yeah|yep|no|ok(?:ay)?|sure|thanks|thank you|great|perfect|correct|go ahead|continue|proceed|also"
    r"|and"
    r"|actually|that(?:'s| is| one| works)|sounds good|the (?:first|second|third|last|same) one)\b"
)


class ArgumentSourceChecker:
    """Follows a conversation, and finds the identifiers in a reply's tool calls that nothing before it supplies."""

    def __init__(self, request: ModelRequest, sources: Sequence[Source]) -> None:
        self._request = request
        self._text = KnownText()
        self._has_definitions = False
        self._matcher = StepMatcher()
        self._unscanned_messages: list[Message] = []
        self._has_first_turn = False
        self._is_partial = request.prompt.partial
        for source in sources:
            self._text.add(f"{source.id or ''}\n{source.text}")

    def add_message(self, message: Message) -> None:
        self._unscanned_messages.append(message)
        self._text.add(message.text, is_from_user=message.role == "user")
        # An identifier that an earlier call invented was reported there.
        for call in message.tool_calls:
            self._text.add(call.arguments)

    def find_unsupplied(self, calls: Sequence[ToolCall]) -> tuple[ToolCall, Identifier] | None:
        identifiers = {identifier: call for call in calls for identifier in iter_identifiers(call)}
        for identifier, call in list(identifiers.items())[:MAX_LOOKUPS]:
            if not is_supplied(identifier, self._text) and not self._is_defined_by_tools(identifier):
                return call, identifier
        return None

    def is_history_hidden(self) -> bool:
        """Return whether the model can have seen text that the messages so far do not include."""
        messages, self._unscanned_messages = self._unscanned_messages, []
        self._is_partial = self._is_partial or any(map(self._is_after_removed_turns, messages))
        return self._is_partial

    def _is_defined_by_tools(self, identifier: Identifier) -> bool:
        """Add the enums, defaults and descriptions of the tools on first use, and repeat the lookup."""
        if self._has_definitions:
            return False
        self._has_definitions = True
        schemas = b"\n".join(filter(None, self._request.tools.values())).decode(errors="replace")
        self._text.add(_example().sub(" ", self._request.tool_definitions or schemas))
        return is_supplied(identifier, self._text)

    def _is_after_removed_turns(self, message: Message) -> bool:
        step = self._matcher.add_message(message)
        if is_summary(message) or (step is not None and not step.call.name):
            return True
        if self._has_first_turn or message.role in ("system", "tool"):
            return False
        self._has_first_turn = True
        if message.role == "user":
            return _response_opening().match(message.text) is not None
        return len(message.text) > MAX_GREETING_LENGTH or not _greeting().search(message.text)
