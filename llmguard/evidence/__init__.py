"""Find what an answer should rest on. The application's process uses this, so it loads no model and no lexicon.

- Declared sources and tool results are evidence. A citation names one by its `id`, or by its position from 1.
- If no sources are declared, the documents in the prompt are evidence: in the system prompt, in XML or Markdown
  sections, before or after the question, or in an earlier turn. So is the input of a summary or an extraction. They are
  found by layout and wording, which can mistake unannounced few-shot turns for documents, and misses unlabeled facts
  that share no words with the exchange.
- Instructions and the user's own words are not evidence, but an answer may repeat their names and numbers. Agreeing
  with a premise that a source contradicts is an error.
- Few-shot examples and the model's earlier answers are ignored.
- Tables and JSON are read as one sentence for each row or leaf, under any caption such as "in millions".
- Without sources, and for a creative, translation or rewriting task, only self-contradiction and leakage are checked,
  and the verdict is never `safe`.
- If the model had hidden context, contradictions are found, but a claim that the sources lack leaves the answer
  `unscored`.
"""

from llmguard.evidence.discovery import (
    TOOL_LABELS,
    find_sources,
    list_prompt_sources,
    may_have_sources,
    remove_sources,
    split_transcript,
)

__all__ = [
    "TOOL_LABELS",
    "find_sources",
    "list_prompt_sources",
    "may_have_sources",
    "remove_sources",
    "split_transcript",
]
