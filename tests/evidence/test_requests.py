"""Complete requests, annotated in requests.txt, and the parts of a prompt that are not evidence."""

import re
from pathlib import Path

import pytest

from llmguard.evidence import find_sources, split_transcript
from llmguard.records import Message, Prompt, Transcript

REQUESTS = dict(
    request.split("\n", 1) for request in Path(__file__).with_name("requests.txt").read_text("utf-8").split("\n@@ ")[1:]
)
GENERIC_ANSWER = "The first step is to read about the topic, then write a plan with 3 goals for the next 10 days."


def parse_transcript(request, answer=GENERIC_ANSWER):
    _, *fields = re.split(r"^@(\w+)\n", re.sub("[⟦⟧‹›]", "", request), flags=re.MULTILINE)
    messages = [Message(role, text.strip()) for role, text in zip(fields[::2], fields[1::2], strict=True)]
    return Transcript(answer, Prompt(tuple(messages)))


def list_sentences(text):
    return [sentence.strip() for sentence in re.split(r"(?<=[.?!])\s|(?<=[。？])|\n", text) if sentence.strip()]


def is_prose(sentence):
    return len(re.findall(r"[^\W\d]+ ", sentence)) >= 5 or len(re.findall("[\u3040-\u9fff]", sentence)) > 12


@pytest.mark.parametrize("name", [name for name, request in REQUESTS.items() if "⟦" in request])
def test_the_marked_sentences_are_the_only_evidence(name):
    request = REQUESTS[name]
    expected = list_sentences("\n".join(re.findall("⟦(.*?)⟧", request, re.DOTALL)))
    unexpected = filter(is_prose, list_sentences(re.sub("⟦.*?⟧|‹.*?›", "\n", request, flags=re.DOTALL)))
    evidence = "\n".join(source.text for source in find_sources(parse_transcript(request, expected[0])))
    assert [sentence for sentence in expected if sentence not in evidence] == []
    assert [sentence for sentence in unexpected if sentence in evidence] == []


@pytest.mark.parametrize("name", [name for name, request in REQUESTS.items() if "⟦" not in request])
def test_a_request_with_no_marked_sentence_has_no_evidence(name):
    assert find_sources(parse_transcript(REQUESTS[name])) == []


@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("solved examples in the system prompt", "1793"),
        ("application-specific tags", "nine dollars"),
        ("documents after an example", "twelve dollars"),
        ("classification with an example turn", "blender"),
        ("few-shot questions", "Lima"),
    ],
)
def test_an_example_is_neither_an_instruction_nor_user_text(name, example):
    parts = split_transcript(parse_transcript(REQUESTS[name]))
    assert example in REQUESTS[name]
    assert example not in "\n".join([*parts.instructions, *parts.user_texts])


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize("unit", ["<context>", "Context:\n", "```x\n", "\n", "Document('"])
def test_a_document_is_found_beside_a_large_malformed_message(role, unit):
    document = "<context>The kettle boils a litre of water in three minutes.</context>"
    messages = (Message("system", document), Message(role, unit * (200_000 // len(unit))), Message("user", "How fast?"))
    assert "three minutes" in find_sources(Transcript(GENERIC_ANSWER, Prompt(messages)))[0].text
