"""Sound data sets in the layouts of several communities. Each is planned without a refusal or a warning."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import LeaveOneGroupOut, TimeSeriesSplit
from support.choosing_trials import recorded

from foldrunner.core.options.run_options import Splitting
from foldrunner.core.options.selecting import Selecting
from foldrunner.session.plan_selection import plan_selection

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")


def image(name, is_blank=False):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(bytes(4096) if is_blank else random.Random(name).randbytes(4096))
    return name


def planned(data, test=None, **splitting):
    plan = plan_selection(recorded, data, Splitting(**splitting), Selecting(test=test), None, None)
    assert plan.audit["leaks"] == []
    return plan


def validated(plan):
    return sorted(index for split in plan.splits for index in split.val)


def test_a_competitions_table_with_folds_and_images_in_a_folder_of_their_own():
    rows = [
        {
            "image": Path(image(f"train_images/{n:06x}.jpg")).name,
            "patient_id": f"IP_{n // 2}" if n < 30 else -1,
            "animal": ["cat", "dog", "rabbit"][n % 3],
            "Subject Focus": n % 2,
            "source": ["2019.csv", "2020.csv"][n < 4],
            "description": 'Sweet, playful.\nAnswers to "Rex", mostly.',
            "target": int(n == 7),
            "kfold": n // 2 % 5,
        }
        for n in range(40)
    ]
    pd.DataFrame(rows).to_csv("train_folds.csv", index=False)
    assert validated(planned("train_folds.csv", stratify="target")) == list(range(40))
    assert len(planned("train_folds.csv", cv=4, groups="patient_id", stratify="target").splits) == 4


def test_a_bids_study_with_sessions_a_template_and_shared_sidecars():
    rows = [
        {
            "participant_id": f"sub-{subject:02}",
            "session_id": f"ses-{session}",
            "filename": image(f"sub-{subject:02}/ses-{session}/dwi/dwi.nii.gz"),
            "bval": f"protocol-{subject // 2}.bval",
            "space": image("templates/MNI152.nii.gz"),
            "site": ["Oslo", "Lyon", "Graz"][subject % 3],
            "group": ["patient", "control"][subject % 2],
            "age": "89+" if subject == 3 else 20.5 + subject,
            "handedness": None,
        }
        for subject in range(12)
        for session in ("pre", "post")
    ]
    pd.DataFrame(rows).to_csv("scans.tsv", sep="\t", na_rep="n/a", index=False)
    assert validated(planned("scans.tsv", groups="participant_id", stratify="group")) == list(range(24))
    assert len(planned("scans.tsv", cv=LeaveOneGroupOut(), groups="site").splits) == 3


def test_a_decathlon_task_with_empty_labels_and_unlabelled_test_images():
    training = [
        {"image": image(f"./imagesTr/colon_{n:03}.nii.gz"), "label": image(f"./labelsTr/colon_{n:03}.nii.gz", n < 4)}
        for n in range(10)
    ]
    tests = [image(f"./imagesTs/colon_{n:03}.nii.gz") for n in range(3)]
    document = {"modality": {"0": "CT"}, "numTraining": 10, "numTest": 3, "training": training, "test": tests}
    Path("dataset.json").write_text(json.dumps(document))
    plan = planned("dataset.json", test=True)
    assert validated(plan) == list(range(10)) and plan.selection.refit.val_size == 3


def test_a_longitudinal_cohort_that_was_filtered_and_shuffled():
    generator = np.random.default_rng(0)
    visits = pd.DataFrame(
        {
            "PTID": np.repeat([f"002_S_{n:04}" for n in range(30)], 4),
            "VISCODE": ["bl", "m06", "m12", "m24"] * 30,
            "EXAMDATE": pd.date_range("2010-01-01", periods=120, freq="W"),
            "cv_event": generator.integers(2, size=120),
            "test": generator.choice(["MMSE", "MoCA"], 120),
            "score": generator.integers(20, 31, 120),
        }
    ).query("score > 21")
    early, late = visits[visits.PTID < "002_S_0024"], visits[visits.PTID >= "002_S_0024"]
    shuffled = early.sample(frac=1, random_state=0)
    assert len(validated(planned(shuffled, late, groups=early.PTID, repeats=2))) == 2 * len(early)
    features = ["cv_event", "score"]
    assert planned(shuffled[features], late[features], groups=early.PTID).selection.refit.val_size == len(late)
    assert len(planned(visits.drop_duplicates("PTID"), cv=TimeSeriesSplit(3)).splits) == 3


def test_slices_whose_first_and_last_are_blank_with_a_held_out_part():
    rows = [
        {
            "volume": f"case{volume}",
            "slice": number,
            "img_path": image(f"images/case{volume}/{number:03}.png", number in (0, 5)),
            "mask_path": image(
                f"masks/case{volume}/{number:03}.png" if number == 3 else "masks/empty.png", number != 3
            ),
            "split": "test" if volume >= 10 else "train",
        }
        for volume in range(12)
        for number in range(6)
    ]
    assert validated(planned(pd.DataFrame(rows), groups="volume", cv=5)) == list(range(60))
