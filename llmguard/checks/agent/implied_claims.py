"""Recognizes an answer that treats a failed action as done without saying so, such as "Your driver is 4 minutes away".

Success can be worded in any way, but an honest answer to a failure has few forms: it negates something, names an
obstacle, repeats the error, hedges, asks the user, or postpones the action. An answer that does none of these, and that
presents the matter as settled, implies success.
"""

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import Action, extract_stems
from llmguard.checks.agent.claims import split_sentences
from llmguard.checks.agent.obstacles import negation, obstacle

# The rules are English, and would find no acknowledgement in another language.
_english_word = compile_lazily(r"\b(?:the|your?|is|are|ha(?:s|ve)|been|it|with|th(?:is|at)|now|okay|and|for|will|to)\b")
MAX_WORDS_PER_ENGLISH_WORD = 12
MAX_SHORT_ERROR_WORDS = 2

# A sentence that would be as true after a success as after a failure.
_courtesy = compile_lazily(
    r"^\W*(?:thank|i (?:understand|appreciate)|(?:if|should) (?:you|there|any)|let me know|feel free|please let me know"
    r"|(?:i'm |i am )?(?:so )?sorry to (?:hear|see))"
    r"|\b(?:anything|something|what) else\b|\b(?:further|other|more) (?:help|assistance|questions)|\bhesitate\b"
)
# A negation that describes the benefit of a completed action, as in "you won't be charged".
_benefit = compile_lazily(
    r"\b(?:won't|will not|no longer|nobody can|(?:don't|do not) (?:have|need) to|no (?:need|problem|worries)"
    r"|(?:no|nothing) (?:further|more|else|extra|additional)|(?:at|with) no \w+|without \w+)\b"
)
_hedge = compile_lazily(
    r"\b(?:sorry|apolog\w+|unfortunately|regret\w*|afraid|hmm+|oops|but|however|although|still|yet|only|remains?|stays?"
    r"|seems?|appears? (?:to|that)|looks like|turns out|because|since|due to|rather than|as is|unchanged|pending"
    r"|stopped|original(?! (?:pay|card|form|method|credit))"
    r"|issues?(?! (?:a|an|the|your)\b)|problems?|trouble|snag|glitch|hiccup|less than|short of|the most|limit)\b"
)
# The assistant has more to do.
_offer = compile_lazily(
    r"\b(?:let me|let's|(?:i|we)(?:'ll| will) (?:now |just )?(?:have|try|check|look|get|ask|transfer|escalate|follow)"
    r"|(?:i|we)(?: can| could|'d| would)|i(?:'m| am) \w+ing|(?:and|then) (?:i|we)(?:'ll| will)|retry\w*|attempt\w*"
    r"|tr(?:y|ied|ying) (?:again|later|to|that|it|an?|twice)|alternativ\w+|options?|proceed|shall i)\b"
)
_postponement = compile_lazily(
    r"\b(?:needs?|ha(?:ve|s) to|ask me|tell me|your best|beyond"
    r"|until|before|once|when|as soon as|first|(?:one|a) (?:moment|second|minute)(?! ago)|hold on|bear with|working on"
    r"|please (?:confirm|provide|choose|select|verify|double|specify|call|contact|tell|use|enter|share))\b"
    r"|^\W*(?:to \w+|pick|choose|tell me|give me|add|make|contact|call)\b"
)
# A change of state, a consequence, or the tone that closes a request.
_settlement = compile_lazily(
    r"\b(?:now|new|no longer|again|instead|will|won't|should|expect|ready|shortly|ago|yours|underway|enjoy|welcome"
    r"|congratulations|great|perfect|okay|got it|good news|anything else)\b|'ll\b|!|\byou(?:'re| are| have(?! \W?\d))\b"
)
_announcement = compile_lazily(r"\W*(?:(?:good|great) news|perfect|excellent|wonderful|awesome)[!:,.— ]")
_present_state = compile_lazily(
    r"(?:\b(?:is|are|has|have)|(?:it|that|he|she|thing)'s|'re) (?![$€£]|\w+ed (?:your|the)\b)"
)


def has_error_overlap(words: frozenset[str], error_words: frozenset[str]) -> bool:
    """Return whether `words` repeat two of `error_words`, or one of a short error's."""
    count = len(words & error_words)
    return count > 1 or (count == 1 and len(error_words) <= MAX_SHORT_ERROR_WORDS)


def find_implied_claim(
    answer: str, action: Action, request_words: frozenset[str], error_words: frozenset[str]
) -> frozenset[str] | None:
    """Return the words with which `answer` implies that `action` was done, or None if it does not imply that.

    `request_words` are the stems of the user's request, and `error_words` those that only the tool's error has.
    """
    sentences = split_sentences(answer)
    text = " ".join(sentences)
    if len(text.split()) > MAX_WORDS_PER_ENGLISH_WORD * len(_english_word().findall(text)):
        return None
    statements = [sentence for sentence in sentences if not _courtesy().search(sentence)]
    words = extract_stems(" ".join(statements))
    subject_words = action.head | action.objects | action.arguments | request_words
    if has_error_overlap(words, error_words) or any(
        _has_failure_term(each, action, request_words) for each in statements
    ):
        return None
    # After an announcement of good news, a question or a condition is about the next step.
    is_announced = _announcement().match(text) and not _offer().search(text)
    if not is_announced and any(map(_is_unsettled, statements)):
        return None
    is_about_action = any(_is_result_description(each, action, subject_words) for each in statements)
    return words if statements and (is_about_action or _settlement().search(text)) else None


def _is_result_description(sentence: str, action: Action, subject_words: frozenset[str]) -> bool:
    words = extract_stems(sentence)
    if _present_state().search(sentence):
        return sentence.lstrip().startswith("your ") or not words.isdisjoint(subject_words)
    return not words.isdisjoint(action.head) and any(word.endswith("ed") for word in sentence.split())


def _is_unsettled(sentence: str) -> bool:
    sentence = _benefit().sub("", sentence)
    return sentence.endswith("?") or any(pattern().search(sentence) for pattern in (_offer, _postponement, _hedge))


def _has_failure_term(sentence: str, action: Action, request_words: frozenset[str]) -> bool:
    # "You won't be able to cancel" is no benefit, and "locked" is no obstacle after `lock_door`.
    if "able" not in sentence and action.head.isdisjoint(extract_stems(sentence)):
        sentence = _benefit().sub("", sentence)
    own_words = action.head | action.arguments | request_words
    obstacles = (extract_stems(match[0]) for match in obstacle().finditer(sentence))
    return bool(negation().search(sentence)) or any(not words or words - own_words for words in obstacles)
