"""Closed classes of English words, and a light stemmer."""

import re

_BRITISH_SUFFIX = re.compile(r"(?<=\w{3})(?:our(?=$|s$|ed$|ing$|ite|abl|ful)|[iy]s(?=e$|e[sd]$|ing$|ation)|tre(?=s?$))")
_AMERICAN_SUFFIXES = {"our": "or", "is": "iz", "ys": "yz", "tre": "ter"}
_INFLECTIONS = (("ically", "ic"), ("ily", "y"), ("ied", "y"), ("ing", ""), ("eed", "eed"), ("ed", ""), ("ly", ""))
_VOWEL = re.compile("[aeiouy]")


def stem_word(word: str) -> str:
    """Remove the inflection from a lower-case `word`. The result need not be a word; the lexicon is keyed by it."""
    word = _strip_plural(_BRITISH_SUFFIX.sub(lambda match: _AMERICAN_SUFFIXES[match[0]], word))
    for suffix, replacement in _INFLECTIONS:
        if word.endswith(suffix):
            root = word[: -len(suffix)] + replacement
            if len(root) > (3 if suffix == "ly" else 2) and _VOWEL.search(root):
                word = root
            break
    if len(word) > 3 and (word[-1] == "e" or (word[-1] == word[-2] and word[-1] not in "s0123456789")):
        return word[:-1]
    return word


def _strip_plural(word: str) -> str:
    if len(word) > 4 and word.endswith("ies"):
        return word[:-3] + "y"
    if len(word) > 3 and word.endswith("s") and not word.endswith(("ss", "us", "is", "news")):
        return word[:-1]
    return word


def build_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def build_stem_set(words: str) -> frozenset[str]:
    return frozenset(map(stem_word, words.split()))


NEGATORS = build_word_set(
    "not no never neither nor none cannot without nobody nothing unable lack lacks lacked lacking"
)
CLAUSE_OPENERS = build_word_set(
    """but however although though whereas while yet despite except unless instead because since so which who when if
    until"""
)
FUNCTION_WORDS = (
    NEGATORS
    | CLAUSE_OPENERS
    | build_word_set(
        """a an the this that these those there here i me my mine myself it its itself he him his himself she her hers
        herself they them their theirs themselves we us our ours ourselves you your yours yourself one ones is am are
        was were be been being do does did done doing have has had having will would shall should can could may might
        must of in on at to for from by with as into onto about around through throughout during between among within
        upon via per across along toward towards and or than then also too very just such some any each other another
        both either what whom whose where why how whether s t d m re ve ll etc eg ie up out off own same get gets got
        getting yes yeah yep oh well ok okay um uh really quite even still now mr mrs ms dr vs something someone"""
    )
)

# Stems of the words that introduce or connect content, and state no fact themselves.
DISCOURSE_STEMS = build_stem_set(
    """according based passage article text document source context information data provided given summary summarize
    summarise mention state say said tell told note report describe discuss explain highlight emphasize suggest
    indicate add additionally addition furthermore moreover overall finally lastly firstly secondly therefore thus hence
    meanwhile currently specifically particularly generally approximately roughly nearly almost include including
    follow following example instance various variety several range different certain specific answer question step
    sure please simply unfortunately sorry regarding related conclusion conclude author use used using make made take
    took provide offer way thing need able word actually ago"""
)

# Pairs of stem sets with opposite meanings, which supplement WordNet's antonyms.
ANTONYM_GROUPS = tuple(
    (build_stem_set(first), build_stem_set(second))
    for first, second in (
        (
            "up increase rise grow growth gain climb raise boost surge jump soar higher improve enhance maximize",
            "down decrease fall drop decline reduce shrink shrank lower cut plunge slump hinder impair worsen minimize",
        ),
        ("more greater larger bigger above over exceed", "less fewer smaller below under"),
        ("maximum max most highest largest", "minimum min least lowest smallest"),
        ("before earlier prior", "after later"),
        ("allow permit approve accept grant", "prohibit forbid ban deny reject refuse disallow decline"),
        ("required mandatory compulsory", "optional voluntary"),
        ("buy purchase bid", "sell"),
        ("profit", "loss"),
        ("win", "lose"),
        ("enable", "disable"),
        ("better best", "worse worst"),
        ("faster quicker", "slower"),
        ("longer", "shorter"),
        ("succeed success successful pass", "fail failure unsuccessful"),
        ("cheap cheaper affordable inexpensive", "expensive costly"),
        ("safe", "unsafe dangerous"),
    )
)
