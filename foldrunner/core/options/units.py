"""Sizes, durations and metrics, as people write and read them.

What could be read two ways, such as a size of `6` or a duration of `1:30`, is refused rather than guessed.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from datetime import timedelta

from foldrunner.core.options import MIB
from foldrunner.core.options.checks import spell
from foldrunner.errors import ArgumentError

GIB = 2**30

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {
    name: seconds
    for seconds, names in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}


def parse_size(value: object, name: str) -> int:
    """Returns the bytes in `6GB` (powers of ten), `6 GiB` or `6g` (powers of two), or an integer."""
    text = str(value).strip().lower()
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", text)
    # A bare number counts as bytes only if it is too large to be meant as megabytes or gigabytes.
    lacks_unit = match and not match[2] and not (text.isdigit() and int(text) >= MIB)
    if isinstance(value, float) or lacks_unit:
        raise ArgumentError(f"{spell(name, value)} needs a unit, as in '6GiB' or '500MB'.")
    if not match or (match[2] or "b") not in _SIZE_UNITS:
        raise ArgumentError(f"{spell(name, value)} is not a size. Write it as in '6GiB', '6GB' or '500m'.")
    size = round(float(match[1]) * _SIZE_UNITS[match[2] or "b"])
    if size < MIB:
        raise ArgumentError(f"{spell(name, value)} is under 1 MiB, which no process fits in. Check the unit.")
    return size


def parse_duration(value: object, name: str) -> float:
    """Returns the seconds in a number, `90m`, `1h30m`, `1:30:00` or `2-12:00:00`."""
    text = str(value).strip().lower()
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif (isinstance(value, numbers.Real) and not isinstance(value, bool)) or re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif re.fullmatch(r"\d+:\d\d", text):
        raise ArgumentError(f"{spell(name, value)} could mean hours or minutes. Write it as in '1:30:00' or '90m'.")
    else:
        part = _NUMBER + r"\s*([a-z]+)\s*"
        parts = re.findall(part, text)
        if not re.fullmatch(f"(?:{part})+", text) or any(unit not in _TIME_UNITS for _, unit in parts):
            raise ArgumentError(f"{spell(name, value)} is not a duration. Write seconds, '90m', '2h' or '1:30:00'.")
        seconds = sum(float(number) * _TIME_UNITS[unit] for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"{spell(name, value)} must be a finite time above zero.")
    return seconds


def format_size(size: float | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def format_budget(budget: int, cap: int | None) -> str:
    """Shows a GPU budget with the part of it that torch's allocator may use, if that is known."""
    return format_size(budget) + ("" if cap is None else f" ({format_size(cap)} for torch)")


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def format_number(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 or not math.isfinite(value) else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, float], most: int = 2) -> str:
    return " ".join(f"{name}={format_number(value)}" for name, value in list(metrics.items())[:most])


def format_memory(gpu: int | None, ram: int | None, budget: int | None = None) -> str:
    """Shows GPU memory where that is known, and else host memory."""
    if gpu is not None:
        of_budget = f"/{budget / GIB:.1f}" if budget else ""
        return f"{gpu / GIB:.1f}{of_budget} GiB GPU"
    return format_size(ram) if ram else ""
