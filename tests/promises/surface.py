"""All that a program may rely on, one fact to a line. Run as a script, it prints what surface.txt should hold."""

import dataclasses
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import typer
from hydra.core.config_store import ConfigStore

import foldrunner
import foldrunner.errors
from foldrunner.cli.app import app

MODULES = ("foldrunner", "foldrunner.splitters", "foldrunner.integrations.monai", "foldrunner.integrations.joblib")
MODULES += ("foldrunner.integrations.lightning", "foldrunner.integrations.transformers")


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def callables():
    """Each public function, class and method, with the name under which users reach it."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("foldrunner")]
            for method in public({method for base in ours for method in vars(base)}):
                is_a_trainers_hook = name == "TrialCallback" and method.startswith(("on_", "setup"))
                if inspect.isfunction(getattr(value, method)) and not is_a_trainers_hook:
                    yield f"{module.__name__}.{name}.{method}", getattr(value, method)


def signatures():
    for name, value in callables():
        yield name
        is_made_for_the_user = value in (foldrunner.Run, foldrunner.Trial)
        if is_made_for_the_user or (inspect.isclass(value) and issubclass(value, Exception)):
            continue
        parameters = [one for one in inspect.signature(value).parameters.values() if one.name != "self"]
        for position, one in enumerate(parameters):
            place = f"{position}: " if one.kind is one.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({place}{one.replace(annotation=one.empty)})"


def errors():
    for name, kind in vars(foldrunner.errors).items():
        if inspect.isclass(kind) and issubclass(kind, Exception):
            yield from (f"foldrunner.errors.{name} is a {base.__name__}" for base in kind.__bases__)


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield (start := f"$ foldrunner {name}".strip())
        for one in command.params:
            if one.param_type_name == "argument":
                yield f"{start} {one.name.upper()}" + " (optional)" * (not one.required)
            else:
                value = " VALUE" * (not one.is_flag) + "..." * one.multiple
                yield from (f"{start} {spelling}{value}" for spelling in (*one.opts, *one.secondary_opts))


def hydra_keys():
    importlib.reload(importlib.import_module("hydra_plugins.foldrunner_launcher.launcher"))
    for launcher in ("foldrunner", "foldrunner_slurm"):
        node = ConfigStore.instance().load(f"hydra/launcher/{launcher}.yaml").node
        yield from (f"hydra/launcher={launcher} {key}={node[key]!r}" for key in public(node))


def joblib_options():
    from joblib.parallel import BACKENDS

    importlib.import_module("foldrunner.integrations.joblib")
    for name, parameter in inspect.signature(foldrunner.run_folds).parameters.items():
        try:
            BACKENDS["foldrunner"](**{name: parameter.default})
        except foldrunner.FoldrunnerError:
            continue
        yield f"joblib.parallel_config(backend='foldrunner', {name}=...)"


def results(folder):
    def train(trial):
        trial.save_predictions(trial.val)
        (trial.dir / "attributes").write_text(" ".join(name for name in dir(trial) if name[0] != "_"))
        return trial.fold + trial.params["p"]

    run = foldrunner.run_folds(train, [0, 1], cv=2, params={"p": [1, 2]}, gpus=0, out=folder / "run", progress=False)
    best = run.best("score", mode="max")
    yield from (f"trial.{name}" for name in (best.trial_dirs[0] / "attributes").read_text().split())
    yield from (f"run.{name}" for name in public(dir(run)))
    yield from (f"run.best().{field.name}" for field in dataclasses.fields(best))
    tables = {"compare": run.compare("score")} | {n: getattr(run, n)() for n in ("trials", "summary", "predictions")}
    yield from (f"run.{name}()[{column!r}]" for name, table in tables.items() for column in table.columns)
    choosing = {"inner_cv": 2, "maximize": "score", "refit": True, "start_method": "forkserver", "progress": False}
    nested = foldrunner.run_folds(train, [0, 1, 2, 3], cv=2, params={"p": 1}, gpus=0, out=folder / "nested", **choosing)
    yield from (f"run.selected()[{column!r}]" for column in nested.selected().columns)
    yield from (f"run.final().{field.name}" for field in dataclasses.fields(nested.final()))

    (folder / "cases.csv").write_text("image\na.nii\nb.nii\n")
    for words in ("status run", "report run", "report run --compare score", "splits cases.csv --cv 2", "doctor"):
        printed = subprocess.check_output([sys.executable, "-m", "foldrunner", *words.split(), "--json"], cwd=folder)
        yield from (f"$ foldrunner {words} --json: {key}" for key in json.loads(printed))


def surface(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted({*signatures(), *errors(), *flags(), *hydra_keys(), *joblib_options(), *results(folder)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*surface(Path(scratch)), sep="\n")
