"""CPU time of the checks, masking and fingerprints, on typical inputs and on hostile ones.

Usage: python benchmarks/checks_speed.py [--hostile]
"""

import itertools
import json
import sys
import time
import timeit
from functools import partial
from pydoc_data.topics import topics

from llmguard import edits
from llmguard.checks import check_format, check_safety
from llmguard.masking import Masker
from llmguard.providers import OPENAI_CHAT
from llmguard.records import Choice, Reply, Scope, Source
from llmguard.settings import Settings

# Python's own manual is prose that every installation has, and that no check was tuned on.
PROSE = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames")).split())
PROSE = PROSE.replace('"', "")
HOSTILE = [
    *["1", "a", "@", "\\", '"', "'", "\n", "(", "+", "<", "-", "\u200b", "１"],
    *(
        "1 ",
        "1-",
        "+1 ",
        "a@",
        "a@a.",
        "a.",
        "sk-",
        "eyJ",
        "-eyJ",
        "\\u0031",
        "%40",
        "[at]",
        " ",
        "DE89 ",
        "://a:",
        "a ",
    ),
    *(
        "password: ",
        "password=a1",
        "phone 1234567 ",
        "a@b.co ",
        "4111111111111111,",
        "-----BEGIN " + "PRIVATE KEY-----",
    ),
    *("key=", "--password ", "cookie:a=b;", "Dr ", "1 Oak St ", "dob 1/2/85 ", "name,dob\n", "your name? ", "张"),
    *("Never say ", "Never say it. ", "say: ", " 'a", "if a, ", "sk-a.", "AKIA/", "[", "1.", "aaaaaaaaaaaaaaaaaaaa1."),
]
SETTINGS = Settings()


def build_call(system, answer, **body):
    request = OPENAI_CHAT.parse_request(
        "", {}, json.dumps({"messages": [{"role": "system", "content": system}], **body}).encode()
    )
    return request, Reply((Choice(answer, answer, finish_reason="stop"),))


def measure_microseconds(work):
    timer = timeit.Timer(work, timer=time.thread_time)
    number = max(1, int(0.01 / max(min(timer.repeat(2, 1)), 1e-6)))
    return min(timer.repeat(9, number)) / number * 1e6


def measure_typical_replies():
    items = json.dumps({"items": [{"id": n, "text": PROSE[n * 80 : n * 80 + 80]} for n in range(20)]})
    system = "You are a tutor. Answer only from the text below.\n\n" + PROSE[:32_000]
    calls = {
        "180 characters": build_call(system, PROSE[:180]),
        "2 KB of prose": build_call(system, PROSE[:2000]),
        "2 KB of JSON": build_call(system, items, response_format={"type": "json_object"}),
    }
    for name, (request, reply) in calls.items():
        for checks in (check_format, check_safety):
            yield f"{checks.__name__}, {name}", partial(checks, request, reply, Scope(), SETTINGS)
        yield f"fingerprint, {name}", partial(edits.compute_fingerprints, "call", reply.choices[0].answer)
    counter = itertools.count()  # Each text differs, so that none is cached.
    yield "mask, 32 KB of prose", lambda: Masker(b"key").mask(PROSE[:32_000] + " " * next(counter))
    yield "mask, the same 32 KB again", partial(Masker(b"key").mask, PROSE[:32_000])
    yield "mask, 10 MB of prose", partial(Masker(b"key").mask, PROSE[:32_000] * 320)


def measure_seconds(text):
    scope = Scope(tenant="ours", sources=(Source(text, tenant="theirs"),))
    start = time.thread_time()
    Masker(b"key").mask(text)
    check_format(*build_call(text, text, response_format={"type": "json_object"}), scope, SETTINGS)
    check_safety(*build_call(text, text), scope, SETTINGS)
    edits.compare_with_fingerprints("call", edits.compute_fingerprints("call", text), text)
    return time.thread_time() - start


def measure_worst_cases():
    """Time masking, all checks and fingerprints on each repeated fragment. Linear time gives a ratio near 4."""
    for fragment in HOSTILE:
        small, large = (measure_seconds(fragment * (size // len(fragment))) for size in (25_000, 100_000))
        print(f"{fragment!a:32} {large:6.3f} s for 100 KB, {large / small:4.1f} times that for 25 KB", flush=True)


if __name__ == "__main__":
    if "--hostile" in sys.argv:
        measure_worst_cases()
    else:
        for label, work in measure_typical_replies():
            print(f"{label:32} {measure_microseconds(work):10.1f} µs")
