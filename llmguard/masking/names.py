"""Recognizers for people's names, and the field keys, titles, greetings and signatures that announce one.

Each word is a separate match, so "Ms Okafor" matches "Maria Okafor".
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Literal

from llmguard._utils.strings import compile_lazily
from llmguard.masking.fields import Field, compile_key_pattern
from llmguard.masking.matches import KindLookup, SensitiveMatch, iter_keyword_matches, iter_matches, slice_before
from llmguard.masking.words import (
    CAPITALS,
    LETTERS,
    LOCATION_PREFIXES,
    NON_PERSON_SUFFIXES,
    TITLES,
    fold_word,
    is_common_word,
    is_excluded_word,
    is_first_name,
    is_last_name,
    is_name_word,
    is_product_word,
)
from llmguard.text.english import build_word_set
from llmguard.text.prefilters import Keywords, compile_prefilter

MAX_CUE_LENGTH = 48
MAX_CUE_WORDS = 4
MAX_SUMMARIZED_LENGTH = 100

CueType = Literal["title", "naming", "greeting", "signature", "introduction", "role", "reference", "vocative", "dash"]

_ROLES = (
    "customer|client|patient|guest|passenger|employee|applicant|candidate|student|member|tenant|landlord|buyer|seller"
    "|recipient|sender|contact|cardholder|accountholder|policyholder|holder|beneficiary|payee|insured|claimant|borrower"
    "|owner|author|assignee|reporter|reviewer|approver|requester|manager|supervisor|agent|driver|doctor|physician|nurse"
    "|attendee|caller|traveller|traveler|spouse|parent|guardian|mother|father|child|person|user|witness|kunde|cliente"
)
_PHRASES: dict[CueType, str] = {
    "role": _ROLES
    + "|wife|husband|partner|son|daughter|mom|mum|dad|brother|sister|friend|colleague|coworker|boss|aunt|uncle|cousin"
    "|neighbor|neighbour|fiancé|fiancée|roommate|on behalf of|spoke to|spoke with|speaking to|speaking with|talked to"
    "|name is|under the name|officer|judge|captain|sergeant|detective|inspector|coach",
    "reference": "this is|it's|named|ask for|ask|tell|told|cc",
    "introduction": "i am|i'm|call me|ich bin|je suis|soy|sono|ik ben",
    "greeting": "hi|hello|hey|hi there|hello there|hi again|hello again|dear|greetings|good morning|good afternoon"
    "|good evening|thanks|thanks again|thank you|welcome|welcome back|congratulations|sorry|bye|hallo|liebe|lieber"
    "|guten tag|guten morgen|guten abend|danke|bonjour|salut|chère|cher|merci|hola|estimado|estimada|querido|querida"
    "|gracias|olá|oi|prezado|prezada|ciao|gentile|caro|cara|grazie|beste|hoi|hej|здравствуйте|привет|уважаемый"
    "|уважаемая",
    "naming": "my name is|my name's|his name is|her name is|first name is|last name is|full name is|surname is"
    "|mein name ist|ich heiße|ich heisse|m'appelle|mon nom est|me llamo|mi nombre es|mi chiamo|meu nome é|me chamo"
    "|mijn naam is|ik heet|меня зовут",
    "title": "|".join(TITLES),
}
_CUE_TYPES = {phrase: cue_type for cue_type, phrases in _PHRASES.items() for phrase in phrases.split("|")}
_CLOSINGS = build_word_set(
    """regards sincerely faithfully truly best wishes cheers thanks you warmly yours respectfully love soon care
    grüße grüßen grüsse grüssen gruß cordialement salutations saludo saludos atentamente atenciosamente saluti
    groet groeten уважением"""
)
_LAST_WORDS = _CLOSINGS | {phrase.rpartition(" ")[2] for phrase in _CUE_TYPES}

_CERTAIN_CUE_ENDINGS = (*TITLES, *{phrase.rpartition(" ")[2] for phrase in _PHRASES["naming"].split("|")})

_reversed_gap_and_word = compile_lazily(rf"([^{LETTERS}]*+)([{LETTERS}']*+)")
_cue_word = compile_lazily(rf"[{LETTERS}][{LETTERS}']*+")
_inline_gap = compile_lazily(r"[,:]? \**")
_signature_gap = compile_lazily(r"(?:[,!.]? *\n\s*|, )[-—*]* ?|.*\n-- ?\n+", re.DOTALL)
_dash_gap = compile_lazily(r"(?:\n|[.!?] )(?:--?|—|~) ?$")
_street_before = compile_lazily(r"[0-9] (?:[A-Z]\w* ){1,3}Dr\.? $")

# The group name says how much the key proves: see `Evidence`.
_search_name_key = compile_key_pattern(
    r"(?:(?P<certain>\b(?:first|last|middle|given|family|full|maiden|legal|preferred|nick|sur|fore|real|[fl]"
    rf"|(?!user|agent|client|driver|parent|child|member|owner|seller)(?:{_ROLES})) ?names?|name on (?:the )?card"
    r"|\b(?:vorname|nachname|familienname|prénom|nom (?:de famille|complet)|apellidos?|nombre completo|cognome"
    r"|sobrenome|nome completo|voornaam|achternaam|фио|имя|фамилия))"
    rf"|(?P<name>(?:^|\b(?:{_ROLES}|display|billing|shipping|your|my|his|her) )(?:names?|nom|nombre|nome|naam))"
    rf"|(?P<possible>\b(?:(?:{_ROLES})s?|attn|attention|signed|signature|(?:assigned|bill|ship|sold) to|[a-z]+ed by"
    r"|next of kin|^first|^last))"
    r"|(?P<first_name>\b(?:from|to|b?cc|name|who|lead|host|rep)))$"
)

MAX_NAME_WORDS = 5
RECORD_CONTEXT_LENGTH = 200

# What the context proves, and so what the words themselves must be:
#   certain: any words, as after a title.
#   likely: listed names, or words that are not in the dictionary.
#   possible: a listed first name at the start, or two such words.
#   first_name: a listed first name at the start.
#   none: a listed first name and a second name.
Evidence = Literal["certain", "likely", "possible", "first_name", "none"]

_WORD_END = rf"(?:'(?=[{LETTERS}]{{3}}))?[{LETTERS}]*+"
_WORD = rf"[{LETTERS}]{_WORD_END}"
_CAPITALIZED_WORD = rf"[{CAPITALS}]{_WORD_END}(?![0-9_])"
_PARTICLES = r"(?:van|von|der|den|de|del|della|di|da|dos|du|la|le|bin|binti|ibn|al|el|ter|ten)"
_word = compile_lazily(_WORD)
_particle = compile_lazily(_PARTICLES)
_capitalized_words = compile_lazily(
    rf"[{CAPITALS}](?<![{LETTERS}0-9_].){_WORD_END}(?![0-9_])"
    rf"(?:(?:[ -]|(?<=\b[A-Z])\. ?)(?:{_PARTICLES}[ -]){{0,2}}{_CAPITALIZED_WORD}){{0,11}}+"
)
_field_value = compile_lazily(rf"{_WORD}(?:(?:\.? |[-./]){_WORD}){{0,5}}+(?![0-9_@(]|\.\w)")
_inverted_first_name = compile_lazily(rf", ?({_CAPITALIZED_WORD})(?: [A-Z]\.?)? *(?:$|[,;(])")
_person_record = compile_lazily(
    r"e-?mail|phone|birth|\bdob\b|\bage\b|\bssn\b|passport|gender|customer|patient|employee|guest|passenger"
)
_product_record = compile_lazily(r"price|\bsku\b|brand|product|categor|version|stock|quantity|\bqty\b|arguments")
_search_product_key = compile_key_pattern(r"\b(?:product|item|brand|model|company|city|plan)(?: name)?$")

_LOWERCASE_CUES = ("name is ", "name's ", "i'm ", "I'm ", "i am ", "I am ", "hi ", "Hi ")
_LOWERCASE_KEYWORDS = Keywords(_LOWERCASE_CUES)
_lowercase_introduction = compile_lazily(rf"\b(?:{'|'.join(_LOWERCASE_CUES)})(?=[a-z])({_WORD})(?: ({_WORD}))?")
_user_name = compile_lazily(r"\b([a-z]{3,20}+)_([a-z]{2,20}+)_?[0-9]{2}")  # As in `maria_okafor_4410`.
_has_user_name = compile_prefilter(r"_[a-z]{2,20}_?[0-9]{2}")
_end_of_phrase = compile_lazily(r"\**(?: ?[,.!?:;)\"—–-]| *(?:\n|$)| (?:and|from|here|with|I)\b)")
_end_of_line = compile_lazily(r"[*.]* *(?:$|[\n\"|,(<])")
_email_after = compile_lazily(r"\"? ?[<(][\w.+-]{1,64}@")
_self_reference = compile_lazily(r" (?:here[,.!]|speaking|calling)")
_previous_word = compile_lazily(r"\b(\w+)\.? $")
_date_prefix = compile_lazily(r"(?:[0-9](?:st|nd|rd|th)?|\bin) $")
_number_or_pronoun = compile_lazily(r" (?:[0-9]|(?:I|you|we|it|they|he|she|the|this|that|my|your|an?)\b)")
_MONTHS = ("april", "may", "june", "august")
_VERBS = ("will", "mark", "bill", "hope", "grant", "chase")


def _get_cue_type(text: str, start: int) -> CueType | None:
    """Return the type of the cue that ends at the offset `start`, or None if there is none."""
    preceding_text = slice_before(text, start, MAX_CUE_LENGTH)
    reversed_gap, reversed_word = _reversed_gap_and_word().match(preceding_text[::-1]).groups()  # type: ignore[union-attr]
    gap, last_word = reversed_gap[::-1], reversed_word[::-1].lstrip("'")
    if gap == " " and last_word.lower() not in _LAST_WORDS:
        return None
    if last_word.lower() in TITLES and gap in (" ", ". "):
        # "MS" is a product prefix, "miss" is a verb, and "Dr" also abbreviates "Drive".
        is_title = last_word.istitle() or last_word in ("MR", "MRS") or (last_word.isupper() and gap == ". ")
        return "title" if is_title and not _street_before().search(preceding_text) else None
    if last_word.lower() in _LAST_WORDS and _inline_gap().fullmatch(gap):
        words = _cue_word().findall(preceding_text.lower())
        for count in range(MAX_CUE_WORDS, 0, -1):
            if (cue_type := _CUE_TYPES.get(" ".join(words[-count:]))) and cue_type != "title":
                # A role with a colon is a field, or the speaker of a turn.
                return None if cue_type == "role" and ":" in gap else cue_type
    if (last_word.lower() in _CLOSINGS or "--" in gap) and _signature_gap().fullmatch(gap):
        return "signature"
    if gap == ", " and last_word.islower():
        return "vocative"
    return "dash" if _dash_gap().search(gap) else None


def find_names(text: str, fields: Sequence[Field]) -> Iterator[SensitiveMatch]:
    for field in fields:
        if key := _search_name_key(field.key):
            yield from _find_in_field(text, field, key.lastgroup)
    product_offsets = {field.start for field in fields if _search_product_key(field.key)}
    for sequence in iter_matches(_capitalized_words(), text):
        if _may_have_name(text, sequence) and sequence.start() not in product_offsets:
            yield from _find_in_sequence(text, sequence)
    for match in iter_matches(_user_name(), text, _has_user_name):
        if is_first_name(match[1]) and is_last_name(match[2]) and not all(map(is_common_word, match.groups())):
            yield from (_build_match(match, 1), _build_match(match, 2))
    for match in iter_keyword_matches(_lowercase_introduction(), text, _LOWERCASE_KEYWORDS):
        first, second = (fold_word(word or "") for word in match.groups())
        is_own_name = slice_before(text, match.start(), 3).lower() == "my " and is_name_word(first)
        if is_own_name or (is_first_name(first) and not is_common_word(first)):
            yield _build_match(match, 1)
            if len(second) > 1 and is_name_word(second):
                yield _build_match(match, 2)


def find_known_names(text: str, get_kind: KindLookup) -> Iterator[SensitiveMatch]:
    """Find the words that `get_kind` reports as names. A name that is also a dictionary word must be capitalized."""
    known_spellings = set()
    tokens = set(text.split())
    words = set(filter(str.isalpha, filter(str.isascii, tokens)))
    for spelling in words.union(word[0] for word in iter_matches(_word(), " ".join(tokens - words))):
        folded = fold_word(spelling)
        if get_kind(f"name:{folded}") and (spelling[0].isupper() or (len(folded) > 2 and not is_common_word(folded))):
            known_spellings.add(spelling)
    for word in iter_matches(_word(), text) if known_spellings else ():
        if word[0] in known_spellings and not _is_verb_or_month(text, word):
            yield _build_match(word)


def _is_verb_or_month(text: str, word: re.Match[str]) -> bool:
    """Return whether a known name has another meaning here, as in "Will you" and "3 May"."""
    spelling = word[0].lower()
    if spelling in _MONTHS and _date_prefix().search(slice_before(text, word.start(), 5)):
        return True
    return spelling in _MONTHS + _VERBS and bool(_number_or_pronoun().match(text, word.end()))


def _build_match(match: re.Match[str], group: int = 0) -> SensitiveMatch:
    return SensitiveMatch(*match.span(group), "NAME", f"name:{fold_word(match[group])}")


def _split_words(text: str, start: int, end: int) -> list[re.Match[str]]:
    """Return the words of a name, without initials and particles."""
    words = _word().finditer(text, start, end)
    return [word for word in words if len(word[0]) > 1 and not _particle().fullmatch(word[0])]


def _find_in_field(text: str, field: Field, key_type: str | None) -> Iterator[SensitiveMatch]:
    value = _field_value().match(text, field.start, field.end)
    if value is None:
        return
    words = [word for word in _split_words(text, *value.span()) if word[0].lower() not in TITLES]
    is_whole_value = not text[value.end() : field.end].strip(" .,;*)")
    if not (is_whole_value and key_type in ("certain", "name") and value[0].islower()):
        capitalized_words = list(takewhile(lambda word: not word[0].islower(), words))
        words, is_whole_value = capitalized_words, is_whole_value and capitalized_words == words
    evidence = _get_field_evidence(text, field, key_type, value[0].islower())
    matches = _select_name(words, evidence)
    has_surname = len(words) == 2 and evidence in ("likely", "possible") and _is_unambiguous_surname(words[1][0])
    max_word_count = 2 if evidence == "first_name" else 3
    if (matches or has_surname) and is_whole_value and evidence != "none" and len(words) <= max_word_count:
        matches = [_build_match(word) for word in words]  # The surname can be any word.
    elif evidence == "none" and len(matches) < len(words):
        matches = []
    elif len(matches) == 1 and not is_whole_value and is_common_word(words[0][0].lower()):
        # The value is a turn of a dialogue, such as "Agent: May I help?"
        matches = matches if evidence == "certain" and field.has_separator else []
    yield from matches
    if len(words) == 1 and (first_name := _inverted_first_name().match(text, value.end(), field.end)):
        # The surname is first, as in "Okafor, Maria".
        words = _split_words(text, *first_name.span(1)) + words
        matches = _select_name(words, "first_name" if evidence == "none" else evidence)
        yield from matches if len(matches) == 2 else ()


def _is_unambiguous_surname(word: str) -> bool:
    folded = fold_word(word)
    return is_last_name(folded) and not is_common_word(folded) and not is_product_word(folded)


def _get_field_evidence(text: str, field: Field, key_type: str | None, is_lowercase: bool) -> Evidence:
    if key_type == "certain":
        # An unquoted lowercase word is more often a type or a variable than a name.
        return "first_name" if is_lowercase and text[field.start - 1] not in "\"'" else "certain"
    if key_type != "name":
        return "possible" if key_type == "possible" else "first_name"
    if is_lowercase:
        return "none"
    # A bare "name" is also the key of a product or a place, so the rest of the record decides.
    parent_text, _, preceding_text = slice_before(text, field.start, RECORD_CONTEXT_LENGTH).rpartition("{")
    following_text = text[field.end : field.end + RECORD_CONTEXT_LENGTH].partition("}")[0]
    context = f"{parent_text[-16:]} {preceding_text} {following_text}".lower()
    has_role = " " in field.key
    is_person = has_role or _person_record().search(context)
    if not has_role and _product_record().search(context):
        return "first_name" if is_person else "none"
    return "likely" if is_person else "possible"


def _may_have_name(text: str, sequence: re.Match[str]) -> bool:
    """Return False for most sentence openings and headings, at a fraction of the cost of `_find_in_sequence`."""
    start, end = sequence.span()
    summary = _summarize_words(sequence[0][: MAX_SUMMARIZED_LENGTH + 1])
    if summary in ("excluded", "candidate"):
        return summary == "candidate"
    if summary == "common":
        return slice_before(text, start, 16).rstrip(" .,:*").lower().endswith(_CERTAIN_CUE_ENDINGS)
    return bool(_get_cue_type(text, start) or _email_after().match(text, end) or _self_reference().match(text, end))


@lru_cache(maxsize=4096)
def _summarize_words(sequence: str) -> Literal["excluded", "common", "needs_context", "candidate"]:
    """Return what a sequence of capitalized words is by itself. Only a title or "my name is" makes `common` a name."""
    if sequence.isalpha() and is_excluded_word(sequence.lower()):
        return "excluded"
    words = _word().findall(sequence)
    has_cue = any(word.lower() in _LAST_WORDS or is_first_name(fold_word(word)) for word in words[:-1])
    if has_cue or len(sequence) > MAX_SUMMARIZED_LENGTH:
        return "candidate"
    return "needs_context" if any(is_name_word(fold_word(word)) for word in words) else "common"


def _find_in_sequence(text: str, sequence: re.Match[str]) -> Iterator[SensitiveMatch]:
    """Find the names in a sequence of capitalized words, which can include a cue such as "Dear" or "Dr"."""
    words = _split_words(text, *sequence.span())
    index = 0
    while index < len(words):
        # The cue precedes any initials and particles.
        start = words[index - 1].end() + 1 if index else sequence.start()
        evidence = _get_evidence(text, start, sequence.end())
        matches = []
        if evidence != "none" or (index + 1 < len(words) and not _has_location_prefix(text, words[index])):
            matches = _select_name(words[index:], evidence)
        if matches and evidence == "none" and _is_product_prefix(text, words[index + len(matches) :]):
            return
        yield from matches
        index += len(matches) or 1


def _is_product_prefix(text: str, following_words: list[re.Match[str]]) -> bool:
    """Return whether a name is the start of a product name or a title, as in "Harry Potter Box Set"."""
    if not following_words or text.startswith(":", following_words[-1].end()):
        return False
    return not is_excluded_word(fold_word(following_words[0][0]))


def _has_location_prefix(text: str, word: re.Match[str]) -> bool:
    previous_word = _previous_word().search(slice_before(text, word.start(), 8))
    return previous_word is not None and previous_word[1].lower() in LOCATION_PREFIXES


def _get_evidence(text: str, start: int, end: int) -> Evidence:
    """Return what the surroundings of the capitalized words at `text[start:end]` prove."""
    cue_type = _get_cue_type(text, start)
    if cue_type in ("title", "naming"):
        return "certain"
    if _email_after().match(text, end):
        return "likely" if cue_type else "possible"
    if cue_type is None:
        return "first_name" if _self_reference().match(text, end) else "none"
    is_phrase = _end_of_phrase().match(text, end) or _self_reference().match(text, end)
    if cue_type == "greeting":
        return "likely" if is_phrase else "first_name"
    if cue_type == "signature":
        return "likely" if _end_of_line().match(text, end) else "none"
    if cue_type == "introduction":
        is_nationality = text.endswith(("ian", "ish", "ese", "can", "ean", "ist", "ic"), start, end)
        return "likely" if is_phrase and not is_nationality else "possible"
    if cue_type == "reference":
        return "possible" if is_phrase else "first_name"
    if cue_type == "vocative":
        return "first_name" if text.startswith((".", "!", "?"), end) else "none"
    if cue_type == "dash":
        return "first_name" if end >= len(text) - 2 else "none"
    return "possible"


def _select_name(words: list[re.Match[str]], evidence: Evidence) -> list[SensitiveMatch]:
    """Return the matches of the leading `words` that form a name, or an empty list."""
    folded = [fold_word(word[0]) for word in words[: MAX_NAME_WORDS + 1]]
    if not folded or is_excluded_word(folded[0]) or (evidence != "certain" and not is_name_word(folded[0])):
        return []
    count = 1
    while count < min(len(folded), MAX_NAME_WORDS) and _is_next_word(words[count][0], folded[count], evidence):
        count += 1
    is_name = _is_name(folded[:count], folded[count:], evidence)
    return [_build_match(word) for word in words[:count]] if is_name else []


def _is_next_word(spelling: str, folded: str, evidence: Evidence) -> bool:
    if is_excluded_word(folded):
        return False
    is_acronym = spelling.isupper() and len(spelling) < 5 and not is_last_name(folded)
    return (evidence == "certain" and spelling.istitle()) or (is_name_word(folded) and not is_acronym)


def _is_name(words: list[str], following_words: list[str], evidence: Evidence) -> bool:
    if evidence == "certain":
        return not is_product_word(words[0], after_title=True)
    extended_words = words + following_words[:1]
    if not NON_PERSON_SUFFIXES.isdisjoint(extended_words[1:]) or any(map(is_product_word, extended_words)):
        return False
    has_surname = len(words) > 1 and is_last_name(words[-1])
    if evidence == "none":
        return len(words) > 1 and is_first_name(words[0]) and (has_surname or not is_common_word(words[0]))
    if is_first_name(words[0]) or evidence == "first_name":
        return is_first_name(words[0])
    is_unlisted = (not following_words or is_last_name(words[0])) and not any(map(is_common_word, words))
    return has_surname or (is_unlisted and (len(words) > 1 or evidence == "likely" or is_last_name(words[0])))
