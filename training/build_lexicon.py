"""Build llmguard/text/data/lexicon.tsv.gz from WordNet 3.0.

python -m training.build_lexicon /usr/share/wordnet     # Debian's wordnet-base
"""

import gzip
import math
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from llmguard.text.english import stem_word

OUTPUT_PATH = Path(__file__).parents[1] / "llmguard/text/data/lexicon.tsv.gz"
PARTS_OF_SPEECH = {"noun": "n", "verb": "v", "adj": "a", "adv": "r"}
MAX_SENSES = 4  # Rare senses would make nearly any two words synonyms.
MIN_FREQUENCY = 3  # Rarer words are listed without their synonyms.
# Similar, broader, same verb group, see also, derived, pertains, attribute.
SYNONYM_POINTERS = {"&", "@", "$", "^", "+", "\\", "="}


class Synset(NamedTuple):
    words: list[str]
    pointers: list[tuple[str, str, int, int]]  # Kind, target, and the words' numbers (0: all of them).
    gloss: str


def read_entries(path):
    return (line for line in path.read_text().splitlines() if not line.startswith(" "))


def read_synsets(directory):
    synsets = {}
    for name, part in PARTS_OF_SPEECH.items():
        for line in read_entries(directory / f"data.{name}"):
            head, _, gloss = line.partition("|")
            cells = head.split()
            end = 4 + 2 * int(cells[3], 16)
            rest = cells[end + 1 : end + 1 + 4 * int(cells[end])]
            pointers = [
                (kind, target_part.replace("s", "a") + offset, int(ends[:2], 16), int(ends[2:], 16))
                for kind, offset, target_part, ends in zip(*[iter(rest)] * 4, strict=True)
            ]
            synsets[part + cells[0]] = Synset([word.split("(")[0] for word in cells[4:end:2]], pointers, gloss)
    return synsets


def read_senses(directory, synsets):
    """Return the most frequent senses of each alphabetic word."""
    senses = defaultdict(list)
    for name, part in PARTS_OF_SPEECH.items():
        for line in read_entries(directory / f"index.{name}"):
            word, _, count, *cells = line.split()
            ids = [part + offset for offset in cells[-int(count) :] if word in synsets[part + offset].words]
            if word.isalpha() and ids:
                senses[word] += ids[:MAX_SENSES]
    return senses


def read_irregular_forms(directory, senses):
    pairs = (line.split()[:2] for name in ("noun", "verb") for line in read_entries(directory / f"{name}.exc"))
    ambiguous = {"left", "ground", "rose", "saw", "bit", "lay", "wound", "bore", "media", "data", "bound", "fell"}
    return {
        form: stem_word(base)
        for form, base in pairs
        if form.isalpha()
        and base in senses
        and stem_word(form) != stem_word(base)
        and form not in ambiguous - {"rose", "fell"}
    }


def iter_linked_words(word, synset, synsets, kinds):
    for kind, target, source_number, target_number in synset.pointers:
        if kind in kinds and (not source_number or synset.words[source_number - 1] == word):
            words = synsets[target].words
            yield from [words[target_number - 1]] if target_number else words[:3]


def iter_antonyms(synset, synsets):
    """Yield the antonyms of `synset`, or else those of the adjectives that it is similar to."""
    heads = [synsets[target] for kind, target, _, _ in synset.pointers if kind == "&"]
    direct = any(kind == "!" for kind, *_ in synset.pointers)
    for neighbor in [synset] if direct else heads:
        for kind, target, _, _ in neighbor.pointers:
            if kind == "!":
                yield from synsets[target].words[:3]


def main(directory):
    synsets = read_synsets(directory)
    senses = read_senses(directory, synsets)
    forms = read_irregular_forms(directory, senses)
    words = (word for synset in synsets.values() for word in re.findall("[a-z]+", synset.gloss))
    frequencies = Counter(forms.get(word) or stem_word(word) for word in words)
    synonyms, antonyms = defaultdict(set), defaultdict(set)
    for word, ids in senses.items():
        for synset in (synsets[key] for key in ids):
            neighbors = [*synset.words, *iter_linked_words(word, synset, synsets, SYNONYM_POINTERS)]
            for table, others in ((synonyms, neighbors), (antonyms, iter_antonyms(synset, synsets))):
                for other in others:
                    first, second = stem_word(word), stem_word(other)
                    if (
                        other in senses
                        and first != second
                        and min(frequencies[first], frequencies[second]) >= MIN_FREQUENCY
                    ):
                        table[first].add(second)
                        table[second].add(first)
    lines = [f"={form}\t{base}" for form, base in sorted(forms.items())]
    for key in sorted({stem_word(word) for word in senses}):
        related = " ".join(sorted(synonyms[key] - antonyms[key]))
        lines.append(f"{key}\t{round(math.log2(1 + frequencies[key]))}\t{related}\t{' '.join(sorted(antonyms[key]))}")
    OUTPUT_PATH.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
