"""The time left, the listing of a folder of runs, and cleaning up after pruned trials."""

import json
import os
import re
from pathlib import Path

import pytest
from support.inside import mark, wait_for_mark
from support.stored import StoredRun, scored

from foldrunner.cli.clean import clean
from foldrunner.results.time_left import seconds_to_finish


def test_work_is_shared_among_the_busy_slots_and_the_longest_trial_sets_the_least():
    assert seconds_to_finish([10, 30], waiting=200) == 120
    assert seconds_to_finish([10, 300], waiting=20) == 300


def test_status_gives_the_time_left_while_the_run_goes_on(project):
    body = """
        def train(trial):
            if trial.fold == 1:
                mark("waiting")
                wait_for_mark("go")
            return trial.fold
    """
    process = project.start_study(body, "cv=4, n_jobs=1")
    wait_for_mark("waiting")
    shown = json.loads(project.cli("status", "run", "--json").out)
    first = shown["trials"][0]["seconds"]
    assert 2 * first <= shown["seconds_left"] <= 3 * first
    assert re.search(r"\d+s left", project.cli("status", "run").out)
    mark("go")
    process.finish()
    assert json.loads(project.cli("status", "run", "--json").out)["seconds_left"] is None


def test_a_folder_of_runs_is_listed_newest_first(project):
    Path("runs/sweeps").mkdir(parents=True)
    for age, (name, scores) in enumerate({"b": [1, None], "sweeps/a": [1, 2], "damaged": [1]}.items()):
        manifest = scored({"a": scores}, path=f"runs/{name}").folder.manifest_file
        if name == "damaged":
            manifest.write_text("{")
        os.utime(manifest, (1e9 - age, 1e9 - age))
    runs = json.loads(project.cli("status", "runs", "--json").out)["runs"]
    assert [(Path(run["dir"]).name, run["ok"], run["trials"]) for run in runs] == [
        ("b", False, {"done": 1, "error": 1}),
        ("a", True, {"done": 2}),
        ("damaged", False, {}),
    ]
    assert re.search(r"\nb .*1 error.*\nsweeps/a .*2 done.*\ndamaged ", project.cli("status", "runs").out)


@pytest.mark.parametrize("is_pruned", [True, False])
def test_a_stopped_trials_checkpoint_is_cleaned_only_if_it_was_pruned(is_pruned):
    stored = StoredRun([{}], folds=1)
    trial = stored.attempt(0, 0, "cancelled").trial
    trial.checkpoint.write_text("weights")
    if is_pruned:
        stored.folder.drop([trial.path.name])
    clean(stored.folder)
    assert trial.checkpoint.exists() != is_pruned
