"""What a call may keep of an existing run, and what it has to run."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from foldrunner.capture import sources
from foldrunner.data.cases import CASE_DIGEST_LENGTH, Cases
from foldrunner.errors import ArgumentError, FolderError, listing, suggest
from foldrunner.options.run_options import Policy
from foldrunner.options.spelling import spell
from foldrunner.options.units import plural
from foldrunner.plan.command import PATTERNS_LABEL
from foldrunner.scheduler.recovery import Job
from foldrunner.session.rereading import refuse_vain_correction, reread
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import FAILED, PREPARE, Code, Config, DataInfo, Manifest, SplitInfo, changed_parts
from foldrunner.store.states import TrialState, read_states
from foldrunner.worker.subsets import take


@dataclass(frozen=True)
class Call:
    """What is asked for now. `adds_to_batch`: the folder's other configs were dealt with earlier in this call."""

    manifest: Manifest
    code: Code
    prepare_code: Code
    adds_to_batch: bool = False


@dataclass(frozen=True)
class Work:
    manifest: Manifest
    code: Code
    prepare_code: Code
    jobs: list[Job]
    kept: list[TrialState]  # asked for, but not to be run
    prepare: Job | None = None  # to be done before any job
    note: str | None = None  # on what happens to earlier trials unasked
    reread: list[TrialState] = field(default_factory=list)  # with new results, which are yet to be stored


def refuse_other_identity(folder: RunFolder, old: Manifest, new: Manifest, cases: Cases | None) -> None:
    differences = []
    if old.seed != new.seed:
        differences.append(f"seed: was {old.seed}, is {new.seed}")
    if (old.data and old.data.digest) != (new.data and new.data.digest):
        differences.append(f"data: {_data_difference(old.data, new.data, cases)}")
    if not differences and old.splits != new.splits:
        differences.append(f"splits: {_split_difference(old.splits, new.splits)}")
    if differences:
        raise FolderError(
            f"{folder.path} holds a run that this call cannot add to.\n  " + "\n  ".join(differences) + "\n"
            f"Pass another folder as {spell('out')}, or restore what changed."
        )


def _data_difference(old: DataInfo | None, new: DataInfo | None, cases: Cases | None) -> str:
    if old is None or new is None or cases is None:
        return f"was {plural(old.count, 'case') if old else 'none'}, is {plural(new.count, 'case') if new else 'none'}"
    counts = f"was {plural(old.count, 'case')}, is {new.count:,}" if old.count != new.count else ""
    before, after = (
        [info.case_digests[at : at + CASE_DIGEST_LENGTH] for at in range(0, len(info.case_digests), CASE_DIGEST_LENGTH)]
        for info in (old, new)
    )
    differing = [index for index, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]]
    if not differing:
        return counts or "as many cases, but other content, container or transforms"
    if sorted(before) == sorted(after):
        return "the same cases in another order (sort what glob() or listdir() gives)"
    case = take(cases.data, differing[:1])
    shown = case.to_dict("records")[0] if hasattr(case, "columns") else reprlib.repr(next(iter(case)))
    first = f"case {differing[0]} is the first that differs, and is now {str(shown)[:200]}"
    return f"{counts}; {first}" if counts else first


def _split_difference(old: Sequence[SplitInfo], new: Sequence[SplitInfo]) -> str:
    def shape(splits: Sequence[SplitInfo]) -> str:
        return f"{plural(splits[-1].repeat + 1, 'repeat')} of {plural(splits[-1].fold + 1, 'fold')}"

    if shape(old) != shape(new):
        return f"was {shape(old)}, is {shape(new)}"
    first = next(after for before, after in zip(old, new, strict=True) if before != after)
    return (
        f"fold {first.fold} of repeat {first.repeat} has other cases "
        "(check cv, groups and stratify; a splitter that shuffles needs a fixed random_state)"
    )


def find_work(folder: RunFolder, old: Manifest | None, call: Call, policy: Policy) -> Work:
    """Writes nothing, so a refusal leaves the folder as it was."""
    asked = {trial.id for trial in call.manifest.trials()}
    if isinstance(policy.rerun, frozenset) and not call.adds_to_batch:
        # A sweep may ask for the folder's other trials in a later batch.
        known = asked | {trial.id for trial in (old.trials() if old else ()) if trial.input_digest}
        for unknown in sorted(policy.rerun - known):
            raise ArgumentError(
                f"{spell('rerun')} names {unknown!r}, which is no trial of this run. {suggest(unknown, known)}"
            )
    manifest = replace(call.manifest, configs=_merged_configs(old.configs if old else [], call))
    examined = [trial for trial in manifest.trials() if trial.id in asked] if call.adds_to_batch else None
    states = read_states(folder, manifest, as_writer=True, only=examined)
    if not call.adds_to_batch:
        with_results = {state.trial.config.id for state in states if state.status == "done"}
        manifest = replace(manifest, configs=[c for c in manifest.configs if c.requested or c.id in with_results])

    names = {state.result.code for state in states if state.latest}
    earlier = [old.code] if old and call.adds_to_batch else []
    current = _with_imported(folder, call.code, [*earlier, *names])
    changes = {name: changed_parts(folder.code(name), current) for name in names}

    in_tables = [state for state in states if state.trial.id in asked or state.status == "done"]
    tried = reread(in_tables, changes, manifest.task.patterns, policy)
    if old and old.task.patterns != manifest.task.patterns and policy.rerun == "failed":
        refuse_vain_correction(tried)
    read = {state.trial.id: state for _, state in tried if state.status == "done"}

    jobs, kept, stale, replaced = [], [], [], []
    for state in states:
        if state.trial.id in read:
            kept += [read[state.trial.id]] * (state.trial.id in asked)
            continue
        done = state.status == "done"
        changed = (
            [*changes.get(state.result.code, ()), *["its composed config"] * state.input_changed]
            if state.latest
            else []
        )
        if state.trial.id in asked and (
            _is_wanted(state, policy) or (done and changed and policy.on_change == "rerun")
        ):
            jobs.append(_next_job(state, bool(set(changed) - {PATTERNS_LABEL}), policy))
            replaced += [changed] * bool(done and changed)
            continue
        kept += [state] * (state.trial.id in asked)
        stale += [changed] * bool(done and changed)
    if stale and policy.on_change == "refuse":
        raise FolderError(
            f"{_of_other_code(stale, folder)}\n"
            f"Pass {spell('on_change', 'rerun')} to train them again, {spell('on_change', 'keep')} to keep them "
            f"marked as mixed, or another folder as {spell('out')}."
        )
    prepare = _prepare_job(folder, manifest, call, policy) if jobs and manifest.prepare else None
    notes = [f"The new patterns were read from the logs of {plural(len(read), 'finished trial')}."] * bool(read)
    notes += [f"{_of_other_code(replaced, folder)} They run again."] if replaced else []
    return Work(manifest, current, call.prepare_code, jobs, kept, prepare, " ".join(notes) or None, list(read.values()))


def _of_other_code(changes: list[list[str]], folder: RunFolder) -> str:
    changed = listing(sorted(set().union(*changes)))
    return f"{plural(len(changes), 'done trial')} in {folder.path} came from other code. Changed: {changed}."


def _is_wanted(state: TrialState, policy: Policy) -> bool:
    if state.status != "done" and state.status not in FAILED:
        return True
    return policy.forces(state.trial.id) or (policy.rerun == "failed" and state.status in FAILED)


def _merged_configs(earlier: list[Config], call: Call) -> list[Config]:
    """In the order of their first appearance."""
    configs = {config.id: config if call.adds_to_batch else replace(config, requested=False) for config in earlier}
    for config in call.manifest.configs:
        inputs = config.inputs
        if inputs and config.id in configs:
            # A fold of an earlier call joins this call's mean only if it had the same input.
            inputs = {
                split: digest
                for split, digest in (configs[config.id].inputs or {}).items()
                if call.adds_to_batch or digest in inputs.values()
            } | inputs
        configs[config.id] = replace(config, inputs=inputs)
    return list(configs.values())


def _with_imported(folder: RunFolder, code: Code, names: Iterable[str | None]) -> Code:
    """Modules that attempts imported by a computed name are known only from their records."""
    imported = {label: part for name in names for label, part in folder.code(name).items() if part.path}
    return sources.refreshed(imported) | code


def _prepare_job(folder: RunFolder, manifest: Manifest, call: Call, policy: Policy) -> Job | None:
    (state,) = read_states(folder, manifest, as_writer=True, only=[PREPARE])
    is_forced = policy.rerun == "all" and not call.adds_to_batch
    if state.status == "done" and state.folder.shared_file.exists() and not is_forced:
        ran = state.result.code
        if not changed_parts(folder.code(ran), _with_imported(folder, call.prepare_code, [ran])):
            return None
    return Job(PREPARE, state.attempts + 1)


def _next_job(state: TrialState, changed: bool, policy: Policy) -> Job:
    """Builds on the files of an earlier attempt only where they fit the code and parameters to come."""
    result, job = state.result, Job(state.trial, state.attempts + 1)
    back_to_first_rung = bool(result.overrides) and state.status in FAILED
    tainted = result.sequel == "more room" and result.allocator_ooms > 0
    if (
        state.status == "done"
        or state.input_changed
        or back_to_first_rung
        or tainted
        or (changed and policy.on_change != "keep")
    ):
        return replace(job, start_empty=True)
    return replace(
        job, inherits=result.code if changed else None, overrides=result.overrides, diagnosis=result.diagnosis
    )
