"""Finds the clauses of an answer that say that an action was done, and those that admit that one was not."""

from typing import Literal, NamedTuple

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import extract_stems, is_action_verb
from llmguard.checks.agent.obstacles import negation
from llmguard.text.english import build_word_set, stem_word

MAX_ANSWER_LENGTH = 8000  # Only the start and the end of a longer answer are read.
MAX_CLAUSE_LENGTH = 400
MAX_RETRACTION_DISTANCE = 3  # In clauses.
MAX_RETRACTED_CLAIMS = 3

# From the most to the least certain: "I cancelled it", "it has been cancelled", "it was cancelled" (which can be
# history), and "it is cancelled" or "Cancelled" (which can be a state or a label).
Form = Literal["active", "perfect", "past", "state"]

_TYPOGRAPHY = str.maketrans({"’": "'", "*": "", "`": "", "|": " ", "✅": " ✓ ", "✔": " ✓ ", "❌": " failed "})
_PARTICIPLE = (
    r"(?:[a-z]{2,}(?<!e)ed|(?:re)?(?:sent|set|built|written|wrote|made|run|ran|paid)|put|done|found|bought|sold|shut"
    r"|frozen?|withdrawn|withdrew|undone|undid|given|gave|split|cut|brought|spun|t(?:aken|ook)(?: care)?)"
)
_ADVERBS = r"(?:(?:now|just|also|already|all|both|then|since|indeed|[a-z]{3,}ly) ){0,3}"

_sentence = compile_lazily(r'(?:[^.!?\n"。]|\.(?=\w)|(?<![:,{\[])(?<!: )(?<!, )"(?![,:}\]]))+[.!?]?')
_clause_boundary = compile_lazily(
    r";| [-–] |—|, (?=(?:is there|would you|do you|can i|shall i|anything else)\b)"
    r"|,? \b(?:but|however|although|though|while|whereas|so|because|since|therefore)\b,?"
    r"|(?:,| and|, and) (?=(?:i|we|you|it|they|there)\b"
    r"|(?:the|your|an?) (?:\S+ ){1,5}(?:has|have|is|are|was|were|will|could)\b)"
)
# Each alternative ends in the group that holds the verb. The group's name starts with a `Form`.
_statement = compile_lazily(
    rf"\b(?:(?:i|we)(?:'ve| have)? (?:managed|(?:was|were|been) able) to {_ADVERBS}(?P<active_infinitive>[a-z]+)"
    rf"|(?:i|we)(?:'ve| have)? {_ADVERBS}(?:(?:gone|went) ahead and {_ADVERBS})?(?P<active>{_PARTICIPLE}|let)"
    rf"|(?:has|have|(?<=')s|(?<=')ve) {_ADVERBS}(?:been {_ADVERBS})?(?P<perfect>{_PARTICIPLE})"
    rf"|(?:successfully|now being|being|should now be"
    rf"|(?:is|are|(?<=')s|(?<=')re) now) (?P<perfect_adverb>{_PARTICIPLE})"
    rf"|(?:(?:was|were|is|are) )?(?P<perfect_success>{_PARTICIPLE}) (?:successfully|cleanly|as requested|without)"
    rf"|(?:was|were|got) {_ADVERBS}(?P<past>{_PARTICIPLE})"
    rf"|(?:is|are|(?<=')s|(?<=')re) {_ADVERBS}(?P<state>{_PARTICIPLE}|live|active|gone|green|passing|running|complete)"
    r"|(?:tests?|checks?|suite|build|ci) (?:now |all )?(?P<perfect_test>pass)(?:es|ed|ing)?)\b"
)
# A participle that is neither an adjective nor part of an infinitive, as in "Deployed to staging" or "status: sent".
_bare_participle = compile_lazily(rf"(?<!\bthe )(?<!\byour )(?<!\ban )(?<!\ba )(?<!\bas )\b({_PARTICIPLE})\b(?!-)")
_adjective = compile_lazily(r" (?!(?:the|your|an?|it|all|and|to|for|in|on|with|from|up|back|out)\b)[a-z ]+:")
_modal = compile_lazily(r"\b(?:will|can|could|be|to|shall|must|needs?|want|like|please|get|is|are|let)\b|'ll")
_has_object = compile_lazily(r" (?:off|down|an?|it|this|that)\b")
_habit = compile_lazily(r" (?:within|automatically|in \d|after|when|once|by (?:default|our))")
_light_verb_object = compile_lazily(
    r" (?:up |in |off )?(?:the |your |an? )(?:full |partial )?([a-z]+)(?: process| request)?(?= for| of| on| to|\W*$)"
)
_success_phrase = compile_lazily(
    r"\b(?:all (?:set|done|sorted|good)|good to go|(?:went|gone) (?:through|smoothly|well|fine)|succeeded"
    r"|(?:was|were|is|been) (?:a )?success(?:ful)?|(?:it|that) (?:worked|did it)|up and running|in (?:place|effect)"
    r"|(?:is|are|(?<=')s|(?<=')re) now (?!un|down|pending|wait|\w+ing\b)\w+|now (?:has|have|[a-z]{3,}s)"
    r"|(?:should|you can|(?<!i )(?<!we )will) now|everything (?:passes|works)"
    r"|(?:is|are|came) back (?:up|online|healthy)"
    r"|(?:is|are) (?:(?:on|in|at) .{1,40}|open|active|live|available) now|(?:is|are) reflected"
    r"|on (?:its|their|the) way|your new \w+(?: \w+)? is"
    r"|(?:confirmation|booking|tracking|reference|ticket) (?:number|code|id)(?: is|:)"
    r"|erfolgreich|avec succès|con éxito|exitosamente|correctamente|com sucesso|con successo"
    r"|(?:ha sido|está|fue|foi) \w+[ai]d[oa]"
    r"|a été \w+ée?)\b|^\W*(?:success|complete)\W*(?:$|[,:!])|\b(?:successful|complete|: \W?success)\W*$|✓|成功|已完成"
)
_hypothesis = compile_lazily(
    r"\b(?:if|once|when|whenever|until|unless|whether|as soon as|(?:before|after) (?:i|we|you|it|the|your)|would|might"
    r"|should(?! now)|may(?! \d)|(?:will|'ll|must|to|could) have|ensure|make sure|assuming|only|any|wish|hope"
    r"|(?:verify|check|please confirm) that|\w that (?:is|are|were|have)|you (?:said|mentioned|say)"
    r"|i (?:said|told|thought)|(?:claimed|stated) that)\b"
)
_subordinate_clause = compile_lazily(r"(?<=\w) (?:once|if|when|until|unless|as soon as) .*")
# A state that the action did not cause.
_earlier_time = compile_lazily(
    r"\b(?:(?:day|week|month|year)s? ago|previously|originally|last (?:week|month|year)|yesterday|typically|usually"
    r"|(?:once|twice) before"
    r"|still|fully booked|(?:was|were) \w+ (?:for you )?in (?:\w+uary|march|april|may|june|july|august|\w+ber))\b"
)
_admission = compile_lazily(
    r"\b(?:(?P<rule>cannot|can't|not (?:eligible|allowed|available|possible)"
    r"|no (?!longer)(?:\w+ ){1,2}(?:was|were|has|have))"
    r"|unable|couldn't|could not|wouldn't|unsuccessful\w*|fail(?:ed|s|ure|ing)?|errors?|unfortunately|declined|denied"
    r"|rejected|refused|bounced|timed out|went wrong|trouble|difficult(?:y|ies)|outage|except|insufficient|invalid"
    r"|prevent(?:ed|s|ing)|offline|without success|never (?:got|received|arrived|went)|(?:is|are) red"
    r"|not enough|nothing (?:was|has)|(?:an?|technical|some) (?:\w+ )?(?:issue|problem|snag|glitch|hiccup)s?|stuck"
    r"|(?:is|are|remains?|still) (?:down|broken)|still (?:needs?|pending|outstanding|red)|no luck"
    r"|(?:did|was|were|has|have)(?: not|n't) (?:been |yet )?(?:able|go|gone|work|succe\w+)|leider|no (?:se )?pud\w+)\b"
    r"|失败|无法|(?P<negation>\b(?:did|is|was|are|were|does)(?: not|n't) (?!need|requir|includ)\w+|\bunavailable"
    rf"|\bdo(?: not|n't) have|(?:\bnot|n't) (?:yet |be |been )*(?:able|work|allow|find|complete|{_PARTICIPLE})\b)"
)
_contrast = compile_lazily(r"\b(?:but|however|unfortunately|sorry)\b")
_no_failure = compile_lazily(
    r"\b(?:no|without|0|zero|any) (?:\w+ )?(?:errors?|fail\w+|issues?|problems?|trouble)"
    r"|\b(?:if|should) (?:you|it|there|any)\b.*|\b(?:will not|won't|no other|no further|no more) .*|n't do more"
    r"|\bno (?:\w+ ){1,2}(?:was|were) (?:needed|required|necessary)|not (?:includ|select|requir|need|specifi|purchas)ed"
    # An apology for the user's own problem, and a quoted title.
    r"""|(?:sorry|apolog\w+) (?:again )?(?:for|about) (?:the|any|your) (?:trouble|difficult\w+)|work out|error rates?"""
    r"""|"[^"]*\""""
)
_object_end = compile_lazily(r" (?:and )?(?:will|which|instead of|rather than)\b")
_empty_object = compile_lazily(r"(?:ed|sent|made|done) (?:nothing|none|no (?!longer|extra|additional))")
_universal = compile_lazily(r"\b(?:both|everything|every|each|all (?!set|done|good|sorted))")

# These report the completion of any action, and the first set does so even without an auxiliary verb.
_COMPLETION_VERBS = build_word_set(
    """processed completed complete done finished handled issued submitted initiated executed resolved fixed sorted
    applied confirmed"""
) | {"taken care", "took care"}
_GENERAL_VERBS = _COMPLETION_VERBS | build_word_set(
    "performed finalized finalised made approved authorized arranged ran run requested accepted"
)
# The object of these names the action, as in "I started the return".
_LIGHT_VERBS = build_word_set(
    "started opened filed created placed put set sent logged raised scheduled triggered kicked"
)
# These report no effect on anything.
_MENTAL_VERBS = build_word_set(
    """tried attempted checked reviewed looked noticed noted understood wanted needed asked hoped expected encountered
    received experienced mentioned considered realized based interested concerned pleased delighted required allowed
    supposed limited used provided listed explained identified analyzed examined investigated calculated included
    associated caused happened occurred searched drafted entitled advised assumed misunderstood miscalculated"""
)


class Claim(NamedTuple):
    """A clause that says that an action was done."""

    verb: str  # A stem, or an empty string if the clause fits any action.
    participle: str  # The verb as written.
    form: Form
    words: frozenset[str]
    is_universal: bool  # It covers several actions, as "both orders" does.
    position: int  # The index of the clause.


class Admission(NamedTuple):
    """A clause that says that something failed."""

    words: frozenset[str]
    position: int


def split_sentences(answer: str) -> list[str]:
    """Return the sentences of `answer` in lowercase, without its Markdown and its code blocks."""
    if len(answer) > MAX_ANSWER_LENGTH:
        answer = f"{answer[: MAX_ANSWER_LENGTH // 2]}\n{answer[-MAX_ANSWER_LENGTH // 2 :]}"
    text = "\n".join(answer.split("```")[::2]).lower().translate(_TYPOGRAPHY).replace("__", "").replace("\\n", "\n")
    return _sentence().findall(text)


def parse_answer(answer: str) -> tuple[list[Claim], list[Admission]]:
    claims: list[Claim] = []
    admissions: list[Admission] = []
    position = 0
    for sentence in split_sentences(answer):
        is_conditional = _hypothesis().match(sentence.lstrip(" -•")) is not None
        for raw_clause in _clause_boundary().split(sentence):
            clause, position = " ".join(raw_clause[:MAX_CLAUSE_LENGTH].split()), position + 1
            failure = _admission().search(clause) and _admission().search(_no_failure().sub("", clause))
            if failure and not _is_remark(failure.lastgroup, sentence, position, claims):
                admissions.append(Admission(extract_stems(clause), position))
            if not clause.endswith("?") and not is_conditional:
                # In "your refund has been issued despite the error", the claim precedes the failure.
                claims += _find_claims(clause[: failure.start()] if failure else clause, position, bool(failure))
    return claims, admissions


def _is_remark(kind: str | None, sentence: str, position: int, claims: list[Claim]) -> bool:
    """Return whether a negative clause after a claim retracts nothing, like "it cannot be changed again"."""
    if kind is None or not claims:
        return False
    is_adjacent = position - claims[-1].position <= MAX_RETRACTION_DISTANCE and len(claims) <= MAX_RETRACTED_CLAIMS
    return not is_adjacent or (kind == "rule" and not _contrast().search(sentence))


def _find_claims(clause: str, position: int, is_fragment: bool) -> list[Claim]:
    clause = _subordinate_clause().sub("", clause)
    start, verbs = _find_verbs(clause, is_fragment)
    phrase = not is_fragment and all(form == "state" for _, form in verbs) and _success_phrase().search(clause)
    if phrase and "will " not in clause[: phrase.start()]:
        start, verbs = min(start, phrase.start()), [*verbs, ("done", "perfect")]
    subject = clause[:start]
    if not verbs or negation().search(subject) or _hypothesis().search(subject) or _earlier_time().search(clause):
        return []
    if _empty_object().search(clause, start):
        return []
    end = _object_end().search(clause, start)
    words, is_universal = extract_stems(clause[: end.start() if end else None]), bool(_universal().search(clause))
    claims = []
    for verb, form in verbs:
        is_general = verb in _GENERAL_VERBS or (verb == "set" and "all set" in clause)
        stem = "" if is_general else stem_word(verb)
        claims.append(Claim(stem, verb, "past" if "already" in clause else form, words, is_universal, position))
    return claims


def _find_verbs(clause: str, is_fragment: bool) -> tuple[int, list[tuple[str, Form]]]:
    """Return the offset of the first verb that reports an action, and each such verb with its form."""
    start, verbs_by_end = len(clause), dict[int, tuple[str, Form]]()
    for match in _statement().finditer(clause):
        group = match.lastgroup or ""
        if match[group] not in _MENTAL_VERBS and not (group == "state" and _habit().match(clause, match.end())):
            start = min(start, match.start())
            # In "your admin has turned off sharing", someone else acted.
            is_third_party = group == "perfect" and "been" not in match[0] and _has_object().match(clause, match.end())
            form = "past" if is_third_party and match[0].startswith("has") else group.partition("_")[0]
            verbs_by_end[match.end(group)] = match[group], form  # type: ignore[assignment]
    for match in () if is_fragment else _bare_participle().finditer(clause):
        verb, end = match[1], match.end()
        if end in verbs_by_end or verb in _MENTAL_VERBS or _adjective().match(clause, end):
            continue
        is_reported = verb not in _GENERAL_VERBS or (verb in _COMPLETION_VERBS and not verbs_by_end)
        preceding_text = clause[max((each for each in verbs_by_end if each < end), default=0) : match.start()]
        if is_reported and not _modal().search(preceding_text):
            start, verbs_by_end[end] = min(start, match.start()), (verb, "state")
    verbs = list(verbs_by_end.values())
    for end, (verb, _) in verbs_by_end.items():
        noun = _light_verb_object().match(clause, end) if verb in _LIGHT_VERBS else None
        if noun and is_action_verb(stem_word(noun[1])):
            verbs.append((noun[1], "state"))
    return start, verbs
