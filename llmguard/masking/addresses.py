"""Recognizers for postal addresses.

The house number, the street, the unit and the postcode are separate matches, so that an answer that gives only the
street, or abbreviates it, has the same surrogate as its source. The city, region and country are not masked.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmguard._utils.strings import compile_lazily
from llmguard.masking.fields import Field, compile_key_pattern
from llmguard.masking.matches import (
    KindLookup,
    SensitiveMatch,
    has_digit,
    iter_keyword_matches,
    iter_matches,
    slice_before,
)
from llmguard.masking.words import CAPITALS, LETTERS, fold_word
from llmguard.text.english import FUNCTION_WORDS, build_word_set
from llmguard.text.prefilters import Keywords, compile_prefilter

MAX_STREET_LENGTH = 64

_UNAMBIGUOUS_SUFFIXES = build_word_set("street st avenue ave road rd boulevard blvd")
_SUFFIXES = _UNAMBIGUOUS_SUFFIXES | build_word_set(
    """av lane ln drive dr court ct place pl terrace ter way circle cir parkway pkwy highway hwy square sq close
    crescent cres gardens grove mews row trail trl loop alley plaza wharf quay parade pike turnpike broadway marg
    nagar"""
)
# These are street suffixes only before a city or a postcode, or after a label.
_WEAK_SUFFIXES = build_word_set("hill park walk green view rise ridge run path point heights crossing gate end cove")
_DIRECTIONS = build_word_set("n s e w ne nw se sw north south east west northeast northwest southeast southwest")
_UNIT_WORDS = "apt|apartment|suite|ste|unit|flat|floor|room|whg|wohnung|piso|apto|appt|appartement"

_WORD = (
    rf"(?:(?:[NSEW]|St|Mt|Jr)\.|[{CAPITALS}](?:[{LETTERS}-]|'(?=[{LETTERS}]))*+"
    r"|[0-9]{1,3}(?:st|nd|rd|th|ST|ND|RD|TH)\b)"
)
_PARTICLE = r"(?:(?:de|la|las|los|del|du|des|le|da|do|dos|das|di|dei|della|delle|van|der|den|dem|of) |[dl]')"
_NAME = rf"{_PARTICLE}{{0,2}}{_WORD}(?: {_PARTICLE}{{0,2}}(?!(?i:{_UNIT_WORDS})\b){_WORD}){{0,4}}"
_NUMBER = r"[0-9]{1,5}(?:[A-Za-z]\b|[-/][0-9]{1,4})?+(?![0-9A-Za-z]|[.,:][0-9])"
_TRAILING_NUMBER = rf"(?:,? (?:n[º°o.]\.? ?|número |д\. ?|дом )?(?P<number>{_NUMBER}))?"

_numbered_street = compile_lazily(
    rf"(?P<number>[0-9](?<![\w.,$€£:/][0-9])[0-9]{{0,4}}(?:[A-Za-z]|[-/][0-9]{{1,4}})?)(?: bis| ter)?,? "
    rf"(?:(?P<french>(?i:rue|impasse|allée|chemin|quai|cours|avenue|boulevard|bd|place|route) {_NAME})"
    rf"|(?P<street>{_NAME}(?: (?:{'|'.join(sorted(_SUFFIXES))})\b)?)"
    rf"|(?P<lowercase>(?:[a-z]++ ){{1,3}}(?:{'|'.join(sorted(_SUFFIXES))})\b))"
)
_suffix = compile_lazily(rf" (?=[A-Z]|st|ave|r[od]|b[ol])(?i:{'|'.join(sorted(_SUFFIXES | _WEAK_SUFFIXES))})\b")
_name_before = compile_lazily(rf"(?<![\w']){_NAME}$")
_STREET_PREFIXES = build_word_set(
    """Calle calle C/ Avenida avenida Avda. Av. Carrer Carrera Paseo Plaza Camino Rua Praça Travessa Via Viale Piazza
    Corso Rue rue ul. Ul. ulica ул. улица проспект"""
)
_PREFIX_KEYWORDS = Keywords(f"{prefix} " for prefix in _STREET_PREFIXES)
_prefixed_street = compile_lazily(
    rf"(?<![\w.])(?P<street>(?:{'|'.join(map(re.escape, _STREET_PREFIXES))}) {_NAME}){_TRAILING_NUMBER}"
)
_COMPOUND_SUFFIXES = build_word_set(
    """straße Straße strasse Strasse str. Str. straat weg Weg platz Platz allee Allee gasse Gasse damm ufer laan gracht
    plein kade gatan vägen gade vej veien katu"""
)
_SUFFIX_KEYWORDS = Keywords(_COMPOUND_SUFFIXES)
_compound_suffix = compile_lazily(
    rf"(?P<suffix>{'|'.join(map(re.escape, _COMPOUND_SUFFIXES))})(?![{LETTERS}]){_TRAILING_NUMBER}"
)
_compound_start = compile_lazily(rf"(?<![\w-])[{CAPITALS}][{LETTERS}-]++(?:(?<=er) |(?<=e) )?$")
_number_before_postcode = compile_lazily(rf" (?P<number>{_NUMBER})(?:, |,?\n++)[0-9]{{5}} [{CAPITALS}][{LETTERS}]{{2}}")
_has_postcode = compile_prefilter(r"(?:, |\n)[0-9]{5} [^a-z0-9]")
_has_cjk_street_word = compile_prefilter("[号號弄市区町村郡로길]")
_cjk_anchor = compile_lazily(r"[0-9](?<![0-9][0-9])[0-9]{0,4} ?(?:[号號弄]|丁目|番地?|-[0-9])|[로길] ?[0-9]")
_cjk_street = compile_lazily(
    r"(?P<chinese>(?:(?![省市区區县縣在是到至于於址为往住])[\u4e00-\u9fff]){1,8}"
    r"(?:路|街|大道|巷|胡同)(?:[一-九0-9]段)?"
    r" ?[0-9]{1,5} ?[号號弄](?!线)(?:院?[0-9A-Z]{1,5}(?:号楼|单元|[号號楼樓栋幢座层室]))*)"
    r"|(?<=[市区町村郡])(?:(?![市区])[\u4e00-\u9fff\u30a0-\u30ffがの]){1,8}"
    r"(?:[0-9]{1,4}(?:丁目|番地?|-)){1,2}[0-9]{1,4}号?"
    r"|[\uac00-\ud7af]{2,8}(?<![으까])[로길] ?[0-9]{1,4}(?:번?길 ?[0-9]{1,4})?(?:-[0-9]{1,3})?"
    r"(?![0-9]|,[0-9]|[\uac00-\ud7af](?<![에입이]))"
)
_BOX_KEYWORDS = Keywords(("PO", "P.", "Post", "Apartado"))
_post_office_box = compile_lazily(r"(?:P\.? ?O\.? ?(?i:box)|Postfach|Postbus|Apartado) #?([0-9]{1,6})\b")
_UNIT = rf"(?:(?i:{_UNIT_WORDS})\b\.? ?#?|# ?)(?P<unit>[0-9]{{1,5}}-?[A-Za-z]?|[A-Z]-?[0-9]{{0,4}})\b"
_UNIT_KEYWORDS = Keywords(["#", *_UNIT_WORDS.split("|"), *_UNIT_WORDS.title().split("|")])
_unit = compile_lazily(rf"(?<!\w){_UNIT}")
_unit_after = compile_lazily(rf"\.?,?\s{{1,2}}{_UNIT}")
_unit_before = compile_lazily(rf"\b{_UNIT},?\s{{1,2}}$")

_BRITISH_POSTCODE = r"[A-PR-UWYZ][A-HK-Y]?[0-9][0-9A-Z]? [0-9][ABD-HJLNP-UW-Z]{2}"
_POSTCODE = (
    rf"(?P<postcode>{_BRITISH_POSTCODE}|[A-Z][0-9][A-Z] ?[0-9][A-Z][0-9]|[0-9]{{4}} ?[A-Z]{{2}}\b(?= [A-Z])"
    r"|[0-9]{5}-[0-9]{3,4}|[0-9]{3}-[0-9]{4}|[0-9]{2}-[0-9]{3}|[0-9]{3} [0-9]{2}(?= [A-Z])"
    r"|[0-9]{4,6})(?![0-9A-Za-z]|[.,/-][0-9])"
)
_postcode = compile_lazily(_POSTCODE)
_postcode_after = compile_lazily(
    rf"\.?(?:[,\s-]{{1,4}}(?:in )?(?:{_WORD}|de|upon|on)){{0,7}}?"
    rf"(?P<gap>[,\s-]{{1,4}}){_POSTCODE}(?P<city> [{CAPITALS}])?"
)
_british_inward_code = compile_lazily(r" [0-9][ABD-HJLNP-UW-Z]{2}\b")
_has_inward_code = compile_prefilter(" [0-9][A-Z]{2}")
_british_postcode = compile_lazily(rf"(?:[a-z,] |\n)(?P<postcode>{_BRITISH_POSTCODE})$")
_RESIDENCE_KEYWORDS = Keywords(("live", "living", "reside"))
_residence = compile_lazily(rf"\w++ on ({_NAME})")
_city_after = compile_lazily(rf"\.?, ?{_NAME},? (?:[A-Z]{{2,3}},? [0-9]{{4}}|{_BRITISH_POSTCODE})")
_POSTCODE_LABEL = (
    r"(?:\bzip(?: ?code)?|post(?:al)? ?code|pin ?code|\bplz|postleitzahl|code postal|código postal"
    r"|\bcep|邮编|郵便番号|〒|우편번호)"
)
_search_postcode_key = compile_key_pattern(rf"{_POSTCODE_LABEL}$")
_POSTCODE_KEYWORDS = Keywords(("zip", "Zip", "ZIP", "post", "Post", "PLZ", "CEP", "邮编", "郵便番号", "〒", "우편번호"))
_postcode_label = compile_lazily(rf"(?i:{_POSTCODE_LABEL})(?: is| ist|[是は:])? ?(?=[0-9A-Z])")
_search_address_key = compile_key_pattern(
    r"(?:(?<!mail )(?<!ip )(?<!mac )address(?: line)?|^line|\baddr|street(?: name)?|(?:ship|bill|deliver) to"
    r"|adresse|anschrift|stra(?:ß|ss)e|dirección|domicilio|indirizzo|endereço|\badres|адрес)$"
)
_street_field = compile_lazily(rf"(?P<street>{_NAME}){_TRAILING_NUMBER} ?(?:,|$)")
_search_house_number_key = compile_key_pattern(r"(?:(?:house|street|building) (?:number|no)|hausnummer|huisnummer)$")
_address_label = compile_lazily(
    r"(?i)(?:address(?: is| to)?:?|(?:lives?|living|resides?|residing) (?:at|on)"
    r"|(?:ship|deliver|move|sen[dt]|mail)\w* (?:\w+ )?to) $"
)
_product_or_institution = compile_lazily(
    r"(?i)\b(?:(?:hard|flash|google|usb|ssd|wheel|test|disk|thumb|state|food|shared|portable|external|[gt]b) drive"
    r"|(?:supreme|high|district|appeals|circuit|federal|tennis|food|crown|county|superior) court|wall street [a-z]"
    r"|(?:best|easy|milky|one|two) way|(?:first|second|third|1st|2nd|3rd) (?:place|row)"
    r"|^(?:then|and|or|to) |^(?:minute|hour|mile|km|lane|day|star)s? |(?:for|event|feedback) loop)"
)
_word = compile_lazily(r"[^ ]++")


class _Street(NamedTuple):
    start: int
    end: int
    number_span: tuple[int, int] | None
    is_address: bool  # False if the text is an address only if the street was recognized elsewhere.


def find_addresses(text: str, fields: Sequence[Field]) -> Iterator[SensitiveMatch]:
    address_fields = [field for field in fields if _search_address_key(field.key)]
    offsets = {field.start for field in address_fields}
    recognized_offsets = set()
    for street in (*_iter_numbered_streets(text, offsets), *_iter_foreign_streets(text)):
        if street.is_address:
            recognized_offsets |= {street.start, (street.number_span or (street.start,))[0]}
            yield from _build_matches(text, street)
    for field in address_fields:
        # A street in a field of its own, or one with an unknown suffix and a trailing house number.
        match = _street_field().match(text, field.start, field.end)
        is_street_key = "stre" in field.key or "stra" in field.key
        if match and field.start not in recognized_offsets and (match["number"] or is_street_key):
            yield from _build_matches(text, _Street(*match.span("street"), _get_number_span(match), True))
    for field in fields:
        if _search_postcode_key(field.key) and (postcode := _postcode().match(text, field.start)):
            yield _build_postcode(postcode)
        elif _search_house_number_key(field.key) and (number := re.compile(_NUMBER).match(text, field.start)):
            yield _build_number(text, "house", number.span())
    for label in iter_keyword_matches(_postcode_label(), text, _POSTCODE_KEYWORDS):
        if postcode := _postcode().match(text, label.end()):
            yield _build_postcode(postcode)
    for residence in iter_keyword_matches(_residence(), text, _RESIDENCE_KEYWORDS):
        if residence[1].lower().rpartition(" ")[2] in _SUFFIXES:
            yield from _build_matches(text, _Street(*residence.span(1), None, True))
    for inward_code in iter_matches(_british_inward_code(), text, _has_inward_code):
        postcode = _british_postcode().search(text, max(inward_code.start() - 6, 0), inward_code.end())
        if postcode and not re.search("(?i)[gt]b$|hz$", postcode[0]):
            yield _build_postcode(postcode)
    for box in iter_keyword_matches(_post_office_box(), text, _BOX_KEYWORDS):
        yield _build_number(text, "box", box.span(1))
        yield from _find_postcode_after(text, box.end())


def find_known_addresses(text: str, get_kind: KindLookup) -> Iterator[SensitiveMatch]:
    """Find other spellings of the streets and units that `get_kind` reports."""
    for street in (*_iter_numbered_streets(text, set()), *_iter_foreign_streets(text), *_iter_bare_streets(text)):
        if not street.is_address and get_kind(_get_street_value(text[street.start : street.end])):
            yield from _build_matches(text, street)
    for unit in iter_keyword_matches(_unit(), text, _UNIT_KEYWORDS):
        match = _build_number(text, "unit", unit.span("unit"))
        if get_kind(match.value):
            yield match


def _iter_numbered_streets(text: str, field_offsets: set[int]) -> Iterator[_Street]:
    """Yield, for each number that precedes words, every prefix of those words, longest first."""
    for match in iter_matches(_numbered_street(), text, has_digit):
        group = match.lastgroup or ""
        start, number_span = match.start(group), match.span("number")
        if group == "french":
            yield _Street(start, match.end(), number_span, True)
            continue
        words = list(_word().finditer(text, start, match.end()))
        has_label = match.start() in field_offsets or _address_label().search(slice_before(text, match.start(), 32))
        is_excluded = _product_or_institution().search(text[start : match.end() + 2])
        for count in range(len(words), 0, -1):
            names = [word[0].lower().rstrip(".") for word in words[:count]]
            end = words[count - 1].end()
            if names[-1] in _DIRECTIONS and count > 2:
                names.pop()
            has_suffix = names[-1] in _SUFFIXES and (len(names) > 1 or names == ["broadway"])
            if group == "lowercase":
                is_address = has_suffix and bool(has_label or names[-1] in _UNAMBIGUOUS_SUFFIXES)
                is_address = is_address and FUNCTION_WORDS.isdisjoint(names)
            elif words[count - 1][0].islower():
                is_address = names[-1] in _UNAMBIGUOUS_SUFFIXES or (has_suffix and bool(has_label))
            else:
                is_address = has_suffix or (
                    count == len(words) and _is_unsuffixed_street(text, match, names, field_offsets)
                )
            is_address = is_address and not is_excluded
            if is_address or group == "street":
                yield _Street(start, end, number_span, is_address)
            if is_address:
                break


def _is_unsuffixed_street(text: str, match: re.Match[str], names: list[str], field_offsets: set[int]) -> bool:
    if not _SUFFIXES.isdisjoint(names[1:]):
        return False  # The words after the suffix are the city.
    if match.start() in field_offsets or _city_after().match(text, match.end()):
        return True
    if names[-1] in _WEAK_SUFFIXES and any(_find_postcode_after(text, match.end())):
        return True
    label = _address_label().search(slice_before(text, match.start(), 32))
    return bool(label) and (names[-1] in _WEAK_SUFFIXES or not label[0].endswith("to "))  # type: ignore[index]


def _iter_bare_streets(text: str) -> Iterator[_Street]:
    """Yield, for each street suffix, every sequence of the capitalized words before it."""
    for suffix in iter_matches(_suffix(), text):
        preceding_text = slice_before(text, suffix.start(), MAX_STREET_LENGTH)
        is_capitalized = suffix[0][1].isupper() or suffix[0][1:] in _UNAMBIGUOUS_SUFFIXES
        if is_capitalized and (name := _name_before().search(preceding_text)):
            for word in _word().finditer(text, suffix.start() - len(name[0]), suffix.start()):
                yield _Street(word.start(), suffix.end(), None, False)


def _iter_foreign_streets(text: str) -> Iterator[_Street]:
    """Yield the streets whose house number follows the name, and those in Chinese, Japanese and Korean."""
    for match in iter_keyword_matches(_prefixed_street(), text, _PREFIX_KEYWORDS):
        yield _Street(*match.span("street"), _get_number_span(match), bool(match["number"]))
    for match in iter_keyword_matches(_compound_suffix(), text, _SUFFIX_KEYWORDS):
        name = _compound_start().search(slice_before(text, match.start(), MAX_STREET_LENGTH))
        if name and match[0][0].isupper() == name[0].endswith((" ", "-")):
            start = match.start() - len(name[0])
            yield _Street(start, match.end("suffix"), _get_number_span(match), bool(match["number"]))
    for match in iter_matches(_number_before_postcode(), text, _has_postcode):
        name = _name_before().search(slice_before(text, match.start(), MAX_STREET_LENGTH))
        if name and name[0].lower().rpartition(" ")[2] not in _UNIT_WORDS.split("|"):
            yield _Street(match.start() - len(name[0]), match.start(), match.span("number"), True)
    position = 0
    for anchor in iter_matches(_cjk_anchor(), text, _has_cjk_street_word) if not text.isascii() else ():
        start = max(anchor.start() - 12, position)
        if start <= anchor.start() and (street := _cjk_street().search(text, start, anchor.end() + 32)):
            position = street.end()
            yield _Street(*street.span(), None, True)


def _get_number_span(match: re.Match[str]) -> tuple[int, int] | None:
    return match.span("number") if match["number"] else None


def _build_matches(text: str, street: _Street) -> Iterator[SensitiveMatch]:
    yield SensitiveMatch(street.start, street.end, "ADDRESS", _get_street_value(text[street.start : street.end]))
    start, end = street.start, street.end
    if street.number_span:
        yield _build_number(text, "house", street.number_span)
        start, end = min(start, street.number_span[0]), max(end, street.number_span[1])
    if unit := _unit_before().search(text, max(start - 24, 0), start):
        yield _build_number(text, "unit", unit.span("unit"))
    if unit := _unit_after().match(text, end):
        yield _build_number(text, "unit", unit.span("unit"))
        end = unit.end()
    yield from _find_postcode_after(text, end)


def _find_postcode_after(text: str, offset: int) -> Iterator[SensitiveMatch]:
    match = _postcode_after().match(text, offset)
    if match is None:
        return
    # Four digits are usually a year, unless a city follows them or the abbreviation of a state precedes them.
    follows_state = text[match.start("gap") - 2 : match.start("gap")].isupper()
    if len(match["postcode"]) > 4 or follows_state or (match["city"] and match.start("gap") <= offset + 1):
        yield _build_postcode(match)


def _build_postcode(match: re.Match[str]) -> SensitiveMatch:
    code = re.sub(r"(?<=^\d{5})-\d{4}$|[ -]", "", match["postcode"])
    return SensitiveMatch(*match.span("postcode"), "POSTCODE", f"code:{code}")


def _build_number(text: str, part: str, span: tuple[int, int]) -> SensitiveMatch:
    return SensitiveMatch(*span, "ADDRESS", f"{part}:{text[span[0] : span[1]].lower()}")


def _get_street_value(street: str) -> str:
    """Return the canonical value of `street`, which has no direction or suffix because either can be omitted."""
    words = re.sub(r"丁目|番地?", "-", fold_word(street)).replace(".", "").removesuffix("号").split()
    if len(words) > 2 and words[-1] in _DIRECTIONS:
        words.pop()
    if len(words) > 1 and (words[-1] in _SUFFIXES or words[-1] in _WEAK_SUFFIXES):
        words.pop()
    if len(words) > 1 and (
        words[0] in _DIRECTIONS or words[0] in ("calle", "c/", "avenida", "avda", "av", "ul", "ulica")
    ):
        del words[0]
    return "street:" + "".join(words).replace("strasse", "str").replace("saint", "st")
