"""Abbreviations of states, provinces and countries."""

import re

from llmguard.text.lexicon import get_lemma

_REGIONS = """
AL Alabama, AK Alaska, AZ Arizona, AR Arkansas, CA California, CO Colorado, CT Connecticut, DE Delaware, FL Florida,
GA Georgia, HI Hawaii, ID Idaho, IL Illinois, IN Indiana, IA Iowa, KS Kansas, KY Kentucky, LA Louisiana, ME Maine,
MD Maryland, MA Massachusetts, MI Michigan, MN Minnesota, MS Mississippi, MO Missouri, MT Montana, NE Nebraska,
NV Nevada, NH New Hampshire, NJ New Jersey, NM New Mexico, NY New York, NC North Carolina, ND North Dakota, OH Ohio,
OK Oklahoma, OR Oregon, PA Pennsylvania, RI Rhode Island, SC South Carolina, SD South Dakota, TN Tennessee, TX Texas,
UT Utah, VT Vermont, VA Virginia, WA Washington, WV West Virginia, WI Wisconsin, WY Wyoming, DC District of Columbia,
PR Puerto Rico, AB Alberta, BC British Columbia, MB Manitoba, NB New Brunswick, NL Newfoundland, NS Nova Scotia,
ON Ontario, PE Prince Edward Island, QC Quebec, SK Saskatchewan, NSW New South Wales, QLD Queensland, VIC Victoria,
TAS Tasmania, WA Western Australia, SA South Australia, US United States, USA United States, US America, USA America,
UK United Kingdom, UK Britain, GB United Kingdom, EU European Union, UAE United Arab Emirates, AT Austria, AU Australia,
BE Belgium, BR Brazil, CA Canada, CH Switzerland, CN China, CZ Czechia, DE Germany, DK Denmark, ES Spain, FI Finland,
FR France, GR Greece, HK Hong Kong, ID Indonesia, IE Ireland, IL Israel, IN India, IT Italy, JP Japan, KR South Korea,
MX Mexico, NG Nigeria, NL Netherlands, NO Norway, NZ New Zealand, PH Philippines, PL Poland, PT Portugal, SE Sweden,
SG Singapore, TH Thailand, TR Turkey, TW Taiwan, UA Ukraine, VN Vietnam, ZA South Africa, NYC New York City
"""


def _build_alias_table() -> dict[str, set[str]]:
    table: dict[str, set[str]] = {}
    for region in _REGIONS.split(","):
        code, *words = region.split()
        table.setdefault(code, set()).update(word.lower() for word in words)
        table.setdefault(" ".join(words), set()).add(code.lower())
    return table


_ALIASES = _build_alias_table()
_REGION = re.compile(rf"\b(?=[A-Z])(?:{'|'.join(sorted(_ALIASES, key=len, reverse=True))})\b")


def find_region_aliases(text: str) -> set[str]:
    """Return the lemmas of the other names of the regions in `text`: "ohio" for "OH", and "oh" for "Ohio"."""
    return {get_lemma(word) for name in _REGION.findall(text.replace(".", "")) for word in _ALIASES[name]}
