"""nnU-Net v2's `dataset.json`. It seldom lists cases: they are the files in `imagesTr` and `labelsTr` beside it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from foldrunner.core.options.units import plural
from foldrunner.data.datalists import reading
from foldrunner.data.datalists.model import DataList, Row
from foldrunner.data.names import NNUNET_ID, quoted
from foldrunner.errors import DataError


def is_dataset(document: Any) -> bool:
    return (
        isinstance(document, dict)
        and "labels" in document
        and not {"file_ending", "channel_names"}.isdisjoint(document)
    )


def read_dataset(path: Path, document: dict[str, Any]) -> DataList:
    rows = _listed_cases(path, document["dataset"]) if "dataset" in document else _found_cases(path, document)
    reading.refuse_many(path, len(rows))
    rows.sort(key=lambda row: row[NNUNET_ID])
    warnings = []
    if document.get("numTraining") not in (None, len(rows), str(len(rows))):
        warnings.append(
            f"{path} gives numTraining as {quoted(document['numTraining'])}, but has {len(rows):,} cases. "
            "Look for missing files, or correct the number."
        )
    return DataList(
        path,
        "json",
        rows,
        lambda at: f"case {quoted(rows[at][NNUNET_ID])}",
        warnings=warnings,
        splits_file=_splits_file(path),
    )


def _found_cases(path: Path, document: dict[str, Any]) -> list[Row]:
    ending = document.get("file_ending")
    if not isinstance(ending, str):
        raise DataError(f"{path} is nnU-Net's dataset.json, but has no 'file_ending'. Add it, as in \".nii.gz\".")
    folder = path.parent / "imagesTr"
    images: dict[str, list[str]] = {}
    for file in sorted(folder.glob("*")):
        if file.name.endswith(ending) and not file.name.startswith("."):
            parts = re.fullmatch(r"(.+)_[0-9]{4}", file.name.removesuffix(ending))
            if not parts:
                raise DataError(f"{file} has no channel number. nnU-Net's images are named as in case_0000{ending}.")
            images.setdefault(parts[1], []).append(f"imagesTr/{file.name}")
    if not images:
        raise DataError(
            f"{path} is nnU-Net's dataset.json, whose cases are the files *_0000{ending} in {folder}, but there are "
            "none. Pass the dataset.json in nnUNet_raw, which has imagesTr and labelsTr beside it."
        )
    names = document.get("channel_names")
    channels = len(names) if isinstance(names, dict) else max(map(len, images.values()))
    rows = []
    for name, image in images.items():
        label = f"labelsTr/{name}{ending}"
        if len(image) != channels:
            raise DataError(
                f"{folder} has {plural(len(image), 'image')} of {quoted(name)}, not {channels}. Add one per channel."
            )
        if not (path.parent / label).exists():
            raise DataError(f"There is no file {path.parent / label}. Add it, or remove the images of {quoted(name)}.")
        rows.append({NNUNET_ID: name, "image": image, "label": label})
    return rows


def _listed_cases(path: Path, entries: Any) -> list[Row]:
    form = 'Write it as in {"case_1": {"images": ["a.nii.gz"], "label": "b.nii.gz"}}.'
    if not isinstance(entries, dict) or not entries:
        raise DataError(f"{path}: 'dataset' is {quoted(entries)}. {form}")
    rows = []
    for name, entry in entries.items():
        image, label = (entry.get("images"), entry.get("label")) if isinstance(entry, dict) else (None, None)
        if not isinstance(image, list) or not all(isinstance(file, str) for file in [label, *image]):
            raise DataError(f"{path}: 'dataset' has {quoted(entry)} for {quoted(name)}. {form}")
        label, *image = map(os.path.expandvars, [str(label), *image])
        rows.append({NNUNET_ID: name, "image": image, "label": label})
    return rows


def _splits_file(path: Path) -> Path | None:
    folder = path.absolute().parent
    places = [folder]
    preprocessed = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
    if preprocessed:  # where nnU-Net itself writes its splits
        places.insert(0, Path(preprocessed, folder.name))
    for place in places:
        if (place / "splits_final.json").is_file():
            return place / "splits_final.json"
    return None
