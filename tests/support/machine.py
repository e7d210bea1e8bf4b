"""The test's side of the stand-in driver."""

import os
import uuid

from support.inside import COMPUTE, EVEN_DEAD, GIB

ZERO_FIGURES, NO_FIGURES, NO_PROCESSES, NO_LISTS = 1, 2, 3, 4
EXCLUSIVE_PROCESS, PROHIBITED = 3, 2


class GpuMachine:
    def __init__(self, folder):
        self.folder = folder
        self.uuids = []
        for name in ("settings", "held"):
            (folder / name).mkdir(parents=True)
        (folder / "cards").touch()

    def add(self, total=8 * GIB, reserved=0, mode=0, slice_of=-1):
        self.uuids.append(f"{'GPU' if slice_of < 0 else 'MIG'}-{uuid.uuid4()}")
        with open(self.folder / "cards", "a") as file:
            print(self.uuids[-1], total, reserved, mode, slice_of, file=file)
        return self.uuids[-1]

    def set(self, **settings):
        for name, value in settings.items():
            (self.folder / "draft").write_text(str(value))
            (self.folder / "draft").replace(self.folder / "settings" / name)

    def foreign(self, size, card=0):
        """Another program's memory. Unlink the file to free it."""
        path = self.folder / "held" / f"{card}.{os.getpid()}"
        path.write_text(f"{size} {COMPUTE | EVEN_DEAD}")
        return path
