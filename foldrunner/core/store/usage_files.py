"""The records of what attempts used beside their code: files, variables, values and versions."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE
from foldrunner.core.store.folder import RunFolder, content_name


class FileVersion(NamedTuple):
    name: str  # its path, which starts with a place such as {project} if it lies in one
    time: int
    size: int
    digest: str  # empty if reading it would have taken too long


FileSet = dict[str, str]  # by page of the table: a hexadecimal number with a bit for each of its rows


class Value(NamedTuple):
    """A value of the caller's script or modules, as one call found it."""

    digest: str
    fresh: str  # the digest of what a fresh import had in its place
    # "set": the caller's code visibly sets it. "sent" and "sent data": it differs from the fresh import.
    # "own" and "data": it is equal, and so each trial's own. Data is more than a number, a text or the like.
    origin: Literal["set", "sent", "sent data", "own", "data"]
    names: str  # by which code could reach it, with spaces between them; those of its module start with "*"

    @property
    def is_sent(self) -> bool:
        return self.origin in ("set", "sent", "sent data")


@dataclass(frozen=True)
class Inputs:
    """What a result depends on beside its code. Attempts that go on from each other may have had several values."""

    values: dict[str, list[str]] = field(default_factory=dict)
    read: FileSet = field(default_factory=dict)
    written: FileSet = field(default_factory=dict)
    young: FileSet = field(default_factory=dict)  # read too, but native code of the attempt may have written them
    listed: FileSet = field(default_factory=dict)  # by the data
    listings: FileSet = field(default_factory=dict)  # of folders, each with the digest of its names for a time
    places: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # of Python and the libraries that it imported
    words: list[str] | None = None  # the names in the functions that ran, if those are known
    measured: dict[str, list[Sequence[str]]] | None = None  # each `Value`, by label; `None` before format 3
    lost_writes: list[str] = field(default_factory=list)  # the caller's variables that it changed, in its own copy


def joined(*sets: FileSet) -> FileSet:
    masks: dict[str, int] = defaultdict(int)
    for one in sets:
        for page, mask in one.items():
            masks[page] |= int(mask, 16)
    return {page: f"{masks[page]:x}" for page in sorted(masks)}


class InputStore:
    """Holds each version of a file once, however many trials read it. Nothing in it is ever rewritten."""

    def __init__(self, folder: RunFolder) -> None:
        self.run_path = folder.path
        self._path = folder.path / "inputs"
        self._pages: dict[str, list[FileVersion]] = {}
        self._rows: dict[tuple[str, int, int], tuple[str, int]] = {}
        self._records: dict[str, Inputs] = {}

    def _add(self, prefix: str, value: Any) -> str:
        content = files.to_json(value)
        name = prefix + content_name(content)
        if not (self._path / f"{name}.json").exists():
            self._path.mkdir(exist_ok=True)
            files.publish(self._path / f"{name}.json", content, private=True)
        return name

    def write(self, inputs: Inputs) -> str:
        return self._add("", vars(inputs))

    def read(self, name: str | None) -> Inputs:
        """Reads a record. Release 0.1.0 kept none, and one that is lost reads as inputs unlike any others."""
        if not name:
            return Inputs()
        if name not in self._records:
            with contextlib.suppress(OSError, *DAMAGE):
                stored = files.read_json(self._path / f"{name}.json")
                self._records[name] = Inputs(**{key: stored[key] for key in stored.keys() & vars(Inputs())})
        return self._records.get(name, Inputs({"inputs whose record is lost": ["?"]}))

    def _page(self, name: str) -> list[FileVersion]:
        if name not in self._pages:
            with contextlib.suppress(OSError, *DAMAGE):
                self._index(name, [FileVersion(*row) for row in files.read_json(self._path / f"{name}.json")])
        return self._pages.get(name, [])

    def _index(self, name: str, page: list[FileVersion]) -> None:
        self._pages[name] = page
        for row, version in enumerate(page):
            self._rows.setdefault(version[:3], (name, row))

    def unknown(self, versions: Iterable[FileVersion]) -> list[FileVersion]:
        """Those that are not in the table yet, by name, time and size."""
        wanted = [version for version in versions if version[:3] not in self._rows]
        if wanted:  # other schedulers may have added some
            for path in sorted(self._path.glob("files-*.json")):
                self._page(path.stem)
        return [version for version in wanted if version[:3] not in self._rows]

    def add_versions(self, versions: list[FileVersion]) -> None:
        if versions:
            self._index(self._add("files-", versions), versions)

    def set_of(self, versions: Iterable[FileVersion]) -> FileSet:
        bits: dict[str, bytearray] = {}
        for version in versions:
            page, row = self._rows[version[:3]]
            if page not in bits:
                bits[page] = bytearray(b"0" * len(self._pages[page]))
            bits[page][-1 - row] = ord("1")
        return {page: f"{int(bits[page], 2):x}" for page in sorted(bits)}

    def versions(self, chosen: FileSet) -> Iterator[FileVersion]:
        for page, mask in chosen.items():
            for version, bit in zip(self._page(page), reversed(f"{int(mask, 16):b}"), strict=False):
                if bit == "1":
                    yield version
