"""Build the word lists in llmguard/masking/data.

Usage: python benchmarks/build_word_lists.py /usr/share/dict/american-english-small

The dictionary is SCOWL's, from the Debian package wamerican-small. The names are those of the `faker` package.
"""

import gzip
import importlib
import sys
from pathlib import Path

from llmguard.masking.words import fold_word

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "llmguard" / "masking" / "data"
LOCALES = """cs_CZ da_DK de_DE en_GB en_IE en_IN en_KE en_NG en_NZ en_PK en_US es_ES es_MX fi_FI fr_DZ fr_FR ig_NG it_IT
ja_JP nl_NL no_NO pl_PL pt_BR ro_RO ru_RU sv_SE tr_TR vi_VN yo_NG zh_CN""".split()  # noqa: SIM905
# A name that is also a dictionary word is kept only if it is common in English.
ENGLISH_LOCALES = ("en_US", "en_GB")
# Dictionary words that are far more often names.
OBSCURE_WORDS = {"maria", "peter", "martin", "sally", "harry", "smith", "mike", "carol", "lee", "warren", "derrick"}
FIRST_NAME_ATTRIBUTES = ("first_names", "first_names_male", "first_names_female", "first_romanized_names")
SURNAME_ATTRIBUTES = ("last_names", "last_romanized_names")


def collect_names(attributes, dictionary):
    names = set()
    for locale in LOCALES:
        provider = importlib.import_module(f"faker.providers.person.{locale}").Provider
        for attribute in attributes:
            for name in map(fold_word, getattr(provider, attribute, ())):
                is_alphabetic = len(name) > 1 and name.isalpha() and max(name) < "\u0500"
                if is_alphabetic and (name not in dictionary or locale in ENGLISH_LOCALES):
                    names.add(name)
    return names


def write_words(file_name, words):
    (OUTPUT_DIRECTORY / file_name).write_bytes(gzip.compress("\n".join(sorted(words)).encode(), mtime=0))
    print(f"{file_name}: {len(words):,} words")


if __name__ == "__main__":
    entries = Path(sys.argv[1]).read_text(encoding="utf-8").split()
    dictionary = {fold_word(entry) for entry in entries if entry.islower() and entry.isalpha()} - OBSCURE_WORDS
    write_words("common_words.txt.gz", {word for word in dictionary if word[-1] != "s" or word[:-1] not in dictionary})
    write_words("first_names.txt.gz", collect_names(FIRST_NAME_ATTRIBUTES, dictionary))
    write_words("surnames.txt.gz", collect_names(SURNAME_ATTRIBUTES, dictionary))
