"""Folders that a task lists, and files that are gone, new or read by native code, are inputs too."""

import glob
import os
import sqlite3
from pathlib import Path

import pytest

from foldrunner import FoldrunnerError, run_folds
from foldrunner.shipping.sources import text_digest

TABLE = "table.h5"


def attempts(task, **options):
    return run_folds(task, out="run", **options).trials().attempts.tolist()


@pytest.mark.parametrize(
    "task",
    [
        lambda trial: len(glob.glob("scans/*/*.nii")),
        lambda trial: len(os.listdir("scans/a")),
        lambda trial: len(list(Path("scans").rglob("*.nii"))),
        lambda trial: sum(len(names) for _, _, names in os.walk(os.path.abspath("scans"))),
    ],
)
def test_a_listed_folder_that_gains_a_file_is_a_change(project, task):
    project.write("scans/a/0.nii", "1")
    attempts(task)
    project.write("scans/a/.DS_Store", "1"), project.write("notes.nii", "1")
    assert attempts(task) == [1]
    project.write("scans/a/1.nii", "1")
    with pytest.raises(FoldrunnerError, match=r"files that match .*scans"):
        attempts(task)


def test_a_listing_of_the_trials_own_outputs_is_none(project):
    def train(trial):
        Path(f"models/{trial.fold}.pth").write_text("weights")
        os.system(f"touch plots/{len(os.listdir('plots'))}.png")
        return len(glob.glob("models/*.pth"))

    os.mkdir("models"), os.mkdir("plots")
    assert attempts(train, cv=2) == attempts(train, cv=2) == [1, 1]


def test_an_optional_file_counts_whether_it_comes_or_goes(project):
    def train(trial):
        return int(Path("extra.csv").read_text()) if os.path.exists("extra.csv") else 0

    attempts(train)
    project.write("extra.csv", "7")
    assert run_folds(train, out="run", on_change="rerun").trials()["metrics.score"].tolist() == [7]
    os.remove("extra.csv")
    assert run_folds(train, out="run", on_change="rerun").trials()["metrics.score"].tolist() == [0]


def test_files_that_native_code_reads_count_if_code_settings_or_parameters_name_them(project):
    def train(trial):
        sqlite3.connect(os.path.join(".", "labels") + ".db").close()
        return sum(map(os.path.getsize, ["in code.nii", TABLE, trial.params["atlas"]]))

    names = ["labels.db", "in code.nii", TABLE, "atlas.nii"]
    for name in names:
        project.write(name, "")
        os.utime(name, (1e9, 1e9))
    attempts(train, params={"atlas": "atlas.nii"})
    for name in names:
        project.write(name, "corrected")
    with pytest.raises(FoldrunnerError) as refusal:
        attempts(train, params={"atlas": "atlas.nii"})
    assert all(name in str(refusal.value) for name in names)


@pytest.mark.parametrize(
    ("name", "before", "after", "is_change"),
    [
        ("a.yaml", "p: |\n  # Task\n  Grade.\n", "p: |\n  # Other\n  Grade.\n", True),
        ("a.yaml", "p: |\n  Grade.\nq: 1\n", "# why\np: |\n  Grade.\n# because\nq: 1\n", False),
        ("a.toml", 'p = """\n# Task\n"""\n', 'p = """\n# Other\n"""\n', True),
        ("a.sh", "cat <<END\n# Task\nEND\n", "cat <<END\n# Other\nEND\n", True),
        ("a.sh", "echo 1\n", "# why\necho 1\n", False),
    ],
)
def test_a_hash_within_a_text_starts_no_comment(name, before, after, is_change):
    assert (text_digest(name, before.encode()) != text_digest(name, after.encode())) == is_change
