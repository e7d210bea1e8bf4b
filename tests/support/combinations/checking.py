"""Holds a run's tables against the true scores, and against what its trials say that they were given."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

import pytest

from foldrunner import FoldrunnerError
from support.combinations.calling import CASES, TEST_CASES
from support.combinations.drawing import FIRST_BATCH, GRID, LADDER
from support.combinations.training import STEPS, distance_of, faults_of, largest_batch, read_journal, true_metrics
from support.inside import marked


@dataclass
class Truth:
    """How a trial ends if it runs to its end."""

    status: str
    batch: int
    is_nan: bool


def truth_of(one, trial_id):
    faults, batch = faults_of(one.seed, one.faults, trial_id), FIRST_BATCH
    if "too large" in faults:
        rungs = [step["batch"] for step in LADDER] if one.on_oom else []
        fitting = [rung for rung in rungs if rung <= largest_batch(one.seed, trial_id)]
        if not fitting:
            return Truth("ram_oom", batch, False)
        batch = fitting[0]
    return Truth("error" if "broken" in faults and not marked("mended") else "done", batch, "nan" in faults)


def close(value):
    return pytest.approx(value, rel=1e-9, nan_ok=True)


class Checks:
    """Of a run whose latest call has ended by itself."""

    def __init__(self, one, run):
        self.one, self.run = one, run
        self.rows = run.trials().to_dict("records")
        self.journal = read_journal()
        self.given = {entry["trial"]: entry for entry in self.journal}
        self.done = [row for row in self.rows if row["status"] == "done"]
        self.splits = [(repeat, fold) for repeat in range(one.repeats) for fold in range(one.folds)]
        self.earlier = set()  # configs that only an earlier call asked for
        if one.sequel == "fewer configs" and one.sampler != "tpe":
            configs = dict.fromkeys(row["config"] for row in self.rows if row["stage"] in ("cv", "inner"))
            self.earlier = set(list(configs)[one.configs :])
        self.races = defaultdict(lambda: defaultdict(list))  # by outer split, or `None`, and then by config
        for row in self.rows:
            if row["stage"] in ("cv", "inner") and row["config"] not in self.earlier:
                race = (row["repeat"], row["fold"]) if row["stage"] == "inner" else None
                self.races[race][row["config"]].append(row)

    def all(self):
        self.trials_are_those_asked_for()
        self.statuses()
        self.cases()
        self.scores_and_curves()
        self.summary()
        self.prunings()
        self.choices()

    def is_left_for_later(self, row):
        return bool(self.one.only_folds) and row["fold"] not in self.one.only_folds

    def val_of(self, row):
        return self.given[row["trial"]]["val"] if self.one.has_data else [row["fold"]]

    def params_of(self, row):
        return {"x": row["params.x"], "batch": truth_of(self.one, row["trial"]).batch}

    def metrics_of(self, row):
        if not self.val_of(row):
            return {}
        if truth_of(self.one, row["trial"]).is_nan:
            return {"dice": math.nan, "loss": math.nan}
        return true_metrics(self.params_of(row), self.val_of(row))

    def mean_of(self, rows, metric):
        return statistics.fmean(self.metrics_of(row)[metric] for row in rows)

    def has_several_batches(self, rows):
        return len({self.params_of(row)["batch"] for row in rows}) > 1

    def is_mixed(self, race, rows):
        """Whether it is out of the race for that. A config that is alone is refitted all the same."""
        return len(self.races[race]) > 1 and self.has_several_batches(rows)

    def winner_of(self, race):
        """Its trials, or `None`."""
        complete = [rows for rows in self.races[race].values() if all(row["status"] == "done" for row in rows)]
        complete = [rows for rows in complete if not self.is_mixed(race, rows)]
        if not self.one.objective:
            return complete[0] if complete else None
        with_numbers = [rows for rows in complete if not math.isnan(self.mean_of(rows, "dice"))]
        best = max if self.one.maximize else min
        return best(with_numbers, key=lambda rows: self.mean_of(rows, self.one.objective), default=None)

    def trials_are_those_asked_for(self):
        one = self.one
        outer = self.splits + [(0, one.folds)] * one.refits
        assert set(self.races) == (set(outer) if one.inner_cv else {None})
        for configs in self.races.values():
            assert [len(rows) for rows in configs.values()] == [one.inner_cv or len(self.splits)] * one.configs
            if not one.sampler:
                assert [rows[0]["params.x"] for rows in configs.values()] == GRID[: one.configs]
        stages = [row["stage"] for row in self.rows]
        assert stages.count("outer") == (len(self.splits) if one.inner_cv else 0)
        assert stages.count("refit") == one.refits

    def statuses(self):
        rows = [row for row in self.rows if row["config"] not in self.earlier]
        for row in rows:
            if self.is_left_for_later(row):
                allowed = ["pending"]
            elif row["config"] == "selected":  # none could be chosen
                allowed = ["error"]
            else:
                allowed = [truth_of(self.one, row["trial"]).status]
            if self.one.prune and row["stage"] in ("cv", "inner"):
                allowed.append("pruned")
            assert row["status"] in allowed, row
            assert not (self.is_left_for_later(row) and row["trial"] in self.given)
        asked = [row for row in rows if not self.is_left_for_later(row)]
        assert self.run.ok == all(row["status"] in ("done", "pruned") for row in asked)

    def cases(self):
        """No validation case of an outer split, and no test case, has reached a trial that chooses for it."""
        if not self.one.has_data:
            return
        tests = TEST_CASES if self.one.test else []
        pools, validated = defaultdict(set), defaultdict(dict)
        rows = {row["trial"].partition("-")[2]: row for row in self.rows}  # by split, also for superseded trials
        for entry in self.journal:
            split = entry["trial"].partition("-")[2]
            row, train, val = rows[split], sorted(entry["train"]), sorted(entry["val"])
            assert {case // 2 for case in train}.isdisjoint(case // 2 for case in val), entry
            if self.one.prepare:
                assert sorted(entry["shared"]) == CASES + tests
            if row["stage"] == "refit":
                assert (train, val) == (CASES, tests)
                continue
            assert self.one.test == "marked" or entry["visible"] == CASES
            if row["stage"] == "inner":
                pools[row["repeat"], row["fold"]].add(tuple(sorted(train + val)))
            else:
                assert sorted(train + val) == CASES
                pools[row["repeat"], row["fold"]].add(tuple(train))
        for (repeat, fold), seen in pools.items():
            (pool,) = seen  # the inner trials divide just what the outer one trains on
            assert set(pool) <= set(CASES)
            validated[repeat][fold] = set(CASES) - set(pool)
        for by_fold in validated.values():
            assert by_fold.pop(self.one.folds, set()) == set()
            left_out = [case for cases in by_fold.values() for case in cases]
            assert len(left_out) == len(set(left_out)) == len(CASES) * len(by_fold) // self.one.folds

    def scores_and_curves(self):
        history = self.run.history()
        for row in self.done:
            params, metrics = self.params_of(row), self.metrics_of(row)
            assert self.given[row["trial"]]["params"] == params
            assert row.get("params.batch", FIRST_BATCH) == params["batch"] or (
                self.one.front == "hydra" and params["batch"] == FIRST_BATCH  # its parameters are the overrides
            )
            assert {name: row[f"metrics.{name}"] for name in metrics} == close(metrics)
            if row["stage"] != "refit":
                points = history[(history["trial"] == row["trial"]) & (history["metric"] == "dice")]
                curve = self.curve_of(row)
                assert points["step"].tolist() == list(range(len(curve))), row
                assert points["value"].tolist() == close(curve), row

    def curve_of(self, row):
        curve = [true_metrics(self.params_of(row), self.val_of(row), step)["dice"] for step in range(STEPS)]
        if self.one.is_command:  # its matches count from 0 in every attempt, and the last is its result
            return [*curve[self.given[row["trial"]]["first"] : -1], self.metrics_of(row)["dice"]]
        return curve

    def summary(self):
        tabled = {"selected": [row for row in self.rows if row["stage"] == "outer"]}
        tabled = tabled if self.one.inner_cv else self.races[None]
        if not any(row["stage"] in ("cv", "outer") for row in self.done):
            assert self.run.summary().empty
            return
        summary = self.run.summary().query("metric == 'dice'").set_index("config")
        assert set(summary.index) == set(tabled) | (set() if self.one.inner_cv else self.earlier)
        for config, rows in tabled.items():
            done, shown = [row for row in rows if row["status"] == "done"], summary.loc[config]
            assert (shown["done"], shown["planned"]) == (len(done), len(self.splits))
            assert shown["mean"] == close(self.mean_of(done, "dice") if done else math.nan)
            assert shown["pruned"] == any(row["status"] == "pruned" for row in rows)

    def prunings(self):
        """Scores have so little noise that a config near the best of the sound ones has to finish."""
        for race, configs in self.races.items():
            sound = []
            for rows in configs.values():
                truths = [truth_of(self.one, row["trial"]) for row in rows]
                is_whole = all(truth.status == "done" and not truth.is_nan for truth in truths)
                if is_whole and not self.is_mixed(race, rows):
                    sound.append(distance_of(rows[0]["params.x"]))
            if sound and self.one.prune:
                winner = self.winner_of(race)
                assert winner and distance_of(winner[0]["params.x"]) < min(sound) + 0.02, race

    def choices(self):
        one = self.one
        if one.inner_cv:
            self.selected()
        elif one.objective and (winner := self.winner_of(None)) and not self.has_several_batches(winner):
            best = self.run.best()
            assert (best.config, best.mean) == (winner[0]["config"], close(self.mean_of(winner, one.objective)))
        else:
            with pytest.raises(FoldrunnerError):
                self.run.best()
        self.final()

    def selected(self):
        selected = self.run.selected().to_dict("records")
        assert [(row["repeat"], row["fold"]) for row in selected] == self.splits
        outer = {(row["repeat"], row["fold"]): row for row in self.rows if row["stage"] == "outer"}
        for split, shown in zip(self.splits, selected, strict=True):
            winner = self.winner_of(split)
            assert outer[split]["config"] == (winner[0]["config"] if winner else "selected")
            if winner:
                assert shown["config"] == winner[0]["config"]
                assert shown["inner_mean"] == close(self.mean_of(winner, self.one.objective))
            if outer[split]["status"] == "done":
                assert shown["metrics.dice"] == close(self.metrics_of(outer[split])["dice"])

    def final(self):
        refit = next((row for row in self.rows if row["stage"] == "refit"), None)
        if refit:
            winner = self.winner_of((0, self.one.folds) if self.one.inner_cv else None)
            assert refit["config"] == (winner[0]["config"] if winner else "selected")
        if refit and refit["status"] == "done":
            final = self.run.final()
            assert (final.config, final.params) == (refit["config"], self.params_of(refit))
            assert final.metrics == close(self.metrics_of(refit))
        else:
            with pytest.raises(FoldrunnerError, match="refit"):
                self.run.final()
