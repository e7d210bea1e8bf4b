"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from foldrunner import __version__
from foldrunner.errors import FoldrunnerError, FoldrunnerWarning

app = typer.Typer(
    help="Cross-validation with every fold in a fresh process, under a GPU memory budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(help="The run folder.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Cv = Annotated[str | None, typer.Option(help="A number of folds, a column of the data, or a splits file.")]
Groups = Annotated[str | None, typer.Option(help="The column whose cases stay together.")]
Stratify = Annotated[str | None, typer.Option(help="The column to balance across folds.")]
AllowLeakage = Annotated[bool, typer.Option("--allow-leakage", help="Accept cases on both sides.")]
Repeats = Annotated[int, typer.Option(help="How often to draw the folds.")]
Seed = Annotated[int, typer.Option(help="Decides the folds and each trial's seed.")]
Gpus = Annotated[int | None, typer.Option(help="GPUs per trial. Default: 1, or 0 without a card.")]
GpuMemory = Annotated[str | None, typer.Option(help="Budget per trial and GPU: 6GiB, 50% or auto.")]
Memory = Annotated[str | None, typer.Option(help="Host memory per trial, as in 32GiB.")]
Cpus = Annotated[int | None, typer.Option(help="Threads per trial.")]
Timeout = Annotated[str | None, typer.Option(help="Limit per attempt, as in 90m or 1:30:00.")]
Retries = Annotated[int | None, typer.Option(help="More attempts after a failure.")]
OnOom = Annotated[list[str] | None, typer.Option(help="NAME=VALUE,NAME=VALUE: a step to try when out of memory.")]
Restarts = Annotated[bool | None, typer.Option("--restarts/--no-restarts", help="Restart when memory runs short.")]
FailFast = Annotated[bool | None, typer.Option("--fail-fast/--no-fail-fast", help="Stop at the first failed trial.")]
NJobs = Annotated[int | None, typer.Option(help="Most trials at once.")]
StartMethod = Annotated[str | None, typer.Option(help="spawn, or forkserver for short trials.")]
Rerun = Annotated[str, typer.Option(help="On resume: failed, none, all, or trial ids with commas.")]
OnChange = Annotated[str, typer.Option(help="For done trials of other code: refuse, rerun or keep.")]
ShowProgress = Annotated[bool, typer.Option(help="Show progress on stderr.")]
Out = Annotated[Path | None, typer.Option(help="The run folder; an existing run is resumed. Default: under runs/.")]
OnSlurm = Annotated[bool | None, typer.Option("--slurm/--local", help="Run the trials on a SLURM cluster, or here.")]
Partition = Annotated[str | None, typer.Option(help="SLURM: the partition.")]
Time = Annotated[str | None, typer.Option(help="SLURM: limit per job, as in 4h or 1-12:00:00.")]
Account = Annotated[str | None, typer.Option(help="SLURM: the account to charge.")]
Qos = Annotated[str | None, typer.Option(help="SLURM: the quality of service.")]
Constraint = Annotated[str | None, typer.Option(help="SLURM: features that nodes must have.")]
Gres = Annotated[str | None, typer.Option(help="SLURM: generic resources, as in gpu:a100:1.")]
Setup = Annotated[list[str] | None, typer.Option(help="SLURM: a shell line to run before the trials.")]
Sbatch = Annotated[list[str] | None, typer.Option(help="SLURM: NAME=VALUE or NAME, any other option of sbatch.")]
TrialsPerJob = Annotated[int | None, typer.Option(help="SLURM: trials to pack into one job. Default: 1.")]
MaxRequeues = Annotated[int | None, typer.Option(help="SLURM: how often a job may be requeued. Default: 5.")]
Detach = Annotated[bool, typer.Option("--detach", help="SLURM: return once the jobs are submitted.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="SLURM: print the scripts and submit nothing.")]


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
    from foldrunner.cli.running import finish
    from foldrunner.demo.study import run_demo

    finish(lambda: run_demo(out, gpu_memory), as_json)


@app.command(no_args_is_help=True)
def run(
    task: Annotated[list[str], typer.Argument(metavar="MODULE:FUNCTION | -- COMMAND...", show_default=False)],
    data: Annotated[Path | None, typer.Option(help="A data list.")] = None,
    cv: Cv = None,
    groups: Groups = None,
    stratify: Stratify = None,
    allow_leakage: AllowLeakage = False,
    repeats: Repeats = 1,
    seed: Seed = 0,
    param: Annotated[list[str] | None, typer.Option(help="NAME=VALUE,VALUE: an axis of the grid.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="NAME=PATTERN: read from a command's output.")] = None,
    prepare: Annotated[str | None, typer.Option(help="MODULE:FUNCTION to run once, for trial.shared.")] = None,
    gpus: Gpus = None,
    gpu_memory: GpuMemory = None,
    memory: Memory = None,
    cpus: Cpus = None,
    timeout: Timeout = None,
    retries: Retries = None,
    on_oom: OnOom = None,
    restarts: Restarts = None,
    fail_fast: FailFast = None,
    n_jobs: NJobs = None,
    start_method: StartMethod = None,
    slurm: OnSlurm = None,
    partition: Partition = None,
    time: Time = None,
    account: Account = None,
    qos: Qos = None,
    constraint: Constraint = None,
    gres: Gres = None,
    setup: Setup = None,
    sbatch: Sbatch = None,
    trials_per_job: TrialsPerJob = None,
    max_requeues: MaxRequeues = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    out: Out = None,
    rerun: Rerun = "failed",
    on_change: OnChange = "refuse",
    progress: ShowProgress = True,
    as_json: Json = False,
) -> None:
    """Run a function or any command on every config and fold.

    \b
    foldrunner run --cv 5 --param lr=1e-3,1e-4 --metric 'dice=Dice: ([0-9.]+)' \\
        -- python train.py --fold {fold} --lr {lr}
    """
    given = dict(locals())
    from foldrunner.cli.running import start

    start(**given)


@app.command()
def resume(
    folder: Folder,
    gpus: Gpus = None,
    gpu_memory: GpuMemory = None,
    memory: Memory = None,
    cpus: Cpus = None,
    timeout: Timeout = None,
    retries: Retries = None,
    on_oom: OnOom = None,
    restarts: Restarts = None,
    fail_fast: FailFast = None,
    n_jobs: NJobs = None,
    start_method: StartMethod = None,
    slurm: OnSlurm = None,
    partition: Partition = None,
    time: Time = None,
    account: Account = None,
    qos: Qos = None,
    constraint: Constraint = None,
    gres: Gres = None,
    setup: Setup = None,
    sbatch: Sbatch = None,
    trials_per_job: TrialsPerJob = None,
    max_requeues: MaxRequeues = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    rerun: Rerun = "failed",
    on_change: OnChange = "refuse",
    progress: ShowProgress = True,
    as_json: Json = False,
) -> None:
    """Go on with a run, or attach to its SLURM jobs. Options that are left out stay as they were."""
    given = dict(locals())
    from foldrunner.cli.running import go_on

    go_on(**given)


@app.command()
def status(
    folder: Folder,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until the run ends.")] = False,
    as_json: Json = False,
) -> None:
    """Show where each trial stands, and the summary so far."""
    from foldrunner.cli.status import show_status

    show_status(folder, watch, as_json)


@app.command()
def logs(
    folder: Folder,
    trial: Annotated[str | None, typer.Argument(help="A trial id, or a part of one. Default: one that failed.")] = None,
    attempt: Annotated[int | None, typer.Option(help="Default: the latest.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, help="Only this many lines from the end.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the attempt ends.")] = False,
) -> None:
    """Print a trial's log."""
    from foldrunner.cli.logs import show_log

    show_log(folder, trial, attempt, tail, follow)


@app.command()
def report(
    folder: Folder,
    table: Annotated[str | None, typer.Option(help="Print the summary instead, as csv, markdown or latex.")] = None,
    compare: Annotated[str | None, typer.Option(help="Print the comparison of configs on this metric.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write to this file. Default: report.html in the folder.")] = None,
    as_json: Json = False,
) -> None:
    """Write the HTML report, or export a table."""
    given = dict(locals())
    from foldrunner.cli.report import make_report

    make_report(**given)


@app.command()
def cancel(folder: Folder) -> None:
    """Stop a run, from any terminal. Done trials are kept."""
    from foldrunner.cli.status import cancel_run

    cancel_run(folder)


@app.command()
def splits(
    data: Annotated[Path, typer.Argument(help="A data list.", show_default=False)],
    cv: Cv = None,
    groups: Groups = None,
    stratify: Stratify = None,
    allow_leakage: AllowLeakage = False,
    repeats: Repeats = 1,
    seed: Seed = 0,
    export: Annotated[Path | None, typer.Option(help="Write the splits to this file.")] = None,
    export_format: Annotated[
        str | None, typer.Option("--format", help="Of --export: csv, auto3dseg or nnunet.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Audit a data list's splits, show their balance, and export them."""
    given = dict(locals())
    from foldrunner.cli.splits import show_splits

    show_splits(**given)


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
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="foldrunner")
    except FoldrunnerError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
