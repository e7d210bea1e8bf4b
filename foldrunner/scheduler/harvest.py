"""Collects a command's metrics: from its reports, then `{dir}/metrics.json`, then the patterns."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from pathlib import Path

from foldrunner.store import files
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.logs import blocks_from_end
from foldrunner.store.records import MAX_METRIC_BYTES, Result
from foldrunner.worker.metrics import MetricError, as_metrics, returned_metrics

_NOT_FINITE = r"[-+]?(?i:nan|inf)\b"


def command_result(folder: AttemptFolder, patterns: Mapping[str, str]) -> Result:
    """Of a command that has exited with 0."""
    try:
        return Result("done", _command_metrics(folder, patterns), patterns=dict(patterns))
    except (MetricError, OSError) as error:
        return Result("error", error=str(error), patterns=dict(patterns))


def _command_metrics(folder: AttemptFolder, patterns: Mapping[str, str]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for report in folder.reports():
        metrics |= report.metrics
    metrics |= _from_file(folder.trial.metrics_file)
    found = last_matches(folder.log, patterns)
    for name in sorted(patterns.keys() - found.keys() - metrics.keys()):
        raise MetricError(
            f"the pattern for {name!r} matched nothing in its output. Compare it with the log: {patterns[name]}"
        )
    return as_metrics(metrics | found)


def _from_file(path: Path) -> dict[str, float]:
    try:
        if path.stat().st_size > MAX_METRIC_BYTES:
            raise MetricError(f"{path} is over 1 MiB. Keep bulk results in other files.")
        return returned_metrics(files.read_json(path), {})
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise MetricError(f"{path} cannot be read as JSON: {error}") from None


def last_matches(log: Path, patterns: Mapping[str, str]) -> dict[str, float]:
    wanted = {name: re.compile(_admitting_nan(pattern), re.MULTILINE) for name, pattern in patterns.items()}
    found = {}
    for block in blocks_from_end(log) if wanted else ():
        for name, pattern in list(wanted.items()):
            for match in collections.deque(pattern.finditer(block), maxlen=1):
                found[name] = _number(name, match)
                del wanted[name]
        if not wanted:
            break
    return found


def _admitting_nan(pattern: str) -> str:
    """Else `Dice: ([0-9.]+)` would pass over a final `Dice: nan`, and report an earlier epoch's number."""
    for token in re.finditer(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|(\((?!\?)|\(\?P<\w+>)", pattern):
        if token[1]:
            return f"{pattern[: token.end()]}{_NOT_FINITE}|{pattern[token.end() :]}"
    return pattern


def _number(name: str, match: re.Match[str]) -> float:
    text = (match[1] or "").strip().rstrip(".,")
    # `([0-9.]+)` stops short of the exponent in 5e-05, which would then read as 5.
    exponent = re.match(r"[eE][-+]?\d+", match.string[match.end(1) : match.end(1) + 8])
    try:
        return float(text + (exponent[0] if exponent else ""))
    except ValueError:
        raise MetricError(f"the pattern for {name!r} last matched {match[1]!r}, which is not a number") from None
