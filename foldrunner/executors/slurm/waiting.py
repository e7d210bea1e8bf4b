"""Follows a run's SLURM tasks from the submitting host, and shows them on stderr."""

from __future__ import annotations

import shlex
import time
from collections import Counter
from collections.abc import Callable, Sequence

from foldrunner.executors.base import Order, Outcome
from foldrunner.observers.terminal import event_texts, plain
from foldrunner.observers.terminal.narrow_tables import Table
from foldrunner.observers.terminal.stream import Stream
from foldrunner.options.units import format_duration, format_metrics, plural
from foldrunner.results.labels import Labels
from foldrunner.session.resume import Work
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import FAILED, PREPARE, TrialRef
from foldrunner.store.states import TrialState, read_states
from foldrunner.store.submissions import SubmissionFolder
from foldrunner.store.tasks import Task

_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.2, 2.0
_MOST_ROWS = 20


def command(name: str, folder: RunFolder) -> str:
    return shlex.join(["foldrunner", name, str(folder.path)])


class Follower:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._folder = order.folder
        self._manifest = order.work.manifest
        self._stream = Stream()
        self._failures = event_texts.Failures(self._stream)
        self._open: dict[str, TrialRef] = {}
        self._submissions: set[SubmissionFolder] = set()
        self._counts: Counter[str] = Counter()
        self._told: set[str] = set()

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close_table()

    def say(self, text: str, style: str = "", *, always: bool = False) -> None:
        if always or self._order.show_progress:
            self._stream.say(text, style)

    def expect(self, work: Work) -> None:
        self._manifest = work.manifest
        if work.note:
            self.say(work.note, "yellow")
        attached = [state.trial for state in work.kept if state.status == "pending"]
        trials = [job.trial for job in work.jobs] + [state.trial for state in work.kept]
        self._open |= {trial.id: trial for trial in [job.trial for job in work.jobs] + attached}
        if work.prepare:
            self._open[PREPARE.id] = PREPARE
        self._counts.update(state.status for state in work.kept if state.status != "pending")
        self.say(f"{event_texts.grid_text(trials)} in {self._folder.path}", "bold")
        if done := sum(state.status == "done" for state in work.kept):
            self.say(f"Resuming: {done:,} done already.")
        if attached:
            self.say(f"Attached to {plural(len(attached), 'trial')} that SLURM already has.")

    def take_leave(self, *, always: bool = False) -> None:
        if self._folder.tasks.live():
            look, wait, cancel = (command(name, self._folder) for name in ("status", "resume", "cancel"))
            self.say(
                f"The jobs go on without this process.\n  To look:   {look}\n"
                f"  To wait:   {wait}\n  To cancel: {cancel}",
                always=always,
            )

    def wait(self, take_more: Callable[[], None]) -> Outcome:
        """Until no task of the folder is left. Only files are read this often; the queue is asked more rarely."""
        pause = _FIRST_POLL_SECONDS
        if self._order.show_progress:
            self._stream.open_table()
        while True:
            tasks, before = self._folder.tasks.look(), len(self._open)
            self._follow(tasks)
            pause = _FIRST_POLL_SECONDS if len(self._open) < before else min(1.5 * pause, _SLOWEST_POLL_SECONDS)
            before = len(self._open)
            take_more()
            if len(self._open) == before and all(task.ending for task in tasks):
                break
            time.sleep(pause)
        self.say(self._tally())
        stops = sorted(filter(None, (one.stop() for one in self._submissions)), key=lambda stop: stop.time)
        if not stops:
            return Outcome()
        self.say(f"Stopped: {stops[0].reason}. To go on: {command('resume', self._folder)}", "yellow", always=True)
        return Outcome(stops[0].reason, stops[0].fatal)

    def _follow(self, tasks: Sequence[Task]) -> None:
        owners = {trial: task for task in tasks for trial in task.trials if trial in self._open}
        self._submissions.update(task.submission for task in owners.values())
        started = {submission: submission.started() for submission in self._submissions}
        stirring = [
            self._open[trial]
            for trial, task in owners.items()
            if task.ending or task.number in started[task.submission]
        ]
        states = read_states(self._folder, self._manifest, as_writer=True, only=stirring)
        for state in states:
            # A failure may yet be retried, or turn out to be SLURM's doing, while its task lives.
            if state.status == "done" or (owners[state.trial.id].ending and state.status not in ("pending", "running")):
                self._close(state)
        writer = self._folder.tasks.as_writer(tasks) if self._submissions else {}
        running = [state for state in states if state.status == "running"]
        for notice in writer.get("notices", []):
            self._say_once(notice, always=True)
        if self._stream.has_table:
            self._draw(running, writer.get("waiting_for"))
        elif writer.get("waiting_for") and not running:
            self._say_once(f"Waiting for {writer['waiting_for']}")

    def _say_once(self, text: str, *, always: bool = False) -> None:
        if text not in self._told:
            self._told.add(text)
            self.say(text, "yellow", always=always)

    def _close(self, state: TrialState) -> None:
        trial, result = self._open.pop(state.trial.id), state.result
        if result.status in FAILED:
            self._failures.tell(trial, result, state.latest)
        elif result.status == "done":
            self.say(event_texts.done_text(trial, result))
        if not trial.is_prepare:
            self._counts[result.status] += 1
            self._order.on_end(trial, result)

    def _tally(self) -> str:
        return event_texts.tally_text(self._counts, self._counts.total() + len(self._open.keys() - {PREPARE.id}))

    def _draw(self, running: Sequence[TrialState], waiting_for: str | None) -> None:
        labels, rows = Labels(self._manifest.configs, self._manifest.splits), []
        for state in running[:_MOST_ROWS]:
            if state.latest and (spec := state.latest.spec_if_sound()):
                report, config = state.latest.last_report(), state.trial.config
                latest = (report.step, format_metrics(report.metrics)) if report else ("-", "-")
                seconds = format_duration(max(0.0, time.time() - spec.started))
                rows.append((labels.config(config) or config.id, labels.split(spec.split), spec.host, *latest, seconds))
        headers = ("config", "fold", "node", "step", "latest", "time")
        parts = [Table(headers, rows, headings=["config"], flexible=["latest"])] if rows else []
        footer = plain(f"{self._tally()}, {len(running):,} running", "bold")
        waiting = [plain(f"Waiting for {waiting_for}", "dim")] if waiting_for else []
        self._stream.draw(*parts, footer, *waiting)
