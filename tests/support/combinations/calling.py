"""Spells a combination for each front end. As a program, it makes the call in Python."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from foldrunner import Command, Search, Slurm, run_folds
from support.combinations.drawing import FIRST_BATCH, GRID, LADDER, Combination

CASES, TEST_CASES = list(range(24)), list(range(24, 28))  # two to a patient
_TRAINING = "support.combinations.training"
_PATTERNS = {"dice": r"dice (\S+)", "loss": r"loss (\S+)"}
_APP = """
    import hydra
    from foldrunner import current_trial
    from support.combinations.training import function

    @hydra.main(config_path=".", config_name="config", version_base="1.3")
    def main(cfg):
        return function(current_trial(), {"x": cfg.x, "batch": cfg.batch})

    if __name__ == "__main__":
        main()
"""


def write_files(project, one):
    def table(numbers):
        rows = [f"{number},p{number // 2},{'test' if number in TEST_CASES else 'train'}\n" for number in numbers]
        return "number,patient,split\n" + "".join(rows)

    def without_marks(text):
        return "".join(line.rpartition(",")[0] + "\n" for line in text.splitlines())

    # Marked cases come first, so that a position in the data is not a case's number.
    project.write("cases.csv", table(TEST_CASES + CASES) if one.test == "marked" else without_marks(table(CASES)))
    project.write("test.csv", without_marks(table(TEST_CASES)))
    project.write("setting.json", json.dumps({"seed": one.seed, "faults": one.faults, "checkpoints": one.checkpoints}))
    if one.front == "hydra":
        project.write("app.py", _APP)
        project.write("config.yaml", f"fold: 0\nx: 0\nbatch: {FIRST_BATCH}\n")


def _options(one):
    """Those that are given, and have the same name in every front end."""
    names = ("maximize", "minimize", "prune", "inner_cv", "refit", "only_folds", "debug", "track", "retries", "n_jobs")
    options = {name: getattr(one, name) for name in names if getattr(one, name)}
    options |= {"cv": one.folds, "gpus": 0, "start_method": "forkserver", "restarts": one.restarts}
    if one.has_data:
        options |= {"data": "cases.csv", "groups": "patient", "repeats": one.repeats}
    if one.test:
        options["test"] = True if one.test == "marked" else "test.csv"
    if one.on_oom:
        options["on_oom"] = LADDER
    if one.prepare:
        options["prepare"] = f"{_TRAINING}:prepare"
    return options


def _slurm_options(one):
    return {"partition": "main", "time": "10m", "trials_per_job": 3} if one.slurm else {}


def _command(one):
    sides = ["{train}", "{val}"] if one.has_data else []
    return [sys.executable, "-m", _TRAINING, "{x}", "{batch}", "{fold}", *sides]


def call_in_python(one):
    params = {"x": GRID[: one.configs], "batch": FIRST_BATCH}
    if one.sampler:
        from scipy.stats import uniform

        params = Search(params | {"x": uniform(0, 1)}, one.configs, sampler=one.sampler)
    task = Command(_command(one), metrics=_PATTERNS) if one.is_command else f"{_TRAINING}:function"
    executor = Slurm(**_slurm_options(one), wait=one.slurm == "wait") if one.slurm else None
    return run_folds(task, params=params, executor=executor, out="run", **_options(one))


def _flags(name, value):
    flag = name.replace("_", "-")
    if (name, value) == ("prune", True):
        return ["--prune", "both"]
    if (name, value) == ("test", True):
        return ["--test-marked"]
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if name == "on_oom":
        return [f"--on-oom=batch={step['batch']}" for step in value]
    return [f"--{flag}", _with_commas(value) if isinstance(value, list) else str(value)]


def _with_commas(values):
    return ",".join(map(str, values))


def _on_the_command_line(one):
    words = ["run", "--out", "run", "--param", f"batch={FIRST_BATCH}"]
    if one.sampler:
        words += ["--param", "x=0..1.0", "--search", str(one.configs), "--sampler", one.sampler]
    else:
        words += ["--param", f"x={_with_commas(GRID[: one.configs])}"]
    for name, value in (_options(one) | _slurm_options(one)).items():
        words += _flags(name, value)
    words += {None: [], "wait": ["--slurm"], "detach": ["--slurm", "--detach"]}[one.slurm]
    if one.is_command:
        return [*words, *(f"--metric={name}={pattern}" for name, pattern in _PATTERNS.items()), "--", *_command(one)]
    return [*words, f"{_TRAINING}:function"]


def _as_overrides(one):
    launcher = "foldrunner_slurm" if one.slurm else "foldrunner"
    words = ["-m", f"hydra/launcher={launcher}", "hydra.sweep.dir=run", f"x={_with_commas(GRID[: one.configs])}"]
    for name, value in (_options(one) | _slurm_options(one)).items():
        words.append(f"++hydra.launcher.{name}={json.dumps(value, separators=',:')}".replace('"', ""))
    return words


def to_call(one):
    if one.front == "python":
        Path("combination.json").write_text(json.dumps(asdict(one)))
        return [sys.executable, "-m", __name__]
    if one.front == "cli":
        return [sys.executable, "-m", "foldrunner", *_on_the_command_line(one)]
    return [sys.executable, "app.py", *_as_overrides(one)]


def to_resume(one):
    words = ["--detach"] if one.slurm == "detach" else []
    if one.only_folds:
        words += _flags("only_folds", one.only_folds)
    return [sys.executable, "-m", "foldrunner", "resume", "run", *words]


if __name__ == "__main__":
    run = call_in_python(Combination(**json.loads(Path("combination.json").read_text())))
    sys.exit(0 if run.ok else 1)
