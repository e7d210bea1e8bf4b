"""The likeliest mistakes. Each gets one message with its remedy, and none of foldrunner's frames."""

import re
import sys
from pathlib import Path

import pytest

import foldrunner

INTERNAL_FRAME = re.compile(rf'File "({re.escape(str(Path(foldrunner.__file__).parent))}/(?!.*checks)|<frozen)')
needs_hydra = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 itself fails there")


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
        ("run_folds(train, 'cases.csv', groups='patient')", "4 groups"),
        ("run_folds(train, gpu_mem='6GiB')", "Did you mean 'gpu_memory'?"),
        ("run_folds(train, n_folds=5)", "Did you mean 'cv'?"),
        ("run_folds(train, 'cases.csv', 5)", "run_folds(task, data)"),
        ("run_folds(train, gpu_memory=6)", "'6GiB'"),
        ("run_folds('task:train')", "PYTHONPATH"),
        ("run_folds('tasks:trian')", "Did you mean 'train'?"),
        ("run_folds(lambda lr, fold: 0)", "trial.params"),
        ("run_folds(train, params={'loss': [sum]})", "Pass a name or a number"),
        ("run_folds(train, executor=Slurm(partiton='gpu'))", "Did you mean 'partition'?"),
        ("run_folds(train, executor=Slurm('gpu', 4))", "'90m'"),
        ("run_folds(Command('python train.py'))", "['python', 'train.py']"),
        ("run_folds('cases.csv', train)", "The task comes first"),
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
        ("export('csv', 'a.tex')", "a.tex"),
        ("best('dice')", "mode='max'"),
        ("best('dice', 'max')", "Run.best(metric)"),
    ],
)
def test_in_reading_results(project, call, remedy):
    assert remedy in fails(project, f"run_folds(train, progress=False).{call}").splitlines()[-1]


def test_a_misspelt_argument_is_still_a_type_error():
    with pytest.raises(TypeError, match="Did you mean 'out'"):
        foldrunner.run_folds(print, output_dir="run")


def test_an_error_in_the_users_own_function_keeps_its_frames(project):
    said = fails(project, "run_folds(train, [1, 2], groups=lambda case: case['patient'])")
    assert "in <lambda>" in said and "groups" in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("call", "body", "frame", "message"),
    [
        ("run_folds('broken:train', cv=3)", "pass", "import torchh", "No module named 'torchh'"),
        ("run_folds(train, cv=3)", "trial.report(loss=0.5)", "loss=0.5", "takes the step"),
    ],
)
def test_inside_trials_the_users_line_is_shown_once(project, call, body, frame, message):
    project.write("broken.py", "import torchh\ndef train(trial): ...\n")
    said = fails(project, call, body)
    assert said.count(frame) == 1
    assert len(re.findall(rf"^error .*{message}", said, re.MULTILINE)) == 3
    assert said.count("output.log") == 3


@pytest.mark.parametrize(
    ("expression", "ending"),
    [
        ("trial.lr", "trial.params['lr']."),
        ("trial.params.lr", "Write params['lr']."),
        ("trial.params['lrr']", "Did you mean 'lr'?"),
        ("{}['lr'] * trial.params['lr']", "KeyError: 'lr'"),
        ("setattr(trial, 'params', object()) or trial.params.lr", "has no attribute 'lr'"),
        ("{}['lrr']", "KeyError: 'lrr'"),
    ],
)
def test_a_parameter_read_the_wrong_way(project, expression, ending):
    project.write("misread.py", f"def train(trial):\n    return {expression}\n")
    project.cli("run", "misread:train", "--param", "lr=0.1", "--out", "run", expected=1)
    assert project.column("error")[0].endswith(ending)


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("status nowhere", "nowhere"),
        ("resume .", "run folder"),
        ("run --gpu-memory 6 -- python train.py", "--gpu-memory '6' needs a unit"),
        ("run --param lr=1e-3 1e-4 -- python train.py", "lr=1e-3,1e-4"),
        ("report run --out table.xlsx", ".csv"),
        ("run --param lr -- python train.py", "--param lr="),
        ("run --cv 5 python train.py --seed 3", " -- python"),
        ("run -- train.py", "python train.py"),
        ("run -- python trian.py", "Did you mean 'train.py'?"),
        ("run -- python train.py {flod}", "Did you mean 'fold'?"),
        ("run task:train", "no module 'task'"),
        ("run tasks:train --detach", "--slurm"),
    ],
)
def test_on_the_command_line(project, words, remedy):
    (said,) = project.cli(*words.split(), expected=2).err.splitlines()
    assert remedy in said
    assert not Path("runs").exists()


def test_help_fits_a_terminal(project):
    lines = project.cli("run", "--help").out.splitlines()
    assert any(line.split()[:1] == ["--gpu-memory"] for line in lines) and max(map(len, lines)) <= 80


def test_a_misspelt_flag_or_folder_gets_the_near_one(project):
    assert "--gpu-memory" in project.cli("run", "tasks:train", "--gpu-mem", "6GiB", expected=2).err.splitlines()[-1]
    project.cli("run", "tasks:train", "--out", "spleen")
    assert "Did you mean 'spleen'?" in project.cli("status", "splen", expected=2).err


@pytest.mark.slow
def test_resuming_after_an_edit(project):
    project.study("def train(trial):\n    return 1", "params={'lr': 0.1}")
    assert "study.py" not in project.cli("resume", "run").err
    project.edit("study.py", "return 1", "return 2")
    resumed = project.cli("resume", "run")
    assert "study.py" in resumed.err
    assert resumed.out.splitlines()[-1].split()[:3] == ["lr=0.1", "score", "1.0000"]

    project.edit("study.py", "out=", "on_change='rerun', out=")
    assert "function train" in project.python("study.py").err
    assert project.column("metrics.score") == [2]


def test_remedies_on_the_command_line_name_flags(project):
    project.cli("run", "tasks:train", "--out", "run")
    project.edit("tasks.py", "0.5", "0.75")
    said = project.cli("run", "tasks:train", "--out", "run", expected=2).err
    assert "--on-change 'rerun'" in said and "--out" in said and "on_change" not in said


@needs_hydra
def test_an_error_in_a_hydra_app(project):
    app = "import hydra\n@hydra.main(version_base=None)\ndef main(cfg):\n    1 / 0\nmain()"
    project.python(project.write("app.py", app), "-m", "hydra/launcher=foldrunner", "hydra.sweep.dir=run", expected=1)
    log = Path(project.column("log")[0]).read_text()
    assert "in main" in log and not INTERNAL_FRAME.search(log)


def test_a_parameter_named_like_an_option_is_not_taken_for_one(project):
    project.write("picky.py", "def train(trial):\n    return 1 / (trial.params['seed'] - trial.fold)\n")
    said = project.cli("run", "picky:train", "--cv", "2", "--param", "seed=1,2", expected=1).err
    assert "seed=1" in said.partition("Warning:")[2] and "--seed" not in said


@needs_hydra
def test_remedies_in_hydra_name_its_keys(project):
    app = project.write("app.py", "import hydra\n@hydra.main(version_base=None)\ndef main(cfg): ...\nmain()")
    said = project.python(app, "-m", "hydra/launcher=foldrunner", "hydra.launcher.gpu_memory=6", expected=1).err
    assert "hydra.launcher.gpu_memory=6 needs a unit" in said


@pytest.mark.slow
def test_a_misspelt_objective_is_named_once_in_the_error_with_a_remedy_that_helps(project):
    call = ["run", "tasks:train", "--cv", "3", "--out", "run", "--maximize"]
    progress, _, error = project.cli(*call, "dcie", expected=1).err.partition("Error: ")
    assert "resume" not in progress
    for said in (error, project.cli("status", "run").out):
        assert said.count("'dcie'") == 1 and "--maximize" in said and "resume" not in said
    project.cli(*call, "dice")
    assert project.column("attempts") == [1, 1, 1]


def test_a_run_that_ends_in_an_error_exits_with_1_although_every_trial_is_done(project):
    project.cli("run", "tasks:train", "--maximize", "dcie", "--out", "run", expected=1)
    assert project.column("status") == ["done"]
