"""Replaces personal data and secrets with typed surrogates, such as <EMAIL_kqzrt>.

The recognizers run on each text, and the values that they find are then also replaced in related texts.
"""

import hmac
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from string import ascii_lowercase
from typing import Literal

from msgspec.structs import replace

from llmguard.masking.addresses import find_addresses
from llmguard.masking.cache import Replacement, ScanCache, ScannedText
from llmguard.masking.cjk_names import find_cjk_names
from llmguard.masking.dates import find_sensitive_dates
from llmguard.masking.fields import Field, find_fields, find_requested_keys
from llmguard.masking.identifiers import find_identifiers
from llmguard.masking.known_values import KnownValues
from llmguard.masking.matches import SURROGATE, SensitiveKind, SensitiveMatch
from llmguard.masking.names import find_names
from llmguard.masking.pii import find_personal_data
from llmguard.masking.secret_labels import classify_label
from llmguard.masking.secret_values import has_password_characters, is_placeholder, is_random_token
from llmguard.masking.secrets import find_credentials, find_known_secrets
from llmguard.records import Message, Source, ToolCall, Transcript
from llmguard.settings import MIN_SECRET_LENGTH
from llmguard.text.normalization import NormalizedText

# 26**5 surrogates: collisions within one call are rare, but a surrogate does not identify its value.
SURROGATE_LENGTH = 5
PSEUDONYM_LENGTH = 16
MAX_CACHED_IDENTIFIER_LENGTH = 256
MAX_PASSES = 3

_BARE_NUMBER = re.compile(r"(-?[0-9]++(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?)\s*+[,\]}]")

# All recognizers, given the keys that the previous text asks for; only those of the safety checks; or none.
_ScanMode = frozenset[str] | Literal["checked", "none"]
_cache = ScanCache()


def _find_checked_values(normalized: NormalizedText) -> list[SensitiveMatch]:
    """Find the kinds of values that the safety checks also look for."""
    return find_credentials(normalized) + find_personal_data(normalized)


def _find_sensitive_values(normalized: NormalizedText, requested_keys: Iterable[str] = ()) -> list[SensitiveMatch]:
    """Find every kind of value. Of two matches that overlap, the one from the more reliable recognizer is kept."""
    text = normalized.text
    fields = find_fields(text, requested_keys)
    matches = _find_checked_values(normalized)
    covered_offsets = {offset for match in matches for offset in range(match.start, match.end)}
    recognizers = _find_credential_fields, find_sensitive_dates, find_identifiers, find_addresses, find_names
    for recognize in (*recognizers, find_cjk_names):
        for match in recognize(text, fields):
            offsets = range(match.start, match.end)
            if not covered_offsets.issuperset(offsets):
                covered_offsets.update(offsets)
                matches.append(match)
    return matches


def _find_credential_fields(text: str, fields: Iterable[Field]) -> Iterator[SensitiveMatch]:
    """Find the credentials in table cells and answers. `find_credentials` covers the fields with a separator."""
    for field in fields:
        label_type = classify_label(field.key)
        if label_type in ("password", "key") and not field.has_separator:
            value = text[field.start : field.end].strip().rstrip(".]}")
            is_credential = has_password_characters(value) if label_type == "password" else is_random_token(value)
            if is_credential and value.isprintable() and not set(value) & set(' "\\<') and not is_placeholder(value):
                kind: SensitiveKind = "PASSWORD" if label_type == "password" else "SECRET"
                yield SensitiveMatch(field.start, field.start + len(value), kind, value)


class Masker:
    """Replaces sensitive values with surrogates derived from `key`. Valid JSON remains valid.

    Every spelling of one value gets the same surrogate. `secrets` are additional literal strings to mask.
    """

    def __init__(self, key: bytes, secrets: Iterable[str] = (), suffix_length: int = SURROGATE_LENGTH) -> None:
        self._key = key
        self._secrets = tuple(secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH)
        self._suffix_length = suffix_length

    def mask(self, text: str) -> str:
        return self.mask_all([text])[0]

    def mask_all(self, texts: Iterable[str]) -> list[str]:
        """Mask related texts. A value that is recognized in one text is masked in all of them."""
        return self._mask_texts(list(texts), KnownValues())

    def mask_in_context(self, texts: Sequence[str], context: Transcript) -> list[str]:
        """Like `mask_all`, but also mask each value whose surrogate occurs in the already masked `context`."""
        kinds_by_suffix: dict[str, SensitiveKind] = {
            suffix: kind for text in _collect_texts(context) for kind, suffix in SURROGATE.findall(text)
        }
        get_kind = cache(lambda value: kinds_by_suffix.get(self._compute_suffix(value)))
        return self._mask_texts(list(texts), KnownValues(kinds_by_suffix.values(), get_kind))

    def mask_transcript(self, transcript: Transcript) -> Transcript:
        masked_texts = iter(self.mask_all(_collect_texts(transcript)))
        masked = _map_texts(transcript, lambda _: next(masked_texts))
        sources = (
            replace(source, tenant=source.tenant and pseudonymize_identifier(source.tenant, self._secrets))
            for source in masked.sources
        )
        return replace(masked, sources=tuple(sources))

    def _mask_texts(self, texts: list[str], known_values: KnownValues, *, use_context: bool = True) -> list[str]:
        masked = {text: text for text in texts}  # A text that occurs several times is masked once.
        requested_keys: dict[str, frozenset[str]] = dict.fromkeys(masked, frozenset())
        for previous_text, text in pairwise(texts):
            if keys := find_requested_keys(previous_text):
                requested_keys[text] |= frozenset(keys)
        modes: dict[str, _ScanMode] = dict(requested_keys) if use_context else dict.fromkeys(masked, "checked")
        # Masking one value can make an adjacent number or credential recognizable.
        for pass_index in range(MAX_PASSES):
            scans = {text: _scan_text(masked[text], mode, use_context) for text, mode in modes.items()}
            has_new_values = known_values.add(scans.values())
            should_search = has_new_values or pass_index == 0
            search = should_search and known_values.describe_search()
            inputs = (self._key, self._secrets, self._suffix_length, known_values.context_id, search)
            modes = {}
            for text in masked if should_search else scans:
                scanned = scans.get(text) or _scan_text(masked[text], "none", use_context)
                replacement = scanned.replacement
                if (
                    replacement is None
                    or replacement.inputs != inputs
                    or not known_values.has_same_results(replacement)
                ):
                    new_text = self._replace_values(masked[text], scanned, known_values, should_search)
                    replacement = scanned.replacement = Replacement(inputs, *known_values.take_lookups(), new_text)
                if replacement.text != masked[text]:
                    masked[text], modes[text] = replacement.text, "checked"
            if not modes:
                break
        return [masked[text] for text in texts]

    def _replace_values(self, text: str, scanned: ScannedText, known_values: KnownValues, should_search: bool) -> str:
        normalized = NormalizedText(text)
        matches = find_known_secrets(normalized, self._secrets)
        matches += known_values.find(normalized) if should_search else []
        matches = known_values.resolve(_drop_masked(normalized, matches) + scanned.matches)
        return "".join(self._replace_matches(text, _map_to_original(normalized, matches))) if matches else text

    def _replace_matches(self, text: str, matches: list[SensitiveMatch]) -> Iterator[str]:
        numbers = _JsonNumberScanner(text)
        position = 0
        for match in matches:
            if match.end <= position:
                continue
            start, end, surrogate = match.start, match.end, f"<{match.kind}_{self._compute_suffix(match.value)}>"
            if number := numbers.find_enclosing_number(start, end):
                (start, end), surrogate = number, f'"{surrogate}"'
            yield text[position:start]
            yield surrogate
            position = end
        yield text[position:]

    def _compute_suffix(self, value: str) -> str:
        digest = hmac.digest(self._key, value.encode(errors="replace"), "sha256")
        return "".join([ascii_lowercase[byte % 26] for byte in digest[: self._suffix_length]])


def _scan_text(text: str, mode: _ScanMode, use_cache: bool) -> ScannedText:
    if use_cache and (scanned := _cache.get(text, mode)):
        return scanned
    normalized, matches = NormalizedText(text), []
    if mode != "none":
        found = (
            _find_sensitive_values(normalized, mode)
            if isinstance(mode, frozenset)
            else _find_checked_values(normalized)
        )
        matches = _drop_masked(normalized, found)
    scanned = ScannedText(matches, frozenset(hash(match.value) for match in matches))
    if use_cache:
        _cache.add(text, mode, scanned)
    return scanned


def _drop_masked(normalized: NormalizedText, matches: list[SensitiveMatch]) -> list[SensitiveMatch]:
    """Return the matches that are not inside an existing surrogate."""
    if not matches or "<" not in normalized.text:
        return matches
    offsets = {offset for surrogate in SURROGATE.finditer(normalized.text) for offset in range(*surrogate.span())}
    return [match for match in matches if not offsets.issuperset(range(match.start, match.end))]


def _collect_texts(transcript: Transcript) -> list[str]:
    texts: list[str] = []

    def collect_text(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(transcript, collect_text)
    return texts


def _map_texts(transcript: Transcript, transform: Callable[[str], str]) -> Transcript:
    """Return `transcript` with `transform` applied to every string that can hold user data, in a fixed order."""

    def map_call(call: ToolCall) -> ToolCall:
        name, arguments = transform(call.name), transform(call.arguments)
        return replace(call, name=name, arguments=arguments, id=call.id and transform(call.id))

    def map_message(message: Message) -> Message:
        text, tool_calls = transform(message.text), tuple(map(map_call, message.tool_calls))
        call_id = message.tool_call_id and transform(message.tool_call_id)
        tool_name = message.tool_name and transform(message.tool_name)
        return replace(message, text=text, tool_calls=tool_calls, tool_call_id=call_id, tool_name=tool_name)

    def map_source(source: Source) -> Source:
        return replace(source, text=transform(source.text), id=source.id and transform(source.id))

    return replace(
        transcript,
        answer=transform(transcript.answer),
        prompt=replace(transcript.prompt, messages=tuple(map(map_message, transcript.prompt.messages))),
        sources=tuple(map(map_source, transcript.sources)),
        tool_calls=tuple(map(map_call, transcript.tool_calls)),
    )


def _map_to_original(normalized: NormalizedText, matches: list[SensitiveMatch]) -> list[SensitiveMatch]:
    """Convert offsets to the original text, and sort by start with the longest match first."""
    get_offset = normalized.get_original_offset
    matches.sort(key=lambda match: (match.start, -match.end))
    return [
        SensitiveMatch(get_offset(match.start), get_offset(match.end), match.kind, match.value) for match in matches
    ]


class _JsonNumberScanner:
    """Detects spans that are JSON numbers, whose surrogates need quotes. Spans must be passed in ascending order."""

    def __init__(self, text: str) -> None:
        self._text = text.replace("\\\\", "  ").replace('\\"', "  ")
        self._position = self._quote_count = 0
        self._is_in_container = False

    def find_enclosing_number(self, start: int, end: int) -> tuple[int, int] | None:
        skipped_text = self._text[self._position : start]
        self._position = max(start, self._position)
        self._quote_count += skipped_text.count('"')
        self._is_in_container = self._is_in_container or "{" in skipped_text or "[" in skipped_text
        if self._quote_count % 2 or not self._is_in_container:
            return None
        prefix = self._text[max(start - 400, 0) : start]
        start -= len(prefix) - len(prefix.rstrip("-+.eE0123456789"))
        number = _BARE_NUMBER.match(self._text, start, end + 400)
        follows_json = prefix.rstrip("-+.eE0123456789").rstrip().endswith((":", "[", ","))
        return number.span(1) if number and follows_json and number.end(1) >= end else None


def pseudonymize_identifier(identifier: str, secrets: tuple[str, ...] = ()) -> str:
    """Return `identifier` with e-mail addresses, numbers and secrets masked. The result is the same in every process.

    Names and other values that depend on their context are kept, because stored calls are looked up by this result.
    """
    compute = _compute_pseudonym if len(identifier) <= MAX_CACHED_IDENTIFIER_LENGTH else _compute_pseudonym.__wrapped__
    return compute(identifier, secrets)


@lru_cache(maxsize=8192)
def _compute_pseudonym(identifier: str, secrets: tuple[str, ...]) -> str:
    masker = Masker(b"", secrets, PSEUDONYM_LENGTH)
    return masker._mask_texts([identifier], KnownValues(), use_context=False)[0]
