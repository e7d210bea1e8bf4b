"""Kills a script at seeded moments, and holds that no work is lost and nothing is left behind."""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.inside import mark, marked, marks, wait_for


def seeds(quick, slow):
    asked = []
    for part in filter(None, os.environ.get("FOLDRUNNER_TEST_SEEDS", "").split(",")):
        first, _, last = part.partition("-")
        asked += range(int(first), int(last or first) + 1)
    return asked or [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


def begun():
    """Returns the work of each process that has called `gate.begin`, by its id."""
    return {int(pid): work for pid, _, work in (text.partition(" ") for text in marks("began-*"))}


class Killer:
    """Runs `study.py`. `read_done` returns the process ids that the done results in its folders carry."""

    def __init__(self, project, seed, read_done):
        self.project, self.random, self._read_done = project, random.Random(seed), read_done
        self._scratch = project.path.with_name("scratch")
        self._scratch.mkdir()
        self._done = {}  # by work: the process whose result was first seen to count

    def finish(self, *argv, expected=0):
        process = self._start(*argv).finish(expected)
        self._check()
        assert not list(self._scratch.iterdir())
        return process

    def kill(self, most):
        """Lets up to `most` pieces of work begin, and then kills the script, interrupts it, or kills the last piece."""
        how = self.random.choice(["kill", "kill", "interrupt", "kill the trial"])
        count = self.random.randint(how == "kill the trial", most)
        lets_it_end = self.random.random() < 0.6 and how != "kill the trial"
        delay = self.random.choice([0, 0.02, 0.2]) * self.random.random()
        print(how, f"{count=} {lets_it_end=} {delay=:.3f}")
        mark("gate")
        seen, process = set(begun()), self._start()

        def unless_over(condition):
            return wait_for(lambda: process.poll() is not None or condition(), 240)

        unless_over(lambda: psutil.Process(process.pid).children())
        last = None
        for number in range(count):
            unless_over(lambda: begun().keys() - seen)
            last = min(begun().keys() - seen, default=None)
            seen.add(last)
            if number + 1 < count or lets_it_end:
                mark(f"go-{last}")
        if last and lets_it_end:
            unless_over(lambda: marked(f"ended-{last}"))
            time.sleep(delay)  # waits for nothing: it spreads the kills over the bookkeeping that follows
        if how != "kill the trial":
            process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGINT)
        elif victim := self._processes().get(last):
            victim.kill()
        if how == "interrupt" and not os.environ.get("SLURM_CONF"):
            process.wait(60)  # with the gate shut, so it has to end what is running
        Path("gate.mark").unlink()
        assert process.wait(240) in (0, 1, -signal.SIGKILL, -signal.SIGINT), process.err
        self._check()

    def _start(self, *argv):
        return self.project.start(sys.executable, "study.py", *argv, env=os.environ | {"TMPDIR": str(self._scratch)})

    def _processes(self):
        """Returns all that descend from the script, even those that have lost their parent."""
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self._scratch):
                    found[process.pid] = process
        return found

    def _check(self):
        wait_for(lambda: not self._processes(), 120)  # card memory and leases go with their processes
        work = begun()
        for pid in self._read_done():
            assert self._done.setdefault(work[pid], pid) == pid, f"{work[pid]} was done, and ran again"
