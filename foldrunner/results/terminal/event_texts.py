"""What is said of a run as it goes, in the same words wherever its trials run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from foldrunner.core.options.units import format_duration, format_metrics, plural
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.records import OUT_OF_MEMORY, Manifest, Result, TrialRef
from foldrunner.results.terminal.stream import Stream

_TAIL_LINES = 15


def grid_text(trials: Collection[TrialRef]) -> str:
    configs, splits = len({trial.config.id for trial in trials}), len({trial.split.name for trial in trials})
    grid = f"{plural(configs, 'config')} x {plural(splits, 'split')} = " if configs * splits == len(trials) else ""
    return grid + plural(len(trials), "trial")


def later_text(manifest: Manifest) -> str | None:
    """The trials that results have yet to decide."""
    selection, later = manifest.selection, []
    if selection.search and not selection.is_search_over:
        later.append(f"further configs, up to {selection.search.n:,}")
    undecided = [split for split in manifest.splits_of_winners() if selection.race_for(split) not in selection.chosen]
    if manifest.only_folds is not None:  # the refit's fold is never among them
        undecided = [split for split in undecided if split.fold in manifest.only_folds]
    if outer := sum(split.stage == "outer" for split in undecided):
        later.append(plural(outer, "outer trial"))
    if selection.refit in undecided:
        later.append("the refit")
    return f"To follow: {'; '.join(later)}." if later else None


def tally_text(counts: Counter[str], total: int) -> str:
    others = [f", {count:,} {status}" for status, count in counts.items() if status != "done"]
    return f"{counts['done']:,} of {total:,} done{''.join(others)}"


def done_text(trial: TrialRef, result: Result) -> str:
    took = format_duration(result.seconds or 0)
    return f"done {trial.describe()} in {took} {format_metrics(result.metrics, 4)}".rstrip()


class Failures:
    """A mistake in the task fails every trial alike, so a log's end is not shown twice in a row."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._last_tail: list[str] = []

    def tell(self, trial: TrialRef, result: Result, attempt: AttemptFolder | None) -> None:
        number = f", attempt {attempt.number}" if attempt else ""
        self._stream.say(f"{result.status} {trial.describe()}{number}: {result.error}", "red")
        if result.diagnosis and (result.status in OUT_OF_MEMORY or result.diagnosis.startswith("leak")):
            self._stream.say(f"  {result.diagnosis}", "yellow")
        if attempt is None:
            return
        tail = last_lines(attempt.log, _TAIL_LINES)
        if tail and tail == self._last_tail:
            self._stream.say(f"  log, which ends like the last: {attempt.log}")
        else:
            self._stream.say("\n".join([*(f"  | {line}" for line in tail), f"  log: {attempt.log}"]))
        self._last_tail = tail
