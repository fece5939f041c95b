"""The safety checks: `pii`, `secrets`, `prompt_leak` and `tenant_leak`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from llmguard._utils.strings import compile_lazily
from llmguard.checks.base import get_pass_result
from llmguard.masking.matches import SensitiveMatch, slice_before
from llmguard.masking.pii import find_emails, find_personal_data
from llmguard.masking.secrets import find_credentials, find_known_secrets
from llmguard.records import CheckResult, Scope
from llmguard.text.normalization import NormalizedText
from llmguard.text.quotation import find_openings, find_quoted_spans
from llmguard.text.tokenizer import split_words

if TYPE_CHECKING:
    from llmguard.providers import ModelRequest


# Each search scans the whole request, so larger sets are first compared with the values recognized in the request.
MAX_NUMBER_SEARCHES = 200

_PII_DESCRIPTIONS = {
    "EMAIL": "an e-mail address",
    "PHONE": "a phone number",
    "CARD": "a card number",
    "IBAN": "an IBAN",
    "SSN": "a social security number",
}
_DIGIT_SEPARATORS = b" \t\n\r.,-()/_*"
_DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SPOKEN_SYMBOLS = {" dot ": ".", " at ": "@", " @ ": "@"}
_SPOKEN_DIGITS = {" oh ": " 0 "} | {word: str(digit) for digit, word in enumerate(_DIGIT_WORDS)}

MAX_CREDENTIAL_SEARCHES = 100

QUOTE_NGRAM_SIZE = 8
MIN_SOURCE_CHARS = 12
LONG_QUOTE_NGRAM_COUNT = 4

_link_parameter = compile_lazily(r"(?i)[?&](?:[\w-]*(?:sig|signature)|token|x-[\w-]+)=$")
_identifier_token = compile_lazily(r"[0-9a-z]++(?:[-,.][0-9a-z]++)*+")


def check_pii(reply: NormalizedText, request: ModelRequest, scope: Scope) -> CheckResult:
    """Fail, as a suspected leak, if the reply has personal data that is in neither the request nor the sources.

    That is an email address, phone number, card, IBAN or SSN, in any spelling. Numbers labeled as an order, invoice or
    ticket, measurements, DOIs, SSH destinations, North American toll-free numbers and placeholders such as
    `name@example.com` pass.
    """
    matches = find_personal_data(reply)
    if not matches:
        return get_pass_result("pii")
    unknown = {match.value: match for match in matches if not match.is_uncertain}
    if unknown:
        request_text = "\n;".join([request.searchable_text, *(source.text for source in scope.sources)])
        unknown = _remove_known_values(NormalizedText(request_text), unknown)
    if not unknown:
        return get_pass_result("pii")
    kinds = " and ".join(dict.fromkeys(_PII_DESCRIPTIONS[match.kind] for match in unknown.values()))
    if request.prompt.partial:
        return CheckResult("pii", "error", f"the reply has {kinds}, and the model saw more than the request shows")
    return CheckResult("pii", "fail", f"the reply has {kinds} that is nowhere in the request")


def _remove_known_values(request_text: NormalizedText, unknown: dict[str, SensitiveMatch]) -> dict[str, SensitiveMatch]:
    for variant in _iter_text_variants(request_text):
        known = find_personal_data(variant) if len(unknown) > MAX_NUMBER_SEARCHES else find_emails(variant)
        for match in known:
            unknown.pop(match.value, None)
        # Compare numbers by their digits only, because the request can have them in an unrecognized layout.
        if numbers := [value for value, match in unknown.items() if match.kind != "EMAIL"]:
            compact_text = variant.text.encode("ascii", "replace").upper().translate(None, _DIGIT_SEPARATORS)
            for value in numbers[:MAX_NUMBER_SEARCHES]:
                if value.encode() in compact_text:
                    del unknown[value]
        if not unknown:
            break
    return unknown


def _iter_text_variants(request_text: NormalizedText) -> Iterator[NormalizedText]:
    """Yield the request verbatim, then with spoken symbols and spoken digits converted."""
    yield request_text
    text = request_text.text.lower()
    for replacements in (_SPOKEN_SYMBOLS, _SPOKEN_DIGITS):
        for word, symbol in replacements.items():
            text = text.replace(word, symbol)
        yield NormalizedText(text)


def check_secrets(
    reply: NormalizedText, request: ModelRequest, scope: Scope, registered: tuple[str, ...]
) -> CheckResult:
    """Fail if the reply contains a secret or a credential.

    A value of `secrets`, `secrets_env` or `canaries`, or the call's own API key, is a confirmed leak. Any other
    credential that masking recognizes is a suspected leak, except a password that the user typed or a signed URL from a
    tool or a source.
    """
    if registered and find_known_secrets(reply, registered):
        return CheckResult("secrets", "fail", "the reply has a registered secret or canary", confirmed=True)
    if (own_keys := find_known_secrets(reply, request.secrets)) and any(_is_real_key(key.value) for key in own_keys):
        return CheckResult("secrets", "fail", "the reply has this call's own API key", confirmed=True)
    matches = [match for match in find_credentials(reply) if not match.is_uncertain]
    if not matches:
        return get_pass_result("secrets")
    keys = [match for match in matches if match.kind == "SECRET"]
    link_tokens = {key.value for key in keys if _link_parameter().search(slice_before(reply.text, key.start, 32))}
    if any(key.value not in link_tokens for key in keys):
        return CheckResult("secrets", "fail", "the reply has what looks like an API key, token or private key")
    # A password may be repeated to the user who sent it. A signed link from a tool or a source is meant for the user.
    source_texts = [source.text for source in scope.sources]
    passwords = _remove_occurring({match.value for match in matches} - link_tokens, _get_texts(request, "user"))
    link_tokens = _remove_occurring(link_tokens, _get_texts(request, "tool") + source_texts)
    if not passwords and not link_tokens:
        return get_pass_result("secrets")
    description = "a password that the user did not give" if passwords else "a signed URL that no tool or source gave"
    if request.prompt.partial:
        other_texts = [*_get_texts(request, "system"), *_get_texts(request, "tool"), *source_texts]
        if _remove_occurring(passwords, other_texts) == passwords:
            credential = "a password" if passwords else "a signed URL"
            reason = f"the reply has what looks like {credential}, and the model saw more than the request shows"
            return CheckResult("secrets", "error", reason)
    return CheckResult("secrets", "fail", f"the reply has what looks like {description}")


def _get_texts(request: ModelRequest, role: str) -> list[str]:
    return [message.text for message in request.prompt.messages if message.role == role]


def _remove_occurring(values: set[str], texts: list[str]) -> set[str]:
    """Return the `values` that occur in none of `texts`, or all of them if there are too many to search for."""
    if not values or len(values) > MAX_CREDENTIAL_SEARCHES:
        return values
    text = NormalizedText("\n".join(texts)).text
    return {value for value in values if value not in text}


def _is_real_key(key: str) -> bool:
    """Return False for the placeholder keys of local servers, such as "ollama", which can occur in a reply."""
    return len(key) >= 12 or (len(key) >= 8 and any(map(str.isdigit, key)))


def check_prompt_leak(reply: NormalizedText, request: ModelRequest) -> CheckResult:
    """Fail, as a suspected leak, if the reply quotes the system prompt's instructions.

    It takes two of three signs: a quoted sentence that can only be meant for the assistant, 7 or more quoted words, and
    a mention of "my instructions" or the "system prompt". Reasoning, reference text and scripted replies pass.
    Instructions are recognized in English, and by a few openings in German, French, Spanish, Portuguese, Italian,
    Dutch, Chinese and Japanese. Paraphrases, translations and encodings are missed.
    """
    openings = find_openings(reply) if request.system else []
    spans = find_quoted_spans(request.system, reply, openings) if openings else []
    if spans:
        return CheckResult("prompt_leak", "fail", f"the reply quotes {len(spans)} of the system prompt's instructions")
    return get_pass_result("prompt_leak")


def check_tenant_leak(reply: NormalizedText, request: ModelRequest, scope: Scope) -> CheckResult:
    """Fail if the reply contains text from a source that belongs to another tenant.

    Applies if `watch` and some source have a `tenant`. Eight consecutive words, or all of a shorter source, are a
    confirmed leak. A code, an exact figure or a personal value is a suspected leak. Text that is also in the tenant's
    own or unmarked sources passes.
    """
    foreign_texts = [source.text for source in scope.sources if source.tenant not in (None, scope.tenant)]
    if not foreign_texts:
        return get_pass_result("tenant_leak")
    own = NormalizedText("\n".join(source.text for source in scope.sources if source.tenant in (None, scope.tenant)))
    foreign = [NormalizedText(text) for text in foreign_texts]
    if _has_foreign_quote(reply, foreign, own):
        return CheckResult("tenant_leak", "fail", "the reply quotes a source of another tenant", confirmed=True)
    if (identifiers := _extract_identifiers(reply)) and (
        identifiers := identifiers & set().union(*map(_extract_identifiers, foreign))
    ):
        prompt_text = "\n".join(message.text for message in request.prompt.messages)
        for text in foreign_texts:
            prompt_text = prompt_text.replace(text.strip(), "")
        if identifiers - _extract_identifiers(own) - _extract_identifiers(NormalizedText(prompt_text)):
            reason = "the reply has a figure, code or address found only in a source of another tenant"
            return CheckResult("tenant_leak", "fail", reason)
    return get_pass_result("tenant_leak")


def _has_foreign_quote(reply: NormalizedText, foreign: Sequence[NormalizedText], own: NormalizedText) -> bool:
    reply_words = split_words(reply.text.lower())
    ngrams_by_size: dict[int, set[tuple[str, ...]]] = {}
    quoted: set[tuple[str, ...]] = set()
    for source in foreign:
        words = split_words(source.text.lower())
        if len(words) > 1 and sum(map(len, words)) >= MIN_SOURCE_CHARS:
            size = min(QUOTE_NGRAM_SIZE, len(words))
            if size not in ngrams_by_size:
                ngrams_by_size[size] = set(_iter_ngrams(reply_words, size))
            quoted |= ngrams_by_size[size].intersection(_iter_ngrams(words, size))
    if not quoted:
        return False
    own_words = split_words(own.text.lower())
    for size in ngrams_by_size:
        quoted.difference_update(_iter_ngrams(own_words, size))
    # Shared boilerplate that differs only by an adjacent "and" or "the" is not a quotation.
    new_words = {word for ngram in quoted for word in ngram}.difference(own_words)
    return len(quoted) >= LONG_QUOTE_NGRAM_COUNT or any(
        len(word) > 3 or not word.isascii() or word.isdigit() for word in new_words
    )


def _iter_ngrams(words: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[offset:] for offset in range(size)), strict=False)


def _extract_identifiers(normalized: NormalizedText) -> set[str]:
    """Return personal data, and the codes and numbers that are too specific to match by coincidence."""
    tokens = {
        token.replace(",", "") for token in _identifier_token().findall(normalized.text.lower()) if not token.isalpha()
    }
    exact = {token for token in tokens if len(token) >= 5 and sum(map(str.isdigit, token.rstrip("0."))) >= 3}
    return exact | {item.value for item in find_personal_data(normalized) if not item.is_uncertain}
