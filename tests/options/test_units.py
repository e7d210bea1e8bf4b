from datetime import timedelta

import pytest

from foldrunner import FoldrunnerError
from foldrunner.core.options.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 6 * 10**9) for text in ("6GB", "6 gb", "6000MB")],
        *[(text, 6 * 2**30) for text in ("6GiB", "6 GiB", "6g", "6G", "6Gi", " 6144m ", 6 * 2**30, "6442450944")],
        ("1.5g", 3 * 2**29),
        (2**20, 2**20),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "memory") == size


@pytest.mark.parametrize("text", [6, "6", 6.0, 6e9, "6.5", 2**20 - 1])
def test_a_size_without_a_unit_asks_for_one(text):
    with pytest.raises(FoldrunnerError, match="needs a unit"):
        parse_size(text, "memory")


@pytest.mark.parametrize("text", ["", "GB", "-1g", "6 gigs", "1,5g", "0g", "6kb", True, [6]])
def test_bad_sizes(text):
    with pytest.raises(FoldrunnerError, match="memory="):
        parse_size(text, "memory")


@pytest.mark.parametrize(
    "text",
    [5400, 5400.0, "5400", "90m", "90 min", "1.5h", "1h30m", "1h 30m", "1:30:00", "0-01:30:00", timedelta(hours=1.5)],
)
def test_durations(text):
    assert parse_duration(text, "timeout") == 5400


@pytest.mark.parametrize("text", [0, -1, float("nan"), float("inf"), "", "soon", "1:30", "1:75:00", "2w", "1h30", True])
def test_bad_durations(text):
    with pytest.raises(FoldrunnerError, match="timeout="):
        parse_duration(text, "timeout")
