"""Reads the JSON lists of the Decathlon, Auto3DSeg and nnU-Net v2, lists per fold, and a bare list of cases.

A misspelt key would leave cases out in silence, so a key that is close to a known one is refused.
"""

from __future__ import annotations

import difflib
import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from foldrunner.core.options.checks import spell
from foldrunner.core.options.matching import simplified
from foldrunner.core.options.units import plural
from foldrunner.data.datalists import reading
from foldrunner.data.datalists.columns import composed
from foldrunner.data.datalists.model import DataList, Row
from foldrunner.data.names import NNUNET_ID, SIDES, is_fold_name, quoted
from foldrunner.errors import DataError, suggest

_PER_FOLD = re.compile(r"([a-z]+)fold([0-9]{1,6})")
_CASE_KEYS = ("image", "label", "fold")
_MOST_YAML_CHARACTERS = 100_000  # YAML is slow to parse, and a task file is a few lines


def read_document(path: Path, document: Any) -> DataList:
    """Reads a parsed file as the kind of list that its keys show."""
    if isinstance(document, dict) and not _has_training_list(document):
        if "labels" in document and ("file_ending" in document or "channel_names" in document):
            return _read_nnunet_dataset(path, document)
        if "datalist" in document:
            return _read_task(path, document)
    return _read_lists(path, document)


def _has_training_list(document: dict[str, Any]) -> bool:
    return any(isinstance(value, list) and simplified(key).startswith("train") for key, value in document.items())


def _read_lists(path: Path, document: Any) -> DataList:
    """Reads the lists of training, validation and test cases, or a bare list."""
    if isinstance(document, list):
        if document and isinstance(document[0], dict) and document[0].keys() == {"train", "val"}:
            raise DataError(f"{path} holds splits, not cases. Pass it as {spell('cv')}, and the list of cases as data.")
        return _joined(path, {"": _rows(path, "", document)})
    if not isinstance(document, dict):
        raise DataError(f"{path} holds {quoted(document)}. It needs a list of cases under 'training'.")

    keys = _list_keys(path, document)
    test_rows = []
    for (side, _), key in keys.items():
        if side == "test":
            test_rows += _rows(path, key, document[key])
    if any(fold is not None and side != "test" for side, fold in keys):
        return replace(_from_lists_per_fold(path, document, keys), test_rows=test_rows)
    if ("train", None) not in keys:
        raise DataError(
            f"{path} has no list of cases under 'training'. {suggest('training', map(_escaped, document))} "
            "Put the cases there."
        )
    train_key, val_key = keys["train", None], keys.get(("val", None), "")
    train = _rows(path, train_key, document[train_key])
    val = _rows(path, val_key, document[val_key]) if val_key else []
    listed = _joined(path, {train_key: train})
    has_folds = any(is_fold_name(key) for row in train for key in row)
    if val and not has_folds:  # beside folds, Auto3DSeg's training reads no validation list either
        split = list(range(len(train))), list(range(len(train), len(train) + len(val)))
        listed = replace(_joined(path, {train_key: train, val_key: val}), splits=[split])
    return replace(listed, test_rows=test_rows)


def _escaped(key: str) -> str:
    return quoted(key)[1:-1]


def _list_keys(path: Path, document: dict[str, Any]) -> dict[tuple[str, int | None], str]:
    """Returns the document's keys by side and fold."""
    keys: dict[tuple[str, int | None], str] = {}
    for key, value in document.items():
        per_fold = _PER_FOLD.fullmatch(simplified(key))
        word, fold = (per_fold[1], int(per_fold[2])) if per_fold else (simplified(key), None)
        if word in SIDES:
            other = keys.setdefault((SIDES[word], fold), key)
            if other != key:
                raise DataError(f"{path} has both {quoted(other)} and {quoted(key)}. Keep one of them.")
        elif isinstance(value, list):
            near = difflib.get_close_matches(word, SIDES, n=1, cutoff=0.8)
            if near and not word.startswith(("num", near[0])):  # as in numTraining or testing2
                meant = near[0] + ("" if fold is None else f"_fold{fold}")
                raise DataError(f"{path} has a list {quoted(key)}, which would be left out. Did you mean {meant!r}?")
    return keys


def _rows(path: Path, key: str, entries: Any) -> list[Row]:
    if entries is None:
        return []
    if not isinstance(entries, list):
        raise DataError(f"{path}: {quoted(key)} must be a list of cases, not {quoted(entries)}.")
    rows = []
    for position, entry in enumerate(entries):
        if isinstance(entry, str) or (isinstance(entry, list) and entry and all(isinstance(p, str) for p in entry)):
            entry = {"image": entry}
        if not isinstance(entry, dict) or not entry:
            raise DataError(
                f"{path}, {_place(key, position)} is {quoted(entry)}. Write a case as in "
                '{"image": "a.nii.gz", "label": "b.nii.gz"}.'
            )
        rows.append({name: composed(value) if isinstance(value, str) else value for name, value in entry.items()})
    _refuse_misspelt_keys(path, key, rows)
    return rows


def _place(key: str, position: int) -> str:
    return f"{_escaped(key)}[{position}]"


def _refuse_misspelt_keys(path: Path, key: str, rows: list[Row]) -> None:
    counts = Counter(name for row in rows for name in row)
    for wanted in _CASE_KEYS:
        if not 0 < counts[wanted] < len(rows):
            continue
        # A key that a case has beside the wanted one is no misspelling of it.
        beside = {name for row in rows if wanted in row for name in row}
        near = {name for name in counts.keys() - beside if suggest(name, [wanted]).startswith("Did")}
        for position, row in enumerate(rows):
            for name in row:
                if name in near:
                    raise DataError(
                        f"{path}, {_place(key, position)} has the key {quoted(name)}. Did you mean {wanted!r}?"
                    )


def _joined(path: Path, lists: dict[str, list[Row]]) -> DataList:
    for key, rows in lists.items():
        if not rows:
            under = f" under {quoted(key)}" if key else ""
            raise DataError(f"{path} has no cases{under}. Export the list again.")
    places = [(key, position) for key, rows in lists.items() for position in range(len(rows))]
    reading.refuse_many(path, len(places))
    return DataList(path, "json", [row for rows in lists.values() for row in rows], lambda at: _place(*places[at]))


def _from_lists_per_fold(path: Path, document: dict[str, Any], keys: dict[tuple[str, int | None], str]) -> DataList:
    """Makes one case of the entries that the folds' lists repeat. Any cases under `training` come first."""
    positions: dict[str, int] = {}
    rows: list[Row] = []
    places: list[str] = []

    def indices(key: str) -> list[int]:
        found = []
        for position, row in enumerate(_rows(path, key, document[key])):
            content = json.dumps(row, sort_keys=True)
            if content not in positions:
                positions[content] = len(rows)
                rows.append(row)
                places.append(_place(key, position))
            found.append(positions[content])
        return found

    def side_of(fold: int, side: str, usual: str) -> list[int]:
        found = indices(keys[side, fold]) if (side, fold) in keys else []
        if not found:
            raise DataError(f"{path} has no cases under '{usual}_fold{fold}', so that fold is empty. Add them.")
        return found

    if ("train", None) in keys:
        indices(keys["train", None])
    folds = [fold for side, fold in keys if fold is not None and side != "test"]
    splits = [
        (side_of(fold, "train", "train"), side_of(fold, "val", "validation"))
        for fold in range(min(*folds, 1), max(folds) + 1)
    ]
    reading.refuse_many(path, len(rows))
    return DataList(path, "json", rows, places.__getitem__, splits)


def parse_yaml_task(path: Path, text: str) -> dict[Any, Any] | None:
    """Parses Auto3DSeg's task file. Returns `None` for other YAML."""
    from omegaconf import OmegaConf

    if "datalist" not in text or len(text) > _MOST_YAML_CHARACTERS:
        return None
    try:
        task = OmegaConf.to_container(OmegaConf.create(text))
    except Exception as error:  # of PyYAML or of OmegaConf
        raise DataError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    return task if isinstance(task, dict) and "datalist" in task else None


def _read_task(path: Path, task: dict[str, Any]) -> DataList:
    """Reads the list that Auto3DSeg's task file names, with the folder where its relative paths start."""
    named, root = _named_path(path, task, "datalist"), _named_path(path, task, "dataroot")
    listed = reading.parse_json(named, reading.decode(named, reading.read_bytes(named)))
    return replace(_read_lists(named, listed), data_root=root)


def _named_path(path: Path, task: dict[str, Any], key: str) -> Path:
    """Finds a path of the task file: from the working folder, as Auto3DSeg does, or else beside the file."""
    value = task.get(key)
    if not isinstance(value, str):
        raise DataError(f"{path} has {quoted(value)} as {key!r}. Auto3DSeg's task file needs a path there.")
    named = os.path.expanduser(value)
    for place in (Path(named), path.parent / named):
        if os.path.exists(place):
            return place
    raise DataError(f"{path} names {quoted(value)} as {key!r}, which does not exist. Correct the path.")


def _read_nnunet_dataset(path: Path, document: dict[str, Any]) -> DataList:
    """Reads nnU-Net v2's `dataset.json`. Unless it lists cases, they are the files in `imagesTr` and `labelsTr`."""
    rows = _listed_cases(path, document["dataset"]) if "dataset" in document else _found_cases(path, document)
    reading.refuse_many(path, len(rows))
    rows.sort(key=lambda row: row[NNUNET_ID])
    if document.get("numTraining") not in (None, len(rows), str(len(rows))):
        raise DataError(
            f"{path} gives numTraining as {quoted(document['numTraining'])}, but has {len(rows):,} cases. "
            "Look for missing files, or correct the number."
        )
    return DataList(
        path, "json", rows, lambda at: f"case {quoted(rows[at][NNUNET_ID])}", splits_file=_splits_file(path)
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
