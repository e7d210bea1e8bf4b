"""The joblib backend, with scikit-learn and real processes."""

import importlib
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from joblib import Parallel, delayed, parallel_config
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from support.inside import GIB, hang, mark, marks, meet, wait_for_mark

import foldrunner.integrations.joblib  # noqa: F401
from foldrunner import FoldrunnerError, load_run

X, Y = make_classification(200, random_state=0)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("JOBLIB_TEMP_FOLDER", str(tmp_path / "scratch"))
    yield tmp_path / "scratch"
    assert "foldrunner" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_cross_validate_gives_the_same_scores_from_fresh_processes(scratch):
    scoring = {"accuracy": "accuracy", "pid": lambda *_: os.getpid()}
    plain = cross_validate(LogisticRegression(), X, Y, cv=2, scoring=scoring)
    with parallel_config(backend="foldrunner"):
        ours = cross_validate(LogisticRegression(), X, Y, cv=2, scoring=scoring, return_estimator=True)
    assert ours["test_accuracy"].tolist() == plain["test_accuracy"].tolist()
    assert len({*ours["test_pid"], os.getpid()}) == 3
    assert ours["estimator"][0].predict(X).shape == (200,)
    assert os.listdir(scratch) == []


@pytest.mark.slow
def test_a_search_gives_the_same_scores_and_refits_without_a_process_per_tree():
    def search():
        return GridSearchCV(RandomForestClassifier(5, random_state=0), {"max_depth": [1, 4]}, cv=2).fit(X, Y)

    with parallel_config(backend="foldrunner", n_jobs=2, out="kept"):
        ours = search()
    assert ours.cv_results_["mean_test_score"].tolist() == search().cv_results_["mean_test_score"].tolist()
    (folder,) = Path("kept").iterdir()
    assert load_run(folder).trials()["status"].tolist() == ["done"] * 4
    assert not list(folder.rglob("input.pickle"))


def test_one_at_a_time_is_still_isolated_and_output_is_passed_on(capsys):
    def call(number):
        print("note", number, file=sys.stderr)
        earlier = [int(pid) for pid in marks("pid-*")]
        mark(f"pid-{number}", os.getpid())
        return number, any(map(psutil.pid_exists, earlier)), np.random.random()

    with parallel_config(backend="foldrunner"):
        results = Parallel(n_jobs=1, pre_dispatch=2)(delayed(call)(number) for number in range(3))
    assert [result[:2] for result in results] == [(0, False), (1, False), (2, False)]
    assert len({*marks("pid-*"), str(os.getpid())}) == 4
    assert len({draw for _, _, draw in results}) == 3
    assert "note 2" in capsys.readouterr().err


@pytest.mark.parametrize("given_to", ["parallel_config", "Parallel"])
def test_the_initializer_runs_in_each_calls_process_before_the_call_is_loaded(project, monkeypatch, given_to):
    def initialize(name, value):
        mark(f"initialized-{os.getpid()}", os.getpid())
        os.environ[name] = value

    source = "import os\nAT_IMPORT = os.environ.get('SITE')\ndef call():\n    return AT_IMPORT, os.getpid()"
    monkeypatch.syspath_prepend(project.write(f"of_{given_to}.py", source).parent)
    call = importlib.import_module(f"of_{given_to}").call
    given = {"parallel_config": {"initializer": print}, "Parallel": {}}
    given[given_to] = {"initializer": initialize, "initargs": ("SITE", "north")}
    with parallel_config(backend="foldrunner", **given["parallel_config"]):
        sites, pids = zip(*Parallel(**given["Parallel"])(delayed(call)() for _ in range(2)), strict=True)
    assert sites == ("north", "north") and "SITE" not in os.environ
    assert sorted(map(int, marks("initialized-*"))) == sorted(pids)


def test_an_initializers_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        Parallel(backend="foldrunner", initializer=divmod, initargs=(1, 0))([delayed(mark)("called")])
    assert marks("called") == []


def test_a_limit_that_is_given_to_parallel_itself_holds():
    with pytest.raises(FoldrunnerError, match="ram_oom"):
        Parallel(backend="foldrunner", memory="2MiB")([delayed(hang)()])


def test_two_generators_can_be_open_at_once():
    with parallel_config(backend="foldrunner"):
        first, second = (Parallel(return_as="generator")([delayed(meet)("both", name, 2)]) for name in "ab")
        assert [*first, *second] == [None, None]


def test_an_exception_keeps_its_type_and_frames_and_stops_the_rest():
    def diverge():
        wait_for_mark("hanging")
        raise ArithmeticError("diverged")

    def linger():
        mark("hanging", os.getpid())
        hang()

    with parallel_config(backend="foldrunner", n_jobs=2), pytest.raises(ArithmeticError, match="diverged") as caught:
        Parallel()([delayed(linger)(), delayed(diverge)()])
    assert "in diverge\n" in "".join(traceback.format_exception(caught.value))
    assert not psutil.pid_exists(int(marks("hanging")[0]))


def test_a_killed_call_is_retried_and_then_named():
    def die():
        mark(f"died-{os.getpid()}")
        os.kill(os.getpid(), signal.SIGKILL)

    with parallel_config(backend="foldrunner", retries=1), Parallel() as parallel:
        with pytest.raises(FoldrunnerError, match="killed by SIGKILL") as caught:
            parallel([delayed(die)()])
        assert parallel([delayed(abs)(-1)]) == [1]
    assert len(marks("died-*")) == 2
    assert Path(str(caught.value).rpartition("Log: ")[2]).exists()


def test_calls_share_a_card_under_their_budget_from_a_script_without_a_guard(project, gpus):
    gpus.add(8 * GIB)
    script = """
        import joblib
        import foldrunner.integrations.joblib
        from support.inside import *

        def fit(number, size):
            meet("fits", number, 2)
            hold(size)
            return hang() if size > 3 * GIB else number

        with joblib.parallel_config(backend="foldrunner", gpu_memory="3GiB"):
            print(joblib.Parallel()(joblib.delayed(fit)(number, GIB) for number in range(2)))
            joblib.Parallel()([joblib.delayed(fit)(2, 4 * GIB)])
        """
    ended = project.python(project.write("search.py", script), expected=1)
    assert ended.out == "[0, 1]\n"
    assert "gpu_oom" in ended.err.partition("TrialFailed")[2]


@pytest.mark.parametrize(
    ("options", "argument", "message"),
    [
        ({"gpu_memory": "4"}, 1, "needs a unit"),
        ({"gpu_memroy": "4GiB"}, 1, "Did you mean 'gpu_memory'"),
        ({"on_oom": [{"batch": 1}]}, 1, "takes no on_oom"),
        ({"gpus": 1}, 1, "gpus=1"),
        ({"initializer": "setup"}, 1, "must be a function"),
        ({"initializer": print, "initargs": 3}, 1, "must be a tuple"),
        ({"initializer": print, "initargs": [threading.Lock()]}, 1, "initializer cannot be sent"),
        ({}, threading.Lock(), "cannot be pickled"),
    ],
)
def test_bad_input_is_refused_before_any_call(options, argument, message, scratch):
    with pytest.raises(FoldrunnerError, match=message), parallel_config(backend="foldrunner", **options):
        Parallel()([delayed(mark)("called", argument)])
    assert marks("called") == []
    assert os.listdir(scratch) == []
