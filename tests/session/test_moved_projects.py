"""A run folder finds its project again, and takes no more of that along than it needs."""

import os
import shutil
from pathlib import Path

SCRIPT = """
    import os, net
    from foldrunner import run_folds
    def train(trial):
        return net.weight() + 0 * len(trial.val)
    if __name__ == "__main__":
        run_folds(train, {data}, cv=2, out="run", only_folds=[0])
"""


def first_fold(project, data="[1, 2]"):
    project.write("a/net.py", "def weight():\n    return 1")
    project.write("a/study.py", SCRIPT.format(data=data))
    os.chdir("a")
    project.python("study.py")
    os.chdir("..")


def test_a_copy_resumes_with_its_own_code(project):
    first_fold(project)
    shutil.copytree("a", "b")
    project.edit("b/net.py", "1", "77")
    project.cli("resume", "b/run", "--on-change", "rerun")
    assert project.column("metrics.score", "b/run") == [77, 77]


def test_a_renamed_project_keeps_its_done_fold_and_a_lone_run_folder_its_project(project):
    first_fold(project)
    shutil.copytree("a/run", "backup/run")
    project.cli("resume", "backup/run")
    os.rename("a", "b")
    project.cli("resume", "b/run")
    assert project.column("attempts", "b/run") == project.column("attempts", "backup/run") == [1, 1]


def test_stored_paths_into_the_old_place_are_refused(project):
    first_fold(project, "[os.path.abspath(name) for name in 'xy']")
    shutil.copytree("a", "b")
    assert str(project.path / "a") in project.cli("resume", "b/run", expected=2).err


def test_an_ended_run_holds_no_copy_of_the_projects_other_files(project):
    project.write("a/archive.ini", "login = made-up-horse")
    first_fold(project)
    assert not any(b"made-up-horse" in path.read_bytes() for path in Path("a/run").rglob("*") if path.is_file())


def test_the_same_call_mends_a_payload_that_was_cut_short(project):
    first_fold(project)
    for path in Path("a/run/payloads").glob("*.pickle"):
        os.truncate(path, 10)
    project.edit("a/study.py", "only_folds=[0]", "")
    os.chdir("a")
    project.python("study.py")
    assert project.column("attempts", "a/run") == [1, 1]
