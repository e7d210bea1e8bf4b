"""Raises Python's audit event for the files that libraries open in native code, so that these count like any other."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from foldrunner.core.trial.imports import when_imported

SAVED = "foldrunner.saved"  # the audit event for a file that torch has finished
_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC}

Divert = Callable[[Any], Path | None]  # gives the file to write in place of one, if that is not this process's to write


class _Opener(NamedTuple):
    """A function that opens the file which one of its arguments names."""

    module: str
    name: str
    position: int
    keyword: str
    mode: str | None  # `None`: the next argument gives it


_OPENERS = (
    _Opener("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name", "w"),
    _Opener("safetensors.torch", "serialize_file", 1, "filename", "w"),
    _Opener("safetensors.torch", "safe_open", 0, "filename", "r"),
    _Opener("safetensors.numpy", "serialize_file", 1, "filename", "w"),
    _Opener("safetensors.numpy", "safe_open", 0, "filename", "r"),
    _Opener("SimpleITK", "ImageFileReader.SetFileName", 1, "fn", "r"),
    _Opener("SimpleITK", "ImageSeriesReader.SetFileNames", 1, "fileNames", "r"),
    _Opener("SimpleITK", "ImageFileWriter.SetFileName", 1, "fileName", "w"),
    _Opener("itk.support.extras", "imread", 0, "filename", "r"),
    _Opener("itk.support.extras", "imwrite", 1, "filename", "w"),
    _Opener("cv2", "imread", 0, "filename", "r"),
    _Opener("cv2", "imwrite", 0, "filename", "w"),
    _Opener("h5py", "File.__init__", 1, "name", None),
    _Opener("pyarrow.parquet", "read_table", 0, "source", "r"),
    _Opener("pyarrow.parquet", "write_table", 1, "where", "w"),
)


def audit_native_files(divert: Divert) -> None:
    for opener in _OPENERS:
        when_imported(opener.module, functools.partial(_wrap, opener, divert))
    when_imported("torch.serialization", _audit_finished_saves)


def _wrap(opener: _Opener, divert: Divert, module: Any) -> None:
    holder_name, _, name = opener.name.rpartition(".")
    holder = getattr(module, holder_name) if holder_name else module
    plain = getattr(holder, name)

    @functools.wraps(plain, updated=())
    def audited(*given: Any, **keywords: Any) -> Any:
        arguments, place = list(given), opener.position
        mode = opener.mode or (arguments[place + 1] if len(arguments) > place + 1 else keywords.get("mode", "r"))
        if len(arguments) > place:
            arguments[place] = _announce(arguments[place], mode, divert)
        elif opener.keyword in keywords:
            keywords[opener.keyword] = _announce(keywords[opener.keyword], mode, divert)
        return plain(*arguments, **keywords)

    if holder is module:  # so that it is pickled by this name
        audited.__module__, audited.__qualname__ = module.__name__, name
    setattr(holder, name, audited)


def _announce(file: Any, mode: str, divert: Divert) -> Any:
    """Raises the event for a file or for each of a list, and returns what the library is to open."""
    if isinstance(file, (list, tuple)):
        for one in file:
            _announce(one, mode, divert)
    elif isinstance(file, (str, bytes, os.PathLike)):
        if mode == "w" and (stand_in := divert(file)):
            file = str(stand_in)
        sys.audit("open", file, mode, _FLAGS.get(mode, os.O_WRONLY | os.O_CREAT))
    return file


def _audit_finished_saves(serialization: Any) -> None:
    """Lets a trial that saves over another's model fail at once, and not only at its end."""
    writer = serialization._open_zipfile_writer_file
    plain_exit = writer.__exit__

    @functools.wraps(plain_exit)
    def __exit__(self: Any, *raised: Any) -> None:
        plain_exit(self, *raised)
        sys.audit(SAVED, getattr(self, "name", None))

    writer.__exit__ = __exit__
