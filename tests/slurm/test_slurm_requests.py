"""From arguments to batch scripts. None of these tests submits."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from support.slurm_trials import seeded

from foldrunner import FoldrunnerError, Slurm, run_folds
from foldrunner.core.store import files
from foldrunner.errors import ArgumentError


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch, tmp_path):
    """Keeps a real cluster's programs out of reach."""
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


@pytest.fixture
def directives(capsys):
    def of(settings, **call):
        run = run_folds(seeded, **{"cv": 8} | call, executor=Slurm(**settings, dry_run=True))
        assert set(run.trials()["status"]) == {"pending"}
        lines = capsys.readouterr().out.splitlines()
        return [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]

    return of


@pytest.mark.parametrize(
    ("settings", "call", "wanted"),
    [
        ({"partition": "gpu", "time": "4h"}, {}, {"partition=gpu", "time=240", "gres=gpu:1", "array=0-7"}),
        ({"time": timedelta(seconds=61)}, {"gpus": 2, "cpus": 3}, {"time=2", "gres=gpu:2", "cpus-per-task=3"}),
        ({"gres": "gpu:a100:1"}, {"memory": "1GiB"}, {"gres=gpu:a100:1", "mem=1536M"}),
        ({"gres": "scratch:10"}, {"n_jobs": 3}, {"gres=scratch:10,gpu:1", "array=0-7%3"}),
        ({"account": "a", "qos": "q", "constraint": "x|y"}, {}, {"account=a", "qos=q", "constraint='x|y'"}),
        (
            {"sbatch": {"mail_type": "END", "--exclusive": True, "mem": "9G"}},
            {"memory": "1GiB"},
            {"exclusive", "mem=9G"},
        ),
        ({"trials_per_job": 3}, {"cpus": 2, "n_jobs": 2}, {"array=0-2%2", "cpus-per-task=2"}),
        ({"trials_per_job": 4}, {"gpu_memory": "2GiB", "cpus": 2, "n_jobs": 5}, {"array=0-1%1", "cpus-per-task=8"}),
        ({"trials_per_job": 4}, {"gpu_memory": "50%", "cpus": 1}, {"cpus-per-task=2"}),
        ({"trials_per_job": 4, "gres": "gpu:2"}, {"cpus": 1}, {"gres=gpu:2", "cpus-per-task=2"}),
        ({"trials_per_job": 4}, {"gpu_memory": "2GiB"}, {"cpus-per-task=4"}),
        ({"trials_per_job": 4, "gres": "gpu:a100:1,gpu:v100:2"}, {}, {"cpus-per-task=3"}),
        ({"trials_per_job": 4, "sbatch": {"gpus": "a100:1,v100:2"}}, {}, {"cpus-per-task=3"}),
        ({"trials_per_job": 4, "sbatch": {"tres-per-task": "gres/gpu:a100=2"}}, {}, {"cpus-per-task=2"}),
        ({"trials_per_job": 4, "sbatch": {"cpus-per-task": 9}}, {"gpu_memory": "2GiB"}, {"cpus-per-task=9"}),
        ({"trials_per_job": 4, "gres": "shard:4"}, {"cpus": 1}, {"cpus-per-task=1"}),
        ({"gres": "gpumem:10G"}, {}, {"gres=gpumem:10G,gpu:1"}),
        ({"sbatch": {"tres-per-task": "cpu=2"}}, {}, {"gres=gpu:1"}),
    ],
)
def test_resources_become_requests(directives, settings, call, wanted):
    assert wanted <= set(directives(settings, **call))


@pytest.mark.parametrize("gres", ["shard", "shard:a100:2", "mps:50", "scratch:10,gres/mps:1K", "gpu:1g.10gb", "none"])
def test_a_gres_that_settles_the_gpus_stands_alone(directives, gres):
    assert f"gres={gres}" in directives({"gres": gres})


@pytest.mark.parametrize(
    "sbatch",
    [
        {"gpus-per-node": "a100:2"},
        {"tres-per-task": "cpu=4,gres/gpu=1"},
        {"tres-per-task": "gres/shard=2"},
        {"ntasks": 1, "ntasks-per-gpu": 1},
    ],
)
def test_no_gres_is_added_to_another_way_of_asking_for_gpus(directives, sbatch):
    assert not [one for one in directives({"sbatch": sbatch}) if one.startswith("gres")]


@pytest.mark.parametrize(
    ("sbatch", "cpus"), [({"cpus-per-gpu": 8}, 2), ({"tres-per-task": "cpu=8"}, 2), ({"ntasks": 8}, None)]
)
def test_no_cpus_are_added_to_another_way_of_asking_for_them(directives, sbatch, cpus):
    shown = directives({"trials_per_job": 4, "sbatch": sbatch}, gpu_memory="2GiB", cpus=cpus)
    assert not [one for one in shown if one.startswith("cpus-per-task")]


def test_nothing_is_requested_unasked(directives):
    names = {directive.partition("=")[0] for directive in directives({}, gpus=0)}
    assert names == {"array", "job-name", "nodes", "open-mode", "output", "requeue", "signal"}


def test_jobs_are_named_after_their_run(directives):
    assert "job-name=my_run-foldrunner" in directives({}, out="my run")
    assert "job-name=mine" in directives({"sbatch": {"job-name": "mine"}})


def test_a_dry_run_shows_prepare_and_what_depends_on_it(directives):
    shown = directives({}, prepare=lambda data: 1)
    assert [one for one in shown if one.startswith(("array", "dep"))] == [
        "array=0-0",
        "array=0-7",
        "dependency=afterany:JOB1",
    ]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"partition": "gpu\n#SBATCH --exclusive"}, "partition"),
        ({"sbatch": {"comment": "a\rb"}}, "comment"),
        ({"sbatch": {"comment=a --exclusive": True}}, "comment=a"),
        ({"sbatch": {"arr": "0-9"}}, "'array'"),
        ({"sbatch": {"wrap": "true"}}, "'wrap'"),
        ({"sbatch": {"signal": "TERM@5"}}, "B:USR2@SECONDS"),
        ({"sbatch": ["--exclusive"]}, "sbatch"),
        ({"qos": "a", "sbatch": {"qos": "b"}}, "qos"),
        ({"setup": ["#SBATCH --exclusive"]}, "setup.*#SBATCH --exclusive"),
        ({"time": 60}, "time=60.*unit"),
        ({"time": "4:00"}, "time='4:00'"),
        ({"trials_per_job": 0}, "trials_per_job=0"),
        ({"wait": "no"}, "wait='no'"),
    ],
)
def test_bad_settings_are_named(settings, named):
    with pytest.raises(ArgumentError, match=named):
        Slurm(**settings)


@pytest.mark.parametrize(
    ("executor", "message"), [(Slurm(), "no sbatch"), ("slurm", "must be None"), (Slurm, "must be")]
)
def test_an_unusable_executor_makes_no_folder(executor, message):
    with pytest.raises(FoldrunnerError, match=message):
        run_folds(seeded, executor=executor)
    assert os.listdir() == []


def test_a_folder_that_slurm_cannot_log_to_is_refused():
    with pytest.raises(FoldrunnerError, match="backslash"):
        run_folds(seeded, executor=Slurm(dry_run=True), out="a\\b")


def test_options_of_slurm_need_slurm(project):
    assert "--partition needs --slurm" in project.cli("run", "m:f", "--partition", "gpu", expected=2).err


def test_resume_reuses_the_settings_but_no_secret_is_stored(project, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "s3cr3t-value")
    settings = ("--slurm", "--qos", "long", "--time", "1h", "--setup", "login s3cr3t-value", "--sbatch", "exclusive")
    project.cli("run", "support.slurm_trials:seeded", *settings, "--dry-run", "--out", "run")
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]
    script = project.cli("resume", "run", "--time", "2h", "--sbatch", "nice=5", "--dry-run").out
    assert all(part in script for part in ("qos=long", "time=120", "login s3cr3t-value", "--exclusive", "nice=5"))
    monkeypatch.delenv("API_TOKEN")
    assert "$API_TOKEN, which is not set" in project.cli("resume", "run", "--dry-run", expected=2).err


def test_naming_slurm_loads_nothing_heavy():
    code = "import sys, foldrunner; foldrunner.Slurm(); assert not {'numpy', 'rich'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_node_has_no_thread_that_could_swallow_the_warning_before_it_is_blocked():
    code = "import sys, psutil, foldrunner.slurm.node; print(psutil.Process().num_threads(), 'numpy' in sys.modules)"
    threads, has_numpy = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert has_numpy == "False"  # its BLAS starts threads, though only where there are several cores
    assert threads == "1" or sys.platform != "linux"


def test_many_writers_may_publish_one_file():
    path, contents = Path("record"), [bytes([writer]) * 50_000 * writer for writer in range(1, 5)]

    def write(content):
        for _ in range(50):
            files.publish(path, content, durable=False)
            assert path.read_bytes() in contents

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, contents))
    assert os.listdir() == ["record"]
