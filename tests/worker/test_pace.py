import pytest
from support.inside import MIB

from foldrunner.worker.leaks.pace import Pace


@pytest.mark.parametrize(
    ("size", "is_slowest"),
    [(lambda step: 0, True), (lambda step: step % 3 * 40, True), (lambda step: step / 2, False)],
    ids=["flat", "swinging", "creeping"],
)
def test_only_growth_is_read_closely(size, is_slowest):
    pace = Pace()
    for step in range(32):
        pace.follow({"ram": int((500 + size(step)) * MIB)}, now=step / 10)
    assert pace.is_slowest is is_slowest


def test_a_burst_of_calm_readings_does_not_slow_it():
    pace = Pace()
    first = pace.pause
    for step in range(32):
        pace.follow({"ram": 500 * MIB}, now=100 + step / 10_000)
    assert pace.pause == first


def test_it_stays_quick_for_a_while_after_a_look():
    pace = Pace()
    first = pace.pause
    pace.follow({"ram": 500 * MIB}, now=100)
    pace.stay_quick(now=110)
    pace.follow({"ram": 500 * MIB}, now=111)
    assert pace.pause == first
    pace.follow({"ram": 500 * MIB}, now=115)
    assert pace.is_slowest
