"""Recognizers for API keys, tokens, private keys and passwords."""

import json
import re
import string
from collections.abc import Iterable, Iterator
from functools import lru_cache

from llmguard._utils.strings import compile_lazily
from llmguard.masking.matches import KindLookup, SensitiveMatch, iter_keyword_matches, iter_matches, slice_before
from llmguard.masking.secret_labels import find_labelled_credentials
from llmguard.masking.secret_values import (
    has_password_characters,
    is_identifier,
    is_placeholder,
    is_placeholder_key,
    is_random_token,
)
from llmguard.masking.words import CJK_LETTERS
from llmguard.text.normalization import NormalizedText
from llmguard.text.prefilters import Keywords, compile_prefilter

MIN_TOKEN_LENGTH = 20
MAX_PREFIX_LENGTH = 40
MAX_COMMAND_LENGTH = 400
MAX_DELIMITERS = 8  # The maximum number of delimiters in a word at which an unlabelled secret can start or end.

_TOKEN_CHARACTERS = (string.ascii_lowercase + "0_-+/~").encode()
_TOKEN_MASK_TABLE = bytes(ord("x") if code in _TOKEN_CHARACTERS else ord(" ") for code in range(256))
_LONG_TOKEN = b"x" * MIN_TOKEN_LENGTH

_vendor_key = compile_lazily(
    r"""(?<![A-Za-z0-9])(?:
      (?:sk|gsk|csk|xai|pplx|nvapi|gl(?:pat|rt|dt|ptt|ft|cbt|oas)|pypi|xox[abeoprs]|xapp|sq0(?:atp|csp)|tvly|tskey|pul
        |PMAK|NRAK|xkeysib|xsmtpsib|pcsk|figd|fo1|shippo|duffel)[-_][\w-]{16,}+
    | (?:rk_live|rk_test|whsec|gh[opsur]|github_pat|hf|npm|r8|do[opr]_v1|shp(?:at|ss|ca|pa)|lsv2|glsa|glc|sbp|sb_secret
        |dckr_pat|lin_api|ntn|rubygems|sntry[su]|pscale_(?:tkn|pw|oauth)|pnu|rnd|nfp|ops|api_org|jina)_[\w-]{16,}+={0,2}
    | (?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}(?![A-Za-z0-9]) | LTAI[A-Za-z0-9]{16,20}(?![A-Za-z0-9])
    | AIza[\w-]{30,}+ | GOCSPX-[\w-]{20,}+ | ya29\.[\w.-]{20,}(?<!\.) | 1//0[\w-]{40,}+
    | (?:dapi|SK|key-)[0-9a-f]{32}(?![A-Za-z0-9]) | [0-9a-f]{32}-us[0-9]{1,2}\b | secret_[A-Za-z0-9]{43}\b
    | SG\.[\w-]{20,24}+\.[\w-]{20,}+ | (?:hv[sbr]|dp\.(?:pt|st|sa|ct)|[A-Za-z0-9]{14}\.atlasv1)\.[\w-]{24,}+
    | (?:ATATT3|AKCp|EAA[ACM]|AGE-SECRET-KEY-1)[\w=-]{40,}+ | dt0c01\.\w{24}\.\w{64} | sk\.eyJ[\w-]{20,}+\.[\w-]{20,}+
    | [\w~.]{3}[78]Q~[\w~.-]{31,34} | (?:bot)?[0-9]{8,10}:AA[\w-]{32,34} | [MNO][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,40}
    | (?<![_-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*+
    | (?<=/services/)T[A-Z0-9]{8,12}/B[A-Z0-9]{8,12}/\w{20,}+ | (?<=/api/webhooks/)[0-9]{17,20}/[\w-]{40,}+
    )""",
    re.VERBOSE | re.ASCII,
)
_token_end = compile_lazily(rb"[a-z0_+/~-]*+(?:[.:][a-z0_+/~-]++)*+=?=?")
_private_key = compile_lazily(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"((?:[\s\\]++(?:Proc-Type|DEK-Info|Version|Comment):[ \w,.-]++|[\s\\]*+[A-Za-z0-9+/=]{16,}+)++)"
    r"(?:[\s\\A-Za-z0-9+/=]{0,80}+-----END [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----)?"
)
_url_password = compile_lazily(r"""://[^\s:/@"'\\]{0,64}+(?:@[\w.-]{1,64}+)?:([^\s/"'\\<>]{3,128})@""")
_url_token = compile_lazily(r"://([A-Za-z0-9_-]{20,256}+)(?::(?:x-oauth-basic)?)?@")
_COMMAND_VALUE = r"""(?:'([^'"\\\n]{3,128})'|[ ]?"([^\s"\\,:}\]][^"\\\n]{1,127}[^\s"\\])[ ]?"|([^\s'"`\\<]{3,128}+))"""
# Options whose value is a password only in certain commands: their prefixes, their pattern, and the commands.
_PASSWORD_OPTIONS = (
    (
        Keywords(("-u", "-a", "-U", "--user", "--proxy-user", "--auth")),
        compile_lazily(
            r"""(?<=\s)(?:-[uUa] ?|--(?:proxy-)?user[ =]|--auth[ =]) ?["']?[^\s:"']{0,64}:([^\s'"`\\<]{3,128}+)"""
        ),
        compile_lazily(r"\b(?:curl|https?|xh) "),
    ),
    (
        Keywords(("-p",)),
        compile_lazily(rf"(?<=\s)-p(?!\s){_COMMAND_VALUE}"),
        compile_lazily(r"\b(?:mysql|mariadb|7z)\w* "),
    ),
    (
        Keywords(("-p",)),
        compile_lazily(rf"(?<=\s)-p (?![0-9]{{2,5}}\b){_COMMAND_VALUE}"),
        compile_lazily(r"\b(?:sshpass|login|mongo\w*|cqlsh|cypher-shell) "),
    ),
    (
        Keywords(("-P",)),
        compile_lazily(rf"(?<=\s)-P (?![0-9]{{2,5}}\b){_COMMAND_VALUE}"),
        compile_lazily(r"\b(?:sqlcmd|zip|mosquitto_.ub) "),
    ),
    (
        Keywords(("-a", "-w")),
        compile_lazily(rf"(?<=\s)-[aw] {_COMMAND_VALUE}"),
        compile_lazily(r"\b(?:redis-cli|ldap[a-z]+) "),
    ),
)
_short_option = compile_lazily(r"-(?<=\s-)[-A-Za-z]")
_basic_auth = compile_lazily(
    r"""uth(?<=[Aa]uth)[ ]?=?[ ]?\([ ]?["'][^"'\n]{1,64}["'],[ ]{0,2}["']([^\s"'\\]{4,128})[ ]?["']\)"""
)
_LOGIN_KEYWORDS = Keywords(("ogin", "redentials", "reds"))
_login_pair = compile_lazily(
    r"""(?:ogin|redentials|reds)(?:\*\*)?(?::|[ ]are:?|[ ]is:?)[*` ]{1,4}[\w.@-]{1,64}(?:[ ]/[ ]|[:/])"""
    r"""([^\s/'"`\\<]{6,128}+)(?![/\w])"""
)
_POSITIONAL_KEYWORDS = Keywords((".login(", " pass:", " -U "))
_positional_password = compile_lazily(
    r"""(?:\.login\( ?["'][^"'\n]{1,64}["'], {0,2}["']|(?:(?<=passin)|(?<=passout)) pass:| -U [\w.\\/]{1,64}%)"""
    r"""([^\s"'`\\<]{4,128}+)"""
)
_TRAILING_LABEL_KEYWORDS = Keywords(f" {verb} {word} " for verb in ("as", "is") for word in ("your", "the", "my"))
_trailing_label = compile_lazily(r" (?:as|is) (?:your|the|my) (?:\w+ )?password")
_preceding_word = compile_lazily(r"""(?:^|(?<=\s))[*'`]{0,2}([^\s"'`*\\<>]{6,64})[*'`]{0,2}$""")
_cookie_header = compile_lazily(
    r"""(?i:cookies?[ ]?["']?[ ]?[:=]|--cookie|(?<=\s)-b(?= +["']))[ ]{0,2}["']?(?=[\w.-]++=)"""
)
_cookie = compile_lazily(r"""([\w.-]{1,64}+)=([^\s;,"'`\\<]{0,4096}+)(?:; ?)?""")
_session_cookie_name = compile_lazily(r"(?i)sess|sid|auth|token|jwt|login|remember|csrf|xsrf")
# Every match of `_find_by_syntax` has one of these in its shape.
_has_credential_syntax = compile_prefilter(r"-----b|://|uth ?=? ?\(|ogin|redentials|reds| pass[:w]| -[ub] |cookie")
_word = compile_lazily(rf"[^\s\"`\\<\u3001\u3002{CJK_LETTERS}]{{4,512}}")
_delimiter = compile_lazily(r"[^\w\s]")


def find_credentials(normalized: NormalizedText) -> list[SensitiveMatch]:
    """Find values that have the format of a credential, or that follow a label such as "api key"."""
    shape, text = normalized.shape, normalized.text
    matches = []
    token_mask = shape.translate(_TOKEN_MASK_TABLE)
    start = token_mask.find(_LONG_TOKEN)
    while start >= 0:
        end = _token_end().match(shape, start).end()  # type: ignore[union-attr]
        # A short prefix that ends in a dot or a colon, such as "SG.", precedes the long token.
        for key in _vendor_key().finditer(text, max(start - MAX_PREFIX_LENGTH, 0), end):
            if not is_identifier(key[0]):
                matches.append(SensitiveMatch(*key.span(), "SECRET", key[0], is_placeholder_key(key[0])))
        start = token_mask.find(_LONG_TOKEN, end)
    if _has_credential_syntax(shape):
        matches += _find_by_syntax(text, shape)
    if "-" in text and _short_option().search(text):
        matches += _to_passwords(_iter_password_options(text))
    return matches + find_labelled_credentials(normalized)


def _find_by_syntax(text: str, shape: bytes) -> list[SensitiveMatch]:
    """Find the credentials in PEM blocks, URLs, commands, calls and cookies."""
    matches = []
    if "-" in text and b"-----b" in shape:
        for key in _private_key().finditer(text):
            matches.append(SensitiveMatch(*key.span(), "SECRET", "".join(key[1].replace("\\", "").split())))
    if "@" in text:
        matches += _to_passwords(_url_password().finditer(text))
        tokens = (match for match in _url_token().finditer(text) if is_random_token(match[1]))
        matches += (SensitiveMatch(*token.span(1), "SECRET", token[1]) for token in tokens)
    if "(" in text and b"auth" in shape:
        matches += _to_passwords(_basic_auth().finditer(text))
    if ":" in text or "/" in text:
        pairs = iter_keyword_matches(_login_pair(), text, _LOGIN_KEYWORDS)
        matches += _to_passwords(pair for pair in pairs if has_password_characters(pair[1]))
    if "(" in text or ":" in text or "%" in text:
        matches += _to_passwords(iter_keyword_matches(_positional_password(), text, _POSITIONAL_KEYWORDS))
    if " password" in text:
        matches += _to_passwords(_iter_passwords_before_label(text))
    if "=" in text and (b"cookie" in shape or b" -b " in shape):
        matches += _iter_cookies(text)
    return matches


def find_known_secrets(normalized: NormalizedText, secrets: Iterable[str]) -> list[SensitiveMatch]:
    """Find every occurrence of `secrets`, either verbatim or JSON-escaped."""
    matches = []
    for secret in secrets:
        for spelling in _get_spellings(secret):
            start = normalized.text.find(spelling)
            while start >= 0:
                matches.append(SensitiveMatch(start, start + len(spelling), "SECRET", secret))
                start = normalized.text.find(spelling, start + len(spelling))
    return matches


@lru_cache(maxsize=1024)
def _get_spellings(secret: str) -> frozenset[str]:
    trimmed = secret.strip()
    return frozenset(NormalizedText(text).text for text in (trimmed, json.dumps(trimmed)[1:-1])) - {""}


def find_unlabelled_secrets(normalized: NormalizedText, get_kind: KindLookup) -> Iterator[SensitiveMatch]:
    """Find the words, and the parts of words between punctuation, that `get_kind` reports as credentials."""
    for word in iter_matches(_word(), normalized.text):
        delimiters = [delimiter.start() for delimiter in _delimiter().finditer(word[0])]
        starts = [0, *(offset + 1 for offset in delimiters[:MAX_DELIMITERS])]
        for start in starts:
            for end in (len(word[0]), *delimiters[-MAX_DELIMITERS:]):
                value = word[0][start:end]
                if len(value) >= 4 and (kind := get_kind(value)) in ("SECRET", "PASSWORD"):
                    yield SensitiveMatch(word.start() + start, word.start() + end, kind, value)


def _to_passwords(matches: Iterable[re.Match[str]]) -> Iterator[SensitiveMatch]:
    """Convert regular expression matches whose last group is a password, skipping placeholders."""
    for match in matches:
        group = match.lastindex or 0
        value = match[group].rstrip(".,)]}")
        if value and not is_placeholder(value):
            yield SensitiveMatch(match.start(group), match.start(group) + len(value), "PASSWORD", value)


def _iter_password_options(text: str) -> Iterator[re.Match[str]]:
    for prefixes, option_pattern, command_pattern in _PASSWORD_OPTIONS:
        for option in iter_keyword_matches(option_pattern(), text, prefixes):
            command = slice_before(text, option.start(), MAX_COMMAND_LENGTH).replace("\\\n", " ")
            if command_pattern().search(re.split(r"\n(?!\s)|&&|\|", command)[-1]):
                yield option


def _iter_passwords_before_label(text: str) -> Iterator[re.Match[str]]:
    """Yield the values in phrases such as "use Saffron!77 as your password"."""
    for label in iter_keyword_matches(_trailing_label(), text, _TRAILING_LABEL_KEYWORDS):
        word = _preceding_word().search(text, max(label.start() - 68, 0), label.start())
        if word and has_password_characters(word[1]):
            yield word


def _iter_cookies(text: str) -> Iterator[SensitiveMatch]:
    """Yield the values of a `Cookie` or `Set-Cookie` header, apart from preferences such as `theme=dark`."""
    position = 0
    while header := _cookie_header().search(text, position):
        position = header.end()
        while cookie := _cookie().match(text, position):
            name, value = cookie[1], cookie[2].rstrip(".)")
            is_session = len(value) >= 6 and _session_cookie_name().search(name)
            if (is_session or (len(value) >= 16 and is_random_token(value))) and not is_placeholder(value):
                yield SensitiveMatch(cookie.start(2), cookie.start(2) + len(value), "SECRET", value)
            position = cookie.end()
