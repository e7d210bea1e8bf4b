"""The files of what was handed to SLURM. Each has one writer, or writers that all say the same.

slurm/settings.json       the latest call's `Slurm(...)`, for `resume`
slurm/N/submission.json   which task runs which trials; plan.json is the manifest as it was then
slurm/N/TOKEN-K/          where array K starts: its job id and its tasks' logs
slurm/N/started/I.json    what the scheduler of task I last said of itself
slurm/N/ended/I.json      how task I ended, in its own words; I.lost in a reader's, if it left none
slurm/N/stop.json         asks all tasks to stop
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE
from foldrunner.core.store.records import FORMAT, Manifest, Status, restore_tuples, tag_tuples
from foldrunner.errors import FolderError


@dataclass(frozen=True)
class Submission:
    """`tasks` holds the trials of each task: by id, how its first attempt is to start. `arrays` divides them."""

    token: str
    user: int
    cluster: str | None  # if another than the default was asked for
    site: str | None  # the name of the one that took the jobs
    tasks: list[dict[str, dict[str, Any]]]
    arrays: list[list[int]]
    trials_at_once: int  # in one task
    max_requeues: int
    warning_seconds: int
    code: str
    payloads: list[str]
    created: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Ending:
    """How a task ended. `status` and `reason` hold for the trials that it left unfinished."""

    status: Status
    reason: str
    attempts: dict[str, int] = field(default_factory=dict)  # each trial's last, which a reader may not see yet
    notices: list[str] = field(default_factory=list)
    wrapping_up: bool = False  # it may yet write the run's results
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Stop:
    reason: str
    fatal: bool = False  # fail_fast fired, or prepare failed
    time: float = field(default_factory=time.time)


class SubmissionFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = int(path.name)
        try:
            stored = restore_tuples(files.read_json(path / "submission.json"))
            self.record = Submission(**{name: stored[name] for name in Submission.__dataclass_fields__})
        except (OSError, *DAMAGE) as error:
            raise FolderError(f"Cannot read which trials went to SLURM, in {path}: {error}.") from None
        self._places = {
            task: (array, at) for array, tasks in enumerate(self.record.arrays) for at, task in enumerate(tasks)
        }
        self._jobs: dict[int, str] = {}
        self._endings: dict[str, Ending] = {}

    @classmethod
    def create(cls, path: Path, record: Submission, manifest: Manifest) -> SubmissionFolder:
        """Appears whole, by one rename. Of two hosts that try for one number only one succeeds, locks or not."""
        draft = path.with_name(f".{record.token}.draft")
        try:
            for name in ("started", "ended", *(f"{record.token}-{array}" for array in range(len(record.arrays)))):
                (draft / name).mkdir(parents=True)
            files.publish_json(draft / "plan.json", manifest.to_json())
            files.publish_json(draft / "submission.json", {"format": FORMAT, **tag_tuples(asdict(record))})
            draft.rename(path)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            cause = "another call has just submitted to it; make this one again" if path.exists() else error.strerror
            raise FolderError(f"Nothing was submitted from {path.parents[1]}: {cause}.") from None
        return cls(path)

    def manifest(self) -> Manifest:
        return Manifest.from_json(files.read_json(self.path / "plan.json"))

    def writer(self, task: int) -> str:
        return f"slurm-{self.record.token}-{task}"

    # Arrays

    def place(self, task: int) -> tuple[int, int]:
        """Its array, and its index there."""
        return self._places[task]

    def array_folder(self, array: int) -> Path:
        """Its name tells the array's tasks in the queue from all others, even where job ids were reused."""
        return self.path / f"{self.record.token}-{array}"

    def write_job(self, array: int, job: str) -> None:
        files.publish_json(self.array_folder(array) / "job.json", {"id": job})

    def job(self, array: int) -> str | None:
        if array not in self._jobs and (job := files.read_json_if_sound(self.array_folder(array) / "job.json")):
            self._jobs[array] = job["id"]
        return self._jobs.get(array)

    def log(self, task: int) -> Path | None:
        """The latest: a requeued task has one for each node."""
        array, index = self.place(task)
        with contextlib.suppress(OSError):
            logs = self.array_folder(array).glob(f"task-{index}.*.log")
            return max(logs, key=lambda path: path.stat().st_mtime, default=None)
        return None

    # Tasks

    def _state_file(self, task: int) -> Path:
        return self.path / "started" / f"{task}.json"

    def write_state(self, task: int, state: dict[str, Any]) -> None:
        files.publish_json(self._state_file(task), state | {"time": time.time()}, durable=False)

    def state(self, task: int) -> dict[str, Any]:
        return files.read_json_if_sound(self._state_file(task))

    def started(self) -> set[int]:
        return {int(name.partition(".")[0]) for name in _names(self.path / "started")}

    def write_ending(self, task: int, ending: Ending, *, own: bool) -> None:
        files.publish_json(self.path / "ended" / f"{task}.{'json' if own else 'lost'}", asdict(ending))

    def endings(self) -> dict[int, Ending]:
        """All in one folder, because an NFS client lists a folder afresh once it has written there itself."""
        endings = {}
        for name in sorted(_names(self.path / "ended"), reverse=True):  # so that a task's own word stands
            with contextlib.suppress(OSError, *DAMAGE):
                if name not in self._endings or self._endings[name].wrapping_up:
                    self._endings[name] = Ending(**files.read_json(self.path / "ended" / name))
                endings[int(name.partition(".")[0])] = self._endings[name]
        return endings

    def request_stop(self, stop: Stop) -> None:
        if self.stop() is None:  # the first reason stands
            files.publish_json(self.path / "stop.json", asdict(stop))

    def stop(self) -> Stop | None:
        stored = files.read_json_if_sound(self.path / "stop.json")
        return Stop(**stored) if stored else None


def _names(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.partition(".")[0].isdigit()]
    except (FileNotFoundError, NotADirectoryError):
        return []


class Submissions:
    """All of one run, oldest first."""

    def __init__(self, run: Path) -> None:
        self._path = run / "slurm"
        self._known: dict[int, SubmissionFolder] = {}

    def all(self) -> list[SubmissionFolder]:
        return [self[number] for number in sorted(int(name) for name in _names(self._path) if name.isdigit())]

    def __getitem__(self, number: int) -> SubmissionFolder:
        if number not in self._known:
            self._known[number] = SubmissionFolder(self._path / str(number))
        return self._known[number]

    def next_number(self) -> int:
        return max((one.number for one in self.all()), default=0) + 1

    def add(self, number: int, record: Submission, manifest: Manifest) -> SubmissionFolder:
        self._known[number] = SubmissionFolder.create(self._path / str(number), record, manifest)
        return self._known[number]

    def write_settings(self, settings: dict[str, Any], after_writer: str | None) -> None:
        """`after_writer` is the latest local writer, by which a later one can be told."""
        self._path.mkdir(exist_ok=True)
        files.publish(self._path / "settings.json", files.to_json(settings), private=True)
        files.publish_json(self._path / "turn.json", {"after_writer": after_writer})

    def settings(self) -> dict[str, Any]:
        return files.read_json_if_sound(self._path / "settings.json")

    def came_after(self, writer: str | None) -> bool:
        return files.read_json_if_sound(self._path / "turn.json") == {"after_writer": writer}
