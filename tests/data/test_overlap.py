"""Files and subjects that cross a split although nobody declared them, and healthy data that only looks alike."""

import itertools
import json
import uuid

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import LeaveOneOut

from foldrunner.core.options.run_options import Splitting
from foldrunner.session.plan import split_data

SCANS = [f"scans/{n}.nii.gz" for n in range(12)]
CHAIN = list(itertools.pairwise(SCANS))


def said(data, **options):
    if isinstance(data, dict):
        data = pd.DataFrame(data)
    return "\n".join(split_data(data, Splitting(**options)).audit["warnings"])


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
    assert "on both the training and the validation side" in said(SHARING_A_FILE[way], cv=LeaveOneOut())


def test_rows_repeated_before_pandas_saved_them(tmp_path):
    table = pd.DataFrame({"path": [*SCANS, *SCANS[:1] * 8], "label": 1})
    table.to_csv(tmp_path / "cases.csv")
    assert "'scans/0.nii.gz' (the first is listed in row 2, row 14" in said(tmp_path / "cases.csv")
    assert said(tmp_path / "cases.csv", groups="path") == ""


SHARING_NOTHING = {
    "an atlas": {"fixed": "average.nii", "moving": SCANS},
    "an atlas on either side": [("average.nii", scan)[:: (-1) ** n] for n, scan in enumerate(SCANS)],
    "two atlases": {"fixed": ["child.nii", "adult.nii"] * 6, "moving": SCANS},
    "a template per site": {"scan": SCANS, "template": [f"{n % 6}.nii" for n in range(12)]},
    "an empty mask": {"scan": SCANS, "mask": ["0.png"] * 5 + [f"{n}.png" for n in range(1, 8)]},
    "equal names in two folders": {"folder": ["a", "b"] * 6, "file": [f"{n // 2}.jpg" for n in range(12)]},
    "a folder per class": {"label": ["cat", "dog"] * 6, "file": [f"{n // 2}.jpg" for n in range(12)]},
    "names with a point": {"x": range(12), "by": ["anna.meyer", "j.smith", "kim@uni.edu"] * 4},
}


@pytest.mark.parametrize("way", SHARING_NOTHING)
def test_file_that_is_not_a_case_may_be_on_both_sides(way):
    assert said(SHARING_NOTHING[way]) == ""


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("lesion_id", "HAM_{:07}".format),
        ("slideID", lambda n: 7 * n + 50),
        ("source_photograph", "p{}".format),
        ("Proband", "{:03}".format),
        ("who", int),
        ("eid", lambda n: 1_000_003 + 977 * n * n + 30 * n),
        ("series", lambda n: str(uuid.UUID(int=n + 2**127 + 10 * 2**100))),
        ("speaker", lambda n: "abcdefghijklmnopqrstuvwxyz"[n] * 3),
    ],
)
def test_subject_under_any_name(name, spell, shuffled):
    table = pd.DataFrame({name: [spell(n // 3) for n in range(60)], "x": np.linspace(0.5, 1, 60)})
    if shuffled:
        table = table.sample(frac=1, random_state=0)
    assert f"pass groups={name!r}" in said(table)
    assert said(table, groups=name) == ""


def test_subject_in_a_path():
    paths = [f"train/patient{n // 2:05}/study{n % 2}/view1.jpg" for n in range(20)]
    assert "The paths in 'Path' seem to name patients" in said({"Path": paths})
    assert said({"Path": paths}, groups=[n // 2 for n in range(20)]) == ""


@pytest.mark.parametrize("seed", range(20))
def test_labels_sites_and_measurements_are_no_subjects(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([30, 100, 400]))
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


def visits(seed=0):
    """The subject of each case: 40 subjects with one to four cases each, shuffled."""
    rng = np.random.default_rng(seed)
    return rng.permutation(np.repeat(np.arange(40), rng.integers(1, 5, 40)))


def with_images(**columns):
    table = pd.DataFrame(columns)
    return table.assign(image=[f"{n}.png" for n in range(len(table))])


@pytest.mark.parametrize("name", ["hospital_number", "hospital_mrn", "clinic_no", "DeviceID"])
def test_too_many_values_for_sites_are_subjects(name):
    assert f"pass groups={name!r}" in said({name: [f"K{37 * n + 1000}" for n in visits()]})


def test_few_values_are_sites_unless_the_name_goes_on_to_a_patient():
    codes = [f"K{n % 12}" for n in range(36)]
    assert said({"hospital_number": codes, "patient_site": codes}) == ""
    assert said({"hospital_number": [f"K{n % 40}" for n in range(800)]}) == ""
    assert "pass groups='hospital_mrn'" in said({"hospital_mrn": codes})


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_numbers_are_subjects_if_their_cases_share_a_trait(seed):
    rng, subjects = np.random.default_rng(seed), visits(seed)
    numbers = rng.choice(900, 40, replace=False)[subjects]
    sex = pd.array(rng.choice(["f", "m", None], 40)[subjects], "string")
    assert "pass groups='speaker'" in said(with_images(speaker=numbers, sex=sex))
    assert said(with_images(pulse=numbers, sex=rng.permutation(sex))) == ""
    assert said(with_images(pulse=numbers, band=numbers // 200, is_normal=abs(numbers - 450) < 200)) == ""


def test_only_column_beside_the_images_is_the_label():
    birds = [f"bird_{n // 5}" for n in range(100)]
    assert said(with_images(bird=birds)) == ""
    assert said(with_images(id=range(100), bird=birds)) == ""
    assert said(with_images(synset=[f"n0{1440764 + n // 10}" for n in range(200)], blurred=[0, 1] * 100)) == ""
    assert "pass groups='bird'" in said(with_images(bird=birds, label=[0, 1] * 50))
    assert "pass groups='bird'" in said(with_images(bird=birds, mask=[f"m{n}.png" for n in range(100)]))
    assert "pass groups='bird'" in said(with_images(bird=[f"bird_{n}" for n in visits()]))


def test_sorted_round_numbers_are_a_setting():
    assert said(with_images(kvp=np.repeat(range(80, 130, 5), 8), label=[0, 1] * 40)) == ""
    assert "pass groups='who'" in said(with_images(who=np.repeat(range(80, 150, 7), 8), label=[0, 1] * 40))


def test_value_that_two_groups_share_by_chance_is_no_subject():
    pulses = np.repeat([*range(60, 79), 60], 3)
    assert said({"who": np.arange(60) // 3, "pulse": pulses}, groups="who", cv=20) == ""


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
    assert "1 of 1 test cases are also in training: 'scans/0.nii.gz'" in said(table(SCANS[0], "L0"), cv=column)
    assert "Test cases share their 'lesion_id'" in said(table("new.nii.gz", "L0"), cv=column)
    assert "share their group" in said(table("new.nii.gz", "L9"), cv=column, groups=[*range(12), 0])


def test_test_list_with_half_of_a_training_pair(tmp_path):
    pairs = [{"fixed": SCANS[n], "moving": SCANS[n + 6]} for n in range(6)]
    document = {"training": pairs, "test": [{"fixed": "new.nii.gz", "moving": SCANS[0]}]}
    (tmp_path / "list.json").write_text(json.dumps(document))
    assert "1 of 1 test cases are also in training: 'scans/0.nii.gz'" in said(tmp_path / "list.json")
