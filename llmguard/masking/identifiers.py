"""Recognizers for passport and national id numbers, card security codes, PINs and IP addresses."""

import ipaddress
import re
from collections.abc import Iterator, Sequence

from llmguard._utils.strings import compile_lazily
from llmguard.masking.fields import LABEL_QUALIFIER, Field, compile_key_pattern
from llmguard.masking.matches import KindLookup, SensitiveKind, SensitiveMatch, has_digit, iter_matches, slice_before
from llmguard.text.prefilters import compile_prefilter

MAX_LABEL_DISTANCE = 64
MIN_ID_DIGITS = 5
MIN_ID_LENGTH = 6
MAX_ID_LENGTH = 20
MAX_ID_GROUPS = 7

_ID_LABEL = (
    r"(?:passport|(?:national|state|government|personal|citizen|resident|tax(?:payer)?|voter|emirates) ?id"
    r"(?:entity|entification)?"
    r"|national insurance|social (?:insurance|security)|identity (?:card|document|number)|\bid card"
    r"|driv(?:er'?s?|ing) licen[cs]e|licen[cs]e (?=n)|residence permit|medicare|medical record|bank account|tax file"
    r"|\b(?:ssn|nino|ni (?=n)|nhs|itin|tfn|mrn|aadhaa?r|pan (?=[cn])|cpf|dni|nif|curp|bsn|pesel|nric|hkid|cnic"
    r"|ppsn?|ahv)"
    r"|(?-i:\b(?:SIN|TIN|PAN|NIE|NIN|NIR|RUT|RG|DL|ID (?=[Nn]umber)))"
    r"|reisepass|pass(?=n[ru])|(?:personal)?ausweis|steuer[ -]?id|steueridentifikation|sozialversicherung|passeport"
    r"|sécurité sociale|carte d.identité|pasaporte|cédula|passaporte?o?|codice fiscale|paspoort|burgerservice"
    r"|person(?=nummer)"
    r"|паспорта?|снилс|\bинн|身份证|身份證|护照|護照|パスポート|旅券|マイナンバー|個人番号|免許証|주민등록|여권)"
    r"(?:[ -]?(?:card|document|s?nummer|numbers?|num|no|nr|n[°º]|id|号码?|號碼?|番号|번호)){0,2}"
)
_CVV_LABEL = (
    r"(?:\b(?:cv[vcn]2?|csc|ccv|(?<=amex )cid)(?: code| number)?|(?:security|card verification|card) (?:code|value)"
    r"|prüf(?:nummer|ziffer)|sicherheitscode|cryptogramme|code de sécurité|código de segur(?:idad|ança)"
    r"|codice di sicurezza|(?:digits|code) on the back|digit code|安全码|セキュリティコード|보안 ?코드)"
)
_PIN_LABEL = r"(?:\bpin(?: code| number)?(?<!\bpin code)|(?-i:PIN code)|\botp|one-time code)"
_LABELS = rf"(?:(?P<ID>{_ID_LABEL})|(?P<CVV>{_CVV_LABEL})|(?P<PASSWORD>{_PIN_LABEL}))"
_search_key = compile_key_pattern(rf"(?i)(?:{_LABELS}|(?P<key>^(?:sin|tin|nie|nin|id number)))$")
_label = compile_lazily(
    rf"(?i){_LABELS}{LABEL_QUALIFIER}(?: ?\([^()]{{1,24}}\))?"
    r"(?:[^\w.;]|(?<=n[or])\.|[是为為は은는]|\b(?:is|was|are|on|file|as|ist|lautet|est|es|é|è)\b)*$"
)
_has_label = compile_prefilter(f"(?i){_LABELS}")
_reversed_label_word = compile_lazily(r"(?:\)[^()]{1,24}\(|\W|\b(?:si|saw|era|no|elif|sa|tsi|tetual|tse|se)\b)*+(\w++)")
_search_label_keyword = compile_key_pattern(
    r"pas|id|num|^n[or]$|card|docu|insur|secur|licen|permit|medic|record|account|tax|ssn|^ni|nhs|tin$|tfn|mrn|aadh|^pan"
    r"|cpf|dni|curp|bsn|pesel|nric|cnic|pps|ahv|^sin$|rut|^rg|^dl|weis|steuer|sozial|fiscale|cv|csc|code|value|gramme"
    r"|segur|sicur|ziffer|back|pin|otp|[^\0-\x7f]"
)

# A sequence of groups of digits and capitals that contains a digit. Short groups of letters can precede the digits.
_digit = compile_lazily(r"[0-9][0-9A-Za-z]*+(?:[ ./-](?:[A-Z]{0,6}+[0-9][0-9A-Za-z]*+|[A-Z]{1,2}\b(?! ?[a-z']))){0,6}+")
_reversed_prefix = compile_lazily(r"[A-Za-z]{1,6}+(?![A-Za-z])|[ -][A-Z]{1,2}(?![A-Za-z])")
_group = compile_lazily(r"[0-9A-Za-z]++")
_date = compile_lazily(
    r"\d{4}[-/.]\d\d[-/.]\d\d\b(?![.-]\d)|\d\d?[-/.]\d\d?[-/.]\d{4}\b|(?:19|20)\d\d[-/ ](?:19|20)?\d\d$|\d+\.\d\d?$"
)
# Formats that need no label: UK national insurance, CPF, Chinese resident id, Korean resident registration,
# codice fiscale and CURP.
_distinctive_id = compile_lazily(
    r"[A-CEGHJ-TW-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]\b|\d{3}\.\d{3}\.\d{3}-\d\d\b"
    r"|[1-8]\d{5}(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d{4}[\dXx]\b|\d\d(?:0[1-9]|1[0-2])[0-3]\d-[1-4]\d{6}\b"
    r"|[A-Z]{6}\d\d[A-EHLMPRST]\d\d[A-Z]\d{3}[A-Z]\b|[A-Z]{4}\d{6}[HM][A-Z]{5}[A-Z\d]\d\b",
    re.ASCII,
)
_short_code = compile_lazily(r"[0-9]{3,8}(?![0-9A-Za-z%]|[.,:/-][0-9])")
_code_after_card = compile_lazily(
    r"(?:[0-9][ -]?){12,18}[0-9][ ,;|/]{1,3}(?:exp\w*:? )?\d\d?[/|]\d{2,4}[ ,;|/]{1,3}([0-9]{3,4})\b"
)
_amount_prefix = compile_lazily(r"(?:[$€£¥] ?|[0-9][.,:])$")

_ipv4 = compile_lazily(r"[0-9](?<![0-9A-Za-z_.][0-9])[0-9]{0,2}(?:\.[0-9]{1,3}){3}(?![0-9A-Za-z_]|\.[0-9])")
_has_dotted_digits = compile_prefilter(r"\.[0-9]{1,3}\.[0-9]")
_ipv6_colons = compile_lazily(r":[0-9A-Fa-f]{0,4}+:[0-9A-Fa-f:.]{0,40}+")
_reversed_hex_group = compile_lazily(r"[0-9A-Fa-f]{0,4}+(?![0-9A-Za-z_])")
_ip_context = compile_lazily(
    r"(?i)(?:(?<![a-z])(?:ip(?:v4|s)?|addr(?:ess)?|host|dns|gateway|ping|ssh|inet|client|proxy)(?![a-z])[^0-9\n]{0,24}|://|@)$"
)
_version_context = compile_lazily(
    r"(?i)(?:\b(?:version|ver|v|release|build|firmware|driver|patch|(?:up|down)(?:grad|dat)\w+|install\w*|section|clause"
    r"|chapter|paragraph|oid)s?\b[^0-9\n]{0,20}|version\W{1,4}|[a-z][/-]|[=<>~]=|§ ?)$"
)


def find_identifiers(text: str, fields: Sequence[Field]) -> Iterator[SensitiveMatch]:
    labels_by_offset = {field.start: label for field in fields if (label := _search_key(field.key))}
    for start, end in _iter_code_spans(text):
        if end - start < 3:
            continue
        if distinctive_id := _distinctive_id().match(text, start):
            yield SensitiveMatch(start, distinctive_id.end(), "ID", _remove_separators(distinctive_id[0]))
        elif code := _code_after_card().match(text, start):
            yield SensitiveMatch(*code.span(1), "CVV", f"code:{code[1]}")
        elif (label := labels_by_offset.get(start) or _search_label(text, start)) and (
            match := _match_labelled_code(text, start, end, label)
        ):
            yield match
    yield from (address for address in _iter_ip_addresses(text) if _is_host_address(text, address))


def find_known_identifiers(text: str, get_kind: KindLookup) -> Iterator[SensitiveMatch]:
    """Find other spellings of the id numbers, short codes, postcodes and IP addresses that `get_kind` reports."""
    for start, end in _iter_code_spans(text):
        if _amount_prefix().search(slice_before(text, start, 2)):
            continue
        groups = list(_group().finditer(text, start, end))
        for index, first_group in enumerate(groups):
            value = ""
            for group in groups[index : index + MAX_ID_GROUPS]:
                value += group[0].upper()
                if len(value) >= MIN_ID_LENGTH and get_kind(value) in ("ID", "IBAN"):
                    yield SensitiveMatch(first_group.start(), group.end(), "ID", value)
                elif 3 <= len(value) <= 8 and _is_whole_code(text, first_group.start(), group.end()):
                    is_contiguous = group is first_group or not value.isdigit() or len(value) > 6
                    if is_contiguous and (kind := get_kind(f"code:{value}")):
                        yield SensitiveMatch(first_group.start(), group.end(), kind, f"code:{value}")
    yield from (address for address in _iter_ip_addresses(text) if get_kind(address.value))


def _is_whole_code(text: str, start: int, end: int) -> bool:
    return not re.search(r"\w[./-]$", slice_before(text, start, 2)) and not re.match(r"%|[.,:/]\d", text[end : end + 2])


def _iter_code_spans(text: str) -> Iterator[tuple[int, int]]:
    for match in iter_matches(_digit(), text, has_digit):
        prefix = _reversed_prefix().match(slice_before(text, match.start(), 8)[::-1])
        has_prefix = prefix and prefix[0][::-1].strip() not in ("ID", "NO", "NI", "DL", "RG", "A", "I")
        yield match.start() - (prefix.end() if prefix and has_prefix else 0), match.end()


def _search_label(text: str, start: int) -> re.Match[str] | None:
    preceding_text = slice_before(text, start, MAX_LABEL_DISTANCE)
    if not _has_label(preceding_text):
        return None
    # The label is the last word that is not a connector, so most numbers are rejected by a cached lookup of that word.
    last_word = _reversed_label_word().match(preceding_text[::-1].lower())
    may_have_label = last_word and _search_label_keyword(last_word[1][::-1])
    return _label().search(preceding_text) if may_have_label or preceding_text.endswith(" is ") else None


def _match_labelled_code(text: str, start: int, end: int, label: re.Match[str]) -> SensitiveMatch | None:
    if label["CVV"] or label["PASSWORD"]:
        kind: SensitiveKind = "CVV" if label["CVV"] else "PASSWORD"
        code = _short_code().match(text, start)
        if code and (kind == "CVV" or len(code[0]) >= 4):
            return SensitiveMatch(*code.span(), kind, f"code:{code[0]}")
        return None
    value = _remove_separators(text[start:end])
    while len(value) > MAX_ID_LENGTH and " " in text[start:end]:
        end = text.rindex(" ", start, end)
        value = _remove_separators(text[start:end])
    digit_count = sum(map(str.isdigit, value))
    has_id_length = MIN_ID_LENGTH <= len(value) <= MAX_ID_LENGTH and digit_count >= MIN_ID_DIGITS - (len(value) > 8) * 2
    if not has_id_length or _date().match(text[start:end]) or _amount_prefix().search(slice_before(text, start, 2)):
        return None
    return SensitiveMatch(start, end, "ID", value)


def _remove_separators(code: str) -> str:
    return "".join(_group().findall(code)).upper()


def _iter_ip_addresses(text: str) -> Iterator[SensitiveMatch]:
    spans = [match.span() for match in iter_matches(_ipv4(), text, _has_dotted_digits)]
    for colons in iter_matches(_ipv6_colons(), text):
        first_group = _reversed_hex_group().match(slice_before(text, colons.start(), 5)[::-1])
        if first_group and (len(first_group[0]) == 4 or colons[0].startswith("::ffff:")):
            spans.append(
                (colons.start() - first_group.end(), colons.start() + len(re.sub(r"\.$|(?<!:):$", "", colons[0])))
            )
    for start, end in spans:
        try:
            address = ipaddress.ip_address(text[start:end])
        except ValueError:
            continue
        if not (address.is_loopback or address.is_unspecified or address.is_multicast or str(address)[:4] == "255."):
            yield SensitiveMatch(start, end, "IP", str(address))


def _is_host_address(text: str, address: SensitiveMatch) -> bool:
    """Return False for a version number, a section number or a network prefix that has the form of an address."""
    if ":" in address.value:
        return any(map(str.isdigit, address.value)) and (address.value.count(":") > 2 or address.value[0] in "2f")
    preceding_text = slice_before(text, address.start, 40)
    octets = [int(octet) for octet in address.value.split(".")]
    if octets[3] == 0:
        return False
    if _ip_context().search(preceding_text) or octets[:2] == [192, 168]:
        return True
    if _version_context().search(preceding_text):
        return octets[0] > 150 or min(octets) > 30
    follows_product_name = re.search(r"\w [A-Z][\w+#]* $", preceding_text)
    if octets[0] > 10 and preceding_text.endswith((" from ", " at ", " to ", " by ")):
        return True
    return octets[0] > 30 or (not follows_product_name and (octets[0] == 10 or max(octets[1:3]) > 30))
