"""Joins `decide` to the run folder: reads results and curves, and stores each pruning before it acts.

A search keeps no state but what the folder holds, so a call after a kill goes on as the first would have.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Policy
from foldrunner.core.run.executor import Work
from foldrunner.core.run.source import MoreTrials, Request, Source
from foldrunner.core.store.attempts import AttemptFolder, inherited_reports
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import FAILED, Manifest, Report, Result, TrialRef, changed_parts
from foldrunner.core.store.states import TrialState, read_states, with_last_done_result
from foldrunner.core.store.tracking import training_number
from foldrunner.errors import warn
from foldrunner.search.curves import Curve
from foldrunner.search.decide import (
    Ended,
    Reported,
    State,
    catch_up,
    decide,
    first_state,
    is_pruned,
    racing_trials,
    turn,
)
from foldrunner.search.stored import Pruning, RaceRecord, read_prunings, write_prunings
from foldrunner.search.tpe import first_at_random

_TRIALS_BEFORE_A_WARNING = 3


class SearchSource(Source[MoreTrials]):
    """Feeds a run that searches, prunes, nests or refits.

    Args:
        work: The plan, as compared with the folder. The search goes on from the results that are kept.
        slots: How many trials can run at once, if that is known.

    Attributes:
        first_work: What to run in place of `work`, whose pruned trials and outdated choices it lacks.
    """

    def __init__(self, work: Work, folder: RunFolder, policy: Policy, slots: int | None) -> None:
        work = _without_blind_proposals(work, folder)
        self._folder, self._policy, self._slots = folder, policy, slots
        self._manifest = work.manifest
        self._by_steps = "steps" in work.manifest.selection.prune
        self._code = folder.write_code(work.code)
        self._state = first_state(work.manifest)
        self._news: list[Reported | Ended] = []  # since the last decision
        self._open = {trial.id: trial for trial in racing_trials(work.manifest)}
        self._readers: dict[str, CurveReader] = {}  # by trial
        self._without_curve: int | None = 0  # how many done trials had none; `None` once no warning can follow
        self._checked_until = dict.fromkeys(self._state.races, 0.0)  # by race, as in `RaceRecord`
        self._of_other_configs: dict[str, dict[str, Pruning]] = {}  # by race; kept for a call that asks for them again
        self._stored: dict[str, RaceRecord] | None = None
        # These run even if their config is pruned, since else their outdated results would stay in the tables.
        self._replacements = _replacements_of_done_trials(work, folder)
        self._catch_up(work)
        self.first_work = self._without_unwanted(work)

    def ask(self, running: Mapping[str, AttemptFolder]) -> Request[MoreTrials]:
        if self._by_steps:
            for trial_id, attempt in running.items():
                self._read_curve(trial_id, attempt)
        selection_before = self._state.selection
        decision = decide(self._state, self._news, self._slots, len(running))
        self._store_prunings(decision.state)  # first, so that after a full disk the next round decides again
        self._state, self._news = decision.state, []
        self._open.update({trial.id: trial for trial in decision.start if trial.split.is_in_a_race})
        stop = decision.stop - self._replacements
        if decision.start or self._state.selection is not selection_before:
            return Request(MoreTrials(decision.start, self._state.selection, self._turn), stop)
        return Request(stop=stop)

    def tell(self, trial: TrialRef, result: Result) -> None:
        self._note_end(trial, result)

    def _turn(self, trial: TrialRef) -> tuple[float, ...]:
        return turn(self._state, trial)

    def _read_curve(self, trial_id: str, attempt: AttemptFolder, is_news: bool = True) -> Curve | None:
        if trial_id not in self._open:
            return None
        reader = self._readers.get(trial_id)
        if reader is None or reader.attempt.number != attempt.number:
            reader = self._readers[trial_id] = CurveReader(attempt, self._manifest)
        curve = reader.curve()
        if curve and is_news:
            self._news.append(Reported(self._open[trial_id], curve))
        return curve

    def _note_end(
        self, trial: TrialRef, result: Result, attempt: AttemptFolder | None = None, was_checked: bool = False
    ) -> None:
        """Adds a trial's end to the news, after the rest of its curve, so that no decision depends on timing."""
        curve = None
        if self._by_steps and result.status == "done" and trial.id in self._open:
            attempt = attempt or self._folder.trial(trial.id).attempts()[-1]
            curve = self._read_curve(trial.id, attempt, is_news=not was_checked)
            if curve:
                self._warn_without_curves(curve)
            race = trial.split.race
            self._checked_until[race] = max(self._checked_until[race], _start_time(attempt))
        self._open.pop(trial.id, None)
        self._readers.pop(trial.id, None)
        self._news.append(Ended(trial, result, curve))

    def _warn_without_curves(self, curve: Curve) -> None:
        if self._without_curve is None or len(curve.steps) > 1:
            self._without_curve = None
            return
        self._without_curve += 1
        if self._without_curve >= _TRIALS_BEFORE_A_WARNING or len(self._open) <= 1:
            self._without_curve = None
            objective = self._manifest.selection.objective
            warn(
                f"No trial can be pruned by steps, as they do not report {objective!r} while they train. Report it "
                f"with trial.report(), have a command print it after each epoch, or pass {spell('prune', 'folds')}."
            )

    def _store_prunings(self, state: State) -> None:
        if not self._manifest.selection.prune:
            return
        records = {}
        for name, race in state.races.items():
            records[name] = RaceRecord(self._of_other_configs.get(name, {}) | race.pruned, self._checked_until[name])
        if records != self._stored:
            write_prunings(self._folder, records, self._code)
            self._stored = records

    # Going on from an earlier call

    def _catch_up(self, work: Work) -> None:
        results = self._earlier_results(work)
        records = read_prunings(self._folder)
        self._restore_prunings(records, work, {state.trial.id for state in results if state.status == "done"})
        for state in results:
            record = records.get(state.trial.split.race)
            was_checked = record is None or _start_time(state.latest) <= record.checked_until
            self._note_end(state.trial, state.result, state.latest, was_checked)
        self._state, self._news = catch_up(self._state, self._news), []
        self._store_prunings(self._state)

    def _earlier_results(self, work: Work) -> list[TrialState]:
        """Returns the kept results, in the order of their start. Trials that this call leaves out count too."""
        asked = {trial.id for trial in work.to_run} | {state.trial.id for state in work.kept}
        left_out = [trial for trial in self._open.values() if trial.id not in asked]
        states = [state for state in work.kept if state.status != "pending"]
        states += read_states(self._folder, work.manifest, as_writer=True, only=left_out)
        if self._by_steps:
            states.sort(key=lambda state: _start_time(state.latest))
        return states

    def _restore_prunings(self, records: dict[str, RaceRecord], work: Work, done: set[str]) -> None:
        """Puts the stored prunings that still hold into the first state."""
        named, replaced, scored = set(), set(), set()  # each holds pairs of a race and a config
        for trial in self._open.values():
            entrant = trial.split.race, trial.config.id
            if self._policy.rerun != "all" and self._policy.forces(trial.id):
                named.add(entrant)
            if trial.id in self._replacements:
                replaced.add(entrant)
            if trial.id in done:
                scored.add(entrant)
        for name in records.keys() & self._state.races.keys():
            race = self._state.races[name]
            for config, pruning in records[name].pruned.items():
                if (name, config) in named:  # it would else be pruned again at once, on the same evidence
                    race.spared.add(config)
                elif (name, config) in replaced or not self._still_holds(pruning, work):
                    continue
                elif config not in race.scores:
                    self._of_other_configs.setdefault(name, {})[config] = pruning
                elif not pruning.behind or any((name, rival) in scored for rival in pruning.behind):
                    race.pruned[config] = pruning

    def _still_holds(self, pruning: Pruning, work: Work) -> bool:
        kind = "folds" if pruning.step is None else "steps"
        if self._policy.rerun == "all" or kind not in work.manifest.selection.prune:
            return False
        return not changed_parts(self._folder.code(pruning.code), work.code)

    def _without_unwanted(self, work: Work) -> Work:
        """Takes out the trials of pruned configs, and the outer and refit trials whose choice has to be made again."""
        selection = self._state.selection

        def is_decided(trial: TrialRef) -> bool:
            return trial.split.is_in_a_race or selection.race_for(trial.split) in selection.chosen

        jobs, pruned = [], []
        for job in work.jobs:
            if is_pruned(self._state, job.trial) and job.trial.id not in self._replacements:
                pruned.append(TrialState(job.trial, self._folder.trial(job.trial.id), Result("pruned")))
            elif is_decided(job.trial):
                jobs.append(job)
        self._folder.drop(state.trial.id for state in pruned)
        return replace(
            work,
            manifest=replace(work.manifest, selection=selection),
            jobs=sorted(jobs, key=lambda job: self._turn(job.trial)),
            kept=[state for state in work.kept if is_decided(state.trial)] + pruned,
            prepare=work.prepare if jobs else None,
            turn=self._turn,
        )


def _without_blind_proposals(work: Work, folder: RunFolder) -> Work:
    """Takes TPE back to its first draws if every config has failed, as from a typo: it had nothing to learn from."""
    manifest, selection = work.manifest, work.manifest.selection
    if not (selection.search and selection.is_tpe):
        return work
    states = map(with_last_done_result, read_states(folder, manifest, as_writer=True, only=work.to_run))
    done, failed = {state.trial.config.id for state in work.kept}, set()
    for state in states:
        if state.status == "done":
            done.add(state.trial.config.id)
        elif state.status in FAILED:
            failed.add(state.trial.config.id)
    if not failed or not done <= failed:
        return work
    count = first_at_random(selection.search.n)
    proposals = {race: configs[:count] for race, configs in selection.proposals.items()}
    first = {config for configs in proposals.values() for config in configs}
    configs = [config for config in manifest.configs if config.id in first or not config.requested]
    # The others keep the results that they have, as any config that a call no longer asks for.
    configs += [replace(one, requested=False) for one in manifest.configs if one.id in done and one not in configs]
    manifest = replace(manifest, configs=configs, selection=replace(selection, proposals=proposals))
    wanted = {trial.id for trial in manifest.trials() if trial.config.requested}
    return replace(
        work,
        manifest=manifest,
        jobs=[job for job in work.jobs if job.trial.id in wanted],
        kept=[state for state in work.kept if state.trial.id in wanted],
    )


def _replacements_of_done_trials(work: Work, folder: RunFolder) -> set[str]:
    tried_before = [job.trial for job in work.jobs if job.attempt > 1]
    states = read_states(folder, work.manifest, as_writer=True, only=tried_before)
    return {state.trial.id for state in states if state.status == "done"}


def _start_time(attempt: AttemptFolder | None) -> float:
    spec = attempt.spec_if_sound() if attempt else None
    return spec.started if spec else 0.0


class CurveReader:
    """Follows the objective in one attempt's reports, or in a command's output."""

    def __init__(self, attempt: AttemptFolder, manifest: Manifest) -> None:
        self.attempt = attempt
        self._objective, self._sign = manifest.selection.objective or "", manifest.selection.sign
        self._reads_output = self._objective in manifest.task.patterns
        spec = attempt.spec_if_sound()
        # Pruning predicts a training's length from its config, and a smaller batch may take many times the steps.
        self._is_comparable = not (spec and spec.overrides)
        self._curve, self._offset = Curve(), 0
        for report in inherited_reports(attempt):
            self._add(report)

    def curve(self) -> Curve | None:
        """Returns the curve so far, or `None` if its steps do not count as those of other trials do."""
        read = self.attempt.matches_from if self._reads_output else self.attempt.reports_from
        for report, offset in read(self._offset):
            if self._reads_output and report.step == 0 and self._objective in report.metrics:
                self._is_comparable &= self._begins_anew(report.metrics[self._objective])
            self._add(report)
            self._offset = offset
        return self._curve if self._is_comparable else None

    def _add(self, report: Report) -> None:
        value = report.metrics.get(self._objective)
        if value is not None:
            self._curve.add(report.step, self._sign * value)

    def _begins_anew(self, first_value: float) -> bool:
        """Says whether a command trains from its start, by comparing its first value with the earlier attempt's.

        The step cannot tell, since matches count from 0 also in a command that goes on from a checkpoint.
        """
        for number in range(training_number(self.attempt), self.attempt.number):
            for match, _ in self.attempt.trial.attempt(number).matches_from(0):
                if self._objective in match.metrics:
                    return match.metrics[self._objective] == first_value
        return True
