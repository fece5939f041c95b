"""Recall and false alarms of masking, and its effect on the grounding of faithful answers.

Usage: python benchmarks/masking_accuracy.py [--show] [FILE...]

Recall and false alarms are measured on masking_cases.txt. A FILE has JSON lines of {query, context, answer,
hallucinated}; for each, the script counts the faithful answers with a surrogate that their context and query lack.
"""

import argparse
import json
import re
import time
from collections import defaultdict
from pathlib import Path

from llmguard.masking import Masker
from llmguard.masking.matches import SURROGATE
from llmguard.masking.secrets import find_credentials
from llmguard.text.normalization import NormalizedText

CASES_PATH = Path(__file__).with_name("masking_cases.txt")
TOKEN = "h7Rk2VqZ9xLm4TbW8cNd3FsY6gJp1QaE"
MASKER = Masker(b"benchmark")


def read_cases():
    cases = defaultdict(list)
    for line in CASES_PATH.read_text(encoding="utf-8").splitlines():
        if re.fullmatch(r"\[[\w ]+\]", line):
            section = line[1:-1]
        elif not line.startswith("# "):
            cases[section].append(line.replace("TOKEN32", TOKEN).replace("⏎", "\n"))
    return cases


def remove_markers(case):
    return re.sub("[«»]", "", case)


def is_masked_correctly(case):
    """Return whether every marked word is removed, or, for a case without markers, whether it is unchanged."""
    masked = MASKER.mask(remove_markers(case))
    if "«" not in case:
        return masked == case
    unmarked_text, remaining_text = re.sub("«.*?»", " ", case), SURROGATE.sub(" ", masked)
    words = re.findall(r"\w+", " ".join(re.findall("«(.*?)»", case)))
    return all(remaining_text.count(word) <= unmarked_text.count(word) for word in words)


def has_certain_credential(case):
    return any(not match.is_uncertain for match in find_credentials(NormalizedText(remove_markers(case))))


def measure_cases(show):
    for section, cases in read_cases().items():
        errors = [case for case in cases if not is_masked_correctly(case)]
        outcome = "unchanged" if section == "ordinary" else "masked"
        credential_count = sum(map(has_certain_credential, cases))
        print(f"{section:32} {len(cases) - len(errors):3} of {len(cases)} {outcome}, {credential_count} fail `secrets`")
        for case in errors if show else ():
            print(f"    {MASKER.mask(remove_markers(case))!r}")


def measure_faithful_answers(path, show):
    rows = [row for row in map(json.loads, path.read_bytes().splitlines()) if not row["hallucinated"]]
    masked_count = unmatched_count = character_count = 0
    start = time.thread_time()
    for row in rows:
        texts = [row["answer"], str(row["context"]), row["query"]]
        answer, context, query = MASKER.mask_all(texts)
        surrogates = set(SURROGATE.findall(answer))
        character_count += sum(map(len, texts))
        masked_count += bool(surrogates)
        if surrogates - set(SURROGATE.findall(context + query)):
            unmatched_count += 1
            if show:
                print(f"    {row['id']}: {answer!r}")
    milliseconds = (time.thread_time() - start) / character_count * 1e6
    print(
        f"{path.name}: {len(rows)} faithful answers, {masked_count} with a surrogate, {unmatched_count} with one that "
        f"the context and query lack; {milliseconds:.1f} ms of CPU per 1,000 characters"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--show", action="store_true", help="print each case that is wrong")
    arguments = parser.parse_args()
    measure_cases(arguments.show)
    for file in arguments.files:
        measure_faithful_answers(file, arguments.show)
