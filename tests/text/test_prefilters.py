import re

from hypothesis import given
from hypothesis import strategies as st

from llmguard.text.prefilters import BLOCK_LENGTH, Keywords, compile_prefilter

WORDS = ["key", "a.b", "(b", "密码", " -U "]


@given(st.lists(st.sampled_from([*WORDS, "x", "\ud800", "é", "\0", "." * (BLOCK_LENGTH - 2)]), max_size=8))
def test_keywords_are_found_in_any_text_and_across_blocks(parts):
    text = "".join(parts)
    expected = [match.span() for word in WORDS for match in re.finditer(re.escape(word), text)]
    assert sorted(Keywords(WORDS).iter_spans(text)) == sorted(expected)


def test_a_prefilter_ignores_lookarounds_and_word_boundaries():
    has_match = compile_prefilter(r"(?<!a)\bpin(?= [0-9])")
    assert has_match("apin")
    assert has_match(b"pin 1")
    assert not has_match("pen 1")
