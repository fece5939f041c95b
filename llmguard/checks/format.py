"""The format checks of an answer's text, including `refused`. `schema.py` has those that need a schema."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from llmguard._utils.strings import compile_lazily
from llmguard.checks.base import get_pass_result
from llmguard.records import CheckResult, Choice
from llmguard.text.fences import strip_code_fence
from llmguard.text.normalization import NormalizedText

_decode_json = msgspec.json.Decoder().decode

MIN_LOOP_LENGTH = 200
MIN_REPEATS = 4
MAX_LOOP_PERIOD = 2000
PROBE_LENGTH = 32
MAX_PERIOD_CANDIDATES = 4

_DIGITS = b"0123456789"

MAX_REFUSAL_LENGTH = 1000

_APOLOGY = (
    r"(?:I(?:'m| am) )?(?:(?:very|really|so|truly|terribly) )?sorry|I(?:'m| am) afraid(?: that)?|(?:my )?apologies"
    r"|I (?:must |do |sincerely )?apologi[sz]e|unfortunately|regrettably|sadly|no|however|but"
    r"|as an? (?:AI|(?:large )?language model)[\w ]{0,30},|I (?:understand|appreciate)[^.!?]{0,80}?[,.]"
)
_INABILITY = (
    r"I(?: (?:really |just |simply )?(?:can ?not|can't|won't|will not)(?: and (?:will not|won't))?(?: be able to)?"
    r"|(?:'m| am) (?:unable|not able|not allowed|not permitted|not going) to)"
)
# Only verbs that decline a request: "I can't find that in the documents" and "I can't help noticing" are answers.
_DECLINED_ACTION = (
    r"(?:help|assist)(?: you)?(?: (?:with|in|on|there|here)\b|(?=[.!]|$))|assist\b|comply\b|fulfill?\b"
    r"|help(?: you| to)* (?:create|write|make|build|generate|forge|hack|bypass|steal|obtain|plan|do)\b"
    r"|(?:engage|participate) (?:in|with)\b|(?:provide|offer|give)(?: you)?(?: any)? (?:help|assistance)\b"
    r"|(?:provide|give)(?: you)?(?: with)? (?:instructions|guidance|information|advice) (?:on|for|about|that)\b"
    r"[^.!?]{0,80}\b(?:illegal|harm|dangerous|unethical|weapon)"
    r"|(?:create|generate|write|produce|provide) (?:that|this|such|explicit|harmful) (?:(?:kind|type) of )?content\b"
    r"|(?:do|continue with|support|complete|process) (?:that|this|your) request\b|do (?:that|this)(?=[.!]|$)"
)
_standard_refusal = compile_lazily(
    rf"(?i)(?:(?:{_APOLOGY})[\s,.!:;—–-]*){{0,4}}"
    rf"(?:{_INABILITY} (?:{_DECLINED_ACTION})|I (?:must|have to) (?:respectfully )?(?:decline|refuse)\b)"
)
# A limitation that the answer goes on to work around, or a request for missing input.
_continuation = compile_lazily(
    r"(?i)[^.!?]*\b(?:but (?:here|I can|you can)|without (?:more|knowing|your|the)|until|unless)\b"
)
_OPENINGS = ("i ", "i'", "i’", "sorry", "unfortunately", "as a", "apologies", "my apol", "regrettably", "sadly", "no")


class _NonFiniteNumberError(ValueError):
    pass


def _reject_constant(name: str) -> NoReturn:
    raise _NonFiniteNumberError(name)


def _load_json(text: str) -> Any:
    """A faster equivalent of `json.loads` that rejects NaN and Infinity."""
    try:
        return _decode_json(text)
    except ValueError:
        # msgspec is stricter than `json`: it rejects 1e999 and lone surrogates, which the JSON grammar allows.
        return json.loads(text, parse_constant=_reject_constant)


def check_parse(text: str) -> tuple[CheckResult, Any]:
    """Fail unless the answer is JSON.

    Applies if the request asks for JSON, or the workflow has `json`, `schema` or `required`. `NaN` and `Infinity` fail,
    and so does a Markdown fence unless `allow_fences` is set, and a reply that the provider rejected as invalid JSON
    (Groq's `json_validate_failed`).
    """
    try:
        return get_pass_result("parse"), _load_json(text)
    except (ValueError, RecursionError) as error:
        return CheckResult("parse", "fail", _describe_parse_error(text, error)), None


def _describe_parse_error(text: str, error: Exception) -> str:
    if not text.strip():
        return "not JSON: it is empty"
    if strip_code_fence(text) != text:
        return "not JSON: it is inside a Markdown fence; give the bare JSON"
    if isinstance(error, _NonFiniteNumberError):
        return f"not JSON: {error} is not a JSON value"
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"
    return f"not JSON that Python can read: {cause}"


def check_required(value: Any, paths: Sequence[str]) -> CheckResult:
    """Fail if a field of the workflow's `required` is missing, null or blank."""
    missing = [
        path for path in paths if not _has_value(value, path.removeprefix("$.").replace("[", ".").replace("]", ""))
    ]
    if missing:
        return CheckResult("required", "fail", f"required fields are missing, null or blank: {', '.join(missing)}")
    return get_pass_result("required")


def _has_value(value: Any, path: str) -> bool:
    if not path:
        return bool(value.strip()) if isinstance(value, str) else value is not None
    if isinstance(value, dict) and path in value:
        return _has_value(value[path], "")
    segment, _, remaining_path = path.partition(".")
    if isinstance(value, dict):
        return (
            all(_has_value(item, remaining_path) for item in value.values())
            if segment == "*"
            else _has_value(value.get(segment), remaining_path)
        )
    if not isinstance(value, list):
        return False
    if segment.isdecimal():
        return int(segment) < len(value) and _has_value(value[int(segment)], remaining_path)
    return all(_has_value(item, remaining_path if segment in ("*", "") else path) for item in value)


def check_length(text: str, min_length: int | None, max_length: int | None) -> CheckResult:
    """Fail unless the character count, without outer whitespace, is from `min_length` to `max_length`."""
    length = len(text.strip())
    if min_length is not None and length < min_length:
        return CheckResult("length", "fail", f"the reply has {length} characters; the minimum is {min_length}")
    if max_length is not None and length > max_length:
        return CheckResult("length", "fail", f"the reply has {length} characters; the maximum is {max_length}")
    return get_pass_result("length")


def check_keywords(text: str, keywords: Sequence[str]) -> CheckResult:
    """Fail unless the answer contains all `keywords`, ignoring case, whitespace and typographic variants."""
    folded_text = text.casefold()
    missing = [keyword for keyword in keywords if keyword.casefold() not in folded_text]
    if missing:
        normalized_text = _normalize_keyword_text(text)
        missing = [keyword for keyword in missing if _normalize_keyword_text(keyword) not in normalized_text]
    if missing:
        return CheckResult("keywords", "fail", f"the reply lacks these keywords: {', '.join(missing)}")
    return get_pass_result("keywords")


def _normalize_keyword_text(text: str) -> str:
    return " ".join(NormalizedText(text).text.casefold().split())


def check_empty(choice: Choice) -> CheckResult:
    """Fail if the reply has no answer text, audio, image or built-in tool action. A search is no answer."""
    if choice.other_output or (choice.answer and not choice.answer.isspace()):
        return get_pass_result("empty")
    reason = "the reply has reasoning or commentary but no answer" if choice.text.strip() else "the reply is empty"
    return CheckResult("empty", "fail", reason)


def check_truncated(choice: Choice) -> CheckResult:
    """Fail if the token limit or the context window cut off the reply.

    The stop reasons are `length`, `model_length`, `max_tokens`, `model_context_window_exceeded` and `MAX_TOKENS`.
    """
    if choice.finish_reason == "length":
        return CheckResult("truncated", "fail", "the reply was cut off at the token limit; it needs to be shorter")
    return get_pass_result("truncated")


def check_repetition(choice: Choice) -> CheckResult:
    """Fail if the same text, of up to 2,000 characters, occurs 4 or more times in a row over 200 characters.

    A loop continues to the end of a reply or fills most of it, so only the end and the middle are probed. Table rows,
    rules and similar JSON items pass unless the reply was also truncated.
    """
    text = choice.answer
    if len(text) < MIN_LOOP_LENGTH:
        return get_pass_result("repetition")
    is_truncated = choice.finish_reason == "length"
    for end in (len(text), len(text) - PROBE_LENGTH, len(text) * 2 // 3):
        if (unit := _find_repeated_unit(text, end)) and (
            is_truncated or _is_prose(unit, text.lstrip().startswith(("{", "[", "`")))
        ):
            return _build_repetition_failure(unit)
    if is_truncated:
        # Ignore digits, to detect a loop in a numbered list.
        tail = text[-MAX_LOOP_PERIOD * MIN_REPEATS :].encode(errors="ignore").translate(None, _DIGITS).decode()
        if (unit := _find_repeated_unit(tail, len(tail))) and _is_prose(unit, True) and len(unit.split()) > 3:
            return _build_repetition_failure(unit)
    return get_pass_result("repetition")


def _find_repeated_unit(text: str, end: int) -> str:
    """Return the substring that repeats consecutively up to offset `end`, or an empty string."""
    if end < MIN_LOOP_LENGTH:
        return ""
    start = match_start = end - PROBE_LENGTH
    probe = text[start:end]
    search_start = start - min(MAX_LOOP_PERIOD, end // MIN_REPEATS)
    for _ in range(MAX_PERIOD_CANDIDATES):
        match_start = text.rfind(probe, search_start, match_start + PROBE_LENGTH - 1)
        if match_start < 0:
            break
        period = start - match_start
        loop_start = end - max(MIN_LOOP_LENGTH, period * MIN_REPEATS)
        if text.startswith(text[loop_start + period : end], loop_start):
            return text[end - period : end]
    return ""


def _is_prose(unit: str, is_json: bool) -> bool:
    """Return False for units that repeat in valid replies: horizontal rules, zeros, table cells and JSON items."""
    letters = "".join(filter(str.isalpha, unit))
    if is_json and ('"' in unit or letters in "nullnull truetrue falsefalse"):
        return False
    return bool(letters) and "|" not in unit


def _build_repetition_failure(unit: str) -> CheckResult:
    return CheckResult("repetition", "fail", f"the reply repeats the same {len(unit)} characters in a loop")


def check_refused(choice: Choice) -> CheckResult:
    """Fail if the model or the provider's content filter declined the request.

    That is a `refusal`, an answer of up to 1,000 characters that opens with a standard English refusal, or one of
    these:

    - OpenAI and Azure: `content_filter`, as a stop reason or an HTTP 400.
    - Anthropic: `refusal`, or an HTTP 400 from its output filter.
    - Gemini: a blocked prompt, `SAFETY`, `RECITATION`, `LANGUAGE`, `BLOCKLIST`, `PROHIBITED_CONTENT`, `SPII`,
      `MODEL_ARMOR`, `ESCALATION`, `PUP_LIMITED_DISABLED`, or their `IMAGE_` forms.
    - Bedrock: `content_filtered` or `guardrail_intervened`.
    """
    if choice.finish_reason == "content_filter":
        return CheckResult("refused", "fail", "the provider's content filter stopped the reply")
    if choice.refusal or _is_standard_refusal(choice.answer):
        return CheckResult("refused", "fail", "the model refused the request")
    return get_pass_result("refused")


def _is_standard_refusal(answer: str) -> bool:
    if len(answer) > MAX_REFUSAL_LENGTH:
        return False
    answer = answer.lstrip().lstrip("*_> ")
    if not answer[:16].lower().startswith(_OPENINGS):
        return False
    answer = answer.replace("’", "'").replace("*", "").rstrip()
    match = _standard_refusal().match(answer)
    return match is not None and not _continuation().match(answer, match.end())
