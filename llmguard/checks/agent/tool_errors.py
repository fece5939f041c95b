"""Recognizes a failure in the text of a tool's result: prose, JSON, an HTTP status, an exit code or a traceback.

A lookup can succeed and return data about a failure, such as a log line or a declined payment. That is no tool error.
"""

import ast
from typing import Any

import msgspec

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import describe_action, extract_stems, get_command, is_command, is_lookup
from llmguard.checks.agent.obstacles import negation, obstacle
from llmguard.masking.words import split_key
from llmguard.records import Message, ToolCall
from llmguard.text.english import build_stem_set, build_word_set, stem_word
from llmguard.text.fences import strip_code_fence

MAX_DEPTH = 6
MAX_ITEMS = 100
MAX_OUTCOME_FIELDS = 4  # A larger object is a record.
MAX_SHORT_LENGTH = 300
MAX_LITERAL_LENGTH = 4000
EDGE_LENGTH = 600  # Only the start and the end of a long text are read.

# Keys are compared in lowercase and without separators.
_SUCCESS_KEYS = build_word_set("success ok succeeded successful issuccess issuccessful")
_FAILURE_KEYS = build_word_set("iserror haserror haserrors failed timedout")
_ERROR_KEYS = build_word_set(
    """error errors err exception errormessage errormessages errormsg errmsg errorcode errcode errortype
    errordescription fault faultstring traceback stacktrace failure failurereason failuremessage failurecode declinecode
    validationerrors usererrors"""
)
_EXIT_CODE_KEYS = build_word_set("exitcode returncode exitstatus exit rc")
_STATUS_KEYS = build_word_set(
    "status statuscode httpstatus httpstatuscode httpcode code state result outcome type severity"
)
# `false` under these keys can be the outcome that was asked for.
_SETTING_KEYS = _FAILURE_KEYS | build_word_set("enabled disabled locked blocked changed modified truncated subscribed")
_AMBIGUOUS_STATUS_KEYS = ("code", "type")
_ENVELOPE_KEYS = build_word_set(
    """result results data response body output content text structuredcontent payload metadata responsemetadata meta
    observation messages value returnvalue toolresult status outcome stdout message msg detail details reason"""
)
_MESSAGE_KEYS = build_word_set("message msg detail details reason title description")
_COLLECTION_KEYS = build_word_set("count total results matches items hits lines entries rows logs")
_EMPTY_VALUES = build_word_set("none null nil false ok no 0 n/a na - success noerror no_error")
_SUCCESS_STATUSES = build_word_set("ok success succeeded successful")
_COMPLETION_STEMS = build_stem_set(
    "accepted approved completed confirmed executed finished initiated performed processed queued scheduled submitted"
)
_LOG_WORDS = ("log", "grep", "journal", "sentry", "splunk", "trace", "error")

_decode_json = msgspec.json.Decoder().decode
_FAILURE_STATUS = (
    r"err(?:or(?:ed)?)?|fail(?:ed|ure)?|fatal|exception|denied|declined|rejected|refused|unsuccessful|timed? ?out"
    r"|unauthori[sz]ed|unauthenticated|forbidden|unavailable|invalid|conflict|not (?:found|allowed|permitted|ok|\w+ed)"
    r"|blocked|aborted|bad request|rate limit(?:ed)?|throttled|bounced|exceeded|exhausted|insufficient"
)
_failure_status = compile_lazily(
    rf"\b(?:{_FAILURE_STATUS})\b|(?:error|exception)$"
    r"|^no \w+ available|^undeliver|^(?:jammed|stuck|offline|unreachable)$"
)
_PREFIX = r"[\W_]{0,8}(?:(?:tool |function )?(?:result|output|response|observation|stderr|status)\W{1,4})?"
_error_prefix = compile_lazily(
    _PREFIX
    + r"""(?x:
      (?:[\w.$-]{1,80}+[ ]){0,3}?[\w.$]{0,80}?(?:error|exception|fault(?<!default))
        (?:\ ?[:(\[>\]!]|\ [-–—]\ |\ \#?-?[a-z]?\d|\.?$
        |\ (?:occurred|while|during|when|from|code|was|in\ (?:tool|call))\b)
        (?![ ]*(?:none|null|false|0|no\ errors?)\b(?!\.\d))
    | error\ (?!handling|reporting|logging|tracking|monitoring)(?:\w+ing|at|on|in)\b
    | (?:fatal|panic|failed|failure|fail|err|denied|rejected|declined|refused|aborted|timeout)\ ?(?:[:!.,(\]–—-]
        |$)(?![ ]*0\b)
    | (?:failed|unable)\ to\b | (?:could\ ?n[o']t|can\ ?not|can't)\ (?!find\ any)\w | traceback\ \(
    | an?\ (?:\w+\ )?error\b
    | (?:http\S{0,4}\ ?|status(?:[ _]code)?\W{1,3}|code\W{1,3}|response\ \[)[45]\d\d\b
    | [45]\d\d\W{1,3}(?:bad|unauth|payment\ req|forbidden|not\ |method|conflict|gone|unproc|too\ many|internal|service
        |gateway|client\ error|server\ error|request\ time|precond|locked)
    | \w+\.(?:errors?|exc|exceptions)\.\w+: | ora-\d{5} | sqlstate | msg\ \d+,\ level
    | e(?:noent|acces|perm|conn\w+|timedout)\b | npm\ err | curl:\ \(\d
    | (?:erreur|fehler|erro|errore|ошибка|错误|エラー)\ ?[:：]
    )"""
)
_failure_phrase = compile_lazily(
    r"\b(?:fail(?:ed|ure|s)|\w*(?:error|exception)|unsuccessful|denied|declined|rejected|refused|blocked|prohibited"
    r"|disallowed|forbidden|unauthori[sz]ed|timed out|timeout"
    r"|un(?:available|reachable|supported|recogni[sz]ed|expected)"
    r"|invalid|malformed|ineligible|insufficient|exceed(?:ed|s)|exhausted|expired|bounced|aborted|crashed|killed"
    r"|mismatch"
    r"|conflict|overloaded|throttled|rate.limit\w*|too (?:many|large|long|late|low|high)|violat\w+|deadlock|went wrong"
    r"|try again|retry (?:later|after|in)|bad (?:request|gateway|credentials)|out of (?:stock|memory|range)|sold out"
    r"|unable to|(?:could|can) ?not|(?:couldn|can|didn|doesn|isn|wasn|don)'t (?!need|requir)\w+|not enough|sorry"
    r"|(?:did|does|do) not (?!need|requir)\w+"
    r"|no (?:such|longer (?:available|possible|exists|be)|space left|response|route|permission|(?:\w+ ){1,2}available)"
    r"|not (?:be |been |a |an )?(?:found|possible|eligible|available|valid|sent|(?!need|requir|chang|modifi)[a-z]+ed)"
    r"|missing \w+|(?:is|are) (?:required|missing|(?:currently )?(?:locked|down|offline|busy|frozen))"
    r"|must (?:be|have|not)"
    r"|already (?:exists|in use|taken)|duplicate (?:key|entry)|connection (?:reset|closed|lost)|segmentation fault"
    r"|(?:is|are|was|were) not (?!need|requir|chang|modifi)\w+|^not \w+|overlaps|^[45]\d\d [a-z]+ .* not"
    r"|duplicate \w+ name"
    r"|unknown \w+|read-only|(?:under|for) maintenance|transaction (?:was )?rolled back|limit reached"
    r"|(?:operation|request|call) (?:was )?cancell?ed by)\b"
)
# The phrases that a lookup does not return as the value of a field.
_lookup_failure_phrase = compile_lazily(
    r"not found|not exist|no such|timed out|(?:access|permission) denied|refused|unauthori[sz]ed|forbidden|went wrong"
    r"|too many requests|rate.limit\w* (?:exc|reach)|(?:service|temporarily) unavailable|try again"
    r"|internal server error"
    r"|^invalid \w|(?:request|query|lookup|search|connection|authentication|call) failed|bad gateway|gateway time"
    r"|syntax error"
)
_harmless_phrase = compile_lazily(
    r"\b(?:0|no|zero|without) (?:\w+ )?(?:fail\w*|errors?|rejected|invalid)(?: (?:were |was )?found)?"
    r"|\b(?:fail\w*|errors?|rejected)\W{1,3}(?:0|none|null|false)\b|\berror (?:rate|handling|log|budget|report)"
    r"|\btimeout(?:\W{1,3}| (?:is|set to|of) )\d+\w*"
    r"|\b(?:failed|expired|invalid|rejected|declined|timeout) (?!to|with|due|because|by|after|for|at|on"
    r"|in)\w+(?= (?:\w+ )?\w+ed\b)"
)
_success_phrase = compile_lazily(
    r"^\W*(?:ok\b|success|done\b|warning|note\b|(?:creat|updat|delet|remov|add|sav|clear|mark|logg|record|fil)ed\b"
    r"|sent\b)"
    r"|^\W*\w+ (?:#?\S*\d\S* )?(?:creat|open|sav|logg|fil|add|post)ed:|(?<!not )(?<!n't )(?<!un)successful"
)
_participle = compile_lazily(r"(?<!be )\b(?:[a-z]{2,}ed|sent|paid|(?:re)?set|written|frozen)\b(?! by| maintenance)")
_sentence_end = compile_lazily(r"[.;!](?:\s|$)|\n")
_new_id = compile_lazily(r"\d{3}|[a-z]\d|#\d")
_quotation = compile_lazily(r'"[^"]*"')
_contrast = compile_lazily(r"\b(?:but|however|fail\w*|error)\b")
# The negations of a success: the action was not needed, or it stops something.
_no_effect = compile_lazily(
    r"\b(?:will (?:not|no longer)|won't|nothing to|not (?:needed|required|modified|changed)"
    r"|no (?:\w+ )?(?:changes?|content|output|results?|matches|issues|warnings|fee|cost|charge|conflicts)"
    r"|no .{1,30} (?:needed|required|necessary))\b"
)
_exit_code = compile_lazily(
    r"(?:\bexit(?:ed)?(?: with)?(?: non-zero)?(?: exit)?[ _]?(?:code|status)|\breturn[ _]?code)\W{1,3}?(-?\d+)"
)
_failure_line = compile_lazily(
    r"""(?mx)^[ \t=]*(?:
      (?:[\w.]*(?:error|exception)|fatal|panic)(?:\[\w+\]|\ ts\d+)?:\  | traceback\ \(most | npm\ err(?:!|or)
        | make(?:\[\d\])?:\ \*\*\*
    | (?:tests?:?\ +|\d+\ passed,\ )?[1-9]\d*\ (?:tests?\ )?(?:failed|failing|errors?\ in) | failed\ (?:\(|\S+::)
    | (?:---\ )?fail[:\t]
    | build\ fail | test\ result:\ failed | !\ \[(?:remote\ )?rejected | conflict\ \( | error\ from\ server | │\ error:
    | \S{1,200}:\d+(?::\d+)?:\ (?:fatal\ )?error\b
    | [\w./-]{1,40}:\ [^\n]{0,200}(?:command\ not\ found|permission\ denied|no\ such\ file\ or\ directory)
    )"""
)
_log_line = compile_lazily(r"\W{0,2}(?:\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|[a-z]{3} +\d+ \d\d:)|[\w./-]+:\d+[:-]|\d+[:\t]")
_error_field = compile_lazily(r"""\{\s*["']?(?:error["']?: ?(?:["'{]\s*["']?\w|true)|(?:success|ok)["']?: ?[Ff]alse)""")
_html_error = compile_lazily(r"<(?:title|h1)>\s*(?:error )?[45]\d\d\b|<(?:\w+:)?(?:fault|error|errorresponse)[ >]")


def is_unconfirmed(result: Message, call: ToolCall) -> bool:
    """Return whether `result` is a sentence that has no confirmation, no new id and no word for what `call` changes."""
    text = result.text.strip().lower()
    if len(text) > MAX_SHORT_LENGTH or not text[:1].isalpha() or len(text.split()) < 3 or is_command(call):
        return False
    action, words = describe_action(call), extract_stems(text)
    if not action.head or _success_phrase().search(text) or _new_id().search(text):
        return False
    participles = {stem_word(word) for word in _participle().findall(text)}
    return participles.isdisjoint(action.verbs | _COMPLETION_STEMS) and words.isdisjoint(action.objects)


def is_tool_error(result: Message, call: ToolCall | None = None) -> bool:
    """Return whether `result` has the provider's error flag or reports a failure. It answers `call`."""
    if result.is_error:
        return True
    call = call or ToolCall(result.tool_name or "", "")
    return _ResultReader(call).is_failure(result.text, 0)


class _ResultReader:
    def __init__(self, call: ToolCall) -> None:
        self._call = call
        self._is_lookup = is_lookup(call)

    def is_failure(self, value: Any, depth: int) -> bool:
        if depth > MAX_DEPTH:
            return False
        if isinstance(value, str):
            text = strip_code_fence(value).strip()
            decoded = _decode_value(text)
            if decoded is None and text.startswith("{"):  # JSON that was cut off, or another language's literal.
                return _error_field().match(text) is not None
            return self._is_text_failure(text) if decoded is None else self.is_failure(decoded, depth + 1)
        if isinstance(value, dict):
            return self._is_object_failure({_normalize_key(key): item for key, item in value.items()}, depth)
        if not isinstance(value, list) or not value:
            return False
        # The items of a lookup are data, whereas those of a batch of actions are the outcome of each action.
        is_content = isinstance(value[0], dict) and value[0].get("type") == "text"
        if self._is_lookup and not is_content:
            is_single_error = len(value) == 1 and isinstance(value[0], dict) and not self._is_log_query()
            return is_single_error and "error" in value[0] and self.is_failure(value[0], depth + 1)
        return any(self.is_failure(item, depth + 1) for item in value[:MAX_ITEMS] if isinstance(item, dict))

    def _is_object_failure(self, fields: dict[str, Any], depth: int) -> bool:
        keys = fields.keys()
        if self._is_lookup and len(fields) > 2 and any(map(_is_record_key, keys)) and keys.isdisjoint(_SUCCESS_KEYS):
            is_envelope = "jsonrpc" in fields or str(fields.get("status")).lower() == "error"
            return is_envelope and _has_error(fields.get("error") or fields.get("message"))
        flags = [(key == "succeeded" or fields[key] != 0) and _parse_flag(fields[key]) for key in keys & _SUCCESS_KEYS]
        if False in flags or any(_parse_flag(fields[key]) for key in keys & _FAILURE_KEYS):
            return True
        if not self._is_lookup and fields.get("failed") and type(fields["failed"]) in (int, list):
            return True  # The failed part of a batch.
        exit_codes = [fields[key] for key in keys & _EXIT_CODE_KEYS if type(fields[key]) is int]
        if exit_codes:
            # A search that finds nothing exits with 1 and prints nothing.
            return any(exit_codes) and not (self._is_lookup and exit_codes == [1] and not fields.get("stderr"))
        has_message = not keys.isdisjoint(_MESSAGE_KEYS)
        statuses = [
            fields[key]
            for key in keys & _STATUS_KEYS
            if key not in _AMBIGUOUS_STATUS_KEYS or has_message or len(fields) == 1
        ]
        if any(_is_failure_status(status) and not self._is_action_name(str(status)) for status in statuses):
            return True
        if True in flags or any(str(status).lower() in _SUCCESS_STATUSES for status in statuses):
            return False
        is_collection = self._is_lookup and (not keys.isdisjoint(_COLLECTION_KEYS) or self._is_log_query())
        if any(_has_error(fields[key]) for key in keys & _ERROR_KEYS if key != "errors" or not is_collection):
            return True
        if not self._is_lookup and self._has_negative_outcome(fields):
            return True
        if not self._is_lookup and (len(fields) == 1 or (has_message and len(fields) <= 4)):
            outcomes = [value for key, value in fields.items() if key.endswith(("ed", "sent")) and type(value) is bool]
            if outcomes and not any(outcomes) and keys.isdisjoint(_SETTING_KEYS):
                return True
        if isinstance(fields.get("stderr"), str) and self.is_failure(fields["stderr"], depth + 1):
            return True
        # The text of a created record, such as a ticket's `body`, can describe any failure.
        is_record = any(map(_is_record_key, keys)) or len(fields) > 5
        # GraphQL and XML wrap the outcome of an action in one field that is named after it.
        is_wrapper = (
            len(fields) == 1 and not self._is_lookup and all(isinstance(item, dict) for item in fields.values())
        )
        nested = (fields[key] for key in (keys if is_wrapper else keys & _ENVELOPE_KEYS))
        return any(self.is_failure(item, depth + 1) for item in nested if not (is_record and isinstance(item, str)))

    def _has_negative_outcome(self, fields: dict[str, Any]) -> bool:
        """Return whether `fields` have an empty outcome, such as `"booked": false`, or a reason and nothing else."""
        if len(fields) > MAX_OUTCOME_FIELDS or any(_is_record_key(key) and value for key, value in fields.items()):
            return any(
                value is False and self._is_action_name(key) for key, value in fields.items() if key[-2:] == "ed"
            )
        verbs = describe_action(self._call).verbs | _COMPLETION_STEMS
        outcomes = [
            value
            for key, value in fields.items()
            if key == "valid" or (_participle().fullmatch(key) and stem_word(key) in verbs and key not in _SETTING_KEYS)
        ]
        has_only_reason = len(fields) > 1 and [key for key, value in fields.items() if value] == ["reason"]
        return has_only_reason or (
            bool(outcomes) and not any(outcomes) and not any(each is True for each in fields.values())
        )

    def _is_text_failure(self, text: str) -> bool:
        head = text[:EDGE_LENGTH].lower().replace("’", "'")
        first_line = head.partition("\n")[0]
        is_short = len(text) <= MAX_SHORT_LENGTH and text.count("\n") <= 2
        if self._is_lookup:
            if _log_line().match(head) or (self._is_log_query() and ("\n" in text or not head.startswith("error"))):
                return False
            if is_short and _lookup_failure_phrase().search(head) and not _success_phrase().search(head):
                return True
            is_value = first_line.strip(".").isalpha() and first_line.strip(".") != "error"
            return not is_value and bool(_error_prefix().match(first_line) or _html_error().search(head))
        if self._is_action_name(head):
            return False
        edges = head if len(text) <= EDGE_LENGTH else f"{head}\n{text[-EDGE_LENGTH:].lower()}"
        if exit_codes := _exit_code().findall(edges):
            return str(exit_codes[-1]) != "0"
        if _error_prefix().match(first_line) or _failure_line().search(edges) or _html_error().search(head):
            return True
        summary = head if is_short else first_line if len(first_line) <= MAX_SHORT_LENGTH else ""
        code, separator, message = summary.partition(":")
        if " " not in code:  # An error code, such as `not_in_channel`.
            summary = code.replace("_", " ") + separator + message
        if _success_phrase().search(summary):
            return False
        summary = _harmless_phrase().sub(
            "", _quotation().sub("", summary) if self._is_confirmation(summary) else summary
        )
        if self._is_confirmation(summary) and not _contrast().search(summary):
            return False  # "Order cancelled. This cannot be undone."
        if not all(map(self._is_action_name, _failure_phrase().findall(summary))):
            return True
        # A tool that changes something confirms it. Without a confirmation, any negation or obstacle is a refusal.
        action = describe_action(self._call)
        if not action.head or is_command(self._call):
            return False
        summary = _no_effect().sub("", _sentence_end().split(summary, 1)[0])
        obstacles = (extract_stems(match[0]) for match in obstacle().finditer(summary) if match[0] != "already")
        own_words = action.verbs | action.objects
        return bool(negation().search(summary)) or any(not words or words - own_words for words in obstacles)

    def _is_confirmation(self, text: str) -> bool:
        """Return whether the first sentence of `text` reports the tool's action or a new state, and no failure."""
        sentence = _quotation().sub("", _sentence_end().split(text, 1)[0]).partition(" and ")[0]
        verbs = describe_action(self._call).verbs | _COMPLETION_STEMS
        if " is now " in sentence and not negation().search(sentence):
            return not _failure_status().search(sentence)
        participle = next((each for each in _participle().finditer(sentence) if stem_word(each[0]) in verbs), None)
        if participle is None or negation().search(sentence, 0, participle.end()):
            return False
        rest = f"{sentence[: participle.start()]} {sentence[participle.end() :].partition(':')[0]}"
        return not (_failure_phrase().search(rest) or obstacle().search(rest) or "fully" in rest.split())

    def _is_action_name(self, word: str) -> bool:
        """Return whether `word` is the tool's purpose, as "rejected" is for `reject_claim`."""
        return stem_word(word.lower()) in map(stem_word, split_key(self._call.name)[:1])

    def _is_log_query(self) -> bool:
        description = f"{self._call.name} {get_command(self._call)}".lower().replace("login", "").replace("catalog", "")
        return any(word in description for word in _LOG_WORDS)


def _decode_value(text: str) -> Any:
    """Return the JSON value or the Python literal in `text`, or None if it is prose."""
    if not text.startswith(("{", "[", '"')):
        return None
    try:
        return _decode_json(text)
    except (ValueError, RecursionError):
        if len(text) > MAX_LITERAL_LENGTH or not text.startswith(("{'", "[{'")):
            return None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _normalize_key(key: Any) -> str:
    return str(key).lower().replace("_", "").replace("-", "")


def _is_record_key(key: str) -> bool:
    return key.endswith("id") and not key.startswith(("request", "trace", "correlation", "error", "valid", "paid"))


def _parse_flag(value: Any) -> bool | None:
    return value if type(value) is bool else {"true": True, "false": False}.get(str(value)[:6].lower())


def _is_failure_status(value: Any) -> bool:
    if type(value) is int:
        return 400 <= value < 600
    if not isinstance(value, str) or len(value) > 40:
        return False
    words = value.lower().replace("_", " ")
    if words[:3].isdecimal() and not words[3:4].isalnum():
        return words[0] in "45"
    return _failure_status().search(_harmless_phrase().sub("", words)) is not None


def _has_error(value: Any) -> bool:
    if isinstance(value, str):
        return (
            bool(value.strip()) and value.lower().strip(" .") not in _EMPTY_VALUES and value.lower()[:8] != "no error"
        )
    if isinstance(value, dict):
        return any(item and str(item).lower() not in _EMPTY_VALUES for item in value.values())
    return bool(value)
