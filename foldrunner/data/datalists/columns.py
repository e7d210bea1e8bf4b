"""From a column of text to values. A column has one type, so that `007` keeps `100` text too."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any, NamedTuple

from foldrunner.data.names import is_file_name, is_id_name, quoted

# What pandas, R, databases and spreadsheets write for no value.
_MISSING = {"", "n/a", "N/A", "NA", "NaN", "nan", "null", "NULL", "<NA>", "#N/A"}
_MISSING |= {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_TRUTH = {"true": True, "false": False}
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0)?")
_EXACT_IN_A_FLOAT = 2**53


def _notation(mark: str, thousands: str) -> re.Pattern[str]:
    """Numbers with this decimal mark. Thousands separators count only before it: alone, they are ambiguous."""
    whole = rf"0|[1-9][0-9]{{0,17}}|[1-9][0-9]{{0,2}}([{thousands} '][0-9]{{3}})+(?=[{mark}])"
    return re.compile(rf"[-+]?(({whole})([{mark}][0-9]+)?|[{mark}][0-9]+)([eE][-+]?[0-9]{{1,3}})?|-?(?i:inf(inity)?)")


_WITH_POINT, _WITH_COMMA = _notation(".", ","), _notation(",", ".")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(( [0-9]{3})+|(['\u2019][0-9]{3})+)")  # 1 234 or 1'234
_ACCOUNTING = re.compile(r"\([0-9.,]+\)|[0-9.,]+-")  # (12.5) or 12.5-, for a negative number


class Doubt(NamedTuple):
    case: int
    reason: str


def is_missing(text: str) -> bool:
    return text in _MISSING


def is_number(text: str) -> bool:
    text = _plain_digits(text)
    return bool(_WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text))


def composed(text: str) -> str:
    """Accents in one form, except in paths, which must match the disk byte for byte."""
    return text if text.isascii() or "/" in text or is_file_name(text) else unicodedata.normalize("NFC", text)


def read_column(name: str, cells: list[str], separator: str | None) -> tuple[list[Any], Doubt | None]:
    """The values, and the reason if they stay text although they may be meant as numbers."""
    texts = [text for text in dict.fromkeys(cells) if text not in _MISSING]
    doubt = None
    values: list[Any]
    if all(_WHOLE.fullmatch(text) for text in texts):
        values = [int(text.removesuffix(".0")) for text in texts]
    elif all(text.lower() in _TRUTH for text in texts):
        values = [_TRUTH[text.lower()] for text in texts]
    elif not is_id_name(name) and (numbers := _numbers(texts, separator)):  # the ids 1.1 and 1.10 are two
        values = numbers
    else:
        values = [composed(text) for text in texts]
        doubt = None if is_id_name(name) else _doubt(texts, cells)
    meaning = dict(zip(texts, values, strict=True))
    return [meaning.get(cell) for cell in cells], doubt


def decimal_marks(cells: list[str]) -> set[str]:
    """The marks that these cells can only mean as decimal marks, as in `0.125` or `12,5`."""
    texts = {_plain_digits(text) for text in set(cells) - _MISSING}
    marks = set()
    for mark, notation in ((".", _WITH_POINT), (",", _WITH_COMMA)):
        are_numbers = all(map(notation.fullmatch, texts))
        if are_numbers and any(mark in text and not _MAYBE_THOUSANDS.fullmatch(text) for text in texts):
            marks.add(mark)
    return marks


def maybe_thousands(cells: list[str]) -> int | None:
    """The first cell such as `1.234`, unless another shows that its mark is a decimal mark."""
    first = None
    for case, text in enumerate(cells):
        if "." in text or "," in text:
            if not _MAYBE_THOUSANDS.fullmatch(_plain_digits(text)):
                return None
            if first is None:
                first = case
    return first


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
    """Semicolons go with decimal commas. Elsewhere 1,234 may be a thousand, and between commas 1,2 may be a list."""
    if separator in (";", ","):
        return separator == ";"
    return not all(_MAYBE_THOUSANDS.fullmatch(text) for text in texts if "," in text)


def _doubt(texts: list[str], cells: list[str]) -> Doubt | None:
    """The cell that keeps a column text, if the column seems to be meant as numbers."""
    others = [text for text in texts if not is_number(text)]
    if not others:
        pointed = [text for text in texts if "." in text and _MAYBE_THOUSANDS.fullmatch(text)]
        if pointed and any("," in text for text in texts):
            reason = f"the point in {quoted(pointed[0])} may be a decimal mark or not. Use one mark in the column."
            return Doubt(cells.index(pointed[0]), reason)
        odd = next(text for text in texts if not _WITH_POINT.fullmatch(_plain_digits(text)))
        reason = f"the comma in {quoted(odd)} may be a decimal mark or not. For numbers, write decimal points alone."
        return Doubt(cells.index(odd), reason)
    if len(others) < len(texts) and all(_GROUPED.fullmatch(_plain_digits(text)) for text in others):
        reason = f"{quoted(others[0])} seems to have thousands separators. For numbers, leave them out."
        return Doubt(cells.index(others[0]), reason)
    # Whole numbers beside words are often codes, as in the stages 1, 2 and 3a. Fractions are measurements.
    if len(others) * 2 < len(texts) and (
        any(_ACCOUNTING.fullmatch(text) for text in others)
        or any(is_number(text) and re.search("[.,]", text) for text in texts)
    ):
        return Doubt(cells.index(others[0]), f"{quoted(others[0])} is not a number. Correct it, or leave it empty.")
    return None
