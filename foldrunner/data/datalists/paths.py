"""Resolves the paths in a data list, and gives advice when its images are not where they lead.

Relative paths start at the list's folder, as in MONAI's `load_decathlon_datalist`, or at its data root.
"""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from foldrunner.data.datalists.model import DataList, Row
from foldrunner.data.names import is_file_name, is_id_name, quoted

# Few, as each look at a network disk is slow.
_PROBED_CASES = 5
_PROBED_FOLDERS = 100


def resolved_rows(datalist: DataList) -> list[Row]:
    folder = os.path.abspath(datalist.root)

    def resolve(key: str, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return [resolve(key, item) for item in value]
        # MONAI would also make a path of the class "tumour" or the patient "007", if a folder has that name.
        if not (isinstance(value, str) and value and (key == "image" or "/" in value or is_file_name(value))):
            return value
        if "://" in value:
            return value
        path = os.path.normpath(os.path.join(folder, value))
        if key == "image" or (key == "label" and is_file_name(value)):
            return path
        may_be_path = is_file_name(value) or not is_id_name(key)
        return path if may_be_path and os.path.exists(path) else value

    return [{key: resolve(key, value) for key, value in row.items()} for row in datalist.rows]


def absent_images(datalist: DataList) -> list[str]:
    """The relative paths of the first few images, if none of them leads to a file."""
    images = []
    for row in datalist.rows[:_PROBED_CASES]:
        image = row.get("image")
        if isinstance(image, list) and image:
            image = image[0]
        if isinstance(image, str) and is_file_name(image) and not os.path.isabs(image) and "://" not in image:
            images.append(image)
    return [] if any(os.path.exists(datalist.root / image) for image in images) else images


def likely_root(datalist: DataList, images: list[str]) -> Path | None:
    """A folder nearby where these images are."""
    folder = datalist.root
    nearby = [Path(), folder.parent]
    for parent in (folder, folder.parent):
        nearby += itertools.islice(parent.glob("*"), _PROBED_FOLDERS)
    for root in nearby:
        if all(os.path.exists(root / image) for image in images):
            return root.absolute()
    return None


def root_advice(datalist: DataList, image: str, root: Path | None) -> str:
    finding = f"The image {quoted(image)} is not in {datalist.root}, where the list's relative paths start"
    finding += f", but it is in {root}." if root else "."
    if datalist.format == "csv":
        return f"{finding} Move the list to the images' folder, or make its paths absolute."
    task = {"datalist": str(datalist.path.absolute()), "dataroot": str(root or "/the/images/folder")}
    return f"{finding} Pass Auto3DSeg's task file as data: a YAML or JSON file with {json.dumps(task)}."


def note_on_absent_images(datalist: DataList | None) -> str | None:
    """Auto3DSeg's lists often lie apart from their images. The audit warns only if it finds those nearby."""
    if datalist is None or datalist.format != "json" or datalist.data_root:
        return None
    images = absent_images(datalist)
    if images and not likely_root(datalist, images):
        return root_advice(datalist, images[0], None)
    return None
