"""Searches and pruning, in real processes."""

import json
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from support.choosing_trials import longer_at_batch_1, score
from support.inside import mark, marked, marks, wait_for

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, Search, load_run, run_folds
from foldrunner.core.store.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
QUICK = {"start_method": "forkserver", "progress": False, "out": "run"}
GRID = {"x": [0.1, 0.2, 0.3, 0.9, 0.4, 0.5, 0.895]}


def race(**options):
    return run_folds(score, **{"cv": 5, "params": GRID, "maximize": "dice", "prune": "folds", **QUICK, **options})


def pruned_in(run):
    return sorted(set(run.trials().query("status == 'pruned'")["params.x"]))


def test_configs_that_are_behind_are_pruned_without_a_warning_and_are_not_ranked():
    run = race()
    assert run.ok and pruned_in(run) == [0.1, 0.2, 0.3, 0.4, 0.5]
    assert run.best().params == run.best("dice").params == run.best("loss", mode="min").params == {"x": 0.9}
    summary = run.summary().query("metric == 'dice'")
    assert summary["params.x"].tolist()[:2] == [0.9, 0.895] and summary["pruned"].tolist() == [False] * 2 + [True] * 5
    assert len(run.compare("dice")) == 1
    assert "5 of 7 configs were pruned" in (run.dir / "report.html").read_text()
    with pytest.raises(FoldrunnerError, match="mode"):
        run.best("loss")


@pytest.mark.slow
def test_a_pruning_stands_until_it_is_named_or_pruning_is_off():
    run = race(maximize=None, minimize="loss")
    before = run.trials()
    race(maximize=None, minimize="loss")
    assert run.trials()[["status", "attempts"]].equals(before[["status", "attempts"]])
    with pytest.raises(FoldrunnerError, match=r"minimize='loss'.*pruned"):
        race()
    race(maximize=None, minimize="loss", rerun=[before.query("`params.x` == 0.1")["trial"].iloc[-1]])
    assert pruned_in(run) == [0.2, 0.3, 0.4, 0.5]
    race(maximize=None, minimize="loss", prune=False)
    assert run.trials()[["status", "attempts"]].drop_duplicates().values.tolist() == [["done", 1]]


def test_a_pruned_config_comes_back_when_those_that_beat_it_fail():
    mark("broken")
    with pytest.warns(FoldrunnerWarning, match="2 of 35"):
        run = race()
    assert run.trials().query("status == 'error'")["params.x"].tolist() == [0.9, 0.895]
    assert run.best().params == {"x": 0.5}


def test_true_prunes_by_folds_alone_so_that_a_config_with_a_warm_up_wins():
    def train(trial):
        for step in range(20):
            is_warming_up = trial.params["x"] == 0.9 and step < 12
            trial.report(step, dice=(0.2 if is_warming_up else trial.params["x"]) * (1 - 0.5 ** (step + 1)))
            time.sleep(0.05 * is_warming_up)  # so that it is still running when it could be judged

    run = run_folds(train, params={"x": [0.8, 0.81, 0.82, 0.83, 0.9]}, maximize="dice", prune=True, **QUICK)
    assert run.best().params == {"x": 0.9}


def test_an_objective_alone_ranks_and_may_change():
    run = race(prune=False, cv=2, maximize=None, minimize="dice")
    assert run.best().params == {"x": 0.1} and run.summary()["params.x"].iloc[0] == 0.1
    assert race(prune=False, cv=2).best().params == {"x": 0.9}
    assert set(run.trials()["attempts"]) == {1}


def test_an_objective_that_the_first_trial_does_not_give_stops_the_run():
    with pytest.raises(RunFailed, match=r"'Dice'.*'dice', 'loss'") as caught:
        race(maximize="Dice")
    assert caught.value.run.trials()["attempts"].sum() == 1
    with pytest.raises(FoldrunnerError, match=r"'DICE'.*'dice', 'loss'"):
        race(maximize="DICE")
    assert race().ok


def test_pruning_by_steps_warns_where_nothing_is_reported():
    with pytest.warns(FoldrunnerWarning, match=r"steps.*'dice'") as caught:
        race(prune="steps", cv=1)
    assert len(caught) == 1


SCRIPT = """
    import math, os, subprocess, sys, time
    end = float(sys.argv[1])
    if end < 0.5:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
        open("pids", "w").write(f"{os.getpid()} {child.pid}")
    for epoch in range(20):
        print(f"epoch {epoch} Dice: {end * (1 - math.exp(-(epoch + 1) / 3)):.4f}")
        if end < 0.5 and epoch == 10:
            time.sleep(300)
"""


@pytest.mark.slow
def test_an_unmodified_command_is_stopped_by_its_output_with_all_its_processes(project):
    project.write("train.py", SCRIPT)
    command = Command(["python", "train.py", "{x}"], metrics={"dice": r"Dice: ([0-9.]+)"})
    run = run_folds(command, params={"x": [0.8, 0.81, 0.82, 0.83, 0.2]}, maximize="dice", prune="steps", out="run")
    assert run.trials()["status"].tolist() == ["done"] * 4 + ["pruned"] and run.ok
    assert not any(psutil.pid_exists(int(pid)) for pid in (project.path / "pids").read_text().split())
    assert run.history().groupby("params.x").size().to_dict() == {0.2: 11, 0.8: 20, 0.81: 20, 0.82: 20, 0.83: 20}


RESUMING = """
    import math, pathlib, sys, time
    end, saved = float(sys.argv[1]), pathlib.Path(sys.argv[2], "epoch")
    for epoch in range(int(saved.read_text()) if saved.exists() else 0, 20):
        print(f"Dice: {end * (1 - math.exp(-(epoch + 1) / 3)):.4f}")
        if end == 0.84 and epoch == 16:
            saved.write_text("17")
            sys.exit(1)
    time.sleep(5 * (end < 0.5))
"""


@pytest.mark.slow
def test_the_last_steps_of_a_command_that_went_on_are_not_taken_for_a_whole_training(project):
    project.write("train.py", RESUMING)
    command = Command(["python", "train.py", "{x}", "{dir}"], metrics={"dice": r"Dice: ([0-9.]+)"})
    for ends in ([0.84], [0.84, 0.8, 0.81, 0.82, 0.83, 0.2]):
        run = run_folds(command, params={"x": ends}, maximize="dice", prune="steps", retries=1, **QUICK)
    assert pruned_in(run) == [0.2]


def test_a_training_that_on_oom_has_made_longer_is_not_judged_by_the_length_of_the_others():
    params, ladder = {"x": [0.8, 0.805, 0.81, 0.815, 0.83, 0.82]}, [{"batch": 1}]
    with pytest.warns(FoldrunnerWarning, match="mixed|other parameters"):
        run = run_folds(longer_at_batch_1, cv=2, params=params, maximize="dice", prune="steps", on_oom=ladder, **QUICK)
    assert 0.82 not in pruned_in(run)


def test_a_pruned_trial_that_ignores_sigterm_gives_its_card_to_the_next(project, gpus):
    gpus.add()
    project.study(
        """
        import signal
        def train(trial):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            hold(7 * GIB)
            for step in range(20):
                trial.report(step, dice=trial.params["x"] * (1 - 0.5 ** (step + 1)))
                if trial.params["x"] < 0.5 and step == 10:
                    hang()
        """,
        "params={'x': [0.8, 0.81, 0.82, 0.2, 0.9]}, maximize='dice', prune='both'",
    )
    assert project.column("status") == ["done"] * 3 + ["pruned", "done"]


def test_a_larger_n_keeps_the_configs_and_another_space_keeps_the_results():
    from scipy import stats

    def call(space, n):
        return run_folds(score, params=Search({"x": space}, n), maximize="dice", **QUICK)

    first = call(stats.uniform(0.5, 0.2), 3).trials()
    assert call(stats.uniform(0.5, 0.2), 5).trials()[:3][["trial", "attempts"]].equals(first[["trial", "attempts"]])
    run = call(stats.uniform(0, 0.2), 2)
    assert len(run.trials()) == 7 and run.best().params["x"] < 0.2  # only this call's configs compete


def test_tpe_leaves_no_slot_idle_behind_a_slow_trial():
    from scipy import stats

    def train(trial):
        mark(f"began-{trial.id}")
        if not marked("slow"):
            mark("slow")
            wait_for(lambda: len(marks("began-*")) == 8)
        return trial.params["x"]

    search = Search({"x": stats.uniform()}, 8, sampler="tpe")
    assert run_folds(train, params=search, maximize="score", n_jobs=2, **QUICK).ok


def test_tpe_ends_when_a_small_space_is_used_up_and_keeps_its_objective():
    search = Search({"x": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.6]}, 20, sampler="tpe")
    for _ in range(2):
        run = run_folds(score, params=search, maximize="dice", **QUICK)
        assert run.ok and sorted(run.trials()["params.x"]) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    with pytest.raises(FoldrunnerError, match=r"maximize='dice'.*proposed"):
        run_folds(score, params=search, minimize="loss", **QUICK)


@pytest.mark.parametrize("folds", [1, 2])
def test_a_tpe_search_in_which_every_config_failed_has_not_used_up_its_budget(folds):
    def train(trial):
        assert not (marked("broken") and trial.fold == folds - 1)
        return trial.params["x"]

    def proposed():
        stored = RunFolder("run").manifest().configs
        return [config.params["x"] for config in stored if config.requested]

    call = {"cv": folds, "params": Search({"x": range(1000)}, 7, sampler="tpe"), "maximize": "score", **QUICK}
    mark("broken")
    with pytest.raises(RunFailed) if folds == 1 else pytest.warns(FoldrunnerWarning):
        run_folds(train, **call)
    blind = proposed()
    os.remove("broken.mark")
    run = run_folds(train, **call)
    mended = proposed()
    assert run.ok and len(mended) == len(blind) == 7
    assert [x for x in mended if x in blind] == blind[:4]
    assert len(run.trials().query("fold == 0 and status == 'done'")) == (7 if folds == 1 else 10)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device on which every write finds no space")
@pytest.mark.parametrize(
    ("choosing", "file"),
    [
        ({"params": {"x": range(4)}, "prune": "steps"}, "prunings.json"),
        ({"params": Search({"x": range(9)}, 5, sampler="tpe")}, "foldrunner.json"),
    ],
)
def test_a_full_disk_ends_no_running_trial_and_the_search_goes_on_once_there_is_room(choosing, file):
    draft = Path("run", f".{file}.draft")  # the write that fails removes it, which makes room again

    def train(trial):
        for step in range(2):
            trial.report(step, score=trial.params["x"])
        try:
            os.mkdir("first")
        except FileExistsError:
            wait_for(lambda: marked("full"))
            return
        draft.symlink_to("/dev/full")
        mark("full")
        wait_for(lambda: not draft.is_symlink())

    run = run_folds(train, maximize="score", n_jobs=2, **choosing, **QUICK)
    assert run.ok and set(run.trials()["attempts"]) == {1}


STUDY = """
    import math, random
    SEARCH = Search({"x": range(100), "depth": [1, 2]}, 9, sampler="tpe")

    def train(trial):
        mark(f"began-{os.getpid()}")
        luck = random.Random(f"{trial.id}")
        end = 1 - abs(trial.params["x"] / 100 - 0.6) + sum(trial.val) / 100 + luck.gauss(0, 0.02)
        for step in range(12):
            trial.report(step, dice=end * (1 - math.exp(-(step + 1) / 2)) + luck.gauss(0, 0.005))
"""
CHOOSING = "list(range(12)), cv=4, params=SEARCH, maximize='dice', prune='both', refit=True, n_jobs=1"


def decisions(project, out):
    manifest = json.loads((project.path / out / "foldrunner.json").read_text())
    pruned = json.loads((project.path / out / "prunings.json").read_text())["cv"]["pruned"]
    return manifest["selection"], {config: (why["split"], why["step"]) for config, why in pruned.items()}


@pytest.mark.slow
def test_a_search_that_is_killed_at_any_moment_ends_as_an_unbroken_one(project):
    project.start_study(STUDY, CHOOSING, name="unbroken.py", out="unbroken").finish()
    chance, kills = random.Random(0), 0
    while True:
        begun = len(marks("began-*")) + chance.randint(3, 7)
        process = project.start_study(STUDY, CHOOSING)
        wait_for(lambda: len(marks("began-*")) >= begun or process.poll() is not None)  # noqa: B023
        if process.poll() is not None:
            break
        time.sleep(chance.uniform(0, 0.1))  # to land anywhere in the scheduler's round
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        kills += 1
        if kills == 3:
            project.cli("resume", "run")
    process.finish()
    selection, pruned = decisions(project, "run")
    assert (selection, pruned) == decisions(project, "unbroken")
    assert kills >= 2 and pruned and len(selection["proposals"]["cv"]) == 9
    assert load_run("run").ok and load_run("run").final().params == load_run("unbroken").best().params
