"""Works out what a job requests from SLURM, and writes its batch script."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from foldrunner.core.options import MIB
from foldrunner.core.options.run_options import Options
from foldrunner.core.options.units import parse_duration
from foldrunner.slurm import programs
from foldrunner.slurm.programs import LOG_PATTERN, WARNING_SIGNAL, warning_lead
from foldrunner.slurm.settings import NAMED_OPTIONS, Slurm

_HEADROOM = 512 * MIB  # for the scheduler, and so that a trial meets its own limit before the job meets SLURM's
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_PARTS_OF_A_GPU = ("shard", "mps")  # SLURM refuses these beside a request for whole cards
_CPU_OPTIONS = {"cpus-per-task", "cpus-per-gpu"}
_IMPLY_CPUS = {"exclusive", "mincpus", "ntasks", "ntasks-per-node", "ntasks-per-gpu"}
# Unlike `set -e`, this leaves the insides of sourced files and of functions such as `module` alone.
_ON_FAILURE = (
    "code=$?; if ((${#BASH_SOURCE[@]} <= 1)); then "
    'echo "A set-up line failed with status $code: $BASH_COMMAND" >&2; exit $code; fi'
)


def _given_options(settings: Slurm) -> dict[str, Any]:
    """Returns the sbatch options that the user set, except the time."""
    named = {name: getattr(settings, name) for name in NAMED_OPTIONS if getattr(settings, name) is not None}
    return {**(settings.sbatch or {}), **named}


def _minutes(settings: Slurm) -> int | None:
    return None if settings.time is None else math.ceil(parse_duration(settings.time, "time") / 60)


def warning_seconds(settings: Slurm) -> int:
    """Returns how long before the time limit trials are asked to stop."""
    if given := warning_lead(_given_options(settings).get("signal", "")):
        return given
    limit = _minutes(settings)
    if limit is None:
        return 120
    return min(300, max(20, limit * 6))  # a tenth of the limit


def _gpus_per_trial(options: Options) -> int:
    return 1 if options.gpus is None else options.gpus


def _resources(listed: object) -> Counter[str]:
    """Counts the resources by name, in a list such as `gpu:a100:2,scratch` or `cpu=4,gres/gpu=2`."""
    counts: Counter[str] = Counter()
    for entry in str(listed).split(","):
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", entry.strip()))
        counts[name] += int(rest[-1]) if rest and rest[-1].isdigit() else 1
    return counts


def _gpus_given(given: dict[str, Any]) -> int | None:
    """Returns how many cards the user's own options ask for, or `None` if they do not mention cards."""
    for option in ("gres", "tres-per-task"):
        counts = _resources(given.get(option, ""))
        if "gpu" in counts:
            return counts["gpu"]
        if counts.keys() & _PARTS_OF_A_GPU:
            return 1
    for option in _GPU_OPTIONS:
        if option in given:
            return _resources(f"gpu:{given[option]}".replace(",", ",gpu:"))["gpu"]
    if "ntasks-per-gpu" in given and "ntasks" in given:  # SLURM works out the number from these
        return 1
    return None


def cluster_of(settings: Slurm) -> str | None:
    return _given_options(settings).get("clusters") or programs.default_cluster()


def _cpus_per_job(settings: Slurm, options: Options, at_once: int) -> int | None:
    """Returns the CPUs to request, or `None` to leave that to the user's own options or to the cluster."""
    given = _given_options(settings)
    if given.keys() & _CPU_OPTIONS or "cpu" in _resources(given.get("tres-per-task", "")):
        return None
    if options.cpus:
        return options.cpus * at_once
    if at_once == 1 or given.keys() & _IMPLY_CPUS:
        return None
    # SLURM's usual default is one CPU for the whole job. A number that nobody asked for must neither undercut a
    # better default nor rule out a node.
    partition, cluster = given.get("partition") or programs.default_partition(), cluster_of(settings)
    cards = _gpus_given(given) or _gpus_per_trial(options)
    if programs.default_cpus_per_gpu(partition, cluster) * cards >= at_once:
        return None
    most = programs.cpus_of_smallest_node(partition, cluster)
    return min(at_once, most or at_once)


def trials_at_once(settings: Slurm, options: Options, trials: int) -> int:
    """Returns the most trials that one job runs side by side. The node's cards decide how many really do."""
    gpus = _gpus_per_trial(options)
    if not gpus:
        return 1
    most = min(trials, settings.trials_per_job, options.n_jobs or trials)
    cards = _gpus_given(_given_options(settings)) or gpus
    if options.gpu_memory is None:
        most = min(most, cards // gpus)
    elif str(options.gpu_memory).endswith("%"):
        per_card = int(100 / float(str(options.gpu_memory).removesuffix("%")))
        most = min(most, per_card * cards // gpus)
    return max(1, most)


def request(settings: Slurm, options: Options, at_once: int, run_name: str) -> dict[str, Any]:
    """Returns the sbatch options that all arrays of a call share. The user's own beat those worked out here."""
    given = _given_options(settings)
    made: dict[str, Any] = {
        "job-name": re.sub(r"[^\w.-]", "_", run_name) + "-foldrunner",  # squeue shows only the first characters
        "nodes": 1,
        "time": _minutes(settings),
        "output": LOG_PATTERN,
        "open-mode": "append",  # a requeued job keeps its log
        "signal": f"B:{WARNING_SIGNAL}@{warning_seconds(settings)}",
        "requeue": None if "no-requeue" in given else True,
        "cpus-per-task": _cpus_per_job(settings, options, at_once),
    }
    if options.memory and not given.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        made["mem"] = f"{math.ceil((options.memory * at_once + _HEADROOM) / MIB)}M"
    if (gpus := _gpus_per_trial(options)) and _gpus_given(given) is None and given.get("gres") != "none":
        given["gres"] = ",".join(filter(None, [given.get("gres"), f"gpu:{gpus}"]))
    return {name: value for name, value in (made | given).items() if value is not None}


def script(
    requested: dict[str, Any], setup: Sequence[str], cwd: str, argv: Sequence[str], array: str, after: Sequence[str]
) -> str:
    """Returns the script of an array that runs `argv` once the jobs in `after` have ended."""
    directives = requested | {"array": array}
    if after:
        conditions = [str(requested["dependency"])] if requested.get("dependency") else []
        directives["dependency"] = ",".join([*conditions, programs.after_end_of(*after)])
    lines = ["#!/bin/bash", *(_directive(name, value) for name, value in sorted(directives.items())), ""]
    lines += [f"trap '' {WARNING_SIGNAL}", f"cd {shlex.quote(cwd)} || exit"]
    if setup:
        lines += [f"trap {shlex.quote(_ON_FAILURE)} ERR", *setup, ""]  # the last line may end in a backslash
    return "\n".join([*lines, f"exec {shlex.join(argv)}", ""])


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    escaped = str(value).replace("\\", "\\\\")  # sbatch reads a backslash as an escape even between single quotes
    return f"#SBATCH --{name}={shlex.quote(escaped)}"
