"""A run as its files show it at one moment."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from foldrunner.store.folder import RunFolder
from foldrunner.store.records import Config, changed_parts
from foldrunner.store.states import TrialState, read_states


class Snapshot:
    def __init__(self, folder: RunFolder, *, as_writer: bool = False) -> None:
        self.folder = folder
        self.manifest = folder.manifest()
        self.states = read_states(folder, self.manifest, as_writer=as_writer)
        self.requested = [state for state in self.states if state.trial.config.requested]
        self.done: dict[str, list[TrialState]] = defaultdict(list)  # by config
        for state in self.states:
            if state.status == "done":
                self.done[state.trial.config.id].append(state)

    @property
    def ok(self) -> bool:
        return all(state.status == "done" for state in self.requested)

    def params(self, config: Config) -> dict[str, Any]:
        """Those that all its done trials really used, or else those asked for."""
        used = [state.params for state in self.done.get(config.id, ())]
        return used[0] if used and all(params == used[0] for params in used) else config.params

    @functools.cached_property
    def param_names(self) -> list[str]:
        return list(dict.fromkeys(name for state in self.states for name in state.params))

    @functools.cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for state in self.states for name in state.result.metrics))

    @functools.cached_property
    def mixed(self) -> set[str]:
        """Configs with a done trial of other code than the run's, or whose trials differ in code or parameters."""
        current = self.folder.code(self.manifest.code)
        mixed = set()
        for config, states in self.done.items():
            codes = [self.folder.code(name) for name in {state.result.code for state in states}]
            if any(changed_parts(code, other) for code in codes for other in (current, *codes)):
                mixed.add(config)
            if any(state.params != states[0].params for state in states):
                mixed.add(config)
        return mixed
