"""Leaks from the data into test cases that are given apart."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.choosing_trials import recorded

from foldrunner import FoldrunnerError, FoldrunnerWarning
from foldrunner.options.run_options import Splitting
from foldrunner.options.selecting import Selecting
from foldrunner.selection.planning import plan_selection

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")


def planned(data, test, groups=None):
    return plan_selection(recorded, data, Splitting(cv=2, groups=groups), Selecting(test=test), None, None)


class Unloadable:
    def __init__(self, count, **attributes):
        vars(self).update(attributes, count=count)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        raise AssertionError("a case was loaded")


def names(rows):
    return [f"{row}.png" for row in rows]


def scans(folder, rows):
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, name) for name in names(rows)]
    for path in paths:
        path.touch()
    return paths


LISTING = {
    "pairs of path and class": lambda rows: {"samples": [(str(path), 0) for path in scans("all", rows)]},
    "paths after classes": lambda rows: {"kinds": ["cat"] * len(rows), "files": scans("all", rows)},
    "an array of paths": lambda rows: {"files": np.array([os.path.abspath(path) for path in scans("all", rows)])},
    "names and a folder": lambda rows: {"folder": scans("all", rows)[0].parent, "names": names(rows)},
    "a table and a folder": lambda rows: {
        "table": pd.DataFrame({"y": 1, "site": "a", "file": names(rows)}),
        "folder": str(scans("all", rows)[0].parent),
    },
    "mappings": lambda rows: {"items": [{"id": path.stem, "image": path} for path in scans("all", rows)]},
}


@pytest.mark.parametrize("style", LISTING)
def test_one_shared_file_is_found_in_a_dataset_without_loading_it(style):
    def dataset(rows):
        return Unloadable(len(rows), **LISTING[style](rows))

    assert planned(dataset(range(6)), dataset(range(6, 9))).selection.refit.val_size == 3
    with pytest.raises(FoldrunnerError, match=r"1 of 3 test cases are also in training, such as .*5\.png"):
        planned(dataset(range(6)), dataset(range(5, 8)))


def test_equal_names_in_two_folders_are_other_cases():
    data, test = (Unloadable(4, root=scans(side, range(4))[0].parent, names=names(range(4))) for side in "ab")
    assert planned(data, test).audit["leaks"] == []


@pytest.mark.parametrize("holds", [{}, {"classes": np.arange(4)}, {"files": [__file__] * 4}, {"ids": list("abcd")}])
def test_datasets_that_do_not_show_their_cases_are_warned_of_and_not_refused(holds):
    with pytest.warns(FoldrunnerWarning, match="cannot be checked whether a case is both"):
        assert planned(Unloadable(4, **holds), Unloadable(4, **holds)).audit["leaks"] == []


@pytest.mark.torch
@pytest.mark.parametrize("form", ["tensor", "sparse", "dataset", "subset", "own arrays", "wrapper", "MONAI"])
def test_test_cases_that_are_in_the_data_are_found_in_any_container(form):
    import torch
    from monai.data import ImageDataset
    from scipy.sparse import csr_matrix
    from torch.utils.data import ConcatDataset, Subset, TensorDataset

    values = torch.arange(60.0).reshape(20, 3)
    whole = ConcatDataset([range(20)])
    make = {
        "tensor": lambda rows: values[rows],
        "sparse": lambda rows: csr_matrix(values[rows].numpy()),
        "dataset": lambda rows: TensorDataset(values[rows]),
        "subset": lambda rows: Subset(whole, rows),
        "own arrays": lambda rows: Unloadable(len(rows), y=np.zeros((len(rows), 2)), x=values[rows].numpy()),
        "wrapper": lambda rows: Unloadable(len(rows), inner=Subset(whole, rows)),
        "MONAI": lambda rows: Subset(ImageDataset(scans("all", range(20))), rows),
    }[form]
    assert planned(make(range(15)), make(range(15, 20))).selection.refit.val_size == 5
    with pytest.raises(FoldrunnerError, match="5 of 10 test cases are also in training"):
        planned(make(range(15)), make(range(10, 20)))


@pytest.mark.parametrize("kind", [pd.Series.copy, pd.Series.tolist, pd.Series.to_numpy])
def test_groups_that_were_taken_from_a_column_are_checked_by_it(kind):
    table = pd.DataFrame({"x": np.arange(8) + 0.5, "ward": list("aabbccdd")})
    groups = kind(table["ward"][:6])
    assert planned(table[:6], table[6:], groups).audit["leaks"] == []
    with pytest.raises(FoldrunnerError, match="share their group with cases in training: 'c'"):
        planned(table[:6], table[6:].assign(ward=["d", "c"]), groups)


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical])
def test_a_sequence_of_groups_may_go_on_with_those_of_the_test_cases(kind):
    data, test = np.split(np.arange(16.0).reshape(8, 2), [6])
    with pytest.warns(FoldrunnerWarning, match="Add the test cases' groups to the end of groups"):
        unchecked = planned(data, test, kind(list("aabbcc")))
    checked = planned(data, test, kind(list("aabbccdd")))
    assert [split.val.tolist() for split in checked.splits] == [split.val.tolist() for split in unchecked.splits]
    with pytest.raises(FoldrunnerError, match="share their group with cases in training: 'a'"):
        planned(data, test, kind(list("aabbccda")))
    with pytest.raises(FoldrunnerError, match="groups has 7 values, but the data has 6 cases, and 8 with test"):
        planned(data, test, kind(list("aabbccd")))
