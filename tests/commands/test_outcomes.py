"""A command is done only if its Python ended well, and it is seeded and given its flags as the table says."""

import json
import random
import sys

import pytest

from foldrunner import Command, RunFailed, run_folds
from foldrunner.core.scheduler.launch import base_environment
from foldrunner.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
DICE = {"dice": r"Dice: ([0-9.]+)"}


def shell(line, **options):
    command = Command(["sh", "-c", line.replace("python", sys.executable)], metrics=DICE)
    try:
        return run_folds(command, progress=False, **options).trials()
    except RunFailed as failed:
        return failed.run.trials()


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("raise KeyError('mask')", "error", "KeyError: 'mask'"),
        ("try: 1 / 0\nexcept Exception: sys.exit(3)", "error", "exited with 3"),
        ("os.kill(os.getpid(), 11)", "error", "killed"),
        ("raise RuntimeError('CUDA out of memory.')", "gpu_oom", "CUDA out of memory"),
    ],
)
def test_a_script_that_fails_behind_a_pipe_is_not_done(project, ending, status, cause):
    project.write("train.py", f"import os, sys\nprint('Dice: 0.1')\n{ending}")
    (row,) = shell("python train.py 2>&1 | tee log").itertuples()
    assert row.status == status and cause in row.error


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("python -c 'import absent'; python train.py | tee log", "sys.exit(0)"),
        ("python -m train | tee log", "try: sys.exit(2)\nexcept SystemExit: pass"),
        ("python train.py | tee log", "os._exit(0)"),
        ("python train.py | tee log", "os.execvp('true', ['true'])"),
        ("python train.py | tee log", "os.system(sys.executable + ' -c 1/0')"),
        ("python -c 'import time; time.sleep(99)' & python train.py; kill $!", ""),
    ],
)
def test_what_fails_beside_a_sound_script_does_not_count(project, line, ending):
    project.write("train.py", f"import os, sys\nprint('Dice: 0.1')\n{ending}")
    assert shell(line)["status"].tolist() == ["done"]


def test_a_doubtful_pattern_fails_and_is_corrected_without_training():
    def run(pattern):
        return run_folds(Command(["printf", r"acc 0.9\nacc 1.0\n"], metrics={"acc": pattern}), out="run")

    with pytest.raises(RunFailed, match=r"passed over 1\.0"):
        run(r"acc (0\.\d+)")
    assert run(r"acc ([0-9.]+)").trials()[["metrics.acc", "attempts"]].to_numpy().tolist() == [[1, 1]]


def test_each_program_and_rank_of_a_command_has_a_seed_of_its_own(project):
    project.write("draw.py", "import random\nprint(random.random())")
    draws = "python draw.py; python draw.py; RANK=3 WORLD_SIZE=4 python draw.py"
    shell(f"echo {{seed}} > draws; ({draws}) >> draws; echo Dice: 1")
    seed, *drawn = map(json.loads, (project.path / "draws").read_text().split())
    assert drawn == [random.Random(seed + number).random() for number in (0, 1, 3)]


@pytest.fixture
def sweep(project):
    project.write(
        "train.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--use-amp", action="store_true")
        parser.add_argument("--typed", type=bool, default=False)
        arguments = parser.parse_args()
        print("Dice:", int(arguments.use_amp or arguments.typed))
        """,
    )

    def run(words, values):
        command = Command([sys.executable, "train.py", *words], metrics=DICE)
        return run_folds(command, params={"use_amp": values}, maximize="dice", progress=False)

    return run


def test_a_failed_commands_error_has_its_last_line_without_credentials(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdef")
    project.write("train.py", "import os\nraise FloatingPointError('loss diverged for ' + os.environ['HF_TOKEN'])")
    with pytest.raises(RunFailed, match=r"status 1: FloatingPointError: loss diverged for \*\*\*"):
        run_folds(Command([sys.executable, "train.py"]), out="run")
    (stored,) = project.path.glob("run/trials/*/*/result.json")
    assert "0123456789" not in stored.read_text()


def test_a_flag_is_swept_on_and_off(sweep):
    run = sweep(["{--use-amp}"], [False, True])
    assert run.trials()["metrics.dice"].tolist() == [0, 1] and run.best().params == {"use_amp": True}
    with pytest.raises(ArgumentError, match="'no'"):
        sweep(["{--use-amp}"], ["no"])


def test_a_flag_that_is_given_a_value_names_the_way(sweep):
    with pytest.raises(RunFailed, match=r"\{--augment\}"):
        sweep(["--use-amp", "{use_amp}"], [True])


def test_false_is_never_read_as_true(sweep, project):
    with pytest.raises(RunFailed, match="type=bool"):
        sweep(["--typed", "{use_amp}"], [False])
    assert sweep(["--typed", "{use_amp}"], ["", True]).trials()["metrics.dice"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("inherited", "kept"),
    [({"RANK": "16", "SLURM_PROCID": "0"}, {"RANK"}), ({"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}, set())],
)
def test_a_rank_is_hidden_only_beside_its_size(inherited, kept):
    assert base_environment(inherited, [], 0, {}, "").keys() & inherited.keys() == kept


@pytest.mark.parametrize(("name", "status"), [("ABRT", "ram_oom"), ("SEGV", "crashed")])
def test_the_log_explains_an_abort_but_no_other_signal(project, name, status):
    script = f"ulimit -c 0; echo \"terminate called after throwing an instance of 'std::bad_alloc'\"; kill -{name} $$"
    project.cli("run", "--out", "run", "--", "sh", "-c", script, expected=1)
    assert project.column("status") == [status]
