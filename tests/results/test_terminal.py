"""The live table, `status` and the results in a terminal of 80 columns."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest
from support.inside import mark, wait_for
from support.project import FOLDRUNNER

from foldrunner.core.options.safe_text import printable

STUDY = """
    def train(trial):
        print(trial.params)
        hold(GIB)
        trial.report(12000, train_loss=0.1234, val_mean_dice=0.8123)
        wait_for_mark("go")
        return {"val_mean_dice": 0.8125 + trial.fold / 8, "hausdorff_95": 12.5}
"""
GRID = "cv=2, gpu_memory='2GiB', params={'learning_rate': [1e-3, 1e-4], 'model': ['segresnet', 'swin_unetr']}"


class Terminal:
    def __init__(self, project, *argv):
        self._screen, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 80, 0, 0))
        self._process = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs)
        project.processes.append(self._process)
        os.close(theirs)
        os.set_blocking(self._screen, False)
        self._written = b""

    def lines(self):
        try:
            while chunk := os.read(self._screen, 65536):
                self._written += chunk
        except OSError:  # nothing more yet, or the process has ended
            pass
        return [line.rstrip() for line in printable(self._written.decode(errors="replace")).splitlines()]

    def finish(self):
        wait_for(lambda: (self.lines(), self._process.poll())[1] is not None)
        lines = self.lines()
        os.close(self._screen)
        return lines


@pytest.fixture(autouse=True)
def usual_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("COLUMNS", "LINES", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def has(lines, pattern):
    return any(re.fullmatch(pattern, line) for line in lines)


@pytest.mark.slow
def test_no_name_or_number_is_cut_in_two(project, gpus):
    gpus.add()
    run = Terminal(project, sys.executable, project.write_study(STUDY, GRID))
    wait_for(lambda: has(run.lines(), r"1 +running +12000 +train_loss=0.1234 +1.0/2.0 GiB GPU +\d+s +\?"))
    assert has(run.lines(), "learning_rate=0.001 model=segresnet") and has(run.lines(), " +val_mean_dice=0.8123")

    status = Terminal(project, *FOLDRUNNER, "status", "run").finish()
    assert has(status, "learning_rate=0.0001 model=swin_unetr") and has(status, " +val_mean_dice=0.8123")
    mark("go")
    run.finish()

    status = Terminal(project, *FOLDRUNNER, "status", "run").finish()
    assert has(status, r"val_mean_dice +0.8750 +0.0884 +-0.5005 to 2.2505 +2/2")
    compared = Terminal(project, *FOLDRUNNER, "report", "run", "--compare", "val_mean_dice").finish()
    assert has(compared, "learning_rate=0.001 model=segresnet vs learning_rate=0.0001 model=swin_unetr")
    assert max(map(len, status + compared)) <= 80
