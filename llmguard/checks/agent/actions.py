"""Describes a tool call by its verbs and objects, so that it can be compared with a sentence of an answer."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from llmguard._utils.strings import compile_lazily
from llmguard.checks.format import check_parse
from llmguard.masking.words import split_key
from llmguard.records import ToolCall
from llmguard.text.english import FUNCTION_WORDS, build_word_set, stem_word

MAX_ARGUMENT_COUNT = 2000
MAX_ARGUMENT_LENGTH = 300
MAX_COMMAND_WORDS = 4
READ = "read"

# The words that a tool's name, or an answer, can use for each kind of action. A word can belong to several kinds.
_VERBS = {
    READ: "get read fetch find found search lookup look retrieve locate list query load pull verify select download",
    "cancel": "cancel cancellation void terminate revoke stop close end withdraw withdrawn unsubscribe abort drop",
    "refund": "refund reimburse reimbursement credit return reverse repay repaid",
    "exchange": "exchange swap replace replacement switch",
    "update": """update modify modification change edit set patch put adjust amend correct upgrade downgrade switch
        swap replace move reschedule rebook rename apply save add remove alter revise configure mark reset extend
        increase reduce lower raise bump assign reassign refactor rewrite rewritten implement sed""",
    "create": """create add insert open file log generate register make made new set setup raise provision record save
        post submit draft mkdir touch enroll sign""",
    "book": "book reserve reservation schedule place order confirm purchase buy bought arrange checkout secure hold",
    "pay": "pay paid payment charge bill debit transfer wire send sent settle capture deposit purchase move",
    "send": """send sent email mail notify message text sms forward share post deliver invite reply alert dispatch
        resend resent inform contact page""",
    "delete": "delete remove erase drop purge clear wipe destroy rm truncate clean uninstall prune gone discard",
    "write": "write wrote written save store create upload export copy cp backup sync import persist append attach",
    "deploy": "deploy deployment release publish ship roll rollout launch apply promote live install push upgrade",
    "merge": "merge land",
    "revert": "revert rollback roll restore undo undone recover",
    "start": """start restart reboot resume enable activate reactivate restore turn unlock unblock unfreeze launch
        trigger reconnect lift active running""",
    "disable": "disable deactivate suspend block lock freeze frozen pause turn stop kill shut",
    "escalate": "escalate transfer handoff hand connect forward route",
    "add": "add refuel top load credit grant apply",
    "migrate": "migrate migration apply upgrade",
    "build": "build built compile make rebuild rebuilt",
    "test": "test pytest jest vitest unittest rspec tox lint pass passing green",
    "click": "click press submit fill enter type navigate open sign log login",
}
# Further verbs with which a tool's name says that it changes something.
_OTHER_VERBS = build_word_set(
    """accept acknowledge allocate approve archive authorize ban borrow capture claim clone commit complete decline deny
    dim disconnect dismiss dispute donate downsize eject encrypt expedite finalize flag follow forgive fulfill
    hide issue join kick leave link mute onboard pin play print prioritize process redeem reject remind renew
    rent reopen repair reprint request reroute resize resolve retry rotate rsvp scale sell snooze split subscribe
    tag toggle trade unassign unlink waive"""
)
_LOOKUP_WORDS = build_word_set(
    """get read fetch find search lookup look retrieve list query load view show describe check verify validate inspect
    browse count calculate compute think status details info poll wait sleep screenshot select explain cat grep rg ls
    head tail pwd which echo diff log logs wc stat journalctl scrape summarize analyze"""
)
_EXECUTOR_WORDS = build_word_set(
    """bash shell sh terminal exec execute run command cmd sql query http api request call curl kubectl git computer
    browser editor cli python code tool db database"""
)
_COMMAND_KEYS = ("command", "cmd", "commands", "sql", "query", "statement", "action", "operation", "method", "args")
_COMMAND_PREFIXES = build_word_set("sudo npx npm pnpm yarn uv poetry python run exec bash sh git kubectl docker aws gh")
_NOUNS = build_word_set(
    "order payment file message email deployment reservation page record issue claim request commit process link trade"
)
_SYNONYMS = {"baggage": "bag", "baggages": "bag", "luggage": "bag", "mail": "email", "db": "database"}
_NOISE_WORDS = build_word_set("tool mcp api function pending delivered new id user customer")

_command_separator = compile_lazily(r"&&|;|\n")
_write_redirection = compile_lazily(r"(?<![2&=<-])>(?!=) ?(?!/dev/null)[\w./~]+\.\w|<<")
_token = compile_lazily(r"[a-z0-9]+(?:[-_.@/][a-z0-9]+)*")


class Action(NamedTuple):
    """What a tool call does. All words are stems."""

    head: frozenset[str]  # The call's own verb.
    verbs: frozenset[str]  # The words that can state this action.
    objects: frozenset[str]  # The words of the tool's name or command, and the identifiers in its arguments.
    arguments: frozenset[str]  # The words of its short arguments.


@cache
def _get_verb_stems() -> dict[str, frozenset[str]]:
    return {kind: frozenset(map(stem_word, words.split())) for kind, words in _VERBS.items()}


def get_verbs(kind: str) -> frozenset[str]:
    return _get_verb_stems()[kind]


def is_action_verb(stem: str) -> bool:
    return any(stem in stems for stems in _get_verb_stems().values())


def _is_tool_verb(word: str) -> bool:
    stems = {stem_word(word), stem_word(word.removeprefix("re").removeprefix("un"))}
    return word in _OTHER_VERBS or any(map(is_action_verb, stems))


def parse_arguments(call: ToolCall) -> Any:
    """Return the decoded arguments, or their text if it is not JSON."""
    value = check_parse(call.arguments or "{}")[1]
    return call.arguments if value is None else value


def iter_arguments(arguments: Any) -> Iterator[tuple[str, str | int]]:
    """Yield each string and integer in `arguments`, in order, with the key of the nearest enclosing field."""
    stack = [("", arguments)]
    for _ in range(MAX_ARGUMENT_COUNT):
        if not stack:
            return
        key, value = stack.pop()
        if isinstance(value, dict):
            stack += reversed(value.items())
        elif isinstance(value, list):
            stack += [(key, item) for item in reversed(value)]
        elif type(value) in (str, int):
            yield key, value


def extract_stems(text: str) -> frozenset[str]:
    """Return the stems of the content words of `text`, and its identifiers whole."""
    tokens = _token().findall(text.lower())
    return frozenset([_stem_token(token) for token in tokens if token not in FUNCTION_WORDS])


@lru_cache(maxsize=4096)
def _stem_token(token: str) -> str:
    return stem_word(_SYNONYMS.get(token, token)) if token.isalpha() else token.replace("-", "")


def is_lookup(call: ToolCall) -> bool:
    """Return whether the call only reads, as far as its name or its command shows."""
    return _describe_words(_get_action_words(call))[1]


def is_command(call: ToolCall) -> bool:
    """Return whether the tool runs arbitrary commands or tests, so that its result is a program's output."""
    words = _split_name(call.name)
    return not _EXECUTOR_WORDS.isdisjoint(words) or not get_verbs("test").isdisjoint(map(stem_word, words))


def get_command(call: ToolCall) -> str:
    """Return the command of a general tool such as a shell or an SQL client, or an empty string for another tool."""
    if _EXECUTOR_WORDS.isdisjoint(_split_name(call.name)):
        return ""
    arguments = parse_arguments(call)
    if isinstance(arguments, dict):
        arguments = next((arguments[key] for key in _COMMAND_KEYS if key in arguments), "")
    return " ".join(str(value) for _, value in iter_arguments(arguments))[:MAX_ARGUMENT_LENGTH]


def describe_action(call: ToolCall) -> Action:
    action = _describe_words(_get_action_words(call))[0]
    values = [str(value) for _, value in iter_arguments(parse_arguments(call))]
    words = extract_stems(" ".join(value for value in values if len(value) <= MAX_ARGUMENT_LENGTH))
    identifiers = {word for word in words if len(word) >= 3 and not word.isalpha()}
    # The first argument usually names the target, as `service` and `path` do.
    target = extract_stems(values[0]) if values and len(values[0].split()) == 1 else frozenset()
    return action._replace(objects=action.objects | identifiers | target, arguments=words)


@lru_cache(maxsize=1024)
def _split_name(name: str) -> tuple[str, ...]:
    return tuple(split_key(name.rpartition("__")[2][:MAX_ARGUMENT_LENGTH]))  # MCP prefixes the server's name.


def _get_action_words(call: ToolCall) -> tuple[str, ...]:
    name_words = _split_name(call.name)
    command = get_command(call).lower()
    words: list[str] = []
    for part in _command_separator().split(command) if command else ():
        operands = [word for word in part.partition("|")[0].split() if not word.startswith("-") and "=" not in word]
        part_words = [word for word in split_key(" ".join(operands)) if word not in _COMMAND_PREFIXES]
        if _write_redirection().search(part) and part_words[:1] in (["cat"], ["echo"]):
            part_words[0] = "write"
        if not part_words or part_words[0] in ("cd", "source", "export"):
            continue
        if not words or words[0] in _LOOKUP_WORDS:
            words = part_words[:MAX_COMMAND_WORDS]
        elif part_words[0] not in _LOOKUP_WORDS:
            words += part_words[:MAX_COMMAND_WORDS]
    is_search = not _LOOKUP_WORDS.isdisjoint(set(name_words) - _EXECUTOR_WORDS)
    return name_words if is_search or not words else tuple(words)


@lru_cache(maxsize=1024)
def _describe_words(words: tuple[str, ...]) -> tuple[Action, bool]:
    """Return the action that `words` name, and whether it is a lookup."""
    stems = [_stem_token(word) for word in words if word not in FUNCTION_WORDS and word not in _NOISE_WORDS]
    verb = next((word for word in words if word in _LOOKUP_WORDS or _is_tool_verb(word)), "")
    # "Order" in `order_status` is a noun, whereas "status" in `update_status` is an object.
    is_noun = verb in _NOUNS
    is_read_only = verb in _LOOKUP_WORDS or (is_noun and words[-1] in _LOOKUP_WORDS)
    if verb in ("log", "check") and not {"create", "in", "out", "event", "ticket"}.isdisjoint(words):
        is_read_only = False
    if is_read_only:
        return Action(frozenset(), get_verbs(READ), frozenset(stems), frozenset()), True
    if is_noun:
        verb = next((word for word in reversed(words) if _is_tool_verb(word)), verb)
    # A general verb takes its meaning from its object, as in `create_refund` and `make_payment`.
    is_general = verb in ("create", "make", "submit", "new", "add", "post", "send", "run")
    heads = {stem_word(verb), *(stems if is_general else ())}
    kinds = [kind for kind in _VERBS if kind != READ and heads & get_verbs(kind)]
    primary_kinds = [kind for kind in kinds if stem_word(kind) in heads]
    verbs = frozenset([*stems[:1], *heads]).union(*map(get_verbs, primary_kinds or kinds))
    head = frozenset(filter(is_action_verb, heads)) or frozenset([stem_word(verb)] if verb else ())
    return Action(head, verbs, frozenset(stems) - {stem_word(verb)} or frozenset(stems), frozenset()), False
