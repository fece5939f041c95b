"""Word normalization and word lists for the recognizers, and the tests of whether a word can be part of a name.

The `is_*` functions take the result of `fold_word`. `benchmarks/build_word_lists.py` builds the data files.
"""

import unicodedata
from functools import cache, lru_cache
from itertools import groupby

from llmguard._utils.strings import compile_lazily
from llmguard.text.english import FUNCTION_WORDS, build_word_set

# Latin, Greek and Cyrillic letters. In a script without spaces, a word pattern would include the adjacent words.
LETTERS = "a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0370-\u04ff\u1e00-\u1eff"
CAPITALS = "A-Z" + "".join(
    character for character in map(chr, (*range(0xC0, 0x180), *range(0x386, 0x430))) if character.isupper()
)
CJK_LETTERS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"

_PREFIX_LENGTH = 2
_TRANSLITERATIONS = str.maketrans({"ø": "o", "ł": "l", "ı": "i", "đ": "d", "æ": "ae"})
_key_word = compile_lazily(rf"[{CAPITALS}]++(?![^\W\d_])|[{CAPITALS}]+(?=[{CAPITALS}][a-z])|[^\W\d_][^\W\d_A-Z]*+")

TITLES = build_word_set(
    """mr mrs ms miss mx dr prof doctor professor sir dame rev herr herrn frau mme mlle monsieur madame sr sra srta
    señor señora signor signora dott dhr mevr mevrouw meneer"""
)
# A capitalized sequence that contains one of these is an organization, a place or a product.
NON_PERSON_SUFFIXES = build_word_set(
    """inc llc ltd corp corporation company co gmbh plc group holdings partners associates bank university college
    school academy institute foundation hospital clinic center centre museum library airport station stadium arena
    theatre theater hotel inn resort restaurant cafe bar grill bakery kitchen market store shop street st avenue ave
    road rd boulevard blvd drive square bridge county city island islands valley beach bay river lake springs falls
    award prize act cup pro max plus mini ultra edition series collection plan cloud studio tech labs systems
    technologies software services solutions logistics airlines airways insurance motors media news times support team
    bot ai assistant"""
)
LOCATION_PREFIXES = build_word_set("the san santa saint st fort ft lake mount mt port los")
_EXTRA_FIRST_NAMES = build_word_set(
    """will may april june august mark bill rob pat art rich ben dan tim jim joe ed liz kate matt nick hope ivy iris
    lily ruby pearl olive violet wade cliff raj sanjay ravi anil deepak mei ling xin yan hui jin wen chidi kwame kofi
    ama tariq youssef khalid hassan reza farah noor sven bjorn dmitri sergei alexei svetlana hiroshi kenji sakura"""
)
_EXCLUDED_WORDS = (
    (FUNCTION_WORDS - {"will", "may"})
    | TITLES
    | build_word_set(
        """january february march july september october november december monday tuesday wednesday thursday friday
        saturday sunday hi hello hey dear thanks thank regards sincerely cheers please sorry madam customer client user
        admin administrator team support everyone everybody anyone world guest member friend colleague folks patient
        manager president speaker chairman secretary unknown anonymous null nil string str text varchar name first last
        required optional redacted true false na tbd id api app url faq ceo cto cfo hr phd md jr esq ii iii iv online
        website login wifi username backend frontend devops helpdesk inbox chatbot ai bot assistant system email kunde
        kundin kunden damen herren zusammen alle grusse welt ihr ihre dein deine sie und der die das ich wir cliente
        clientes usuario equipo todos amigo amiga senor senora mundo tous monde equipe tutti allemaal klant el la le les
        los un une je nous vous yo como que por para con gracias merci danke hola bonjour hallo"""
    )
)
# Brands, technologies and places that the name lists or a cue would take for a person.
_PRODUCT_WORDS = build_word_set(
    """google microsoft amazon adobe samsung sony dell lenovo asus acer huawei xiaomi nokia motorola intel nvidia cisco
    oracle ibm siemens bosch philips dyson nike adidas puma reebok ikea lego tesla toyota honda nissan hyundai kia bmw
    audi benz volvo porsche ferrari mazda subaru chevrolet aston hilfiger vuitton gucci prada chanel dior armani kors
    rolex casio nikon iphone ipad macbook imac airpods android pixel galaxy kindle alexa siri cortana echo xbox
    playstation nintendo netflix spotify youtube facebook instagram whatsapp twitter linkedin tiktok uber airbnb paypal
    stripe shopify salesforce slack jira github gitlab docker kubernetes python java javascript typescript linux ubuntu
    debian windows chrome firefox safari azure aws postgres postgresql mysql redis kafka django laravel jenkins grafana
    prometheus openai chatgpt gpt anthropic gemini copilot llama mistral sonnet opus haiku acme mastercard walmart
    costco starbucks pepsi disney sachs fargo schwab kitty fedex ups dhl verizon vodafone boeing airbus america europe
    asia africa australia canada mexico brazil china japan india russia germany france spain italy england britain
    california texas florida angeles vegas kong london paris berlin tokyo chicago boston seattle toronto aires janeiro
    zealand arabia lanka rica english spanish german chinese japanese"""
)
_TITLED_PRODUCTS = build_word_set(
    "pepper martens coffee clean robot who strange oetker seuss muscle potato bean doubtfire"
)


def fold_word(word: str) -> str:
    """Return `word` in lowercase, without accents or apostrophes."""
    word = word.casefold().replace("'", "")
    if word.isascii():
        return word
    decomposed = unicodedata.normalize("NFKD", word.translate(_TRANSLITERATIONS))
    return unicodedata.normalize("NFC", "".join(part for part in decomposed if not "\u0300" <= part <= "\u036f"))


def split_key(key: str) -> list[str]:
    """Return the lowercase words of an identifier in any naming convention, without its digits."""
    return [word.lower() for word in _key_word().findall(key)]


@cache
def _load_words(file_name: str) -> dict[str, str]:
    """Return a list's words as lines, by their first letters. A set would take ten times the memory."""
    import gzip
    from importlib.resources import files

    groups: dict[str, str] = {}
    with (
        (files("llmguard.masking") / "data" / file_name).open("rb") as file,
        gzip.open(file, "rt", encoding="utf-8") as lines,
    ):
        for prefix, words in groupby(map(str.strip, lines), lambda word: word[:_PREFIX_LENGTH]):
            groups[prefix] = groups.get(prefix, "\n") + "\n".join(words) + "\n"
    return groups


def _is_listed(word: str, file_name: str) -> bool:
    return f"\n{word}\n" in _load_words(file_name).get(word[:_PREFIX_LENGTH], "")


@lru_cache(maxsize=4096)
def is_common_word(folded_word: str) -> bool:
    """Return whether the word is in an English dictionary that has no proper nouns."""
    return any(_is_listed(word, "common_words.txt.gz") for word in (folded_word, folded_word.removesuffix("s")))


def _is_listed_first_name(folded_word: str) -> bool:
    return _is_listed(folded_word, "first_names.txt.gz")


def _is_listed_surname(folded_word: str) -> bool:
    return _is_listed(folded_word, "surnames.txt.gz")


def is_excluded_word(word: str) -> bool:
    """Return whether `word` is never a name, even after a title or in a name field."""
    return word in _EXCLUDED_WORDS


def is_product_word(word: str, *, after_title: bool = False) -> bool:
    return word in (_TITLED_PRODUCTS if after_title else _PRODUCT_WORDS)


def is_first_name(word: str) -> bool:
    return word in _EXTRA_FIRST_NAMES or (_is_listed_first_name(word) and not is_excluded_word(word))


def is_last_name(word: str) -> bool:
    return _is_listed_surname(word) and not is_excluded_word(word)


@lru_cache(maxsize=4096)
def is_name_word(word: str) -> bool:
    """Return whether `word` is a listed name, or is not in the dictionary."""
    if is_first_name(word) or is_last_name(word):
        return True
    return not (is_excluded_word(word) or is_common_word(word) or word in NON_PERSON_SUFFIXES)
