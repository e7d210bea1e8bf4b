"""Cross-validation with every fold in a fresh process, under a GPU memory budget."""

# Names load on first use: every trial's process imports this package, and must not pay for pandas.
TYPE_CHECKING = False

__version__ = "0.3.0"
__all__ = [
    "Command",
    "FoldrunnerError",
    "FoldrunnerWarning",
    "Run",
    "RunFailed",
    "Search",
    "Slurm",
    "Trial",
    "compare_runs",
    "current_trial",
    "isolated",
    "load_run",
    "run_folds",
]

_HOMES = {
    "Command": "commands.command",
    "FoldrunnerError": "errors",
    "FoldrunnerWarning": "errors",
    "Run": "results.run",
    "RunFailed": "errors",
    "Search": "search.space",
    "Slurm": "slurm.settings",
    "Trial": "core.trial.trial",
    "compare_runs": "api",
    "current_trial": "core.trial.trial",
    "isolated": "integrations.decorator",
    "load_run": "api",
    "run_folds": "api",
}
_QUEUE = "foldrunner.slurm.tasks:SlurmQueue"  # what `core/store/queue.py` opens
# The core and the results may not import what pickles the values that tasks return.
_STORE_RETURNED = "foldrunner.shipping.returned:store"
_LOAD_RETURNED = "foldrunner.shipping.returned:returned_by"

if TYPE_CHECKING:
    from foldrunner.api import compare_runs, load_run, run_folds
    from foldrunner.commands.command import Command
    from foldrunner.core.trial.trial import Trial, current_trial
    from foldrunner.errors import FoldrunnerError, FoldrunnerWarning, RunFailed
    from foldrunner.integrations.decorator import isolated
    from foldrunner.results.run import Run
    from foldrunner.search.space import Search
    from foldrunner.slurm.settings import Slurm
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'foldrunner' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"foldrunner.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
