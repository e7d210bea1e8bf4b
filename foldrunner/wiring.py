"""Fills the parts that the scheduler and a SLURM node are handed, from the packages that provide them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from foldrunner.commands.running import RunningCommand
from foldrunner.core.scheduler.parts import Parts
from foldrunner.memory import WATCHER
from foldrunner.memory.recorder import Recorder
from foldrunner.results.trackers import wandb_variables
from foldrunner.shipping.usage import UsageRecords

if TYPE_CHECKING:
    from foldrunner.core.store.folder import RunFolder
    from foldrunner.slurm.node import NodeParts

PARTS = Parts(
    loader="foldrunner.shipping.as_called",
    watcher=WATCHER,
    new_recorder=Recorder,
    new_shipment=UsageRecords,
    new_command=RunningCommand,
    tracker_variables=wandb_variables,
)


def node_parts() -> NodeParts:
    """Returns what a SLURM job needs on its node. Imports late, since a local run needs none of this."""
    from foldrunner.core.store.sets import run_of
    from foldrunner.results.publishing import publish_results
    from foldrunner.results.terminal.progress import Progress
    from foldrunner.results.view import RunView
    from foldrunner.slurm.node import NodeParts

    def publish(folder: RunFolder) -> None:
        publish_results(RunView(folder, as_writer=True))
        if run := run_of(folder):  # its report shows its external sets
            publish_results(RunView(run))

    return NodeParts(PARTS, Progress(shown=True), publish)
