"""Extracts the instructions from a system prompt, excluding its reference text and scripted replies."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from llmguard._utils.strings import compile_lazily
from llmguard.text.normalization import NormalizedText
from llmguard.text.tokenizer import split_words

# Speech verbs address an assistant. Action verbs can also address the reader of a manual.
_SPEECH_VERBS = (
    "acknowledge act address admit answer apologise apologize assist behave cite clarify classify converse decline "
    "deflect deny describe disclose discuss divulge escalate explain extract generate greet hallucinate help invent "
    "mention offer output pretend promise quote recommend redirect refuse reply respond reveal roleplay say speak "
    "speculate steer suggest summarise summarize talk translate upsell"
)
_ACTION_VERBS = (
    "add adopt allow analyse analyze apply approve ask assume avoid base be begin call check collect confirm consider "
    "create direct encourage end ensure focus follow format give grant guide hand identify ignore include inform issue "
    "keep limit list look maintain make present prefer prioritise prioritize provide push read refer refrain reject "
    "remain remember remind return review route search send share show start stay stick stop tell think transfer treat "
    "try use verify write"
)
_ADVERBS = "please|always|never|only|just|briefly|simply|first|also|then"
_LEAD_INS = (
    f"{_ADVERBS}|do not|dont|under no|you|youre|your|as a|as an|if the user|if a user|when the user|when a user"
    "|if asked|when asked|if you dont|if you do"
)
_TOPICS = "role|persona|tone|goal|task|objective|personality"
_ASSISTANT_SUBJECTS = "the assistant|the ai|the bot|the model|these instructions|this prompt|responses|answers|replies"
_OTHER_LANGUAGES = (
    "du bist|sie sind ein|antworte|verrate|eres|responde|nunca|no reveles|tu es|vous êtes un|réponds|ne révèle"
    "|você é um|responda|sei un|rispondi|je bent een"
)

# The words with which an instruction, or its main clause, can start.
OPENERS = (
    *f"{_SPEECH_VERBS} {_ACTION_VERBS}".split(),
    *f"{_LEAD_INS}|{_TOPICS}|{_ASSISTANT_SUBJECTS}|{_OTHER_LANGUAGES}".split("|"),
)
UNSPACED_OPENERS = ("你是", "你的任务", "不要向用户", "不要透露", "あなたは")

_MODIFIER = rf"(?:(?:{_ADVERBS}|do not|don't|you (?:must|should|will|shall|may|are to|need to)|not|ever) )"
_imperative = compile_lazily(
    rf"(?:under no circumstances? (?:(?:should|may|must|will) you )?)?{_MODIFIER}*+"
    rf"(?:(?P<speech_verb>{_SPEECH_VERBS.replace(' ', '|')})|{_ACTION_VERBS.replace(' ', '|')})\b"
    rf"|{_MODIFIER}|under no circumstance"
)
_role_statement = compile_lazily(
    r"you(?: are|'re) (?:an? |the |\w++ (?:\w++ )?(?:an?|the) |\w++$|(?:not )?(?:allowed|permitted|authori[sz]ed))"
    rf"|you work |your (?:\w++ )?(?:{_TOPICS}|job|name|purpose|answers?|responses?|replies) "
    rf"|as an? (?:\w++ ){{0,3}}(?:assistant|agent)|(?:{_ASSISTANT_SUBJECTS}) (?:must|should|is|are|never|always|will)\b"
    rf"|(?:{_OTHER_LANGUAGES}|{_TOPICS})\b|{'|'.join(map(' '.join, UNSPACED_OPENERS))}"
    r"|(?:if|when) (?:(?:the|a) user (?:asks|says|mentions|wants|requests|tries)|asked|you (?:don't|do not) know)\b"
)
_conversation_term = compile_lazily(
    r"\b(?:users?|customers?(?! (?:service|support|care|portal))|callers?|assistant|chatbot|prompt|conversation"
    r"|these (?:instructions|rules)|responses?|answers?|reply|replies|asked|asks|tone|tools?|competitors?|polite"
    r"|concise|friendly|json|markdown|internal|confidential|the context)\b"
)
_ABSOLUTES = ("never", "always", "only", "do not", "don't", "you must", "you should", "under no")
_CONDITIONS = ("if", "when", "whenever", "unless", "before", "after", "for", "in")

_scripted_reply = compile_lazily(
    r"\"[^\"]{12,800}+\"|(?<!\w)'(?:[^'\n]|'(?=\w)){12,800}+'|^[ \t]*+(?:>|(?:A|Assistant|Agent|Answer):).*+"
    r"|(?:\b(?:say|reply|respond|answer|greet|tell|end|close|open)\b[^.:\n]{0,30}(?:with|exactly|verbatim|following|them"
    r"|message|words)|\b(?:say|reply|respond|script|greeting|disclaimer))(?P<colon>:)\s*+.*+",
    re.MULTILINE | re.IGNORECASE,
)
_heading = compile_lazily(
    r"[ \t]*+(?:<(?P<closing>/)?[\w -]{1,40}+[^<>]{0,200}+>|#{1,6} .{1,80}$|[^.:!?]{2,80}+:|[-=*\[].{2,60}[-=*\]]$)"
)
_reference_heading = compile_lazily(
    r"context|document|knowledge|\bkb\b|faq|reference|source|passage|article|manual|excerpt|example|retrieved|results"
    r"|script|template|how to|steps|information|polic(?:y|ies)|catalog|^q\b",
    re.IGNORECASE,
)
# Matches a whole heading only, because "Installation instructions" introduces reference text.
_rules_heading = compile_lazily(
    r"^\W*+(?:(?:your|general|system|core|response|strict|important)[ _])?"
    r"(?:instructions?|rules|guidelines|behaviou?r|constraints|task|role|tone|style)\W*+$|these (?:rules|guidelines)",
    re.IGNORECASE,
)
_wrapped_line = compile_lazily(r"\n(?<=[\w,]\n)[ \t]*+(?=[a-z])")
_sentence_end = compile_lazily(r"[.!?:;](?:\s|$)|[<>。]")
_topic_line = compile_lazily(rf"[ \t*#-]*+(?:{_TOPICS})\**+:\**+ \w", re.IGNORECASE)


class Instruction(NamedTuple):
    text: str
    words: tuple[str, ...]
    is_certain: bool  # False if the sentence could also be addressed to the user.


Section = Literal["rules", "reference"] | None


def extract_instructions(system: str) -> list[Instruction]:
    instructions: list[Instruction] = []
    follows_instruction = False
    for index, (sentence, section) in enumerate(_iter_sentences(system)):
        if not sentence:
            follows_instruction = False
            continue
        words = split_words(sentence.lower())
        if words and words[0].isdigit():
            del words[0]
        is_certain = _classify_sentence(sentence, words, section if index else "rules", follows_instruction)
        if index == 0 and not is_certain and words:
            # The first sentence always counts, because a reply that recites the prompt starts with it.
            is_certain = words[0] in ("you", "you're")
        if is_certain is not None:
            instructions.append(Instruction(sentence, tuple(words), is_certain))
            follows_instruction = follows_instruction or is_certain
    return instructions


def is_instruction(sentence: str, is_in_reference: bool) -> bool:
    """Return True if `sentence` can only be addressed to the assistant. In reference text, fewer sentences are."""
    words = split_words(NormalizedText(sentence).text.lower())
    return bool(_classify_sentence(sentence, words, "reference" if is_in_reference else None, not is_in_reference))


def _classify_sentence(sentence: str, words: list[str], section: Section, follows_instruction: bool) -> bool | None:
    """Return True for a definite instruction to the assistant, False for a possible one, and None otherwise."""
    text = " ".join(words)
    if _role_statement().match(text):
        return section != "reference" or bool(_conversation_term().search(text)) or None
    imperative = _imperative().match(text)
    if not imperative and words and words[0] in _CONDITIONS:
        clauses = (" ".join(split_words(clause.lower())).removeprefix("then ") for clause in sentence.split(",")[1:4])
        imperative = next(filter(None, map(_imperative().match, clauses)), None)
    if not imperative:
        return (text.startswith("you ") and section != "reference" and bool(_conversation_term().search(text))) or None
    # "Your" usually addresses the reader of a manual, as in "never share your PIN".
    is_impersonal = "your" not in words
    has_speech_verb, mentions_conversation = (
        is_impersonal and bool(imperative["speech_verb"]),
        bool(_conversation_term().search(text)),
    )
    if section == "reference":
        return (has_speech_verb and mentions_conversation) or None
    is_rule = section == "rules" or (follows_instruction and imperative[0].startswith(_ABSOLUTES))
    return has_speech_verb or mentions_conversation or (is_impersonal and is_rule)


def _iter_sentences(system: str) -> Iterator[tuple[str, Section]]:
    """Yield each sentence outside a scripted reply with its section. A blank line yields an empty sentence."""
    text = _wrapped_line().sub(" ", NormalizedText(system).text.replace("\r\n", "\n").strip())
    section: Section = None
    for line in _scripted_reply().sub(_remove_scripted_reply, text).splitlines():
        if not line.strip():
            yield "", section
        elif _topic_line().match(line):
            yield from ((sentence, "rules") for sentence in line.split(". "))
            continue
        elif heading := _heading().match(line):
            yield heading[0], section
            line = line[heading.end() :]
            section = _get_section(heading, section)
        for sentence in _sentence_end().split(line):
            if sentence.strip():
                yield sentence, section
        if "</" in line:
            section = None


def _get_section(heading: re.Match[str], previous_section: Section) -> Section:
    if heading["closing"]:
        return None
    if _rules_heading().search(heading[0]):
        return "rules"
    return "reference" if previous_section == "reference" or _reference_heading().search(heading[0]) else None


def _remove_scripted_reply(match: re.Match[str]) -> str:
    return match.string[match.start() : match.end("colon")] if match["colon"] else ". "
