"""Reads a run's files at one moment, and names its configs and splits.

The trials are read once, so that tables agree with each other while the run goes on.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Config, Result, SplitInfo, TrialRef, changed_parts
from foldrunner.core.store.states import TrialState, read_states, with_last_done_result
from foldrunner.errors import ArgumentError, suggest
from foldrunner.results.metric_names import is_cost

SELECTED = Config("selected", {})  # in a nested run, whichever config each outer split has chosen
_NO_WINNER = "no config has the objective from every split, so none could be chosen"


class RunView:
    """The trials of a run, grouped as its tables need them.

    Attributes:
        states: All trials, and a stand-in for each outer or refit trial that has no config yet.
        requested: The trials that the latest call asked for.
        configs: The configs of the cross-validated tables. A nested run has `SELECTED` alone.
        by_config: The trials of each of these configs.
        done: The done trials of each of these configs.
    """

    def __init__(self, folder: RunFolder, *, as_writer: bool = False) -> None:
        self.folder = folder
        self.manifest = folder.manifest()
        self.selection = self.manifest.selection
        self.is_nested = bool(self.selection.inner)
        states = read_states(folder, self.manifest, as_writer=as_writer)
        self.states = list(map(with_last_done_result, states)) + self._without_a_config()
        self.requested = list(filter(self._is_requested, self.states))
        self.done: dict[str, list[TrialState]] = defaultdict(list)
        self.by_config: dict[str, list[TrialState]] = {}  # configs need not have the same splits
        tabled = [state for state in self.states if state.trial.split.stage in ("cv", "outer")]
        if self.is_nested:
            tabled.sort(key=lambda state: (state.trial.split.repeat, state.trial.split.fold))
        for state in tabled:
            config = SELECTED if self.is_nested else state.trial.config
            self.by_config.setdefault(config.id, []).append(state)
            if state.status == "done":
                self.done[config.id].append(state)
        self.configs = [SELECTED] if self.is_nested else [states[0].trial.config for states in self.by_config.values()]
        self.pruned = {state.trial.config.id for state in tabled if state.status == "pruned"}

    def _without_a_config(self) -> list[TrialState]:
        """Makes a stand-in for each outer or refit trial whose config has not been chosen."""
        states = []
        for split in self.manifest.splits_of_winners():
            race, trial = self.selection.race_for(split), TrialRef(SELECTED, split)
            if self.selection.chosen.get(race) is None:
                result = Result("error", error=_NO_WINNER) if race in self.selection.chosen else Result("pending")
                states.append(TrialState(trial, self.folder.trial(trial.id), result))
        return states

    def _is_requested(self, state: TrialState) -> bool:
        if self.manifest.only_folds is not None and state.trial.split.stage == "refit" and state.status == "pending":
            return False
        return state.trial.config.requested and not self.manifest.is_left_for_later(state.trial)

    @property
    def ok(self) -> bool:
        if any(state.replacement for state in self.requested):
            return False
        return all(state.status in ("done", "pruned") for state in self.requested) and not self.lacks_proposals

    @property
    def lacks_proposals(self) -> bool:
        """Whether a search has configs left to propose. If it was stopped between two, no trial shows that."""
        return self.selection.is_tpe and not self.selection.is_search_over

    @property
    def refit(self) -> TrialState | None:
        return next((state for state in self.states if state.trial.split.stage == "refit"), None)

    def is_lower_better(self, metric: str) -> bool:
        """Gives the objective's direction, and for any other metric a guess from its name."""
        return self.selection.mode == "min" if metric == self.selection.objective else is_cost(metric)

    def competing(self, metric: object) -> list[str]:
        """Returns the configs that can be best. For the objective, these are the latest call's, as in a search."""
        return [config.id for config in self.configs if config.requested or metric != self.selection.objective]

    def params(self, config: Config) -> dict[str, Any]:
        """Returns the parameters that all the config's done trials really used, or else those asked for."""
        if config is SELECTED:
            return {}
        used = [state.params for state in self.done.get(config.id, ())]
        return used[0] if used and all(params == used[0] for params in used) else config.params

    def done_with(self, config: str, metric: str) -> list[TrialState]:
        """Returns the config's done trials that gave this metric."""
        return [state for state in self.done.get(config, ()) if metric in state.result.metrics]

    def require_metric(self, metric: str) -> None:
        if metric not in self.metric_names:
            raise ArgumentError(f"No done trial has the metric {metric!r}. {suggest(metric, self.metric_names)}")

    @functools.cached_property
    def splits(self) -> dict[str, SplitInfo]:
        """The splits of the cross-validated tables, by name."""
        return {state.trial.split.name: state.trial.split for states in self.by_config.values() for state in states}

    @functools.cached_property
    def folds(self) -> dict[str, int]:
        """The number of distinct folds of each config."""
        return {config: len({state.trial.split.fold for state in states}) for config, states in self.by_config.items()}

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.manifest.configs, [state.trial.split for state in self.states])

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """What to call each config in a table for people."""
        names = {config.id: self.labels.name(config) for config in self.manifest.configs}
        names[SELECTED.id] = SELECTED.id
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
        """The metrics of the cross-validated tables, with the objective first."""
        states = [state for of_config in self.by_config.values() for state in of_config]
        names = dict.fromkeys(name for state in states for name in state.result.metrics)
        return sorted(names, key=lambda name: name != self.selection.objective)

    @functools.cached_property
    def mixed(self) -> set[str]:
        """Configs with a done trial of other code than the run's, or whose trials differ in code or parameters."""
        current = self.folder.code(self.manifest.code)
        mixed = set()
        done: dict[str, list[TrialState]] = defaultdict(list)
        for state in self.states:
            if state.status == "done" and state.trial.split.stage != "refit":
                done[state.trial.config.id].append(state)
        for config, states in done.items():
            codes = [self.folder.code(name) for name in {state.result.code for state in states}]
            if any(changed_parts(code, other | current) for code in codes for other in codes):
                mixed.add(config)
            if any(state.params != states[0].params or state.input_changed for state in states):
                mixed.add(config)
            if any(state.result.inputs in self.manifest.other_inputs for state in states):
                mixed.add(config)
        if self.is_nested and any(config.requested and config.id in mixed for config in self.manifest.configs):
            mixed.add(SELECTED.id)
        return mixed


class Labels:
    """Gives configs and splits short names, since an id says nothing and all parameters would fill the line."""

    def __init__(self, configs: Sequence[Config], splits: Sequence[SplitInfo]) -> None:
        first = configs[0].params if configs else {}
        names = {name for config in configs for name in config.params}

        def varies(name: str) -> bool:
            # By repr, as 1 equals True and 1.0. The ellipsis stands for a parameter that a config lacks.
            return any(repr(config.params.get(name, ...)) != repr(first.get(name, ...)) for config in configs)

        self._varying = set(filter(varies, names))
        self._repeated = any(split.repeat for split in splits)

    def config(self, config: Config) -> str:
        """Spells out the config's parameters that vary in the run, or all of them if none does."""
        names = [name for name in config.params if name in self._varying] or config.params
        return " ".join(f"{name}={config.params[name]}" for name in names)

    def name(self, config: Config) -> str:
        """Names a config, also one without parameters, which is the task with its defaults."""
        return self.config(config) or ("selected" if config.id == "selected" else "default")

    def split(self, split: SplitInfo) -> str:
        if split.stage == "refit":
            return "refit"
        if split.is_of_refit:
            return f"refit inner {split.inner_fold}"
        name = f"{split.repeat}/{split.fold}" if self._repeated else str(split.fold)
        return name if split.inner_fold is None else f"{name} inner {split.inner_fold}"
