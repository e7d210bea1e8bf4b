"""The scheduler: starts attempts while there is room, and records each as it ends.

One thread makes every decision. The watches and the supervisors only wake it, or leave it a notice.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from foldrunner.core.options.run_options import AUTO, Options
from foldrunner.core.options.selecting import lacks_objective
from foldrunner.core.options.units import format_budget, plural
from foldrunner.core.scheduler import exit_status, placement, recovery
from foldrunner.core.scheduler.attempt import Attempt
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.scheduler.gpu_pool import GpuPool, Grant
from foldrunner.core.scheduler.gpu_watch import GpuWatch
from foldrunner.core.scheduler.launch import Launcher, thread_settings
from foldrunner.core.scheduler.placement import AutoBudget
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.scheduler.watch import HostWatch, Watch
from foldrunner.core.store.attempts import COMMAND_IGNORED_SPLIT
from foldrunner.core.store.files import is_disk_full
from foldrunner.core.store.records import FAILED, PREPARE, Result, TrialRef
from foldrunner.core.store.states import as_pruned, read_states
from foldrunner.core.system import host
from foldrunner.errors import listing

_TICK_SECONDS = 0.2

Turn = Callable[[TrialRef], tuple[float, ...]]  # of the waiting trials, the one with the lowest starts next


def most_at_once(options: Options, pool: GpuPool | None) -> int | None:
    """Returns how many trials may run at once, or `None` where the room on the cards decides."""
    if options.n_jobs:
        return options.n_jobs
    return None if pool else 1


class Scheduler:
    """Runs jobs on this machine. `submit` and `run` may be called in turn as often as new trials turn up."""

    def __init__(self, launcher: Launcher, pool: GpuPool | None, observer: Observer, beside: int = 1) -> None:
        self.stopped: str | None = None  # why no more attempts start
        self.fatal = False  # fail_fast fired, prepare failed, or the objective or a placeholder is missing
        self.turn: Turn | None = None  # else a config's trials start before the next config's
        self._dropped: set[str] = set()
        self._has_seen_objective = False
        self._prepare: Job | None = None
        self._drain_until: float | None = None
        self._drain_reason = ""
        self._launcher = launcher
        self._folder = launcher.folder
        self._options = options = launcher.options
        self._pool = pool
        self._observer = observer
        self._queues: dict[str, deque[Job]] = {}  # by config, since a config's trials need the same room
        self._queued = 0
        self._running: list[Attempt] = []
        self._wake = threading.Event()
        self._notices: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._told: dict[str, str] = {}
        self._waiting_for: str | None = None
        self._published = 0.0
        self._at_once = beside  # the cores are shared with as many trials of other schedulers
        self._most_at_once = most_at_once(options, pool)
        self._processes = launcher.processes
        self._processes.notify, self._processes.wake = self._notify, self._wake.set
        self._auto_budget = None
        if pool and options.gpu_memory == AUTO:
            capacities = sorted((card.capacity or 0 for card in pool.driver.cards), reverse=True)
            self._auto_budget = AutoBudget(capacities[pool.count - 1])

    def submit(self, jobs: Iterable[Job]) -> None:
        """Queues jobs. While `prepare` is among them, no other starts."""
        configs, turn = set(), self.turn
        for job in jobs:
            if job.trial.is_prepare:
                self._prepare = job
            else:
                configs.add(job.trial.config.id)
            self._queues.setdefault(job.trial.config.id, deque()).append(job)
            self._queued += 1
        if turn:
            for config in configs:
                self._queues[config] = deque(sorted(self._queues[config], key=lambda job: turn(job.trial)))
        self._at_once = max(self._at_once, self._queued + len(self._running))

    def describe_place(self) -> str:
        if self._pool is None:
            return "Trials run on the CPU." if self._options.gpus == 0 else "Trials run without an NVIDIA card."
        budget = min(filter(None, self._pool.fixed_budgets.values()), default=None)
        terms = "each with its cards to itself"
        if budget or self._options.gpu_memory:
            size = format_budget(budget, placement.allocator_cap(budget)) if budget else "a measured budget"
            terms = f"with {size} each, watched through NVML"
        return f"Trials run on {plural(len(self._pool.driver.cards), 'GPU')}, {terms}."

    def learn(self, config: str, result: Result) -> None:
        """Lets automatic budgets learn from a done trial, of this call or an earlier one."""
        if self._auto_budget and result.status == "done":
            self._auto_budget.measured(config, result)

    def stop(self, reason: str) -> None:
        """Ends the run, and cancels its running attempts. It is safe in a signal handler."""
        self.stopped = self.stopped or reason

    def drain(self, reason: str, seconds: float) -> None:
        """Starts nothing more, and stops trials at their next checkpoint or after `seconds`.

        It is safe in a signal handler.
        """
        self._drain_reason = reason
        self._drain_until = self._drain_until or time.monotonic() + seconds

    def run(self, take_more: Callable[[], None]) -> None:
        """Runs until no job is left. `take_more` is called on every round, and may `submit`."""
        with contextlib.ExitStack() as stack:
            options = self._options
            watches: list[Watch] = [HostWatch(self._attempts, self._notify, options.memory, options.timeout)]
            if self._pool:
                watches.append(GpuWatch(self._attempts, self._notify, self._pool.driver))
            for watch in watches:
                stack.enter_context(watch)
            stack.callback(self._stop_and_collect_all)
            self._publish()
            while not self.stopped:
                self._wake.clear()
                self._collect()
                take_more()
                if self._remove_pruned():
                    continue  # their source may have others in their place
                if not (self._queued or self._running):
                    break
                if self._drain_until is None:
                    self._start_all_that_fit()
                    self._start_standbys()
                else:
                    self._request_restarts(self._drain_until)
                self._follow_attempts(watches)
                if not self.stopped:
                    self._wake.wait(_TICK_SECONDS)

    def _remove_pruned(self) -> bool:
        """Kills the pruned trials that run, and unqueues those that wait. Returns whether any was unqueued."""
        known, self._dropped = self._dropped, self._folder.dropped()
        for attempt in self._running:
            if attempt.job.trial.id in self._dropped:
                attempt.stop("cancelled", "it was pruned", at_once=True)  # it has nothing to save
        if self._dropped <= known:
            return False
        unwanted = [job for jobs in self._queues.values() for job in jobs if job.trial.id in self._dropped]
        for job in unwanted:
            self._unqueue(job)
            self._observer.ended(job.trial, None, Result("pruned"), None)
        return bool(unwanted)

    def _unqueue(self, job: Job) -> None:
        config = job.trial.config.id
        self._queues[config].remove(job)
        self._queued -= 1
        if not self._queues[config]:
            del self._queues[config]

    def _request_restarts(self, deadline: float) -> None:
        for attempt in self._running:
            if attempt.folder.control().restart is None:
                with contextlib.suppress(OSError):
                    attempt.folder.update_control(restart=self._drain_reason)
        if not self._running or time.monotonic() > deadline:
            self.stop(self._drain_reason)

    def _attempts(self) -> list[Attempt]:
        return list(self._running)

    def _notify(self, topic: str, message: str) -> None:
        self._notices.put((topic, message))

    def _pass_on_notices(self) -> None:
        while not self._notices.empty():
            topic, message = self._notices.get()
            if topic not in self._told:
                self._told[topic] = message
                self._observer.notice(message)

    def _follow_attempts(self, watches: Sequence[Watch]) -> None:
        for watch in watches:
            if watch.error:
                raise watch.error
        if self._folder.cancel_requested(self._launcher.writer):
            self.stop("the run was cancelled")
        for attempt in self._running:
            attempt.follow()
            diagnosis = attempt.recorder.diagnosis
            if diagnosis and diagnosis.verdict == "leak":
                self._notify(f"leak {attempt.job.trial.config.id}", f"{attempt.job.trial.describe()}: {diagnosis}")
        self._pass_on_notices()
        self._observer.tick([attempt.as_running() for attempt in self._running], self._queued, self._waiting_for)
        if self._pool:
            self._pool.release_drained(self._notify)
        if time.monotonic() - self._published > 1:
            for attempt in self._running:
                self._collect_notices(attempt)
            self._publish()

    def _collect_notices(self, attempt: Attempt) -> None:
        for text in attempt.folder.events.values("notice"):
            self._notify(text, text)

    def _publish(self) -> None:
        self._published = time.monotonic()
        state = {
            "id": self._launcher.writer,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "stopped": self.stopped,
            "waiting_for": self._waiting_for,
            "notices": list(self._told.values()),
            "memory": {one.job.trial.id: {"gpu": one.usage.gpu, "ram": one.usage.ram} for one in self._running},
            "diagnoses": {
                one.job.trial.id: str(one.recorder.diagnosis) for one in self._running if one.recorder.diagnosis
            },
        }
        with contextlib.suppress(OSError):  # it only informs
            self._folder.write_writer(state)

    def _stop_and_collect_all(self) -> None:
        if self._running:
            self.stop("the run was interrupted")
        for attempt in self._running:
            attempt.stop("cancelled", self.stopped or "")
        self._processes.dismiss_standbys()
        while self._running:
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            self._collect()
        self._waiting_for = None
        self._pass_on_notices()
        self._publish()

    # Starting

    def _start_all_that_fit(self) -> None:
        self._waiting_for = None
        no_room: set[int | None] = set()
        for attempt in self._running:
            if self._pool and attempt.grant:
                self._pool.note_usage(attempt.grant, attempt.usage.gpu_by_own_account)
        while not self.stopped and len(self._running) != self._most_at_once and self._start_next(no_room):
            pass

    def _start_next(self, no_room: set[int | None]) -> bool:
        """Starts the first job that fits. `no_room` gathers the budgets that do not fit now."""
        for config in self._configs_in_turn():
            auto_budget = self._auto_budget.budget(config) if self._auto_budget else None
            if auto_budget in no_room or self._is_being_measured(config):
                continue
            if self._try_to_start(config, auto_budget):
                return True
            if not self._auto_budget:
                break
            no_room.add(auto_budget)
        return False

    def _configs_in_turn(self) -> list[str]:
        if self._prepare:
            return [PREPARE.config.id] if PREPARE.config.id in self._queues else []
        turn = self.turn
        if turn is None:
            return list(self._queues)
        return sorted(self._queues, key=lambda config: turn(self._queues[config][0].trial))

    def _is_being_measured(self, config: str) -> bool:
        unknown = self._auto_budget is not None and not self._auto_budget.knows(config)
        return unknown and any(attempt.job.trial.config.id == config for attempt in self._running)

    def _try_to_start(self, config: str, auto_budget: int | None) -> bool:
        pool, grant = self._pool, None
        at_once = 1 if self._prepare else min(self._at_once, self._most_at_once or self._at_once)
        try:
            if pool:
                budgets = pool.same_budget(auto_budget) if self._auto_budget else pool.fixed_budgets
                grant = pool.lease(budgets, self._notify, self._auto_budget.need(config) if self._auto_budget else None)
                if grant is None:
                    self._waiting_for = self._waiting_for or pool.waiting_for
                    return False
                at_once = min(at_once, placement.slots(pool.driver.cards, pool.count, budgets))
            attempt = self._start(self._queues[config][0], grant, at_once)
            if attempt is None:
                if grant:
                    grant.held.release()
                return False
        except OSError as error:
            if grant:
                grant.held.release()
            self._cannot_start(error)
            return False
        self._running.append(attempt)
        self._unqueue(attempt.job)
        if pool and grant:
            pool.started(grant, attempt.tree.root)
        self._observer.started(attempt.job.trial, attempt.folder)
        return True

    def _start(self, job: Job, grant: Grant | None, at_once: int) -> Attempt | None:
        """Starts an attempt, or returns `None` while a fork server is still importing."""
        launcher = self._launcher
        threads = thread_settings(launcher.inherited, self._options.cpus, at_once)
        setting = launcher.setting(job, [card.uuid for card in grant.cards] if grant else [], threads)
        if not launcher.is_ready(job, setting):
            if self._pool and self._pool.count == 1:  # let the other cards' fork servers import meanwhile
                for card in self._pool.driver.cards[:at_once]:
                    launcher.is_ready(job, launcher.setting(job, [card.uuid], threads))
            return None
        port = grant.held.lease.port if grant else host.free_port({attempt.port for attempt in self._running})
        return launcher.start(job, grant, port, setting)

    def _start_standbys(self) -> None:
        """Has spare processes do their imports.

        The next attempt will most likely get the cards and threads of one that is running now.
        """
        settings = [attempt.setting for attempt in self._running if not (attempt.is_prepare or attempt.command)]
        self._processes.stand_by(settings, self._queued, self._folder.path, self._launcher.lock.descriptor)

    def _cannot_start(self, error: OSError) -> None:
        """Waits for the running trials, or stops the run if there are none.

        Running trials may free what is missing as they end, so they are never stopped for this.
        """
        cause = "the disk is full" if is_disk_full(error) else str(error)
        self._notify("cannot start", f"No attempt can be started: {cause}.")
        if self._running:
            self._waiting_for = f"running trials to end, since {cause}"
        else:
            self.stop(f"the run stopped because {cause}")

    # Ending

    def _collect(self) -> None:
        for attempt in self._attempts():
            if attempt.tree.exit is not None:
                self._running.remove(attempt)
                if self._pool and attempt.grant:
                    self._pool.give_back(attempt.grant, self._notify)
                if attempt.command:
                    attempt.command.finish()
                self._close(attempt, exit_status.judge(attempt, attempt.tree.exit))

    def _close(self, attempt: Attempt, result: Result) -> None:
        job, budget, checkpoints = attempt.job, attempt.spec.gpu_budget, attempt.folder.checkpoint_state()
        config = job.trial.config.id
        self._collect_notices(attempt)
        for reason in attempt.folder.events.values("cold start"):
            self._processes.stop_preloading(reason)
        reason = recovery.free_retry_reason(job, result, checkpoints, self._options, bool(self._auto_budget and budget))
        if self._auto_budget and budget and reason == "more room":
            self._auto_budget.outgrown(config, budget, result)
            result = replace(result, status="gpu_oom", metrics={})
        diagnosis = attempt.recorder.finish("running" if result.status == "cancelled" else result.status)
        result = replace(result, retry_reason=reason, diagnosis=recovery.trial_diagnosis(job, str(diagnosis)))
        self.learn(config, result)
        result = self._launcher.record(attempt, result, self._notify)
        if job.trial.id in self._dropped:
            result, again = as_pruned(result), None
        else:
            again = recovery.next_job(job, result, checkpoints, self._options)
        if again:
            self._queues.setdefault(config, deque()).appendleft(again)
            self._queued += 1
        elif job.trial.is_prepare:
            self._prepare = None
            if result.status in FAILED:
                self._fail(f"prepare failed: {result.error}")
        elif result.status in FAILED and self._options.fail_fast:
            self._fail(f"fail_fast stopped the run when {job.trial.id} failed")
        elif result.status == "done" and job.trial.split.needs_metrics:
            self._require_objective(result)
        if attempt.command and self._queued and not job.trial.is_prepare:
            self._require_placeholders(job.trial, result)
        self._observer.ended(job.trial, attempt.folder, result, again)

    def _require_objective(self, result: Result) -> None:
        """Stops the run if no done trial has the objective, or a misspelling would show only after the search."""
        manifest = self._launcher.manifest
        objective = manifest.selection.objective
        if objective is None or self._has_seen_objective:
            return
        self._has_seen_objective = objective in result.metrics or any(
            objective in state.result.metrics for state in read_states(self._folder, manifest, as_writer=True)
        )
        if not self._has_seen_objective:
            self._fail(f"the run stopped because {lacks_objective(objective, result.metrics)}")

    def _require_placeholders(self, trial: TrialRef, result: Result) -> None:
        """Stops the run if a command's trial shows that the waiting ones would repeat its experiment."""
        if result.error == COMMAND_IGNORED_SPLIT:
            self._fail("the run stopped because the command never read its split")
        unread, own = result.unread_params, trial.config.params
        if result.status != "done" or not unread or self._launcher.manifest.selection.is_tpe:
            return
        # All of the run's configs, since a parameter that the command does read may decide whether it reads another.
        configs = [config.params for config in self._folder.manifest().configs if config.requested]
        swept = {name for one in configs for name in one | own if repr(one.get(name)) != repr(own.get(name))}
        if swept and swept.issubset(unread):
            placeholders = listing(f"{{{name}}}" for name in sorted(swept))
            self._fail(
                f"the run stopped because all configs run the same experiment: add {placeholders} to the command"
            )

    def _fail(self, reason: str) -> None:
        if not self.stopped:  # else the failure may be of the stop itself
            self.fatal = True
        self.stop(reason)
