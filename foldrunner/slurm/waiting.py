"""Follows a run's SLURM tasks from the submitting host, and turns what their files show into events."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from foldrunner.core.options.units import plural
from foldrunner.core.run.executor import Outcome, Work
from foldrunner.core.scheduler.events import Observer, Running
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import TrialRef
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.errors import SlurmError
from foldrunner.slurm import programs
from foldrunner.slurm.submissions import Stop, SubmissionFolder
from foldrunner.slurm.tasks import Task, tasks_of
from foldrunner.slurm.throttle import Throttle

_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.2, 2.0


class Follower:
    def __init__(self, folder: RunFolder, work: Work, observer: Observer, n_jobs: int | None) -> None:
        self._folder = folder
        self._tasks = tasks_of(folder)
        self._manifest = work.manifest
        self._observer = observer
        self._open: dict[str, TrialRef] = {}  # the trials that are yet to end
        self._seen_running: dict[str, Running] = {}
        self._submissions: set[SubmissionFolder] = set()
        self._notices: set[str] = set()
        self._withdrawn: set[str] = set()
        self._throttle = Throttle(n_jobs) if n_jobs else None
        self._has_new_work = False

    def expect(self, work: Work) -> None:
        self._manifest, self._has_new_work = work.manifest, True
        attached = [state.trial for state in work.kept if state.status == "pending"]
        for trial in [job.trial for job in work.all_jobs] + attached:
            self._open[trial.id] = trial
        if attached:
            self._observer.remark(f"Attached to {plural(len(attached), 'trial')} that SLURM already has.")

    def wait(self, take_more: Callable[[], None]) -> Outcome:
        """Until no task of the folder is left. Only files are read this often; the queue is asked more rarely."""
        pause = _FIRST_POLL_SECONDS
        while True:
            tasks, open_before = self._tasks.look(), len(self._open)
            self._follow(tasks)
            if self._throttle:
                self._throttle.fill_free_slots(tasks, self._withdrawn)
            if len(self._open) < open_before:
                pause = _FIRST_POLL_SECONDS
            else:
                pause = min(1.5 * pause, _SLOWEST_POLL_SECONDS)
            self._has_new_work = False
            if self._first_stop() is None:  # else the source would answer the cancelled trials with new ones
                take_more()
            if not self._has_new_work and all(task.ending for task in tasks):
                break
            if self._has_new_work:  # it may have a slot already
                pause = _FIRST_POLL_SECONDS
            time.sleep(pause)
        first = self._first_stop()
        outcome = Outcome(first.reason, first.fatal) if first else Outcome()
        outcome.tell_of_a_stop(self._observer, self._folder)
        return outcome

    def _first_stop(self) -> Stop | None:
        stops = [submission.stop() for submission in self._submissions]
        return min(filter(None, stops), key=lambda stop: stop.time, default=None)

    def _follow(self, tasks: Sequence[Task]) -> None:
        dropped = self._folder.dropped()
        self._withdraw(tasks, dropped)
        owners = {trial: task for task in tasks for trial in task.trials if trial in self._open}
        self._submissions.update(task.submission for task in owners.values())
        started = {submission: submission.started() for submission in self._submissions}
        may_have_changed = []
        for trial, task in owners.items():
            if task.ending or task.number in started[task.submission]:
                may_have_changed.append(self._open[trial])
        running = []
        for state in read_states(self._folder, self._manifest, as_writer=True, only=may_have_changed):
            if state.status == "running":
                running += self._as_running(state)
            elif _is_final(state, owners[state.trial.id], state.trial.id in dropped):
                del self._open[state.trial.id]
                self._seen_running.pop(state.trial.id, None)
                self._observer.ended(state.trial, state.latest, state.result, None)
        writer = self._tasks.as_writer(tasks) if self._submissions else {}
        for notice in writer.get("notices", []):
            if notice not in self._notices:
                self._notices.add(notice)
                self._observer.notice(notice)
        self._observer.tick(running, len(self._open) - len(running), writer.get("waiting_for"))

    def _as_running(self, state: TrialState) -> list[Running]:
        """Empty while its spec has not arrived from the node."""
        spec = state.latest.spec_if_sound() if state.latest else None
        if state.latest is None or spec is None:
            return []
        before = self._seen_running.get(state.trial.id)
        if before is None or before.attempt.number != spec.number:
            self._observer.started(state.trial, state.latest)
        now = Running(state.trial, state.latest, max(0.0, time.time() - spec.started), other_host=spec.host)
        self._seen_running[state.trial.id] = now
        return [now]

    def _withdraw(self, tasks: Sequence[Task], dropped: set[str]) -> None:
        """A task that starts finds its dropped trials itself. One that has no others need not wait for its turn."""
        for task in tasks:
            if task.is_waiting and task.trials.keys() <= dropped and task.id not in self._withdrawn:
                self._withdrawn.add(task.id)
                # Without `only_pending`: given a state, scancel takes all waiting tasks of the array for this one.
                with contextlib.suppress(SlurmError):
                    programs.cancel([task.id], task.submission.record.cluster)


def _is_final(state: TrialState, task: Task, is_dropped: bool) -> bool:
    """A failure may yet be retried, or turn out to be SLURM's doing, while its task lives."""
    if state.status == "done":
        return True
    if task.ending:
        return state.status != "pending"
    # Until the task has ended an attempt of a dropped trial, it may not have heard, and may yet finish it.
    return is_dropped and state.attempts >= task.trials[state.trial.id]["attempt"]
