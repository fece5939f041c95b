"""Recognizers for the `pii` check: e-mail addresses, and card, IBAN, phone and US social security numbers."""

import re
from collections.abc import Iterator
from functools import cache

from llmguard._utils.strings import compile_lazily
from llmguard.masking.matches import KindLookup, SensitiveMatch, slice_before
from llmguard.masking.words import CJK_LETTERS
from llmguard.text.normalization import NormalizedText

# Issuer prefixes and lengths: Visa, Mastercard and Mir, Amex, Diners, JCB, then Discover, UnionPay and Maestro.
_card_number_format = compile_lazily(
    r"4(?:\d{12}|\d{15}|\d{18})|(?:5\d|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(?:\d\d)?|35\d{14,17}|6\d{15,18}"
)
_LUHN_DOUBLING = bytes.maketrans(b"0123456789", b"0246813579")

_COUNTRIES_BY_LENGTH = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN_LENGTHS = {country: length for length, names in _COUNTRIES_BY_LENGTH.items() for country in names.split()}
_LETTER_VALUES = {code: str(code - ord("A") + 10) for code in range(ord("A"), ord("Z") + 1)}
_iban_check_digits = compile_lazily(rb"00(?<=[a-z]{2}00)(?<![a-z0]{5})(?=(?:[ -]?[a-z0]){11})")
_iban_account_patterns = {
    length: compile_lazily(rb"(?:[ -]?[a-z0]){%d}(?![a-z0])" % (length - 4)) for length in _COUNTRIES_BY_LENGTH
}

MAX_LOCAL_PART_LENGTH = 64
MAX_COMMAND_LENGTH = 100

# Latin, Greek and Cyrillic only: in a script without spaces, the match would include the adjacent words.
_LETTER = "a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0370-\u04ff"
_reversed_local_part = compile_lazily(rf"[{_LETTER}0-9_+-](?:[{_LETTER}0-9_+-]|[.'](?=[{_LETTER}0-9]))*+")
_domain = compile_lazily(rf"(?:[{_LETTER}0-9][{_LETTER}0-9-]{{0,62}}+\.){{1,8}}([{_LETTER}]{{2,24}})")
_placeholder_address = compile_lazily(
    r"(?:your?[\w.-]*|user(?:name)?|name|e?-?mail|example|test|someone|recipient|sender|foo|first\w*[._]last\w*)"
    r"@(?:example|domain|e?mail|company|test|bar)\.|.*@your-?(?:company|domain|site|app)|git@|no-?reply@"
)
_url_userinfo = compile_lazily(r"://[^\s/?:\"]*+(?P<credential>:[^\s/\"]*+|(?<=\w{20}))?$")
_FILE_EXTENSIONS = frozenset(
    {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "json", "service", "tgz", "yaml"}
)
# The text before, and from the domain on, of a `user@host` that is not a mailbox.
_remote_login_prefix = compile_lazily(
    r"(?i)(?:\b(?:ssh(?:-copy-id|fs)?|scp|sftp|rsync|mosh|kinit|git (?:clone|remote))\b"
    r"(?:(?![.,] | -C | e?-?mail| contact| write)[^\n`])*"
    r"|message-id: ?<?|@)$"
)
_remote_login_suffix = compile_lazily(
    r"[\w.-]+?(?::[~/]|:[\w-]+/|:[0-9]{2,5}\b|\(|(?:\.(?:internal|local|lan|localdomain|svc)|gserviceaccount\.com"
    r"|amazonaws\.com)\b(?!\.\w))|(?:openssh\.com|libssh\.org)"
)
_system_account = compile_lazily(r"(?:root|ubuntu|ec2-user|centos|azureuser|pi|postgres|deploy|vagrant)@")

MIN_PHONE_DIGITS = 7
MAX_PHONE_DIGITS = 15

_TOLL_FREE_PREFIXES = ("800", "888", "877", "866", "855", "844", "833")
_digit_group = compile_lazily("[0-9]+")
_national_layout = compile_lazily(rb"0{2,5}\)?[ /-]{1,3}0{3,8}(?:[ -]0{2,4}){0,2}|00(?:[ .]00){4}")
_decimal = compile_lazily(rb"0++\.0++")

MAX_LABEL_DISTANCE = 40
MAX_CONTEXT_DISTANCE = 100

# These patterns match against `NormalizedText.shape`, in which every digit is 0.
_digit_run = compile_lazily(rb"0(?:[ ()./-]{0,3}+0){6,}+")
_number_layout = compile_lazily(
    rb"""(?<![a-z0])(?<!0\.)(?:
      (?P<international> (?:\+|\(\+)[ ]?0(?:[ ()./-]{0,3}+0){6,16} )
    | (?P<card> 0000(?P<gap>[ .-]|[ ]-[ ]|[ ]{2})(?: 0000(?P=gap)0000(?P=gap)0{1,4} | 0{6}(?P=gap)0{4,5} ) | 0{13,19} )
    | (?P<ssn> 000(?P<dash>[ .-])00(?P=dash)0000 )
    | (?P<american> (?:0[ .-]?)?\(000\)[ .-]?000[ .-]?0000 | (?:0[ .-])?000[ ./-]000[ .-]0000 )
    )(?![0]|[a-df-wyz]|e[^x]|-0|\.(?:00|0[a-z]))""",
    re.VERBOSE,
)
_date_or_address = compile_lazily(
    rb"(?:0000[./-]00?[./-]00?|00?[./-]00?[./-](?:00){1,2})(?![0./-])|0{1,3}(?:\.0{1,3}){3}$|0000 ?- ?0000$"
)
_label = compile_lazily(
    rb"""(?<![a-z<])(?:
      (?P<phone> (?:[a-z]{0,8}phone|tel|t\?l|tel[e?]fono?|mobile?|fax|whatsapp|msisdn)(?:s|number|no)? )
    | (?P<calling> call(?:ing)?|ring|dial|contact|cell|sms|(?:text|reach)[ ](?:us|me|him|her|them)|reached[ ](?:at|on) )
    | (?P<ssn> ssn|social[ _-]?security(?:number)?|socialsecuritynumber|tax[ _]?id )
    | (?P<card> (?:credit|debit)?card(?:number)?|visa|mastercard|amex )
    | (?P<other> (?:order|invoice|tracking|ticket|reference|ref|serial|sku|part|isbn|imei|ean|upc|case|confirmation
                 |transaction|booking|shipment|model|version|build|timestamp|item|product|policy|claim|po)
                 (?:s|id|number|no)? )
    )(?![a-z])""",
    re.VERBOSE,
)
# The text allowed between a label and its number, as in "order no. is" or "call her back on".
_label_connector = compile_lazily(
    rb"(?:(?!\n\n)[^a-z0]|(?<=:)\n+|(?:numbers?|num|no|nr|is|was|are|at|on|us|me|him|her|them|back|directly|file|est|ist|es)"
    rb"(?![a-z]))*+"
)
# Excludes prepositions, because the number in "ask about your order at 415-555-2671" is not an order number.
_strict_label_connector = compile_lazily(
    rb"(?:[^a-z0,.]|(?:num|no|nr)\b\.?|(?<=ref)\.|(?:numbers?|id|code|is|was)(?![a-z]))*+"
)
_non_ascii_label = compile_lazily(
    r"(?:(?P<phone>电话|電話|手机|手機|携帯|連絡先|問い?合わ?せ|联系(?:方式)?|聯[絡繫]|拨打|撥打|致电|传真|热线|熱線|전화|휴대폰|핸드폰|연락처"
    r"|[Тт]ел(?:ефон)?)"
    r"|(?P<other>订单|訂單|单号|编号|快递|注文|伝票|追跡|주문|송장)|(?P<card>卡号|卡號|カード番号|카드 ?번호))"
    rf"(?:[{CJK_LETTERS}]{{0,4}}|[\W]){{0,3}}$"
)
_cjk_letter = compile_lazily(f"[{CJK_LETTERS}]")
# Mobile numbers of China, Japan and Korea, which are often written without separators.
_east_asian_mobile = compile_lazily(r"1[3-9][0-9]{9}|0[789]0[0-9]{8}|010[0-9]{8}")
_unit_suffix = compile_lazily(
    rb" ?(?:%|(?:[mnk]?s|[mck]?m|[km]?g|[kmgt]i?b|[kmg]?hz|k?wh?|px|rpm|[rq]ps|ml|lbs?|ft|usd|eur|gbp"
    rb"|seconds|minutes|hours|days|bytes|units|items|points|tokens|users|requests|respectively)(?![a-z0]))"
)
_telephony_word = compile_lazily(
    rb"phone|call|\btel|mobile|cell|reach|contact|text|dial|\bring|number|fax|sms|whatsapp"
)
_series_word = compile_lazily(rb"(?:\b(?:were|are|values|scores|counts|sizes|totals|readings|dimensions)|[=\[|]):? ?$")
_url_path = compile_lazily(rb"(?:://|\bdoi|\b00\.0{4,5}/)[^\s\"?]*$")
_NON_DIGITS = bytes(set(range(256)) - set(b"0123456789"))


def _is_card_number(digits: str) -> bool:
    """Return whether `digits` has a known issuer prefix, the right length and a valid Luhn checksum."""
    if not _card_number_format().fullmatch(digits):
        return False
    ascii_digits = digits.encode()
    return (
        sum(ascii_digits[::-2]) + sum(ascii_digits[-2::-2].translate(_LUHN_DOUBLING)) - ord("0") * len(ascii_digits)
    ) % 10 == 0


def _find_ibans(normalized: NormalizedText) -> list[SensitiveMatch]:
    matches = []
    for check_digits in _iban_check_digits().finditer(normalized.shape):
        start = check_digits.start() - 2
        length = _IBAN_LENGTHS.get(normalized.text[start : start + 2].upper())
        if length and (account := _iban_account_patterns[length]().match(normalized.shape, check_digits.end())):
            iban = normalized.text[start : account.end()].upper().replace(" ", "").replace("-", "")
            if int((iban[4:] + iban[:4]).translate(_LETTER_VALUES)) % 97 == 1:
                matches.append(SensitiveMatch(start, account.end(), "IBAN", iban))
    return matches


def _is_toll_free(national: str) -> bool:
    return national.startswith(_TOLL_FREE_PREFIXES)


def _has_phone_shape(digits: str, shape: bytes) -> bool:
    """Return whether a number after a word such as "call" is a phone number rather than a count or timestamp."""
    if shape.isdigit():
        return 10 <= len(digits) <= 12 and not (len(digits) == 10 and digits[0] == "1")
    return len(digits) >= 9 or shape == b"000-0000"


def _match_international_phone(normalized: NormalizedText, start: int, end: int) -> SensitiveMatch | None:
    """Match the longest sequence of digit groups from `start` that has a valid length for its country code.

    The canonical value of a phone number has no country code or trunk prefix, because either can be omitted.
    """
    if _decimal().fullmatch(normalized.shape[start:end].lstrip(b"(+ ")) and not normalized.text.startswith(
        "+1.", start
    ):
        return None
    longest_match = None
    digits = ""
    for group in _digit_group().finditer(normalized.text, start, end):
        digits += group[0]
        if national := _strip_country_code(digits.lstrip("0")):
            longest_match = SensitiveMatch(
                start, group.end(), "PHONE", national, digits[0] == "1" and _is_toll_free(national)
            )
    return longest_match


def _match_national_phone(
    normalized: NormalizedText, start: int, end: int, digits: str, *, has_label: bool
) -> SensitiveMatch | None:
    """Match digits that have a phone label, or that have a trunk prefix and are grouped like a phone number."""
    shape = normalized.shape[start:end]
    if b")" in shape and normalized.shape.endswith(b"(", 0, start):
        start -= 1
    if digits.startswith("00"):
        return _match_international_phone(normalized, start, end) if has_label or b" " in shape else None
    if has_label:
        if not MIN_PHONE_DIGITS <= len(digits) <= MAX_PHONE_DIGITS or _decimal().fullmatch(shape):
            return None
        national = (len(digits) > 10 and digits[0] != "0" and _strip_country_code(digits)) or digits.lstrip("0")
        return SensitiveMatch(start, end, "PHONE", national, _is_toll_free(national))
    follows_punctuation = normalized.shape[max(start - 1, 0) : start] in (b".", b"-", b"#", b"_")
    if digits[0] == "0" and 10 <= len(digits) <= 12 and not follows_punctuation and _national_layout().fullmatch(shape):
        resembles_code = shape.strip(b"0") in (b"-", b"/")
        return SensitiveMatch(start, end, "PHONE", digits[1:], resembles_code or _is_toll_free(digits[1:]))
    return None


def _strip_country_code(digits: str) -> str | None:
    for code_length in (1, 2, 3):
        if len(digits) - code_length >= MIN_PHONE_DIGITS and (
            lengths := _get_national_lengths(int(digits[:code_length]))
        ):
            national = digits[code_length:]
            without_trunk_prefix = national.removeprefix("0")
            has_valid_length = len(without_trunk_prefix) in lengths or len(national) in lengths
            return without_trunk_prefix if has_valid_length and len(digits) <= MAX_PHONE_DIGITS else None
    return None


@cache
def _get_national_lengths(country_code: int) -> frozenset[int]:
    import phonenumbers

    region = phonenumbers.region_code_for_country_code(country_code)
    metadata = phonenumbers.PhoneMetadata.metadata_for_region(region)
    number_types = (metadata.fixed_line, metadata.mobile, metadata.toll_free, metadata.voip) if metadata else ()
    return frozenset(length for number_type in number_types if number_type for length in number_type.possible_length)


def _find_numbers(normalized: NormalizedText) -> list[SensitiveMatch]:
    """Find card numbers, IBANs, US social security numbers and phone numbers."""
    runs = list(_digit_run().finditer(normalized.shape))
    if not runs:
        return []
    matches = _find_ibans(normalized)
    iban_offsets = {offset for iban in matches for offset in range(iban.start, iban.end)}
    for run in runs:
        start, end = run.span()
        while start in iban_offsets:
            start += 1
        if start < end and (
            found := _find_by_layout(normalized, start, end) or _find_by_context(normalized, start, end)
        ):
            matches += _filter_by_surroundings(normalized, found)
    return matches


def _filter_by_surroundings(normalized: NormalizedText, matches: list[SensitiveMatch]) -> Iterator[SensitiveMatch]:
    """Drop measurements, and mark as uncertain the numbers in a URL path or a DOI, and in a series of values."""
    shape = normalized.shape
    for match in matches:
        preceding_shape = shape[max(match.start - MAX_CONTEXT_DISTANCE, 0) : match.start]
        if b"/" in preceding_shape and _url_path().search(preceding_shape):
            if b"." not in shape[match.start : match.end]:
                yield match._replace(is_uncertain=match.kind == "PHONE" or match.is_uncertain)
        elif shape[match.start : match.end].strip(b"0 ") or _get_preceding_label(normalized, match.start):
            yield match
        elif not _unit_suffix().match(shape, match.end):
            is_plain_triple = match.kind == "PHONE" and shape[match.start : match.end] == b"000 000 0000"
            context = shape[max(match.start - MAX_CONTEXT_DISTANCE, 0) : match.end + MAX_LABEL_DISTANCE]
            is_series = (is_plain_triple or _series_word().search(preceding_shape)) and match.kind != "CARD"
            yield match._replace(is_uncertain=True) if is_series and not _telephony_word().search(context) else match


def find_known_numbers(normalized: NormalizedText, get_kind: KindLookup) -> list[SensitiveMatch]:
    """Find digit sequences that `get_kind` reports, with or without a country code or trunk prefix."""
    matches = []
    for run in _digit_run().finditer(normalized.shape):
        digits = _extract_digits(normalized, *run.span())
        for value in (digits, digits.lstrip("0"), digits[1:], digits[2:]):
            if kind := get_kind(value):
                matches.append(SensitiveMatch(*run.span(), kind, value))
                break
    return matches


def _find_by_layout(normalized: NormalizedText, start: int, end: int) -> list[SensitiveMatch]:
    """Find the numbers in a digit sequence that are recognizable by their grouping alone."""
    matches = []
    position = max(start - 3, 0)
    while (match := _number_layout().search(normalized.shape, position, end + 3)) and match.start() < end:
        number = _validate_layout_match(normalized, match)
        if number:
            matches.append(number)
        position = number.end if number else match.start() + 1
    return matches


def _validate_layout_match(normalized: NormalizedText, match: re.Match[bytes]) -> SensitiveMatch | None:
    start, end = match.span()
    if match.lastgroup == "international":
        return _match_international_phone(normalized, start, end)
    digits = _extract_digits(normalized, start, end)
    if match.lastgroup == "card":
        if _is_card_number(digits):
            # One in ten barcodes or long ids passes the checksum, and few cards have those lengths.
            resembles_id = (
                match[0].isdigit() and not 14 <= len(digits) <= 16 and _get_preceding_label(normalized, start) != "card"
            )
            return SensitiveMatch(start, end, "CARD", digits, resembles_id or _is_identifier(normalized, start))
        extended_digits = digits + _extract_digits(normalized, end, end + 4)
        if normalized.shape[end : end + 5].rstrip(b' .,"\n') == b" 000" and _is_card_number(extended_digits):
            return SensitiveMatch(start, end + 4, "CARD", extended_digits)
    elif match.lastgroup == "ssn":
        if _is_ssn(digits):
            return SensitiveMatch(
                start, end, "SSN", digits, _is_identifier(normalized, start) or _is_in_table_row(normalized, start, end)
            )
    elif digits[:-10] in ("", "1") and (digits[-10] > "1" or b"(" in match[0]):
        is_uncertain = (
            _is_toll_free(digits[-10:]) or _is_identifier(normalized, start) or _is_in_table_row(normalized, start, end)
        )
        return SensitiveMatch(start, end, "PHONE", digits[-10:], is_uncertain)
    return None


def _find_by_context(normalized: NormalizedText, start: int, end: int) -> list[SensitiveMatch]:
    """Match a whole digit sequence that is recognizable by a preceding label or a trunk prefix."""
    shape = normalized.shape
    if end - start > 24 or _date_or_address().match(shape, start, end):
        return []
    follows_letter = shape[start - 1 : start].isalpha() and not shape.endswith((b"tel", b"fax"), 0, start)
    if follows_letter or shape[end : end + 1].isalpha():
        return []
    digits = _extract_digits(normalized, start, end)
    label = _get_preceding_label(normalized, start)
    if label == "ssn" and len(digits) == 9:
        return [SensitiveMatch(start, end, "SSN", digits)]
    if label == "card" and 13 <= len(digits) <= 19:
        return [SensitiveMatch(start, end, "CARD", digits, not _is_card_number(digits))]
    is_mobile = label in ("phone", None) and not normalized.text.isascii() and _east_asian_mobile().fullmatch(digits)
    if is_mobile and _cjk_letter().search(normalized.text, max(start - 4, 0), end + 4):
        return [SensitiveMatch(start, end, "PHONE", digits.lstrip("0"), is_uncertain=label is None)]
    if label == "calling" and not _has_phone_shape(digits, shape[start:end]):
        return []
    if label in ("phone", "calling", None) and (
        phone := _match_national_phone(normalized, start, end, digits, has_label=bool(label))
    ):
        return [phone]
    return []


def _extract_digits(normalized: NormalizedText, start: int, end: int) -> str:
    return normalized.text[start:end].encode("ascii", "ignore").translate(None, _NON_DIGITS).decode()


def _is_ssn(digits: str) -> bool:
    return digits[:3] not in ("000", "666") and digits[3:5] != "00" and digits[5:] != "0000"


def _get_preceding_label(normalized: NormalizedText, start: int) -> str | None:
    preceding_text = slice_before(normalized.text, start, 16)
    if not preceding_text.isascii() and (label := _non_ascii_label().search(preceding_text)):
        return label.lastgroup
    labels = list(_label().finditer(normalized.shape, max(start - MAX_LABEL_DISTANCE, 0), start))
    if not labels:
        return None
    kind = labels[-1].lastgroup
    connector = _strict_label_connector() if kind == "other" else _label_connector()
    return kind if connector.fullmatch(normalized.shape, labels[-1].end(), start) else None


def _is_identifier(normalized: NormalizedText, start: int) -> bool:
    """Return whether the number at `start` has a label such as "order", or is the suffix of a longer code."""
    before = normalized.shape[max(start - 2, 0) : start]
    label = _get_preceding_label(normalized, start)
    return label == "other" or (label is None and before[:1].isalnum() and before[1:] in (b"-", b"_", b"/"))


def _is_in_table_row(normalized: NormalizedText, start: int, end: int) -> bool:
    """Return whether the number is separated only by spaces and is adjacent to more numbers."""
    shape = normalized.shape
    return not shape[start:end].strip(b"0 ") and (shape.endswith(b"0 ", 0, start) or shape.startswith(b" 0", end))


def find_personal_data(normalized: NormalizedText) -> list[SensitiveMatch]:
    return find_emails(normalized) + _find_numbers(normalized)


def find_emails(normalized: NormalizedText) -> list[SensitiveMatch]:
    text = normalized.text
    matches = []
    separator_index = text.find("@")
    while separator_index >= 0:
        domain = _domain().match(text, separator_index + 1)
        if domain and domain[1].lower() not in _FILE_EXTENSIONS:
            preceding_text = text[max(separator_index - MAX_LOCAL_PART_LENGTH, 0) : separator_index]
            local_part = _reversed_local_part().match(preceding_text[::-1])
            userinfo = _url_userinfo().search(preceding_text) if "://" in preceding_text else None
            # Leading punctuation is Markdown emphasis or a list marker, not part of the address.
            if (
                local_part
                and not (userinfo and userinfo["credential"] is not None)
                and (length := len(local_part[0].rstrip("_+-")))
            ):
                address = text[separator_index - length : domain.end()].lower()
                match = SensitiveMatch(separator_index - length, domain.end(), "EMAIL", address)
                is_uncertain = userinfo or _placeholder_address().match(address) or _is_remote_login(text, match)
                matches.append(match._replace(is_uncertain=True) if is_uncertain else match)
        separator_index = text.find("@", separator_index + 1)
    return matches


def _is_remote_login(text: str, address: SensitiveMatch) -> bool:
    """Return whether `address` is an SSH destination, a service account or a similar `user@host`."""
    if _system_account().match(address.value):
        return True
    domain_start = text.index("@", address.start) + 1
    if _remote_login_suffix().match(text, domain_start, address.end + 40):
        return True
    return bool(_remote_login_prefix().search(slice_before(text, address.start, MAX_COMMAND_LENGTH)))
