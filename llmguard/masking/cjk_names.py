"""Recognizers for Chinese, Japanese and Korean names. The surname and the first name are separate matches."""

import re
from collections.abc import Iterator, Sequence

from llmguard._utils.strings import compile_lazily
from llmguard.masking.fields import Field, compile_key_pattern
from llmguard.masking.matches import KindLookup, SensitiveMatch, iter_matches
from llmguard.masking.words import CJK_LETTERS
from llmguard.text.prefilters import compile_prefilter

MAX_NAME_LENGTH = 7

# Without the characters that more often start a Japanese surname, such as 田.
_CHINESE_SURNAMES = (
    "王李张張刘劉陈陳杨楊黄黃赵趙吴吳周徐孙孫马馬朱胡郭何林罗羅郑鄭梁谢謝宋唐许許韩韓冯馮邓鄧曹彭曾肖董"
    "袁潘蒋蔣蔡余杜叶葉程苏蘇魏吕呂丁任沈姚卢盧姜崔钟鍾谭陆汪范廖贾夏韦傅方邹孟熊秦邱尹薛闫段雷侯龙史陶"
    "黎贺顾毛郝龚邵万钱严武戴莫孔汤"
)
_KOREAN_SURNAMES = "김이박최정강조윤장임한오서신권황안송류전홍고문양손배백허유남심노하곽성차주우구민"
_HAN = "\u4e00-\u9fff々"
_HANGUL = "\uac00-\ud7af"
_FIRST_NAME_HAN = rf"(?:(?![的是在和与了我你您他她们说来想要请今有住电先女谢])[{_HAN}])"
_JAPANESE_NAME = rf"[{_HAN}]{{2,4}}(?:[ ]?[{_HAN}]{{1,3}})?|[\u30a1-\u30fc]{{2,12}}"

_name = compile_lazily(
    rf"""(?:我叫|名字[是叫]|名叫)[ ]?([{_CHINESE_SURNAMES}高田金石白江]{_FIRST_NAME_HAN}{{1,2}})
    | (?:我是|尊敬的|亲爱的|親愛的)([{_CHINESE_SURNAMES}]{_FIRST_NAME_HAN}{{1,2}})(?![{_HAN}])
    | ([{_CHINESE_SURNAMES}]{_FIRST_NAME_HAN}{{0,2}}?)(?:先生|女士|小姐|医生|老师|经理)
    | (?<![{_HAN}])([{_CHINESE_SURNAMES}]{_FIRST_NAME_HAN}{{1,2}}),?[你您]好
    | (?<![{_HAN}おご])(?![皆客奥仕同模多各神王異一])({_JAPANESE_NAME})(?<![客皆仕者員])
      [ ]?(?:様(?![々子式])|さん|さま|と申します|と言います)
    | 名前は[ ]?({_JAPANESE_NAME})です
    | (?:이름은|저는)[ ]([{_KOREAN_SURNAMES}][{_HANGUL}]{{2}})(?:입니다|이에요|예요|이?라고)
    | (?<![{_HANGUL}])(?!고객)([{_KOREAN_SURNAMES}][{_HANGUL}]{{2}})[ ]?(?:님|씨|고객님)""",
    re.VERBOSE,
)
_search_key = compile_key_pattern(
    r"(?:(?P<certain>姓名|氏名|名前|名字|收件人|联系人|聯絡人|担当者?|이름|성명|(?:first|last|full|customer) name)"
    r"|客户|患者|^name|^customer)$"
)
_field_value = compile_lazily(rf"[{CJK_LETTERS}々]{{1,5}}(?: [{CJK_LETTERS}]{{1,4}})?(?![{CJK_LETTERS}])")
_has_letters = compile_prefilter(f"[{CJK_LETTERS}々]")
_letters = compile_lazily(rf"[{CJK_LETTERS}々]{{2,512}}")


def find_cjk_names(text: str, fields: Sequence[Field]) -> Iterator[SensitiveMatch]:
    if text.isascii() or next(iter_matches(_letters(), text, _has_letters), None) is None:
        return
    for field in fields:
        if (key := _search_key(field.key)) and (name := _field_value().match(text, field.start)):
            has_surname = name[0][0] in _CHINESE_SURNAMES + _KOREAN_SURNAMES and len(name[0]) <= 3
            if key["certain"] or has_surname:
                yield from _split_name(text, *name.span())
    for match in iter_matches(_name(), text):
        yield from _split_name(text, *match.span(match.lastindex or 0))


def find_known_cjk_names(text: str, get_kind: KindLookup) -> Iterator[SensitiveMatch]:
    """Find the names that `get_kind` reports. A single character matches only as a part of a full name."""
    if text.isascii():
        return
    for letters in iter_matches(_letters(), text, _has_letters):
        for start in range(letters.start(), letters.end() - 1):
            is_known_surname = get_kind(f"name:{text[start]}")
            for end in range(start + 2, min(start + MAX_NAME_LENGTH, letters.end()) + 1):
                parts = list(_split_name(text, start, end)) if is_known_surname else []
                if len(parts) > 1 and get_kind(parts[1].value):
                    yield from parts
                elif get_kind(value := f"name:{text[start:end]}"):
                    yield SensitiveMatch(start, end, "NAME", value)


def _split_name(text: str, start: int, end: int) -> Iterator[SensitiveMatch]:
    name = text[start:end]
    if " " in name:
        surname_length = name.index(" ")
    elif len(name) <= 3 and name[0] in _CHINESE_SURNAMES + _KOREAN_SURNAMES:
        surname_length = 1
    elif "\u30a1" <= name[0] <= "\u30fc":
        surname_length = len(name)
    else:
        surname_length = 3 if name[1:2] == "々" else 2
    surname_end = min(start + surname_length, end)
    for part_start, part_end in ((start, surname_end), (surname_end + (" " in name), end)):
        if part_start < part_end:
            yield SensitiveMatch(part_start, part_end, "NAME", f"name:{text[part_start:part_end]}")
