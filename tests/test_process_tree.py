"""Nothing outlives its trial, or the parent."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.inside import marks, wait_for, wait_for_mark

from foldrunner.system.processes import is_alive

STRAYS = """
import multiprocessing, signal
STUBBORN = '''
import os, signal, sys
from support.inside import *
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if sys.argv[1] == "daemon" and os.fork():
    os._exit(0)
os.setpgrp() if sys.argv[1] == "group" else os.setsid()
mark("pid-" + sys.argv[1], os.getpid())
hang()
'''

def leave_strays():
    for kind in ("group", "session", "daemon"):
        subprocess.Popen([sys.executable, "-c", STUBBORN, kind], env={"PYTHONPATH": os.environ["PYTHONPATH"]})
    wait_for(lambda: len(marks("pid-*")) == 3)
"""


def wait_for_end(processes, seconds):
    try:
        wait_for(lambda: not any(map(is_alive, processes)), seconds)
    finally:
        for process in filter(is_alive, processes):
            process.kill()


@pytest.fixture(params=["spawn", "forkserver"])
def method(request):
    return f"start_method={request.param!r}"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", pytest.param("SIGKILL", marks=pytest.mark.torch)])
def test_no_descendant_outlives_the_parent(project, name, method):
    loader = """
    import torch
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
    """
    script = project.write_study(
        STRAYS
        + f"""
def train(trial):
    if trial.fold == 0:
        return 1
    {loader if name == "SIGKILL" else ""}
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    leave_strays()
    mark("ready")
    hang()
""",
        f"cv=3, {method}",
    )
    parent = project.start(
        sys.executable, script, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_for_mark("ready")
    family = {*psutil.Process(parent.pid).children(recursive=True), *(psutil.Process(int(p)) for p in marks("pid-*"))}
    assert len(family) >= (7 if name == "SIGKILL" else 5)

    os.killpg(parent.pid, getattr(signal, name))  # the whole group, as a terminal does
    wait_for_end(family, 3)
    parent.finish(-getattr(signal, name))
    project.cli("status", "run")
    assert project.column("status")[:2] == ["done", "cancelled"]


def test_a_trial_that_ends_normally_leaves_nothing(project, method):
    project.study(STRAYS + "def train(trial):\n    leave_strays()\n    return 1", method)
    assert project.column("status") == ["done"]
    assert [pid for pid in marks("pid-*") if psutil.pid_exists(int(pid))] == []


def test_a_killed_keeper_takes_its_trial_along(project, method):
    parent = project.start_study(
        STRAYS
        + """
def train(trial):
    if trial.fold == 1:
        return 1
    leave_strays()
    held = b"x" * 100 * MIB
    wait_until_seen(trial, "ram", 100 * MIB)
    mark("keeper", os.getppid())
    hang()
""",
        f"cv=2, {method}",
    )
    keeper = psutil.Process(int(wait_for_mark("keeper")))
    family = keeper.children(recursive=True)
    keeper.kill()
    wait_for_end(family, 3)
    parent.finish()
    assert project.column("status") == ["crashed", "done"]


SIGNALLED_KEEPER = """
import os, signal, subprocess, sys
from foldrunner.system import keeper

def then_sigterm(start):
    def started(*arguments, **named):
        if child := start(*arguments, **named):
            os.kill(os.getpid(), signal.SIGTERM)
        return child
    return started

if sys.argv[1] == "spawn":
    subprocess.Popen = then_sigterm(subprocess.Popen)
    keeper.main()
keeper.keep_a_fork({"result": "result.json", "parent": os.getppid()}, then_sigterm(os.fork))
signal.pause()
"""


@pytest.mark.parametrize("kind", ["spawn", "fork"])
def test_a_keeper_hears_a_sigterm_that_comes_as_its_child_starts(kind):
    order = {"argv": ["sleep", "600"], "cwd": ".", "env": dict(os.environ), "result": "none", "parent": os.getpid()}
    argv = [sys.executable, "-c", SIGNALLED_KEEPER, kind]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keeper:
        print(json.dumps(order), file=keeper.stdin, flush=True)
        assert keeper.wait(60) == 0
        assert json.load(keeper.stdout) == {"returncode": -signal.SIGTERM, "interrupted": True}
