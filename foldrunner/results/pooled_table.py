"""Builds the table of pooled scores, with differences from a baseline, and corrects the best score for its optimism."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from foldrunner.core.options.checks import is_instance, spell
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.folder import content_name
from foldrunner.core.store.states import read_states
from foldrunner.errors import ArgumentError, FoldrunnerError, listing, suggest, warn
from foldrunner.results.bootstrap import Bootstrap, Bootstrapped, Difference, Function, Integers, corrected_best
from foldrunner.results.external_sets import ExternalSet, digest_of_attempts, external_sets, predictors_of
from foldrunner.results.out_of_fold import NoneSaved, plain_value
from foldrunner.results.pooling import Pool
from foldrunner.results.statistics import holm
from foldrunner.results.tables import Table, param_columns
from foldrunner.results.view import RunView

if TYPE_CHECKING:
    import pandas as pd

OUT_OF_FOLD = "out of fold"  # what tables call the run's own cases, beside its external sets
_COLUMNS = ("value", "ci_low", "ci_high", "n", "n_groups", "dropped_draws")
_COMPARED = (*(one.name for one in fields(Difference)), "p_holm")
_ORIGIN = "computed_from"  # a column, since `attrs` are lost in a CSV file


@dataclass(frozen=True)
class Scores:
    """A table of pooled scores, with what a legend says of it."""

    table: Table
    metric: str
    baseline: str | None = None  # a config's id
    caveats: tuple[str, ...] = ()
    draws: int | None = None  # of the bootstrap, if known

    @property
    def by(self) -> list[str]:
        """The columns that divide the cases: `test`, and that of `by`."""
        known = ("config", _ORIGIN, *_COLUMNS, *_COMPARED)
        return [name for name in self.table.columns if name not in known and not name.startswith("params.")]

    @property
    def is_compared(self) -> bool:
        return set(_COMPARED) <= set(self.table.columns)

    @property
    def unit(self) -> str:
        """Says what the bootstrap drew."""
        grouped = {not math.isnan(row.get("n_groups", math.nan)) for row in self.table.rows if row["n"]}
        if len(grouped) > 1:
            return "groups or cases"
        return "groups" if True in grouped else "cases"

    def part(self, row: Mapping[str, Any]) -> tuple[Any, ...]:
        """Names the cases that a row scores."""
        absent = {"test": OUT_OF_FOLD}
        return tuple(absent.get(name, "missing") if row[name] is None else row[name] for name in self.by)

    def parts(self) -> dict[tuple[Any, ...], list[dict[str, Any]]]:
        parts: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
        for row in self.table.rows:
            parts.setdefault(self.part(row), []).append(row)
        return parts

    def warn_of_caveats(self) -> None:
        for caveat in self.caveats:
            warn(printable(caveat))

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame(self.table.rows, columns=self.table.columns)
        frame.attrs = {"metric": self.metric, "baseline": self.baseline, "draws": self.draws}
        return frame

    @classmethod
    def from_frame(cls, view: RunView, frame: pd.DataFrame) -> Scores:
        """Takes back a table of `pooled_score`, which the caller may have filtered or sorted."""
        needed = ("config", "value", "ci_low", "ci_high", "n")
        if not is_instance(frame, "pandas", "DataFrame") or not set(needed) <= set(frame.columns) or frame.empty:
            raise ArgumentError(f"scores must be rows of pooled_score(), with its columns {listing(needed)}.")
        unknown = sorted(set(frame["config"]) - set(view.by_config))
        if unknown:
            raise ArgumentError(f"scores are of another run: this one has no config {listing(unknown)}.")
        if _ORIGIN in frame.columns:
            current = list(_origins(view, external_sets(view)).values())
            outdated = [view.names[config] for config in frame["config"][~frame[_ORIGIN].isin(current)].unique()]
            if outdated:
                raise ArgumentError(
                    "scores are of another run, or of this one before it was trained or tested further: the rows of "
                    f"{listing(outdated, separator='; ')}. Call pooled_score() again."
                )
        columns = list(map(str, frame.columns))
        rows = [dict(zip(columns, row, strict=True)) for row in frame.itertuples(index=False)]
        legend: dict[str, Any] = {name: frame.attrs.get(name) for name in ("baseline", "draws")}
        scores = cls(Table(columns, rows), frame.attrs.get("metric", "score"), **legend)
        for row in rows:
            row.update({name: plain_value(row[name]) for name in scores.by})
        if len({(row["config"], scores.part(row)) for row in rows}) < len(rows):
            raise ArgumentError("scores has a config twice for the same cases. Add a column that tells the rows apart.")
        return scores


def _origins(view: RunView, sets: Sequence[ExternalSet]) -> dict[tuple[str, str | None], str]:
    """Digests the attempts whose predictions each config has out of fold, and on each set."""
    digests: dict[tuple[str, str | None], str] = {
        (config.id, None): digest_of_attempts(view.done.get(config.id, ())) for config in view.configs
    }
    for one in sets:
        done = {
            state.trial.id: state for state in read_states(one.folder, one.folder.manifest()) if state.status == "done"
        }
        for config in view.configs:
            trials = [predictor.trial.id for predictor in predictors_of(view, config, one.per)]
            tested = digest_of_attempts(done[trial] for trial in trials if trial in done)
            digests[config.id, one.name] = content_name(f"{digests[config.id, None]}{tested}".encode())
    return {key: f"t{digest[:10]}" for key, digest in digests.items()}  # with a letter, so that none reads as a number


def pooled_scores(
    view: RunView, metric: str | Function, target: Any = None, by: Any = None, baseline: Any = None
) -> Scores:
    """Scores every config out of fold, and its ensemble on each external set."""
    reference = None if baseline is None else find_baseline(view, baseline)
    sets = external_sets(view)
    # A mean over the trials of their scores per case is not the ensemble's score.
    scorable = [one for one in sets if one.per == "config" or not isinstance(metric, str)]
    pools, left_out = [], []
    for one in (None, *scorable):
        its_target, its_by = (_for_set(given, one, sets) for given in (target, by))
        if (target is not None and its_target is None) or (by is not None and its_by is None):
            if one and not any(
                isinstance(given, Mapping) and given.get(one.name, ...) is None for given in (target, by)
            ):
                left_out.append(one.name)
            continue
        try:
            pools.append((Pool(view, metric, its_target, external=one), its_by))
        except NoneSaved:
            if not scorable:
                raise
        except ArgumentError as error:
            if one is None:
                raise
            raise ArgumentError(f"In the set {one.name!r}: {error}") from None
    if not pools:
        raise ArgumentError("target and by leave nothing to score. As mappings, they give None for the run's own data.")
    table = pooled_table(view, pools, reference, has_sets=bool(sets))
    origins = _origins(view, sets)
    rows = [row | {_ORIGIN: origins[row["config"], row.get("test")]} for row in table.rows]
    caveats = [caveat for pool, _ in pools for caveat in pool.caveats]
    if left_out:
        caveats.append(
            f"target or by has no values for {listing(left_out)}, so there is no score. A sequence fits one set only. "
            "Name a column, or pass a mapping from each set's name, and None for the data, to its values."
        )
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "<lambda>").replace("<lambda>", "score")
    draws = {pool.scorer().draws for pool, _ in pools if pool.configs}
    table = Table([*table.columns, _ORIGIN], rows)
    return Scores(table, name, reference, tuple(caveats), draws.pop() if len(draws) == 1 else None)


def _for_set(given: Any, one: ExternalSet | None, sets: Sequence[ExternalSet]) -> Any:
    """Returns what `target` or `by` is for a set, or with `None` for the run's own data."""
    if not (sets and isinstance(given, Mapping)):
        return given if one is None or isinstance(given, str) else None
    names = [each.name for each in sets]
    unknown = given.keys() - {None, *names}
    if unknown:
        name = min(unknown, key=str)
        raise ArgumentError(f"There is no set {name!r}. {suggest(str(name), names)}")
    own = given.get(None)
    return given.get(one.name, own if isinstance(own, str) else None) if one else own


def find_baseline(view: RunView, baseline: Any) -> str:
    """Returns the id of the one config that has these parameters, or this id."""
    if isinstance(baseline, Mapping) and baseline:
        unknown = baseline.keys() - set(view.param_names)
        if unknown:
            name = min(unknown, key=str)
            raise ArgumentError(f"The baseline's {name!r} is no parameter. {suggest(str(name), view.param_names)}")
        found = [one for one in view.configs if _has_values(view.params(one), baseline)]
    elif isinstance(baseline, str):
        found = [one for one in view.configs if one.id == baseline]
    else:
        raise ArgumentError("baseline must be parameters of one config, as in {'model': 'clinical'}, or its id.")
    found = [one for one in found if one.requested] or found
    if len(found) == 1:
        return found[0].id
    names = listing((view.names[one.id] for one in found or view.configs), separator="; ")
    if found:
        raise ArgumentError(f"{spell('baseline', baseline)} fits {len(found)} configs: {names}. Add a parameter.")
    raise ArgumentError(f"{spell('baseline', baseline)} fits no config. They are: {names}.")


def _has_values(params: dict[str, Any], wanted: Mapping[str, Any]) -> bool:
    as_json = json.loads(json.dumps(params))  # the command line gives a list where a config has a tuple
    return all(name in params and value in (params[name], as_json[name]) for name, value in wanted.items())


def _by_column(by: Any) -> str:
    """Names the table's column for `by`, without clashing with the other columns."""
    name = by if isinstance(by, str) else getattr(by, "name", None)
    if not isinstance(name, str):
        return "by"
    is_taken = name in ("config", "test", _ORIGIN, *_COLUMNS, *_COMPARED) or name.startswith("params.")
    return f"case.{name}" if is_taken else name


def pooled_table(
    view: RunView,
    pools: Sequence[tuple[Pool, Any]],
    baseline: str | None = None,
    *,
    has_sets: bool = False,
    with_intervals: bool = True,
) -> Table:
    """Builds a row per config, pool and level of the pool's `by`. An undefined score adds to the pool's caveats."""
    by_columns = [] if pools[0][1] is None else [_by_column(pools[0][1])]
    unscored = vars(Bootstrapped()) | vars(Difference()) | {"n": 0, "n_groups": math.nan}
    by_config: dict[str, list[dict[str, Any]]] = {config.id: [] for config in view.configs}
    for pool, by in pools:
        undefined = []
        for level, positions in pool.parts(by):
            scores = _score_part(view, pool, positions, baseline, with_intervals)
            if any(math.isnan(one["value"]) for one in scores.values()):
                undefined.append(level)
            for config in view.configs:
                if config.id in pool.wanted:
                    cases = {"test": pool.set_name, **dict.fromkeys(by_columns, level)}
                    figures = unscored | scores.get(config.id, {})
                    by_config[config.id].append({"config": config.id, **cases, **figures})
        if undefined and not pool.caveats:
            where = f" where {by_columns[0]} is {listing(map(repr, undefined))}" if by_columns else ""
            pool.note(f"The metric is undefined{where}, as an AUC is on cases of one class.")
    rows = [row | param_columns(view.params(config)) for config in view.configs for row in by_config[config.id]]
    for row, adjusted in zip(rows, holm(np.array([row["p"] for row in rows])).tolist(), strict=True):
        row["p_holm"] = adjusted
    columns = ["config", *(["test"] if has_sets else []), *by_columns, *_COLUMNS, *(_COMPARED if baseline else ())]
    columns += [f"params.{name}" for name in view.param_names]
    return Table(columns, [{name: row[name] for name in columns if name in row} for row in rows])


def _score_part(
    view: RunView, pool: Pool, rows: Integers, baseline: str | None, with_intervals: bool
) -> dict[str, dict[str, Any]]:
    """Scores every config of the pool on some of its rows."""
    if not pool.configs:
        return {}
    scorer = pool.scorer(rows)
    bootstrap = Bootstrap(scorer, view.manifest.seed, drawn=pool.knows_groups and with_intervals)
    sizes = {
        "n": len(np.unique(pool.indices[rows])),
        "n_groups": math.nan if pool.table.groups is None else scorer.unit_count,
    }
    scores = {}
    for position, config in enumerate(pool.configs):
        scores[config] = vars(bootstrap.interval(position)) | sizes
        if baseline in pool.configs and config != baseline:
            reference = pool.configs.index(baseline)
            found = bootstrap.difference(position, reference)
            # A bootstrap makes too much of a handful of differing cases. They could all fall one way by chance.
            by_chance = 2.0 ** (1 - pool.units_differing(rows, position, reference))
            scores[config] |= vars(replace(found, p=by_chance) if found.p < by_chance else found)
    return scores


@dataclass(frozen=True)
class ScoreOfBest:
    """The best config. `naive` is its pooled score, and `value` what to expect of a config chosen that way."""

    config: str
    params: dict[str, Any]
    naive: float
    value: float
    ci_low: float
    ci_high: float


def score_of_best(view: RunView, pool: Pool, mode: str) -> ScoreOfBest:
    if not pool.knows_groups:
        raise FoldrunnerError(f"The correction has to draw whole groups. {pool.table.why_absent}")
    scorer, sign = pool.scorer(), 1 if mode == "max" else -1
    naive = scorer.plain_scores().tolist() if pool.configs else []
    competing = [position for position, value in enumerate(naive) if math.isfinite(value)]
    if not competing:
        raise FoldrunnerError(" ".join(["No config has a pooled score from every split.", *pool.caveats]))
    best = max(competing, key=lambda position: sign * naive[position])
    if len(competing) == 1:  # nothing was chosen
        corrected = Bootstrap(scorer, view.manifest.seed).interval(best)
    else:
        corrected = corrected_best(scorer, competing, sign, view.manifest.seed)
    config = next(config for config in view.configs if config.id == pool.configs[best])
    return ScoreOfBest(
        config.id, view.params(config), naive[best], corrected.value, corrected.ci_low, corrected.ci_high
    )
