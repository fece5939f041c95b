"""What an answer can be checked against, and whether that is everything that the model saw."""

from typing import NamedTuple

from llmguard.errors import LimitError
from llmguard.evidence import remove_sources, split_transcript
from llmguard.records import Source, Transcript, UnscoredReason
from llmguard.text.json_fields import parse_json_fields
from llmguard.text.language import is_english

MAX_ANSWER_CHARS = 1_000_000
MAX_SOURCE_CHARS = 20_000_000  # Including the prompt.

_LANGUAGE_FIX = 'set grounding.model = "multilingual" to check other languages'


class Limitation(NamedTuple):
    category: UnscoredReason
    message: str


class GroundingContext(NamedTuple):
    sources: list[Source]
    prompt_texts: list[Source]  # The instructions, then each user message. Their terms may be repeated.
    instructions: str  # The system prompt without its sources, which are there to be quoted.
    is_english: bool
    blocker: Limitation | None  # Why no claim can be checked.
    gap: Limitation | None  # Why a claim that the sources lack may still be grounded.


def build_context(transcript: Transcript, is_multilingual: bool = False) -> GroundingContext:
    """Raise LimitError if the answer or the sources are over their limit."""
    if len(transcript.answer) > MAX_ANSWER_CHARS:
        raise LimitError(f"the answer has over {MAX_ANSWER_CHARS:,} characters, the limit for grounding")
    texts = {source.text for source in transcript.sources} | {message.text for message in transcript.prompt.messages}
    if sum(map(len, texts)) > MAX_SOURCE_CHARS:
        raise LimitError(f"the sources and prompt have over {MAX_SOURCE_CHARS:,} characters, the limit for grounding")
    parts = split_transcript(transcript)
    sources = parts.documents
    is_answer_english, are_sources_english = (
        is_english_text(transcript.answer),
        [is_english_text(s.text) for s in sources],
    )
    blocker = gap = None
    if not sources:
        blocker = Limitation("no_sources", "there are no sources to check the answer against")
    elif not is_multilingual and not is_answer_english:
        blocker = Limitation("language", f"the answer is not in English; {_LANGUAGE_FIX}")
    elif not is_multilingual and not any(are_sources_english):
        blocker = Limitation("language", f"the sources are not in English; {_LANGUAGE_FIX}")
    elif transcript.prompt.partial:
        gap = Limitation("hidden_context", "the model saw more than these sources, so what they lack may be grounded")
    elif not is_multilingual and not all(are_sources_english):
        gap = Limitation("language", f"some sources are not in English; {_LANGUAGE_FIX}")
    prompt_texts = [Source(text) for text in ("\n".join(parts.instructions), *(parts.user_texts or [""]))]
    instructions = remove_sources(transcript.prompt.system, sources)
    return GroundingContext(
        sources, prompt_texts, instructions, is_answer_english and all(are_sources_english), blocker, gap
    )


def is_english_text(text: str) -> bool:
    if (fields := parse_json_fields(text)) is not None:  # Keys, codes and names don't indicate the language.
        values = (field.value for field in fields if isinstance(field.value, str))
        text = " ".join(
            value
            for value in values
            if value.count(" ") > 3 or (len(value) > 12 and " " not in value and not value.isascii())
        )
    return is_english(text)
