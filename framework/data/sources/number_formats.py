"""Applies Excel's usual number formats, as its English edition does. An .xlsx file has no text for such cells."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

_TOKEN = re.compile(
    r"""(?P<code>general|@|am/pm|y+|m+|d+|h+|s+|%|(?:[#0](?:,?[#0])*(?:\.[#0]+)?|\.[#0]+)(?![,.]?[#0]))
    |(?:"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]|(?P<plain>[-+$:/.,()\ ]|[^\x00-\x7f]))
    |[_*].|(?<="-")\?+|\[[a-z]{3,}\d*\]|(?P<unknown>.)""",
    re.VERBOSE | re.IGNORECASE,
)
_OTHER_LANGUAGE = re.compile(r"\[\$-(?![0-9a-f]*09\]|f[48]00|en|x-sys).*(?:mmm|ddd|am/pm)", re.IGNORECASE)
_BY_REGION = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
"""The two built-in formats that each reader's system settings fill in."""
_STRFTIME = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}


def formatted(value: Any, number_format: str) -> str | None:
    """Returns a cell's text, or `None` for a number format that is not implemented, such as a fraction."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _BY_REGION.get(number_format, number_format).split(";")
    is_number = isinstance(value, int | float)
    is_negative = is_number and value < 0
    section = sections[0]  # A format may have a second section for negative numbers, and a third for zero.
    if is_negative and len(sections) > 1:
        section = sections[1]
    elif value == 0 and len(sections) > 2:
        section = sections[2]
    tokens = list(_TOKEN.finditer(section))
    codes = [token["code"].lower() for token in tokens if token["code"]]
    is_in_thousands = re.search(r"[#0],+(?![#0,])", section)
    if is_in_thousands or _OTHER_LANGUAGE.search(section) or any(token["unknown"] for token in tokens):
        return None
    texts = _number(abs(value), codes) if is_number else _date(value, codes)
    if codes and not texts:
        return None
    filled = iter(texts)
    text = "".join(next(filled) if token["code"] else token[token.lastgroup] for token in tokens if token.lastgroup)
    return ("-" if is_negative and len(sections) == 1 else "") + text.strip()


def _number(value: float, codes: list[str]) -> list[str]:
    digits = [code for code in codes if code != "%"]
    if len(digits) != 1 or digits[0][0] not in "#0.g@":
        return []
    number = Decimal(f"{value:.15g}") * 100 ** codes.count("%")
    if digits[0] in ("general", "@"):
        return [code if code == "%" else f"{number:f}" for code in codes]
    whole, point, decimals = digits[0].partition(".")
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    text = before.lstrip("0").zfill(whole.count("0")) + point + after.rstrip("0").ljust(decimals.count("0"), "0")
    return [code if code == "%" else text for code in codes]


def _date(value: Any, codes: list[str]) -> list[str]:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value)
    if not isinstance(value, datetime.datetime):
        return []
    hour = (value.hour - 1) % 12 + 1 if "am/pm" in codes else value.hour
    texts = []
    for before, code, after in zip(["-", *codes], codes, [*codes[1:], "-"], strict=False):
        is_minute = before[0] == "h" or after[0] == "s"
        fields = {"m": value.minute if is_minute else value.month, "d": value.day, "h": hour, "s": value.second}
        if code not in _STRFTIME and (code[0] not in fields or len(code) > 2):
            return []
        texts.append(value.strftime(_STRFTIME[code]) if code in _STRFTIME else str(fields[code[0]]).zfill(len(code)))
    return texts
