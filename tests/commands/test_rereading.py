"""Changed patterns read a command's logs again, instead of training."""

import json

import pytest

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, Slurm, load_run, run_folds

DICE, LOSS, WRONG = {"dice": r"Dice: (\S+)"}, {"loss": r"Loss: (\S+)"}, {"dice": r"DSC (\S+)"}


@pytest.fixture(autouse=True)
def script(project):
    project.write("train.sh", """echo Loss: 2; echo Dice: 0.$1; echo '{"epochs": 9}' > $2/metrics.json\n""")


def run(metrics, **options):
    return run_folds(Command(["sh", "train.sh", "{fold}", "{dir}"], metrics=metrics), cv=2, out="run", **options)


def fail(metrics, **options):
    with pytest.raises(RunFailed, match=r"(?s)pattern.*'dice'.*\bout\b"):
        run(metrics, **options)


def test_a_corrected_pattern_costs_no_training(project, capsys):
    fail(WRONG)
    assert run(DICE).ok
    assert "logs of 2" in capsys.readouterr().err
    assert run(DICE).summary()["mixed"].tolist() == [False, False]
    assert "logs of" not in capsys.readouterr().err
    assert project.column("metrics.dice") == [0, 0.1] and project.column("attempts") == [1, 1]
    assert project.trials()["error"].isna().all()


def test_done_trials_gain_a_metric_but_lose_one_only_when_told_to(project):
    run(DICE)
    for file in project.path.glob("run/**/metrics.json"):
        file.unlink()
    assert set(run(DICE | LOSS).summary()["metric"]) == {"dice", "loss", "epochs"}
    with pytest.raises(FoldrunnerError, match="metric patterns"):
        run(LOSS)
    assert set(run(LOSS, on_change="rerun").summary()["metric"]) == {"loss", "epochs"}
    assert project.column("attempts") == [1, 1]


def test_a_correction_that_is_wrong_too_is_refused(project):
    fail(WRONG)
    with pytest.raises(FoldrunnerError, match=r"(?s)output\.log.*'dice'.*rerun='all'"):
        run({"dice": r"dice (\S+)"})
    assert project.column("attempts") == [1, 1]
    fail({"dice": r"dice (\S+)"}, rerun="all")
    assert project.column("attempts") == [2, 2]


def test_a_wrong_pattern_leaves_done_trials_alone():
    before = run(DICE).trials()
    with pytest.raises(FoldrunnerError, match="metric patterns"):
        run(WRONG)
    assert load_run("run").trials().equals(before)


def test_old_logs_never_pass_for_an_edited_scripts(project):
    fail(WRONG)
    project.edit("train.sh", "0.$1", "1.$1")
    run(DICE)
    assert project.column("metrics.dice") == [1, 1.1] and project.column("attempts") == [2, 2]


def test_a_trial_that_did_not_finish_runs_again(project):
    project.write("train.sh", "echo Dice: 0.$1; [ $1 = 0 ] || [ -e mended ]\n")
    fail(WRONG)
    project.write("mended", "")
    assert run(DICE).ok and project.column("attempts") == [1, 2]


def test_keep_and_rerun_mean_what_they_say(project):
    first = run(DICE).trials()["trial"][0]
    with pytest.warns(FoldrunnerWarning, match="mixed"):
        assert "metrics.loss" not in run(DICE | LOSS, on_change="keep").trials()
    run(DICE | LOSS, rerun=[first])
    assert project.column("attempts") == [2, 1] and project.column("metrics.loss") == [2, 2]


def test_an_accepted_correction_is_not_refused_later_for_the_logs_that_it_left(project):
    project.write("train.sh", "if [ $1 = 0 ] || [ -e mended ]; then echo Dice: 0.25; fi\n")
    fail(WRONG)
    run(DICE, executor=Slurm(dry_run=True))
    assert "0.25" in (project.path / "run/summary.csv").read_text()
    project.write("mended", "")
    assert run(DICE).ok and project.column("attempts") == [1, 2]


def test_an_unfinished_trial_keeps_its_files_when_only_patterns_change(project):
    project.write("train.sh", "[ -e $2/checkpoint ] && echo Dice: 1 && exit; touch $2/checkpoint; exit 1\n")
    with pytest.raises(RunFailed, match="status 1"):
        run(WRONG)
    assert run(DICE).summary()[["mean", "mixed"]].to_numpy().tolist() == [[1, False]]


def test_a_trial_that_was_refused_memory_trains_again(project):
    fail(WRONG)
    first = min(project.path.glob("run/trials/*/attempt-1/result.json"))
    first.write_text(json.dumps(json.loads(first.read_text()) | {"allocator_ooms": 1}))
    assert run(DICE).ok and project.column("attempts") == [2, 1]


def test_failed_configs_that_are_not_asked_for_play_no_part(project):
    fail(WRONG, params={"model": "a"})
    with pytest.raises(RunFailed, match=r"pattern.*'dice'"):
        run({"dice": r"dice (\S+)"}, params={"model": "b"})
    assert project.column("params.model") == ["b", "b"]
