"""A user's folder, in which scripts and commands run as real processes."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

from foldrunner import load_run
from foldrunner.core.store.folder import RunFolder
from support.inside import wait_for

_HEAD = "import os, subprocess, sys, time\nfrom foldrunner import *\nfrom support.inside import *\n"
FOLDRUNNER = [sys.executable, "-m", "foldrunner"]


@contextlib.contextmanager
def exclusive(path):
    """Tests run side by side, but only one at a time may have the cluster or a real card."""
    import fcntl  # late, as Windows has none

    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _save(path, text):
    """Tests edit faster than people, and Python keeps the bytecode of a text of equal length from the same second."""
    path.write_text(text)
    for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        compiled.unlink()


class Process(subprocess.Popen):
    def __init__(self, argv, output, **options):
        self._paths = [output.with_suffix(".out"), output.with_suffix(".err")]
        with open(self._paths[0], "w") as out, open(self._paths[1], "w") as err:
            super().__init__(argv, stdout=out, stderr=err, stdin=subprocess.DEVNULL, **options)

    @property
    def out(self):
        return self._paths[0].read_text()

    @property
    def err(self):
        return self._paths[1].read_text()

    def finish(self, expected=0):
        self.wait(240)
        assert expected is None or self.returncode == expected, self.err
        return self


class Project:
    def __init__(self, path, outputs):
        self.path = path
        self.processes = []
        self._outputs = outputs

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        _save(path, textwrap.dedent(text).lstrip("\n"))
        return path

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        _save(self.path / name, text.replace(old, new))

    def start(self, *argv, **options):
        self.processes.append(Process(list(map(str, argv)), self._outputs / str(len(self.processes)), **options))
        return self.processes[-1]

    def python(self, *argv, expected=0):
        return self.start(sys.executable, *argv).finish(expected)

    def cli(self, *argv, expected=0):
        return self.start(*FOLDRUNNER, *argv).finish(expected)

    def write_study(self, body, arguments="", name="study.py", out="run"):
        """A script whose `body` defines `train`."""
        call = f'\nif __name__ == "__main__":\n    run_folds(train, {arguments}{arguments and ","} out="{out}")\n'
        return self.write(name, _HEAD + textwrap.dedent(body) + call)

    def start_study(self, body, arguments="", **names):
        return self.start(sys.executable, self.write_study(body, arguments, **names))

    def study(self, body, arguments="", expected=0):
        return self.start_study(body, arguments).finish(expected)

    def trials(self, out="run"):
        return load_run(self.path / out).trials()

    def column(self, name, out="run"):
        return self.trials(out)[name].tolist()

    def wait_until_waiting(self, out="run"):
        return wait_for(lambda: RunFolder(Path(out)).writer().get("waiting_for"))
