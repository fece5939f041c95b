"""Tells literal credentials from the placeholders, variables and ordinary words that can follow the same labels."""

import re

from llmguard._utils.strings import compile_lazily
from llmguard.masking.words import is_common_word, split_key
from llmguard.text.english import FUNCTION_WORDS, build_word_set

_word_sequence = compile_lazily(
    r"(?:[A-Za-z][a-z]*+[0-9]{0,4}+(?:[-_./]|$)|[A-Z0-9]{1,12}+(?:[-_.]|$)|[0-9]{1,4}+[a-z]?(?:[-_.]|$))++"
)
_placeholder = compile_lazily(
    r"""(?i:your(?![a-z]*[0-9])|xxxx|placeholder|redacted|change[-_ ]?(?:me|this|it)|replace[-_ ]?(?:me|with|this)
           |[-_ ]here$|^(?:insert|enter|paste|example|sample|dummy|fake|some)[-_ ])
    | \*\*\* | \.\.\. | […•●] | ^(.)\1*$ | \{\{ | [$\#%]\{ | \$\( | ^%\w+%$ | ^%[s(] | ^@\w+@$ | ^__\w+__$
    | ^[<{\[(] | \{\w*\}?$ | ^(?:~|\.\.?)/ | ^/[\w.-]{1,16}(?:/[a-z_.-][\w.-]*)*/?$ | ^[A-Z]:$ | :// | ^arn: | ^--?[a-z]
    | \.(?:txt|pem|key|json|ya?ml|env|crt|p12|jks)$ | ^!(?:Ref|vault|secret|Sub)$""",
    re.VERBOSE,
)
_expression = compile_lazily(
    r"[$@&*]?[A-Za-z_][\w.:>?!-]*(?:\([^0-9]*$|(?<![0-9])\((?:[^()]*|.*\))$|\[(?:[^0-9]|\d\]?[),]*$|$)|\.[a-z_]+\(|<\w+>?$)"
)
_attribute = compile_lazily(r"[$@&*]?[A-Za-z_]\w*+(?:(?:\??\.|->|::?)[A-Za-z_]\w*+)++!?")
_variable = compile_lazily(r"[$@&*:]?([A-Za-z_][A-Za-z_-]*+[0-9]?)")
_shell_variable = compile_lazily(r"\$(?:[A-Z_][A-Z0-9_]*+|[0-9]|env:\w+)")
_measure = compile_lazily(r"[$€£]?\d+[.,]\d+%?|[$€£]\d+|\d{1,3}(?:[-+%]|$).*|\d{4}-\d\d-\d\d.*")
_adjective_suffix = compile_lazily(r"(?:ed|ing|[ai]ble|ive|ly|[cinrt]al|ous|ful|less|[ae]nt|ary|ory|tion|ic|er|est)$")

_CREDENTIAL_WORDS = build_word_set(
    """password passwd pass pwd pw passphrase passwort secret token key apikey credential credentials creds auth jwt
    mypassword mysecret mytoken mykey myapikey dbpassword newpassword oldpassword userpassword hash hashed"""
)
_QUALIFIERS = build_word_set(
    """my the a db api new old user admin root app client access refresh current plain raw test secure strong actual
    real valid bearer private value confirm default database session id oauth"""
)
# Types, keywords and states that describe a credential.
_DESCRIPTIONS = build_word_set(
    """string str text varchar char bytes secretstr securestring number integer boolean object array null none nil true
    false undefined await async lambda function input include omit same-origin empty blank unknown hidden secret secure
    insecure safe unsafe strong weak wrong right correct incorrect valid invalid unique random complex simple short long
    enough reset ready fine okay good great common known unset visible default below above again always never often
    already somewhere shown given chosen written forgotten stolen broken taken built found sent kept lost stale obsolete
    paramount lowercase uppercase plaintext cleartext alphanumeric separate private public minimum maximum length
    mismatch error failure success nothing anything everything indeed therefore otherwise almost about unchanged inside
    outside available username email login field policy manager change update expiry strength erforderlich falsch
    ungultig ungültig abgelaufen korrekt richtig sicher geheim incorrecto incorrecta obligatoria obligatorio segura
    seguro correcta inválida obligatoire invalide requis expiré sécurisé errata scaduta incorreta obrigatória contraseña
    kennwort senha wachtwoord"""
)


def is_identifier(token: str) -> bool:
    """Return whether `token` consists of words joined by punctuation, such as `hf_hub_download_timeout`."""
    return max(map(len, re.split("[-_./]", token))) < 16 and bool(_word_sequence().fullmatch(token))


def is_placeholder_key(key: str) -> bool:
    return (len(set(key[-12:])) < 3 and key[-1] in "xX0") or "your" in key.lower()


def is_placeholder(value: str) -> bool:
    """Return whether `value` stands for a credential, as `<password>`, `$DB_PASS` and `my_api_key` do."""
    if _placeholder().search(value) or _shell_variable().fullmatch(value) or value.lower() in _DESCRIPTIONS:
        return True
    if not _variable().fullmatch(value) or value[-1].isdigit():
        return False
    words = split_key(value)
    if not words or all(word in _CREDENTIAL_WORDS or word in _QUALIFIERS for word in words):
        return True
    if value[0] == "$":
        return _is_word(words[0]) and not _CREDENTIAL_WORDS.isdisjoint(words)
    return value.isupper() and "_" in value


def is_expression(value: str) -> bool:
    """Return whether an unquoted `value` is a call, a subscript or an attribute access."""
    if _expression().match(value):
        return True
    max_digit_count = 0 if value[:1].isupper() else 1
    return bool(_attribute().fullmatch(value)) and len(value) < 80 and sum(map(str.isdigit, value)) <= max_digit_count


def is_variable_name(value: str) -> bool:
    """Return whether an unquoted `value` reads as the name of a variable that holds a credential."""
    return bool(_variable().fullmatch(value)) and not _CREDENTIAL_WORDS.isdisjoint(split_key(value))


def is_random_token(value: str) -> bool:
    """Return whether `value` looks generated rather than composed of words."""
    if len(value) < 8 or not value.isascii() or " " in value or is_identifier(value) or _measure().fullmatch(value):
        return False
    if any(map(str.isdigit, value)):
        words = split_key(value)
        return bool(words) and not (len(words) > 1 and all(len(word) > 2 and _is_word(word) for word in words))
    words = split_key(value)
    return len(value) >= 16 and sum(len(word) for word in words if len(word) > 2 and _is_word(word)) < len(value) / 3


def has_password_characters(value: str) -> bool:
    """Return whether `value` has a digit or symbol, unlike "required", "case-sensitive" or "user.password"."""
    if _measure().fullmatch(value) or re.match(r"(?i)(?:sha|aes|md|base|argon|pbkdf|utf|rsa)-?\d{1,3}(?:\D|$)", value):
        return False
    return bool(re.search(r"[0-9@#$%^&+]|[!*?]\w", value))


def is_description(value: str) -> bool:
    """Return whether a value of letters describes a credential, as "expired" and "case-sensitive" do."""
    last_word = re.split("[-_/]", value.lower())[-1]
    if last_word in _DESCRIPTIONS or last_word in FUNCTION_WORDS or last_word.endswith(("ed", "able", "ible")):
        return True
    return bool(_adjective_suffix().search(last_word)) and is_common_word(last_word)


def is_passphrase(value: str) -> bool:
    """Return whether a quoted `value` with spaces is a passphrase rather than a message or a translation."""
    words = value.lower().split()
    if not value.isascii() or value[-1] in ".:?" or "passe" in words:
        return False
    return not is_description(words[-1]) and not any(
        word in FUNCTION_WORDS or word in _CREDENTIAL_WORDS for word in words
    )


def _is_word(word: str) -> bool:
    return word in _CREDENTIAL_WORDS or word in _QUALIFIERS or is_common_word(word)
