"""The demo's run. Its task goes by name, so that this process imports neither torch nor MONAI."""

from __future__ import annotations

from pathlib import Path

from foldrunner.api import run_folds
from foldrunner.cli.demo.volumes import write_volumes
from foldrunner.errors import FolderError
from foldrunner.results.run import Run


def run_demo(out: Path | None, gpu_memory: str | None) -> Run:
    folder = (out.absolute().parent if out else Path("runs").absolute()) / "foldrunner-demo-volumes"
    try:
        cases = write_volumes(folder)
    except OSError as error:
        raise FolderError(f"Cannot write the demo's volumes to {folder}: {error.strerror}.") from None
    return run_folds(
        "foldrunner.cli.demo.training:train",
        cases,
        cv=3,
        groups="patient",
        params={"lr": [1e-2, 1e-3], "epochs": 20},
        gpu_memory=gpu_memory,
        n_jobs=2,
        out=out,
    )
