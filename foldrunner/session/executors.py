"""From the `executor` of a call to the code that runs trials there."""

from __future__ import annotations

from contextlib import AbstractContextManager

from foldrunner.core.options.run_options import Options
from foldrunner.core.run.executor import Runner
from foldrunner.core.run.local import open_local
from foldrunner.errors import ArgumentError
from foldrunner.slurm.settings import Slurm
from foldrunner.wiring import PARTS


def open_runner(executor: object, options: Options) -> AbstractContextManager[Runner]:
    """Entering it raises for options that cannot work there, before any folder is made."""
    if executor is None:
        return open_local(options, PARTS)
    if isinstance(executor, Slurm):
        from foldrunner.slurm.runner import open_slurm  # late, as it loads submitit

        return open_slurm(executor, options)
    raise ArgumentError(f"executor={executor!r} must be None, for this machine, or Slurm(...).")
