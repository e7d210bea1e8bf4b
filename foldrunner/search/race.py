"""A race among configs on the same splits: which runs next, which are pruned, and which wins.

A config is pruned once it is unlikely to end with a better mean than one that is still in the race. The splits that
both have are paired, and only those that are left can turn the tables. Higher is better here.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from foldrunner.search.curves import Curve, Finished, Forecast, Span, forecast
from foldrunner.search.lengths import Params, foreseen_last_step
from foldrunner.search.scoreboard import Noise, Scoreboard
from foldrunner.search.stored import Pruning

# How sure it must be that one rival ends ahead. benchmarks/pruning measures what these cost and save.
_SURE_BY_FOLDS = 0.9993
_SURE_BY_STEPS = 0.97
_RIVALS = 5  # the best configs, against which the others are held
_FEWEST_CURVES = 3
_MOST_CURVES = 30  # for a forecast, of the best configs
_CHECKS = [share / 20 for share in range(5, 20)]  # of a whole training; the first quarter says too little
_NOISE_IN_SPREAD = 0.35  # assumed until configs have a second split


class Race:
    """It is told results, and is then asked.

    Attributes:
        pruned: Why each pruned config is out.
        spared: Configs that are never pruned.

    Example:
        >>> race = Race(["r0f0"])
        >>> race.enter("a")
        >>> race.finish("a", "r0f0", 0.9)
        >>> race.winner(["a"])
        'a'
    """

    def __init__(self, splits: Sequence[str]) -> None:
        self.splits = list(splits)
        self.pruned: dict[str, Pruning] = {}
        self.spared: set[str] = set()
        self._scores: dict[str, dict[str, float]] = {}  # in the order in which configs entered
        self._curves: dict[str, dict[str, Curve]] = {}
        self._params: dict[str, Params] = {}
        self._failed: set[str] = set()
        self._not_numbers: dict[str, str] = {}  # by config, the split on which it gave NaN
        self._checked: dict[tuple[str, str], float] = {}  # by config and split, up to which step
        self._cached_board: Scoreboard | None = None

    @property
    def configs(self) -> list[str]:
        return list(self._scores)

    def enter(self, config: str, params: Params | None = None) -> None:
        self._params[config] = params or {}
        self._scores.setdefault(config, {})
        self._curves.setdefault(config, {})

    def finish(self, config: str, split: str, score: float, curve: Curve | None = None) -> None:
        if math.isfinite(score):
            self._scores[config][split] = score
            if curve and len(curve.steps) > 1:
                self._curves[config][split] = curve
        else:
            self._not_numbers.setdefault(config, split)
        self._cached_board = None

    def fail(self, config: str) -> None:
        self._failed.add(config)

    @property
    def _board(self) -> Scoreboard:
        if self._cached_board is None:
            self._cached_board = Scoreboard(self._scores)
        return self._cached_board

    def standing(self, config: str) -> float | None:
        """Comparable among configs, however many splits each has. `None` without a score, or after a failure."""
        return self._board.standing.get(config) if self._is_sound(config) else None

    def turn(self, config: str, split: str) -> tuple[int, float]:
        """The lowest runs first: split by split, and the leaders ahead, as they are what the others are held to."""
        return self.splits.index(split), -self._board.standing.get(config, -math.inf)

    def winner(self, order: Iterable[str]) -> str | None:
        """The best mean among configs with a number from every split. A tie goes to the earlier in `order`."""
        complete = [config for config in order if config in self._scores and self._is_complete(config)]
        return max(complete, key=self._mean, default=None)

    def _mean(self, config: str) -> float:
        """Summed as scikit-learn sums it, since rounding decides between equal accuracies."""
        return float(np.mean([self._scores[config][split] for split in self.splits]))

    def _is_complete(self, config: str) -> bool:
        return len(self._scores[config]) == len(self.splits)

    def _is_sound(self, config: str) -> bool:
        return config in self._scores and config not in self._failed and config not in self._not_numbers

    def _rivals(self) -> list[str]:
        return [config for config in self._board.best_first if self._is_sound(config) and config not in self.pruned]

    def _may_be_pruned(self, config: str) -> bool:
        return not (config in self.pruned or config in self.spared or self._is_complete(config))

    def _leads(self, rival: str, config: str) -> list[float]:
        theirs = self._scores[rival]
        return [theirs[split] - score for split, score in self._scores[config].items() if split in theirs]

    def _variance_of_rest(self, noise: float, shared: int) -> float:
        """Of the final difference of two means, around the difference so far."""
        return 2 * noise * noise * (1 / shared - 1 / len(self.splits))

    def prune_by_folds(self) -> None:
        """Asked again with nothing new, it prunes nothing more."""
        for config, split in self._not_numbers.items():
            # It can no longer be chosen. But if none has a number there, the fault is the split's or the objective's.
            if self._may_be_pruned(config) and any(split in scores for scores in self._scores.values()):
                self.pruned[config] = Pruning([], split)
        noise, rivals = self._board.noise(), None
        while noise and rivals != self._rivals()[:_RIVALS]:
            rivals = self._rivals()[:_RIVALS]
            for config in filter(self._may_be_pruned, self._board.best_first):
                ahead = [rival for rival in rivals if rival not in self.pruned and self._is_ahead(rival, config, noise)]
                if ahead:
                    self.pruned[config] = Pruning(ahead, max(self._scores[config], key=self.splits.index))

    def _is_ahead(self, rival: str, config: str, noise: Noise) -> bool:
        leads = self._leads(rival, config)
        if not leads:
            return False
        doubt = math.sqrt(self._variance_of_rest(noise.deviation, len(leads)))
        margin = _quantile(_SURE_BY_FOLDS, noise.degrees_of_freedom) * doubt
        return statistics.fmean(leads) > margin + self._board.rounding

    def prune_by_steps(self, config: str, split: str, curve: Curve) -> bool:
        """Of a trial whose score has not been told. The outcome does not depend on how often it is asked."""
        if not (curve.steps and self._may_be_pruned(config)):
            return False
        finished = self._finished_of_the_best(config)
        rivals = [rival for rival in self._rivals() if split in self._curves[rival]][:_RIVALS]
        if len(finished) < _FEWEST_CURVES or not rivals:
            return False
        span = self._span(config, finished)
        if span is None:
            return False
        checked = self._checked.get((config, split), -math.inf)
        self._checked[config, split] = curve.steps[-1]
        due = [step for step in map(span.at, _CHECKS) if checked < step <= curve.steps[-1]]
        if due:  # a forecast goes by the share of the training that is done
            finished = [replace(one, curve=one.curve.stretched(span.last)) for one in finished]
        for step in due:
            expected = forecast(config, curve, step, span, finished)
            if expected is None:
                continue
            ahead = []
            for rival in rivals:
                is_ahead_now = _is_higher(self._curves[rival][split], curve, step, span)
                if is_ahead_now and self._will_be_ahead(rival, config, split, expected, len(finished)):
                    ahead.append(rival)
            if ahead:
                self.pruned[config] = Pruning(ahead, split, min(seen for seen in curve.steps if seen >= step))
                return True
        return False

    def _span(self, config: str, finished: Sequence[Finished]) -> Span | None:
        last_steps: dict[str, float] = {}
        for one in finished:
            last_steps[one.config] = max(one.curve.steps[-1], last_steps.get(one.config, -math.inf))
        last = last_steps.get(config)
        if last is None:
            others = [(self._params[other], step) for other, step in last_steps.items()]
            last = foreseen_last_step(self._params[config], others)
        starts = [one.curve.steps[0] for one in finished]
        return None if last is None or last <= max(starts) else Span(min(starts), last)

    def _finished_of_the_best(self, own: str) -> list[Finished]:
        """A config that never learns gains nothing, which is no guide to one that might win."""
        having = [config for config in self._board.best_first if self._curves[config]]
        best = having[: max(_FEWEST_CURVES + 1, len(having) // 2)]
        finished: list[Finished] = []
        for config in dict.fromkeys([own, *best]):
            if len(finished) < _MOST_CURVES:
                scores = self._scores[config]
                finished += [Finished(config, curve, scores[split]) for split, curve in self._curves[config].items()]
        return finished

    def _will_be_ahead(self, rival: str, config: str, split: str, expected: Forecast, curves: int) -> bool:
        leads = [*self._leads(rival, config), self._scores[rival][split] - expected.score]
        noise = self._board.noise()
        deviation = noise.deviation if noise else self._guessed_noise()
        variance = self._variance_of_rest(deviation, len(leads)) + (expected.deviation / len(leads)) ** 2
        margin = _quantile(_SURE_BY_STEPS, curves - 1) * math.sqrt(variance)
        return sum(leads) / len(leads) > margin + self._board.rounding

    def _guessed_noise(self) -> float:
        """One split cannot tell noise from merit, but the spread of the better scores bounds both."""
        standings = self._board.standing.values()
        return _NOISE_IN_SPREAD * (max(standings) - statistics.median(standings))

    def unjustly_pruned(self) -> list[str]:
        """Those that only configs beat which have since failed or left."""
        found = []
        for config, pruning in self.pruned.items():
            if pruning.behind and not any(map(self._is_sound, pruning.behind)):
                found.append(config)
        return found

    def bring_back(self, config: str) -> None:
        pruning = self.pruned.pop(config)
        self._checked.pop((config, pruning.split), None)


def _is_higher(one: Curve, other: Curve, step: float, span: Span) -> bool:
    level, other_level = one.level(step, span.window), other.level(step, span.window)
    return level is not None and other_level is not None and level > other_level


@functools.cache
def _quantile(probability: float, degrees_of_freedom: int) -> float:
    """Of Student's t, since the noise is itself an estimate."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, probability))
