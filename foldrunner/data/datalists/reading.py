"""From a path to bytes and text, within the limits that keep a wrong file from filling the memory."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

from foldrunner.data.names import quoted
from foldrunner.errors import DataError, listing, suggest_file, warn

MAX_BYTES = 256 * 2**20
MAX_CASES = 2_000_000

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DOS_END = "\x1a"  # of a file, as old programs mark it
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV, without a password",
    b"\x1f\x8b": "compressed. Unpack it, if it is a list of cases",
    b"PAR1": "a Parquet file. Pass pandas.read_parquet() of it as data",
    b"\x80\x04": "a pickle. Save its content as JSON or CSV",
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
    """With every kind of line end as `\\n`."""
    import chardet  # late, since a run without a data list has no use for it

    for start, description in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise DataError(f"{path} is {description}.")
    body = content.rstrip(_DOS_END.encode())  # a control character would make a short file pass for binary
    encoding = chardet.detect(body, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    try:
        text = content.decode(encoding) if encoding else None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: the encoding is not UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8."
        ) from None
    if text is None or "\0" in text:
        raise DataError(f"{path} is not text. Save the list as xlsx, or as CSV, TSV or JSON in UTF-8.")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip(_DOS_END)
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Export the list again.")
    if text.lstrip().startswith("```"):
        raise DataError(f"{path} starts with a Markdown code fence. Remove the lines of backticks.")
    if encoding == "cp1252":
        _show_accented_words(path, text)
    return text


def _show_accented_words(path: Path, text: str) -> None:
    """Nearly any bytes are valid Windows-1252, so only a reader can tell whether another encoding was meant."""
    found = itertools.islice(_ACCENTED_WORD.finditer(text), 1000)
    words = dict.fromkeys(quoted(word[0]) for word in found)
    if words:
        warn(
            f"{path} is not UTF-8, and was read as Windows-1252, which gives {listing(words, 4)}. "
            "If that is not what it says, save the file as UTF-8."
        )
