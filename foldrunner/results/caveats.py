"""Words the warnings that go with a run's tables: a mean does not show what it left out, or what went wrong in it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from foldrunner.core.options.checks import spell
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.records import FAILED
from foldrunner.core.store.states import TrialState
from foldrunner.errors import listing
from foldrunner.results.files_used import shared_caches
from foldrunner.results.view import RunView


def _lines(items: Sequence[str]) -> str:
    return "\n  " + printable(listing(items, separator="\n  "))


def unfinished(states: Sequence[TrialState]) -> str:
    """Lists the trials that are neither done nor pruned, failures first, each with its cause."""
    states = [state.replacement or state for state in states]
    missing = [state for state in states if state.status not in ("done", "pruned")]
    missing.sort(key=lambda state: state.status not in FAILED)
    lines = []
    for state in missing:
        cause = (state.result.error or "").partition("\n")[0][:200]
        line = f"{state.trial.describe()}: {state.status}"
        lines.append(f"{line}: {cause}" if cause else line)
    text = f"{len(missing):,} of {len(states):,} trials are not done:{_lines(lines)}"
    if any(state.result.patterns and (state.result.error or "").startswith("the pattern") for state in missing):
        text += (
            f"\nCorrect a wrong pattern and pass this folder as {spell('out')}: logs are read again without training."
        )
    return text


def uncovered(gaps: Sequence[str]) -> str:
    return f"The predictions do not cover every case exactly once:{_lines(gaps)}"


def _metrics_not_finite(states: Sequence[TrialState]) -> Iterator[str]:
    for state in states:
        for name, value in state.result.metrics.items():
            if not math.isfinite(value):
                yield f"{state.trial.describe()}: {name} is {value}"


def _metrics_lacking(view: RunView) -> Iterator[str]:
    for states in view.done.values():
        names = dict.fromkeys(name for state in states for name in state.result.metrics)
        for name in names:
            for state in states:
                if name not in state.result.metrics:
                    yield f"{state.trial.describe()}: no {name}"


def _test_score_caveats(view: RunView) -> Iterator[str]:
    """Warns if the test cases have been scored before, which may have guided this refit."""
    refit = view.refit
    if not (refit and refit.status == "done" and refit.trial.split.val_size):
        return
    refits = view.folder.refits_sharing_test_cases(refit.trial.split)
    results = [attempt.result() for trial in refits for attempt in trial.attempts()]
    count = sum(result is not None and result.status == "done" for result in results)
    if count > 1:
        yield (
            f"{count} refits were scored on these test cases, or on some of them. If a score led to the next, this "
            "one is optimistic."
        )


def of_shared_caches(view: RunView) -> Iterator[str]:
    lines = [f"{view.names[one.reader]} read {one.name}, from {view.names[one.writer]}" for one in shared_caches(view)]
    if lines:
        yield (
            "Some configs have another's score on every split, and read files that the other wrote. If that is a "
            f"cache of something that their parameters change, give each a cache of its own:{_lines(lines)}"
        )


def caveats(view: RunView, *, of_unfinished: bool = True) -> Iterator[str]:
    """Yields every warning about the run. `of_unfinished=False` is for callers that list such trials themselves."""
    replacing = {state.replacement.trial.id for state in view.results if state.replacement}
    missing = [state for state in view.requested if state.status not in ("done", "pruned")]
    in_means = [state for state in missing if not (replacing and state.trial.split.stage == "inner")]
    if of_unfinished and any(state.trial.id not in replacing for state in in_means):
        yield f"Means leave out trials. {unfinished(view.requested)}"
    elif of_unfinished and (missing or any(state.replacement for state in view.requested)):
        yield f"Earlier results stand until their reruns are done. {unfinished(view.requested)}"
    elif of_unfinished and view.lacks_proposals:
        yield "The search has configs left to propose, so the best may be yet to come."
    if view.problem:
        yield view.problem
    yield from _test_score_caveats(view)
    yield from of_shared_caches(view)
    done = [state for state in view.states if state.status == "done"]
    not_finite = list(_metrics_not_finite([state for state in done if state.trial.split.needs_metrics]))
    if not_finite:
        yield f"Some metrics are NaN or infinite, and so are their configs' means:{_lines(not_finite)}"
    lacking = list(_metrics_lacking(view))
    if lacking:
        yield f"Some done trials lack a metric that others of their config have:{_lines(lacking)}"
    needs_metrics = not view.manifest.task.is_isolated_call and any(state.trial.split.needs_metrics for state in done)
    if needs_metrics and not any(state.result.metrics for state in done):
        yield "No trial gave a metric. Return them from the task or report them; for a command, give patterns."
    warned = [f"{state.trial.describe()}: {text}" for state in done for text in state.result.warnings]
    if warned:
        yield f"Some done trials come with a warning:{_lines(warned)}"
    changed = [f"{state.trial.describe()}: {state.result.overrides}" for state in done if state.result.overrides]
    if changed:
        yield f"Some trials ran out of memory and finished with other parameters:{_lines(changed)}"
    other_inputs = [view.manifest.other_inputs.get(state.result.inputs or "", ()) for state in done]
    if any(other_inputs):
        labels = list(dict.fromkeys(label for one in other_inputs for label in one))
        advice = f"pass {spell('on_change', 'rerun')}"
        if any(one and not state.trial.config.requested for state, one in zip(done, other_inputs, strict=True)):
            advice += " in a call that includes their configs"
        yield (
            f"The inputs of {sum(map(bool, other_inputs)):,} of {len(done):,} done trials have changed since they "
            f"ran. To train those again, {advice}. Changed:{_lines(labels)}"
        )
    mixed = [f"{view.labels.name(config)} ({config.id})" for config in view.configs if config.id in view.mixed]
    if mixed:
        yield printable(
            f"These configs are mixed, from differing code, inputs or parameters: {listing(mixed, separator='; ')}."
        )
