"""External sets on a real cluster."""

from pathlib import Path

import pytest
from support import cluster as clusters
from support.inside import mark, marks, wait_for_mark
from support.slurm_trials import own_task

from foldrunner import Slurm, run_folds

cluster = clusters.cluster


@pytest.mark.usefixtures("cluster")
def test_sets_are_submitted_together_and_the_last_job_writes_the_runs_report():
    def train(trial):
        (trial.dir / "weight").write_text(str(trial.fold))
        trial.save_predictions([0] * len(trial.val))
        return 1

    def predict(trial):
        wait_for_mark("go")
        mark(f"job-{trial.test}-{trial.fold}-{trial.attempt}", own_task())
        trial.save_predictions([case["x"] + int((trial.dir / "weight").read_text()) for case in trial.val])

    run = run_folds(train, [{"x": number} for number in range(4)], cv=2, out="run")
    sets = {"Oslo": [{"x": 10}, {"x": 11}], "Lyon": [{"x": 20}]}
    run.test(predict, sets, gpus=0, executor=Slurm(wait=False))
    mark("go")
    assert run.wait().predictions().dropna(subset="test")["prediction"].tolist() == [10.5, 11.5, 20.5]
    assert "Lyon" in Path("run", "report.html").read_text()
    run.test(predict, sets, gpus=0, executor=Slurm())
    assert len(marks("job-*")) == len(set(marks("job-*"))) == 4
    run.test(predict, {"Graz": [{"x": 30}]}, gpus=0, executor=Slurm())
    assert run.predictions().query("test == 'Graz'")["prediction"].tolist() == [30.5]
