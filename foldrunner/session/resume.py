"""What a call may keep of an existing run, and what it has to run. Writes nothing, so a refusal costs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from foldrunner.commands.rereading import refuse_vain_correction, reread
from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Policy, names_of_trial
from foldrunner.core.options.units import plural
from foldrunner.core.run.executor import Work
from foldrunner.core.scheduler.recovery import Job, next_overrides
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.old_formats import NOT_COMPARED
from foldrunner.core.store.records import (
    FAILED,
    FORMAT,
    PATTERNS_LABEL,
    PREPARE,
    Code,
    Config,
    Manifest,
    TrialRef,
    changed_parts,
)
from foldrunner.core.store.states import TrialState, earlier_states, read_states
from foldrunner.errors import ArgumentError, FolderError, listing, suggest
from foldrunner.session.this_call import ThisCall
from foldrunner.shipping.measure import VALUE

Changes = dict[str | None, list[str]]  # by the name of the code that an attempt ran: the parts that differ now
Changed = dict[str, list[str]]  # the same by the name of its record of inputs
_OTHER_TESTS = (
    "prepare runs again for the other test cases. Done trials had its earlier value, which matters if it fits anything."
)


@dataclass
class _Sorted:
    """The examined trials, by what becomes of them. `stale` and `replaced` hold what changed, for each done trial."""

    jobs: list[Job] = field(default_factory=list)
    kept: list[TrialState] = field(default_factory=list)
    stale: list[list[str]] = field(default_factory=list)
    replaced: list[list[str]] = field(default_factory=list)
    stale_checkpoints: list[list[str]] = field(default_factory=list)  # the same for each trial with a checkpoint
    set_aside: list[list[str]] = field(default_factory=list)  # the same for each unfinished one that loses its files
    current_attempts: list[tuple[TrialState, int]] = field(default_factory=list)


class WorkFinder:
    """Compares what is asked for, `new` with its code, with the folder and its manifest `old`."""

    def __init__(
        self,
        folder: RunFolder,
        old: Manifest | None,
        new: Manifest,
        code: Code,
        prepare_code: Code,
        policy: Policy,
        call: ThisCall,
    ) -> None:
        self._call = call
        self._under_way = False  # earlier batches of the call have started trials
        self._changes: Changes = {}
        self._other_inputs: dict[str, list[str]] = {}
        self._folder, self._old, self._new = folder, old, new
        self._code, self._prepare_code, self._policy = code, prepare_code, policy
        self._old_configs = old.configs if old else []
        self._asked = {trial.id for trial in new.trials() if not new.is_left_for_later(trial)}

    def to_begin_a_call(self) -> Work:
        """Examines the whole folder, whose other configs stay in the tables if they have results."""
        self._refuse_unknown_reruns()
        is_old_format = self._old is not None and self._old.format < FORMAT
        if self._old and is_old_format:
            self._call.translate_old_records(self._old, self._new, self._code, self._prepare_code)
        inputs = {config.id: config.inputs for config in self._new.configs}
        earlier = [_as_of_an_earlier_call(config, inputs.get(config.id)) for config in self._old_configs]
        manifest = replace(self._new, configs=_merged(earlier, self._new.configs))
        states = self._states(manifest)
        with_results = {state.trial.config.id for state in states if _has_a_result(state)}
        configs = [config for config in manifest.configs if config.requested or config.id in with_results]
        work = self._work(replace(manifest, configs=configs), states, [], renews_prepare=self._policy.rerun == "all")
        notes = [work.note]
        if is_old_format and work.kept and manifest.task.kind != "command":
            notes.append(NOT_COMPARED)
        if uncompared := self._call.uncompared(state.result.inputs for state in work.kept):
            notes.append(f"Not compared, as each import makes them anew: {listing(sorted(uncompared))}.")
        if self._call.sent and work.jobs:
            notes.append(f"Trials get these from the caller: {listing(self._call.sent)}.")
        return replace(work, note=" ".join(filter(None, notes)) or None)

    def to_extend_a_call(self, call_has_jobs: bool, only: Sequence[TrialRef] | None = None) -> Work:
        """Examines the new trials alone, or `only` these of them, as the call has dealt with the others."""
        if only is not None:
            self._asked.intersection_update(trial.id for trial in only)
        self._under_way = call_has_jobs
        manifest = replace(self._new, configs=_merged(self._old_configs, self._new.configs))
        asked = [trial for trial in manifest.trials() if trial.id in self._asked]
        states = self._states(manifest, asked)
        return self._work(manifest, states, [self._old.code] if self._old else [], renews_prepare=False)

    def _states(self, manifest: Manifest, only: Sequence[TrialRef] | None = None) -> list[TrialState]:
        states = read_states(self._folder, manifest, as_writer=True, only=only, last_attempts=True)
        for index, state in enumerate(states):
            # The parent of such an attempt was killed. What it used is still in its journal.
            is_open = not state.result.inputs and state.status not in ("running", "pending")
            settled = self._call.settle(state.latest) if state.latest and is_open else None
            if settled and settled.inputs:
                known = replace(state.result, code=settled.code, inputs=settled.inputs)
                states[index] = replace(state, result=settled if state.status == "done" else known)
        return states

    def _work(self, manifest: Manifest, states: list[TrialState], codes: list[str], renews_prepare: bool) -> Work:
        results = [one.result for state in states if state.latest for one in (state, *earlier_states(state))]
        codes_that_ran = {result.code for result in results}
        current = self._with_observed(self._code, [*codes, *codes_that_ran])
        self._changes = {name: changed_parts(self._folder.code(name), current) for name in codes_that_ran}
        self._other_inputs = self._call.changed_inputs(result.inputs for result in results)
        will_run = any(state.trial.id in self._asked and _is_wanted(state, self._policy) for state in states)
        records = {result.inputs for result in results}
        for name, labels in self._call.changed_libraries(records, manifest.task, will_run=will_run).items():
            self._other_inputs[name] = [*self._other_inputs.get(name, ()), *labels]
        reread_states = self._reread_logs(states, self._changes)
        trials = self._sort(states, reread_states)
        self._refuse_stale(trials.stale, trials.stale_checkpoints)
        prepare = self._prepare_job(manifest, renews_prepare) if trials.jobs and manifest.prepare else None
        note = self._note(len(reread_states), trials.replaced)
        if prepare and prepare.attempt > 1 and trials.kept and self._has_other_tests():
            note = f"{note or ''} {_OTHER_TESTS}".strip()
        known = self._old.other_inputs if self._old and codes else {}  # from the earlier batches of this call
        return Work(
            replace(manifest, other_inputs=known | self._other_inputs),
            current,
            self._prepare_code,
            trials.jobs,
            trials.kept,
            prepare,
            note,
            list(reread_states.values()),
            trials.current_attempts,
            _notice_of(trials.set_aside),
        )

    def _with_observed(self, code: Code, names: Iterable[str | None]) -> Code:
        return self._call.with_observed(code, map(self._folder.code, names))

    def _refuse_unknown_reruns(self) -> None:
        if not isinstance(self._policy.rerun, frozenset):
            return
        known = set(self._asked)
        if self._old:  # a sweep may ask for the folder's other trials in a later batch
            known.update(trial.id for trial in self._old.trials() if trial.input_digest)
        known = {name for trial_id in known for name in names_of_trial(trial_id)}
        unknown = min(self._policy.rerun - known, default=None)
        if any(unknown in names_of_trial(trial.id) for trial in self._new.trials()):
            raise ArgumentError(f"{spell('rerun')} names {unknown!r}, which {spell('only_folds')} leaves out.")
        if unknown is not None:
            raise ArgumentError(
                f"{spell('rerun')} names {unknown!r}, which is no trial of this run. {suggest(unknown, known)}"
            )

    def _reread_logs(self, states: Sequence[TrialState], changes: Changes) -> dict[str, TrialState]:
        """The trials that new patterns make done without training, by id."""
        patterns = self._new.task.patterns
        in_tables = [state for state in states if state.trial.id in self._asked or state.status == "done"]
        tried = reread(in_tables, changes, patterns, self._policy)
        if self._old and self._old.task.patterns != patterns and self._policy.rerun == "failed":
            refuse_vain_correction(tried)
        return {state.trial.id: state for _, state in tried if state.status == "done"}

    def _sort(self, states: Sequence[TrialState], reread_states: dict[str, TrialState]) -> _Sorted:
        trials = _Sorted()
        for last in states:
            is_asked = last.trial.id in self._asked
            state = last if last.trial.id in reread_states else self._best_fitting(last)
            if last.attempts > 1:
                trials.current_attempts.append((last, state.attempts if state.status == "done" else last.attempts))
            if state.trial.id in reread_states:
                if is_asked:
                    trials.kept.append(reread_states[state.trial.id])
                continue
            changed = self._what_changed(state)
            is_outdated = state.status == "done" and bool(changed)
            if is_asked and (_is_wanted(state, self._policy) or (is_outdated and self._policy.on_change == "rerun")):
                ladder = self._new.options.get("on_oom", ())
                job = _next_job(state, bool(set(changed) - {PATTERNS_LABEL}), self._policy, ladder)
                if state is not last:
                    restores = None if job.start_empty else state.attempts
                    job = replace(job, attempt=last.attempts + 1, start_empty=True, restores=restores)
                trials.jobs.append(job)
                if is_outdated:
                    trials.replaced.append(changed)
                elif changed and job.start_empty and state.folder.has_files:
                    trials.set_aside.append(changed)
                    if self._loses_its_checkpoint(state):
                        trials.stale_checkpoints.append(changed)
                continue
            if is_asked:
                trials.kept.append(state)
            if is_outdated:
                trials.stale.append(changed)
        return trials

    def _loses_its_checkpoint(self, state: TrialState) -> bool:
        """Tells whether an unfinished trial would go on from a checkpoint, were it not for what has changed."""
        if state.input_changed or self._policy.forces(state.trial.id) or not state.folder.checkpoint.exists():
            return False
        return not _next_job(state, False, self._policy, self._new.options.get("on_oom", ())).start_empty

    def _what_changed(self, state: TrialState) -> list[str]:
        if state.latest is None:
            return []
        changed = list(self._changes.get(state.result.code, ()))
        if state.input_changed:
            changed.append("its composed config")
        return sorted({*changed, *self._other_inputs.get(state.result.inputs or "", ())})

    def _best_fitting(self, last: TrialState) -> TrialState:
        """Once an edit is undone, the result or the files that it had displaced count again."""

        def fits(state: TrialState) -> bool:
            return not self._what_changed(state)

        if fits(last) or last.status == "running" or self._policy.forces(last.trial.id):
            return last
        fitting = list(filter(fits, earlier_states(last)))
        done = [state for state in fitting if state.status == "done"]
        starts_afresh = self._what_changed(last) and (last.status != "done" or self._policy.on_change == "rerun")
        begun = [state for state in fitting if starts_afresh and state.folder.has_files]
        current = last.latest.current_attempt() if last.latest else None  # an undone edit has put it in force
        in_force = [one for one in earlier_states(last) if current and one.attempts == current.number]
        return next(iter(done + begun + in_force), last)

    def _refuse_stale(self, done: list[list[str]], with_checkpoints: list[list[str]]) -> None:
        if self._policy.on_change != "refuse" or not (done or with_checkpoints):
            return
        lines = [self._of_outdated(done)] if done else []
        if with_checkpoints:
            lines.append(self._of_outdated(with_checkpoints, "checkpoint"))
        raise FolderError(
            "\n".join(lines) + "\n"
            f"Pass {spell('on_change', 'rerun')} to train them again, {spell('on_change', 'keep')} to keep them "
            f"marked as mixed, or another folder as {spell('out')}."
        )

    def _prepare_job(self, manifest: Manifest, is_forced: bool) -> Job | None:
        (state,) = self._states(manifest, [PREPARE])
        spec = state.latest.spec_if_sound() if state.latest else None
        if spec and any(one and one.selection.data_with_test for one in (self._old, manifest)):
            is_forced = is_forced or spec.data_payload != manifest.data_payload_for(PREPARE)  # other test cases
        if state.status == "done" and state.folder.shared_file.exists() and not is_forced:
            ran, inputs = state.result.code, state.result.inputs
            is_outdated = changed_parts(self._folder.code(ran), self._with_observed(self._prepare_code, [ran]))
            # Its value may hold paths, so a move outdates it too. Trials of this call may be using it by now.
            if not self._under_way and (self._call.changed_inputs([inputs]) or self._call.has_moved(inputs)):
                return Job(PREPARE, state.attempts + 1)
            if not is_outdated:
                return None
        return Job(PREPARE, state.attempts + 1)

    def _has_other_tests(self) -> bool:
        return self._old is not None and self._old.selection.data_with_test != self._new.selection.data_with_test

    def _note(self, reread_count: int, replaced: list[list[str]]) -> str | None:
        notes = []
        if reread_count:
            notes.append(f"The new patterns were read from the logs of {plural(reread_count, 'finished trial')}.")
        if replaced:
            notes.append(f"{self._of_outdated(replaced)} They run again.")
        return " ".join(notes) or None

    def _of_outdated(self, changes: list[list[str]], noun: str = "done trial") -> str:
        changed = set().union(*changes)
        of_code = {label for label in changed & set().union(*self._changes.values()) if not label.startswith(VALUE)}
        if changed == of_code:
            kind = "code"
        elif of_code:
            kind = "code and inputs"
        else:
            kind = "inputs"
        return (
            f"{plural(len(changes), noun)} in {self._folder.path} came from other {kind}. "
            f"Changed: {listing(sorted(changed))}."
        )


def _has_a_result(state: TrialState) -> bool:
    return any(one.status == "done" for one in (state, *earlier_states(state)))


def _notice_of(set_aside: list[list[str]]) -> str | None:
    if not set_aside:
        return None
    return (
        f"Starting afresh: {plural(len(set_aside), 'unfinished trial')}, since this changed: "
        f"{listing(sorted(set().union(*set_aside)))}. Checkpoints and other files are set aside in the earlier "
        f"attempt's folder, and come back if the change is undone. To go on from them: {spell('on_change', 'keep')}"
    )


def _is_wanted(state: TrialState, policy: Policy) -> bool:
    if state.status != "done" and state.status not in FAILED:
        return True
    return policy.forces(state.trial.id) or (policy.rerun == "failed" and state.status in FAILED)


def _as_of_an_earlier_call(config: Config, inputs_now: dict[str, str] | None) -> Config:
    """A fold of an earlier call joins this call's mean only if it had the same input."""
    config = replace(config, requested=False)
    if not (config.inputs and inputs_now):
        return config
    same = {split: digest for split, digest in config.inputs.items() if digest in inputs_now.values()}
    return replace(config, inputs=same)


def _merged(earlier: Sequence[Config], asked: Sequence[Config]) -> list[Config]:
    """In the order of their first appearance."""
    configs = {config.id: config for config in earlier}
    for config in asked:
        if config.inputs and config.id in configs:
            config = replace(config, inputs=(configs[config.id].inputs or {}) | config.inputs)
        configs[config.id] = config
    return list(configs.values())


def _next_job(state: TrialState, changed: bool, policy: Policy, ladder: Sequence[dict[str, Any]]) -> Job:
    """Builds on the files of an earlier attempt only where they fit the code and parameters to come."""
    result, job = state.result, Job(state.trial, state.attempts + 1)
    back_to_first_rung = bool(result.overrides) and state.status in FAILED
    tainted = result.retry_reason == "more room" and result.allocator_ooms > 0
    if (
        state.status == "done"
        or state.input_changed
        or back_to_first_rung
        or tainted
        or (changed and policy.on_change != "keep")
    ):
        return replace(job, start_empty=True)
    job = replace(job, overrides=result.overrides, diagnosis=result.diagnosis)
    if result.retry_reason == "on_oom" and (overrides := next_overrides(job, ladder)):  # stopped between two rungs
        return replace(job, start_empty=True, overrides=overrides)
    return job
