"""Fills the scheduler's `Parts` from the packages that provide them."""

from __future__ import annotations

from foldrunner.commands.running import RunningCommand
from foldrunner.core.scheduler.parts import Parts
from foldrunner.memory import WATCHER
from foldrunner.memory.recorder import Recorder
from foldrunner.results.trackers import wandb_variables
from foldrunner.shipping.usage import UsageRecords

PARTS = Parts(
    loader="foldrunner.shipping.as_called",
    watcher=WATCHER,
    new_recorder=Recorder,
    new_shipment=UsageRecords,
    new_command=RunningCommand,
    tracker_variables=wandb_variables,
)
