"""Reads a run's files at one moment, and names its configs and splits.

The trials are read once, so that tables agree with each other while the run goes on.
"""

from __future__ import annotations

import functools
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from foldrunner.core.options.credentials import Credentials, without_credentials
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Config, Manifest, Result, SplitInfo, TrialRef, changed_parts
from foldrunner.core.store.states import TrialState, read_states, with_last_done_result
from foldrunner.errors import ArgumentError, listing, suggest
from foldrunner.results.refit import with_test_score_checked
from foldrunner.search.unread import swept_in_vain

SELECTED = Config("selected", {})  # in a nested run, whichever config each outer split has chosen
_NO_WINNER = (
    "no config could be chosen: one needs the objective from every split, with one set of parameters that it read"
)


class RunView:
    """The trials of a run, grouped as its tables need them.

    Attributes:
        states: All trials, and a stand-in for each outer or refit trial that has no config yet.
        results: The same, with the earlier result in place of a trial that is under way to replace it.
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
        states += self._without_a_config()
        self.results = _with_scores_per_class([self._or_earlier_winner(with_last_done_result(one)) for one in states])
        if self.refit:
            self.results[self.results.index(self.refit)] = self._checked(self.refit)
        self.states = [now if _is_under_way(now) else result for now, result in zip(states, self.results, strict=True)]
        self.requested = list(filter(self._is_requested, self.states))
        self.done: dict[str, list[TrialState]] = defaultdict(list)
        self.by_config: dict[str, list[TrialState]] = {}  # configs need not have the same splits
        tabled = [state for state in self.results if state.trial.split.stage in ("cv", "outer")]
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

    def _or_earlier_winner(self, state: TrialState) -> TrialState:
        """Returns the done trial of an earlier choice, where an outer or refit trial has yet to replace it."""
        split = state.trial.split
        if split.stage not in ("outer", "refit") or state.status == "done":
            return state
        winners = self.selection.earlier_winners.get(self.selection.race_for(split), ())
        configs = {config.id: config for config in self.manifest.configs}
        trials = [TrialRef(configs[winner], split) for winner in winners if winner in configs]
        for earlier in map(with_last_done_result, read_states(self.folder, self.manifest, only=trials)):
            if earlier.status == "done":
                return replace(earlier, replacement=state)
        return state

    def _checked(self, refit: TrialState) -> TrialState:
        same_config = [state for state in self.results if state.trial.config.id == refit.trial.config.id]
        folds = [state for state in same_config if state.status == "done" and state is not refit]
        return with_test_score_checked(refit, folds, self.selection)

    def _is_requested(self, state: TrialState) -> bool:
        state = state.replacement or state
        if self.manifest.only_folds is not None and state.trial.split.stage == "refit" and state.status == "pending":
            return False
        return state.trial.config.requested and not self.manifest.is_left_for_later(state.trial)

    @property
    def ok(self) -> bool:
        if self.problem or any(state.replacement for state in self.requested):
            return False
        return all(state.status in ("done", "pruned") for state in self.requested) and not self.lacks_proposals

    @property
    def lacks_proposals(self) -> bool:
        """Whether a search has configs left to propose. If it was stopped between two, no trial shows that."""
        return self.selection.is_tpe and not self.selection.is_search_over

    @property
    def refit(self) -> TrialState | None:
        return next((state for state in self.results if state.trial.split.stage == "refit"), None)

    @functools.cached_property
    def problem(self) -> str | None:
        """Says why no winner may be named, if configs differ only in parameters that no trial read."""
        params: dict[str, dict[str, Any]] = {}
        unread: dict[str, set[str]] = {}
        for state in self.requested:
            config = state.trial.config
            if state.trial.split.is_in_a_race and state.status != "pruned":
                params[config.id] = config.params
                if state.status == "done":
                    unread.setdefault(config.id, set(config.params)).intersection_update(state.result.unread_params)
        names = swept_in_vain(params, unread)
        if not names:
            return None
        remedy = "Spell each parameter as the task does"
        if self.manifest.task.kind == "command":
            remedy = f"Add {listing('{' + name + '}' for name in names)} to the command"
        return (
            f"No trial read {listing(map(repr, names))}, so configs that differ in nothing else ran the same "
            f"experiment, and none is named the best. {remedy}, or leave it out. "
            f"The results stay in {self.folder.path}."
        )

    def competing(self) -> list[str]:
        """Returns the configs that can be best: the latest call's, if all their trials had the same parameters."""
        if self.problem:
            return []
        return [config.id for config in self.configs if config.requested and len(self.params_used(config)) <= 1]

    def params_used(self, config: Config) -> list[dict[str, Any]]:
        """Returns each set of parameters that the config's done trials ran with. `on_oom` can make it several."""
        used = [] if config is SELECTED else [state.params for state in self.done.get(config.id, ())]
        return list({repr(sorted(params.items())): params for params in used}.values())

    def params(self, config: Config) -> dict[str, Any]:
        """Returns the parameters that all the config's done trials really used, or else those asked for."""
        used = self.params_used(config)
        return used[0] if len(used) == 1 else config.params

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
        """What to call each config in a table for people: the parameters that ran, and its marks."""
        names = {config.id: self.label(config) or "default" for config in self.manifest.configs}
        names[SELECTED.id] = SELECTED.id
        return self.marked(names)

    def label(self, config: Config) -> str:
        """Spells out the parameters that tell the config apart, with the values that its trials ran with."""
        return " ".join(f"{name}={' or '.join(map(str, values))}" for name, values in self.telling(config).items())

    def telling(self, config: Config) -> dict[str, list[Any]]:
        """Returns the values that ran of each parameter that varies in the run, or that `on_oom` has changed."""
        used = without_credentials(self.params_used(config) or [config.params])
        changed = [name for state in self.done.get(config.id, ()) for name in state.result.overrides]
        telling = {}
        for name in self.labels.telling(config) + ([] if config is SELECTED else changed):
            values = [params.get(name, "default") for params in used]
            telling[name] = list({repr(value): value for value in values}.values())
        return telling

    def marked(self, names: dict[str, str]) -> dict[str, str]:
        """Adds to each config's name what a reader has to know of it, and its id where two names read alike."""
        earlier = {config.id for config in self.manifest.configs if not config.requested}
        marked = {}
        for config, name in names.items():
            marks = {
                "after on_oom": config != SELECTED.id
                and any(one.result.overrides for one in self.done.get(config, ())),
                "mixed": config in self.mixed,
                "earlier call": config in earlier,
            }
            applying = ", ".join(mark for mark, applies in marks.items() if applies)
            marked[config] = f"{name} ({applying})" if applying else name
        uses = Counter(marked.values())
        return {config: f"{name} ({config})" if uses[name] > 1 else name for config, name in marked.items()}

    @functools.cached_property
    def credentials(self) -> Credentials:
        return credentials_of(self.manifest)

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
        for state in self.results:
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
        if self.is_nested and any(state.trial.config.id in mixed for state in self.requested):
            mixed.add(SELECTED.id)
        return mixed


def _is_under_way(state: TrialState) -> bool:
    return state.latest is not None and state.status in ("running", "pending")


def _with_scores_per_class(states: list[TrialState]) -> list[TrialState]:
    """Takes a value with a number for each case for metrics after all, if a split of another size gave the same."""
    names = {name for state in states for name in state.result.metrics}
    completed = []
    for state in states:
        metrics = state.result.metrics
        if state.status == "done" and state.latest and len(metrics) < len(names):
            for numbers in state.latest.undecided_metrics():
                if numbers.keys() <= names:
                    metrics = metrics | numbers
        is_same = metrics is state.result.metrics
        completed.append(state if is_same else replace(state, result=replace(state.result, metrics=metrics)))
    return completed


def credentials_of(manifest: Manifest) -> Credentials:
    """Collects the credentials that a run was given, and those in this process's environment."""
    params = [config.params for config in manifest.configs]
    return Credentials(params, shlex.join(manifest.task.argv), manifest.options, os.environ)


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

    def telling(self, config: Config) -> list[str]:
        """Returns the config's parameters that vary in the run, or all of them if none does."""
        return [name for name in config.params if name in self._varying] or list(config.params)

    def config(self, config: Config) -> str:
        return " ".join(f"{name}={without_credentials(config.params[name], name)}" for name in self.telling(config))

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
