"""All the races of a run, and what follows from them: proposals, prunings, and the trials of the winners.

A plain run has one race. A nested one has one for each outer split and one for the refit, and no result crosses
from one to another, since one split's validation cases are in the inner data of the others.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from foldrunner.core.store.records import FAILED, Manifest, Result, SplitInfo, TrialRef
from foldrunner.search import tpe
from foldrunner.search.curves import Curve
from foldrunner.search.race import Race


@dataclass
class _Entry:
    """A race, and where its trials stand."""

    number: int
    race: Race
    splits: list[SplitInfo]
    open: dict[str, TrialRef] = field(default_factory=dict)  # asked for, and yet to end
    withheld: list[TrialRef] = field(default_factory=list)  # ended as pruned
    # Results of pruned configs. Whether such a trial ends before it is stopped is luck, which must decide nothing.
    set_aside: list[tuple[TrialRef, float, Curve | None]] = field(default_factory=list)
    is_cut_short: bool = False  # a trial was cancelled or left out, so that this call cannot name a winner


class Contest:
    """It is told how trials go, and says which to add and which to drop. It touches no file and no process.

    Attributes:
        selection: With the proposals and choices so far.
        configs: By id, with those that it has proposed.
        races: By name.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.selection = manifest.selection
        self.configs = {config.id: config for config in manifest.configs}
        self._seed = manifest.seed
        self._splits_of_winners = manifest.splits_of_winners()
        self._open_winners: set[str] = set()
        splits: dict[str, list[SplitInfo]] = {}
        for split in self.selection.inner or manifest.splits:
            splits.setdefault(split.race, []).append(split)
        self.races = {name: Race([split.name for split in own]) for name, own in splits.items()}
        self._entries = {name: _Entry(number, self.races[name], splits[name]) for number, name in enumerate(splits)}
        for name, configs in self.selection.proposals.items():  # TPE learns from them in this order
            for config in configs:
                self.races[name].enter(config)
        self._ask([trial for trial in manifest.trials() if trial.config.requested and trial.split.is_in_a_race])

    def _ask(self, trials: Iterable[TrialRef]) -> None:
        for trial in trials:
            if trial.split.is_in_a_race:
                entry = self._entries[trial.split.race]
                entry.race.enter(trial.config.id, trial.config.params)
                entry.open[trial.id] = trial
            else:
                self._open_winners.add(trial.id)

    def open_trials(self) -> list[TrialRef]:
        return [trial for entry in self._entries.values() for trial in entry.open.values()]

    def open_trial(self, trial_id: str) -> TrialRef | None:
        return next((entry.open[trial_id] for entry in self._entries.values() if trial_id in entry.open), None)

    def is_open(self, trial: TrialRef) -> bool:
        return trial.split.is_in_a_race and trial.id in self._entries[trial.split.race].open

    def is_pruned(self, trial: TrialRef) -> bool:
        return trial.split.is_in_a_race and trial.config.id in self.races[trial.split.race].pruned

    def turn(self, trial: TrialRef) -> tuple[float, ...]:
        """The lowest starts first. Races end one by one, so that their winners can train while the others go on."""
        if not trial.split.is_in_a_race:
            return (-1,)
        entry = self._entries[trial.split.race]
        if not self.selection.prune:
            return (entry.number,)
        return (entry.number, *entry.race.turn(trial.config.id, trial.split.name))

    # What it is told

    def watch(self, trial: TrialRef, curve: Curve) -> None:
        """Of an open trial, as often as its curve has grown."""
        race = self.races[trial.split.race]
        if race.prune_by_steps(trial.config.id, trial.split.name, curve):
            self.review(trial.split.race)

    def tell(self, trial: TrialRef, result: Result, curve: Curve | None = None) -> None:
        self._open_winners.discard(trial.id)
        if not self.is_open(trial):
            return
        entry = self._entries[trial.split.race]
        del entry.open[trial.id]
        if result.status == "pruned":
            entry.withheld.append(trial)
        elif result.status not in ("done", *FAILED):
            entry.is_cut_short = True
        elif result.status in FAILED or self.selection.objective not in (None, *result.metrics):
            entry.race.fail(trial.config.id)
        elif self._was_stopped_in_vain(trial):
            entry.set_aside.append((trial, self._score(result), curve))
        else:
            entry.race.finish(trial.config.id, trial.split.name, self._score(result), curve)

    def _was_stopped_in_vain(self, trial: TrialRef) -> bool:
        pruning = self.races[trial.split.race].pruned.get(trial.config.id)
        return pruning is not None and pruning.step is not None and pruning.split == trial.split.name

    def _score(self, result: Result) -> float:
        if self.selection.objective is None:  # there is only one config
            return 0.0
        return self.selection.sign * result.metrics[self.selection.objective]

    def review(self, name: str) -> None:
        """Draws the consequences of what a race has been told."""
        entry = self._entries[name]
        while True:
            if "folds" in self.selection.prune:
                entry.race.prune_by_folds()
            wronged = entry.race.unjustly_pruned()
            if not wronged:
                return
            for config in wronged:
                entry.race.bring_back(config)
            self._count_what_was_set_aside(entry, wronged)

    def _count_what_was_set_aside(self, entry: _Entry, configs: list[str]) -> None:
        for trial, score, curve in entry.set_aside:
            if trial.config.id in configs:
                entry.race.finish(trial.config.id, trial.split.name, score, curve)
        entry.set_aside = [one for one in entry.set_aside if one[0].config.id not in configs]

    # What it decides

    def unwanted(self) -> list[str]:
        found = []
        for entry in self._entries.values():
            if entry.race.pruned:
                found += [trial.id for trial in entry.open.values() if trial.config.id in entry.race.pruned]
        return found

    def keep_choices_that_hold(self) -> None:
        """Once it has been told of an earlier call's results."""
        held = {}
        for name, chosen in self.selection.chosen.items():
            if name in self._entries and self._is_over(name) and self._winner(name) == chosen:
                held[name] = chosen
        self.selection = replace(self.selection, chosen=held)

    def further(self, slots: int | None, running: int) -> list[TrialRef]:
        """`slots` is how many trials can run at once, if that is known."""
        trials = [*self._revived(), *self._of_new_winners()]
        if not trials and self.selection.is_tpe and self._has_room(slots, running):
            trials = self._proposed() or self._of_new_winners()  # the space may turn out to be used up
        self._ask(trials)
        return trials

    def _revived(self) -> list[TrialRef]:
        trials = []
        for entry in self._entries.values():
            for trial in [trial for trial in entry.withheld if trial.config.id not in entry.race.pruned]:
                entry.withheld.remove(trial)
                entry.open[trial.id] = trial
                trials.append(trial)
        return trials

    def _is_over(self, name: str) -> bool:
        entry = self._entries[name]
        if entry.open or entry.is_cut_short or self._may_propose(name):
            return False
        return all(trial.config.id in entry.race.pruned for trial in entry.withheld)

    def _winner(self, name: str) -> str | None:
        entry = self._entries[name]
        self._count_what_was_set_aside(entry, list(entry.race.pruned))  # such a config may be complete after all
        return entry.race.winner(self.configs)

    def _of_new_winners(self) -> list[TrialRef]:
        trials = []
        for split in self._splits_of_winners:
            name = self.selection.race_for(split)
            if name not in self.selection.chosen and self._is_over(name):
                winner = self._winner(name)
                self.selection = replace(self.selection, chosen=self.selection.chosen | {name: winner})
                if winner:
                    trials.append(TrialRef(self.configs[winner], split))
        return trials

    def _may_propose(self, name: str) -> bool:
        search = self.selection.search
        return search is not None and self.selection.is_tpe and len(self.selection.proposals[name]) < search.n

    def _has_room(self, slots: int | None, running: int) -> bool:
        """A proposal is put off for as long as no slot idles, so that it can learn from more results."""
        trials = [trial for trial in self.open_trials() if not self.is_pruned(trial)]
        if slots is None:
            return len(trials) + len(self._open_winners) <= running
        if self.selection.prune:  # a config's splits are best run in turn, as the first may show it to be behind
            return len({(trial.split.race, trial.config.id) for trial in trials}) + len(self._open_winners) < slots
        return len(trials) + len(self._open_winners) < slots

    def _proposed(self) -> list[TrialRef]:
        assert self.selection.search and self.selection.search.space
        space = tpe.from_stored(self.selection.search.space)
        for name in sorted(filter(self._may_propose, self._entries), key=lambda name: len(self._entries[name].open)):
            entry = self._entries[name]
            tried = [(self.configs[config], entry.race.standing(config)) for config in entry.race.configs]
            config = tpe.propose(space, tried, self._seed, name)
            if config is None:  # the space has fewer configs than it seemed to
                self.selection = replace(self.selection, search=replace(self.selection.search, n=len(tried)))
                break
            self.configs[config.id] = config
            proposals = self.selection.proposals | {name: [*self.selection.proposals[name], config.id]}
            has_steered = self.selection.has_steered or any(standing is not None for _, standing in tried)
            self.selection = replace(self.selection, proposals=proposals, has_steered=has_steered)
            return [TrialRef(config, split) for split in entry.splits]
        return []
