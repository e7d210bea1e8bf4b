"""Tells which array tasks of a run are still to end, stops them, and lets held ones start.

A task's files say how it ended. squeue is asked only about tasks that have left no ending.
Beside the submissions, slurm/settings.json and slurm/turn.json record the latest call that used SLURM.
slurm/detached says that it has left its jobs to themselves.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.records import PREPARE, Status
from foldrunner.errors import SlurmError
from foldrunner.shipping.snapshot_file import drop_copies
from foldrunner.slurm import programs
from foldrunner.slurm.programs import QueuedTask
from foldrunner.slurm.submissions import Ending, Stop, Submission, SubmissionFolder, numbered_names

_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 1.0, 30.0  # squeue burdens a controller that all users share
_DOUBTED_POLL_SECONDS = 4.0  # while a task seems to have been killed
_KILLED_FILES_SECONDS = 10.0  # for whatever a killed task still wrote
LATE_FILES_SECONDS = 90.0  # for files that are known to exist: NFS caches a folder for up to a minute
_ENDINGS: dict[str, tuple[Status, str]] = {
    "CANCELLED": ("cancelled", "was cancelled"),
    "PREEMPTED": ("cancelled", "was preempted and not requeued"),
    "DEADLINE": ("cancelled", "missed its deadline"),
    "TIMEOUT": ("timeout", "was killed at its time limit"),
    "OUT_OF_MEMORY": ("ram_oom", "was killed for using more memory than it had asked for"),
    "NODE_FAIL": ("crashed", "lost its node"),
}


@dataclass(frozen=True)
class ArrayTask:
    """Describes one array task at one moment. Without an `ending` the task waits or runs."""

    submission: SubmissionFolder
    number: int
    ending: Ending | None = None
    queued: QueuedTask | None = None

    @property
    def trials(self) -> dict[str, dict[str, Any]]:
        return self.submission.record.tasks[self.number]

    @property
    def writer(self) -> str:
        return self.submission.writer(self.number)

    @property
    def is_waiting(self) -> bool:
        return self.queued is not None and self.queued.is_waiting

    @property
    def has_stopped(self) -> bool:
        """Says whether SLURM is ending the task, or shows it as ended or not at all."""
        return self.queued is None or self.queued.state in programs.ENDING_STATES

    @property
    def code(self) -> str:
        return self.submission.record.code

    @property
    def payloads(self) -> list[str]:
        return self.submission.record.payloads

    def diagnoses(self) -> dict[str, str]:
        return dict(self.submission.state(self.number).get("diagnoses", {}))

    def log(self) -> Path | None:
        return self.submission.log(self.number)

    @property
    def job(self) -> str | None:
        """Returns the job id of the task's array, or `None` before sbatch has named it."""
        return self.queued.job if self.queued else self.submission.job(self.submission.place(self.number)[0])

    @property
    def id(self) -> str:
        return f"{self.job}_{self.submission.place(self.number)[1]}"


@dataclass
class _Listing:
    """Holds one answer of squeue. `tasks` are keyed by the name of their array's folder and their index."""

    arrays: set[str]  # that SLURM had accepted before it was asked
    interval: float
    asked: float = field(default_factory=time.monotonic)
    time: float = field(default_factory=time.time)
    tasks: dict[tuple[str, int], QueuedTask] = field(default_factory=dict)
    error: str | None = None
    accounted: dict[str, str] | None = None
    is_doubted: bool = False

    @property
    def has_expired(self) -> bool:
        lasts = min(self.interval, _DOUBTED_POLL_SECONDS) if self.is_doubted else self.interval
        return time.monotonic() - self.asked >= lasts


class SlurmQueue:
    """Implements the store's `Queue` for SLURM."""

    name = "SLURM"

    def __init__(self, folder: RunFolder) -> None:
        self.as_task = False  # a task that wraps up waits neither for itself nor for others that do
        self.path = folder.path / "slurm"
        self._folder = folder
        self._submissions: dict[str, SubmissionFolder] = {}
        self._listings: dict[tuple[int, str | None, str | None], _Listing] = {}
        self._sites: dict[str | None, programs.Site] = {}
        self._last_alive: dict[str, float] = {}
        self._first_missed: dict[str, float] = {}
        self._complete: set[str] = set()  # tasks whose results have all been seen
        self._released: set[str] = set()

    def submissions(self) -> list[SubmissionFolder]:
        """Returns the run's submissions, oldest first."""
        names = sorted(filter(str.isdigit, numbered_names(self.path)), key=int)
        for name in names:
            if name not in self._submissions:
                self._submissions[name] = SubmissionFolder(self.path / name)
        return [self._submissions[name] for name in names]

    def tasks(self, trials: Collection[str] | None = None) -> list[ArrayTask]:
        """Returns the run's tasks, oldest first. With `trials`, only the tasks that were given one of them."""
        tasks = []
        for submission in self.submissions():
            endings, started, listing = submission.endings(), submission.started(), None
            for number, given in enumerate(submission.record.tasks):
                if trials is not None and not any(trial in trials for trial in given):
                    continue
                task = ArrayTask(submission, number, endings.get(number))
                if task.ending is None or (task.ending.wrapping_up and not self.as_task):
                    listing = listing or self._listing(submission)
                    task = self._ask_queue(task, listing, submission.state(number) if number in started else {})
                tasks.append(task if self._has_all_files(task) else replace(task, ending=None))
        if trials is None and all(task.ending for task in tasks):
            self._drop_copies_if_detached()
        return tasks

    def detach(self) -> None:
        """Leaves the end of the run to whichever task or reader sees it first."""
        with contextlib.suppress(OSError):
            (self.path / "detached").touch()

    def _drop_copies_if_detached(self) -> None:
        """Takes the project's files out of the snapshots, as a call that had waited would."""
        if not (self.path / "detached").exists() or self._folder.is_locked():  # a new call may be about to submit
            return
        names = {submission.manifest().snapshot for submission in self.submissions()}
        with contextlib.suppress(OSError):  # a reader may lack the right to write
            for name in names:
                drop_copies(self._folder, name)
            (self.path / "detached").unlink()

    def live(self) -> list[ArrayTask]:
        return [task for task in self.tasks() if task.ending is None]

    def wait_for_dying_tasks(self) -> None:
        dying = {task.writer for task in self.live() if task.has_stopped}
        deadline = time.monotonic() + LATE_FILES_SECONDS
        while dying and not self.queue_error() and time.monotonic() < deadline:
            time.sleep(_FIRST_POLL_SECONDS)
            for listing in self._listings.values():
                listing.is_doubted = True
            dying &= {task.writer for task in self.live() if task.has_stopped}

    def write_settings(self, settings: dict[str, Any]) -> None:
        """Stores a call's `Slurm(...)`. Notes the latest local writer too, so that a later one can be recognised."""
        self.path.mkdir(exist_ok=True)
        (self.path / "detached").unlink(missing_ok=True)
        files.publish(self.path / "settings.json", files.to_json(settings), private=True)
        files.publish_json(self.path / "turn.json", {"after_writer": self._folder.local_writer().get("id")})

    def settings(self) -> dict[str, Any]:
        return files.read_json_if_sound(self.path / "settings.json")

    def had_the_last_call(self) -> bool:
        local_writer = self._folder.local_writer().get("id")
        return files.read_json_if_sound(self.path / "turn.json") == {"after_writer": local_writer}

    def writer(self) -> dict[str, Any] | None:
        tasks = self.tasks()
        return self.as_writer(tasks) if tasks else None

    def cancel(self, reason: str) -> None:
        self.stop(Stop(reason))

    def queue_error(self) -> str | None:
        return next((listing.error for listing in self._listings.values() if listing.error), None)

    def stop(self, stop: Stop, *, only_pending: bool = False) -> None:
        """Stops the live tasks. They heed the request in the folder even if SLURM cannot be reached from here."""
        for submission in {task.submission for task in self.live()}:
            submission.request_stop(stop)
        self._listings.clear()
        jobs: dict[str | None, set[str]] = {}
        for task in self.live():
            if task.queued and not task.queued.has_ended:  # never an id that only a file holds
                jobs.setdefault(task.submission.record.cluster, set()).add(task.queued.job)
        for cluster, ids in jobs.items():
            programs.cancel(sorted(ids), cluster, only_pending=only_pending)
        self._listings.clear()

    def withdraw(self, task: ArrayTask) -> None:
        """Cancels one waiting task. It leaves no file, so squeue is soon asked again."""
        # Without `only_pending`: given a state, scancel takes all waiting tasks of the array for this one.
        with contextlib.suppress(SlurmError):
            programs.cancel([task.id], task.submission.record.cluster)
        for listing in self._listings.values():
            listing.is_doubted = True

    def fill_free_slots(self, n_jobs: int, tasks: Sequence[ArrayTask], withdrawn: Collection[str] = ()) -> None:
        """Lets held tasks start while fewer than `n_jobs` trials run. `tasks` are all of the run, oldest first.

        SLURM throttles each array by itself, so a later array is submitted to wait for all before it. That holds the
        limit with nobody watching. The call and each ending task lift that wait for one task per free slot. They all
        release the oldest tasks, so they cannot exceed the limit between them.
        """
        live = [task for task in tasks if task.ending is None and task.id not in withdrawn]
        if any(PREPARE.id in task.trials for task in live):
            return
        own_jobs = {task.job for task in tasks if task.job}
        free = n_jobs
        for task in live:
            free -= task.submission.record.trials_at_once
            if free < 0:
                return
            if task.queued and task.id not in self._released and task.queued.waits_for_any(own_jobs):
                self._released.add(task.id)
                with contextlib.suppress(SlurmError):  # the task then starts in its turn
                    programs.stop_waiting_for(own_jobs, task.queued, task.submission.record.cluster)

    def _listing(self, submission: SubmissionFolder) -> _Listing:
        """Returns squeue's last answer, or asks again if that is too old or came before the submission."""
        record = submission.record
        arrays = {submission.array_folder(at).name for at in range(len(record.arrays)) if submission.job(at)}
        old = self._listings.get((record.user, record.cluster, record.site))
        if old is None:
            new = _Listing(arrays, _FIRST_POLL_SECONDS)
        elif old.has_expired or not arrays <= old.arrays or old.time < record.created <= time.time():
            new = _Listing(arrays | old.arrays, min(2 * old.interval, _SLOWEST_POLL_SECONDS))
        else:
            return old
        try:
            new.tasks = {
                (os.path.basename(one.folder), one.index): one for one in programs.queue(record.user, record.cluster)
            }
            if not any(name in new.arrays for name, _ in new.tasks):
                new.error = self._why_unseen(record)
        except SlurmError as error:
            new.error = str(error)
        new.asked = time.monotonic()
        self._listings[record.user, record.cluster, record.site] = new
        return new

    def _why_unseen(self, record: Submission) -> str | None:
        """Returns why jobs may be alive although squeue shows none of them, or `None` if they cannot be."""
        site = self._sites.get(record.cluster) or programs.site(record.cluster)
        if site.name is None:
            return "scontrol does not say which cluster this is"
        self._sites[record.cluster] = site
        if record.site and site.name != record.site:  # clusters often share their file systems
            return f"the jobs are on the cluster {record.site}, and this is {site.name}"
        if site.hides_jobs and programs.own_user() not in (0, record.user):
            return "SLURM hides other users' jobs"
        return None

    def _ask_queue(self, task: ArrayTask, listing: _Listing, state: dict[str, Any]) -> ArrayTask:
        """Completes a task from squeue's last answer and from the `state` that the task writes every second."""
        array, index = task.submission.place(task.number)
        queued = listing.tasks.get((task.submission.array_folder(array).name, index))
        if queued and queued.is_waiting and state.get("began", 0) > listing.time:
            queued = replace(queued, state="RUNNING", dependencies=[])
        task = replace(task, queued=queued)
        if queued and not queued.has_ended:
            overdue = time.time() - state.get("time", 0) - _KILLED_FILES_SECONDS
            listing.is_doubted |= not queued.is_waiting and 0 < overdue < _SLOWEST_POLL_SECONDS
            self._last_alive[task.writer] = listing.time
            self._first_missed.pop(task.writer, None)
            return replace(task, ending=None)
        if task.ending:  # it was wrapping up
            still_may = listing.error and time.time() - task.ending.time < LATE_FILES_SECONDS
            return replace(task, ending=None) if still_may else task
        if not self._is_lost(task, listing):
            listing.is_doubted |= queued.state != "COMPLETED" if queued else not listing.error
            return task
        ending = self._lost_ending(task, listing)
        with contextlib.suppress(OSError):  # it outlasts SLURM's memory, but a reader may lack the right to write
            task.submission.write_ending(task.number, ending, own=False)
        return replace(task, ending=ending)

    def _is_lost(self, task: ArrayTask, listing: _Listing) -> bool:
        """Says whether a task that squeue does not show alive has had enough time to deliver an ending."""
        submission, queued = task.submission, task.queued
        if queued:
            if queued.state == "CANCELLED" and not queued.node:
                return True
            missed = self._first_missed.setdefault(task.writer, listing.time)  # in case the clocks differ
            patience = LATE_FILES_SECONDS if queued.state == "COMPLETED" else _KILLED_FILES_SECONDS
            return listing.time - min(missed, queued.end or missed) >= patience
        heard: float = submission.state(task.number).get("time", 0)
        if listing.error:  # no answer is not an end, unless the user has given the task up
            stop = submission.stop_request()
            return stop is not None and time.time() - heard > LATE_FILES_SECONDS
        if submission.array_folder(submission.place(task.number)[0]).name not in listing.arrays:
            return listing.time - submission.record.created > LATE_FILES_SECONDS  # sbatch may be under way
        alive = max(heard, self._last_alive.get(task.writer, 0)) if heard else 0
        return listing.time - alive >= _KILLED_FILES_SECONDS

    def _lost_ending(self, task: ArrayTask, listing: _Listing) -> Ending:
        if stop := task.submission.stop_request():
            return Ending("cancelled", stop.reason)
        if task.job is None:
            return Ending("cancelled", "the call was killed before it had submitted this trial")
        log = task.log()
        has_run = log is not None or bool(task.submission.state(task.number))
        state = task.queued.state if task.queued else self._accounted(task, listing)
        if state is None and not has_run:  # SLURM keeps no record of an array task that is cancelled as it waits
            return Ending(
                "cancelled", f"its SLURM job {task.id} left the queue without having started", by_scancel=True
            )
        status, what = _ENDINGS.get(state or "", ("crashed", f"ended with no result ({state or 'cause unknown'})"))
        reason = f"its SLURM job {task.id} {what}"
        if status == "crashed" and log:
            reason += "".join(f". Last line of {log}: {line}" for line in last_lines(log, 1))
        elif status == "crashed" and not has_run:
            reason += " and no log. Can the nodes write to the run folder?"
        return Ending(status, reason, by_scancel=state == "CANCELLED")

    def _accounted(self, task: ArrayTask, listing: _Listing) -> str | None:
        if listing.accounted is None:
            jobs = {one.job(at) for one in self.submissions() for at in range(len(one.record.arrays))}
            listing.accounted = programs.accounted_states(sorted(filter(None, jobs)), task.submission.record.cluster)
        return listing.accounted.get(task.id)

    def _has_all_files(self, task: ArrayTask) -> bool:
        """Says whether an ended task's results can be read. On NFS its ending can show before they do."""
        if task.ending is None or task.writer in self._complete or time.time() - task.ending.time > LATE_FILES_SECONDS:
            return True
        for trial, number in task.ending.attempts.items():
            seen = [one.result() for one in self._folder.trial(trial).attempts() if one.number == number]
            if not (seen and seen[0] and seen[0].code):
                return False
        self._complete.add(task.writer)
        return True

    def as_writer(self, tasks: Sequence[ArrayTask]) -> dict[str, Any]:
        """Merges the states of the tasks' schedulers into the form of one writer's state."""
        live = [task for task in tasks if task.ending is None]
        started = {submission: submission.started() for submission in {task.submission for task in live}}
        states = [task.submission.state(task.number) for task in live if task.number in started[task.submission]]
        latest = [task for task in tasks if task.submission is tasks[-1].submission]
        notices = [notice for task in latest if task.ending for notice in task.ending.notices]
        reasons = {task.queued.reason for task in live if task.queued and task.queued.is_waiting} - {"None"}
        waiting_for = f"SLURM: {', '.join(sorted(reasons))}" if reasons else None
        if live and (error := self.queue_error()):
            waiting_for = f"the tasks' files, since the queue cannot be read: {error}"
        memory: dict[str, Any] = {}
        diagnoses: dict[str, str] = {}
        for state in states:
            notices += state.get("notices", [])
            memory |= state.get("memory", {})
            diagnoses |= state.get("diagnoses", {})
        return {
            "id": f"slurm-{tasks[-1].submission.record.token}",
            "jobs": list(dict.fromkeys(task.job for task in live if task.job)),
            "waiting_for": waiting_for,
            "notices": list(dict.fromkeys(notices)),
            "memory": memory,
            "diagnoses": diagnoses,
        }


def queue_of(folder: RunFolder) -> SlurmQueue:
    """Returns the folder's queue, which remembers squeue's last answer."""
    assert isinstance(folder.queue, SlurmQueue)
    return folder.queue
