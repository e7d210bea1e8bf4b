"""One call on one run folder: takes a source's plans through the store to an executor."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from foldrunner import __version__
from foldrunner.commands.rereading import store_reread
from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.run.executor import Outcome, Runner, Work
from foldrunner.core.run.feed import Feed
from foldrunner.core.run.local import clear_the_way
from foldrunner.core.run.source import Grid, MoreTrials, Source
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.store.case_table import write_case_table
from foldrunner.core.store.folder import RunFolder, code_name
from foldrunner.core.store.old_formats import refuse_stored_task
from foldrunner.core.store.queue import QueueTask
from foldrunner.core.store.records import ATTEMPT_VARIABLE, PREPARE, Code, Manifest, Result, TrialRef, changed_parts
from foldrunner.core.store.states import TrialState
from foldrunner.core.system import quoted
from foldrunner.core.system.locks import FileLock
from foldrunner.core.system.provenance import provenance
from foldrunner.data.datalists.model import DataList, note_on_absent_images
from foldrunner.errors import ArgumentError, FolderError, FoldrunnerError, RunFailed, TaskError, listing, warn
from foldrunner.results import caveats
from foldrunner.results.publishing import publish_results
from foldrunner.results.run import Run
from foldrunner.results.terminal.progress import Progress
from foldrunner.results.trackers import check_trackers, live_trackers
from foldrunner.results.view import RunView
from foldrunner.search.source import SearchSource
from foldrunner.search.stored import absent_objective, forget_prunings, with_earlier_selection
from foldrunner.session.executors import open_runner
from foldrunner.session.findings import versions_that_ran, why_results_do_not_stand, with_findings
from foldrunner.session.moving import in_its_present_place
from foldrunner.session.plan import Plan
from foldrunner.session.resume import WorkFinder
from foldrunner.session.same_run import refuse_other_identity
from foldrunner.session.this_call import ThisCall
from foldrunner.shipping import sources


def refuse_recursion() -> None:
    if ATTEMPT_VARIABLE in os.environ:
        raise TaskError(
            "run_folds() or run.test() was called inside a trial, which would start runs without end. "
            'If a module makes the call as it is imported, put it under: if __name__ == "__main__":'
        )


def check_out(out: object) -> None:
    if out is not None and not (isinstance(out, (str, os.PathLike)) and os.fspath(out)):
        raise ArgumentError(f"{spell('out', out)} must be the path of a folder.")


@contextlib.contextmanager
def open_session(
    out: str | os.PathLike[str] | None,
    options: Options,
    policy: Policy,
    *,
    executor: object = None,
    observers: Sequence[Observer] = (),
    beside_others: bool = False,
    continues: bool = False,
) -> Iterator[Session]:
    """Holds the run folder for the block.

    Args:
        observers: They hear of the run, as the terminal's display does.
        beside_others: It may hold other files, as a Hydra sweep's does.
        continues: The caller let go of it after earlier batches, and now adds to them.
    """
    refuse_recursion()
    check_out(out)
    check_trackers(options.track, waits=getattr(executor, "wait", True))
    with open_runner(executor, options) as runner:
        folder = RunFolder.new_under(Path("runs")) if out is None else RunFolder(out)
        with folder.writing(beside_others=beside_others) as lock:
            folder.queue.wait_for_dying_tasks()  # or their trials would be left to them, and never run
            if executor is None and folder.queue.live():
                raise FolderError(
                    f"{folder.path} has trials that wait or run on {folder.queue.name}. "
                    f"To wait for them: foldrunner resume {quoted(folder.path)}\n"
                    f"To go on here instead, first stop them: foldrunner cancel {quoted(folder.path)}"
                )
            if not lock.supported:
                warn(
                    f"The file system of {folder.path} has no locks, so a second run from this host would go unnoticed."
                )
            with live_trackers(folder, options.track) as trackers:
                session = Session(folder, lock, runner, options, policy, [*observers, *trackers], continues)
                try:
                    yield session
                finally:
                    if not beside_others:  # a sweep lets go between its batches
                        session.end()


class Session:
    """Compares plans with a locked run folder, stores them and runs what is left.

    It takes several plans in turn, as for a sweep's batches, and all add up to one run.
    """

    def __init__(
        self,
        folder: RunFolder,
        lock: FileLock,
        runner: Runner,
        options: Options,
        policy: Policy,
        observers: Sequence[Observer],
        continues: bool,
    ) -> None:
        self.folder = folder
        self._lock = lock
        self._runner = runner
        self._options = options
        self._policy = policy
        self._observers = observers
        self._manifest = folder.manifest() if folder.has_manifest() else None
        self._call_has_begun = continues
        self._has_stored = False
        self._has_jobs = continues
        self._call = ThisCall(folder, options, policy)
        if continues and self._manifest and self._manifest.snapshot:
            self._call.go_on(self._manifest.snapshot)
        self._under_way: set[str] = set()  # the ids of the trials that wait or run
        self._outcome = Outcome()
        self._datalist: DataList | None = None

    def run(self, source: Source[Plan | MoreTrials], first: Work | None = None) -> Outcome:
        """Runs the stored work `first`, and trials until the source asks for no more, or the run is stopped."""
        feed = Feed(source, self._admit, self.folder)
        self._under_way = feed.under_way
        observers = [Progress(shown=self._policy.progress), *self._observers]
        self._outcome = feed.run(self._runner, self._lock, observers, first)
        return self._outcome

    def run_plan(self, plan: Plan) -> Outcome:
        """Runs a plan as a grid, or as a search if results decide which trials there are."""
        if plan.selection.follows_results:
            return self._search(self._work_for_plan(plan), plan)
        return self.run(Grid(plan))

    def _search(self, work: Work, plan: Plan | None = None) -> Outcome:
        """Runs a search. It starts from the comparison with the folder, whose kept results its decisions build on."""
        search = SearchSource(work, self.folder, self._policy, self._runner.most_at_once)
        return self.run(search, self._store(search.first_work, plan))

    def resume(self, only_folds: list[int] | None = None) -> Outcome:
        """Go on with the task and data that the folder holds."""
        self._take_turn()
        old = self.folder.manifest()
        refuse_stored_task(old)
        if old.task.is_isolated_call:
            raise FolderError(
                f"{self.folder.path} holds isolated calls. Run the script again: it loads those that are finished."
            )
        old = in_its_present_place(self.folder, old, "Make the same call again to resume.")
        for file, digest in old.task.script.items():
            if sources.file_part("script", file).digest not in (digest, "missing"):
                warn(f"{file} has been edited, but resume runs it as it was stored. For the new code, run the script.")
        new = replace(
            old, configs=[config for config in old.configs if config.requested], options=asdict(self._options)
        )
        new = replace(new, only_folds=only_folds)
        self._call.begin_resume(old)
        code = self._call.code.refreshed(self.folder.code(old.code))
        prepare_code = self._call.code.refreshed(self.folder.code(old.prepare_code)) if old.prepare_code else {}
        work = self._find_work(old, new, code, prepare_code)
        return self._search(work) if old.selection.follows_results else self.run(Source(), self._store(work))

    def end(self) -> None:
        """Removes what only running trials need, unless a queue or another call still has some."""
        if self._has_stored and not self._outcome.detached:
            with contextlib.suppress(FoldrunnerError):  # the queue does not answer
                if not (self.folder.lock_was_released and self.folder.is_locked()) and not self.folder.queue.live():
                    self._call.drop_copies()

    def publish(self) -> RunView:
        """Writes the tables and the report, with what this call has found out about its trials' inputs."""
        view = RunView(self.folder, as_writer=True)
        if self._has_jobs:
            view = with_findings(view, self._call)
        publish_results(view)
        return view

    def why_results_do_not_stand(self) -> str | None:
        """Makes the checks of `conclude` for a sweep, whose sweeper acts on each batch."""
        view = with_findings(RunView(self.folder, as_writer=True), self._call)
        return why_results_do_not_stand(view, self._call, self._policy)

    def conclude(self) -> Run:
        """Returns the run, after warning of whatever bears on its tables."""
        run = Run(self.folder.path)
        if self._outcome.detached:
            return run
        view = self.publish()
        if self._outcome.fatal and (message := absent_objective(view.selection, view.requested)):
            raise RunFailed(message, run)
        if self._outcome.fatal or not any(state.status == "done" and not state.replacement for state in view.requested):
            headline = self._outcome.stopped if self._outcome.fatal else f"No trial is done in {self.folder.path}"
            lines = [f"{headline}. {caveats.unfinished(view.requested)}", note_on_absent_images(self._datalist)]
            raise RunFailed("\n".join(filter(None, lines)), run)
        if message := why_results_do_not_stand(view, self._call, self._policy):
            raise RunFailed(message, run)
        run._warn_of_caveats(as_writer=True)
        return run

    def _take_turn(self) -> None:
        """Takes the lock back and rereads the manifest, if the runner let go of it while it waited for a queue."""
        if self.folder.lock_was_released:
            self.folder.take_lock(self._lock)
            self._manifest = self.folder.manifest()

    def _find_work(
        self, old: Manifest | None, new: Manifest, code: Code, prepare_code: Code, only: list[TrialRef] | None = None
    ) -> Work:
        policy = self._policy
        if only is not None and policy.on_change == "refuse":  # it is too late for that, and the code is the call's
            policy = replace(policy, on_change="rerun")
        # Before the states are read: else a trial that ends in between would seem neither done nor taken.
        live = self.folder.queue.live()
        finder = WorkFinder(self.folder, old, new, code, prepare_code, policy, self._call)
        if self._call_has_begun:
            work = finder.to_extend_a_call(self._has_jobs, only)
        else:
            work = finder.to_begin_a_call()
            # Without results to tell by, the scheduler stops the run after its first trial.
            if message := absent_objective(work.manifest.selection, work.kept):
                raise ArgumentError(message)
        if live and old:
            work = self._leave_to(live, work, old)
        return _without(self._under_way, work)

    def _leave_to(self, live: Sequence[QueueTask], work: Work, old: Manifest) -> Work:
        """Takes the trials that a queue's tasks already have out of the work."""
        folder = self.folder
        codes = {task.code for task in live}
        changed = sorted({part for name in codes for part in changed_parts(folder.code(name), work.code)})
        if changed and self._policy.on_change != "keep":
            raise FolderError(
                f"Trials of {folder.path} wait or run on {folder.queue.name} with other code. "
                f"Changed: {listing(changed)}.\n"
                f"Stop them first with: foldrunner cancel {quoted(folder.path)}\n"
                f"Or pass {spell('on_change', 'keep')} to let them finish, marked as mixed."
            )
        taken = {trial for task in live for trial in task.trials}
        attached = [job.trial for job in work.jobs if job.trial.id in taken]
        # Configs that this call does not ask for stay in the tables, since their results are on the way.
        unasked = {trial.config.id for trial in old.trials() if trial.id in taken}
        unasked -= {config.id for config in work.manifest.configs}
        configs = work.manifest.configs + [replace(one, requested=False) for one in old.configs if one.id in unasked]
        return replace(
            work,
            manifest=replace(work.manifest, configs=configs),
            jobs=[job for job in work.jobs if job.trial.id not in taken],
            kept=work.kept + [TrialState(trial, folder.trial(trial.id), Result("pending")) for trial in attached],
            prepare=None if PREPARE.id in taken else work.prepare,
        )

    def _admit(self, trials: Plan | MoreTrials) -> Work:
        if isinstance(trials, MoreTrials):
            return self._store(self._work_for_more(trials))
        return self._store(self._work_for_plan(trials), trials)

    def _work_for_plan(self, plan: Plan) -> Work:
        self._take_turn()
        old, new = self._manifest, self._manifest_of(plan)
        self._datalist = plan.cases.datalist if plan.cases else None
        if old and plan.splits_may_grow and not old.data:
            splits = {split.name: split for split in (*old.splits, *new.splits)}.values()
            new = replace(new, splits=sorted(splits, key=lambda split: (split.repeat, split.fold)))
            old = replace(old, splits=new.splits)
        if not self._call.has_begun:
            self._call.begin(plan)
        if old:
            refuse_other_identity(self.folder, old, new, plan.cases, self._call.move_since)
            new = with_earlier_selection(self.folder, old, new)
        if old and self._under_way and (old.task.payload, old.task.argv) != (new.task.payload, new.task.argv):
            raise TaskError("A further plan has another task, which the trials that wait would then run.")
        prepare_code = self._call.code.pinned(plan.prepare.code) if plan.prepare else {}
        code = self._call.code.pinned(plan.task.code) | prepare_code
        return self._find_work(old, new, code, prepare_code)

    def _work_for_more(self, more: MoreTrials) -> Work:
        self._take_turn()
        old = self._manifest
        assert old
        if old.snapshot:  # another call's, if that has taken over while this one waited for a queue
            self._call.go_on(old.snapshot)
        configs = {trial.config.id: trial.config for trial in more.trials}
        new = replace(old, configs=list(configs.values()), selection=more.selection)
        prepare_code = self.folder.code(old.prepare_code) if old.prepare_code else {}
        work = self._find_work(old, new, self.folder.code(old.code), prepare_code, more.trials)
        return replace(work, jobs=sorted(work.jobs, key=lambda job: more.turn(job.trial)), turn=more.turn)

    def _manifest_of(self, plan: Plan) -> Manifest:
        known = self._manifest.provenance if self._manifest and self._has_stored else None
        return Manifest(
            seed=plan.seed,
            data=plan.data,
            splits=[split.info(plan.seed) for split in plan.splits],
            configs=plan.configs,
            task=plan.task.spec,
            code=code_name(plan.task.code),
            options=asdict(self._options),
            version=__version__,
            allow_leakage=plan.allow_leakage,
            audit=plan.audit,
            provenance=known or provenance(plan.task.spec.cwd),
            prepare=plan.prepare.spec if plan.prepare else None,
            selection=plan.selection,
            only_folds=plan.only_folds,
            run_path=str(self.folder.path),
        )

    def _store(self, work: Work, plan: Plan | None = None) -> Work:
        folder = self.folder
        if self._lock.supported:  # else they may belong to a run that is alive
            clear_the_way(folder, work.all_jobs)
        try:
            if plan:
                self._store_plan(plan, work)
            prepare_code = folder.write_code(work.prepare_code) if work.manifest.prepare else None
            versions = versions_that_ran(self._manifest, work)
            self._manifest = replace(work.manifest, code=folder.write_code(work.code), prepare_code=prepare_code)
            self._manifest = replace(self._manifest, snapshot=self._call.store(), provenance=versions)
            for state, attempt in work.current_attempts:
                state.folder.make_current(attempt, state.attempts)
            folder.write_manifest(self._manifest)
            folder.drop_claims({job.trial.id for job in work.all_jobs if job.attempt > 1 and job.start_empty})
            folder.want_again(trial.id for trial in work.to_run)
            if not work.manifest.selection.prune:
                forget_prunings(folder)
            store_reread(folder, work.reread, work.code)
        except OSError as error:
            raise FolderError(f"Cannot write the plan to {folder.path}: {error.strerror}.") from None
        if work.reread:  # here, since a call that leaves its trials to a queue does not conclude
            publish_results(RunView(folder, as_writer=True))
        self._call_has_begun = self._has_stored = True
        self._has_jobs |= bool(work.jobs)
        return replace(work, manifest=self._manifest)

    def _store_plan(self, plan: Plan, work: Work) -> None:
        folder = self.folder
        for task in filter(None, (plan.task, plan.prepare)):
            if task.payload and task.spec.payload:
                folder.write_payload(task.spec.payload, task.payload)
        for job in work.jobs:
            if job.trial.id in plan.inputs:
                folder.trial(job.trial.id).write_input(plan.inputs[job.trial.id])
        if not (plan.data and plan.cases and plan.task.data_payload):
            return
        folder.write_payload(plan.data.payload, plan.task.data_payload)
        if self._has_stored:  # every plan of a run has the same splits
            return
        if plan.case_table:
            write_case_table(folder, plan.case_table)
        if plan.with_test and plan.selection.data_with_test:
            folder.write_payload(plan.selection.data_with_test, plan.with_test.payload)
        for split in (*plan.splits, *plan.further_splits):
            assert split.train is not None and split.val is not None
            info, sides = split.info(plan.seed), {"train": split.train.tolist(), "val": split.val.tolist()}
            folder.write_indices(info, **sides)
            if split.test_case_digests:
                folder.write_test_cases(info, split.test_case_digests)
            if plan.data.case_format:
                for side, indices in sides.items():
                    cases = plan.cases
                    if plan.with_test and (split.stage, side) == ("refit", "val"):
                        cases = plan.with_test.cases
                    folder.write_cases(info, side, plan.data.case_format, cases.file_content(indices))


def _without(under_way: set[str], work: Work) -> Work:
    """Removes from the work the trials that already wait or run."""
    return replace(
        work,
        jobs=[job for job in work.jobs if job.trial.id not in under_way],
        kept=[state for state in work.kept if state.trial.id not in under_way],
        prepare=None if PREPARE.id in under_way else work.prepare,
    )
