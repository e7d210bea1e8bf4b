"""Reads a command's logs again when only its patterns have changed, so that nothing is trained again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from foldrunner.commands.metrics import CommandCurves, command_result
from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Policy
from foldrunner.core.options.units import plural
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import PATTERNS_LABEL, Code
from foldrunner.core.store.states import TrialState
from foldrunner.errors import ArgumentError


def reread(
    states: Sequence[TrialState], changes: Mapping[str | None, list[str]], patterns: Mapping[str, str], policy: Policy
) -> list[tuple[TrialState, TrialState]]:
    """Pairs each trial that differs only in its patterns with its state under the new patterns. Writes nothing."""
    finished = [state for state in states if _may_be_reread(state, patterns, policy)]
    return [
        (state, _under_patterns(state, patterns))
        for state in finished
        if changes[state.result.code] == [PATTERNS_LABEL]
    ]


def refuse_vain_correction(tried: Sequence[tuple[TrialState, TrialState]]) -> None:
    """Refuses patterns that fit no finished trial's log, since they would most likely fail again after training."""
    if tried and not any(state.status == "done" for pair in tried for state in pair):
        first = tried[0][1]
        assert first.latest
        raise ArgumentError(
            f"The new patterns cannot read the {plural(len(tried), 'trial')} that ran to the end either. "
            f"In {first.latest.log}, {first.result.error}\n"
            f"Correct them, or pass {spell('rerun', 'all')} to train again regardless."
        )


def store_reread(folder: RunFolder, states: Sequence[TrialState], code: Code) -> None:
    """Stores the results and curves that the new patterns give."""
    for state in states:
        assert state.latest
        ran = folder.code(state.result.code) | {PATTERNS_LABEL: code[PATTERNS_LABEL]}
        state.latest.forget_matches()
        CommandCurves(state.latest, state.result.patterns or {}).finish()
        state.latest.write_result(replace(state.result, code=folder.write_code(ran)))


def _may_be_reread(state: TrialState, patterns: Mapping[str, str], policy: Policy) -> bool:
    result = state.result
    if result.patterns is None or policy.forces(state.trial.id) or not (state.latest and state.latest.log.exists()):
        return False
    if state.status == "done":
        loses_a_metric = bool(result.patterns.keys() - patterns.keys())
        return policy.on_change == "rerun" or (policy.on_change == "refuse" and not loses_a_metric)
    # One that was refused memory may have chosen a smaller batch, which the scheduler weighs only in a done attempt.
    return state.status == "error" and not result.allocator_ooms


def _under_patterns(state: TrialState, patterns: Mapping[str, str]) -> TrialState:
    """Returns the trial's state as the new patterns read its log."""
    assert state.latest
    old, new = state.result, command_result(state.latest, patterns)
    # These came from files that may be gone by now.
    others = {name: value for name, value in old.metrics.items() if name not in (old.patterns or ())}
    result = replace(old, status=new.status, error=new.error, warnings=new.warnings, patterns=new.patterns)
    return replace(state, result=replace(result, metrics=others | new.metrics))
