"""From text to a JSON document. Its size is measured first, since parsing takes many times the text's memory."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.data.datalists import reading
from foldrunner.data.names import quoted
from foldrunner.errors import DataError

MAX_NESTING = 100
_PIECE = 2**20  # characters that are measured at a time, which keeps the arrays small


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text))


def parse_json(path: Path, text: str) -> Any:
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
            reading.refuse_many(path, sizes.max())
            items[level] = sizes[-1]
        depth = depths[-1]


def _punctuation(text: str) -> Iterator[NDArray[np.uint8]]:
    """The brackets and commas outside of strings, a piece at a time."""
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
