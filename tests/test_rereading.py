"""Changed patterns read a command's logs again, instead of training."""

import pytest

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, load_run, run_folds

DICE, LOSS, WRONG = {"dice": r"Dice: (\S+)"}, {"loss": r"Loss: (\S+)"}, {"dice": r"DSC (\S+)"}


@pytest.fixture(autouse=True)
def script(project):
    project.write("train.sh", """echo Loss: 2; echo Dice: 0.$1; echo '{"epochs": 9}' > $2/metrics.json\n""")


def run(metrics, **options):
    return run_folds(Command(["sh", "train.sh", "{fold}", "{dir}"], metrics=metrics), cv=2, out="run", **options)


def fail(metrics, **options):
    with pytest.raises(RunFailed, match=r"(?s)matched nothing.*logs are read again"):
        run(metrics, **options)


def test_a_corrected_pattern_costs_no_training(project, capsys):
    fail(WRONG)
    assert run(DICE).ok
    assert "read from the logs of 2 finished trials" in capsys.readouterr().err
    assert run(DICE).summary()["mixed"].tolist() == [False, False]
    assert "read from the logs" not in capsys.readouterr().err
    assert project.column("metrics.dice") == [0, 0.1] and project.column("attempts") == [1, 1]
    assert project.trials()["error"].isna().all()


def test_done_trials_gain_and_lose_patterns_but_keep_their_other_metrics(project):
    run(DICE)
    for file in project.path.glob("run/**/metrics.json"):
        file.unlink()
    assert set(run(DICE | LOSS).summary()["metric"]) == {"dice", "loss", "epochs"}
    assert set(run(LOSS).summary()["metric"]) == {"loss", "epochs"}
    assert project.column("attempts") == [1, 1]


def test_a_correction_that_is_wrong_too_is_refused(project):
    fail(WRONG)
    with pytest.raises(FoldrunnerError, match=r"(?s)output\.log, the pattern for 'dice'.*rerun='all'"):
        run({"dice": r"dice (\S+)"})
    assert project.column("attempts") == [1, 1]
    fail({"dice": r"dice (\S+)"}, rerun="all")
    assert project.column("attempts") == [2, 2]


def test_a_wrong_pattern_leaves_done_trials_alone():
    before = run(DICE).trials()
    with pytest.raises(FoldrunnerError, match="Changed: metric patterns"):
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
        assert "metrics.loss" not in run(LOSS, on_change="keep").trials()
    run(LOSS, rerun=[first])
    assert project.column("attempts") == [2, 1] and project.column("metrics.loss") == [2, 2]
