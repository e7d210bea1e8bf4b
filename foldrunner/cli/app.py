"""Declares the commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from foldrunner import __version__
from foldrunner.cli.arguments import as_flag, require_task, with_flags
from foldrunner.core.options.checks import spelled_by
from foldrunner.core.options.declaring import declared_in
from foldrunner.core.options.run_options import Options, Policy, Scope, Splitting
from foldrunner.core.options.selecting import Selecting
from foldrunner.errors import ArgumentError, FoldrunnerError, FoldrunnerWarning
from foldrunner.slurm.settings import Slurm

app = typer.Typer(
    help="Cross-validation with every fold in a fresh process, under a GPU memory budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(help="The run folder.", show_default=False)]
Task = Annotated[
    list[str], typer.Argument(metavar="TASK", help="MODULE:FUNCTION, or -- and a command.", show_default=False)
]
TrialId = Annotated[str | None, typer.Argument(help="A trial id, or a part of one. Default: one that failed.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Out = Annotated[Path | None, typer.Option(help="The run folder; an existing run is resumed. Default: under runs/.")]
OnSlurm = Annotated[bool | None, typer.Option("--slurm/--local", help="Run the trials on a SLURM cluster, or here.")]
GpuMemory = Annotated[str | None, typer.Option(help=declared_in(Options)["gpu_memory"].help)]
Given = dict[str, Any]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(out: Out = None, gpu_memory: GpuMemory = None, as_json: Json = False) -> None:
    """Cross-validate a MONAI UNet on generated volumes."""
    from foldrunner.cli.running import finish, run_demo

    finish(lambda: run_demo(out, gpu_memory), as_json)


@app.command(no_args_is_help=True)
@with_flags(Splitting, Selecting, Options, Policy, Scope, Slurm)
def run(
    task: Task,
    *,
    data: Annotated[Path | None, typer.Option(help="A data list.")] = None,
    param: Annotated[list[str] | None, typer.Option(metavar="NAME=A,B", help="An axis of the grid.")] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME=PATTERN", help="Read from the output.")] = None,
    prepare: Annotated[
        str | None, typer.Option(metavar="TEXT", help="MODULE:FUNCTION to run once, for trial.shared.")
    ] = None,
    search: Annotated[int | None, typer.Option(metavar="N", help="Draw N configs in place of the grid.")] = None,
    sampler: Annotated[str | None, typer.Option(metavar="TEXT", help="Of --search: random or tpe.")] = None,
    test_marked: Annotated[bool, typer.Option("--test-marked", help="Test on the cases that --data marks.")] = False,
    out: Out = None,
    debug: Annotated[bool, typer.Option("--debug", help="Run the first trial alone, in the foreground.")] = False,
    slurm: OnSlurm = None,
    given: Given,
    as_json: Json = False,
) -> None:
    """Run a function or any command on every config and fold.

    \b
    foldrunner run --cv 5 --param lr=1e-3,1e-4 --metric "dice=Dice: ([0-9.]+)" \\
        -- python train.py --fold {fold} --lr {lr}

    In a command, {NAME} stands for a parameter, or for fold, repeat, seed, dir, train or val (files of cases).

    With --search, --param also takes ranges: dropout=0..0.5, depth=3..5 (integers), lr=log:1e-5..1e-2.
    """
    from foldrunner.cli.running import read_params, start

    if test_marked and "test" in given:
        raise ArgumentError("Pass --test or --test-marked, not both.")
    if test_marked:
        given["test"] = True
    given |= {"params": read_params(param or [], search, sampler), "debug": debug}
    start(task, metric or [], slurm, as_json, given | {"data": data, "prepare": prepare, "out": out})


@app.command("test", no_args_is_help=True)
@with_flags(Options, Policy, Slurm, without=("track", "on_change"))
def external_test(
    folder: Folder,
    task: Task,
    *,
    sets: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=PATH", help="A set's data list.")] = None,
    per: Annotated[str, typer.Option(help="config: one call builds the ensemble, and saves scores.")] = "trial",
    config: Annotated[list[str] | None, typer.Option(metavar="ID", help="Test this config alone.")] = None,
    groups: Annotated[str | None, typer.Option(help="The sets' column of groups. Default: the run's.")] = None,
    allow_leakage: Annotated[bool, typer.Option("--allow-leakage", help="Accept cases of the run's data.")] = False,
    prepare: Annotated[
        str | None, typer.Option(metavar="TEXT", help="MODULE:FUNCTION to run once per set, for trial.shared.")
    ] = None,
    slurm: OnSlurm = None,
    given: Given,
) -> None:
    """Predict external sets with each trained trial, for the ensemble's score.

    \b
    foldrunner test runs/study --set Oslo=oslo.csv -- python predict.py --weights {dir}/model.pt --cases {val}

    The command calls foldrunner.current_trial().save_predictions(values), with a value per case.
    """
    from foldrunner.cli.running import predict_sets

    given |= {"per": per, "config": config or None, "groups": groups, "allow_leakage": allow_leakage}
    predict_sets(folder, task, sets or [], slurm, given | {"prepare": prepare})


@app.command()
@with_flags(Options, Policy, Scope, Slurm)
def resume(folder: Folder, *, slurm: OnSlurm = None, given: Given, as_json: Json = False) -> None:
    """Go on with a run, or attach to its SLURM jobs. Options that are left out stay as they were."""
    from foldrunner.cli.running import resume_run

    resume_run(folder, slurm, as_json, given)


@app.command()
def status(
    folder: Folder,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until the run ends.")] = False,
    as_json: Json = False,
) -> None:
    """Show where each trial stands and the time left, or list a folder of runs."""
    from foldrunner.cli.status import show_status

    show_status(folder, watch, as_json)


@app.command()
def logs(
    folder: Folder,
    trial: TrialId = None,
    attempt: Annotated[int | None, typer.Option(help="Default: the latest.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, help="Only this many lines from the end.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the attempt ends.")] = False,
) -> None:
    """Print a trial's log."""
    from foldrunner.cli.status import show_log

    show_log(folder, trial, attempt, tail, follow)


@app.command()
def debug(folder: Folder, trial: TrialId = None) -> None:
    """Repeat a trial in the foreground and a scratch folder, and open pdb where it fails."""
    from foldrunner.cli.running import debug_trial

    debug_trial(folder, trial)


@app.command()
def report(
    folder: Folder,
    table: Annotated[str | None, typer.Option(help="Print the summary instead, as csv, markdown or latex.")] = None,
    layout: Annotated[str, typer.Option(help="wide: a row per config. methods: how the run was made.")] = "long",
    compare: Annotated[str | None, typer.Option(help="Print the comparison of configs on this metric.")] = None,
    pooled: Annotated[str | None, typer.Option(help="Print the mean of these scores per case.")] = None,
    by: Annotated[str | None, typer.Option(help="The column to break scores per case down by.")] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="With --pooled: the config to test the others against."),
    ] = None,
    digits: Annotated[int | None, typer.Option(min=0, help="Round a table to this many decimals.")] = None,
    track: Annotated[list[str] | None, typer.Option(help="Send the run to tensorboard or mlflow instead.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write to this file. Default: report.html in the folder.")] = None,
    as_json: Json = False,
) -> None:
    """Write the HTML report, export a table, or send the run to a tracker."""
    from foldrunner.cli.report import make_report, track_run

    if track:
        others = (table, layout != "long", compare, pooled, by, baseline, digits is not None, out, as_json)
        track_run(folder, track, has_other_options=any(others))
    else:
        make_report(folder, table, compare, out, as_json, layout, pooled, by, baseline, digits)


@app.command(no_args_is_help=True)
def compare(
    runs: Annotated[list[str], typer.Argument(help="Run folders, each also as NAME=FOLDER.", show_default=False)],
    metric: Annotated[str, typer.Option(help="The metric to compare on.", show_default=False)],
    table: Annotated[str | None, typer.Option(help="Print it as csv, markdown or latex.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Test the configs of several runs against each other, on the splits that they share."""
    from foldrunner.cli.report import compare_folders

    compare_folders(runs, metric, table, out, as_json)


@app.command()
def clean(
    folder: Folder,
    yes: Annotated[bool, typer.Option("--yes", help="Delete them.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the checkpoints of done or pruned trials and superseded attempts take."""
    from foldrunner.cli.clean import clean_run

    clean_run(folder, yes, as_json)


@app.command()
def cancel(folder: Folder) -> None:
    """Stop a run, from any terminal. Done trials are kept."""
    from foldrunner.cli.status import cancel_run

    cancel_run(folder)


@app.command()
@with_flags(Splitting)
def splits(
    data: Annotated[Path, typer.Argument(help="A data list.", show_default=False)],
    *,
    given: Given,
    export: Annotated[Path | None, typer.Option(help="Write the splits to this file.")] = None,
    export_format: Annotated[
        str | None, typer.Option("--format", help="Of --export: csv, auto3dseg or nnunet.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Audit a data list's splits, show their balance, and export them."""
    from foldrunner.cli.split_audit import show_splits

    show_splits(data, Splitting(**given), export, export_format, as_json)


@app.command(no_args_is_help=True, context_settings={"allow_interspersed_args": False})
def diagnose(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="As you run it.", show_default=False)],
    memory: Annotated[str | None, typer.Option(help="Stop it at this much host memory, as in 32GiB.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Hold it to this much of each GPU, as in 6GiB.")] = None,
) -> None:
    """Run an unmodified command once, and say why its memory grows. Ctrl-C ends it early.

    \b
    foldrunner diagnose -- python train.py
    """
    from foldrunner.cli.diagnose import run_and_diagnose

    run_and_diagnose(command, memory, gpu_memory)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show the cards, and what can be enforced on this machine."""
    from foldrunner.cli.doctor import show_doctor

    show_doctor(as_json)


def main() -> None:
    usual_format = warnings.formatwarning

    def plain_format(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> str:
        if issubclass(category, FoldrunnerWarning):
            return f"Warning: {message}\n"
        return usual_format(message, category, *rest, **more)

    warnings.formatwarning = plain_format
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may have a code page, which lacks most letters
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        require_task(sys.argv[1:])
        with spelled_by(as_flag):
            app(prog_name="foldrunner", windows_expand_args=False)  # it would take a pattern for file names
    except FoldrunnerError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
