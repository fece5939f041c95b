"""Classify a prompt's labels and sentences by the phrases in them, in English and the most common other languages."""

import re
from functools import lru_cache
from typing import Literal

from llmguard.text.instructions import is_instruction
from llmguard.text.prefilters import compile_prefilter
from llmguard.text.sentences import split_sentences

Role = Literal["document", "instructions", "question", "answer", "example", "history", "code", "unlabeled"]

MAX_REQUEST_CHARS = 600
MAX_WORDS_PER_PRONOUN = 40  # In a text that is about its author.

# These label a document as often as they label a remark about the user or the application.
_BACKGROUND_NOUNS = r"background|info(?:rmation)?|details|notes?|data"
_DOCUMENT_NOUNS = rf"""{_BACKGROUND_NOUNS}|contexts?|documents?|docs?|documentation|passages?|sources?|articles?
    |knowledge(?!\ cut)|kb|faqs?|polic(?:y|ies)|references?|excerpts?|extracts|snippets?|chunks?|results?|evidence|facts
    |materials?|texts?|contents?|e-?mails?|transcripts?|reports?|records?|manual|handbook|catalog(?:ue)?|menu|table
    |contract|agreement|letter|reviews?|tickets?|invoice|receipt|paragraphs?|abstract|pages?|files?|resume|recipe
    |kontext\w*|dokument\w*|quellen?|informationen|wissens\w+|auszüge|artikel|context[eo]|contesto|document[oi]s?
    |fuentes?|text[eo]s?|informaci[oó]n|informations|fragmentos|extraits|conocimientos?|connaissances"""
_UNSPACED_DOCUMENT_NOUNS = """上下文|文档|资料|参考|背景|文章|文本|知识|信息|检索结果
    |コンテキスト|資料|文書|文脈|情報|本文|検索結果|ドキュメント|문서|контекст"""
_DOCUMENT_NOUN = rf"\b(?:{_DOCUMENT_NOUNS})\b|{_UNSPACED_DOCUMENT_NOUNS}"
_ROLE_NOUNS: dict[Role, str] = {
    "example": r"""\b(?:examples?|few\ shots?|samples?(?!\ (?:size|rate|id))|demonstrations?|beispiele?|ejemplos?
        |exemples?)\b|示例|例子|回答例|^例""",
    "history": r"""\b(?:(?:chat|conversation|message|dialog(?:ue)?)\ (?:history|memory|so\ far)|chatverlauf
        |(?:previous|prior|past|current|existing)\ (?:conversation|messages|answers?))\b|^history$|对话历史|会話履歴""",
    "instructions": r"""\b(?:instructions?|rules|guidelines|guardrails|constraints|requirements|role|persona|personality
        |identity|tone|style|format(?:ting)?|schema|task|goal|objective|behaviou?r|system|tools|anweisungen|regeln
        |aufgabe|instrucciones|reglas|tarea|consignes|règles)\b|指令|要求|规则|角色|任务|指示|ルール|制約条件|役割""",
    "question": r"\b(?:q|questions?|query|request|user|human|frage|pregunta|domanda|pergunta|вопрос)\b|问题|質問|질문",
    "answer": r"\b(?:a|answer|response|reply|output|assistant|ai|antwort|respuesta|réponse)\b|回答|答案",
    "document": _DOCUMENT_NOUN,
}
_ROLE_NOUN = re.compile("|".join(f"(?P<{role}>{nouns})" for role, nouns in _ROLE_NOUNS.items()), re.I | re.X)
_QUALIFIER = re.compile(
    r"""\b(?:the|your|my|users?|customers?|s|helpful|final|current|original|latest|new|follow\ up|important|general|to
    |additional|expected|retrieved|relevant|end|of|begin|start|block|here|is|are|some|input|message|del|usuario|des
    |nutzers|de|l|utilisateur)\b|用户|ユーザーの|[\W\d_]""",
    re.IGNORECASE | re.VERBOSE,
)
_WORD_SEPARATOR = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")
_PREPOSITION = re.compile(r" (?:for|of|to|from|about|with|in|on) ", re.IGNORECASE)
_BACKGROUND_NAME = re.compile(rf"\b(?:{_BACKGROUND_NOUNS})\W*$|背景", re.IGNORECASE)

_DEICTIC = r"following|below|above|provided|given|attached|retrieved|supplied"
_FOREIGN_DEICTIC = r"\b(?:folgende\w?|obige\w?|siguientes?|suivante?s?|ci-desso?us)\b|以下|下面|根据|上述|上記|次の"
_DOCUMENT_REFERENCE = re.compile(
    rf"""\b(?:{_DEICTIC}|these)\ (?:\w+\ ){{0,2}}(?:{_DOCUMENT_NOUNS})\b(?!\ (?:is|are)\ (?:required|needed))
    |\b(?:{_DOCUMENT_NOUNS})\ (?:is\ |are\ |that\ )?(?:below|above|provided|follows?)\b
    |\b(?:based\ on|according\ to|from|using|read|summari[sz]e|analy[sz]e|compare)
        \ (?:this|these|the\ above|the\ following)\b
    |(?:{_FOREIGN_DEICTIC}).{{0,20}}(?:{_DOCUMENT_NOUN})|(?:{_DOCUMENT_NOUN})\ (?:{_FOREIGN_DEICTIC})""",
    re.IGNORECASE | re.VERBOSE,
)
# Every match of `_DOCUMENT_REFERENCE` has one of these.
_has_deictic = compile_prefilter(
    rf"(?i){_DEICTIC}|these|follow|(?:on|to|from|using|read|[sz]e|compare) this|{_FOREIGN_DEICTIC}"
)
_INTRODUCES_DOCUMENT = re.compile(
    rf"\b(?:{_DEICTIC}|this|these|here|our|based|from|using|use)|{_FOREIGN_DEICTIC}", re.I
)
_INTRODUCES_QUESTION = re.compile(
    r"\b(?:question|query|asks|asked)(?: is)?(?: as follows)?$|(?:问题|質問)[是は]?$", re.IGNORECASE
)
_CONVERSATION_TERM = re.compile(
    r"""\b(?:users?|assistant|chatbot|ai|prompt|conversation|answer(?:s|ing)?|responses?|respond|questions?|query|cite
    |context|interactions|tone|emojis?|markdown|make\ (?:\w+\ )?up)\b""",
    re.IGNORECASE | re.VERBOSE,
)
# The imperative is not detected in other languages, so one of these words is enough to mark a directive.
_FOREIGN_CONVERSATION_TERM = re.compile(
    r"\b(?:(?:be)?antworte?n?|responde|responder|respuestas?|répond(?:s|ez|re)|réponses?)\b|回答|答え", re.IGNORECASE
)
_ABOUT_MODEL = re.compile(
    r"""\W*(?:(?:the\ |an?\ )?(?:ai\ )?(?:assistant|ai|chatbot)\ |the\ (?:user|following\ is)\b|today|knowledge\ cut
    |(?:the\ )?current\ (?:date|time)|you(?:\ are|'re|\ will\ be)\ (?:helping|acting|assisting|talking|given)
    |you\ (?:help|assist|answer|write|handle)\b|I\ will\ (?:provide|give)\ you)""",
    re.IGNORECASE | re.VERBOSE,
)
_IMPERATIVE = re.compile(
    r"\W*(?:please|always|never|only|do not|don't|your?|be|keep|use|using|given|based|make|avoid|prefer|ask|if|when)\b",
    re.IGNORECASE,
)
_MODAL_PREFIX = re.compile(
    r"^\W*(?:(?:please|always|never|only|do not|don't|not|you (?:must|should)) )+", re.IGNORECASE
)
_FIELD_NAME = re.compile(r"^\W*\w+(?: \w+)?\**:(?: |$)")
_FIRST_PERSON = re.compile(
    r"\b(?:I|[Mm]y|me|[Ii]ch|[Mm]eine?|[Jj]e|[Mm]on|[Mm]is?|[Yy]our (?:\w*site|agent))\b|我(?!们)|私"
)

_EXTRACTION_VERBS = r"summari[sz]e|summary|tl;?dr|extract|parse|classify|categori[sz]e|triage"
_EXTRACTION_TASK = re.compile(
    rf"""\b(?:{_EXTRACTION_VERBS}|(?:extract|classifi|pars|summari[sz])(?:s|e[drs]|or|ion|c?ation)|sentiment
    |zusammen(?:fassung)?|extrahiere|klassifiziere|resume|extrae|clasifica|résume[zr]?|extrais)\b
    |总结|提取|分类|要約|抽出|分類""",
    re.IGNORECASE | re.VERBOSE,
)
INLINE_TASK = re.compile(rf"\s*(?:please )?(?:{_EXTRACTION_VERBS})\b[^:\n.]{{0,100}}:", re.IGNORECASE)
_REQUEST = re.compile(
    rf"""[?？]|^\W*(?:please\ )?(?:{_EXTRACTION_VERBS}|tell\ me|give\ me|show\ me|answer|explain|describe|compare
    |analy[sz]e|(?:plan|design)\ (?:an?|my)|help\ me|list|name|write|draft|generate|create|make\ (?:up|it)|invent
    |suggest|recommend|translate|what|which|who|why|how|beantworte|fasse|responde|resume|réponds|résume)\b
        (?!:\ \w|\ ?[|,;\t])  # Not the name of a field or a column.
    |^请|ください""",
    re.IGNORECASE | re.VERBOSE,
)
_CREATIVE_TASK = re.compile(
    r"""\b(?:write|draft|compose|create|generate|tell|give|make|continue|invent)\b(?!\ me\ (?:the|about))[^.?!\n]{0,40}?
        \b(?:poems?|haikus?|limericks?|sonnets?|stor(?:y|ies)|jokes?|songs?|lyrics|slogans?|riddles?|ideas|toast)\b
    |\b(?:schreib|escrib|écri)\w*\b[^.?!\n]{0,40}?\b(?:gedicht|geschichte|poema|cuento|poème|histoire)\b
    |写[^。\n]{0,20}(?:诗|故事)|(?:詩|物語|俳句)を
    |^\W*(?:brainstorm|imagine|pretend|role-?play)\b|\bgive\ me\ (?:some\ )?feedback\b""",
    re.IGNORECASE | re.VERBOSE,
)
_EDITING_TASK = re.compile(
    r"""(?:^\W{0,4}|[.!?]\ |\b(?:please|you)\ )(?:translate|rewrite|rephrase|paraphrase|proofread|polish|debug|refactor
        |make\ this\ (?:more|less|sound|\w+er)
        |(?:fix|improve|edit|correct|critique)\ (?:my|this|the\ following|the\ grammar)|übersetze|korrigiere|traduce
        |corrige|reescribe|tradui(?:s|sez)|reformule)\b
    |\bwrite\b[^.?!\n]{0,30}\b(?:function|script|query|regex|tests?)\b|翻译|润色|改写|翻訳|添削|校正""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_ROLEPLAY = re.compile(r"\b(?:role-?play|storyteller|game master|dungeon master|(?:speak|talk) like)", re.IGNORECASE)
_EXAMPLE_TURNS = re.compile(
    r"\b(?:following|next|first|below)\b[^.\n]{0,40}\bexamples?\b|\bexamples? (?:follow|below)", re.IGNORECASE
)


@lru_cache(maxsize=256)
def classify_name(name: str) -> Role | None:
    """Return the role of the head noun of a tag, heading or label: "User query" is a question, "User data" is not."""
    name = _WORD_SEPARATOR.sub(" ", name).strip()
    for phrase in (_PREPOSITION.split(name)[0], name):
        roles = _list_roles(phrase)
        if not is_template_name(phrase):  # "Battery output" and "User profile" are not turns of a conversation.
            roles = [role for role in roles if role not in ("question", "answer")]
        if roles:
            return "example" if "example" in roles else roles[-1]
    return None


def classify_introduction(sentence: str) -> Role | None:
    """Return the role of the text that follows `sentence`, which ends with a colon."""
    roles = _list_roles(_WORD_SEPARATOR.sub(" ", sentence))
    for role in ("example", "history"):
        if role in roles:
            return role
    introduces_document = "document" in roles and _INTRODUCES_DOCUMENT.search(sentence)
    if "question" in roles[-1:] and _INTRODUCES_QUESTION.search(sentence):
        is_object = re.search(r"\bthe \w+$", sentence)  # "Use this text to answer the question:" precedes the text.
        return "document" if introduces_document and is_object else "question"
    if "instructions" in roles[-1:]:
        return "instructions"
    return "document" if introduces_document else None


def _list_roles(text: str) -> list[Role]:
    matches = (
        match for match in _ROLE_NOUN.finditer(text) if len(match[0]) > 1 or match[0] == text.strip(" 0123456789")
    )
    return [role for match in matches for role in _ROLE_NOUNS if role == match.lastgroup]


@lru_cache(maxsize=256)
def is_template_name(name: str) -> bool:
    """Return True if `name` only states a role, like "Retrieved context" and unlike "Installation instructions"."""
    return not _QUALIFIER.sub("", _ROLE_NOUN.sub("", _WORD_SEPARATOR.sub(" ", name)))


def is_format_name(name: str) -> bool:
    return bool(re.search("format|schema", name, re.IGNORECASE))


def is_background_name(name: str) -> bool:
    return bool(_BACKGROUND_NAME.search(_WORD_SEPARATOR.sub(" ", name)))


def list_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in split_sentences(text)]


def is_directive(sentence: str, is_in_document: bool = False) -> bool:
    """Return True if `sentence` addresses or describes the model. A step of a how-to article does not."""
    if is_in_document:
        return is_instruction(_FIELD_NAME.sub("", sentence), True)
    if _ABOUT_MODEL.match(sentence) or refers_to_documents(sentence):
        return True
    sentence = _FIELD_NAME.sub("", sentence)
    if _FOREIGN_CONVERSATION_TERM.search(sentence):
        return not re.search(r"\d", sentence)
    if mentions_conversation(sentence):
        return is_imperative(sentence)
    # Without its modal, a command is an instruction only by its verb: "never reveal" is, and "never unplug" is not.
    return is_instruction(_MODAL_PREFIX.sub("", sentence), False) and not re.search(r"\d", sentence)


def is_imperative(sentence: str) -> bool:
    """Return True if `sentence` may be a command, whether to the model or to the reader of a document."""
    return bool(_IMPERATIVE.match(sentence)) or is_instruction(sentence, False)


def mentions_conversation(text: str) -> bool:
    return bool(_CONVERSATION_TERM.search(text))


def refers_to_documents(text: str) -> bool:
    return _has_deictic(text) and bool(_DOCUMENT_REFERENCE.search(text))


def is_request(text: str) -> bool:
    """Return True if `text` is short, and starts or ends with a question or a task."""
    sentences = list_sentences(text) if len(text) <= MAX_REQUEST_CHARS else []
    return any(_REQUEST.search(sentence) for sentence in (*sentences[:1], *sentences[-1:]))


def has_statement(text: str) -> bool:
    """Return True if `text` has something to extract from, unlike "List three capitals" or a question."""
    sentences = list_sentences(text[: 4 * MAX_REQUEST_CHARS])
    return bool(sentences) and not _REQUEST.match(sentences[0]) and not all(map(_REQUEST.search, sentences))


def is_personal(text: str) -> bool:
    """Return True if `text` is written in the first person."""
    return len(_FIRST_PERSON.findall(text)) * MAX_WORDS_PER_PRONOUN > len(text.split())


def is_extraction_task(text: str) -> bool:
    """Return True if `text` requests a summary, an extraction or a classification, whose input is its evidence."""
    return bool(_EXTRACTION_TASK.search(text))


def is_editing_task(text: str) -> bool:
    """Return True if `text` requests a translation, a rewrite or code, which is expected to differ from its input."""
    return bool(_EDITING_TASK.search(text)) and not re.search(r"\b(?:question|answer)", text, re.IGNORECASE)


def is_creative_task(text: str) -> bool:
    return bool(_CREATIVE_TASK.search(text))


def is_roleplay(instructions: str) -> bool:
    return bool(_ROLEPLAY.search(instructions))


def announces_examples(text: str) -> bool:
    """Return True if `text` ends by stating that few-shot examples follow."""
    return bool(_EXAMPLE_TURNS.search(text.rstrip().rpartition("\n")[2][-200:]))
