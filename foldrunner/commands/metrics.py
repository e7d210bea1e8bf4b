"""Collects a command's metrics: from its reports, then `{dir}/metrics.json`, then the patterns."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from foldrunner.commands.patterns import last_matches
from foldrunner.core.store import files
from foldrunner.core.store.attempts import IGNORED_SPLIT, AttemptFolder
from foldrunner.core.store.records import MAX_METRIC_BYTES, Result
from foldrunner.core.trial.metrics import MetricError, Metrics, as_metrics, returned_metrics


def command_result(folder: AttemptFolder, patterns: Mapping[str, str]) -> Result:
    """Of a command that has exited with 0."""
    spec = folder.spec_if_sound()
    if spec and folder.ignored_its_split(spec):
        return Result("error", error=IGNORED_SPLIT)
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
    for name, reading in readings.items():
        metrics[name] = reading.value
        if reading.warning:
            warnings.append(reading.warning)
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
