"""The files of one trial and of its attempts."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import signal
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.records import (
    AttemptSpec,
    CheckpointState,
    Report,
    Result,
    decode_metrics,
    encode_metrics,
)
from foldrunner.errors import listing

DAMAGE = (ValueError, KeyError, TypeError, AttributeError)  # what parsing a damaged record raises
_APPENDING = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_MOST_WARNINGS = 20
IGNORED_SPLIT = (
    "it read neither trial.train, trial.val, their indices nor {train}. An inner or refit trial must: a script "
    "that splits by the fold's number would train or choose on the wrong cases"
)


class AttemptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A `Trial` is sent to other processes, where this one's descriptor means another file."""
        return AttemptFolder, (self.path,)

    @functools.cached_property
    def log(self) -> Path:
        return self.path / "output.log"

    @functools.cached_property
    def result_file(self) -> Path:
        """Written by the parent alone."""
        return self.path / "result.json"

    @functools.cached_property
    def task_result_file(self) -> Path:
        """Written by the task's process alone. It stands for the result if the parent is killed first."""
        return self.path / "task.json"

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def rank_logs(self) -> list[Path]:
        return sorted(self.path.glob("rank-*.log"))

    def output_files(self) -> list[Path]:
        """Its logs, reports and matches, whether it has them or not."""
        return [self.log, *self.rank_logs(), self._reports, self._matches]

    @functools.cached_property
    def _spec(self) -> Path:
        return self.path / "spec.json"

    @functools.cached_property
    def _reports(self) -> Path:
        return self.path / "reports.jsonl"

    @functools.cached_property
    def _matches(self) -> Path:
        """What a command's patterns found in its output, in the form of reports. Written by the parent alone."""
        return self.path / "matches.jsonl"

    @property
    def number(self) -> int:
        return int(self.path.name.removeprefix("attempt-"))

    @property
    def trial(self) -> TrialFolder:
        return TrialFolder(self.path.parent)

    @property
    def run_path(self) -> Path:
        return self.path.parents[2]

    def create(self, spec: AttemptSpec) -> None:
        self.trial.work.mkdir(parents=True, exist_ok=True)
        self.path.mkdir(exist_ok=True)
        self.log.touch()
        files.reserve(self.task_result_file)
        files.publish_json(self._spec, spec.to_json(), durable=False)  # a result stands without it

    @property
    def exists(self) -> bool:
        return self._spec.exists()

    def spec(self) -> AttemptSpec:
        return AttemptSpec.from_json(files.read_json(self._spec))

    def spec_if_sound(self) -> AttemptSpec | None:
        try:
            return self.spec()
        except (OSError, *DAMAGE):
            return None

    def write_task_result(self, result: Result) -> None:
        files.publish_json(self.task_result_file, result.to_json())

    def write_result(self, result: Result) -> None:
        files.pass_reserve(self.task_result_file, self.result_file)  # a command or a crashed task has not used it
        files.publish_json(self.result_file, result.to_json())

    def result(self) -> Result | None:
        """`None` if none was written."""
        return _read_result(self.result_file) or self.task_result()

    def task_result(self) -> Result | None:
        return _read_result(self.task_result_file)

    def append_report(self, *reports: Report) -> None:
        os.write(self._reports_descriptor, _lines_of(reports))  # one write, so ranks do not interleave

    def append_matches(self, matches: Iterable[Report]) -> None:
        with open(self._matches, "ab") as file:
            file.writelines(_lines_of([match]) for match in matches)

    def forget_matches(self) -> None:
        self._matches.unlink(missing_ok=True)

    @functools.cached_property
    def _reports_descriptor(self) -> int:
        """Kept open: on NFS, opening a file for every step costs a round trip."""
        descriptor = os.open(self._reports, _APPENDING, 0o666)
        weakref.finalize(self, os.close, descriptor).atexit = False  # an exit hook may still report
        return descriptor

    def reports(self) -> Iterator[Report]:
        """The task's own, and then a command's matches of the metrics that it did not report."""
        reported: set[str] = set()
        for report, _ in self.reports_from(0):
            reported.update(report.metrics)
            yield report
        for match, _ in self.matches_from(0):
            if reported.isdisjoint(match.metrics):
                yield match

    def reports_from(self, offset: int) -> Iterator[tuple[Report, int]]:
        """The task's own, each with the offset to go on from."""
        return _read_reports(self._reports, offset)

    def matches_from(self, offset: int) -> Iterator[tuple[Report, int]]:
        return _read_reports(self._matches, offset)

    def last_values(self) -> dict[str, float]:
        """Of each reported metric. What an attempt did not have to redo was reported by those before it."""
        values: dict[str, float] = {}
        for attempt in self.with_forerunners():
            for report, _ in attempt.reports_from(0):
                values |= report.metrics
        return values

    def with_forerunners(self) -> list[AttemptFolder]:
        """The attempts whose training this one continues, oldest first, and then itself."""
        chain = [self]
        for number in range(self.number - 1, 0, -1):
            earlier = self.trial.attempt(number)
            if earlier.had_its_files_set_aside:
                break
            if earlier.first_step() is None:  # it ended before it had trained
                continue
            if not chain[0]._continues(earlier):
                break
            chain.insert(0, earlier)
        return chain

    def _continues(self, earlier: AttemptFolder) -> bool:
        if self.checkpoint_state().loaded:
            return True
        own, theirs = self.first_step(), earlier.first_step()  # the task may have checkpoints of its own
        return own is not None and theirs is not None and own > theirs

    @property
    def had_its_files_set_aside(self) -> bool:
        return (self.path / self.trial.work.name).exists()

    def first_step(self) -> float | None:
        return next((report.step for report, _ in self.reports_from(0)), None)

    def last_report(self) -> Report | None:
        from foldrunner.core.store.logs import last_lines  # late, as a trial's process has no use for it

        lines = last_lines(self._reports, 2, width=None) or last_lines(self._matches, 2, width=None)
        return next(_parse_reports(reversed(lines)), None)

    def note_split_read(self) -> None:
        (self.path / "split-read").touch()

    def ignored_its_split(self, spec: AttemptSpec) -> bool:
        """Whether it cannot have trained on the cases that it was to, since only their list tells them."""
        if spec.split.stage not in ("inner", "refit"):
            return False
        if spec.task.kind == "command" and any("{train}" in word.replace("{{", "") for word in spec.task.argv):
            return False
        return not any((attempt.path / "split-read").exists() for attempt in self.with_forerunners())

    def write_checkpoint_state(self, state: CheckpointState) -> None:
        files.publish_json(self.path / "checkpoints.json", asdict(state), durable=False)

    def checkpoint_state(self) -> CheckpointState:
        return CheckpointState(**files.read_json_if_sound(self.path / "checkpoints.json"))

    def write_peaks(self, peaks: dict[str, int]) -> None:
        """From the parent to the task: what only the parent can read."""
        files.publish_json(self.path / "peaks.json", peaks, durable=False)

    def peaks(self) -> dict[str, int]:
        return files.read_json_if_sound(self.path / "peaks.json")

    def leave_notice(self, text: str) -> None:
        """From any process of the attempt, for the parent to show."""
        key = zlib.crc32(text.encode(errors="replace"))
        files.publish_json(self.path / f"notice-{key:x}.json", {"text": text}, durable=False)

    def notices(self) -> list[str]:
        return [text for one in self._per_process("notice-") if (text := one.get("text"))]

    def leave_warnings(self, texts: Iterable[str]) -> None:
        """From any process of the attempt, to be kept with its result. Replaces those that this process left."""
        first = list(islice(texts, _MOST_WARNINGS))
        files.publish_json(self.path / f"warnings-{os.getpid()}.json", {"texts": first}, durable=False)

    def warnings(self) -> list[str]:
        """With those of the attempts whose training it continues."""
        left = [one for attempt in self.with_forerunners() for one in attempt._per_process("warnings-")]
        return [*dict.fromkeys(text for one in left for text in one.get("texts", [])), *self._of_unheard_metrics()]

    def note_unheard(self, names: Iterable[str]) -> None:
        """From a rank other than the first: the metrics that it has reported, and that were not stored."""
        files.publish_json(self.path / f"unheard-{os.getpid()}.json", {"names": sorted(names)}, durable=False)

    def _of_unheard_metrics(self) -> list[str]:
        unheard = {name for one in self._per_process("unheard-") for name in one.get("names", [])}
        heard = self.last_values() if unheard else {}
        lost = [name for name in sorted(unheard) if not any(f"{one}.".startswith(f"{name}.") for one in heard)]
        return [f"Only rank 0's reports are kept, and it never reported {listing(map(repr, lost))}."] if lost else []

    def open_signal_record(self) -> int:
        """A descriptor to append to: a byte for each signal that the task has handled."""
        return os.open(self.path / "signals", _APPENDING, 0o666)

    def has_handled_sigterm(self) -> bool:
        try:
            return signal.SIGTERM in (self.path / "signals").read_bytes()
        except OSError:
            return False

    def keep_overwritten(self, name: str, content: bytes) -> None:
        """A file of the caller's, which the top level has started afresh."""
        (self.path / "overwritten").mkdir(exist_ok=True)
        files.publish(self.path / "overwritten" / name, content, durable=False, private=True)

    def _per_process(self, prefix: str) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(OSError):
            for name in sorted(name for name in os.listdir(self.path) if name.startswith(prefix)):
                yield files.read_json_if_sound(self.path / name)

    def note_cold_start(self, reason: str) -> None:
        """From the task to the parent: its libraries must not be imported ahead of its code."""
        files.publish_json(self.path / "cold-start.json", {"reason": reason}, durable=False)

    def cold_start(self) -> str | None:
        return files.read_json_if_sound(self.path / "cold-start.json").get("reason")

    def request_restart(self, reason: str) -> None:
        """From the parent to the task: end after the next save."""
        files.publish_json(self.path / "restart.json", {"reason": reason}, durable=False)

    def restart_request(self) -> str | None:
        return files.read_json_if_sound(self.path / "restart.json").get("reason")


def new_standby_log(run: Path) -> Path:
    """For a process that does not know its attempt yet. It is renamed to that attempt's log."""
    return run / "trials" / f".standby-{os.urandom(8).hex()}.log"


def _read_result(path: Path) -> Result | None:
    """A damaged one is a crash, never a number."""
    try:
        return Result.from_json(files.read_json(path))
    except FileNotFoundError:
        return None
    except DAMAGE:
        return Result("crashed", error=f"its result file is truncated or damaged: {path}")


def _lines_of(reports: Iterable[Report]) -> bytes:
    """Encoded as one list and then cut apart, in half the time. No text can hold the seam: its quotes are escaped."""
    stored = [
        {"step": step, "metrics": encode_metrics(metrics), "time": time, "pid": pid, "memory": memory}
        for step, metrics, time, pid, memory in reports
    ]
    return files.to_json(stored)[1:-2].replace(b'},{"step":', b'}\n{"step":') + b"\n"


def _read_reports(path: Path, offset: int) -> Iterator[tuple[Report, int]]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):  # it is being written, and the next look must start before it
                return
            offset += len(line)
            for report in _parse_reports([line]):
                yield report, offset


def _parse_reports(lines: Iterable[str | bytes]) -> Iterator[Report]:
    for line in lines:
        with contextlib.suppress(*DAMAGE):  # a kill or a full disk cuts a line short
            stored = json.loads(line)
            yield Report(
                stored["step"], decode_metrics(stored["metrics"]), stored["time"], stored["pid"], stored["memory"]
            )


class TrialFolder:
    def __init__(self, path: Path, as_of: AttemptFolder | None = None) -> None:
        """`as_of`: an attempt whose files were set aside, and are meant."""
        self.path = path
        self._as_of = as_of

    @property
    def work(self) -> Path:
        """`trial.dir`."""
        return (self._as_of.path if self._as_of else self.path) / "files"

    @property
    def has_files(self) -> bool:
        return self.work.is_dir() and any(self.work.iterdir())

    @property
    def input_file(self) -> Path:
        return self.path / "input.pickle"

    @property
    def shared_file(self) -> Path:
        """Of the trial that stands for `prepare`."""
        return self.work / "shared.pickle"

    @property
    def checkpoint(self) -> Path:
        return self.work / "checkpoint.foldrunner"

    @property
    def trainer_saves(self) -> Path:
        """Of a `TrialCallback`, in the trainer's own format. The checkpoint names the one that counts."""
        return self.work / "trainer.foldrunner"

    def rank_generators_file(self, rank: int, save: int) -> Path:
        """Two take turns, since a kill may come between a rank's save and the first rank's."""
        return self.work / f".generators-{rank}-{save % 2}.foldrunner"

    @property
    def metrics_file(self) -> Path:
        return self.work / "metrics.json"

    @property
    def predictions_file(self) -> Path:
        return self.work / "predictions.foldrunner"

    @property
    def hydra_folders_file(self) -> Path:
        return self.work / "hydra-job.json"

    def outcome_file(self, attempt: int) -> Path:
        """What a Hydra job or a joblib call returned or raised. A killed attempt never passes on an earlier one's."""
        return self.work / f"outcome-{attempt}.pickle"

    def write_input(self, content: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.publish(self.input_file, content, private=True)

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.path / f"attempt-{number}")

    def attempts(self) -> list[AttemptFolder]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        numbers = sorted(int(match[1]) for name in names if (match := re.fullmatch(r"attempt-(\d+)", name)))
        return [attempt for attempt in map(self.attempt, numbers) if attempt.exists]

    def standing_attempt(self, latest: int) -> AttemptFolder | None:
        """An earlier one whose result counts again, since the edit that had outdated it was undone."""
        stored = files.read_json_if_sound(self.path / "standing.json") if latest > 1 else {}
        return self.attempt(stored["attempt"]) if stored.get("latest") == latest else None

    def let_stand(self, attempt: int, latest: int) -> None:
        """It holds until there is a further attempt."""
        if attempt == latest:
            (self.path / "standing.json").unlink(missing_ok=True)
        else:
            files.publish_json(self.path / "standing.json", {"attempt": attempt, "latest": latest})

    def bring_back(self, owner: AttemptFolder) -> None:
        """Undoes `set_aside` of the whole folder, once the files that took its place are set aside in turn."""
        if owner.had_its_files_set_aside and not self.work.exists():
            (owner.path / self.work.name).rename(self.work)

    def set_aside(self, path: Path, owner: AttemptFolder) -> None:
        """Move what `owner` left out of the next attempt's way, without deleting it."""
        if path.exists() and not (owner.path / path.name).exists():
            path.rename(owner.path / path.name)


def inherited_reports(attempt: AttemptFolder) -> Iterator[Report]:
    """Those of the attempts that it went on from, as far as they were not redone.

    A command's matches are not among them: they count from 0 in each attempt, so no step tells what was redone.
    """
    attempts = attempt.with_forerunners()
    for position, earlier in enumerate(attempts[:-1]):
        later_starts = [later.first_step() for later in attempts[position + 1 :]]
        redone_from = min((step for step in later_starts if step is not None), default=math.inf)
        for report, _ in earlier.reports_from(0):
            if report.step < redone_from:
                yield report
