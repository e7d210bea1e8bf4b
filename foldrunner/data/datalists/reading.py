"""Turns a file into bytes, text or a JSON document, within limits that keep a wrong file from filling the memory."""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.data.names import quoted
from foldrunner.errors import DataError, suggest_file

MAX_BYTES = 256 * 2**20
MAX_CASES = 2_000_000
MAX_NESTING = 100
_PIECE = 2**20  # characters that are measured at a time, which keeps the arrays small

_BYTE_ORDER_MARKS = {  # UTF-32 comes first, as its mark starts like that of UTF-16
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_HOW_TO_SAVE = 'Save the file as UTF-8: in Excel, as "CSV UTF-8" or as xlsx.'
_DOS_END = "\x1a"  # of a file, as old programs mark it
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV, without a password",
    b"\x1f\x8b": "compressed. Unpack it, if it is a list of cases",
    b"PAR1": "a Parquet file. Pass pandas.read_parquet() of it as data",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with: git lfs pull",
}


def read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder. Pass a file that lists the cases, or a list of them.")
        size = path.stat().st_size
        refuse_large(path, size)
        with open(path, "rb") as file:
            content = file.read(size or MAX_BYTES + 1)  # a pipe has no size
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"There is no file {path}. {suggest_file(path)}") from None
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    refuse_large(path, len(content))
    return content


def refuse_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{path} holds over {MAX_BYTES >> 20} MiB. A data list names the images; it has none inside.")


def refuse_many(path: Path, count: int) -> None:
    if count > MAX_CASES:
        raise DataError(f"{path} has over {MAX_CASES:,} cases. List scans or patients, not their slices or patches.")


def decode(path: Path, content: bytes) -> str:
    """Decodes UTF-8, or what a byte-order mark says, and turns every kind of line end into `\\n`."""
    for start, description in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise DataError(f"{path} is {description}.")
    encoding = next((name for marks, name in _BYTE_ORDER_MARKS.items() if content.startswith(marks)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line} is not {encoding.upper()} text. {_HOW_TO_SAVE}") from None
    if "\0" in text:
        raise DataError(f"{path} is not {encoding.upper()} text: it holds null characters. {_HOW_TO_SAVE}")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip(_DOS_END)
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Export the list again.")
    if text.lstrip().startswith("```"):
        raise DataError(f"{path} starts with a Markdown code fence. Remove the lines of backticks.")
    return text


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".json" or bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text))


def parse_json(path: Path, text: str) -> Any:
    """Parses JSON. The text is measured first, since parsing takes many times the text's memory."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entry = dict(pairs)
        if len(entry) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise DataError(f"{path} has the key {quoted(key)} twice in {quoted(entry)}. Keep one of them.")
        return entry

    _refuse_past_limits(path, text)
    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: {_json_fault(error)}.") from None
    except DataError:
        raise
    except ValueError:
        raise DataError(f"{path} has a number with thousands of digits. Put it in quotes.") from None


def _refuse_past_limits(path: Path, text: str) -> None:
    """Finds the depth and the length of each list by counting brackets and commas, in arrays for speed."""
    depth = 0
    items: Counter[int] = Counter()  # in the list or object that is open at each depth
    for marks in _punctuation(text):
        opens = np.isin(marks, list(b"[{"))
        depths = depth + np.cumsum(opens) - np.cumsum(np.isin(marks, list(b"]}")))
        if depths.max() > MAX_NESTING:
            raise DataError(f"{path} is nested over {MAX_NESTING} levels deep, so it is not a list of cases.")
        starts_item = opens | (marks == ord(","))
        for level in range(max(depths.min(), 1), depths.max() + 1):
            # Each opening bracket starts a new count, and each comma at this level adds to the current one.
            sizes = np.bincount(np.cumsum(opens[starts_item & (depths == level)]), minlength=1)
            sizes[0] += items[level]  # the one that an earlier piece left open
            refuse_many(path, sizes.max())
            items[level] = sizes[-1]
        depth = depths[-1]


def _punctuation(text: str) -> Iterator[NDArray[np.uint8]]:
    """Yields the brackets and commas outside of strings, a piece at a time."""
    text = text.replace("\\\\", "").replace('\\"', "")  # so that every quotation mark left opens or closes a string
    quotes = 0
    for start in range(0, len(text), _PIECE):
        piece = np.frombuffer(text[start : start + _PIECE].encode(), np.uint8)
        marks = piece[np.isin(piece, list(b'[]{},"'))]
        is_quote = marks == ord('"')
        outside = marks[((quotes + np.cumsum(is_quote)) % 2 == 0) & ~is_quote]
        quotes += int(is_quote.sum())
        if outside.size:
            yield outside


def _json_fault(error: json.JSONDecodeError) -> str:
    """Says what is wrong with the JSON, and how to correct it."""
    before, rest = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 40]
    if rest.startswith(("//", "/*", "#")):
        return "JSON allows no comments. Remove this one"
    if re.match(r",\s*[\]}]", before + rest) or "trailing comma" in error.msg:
        return "JSON allows no comma after the last item. Remove it"
    if rest.startswith(("'", "\u201c")):
        return "JSON needs straight double quotes. Replace these"
    if error.msg == "Extra data":
        return "more follows the end of the JSON. Put all the cases in one list"
    if not rest.strip():
        return "the JSON ends early. Export the file again"
    return f"this is not JSON ({error.msg}). Correct it at {quoted(rest)}"
