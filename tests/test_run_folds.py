import json
import math
import os
import re
import shutil
import sys

import numpy as np
import pytest
from support.inside import meet

from foldrunner import FoldrunnerError, FoldrunnerWarning, current_trial, load_run, run_folds


def test_every_config_runs_on_every_split_in_its_own_process(capsys):
    import pandas as pd
    from sklearn.model_selection import RepeatedKFold

    def train(trial):
        assert current_trial() is trial
        assert (trial.device, trial.attempt, trial.params["roi"]) == ("cpu", 1, (8, 8))
        (trial.dir / "seen.json").write_text(json.dumps([trial.train, trial.val, trial.val_indices]))
        return {"pid": os.getpid(), "value": trial.params["lr"] * sum(trial.val), "seed": trial.seed}

    cases = list(range(10, 20))
    run = run_folds(train, cases, cv=2, repeats=2, seed=7, params={"lr": [1, 2], "roi": (8, 8)}, n_jobs=2)

    table = run.trials()
    assert run.ok
    assert run.dir.parent.name == "runs"
    assert "2 configs x 4 splits = 8 trials" in capsys.readouterr().err
    assert table["metrics.pid"].nunique() == 8
    assert table.groupby(["repeat", "fold"])["metrics.seed"].nunique().tolist() == [1] * 4
    assert table["metrics.seed"].nunique() == 4
    expected = list(RepeatedKFold(n_splits=2, n_repeats=2, random_state=7).split(cases))
    for row in table.to_dict("records"):
        train_indices, val_indices = expected[2 * row["repeat"] + row["fold"]]
        with open(f"{row['dir']}/seen.json") as file:
            assert json.load(file) == [list(train_indices + 10), list(val_indices + 10), list(val_indices)]
        assert row["metrics.value"] == row["params.lr"] * sum(val_indices + 10)
    pd.testing.assert_frame_equal(load_run(run.dir).trials(), table)


def test_summary_and_best():
    from scipy import stats

    scores = {"a": [0.7, 0.8, 0.9], "b": [0.1, 0.2, 0.6]}
    run = run_folds(lambda t: scores[t.params["m"]][t.fold], range(9), cv=3, params={"m": ["a", "b"]}, n_jobs=2)

    row = run.summary().iloc[0]
    half = stats.t.ppf(0.975, 2) * 0.1 * math.sqrt(1 / 3 + 3 / 6)
    assert row[["mean", "std", "ci_low", "ci_high"]].tolist() == pytest.approx([0.8, 0.1, 0.8 - half, 0.8 + half])
    assert row[["metric", "done", "planned", "mixed", "params.m"]].tolist() == ["score", 3, 3, False, "a"]
    best = run.best("score", mode="max")
    assert (best.params, best.mean) == ({"m": "a"}, pytest.approx(0.8))
    assert [str(path) for path in best.trial_dirs] == run.trials()["dir"][:3].tolist()
    assert run.best("score", mode="min").params == {"m": "b"}
    with pytest.raises(FoldrunnerError, match="Did you mean 'score'"):
        run.best("scor", mode="max")
    with pytest.raises(FoldrunnerError, match="'max', 'min'"):
        run.best("score", mode="highest")


def test_a_run_opens_elsewhere_without_its_pickles(project):
    import pandas as pd

    run = run_folds(lambda trial: trial.fold, [1, 2], cv=2, out="run")
    summary = run.summary()
    shutil.rmtree(run.dir / "payloads")
    shutil.move(run.dir, "moved")
    pd.testing.assert_frame_equal(load_run("moved").summary(), summary)
    with pytest.raises(FoldrunnerError, match=r"Did you mean .*moved"):
        load_run(project.path)


def test_cases_come_in_the_container_given():
    import pandas as pd

    class Lazy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index * 10

    frame = pd.DataFrame({"x": [0, 10, 20, 30]}, index=list("abcd"))
    checks = [
        ((0, 10, 20, 30), lambda val: val == (10, 30)),
        (np.arange(4) * 10, lambda val: isinstance(val, np.ndarray) and val.tolist() == [10, 30]),
        (frame, lambda val: val["x"].to_dict() == {"b": 10, "d": 30}),
        (Lazy(), lambda val: (len(val), list(val)) == (2, [10, 30])),
    ]
    for data, check in checks:
        splits = [([0, 2], [1, 3])]
        run = run_folds(lambda t, check=check: check(t.val), data, cv=splits, progress=False)
        assert run.trials()["metrics.score"].tolist() == [1]


def test_a_splitter_gets_the_groups():
    from sklearn.model_selection import GroupKFold

    cases = [{"patient": f"p{index // 2}"} for index in range(6)]

    def shared_patients(trial):
        return len({case["patient"] for case in trial.train} & {case["patient"] for case in trial.val})

    run = run_folds(shared_patients, cases, cv=GroupKFold(3), groups="patient", n_jobs=2)
    assert run.trials()["metrics.score"].tolist() == [0, 0, 0]


def test_without_data_there_is_one_trial_per_config():
    run = run_folds(lambda t: t.train is None and len(t.params["sizes"]), params=[{"sizes": [1, 2]}, {"sizes": [3]}])
    assert run.trials()[["fold", "metrics.score"]].values.tolist() == [[0, 2], [0, 1]]
    assert run.summary()["ci_low"].isna().all()


def test_returning_none_counts_the_last_reported_values():
    def train(trial):
        trial.report(0, loss=3, dice=np.float32(0.5))
        trial.report(np.int64(1), loss=np.array([2.0]))

    assert run_folds(train).trials()[["metrics.loss", "metrics.dice"]].values.tolist() == [[2, 0.5]]


def test_threads_are_divided_unless_the_user_set_them(monkeypatch):
    from foldrunner.core.system.host import usable_cores

    def threads(trial):
        meet(trial.dir.parents[2].name, trial.fold, 2)
        return int(os.environ["OMP_NUM_THREADS"])

    def seen(**options):
        return set(run_folds(threads, cv=2, n_jobs=2, **options).trials()["metrics.score"])

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert seen() == {max(1, usable_cores() // 2)}
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert seen() == {7}
    assert seen(cpus=3) == {3}


def test_the_parent_and_a_plain_trial_stay_light(project):
    project.write(
        "heavy.py", "import sys\ndef train(t):\n    return t.val and len({'numpy', 'psutil'} & {*sys.modules})"
    )
    code = "import sys, foldrunner; foldrunner.run_folds('heavy:train', range(4), cv=2, out='run'); print(*sys.modules)"
    assert not {"torch", "monai", "heavy"} & set(project.python("-c", code).out.split())
    assert project.column("metrics.score") == [0, 0]


def test_a_budget_without_a_card_warns_once():
    with pytest.warns(FoldrunnerWarning, match="gpu_memory") as caught:
        run = run_folds(lambda trial: trial.device == "cpu", cv=2, gpu_memory="6GiB")
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert run.trials()["metrics.score"].tolist() == [1, 1]
    assert run.trials()["peak_gpu_bytes"].isna().all()


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="a driver is installed")
def test_without_a_driver(project, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.warns(FoldrunnerWarning, match="driver"):
        assert run_folds(lambda trial: 1, gpu_memory="50%").ok
    with pytest.raises(FoldrunnerError, match=r"gpus=1.*driver"):
        run_folds(lambda trial: 1, gpus=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": 3}, "must be a function"),
        ({"task": ["python", "train.py"]}, "Command([...])"),
        ({"task": lambda: 1}, "must take one argument"),
        ({"task": "train.py"}, "'package.module:function'"),
        ({"task": "no_such_module:train"}, "no module 'no_such_module'"),
        ({"task": "support.inside:hangg"}, "Did you mean 'hang'?"),
        ({"params": {"lr": []}}, "empty list"),
        ({"params": {"lr": [1, 1]}}, "same config twice"),
        ({"params": {"loss": [len]}}, "params['loss'] is <built-in function len>"),
        ({"params": {"clip": math.inf}}, "JSON cannot hold"),
        ({"params": [1, 2]}, "must be a mapping"),
        ({"params": {str(n): list(range(10)) for n in range(30)}}, "limit of 100,000 trials"),
        ({"cv": 10**9}, "limit of 100,000 trials"),
        ({"gpu_memory": 6}, "needs a unit"),
        ({"gpu_memory": 0.5}, "needs a unit"),
        ({"gpu_memory": "150%"}, "at most 100%"),
        ({"memory": "lots"}, "is not a size"),
        ({"timeout": "1:30"}, "hours or minutes"),
        ({"n_jobs": -1}, "n_jobs=-1 must be a whole number"),
        ({"gpus": 1}, "gpus=1, but"),
        ({"groups": "patient"}, "data"),
        ({"rerun": "yes"}, "'failed', 'none', 'all'"),
        ({"on_change": "ignore"}, "'refuse', 'rerun', 'keep'"),
        ({"seed": None}, "seed=None"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, message):
    with pytest.raises(FoldrunnerError, match=re.escape(message)):
        run_folds(**{"task": lambda trial: 1, **arguments})
    assert os.listdir() == []


def test_current_trial_outside_a_trial():
    with pytest.raises(FoldrunnerError, match="current_trial"):
        current_trial()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_live_table(project):
    import pty
    import subprocess

    from support.inside import mark

    script = project.write_study(
        """
        def train(trial):
            trial.report(17, loss=0.25)
            print(trial.params["name"])
            if trial.fold == 1:
                wait_for_mark("seen")
        """,
        "cv=2, params={'name': ['[bold]x', 'y']}",
    )
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1"}
    process = subprocess.Popen([sys.executable, script], stderr=theirs, env=environment)
    project.processes.append(process)
    os.close(theirs)
    screen = ""
    with open(ours, "rb", buffering=0) as terminal:
        while not re.search(
            r"name=\[bold\]x +1 +running +17 +loss=0.2500 +\d+ MiB +\d+s +\d+s.*about \d+s left", screen, re.S
        ):
            screen += terminal.read(4096).decode(errors="replace")
        mark("seen")
    assert process.wait() == 0  # although its terminal has gone
