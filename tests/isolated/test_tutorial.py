"""The tutorial's memory climbs, and one line makes it flat."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.documented

TUTORIAL = Path(__file__).parents[2] / "tutorials" / "one_line.py"


def test_the_same_losses_in_flat_memory(project, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1048576")  # else the heap's gaps add up to 100 MiB by chance

    def run(*flags):
        folds = re.findall(r"loss (\S+), (\d+) MiB", project.python(TUTORIAL, *flags).out)
        return [loss for loss, _ in folds], [int(size) for _, size in folds]

    (losses, alone), (our_losses, ours) = run(), run("--isolated")
    assert our_losses == losses and len(losses) == 6
    assert max(alone) - alone[0] > 300
    assert max(ours) - min(ours) < (max(alone) - alone[0]) / 3
