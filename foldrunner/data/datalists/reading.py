"""From a path to bytes and text, within the limits that keep a wrong file from filling the memory."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from foldrunner.errors import DataError, suggest_file

MAX_BYTES = 256 * 2**20
MAX_CASES = 2_000_000

_MARKS = (  # UTF-32 first: its little-endian mark starts with that of UTF-16
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV, without a password",
    b"\x1f\x8b": "compressed. Unpack it, if it is a list of cases",
    b"PAR1": "a Parquet file. Pass pandas.read_parquet() of it as data",
    b"\x80\x04": "a pickle. Save its content as JSON or CSV",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with: git lfs pull",
}
# Western text has its accents singly or in pairs. More in a row is another script, and a UTF-8 pair is a mixture.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]")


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
    """With every kind of line end as `\\n`."""
    for start, description in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise DataError(f"{path} is {description}.")
    try:
        text = _decoded(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: the encoding is not UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise DataError(f"{path} holds NUL bytes, so it is not text. Save the list as CSV, TSV, xlsx or JSON.")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Export the list again.")
    if text.lstrip().startswith("```"):
        raise DataError(f"{path} starts with a Markdown code fence. Remove the lines of backticks.")
    return text


def _decoded(content: bytes) -> str:
    """UTF-16 or UTF-32 by its mark or its zero bytes, else UTF-8, else Windows-1252 if the text looks Western.

    A detector that is limited to these encodings takes Cyrillic or mixed text for Windows-1252, and garbles it.
    """
    for marks, encoding in _MARKS:
        if content.startswith(marks):
            return content.decode(encoding)
    head = content[:200]
    for zeros, others, encoding in ((head[1::2], head[::2], "utf-16-le"), (head[::2], head[1::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and 0 not in others:
            return content.decode(encoding)
    try:
        return content.decode()
    except UnicodeDecodeError:
        if b"\0" in content:
            return "\0"  # which the caller refuses as not text
        if content.startswith(codecs.BOM_UTF8) or _NOT_WESTERN.search(content):
            raise
        return content.decode("cp1252")
