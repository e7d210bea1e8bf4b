"""One sweep: its batches add up to one run in `hydra.sweep.dir`."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from foldrunner.core.options.spelling import spelled_by
from foldrunner.core.options.units import plural
from foldrunner.core.run.source import Grid
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.errors import FoldrunnerError
from foldrunner.integrations.hydra.composing import Composer, Job
from foldrunner.integrations.hydra.numbering import Numbering
from foldrunner.integrations.hydra.planning import Planner
from foldrunner.integrations.hydra.returns import LauncherError, job_return
from foldrunner.integrations.hydra.settings import Settings, as_key
from foldrunner.results.caveats import caveats, unfinished
from foldrunner.results.terminal import terminal
from foldrunner.results.terminal.summary import summary_view
from foldrunner.session.session import Session, open_session

log = logging.getLogger(__name__)


@contextlib.contextmanager
def reported_briefly() -> Iterator[None]:
    try:
        with spelled_by(as_key):
            yield
    except FoldrunnerError as error:
        raise LauncherError(f"foldrunner: {error}") from None


def _states_of(jobs: Sequence[Job], folder: RunFolder) -> dict[str, TrialState]:
    """Reads the states of the jobs' trials from the files, which also cover the trials of a stopped run."""
    manifest, asked = folder.manifest(), {trial.id for job in jobs for trial in job.trials}
    trials = [trial for trial in manifest.trials() if trial.id in asked]
    return {state.trial.id: state for state in read_states(folder, manifest, as_writer=True, only=trials)}


class Sweep:
    def __init__(self, settings: Settings, context: HydraContext, app: TaskFunction, master: DictConfig) -> None:
        self._settings = settings
        self._has_run_a_batch = False
        self._context = context
        self._app = app
        self._master = master
        self._hold = _Hold()
        context.callbacks.callbacks.append(self._hold)
        weakref.finalize(self, self._hold.release)  # a sweeper that raises may never announce the end

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self._app, self._context, self._master, self._settings)

    @functools.cached_property
    def _composer(self) -> Composer:
        return Composer(self._context.config_loader, self._master, self._settings, self._planner.splits)

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._master.hydra.hydra_logging, self._master.hydra.verbose)
        try:
            with reported_briefly():
                returns = self._launch(job_overrides, first_number) if job_overrides else []
        except BaseException:
            self._hold.release()
            raise
        if any(one.status != JobStatus.COMPLETED for one in returns):
            self._hold.conclude()  # most sweepers stop here
        return returns

    def _launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        sweep_dir = str(self._master.hydra.sweep.dir)  # first, so that the jobs' configs get its ${now:...}
        jobs = [self._composer.job(overrides) for overrides in job_overrides]
        session = self._hold.session or self._open(sweep_dir)
        self._number(jobs, Numbering(session.folder), first_number)
        outcome = session.run(Grid(self._planner.plan(jobs)))  # a sweeper proposes no more until these have ended
        self._has_run_a_batch = True
        states = _states_of(jobs, session.folder)
        if outcome.stopped:  # raised, since a sweeper that puts up with failed jobs would go on
            self._hold.conclude()
            raise FoldrunnerError(f"{outcome.stopped}. {unfinished(list(states.values()))}")
        return [job_return(job, [states[trial.id] for trial in job.trials], self._settings.metric) for job in jobs]

    def _open(self, sweep_dir: str) -> Session:
        options, policy, executor = self._settings.options, self._settings.policy, self._settings.executor
        return self._hold.take(
            open_session(
                sweep_dir, options, policy, executor=executor, beside_others=True, continues=self._has_run_a_batch
            )
        )

    def _number(self, jobs: Sequence[Job], numbering: Numbering, first: int) -> None:
        log.info(f"Launching {plural(len(jobs), 'job')} with foldrunner")
        for job, number in zip(jobs, numbering.assign([job.name for job in jobs], first), strict=True):
            job.set_number(number)
            log.info(f"\t#{number} : {' '.join(filter_overrides(job.overrides))}")


class _Hold(Callback):
    """Keeps the folder between batches. It is a callback because nothing else tells a launcher of the sweep's end."""

    def __init__(self) -> None:
        self.session: Session | None = None
        self._stack = contextlib.ExitStack()

    def take(self, opening: contextlib.AbstractContextManager[Session]) -> Session:
        self.session = self._stack.enter_context(opening)
        return self.session

    def release(self) -> None:
        self.session = None
        self._stack.close()

    def conclude(self) -> None:
        if self.session is None:
            return
        try:
            view = self.session.publish()
        finally:
            self.release()
        if view.metric_names:
            terminal().print(summary_view(view))
        for caveat in caveats(view):
            log.warning(caveat)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        self.conclude()
