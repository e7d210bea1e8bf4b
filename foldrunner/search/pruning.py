"""Prunes a config once it is unlikely to end with a better mean than a rival that is still in the race.

The splits that both have are paired, and only the splits that are left can change their order. Higher is better here.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from foldrunner.search.curves import Curve, Finished, Forecast, Span, forecast, predict_last_step
from foldrunner.search.race import Noise, Race
from foldrunner.search.stored import Pruning

# How sure it must be that one rival ends ahead. benchmarks/pruning measures what these cost and save.
_SURE_BY_FOLDS = 0.9993
_SURE_BY_STEPS = 0.97
_RIVALS = 5  # the best configs, with which the others are compared
_FEWEST_CURVES = 3
_MOST_CURVES = 30  # for a forecast, of the best configs
_CHECKS = [share / 20 for share in range(5, 20)]  # of a whole training; the first quarter says too little
_NOISE_IN_SPREAD = 0.35  # assumed until configs have a second split


def review(race: Race, by_folds: bool) -> None:
    """Updates a race's prunings after a change. A config comes back once all that beat it have failed or left."""
    while True:
        if by_folds:
            prune_by_folds(race)
        unbeaten = beaten_by_failures(race)
        if not unbeaten:
            return
        for config in unbeaten:
            race.bring_back(config)


def beaten_by_failures(race: Race) -> list[str]:
    """Returns the pruned configs that no healthy config has beaten."""
    found = []
    for config, pruning in race.pruned.items():
        if pruning.behind and not any(map(race.is_healthy, pruning.behind)):
            found.append(config)
    return found


def _rivals(race: Race) -> list[str]:
    return [config for config in race.board.best_first if race.is_healthy(config) and config not in race.pruned]


def _may_be_pruned(race: Race, config: str) -> bool:
    return not (config in race.pruned or config in race.spared or race.is_complete(config))


def _leads(race: Race, rival: str, config: str) -> list[float]:
    """Returns how far the rival is ahead on each split that both have."""
    theirs = race.scores[rival]
    return [theirs[split] - score for split, score in race.scores[config].items() if split in theirs]


def _variance_of_rest(race: Race, noise: float, shared: int) -> float:
    """Returns the variance of the final difference of two means, around their difference on `shared` splits."""
    return 2 * noise * noise * (1 / shared - 1 / len(race.splits))


@functools.cache
def _quantile(probability: float, degrees_of_freedom: int) -> float:
    """Returns a quantile of Student's t, since the noise is itself an estimate."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, probability))


# By folds


def prune_by_folds(race: Race) -> None:
    """Prunes configs by the splits that they have finished. A second call with nothing new prunes nothing more."""
    for config, split in race.first_nan.items():
        # It can no longer be chosen. But if no config has a number there, the fault is the split's or the objective's.
        if _may_be_pruned(race, config) and any(split in scores for scores in race.scores.values()):
            race.pruned[config] = Pruning([], split)
    noise, rivals = race.board.noise, None
    while noise and rivals != _rivals(race)[:_RIVALS]:
        rivals = _rivals(race)[:_RIVALS]
        for config in race.board.best_first:
            if not _may_be_pruned(race, config):
                continue
            ahead = [rival for rival in rivals if rival not in race.pruned and _is_ahead(race, rival, config, noise)]
            if ahead:
                race.pruned[config] = Pruning(ahead, max(race.scores[config], key=race.splits.index))


def _is_ahead(race: Race, rival: str, config: str, noise: Noise) -> bool:
    leads = _leads(race, rival, config)
    if not leads:
        return False
    doubt = math.sqrt(_variance_of_rest(race, noise.deviation, len(leads)))
    margin = _quantile(_SURE_BY_FOLDS, noise.degrees_of_freedom) * doubt
    return statistics.fmean(leads) > margin + race.board.rounding


# By steps


def prune_by_steps(race: Race, config: str, split: str, curve: Curve) -> bool:
    """Prunes a config by the curve of a trial that has no score yet, and says whether it did.

    The curve is checked at fixed shares of the training, so the outcome does not depend on how often this is called.
    """
    if not (curve.steps and _may_be_pruned(race, config)):
        return False
    finished = _finished_of_the_best(race, config)
    rivals = [rival for rival in _rivals(race) if split in race.curves[rival]][:_RIVALS]
    if len(finished) < _FEWEST_CURVES or not rivals:
        return False
    span = _span(race, config, finished)
    if span is None:
        return False
    checked = race.checked_until.get((config, split), -math.inf)
    race.checked_until[config, split] = curve.steps[-1]
    due = [step for step in map(span.at, _CHECKS) if checked < step <= curve.steps[-1]]
    if due:  # a forecast goes by the share of the training that is done
        finished = [replace(one, curve=one.curve.rescaled(span.last)) for one in finished]
    for step in due:
        expected = forecast(config, curve, step, span, finished)
        if expected is None:
            continue
        ahead = []
        for rival in rivals:
            is_ahead_now = _is_higher(race.curves[rival][split], curve, step, span)
            if is_ahead_now and _will_be_ahead(race, rival, config, split, expected, len(finished)):
                ahead.append(rival)
        if ahead:
            race.pruned[config] = Pruning(ahead, split, min(seen for seen in curve.steps if seen >= step))
            return True
    return False


def _finished_of_the_best(race: Race, own: str) -> list[Finished]:
    """Returns the curves to forecast from. A config that never learns is no guide to one that might win."""
    with_curves = [config for config in race.board.best_first if race.curves[config]]
    best = with_curves[: max(_FEWEST_CURVES + 1, len(with_curves) // 2)]
    finished: list[Finished] = []
    for config in dict.fromkeys([own, *best]):
        if len(finished) >= _MOST_CURVES:
            break
        scores = race.scores[config]
        finished += [Finished(config, curve, scores[split]) for split, curve in race.curves[config].items()]
    return finished


def _span(race: Race, config: str, finished: Sequence[Finished]) -> Span | None:
    """Returns the steps that the config's training will take, or `None` if they cannot be predicted."""
    last_steps: dict[str, float] = {}
    for one in finished:
        last_steps[one.config] = max(one.curve.steps[-1], last_steps.get(one.config, -math.inf))
    last = last_steps.get(config)
    if last is None:
        others = [(race.params[other], step) for other, step in last_steps.items()]
        last = predict_last_step(race.params[config], others)
    starts = [one.curve.steps[0] for one in finished]
    return None if last is None or last <= max(starts) else Span(min(starts), last)


def _is_higher(one: Curve, other: Curve, step: float, span: Span) -> bool:
    value, other_value = one.smoothed(step, span.window), other.smoothed(step, span.window)
    return value is not None and other_value is not None and value > other_value


def _will_be_ahead(race: Race, rival: str, config: str, split: str, expected: Forecast, curves: int) -> bool:
    leads = [*_leads(race, rival, config), race.scores[rival][split] - expected.score]
    noise = race.board.noise
    deviation = noise.deviation if noise else _guess_noise(race)
    variance = _variance_of_rest(race, deviation, len(leads)) + (expected.deviation / len(leads)) ** 2
    margin = _quantile(_SURE_BY_STEPS, curves - 1) * math.sqrt(variance)
    return sum(leads) / len(leads) > margin + race.board.rounding


def _guess_noise(race: Race) -> float:
    """Guesses the noise from the spread of the better scores, since one split cannot tell noise from merit."""
    means = race.board.adjusted_mean.values()
    return _NOISE_IN_SPREAD * (max(means) - statistics.median(means))
