"""Numbers as different countries write them. We find the decimal mark, and Babel checks the thousands."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache

# 1,234 and 1.234 are each a thousand in one country and about one in another.
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
AMBIGUITY = "could have a decimal mark or a thousands separator; write it as in 1.5 or 1500"
_NUMERAL = re.compile(r"[+-]?[\d.,\s'’]{1,100}(?:[eE][+-]?\d{1,3})?")
# French and Swiss group digits with these.
_OTHER_SEPARATORS = re.compile(r"[\s'’]")
_DIGITS_AS_ONES = str.maketrans("23456789", "1" * 8)
# What may follow a number: a percent sign, or a unit of time.
_UNITS = "%mMsSeEcC "
# A decimal mark -> a locale that has it, and that locale's thousands separator.
_LOCALES = {".": ("en", ","), ",": ("de", ".")}


def decimal_marks(cells: Collection[float | str]) -> set[str]:
    """The decimal marks that some cell proves to be in use. Both 1,5 and 1.234.567 prove the comma."""
    texts = [cell for cell in cells if isinstance(cell, str)]

    def proven(mark: str, among: Iterable[str]) -> bool:
        numerals = (text.rstrip(_UNITS) for text in among)
        return any(not AMBIGUOUS.fullmatch(text) and _with_mark(text, mark) is not None for text in numerals)

    marks = {mark for mark in _LOCALES if proven(mark, (text for text in texts if mark in text))}
    return marks or {
        mark
        for mark, (_, separator) in _LOCALES.items()
        if proven(mark, (text for text in texts if text.count(separator) == 2))
    }


def marks_if_thousands(cells: Collection[float | str]) -> set[str]:
    """The decimal marks in use, if the ambiguous cells are known to be thousands."""
    return {"." if "," in text else "," for text in _ambiguous(cells)}


def marks_if_unclear(cells: Collection[float | str]) -> set[str]:
    """Both, for a column such as 900 and 1.200: a program that writes that would also write 900.000."""
    has_zeros = any(text.endswith("0") for text in _ambiguous(cells))
    is_unclear = has_zeros and any(re.fullmatch(r"[1-9]\d{0,2}(?:\.0)?", str(cell)) for cell in cells)
    return set(_LOCALES) if is_unclear else set()


def _ambiguous(cells: Collection[float | str]) -> list[str]:
    return [cell for cell in cells if isinstance(cell, str) and AMBIGUOUS.fullmatch(cell)]


def parse_number(text: str, marks: set[str]) -> float | None:
    """None if it is no number, or if it is ambiguous and the decimal `marks` in use do not settle it."""
    # Python would also read 1_000, which may be a label.
    if "," not in marks and "," not in text and "_" not in text:
        with suppress(ValueError):
            return float(text)
    text = unicodedata.normalize("NFKC", text).removeprefix("'").replace("−", "-")
    if text.lower() in ("inf", "infinity", "∞"):
        return math.inf
    if AMBIGUOUS.fullmatch(text):
        return _with_mark(text, *marks) if len(marks) == 1 else None
    for mark in (*marks, *_LOCALES):
        if (number := _with_mark(text, mark)) is not None:
            return number
    return None


def plain_spellings(texts: Collection[str]) -> dict[str, str]:
    """Each number among the texts as Python writes it. Empty unless they all have one decimal mark."""
    if len(marks := decimal_marks(texts)) != 1:
        return {}
    numbers = {text: _with_mark(text, *marks) for text in texts if not text.isdecimal()}
    return {text: repr(number).removesuffix(".0") for text, number in numbers.items() if number is not None}


def _with_mark(text: str, mark: str) -> float | None:
    if not _NUMERAL.fullmatch(text):
        return None
    separator = _LOCALES[mark][1]
    if separator not in text:
        text = _OTHER_SEPARATORS.sub(separator, text)
    if separator in text and not _is_well_grouped(text.translate(_DIGITS_AS_ONES), mark):
        return None
    try:
        return float(text.replace(separator, "").replace(mark, "."))
    except ValueError:
        return None


@lru_cache(maxsize=4096)
def _is_well_grouped(pattern: str, mark: str) -> bool:
    """Asking Babel about each number would make a large table five times slower to read."""
    from babel.numbers import parse_decimal

    try:
        parse_decimal(pattern.removeprefix("+"), _LOCALES[mark][0], strict=True)
    except (ValueError, ArithmeticError):
        return False
    return True
