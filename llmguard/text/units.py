"""Units of measure and currencies."""

import re

_DAY = 86_400.0

# Dimension -> spellings of a unit -> its size in the dimension's base unit.
_UNIT_SIZES: dict[str, dict[str, float]] = {
    "percent": {"%|percent|per cent|pct|percentage point|pp": 1, "bp|bps|basis point": 0.01},
    "time": {
        "ms|millisecond": 0.001,
        "sec|second": 1,
        "min|minute": 60,
        "h|hr|hour": 3600,
        "day|business day|working day|calendar day|night": _DAY,
        "wk|week": 7 * _DAY,
        "fortnight": 14 * _DAY,
        "mo|month": 30.4375 * _DAY,
        "yr|year": 365.25 * _DAY,
        "decade": 3652.5 * _DAY,
    },
    "mass": {
        "mcg|µg|μg|ug|microgram": 1e-6,
        "mg|milligram": 1e-3,
        "g|gram": 1,
        "kg|kilo|kilogram": 1e3,
        "tonne|ton|metric ton": 1e6,
        "oz|ounce": 28.3495,
        "lb|pound": 453.592,
    },
    "length": {
        "nm|nanometer|nanometre": 1e-9,
        "mm|millimeter|millimetre": 1e-3,
        "cm|centimeter|centimetre": 0.01,
        "m|meter|metre": 1,
        "km|kilometer|kilometre": 1e3,
        "inch|inche": 0.0254,
        "ft|foot|feet": 0.3048,
        "yd|yard": 0.9144,
        "mi|mile": 1609.344,
    },
    "volume": {
        "ml|milliliter|millilitre|cc": 1e-3,
        "l|liter|litre": 1,
        "tsp|teaspoon": 0.004929,
        "tbsp|tablespoon": 0.014787,
        "fl oz|fluid ounce": 0.029574,
        "cup": 0.2366,
        "pint": 0.4732,
        "quart": 0.9464,
        "gal|gallon": 3.7854,
    },
    "speed": {"km/h|kph|kmh|kilometers per hour|kilometres per hour": 1, "mph|miles per hour": 1.609344},
    "data": {"byte": 1, "kb|kilobyte": 1e3, "mb|megabyte": 1e6, "gb|gigabyte": 1e9, "tb|terabyte": 1e12},
    "bandwidth": {"kbps": 1e3, "mbps": 1e6, "gbps": 1e9},
    "power": {"w|watt": 1, "kw|kilowatt": 1e3, "mw|megawatt": 1e6, "gw|gigawatt": 1e9},
    "frequency": {"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz": 1e9},
    "celsius": {"°c|° c|ºc|℃|c|celsius|degrees c|degrees celsius": 1},
    "fahrenheit": {"°f|° f|ºf|℉|f|fahrenheit|degrees f|degrees fahrenheit": 1},
}

# ISO 4217 code -> symbols and names. A spelling that several currencies share is ambiguous, and the first is preferred.
_CURRENCY_SPELLINGS = {
    "usd": "$|us$|dollar|us dollar|u.s. dollar|buck",
    "cad": "$|c$|ca$|can$|dollar|canadian dollar",
    "aud": "$|a$|au$|dollar|australian dollar",
    "nzd": "$|nz$|dollar|new zealand dollar",
    "sgd": "$|s$|dollar|singapore dollar",
    "hkd": "$|hk$|dollar|hong kong dollar",
    "twd": "nt$|taiwan dollar",
    "mxn": "$|mx$|peso|mexican peso",
    "ars": "$|peso|argentine peso",
    "clp": "$|peso|chilean peso",
    "cop": "$|peso|colombian peso",
    "php": "₱|peso|philippine peso",
    "brl": "r$|reais",
    "eur": "€|euro",
    "gbp": "£|pound|pounds sterling|british pound",
    "chf": "franc|swiss franc",
    "sek": "kr|krona|kronor|swedish kronor",
    "nok": "kr|krone|kroner|norwegian kroner",
    "dkk": "kr|krone|kroner|danish kroner",
    "pln": "zł|zloty|złoty",
    "czk": "kč|koruna",
    "huf": "forint",
    "ron": "lei",
    "try": "₺|lira",
    "rub": "₽|ruble|rouble",
    "uah": "₴|hryvnia",
    "jpy": "¥|yen|japanese yen|円",
    "cny": "¥|yuan|rmb|renminbi|chinese yuan|元",
    "krw": "₩|korean won",
    "inr": "₹|rs|rs.|rupee|indian rupee",
    "pkr": "rs|rs.|rupee",
    "idr": "rp|rupiah",
    "myr": "rm|ringgit",
    "thb": "฿|baht",
    "vnd": "₫|dong",
    "ils": "₪|shekel",
    "aed": "dirham",
    "sar": "riyal",
    "zar": "rand",
    "ngn": "₦|naira",
    "kes": "ksh|shilling",
    "egp": "egyptian pound",
}
_CENT_CURRENCIES = ("usd", "eur", "cad", "aud", "nzd", "sgd")
# In lower case, these codes are words.
_UPPER_CASE_CODES = ("try", "rub", "cop", "ron", "php", "sar", "ars")


def _build_unit_table() -> dict[str, list[tuple[str, float]]]:
    currencies = {f"money:{code}": {f"{code}|{names}": 1.0} for code, names in _CURRENCY_SPELLINGS.items()}
    currencies["money:gbp"]["pence|p"] = 0.01
    for code in _CENT_CURRENCIES:
        currencies[f"money:{code}"]["cent|¢"] = 0.01
    table: dict[str, list[tuple[str, float]]] = {}
    for dimension, units in (_UNIT_SIZES | currencies).items():
        for spellings, size in units.items():
            for spelling in spellings.split("|"):
                table.setdefault(spelling, []).append((dimension, size))
    return table


def _build_pattern(spellings: list[str]) -> str:
    longest_first = sorted(spellings, key=len, reverse=True)
    return "|".join(f"(?-i:{each.upper()})" if each in _UPPER_CASE_CODES else re.escape(each) for each in longest_first)


def is_currency(spelling: str) -> bool:
    return any(dimension.startswith("money:") for dimension, _ in UNITS.get(spelling.lower(), ()))


UNITS = _build_unit_table()  # Lower-case spelling -> each dimension and size that it may denote.
UNIT_PATTERN = _build_pattern(list(UNITS))
CURRENCY_CODE = re.compile(rf"\b(?:{_build_pattern(list(_CURRENCY_SPELLINGS))})\b", re.IGNORECASE)
# The spellings that may precede the number.
CURRENCY_PATTERN = _build_pattern(
    [
        *_CURRENCY_SPELLINGS,
        *("kr", "rs", "rs.", "rp", "rm", "rmb", "ksh"),
        *(spelling for spelling in UNITS if is_currency(spelling) and re.fullmatch(r"[a-z]*[^\w.¢]", spelling)),
    ]
)
