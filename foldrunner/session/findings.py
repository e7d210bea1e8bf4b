"""Keeps what the manifest says of a run's inputs and versions true of the trials that are in its tables."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from foldrunner.core.run.executor import Work
from foldrunner.core.store.records import Manifest
from foldrunner.results.view import RunView
from foldrunner.session.this_call import ThisCall

_SEPARATOR = ", "


def versions_that_ran(old: Manifest | None, work: Work) -> dict[str, str]:
    """Done trials keep the versions that they ran with. Those of now are added only if something runs."""
    now = work.manifest.provenance
    has_others = not all(config.requested for config in work.manifest.configs)
    is_whole = len(work.jobs) == len(work.manifest.trials())
    if old is None or (is_whole and not has_others):
        return now
    if not work.jobs:
        return old.provenance
    both = {
        name: [*old.provenance.get(name, "").split(_SEPARATOR), *now.get(name, "").split(_SEPARATOR)]
        for name in old.provenance | now
    }
    return {name: _SEPARATOR.join(dict.fromkeys(filter(None, versions))) for name, versions in both.items()}


def with_findings(view: RunView, call: ThisCall) -> RunView:
    """At the end of a call: a file may have changed between two of its trials, or under a checkpoint."""
    manifest, folder = view.manifest, view.folder
    if folder.lock_was_released or not call.has_begun:  # the plan may be another call's by now
        return view
    names = {state.result.inputs for states in view.done.values() for state in states}
    found = call.changed_inputs(names, between_trials=True)
    if found.keys() <= manifest.other_inputs.keys():
        return view
    with contextlib.suppress(OSError):
        folder.write_manifest(replace(manifest, other_inputs=found | manifest.other_inputs))
    return RunView(folder, as_writer=True)
