"""Writes TensorBoard's event files into the run folder, one TensorBoard run per trial. It needs no torch or TensorFlow.

Each attempt writes the trial's curve anew, from its first step, so the steps that a restart has redone appear once.
"""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from foldrunner.core.options.safe_text import storable
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Report, Result, TrialRef
from foldrunner.results.trackers import whole_step
from foldrunner.results.view import RunView

_ENDING = ".foldrunner"  # so that files which a task puts here are left alone


class _Curve:
    def __init__(self, folder: Path, trial: TrialRef, params: Mapping[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob(f"events.out.tfevents.*{_ENDING}"):
            earlier.unlink()
        # TensorBoard reads files in the order of their names.
        self._writer = RecordWriter(open(folder / f"events.out.tfevents.{time.time_ns()}{_ENDING}", "wb"))  # noqa: SIM115
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A TensorBoard that is open forgets what it has read of an earlier file.
        self._write(Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))
        self._write(Event(wall_time=time.time(), summary=_parameters(trial, params)))
        self._writer.flush()

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())

    def _write_scalars(self, metrics: Mapping[str, float], step: float, when: float) -> None:
        values = [Summary.Value(tag=storable(name), simple_value=value) for name, value in metrics.items()]
        self._write(Event(wall_time=when, step=whole_step(step), summary=Summary(value=values)))

    def add(self, reports: Sequence[Report]) -> None:
        for report in reports:
            self._write_scalars(report.metrics, report.step, report.time)
        self._writer.flush()

    def end(self, result: Result, metrics: Mapping[str, float], last_step: float) -> None:
        self._write_scalars(metrics, last_step, time.time())

    def close(self) -> None:
        self._writer.close()


def _parameters(trial: TrialRef, params: Mapping[str, Any]) -> Any:
    """Encodes the parameters for the HParams tab, which shows text as it is. A text summary is read as Markdown."""
    start = plugin_data_pb2.SessionStartInfo(group_name=trial.id, start_time_secs=time.time())
    for name, value in {"repeat": trial.split.repeat, "fold": trial.split.fold, **params}.items():
        stored = start.hparams[storable(name)]
        if isinstance(value, bool):
            stored.bool_value = value
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53):
            stored.number_value = value
        else:
            stored.string_value = storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    content = plugin_data_pb2.HParamsPluginData(session_start_info=start)
    value = Summary.Value(tag=metadata.SESSION_START_INFO_TAG, metadata=metadata.create_summary_metadata(content))
    return Summary(value=[value])


class _TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.path / "tensorboard"
        self.place = str(self._folder)

    def open(self, trial: TrialRef, attempt: AttemptFolder, params: Mapping[str, Any], result: Result) -> _Curve:
        return _Curve(self._folder / trial.id, trial, params)

    def summarize(self, view: RunView) -> None:
        """Does nothing, as TensorBoard has no place for a mean over runs."""


open_tracker = _TensorBoard
