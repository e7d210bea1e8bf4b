"""File locks that end with their holders, however those die.

Not the `filelock` package: these locks are handed down to child processes, and are probed by users who may
only read the file.
"""

from __future__ import annotations

import errno
import os
import sys
import time
from pathlib import Path

from foldrunner.core.system.mounts import OWN_PROC, mount_of

if sys.platform == "win32":
    from foldrunner.core.system.windows import lock as _lock
else:
    import fcntl

    def _lock(descriptor: int, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


_BUSY = (errno.EAGAIN, errno.EACCES)
_ONE_HOST_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all", "nobrl"}  # Lustre, NFS, SMB


class FileLock:
    def __init__(self, path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        self.descriptor = os.open(path, flags, 0o666)
        self.supported = True  # some cluster file systems are mounted without locks

    def acquire(self, patience: float = 0, *, shared: bool = False) -> bool:
        deadline = time.monotonic() + patience
        while True:
            try:
                _lock(self.descriptor, shared)
            except OSError as error:
                if error.errno not in _BUSY:
                    self.supported = False
                    return True
            else:
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)

    def close(self) -> None:
        """Closes this process's descriptor. The lock lasts until the children that inherited it have ended too."""
        os.close(self.descriptor)

    def __enter__(self) -> FileLock:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_held(path: Path) -> bool:
    try:
        with FileLock(path, os.O_RDONLY) as lock:
            return not lock.acquire(shared=True)
    except OSError:
        return False


def holds_on_one_host_only(path: Path, proc: Path = OWN_PROC) -> bool:
    """Tells whether a lock on `path` may leave other hosts free to take it too. A FUSE mount does not say."""
    mount = mount_of(path, proc)
    return mount is not None and bool(mount.options & _ONE_HOST_OPTIONS or mount.kind.startswith("fuse."))
