"""The files of a run that are not one trial's."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldrunner.core.options.checks import spell
from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE, TrialFolder
from foldrunner.core.store.records import FORMAT, Code, CodePart, Manifest, SplitInfo
from foldrunner.core.system import quoted, retry_if_in_use
from foldrunner.errors import FolderError, suggest_file, warn

if TYPE_CHECKING:
    from foldrunner.core.store.claim import Claim
    from foldrunner.core.store.queue import Queue
    from foldrunner.core.system.locks import FileLock

_OWN_NAMES = {
    *("trials", "payloads", "splits", "code", "inputs", "slurm", "sets", "written"),
    *("report.html", "summary.csv", "writer.json", "cancel.json"),
}
_LOCK_PATIENCE_SECONDS = 4.0  # a killed writer's trials hold the lock until they are gone


def content_name(*chunks: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _code_file_content(code: Code) -> bytes:
    return files.to_json({label: code[label].to_json() for label in sorted(code)})


def code_name(code: Code) -> str:
    return content_name(_code_file_content(code))


def payloads_of(manifest: Manifest) -> list[str]:
    names = [part.payload for part in (manifest.task, manifest.data, manifest.prepare) if part]
    return [name for name in (*names, manifest.snapshot, manifest.selection.data_with_test) if name]


def _describe(holder: dict[str, Any]) -> str:
    return f"process {holder['pid']} on {holder.get('host', '?')}" if "pid" in holder else "another process"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.manifest_file = self.path / "foldrunner.json"
        self.summary_file = self.path / "summary.csv"
        self.report_file = self.path / "report.html"
        self.hydra_numbers_file = self.path / "foldrunner-jobs.json"
        self.prunings_file = self.path / "prunings.json"
        self._lock = self.path / "foldrunner.lock"
        self._writer = self.path / "writer.json"
        self._cancel = self.path / "cancel.json"
        self._dropped = self.path / "dropped"
        self.claims = self.path / "written"
        self.lock_was_released = False
        self.payloads_in_use: set[str] = set()  # by calls that run beside the one that writes the plan
        self._codes: dict[str, Code] = {}

    @classmethod
    def new_under(cls, parent: Path) -> RunFolder:
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                path = parent / (stamp if number == 1 else f"{stamp}_{number}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        except OSError as error:
            raise FolderError(
                f"Cannot make a run folder under {parent}: {error.strerror}. Pass one as {spell('out')}."
            ) from None
        return cls(path)

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / trial_id)

    def export_record(self, text: str) -> Path:
        """Returns the empty file which says that this text was exported."""
        return self.path / "exports" / content_name(text.encode(errors="backslashreplace"))

    def refits_sharing_test_cases(self, split: SplitInfo) -> list[TrialFolder]:
        """Returns the refits that share a test case with this split, also of configs that have left the tables."""
        paths = (self.path / "splits").glob("refit*-digests.json")
        digests = {path.name.partition("-")[0]: set(files.read_json_if_sound(path).get("test", ())) for path in paths}
        names = {split.name, *(name for name, theirs in digests.items() if theirs & digests.get(split.name, set()))}
        return [TrialFolder(path) for name in names for path in (self.path / "trials").glob(f"*-{name}")]

    # Writers: the one process that holds the lock, or the tasks of a queue.
    # Their modules are imported late, since every trial's process loads this one.

    @functools.cached_property
    def queue(self) -> Queue:
        from foldrunner.core.store.queue import open_queue

        return open_queue(self)

    @functools.cached_property
    def _claim(self) -> Claim:
        from foldrunner.core.store.claim import Claim

        return Claim(self.path / "foldrunner.host")

    @contextlib.contextmanager
    def writing(self, *, beside_others: bool = False) -> Iterator[FileLock]:
        """Makes this process the folder's only writer. Refuses a folder that holds anything but a run."""
        from foldrunner.core.system.locks import FileLock

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = set(os.listdir(self.path))
            in_the_way = names & _OWN_NAMES if beside_others else names
            if in_the_way and not names & {self._lock.name, self.manifest_file.name}:
                raise FolderError(
                    f"{self.path} is not empty and is not a run folder, so it is left alone. "
                    f"Pass a new or empty folder as {spell('out')}."
                )
            lock = FileLock(self._lock)
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise FolderError(f"Cannot use {self.path} as a run folder: {reason}.") from None
        with lock:
            try:
                self.take_lock(lock)
                yield lock
            finally:
                self._claim.release()

    def take_lock(self, lock: FileLock) -> None:
        from foldrunner.core.system.locks import holds_on_one_host_only

        if not lock.acquire(_LOCK_PATIENCE_SECONDS):
            raise self._in_use_by(self.writer())
        self.lock_was_released = False
        earlier = self._claim.of_other_host()
        if not self._claim.take():
            raise self._in_use_by(self._claim.of_other_host())
        if earlier and (holds_on_one_host_only(self.path) or not lock.supported):
            warn(
                f"{self.path} was held by {_describe(earlier)}, which has fallen silent. Locks here do not reach "
                "other hosts, so it cannot be detected whether it has ended. If it is only suspended, kill it."
            )

    def _in_use_by(self, holder: dict[str, Any]) -> FolderError:
        return FolderError(
            f"{self.path} is in use by {_describe(holder)}. "
            f"Wait for that run, or stop it with: foldrunner cancel {quoted(self.path)}"
        )

    def release_lock(self, lock: FileLock) -> None:
        """Lets other calls in while this one only waits. `lock` stays open, to be taken again."""
        from foldrunner.core.system.locks import FileLock

        self._claim.release()
        self.lock_was_released = True
        with FileLock(self._lock) as unlocked:
            os.dup2(unlocked.descriptor, lock.descriptor, inheritable=False)

    def is_locked(self) -> bool:
        from foldrunner.core.system.locks import is_held

        return is_held(self._lock) or self._claim.seems_held_elsewhere()

    def has_writer(self) -> bool:
        return self.is_locked() or bool(self.queue.live())

    def local_writer(self) -> dict[str, Any]:
        return files.read_json_if_sound(self._writer)

    def writer(self) -> dict[str, Any]:
        """Returns what the latest writer last said of itself: who it is, what it waits for, why it stopped."""
        if self.queue.had_the_last_call() and (writer := self.queue.writer()):
            return writer
        return self.local_writer()

    def write_writer(self, state: dict[str, Any]) -> None:
        files.publish_json(self._writer, state, durable=False)

    def request_cancel(self, writer: str) -> None:
        try:
            files.publish_json(self._cancel, {"writer": writer})
            self.queue.cancel("the run was cancelled")
        except OSError as error:
            raise FolderError(f"Cannot leave a request to cancel in {self.path}: {error.strerror}.") from None

    def cancel_requested(self, writer: str) -> bool:
        return files.read_json_if_sound(self._cancel).get("writer") == writer

    # Pruned trials, which their source no longer wants. They are files, so that every scheduler hears of them.

    def dropped(self) -> set[str]:
        try:
            return set(os.listdir(self._dropped))
        except OSError:  # mostly there is no such folder, and after a passing fault the next round will do
            return set()

    def drop(self, trial_ids: Iterable[str]) -> None:
        for trial_id in trial_ids:
            self._dropped.mkdir(exist_ok=True)
            (self._dropped / trial_id).touch()

    def want_again(self, trial_ids: Iterable[str]) -> None:
        for trial_id in self.dropped().intersection(trial_ids):
            (self._dropped / trial_id).unlink()

    # Claims, each of which names the trial that last wrote a file outside its own folder

    def claim_file(self, path: str) -> Path:
        return self.claims / content_name(os.fsencode(os.path.normcase(path)))

    def drop_claims(self, trial_ids: set[str]) -> None:
        for path in self.claims.glob("*") if trial_ids else ():
            if files.read_json_if_sound(path).get("trial") in trial_ids:
                retry_if_in_use(path.unlink, missing_ok=True)

    # The plan

    def has_manifest(self) -> bool:
        return self.manifest_file.exists()

    def manifest(self) -> Manifest:
        try:
            stored = files.read_json(self.manifest_file)
            if stored["format"] > FORMAT:
                raise FolderError(
                    f"{self.path} has format {stored['format']}, written by foldrunner {stored.get('version')}. "
                    f"This version reads formats up to {FORMAT}: upgrade it."
                )
            return Manifest.from_json(stored)
        except (FileNotFoundError, NotADirectoryError):
            raise FolderError(self._why_no_run()) from None
        except OSError as error:
            raise FolderError(f"Cannot read {self.manifest_file}: {error.strerror}.") from None
        except DAMAGE as error:
            raise FolderError(f"{self.manifest_file} is damaged ({type(error).__name__}: {error}).") from None

    def _why_no_run(self) -> str:
        if not self.path.exists():
            return f"There is no folder {self.path}. {suggest_file(self.path)}"
        inside = sorted(self.path.glob(f"*/{self.manifest_file.name}"))
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        return f"{self.path} is not a run folder: it has no {self.manifest_file.name}.{hint}"

    def write_manifest(self, manifest: Manifest) -> None:
        """Makes the files that the manifest names current, and drops other payloads. Write those files first."""
        files.publish_json(self.manifest_file, manifest.to_json())
        wanted = self.payloads_in_use.union(payloads_of(manifest), *(task.payloads for task in self.queue.live()))
        for path in (self.path / "payloads").glob("*.pickle"):
            if path.stem not in wanted:
                retry_if_in_use(path.unlink)

    def _add(self, path: Path, *chunks: bytes | memoryview, private: bool = False) -> None:
        path.parent.mkdir(exist_ok=True)
        with files.publishing(path, private=private, shared=True) as file:
            file.writelines(chunks)

    def payload_file(self, name: str) -> Path:
        return self.path / "payloads" / f"{name}.pickle"

    def write_payload(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        """Stores a payload under the name of its content, unless it is there and whole."""
        path, size = self.payload_file(name), sum(memoryview(chunk).nbytes for chunk in chunks)
        if not path.exists() or path.stat().st_size != size:
            self._add(path, *chunks, private=True)

    def _split_file(self, split: SplitInfo) -> Path:
        return self.path / "splits" / f"{split.name}.json"

    def write_indices(self, split: SplitInfo, train: Sequence[int], val: Sequence[int]) -> None:
        self._add(self._split_file(split), files.to_json({"train": train, "val": val}))

    def write_test_cases(self, split: SplitInfo, digests: Sequence[str]) -> None:
        self._add(self.path / "splits" / f"{split.name}-digests.json", files.to_json({"test": digests}))

    def indices(self, split: SplitInfo) -> dict[str, list[int]]:
        stored: dict[str, list[int]] = files.read_json(self._split_file(split))
        return stored

    def cases_file(self, split: SplitInfo, side: str, case_format: str) -> Path:
        return self.path / "splits" / f"{split.name}-{side}.{case_format}"

    def write_cases(self, split: SplitInfo, side: str, case_format: str, content: bytes) -> None:
        self._add(self.cases_file(split, side, case_format), content, private=True)

    def write_code(self, code: Code) -> str:
        name = code_name(code)
        if name not in self._codes:
            self._add(self.path / "code" / f"{name}.json", _code_file_content(code))
            self._codes[name] = code
        return name

    def read_code_as(self, name: str, code: Code) -> None:
        """Has this object give `code` in place of an earlier release's record."""
        self._codes[name] = code

    def write_translated_code(self, name: str, code: Code) -> None:
        """Has every reader get `code` in place of an earlier release's record."""
        self._add(self.path / "code" / "translated" / f"{name}.json", _code_file_content(code))

    def code(self, name: str | None) -> Code:
        """A record that is lost reads as code unlike any other."""
        if name is not None and name not in self._codes:
            with contextlib.suppress(OSError, *DAMAGE):
                translated = self.path / "code" / "translated" / f"{name}.json"
                stored = files.read_json(translated if translated.exists() else self.path / "code" / f"{name}.json")
                try:
                    self._codes[name] = {label: CodePart(**part) for label, part in stored.items()}
                except TypeError:
                    from foldrunner.core.store.old_formats import read_code  # late, as no trial needs it

                    self._codes[name] = read_code(stored)
        return self._codes.get(name or "", {"code whose record is lost": CodePart("")})
