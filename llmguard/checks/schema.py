"""The `schema`, `tool_name` and `tool_arguments` checks. Their reasons quote the schema, never the reply."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from llmguard.checks.base import get_pass_result, select_worst_results
from llmguard.checks.format import check_parse
from llmguard.errors import UnusableCheckError
from llmguard.records import CheckResult, Choice, Scope, ToolCall
from llmguard.text.field_names import Schema, get_declared_names, is_field_name, to_cache_key

if TYPE_CHECKING:
    import jsonschema_rs
    from pydantic_core import ErrorDetails

    from llmguard.providers import ModelRequest
    from llmguard.settings import Workflow


MAX_SCHEMA_BYTES = 1 << 20
MAX_PROBLEMS = 3
MAX_NAMES_SHOWN = 20
MAX_RULE_LENGTH = 200
MAX_TEXT_FOR_ALL_PROBLEMS = 20_000

_RULE_TEMPLATES = {
    "required": "lacks the required field {}",
    "type": "must be of type {}",
    "enum": "must be one of {}",
    "const": "must be {}",
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "must have at least {} characters",
    "maxLength": "must have at most {} characters",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "pattern": "must match the pattern {}",
    "format": "must have the format {}",
}
_EXTRA_FIELD = "has a field that the schema does not allow ({})"
# The parts of a Pydantic message that come from the model definition. Any other part can quote the input.
_SAFE_PYDANTIC_CONTEXT_KEYS = {
    *("expected", "gt", "ge", "lt", "le", "multiple_of", "pattern", "class_name", "field_type"),
    *("min_length", "max_length", "actual_length", "max_digits", "decimal_places", "discriminator"),
}

Tools = Mapping[str, bytes | None]


def get_reply_schema(request: ModelRequest, scope: Scope, workflow: Workflow) -> Schema | None:
    """Return the reply's schema. The scope's takes precedence over the workflow's, and that over the request's."""
    if scope.schema is not None:
        schema: Schema = scope.schema
        return schema
    return request.schema if workflow.reply_schema is None else workflow.reply_schema


def check_schema(schema: Schema, text: str, value: Any) -> CheckResult:
    """Fail unless the parsed answer matches the schema of `watch`, or else the workflow's, or else the request's.

    The outcome is `error` for a schema of over 1 MiB, a `pattern` that backtracks too long, or an external `$ref`,
    which is never fetched. `format` is enforced only if the schema names draft 7 or earlier.
    """
    try:
        key = to_cache_key(schema)
        reason = (
            _validate_with_json_schema(key, text, value) if isinstance(key, bytes) else _validate_with_model(key, text)
        )
    except UnusableCheckError as error:
        return CheckResult("schema", "error", str(error))
    except Exception as error:  # Pydantic validators are user code, and lone surrogates cannot be passed to Rust.
        return CheckResult("schema", "error", f"validation raised {type(error).__name__}")
    return CheckResult("schema", "fail", reason) if reason else get_pass_result("schema")


def describe_validation_error(error: ValidationError, schema: Schema | None = None) -> str:
    """Describe a Pydantic error without the input values. `schema` distinguishes field names from data keys."""
    names = None if schema is None else get_declared_names(schema)
    return _summarize_problems(
        _describe_pydantic_error(details, names) for details in error.errors(include_input=False)
    )


def _validate_with_model(model: type[BaseModel], text: str) -> str:
    try:
        model.model_validate_json(text)
    except ValidationError as error:
        return describe_validation_error(error, model)
    return ""


def _describe_pydantic_error(details: ErrorDetails, names: frozenset[str] | None) -> str:
    if details["type"] == "extra_forbidden":
        return f"{_format_path(details['loc'][:-1], names)} {_EXTRA_FIELD.format(details['type'])}"
    is_safe = "url" in details and _SAFE_PYDANTIC_CONTEXT_KEYS.issuperset(details.get("ctx", ()))
    return (
        f"{_format_path(details['loc'], names)}: {details['msg'] if is_safe else 'breaks the rule ' + details['type']}"
    )


def _validate_with_json_schema(schema: bytes, text: str, value: Any) -> str:
    if len(schema) > MAX_SCHEMA_BYTES:
        raise UnusableCheckError(f"the schema is over the limit of {MAX_SCHEMA_BYTES:,} bytes")
    validator = _compile_validator(schema)
    if isinstance(validator, str):
        raise UnusableCheckError(validator)
    if validator.is_valid(value):
        return ""
    import jsonschema_rs

    try:
        # `iter_errors` builds every error at once, each with its own copy of the value.
        if len(text) > MAX_TEXT_FOR_ALL_PROBLEMS:
            validator.validate(value)
        errors: Iterable[jsonschema_rs.ValidationError] = validator.iter_errors(value)
    except jsonschema_rs.ValidationError as first_error:
        errors = [first_error]
    return (
        _summarize_problems(_describe_schema_error(error, get_declared_names(schema)) for error in errors)
        or "$ does not fit the schema"
    )


@lru_cache(maxsize=256)
def _compile_validator(schema: bytes) -> jsonschema_rs.Validator | str:
    """Return the validator, or an error message if the schema is invalid, so that the failure is cached too."""
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(json.loads(schema), retriever=_reject_remote_reference)
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        if getattr(getattr(error, "kind", None), "name", "") == "$ref":
            return "the schema has a $ref that is not inside it; references are never fetched"
        return "the schema is not a valid JSON Schema"


def _reject_remote_reference(uri: str) -> Any:
    raise LookupError("references are never fetched")


def _describe_schema_error(error: jsonschema_rs.ValidationError, names: frozenset[str]) -> str:
    from jsonschema_rs import ValidationErrorKind

    rule = error.kind.name
    details: dict[str, Any] = error.kind.as_dict()
    if isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
        raise UnusableCheckError("a pattern in the schema takes too long to match")
    if rule in ("anyOf", "oneOf") and (branches := [branch for branch in details.get("context", ()) if branch]):
        # Report the branch that matched the deepest, because the model most likely intended it.
        best_branch = max(branches, key=lambda errors: (len(errors[0].instance_path), errors[0].kind.name != "type"))
        if best_branch[0].kind.name != "type" or best_branch[0].instance_path != error.instance_path:
            return _describe_schema_error(best_branch[0], names)
        rule, details = "type", {"types": [kind for branch in branches for kind in _get_expected_types(branch[0])]}
    path = _format_path(error.instance_path, names)
    if rule in _RULE_TEMPLATES and details:
        bound = next(iter(details.values()))
        bound_text = " or ".join(bound) if rule == "type" else json.dumps(bound, ensure_ascii=False, default=str)
        return f"{path} {_RULE_TEMPLATES[rule].format(bound_text[:MAX_RULE_LENGTH])} ({rule})"
    if rule in ("additionalProperties", "unevaluatedProperties"):
        return f"{path} {_EXTRA_FIELD.format(rule)}"
    return f"{path} breaks the rule {rule}"


def _get_expected_types(error: jsonschema_rs.ValidationError) -> Any:
    return error.kind.as_dict().get("types", ())


def _format_path(segments: Sequence[str | int], names: frozenset[str] | None) -> str:
    path = "$"
    for segment in segments:
        if isinstance(segment, int):
            # A large integer is a data key, not a list index.
            path += f"[{segment}]" if 0 <= segment < 10_000 else "[*]"
        else:
            is_field = is_field_name(segment) if names is None else segment in names
            path += f".{segment}" if is_field else ".*"
    return path


def _summarize_problems(problems: Iterable[str]) -> str:
    first_problems = list(islice(problems, MAX_PROBLEMS + 1))
    return "; ".join(first_problems[:MAX_PROBLEMS]) + ("; and more" if len(first_problems) > MAX_PROBLEMS else "")


def check_tool_name(calls: Sequence[ToolCall], tools: Tools, request: ModelRequest) -> CheckResult:
    """Fail if the reply violates `tool_choice`, or calls a tool that was neither offered nor loaded by a search.

    An unknown tool gives `error` if the provider stores the history or the prompt, which may have defined it.
    """
    allowed_names = request.tool_choice.allowed_names
    if allowed_names is not None and any(call.name not in allowed_names for call in calls):
        reason = (
            f"tool_choice allows only {_format_names(allowed_names)}" if allowed_names else "tool_choice allows none"
        )
        return CheckResult("tool_name", "fail", f"a tool was called, but {reason}")
    if all(call.name in tools for call in calls):
        return get_pass_result("tool_name")
    if request.has_hidden_tools or (not tools and request.prompt.partial):
        return CheckResult("tool_name", "error", "the request does not show which tools the model was given")
    if not tools:
        return CheckResult("tool_name", "fail", "a tool was called, but none was offered")
    return CheckResult(
        "tool_name", "fail", f"the tool called is not one of those offered: {_format_names(list(tools))}"
    )


def check_required_tool_call(choice: Choice, request: ModelRequest) -> list[CheckResult]:
    """Fail `tool_name` for a choice without tool calls if `tool_choice` requires one, unless it was truncated."""
    tool_choice = request.tool_choice
    if not tool_choice.is_required or choice.finish_reason == "length":
        return []
    names = _format_names(tool_choice.allowed_names or list(request.tools))
    return [CheckResult("tool_name", "fail", f"no tool was called, but tool_choice requires one of: {names}")]


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMES_SHOWN]) + (", …" if len(names) > MAX_NAMES_SHOWN else "")


def check_tool_arguments(calls: Sequence[ToolCall], tools: Tools) -> list[CheckResult]:
    """Fail unless each call's arguments are a JSON object that matches the tool's schema.

    Empty arguments count as `{}`. Custom tools are skipped.
    """
    return select_worst_results(_check_tool_call(call, tools) for call in calls if not call.custom)


def _check_tool_call(call: ToolCall, tools: Tools) -> CheckResult:
    # Several providers send an empty string for a call without arguments.
    arguments = call.arguments or "{}"
    result, value = check_parse(arguments)
    if result.outcome == "pass":
        if schema := tools.get(call.name):
            result = check_schema(schema, arguments, value)
        elif not isinstance(value, dict):
            result = CheckResult("tool_arguments", "fail", "$ must be of type object (type)")
    if result.outcome == "pass":
        return get_pass_result("tool_arguments")
    tool = call.name if call.name in tools else "an unknown tool"
    return CheckResult("tool_arguments", result.outcome, f"arguments of {tool}: {result.reason}")
