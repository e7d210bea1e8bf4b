import json
import math
import os
import re
import sys

import pandas as pd
import pytest

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, run_folds
from foldrunner.commands.patterns import last_matches
from foldrunner.errors import ArgumentError, TaskError

DICE = {"dice": r"Dice: ([0-9.]+)"}


def test_placeholders_are_filled_per_argument_without_a_shell(project):
    project.write("echo.py", "import json, sys\njson.dump(sys.argv[2:], open(sys.argv[1], 'w'))\nprint('Dice: 1')")
    nasty = "a b; touch hacked $(touch hacked) {fold}"
    argv = ["{dir}/argv.json", "{text}", "--at={repeat}.{fold}", "{{{lr}}}", "{roi}", "{seed}", "{train}", "{val}"]
    command = Command([sys.executable, "echo.py", *argv], metrics=DICE)
    cases = [{"id": "007"}, {"id": "é"}]
    run = run_folds(command, cases, cv=[([0], [1])], params={"text": nasty, "lr": 1e-4, "roi": (8, 8)})
    *words, seed, train, val = json.loads((run.best("dice", mode="max").trial_dirs[0] / "argv.json").read_text())
    assert words == [nasty, "--at=0.0", "{0.0001}", "[8,8]"]
    assert seed.isdigit()
    assert [json.loads(project.path.joinpath(path).read_text()) for path in (train, val)] == [cases[:1], cases[1:]]
    assert not os.path.exists("hacked")


def test_a_table_gives_csv_files():
    frame = pd.DataFrame({"x": [1, 2, 3]})
    run = run_folds(Command(["cat", "{val}"], metrics={"x": r"^x\n(\d)$"}), frame, cv=[([0, 1], [2])])
    assert run.trials()["metrics.x"].tolist() == [3]


def test_metrics_come_from_patterns_a_file_and_reports(project):
    project.write(
        "train.py",
        """
        import json, sys
        from foldrunner import current_trial
        current_trial().report(1, reported=1, val=current_trial().val[0])
        current_trial().report(2, reported=2)
        json.dump({"filed": 3}, open(sys.argv[1] + "/metrics.json", "w"))
        print("Dice: 0.1")
        print("Dice: 0.4.", file=sys.stderr)
        """,
    )
    run = run_folds(Command([sys.executable, "train.py", "{dir}"], metrics=DICE), [7, 8], cv=[([0], [1])])
    assert run.summary().set_index("metric")["mean"].to_dict() == {"reported": 2, "val": 8, "filed": 3, "dice": 0.4}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        pytest.param("Dice: 0.1\rDice: 0.2\r", 0.2, id="progress bar"),
        pytest.param("Dice: \x1b[32m0.3\x1b[0m\r\n", 0.3, id="colour"),
        pytest.param("Dice: 0.9\nDice: nan\n", math.nan, id="nan at the end"),
        pytest.param("Dice: 5e-05\n", 5e-05, id="exponent"),
        pytest.param("Dice: 0.1\nDice: 0.5\n" + "noise\n" * 500_000, 0.5, id="far from the end"),
        pytest.param("x\n" * 50_000 + "Dice: 0.123456\n" + "x" * (2**20 - 4), 0.123456, id="across two blocks"),
    ],
)
def test_the_last_match(project, log, expected):
    (project.path / "log").write_bytes(log.encode())
    assert last_matches(project.path / "log", DICE)["dice"] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("script", "status", "cause"),
    [
        ("echo Dice: 0.9; exit 3", "error", "status 3"),
        ("echo Accuracy: 0.9", "error", DICE["dice"]),
        ("echo Dice: 1.2.3", "error", "'1.2.3'"),
        ("echo '[1' > {dir}/metrics.json", "error", "metrics.json"),
        ("kill -SEGV $$", "crashed", "SIGSEGV"),
        ("echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1", "gpu_oom", "CUDA out of memory"),
    ],
)
def test_a_command_that_fails(script, status, cause):
    with pytest.raises(RunFailed) as caught:
        run_folds(Command(["sh", "-c", script], metrics=DICE))
    row = caught.value.run.trials().iloc[0]
    assert row["status"] == status
    assert cause in row["error"]


def test_a_failed_attempts_metrics_file_does_not_count():
    script = "test -e tried && exit; touch tried; echo 0.9 > {dir}/metrics.json; exit 1"
    with pytest.warns(FoldrunnerWarning, match="metric"):
        assert run_folds(Command(["sh", "-c", script]), retries=1).summary().empty


@pytest.mark.parametrize(
    ("argv", "options", "kind", "named"),
    [
        ("python train.py", {}, ArgumentError, "['python', 'train.py']"),
        (["echo", "{lrr}"], {"params": {"lr": 1}}, ArgumentError, "'lr'"),
        (["echo", "{fold}"], {"params": {"fold": [0, 1]}}, ArgumentError, "'fold'"),
        (["echo", "{"], {}, ArgumentError, "{{"),
        (["echo", "{train}"], {}, ArgumentError, "{train}"),
        (["no-such-program"], {}, TaskError, "'no-such-program'"),
        ([sys.executable, "trian.py"], {}, TaskError, "'trian.py'"),
        (["echo"], {"metrics": {"dice": "Dice"}}, ArgumentError, "group"),
        (["echo"], {"metrics": {"dice": "(Dice"}}, ArgumentError, "regular expression"),
    ],
)
def test_bad_commands(argv, options, kind, named):
    with pytest.raises(kind, match=re.escape(named)):
        run_folds(Command(argv, metrics=options.get("metrics")), params=options.get("params"))
    assert os.listdir() == []


@pytest.mark.parametrize("argv", [["code/train.py"], ["-m", "code.train"]], ids=["script", "module"])
def test_a_changed_script_or_module_is_noticed(project, argv):
    argv = [word.replace("code", "study") for word in argv]
    project.write(
        "study/train.py",
        f"{'from . ' if '-m' in argv else ''}import net\nif __name__ == '__main__':\n    print('Dice: 1')",
    )
    project.write("study/net.py", "WIDTH = 1")
    command = Command([sys.executable, *argv], metrics=DICE)
    run_folds(command, out="run")
    project.edit("study/net.py", "WIDTH", "# A comment.\nWIDTH")
    assert run_folds(command, out="run").trials()["attempts"].tolist() == [1]
    project.edit("study/net.py", "1", "22")
    project.edit("study/train.py", "Dice: 1", "Dice: 22")
    with pytest.raises(FoldrunnerError, match=r"train.*\bnet\b"):
        run_folds(command, out="run")


def test_what_a_command_reaches_indirectly_counts_as_its_code(project):
    project.write("run.sh", f"{sys.executable} train.py")
    project.write("train.py", "import sys\nsys.path.append('src')\nimport net\nprint('Dice: 1')")
    project.write("src/net.py", "WIDTH = 1")
    project.write("fold0.yaml", "lr: 1")
    command = Command(["sh", "run.sh", "fold{fold}.yaml"], metrics=DICE)
    run_folds(command, out="run")
    for file in ("train.py", "src/net.py", "fold0.yaml"):
        project.edit(file, "1", "22")
    with pytest.raises(FoldrunnerError, match=r"fold0\.yaml.*train\.py.*\bnet\b"):
        run_folds(command, out="run")


def test_a_command_that_exits_cleanly_on_a_sigterm_to_the_whole_job_is_not_done():
    script = "trap 'echo Dice: 0.1; exit 0' TERM; kill $PPID $$; sleep 60"
    with pytest.raises(RunFailed, match="SIGTERM"):
        run_folds(Command(["sh", "-c", script], metrics=DICE))
