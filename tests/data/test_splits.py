import json
import random

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import model_selection as sk

from foldrunner import FoldrunnerError
from foldrunner.core.options.run_options import Splitting
from foldrunner.session.plan import make_plan
from foldrunner.splitters import MonaiKFold, NnUNetKFold

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")

CASES = [{"ward": n // 2, "kind": "ab"[n % 2]} for n in range(12)]


def plan(data, **options):
    return make_plan("support.slurm_trials:seeded", data, Splitting(**options))


def as_lists(pairs):
    return [(list(train), list(val)) for train, val in pairs]


def pairs(data, **options):
    return as_lists((split.train, split.val) for split in plan(data, **options).splits)


def validated(data, **options):
    return [val for _, val in pairs(data, **options)]


def with_folds(folds, name="fold"):
    return [{name: fold, "x": n} for n, fold in enumerate(folds)]


@pytest.mark.parametrize("name", ["KFold", "StratifiedKFold", "GroupKFold", "StratifiedGroupKFold"])
@pytest.mark.parametrize("seed", range(8))
def test_number_of_folds_is_scikit_learns_splitter(name, seed):
    rng = random.Random(seed)
    count, folds = rng.randint(40, 80), rng.randint(2, 5)
    groups = [rng.choice([n % 13, n % 17]) for n in range(count)] if "Group" in name else None
    groups = [f"p{group}" for group in groups] if groups and seed % 2 else groups
    classes = rng.choices("abc", k=count) if "Stratified" in name else None
    expected = getattr(sk, name)(folds, shuffle=True, random_state=seed).split(range(count), classes, groups)
    made = pairs(range(count), cv=folds, groups=groups, stratify=classes, seed=seed)
    assert made == as_lists(expected)
    assert sorted(index for _, val in made for index in val) == list(range(count))


@pytest.mark.parametrize(("kind", "stratify"), [(sk.RepeatedKFold, None), (sk.RepeatedStratifiedKFold, "kind")])
def test_repeats_are_scikit_learns(kind, stratify):
    splitter = kind(n_splits=3, n_repeats=2, random_state=4)
    expected = as_lists(splitter.split(CASES, [case["kind"] for case in CASES]))
    for options in ({"cv": 3, "repeats": 2, "seed": 4}, {"cv": splitter}):
        assert pairs(CASES, stratify=stratify, **options) == expected
        numbers = [(split.repeat, split.fold) for split in plan(CASES, stratify=stratify, **options).splits]
        assert numbers == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]


class Dataset:
    def __len__(self):
        return len(CASES)

    def __getitem__(self, index):
        return CASES[index]


@pytest.mark.parametrize(
    "data",
    [
        CASES,
        tuple(CASES),
        np.array(CASES),
        pd.DataFrame(CASES, index=range(50, 38, -1)),
        pd.DataFrame(CASES).to_records(index=False),
        pd.Series(CASES),
        Dataset(),
    ],
    ids=lambda data: type(data).__name__,
)
def test_every_container_and_way_to_name_groups(data):
    wards = [case["ward"] for case in CASES]
    expected = as_lists(sk.LeaveOneGroupOut().split(CASES, groups=wards))
    for groups in ("ward", " WARD", lambda case: case["ward"], wards, np.array(wards), pd.Series(wards)):
        assert pairs(data, cv=sk.LeaveOneGroupOut(), groups=groups) == expected


@pytest.mark.parametrize("data", [np.eye(10), sparse.eye(10).tocsr(), list("abcdefghij")], ids=["dense", "csr", "list"])
def test_default_is_five_folds(data):
    assert pairs(data) == as_lists(sk.KFold(5, shuffle=True, random_state=0).split(range(10)))


def test_monai_dataset_is_split_without_loading():
    from monai.data import Dataset

    made = plan(Dataset(with_folds([0, 1, 0]), transform=json.loads))  # which would fail on any case
    assert [split.val.tolist() for split in made.splits] == [[0, 2], [1]]


def test_index_pairs_masks_and_oversampling():
    mask = np.array([True, True, False, False])
    given = iter([([0, 0, 1], {3, 2}), (~mask, mask)])
    assert pairs(range(4), cv=given) == [([0, 0, 1], [2, 3]), ([2, 3], [0, 1])]


@pytest.mark.parametrize("name", ["fold", "Fold", "kfold"])
@pytest.mark.parametrize("folds", [[1, 0, 1], [2, 1, 2], ["1", 0, 1.0], ["b", "a", "b"], ["f10", "f9", "f10"]], ids=str)
def test_own_fold_column(name, folds):
    assert pairs(with_folds(folds, name)) == [([0, 2], [1]), ([1], [0, 2])]


def test_any_column_can_hold_the_folds():
    assert validated(with_folds([30, 7, 30], "site"), cv="site") == [[1], [0, 2]]


def test_fold_minus_one_only_trains():
    assert pairs(with_folds([0, -1, 1])) == as_lists(sk.PredefinedSplit([0, -1, 1]).split())


def test_column_of_sides_is_one_split_without_the_test_cases():
    assert pairs(with_folds(["train", "test", "val", "train"], "split"), cv="split") == [([0, 3], [2])]


@pytest.mark.parametrize("folds", [["fold0", "fold1", "test"], [0, 1, "Test"], ["a", "b", "hold-out"]], ids=str)
def test_test_cases_beside_folds_are_in_no_split(folds):
    assert pairs(with_folds(folds)) == [([1], [0]), ([0], [1])]


def test_fold_that_is_named_as_a_side_is_refused():
    with pytest.raises(FoldrunnerError, match="'external_test' would be a fold"):
        plan(with_folds(["f0", "f1", "external_test"]))
    assert len(pairs(with_folds(["Oslo", "Val Verde"], "site"), cv="site")) == 2
    assert len(pairs(with_folds(["test_1", "test_2"]))) == 2


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("test_fold_grouped", [0, 1, 2]),
        ("FoldAssignment", [1, 2, 3]),
        ("fold_seed42", ["north", "south"]),
        ("cv", [0, 1, 2]),
        ("split_0", ["train", "val"]),
        ("phase", ["train", "valid", "test"]),
        ("bucket", ["Fold 1", "Fold 2"]),
        ("is_valid", [True, False]),
    ],
)
def test_folds_under_another_name_are_redrawn_only_on_request(name, values):
    with pytest.raises(FoldrunnerError, match=f"cv={name!r}"):
        plan(with_folds(values * 6, name))
    assert len(pairs(with_folds(values * 6, name), cv=4)) == 4
    assert all(len(train) >= len(val) for train, val in pairs(with_folds(values * 6, name), cv=name))


@pytest.mark.parametrize(("name", "val"), [("is_valid", [0]), ("is_test", [0]), ("is_train", [1, 2])])
def test_column_of_yes_and_no_is_one_split(name, val):
    assert validated(with_folds([True, False, False], name), cv=name) == [val]


@pytest.mark.parametrize(("inside", "outside"), [(1, 0), (True, False), (0, 1), ("val", "train"), ("test", "train")])
def test_a_column_per_fold(inside, outside):
    cases = [
        {f"fold{k + 1}": inside if n % 3 == k else outside for k in range(4 if inside == 1 else 3)} for n in range(6)
    ]
    expected = as_lists(sk.PredefinedSplit([0, 1, 2] * 2).split())
    assert pairs(cases) == expected
    assert pairs(cases, cv="fold2") == expected[1:2]


@pytest.mark.parametrize("cv", [None, "fold", [([1], [0]), ([0], [1])], sk.KFold(2)], ids=str)
def test_repeats_of_fixed_folds_are_other_seeds(cv):
    infos = [split.info(0) for split in plan(with_folds([0, 1]), cv=cv, repeats=3).splits]
    assert [info.name for info in infos] == ["r0f0", "r0f1", "r1f0", "r1f1", "r2f0", "r2f1"]
    assert [info.digest for info in infos] == [info.digest for info in infos[:2]] * 3
    assert len({info.seed for info in infos}) == 6


def test_choice_among_fold_columns_stands():
    cases = [{"fold_a": n % 2, "fold_b": n // 2} for n in range(4)]
    assert validated(cases, cv="fold_b") == [[0, 1], [2, 3]]


SCANS = pd.DataFrame({"who": np.repeat(list("abcd"), 3), "x": range(12)})
SHUFFLED = SCANS.sample(frac=1, random_state=0)


def test_series_follows_the_index_of_the_data():
    expected = pairs(SHUFFLED, cv=2, groups="who")
    assert pairs(SHUFFLED, cv=2, groups=SCANS.who) == expected
    for groups in (SCANS.who.str.upper(), SCANS[["who"]]):
        assert pairs(SHUFFLED, cv=2, groups=groups) == expected


def test_mask_follows_the_index_of_the_data():
    val, _ = validated(SHUFFLED, cv=[(SCANS.x < 9, SCANS.x >= 9), (SCANS.x >= 9, SCANS.x < 9)])
    assert sorted(SHUFFLED.x.iloc[val]) == [9, 10, 11]


def test_series_that_equals_its_column_keeps_its_order():
    renumbered = SHUFFLED.reset_index(drop=True)
    assert pairs(renumbered, cv=2, groups=SHUFFLED.who) == pairs(renumbered, cv=2, groups="who")


@pytest.mark.parametrize(
    ("data", "groups"),
    [
        pytest.param(SHUFFLED.rename(index="scan{}".format), SCANS.who, id="no label in common"),
        pytest.param(SHUFFLED[["x"]].reset_index(drop=True), SHUFFLED.who, id="the data's index was reset"),
        pytest.param(SHUFFLED, pd.Series(SHUFFLED.who.tolist()), id="a new Series with the same labels"),
    ],
)
def test_series_that_can_be_matched_in_no_way_or_two_is_refused(data, groups):
    with pytest.raises(FoldrunnerError, match=r"index of groups.*to_numpy"):
        plan(data, cv=2, groups=groups)


@pytest.mark.parametrize("name", ["folder", "fold_change", "gold", "scaffold", "set", "cv_death", "test"])
def test_column_that_only_sounds_like_folds_is_left_alone(name):
    assert len(pairs(with_folds([0, 1] * 3, name))) == 5


@pytest.mark.parametrize("cv", [2, sk.KFold(2)], ids=["number", "splitter"])
@pytest.mark.parametrize("folds", [[0, 1, 2], [0, 2, 2], [-1, -1, -1]], ids=str)
def test_cv_wins_over_the_own_folds(cv, folds):
    assert len(pairs(with_folds(folds * 2), cv=cv)) == 2


def test_stratify_leaves_given_splits():
    assert validated(with_folds([0, 0, 1, 1]), stratify=list("abab")) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        ({"a": 1}, {}, "not a dict"),
        (iter(CASES), {}, "not a list_iterator"),
        (None, {"groups": "ward"}, "need data"),
        (None, {"cv": "fold"}, "Without data"),
        (CASES, {"cv": 1}, "2 or more"),
        (CASES, {"cv": 2.5}, "whole number"),
        (CASES, {"cv": True}, "whole number"),
        (CASES, {"cv": 13}, "has 12 cases"),
        (CASES, {"cv": 7, "groups": "ward"}, "has 6 groups"),
        (CASES, {"cv": sk.KFold}, "such as KFold"),
        (CASES, {"cv": sk.KFold(20)}, "KFold cannot split"),
        (CASES, {"cv": sk.GroupKFold()}, "Pass it as groups"),
        (CASES, {"cv": sk.StratifiedKFold()}, "Pass it as stratify"),
        (CASES, {"cv": "wrad"}, "Did you mean 'ward'"),
        (CASES, {"cv": "absent.json"}, "no file absent.json"),
        (CASES, {"cv": []}, "no splits"),
        (CASES, {"cv": [0, 1]}, "not a pair"),
        (CASES, {"cv": [([0], [])]}, "empty validation side"),
        (CASES, {"cv": [([0], [12])]}, "index 12"),
        (CASES, {"cv": [([-1], [1])]}, "index -1"),
        (CASES, {"cv": [([0.5], [1])]}, "whole numbers"),
        (CASES, {"cv": [([0], [1, 1])]}, "case 1 more than once"),
        (CASES, {"groups": [1, 2]}, "2 values"),
        (CASES, {"groups": 3}, "must be a column name"),
        (CASES, {"groups": lambda case: case["bed"]}, "Case 0.*KeyError"),
        (CASES, {"groups": [*range(11), float("nan")]}, "Case 11 has no value"),
        (CASES, {"groups": pd.array([None, *range(11)], dtype="Int64")}, "Case 0 has no value"),
        (CASES, {"stratify": np.linspace(0, 1, 12)}, "bins"),
        (CASES, {"seed": 2**32}, "seed"),
        (range(9), {"groups": "ward"}, "have none"),
        (Dataset(), {"groups": "wrad"}, "Did you mean 'ward'"),
        (with_folds([2, 3]), {}, "fold 1 is empty"),
        (with_folds([0, 1.5]), {}, "Case 1 has 1.5"),
        (with_folds(["a", "b", "A"]), {}, "Case 2 has 'A'"),
        (with_folds([0, 1], "cv_fold"), {}, "Did you mean cv='cv_fold'"),
        (with_folds(["train", "test"], "set"), {}, "Did you mean cv='set'"),
        ([{"fold": n, "kfold": n} for n in range(2)], {}, "Name one"),
    ],
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises(FoldrunnerError, match=message):
        plan(data, **options)


def test_splits_that_would_fill_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("foldrunner.data.splits._MAX_INDICES", 1000)
    with pytest.raises(FoldrunnerError, match="over 1,000 cases in all"):
        plan(range(40), cv=sk.LeaveOneOut())


@pytest.fixture
def splits_file(tmp_path):
    def write(splits):
        (tmp_path / "splits_final.json").write_text(json.dumps(splits))
        return tmp_path / "splits_final.json"

    return write


@pytest.mark.parametrize(
    "case",
    [
        lambda name: name,
        lambda name: {"image": f"images/{name}.nii.gz"},
        lambda name: {"image": [f"images/{name}_0000.nii.gz", f"images/{name}_0001.nii.gz"]},
        lambda name: {"image": f"{name}/imaging.nii.gz"},
        lambda name: {"image": f"ct{name}.nii.gz", "label": f"labels/{name}.nii.gz"},
        lambda name: {"age": 31, "case_id": name},
    ],
)
def test_splits_file_finds_its_cases(splits_file, case):
    path = splits_file([{"train": ["007", "010"], "val": ["008"]}, {"train": ["008"], "val": ["007", "010"]}])
    for cv in (path, str(path)):
        assert pairs([case(name) for name in ("010", "008", "007")], cv=cv) == [([2, 0], [1]), ([1], [2, 0])]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([{"train": ["a"], "val": ["z"]}], "not in the data: 'z'"),
        ([{"train": ["a"], "vall": ["b"]}], "Did you mean 'vall'"),
        ([{"train": ["a"], "val": []}], "empty validation side"),
        ([{"train": ["a"], "val": "b"}], "split 0 has 'b'"),
        ([{"train": ["a", "b"], "val": ["b"]}], "on both"),
        ({"training": []}, "goes in data"),
    ],
)
def test_bad_splits_file(splits_file, splits, message):
    with pytest.raises(FoldrunnerError, match=message):
        plan(["a.nii", "b.nii"], cv=splits_file(splits))


@pytest.mark.parametrize("seed", range(20))
def test_monai_splitter_equals_monai(seed):
    from monai.apps import CrossValidation

    rng = random.Random(seed)
    count, folds = rng.randint(7, 60), rng.randint(2, 7)

    class Positions:
        def __init__(self):
            self.data = self._split_datalist(list(range(count)))

        def _split_datalist(self, datalist):
            raise NotImplementedError

    real = CrossValidation(Positions, nfolds=folds, seed=seed)
    expected = [
        (real.get_dataset([other for other in range(folds) if other != fold]).data, real.get_dataset(fold).data)
        for fold in range(folds)
    ]
    assert pairs(range(count), cv=MonaiKFold(folds, seed)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_nnunet_splitter_follows_the_sorted_ids(seed):
    rng = random.Random(seed)
    ids = [f"liver_{n}" for n in rng.sample(range(200), rng.randint(5, 60))]
    keys = np.sort(ids)
    expected = as_lists((keys[a], keys[b]) for a, b in sk.KFold(5, shuffle=True, random_state=12345).split(keys))
    images = [{"image": f"imagesTr/{name}_0000.nii.gz"} for name in ids]
    for made in (pairs(images, cv=NnUNetKFold()), pairs(range(len(ids)), cv=NnUNetKFold(ids=ids))):
        assert [([ids[n] for n in train], [ids[n] for n in val]) for train, val in made] == expected


def test_splitters_work_in_scikit_learn_and_refuse_bad_input():
    from sklearn.dummy import DummyRegressor

    for cv in (MonaiKFold(3), NnUNetKFold(3, ids=list("abcdefghi"))):
        assert len(sk.cross_val_score(DummyRegressor(), np.eye(9), np.arange(9), cv=cv)) == 3
    for cv, message in (
        (MonaiKFold(10), "there are 9"),
        (NnUNetKFold(), "need an id"),
        (NnUNetKFold(ids=["a"] * 9), "each of the 9 cases once"),
    ):
        with pytest.raises(FoldrunnerError, match=message):
            plan(range(9), cv=cv)


@pytest.mark.parametrize("argument", ["groups", "stratify"])
def test_series_follows_the_rows_of_a_file(argument):
    SCANS.to_csv("scans.csv", index=False)
    expected = pairs("scans.csv", cv=2, **{argument: "who"})
    assert pairs("scans.csv", cv=2, **{argument: SHUFFLED.who}) == expected
    # The file may be of the frame before its shuffle, or after.
    for ambiguous in (SHUFFLED.who.rename("other"), SHUFFLED.who.set_axis(range(1, 13))):
        with pytest.raises(FoldrunnerError, match=f"index of {argument}"):
            plan("scans.csv", cv=2, **{argument: ambiguous})


def test_series_of_the_frame_that_the_data_was_made_from_keeps_its_order():
    SHUFFLED.to_csv("shuffled.csv", index=False)
    expected = pairs(SHUFFLED, cv=2, groups="who")
    for data in ("shuffled.csv", SHUFFLED.to_dict("records")):
        assert pairs(data, cv=2, groups=SHUFFLED.who) == expected
    features = SHUFFLED[["x"]].to_numpy()
    assert pairs(features, cv=2, groups=SHUFFLED.who.set_axis(SHUFFLED.index * 2)) == expected
    with pytest.raises(FoldrunnerError, match="index of groups"):  # the array may be of the frame before its shuffle
        plan(features, cv=2, groups=SHUFFLED.who)
