"""A call's labels, the sanitizing of identifiers, and receipts, which carry the labels to another process."""

import base64
import hmac
import re
from collections.abc import Callable
from functools import lru_cache
from string import ascii_lowercase

import msgspec

from llmguard import masking
from llmguard.errors import InputError
from llmguard.records import Call, Labels

RECEIPT_PREFIX = "lg1."
_Payload = tuple[str, Labels, bytes | None]

UNVERSIONED = "unversioned"
MAX_IDENTIFIER_LENGTH = 200
MAX_PROVISIONAL_NAMES = 2  # Lets a stable prompt have its name from its first call.
_CONFIRMATION_CALL_COUNT = 10
_MAX_FINGERPRINTS = 64
_MAX_WORKFLOWS = 1000
_SCAN_LENGTH = 2 * MAX_IDENTIFIER_LENGTH  # A secret that spans the truncation point must still be recognized.
_IDENTIFIER_FIELDS = ("run_id", "user_id", "session_id", "tenant", "tag")
_PSEUDONYM = re.compile(r"(<[A-Z_]+_)([a-z]{16}(?=>)|[a-z]{1,16}$)")  # The second form is a truncated one.


def encode_receipt(call_id: str, labels: Labels, fingerprints: bytes | None) -> str:
    payload = msgspec.msgpack.encode((call_id, labels, fingerprints))
    return RECEIPT_PREFIX + base64.urlsafe_b64encode(payload).decode().rstrip("=")


def decode_receipt(receipt: str) -> _Payload:
    try:
        payload = base64.urlsafe_b64decode(receipt.removeprefix(RECEIPT_PREFIX) + "==")
        return msgspec.msgpack.decode(payload, type=_Payload)
    except ValueError:
        raise InputError("the receipt is corrupt or truncated") from None


@lru_cache(maxsize=1024)
def sanitize_name(name: str, secrets: tuple[str, ...]) -> str:
    """Return `sanitize_identifier` of a value that most calls repeat, such as the name of a model or a tool."""
    return sanitize_identifier(name, secrets)


def sanitize_identifier(identifier: str, secrets: tuple[str, ...] = ()) -> str:
    """Return `identifier` truncated, printable, and with personal data and `secrets` replaced by pseudonyms."""
    identifier = identifier[:_SCAN_LENGTH]
    if not identifier.isprintable():
        identifier = "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in identifier)
    return masking.pseudonymize_identifier(identifier, secrets)[:MAX_IDENTIFIER_LENGTH]


def apply_pseudonym_key(record: Call, get_key: Callable[[], bytes]) -> Call:
    """Return `record` for logs and spans, with pseudonyms that confirm a guessed value only to the key's holder."""
    if "<" not in f"{record.run_id}{record.user_id}{record.session_id}{record.tenant}{record.tag}":
        return record

    def build_keyed_pseudonym(match: re.Match[str]) -> str:
        digest = hmac.digest(get_key(), match[0].encode(), "sha256")
        return match[1] + "".join(ascii_lowercase[byte % 26] for byte in digest[: len(match[2])])

    values = {name: getattr(record, name) for name in _IDENTIFIER_FIELDS}
    changes = {
        name: _PSEUDONYM.sub(build_keyed_pseudonym, text) for name, text in values.items() if "<" in (text or "")
    }
    return msgspec.structs.replace(record, **changes)


def build_labels(
    workflow: str, model: str | None, prompt_template: str | None, secrets: tuple[str, ...] = ()
) -> Labels:
    model, prompt_template = model or "unknown", prompt_template or UNVERSIONED
    return _sanitize_labels(workflow[:_SCAN_LENGTH], model[:_SCAN_LENGTH], prompt_template[:_SCAN_LENGTH], secrets)


@lru_cache(maxsize=1024)
def _sanitize_labels(workflow: str, model: str, prompt_template: str, secrets: tuple[str, ...]) -> Labels:
    return Labels(*(sanitize_identifier(value, secrets) for value in (workflow, model, prompt_template)))


class TemplateHistory:
    """Names prompts `auto-<fingerprint>`, unless a workflow's fingerprint changes from call to call."""

    def __init__(self) -> None:
        self._counts_by_workflow: dict[str, _FingerprintCounts] = {}

    def infer_template_name(self, workflow: str, fingerprint: str | None) -> str:
        """Count one call with `fingerprint`, and return its template name or `UNVERSIONED`."""
        counts = self._counts_by_workflow.get(workflow)
        if fingerprint is None or (counts is None and len(self._counts_by_workflow) >= _MAX_WORKFLOWS):
            return UNVERSIONED
        counts = counts or self._counts_by_workflow.setdefault(workflow, _FingerprintCounts())
        return f"auto-{fingerprint}" if counts.try_admit(fingerprint) else UNVERSIONED


class _FingerprintCounts:
    """At most `MAX_PROVISIONAL_NAMES` admitted fingerprints have fewer than `_CONFIRMATION_CALL_COUNT` calls."""

    def __init__(self) -> None:
        self._admitted: dict[str, int] = {}
        self._candidates: dict[str, int] = {}

    def try_admit(self, fingerprint: str) -> bool:
        if fingerprint in self._admitted:
            self._admitted[fingerprint] += 1
            return True
        call_count = self._candidates.pop(fingerprint, 0) + 1
        provisional_count = sum(count < _CONFIRMATION_CALL_COUNT for count in list(self._admitted.values()))
        qualifies = call_count >= _CONFIRMATION_CALL_COUNT or provisional_count < MAX_PROVISIONAL_NAMES
        if qualifies and len(self._admitted) < _MAX_FINGERPRINTS:
            self._admitted[fingerprint] = call_count
            return True
        if len(self._candidates) >= _MAX_FINGERPRINTS:
            self._candidates.clear()
        self._candidates[fingerprint] = call_count
        return False
