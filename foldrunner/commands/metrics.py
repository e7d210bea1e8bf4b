"""Collects a command's metrics: its curves while it runs, and its result when it has ended.

The result comes from its reports, then `{dir}/metrics.json`, then the patterns. A later source wins.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from foldrunner.commands.patterns import PatternSearch, last_matches
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store import files
from foldrunner.core.store.attempts import COMMAND_IGNORED_SPLIT, AttemptFolder
from foldrunner.core.store.records import MAX_METRIC_BYTES, Report, Result
from foldrunner.core.trial.metrics import MetricError, Metrics, as_metrics, returned_metrics

_BLOCK_BYTES = 2**20  # in one round of the scheduler, which a chatty command must not hold up
_MOST_KEPT = 4096  # characters after the last match, as a pattern may span lines


def command_result(folder: AttemptFolder, patterns: Mapping[str, str]) -> Result:
    """Reads the result of a command that has exited with 0."""
    spec = folder.spec_if_sound()
    if spec and folder.ignored_its_split(spec):
        return Result("error", error=COMMAND_IGNORED_SPLIT)
    try:
        metrics, warnings = _command_metrics(folder, patterns, spec is None or spec.split.needs_metrics)
    except (MetricError, OSError) as error:
        return Result("error", error=str(error), patterns=dict(patterns))
    return Result("done", metrics, warnings=[*folder.warnings(), *warnings], patterns=dict(patterns))


def _command_metrics(
    folder: AttemptFolder, patterns: Mapping[str, str], needs_all: bool
) -> tuple[dict[str, float], list[str]]:
    filed = _from_file(folder.trial.metrics_file)
    metrics = folder.last_values() | filed.numbers
    warnings = list(filed.warnings().values())
    readings = last_matches(folder.log, patterns)
    for log in folder.rank_logs():  # for what rank 0 does not print, such as the loss of a pipeline's last stage
        readings |= last_matches(log, {name: patterns[name] for name in patterns.keys() - readings.keys()})
    metrics |= readings
    missing = patterns.keys() - metrics.keys()
    if missing and needs_all:
        name = min(missing)
        raise MetricError(
            f"the pattern for {name!r} matched nothing in its output. Compare it with the log: {patterns[name]}"
        )
    return as_metrics(metrics).numbers, warnings


def _from_file(path: Path) -> Metrics:
    try:
        if path.stat().st_size > MAX_METRIC_BYTES:
            raise MetricError(f"{path} is over 1 MiB. Keep bulk results in other files.")
        return returned_metrics(files.read_json(path))
    except FileNotFoundError:
        return Metrics()
    except (OSError, ValueError, RecursionError) as error:
        raise MetricError(f"{path} cannot be read as JSON: {error}") from None


class CommandCurves:
    """Stores each match of a pattern as a point of that metric's curve, at the step 0, 1, 2 and so on."""

    def __init__(self, attempt: AttemptFolder, patterns: Mapping[str, str]) -> None:
        self._attempt = attempt
        self._searches = {name: PatternSearch(name, pattern) for name, pattern in patterns.items()}
        self._unmatched = dict.fromkeys(patterns, "")
        self._counts = dict.fromkeys(patterns, 0)
        self._offset = 0

    def follow(self) -> None:
        self._read_block(has_ended=False)

    def finish(self) -> None:
        while self._read_block(has_ended=True):
            pass

    def _read_block(self, has_ended: bool) -> bool:
        """Reads on in the log, and says whether there was anything new."""
        try:
            with open(self._attempt.log, "rb") as file:
                file.seek(self._offset)
                block = file.read(_BLOCK_BYTES)
        except OSError:
            return False
        is_full = len(block) == _BLOCK_BYTES
        if is_full or not has_ended:  # the last line may end in half a number
            whole_lines = block[: max(block.rfind(b"\n"), block.rfind(b"\r")) + 1]
            block = block if is_full and not whole_lines else whole_lines
        if block:
            self._offset += len(block)
            self._store(printable(block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode(errors="replace")))
        return bool(block)

    def _store(self, lines: str) -> None:
        points, now = [], time.time()
        for name, search in self._searches.items():
            text = self._unmatched[name] + lines
            kept_from = max(0, len(text) - _MOST_KEPT)
            for value, end in search.each_match(text):
                points.append(Report(self._counts[name], {name: value}, now, pid=0, memory={}))
                self._counts[name] += 1
                kept_from = max(kept_from, end)
            if kept_from:  # from the start of a line, for a pattern that starts with ^
                text = text[kept_from - 1 :].partition("\n")[2]
            self._unmatched[name] = text
        if points:
            with contextlib.suppress(OSError):  # a lost point is not worth the run
                self._attempt.append_matches(points)
