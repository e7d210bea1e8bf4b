"""Files and subjects that cross a split although nobody declared them, and healthy data that only looks alike."""

import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import LeaveOneOut

from foldrunner.core.options.run_options import Splitting
from foldrunner.errors import DataError
from foldrunner.session.plan import split_data

SCANS = [f"scans/{n}.nii.gz" for n in range(12)]
CHAIN = list(itertools.pairwise(SCANS))


def as_data(data):
    return pd.DataFrame(data) if isinstance(data, dict) else data


def said(data, **options):
    """Returns the refusal, or nothing for data that passes."""
    try:
        split_data(as_data(data), Splitting(**options))
    except DataError as error:
        return str(error)
    return ""


SHARING_A_FILE = {
    "under a new id": {"id": range(13), "file_name": [*SCANS, SCANS[0]]},
    "spelt another way": {"id": range(13), "path": [*SCANS, ".\\scans\\0.nii.gz"]},
    "a mask": {"image": SCANS, "label": [f"{n % 11}.png" for n in range(12)]},
    "a folder of DICOM files": {"n": range(13), "series_dir": [f"dicom/{n % 12}" for n in range(13)]},
    "augmented": {"file": [f"{n // 2}.jpg" for n in range(12)], "how": ["flip", "turn"] * 6},
    "slices": {"volume": np.repeat(SCANS[:3], 4), "slice": [0, 1, 2, 3] * 3},
    "fixed here, moving there": pd.DataFrame(CHAIN, columns=["fixed", "moving"]),
    "all pairs": list(itertools.permutations(SCANS[:5], 2)),
    "after a number": [(n, scan) for n, scan in enumerate([*SCANS, SCANS[0]])],
    "pairs in an array": np.array(CHAIN),
    "pairs under image": [{"image": list(pair)} for pair in CHAIN],
}


@pytest.mark.parametrize("way", SHARING_A_FILE)
def test_file_on_both_sides(way):
    assert re.search(r"has \d+ files? on both", said(SHARING_A_FILE[way], cv=LeaveOneOut()))


def test_rows_repeated_before_pandas_saved_them(tmp_path):
    table = pd.DataFrame({"path": [*SCANS, *SCANS[:1] * 8], "label": 1})
    table.to_csv(tmp_path / "cases.csv")
    assert re.search(r"'scans/0\.nii\.gz'.*row 2, row 14", said(tmp_path / "cases.csv"))
    assert said(tmp_path / "cases.csv", groups="path") == ""


SHARING_NOTHING = {
    "an atlas": {"fixed": "average.nii", "moving": SCANS},
    "an atlas on either side": [("average.nii", scan)[:: (-1) ** n] for n, scan in enumerate(SCANS)],
    "two atlases": {"fixed": ["child.nii", "adult.nii"] * 6, "moving": SCANS},
    "a template per site": {"scan": SCANS, "template": [f"{n % 6}.nii" for n in range(12)]},
    "an empty mask": {"scan": SCANS, "mask": ["0.png"] * 5 + [f"{n}.png" for n in range(1, 8)]},
    "equal names in two folders": {"folder": ["a", "b"] * 6, "file": [f"{n // 2}.jpg" for n in range(12)]},
    "a folder per class": {"label": ["cat", "dog"] * 6, "file": [f"{n // 2}.jpg" for n in range(12)]},
    "a blank mask of two cases": {"scan": SCANS, "mask": ["blank.png"] * 2 + [f"{n}.png" for n in range(10)]},
    "shards": {"shard": [f"part-{n // 2}.tar" for n in range(12)], "key": range(12)},
    "a table per batch": {"scan": SCANS, "metadata": [f"batch{n // 2}.json" for n in range(12)]},
    "a species": {"scan": SCANS, "found": ["E.coli"] * 2 + ["nothing"] * 10},
    "names with a point": {"x": range(12), "by": ["anna.meyer", "j.smith", "kim@uni.edu"] * 4},
}


@pytest.mark.parametrize("way", SHARING_NOTHING)
def test_file_that_is_not_a_case_may_be_on_both_sides(way):
    assert said(SHARING_NOTHING[way]) == ""


@pytest.mark.parametrize("features", [1, 60])
@pytest.mark.parametrize("name", ["patient", "lesion_id", "LesionID", "hospital_mrn", "site_subject_id", "case_id"])
def test_column_that_is_named_as_a_subject(name, features):
    table = pd.DataFrame({name: np.arange(60) // 3} | {f"x{n}": range(60) for n in range(features)})
    assert f"groups={name!r}" in said(table)
    assert said(table, groups=name) == ""


@pytest.mark.parametrize("name", ["who", "slide_id", "lesion", "patient_site", "is_patient", "hospital_number"])
def test_other_names_are_checked_only_as_groups(name):
    table = {name: [f"K{n // 3:03}" for n in range(60)]}
    assert said(table) == ""
    assert "'K000'" in said(table, cv=LeaveOneOut(), groups=name)


@pytest.mark.parametrize(
    "column",
    [
        {"animal": ["cat", "dog", "owl"]},
        {"animal": [0, 1, 2]},
        {"subject": ["maths", "physics", "law"]},
        {"patient": ["yes", "no", "no"]},
        {"person": [0, 1, 2]},
        {"donor": ["living", "deceased", "unknown"]},
        {"patient_id": [-1, "unknown", "Anonymous"]},
        {"lesion_id": [1, 2, 3]},
    ],
    ids=str,
)
def test_a_word_for_a_subject_over_other_values_than_ids(column):
    assert said({name: values * 8 for name, values in column.items()}) == ""


def test_sites_that_number_their_patients_afresh_can_be_left_out_in_turn():
    table = {"site": np.repeat(["A", "B"], 6), "patient_id": [*range(6), *range(6)]}
    assert said(table, cv=2, groups="site") == ""
    assert "'patient_id'" in said(table | {"patient_id": [*range(6), *range(5, 11)]}, cv=2, groups="site")


def test_a_patient_is_known_in_another_spelling():
    assert "'P1' and 'p1 '" in said({"patient_id": ["P1", "P2", "p1 ", "P3"]}, cv=LeaveOneOut())


def test_lesions_may_be_numbered_within_each_patient():
    patients, lesions = np.arange(30) // 3, np.arange(30) % 3
    assert said({"lesion_id": lesions}, groups=patients) == ""
    assert said({"patient": patients, "lesion_id": lesions, "fold": patients % 2}) == ""
    assert "groups='lesion_id'" in said({"case_id": range(30), "lesion_id": patients})


@pytest.mark.parametrize("count", [30, 400])
def test_labels_sites_and_measurements_are_no_subjects(count):
    rng = np.random.default_rng(0)
    table = {
        "age": np.sort(rng.integers(20, 90, count)),
        "class_id": rng.integers(0, count // 3, count),
        "SiteID": [f"S{n}" for n in rng.integers(0, 20, count)],
        "mmse": rng.integers(0, 31, count),
        "pulse": [*map(str, rng.integers(100, 160, count - 1)), "?"],
        "income": rng.lognormal(10, 0.5, count).round(-2),
        "seen": [f"2021-03-{day:02}" for day in rng.integers(1, 29, count)],
        "given": [f"{n} mg" for n in rng.integers(1, 30, count)],
        "pT": rng.choice(["T1", "T2", "T3"], count),
    }
    assert said(table) == ""


@pytest.mark.parametrize(
    ("column", "marks"), [("split", ["train", "val"]), ("fold", [0, 1]), ("use", ["train", "dev"])]
)
def test_rows_marked_as_test_are_audited(column, marks):
    def table(scan, lesion):
        lesions = [f"L{n // 2}" for n in range(12)]
        return {
            "scan": [*SCANS, scan],
            "lesion_id": [*lesions, lesion],
            column: [*np.repeat(marks, 6).tolist(), "test"],
        }

    assert said(table("new.nii.gz", "L9"), cv=column) == ""
    assert re.search(r"share 1 .*scans/0\.nii\.gz'", said(table(SCANS[0], "L0"), cv=column))
    assert re.search("'lesion_id'.*'L0'", said(table("new.nii.gz", "L0"), cv=column))
    assert "share 1 group" in said(table("new.nii.gz", "L9"), cv=column, groups=[*range(12), 0])


def test_test_list_with_half_of_a_training_pair(tmp_path):
    pairs = [{"fixed": SCANS[n], "moving": SCANS[n + 6]} for n in range(6)]
    document = {"training": pairs, "test": [{"fixed": "new.nii.gz", "moving": SCANS[0]}]}
    (tmp_path / "list.json").write_text(json.dumps(document))
    assert re.search(r"share 1 file.*'scans/0\.nii\.gz'", said(tmp_path / "list.json"))
