"""Finds cases whose images are copies of each other or links to one file.

Only files of one size are opened, and only those that agree in a few samples are read whole. Where that is many
files, the outcome is cached until one of them changes.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from foldrunner.core.store.files import publish_json, read_json_if_sound
from foldrunner.core.store.folder import content_name
from foldrunner.data.cases import Labels

_THREADS = 8  # a network disk answers many requests in the time of one
_PROBED = 200  # files, of which one must be here for the others to be looked for
_FEWEST_CACHED = 1000  # files of equal sizes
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
    times: tuple[int, int]  # of its content and its inode; `cp -p` cannot set the second


def copied_images(images: Mapping[int, Sequence[str]], folder: str) -> Labels:
    """Labels the cases that share their image's content with the first such image's name.

    `images` has the files of each case, one per channel. Blank images and placeholders belong to no case.
    """
    names = list(dict.fromkeys(name for files in images.values() for name in files))
    if not any(os.path.exists(os.path.join(folder, name)) for name in names[:: 1 + len(names) // _PROBED]):
        return Labels([], [])
    files = {name: file for name in names if (file := _look_up(os.path.join(folder, name)))}
    original = {file.inode: file for file in files.values()}  # the one file that stands for all with its content
    for first, *others in _sets_of_copies([file for file in original.values() if file.size and not file.is_folder]):
        original.update(dict.fromkeys((file.inode for file in others), first))
    if len(set(original.values())) == len(files):
        return Labels([], [])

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


def _sets_of_copies(files: list[_File]) -> list[list[_File]]:
    """Returns the sets of two or more files with equal content."""
    sizes = Counter(file.size for file in files)
    files = [file for file in files if sizes[file.size] > 1]
    cache = _cache_for(files)
    sets = read_json_if_sound(cache).get("sets") if cache else None
    if sets is None:
        sets, has_read_all = _compare(files)
        if cache and has_read_all:
            with contextlib.suppress(OSError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                publish_json(cache, {"sets": sets}, durable=False)
    return [[files[position] for position in positions] for positions in sets]


def _cache_for(files: list[_File]) -> Path | None:
    """Returns a path that is the same only for these files as they are now, or `None` for no cache."""
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # On Windows, the second time is that of the file's creation, so a copy over it could go unseen.
    if len(files) < _FEWEST_CACHED or sys.platform == "win32" or not os.path.isabs(folder):
        return None
    stamps = repr([(*file.inode, file.size, *file.times) for file in files])
    return Path(folder, "foldrunner", f"copies-{content_name(stamps.encode())}.json")


def _compare(files: list[_File]) -> tuple[list[list[int]], bool]:
    """Returns the positions of the files with equal content, and whether each file could be read."""
    sets, has_read_all = [list(range(len(files)))], True
    for digest in (partial(_digest_of_samples, count=1), partial(_digest_of_samples, count=32), _digest):
        positions = [position for alike in sets for position in alike]
        by_digest = defaultdict(list)
        for position, key in zip(positions, _for_each(digest, [files[one] for one in positions]), strict=True):
            if key is None:
                has_read_all = False
            else:
                by_digest[files[position].size, key].append(position)
        sets = [alike for alike in by_digest.values() if len(alike) > 1]
    return sets, has_read_all


def _for_each(digest: Callable[[_File], bytes], files: list[_File]) -> list[bytes | None]:
    """Digests the files on several threads, and gives `None` for an unreadable one. A trial will name that."""

    def digest_all(part: list[_File]) -> list[bytes | None]:
        digests: list[bytes | None] = []
        for file in part:
            try:
                digests.append(digest(file))
            except OSError:
                digests.append(None)
        return digests

    step = 1 + len(files) // _THREADS
    with ThreadPoolExecutor(_THREADS) as pool:
        parts = pool.map(digest_all, [files[start : start + step] for start in range(0, len(files), step)])
        return [one for part in parts for one in part]


def _look_up(path: str) -> _File | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    inode = status.st_dev, status.st_ino or path  # some network disks give every file the number 0
    return _File(path, status.st_size, inode, stat.S_ISDIR(status.st_mode), (status.st_mtime_ns, status.st_ctime_ns))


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
