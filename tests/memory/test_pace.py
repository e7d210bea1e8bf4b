import pytest
from support.inside import MIB

from foldrunner.memory.readings import Pace, StepPace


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


def test_it_stays_quick_for_a_while_after_an_inspection():
    pace = Pace()
    first = pace.pause
    pace.follow({"ram": 500 * MIB}, now=100)
    pace.stay_quick(now=110)
    pace.follow({"ram": 500 * MIB}, now=111)
    assert pace.pause == first
    pace.follow({"ram": 500 * MIB}, now=115)
    assert pace.is_slowest


def steps_read(allocated_at, steps):
    pace, read, due = StepPace(), [], 1
    for step in range(1, steps):
        if step >= due:
            read.append(step)
            due = pace.next_count(step, allocated_at(step))
    return read


def test_gpu_memory_that_rises_is_read_by_steps_however_quick_they_are():
    assert steps_read(lambda step: step * MIB, 100)[30:] == [31, 32, 48, 64, 80, 96]
    assert steps_read(lambda step: 500 * MIB, 100) == list(range(1, 33))
