"""Reads golden sets and prompt files, and renders the messages of a case.

A golden set has up to 200,000 cases, with these fields:

- `input`: text, a list of messages, or any JSON value for a function.
- `messages`, `tools`, `system`: a conversation in OpenAI's or Anthropic's format, in place of `input`. It runs on any
  provider. The model is asked for the next reply only, and no tool is executed.
- `expected` or `expected_output`: text, an object, an array, or null for "must extract nothing". A missing field
  expects nothing in particular. A data frame's JSON has null for a missing value, so export such a set as CSV.
- `rejected_output`: a known bad answer. The case fails if its mistake is repeated.
- `expected_tool_calls`: up to 200 names, or objects with `name` and `arguments`. Each call must be made once, in any
  order, and no other; `[]` forbids any call. Arguments are compared like the fields of `expected`. A model's case needs
  `tools` or `--param tools=...`.
- `rejected_tool_calls`: the case fails on a call with exactly these arguments or, for a name, on any call of that tool.
- `context`: a text or a list of sources, which the model is given and the answer is grounded in. It is added to the
  system message unless a message has it.
- `required_keywords`, `min_length`, `max_length`: words that must occur, in any case, and bounds in characters.
- `id`: pairs the case between runs. The default is a hash of its input.
- `category`: metrics are also reported for each category.
- `must_pass`: one failure fails `eval` and blocks `compare`.
- `workflow`: the default for `--workflow`. A file with several workflows is run one workflow at a time.
- `mask_key_id`: set by `export` on a case with masked values. With the store that exported it, a surrogate matches only
  its own value. With another store, as in CI, it matches any value of its kind.

A `--prompt` text file is the system message, or the user message if it has `{{input}}`. A JSON or YAML file is a list
of messages. `{{context}}` and `{{any_column}}` are filled in. The prompt replaces a case's own system message.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from llmguard._utils.files import read_text_file
from llmguard.datasets import Column, InvalidRow, as_text, read_rows
from llmguard.datasets.columns import parse_array
from llmguard.datasets.conversations import read_conversation, serialize_tools
from llmguard.errors import InputError, LimitError
from llmguard.records import Message, Source
from llmguard.sources import parse_sources

MAX_CASES = 200_000
MAX_PROBLEMS_SHOWN = 10
MAX_TOOL_CALLS = 200

_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
_EXPECTED_ALIASES = ("expected_output", "expected_answer", "ground_truth", "reference", "ideal")
_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["']role["']""")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters", "input_parameters")
_TOOL_BLOCK_TYPES = ("tool_use", "tool_result")
_COLUMNS = (
    Column("input", "value", ("query", "question", "user_input"), required=True, substitute="messages"),
    Column("messages", "value"),
    Column("expected", "value", _EXPECTED_ALIASES),
    Column("rejected", "value", ("rejected_output",)),
    Column("tools", "value"),
    Column("system", "value"),
    Column("expected_tool_calls", "value", ("expected_tool_call", "expected_tools", "reference_tool_calls")),
    Column("rejected_tool_calls", "value"),
    Column("context", "value", ("contexts", "sources", "retrieved_contexts", "retrieval_context")),
    Column("id"),
    Column("category"),
    Column("workflow"),
    Column("mask_key_id"),
    Column("must_pass", "bool"),
    Column("required_keywords", "list", ("keywords",)),
    Column("min_length", "integer"),
    Column("max_length", "integer"),
)


class ToolCallPattern(Struct, frozen=True):
    name: str
    arguments: str | None = None  # JSON, or a custom tool's text. None matches any arguments.


class GoldenCase(Struct, frozen=True):
    """One case of a golden set. The field names are part of `fingerprint`, which baseline files store."""

    id: str
    input: Any  # The unconverted value from the file.
    messages: tuple[Message, ...]
    expected: Any = UNSET  # None means that the answer must be empty.
    rejected: Any = UNSET
    sources: tuple[Source, ...] = ()
    required_keywords: tuple[str, ...] = ()
    min_length: int | None = None
    max_length: int | None = None
    variables: dict[str, str] = {}
    category: str | None = None
    must_pass: bool = False
    workflow: str | None = None
    mask_key_id: str | UnsetType = UNSET  # Identifies the store that masked it. An unset field is not hashed.
    tools: list[Any] | UnsetType = UNSET  # In the format of Chat Completions.
    expected_tool_calls: tuple[ToolCallPattern, ...] | UnsetType = UNSET  # If empty, no tool may be called.
    rejected_tool_calls: tuple[ToolCallPattern, ...] | UnsetType = UNSET

    @property
    def has_expectation(self) -> bool:
        return self.has_text_expectation or self.has_tool_expectation

    @property
    def has_text_expectation(self) -> bool:
        return self.expected is not UNSET or self.rejected is not UNSET or bool(self.required_keywords)

    @property
    def has_tool_expectation(self) -> bool:
        return self.expected_tool_calls is not UNSET or bool(self.rejected_tool_calls)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or self.has_tool_expectation or any(message.tool_calls for message in self.messages)

    @property
    def grounding_sources(self) -> tuple[Source, ...]:
        """The case's context, followed by the tool results in its conversation."""
        return (*self.sources, *(Source(message.text) for message in self.messages if message.role == "tool"))

    @property
    def fingerprint(self) -> str:
        """A hash of every field that can affect the case's score."""
        return compute_digest(replace(self, id="", category=None, must_pass=False, workflow=None, mask_key_id=UNSET))


def compute_digest(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]


def read_golden(path: str | os.PathLike[str], variables: Iterable[str] = ()) -> list[GoldenCase]:
    """Return all cases. Raise InputError if any row is invalid, because an incomplete set must not pass a gate."""
    variable_columns = [
        Column(name, required=True) for name in variables if name not in {column.name for column in _COLUMNS}
    ]
    cases: dict[str, GoldenCase] = {}
    problems, id_counts = [], Counter[str]()
    for row in read_rows(path, [*_COLUMNS, *variable_columns]):
        try:
            if isinstance(row, InvalidRow):
                raise ValueError(row.reason)
            case = _assign_id(_parse_case(row.values, variables), id_counts)
            if cases.setdefault(case.id, case) is not case:
                raise ValueError(f"the id {case.id[:60]!r} is used twice")
        except ValueError as error:
            problems.append(f"line {row.line}: {error}")
        if len(cases) > MAX_CASES:
            raise LimitError(f"{path} has over {MAX_CASES:,} cases: split the file")
        if len(problems) == MAX_PROBLEMS_SHOWN:
            break
    if problems:
        raise InputError(f"{path} has invalid rows, so no case was run:\n  " + "\n  ".join(problems))
    if not cases:
        raise InputError(f"{path} has no cases")
    return list(cases.values())


def parse_message(item: Any) -> Message:
    role = _ROLES.get(str(item.get("role")).strip().lower()) if isinstance(item, dict) else None
    if role is None:
        raise ValueError(f"a message needs a `role`, one of {', '.join(_ROLES)}")
    content = item.get("content", item.get("text"))
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a message's `content` must be text")
    return Message(role, "\n".join(map(as_text, texts)))


def _parse_case(values: dict[str, Any], variables: Iterable[str]) -> GoldenCase:
    min_length, max_length = values.get("min_length"), values.get("max_length")
    if min(min_length or 0, max_length or 0) < 0 or (max_length is not None and (min_length or 0) > max_length):
        raise ValueError(
            f"min_length and max_length must be non-negative and in order, got {min_length} and {max_length}"
        )
    rejected = values.get("rejected", UNSET)
    # A column that the prompt template quotes is only text for it.
    request_values = {name: values.get(name) for name in ("tools", "system") if name not in variables}
    input_value = _select_input(values)
    return GoldenCase(
        id=(values.get("id") or "").strip(),
        input=input_value,
        messages=_parse_input_messages(input_value, request_values.get("system")),
        expected=values.get("expected", UNSET),
        # Exports write null for a missing value. To reject the answer `null`, write it as a string.
        rejected=UNSET if rejected is None else rejected,
        sources=parse_sources(values.get("context"), as_text),
        required_keywords=tuple(values.get("required_keywords") or ()),
        min_length=min_length,
        max_length=max_length,
        variables={name: as_text(values.get(name, "")) for name in variables if name not in ("input", "context")},
        category=(values.get("category") or "").strip() or None,
        must_pass=bool(values.get("must_pass")),
        workflow=values.get("workflow") or None,
        mask_key_id=values.get("mask_key_id") or UNSET,
        tools=_parse_tools(request_values.get("tools")),
        expected_tool_calls=_parse_tool_calls(values.get("expected_tool_calls"), "expected_tool_calls"),
        rejected_tool_calls=_parse_tool_calls(values.get("rejected_tool_calls"), "rejected_tool_calls"),
    )


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)


def _select_input(values: dict[str, Any]) -> Any:
    """Return `input` or `messages`. Malformed messages are an error, so that they are not sent as a user's text."""
    input_value = values.get("input")
    if values.get("messages") and not input_value:
        if not is_message_list(messages := parse_array(values["messages"], "messages")):
            raise ValueError("`messages` must be a list of objects with a `role`")
        return messages
    if isinstance(input_value, str) and _MESSAGE_LIST_START.match(input_value):
        return parse_array(input_value, "input")
    return input_value


def _parse_input_messages(input_value: Any, system: Any) -> tuple[Message, ...]:
    if input_value is None:
        raise ValueError("`input` is null")
    if not is_message_list(input_value):
        return (Message("user", as_text(input_value)),)
    if system or any(map(_has_tool_use, input_value)):
        prompt = read_conversation(input_value, {"system": system}).prompt
        if prompt.partial:
            raise ValueError("a message's `content` must be text, tool calls or tool results")
        return prompt.messages
    return tuple(map(parse_message, input_value))


def _has_tool_use(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    blocks = item["content"] if isinstance(item.get("content"), list) else ()
    has_tool_blocks = any(isinstance(block, dict) and block.get("type") in _TOOL_BLOCK_TYPES for block in blocks)
    return has_tool_blocks or any(map(item.get, ("tool_calls", "function_call", "call_id")))


def _parse_tools(value: Any) -> list[Any] | UnsetType:
    tools = parse_array(value, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("`tools` must be a list of tool definitions, in OpenAI's or Anthropic's format")
    return serialize_tools(tools) or UNSET


def _parse_tool_calls(value: Any, column_name: str) -> tuple[ToolCallPattern, ...] | UnsetType:
    """Parse one call or a list of calls. A call is a tool's name, or an object in any provider's format."""
    if value is None or value == "":
        return UNSET
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parse_array(value if value.lstrip().startswith("[") else f"[{value}]", column_name)
    items, patterns = value if isinstance(value, list) else [value], []
    if len(items) > MAX_TOOL_CALLS:
        raise ValueError(f"`{column_name}` is over the limit of {MAX_TOOL_CALLS} calls")
    for item in items:
        fields = item.get("function", item) if isinstance(item, dict) else {"name": item}
        name = fields.get("name") if isinstance(fields, dict) else None
        if not isinstance(name, str) or not re.fullmatch(r"[^\s,;]+", name.strip()):
            raise ValueError(f'`{column_name}` must be a list of tool names or of {{"name": ..., "arguments": ...}}')
        arguments = next((fields[key] for key in _ARGUMENT_KEYS if fields.get(key) is not None), None)
        # Arguments under another key would be ignored, and any call of the tool would pass.
        if arguments is None and (unknown_keys := fields.keys() - {"name", "id", "call_id", "type", *_ARGUMENT_KEYS}):
            raise ValueError(f"`{column_name}` has the unknown key {min(unknown_keys)[:60]!r}: use `arguments`")
        patterns.append(ToolCallPattern(name.strip(), None if arguments is None else as_text(arguments)))
    return tuple(patterns)


def _assign_id(case: GoldenCase, id_counts: Counter[str]) -> GoldenCase:
    """Give a case without an id one derived from its input, so that it pairs with a baseline in any file order."""
    if case.id:
        return case
    name = compute_digest(case.messages, case.sources, case.variables)[:10]
    id_counts[name] += 1
    return replace(case, id=name if id_counts[name] == 1 else f"{name}-{id_counts[name]}")


# Single braces are usually JSON, so they are placeholders only around `input` and `context`.
_PLACEHOLDER = re.compile(r"\{\{ ?([A-Za-z_]\w{0,63}) ?\}\}|\{(input|context)\}")
_MESSAGE_FILE_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml")


class PromptTemplate(Struct, frozen=True):
    """The messages of a prompt file, with `{{name}}` placeholders."""

    messages: tuple[Message, ...] = ()

    @property
    def hash(self) -> str | None:
        return compute_digest(self.messages)[:12] if self.messages else None

    @property
    def variables(self) -> set[str]:
        return {name for message in self.messages for name in _find_placeholders(message.text)}

    def render(self, case: GoldenCase) -> list[Message]:
        """Return the messages for `case`. The template's system message replaces the case's."""
        case_messages = [message for message in case.messages if message.role != "system" or not self.messages]
        query_index = max(
            (index for index, message in enumerate(case_messages) if message.role == "user"), default=len(case_messages)
        )
        values = {
            "input": "".join(message.text for message in case_messages[query_index : query_index + 1]),
            **case.variables,
        }
        values["context"] = format_sources(case.sources)
        rendered = [
            Message(message.role, _PLACEHOLDER.sub(lambda match: values[match[1] or match[2]], message.text))
            for message in self.messages
        ]
        input_index = next(
            (index for index, message in enumerate(self.messages) if "input" in _find_placeholders(message.text)), None
        )
        if input_index is None:
            messages = rendered + case_messages
        else:
            before_query, after_query = case_messages[:query_index], case_messages[query_index + 1 :]
            messages = rendered[:input_index] + before_query + rendered[input_index:] + after_query
        return _add_missing_sources(messages, case.sources)


def read_prompt(path: Path) -> PromptTemplate:
    """Read a list of messages, or a text file. Text is a user message if it has `{{input}}`, else a system message."""
    if path.suffix.lower() in _MESSAGE_FILE_SUFFIXES:
        messages = _read_messages(path)
    else:
        text = read_text_file(path, InputError).strip()
        messages = [Message("user" if "input" in _find_placeholders(text) else "system", text)]
    if not any(message.text for message in messages):
        raise InputError(f"{path} is empty")
    return PromptTemplate(tuple(messages))


def format_sources(sources: Sequence[Source]) -> str:
    return "\n\n".join(f"[{source.id}] {source.text}" if source.id else source.text for source in sources)


def _read_messages(path: Path) -> list[Message]:
    messages = []
    for row in read_rows(path, [Column("role", required=True), Column("content", required=True)]):
        try:
            if isinstance(row, InvalidRow):
                raise ValueError(row.reason)
            messages.append(parse_message(row.values))
        except ValueError as error:
            raise InputError(f"{path} must be a list of messages; line {row.line}: {error}") from None
    return messages


def _find_placeholders(text: str) -> set[str]:
    return {match[1] or match[2] for match in _PLACEHOLDER.finditer(text)}


def _add_missing_sources(messages: list[Message], sources: Sequence[Source]) -> list[Message]:
    """Append the sources that no message contains to the system message, leaving user messages unchanged."""
    missing_sources = [source for source in sources if not any(source.text in message.text for message in messages)]
    if not missing_sources:
        return messages
    context = f"Context:\n{format_sources(missing_sources)}"
    if messages and messages[0].role == "system":
        return [Message("system", f"{messages[0].text}\n\n{context}"), *messages[1:]]
    return [Message("system", context), *messages]
