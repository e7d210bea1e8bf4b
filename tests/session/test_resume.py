import functools
import os
import random
import re
import sys
import time

import pytest
from support.inside import mark, marked, wait_for, wait_for_mark

from foldrunner import FoldrunnerError, FoldrunnerWarning, load_run, run_folds


def attempts(run):
    return run.trials()["attempts"].tolist()


def test_done_trials_stay_and_added_configs_run():
    def train(trial):
        return trial.params["lr"]

    run_folds(train, cv=2, params={"lr": [1]}, out="run")
    run = run_folds(train, cv=2, params={"lr": [1, 2]}, out="run", n_jobs=2, timeout="1h")
    assert attempts(run) == [1, 1, 1, 1]
    narrowed = run_folds(train, cv=2, params={"lr": [2]}, out="run")
    assert narrowed.ok
    assert narrowed.summary()["mean"].tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")
@pytest.mark.slow
def test_rerun():
    def train(trial):
        found = len(os.listdir(trial.dir))
        (trial.dir / f"model{trial.attempt}").touch()
        assert trial.fold == 0 or marked("mended")
        return found

    def again(**options):
        return run_folds(train, cv=2, out="run", n_jobs=2, **options)

    first = again().trials()["trial"][0]
    assert attempts(again(rerun="none")) == [1, 1]
    assert attempts(again(rerun=[first])) == [2, 1]
    mark("mended")
    run = again()
    assert attempts(run) == [2, 2]
    assert run.trials()["metrics.score"].tolist() == [0, 1]  # only the failed one finds its earlier files
    assert again(rerun="all").trials()[["attempts", "metrics.score"]].values.tolist() == [[3, 0], [3, 0]]
    assert len(list(run.dir.rglob("model*"))) == 6
    with pytest.raises(FoldrunnerError, match=f"Did you mean '{first}'"):
        again(rerun=[first + "x"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: was 0, is 1"),
        ({"cv": 3}, "splits: was 1 repeat of 2 folds, is 1 repeat of 3 folds"),
        ({"cv": [([0, 1], [2, 3]), ([2, 3], [0, 1])], "groups": None}, "splits: fold . of repeat 0 has other cases"),
        ({"data": list("abXd")}, "case 2 is the first that differs, and is now 'X'"),
        ({"data": list("dcba")}, "same cases in another order"),
        ({"data": list("abcde"), "groups": None}, "data: was 4 cases, is 5"),
        ({"data": None, "groups": None}, "data: was 4 cases, is none"),
    ],
)
def test_another_identity_is_refused_with_the_difference(change, message):
    call = {"task": lambda trial: trial.fold, "data": list("abcd"), "cv": 2, "groups": [0, 1, 2, 0], "out": "run"}
    run = run_folds(**call)
    before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    with pytest.raises(FoldrunnerError, match=message):
        run_folds(**call | change)
    assert {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()} == before


def test_on_change():
    def call(value, **options):
        return run_folds(lambda trial: value, cv=2, out="run", n_jobs=2, **options)

    first = call(1).trials()["trial"][0]
    with pytest.raises(FoldrunnerError, match=r"2 done trials .* other code. Changed: captured value value"):
        call(2)
    with pytest.warns(FoldrunnerWarning, match="mixed"):
        kept = call(2, on_change="keep", rerun=[first])
    assert kept.summary()[["mean", "mixed"]].values.tolist() == [[1.5, True]]
    assert kept.best("score", mode="max").mean == 1.5
    rerun = call(2, on_change="rerun")
    assert attempts(rerun) == [2, 2]
    assert rerun.summary()[["mean", "mixed"]].values.tolist() == [[2, False]]


@pytest.mark.parametrize(
    ("form", "named"),
    [
        (lambda kind, lr: kind(lr), "captured value lr"),
        (lambda kind, lr: kind(lr).__call__, "captured value lr"),
        (lambda kind, lr: functools.partial(kind(lr), scale=1), "captured value lr"),
        (lambda kind, lr: functools.partial(kind(1), **({"scale": 2} if lr == 2 else {})), "captured values (added"),
    ],
    ids=["object", "method", "partial", "new keyword"],
)
def test_a_refusal_names_what_changed_in_a_callable_object(form, named):
    class Trainer:
        def __init__(self, lr):
            self.lr, self.epochs, self.made = lr, 3, time.time()

        def __getstate__(self):
            return {"lr": self.lr, "epochs": self.epochs}

        def __call__(self, trial, scale=1):
            return self.lr * scale

    run_folds(form(Trainer, 1), out="run")
    assert attempts(run_folds(form(Trainer, 1), out="run")) == [1]
    with pytest.raises(FoldrunnerError, match=rf"Changed: {re.escape(named)}[^,]*, task\."):
        run_folds(form(Trainer, 2), out="run")


STUDY = '''
import importlib, sys
from foldrunner import run_folds
import model

sys.setrecursionlimit(2000)
EPOCHS = 3
NAMES = {"a", "b", "c", "d"}
GRID = {"lr": [1]}

def unused():
    return "unused"

def helper():
    return 10

def train(trial):
    """Trains."""
    from lazy import deep
    out = helper() + EPOCHS + width + len(NAMES) + trial.params["lr"]
    return out + model.SIZE + deep.VALUE + importlib.import_module("dyn" + "amic").VALUE

if __name__ == "__main__":
    width = 5
    out = "run"
    run = run_folds(train, params=GRID, out=out)
'''


@pytest.fixture
def finished_study(project):
    project.write("study.py", STUDY)
    project.write("model.py", "import layers\nSIZE = 1\nif __name__ == '__main__':\n    print('self-test')")
    project.write("layers.py", "WIDTH = 1")
    project.write("lazy/deep.py", "VALUE = 1")
    project.write("dynamic.py", "VALUE = 1")
    project.python("study.py")


@pytest.mark.usefixtures("finished_study")
def test_changes_that_count_are_named(project):
    for file, old, new in [
        ("study.py", "return 10", "return 11"),
        ("study.py", "EPOCHS = 3", "EPOCHS = 4"),
        ("study.py", "width = 5", "width = 6"),
        ("study.py", "2000", "3000"),
        ("layers.py", "1", "2"),
        ("lazy/deep.py", "1", "2"),
        ("dynamic.py", "1", "2"),
    ]:
        project.edit(file, old, new)
    assert (
        "Changed: assignment EPOCHS, function helper, module dynamic, module layers, module lazy.deep, "
        "the script's top level, value width."
    ) in project.python("study.py", expected=1).err


@pytest.mark.usefixtures("finished_study")
def test_changes_that_do_not_count(project):
    for file, old, new in [
        ("study.py", "def helper():", "# A comment.\n\n\ndef helper():  # another"),
        ("study.py", '"""Trains."""', '"""Trains well."""'),
        ("study.py", '"unused"', '"still unused"'),
        ("study.py", "[1]", "[1, 2]"),
        ("study.py", 'out = "run"', 'out = "./run"'),
        ("study.py", "out=out)", "out=out, retries=1)\n    print(run.dir)"),
        ("model.py", "self-test", "other"),
        ("layers.py", "WIDTH = 1", "# Why.\nWIDTH = (\n    1\n)"),
    ]:
        project.edit(file, old, new)
    project.python("study.py")
    assert project.column("attempts") == [1, 1]
    assert not load_run("run").summary()["mixed"].any()


@pytest.mark.torch
@pytest.mark.slow
def test_a_monai_script_with_unseeded_objects_resumes(project):
    project.write_study(
        """
        import torch
        from monai.data import CacheDataset
        from monai.transforms import Compose, EnsureType, RandFlip
        augment = Compose([EnsureType(), RandFlip()])
        model = torch.nn.Linear(2, 2)
        def train(trial):
            return model(augment(trial.val[0])).sum()
        """,
        "CacheDataset([torch.ones(1, 2)] * 2, augment), cv=[([0], [1])]",
    )
    project.python("study.py")
    project.python("study.py")
    assert project.trials()[["status", "attempts"]].values.tolist() == [["done", 1]]


def test_a_module_edited_in_mid_run_changes_nothing_until_the_next_call(project):
    project.write("model.py", "SIZE = 1")
    process = project.start_study(
        """
        import model
        def train(trial):
            mark("imported")
            wait_for_mark("edited")
            return {"score": model.SIZE + 0 * trial.params["lr"]}
        """,
        "params={'lr': [1, 2]}",
    )
    wait_for_mark("imported")
    project.edit("model.py", "1", "22")
    mark("edited")
    assert "mixed" not in process.finish().err
    assert load_run("run").summary()[["mean", "mixed"]].values.tolist() == [[1, False], [1, False]]
    assert "Changed: module model." in project.python("study.py", expected=1).err


@pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")
@pytest.mark.parametrize(("on_change", "found", "mixed"), [("refuse", 0, False), ("keep", 1, True)])
def test_new_code_builds_on_a_failed_trials_files_only_if_told_to(on_change, found, mixed):
    def call(mended):
        def train(trial):
            files = len(os.listdir(trial.dir))
            (trial.dir / "checkpoint").touch()
            assert mended
            return files

        return run_folds(train, out="run", on_change=on_change)

    with pytest.raises(FoldrunnerError, match="No trial is done"):
        call(False)
    assert call(True).summary()[["mean", "mixed"]].values.tolist() == [[found, mixed]]


@pytest.mark.slow
def test_a_second_writer_is_refused_but_a_dead_ones_lock_is_not(project):
    first = project.start_study(
        """
        def train(trial):
            mark("started")
            if trial.attempt == 1:
                hang()
            return 1
        """
    )
    wait_for_mark("started")
    assert f"is in use by process {first.pid}" in project.python("study.py", expected=1).err
    assert project.column("status") == ["running"]
    first.kill()
    project.python("study.py")
    assert project.column("status") == ["done"]


def test_a_foreign_folder_is_left_alone(project):
    project.write("thesis/chapter.tex", "text")
    for out, message in [("thesis", "not a run folder"), ("thesis/chapter.tex", "it is a file")]:
        with pytest.raises(FoldrunnerError, match=message):
            run_folds(lambda trial: 1, out=out)
    assert os.listdir("thesis") == ["chapter.tex"]


def test_a_newer_format_is_refused(project):
    run_folds(lambda trial: 1, out="run")
    project.edit("run/foldrunner.json", '"format":3', '"format":99')
    with pytest.raises(FoldrunnerError, match=r"format 99.*upgrade"):
        load_run("run")


@pytest.mark.slow
def test_killing_the_parent_at_random_moments_changes_nothing(project):
    import pandas as pd

    body = """
        import random
        def train(trial):
            return {"draw": random.random() * trial.params["lr"], "val": sum(trial.val)}
    """
    arguments = "range(12), cv=[(range(n), range(n, 12)) for n in range(1, 7)], params={'lr': [1, 2, 3, 4]}, n_jobs=2"
    project.start_study(body, arguments, name="whole.py", out="whole").finish()
    script = project.write_study(body, arguments)
    draw, attempts_when_done, interrupted = random.Random(0), {}, 0
    for _ in range(8):
        process = project.start(sys.executable, script)
        wait_for(lambda p=process: os.path.exists("run") and (not interrupted or p.err or p.poll() is not None))  # noqa: B023
        time.sleep(draw.uniform(0, 0.4) if interrupted else 0)  # the random moment
        process.kill()
        interrupted += process.wait() != 0
        if os.path.exists("run/foldrunner.json"):
            done = load_run("run").wait().trials().query("status == 'done'")
            attempts_when_done = dict(zip(done["trial"], done["attempts"], strict=True)) | attempts_when_done
    project.python(script)

    assert interrupted >= 3
    assert attempts_when_done.items() <= project.trials().set_index("trial")["attempts"].to_dict().items()
    pd.testing.assert_frame_equal(load_run("run").summary(), load_run("whole").summary())


def test_a_module_that_is_generated_in_a_temporary_folder_is_not_the_projects():
    def train(trial):
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/generated.py", "w") as file:
                file.write("VALUE = 1")
            sys.path.append(folder)
            return __import__("generated").VALUE

    assert not run_folds(train, cv=2, out="run").summary()["mixed"].any()
    assert attempts(run_folds(train, cv=2, out="run")) == [1, 1]
