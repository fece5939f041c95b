"""Finds the values that were recognized in one text again in related texts, in any spelling and without a label."""

from array import array
from collections.abc import Hashable, Iterable, Sequence

from llmguard.masking.addresses import find_known_addresses
from llmguard.masking.cache import Replacement, ScannedText
from llmguard.masking.cjk_names import find_known_cjk_names
from llmguard.masking.dates import find_known_dates, get_partial_dates, is_partial_date
from llmguard.masking.identifiers import find_known_identifiers
from llmguard.masking.matches import KindLookup, SensitiveKind, SensitiveMatch
from llmguard.masking.names import find_known_names
from llmguard.masking.pii import MIN_PHONE_DIGITS, find_known_numbers
from llmguard.masking.secrets import find_known_secrets, find_unlabelled_secrets
from llmguard.settings import MIN_SECRET_LENGTH
from llmguard.text.normalization import NormalizedText

# Each substring search scans the whole text. With more credentials than this, the text's words are looked up instead.
MAX_CREDENTIAL_SEARCHES = 20


class KnownValues:
    """The values that were recognized in a set of related texts.

    `get_masked_kind` reports the values of texts that are already masked, and `masked_kinds` are their kinds.
    """

    def __init__(self, masked_kinds: Iterable[SensitiveKind] = (), get_masked_kind: KindLookup | None = None) -> None:
        self._kinds = set(masked_kinds)
        self._has_masked_credentials = not self._kinds.isdisjoint(("SECRET", "PASSWORD"))
        self._get_masked_kind = get_masked_kind
        # The results of `get_masked_kind` are not tracked, so no other instance may reuse what depends on them.
        self.context_id = get_masked_kind and object()
        self._kinds_by_value: dict[str, SensitiveKind] = {}
        self._full_values: dict[str, str] = {}  # By an abbreviated form, such as a phone number with no area code.
        self._credentials: list[str] = []
        # What each value resolves to, by its hash, and the values that were looked up. They validate cached results.
        self._results: dict[int, str] = {}
        self._added_hashes: set[int] = set()
        self._lookups: set[str] = set()

    def get_kind(self, value: str) -> SensitiveKind | None:
        self._lookups.add(value)
        return (self._get_masked_kind and self._get_masked_kind(value)) or self._kinds_by_value.get(value)

    def describe_search(self) -> Hashable:
        """Return a value that is equal for two instances only if `find` makes the same lookups in a text."""
        has_many_credentials = len(self._credentials) > MAX_CREDENTIAL_SEARCHES
        return frozenset(self._kinds), tuple(self._credentials[:MAX_CREDENTIAL_SEARCHES]), has_many_credentials

    def take_lookups(self) -> "tuple[array[int], dict[int, str]]":
        """Return the hashes of the values that were looked up since the last call, and the results of those found."""
        hashes, self._lookups = array("q", map(hash, self._lookups)), set()
        return hashes, {value_hash: self._results[value_hash] for value_hash in self._results.keys() & hashes}

    def has_same_results(self, replacement: Replacement) -> bool:
        """Return whether the lookups that `replacement` was made from have the same results now."""
        found_count = sum(map(self._results.__contains__, replacement.lookup_hashes))
        return (
            found_count == len(replacement.lookup_results)
            and replacement.lookup_results.items() <= self._results.items()
        )

    def add(self, scans: Iterable[ScannedText]) -> bool:
        """Add the values of `scans`, and return whether any was new."""
        previous_count = len(self._kinds_by_value)
        for scanned in scans:
            if not scanned.value_hashes <= self._added_hashes:
                self._added_hashes |= scanned.value_hashes
                self._add_matches(scanned.matches)
        return len(self._kinds_by_value) > previous_count

    def _add_matches(self, matches: Iterable[SensitiveMatch]) -> None:
        for _, _, kind, value, _ in matches:
            if value in self._kinds_by_value or is_partial_date(value):
                continue
            self._kinds_by_value[value] = kind
            self._kinds.add(kind)
            short_forms: Sequence[str] = ()
            if kind == "DOB":
                short_forms = get_partial_dates(value)
            elif kind == "PHONE":
                short_forms = [value[-length:] for length in range(MIN_PHONE_DIGITS, len(value))]
            elif kind in ("SECRET", "PASSWORD") and len(value) >= MIN_SECRET_LENGTH:
                self._credentials.append(value)
            self._full_values.update(dict.fromkeys(short_forms, value))
            for form in (value, *short_forms):
                self._results[hash(form)] = f"{self._kinds_by_value.get(form)} {self._full_values.get(form)}"

    def find(self, normalized: NormalizedText) -> list[SensitiveMatch]:
        """Find the known values in `normalized`, in any spelling and with or without a label."""
        text, kinds, get_kind = normalized.text, self._kinds, self.get_kind
        matches = [
            match
            for match in find_known_secrets(normalized, self._credentials[:MAX_CREDENTIAL_SEARCHES])
            if not _is_part_of_word(text, match)
        ]
        if self._has_masked_credentials or len(self._credentials) > MAX_CREDENTIAL_SEARCHES:
            matches += find_unlabelled_secrets(normalized, get_kind)
        if kinds - {"EMAIL", "NAME", "ADDRESS"}:
            matches += find_known_numbers(normalized, get_kind)
        if not kinds.isdisjoint(("DOB", "EXPIRY")):
            matches += find_known_dates(text, get_kind)
        if not kinds.isdisjoint(("ID", "IP", "CVV", "POSTCODE", "PASSWORD")):
            matches += find_known_identifiers(text, get_kind)
        if "ADDRESS" in kinds:
            matches += find_known_addresses(text, get_kind)
        if "NAME" in kinds:
            matches += find_known_names(text, get_kind)
            matches += find_known_cjk_names(text, get_kind)
        return matches

    def resolve(self, matches: Iterable[SensitiveMatch]) -> list[SensitiveMatch]:
        """Give all matches of one value the same kind, and replace abbreviated values by their full forms."""
        resolved = []
        for match in matches:
            self._lookups.add(match.value)
            value = self._full_values.get(match.value, match.value) if match.kind in ("DOB", "PHONE") else match.value
            # A year of birth is masked only to match the full date in a related text.
            if not (match.kind == "DOB" and value.endswith("*")):
                resolved.append(SensitiveMatch(match.start, match.end, self.get_kind(value) or match.kind, value))
        return resolved


def _is_part_of_word(text: str, match: SensitiveMatch) -> bool:
    """Return whether a credential of letters, such as "sunshine", is adjacent to more letters."""
    neighbors = text[max(match.start - 1, 0) : match.start] + text[match.end : match.end + 1]
    return match.value.isalpha() and any(character.isascii() and character.isalpha() for character in neighbors)
