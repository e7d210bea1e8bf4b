"""What one call fixes for all its attempts: the project's code, and the caller's values and variables.

It is stored as a payload, so it lasts while the plan or a queued job names it. Layout: a line of JSON that says
where each content lies, a line of JSON that only the parent reads, and then the contents.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from foldrunner.core.store import files
from foldrunner.core.store.folder import RunFolder


class Copy(NamedTuple):
    content: bytes
    stamp: tuple[int, int]  # the original's time and size


@dataclass(frozen=True)
class CallerState:
    """What the caller had, to compare with another call."""

    places: dict[str, str] = field(default_factory=dict)  # the folders of "data", "project" and "cwd", which may move
    values: dict[str, str] = field(default_factory=dict)  # digests by label, such as "variable LEVEL"
    variables: dict[str, str] = field(default_factory=dict)  # that the program set itself; no secrets
    secrets: list[str] = field(default_factory=list)  # the names of those
    listed: dict[str, str] = field(default_factory=dict)  # the files that the data names, as `InputStore` gives them
    words: list[str] = field(default_factory=list)  # the names in code that is sent by value
    listed_for_test: dict[str, str] = field(default_factory=dict)  # as `listed`, which leaves the test cases out
    measured: dict[str, Sequence[str]] = field(default_factory=dict)  # each `Value`, by label
    spare_functions: dict[str, str] = field(default_factory=dict)  # digests of the script's that nothing names


def snapshot_content(call: CallerState, contents: dict[str, Copy]) -> list[bytes]:
    """Lays out a snapshot of the files in `contents`, which are by path."""
    index, position = {}, 0
    for name, copy in contents.items():
        index[name] = [position, len(copy.content), *copy.stamp]
        position += len(copy.content)
    head = files.to_json(asdict(call))
    return [files.to_json([len(head), call.variables, index]), head, *(copy.content for copy in contents.values())]


def drop_copies(folder: RunFolder, name: str | None) -> None:
    """Takes the project's files out of a snapshot. Only running trials need them, and any may hold a secret."""
    if name and folder.payload_file(name).exists():
        folder.write_payload(name, snapshot_content(Snapshot(folder.payload_file(name)).call(), {}))


class Snapshot:
    """Reads contents as they are asked for, since a trial needs few of them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open(path, "rb") as file:
            length, self.variables, self._index = json.loads(file.readline())
            self._head = (file.tell(), length)

    def _read(self, start: int, length: int) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(start)
            return file.read(length)

    def call(self) -> CallerState:
        return CallerState(**json.loads(self._read(*self._head)))

    def names(self) -> Iterable[str]:
        return list(self._index)

    def stamp(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._index[name][2:]) if name in self._index else None

    def content(self, name: str) -> bytes | None:
        if name not in self._index:
            return None
        position, length = self._index[name][:2]
        return self._read(sum(self._head) + position, length)
