"""Gives each column of a table one type, and finds numbers that can be read in two ways.

pandas' own inference would turn the patient `007` into 7, and whole numbers beside an empty cell into floats. The
values are also a run's identity, so they must not depend on the version of a library.
"""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any

from foldrunner.data.names import is_file_name, is_id_name

# What pandas, R, databases and spreadsheets write for no value.
_MISSING = {"", "n/a", "N/A", "NA", "NaN", "nan", "null", "NULL", "<NA>", "#N/A"}
_MISSING |= {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_TRUTH = {"true": True, "false": False}
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0)?")
_EXACT_IN_A_FLOAT = 2**53


def _notation(mark: str, thousands: str) -> re.Pattern[str]:
    """Matches numbers with this decimal mark. Thousands separators count only before it: alone, they are ambiguous."""
    whole = rf"0|[1-9][0-9]{{0,17}}|[1-9][0-9]{{0,2}}([{thousands} '][0-9]{{3}})+(?=[{mark}])"
    return re.compile(rf"[-+]?(({whole})([{mark}][0-9]+)?|[{mark}][0-9]+)([eE][-+]?[0-9]{{1,3}})?|-?(?i:inf(inity)?)")


_WITH_POINT, _WITH_COMMA = _notation(".", ","), _notation(",", ".")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# 1,234 or 1.234 or 1 234 or 1'234, and (12.5) or 12.5- for a negative number
_UNCLEAR = re.compile(r"[-+]?[1-9][0-9]{0,2}([., '\u2019][0-9]{3})+|\([0-9]+\.[0-9]+\)|[0-9]+\.[0-9]+-")


def is_missing(text: str) -> bool:
    return text in _MISSING


def is_number(text: str) -> bool:
    text = _plain_digits(text)
    return bool(_WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text))


def composed(text: str) -> str:
    """Writes accents in one form, except in paths, which must match the disk byte for byte."""
    return text if text.isascii() or "/" in text or is_file_name(text) else unicodedata.normalize("NFC", text)


def typed(cells: list[str], name: str, separator: str | None) -> list[Any]:
    """Returns a column's values. `separator` is `None` for a workbook."""
    texts = _distinct(cells)
    values: list[Any]
    if all(_WHOLE.fullmatch(text) for text in texts):
        values = [int(text.removesuffix(".0")) for text in texts]
    elif all(text.lower() in _TRUTH for text in texts):
        values = [_TRUTH[text.lower()] for text in texts]
    elif not is_id_name(name) and (numbers := _numbers(texts, separator)):  # the ids 1.1 and 1.10 are two
        values = numbers
    else:
        values = [composed(text) for text in texts]
    meaning = dict(zip(texts, values, strict=True))
    return [meaning.get(cell) for cell in cells]


def _distinct(cells: list[str]) -> list[str]:
    return [text for text in dict.fromkeys(cells) if text not in _MISSING]


def _plain_digits(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def _numbers(texts: list[str], separator: str | None) -> list[Any] | None:
    texts = [_plain_digits(text) for text in texts]
    if all(_WITH_POINT.fullmatch(text) for text in texts):
        numbers = [float(re.sub("[, ']", "", text)) for text in texts]
    elif all(_WITH_COMMA.fullmatch(text) for text in texts) and _means_decimal_comma(texts, separator):
        numbers = [float(re.sub("[. ']", "", text).replace(",", ".")) for text in texts]
    else:
        return None
    is_whole = all(math.isfinite(number) and number % 1 == 0 and abs(number) < _EXACT_IN_A_FLOAT for number in numbers)
    return [int(number) for number in numbers] if is_whole else numbers


def _means_decimal_comma(texts: list[str], separator: str | None) -> bool:
    """Tells whether the commas in a column are decimal marks.

    Semicolons go with decimal commas. Elsewhere 1,234 may be a thousand, and between commas 1,2 may be a list.
    """
    if separator in (";", ","):
        return separator == ";"
    return not all(_MAYBE_THOUSANDS.fullmatch(text) for text in texts if "," in text)


def first_ambiguous(
    cells: dict[str, list[str]], values: dict[str, list[Any]], separator: str | None
) -> tuple[str, int] | None:
    """Returns the column and case of a number that can be read in two ways, given the cells and their values."""
    marks: set[str] = set()
    for column in cells.values():
        marks |= _decimal_marks(_distinct(column))
    if not marks and separator == ";":  # semicolons go with decimal commas
        marks = {","}
    for name, column in cells.items():
        texts = _distinct(column)
        if not texts or is_id_name(name):
            continue
        if isinstance(values[name][column.index(texts[0])], str):
            if unclear := _unclear_number(texts):
                return name, column.index(unclear)
            continue
        marked = [text for text in texts if "." in text or "," in text]
        may_be_thousands = marked and all(_MAYBE_THOUSANDS.fullmatch(_plain_digits(text)) for text in marked)
        if may_be_thousands and any(mark not in marked[0] for mark in marks):
            return name, column.index(marked[0])
    return None


def _unclear_number(texts: list[str]) -> str | None:
    """Returns the cell that keeps a column of numbers text. As text, 990 would be larger than 1,200."""
    unclear = [text for text in texts if _UNCLEAR.fullmatch(_plain_digits(text))]
    others = set(texts).difference(unclear)
    if not unclear or not all(map(is_number, others)):
        return None
    # Beside 1,2 the cell 1,200 is a list of classes too.
    are_lists = any("," in text for text in unclear) and any("," in text for text in others)
    return None if are_lists else unclear[0]


def _decimal_marks(texts: list[str]) -> set[str]:
    """Returns the marks that a column can only mean as decimal marks, as in `0.125` or `12,5`."""
    texts = [_plain_digits(text) for text in texts]
    marks = set()
    for mark, notation in ((".", _WITH_POINT), (",", _WITH_COMMA)):
        are_numbers = all(map(notation.fullmatch, texts))
        if are_numbers and any(mark in text and not _MAYBE_THOUSANDS.fullmatch(text) for text in texts):
            marks.add(mark)
    return marks
