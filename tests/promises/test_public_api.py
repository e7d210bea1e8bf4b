"""A program written against a release keeps working. Lines are added to surface.txt, and never changed or removed."""

import inspect
import re
from pathlib import Path

import pytest
from promises.surface import surface

from foldrunner import Slurm, run_folds
from foldrunner.core.options.declaring import declared_in
from foldrunner.core.options.run_options import Options, Policy, Scope, Splitting
from foldrunner.core.options.selecting import Selecting

HERE = Path(__file__).parent


@pytest.mark.usefixtures("hydra_restore_singletons")
def test_names_signatures_flags_and_columns_are_those_promised(project):
    offered = set(surface(project.path))
    promised = set((HERE / "surface.txt").read_text().splitlines())
    with_a_default = {re.sub(r"^(foldrunner[\w.]*\(.*?)=.*", r"\1)", line) for line in offered}
    assert sorted(promised - offered - with_a_default) == [], "programs that use these would break"
    assert sorted(offered - promised) == [], "make these private, or promise them in surface.txt"


def test_run_folds_spells_out_the_declared_options():
    groups = Splitting, Selecting, Options, Policy, Scope
    declared = {name: option.default for name, option in declared_in(*groups).items()}
    spelt = {name: parameter.default for name, parameter in inspect.signature(run_folds).parameters.items()}
    assert spelt.keys() - declared.keys() == {"task", "data", "params", "prepare", "out", "executor", "debug"}
    assert {name: spelt[name] for name in declared} == declared


@pytest.mark.parametrize("entry", [run_folds, Slurm])
def test_the_docstring_explains_every_argument(entry):
    explained = entry.__doc__.partition("Args:")[2].partition("Example:")[0]
    parameters = inspect.signature(entry).parameters
    assert [name for name in parameters if f" {name}: " not in explained and f"`{name}`" not in explained] == []
