"""The source of a run that searches, prunes, nests or refits: joins the pure `Contest` to the run folder.

It keeps no state but what the folder holds, so a call after a kill goes on as the first would have.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from foldrunner.core.options.run_options import Policy
from foldrunner.core.options.spelling import spell
from foldrunner.core.run.executor import Work
from foldrunner.core.run.source import MoreTrials, Request, Source
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Result, TrialRef, changed_parts
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.errors import warn
from foldrunner.search.contest import Contest
from foldrunner.search.curve_reader import CurveReader
from foldrunner.search.curves import Curve
from foldrunner.search.stored import Pruning, RaceRecord, read_prunings, write_prunings

_TRIALS_BEFORE_A_WARNING = 3


class SearchSource(Source[MoreTrials]):
    """`slots` is how many trials run at once, if that is known."""

    def __init__(self, work: Work, folder: RunFolder, policy: Policy, slots: int | None) -> None:
        self._folder, self._policy, self._slots = folder, policy, slots
        self._readers: dict[str, CurveReader] = {}  # by trial
        self._replacements: set[str] = set()  # of done results, which would else stand though they are outdated
        self._weighed_until: dict[str, float] = {}  # by race
        self._of_other_configs: dict[str, dict[str, Pruning]] = {}  # by race; they stand for a call that asks again
        self._stored: dict[str, RaceRecord] | None = None
        self._without_curve: int | None = 0  # how many done trials had none; `None` once that is settled
        self.first_work = self._without_pruned(self._begin(work))

    def ask(self, running: Mapping[str, AttemptFolder]) -> Request[MoreTrials]:
        if "steps" in self._manifest.selection.prune:
            self._watch(running)
        self._store_prunings()
        stop = set(self._contest.unwanted()) - self._replacements
        before = self._contest.selection
        trials = self._contest.further(self._slots, len(running))
        if trials or self._contest.selection is not before:
            return Request(MoreTrials(trials, self._contest.selection, self._contest.turn), stop)
        return Request(stop=stop)

    def _without_pruned(self, work: Work) -> Work:
        jobs, withheld = [], []
        for job in work.jobs:
            if self._contest.is_pruned(job.trial) and job.trial.id not in self._replacements:
                withheld.append(job.trial)
            else:
                jobs.append(job)
        self._folder.drop(trial.id for trial in withheld)
        pruned = [TrialState(trial, self._folder.trial(trial.id), Result("pruned")) for trial in withheld]
        jobs.sort(key=lambda job: self._contest.turn(job.trial))
        prepare = work.prepare if jobs else None
        return replace(work, jobs=jobs, kept=work.kept + pruned, prepare=prepare, turn=self._contest.turn)

    def tell(self, trial: TrialRef, result: Result) -> None:
        was_open = self._contest.is_open(trial)
        self._tell(trial, result)
        if was_open and result.status != "pruned":
            self._contest.review(trial.split.race)
            self._store_prunings()

    def _watch(self, running: Mapping[str, AttemptFolder]) -> None:
        for trial_id, attempt in running.items():
            trial = self._contest.open_trial(trial_id)
            if trial is None:
                continue
            reader = self._readers.get(trial_id)
            if reader is None or reader.attempt.number != attempt.number:
                reader = self._readers[trial_id] = CurveReader(attempt, self._manifest)
            if curve := reader.curve():
                self._contest.watch(trial, curve)

    def _has_curve(self, trial: TrialRef) -> bool:
        return "steps" in self._manifest.selection.prune and self._contest.is_open(trial)

    def _tell(
        self, trial: TrialRef, result: Result, attempt: AttemptFolder | None = None, is_weighed: bool = False
    ) -> None:
        """A trial that was too quick to be watched is judged now, so that no decision depends on timing."""
        reader, curve = self._readers.pop(trial.id, None), None
        if result.status == "done" and self._has_curve(trial):
            attempt = attempt or self._folder.trial(trial.id).attempts()[-1]
            if reader is None or reader.attempt.number != attempt.number:
                reader = CurveReader(attempt, self._manifest)
            curve = reader.curve()
            if curve:
                self._warn_without_curves(curve)
            if curve and not is_weighed:
                self._contest.watch(trial, curve)
            self._weighed_until[trial.split.race] = max(self._weighed_until[trial.split.race], _start(attempt))
        self._contest.tell(trial, result, curve)

    def _warn_without_curves(self, curve: Curve) -> None:
        if self._without_curve is None or len(curve.steps) > 1:
            self._without_curve = None
            return
        self._without_curve += 1
        if self._without_curve >= _TRIALS_BEFORE_A_WARNING or len(self._contest.open_trials()) <= 1:
            self._without_curve = None
            objective = self._manifest.selection.objective
            warn(
                f"No trial can be pruned by steps, as they do not report {objective!r} while they train. Report it "
                f"with trial.report(), have a command print it after each epoch, or pass {spell('prune', 'folds')}."
            )

    def _store_prunings(self) -> None:
        if not self._manifest.selection.prune:
            return
        records = {}
        for name, race in self._contest.races.items():
            for config, pruning in race.pruned.items():
                if pruning.code is None:
                    race.pruned[config] = replace(pruning, code=self._code)
            records[name] = RaceRecord(self._of_other_configs.get(name, {}) | race.pruned, self._weighed_until[name])
        if records != self._stored:
            write_prunings(self._folder, records)
            self._stored = records

    # Going on from an earlier call

    def _begin(self, work: Work) -> Work:
        self._manifest, self._contest = work.manifest, Contest(work.manifest)
        self._code = self._folder.write_code(work.code)
        self._weighed_until = dict.fromkeys(self._contest.races, 0.0)
        tried_before = [job.trial for job in work.jobs if job.attempt > 1]
        for state in read_states(self._folder, work.manifest, as_writer=True, only=tried_before):
            if state.status == "done":
                self._replacements.add(state.trial.id)
        results = self._results_that_stand(work)
        records = read_prunings(self._folder)
        self._restore_prunings(records, work, {state.trial.id for state in results if state.status == "done"})
        for state in results:
            record = records.get(state.trial.split.race)
            is_weighed = record is None or _start(state.latest) <= record.weighed_until
            self._tell(state.trial, state.result, state.latest, is_weighed)
        for name in self._contest.races:
            self._contest.review(name)
        self._store_prunings()
        return self._with_choices_that_hold(work)

    def _results_that_stand(self, work: Work) -> list[TrialState]:
        """In the order in which they came. Trials that this call leaves out count as they are."""
        asked = {trial.id for trial in work.to_run} | {state.trial.id for state in work.kept}
        left_out = [trial for trial in self._contest.open_trials() if trial.id not in asked]
        states = [state for state in work.kept if state.status != "pending"]
        states += read_states(self._folder, work.manifest, as_writer=True, only=left_out)
        if "steps" in work.manifest.selection.prune:
            states.sort(key=lambda state: _start(state.latest))
        return states

    def _restore_prunings(self, records: dict[str, RaceRecord], work: Work, done: set[str]) -> None:
        named, replaced, scored = set(), set(), set()  # each of a race and a config
        for trial in self._contest.open_trials():
            entrant = trial.split.race, trial.config.id
            if self._policy.rerun != "all" and self._policy.forces(trial.id):
                named.add(entrant)
            if trial.id in self._replacements:
                replaced.add(entrant)
            if trial.id in done:
                scored.add(entrant)
        for name in records.keys() & self._contest.races.keys():
            race = self._contest.races[name]
            for config, pruning in records[name].pruned.items():
                if (name, config) in named:  # it would else be pruned again at once, on the same evidence
                    race.spared.add(config)
                elif (name, config) in replaced or not self._stands(pruning, work):
                    continue
                elif config not in race.configs:
                    self._of_other_configs.setdefault(name, {})[config] = pruning
                elif not pruning.behind or any((name, rival) in scored for rival in pruning.behind):
                    race.pruned[config] = pruning

    def _stands(self, pruning: Pruning, work: Work) -> bool:
        kind = "folds" if pruning.step is None else "steps"
        if self._policy.rerun == "all" or kind not in work.manifest.selection.prune:
            return False
        return not changed_parts(self._folder.code(pruning.code), work.code)

    def _with_choices_that_hold(self, work: Work) -> Work:
        self._contest.keep_choices_that_hold()
        selection = self._contest.selection

        def is_decided(trial: TrialRef) -> bool:
            return trial.split.is_in_a_race or selection.race_for(trial.split) in selection.chosen

        return replace(
            work,
            manifest=replace(work.manifest, selection=selection),
            jobs=[job for job in work.jobs if is_decided(job.trial)],
            kept=[state for state in work.kept if is_decided(state.trial)],
        )


def _start(attempt: AttemptFolder | None) -> float:
    spec = attempt.spec_if_sound() if attempt else None
    return spec.started if spec else 0.0
