"""Where a batch script enters Python."""

from __future__ import annotations

import sys

from foldrunner.slurm.programs import hold_warnings


def main() -> None:
    hold_warnings()  # before imports that start threads
    from foldrunner.slurm.node import run_task

    folder, submission, array = sys.argv[1:]
    sys.exit(run_task(folder, int(submission), int(array)))
