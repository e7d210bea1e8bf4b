"""The likeliest mistakes. Each gets one message with its remedy, and none of foldrunner's frames."""

import re
from pathlib import Path

import pytest

import foldrunner

INTERNAL_FRAME = re.compile(rf'File "({re.escape(str(Path(foldrunner.__file__).parent))}/(?!boundary)|<frozen)')


@pytest.fixture(autouse=True)
def files(project):
    project.write("cases.csv", "image,patient\n" + "".join(f"scan{n}.nii,P{n // 2}\n" for n in range(8)))
    project.write("tasks.py", "def train(trial):\n    return {'dice': 0.5}\n")
    project.write("train.py", "print('Dice: 0.5')\n")


def fails(project, call, body="return {'dice': 0.5}"):
    script = f"from foldrunner import *\ndef train(trial):\n    {body}\nif __name__ == '__main__':\n    {call}\n"
    said = project.python(project.write("study.py", script), expected=1).err
    assert not INTERNAL_FRAME.search(said)
    assert said.count("boundary.py") <= 1  # which Python 3.10 cannot leave out
    return said


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        ("run_folds(train, 'case.csv')", "Did you mean 'cases.csv'?"),
        ("run_folds(train, 'cases.csv', groups='patinet')", "Did you mean 'patient'?"),
        ("run_folds(train, 'cases.csv', groups='patient')", "has 4 groups. Use fewer folds."),
        ("run_folds(train, gpu_mem='6GiB')", "Did you mean 'gpu_memory'?"),
        ("run_folds(train, n_folds=5)", "Did you mean 'cv'?"),
        ("run_folds(train, 'cases.csv', 5)", "Call it as run_folds(task, data), with any other argument by name."),
        ("run_folds(train, gpu_memory=6)", "needs a unit, as in '6GiB'"),
        ("run_folds('task:train')", "add that folder to PYTHONPATH"),
        ("run_folds('tasks:trian')", "Did you mean 'train'?"),
        ("run_folds(lambda lr, fold: 0)", "Parameters arrive as trial.params."),
        ("run_folds(train, params={'loss': [sum]})", "Pass a name or a number"),
        ("run_folds(train, executor=Slurm(partiton='gpu'))", "Did you mean 'partition'?"),
        ("run_folds(train, executor=Slurm('gpu', 4))", "needs a unit, as in '90m'"),
        ("run_folds(Command('python train.py'))", "as in ['python', 'train.py']"),
        ("load_run('nowhere')", "Check the path."),
    ],
)
def test_in_python_before_anything_starts(project, call, remedy):
    said = fails(project, call)
    assert remedy in said.splitlines()[-1]
    assert said.count("Traceback") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        ("best('dcie', mode='max')", "Did you mean 'dice'?"),
        ("best('dice')", "Call it as Run.best(metric, mode=...)."),
    ],
)
def test_in_reading_results(project, call, remedy):
    assert fails(project, f"run_folds(train, progress=False).{call}").splitlines()[-1].endswith(remedy)


def test_a_misspelt_argument_is_still_a_type_error():
    with pytest.raises(TypeError, match="Did you mean 'out'"):
        foldrunner.run_folds(print, output_dir="run")


def test_an_error_in_the_users_own_function_keeps_its_frames(project):
    said = fails(project, "run_folds(train, [1, 2], groups=lambda case: case['patient'])")
    assert "in <lambda>" in said and "the groups function failed" in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("call", "body", "frame", "message"),
    [
        ("run_folds('broken:train', cv=3)", "pass", "import torchh", "No module named 'torchh'"),
        ("run_folds(train, cv=3)", "trial.report(1, loss=[1, 2])", "loss=[1, 2]", "must be one number"),
    ],
)
def test_inside_trials_the_users_line_is_shown_once(project, call, body, frame, message):
    project.write("broken.py", "import torchh\ndef train(trial): ...\n")
    said = fails(project, call, body)
    assert said.count(frame) == 1
    assert len(re.findall(rf"^error .*{message}", said, re.MULTILINE)) == 3
    assert said.count("output.log") == 3


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("status nowhere", "There is no folder"),
        ("resume .", "is not a run folder"),
        ("run --gpu-memory 6 -- python train.py", "needs a unit"),
        ("run --param lr -- python train.py", "needs a name and a value"),
        ("run --cv 5 python train.py --seed 3", "put -- before its command"),
        ("run -- train.py", "as in: python train.py"),
        ("run -- python trian.py", "Did you mean 'train.py'?"),
        ("run -- python train.py {flod}", "Did you mean 'fold'?"),
        ("run task:train", "no module 'task'"),
        ("run tasks:train --detach", "--detach needs --slurm"),
    ],
)
def test_on_the_command_line(project, words, remedy):
    (said,) = project.cli(*words.split(), expected=2).err.splitlines()
    assert remedy in said
    assert not Path("runs").exists()


def test_a_misspelt_flag_or_folder_gets_the_near_one(project):
    assert "--gpu-memory" in project.cli("run", "tasks:train", "--gpu-mem", "6GiB", expected=2).err.splitlines()[-1]
    project.cli("run", "tasks:train", "--out", "spleen")
    assert "Did you mean 'spleen'?" in project.cli("status", "splen", expected=2).err
