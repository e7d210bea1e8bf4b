"""Escapes users' text, so that it steers no terminal and no spreadsheet runs it."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*\x07?|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def printable(text: str) -> str:
    """Removes colour codes and anything else that steers a terminal."""
    return _TERMINAL_CODES.sub("", text)


def without_formula(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def encodable(text: str) -> str:
    """Escapes what the standard output cannot encode, as when it is a pipe on Windows."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def storable(text: str) -> str:
    """Escapes lone surrogates, which no encoding has."""
    return text.encode(errors="backslashreplace").decode()
