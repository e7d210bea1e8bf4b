"""The test cluster that `local-slurm` starts. Tests reach no other: they skip unless one is named."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from support.project import exclusive


def eventually(condition, seconds=120):
    """Like `wait_for`, at a pace that suits conditions that start a program."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s"
        time.sleep(0.2)
    return value


class Cluster:
    def __init__(self, folder):
        self.conf = folder / "etc" / "slurm.conf"
        self._environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(self.conf)}

    def call(self, *argv):
        return subprocess.run(argv, env=self._environment, check=True, capture_output=True, text=True).stdout

    def queue(self, *filters):
        """The ids of tasks that wait or run."""
        return self.call("squeue", "--noheader", "--array", "--format=%i", *filters).split()

    def show(self, job):
        return self.call("scontrol", "show", "job", job)

    def clear(self):
        if jobs := self.queue():
            self.call("scancel", "--quiet", *jobs)
            eventually(lambda: not self.queue())


@pytest.fixture
def cluster(monkeypatch):
    named = os.environ.get("FOLDRUNNER_TEST_CLUSTER")
    if not named:
        pytest.skip("no SLURM test cluster is named: see CONTRIBUTING.md")
    assert (Path(named) / ".local-slurm").exists(), f"{named} was not made by tests/support/local-slurm"
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    cluster = Cluster(Path(named))
    monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
    with exclusive(Path(named) / ".local-slurm"):
        yield cluster
        cluster.clear()
