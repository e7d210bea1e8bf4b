"""Chooses the code that runs a call's trials, by the call's `executor`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from foldrunner.core.options.run_options import Options
from foldrunner.core.run.executor import Runner
from foldrunner.core.run.local import open_local
from foldrunner.errors import ArgumentError
from foldrunner.shipping.digest import secrets_in_environment
from foldrunner.slurm.settings import Slurm
from foldrunner.wiring import PARTS


def open_runner(executor: object, options: Options) -> AbstractContextManager[Runner]:
    """Opens the runner for an executor. Options that cannot work there raise before any folder is made."""
    if executor is None:
        return open_local(options, PARTS)
    if isinstance(executor, Slurm):
        from foldrunner.slurm.runner import SlurmRunner  # late, since a local run does not need it

        return nullcontext(SlurmRunner(executor, options, "foldrunner.wiring:node_parts", secrets_in_environment()))
    raise ArgumentError(f"executor={executor!r} must be None, for this machine, or Slurm(...).")
