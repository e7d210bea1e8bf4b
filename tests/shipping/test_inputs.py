"""What trials read beside their code, and the work that a change must not cost."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.inside import mark, marked

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, run_folds
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.usage_files import InputStore
from foldrunner.shipping.environment import arguments_digest


def column(run, name):
    return run.trials()[name].tolist()


@pytest.mark.slow
def test_listed_files_count_by_content_even_if_python_never_opens_them(project):
    project.write("a/list.csv", "image\n0.nii\n1.nii\n")
    project.write("a/0.nii", "1"), project.write("a/1.nii", "1")

    def call(folder, **options):
        def sizes(cases):
            return {case["image"]: os.path.getsize(case["image"]) for case in cases}

        task = lambda trial: trial.shared[trial.val[0]["image"]]  # noqa: E731
        return run_folds(task, f"{folder}/list.csv", cv=[([0], [1]), ([1], [0])], prepare=sizes, out="run", **options)

    call("a")
    shutil.copytree("a", "b", copy_function=shutil.copyfile)
    assert column(call("b"), "attempts") == [1, 1]
    assert column(call("b", rerun=column(call("b"), "trial")[:1]), "metrics.score") == [
        1,
        1,
    ]  # with prepare's new paths
    project.write("b/1.nii", "22")
    with pytest.raises(FoldrunnerError, match=r"b/1\.nii"):
        call("b")
    with pytest.warns(FoldrunnerWarning) as caught:
        assert column(call("b", on_change="keep"), "mixed") == [True, True]
    assert "b/1.nii" in str(caught[0].message) and "0.nii" not in str(caught[0].message)
    assert call("b", on_change="rerun").trials()[["metrics.score", "mixed"]].values.tolist() == [[2, False], [1, False]]


def test_only_the_variables_that_the_task_reads_count_and_no_value_is_stored(monkeypatch):
    def train(trial):
        return len(os.environ["MODEL_KEY"]) + len(os.getenv("SLURM_JOB_NAME")) + bool(dict(os.environ))

    for name in ("MODEL_KEY", "SLURM_JOB_NAME", "UNREAD"):
        monkeypatch.setenv(name, "first-" + "value")
    run_folds(train, out="run")
    monkeypatch.setenv("SLURM_JOB_NAME", "other"), monkeypatch.setenv("UNREAD", "other")
    assert column(run_folds(train, out="run"), "mixed") == [False]
    monkeypatch.setenv("MODEL_KEY", "other")
    with pytest.raises(FoldrunnerError, match="variable MODEL_KEY"):
        run_folds(train, out="run")
    assert not any(b"first-" + b"value" in path.read_bytes() for path in Path("run/inputs").iterdir())


def test_a_file_that_changes_between_two_trials_fails_the_call_unless_it_is_accepted(project):
    def train(trial):
        value = int(Path("value.dat").read_text())
        os.system("echo 22 > $(echo value).dat" if trial.fold == 0 else "true")  # as if by someone else
        with open("cache.dat", "a+") as file:  # which trials write, and so does not count
            file.write("x")
        return value + 0 * len(Path("cache.dat").read_text())

    project.write("value.dat", "1")
    with pytest.raises(RunFailed) as failed:
        run_folds(train, cv=2, out="run")
    assert "value.dat" in str(failed.value) and "cache.dat" not in str(failed.value)
    with pytest.warns(FoldrunnerWarning):
        assert column(run_folds(train, cv=2, out="run", on_change="keep"), "mixed") == [True, True]


def test_each_file_is_recorded_once_and_each_trial_keeps_its_versions(project):
    import pandas as pd

    def train(trial):
        return sum(len(Path(f"{number}.dat").read_text()) for number in list(range(20)) * 3) + bool(pd.__name__)

    for number in range(20):
        project.write(f"{number}.dat", "x")
    folder = RunFolder(run_folds(train, cv=2).dir)
    assert sum(path.read_text().count("7.dat") for path in folder.path.glob("**/*.json*")) == 2  # and 17.dat
    result = folder.trial(folder.manifest().trials()[0].id).attempt(1).result()
    assert InputStore(folder).read(result.inputs).versions["pandas"] == pd.__version__


@pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")
def test_a_done_result_stands_until_its_replacement_is_done():
    def call(value):
        def train(trial):
            (trial.dir / "model").write_text(str(value))
            return 1 / value

        return run_folds(train, out="run", on_change="rerun")

    def shown(run):
        (row,) = run.trials().to_dict("records")
        return row["metrics.score"], Path(row["dir"], "model").read_text(), row["mixed"], run.ok

    call(1)
    with pytest.raises(RunFailed, match="ZeroDivisionError") as failure:
        call(0)
    assert shown(failure.value.run) == (1, "1", True, False)
    assert shown(call(1)) == (1, "1", False, True)
    assert shown(call(2)) == (0.5, "2", False, True)
    assert shown(call(1)) == (1, "1", False, True)
    assert len(list(Path("run").glob("trials/*/attempt-*"))) == 3


@pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")
def test_a_checkpoint_is_set_aside_only_if_asked_for_and_comes_back(capfd):
    def call(version, **options):
        def train(trial):
            state = trial.load_checkpoint() or version * 10 + trial.attempt
            trial.save_checkpoint(state)
            assert marked("mended")
            return state

        return run_folds(train, out="run", **options)

    with pytest.raises(RunFailed):
        call(1)
    with pytest.raises(FoldrunnerError, match=r"1 checkpoint .*captured value version"):
        call(2)
    with pytest.raises(RunFailed):
        call(2, on_change="rerun")
    assert "Starting afresh: 1 unfinished trial" in " ".join(capfd.readouterr().err.split())
    mark("mended")
    assert call(1).trials()[["metrics.score", "mixed"]].values.tolist() == [[11, False]]


def test_a_commands_scripts_and_config_are_those_of_the_call(project):
    project.write("go.sh", f'exec {sys.executable} "$(dirname "${{BASH_SOURCE[0]}}")/train.py" 1 "$@"')
    project.write("helper.py", "VALUE = 1")
    project.write("config.yaml", "1")
    project.write(
        "train.py",
        """
        import os, sys, helper
        assert __file__.endswith("/train.py") and __name__ == "__main__"
        print("sum", 1 + helper.VALUE + int(sys.argv[1]) + int(open("config.yaml").read()))
        if sys.argv[2] == "0":
            os.system("sed -i 's/1/77/g' go.sh train.py config.yaml; rm helper.py")
        """,
    )
    run = run_folds(Command(["bash", "go.sh", "{fold}"], metrics={"sum": r"sum (\d+)"}), cv=2)
    assert run.trials()[["metrics.sum", "mixed"]].values.tolist() == [[4, False]] * 2


@pytest.mark.slow
def test_settings_and_variables_outlast_the_caller_but_not_an_edit(project):
    project.write("a_user.py", "from config import *\nowner = 1")
    project.write(
        "config.py",
        """
        import os, types
        class CFG:
            depth = 1
            lr = 1
        PID = os.getpid()
        cfg = types.SimpleNamespace(names=["a"], owner=os.getpid())
        """,
    )
    project.write(
        "study.py",
        """
        import os, numpy, config, a_user
        from foldrunner import run_folds
        from support.inside import *
        def train(trial):
            assert a_user.PID == config.PID == config.cfg.owner != os.getpid() and numpy.geterr()["divide"] == "raise"
            mark("checked")
            assert marked("mended")
            return dict(a=config.CFG.depth, b=config.CFG.lr, c=len(config.cfg.names), d=int(os.environ["LEVEL"]))
        if __name__ == "__main__":
            for name, value in {"lr": 7}.items():
                setattr(config.CFG, name, value)
            config.cfg.names.append("b")
            os.environ["LEVEL"] = "5"
            numpy.seterr(divide="raise")
            run_folds(train, out="run")
        """,
    )
    project.python("study.py", expected=1)
    assert marked("checked")
    mark("mended")
    project.edit("config.py", "depth = 1", "depth = 33")
    project.cli("resume", "run")
    assert project.trials().filter(like="metrics.").values.tolist() == [[33, 7, 2, 5]]
    assert "Warning" not in project.python("study.py").err


def test_a_moved_project_keeps_its_results_although_its_cases_hold_its_path(project):
    project.write("a/data/0.nii", "1"), project.write("a/data/1.nii", "1")
    project.write(
        "a/study.py",
        """
        import pathlib
        from foldrunner import run_folds
        ROOT = pathlib.Path(__file__).parent
        if __name__ == "__main__":
            cases = [{"image": path} for path in sorted(ROOT.glob("data/*"))]
            train = lambda trial: int(trial.val[0]["image"].read_text())
            run_folds(train, cases, cv=[([0], [1]), ([1], [0])], out=ROOT / "run")
        """,
    )
    project.python("a/study.py")
    os.rename("a", "b")
    assert "Warning" not in project.python("b/study.py").err
    assert project.column("attempts", "b/run") == [1, 1]


def test_a_rerun_says_whether_code_or_inputs_changed(project, capfd):
    def call(factor, value):
        project.write("value.dat", value)
        run_folds(lambda trial: factor * int(Path("value.dat").read_text()), out="run", on_change="rerun")
        return capfd.readouterr().err

    call(1, "1")
    assert "came from other inputs. Changed: file " in call(1, "22")
    assert "came from other code. Changed: captured value factor" in call(2, "22")
    assert "came from other code and inputs. " in call(3, "333")


@pytest.mark.parametrize(
    ("condition", "counts"),
    [('__name__ == "__main__"', False), ('__name__ != "__main__"', True), ('__name__.startswith("sca")', True)],
)
def test_a_block_of_an_imported_module_counts_unless_it_is_for_a_script_alone(project, condition, counts):
    project.write("scales.py", f"SCALE = 1\nif {condition}:\n    SCALE = 20\n")
    project.study("def train(trial):\n    import scales\n    return scales.SCALE")
    project.edit("scales.py", "20", "300")
    assert ("scales" in project.python("study.py", expected=int(counts)).err) == counts


def test_the_word_after_an_option_of_the_run_counts_only_if_that_takes_no_value():
    def digest(*words):
        return arguments_digest(["study.py", *words], "/project")

    assert digest("--n-jobs", "1", "small") == digest("--n-jobs=2", "small") == digest("--fail-fast", "small")
    assert digest("--fail-fast", "small") != digest("--fail-fast", "large")


def test_a_flag_with_the_name_of_an_option_counts_unless_the_call_passes_it_on():
    def digest(*words, **options):
        return arguments_digest(["study.py", *words], "/project", Options(**options), Policy())

    assert digest("--memory", "1") != digest("--memory", "7")
    assert digest("--memory", "1", memory="8GiB") != digest("--memory", "7", memory="8GiB")
    assert digest("--restarts=3") != digest("--restarts=5")
    assert digest("--memory", "8GiB", "--timeout=90", memory="8GiB", timeout=90) == digest()
    assert digest("--retries", "0") == digest("--retries", "2", retries=2) == digest()


def test_a_process_can_leave_several_notices():
    attempt = AttemptFolder(Path())
    for text in ("one", "another", "one"):
        attempt.leave_notice(text)
    assert sorted(attempt.events.values("notice")) == ["another", "one"]


def test_a_captured_setting_that_is_named_like_a_secret_counts(monkeypatch):
    def call(model):
        monkeypatch.setenv("MODEL_KEY", model)
        return run_folds(lambda trial, name=model: len(name), cv=1, out="run")

    call("efficientnet")
    with pytest.raises(FoldrunnerError, match="on_change"):
        call("densenet121")


def masked(flags):
    return np.ma.array([1.0, 2.0, 3.0, 4.0], mask=flags * 2)


def graded(flags):
    return pd.DataFrame({"grade": pd.Categorical([True, False] * 2, categories=flags)})


@pytest.mark.parametrize("make", [masked, graded])
@pytest.mark.parametrize("is_the_data", [False, True])
def test_a_mask_and_the_order_of_categories_count(make, is_the_data):
    def call(value):
        if is_the_data:
            return run_folds(lambda trial: len(trial.val), value, cv=[([0, 1], [2, 3])], allow_leakage=True, out="run")
        return run_folds(lambda trial: len(value), cv=1, out="run")

    call(make([True, False]))
    assert column(call(make([True, False])), "attempts") == [1]
    with pytest.raises(FoldrunnerError, match="on_change"):
        call(make([False, True]))


def test_a_result_whose_record_of_inputs_is_lost_is_not_taken_for_current():
    run_folds(lambda trial: 1, cv=1, out="run")
    shutil.rmtree("run/inputs")
    with pytest.raises(FoldrunnerError, match="lost"):
        run_folds(lambda trial: 1, cv=1, out="run")


@pytest.mark.parametrize("folder", [".atlases", ".cache/atlases"])
def test_a_hidden_folder_of_home_counts_if_the_user_names_it_and_not_if_it_is_a_librarys(project, monkeypatch, folder):
    monkeypatch.setenv("HOME", str(project.path.parent))
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"), prepend=os.pathsep)
    project.write("site-packages/plots.py", "import pathlib\n(pathlib.Path.home() / '.config/plots/f').read_text()")
    project.write("../.config/plots/f", "serif"), project.write(f"../{folder}/0.txt", "1")
    body = f"""
        import pathlib
        def train(trial):
            __import__("plots")
            return int(pathlib.Path.home().joinpath(*{folder.split("/")}, f"{{trial.fold}}.txt").read_text())
    """
    project.study(body)
    project.write("../.config/plots/f", "sans")
    project.study(body)
    project.write(f"../{folder}/0.txt", "2")
    assert "0.txt" in project.study(body, expected=1).err


@pytest.mark.parametrize(
    ("imports", "called"),
    [("from loops import run_folds", "run_folds"), ("import loops", "loops.run_folds")],
)
def test_the_arguments_of_a_users_own_run_folds_are_code(project, imports, called):
    project.write("loops.py", "def run_folds(epochs):\n    return epochs")
    project.write("model.py", f"{imports}\ndef fit():\n    return {called}(1)")
    script = f"""
        import foldrunner, model
        {imports}
        def train(trial):
            return model.fit() + {called}(10)
        if __name__ == "__main__":
            foldrunner.run_folds(train, out="run", on_change="rerun")
    """
    project.python(project.write("study.py", script))
    project.edit("model.py", "(1)", "(2)")
    project.python("study.py")
    assert project.column("metrics.score") == [12]
    project.edit("study.py", "(10)", "(20)")
    project.python("study.py")
    assert project.column("metrics.score") == [22]
