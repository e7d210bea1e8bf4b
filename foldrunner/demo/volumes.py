"""Generates scans of a bright, noisy ellipsoid whose size and contrast belong to the patient.

The demo thus downloads nothing, and has a reason to keep a patient's scans on one side of a split.
"""

from __future__ import annotations

from pathlib import Path

import nibabel
import numpy as np

_SIDE = 24
_PATIENTS = 12
_SCANS_EACH = 2


def write_volumes(folder: Path) -> list[dict[str, str]]:
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    grid = np.indices((_SIDE,) * 3).T
    cases = []
    for patient in range(_PATIENTS):
        radii, contrast = generator.uniform(4, 8, size=3), generator.uniform(0.8, 1.4)
        for scan in range(_SCANS_EACH):
            centre = generator.uniform(8, _SIDE - 8, size=3)
            label = (((grid - centre) / radii) ** 2).sum(axis=-1) <= 1
            image = contrast * label + generator.normal(0, 0.6, label.shape)
            case = {"patient": f"P{patient:02}"}
            for key, array in (("image", image.astype(np.float32)), ("label", label.astype(np.uint8))):
                case[key] = str(folder / f"P{patient:02}_scan{scan}_{key}.nii.gz")
                nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), case[key])  # type: ignore[no-untyped-call]
            cases.append(case)
    return cases
