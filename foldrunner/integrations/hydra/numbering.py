"""Gives a job the same number in every sweep into one folder, so that no job writes into another's output."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from foldrunner.core.store import files
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import FolderError


class Numbering:
    def __init__(self, folder: RunFolder) -> None:
        self._file = folder.hydra_numbers_file
        self._numbers: dict[str, int] = files.read_json_if_sound(self._file)

    def assign(self, names: Sequence[str], first: int) -> list[int]:
        """A new job gets Hydra's number for it, or else the next that is free."""
        taken = set(self._numbers.values())
        for wanted, name in enumerate(names, first):
            if name not in self._numbers:
                self._numbers[name] = next(number for number in itertools.count(wanted) if number not in taken)
                taken.add(self._numbers[name])
        try:
            files.publish_json(self._file, self._numbers)
        except OSError as error:
            raise FolderError(f"Cannot write {self._file}: {error.strerror}.") from None
        return [self._numbers[name] for name in names]
