"""Keeps a trial from destroying what another trial, or the caller, has written."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Result
from foldrunner.core.system.project import is_installed, is_project_file
from foldrunner.errors import TaskError
from foldrunner.shipping.native_files import SAVED

_CACHE = re.compile(r"cache|torchinductor|mlruns|(^|[\\/])\.[^.]", re.IGNORECASE)
_BLOCK = 2**20


def is_a_cache(path: str, cwd: str) -> bool:
    """Tells by its name whether anyone may make a file anew. Libraries keep theirs in hidden folders."""
    return bool(_CACHE.search(path.removeprefix(os.path.join(cwd, ""))))


def is_lost(old: str, new: str) -> bool:
    """Tells whether `new` lacks the bytes of `old`. Either may be unfinished, and a list or a table may have grown."""
    if not os.path.isfile(old):
        return False
    if not os.path.isfile(new):
        return True
    with open(old, "rb") as old_file, open(new, "rb") as new_file:
        while (before := old_file.read(_BLOCK)) and (after := new_file.read(_BLOCK)):
            if len(before) < _BLOCK:
                before = before.rstrip(b" \r\n]}")
            if before[: len(after)] != after[: len(before)]:
                return True
    return False


def _describe_loss(attempt: AttemptFolder, what: str, kept: str | None = None) -> str:
    copy = f" The earlier content is kept as {kept}." if kept else ""
    spec, place = attempt.spec_if_sound(), "trial.dir"
    if spec and spec.task.kind == "command":
        place = '{dir}. If the script has no flag for that, run: bash -c "cd {dir} && python /full/path/train.py ..."'
    return (
        f"{what}.{copy} Give each trial a file of its own, in {place}. "
        "Files that any trial may make anew belong in a folder with 'cache' in its name."
    )


def judged_by_overwrites(attempt: AttemptFolder, result: Result, overwritten: dict[str, list[Any]]) -> Result:
    """Fails a done attempt that has left other bytes in another's file, and gives the file back.

    Drops the copies of files that have lost nothing.
    """
    for path, (writer, kept, earlier_claim) in overwritten.items():
        has_lost = is_lost(kept, path) or _claim_to_restore(kept).exists()
        if has_lost and result.status == "done":
            error = _describe_loss(attempt, f"it has overwritten {path}, which {writer} wrote", kept)
            result = replace(result, status="error", metrics={}, error=error, patterns=None)
        if not os.path.isfile(kept):
            continue
        if not has_lost and os.path.getsize(kept) <= os.path.getsize(path):
            os.remove(kept)
        elif result.status != "done":
            with contextlib.suppress(OSError):  # the copy stays in any case
                files.publish_json(_claim_to_restore(kept), earlier_claim)
                _give_back(RunFolder(attempt.run_path).claim_file(path), path)
    return result


def _claim_to_restore(kept: str) -> Path:
    """Names the file that holds a copy's claim, once the attempt that made the copy has failed."""
    return Path(kept).parent.with_suffix(".json")


def _give_back(claim_file: Path, path: str) -> None:
    """Undoes the overwrites of failed attempts, last first. It stops at a running one, whose end takes this up."""
    import shutil  # late, as few trials come here

    while (kept := files.read_json_if_sound(claim_file).get("kept")) and _claim_to_restore(kept).exists():
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(path, f"{kept}.refused")
        with open(kept, "rb") as copy, files.publishing(Path(path)) as file:
            shutil.copyfileobj(copy, file)
        shutil.copymode(kept, path)
        files.publish_json(claim_file, files.read_json(_claim_to_restore(kept)))


class OverwriteGuard:
    """Fails a trial that takes another's file. Each file's last writer is named in a claim in the run folder.

    What a file is opened for shows only later, so its content is copied first. The parent compares them at the end.
    """

    def __init__(self, attempt: AttemptFolder, note: Callable[..., object]) -> None:
        self.top_level: TopLevel | None = None  # while that runs again
        self._attempt, self._note = attempt, note
        self._run, self._trial, self._cwd = RunFolder(attempt.run_path), attempt.trial.path.name, os.getcwd()
        self._not_shared = (os.path.join(attempt.trial.path, ""), "/dev/", "/proc/", "/sys/")
        self._temporary_folders: set[str] = set()
        self._written: set[str] = set()
        self._taken: dict[str, tuple[str, str]] = {}  # by path: whose file it was, and the copy

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Takes an audit event, and raises to prevent it."""
        if self.top_level:
            self.top_level.hear(event, arguments)
        if not isinstance(arguments[0], (str, bytes, os.PathLike)):
            return
        if event == "open" and not (arguments[2] & os.O_TRUNC or self._written):  # the most frequent by far
            return
        try:
            path = os.path.abspath(os.fsdecode(arguments[0]))
        except OSError:  # the working directory is gone
            return
        if event == "tempfile.mkdtemp":
            self._temporary_folders.add(path)
        elif event in ("open", SAVED):
            self._refuse_if_taken(path)
            if event == "open" and arguments[2] & os.O_TRUNC:
                self._before_rewriting(path)
            elif event == "open" and path in self._written and not arguments[2] & os.O_WRONLY:
                self._before_reading_back(path)
        elif event == "os.rename" and arguments[3] in (None, -1):
            self._before_replacing(os.path.abspath(os.fsdecode(arguments[1])), path)
        elif event == "os.remove" and arguments[1] in (None, -1):
            self._before_removing(path)
        elif event == "shutil.rmtree" and self._is_shared(path):
            for folder, _, names in os.walk(path):
                for name in names:
                    self._before_removing(os.path.join(folder, name))

    def _is_shared(self, path: str) -> bool:
        if path.startswith(self._not_shared) or os.path.dirname(path) in self._temporary_folders:
            return False
        if self.top_level and path in self.top_level.diverted:
            return False
        return not (is_a_cache(path, self._cwd) or is_installed(path))

    def _other_writer(self, path: str) -> str | None:
        """Names who else has written what the file holds."""
        try:
            status = os.lstat(path)
        except (OSError, ValueError):
            return None
        if not (stat.S_ISREG(status.st_mode) and status.st_size and self._is_shared(path)):
            return None
        writer = files.read_json_if_sound(self._run.claim_file(path)).get("trial")
        if writer is None and self.top_level and self.top_level.is_the_callers:
            return "your script's own process"
        if writer in (None, self._trial):
            return None
        if self._attempt.spec().task.is_isolated_call and all(
            one.result() for one in self._run.trial(writer).attempts()
        ):
            return None  # calls that follow each other are the user's own loop, and do as they would alone
        return f"trial {writer}"

    def _claim(self, path: str, kept: str | None = None) -> None:
        if self._is_shared(path) and (kept or path not in self._written):
            self._written.add(path)
            if not kept and files.read_json_if_sound(self._run.claim_file(path)).get("trial") == self._trial:
                return  # that claim may name a copy, which another process of this trial has made
            with contextlib.suppress(OSError):  # a command may run as another user
                self._run.claims.mkdir(exist_ok=True)
                files.publish_json(self._run.claim_file(path), {"trial": self._trial, "kept": kept}, durable=False)

    def _before_rewriting(self, path: str) -> None:
        writer, kept = self._other_writer(path), None
        if writer:
            import shutil  # late, as few trials come here

            folder = self._attempt.path / "overwritten" / hashlib.sha256(os.fsencode(path)).hexdigest()[:8]
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                kept = str(shutil.copy(path, folder))
                self._taken[path] = (writer, kept)
                self._note("overwrote", path, writer, kept, files.read_json_if_sound(self._run.claim_file(path)))
        self._claim(path, kept)

    def _refuse_if_taken(self, path: str) -> None:
        if path in self._taken:
            writer, kept = self._taken[path]
            if is_lost(kept, path):
                what = f"This trial has overwritten {path}, which {writer} wrote"
                raise TaskError(_describe_loss(self._attempt, what, kept))

    def _before_reading_back(self, path: str) -> None:
        claim = files.read_json_if_sound(self._run.claim_file(path))
        if claim.get("kept") and claim["trial"] != self._trial and is_lost(claim["kept"], path):
            what = f"Trial {claim['trial']} has overwritten {path}, which this trial wrote and now reads"
            raise TaskError(_describe_loss(self._attempt, what, claim["kept"]))

    def _before_replacing(self, path: str, source: str) -> None:
        writer = self._other_writer(path)
        if writer and os.path.isfile(source) and is_lost(path, source):
            raise TaskError(_describe_loss(self._attempt, f"This trial would replace {path}, which {writer} wrote"))
        if not writer:
            self._claim(path)

    def _before_removing(self, path: str) -> None:
        if not self.top_level and (writer := self._other_writer(path)):
            raise TaskError(_describe_loss(self._attempt, f"This trial would delete {path}, which {writer} wrote"))
        self._written.discard(path)


class TopLevel:
    """Guards a top level that runs again. It has done its writing for the caller, and would wipe what came since.

    Args:
        folder: Takes what would have replaced a file.
        is_the_callers: `False` for a module that only trials import, whose files are theirs to write.
    """

    def __init__(self, folder: Path, *, is_the_callers: bool = True) -> None:
        self.is_the_callers = is_the_callers
        self.diverted: dict[str, Path] = {}
        self._folder = folder
        self._made: set[str] = set()

    def divert(self, file: Any) -> Path | None:
        """Returns where to write in place of a file that exists."""
        if isinstance(file, int) or not (self.is_the_callers and os.path.isfile(file)):
            return None
        path = os.path.abspath(os.fsdecode(file))
        if not self._is_its_own(path):
            self.diverted.setdefault(path, self._folder / f"{len(self.diverted)}-{os.path.basename(path)}")
            self._folder.mkdir(exist_ok=True)
        return self.diverted.get(path)

    def _is_its_own(self, path: str) -> bool:
        return not self._made.isdisjoint(map(str, (path, *Path(path).parents)))

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Takes an audit event, and refuses the deletion of files that this process has not made."""
        if event not in ("open", "os.mkdir", "os.remove", "shutil.rmtree"):
            return
        is_reading = event == "open" and not arguments[2] & os.O_CREAT
        is_within_rmtree = event == "os.remove" and arguments[1] not in (None, -1)
        if is_reading or is_within_rmtree or not isinstance(arguments[0], (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if event in ("open", "os.mkdir"):
            if not os.path.lexists(path):
                self._made.add(path)
        elif not self._is_its_own(path) and (line := _line_of_the_user()):
            raise TaskError(
                f"{line}: the top level deletes {path}. Each trial runs the top level again, and would delete what "
                'the others have written. Move that line under: if __name__ == "__main__":'
            )


def _line_of_the_user() -> str | None:
    """Returns the line that has called the standard library, unless it is an installed library's."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_project_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        if package != "foldrunner" and package not in sys.stdlib_module_names:
            return None
        frame = frame.f_back
    return None
