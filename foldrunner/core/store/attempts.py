"""The files of one trial and of its attempts."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.events import DAMAGE as DAMAGE
from foldrunner.core.store.events import (
    Account,
    CardAccount,
    Control,
    EventFile,
    Journal,
    Kind,
    parse_report,
)
from foldrunner.core.store.records import (
    AttemptSpec,
    CheckpointState,
    Report,
    Result,
    decode_metrics,
    encode_metrics,
)
from foldrunner.core.system import open_to_append, retry_if_in_use
from foldrunner.errors import listing

_MOST_WARNINGS = 20
_MOST_EVENTS_AFTER_A_REPORT = 50
_changing_control = threading.Lock()  # the scheduler's loop and its watches both do
IGNORED_SPLIT = (
    "it never read its split, so it cannot have trained on it. Use trial.train and trial.val, or their indices. "
    "Code that makes the same folds itself may use trial.fold, except in an inner or refit trial"
)
COMMAND_IGNORED_SPLIT = (
    "it never read its split. Add {fold} to the command, or {train} and {val} for the files of its cases. "
    "An inner or refit trial needs {train}"
)


class AttemptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Pickles the path alone, since a descriptor would mean another file in another process."""
        return AttemptFolder, (self.path,)

    @functools.cached_property
    def log(self) -> Path:
        return self.path / "output.log"

    @functools.cached_property
    def result_file(self) -> Path:
        """The task's process writes it, and the parent completes it. It counts even if the parent is killed between."""
        return self.path / "result.json"

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def rank_logs(self) -> list[Path]:
        return sorted(self.path.glob("rank-*.log"))

    def output_files(self) -> list[Path]:
        """Returns the paths of its logs, events and matches, whether it has them or not."""
        return [self.log, *self.rank_logs(), self.events.path, self._matches.path]

    @functools.cached_property
    def _spec(self) -> Path:
        return self.path / "spec.json"

    @functools.cached_property
    def _is_old(self) -> bool:
        stored = files.read_json_if_sound(self._spec)
        return "continues" not in stored if stored else (self.path / "reports.jsonl").exists()

    @functools.cached_property
    def events(self) -> EventFile:
        if self._is_old:
            from foldrunner.core.store.old_formats import OldEvents

            return OldEvents(self.path)
        return EventFile(self.path / "events.jsonl")

    def journal(self) -> Journal:
        return Journal(self.path)

    @functools.cached_property
    def _matches(self) -> EventFile:
        """What the parent has found in a command's log, as reports. New patterns make it anew."""
        return EventFile(self.path / "matches.jsonl")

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
        files.reserve(self.result_file)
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
        files.publish_json(self.result_file, result.to_json(), durable=False)  # the parent's follows at once

    def write_result(self, result: Result) -> None:
        files.publish_json(self.result_file, result.to_json())
        with contextlib.suppress(OSError):
            self._signals.unlink()

    def result(self) -> Result | None:
        # Formats 1 and 2 keep what the task's process wrote in a file of its own.
        return _read_result(self.result_file) or _read_result(self.path / "task.json")

    def write_undecided_metrics(self, values: list[dict[str, float]]) -> None:
        """Stores values that may be a score per class or a number per case, and so are the owner's alone."""
        content = files.to_json({"values": list(map(encode_metrics, values))})
        files.publish(self.path / "undecided.json", content, private=True)

    def undecided_metrics(self) -> list[dict[str, float]]:
        return list(map(decode_metrics, files.read_json_if_sound(self.path / "undecided.json").get("values", ())))

    # Reports

    def append_matches(self, matches: Iterable[Report]) -> None:
        self._matches.add_reports(matches)

    def forget_matches(self) -> None:
        retry_if_in_use(self._matches.path.unlink, missing_ok=True)
        del self._matches  # with its descriptor

    def reports(self) -> Iterator[Report]:
        """Yields the task's own reports, and then a command's matches of the metrics that it did not report."""
        reported: set[str] = set()
        for report, _ in self.reports_from(0):
            reported.update(report.metrics)
            yield report
        for match, _ in self.matches_from(0):
            if reported.isdisjoint(match.metrics):
                yield match

    def reports_from(self, offset: int) -> Iterator[tuple[Report, int]]:
        """Yields the task's own reports, each with the offset to go on from."""
        return self.events.reports_from(offset)

    def matches_from(self, offset: int) -> Iterator[tuple[Report, int]]:
        return self._matches.reports_from(offset)

    def last_values(self) -> dict[str, float]:
        """Returns the last value of each reported metric, which an earlier attempt of its lineage may have given."""
        values: dict[str, float] = {}
        for attempt in self.lineage():
            for report, _ in attempt.reports_from(0):
                values |= report.metrics
        return values

    def first_step(self) -> float | None:
        return next((report.step for report, _ in self.reports_from(0)), None)

    def last_report(self) -> Report | None:
        from foldrunner.core.store.logs import last_lines  # late, as a trial's process has no use for it

        for file in (self.events, self._matches):
            for line in reversed(last_lines(file.path, _MOST_EVENTS_AFTER_A_REPORT, width=None)):
                if report := parse_report(line):
                    return report
        return None

    # Lineage

    def continued(self) -> AttemptFolder | None:
        """Returns the attempt whose `trial.dir` this one was given, or `None` if it began in an empty one."""
        if self.number == 1:
            return None
        if self._is_old:
            from foldrunner.core.store.old_formats import continued_attempt

            number = continued_attempt(self.path, self.number)
        else:
            number = files.read_json_if_sound(self._spec).get("continues")
        return self.trial.attempt(number) if number else None

    def lineage(self) -> list[AttemptFolder]:
        """Returns the attempts whose training this one goes on with, oldest first, and then itself."""
        chain, earlier = [self], self.continued()
        while earlier:
            their_first = earlier.first_step()
            if their_first is not None:  # else it ended before it had trained
                if not chain[0]._goes_on_after(their_first):
                    break
                chain.insert(0, earlier)
            earlier = earlier.continued()
        return chain

    def _goes_on_after(self, step: float) -> bool:
        """Whether it loaded a checkpoint, or began later than `step`, as it would from a checkpoint of its own."""
        own_first = self.first_step()
        return self.checkpoint_state().loaded or (own_first is not None and own_first > step)

    @property
    def had_its_files_set_aside(self) -> bool:
        return (self.path / self.trial.work.name).exists()

    # What its other events say

    def ignored_its_split(self, spec: AttemptSpec) -> bool:
        """Whether it cannot have trained on the cases that it was to, since it never learnt which they are."""
        if self._values_with_those_continued("split read") or _has_placeholder(spec, "train"):
            return False
        if spec.split.stage in ("inner", "refit"):  # only the list of their cases tells these
            return True
        if self._is_old or spec.trial.input_digest or spec.split.stage == "test":
            return False
        if self._values_with_those_continued("fold read") or _has_placeholder(spec, "val", "fold"):
            return False
        if not spec.data_payload and (spec.task.kind != "command" or _has_placeholder(spec, "seed")):
            return False  # its folds are seeds
        splits = files.read_json_if_sound(self.run_path / "foldrunner.json").get("splits", ())
        if self._values_with_those_continued("repeat read") or _has_placeholder(spec, "repeat"):
            return any(split["fold"] for split in splits)
        return len(splits) > 1

    def unread_params(self, spec: AttemptSpec) -> list[str]:
        read = self._values_with_those_continued("parameter read")
        if None in read or spec.trial.input_digest:  # such a trial gets its parameters within its input
            return []
        return [name for name in spec.config.params if name not in read and not _has_placeholder(spec, name)]

    def _values_with_those_continued(self, kind: Kind) -> list[Any]:
        values, earlier = list(self.events.values(kind)), self.continued()
        while earlier:
            values += earlier.events.values(kind)
            earlier = earlier.continued()
        return values

    def checkpoint_state(self) -> CheckpointState:
        states = self.events.values("checkpoints")
        return CheckpointState(**states[-1]) if states else CheckpointState()

    def leave_notice(self, text: str) -> None:
        """Has the parent show a sentence. Any process of the attempt may call this."""
        self.events.add_once("notice", text)

    def warnings(self) -> list[str]:
        """Returns the warnings that stay with the result, with those of its lineage."""
        texts = dict.fromkeys(text for attempt in self.lineage() for text in attempt.events.values("warning"))
        return [*islice(texts, _MOST_WARNINGS), *self._of_unheard_metrics()]

    def _of_unheard_metrics(self) -> list[str]:
        unheard = set(self.events.values("unheard metric"))
        heard = self.last_values() if unheard else {}
        lost = [name for name in sorted(unheard) if not any(f"{one}.".startswith(f"{name}.") for one in heard)]
        return [f"Only rank 0's reports are kept, and it never reported {listing(map(repr, lost))}."] if lost else []

    # Control

    def control(self) -> Control:
        return Control(**files.read_json_if_sound(self.path / "control.json"))

    def update_control(self, *, durable: bool = False, **changes: Any) -> None:
        with _changing_control:
            files.publish_json(self.path / "control.json", asdict(replace(self.control(), **changes)), durable=durable)

    def current_attempt(self) -> AttemptFolder | None:
        """Returns an earlier attempt whose result counts again, since the edit that had outdated it was undone."""
        if self._is_old and not (self.path / "control.json").exists():
            from foldrunner.core.store.old_formats import current_attempt

            number = current_attempt(self.path, self.number)
        else:
            number = self.control().current_attempt
        return self.trial.attempt(number) if number else None

    # Files of their own

    def write_account(self, account: Account) -> None:
        files.publish_json(self.path / f"allocator-{os.getpid()}.json", asdict(account), durable=False)

    def accounts(self, pids: Iterable[int] | None = None) -> list[Account]:
        """Returns what torch's allocator says of itself in these processes, or in all that the attempt has had."""
        if pids is None:
            paths = list(self.path.glob("allocator-*.json"))
        else:
            paths = [self.path / f"allocator-{pid}.json" for pid in pids]
        accounts = []
        for path in paths:
            with contextlib.suppress(OSError, *DAMAGE):
                stored = files.read_json(path)
                cards = [CardAccount(**card) for card in stored.pop("cards")]
                accounts.append(Account(cards, **stored))
        return accounts

    @property
    def _signals(self) -> Path:
        return self.path / "signals"

    def open_signal_record(self) -> int:
        """Returns a descriptor to which Python itself appends a byte for each signal that the task handles."""
        return open_to_append(self._signals)

    def has_handled_sigterm(self) -> bool:
        try:
            return signal.SIGTERM in self._signals.read_bytes()
        except OSError:
            return False


def _has_placeholder(spec: AttemptSpec, *names: str) -> bool:
    words = [word.replace("{{", "") for word in spec.task.argv] if spec.task.kind == "command" else []
    spellings = [*names, *(f"--{name}" for name in names), *(f"--{name.replace('_', '-')}" for name in names)]
    return any(f"{{{name}}}" in word for name in spellings for word in words)


def new_standby_log(run: Path) -> Path:
    """Names a log for a process that does not know its attempt yet. It is renamed to that attempt's log."""
    return run / "trials" / f".standby-{os.urandom(8).hex()}.log"


def _read_result(path: Path) -> Result | None:
    """Reads a result file. A damaged one gives a crash, and never a number."""
    try:
        return Result.from_json(files.read_json(path))
    except FileNotFoundError:
        return None
    except DAMAGE:
        return Result("crashed", error=f"its result file is truncated or damaged: {path}")


class TrialFolder:
    def __init__(self, path: Path, as_of: AttemptFolder | None = None) -> None:
        """With `as_of`, the files are those that were set aside in that attempt's folder."""
        self.path = path
        self._as_of = as_of

    @property
    def work(self) -> Path:
        """The folder that a task knows as `trial.dir`."""
        return (self._as_of.path if self._as_of else self.path) / "files"

    @property
    def has_files(self) -> bool:
        return self.work.is_dir() and any(self.work.iterdir())

    @property
    def input_file(self) -> Path:
        return self.path / "input.pickle"

    @property
    def shared_file(self) -> Path:
        """The file with the value of `prepare`, in the folder of the trial that runs it."""
        return self.work / "shared.pickle"

    @property
    def checkpoint(self) -> Path:
        return self.work / "checkpoint.foldrunner"

    @property
    def trainer_saves(self) -> Path:
        """The saves of a `TrialCallback`, in the trainer's own format. The checkpoint names the one that counts."""
        return self.work / "trainer.foldrunner"

    def rank_generators_file(self, rank: int, save: int) -> Path:
        """Names the file with a rank's generators.

        Two take turns, since a kill may come between a rank's save and the first rank's.
        """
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
        """Names the file with what a Hydra job or a joblib call returned or raised. Each attempt has its own."""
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

    def make_current(self, attempt: int, latest: int) -> None:
        """Makes this attempt's result the one that counts, until there is an attempt after the `latest`."""
        folder = self.attempt(latest)
        if attempt != (folder.current_attempt() or folder).number:
            folder.update_control(durable=True, current_attempt=None if attempt == latest else attempt)

    def bring_back(self, owner: AttemptFolder) -> None:
        """Undoes `set_aside` of the whole folder, once the files that took its place are set aside in turn."""
        if owner.had_its_files_set_aside and not self.work.exists():
            retry_if_in_use(os.rename, owner.path / self.work.name, self.work)

    def set_aside(self, path: Path, owner: AttemptFolder) -> None:
        """Moves what `owner` left out of the next attempt's way, without deleting it."""
        if path.exists() and not (owner.path / path.name).exists():
            retry_if_in_use(os.rename, path, owner.path / path.name)


def inherited_reports(attempt: AttemptFolder) -> Iterator[Report]:
    """Returns the reports of the earlier attempts of its lineage, as far as they were not redone.

    A command's matches are not among them: they count from 0 in each attempt, so no step tells what was redone.
    """
    kept: list[Report] = []
    for earlier, later in pairwise(attempt.lineage()):
        saved_at, again = later.checkpoint_state().loaded_step, [report for report, _ in later.reports_from(0)]
        redone = {(name, report.step) for report in again for name in report.metrics}
        first_steps = {name: report.step for report in reversed(again) for name in report.metrics}
        reports, kept = [*kept, *(report for report, _ in earlier.reports_from(0))], []
        for report in reports:
            if saved_at is not None and report.step <= saved_at:
                names = [name for name in report.metrics if (name, report.step) not in redone]
            else:
                names = [name for name in report.metrics if report.step < first_steps.get(name, math.inf)]
            if names:
                kept.append(report._replace(metrics={name: report.metrics[name] for name in names}))
    return iter(kept)
