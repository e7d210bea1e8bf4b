"""Finds cases whose images are copies of each other or links to one file.

Only files of one size are opened, and only those that agree in a few samples are read whole.
"""

from __future__ import annotations

import hashlib
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from foldrunner.data.cases import Labels

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")

_THREADS = 8  # a network disk answers many requests in the time of one
_PROBED = 200  # files, of which one must be here for the others to be looked for
_SAMPLE_BYTES = 4096
_BLOCK_BYTES = 2**20
_BLANK_BYTES, _BLANK_SHARE = 512, 0.005  # a blank image compresses to less than its header, and this share of its size
_MANY_CASES = 4
_MOST_PLACEHOLDERS = 3  # more contents than this in many cases each are oversampled images


class _File(NamedTuple):
    path: str
    size: int
    inode: tuple[int, int | str]
    is_folder: bool


def copied_images(images: Mapping[int, Sequence[str]], folder: str) -> Labels:
    """Labels the cases that share their image's content with the first such image's name.

    `images` has the files of each case, one per channel. Blank images and placeholders belong to no case.
    """
    names = list(dict.fromkeys(name for files in images.values() for name in files))
    paths = [os.path.join(folder, name) for name in names]
    if not any(map(os.path.exists, paths[:: 1 + len(paths) // _PROBED])):
        return Labels([], [])
    files = {name: file for name, file in zip(names, _for_each(_look_up, paths), strict=True) if file}
    original = _originals({file.inode: file for file in files.values()}.values())

    cases_of: dict[tuple[_File, ...], list[int]] = defaultdict(list)
    for case, channels in images.items():
        if all(name in files for name in channels):
            cases_of[tuple(original[files[name].inode] for name in channels)].append(case)
    copies = []
    for content, cases in cases_of.items():
        has_other_names = len(cases) > 1 and len({tuple(images[case]) for case in cases}) > 1
        if has_other_names and not all(map(_is_blank, content)):
            copies.append(cases)
    if sum(len(cases) >= _MANY_CASES for cases in copies) <= _MOST_PLACEHOLDERS:
        copies = [cases for cases in copies if len(cases) < _MANY_CASES]
    labels = [" + ".join(images[cases[0]]) for cases in copies for _ in cases]
    return Labels(labels, [case for cases in copies for case in cases])


def _originals(files: Iterable[_File]) -> dict[Hashable, _File]:
    """Returns, by each file's inode, the one file that stands for all with its content."""
    original: dict[Hashable, _File] = {file.inode: file for file in files}
    regular = [file for file in original.values() if file.size and not file.is_folder]
    alike = _sets_alike(regular, [file.size for file in regular])
    for digest in (partial(_digest_of_samples, count=1), partial(_digest_of_samples, count=32), _digest):
        candidates = [file for files in alike for file in files]
        alike = _sets_alike(candidates, _for_each(digest, candidates))
    for first, *others in alike:
        original.update(dict.fromkeys((file.inode for file in others), first))
    return original


def _sets_alike(files: list[_File], keys: Sequence[Hashable]) -> list[list[_File]]:
    """Returns the sets of two or more files with one size and one key. The key `None` equals no other."""
    by_key = defaultdict(list)
    for file, key in zip(files, keys, strict=True):
        if key is not None:
            by_key[file.size, key].append(file)
    return [alike for alike in by_key.values() if len(alike) > 1]


def _for_each(read: Callable[[_Item], _Value], items: list[_Item]) -> list[_Value | None]:
    """Reads the items on several threads, and gives `None` for an unreadable file. A trial will name that one."""

    def read_all(part: list[_Item]) -> list[_Value | None]:
        values: list[_Value | None] = []
        for item in part:
            try:
                values.append(read(item))
            except (OSError, ValueError):
                values.append(None)
        return values

    step = 1 + len(items) // _THREADS
    with ThreadPoolExecutor(_THREADS) as pool:
        parts = pool.map(read_all, [items[start : start + step] for start in range(0, len(items), step)])
        return [value for part in parts for value in part]


def _look_up(path: str) -> _File:
    status = os.stat(path)
    inode = status.st_dev, status.st_ino or path  # some network disks give every file the number 0
    return _File(path, status.st_size, inode, stat.S_ISDIR(status.st_mode))


def _digest_of_samples(file: _File, count: int) -> bytes:
    """Digests evenly spaced samples. A single sample is the middle, as scans begin and end alike."""
    digest = hashlib.sha256()
    with open(file.path, "rb", buffering=0) as opened:
        for number in range(1, count + 1):
            opened.seek(max(0, file.size - _SAMPLE_BYTES) * number // (count + 1))
            digest.update(opened.read(_SAMPLE_BYTES))
    return digest.digest()


def _digest(file: _File) -> bytes:
    digest = hashlib.sha256()
    with open(file.path, "rb", buffering=0) as opened:
        while block := opened.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()


def _is_blank(file: _File) -> bool:
    """Tells whether a file holds next to nothing, by how far it compresses. An unreadable one is no finding either."""
    if file.is_folder:
        return False
    room, compressor = _BLANK_BYTES + _BLANK_SHARE * file.size, zlib.compressobj()
    try:
        with open(file.path, "rb") as opened:
            while file.size and room > 0 and (block := opened.read(_BLOCK_BYTES)):
                room -= len(compressor.compress(block))
    except OSError:
        return True
    return room > len(compressor.flush())
