"""Passes a run's parameters, reports and results on to TensorBoard or MLflow, while it runs or afterwards.

A tracker is fed from the run's files, by the parent alone. So a task needs no line for it, a trial that is killed
loses no point, and whatever was missed can be sent later. W&B is not here: see `results/trackers/wandb_variables.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from foldrunner.core.options.spelling import spell
from foldrunner.core.options.units import plural
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.tracking import tracking_id
from foldrunner.errors import ArgumentError, FoldrunnerError
from foldrunner.results.trackers.feed import Feed
from foldrunner.results.trackers.live import LiveTracker
from foldrunner.results.trackers.loading import LIVE, load_tracker
from foldrunner.results.view import RunView


def check_trackers(names: Sequence[str], *, waits: bool) -> None:
    """Before any folder is made."""
    for name in names:
        if name in LIVE:
            load_tracker(name)
            if not waits:
                raise ArgumentError(
                    f"{spell('track', name)} is fed by this process, which {spell('wait', False)} ends. Leave one out. "
                    f"To send the run when it has ended: foldrunner report RUN --track {name}"
                )


@contextlib.contextmanager
def live_trackers(folder: RunFolder, names: Sequence[str]) -> Iterator[list[Observer]]:
    """For the folder's writer. Leaving the block waits until they have sent what is left."""
    if names:
        tracking_id(folder)  # made here, before several nodes would each make their own
    with contextlib.ExitStack() as stack:
        live = [LiveTracker(name, load_tracker(name), folder) for name in names if name in LIVE]
        yield [stack.enter_context(contextlib.closing(tracker)) for tracker in live]


def send_run(folder: RunFolder, names: Sequence[str]) -> Iterator[str]:
    """Gives a sentence as each tracker has it. What a tracker has already is not added again."""
    if not names or not set(names) <= set(LIVE):
        raise ArgumentError(
            "A stored run can be sent to tensorboard or mlflow. With wandb, each trial logs for itself as it runs."
        )
    check_trackers(names, waits=True)
    view = RunView(folder)
    started = [state for state in view.states if state.latest]
    for name in names:
        try:
            with contextlib.closing(Feed(load_tracker(name)(folder))) as feed:
                for state in started:
                    assert state.latest
                    feed.update(state.trial, state.latest, state.result)
                feed.tracker.summarize(view)
        except Exception as error:
            raise FoldrunnerError(f"The run could not be sent to {name}: {error}") from None
        yield f"Sent {plural(len(started), 'trial')} to {feed.tracker.place}"
