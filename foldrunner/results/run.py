"""A run, read from its folder. Nothing here unpickles, so opening a colleague's run executes nothing."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from foldrunner.errors import FoldrunnerError, listing, warn
from foldrunner.options.checks import choice
from foldrunner.options.public_api import public
from foldrunner.results.caveats import caveats, uncovered
from foldrunner.results.comparison import comparison_table
from foldrunner.results.export import export_table
from foldrunner.results.out_of_fold import predictions_table
from foldrunner.results.report import notebook_table, write_report
from foldrunner.results.tables import Table, complete_rows, rankable_rows, summary_table, trials_table
from foldrunner.results.view import RunView
from foldrunner.store.folder import RunFolder
from foldrunner.store.output import write_text

if TYPE_CHECKING:
    import pandas as pd

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Best:
    """The winning config. `trial_dirs` are its trials' `trial.dir`, in the order of the splits."""

    config: str
    params: dict[str, Any]
    mean: float
    trial_dirs: list[Path]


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
        """Whether every trial that the latest call asked for is done."""
        return RunView(self._folder).ok

    @public
    def trials(self) -> pd.DataFrame:
        """One row per trial, with its status, peaks, parameters and metrics.

        Example:
            >>> run.trials().query("status != 'done'")[["trial", "error", "log"]]
        """
        measured = dict.fromkeys(("seconds", "peak_gpu_bytes", "peak_ram_bytes"), float)
        return _frame(trials_table(RunView(self._folder))).astype(measured)

    @public
    def summary(self) -> pd.DataFrame:
        """One row per config and metric: mean, sample deviation and a corrected 95% interval over splits.

        Example:
            >>> run.summary().query("metric == 'dice'").sort_values("mean")
        """
        return _frame(summary_table(self._warn_of_caveats()))

    @public
    def compare(self, metric: str) -> pd.DataFrame:
        """One row per pair of configs: a minus b over the splits done in both, by the corrected paired t-test.

        `p` is two-sided, and `p_holm` is adjusted for the number of pairs.

        Example:
            >>> run.compare("dice").query("p_holm < 0.05")
        """
        return _frame(comparison_table(self._warn_of_caveats(), metric))

    @public
    def predictions(self) -> pd.DataFrame:
        """What done trials gave to `save_predictions`: one row per config, repeat and case, in the data's order.

        Warns unless each config and repeat predicts every case exactly once.

        Example:
            >>> best = run.best("dice", mode="max")
            >>> run.predictions().query("config == @best.config")["prediction"]
        """
        table, gaps = predictions_table(self._warn_of_caveats())
        if gaps:
            warn(uncovered(gaps))
        return _frame(table)

    @public
    def export(
        self,
        format: Literal["csv", "markdown", "latex"],
        path: str | os.PathLike[str] | None = None,
        *,
        compare: str | None = None,
    ) -> str:
        """The summary as text, or the comparison on the metric `compare`. Also writes it to `path`, if given.

        Example:
            >>> run.export("latex", "paper/results.tex")
            >>> print(run.export("markdown", compare="dice"))
        """
        text = export_table(self._warn_of_caveats(), format, compare)
        if path is not None:
            write_text(path, text)
        return text

    @public
    def write_report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the HTML report and return its path. Default: `report.html` in the run folder.

        Example:
            >>> print(run.write_report().as_uri())
        """
        return write_report(RunView(self._folder), path)

    @public
    def best(self, metric: str, *, mode: Literal["max", "min"]) -> Best:
        """The config with the best mean, among those with a number from every split.

        Example:
            >>> run.best("dice", mode="max").params
            {'lr': 0.001}
        """
        pick = max if choice(mode, "mode", ("max", "min")) == "max" else min
        view = RunView(self._folder)
        view.require_metric(metric)
        rows = [row for row in summary_table(view).rows if row["metric"] == metric]
        complete, rankable = complete_rows(rows), rankable_rows(view, rows)
        if not complete:
            raise FoldrunnerError(f"No config has a number for {metric!r} from every split. See trials() for why.")
        if not rankable:
            raise FoldrunnerError(
                "The configs ran on different folds and none on all, so their means cannot be ranked. "
                "Run them on the same folds, or see compare(), which pairs the folds that two configs share."
            )
        if len(rankable) < len(complete):
            ranked = {row["config"] for row in rankable}
            others = [view.names[row["config"]] for row in complete if row["config"] not in ranked]
            warn(
                f"These configs are not ranked, as they ran on fewer folds than the others: {listing(others, 8, '; ')}."
            )
        row = pick(rankable, key=lambda row: row["mean"])
        if row["mixed"]:
            warn(
                f"The best config, {row['config']}, is mixed: its trials did not all run the same code and parameters."
            )
        states = view.done[row["config"]]
        return Best(
            row["config"], view.params(states[0].trial.config), row["mean"], [state.folder.work for state in states]
        )

    @public
    def wait(self) -> Run:
        """Return once no process works on the run any more.

        Example:
            >>> load_run("runs/spleen").wait().summary()
        """
        while self._folder.has_writer():
            time.sleep(_POLL_SECONDS)
        return self

    @public
    def cancel(self) -> None:
        """Ask whichever process works on the run to stop, and wait until it has. Done trials are kept.

        Example:
            >>> load_run("runs/spleen").cancel()
        """
        asked = None
        while self._folder.has_writer():
            writer = self._folder.writer().get("id")
            if writer and writer != asked:  # a writer that has only just begun says who it is a moment later
                self._folder.request_cancel(writer)
                asked = writer
            time.sleep(_POLL_SECONDS)

    def _warn_of_caveats(self, *, as_writer: bool = False) -> RunView:
        view = RunView(self._folder, as_writer=as_writer)
        for message in caveats(view):
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        return view


def _frame(table: Table) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(table.rows, columns=table.columns)


@public
def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, finished or not.

    Example:
        >>> load_run("runs/spleen").summary()
    """
    run = Run(path)
    run._folder.manifest()
    return run
