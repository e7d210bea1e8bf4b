"""One run folder and two hosts, on a file system whose locks hold within a host only."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest
from support.inside import mark, marks, wait_for, wait_for_mark

from foldrunner import FoldrunnerError, FoldrunnerWarning, load_run
from foldrunner.core.store import claim
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.system import locks

STUDY = """
    import socket
    socket.gethostname = lambda: os.environ.get("HOST_OF_TEST", "here")
    def train(trial):
        mark(f"began-{os.getpid()}")
        mark("began")
        wait_for_mark("go")
        return 1
"""


@pytest.fixture
def far_run(project, monkeypatch):
    """A run on the host "far", whose lock cannot be seen from here."""
    with monkeypatch.context() as patch:
        patch.setenv("HOST_OF_TEST", "far")
        process = project.start_study(STUDY)
    wait_for_mark("began")
    os.unlink("run/foldrunner.lock")  # it keeps its lock on the old file
    Path("run/foldrunner.lock").touch()
    return process


def mount_here(project, monkeypatch, kind, options):
    lines = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 / {project.path} rw - {kind} server:/home {options}\n"
    proc = project.write("proc/mountinfo", lines).parent
    monkeypatch.setattr(locks.holds_on_one_host_only, "__defaults__", (proc,))


def test_a_second_host_is_refused_and_the_first_goes_on(project, far_run):
    assert f"{far_run.pid} on far" in project.study(STUDY, expected=1).err
    assert len(marks("began-*")) == 1
    mark("go")
    far_run.finish()
    assert not RunFolder("run").has_writer()
    assert "Warning" not in project.study(STUDY).err


def test_a_second_host_sees_the_run_and_can_cancel_it(project, far_run):
    assert project.column("status") == ["running"]
    run = load_run("run")
    run.cancel()
    assert pickle.loads(pickle.dumps(run)).dir == run.dir
    far_run.finish(1)
    assert project.column("status") == ["cancelled"]


def test_a_host_with_a_wrong_clock_is_still_noticed(project):
    project.write("run/foldrunner.lock", "")
    beating = """
        from support.inside import *
        for beat in range(3000):
            mark("claim", '{"host": "far", "pid": 7, "time": %d}' % beat)
            os.replace("claim.mark", "run/foldrunner.host")
            time.sleep(0.1)
    """
    project.start(sys.executable, project.write("far.py", beating))
    wait_for(Path("run/foldrunner.host").exists)
    with pytest.raises(FoldrunnerError, match="7 on far"), RunFolder("run").writing():
        pass


@pytest.fixture
def silent_claim(project, monkeypatch):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.2)
    project.write("run/foldrunner.lock", "")
    return project.write("run/foldrunner.host", json.dumps({"host": "far", "pid": 7, "time": 0}))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("lustre", "rw,localflock"), ("nfs", "rw,nolock"), ("nfs4", "rw,local_lock=flock"), ("fuse.sshfs", "rw")],
)
def test_a_silent_host_is_told_of_where_locks_cannot_show_that_it_has_ended(
    project, monkeypatch, silent_claim, kind, options
):
    mount_here(project, monkeypatch, kind, options)
    with pytest.warns(FoldrunnerWarning, match="7 on far"), RunFolder("run").writing():
        assert json.loads(silent_claim.read_text())["pid"] == os.getpid()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "options"), [("lustre", "rw,flock"), ("nfs4", "rw,local_lock=none")])
def test_a_dead_hosts_claim_is_no_obstacle_where_locks_are_shared(project, monkeypatch, silent_claim, kind, options):
    mount_here(project, monkeypatch, kind, options)
    with RunFolder("run").writing():
        assert json.loads(silent_claim.read_text())["pid"] == os.getpid()
    assert not silent_claim.exists()


@pytest.mark.filterwarnings("error")
def test_one_host_alone_is_not_warned(project, monkeypatch):
    mount_here(project, monkeypatch, "lustre", "rw,localflock")
    with RunFolder("run").writing():
        assert RunFolder("run").is_locked()
