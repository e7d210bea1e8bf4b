"""Processes, files and variables, where Windows differs."""

import os
import tempfile
import threading
from pathlib import Path

import psutil
from support.inside import marks, wait_for

from foldrunner.core.store import files
from foldrunner.core.system.locks import FileLock, is_held

# Starts a process whose parent ends at once.
ORPHAN = """
def start_orphan(size):
    code = f"from support.inside import *; held = b'x' * {size}; mark(f'orphan-{{os.getpid()}}', os.getpid()); hang()"
    go_between = f"import subprocess, sys; subprocess.Popen([sys._base_executable, '-c', {code!r}])"
    subprocess.run([sys._base_executable, "-c", go_between])
"""


def test_a_crash_costs_one_trial_and_an_orphan_counts_and_ends_with_its_trial(project):
    body = """
def train(trial):
    import ctypes
    if trial.fold == 0:
        ctypes.windll.kernel32.ExitProcess(0xC0000005)
    start_orphan(trial.fold == 1 and 500 * MIB)
    wait_for(lambda: marks("orphan-*"))
    return hang() if trial.fold == 1 else 1
"""
    project.study(ORPHAN + body, "cv=3, memory='400MiB'")
    assert project.column("status") == ["crashed", "ram_oom", "done"]
    assert "access violation" in project.column("error")[0]
    assert not any(psutil.pid_exists(int(pid)) for pid in marks("orphan-*"))


def test_a_killed_parent_takes_its_trials_along(project):
    running = project.start_study(ORPHAN + "train = lambda trial: (start_orphan(0), hang())")
    (pid,) = wait_for(lambda: marks("orphan-*"), 200)
    tree = [psutil.Process(int(pid)), *psutil.Process(running.pid).children(recursive=True)]
    running.kill()
    assert psutil.wait_procs(tree, 30)[1] == []


def test_a_file_is_replaced_once_its_reader_lets_go():
    path = Path("state.json")
    files.publish_json(path, "old")
    with open(path) as reader:
        threading.Timer(0.3, reader.close).start()
        files.publish_json(path, "new")
    assert files.read_json(path) == "new"


def test_a_lock_keeps_out_writers_but_no_reader():
    path = Path("lock")
    path.write_text("content")
    with FileLock(path) as probe:
        assert probe.acquire(shared=True) and not is_held(path)
    with FileLock(path) as lock:
        assert lock.acquire() and is_held(path) and path.read_text() == "content"
    assert not is_held(path)


def test_code_on_another_drive_and_variables_in_any_case_count(project, monkeypatch):
    drives = [Path(__file__).parent, project.path]
    if drives[0].drive == drives[1].drive:
        drives[0] = project.path.parent  # there is no other
    with tempfile.TemporaryDirectory(dir=drives[0]) as elsewhere:
        Path(elsewhere, "library.py").write_text("SIZE = 10")
        monkeypatch.setenv("PYTHONPATH", elsewhere, prepend=os.pathsep)
        body = "import library\ntrain = lambda trial: library.SIZE + int(os.environ['Level'])"
        monkeypatch.setenv("LEVEL", "1")
        project.study(body)
        assert project.column("metrics.score") == [11]
        monkeypatch.setenv("LEVEL", "2")
        Path(elsewhere, "library.py").write_text("SIZE = 200")
        refusal = project.study(body, expected=1).err
        assert "LEVEL" in refusal and "library" in refusal


def test_a_variable_that_the_script_sets_outlasts_it(project):
    script = """
        import os
        from foldrunner import run_folds

        def train(trial):
            return int(os.environ["level"]) + trial.fold

        if __name__ == "__main__":
            os.environ["level"] = "7"
            run_folds(train, cv=2, only_folds=[0], out="run")
    """
    project.python(project.write("study.py", script))
    project.cli("resume", "run")
    assert project.column("metrics.score") == [7, 8]


def test_no_gpus_hides_the_cards_by_a_value_that_is_not_taken_for_unset(project):
    project.study("train = lambda trial: float(os.environ['CUDA_VISIBLE_DEVICES'])", "gpus=0")
    assert project.column("metrics.score") == [-1]
