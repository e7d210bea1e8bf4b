"""GPU leases of all runs on this machine, whoever started them, so that no memory is promised twice.

A lease is a file that counts while it is locked.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from foldrunner.core.system.locks import FileLock, is_held

_TURN_PATIENCE_SECONDS = 5.0  # a run that was suspended during its turn must not block the others for good


@dataclass(frozen=True)
class Lease:
    cards: list[str]
    budget: int | None  # on each card; None takes the cards whole
    port: int
    root: int | None = None  # the supervisor's pid, once there is one. Read to count usage, never signalled
    host_memory: int | None = None  # the trial's limit, which comes out of a card with unified memory too
    used: dict[str, int] = field(default_factory=dict)  # by card and by the trial's own account, where NVML cannot tell


class HeldLease:
    """Holds the lock on one lease's file, until `release`."""

    def __init__(self, path: Path, lease: Lease) -> None:
        self._path = path
        self._lock = FileLock(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        self._lock.acquire()
        path.chmod(0o644)
        self.write(lease)

    def write(self, lease: Lease) -> None:
        """Rewrites the lease. Call it only during a turn, since it is not atomic."""
        self.lease = lease
        os.lseek(self._lock.descriptor, 1, os.SEEK_SET)  # where every version on this machine expects the content
        padded = json.dumps(asdict(lease)).ljust(4096)  # to cover what was written before
        os.write(self._lock.descriptor, padded.encode())

    def release(self) -> None:
        self._lock.close()
        with contextlib.suppress(OSError):
            self._path.unlink()


class GpuLeases:
    def __init__(self) -> None:
        self.shared = True
        # Not TMPDIR: that differs between users and jobs.
        self._folder = Path(tempfile.gettempdir() if sys.platform == "win32" else "/tmp") / "foldrunner-leases"
        self._private: tempfile.TemporaryDirectory[str] | None = None
        try:
            self._ensure_folder()
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError:
            self.shared = False
            self._private = tempfile.TemporaryDirectory(prefix="foldrunner-leases-")
            self._folder = Path(self._private.name)

    def _ensure_folder(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
            self._folder.chmod(0o1777)

    def close(self) -> None:
        if self._private:
            self._private.cleanup()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other runs out between reading the leases and adding one."""
        self._ensure_folder()  # /tmp gets cleaned during long runs
        # A folder can be locked by any user who may read it.
        lock = FileLock(self._folder / "turn") if sys.platform == "win32" else FileLock(self._folder, os.O_RDONLY)
        with lock:
            lock.acquire(_TURN_PATIENCE_SECONDS)
            yield

    def leases(self) -> list[Lease]:
        found = []
        for path in self._folder.glob("*.lease"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                if path.is_symlink() or not path.is_file():
                    continue
                if not is_held(path):
                    path.unlink()
                    continue
                with open(path, "rb") as file:
                    file.seek(1)
                    stored = json.loads(file.read(65536))
                budget, root = _int_if_set(stored["budget"]), _int_if_set(stored["root"])
                host_memory = int(stored.get("host_memory") or 0) or None
                used = {card: int(size) for card, size in dict(stored.get("used", {})).items()}
                found.append(Lease(list(stored["cards"]), budget, int(stored["port"]), root, host_memory, used))
        return found

    def add(self, lease: Lease) -> HeldLease:
        return HeldLease(self._folder / f"{uuid.uuid4().hex}.lease", lease)


def _int_if_set(stored: int | None) -> int | None:
    """Checks a stored number. Any user can write a lease, and one with text in its place must be skipped."""
    return int(stored) if stored else stored
