"""A run as its files show it at one moment. The trials are read once, so that tables agree while the run goes on."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import Any

from foldrunner.errors import ArgumentError, suggest
from foldrunner.results.labels import Labels
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import Config, changed_parts
from foldrunner.store.states import TrialState, read_states, with_standing_result


class RunView:
    def __init__(self, folder: RunFolder, *, as_writer: bool = False) -> None:
        self.folder = folder
        self.manifest = folder.manifest()
        self.states = list(map(with_standing_result, read_states(folder, self.manifest, as_writer=as_writer)))
        self.requested = [state for state in self.states if state.trial.config.requested]
        self.done: dict[str, list[TrialState]] = defaultdict(list)  # by config
        self.by_config: dict[str, list[TrialState]] = {}  # configs need not have the same splits
        for state in self.states:
            self.by_config.setdefault(state.trial.config.id, []).append(state)
            if state.status == "done":
                self.done[state.trial.config.id].append(state)
        self.configs = [states[0].trial.config for states in self.by_config.values()]

    @property
    def ok(self) -> bool:
        return all(state.status == "done" and not state.replacement for state in self.requested)

    def params(self, config: Config) -> dict[str, Any]:
        """Those that all its done trials really used, or else those asked for."""
        used = [state.params for state in self.done.get(config.id, ())]
        return used[0] if used and all(params == used[0] for params in used) else config.params

    def having(self, config: str, metric: str) -> list[TrialState]:
        """The config's done trials that gave this metric."""
        return [state for state in self.done.get(config, ()) if metric in state.result.metrics]

    def require_metric(self, metric: str) -> None:
        if metric not in self.metric_names:
            raise ArgumentError(f"No done trial has the metric {metric!r}. {suggest(metric, self.metric_names)}")

    @functools.cached_property
    def folds(self) -> dict[str, int]:
        """The number of distinct folds of each config."""
        return {config: len({state.trial.split.fold for state in states}) for config, states in self.by_config.items()}

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.configs, [state.trial.split for state in self.states])

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """What to call each config in a table for people."""
        names = {config.id: self.labels.config(config) or config.id for config in self.configs}
        uses = Counter(names.values())  # 1 and "1" read alike
        for config in names:
            if uses[names[config]] > 1:
                names[config] += f" ({config})"
            if config in self.mixed:
                names[config] += " (mixed)"
        return names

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
            if any(changed_parts(code, other | current) for code in codes for other in codes):
                mixed.add(config)
            if any(state.params != states[0].params or state.input_changed for state in states):
                mixed.add(config)
            if any(state.result.inputs in self.manifest.other_inputs for state in states):
                mixed.add(config)
        return mixed
