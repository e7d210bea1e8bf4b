"""Gives users a run's tables. Reading them unpickles nothing, so opening a colleague's run executes nothing."""

from __future__ import annotations

import os
import pkgutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import foldrunner
from foldrunner.core.options.checks import public
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import ArgumentError, warn
from foldrunner.results.caveats import caveats, uncovered
from foldrunner.results.choices import (
    Best,
    Final,
    best_config,
    direction,
    final_model,
    refuse_nested,
    require_competitors,
    selected_table,
)
from foldrunner.results.comparison import comparison_table, runs_table
from foldrunner.results.export import Style, export
from foldrunner.results.external_sets import set_folders
from foldrunner.results.out_of_fold import predictions_table
from foldrunner.results.pooled_table import ScoreOfBest, Scores, pooled_scores, score_of_best
from foldrunner.results.pooling import Pool
from foldrunner.results.report import notebook_table, write_report
from foldrunner.results.tables import Table, history_table, summary_table, trials_table
from foldrunner.results.view import RunView

if TYPE_CHECKING:
    import pandas as pd

    from foldrunner import Command, Trial

_POLL_SECONDS = 0.1
_TEST_SETS = "foldrunner.external.call:test_sets"  # found by name, since results may not import what runs trials


class Run:
    """The results in one run folder. Every call reads the files anew, so it follows a run that is going on.

    `run_folds` and `load_run` give one.

    Attributes:
        dir: The run folder, as an absolute path.

    Example:
        >>> run = load_run("runs/spleen")
        >>> if run.ok:
        ...     print(run.summary())
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)
        self._warned: set[str] = set()
        self.dir: Path = self._folder.path

    def __repr__(self) -> str:
        return f"<Run {self.dir}>"

    def _repr_html_(self) -> str:
        return notebook_table(RunView(self._folder))

    @property
    def ok(self) -> bool:
        """Whether every trial that the latest call asked for is done, or was pruned."""
        return RunView(self._folder).ok

    @public
    def trials(self) -> pd.DataFrame:
        """Return one row per trial, with its status, peaks, parameters and metrics.

        Example:
            >>> run.trials().query("status != 'done'")[["trial", "error", "log"]]
        """
        measured = dict.fromkeys(("seconds", "peak_gpu_bytes", "peak_ram_bytes"), float)
        return _frame(trials_table(RunView(self._folder))).astype(measured)

    @public
    def summary(self) -> pd.DataFrame:
        """Return one row per config and metric: mean, sample deviation and a corrected 95% interval over splits.

        Example:
            >>> run.summary().query("metric == 'dice'").sort_values("mean")
        """
        return _frame(summary_table(self._warn_of_caveats()))

    @public
    def compare(self, metric: str) -> pd.DataFrame:
        """Test each pair of configs: a minus b over the splits done in both, by the corrected paired t-test.

        `p` is two-sided, and `p_holm` is adjusted for the number of pairs.

        Example:
            >>> run.compare("dice").query("p_holm < 0.05")
        """
        return _frame(comparison_table(self._warn_of_caveats(), metric))

    @public
    def predictions(self) -> pd.DataFrame:
        """Return what done trials saved: one row per config, repeat and case, in the data's order.

        Mappings also get a column `prediction.<key>` per key, and the data's plain columns come as `case.<column>`.
        Warns if a validated case is missing or repeated. Rows of an external set have its name in `test`.

        Example:
            >>> best = run.best("dice", mode="max")
            >>> run.predictions().query("config == @best.config")["prediction"]
        """
        table, gaps = predictions_table(self._warn_of_caveats())
        if gaps:
            warn(uncovered(gaps))
        return _frame(table)

    @public
    def returned(self) -> dict[str, Any]:
        """Return what the task returned besides plain metrics, such as arrays, frames or models, by trial id.

        This unpickles files of the run, which can execute code: use it only on runs that you trust. Tensors are on the
        CPU. A trial that returned only a number, a flat mapping of numbers or `None` has no entry.

        Example:
            >>> models = list(run.returned().values())
        """
        values: dict[str, Any] = pkgutil.resolve_name(foldrunner._LOAD_RETURNED)(RunView(self._folder).states)
        return values

    @public
    def history(self) -> pd.DataFrame:
        """Return what trials reported: one row per trial, step and metric, joined across restarts.

        Example:
            >>> run.history().query("metric == 'loss'").groupby(["config", "step"])["value"].mean()
        """
        return _frame(history_table(RunView(self._folder)))

    @public
    def test(self, predict: Callable[[Trial], Any] | str | Command, sets: Mapping[str, Any], **options: Any) -> Run:
        """Score external sets with the ensemble of each config's trials, and return the run. Nothing is trained.

        The same call again predicts only what is new, retrained or edited. The audit unpickles the run's data.

        Args:
            predict: Runs in a fresh process per done trial and set. `trial.params`, `fold`, `seed` and `dir` are the
                trained trial's, `trial.val` is the set, and it calls `trial.save_predictions` with the model's outputs.
            sets: Cases by name, each given like the run's data.
            options: `per="config"` makes one call per config and set, which builds the ensemble from `trial.dirs` and
                saves scores per case. `config` limits the call to one, such as `run.best()`. `groups`, `allow_leakage`,
                `prepare`, `executor`, `rerun`, `progress` and the budgets are as in `run_folds`.

        Example:
            >>> def predict(trial):
            ...     trial.save_predictions([0.5 for case in trial.val])
            >>> if __name__ == "__main__":
            ...     print(run.test(predict, {"Oslo": "held_out.csv"}).predictions().query("test == 'Oslo'"))
        """
        pkgutil.resolve_name(_TEST_SETS)(self.dir, predict, sets, **options)
        return self

    @public
    def pooled_score(
        self,
        metric: str | Callable[[Any, Any], float],
        *,
        target: Any = None,
        by: Any = None,
        baseline: Mapping[str, Any] | str | None = None,
    ) -> pd.DataFrame:
        """Score each config over all its out-of-fold predictions, and on each external set, with a 95% interval.

        The bootstrap draws cases, or whole groups if the run has `groups`. It holds the trained models fixed.

        Args:
            metric: A key of numbers that the trials saved per case, which are averaged, or a function
                `(y_true, y_pred)` such as `sklearn.metrics.roc_auc_score`.
            target: For a function, the truth: a column's name, or a sequence with a value per case. With external
                sets, also a mapping from a set's name, or `None` for the run's data, to either.
            by: Gives a row per config and value of it, such as per site. Given like `target`.
            baseline: Parameters that single out one config, or its id. The others gain their paired `difference`
                from it, `difference_low`, `difference_high`, `p` and `p_holm`.

        Example:
            >>> run.pooled_score("dice", by="diagnosis", baseline={"lr": 1e-4})
        """
        scores = pooled_scores(self._warn_of_caveats(), metric, target, by, baseline)
        scores.warn_of_caveats()
        return scores.to_frame()

    @public
    def score_of_best(
        self,
        metric: str | Callable[[Any, Any], float],
        *,
        target: Any = None,
        mode: Literal["max", "min"] | None = None,
    ) -> ScoreOfBest:
        """Correct the best config's pooled score for having been chosen, with no further training.

        `metric` and `target` are those of `pooled_score`. The result has `config`, `params`, the uncorrected score
        as `naive`, the corrected one as `value`, and `ci_low` and `ci_high`.

        Example:
            >>> best = run.score_of_best("dice", mode="max")
            >>> print(best.params, best.value, best.ci_low, best.ci_high)
        """
        view = self._warn_of_caveats()
        refuse_nested(view, "score_of_best()")
        better = direction(view, metric, mode)
        require_competitors(view)
        pool = Pool(view, metric, target, view.competing())
        best = score_of_best(view, pool, better)
        if view.pruned or view.selection.has_steered:
            warn("Some optimism remains, as the same splits decided which configs were pruned or proposed.")
        pool.warn_of_caveats()
        return best

    @public
    def export(
        self,
        format: str | os.PathLike[str] | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        compare: str | None = None,
        layout: Literal["long", "wide", "methods"] = "long",
        scores: pd.DataFrame | None = None,
        digits: int | None = None,
        names: Mapping[Any, str] | None = None,
    ) -> str:
        """Return the summary as text, and write it to a file if one is named.

        Args:
            format: "csv", "markdown" or "latex". Or the file, whose ending then gives the format.
            path: The file. It may replace an earlier export, but nothing else.
            compare: Gives the comparison on this metric instead.
            layout: "wide" is a paper's table, with a row per config. "methods" is a paragraph on how the run was made.
            scores: Gives this table of `pooled_score` instead.
            digits: The number of decimals.
            names: What to call parameter values, metrics and sets. The rows follow its order.

        Example:
            >>> run.export("paper/dice.tex", scores=run.pooled_score("dice"), layout="wide", digits=3)
            >>> print(run.export("markdown", compare="dice"))
        """
        view = self._warn_of_caveats()
        pooled = None if scores is None else Scores.from_frame(view, scores)
        return export(view, format, path, Style(view, names, digits), layout=layout, compare=compare, scores=pooled)

    @public
    def write_report(
        self, path: str | os.PathLike[str] | None = None, *, by: str | None = None, scores: pd.DataFrame | None = None
    ) -> Path:
        """Write the HTML report and return its path. Default: `report.html` in the run folder.

        Args:
            path: The file.
            by: The column to break per-case scores down by. Default: those that the call gave as `stratify` or `cv`.
            scores: A table of `pooled_score`, to be shown as a forest plot.

        Example:
            >>> print(run.write_report().as_uri())
        """
        view = RunView(self._folder)
        return write_report(view, path, by, None if scores is None else Scores.from_frame(view, scores))

    @public
    def best(self, metric: str | None = None, *, mode: Literal["max", "min"] | None = None) -> Best:
        """Return the config with the best mean, among those with a number from every split.

        Default: by the objective.

        Example:
            >>> run.best("dice", mode="max").params
            {'lr': 0.001}
        """
        return best_config(RunView(self._folder), metric, mode)

    @public
    def selected(self) -> pd.DataFrame:
        """Return one row per outer split of a nested run: the config that it chose, its inner mean and outer scores.

        Example:
            >>> run = run_folds(
            ...     train, cases, groups="patient", cv=2, inner_cv=2, params={"lr": [1e-3, 1e-4]}, maximize="dice"
            ... )
            >>> run.selected()[["fold", "params.lr", "inner_mean", "metrics.dice"]]
        """
        return _frame(selected_table(self._warn_of_caveats()))

    @public
    def final(self) -> Final:
        """Return the refit: its `config`, `params`, `metrics`, `dir` and `predictions`.

        Example:
            >>> run = run_folds(train, "cases.csv", cv=2, groups="patient", test="held_out.csv")
            >>> print(run.final().metrics, run.final().dir)
        """
        return final_model(self._warn_of_caveats())

    @public
    def wait(self) -> Run:
        """Return once no process works on the run any more.

        Example:
            >>> load_run("runs/spleen").wait().summary()
        """
        while any(folder.has_writer() for folder in self._folders()):
            time.sleep(_POLL_SECONDS)
        return self

    @public
    def cancel(self) -> None:
        """Ask whichever process works on the run to stop, and wait until it has. Done trials are kept.

        Example:
            >>> load_run("runs/spleen").cancel()
        """
        for folder in self._folders():
            asked = None
            while folder.has_writer():
                writer = folder.writer().get("id")
                if writer and writer != asked:  # a writer that has only just begun says who it is a moment later
                    folder.request_cancel(writer)
                    asked = writer
                time.sleep(_POLL_SECONDS)

    def _folders(self) -> list[RunFolder]:
        return [self._folder, *set_folders(self._folder)]

    def _warn_of_caveats(self, *, as_writer: bool = False) -> RunView:
        """Reads the run, and gives each warning that this object has not given before."""
        view = RunView(self._folder, as_writer=as_writer)
        for message in caveats(view):
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        return view


def _frame(table: Table | dict[str, Any]) -> pd.DataFrame:
    import pandas as pd

    if isinstance(table, dict):
        return pd.DataFrame(table)
    return pd.DataFrame(table.rows, columns=table.columns)


def open_run(path: str | os.PathLike[str]) -> Run:
    """Returns the run in a folder, and refuses a folder that has none."""
    run = Run(path)
    run._folder.manifest()
    return run


def comparison_of_runs(runs: Mapping[str, Run | str | os.PathLike[str]], metric: str) -> pd.DataFrame:
    if not isinstance(runs, Mapping) or len(runs) < 2:
        raise ArgumentError(
            "runs must map two or more names to runs or folders, as in {'ours': run, 'unet': 'runs/u'}."
        )
    views = {}
    for name, run in runs.items():
        if not isinstance(run, (Run, str, os.PathLike)):
            raise ArgumentError(f"runs[{name!r}] must be a Run or the path of its folder, not a {type(run).__name__}.")
        views[name] = RunView(RunFolder(run.dir if isinstance(run, Run) else run))
    return _frame(runs_table(views, metric))
