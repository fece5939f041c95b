"""Find the evidence for an answer: the declared sources, the tool results, and the documents in the prompt.

Instructions, few-shot examples, the model's earlier answers and the user's question are not evidence.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmguard.evidence import phrases
from llmguard.evidence.sections import Section, remove_tags, split_message
from llmguard.records import Message, Source, Transcript
from llmguard.text.english import DISCOURSE_STEMS, FUNCTION_WORDS, stem_word
from llmguard.text.sentences import split_sentences
from llmguard.text.tokenizer import split_words

MIN_PASTED_WORDS = 25  # For text that a user sends with no label and no introduction.
MIN_UNEXPECTED_WORDS = 100  # The same, if the prompt has other documents or the user writes in the first person.
TOOL_LABELS = _RESULT_LABEL, _ERROR_LABEL = "Result of ", "Error from "
MIN_DOCUMENT_BYTES = 48
MIN_SHARED_TERMS = 2  # Between the exchange and a system prompt's unlabeled facts, for those to be evidence.
MAX_SCANNED_CHARS = 20_000  # From each end of a text; the middle of a longer one is a document.
MAX_INLINE_CHARS = 2000  # Searching a prompt costs about a microsecond a character.
MAX_QUOTED_SOURCES = 500  # To remove from the prompt, each at the cost of a pass over it.

_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*+\n|\n[-=_]{3,}+[ \t\r]*+(?:\n|$)")
_PLACEHOLDER = re.compile(r"\W*+(?:(?<=\{)\w++\}|none|null|n/a|no \w++(?: \w++){0,4} (?:found|available))?\W*+", re.I)
_TABLE = re.compile(r"(?:^[^\n,|\t;]*+(?:(?:[|\t]|[,;](?! ))[^\n,|\t;]*+)++(?:\n|\Z)){3}", re.MULTILINE)
_UNSPACED_BIGRAM = re.compile(r"(?=([\u30a0-\u30ff\u4e00-\u9fff]{2}))")


@dataclass
class PromptParts:
    documents: list[Source] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    user_texts: list[str] = field(default_factory=list)  # One for each user message, without its documents.


def find_sources(transcript: Transcript) -> list[Source]:
    """Return the non-blank sources of `transcript`. An answer can be checked only if there are some."""
    return split_transcript(transcript).documents


def may_have_sources(transcript: Transcript) -> bool:
    """Return False if `transcript` certainly has no sources. The time is bounded, for the application's process."""
    tool_results = (message for message in transcript.prompt.messages if message.role == "tool")
    if any(source.text.strip() for source in transcript.sources) or any(each.text.strip() for each in tool_results):
        return True
    prompt_chars = sum(len(message.text) for message in transcript.prompt.messages if message.role != "assistant")
    return prompt_chars > MAX_INLINE_CHARS or bool(find_sources(transcript))


def list_prompt_sources(transcript: Transcript) -> list[Source]:
    """Return the sources for `prompt_as_source`: the instructions too, and the user's text if it is all there is."""
    parts = _split_prompt(transcript, ())
    texts = [*parts.instructions]
    if not parts.documents:
        texts += [text for text in parts.user_texts if not text.rstrip().endswith(("?", "？"))]
    return [*parts.documents, *(Source(text) for text in texts if text.strip())]


def split_transcript(transcript: Transcript) -> PromptParts:
    """Return the sources and the rest of the prompt. If sources are declared, the prompt's documents are not added."""
    declared = [source for source in transcript.sources if source.text.strip()]
    parts = _split_prompt(transcript, declared)
    if declared:
        parts.instructions += [source.text for source in parts.documents]
        parts.documents = declared
    known = {source.text for source in parts.documents}
    messages = transcript.prompt.messages
    names = {call.id: call.name for message in messages for call in message.tool_calls if call.id}
    results = (each for each in messages if each.role == "tool" and each.text.strip() and each.text not in known)
    parts.documents += dict.fromkeys(
        _label_tool_result(each.text, each.tool_name or names.get(each.tool_call_id or ""), each.is_error)
        for each in results
    )
    return parts


def _label_tool_result(text: str, tool_name: str | None, is_error: bool) -> Source:
    """Name the tool in its result, since `{"status": "ok"}` alone doesn't say what succeeded. JSON stays JSON."""
    if not tool_name:
        return Source(text)
    label = (_ERROR_LABEL if is_error else _RESULT_LABEL) + re.sub(r"[\W_]+", " ", tool_name)
    return Source(
        f'{{"{label}": {text}}}' if text.startswith(("{", "[")) and text.endswith(("}", "]")) else f"{label}:\n{text}"
    )


def remove_sources(text: str, sources: Sequence[Source]) -> str:
    for source in sources[:MAX_QUOTED_SOURCES]:
        if len(source.text) > 20:
            text = text.replace(source.text, "\n")
    return text


@dataclass
class _Facts:
    """The text of a system prompt that is neither labeled as a document nor addressed to the model."""

    texts: list[str] = field(default_factory=list)
    statements: list[str] = field(default_factory=list)  # The sentences of `texts` that cannot be instructions.


def _split_prompt(transcript: Transcript, declared: Sequence[Source]) -> PromptParts:
    parts, facts = PromptParts(), _Facts()
    messages = _remove_example_turns(transcript.prompt.messages)
    system_texts, user_texts = (
        [remove_sources(message.text, declared) for message in messages if message.role == role]
        for role in ("system", "user")
    )
    for text in system_texts:
        _add_system_message(text, parts, facts)
    instructions = "\n".join(parts.instructions)
    has_sources = bool(parts.documents or declared) or any(message.role == "tool" for message in messages)
    turns = [_split_user_message(text, has_sources, text is user_texts[-1]) for text in user_texts]
    question = turns[-1].user_texts[0] if turns else ""

    if has_sources or any(turn.documents for turn in turns) or _are_relevant(facts, instructions, question, transcript):
        parts.documents += [Source("\n".join(facts.texts))] if facts.texts else []
    else:
        parts.instructions += facts.texts

    task = "\n".join(system_texts)[: phrases.MAX_REQUEST_CHARS]
    is_json = transcript.answer.lstrip().startswith(("{", "[", "```json"))
    has_documents = bool(parts.documents) or any(turn.documents for turn in turns[-1:])
    is_extraction = not has_sources and (phrases.is_extraction_task(task) or (is_json and not has_documents))
    if turns and is_extraction and _is_task_input(turns[-1], user_texts[-1]):
        turns = [PromptParts([Source(user_texts[-1].strip())])]  # Each earlier turn is an example or another input.
    for turn in turns:
        _add_turn(turn, parts, is_editor=not is_extraction and phrases.is_editing_task(task))
    if phrases.is_creative_task(question) and not is_extraction:
        return PromptParts([], [*parts.instructions, *(source.text for source in parts.documents)], parts.user_texts)
    parts.documents = list(dict.fromkeys(parts.documents))
    return parts


def _add_turn(turn: PromptParts, parts: PromptParts, is_editor: bool) -> None:
    """Add a user message to `parts`. The input of a translation or a rewrite is the user's text, not evidence."""
    if is_editor or any(map(phrases.is_editing_task, turn.user_texts)):
        parts.user_texts.append("\n".join([*(source.text for source in turn.documents), *turn.user_texts]))
    else:
        parts.documents += turn.documents
        parts.user_texts += turn.user_texts


def _remove_example_turns(messages: Sequence[Message]) -> Sequence[Message]:
    """If the system prompt says that examples follow and has none itself, the turns before the last are those."""
    system = [message for message in messages if message.role == "system"]
    last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    if any(phrases.announces_examples(message.text) for message in system):
        return [*system, *(message for message in messages[last_user_index:] if message.role != "system")]
    return messages


def _is_task_input(turn: PromptParts, text: str) -> bool:
    """Return True if the whole user message `text` is the input of an extraction. `turn` holds its parts."""
    if turn.documents:
        return not (turn.instructions or phrases.is_request(turn.user_texts[0]))
    return phrases.has_statement(text)


def _are_relevant(facts: _Facts, instructions: str, question: str, transcript: Transcript) -> bool:
    """Return True if a system prompt's unlabeled facts are what the exchange is about, and not incidental to it."""
    if not facts.texts or phrases.is_roleplay(instructions):
        return False
    if phrases.refers_to_documents(instructions):
        return any(len(text) > 20 for text in facts.statements) or len(facts.texts[-1]) > 100
    statements = "\n".join(facts.statements)
    if _is_terse(statements):  # It describes the application; most of an answer would be flagged as missing from it.
        return False
    return len(_collect_terms(statements) & _collect_terms(f"{question} {transcript.answer}")) >= MIN_SHARED_TERMS


def _is_terse(text: str) -> bool:
    """Return True if `text` is too short to be a document, and has no number to check an answer against."""
    byte_count = len(text[:MIN_DOCUMENT_BYTES].encode(errors="replace"))
    return byte_count < MIN_DOCUMENT_BYTES and not any(map(str.isdigit, text))


def _collect_terms(text: str) -> set[str]:
    """Return the stems of the content words of `text`, and its character bigrams if it is Chinese or Japanese."""
    words = {word for word in split_words(text.lower()) if len(word) > 3 or re.match(r"\d\d", word)} - FUNCTION_WORDS
    return (set(map(stem_word, words)) - DISCOURSE_STEMS) | set(_UNSPACED_BIGRAM.findall(text))


def _add_system_message(text: str, parts: PromptParts, facts: _Facts) -> None:
    for section in split_message(text):
        if section.role == "document" and _is_document(section):
            document, directives = _trim_document(section, has_request=False)
            parts.documents += _create_sources(document, section.id)
            parts.instructions += directives
        elif section.role in ("document", "unlabeled") or (section.role == "instructions" and not section.is_delimited):
            _add_facts(section, parts, facts)
        elif section.role in ("instructions", "question"):
            parts.instructions.append(section.text)


def _is_document(section: Section) -> bool:
    """Return False if a section labeled as a document may only describe the user or the application."""
    sentences = phrases.list_sentences(section.text[: phrases.MAX_REQUEST_CHARS])
    is_template = len(section.text) < phrases.MAX_REQUEST_CHARS and all(map(phrases.is_directive, sentences))
    return not (is_template or phrases.is_background_name(section.name))


def _add_facts(section: Section, parts: PromptParts, facts: _Facts) -> None:
    """Divide `section` between `facts` and the instructions. In a paragraph of instructions, a command is one too."""
    text, kept, position = section.text, list[str](), 0
    is_in_rules = is_rules_section = section.role == "instructions"
    is_terse = section.role == "unlabeled" and _is_terse(text)
    previous_end = 0
    for start, end in _list_outer_sentences(text):
        sentence = text[start:end]
        if not sentence.strip("-=_") or _PARAGRAPH_BREAK.search(text, previous_end, start):
            is_in_rules = is_rules_section
        previous_end = end
        has_number, is_imperative = any(map(str.isdigit, sentence)), phrases.is_imperative(sentence)
        is_rule = ((is_in_rules or is_terse) and is_imperative) or is_rules_section
        if phrases.is_directive(sentence) or (is_rule and (is_imperative or not has_number)):
            kept.append(text[position:start].rstrip(" -*•"))
            parts.instructions.append(sentence)
            position, is_in_rules = end, True
        elif has_number or not (is_in_rules or phrases.mentions_conversation(sentence)):
            facts.statements.append(sentence)
    facts.texts += [source.text for source in _create_sources("".join(kept) + text[position:])]


def _list_outer_sentences(text: str) -> list[tuple[int, int]]:
    """Return the spans of the sentences within `MAX_SCANNED_CHARS` of either end of `text`."""
    if len(text) <= 2 * MAX_SCANNED_CHARS:
        return list(split_sentences(text))
    offset = len(text) - MAX_SCANNED_CHARS
    tail = [(offset + start, offset + end) for start, end in split_sentences(text[offset:])]
    return [*list(split_sentences(text[:MAX_SCANNED_CHARS]))[:-1], *tail[1:]]


def _create_sources(text: str, source_id: str | None = None) -> list[Source]:
    """Return `text` as a source, or nothing if it is blank or a placeholder for documents."""
    if _PLACEHOLDER.fullmatch(remove_tags(text) if len(text) < 100 else text):
        return []
    return [Source(re.sub(r"\A[-=]{3,}+", "", text.strip()).rstrip("-=").strip(), source_id)]


def _split_user_message(text: str, has_sources: bool, is_last: bool) -> PromptParts:
    """Return the documents of a user message, its labeled instructions and question, and its remaining text."""
    if task := phrases.INLINE_TASK.match(text):
        text = f"{task[0][:-1]}.\n\nText:{text[task.end() :]}"
    sections = [section for section in split_message(text) if section.text.strip()]
    roles = {section.role for section in sections}
    template = "\n".join(_abbreviate(section.text) for section in sections if section.role != "document")
    is_introduced = phrases.refers_to_documents(template) or phrases.is_extraction_task(template)
    min_words = MIN_UNEXPECTED_WORDS if has_sources else MIN_PASTED_WORDS
    turn, own_texts, is_after_question = PromptParts(), list[str](), False
    for section in sections:
        is_after_question = is_after_question or section.role == "question"
        if section.role == "document" and (is_introduced or not _is_personal_remark(section)):
            has_request = "question" not in roles and section is sections[-1]
            document, remainder = _trim_document(section, has_request)
        elif section.role == "unlabeled" and section.is_delimited and len(sections) > 1:
            document, remainder = ("", [section.text]) if _is_personal_remark(section) else (section.text, [])
        elif section.role == "unlabeled" and not (is_after_question and "document" in roles):
            is_expected = is_introduced or ("question" in roles and not phrases.is_personal(template))
            document, remainder = _split_pasted_text(section.text, 0 if is_expected else min_words, is_last)
        else:
            document, remainder = "", [] if section.role in ("example", "history", "answer") else [section.text]
            turn.instructions += remainder if section.role in ("instructions", "question") else []
        turn.documents += _create_sources(document, section.id)
        own_texts += remainder
    turn.user_texts.append("\n".join(text.strip() for text in own_texts if text.strip()))
    return turn


def _abbreviate(text: str) -> str:
    """Return the start and the end of `text`, where a template's sentences are."""
    limit = phrases.MAX_REQUEST_CHARS
    return text if len(text) <= 2 * limit else f"{text[:limit]}\n{text[-limit:]}"


def _is_personal_remark(section: Section) -> bool:
    """Return True if `section` describes the user's situation, as in "Context: I am planning a trip."."""
    is_vague = (
        section.role == "unlabeled" or section.name.lower() == "context" or phrases.is_background_name(section.name)
    )
    return is_vague and len(section.text) < 2 * phrases.MAX_REQUEST_CHARS and phrases.is_personal(section.text[:100])


def _trim_document(section: Section, has_request: bool) -> tuple[str, list[str]]:
    """Return a labeled document, and the request and the directives that follow it with no label of their own."""
    if section.is_delimited:
        return section.text, []
    text, request = _split_trailing_request(section.text) if has_request else (section.text, "")
    text, directives = _split_trailing_directives(text)
    return text, [*directives, request]


def _split_trailing_directives(text: str) -> tuple[str, list[str]]:
    """Split from the end of `text` the lines that address the model. The first line is the document's in any case."""
    lines = text.strip().split("\n")
    end = len(lines)
    for index in range(len(lines) - 1, 0, -1):
        sentences = phrases.list_sentences(lines[index][: phrases.MAX_REQUEST_CHARS])
        is_directive = any(phrases.is_directive(sentence, position > 0) for position, sentence in enumerate(sentences))
        if is_directive or (index == len(lines) - 1 and lines[index].endswith((":", "："))):
            end = index
        elif re.search(r"\w", lines[index]) and not (
            all(map(phrases.is_imperative, sentences)) or lines[index].isupper()
        ):
            break
    return "\n".join(lines[:end]), lines[end:]


def _split_trailing_request(text: str) -> tuple[str, str]:
    """Split the user's request from the end of a document: its last paragraph or line, or else its last sentences."""
    text = text.strip()
    for *earlier, last in (_PARAGRAPH_BREAK.split(text), text.rsplit("\n", 1)):
        if earlier and (phrases.is_request(last) or phrases.is_editing_task(last[:20])):
            return text[: -len(last)], last
    request_start = len(text)
    for start, end in reversed(_list_outer_sentences(text)[1:][-5:]):
        if not (
            phrases.is_request(text[start:end]) or (request_start < len(text) and phrases.is_personal(text[start:end]))
        ):
            break
        request_start = start
    return text[:request_start], text[request_start:]


def _split_pasted_text(text: str, min_words: int, is_last: bool) -> tuple[str, list[str]]:
    """Return the document in an unlabeled part of a user message, if it has `min_words` words, and the other text."""
    # Most turns of a chat are too short for a document, and have too few lines for a table.
    if len(text) <= MAX_SCANNED_CHARS and text.count("\n") < 2 and len(split_words(text)) < min_words:
        return "", [text]
    paragraphs = [paragraph.strip() for paragraph in _PARAGRAPH_BREAK.split(text) if re.search(r"\w", paragraph)]
    if len(paragraphs) == 1 and not min_words:
        paragraphs = _split_first_sentence(paragraphs[0])
    elif len(paragraphs) == 1 and (is_last or phrases.is_request(paragraphs[0])):
        min_words = MIN_UNEXPECTED_WORDS
    start = next(
        (index for index, each in enumerate(paragraphs) if not (_is_template(each) or (not index and _is_task(each)))),
        len(paragraphs),
    )
    document, request = "\n\n".join(paragraphs[start:]), ""
    if not start or _is_task(paragraphs[-1]):
        document, request = _split_trailing_request(document)
    document, directives = _split_trailing_directives(document)
    # With no introduction, the text after a task is its specification, and text in the first person is the question.
    is_specification = start > 0 and not request and not re.search("[?？]", paragraphs[0])
    if min_words and (
        is_specification or any(phrases.is_personal(each[:100]) for each in document.split("\n\n", 2)[:2])
    ):
        min_words = MIN_UNEXPECTED_WORDS
    is_long = len(split_words(document[:MAX_SCANNED_CHARS])) >= min_words
    is_personal = phrases.is_personal(document) and (min_words > 0 or len(document.split()) < MIN_PASTED_WORDS // 2)
    if not _TABLE.search(document[:MAX_SCANNED_CHARS]) and (is_personal or not is_long or _is_task(document)):
        return "", [text]
    return document, [*paragraphs[:start], *directives, request]


def _split_first_sentence(paragraph: str) -> list[str]:
    """Split the template from the start of `paragraph`, as in "Summarize this article. The council ..."."""
    for start, end in split_sentences(paragraph[:MAX_SCANNED_CHARS]):
        sentence = paragraph[start:end]
        if not (
            phrases.is_request(sentence)
            or phrases.is_directive(sentence)
            or (start and phrases.is_imperative(sentence))
        ):
            return [paragraph[:start], paragraph[start:]] if start else [paragraph]
    return [paragraph]


def _is_task(paragraph: str) -> bool:
    return phrases.is_request(paragraph) and "\n\n" not in paragraph


def _is_template(paragraph: str) -> bool:
    sentences = phrases.list_sentences(paragraph) if len(paragraph) < 2 * phrases.MAX_REQUEST_CHARS else []
    return any(map(phrases.is_directive, sentences[:2]))
