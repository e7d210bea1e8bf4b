"""What is said of a run as it goes, in the same words wherever its trials run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from foldrunner.display.stream import Stream
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.logs import last_lines
from foldrunner.store.records import OUT_OF_MEMORY, Result, TrialRef
from foldrunner.units import format_duration, format_metrics, plural

_TAIL_LINES = 15


def grid_text(trials: Collection[TrialRef]) -> str:
    configs, splits = len({trial.config.id for trial in trials}), len({trial.split.name for trial in trials})
    grid = f"{plural(configs, 'config')} x {plural(splits, 'split')} = " if configs * splits == len(trials) else ""
    return grid + plural(len(trials), "trial")


def tally_text(counts: Counter[str], total: int) -> str:
    others = [f", {count:,} {status}" for status, count in counts.items() if status != "done"]
    return f"{counts['done']:,} of {total:,} done{''.join(others)}"


def done_text(trial: TrialRef, result: Result) -> str:
    took = format_duration(result.seconds or 0)
    return f"done {trial.describe()} in {took} {format_metrics(result.metrics, 4)}".rstrip()


def tell_of_failure(stream: Stream, trial: TrialRef, result: Result, attempt: AttemptFolder | None) -> None:
    number = f", attempt {attempt.number}" if attempt else ""
    stream.say(f"{result.status} {trial.describe()}{number}: {result.error}", "red")
    if result.diagnosis and (result.status in OUT_OF_MEMORY or result.diagnosis.startswith("leak")):
        stream.say(f"  {result.diagnosis}", "yellow")
    if attempt:
        tail = [f"  | {line}" for line in last_lines(attempt.log, _TAIL_LINES)]
        stream.say("\n".join([*tail, f"  log: {attempt.log}"]))
