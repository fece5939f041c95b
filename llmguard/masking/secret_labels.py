"""Recognizes a credential by its label, in configuration, code, commands, URLs and prose."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from llmguard._utils.strings import compile_lazily
from llmguard.masking import secret_values
from llmguard.masking.matches import SensitiveMatch, iter_matches, slice_before
from llmguard.masking.words import CJK_LETTERS, is_common_word, split_key
from llmguard.text.english import build_word_set
from llmguard.text.normalization import NormalizedText
from llmguard.text.prefilters import Keywords

MAX_LABEL_LENGTH = 48
MAX_VALUE_LENGTH = 4096
MAX_READS_PER_CHARACTER = 2
MIN_PASSWORD_LENGTH = 4
MIN_PROSE_PASSWORD_LENGTH = 6
MIN_LABELLED_KEY_LENGTH = 8
MIN_AMBIGUOUS_KEY_LENGTH = 16

# `token` and `ambiguous` labels also have other meanings, so their values must look generated.
LabelType = Literal["password", "key", "token", "ambiguous"]
# `literal`: the syntax allows only a literal value. `assignment`: it also allows a variable or a word.
Syntax = Literal["literal", "assignment", "prose", "adjacent"]

# Every label contains one of these. Those that prose often has are apart, so that they cause no search for the others.
_KEYWORDS = [
    Keywords(b"pass key auth cred".split()),
    Keywords(b"secret token signature session identified".split()),
    Keywords(b"pw bearer kennwort wachtwoord senha contrase clave parol salasana psk appid".split()),
]
_PARAMETER_KEYWORDS = Keywords(b"sig sid".split())  # These are common inside words, and are labels only before "=".
_ACCENTED_KEYWORDS = Keywords(b"has?o ?ifre ?senord schl?ssel cl? kh?u".split())  # As in `NormalizedText.shape`.
_non_latin_keyword = compile_lazily(
    "密码|密碼|口令|密钥|密鑰|秘钥|令牌|パスワード|暗証番号|トークン|キー|비밀번호|암호|토큰"
    "|ароль|АРОЛЬ|окен|люч|पासवर्ड|المرور|סיסמה"
)

_PASSWORD_LABEL = (
    r"(?:pass ?(?:word|wd|wort|phrase|code)|pwd|pword|kennwort|wachtwoord|contrase[nñ]a|mot de passe|salasana|passord"
    r"|lösenord|hasło|şifre(?:niz)?|пароль|mật khẩu"
    r"|密码|密碼|口令|パスワード|暗証番号|비밀번호|암호|पासवर्ड|المرور|סיסמה"
    r"|\b(?:senha|parola|clave(?: de acceso)?|pw)"
    r"|(?:db|database|sql|pg|postgres|redis|mongo|smtp|mail|s?ftp|ssh|ldap|proxy|user|admin|root|auth|login|key|store"
    r"|require|wifi|vpn|master|account|app|api|mq|bind) ?pass)"
)
_KEY_LABEL = (
    r"(?:(?:api|access|secret|private|priv|account|subscription|auth|signing|encryption|master|licen[cs]e|app"
    r"|application|client|consumer|service|role|admin|shared|deploy|session|hmac|aes|jwt|functions|webhook|write"
    r"|security|storage|crypto) ?(?:key(?: base| data)?|schlüssel)"
    r"|(?:api|access|auth|refresh|session|bot|bearer|secret|private|personal|security|csrf|xsrf|admin|app) ?token"
    r"|[a-z] ?secret|密钥|密鑰|秘钥|令牌|api ?キー|(?:api|секретный) ключ|cl(?:é|ave) (?:de |de la |d )?api"
    r"|(?:j|php|net )sess(?:ion)? ?id|connect sid|\bpsk)"
)
_TOKEN_LABEL = r"(?:token|secret|credentials?|\bcreds|auth|authorization|bearer|トークン|토큰|токен)"
_LABEL_SUFFIX = r"(?: (?:value|string|hash|plain|confirm(?:ation)?|prod(?:uction)?|dev|test|staging|live|old|new|b|v))?"
_label_type = compile_lazily(
    rf"(?:(?P<password>{_PASSWORD_LABEL})|(?P<key>{_KEY_LABEL})|(?P<token>{_TOKEN_LABEL})"
    rf"|(?P<ambiguous>key|\bpass|\bsig|signature|\bsid|\bappid|session(?: ?id)?|ключ)){_LABEL_SUFFIX}$"
)
# The words before "key" or "token" in labels whose values are not credentials.
_PUBLIC_QUALIFIERS = build_word_set(
    """public pub publishable site primary foreign sort partition range hash cache idempotency object s row routing
    issue project unique dedup group lookup translation map file storage host gpg page next continuation cursor sync
    pagination eos bos pad unk sep cls mask stop start end first last max request"""
)

# The text after a keyword that rules out a label, as in "passage", "author" and "key points are".
_ordinary_continuation = compile_lazily(
    rb"(?:age|enger|e[ds]|ing|ive|ion|or(?!d|iz)|entic|it|board|iz|ar|ly)"
    rb"|[a-z]*+(?:[.,] |[ ](?!(?:is|was|has|will|for|of|to|on|ist|est?|del?|d[uoa]|er|by|with|pour|para"
    rb"|lautet|value|api) |tempor|provis|actu|att?ua|ini[ctz]i)"
    rb"[a-z]{1,15}+[ ,.](?![\"'=]))"
)
_label_start = compile_lazily(r"[\w.-]*+")  # Matched against reversed text.
_LABEL_END = r"(?:[0-9A-Za-zñ]{0,12}+(?:[_-](?i:[a-z0-9]{1,12}))?(?:[ ]de[ ](?:acceso|la[ ]API|API)|[ ]API)?)"
_ADJECTIVE = r"(?:[ ](?:tempor|provis|actu|att?ua|ini[ctz]i)\w{1,6})?"  # In Romance languages it follows the noun.
_PREPOSITION = r"(?:for|of|für|pour|para|del?|d[uoa]|от|для)"
_CLOSING = r"""(?:[ ]?["'`])?[\])*]{0,2}"""
_separator = compile_lazily(
    _LABEL_END
    + rf"""(?:
      (?P<element> (?:[ ][\w:]{{1,20}}=[ ]?"[^"<>]{{0,80}}"){{0,3}}>\s{{0,24}}(?:<!\[CDATA\[)?
        (?=[^<>]{{1,2048}}(?:</|\]\]>))
        | {_CLOSING},?\s{{1,24}}["']?[Vv]alue[ ]?["']?[ ]?[:=][ ]{{0,2}} | </(?:key|name)>\s{{0,24}}<(?:string|value)> )
    | (?P<argument> (?:[ ]?["'],[ ]{{0,2}}|\([ ]?)(?=["'][^"'\n]{{1,256}}["'][ ]?\)) )
    | (?P<assignment> {_ADJECTIVE}
        (?:[ ]{_PREPOSITION}[ ][\w@. -]{{1,32}}?|[ ]\([\w -]{{1,24}}\))?{_CLOSING}[ \t]{{0,24}}
        (?::[ ]?(?:str|[Ss]tring|&str|SecretStr)[ ]?=|:=|=>|->[ ]|<-|[!=]==?(?=[ ]{{0,2}}["'])|=(?!=)|:(?!:))
        (?:\*\*?(?=\s))?[ \t]{{0,24}}(?:\n{{1,2}}(?:```\w*\n)?(?=\S{{1,512}}[ ]*(?:\n|$)))?
        | {_CLOSING}[ ]{{1,24}}\|[ ]{{1,24}}(?=\S{{1,512}}[ ]*\|[ ]*(?:[\n"]|$)) )
    | (?P<prose> {_ADJECTIVE}(?:[ ](?:{_PREPOSITION}|to|on)[ ][\w@.' -]{{1,32}}?)?{_CLOSING}
        (?:[ ](?:is|was|will[ ]be|ist|lautet|est|es|é|è|är|er|—|-
              |(?:(?:is|was|has[ ]been)[ ])?(?:(?:re)?set[ ]|changed[ ])?to)
           (?:[ ]now|[ ]still)?(?::\s{{1,4}}|[ ])
          | [ ]?(?:[是为為はが는은]|设置为|设为):?[ ]? | (?=「)) )
    | (?P<adjacent> [ ]{{1,8}}(?:(?i:(?:with[ ]\w{{1,32}}[ ])?by)[ ])? )
    )""",
    re.VERBOSE,
)
_value = compile_lazily(
    rf"""(?i:(?:bearer|basic|token|bot|api-?key|key|digest|negotiate|ntlm|oauth|ssws|splunk)[ ](?=\S{{8}}))?(?:
      (?:[bru]|\*\*)?(?P<quote>["'`「«])(?i:(?:bearer|basic|token|bot|api-?key)[ ](?=\S{{8}}))?
      (?P<quoted>(?![\s,:}}\]])(?:(?!(?P=quote))[^"\\\n」»]|\\\\){{1,{MAX_VALUE_LENGTH}}}+)(?:(?P=quote)|[」»])
    | (?:\*\*|["'`{{](?=[^\s,:}}\]]))?
      (?P<unquoted>(?:(?!<[A-Z]+_[a-z]{{5}}|</|<br|\]\]>|[,;&][\w.-]{{1,32}}=|;[A-Z]\w+[ ]\w+=)
                      [^\s"'`\\\u3001\u3002{CJK_LETTERS}]|\\\\){{1,{MAX_VALUE_LENGTH}}}+)
    )""",
    re.VERBOSE,
)
_end_of_clause = compile_lazily(r"""[ \t]*(?:$|[\n"'`|#(]|[.,;!*](?!\w)|and |-)""")
_indefinite_subject = compile_lazily(r"(?i)\b(?:an?|any|each|every|no|which|good|strong|weak|best) (?:\w+ )?$")
_setter = compile_lazily(r"(?:^|\.)(?i:set|with)|\.[a-z]+$")
_word_in_sentence = compile_lazily(r"([a-z]{1,15})[ ,.:][ a-z]")
_login_context = compile_lazily(r"(?i)\b(?:user(?:name)?|login|machine|account|e-?mail)\b")


class _Label(NamedTuple):
    type: LabelType
    text: str  # The identifier that contains the keyword, such as `--api-key` or `DB_PASS`.
    start: int


def find_labelled_credentials(normalized: NormalizedText) -> list[SensitiveMatch]:
    text = normalized.text
    matches: list[SensitiveMatch] = []
    value_end = read_length = 0
    for keyword_start, keyword_end in sorted(_iter_keyword_spans(normalized)):
        if matches and keyword_start < matches[-1].end:
            continue
        # A rejected value can contain another label, but rereading it without limit would take quadratic time.
        if keyword_start < value_end and read_length > MAX_READS_PER_CHARACTER * keyword_start + MAX_VALUE_LENGTH:
            continue
        separator = _separator().match(text, keyword_end)
        if not separator or not separator.lastgroup:
            continue
        if normalized.shape.startswith(b"identified", keyword_start):
            # Only SQL's `IDENTIFIED BY` introduces a password.
            is_statement = separator[0].lower().endswith(" by ")
            label = _Label("password", text[keyword_start:keyword_end], keyword_start) if is_statement else None
        else:
            label = _parse_label(text, keyword_start, separator.start(separator.lastgroup))
        if label and (value := _value().match(text, separator.end())):
            value_end, read_length = value.end(), read_length + len(value[0])
            if match := _match_value(text, label, separator, value):
                matches.append(match)
    return matches


@lru_cache(maxsize=2048)
def classify_label(words: str) -> LabelType | None:
    """Return the type of the label that ends `words`, which are lowercase and separated by spaces."""
    match = _label_type().search(words)
    if match is None:
        return None
    qualifier = words[: match.start()].rstrip().rpartition(" ")[2]
    if match.lastgroup in ("token", "ambiguous") and qualifier in _PUBLIC_QUALIFIERS:
        return None
    return match.lastgroup  # type: ignore[return-value]


def _iter_keyword_spans(normalized: NormalizedText) -> Iterator[tuple[int, int]]:
    shape, text = normalized.shape, normalized.text
    keyword_sets = [*_KEYWORDS, _PARAMETER_KEYWORDS] if "=" in text else _KEYWORDS
    for keywords in keyword_sets if text.isascii() else (*keyword_sets, _ACCENTED_KEYWORDS):
        for start, end in keywords.iter_spans(shape):
            if not _ordinary_continuation().match(shape, end) or _is_part_of_option(text, start):
                yield start, end
    if not text.isascii() and b"??" in shape:
        for match in iter_matches(_non_latin_keyword(), text):
            yield match.span()


def _is_part_of_option(text: str, keyword_start: int) -> bool:
    """Return whether the keyword is in a word such as `--password` or `DB_PASS`, which a bare value can follow."""
    word = slice_before(text, keyword_start, 24).rpartition(" ")[2]
    return word.startswith("-") or "_" in word


def _parse_label(text: str, keyword_start: int, end: int) -> _Label | None:
    preceding_text = slice_before(text, keyword_start, MAX_LABEL_LENGTH)
    start = keyword_start - _label_start().match(preceding_text[::-1]).end()  # type: ignore[union-attr]
    # A label can have several words, as "API key" and "mot de passe" do.
    previous_words = " ".join(slice_before(text, start, 16).rpartition("\n")[2].split(" ")[-3:])
    has_previous_word = previous_words[-2:-1].isalpha() and previous_words.endswith((" ", "'"))
    label_type = classify_label(" ".join(split_key((previous_words if has_previous_word else "") + text[start:end])))
    if label_type == "key" and text[start:end].lower() == "secret":
        label_type = "token"
    return label_type and _Label(label_type, text[start:end], start)


def _match_value(text: str, label: _Label, separator: re.Match[str], match: re.Match[str]) -> SensitiveMatch | None:
    if separator["argument"] and not _is_setter_call(text, label, separator["argument"]):
        return None
    is_quoted = match["quoted"] is not None
    start = match.start("quoted" if is_quoted else "unquoted")
    syntax = _get_syntax(text, label, separator)
    if is_quoted:
        value = match["quoted"].rstrip()
    else:
        value = _trim_value(match["unquoted"], separator[0])
        if secret_values.is_expression(match["unquoted"].rstrip(".,;:")) or text[start - 1 : start] == "{":
            return _match_braced_value(text, label, start)
    if len(value) < MIN_PASSWORD_LENGTH or secret_values.is_placeholder(value):
        return None
    if value.replace("_", "").replace("-", "").isalpha() and set(split_key(value)) <= set(split_key(label.text)):
        return None  # A constant that holds its own name.
    label_type = _resolve_ambiguous_pass(text, label, syntax)
    end = start + len(value)
    if label_type == "password":
        is_password = _is_password(text, label, syntax, SensitiveMatch(start, end, "PASSWORD", value), is_quoted)
        return SensitiveMatch(start, end, "PASSWORD", value) if is_password else None
    return _match_key(text, label, syntax, SensitiveMatch(start, end, "SECRET", value), is_quoted)


def _is_setter_call(text: str, label: _Label, separator: str) -> bool:
    """Return whether the label is in a call such as `setPassword("x")` or `define("DB_PASSWORD", "x")`."""
    if "(" in separator:
        return bool(_setter().search(label.text))
    return bool(re.search(r"(?i)(?:define|set|put|add)\w*\( ?.$", slice_before(text, label.start, 24)))


def _match_braced_value(text: str, label: _Label, start: int) -> SensitiveMatch | None:
    """Match an ODBC password in braces, as in `Pwd={a;b1};`. Other text in braces is a template variable."""
    match = re.compile(r"(?<==\{)[^{}\s\"\\]{4,128}(?=\})").match(text, start)
    if match and label.type == "password" and not re.fullmatch(r"[\w.]*[^\W\d]|.*[(\['].*", match[0]):
        return SensitiveMatch(*match.span(), "PASSWORD", match[0])
    return None


def _get_syntax(text: str, label: _Label, separator: re.Match[str]) -> Syntax:
    is_flag = label.text.startswith("-")
    is_environment_variable = label.text.isupper() and ("_" in label.text or len(label.text) > 8)
    if separator.lastgroup in ("element", "argument"):
        return "literal"
    if separator.lastgroup == "adjacent":
        is_statement = label.text.isupper() and text[separator.end() : separator.end() + 1] == "'"
        is_directive = slice_before(text, label.start, 4) in ("ENV ", "ARG ")
        # In prose, an option is followed by an ordinary word, as in "the --password flag sets it".
        word = _word_in_sentence().match(text, separator.end())
        is_option = is_flag and not (word and is_common_word(word[1]) and not _has_preceding_option(text, label))
        return "literal" if is_statement or is_directive or is_option else "adjacent"
    if separator.lastgroup == "prose":
        # A bare "to" usually starts an infinitive, as in "enter the password to continue".
        return "adjacent" if separator["prose"] == " to " else "prose"
    is_parameter = slice_before(text, label.start, 1) in ("?", "&", ";")
    return (
        "literal"
        if separator[0].endswith("=") and (is_flag or is_environment_variable or is_parameter)
        else "assignment"
    )


def _has_preceding_option(text: str, label: _Label) -> bool:
    """Return whether `label` directly follows another option and its value, as in a command line."""
    return bool(re.search(r" --?[\w-]+ (?!(?:and|or) )\S+ $", slice_before(text, label.start, 64)))


def _trim_value(value: str, separator: str) -> str:
    """Remove the punctuation that follows an unquoted value."""
    if '"' in separator and separator.rstrip().endswith(":"):
        return re.split(r"[,\]}]", value)[0]  # After a JSON key, these characters end the value.
    return value.rstrip(".,;:*)]}[{|>?")


def _resolve_ambiguous_pass(text: str, label: _Label, syntax: Syntax) -> LabelType:
    """Return "password" for "pass" in configuration or after a user name, unlike in "boarding pass: AB1234"."""
    if label.type != "ambiguous" or not label.text.lower().endswith("pass") or syntax in ("prose", "adjacent"):
        return label.type
    is_key = syntax == "literal" or "_" in label.text or slice_before(text, label.start, 1) in ('"', "'", "$")
    return "password" if is_key or _login_context().search(slice_before(text, label.start, 60)) else label.type


def _is_password(text: str, label: _Label, syntax: Syntax, match: SensitiveMatch, is_quoted: bool) -> bool:
    value = match.value
    if " " in value:
        return syntax != "adjacent" and secret_values.is_passphrase(value)
    if syntax == "literal":
        return is_quoted or not (value.isupper() and secret_values.is_variable_name(value))
    is_in_code = "=" in text[label.start : match.start]
    if secret_values.has_password_characters(value):
        is_explicit = syntax == "assignment" or is_quoted
        if syntax == "adjacent" and not is_quoted and secret_values.is_identifier(value) and not value.isalnum():
            return False
        if value[0] == "$":
            is_variable = value[1:].replace("_", "").isalpha() and " =" in text[label.start : match.start]
        else:
            is_variable = is_in_code and secret_values.is_variable_name(value)
        is_variable = is_variable and not is_quoted
        return len(value) >= (MIN_PASSWORD_LENGTH if is_explicit else MIN_PROSE_PASSWORD_LENGTH) and not is_variable
    value = value.rstrip("!")
    if syntax == "adjacent" or secret_values.is_description(value) or not value.isascii():
        return False
    if is_quoted:
        return True
    is_argument = text[match.end : match.end + 1] in (",", ")", ";") and is_in_code
    if is_argument or len(value) < MIN_PROSE_PASSWORD_LENGTH or secret_values.is_variable_name(value):
        return False
    # "Clave" and "parola" also mean "key point" and "word".
    if label.text.lower() in ("clave", "parola") or _indefinite_subject().search(slice_before(text, label.start, 24)):
        return False
    is_english = label.text.lower().endswith(("password", "pass", "pwd", "passphrase"))
    return bool(_end_of_clause().match(text, match.end)) or (
        is_english and value.isalpha() and len(value) >= 10 and not is_common_word(value.lower())
    )


def _match_key(
    text: str, label: _Label, syntax: Syntax, match: SensitiveMatch, is_quoted: bool
) -> SensitiveMatch | None:
    value = match.value
    if len(value) < MIN_LABELLED_KEY_LENGTH or secret_values.is_placeholder_key(value):
        return None
    if label.type != "key" and re.fullmatch(r"0x[0-9a-fA-F]{40}", value):
        return None  # The public address of a blockchain token.
    has_prefix = len(split_key(label.text)) > 1
    if secret_values.is_random_token(value):
        is_parameter = syntax == "literal" or text[match.start - 1] == "="
        if label.type == "ambiguous" or syntax == "adjacent" or (syntax == "prose" and label.type == "token"):
            is_bearer = label.text.lower() == "bearer"
            if len(value) < MIN_AMBIGUOUS_KEY_LENGTH and not is_bearer and not (is_parameter and len(value) >= 12):
                return None
        if label.type != "ambiguous":
            return match
        # A session id or a bare "key" in JSON or prose is usually an identifier, which grounding may need.
        is_key = label.text.lower().endswith("key")
        if is_parameter or (is_key and has_prefix):
            return match._replace(is_uncertain=label.text.lower().endswith("session_id"))
        return match._replace(is_uncertain=True) if is_key and "-" not in value and "/" not in value else None
    is_explicit = syntax == "literal" or (syntax == "assignment" and is_quoted)
    is_specific = label.type == "key" or (label.type == "token" and (has_prefix or label.text.lower() == "secret"))
    if not is_specific or syntax == "adjacent" or " " in value or secret_values.is_description(value):
        return None
    if is_explicit or (syntax == "assignment" and secret_values.has_password_characters(value)):
        return match
    return None
