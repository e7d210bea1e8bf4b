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
        pace.follow({"ram": int((500 + size(step)) * MIB)})
    assert pace.is_slowest is is_slowest
