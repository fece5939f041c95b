"""Split a message into sections by its XML tags, Markdown headings, labels and fences, and assign each a role."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from llmguard.evidence import phrases
from llmguard.evidence.phrases import Role

MAX_NAME_WORDS = 4  # A longer label is a sentence, such as "Answer from the following articles:".
MAX_NESTING = 8
MAX_FIELD_CHARS = 40
LOOKAHEAD_BLOCKS = 8

_LABEL = re.compile(
    r"""^[ \t]*+(?:(?P<level>\#{1,6})[ ]*+(?P<heading>[^\n:]{1,80}+)(?::|$)
        |(?:[-=*]{2,}+|\[\[\ \#\#|<\||[\[【])[ ]?(?P<banner>[^\W\d][^\n:\]】=*]{0,60}?):?[ ]?
            (?:[-=*]{2,}+|\#\#\ \]\]|\|>|[\]】](?!\()):?
        |(?P<name>[^\W\d][^\n:：.!?。]{0,40}+)[:：](?!//|\d)
        |(?P<capitals>[A-Z][A-Z ]{3,40}+)\r?$)
    |(?:^|(?<=[.!?]\ )|(?<=。))(?P<sentence>[^\W\d][^\n:：.!?。]{0,200}+)[:：](?=\s|[^\x00-\x7f])""",
    re.MULTILINE | re.VERBOSE,
)
_DELIMITER = re.compile(
    r'<(?P<closing>/)?(?P<tag>[A-Za-z][\w.:-]{0,40}+)(?P<attributes>\s[^<>]{0,500}+)?>|(?P<fence>```|""")'
)
_ID_ATTRIBUTE = re.compile(r"""\b(?:id|index|name|source)=["']?([^"'\s>]{1,80})""")
_DATA_FENCE_LANGUAGES = ("json", "jsonl", "text", "txt", "plaintext", "md", "markdown", "csv", "tsv", "xml", "yaml")
_LEAF_ELEMENT = re.compile(r"<([A-Za-z][\w.:-]{0,40}+)(?:\s[^<>]{0,500}+)?>([^<>\n]{1,80}+)</\1>")
_TAG = re.compile(r"</?(?![A-Z_]+_[a-z0-9]+>)[A-Za-z][\w.:-]{0,40}+(?:\s[^<>]{0,500}+)?/?>")  # Not a masked value.
_HORIZONTAL_RULE = re.compile(r"\n[-=]{3,}+\r?\n(?=\s*+\S)")
_PARAGRAPH_END = re.compile(
    rf"\S[ \t\r]*+\n[ \t\r]*+\n(?![ \t]*+(?:[-*•]|\d++[.)]) )(?=\s*+\S)|{_HORIZONTAL_RULE.pattern}"
)
# With no heading, nothing else marks the end of a section with one of these roles.
_SECTION_ENDS = dict.fromkeys(("question", "instructions", "example"), _PARAGRAPH_END) | {"history": _HORIZONTAL_RULE}
_DOCUMENT_REPR = re.compile(r"""\bDocument\(((?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|[^()'"\\])++)\)""")
_PROSE_OR_DATA = re.compile(r"\w[.?。](?:\s|$)|^\s*+[\[{|]|\w[,\t]\w|^\w[\w ]{0,30}+: ")
_SPEAKERS = ("user", "human", "assistant", "ai")


class Section(NamedTuple):
    role: Role
    text: str
    name: str = ""  # Of the tag or label that opened the section.
    id: str | None = None
    is_delimited: bool = False  # A closing tag or fence marks its end, so none of the template is in it.


class _Element(NamedTuple):
    """An XML element or a fenced block."""

    start: int
    end: int
    tag: str | None
    attributes: str
    content: str


class _Block(NamedTuple):
    """A heading or label, and the text up to the next one."""

    label: str
    body: str
    name: str = ""
    level: int = 0  # Of a Markdown heading; 0 for any other label.
    role: Role | None = None  # By the name alone.
    is_sentence: bool = False


@dataclass
class _State:
    """The open section, which continues after an element."""

    role: Role = "unlabeled"
    name: str = ""
    level: int = 0


def split_message(text: str, depth: int = 0) -> Iterator[Section]:
    if (members := _decode_object(text)) is not None:
        yield from _split_object(members)
        return
    text = _DOCUMENT_REPR.sub(_convert_repr, text)
    state, position = _State(), 0
    for element in _find_elements(text) if depth < MAX_NESTING else ():
        yield from _split_by_labels(text[position : element.start], state)
        yield from _split_element(element, state.role, depth)
        position = element.end
    yield from _split_by_labels(text[position:], state)


def _convert_repr(match: re.Match[str]) -> str:
    """Return LangChain's or Haystack's `Document(...)` as an element, with its escape sequences decoded."""
    if "content" not in match[1]:
        return match[0]
    text = re.sub(r"""\\([n'"\\])""", lambda escape: "\n" if escape[1] == "n" else escape[1], match[1])
    return f"<document>{text}</document>"


def _decode_object(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def _split_object(members: dict[str, Any]) -> Iterator[Section]:
    """Split a message that is a JSON object, such as `{"question": ..., "documents": [...]}`, by its keys."""
    record = {}
    for key, value in members.items():
        role = phrases.classify_name(key) or "document"
        if role == "answer" or (role == "document" and not (isinstance(value, list) and phrases.is_template_name(key))):
            record[key] = value
            continue
        for item in value if isinstance(value, list) else [value]:
            yield Section(
                role, item if isinstance(item, str) else msgspec.json.encode(item).decode(), is_delimited=True
            )
    if record:
        yield Section("document", msgspec.json.encode(record).decode(), is_delimited=True)


def _find_elements(text: str) -> list[_Element]:
    """Return the outermost elements. A tag that is only mentioned, as in "use the <context> below", is not closed."""
    elements: list[_Element] = []
    openings: dict[str, list[re.Match[str]]] = {}
    spans: list[tuple[re.Match[str], re.Match[str]]] = []
    for match in _DELIMITER.finditer(text):
        stack = openings.setdefault(match["fence"] or match["tag"].lower(), [])
        if stack and (match["fence"] or match["closing"]):
            opening = stack.pop()
            while spans and spans[-1][0].start() > opening.start():
                spans.pop()
            if not spans or spans[-1][1].end() <= opening.start():
                spans.append((opening, match))
        elif not match["closing"]:
            stack.append(match)
    for opening, closing in spans:
        if content := text[opening.end() : closing.start()]:  # An empty pair of tags is a mention too.
            elements.append(
                _Element(opening.start(), closing.end(), closing["tag"], opening["attributes"] or "", content)
            )
    return elements


def remove_tags(text: str) -> str:
    """Return `text` without its XML tags. A short element becomes a line such as "price: 12"."""
    return _TAG.sub("\n", _LEAF_ELEMENT.sub(r"\n\1: \2\n", text))


def _split_element(element: _Element, outer_role: Role, depth: int) -> Iterator[Section]:
    content = element.content
    if element.tag is None:
        yield _classify_fence(content, outer_role)
        return
    role = phrases.classify_name(element.tag) or (outer_role if outer_role in ("document", "example") else "unlabeled")
    children = _find_elements(content) if depth < MAX_NESTING else []
    child_tags = {child.tag or "" for child in children}
    child_roles = set(map(phrases.classify_name, child_tags))
    if role == "document" and len(child_tags) == 1 and child_roles == {"document"} and not element.attributes:
        position = 0
        for child in children:
            yield Section(role, remove_tags(content[position : child.start]), element.tag, is_delimited=True)
            yield from _split_element(child, role, depth + 1)
            position = child.end
        yield Section(role, remove_tags(content[position:]), element.tag, is_delimited=True)
    elif role == "document":
        source_id = _ID_ATTRIBUTE.search(element.attributes)
        yield Section(role, remove_tags(content), element.tag, source_id and source_id[1], is_delimited=True)
    elif role == "unlabeled" and child_roles in (set(), {None}, {None, "instructions"}) and not _has_prose(children):
        yield Section(role, remove_tags(content), element.tag, is_delimited=True)
    elif role in ("unlabeled", "instructions", "question") and not phrases.is_format_name(element.tag):
        # These may contain documents or examples.
        for section in split_message(content, depth + 1):
            yield section._replace(role=role) if section.role == "unlabeled" and not section.is_delimited else section
    else:
        yield Section(role, content, element.tag, is_delimited=True)


def _has_prose(elements: Sequence[_Element]) -> bool:
    """Return False if `elements` are the fields of a record, whatever their tags."""
    return any(len(element.content) > MAX_FIELD_CHARS for element in elements)


def _classify_fence(content: str, outer_role: Role) -> Section:
    language, _, body = content.partition("\n")
    has_language = bool(body) and bool(re.fullmatch(r"[\w+#-]*\r?", language))
    if has_language and language.strip():
        is_code = language.strip().lower() not in _DATA_FENCE_LANGUAGES
    else:
        is_code = not _PROSE_OR_DATA.search(content.strip())
    role: Role = outer_role if outer_role != "unlabeled" else "code" if is_code else "document"
    return Section(role, body if has_language else content, is_delimited=True)


def _split_blocks(text: str) -> list[_Block]:
    labels = list(_LABEL.finditer(text))
    starts = [*(label.start() for label in labels), len(text)]
    blocks = [_Block("", text[: starts[0]])]
    for label, end in zip(labels, starts[1:], strict=True):
        name = label[label.lastgroup or 0].strip(" *#\r")
        is_long = len(name.split()) > MAX_NAME_WORDS or "，" in name or phrases.refers_to_documents(name)
        is_sentence = not label["level"] and (is_long or bool(label["sentence"])) and not phrases.is_template_name(name)
        role = phrases.classify_introduction(name) if is_sentence else phrases.classify_name(name)
        blocks.append(_Block(label[0], text[label.end() : end], name, len(label["level"] or ""), role, is_sentence))
    return blocks


def _split_by_labels(text: str, state: _State) -> Iterator[Section]:
    blocks, chunks = _split_blocks(text), list[str]()
    for index, block in enumerate(blocks):
        label, body = block.label, block.body
        if label and (role := _classify_block(blocks, index, state)):
            yield Section(state.role, "".join(chunks), state.name)
            chunks, state.role, state.name, state.level = [], role, block.name, block.level
            if block.is_sentence:
                state.name = ""
                yield Section("example" if role == "example" else "instructions", label)
            if block.is_sentence or not _is_title(block, role):
                label = ""
        elif state.role == "document" and 0 < block.level <= state.level:
            state.level = 0  # The documents use the template's heading levels, so a level no longer ends the section.
        end_pattern = None if state.level or block.role == "document" else _SECTION_ENDS.get(state.role)
        if end_pattern and (end := end_pattern.search(body)):
            yield Section(state.role, "".join([*chunks, label, body[: end.end()]]), state.name)
            chunks, label, body, state.role, state.name = [], "", body[end.end() :], "unlabeled", ""
        chunks += [label, body]
    yield Section(state.role, "".join(chunks), state.name)


def _is_title(block: _Block, role: Role) -> bool:
    """Return True if the label is part of the text. A numbered label is, because the answer may cite it."""
    is_generic = phrases.is_template_name(block.name) and not any(map(str.isdigit, block.name))
    return role == "unlabeled" or (role == "document" and (block.role != role or not is_generic))


def _classify_block(blocks: Sequence[_Block], index: int, state: _State) -> Role | None:
    """Return the role of the section that `blocks[index]` opens, or None if it continues the open section."""
    block, following = blocks[index], blocks[index + 1 : index + 1 + LOOKAHEAD_BLOCKS]
    if state.role in ("example", "history") and block.level > state.level > 0:
        return None
    if block.role == "document":
        if not block.is_sentence and _is_solved_example(block, following, state):
            return "example"
        if _is_field(blocks, index) and state.role != "question":
            return None
        is_nested = state.role == "document" and not 0 < block.level <= state.level
        return None if is_nested and not (block.is_sentence and phrases.refers_to_documents(block.name)) else "document"
    if block.role in ("question", "answer") and not block.is_sentence:
        return _classify_turn(blocks, index, state)
    if state.role == "document":
        return block.role if _ends_document(block, following, state) else None
    if block.role is None:
        if state.role == "instructions" and state.level:
            return "unlabeled" if 0 < block.level <= state.level else None
        is_new_paragraph = state.role in ("instructions", "question") and blocks[index - 1].body.endswith("\n\n")
        return "unlabeled" if block.level or is_new_paragraph else None
    is_subsection = state.role == "unlabeled" and block.level > state.level > 0
    if _is_field(blocks, index) or (is_subsection and not _ends_document(block, following, state)):
        return None
    return block.role


def _is_field(blocks: Sequence[_Block], index: int) -> bool:
    """Return True if `blocks[index]` continues a record, as "Role: Engineer" does after "Name: Ada"."""
    previous, block = blocks[index - 1], blocks[index]
    is_adjacent = bool(previous.label) and previous.body.count("\n") == 1
    return is_adjacent and all(
        not (each.level or each.is_sentence) and 0 < len(each.body.partition("\n")[0].strip()) < MAX_FIELD_CHARS
        for each in (previous, block)
    )


def _ends_document(block: _Block, following: Sequence[_Block], state: _State) -> bool:
    """Return True if `block` belongs to the template. An article has its own "Rules" or "Examples" too."""
    if block.role is None or (state.role == "document" and block.level > state.level > 0):
        return False
    if block.role == "question" or (block.role == "history" and block.name.lower() != "history"):
        return True
    if block.role in ("example", "history"):
        is_dialog = (
            not block.body.strip() and not any(each.level for each in following[:1]) and _is_answered(following[:4])
        )
        return is_dialog or phrases.mentions_conversation(block.name)
    if 0 < block.level <= state.level:
        return phrases.is_template_name(block.name)
    sentences = phrases.list_sentences(f"{block.name}\n{block.body[: phrases.MAX_REQUEST_CHARS]}")
    is_addressed = any(phrases.is_directive(sentence) for sentence in sentences[: 1 + MAX_NAME_WORDS])
    return is_addressed and (block.is_sentence or phrases.is_template_name(block.name))


def _is_answered(blocks: Sequence[_Block]) -> bool:
    """Return True if the first answer label in `blocks` has text, unlike the "Answer:" that ends a template."""
    answer = next((block.body.strip()[:200] for block in blocks if block.role == "answer"), "")
    return bool(re.search(r"\w", answer)) and not phrases.is_directive(answer, is_in_document=True)


def _classify_turn(blocks: Sequence[_Block], index: int, state: _State) -> Role | None:
    """Return the role for a question or answer label, which also occurs in FAQs, examples and pasted history."""
    block, following = blocks[index], blocks[index + 1 : index + 1 + LOOKAHEAD_BLOCKS]
    if block.role == "answer" and not any(each.role == "question" for each in blocks[max(0, index - 4) : index]):
        if not block.body.strip() or (block.level and _ends_document(block._replace(role="instructions"), (), state)):
            return "instructions"  # "## Output" specifies the format.
        return "example" if block.name.lower() == "output" and blocks[index - 1].name.lower() == "input" else None
    if not _is_answered([block, *following[:1]]):
        is_in_document = state.role == "document" and block.level > state.level > 0 and bool(following)
        return None if is_in_document or (block.name.lower() in _SPEAKERS and _is_field(blocks, index)) else block.role
    if block.name.lower() in _SPEAKERS and state.role != "example":
        return "history"
    if state.role in ("document", "example", "history"):
        return None
    if block.role == "answer" and state.role != "unlabeled":
        return "answer"
    is_few_shot = any(each.role == "answer" and not each.body.strip() for each in blocks[-1:])
    return "example" if is_few_shot else "document"


def _is_solved_example(block: _Block, following: Sequence[_Block], state: _State) -> bool:
    """Return True if the document in `block` is the input of a few-shot example, so its answer follows it."""
    if state.role == "example":
        return _is_answered(following)
    repeat_index = next((index for index, each in enumerate(following) if each.name == block.name), None)
    has_text = block.body.rstrip().endswith((".", "!", "。", '"'))  # An FAQ entry has only a question and an answer.
    return not block.level and has_text and repeat_index is not None and _is_answered(following[:repeat_index])
