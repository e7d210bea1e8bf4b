"""Auto3DSeg's task file, which names a data list and the folder where its relative paths start."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from foldrunner.data.names import quoted
from foldrunner.errors import DataError

_MOST_CHARACTERS = 100_000  # YAML is slow to parse, and a task file is a few lines


def is_task(document: Any) -> bool:
    return isinstance(document, dict) and "datalist" in document


def parse_task(path: Path, text: str) -> Any:
    from omegaconf import OmegaConf

    if "datalist" not in text or len(text) > _MOST_CHARACTERS:
        return None
    try:
        return OmegaConf.to_container(OmegaConf.create(text))
    except Exception as error:  # of PyYAML or of OmegaConf
        raise DataError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None


def named_path(path: Path, task: dict[str, Any], key: str) -> Path:
    """Auto3DSeg starts a relative path at the working folder. What is not there may be beside the task file."""
    value = task.get(key)
    if not isinstance(value, str):
        raise DataError(f"{path} has {quoted(value)} as {key!r}. Auto3DSeg's task file needs a path there.")
    named = os.path.expanduser(value)
    for place in (Path(named), path.parent / named):
        if os.path.exists(place):
            return place
    raise DataError(f"{path} names {quoted(value)} as {key!r}, which does not exist. Correct the path.")
