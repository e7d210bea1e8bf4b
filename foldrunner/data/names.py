"""Says what the name of a column or of a file means. One place decides, so that reader and audit agree."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from foldrunner.core.options.matching import simplified

NNUNET_ID = "nnunet_id"  # the key that holds the id of a case from nnU-Net's dataset.json

SIDES = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "val", "valid"), "val"),
    **dict.fromkeys(("testing", "test"), "test"),
}
_MARKS = SIDES | {"dev": "val", "validate": "val", "holdout": "test", "heldout": "test"}

_PERSON = r"(patient|pat|subject|subj|sub|participant|person|individual|donor|animal)"
_NUMBER = r"(id|uid|identifier|no|nr|num|number|code|name)"
_PATIENT = re.compile(rf"{_PERSON}{_NUMBER}?|p(t)?id|mrn|case{_NUMBER}")
_QUALIFIED_PATIENT = re.compile(r".* ((patient|subject|participant) ?(id|uid|identifier)|mrn)")
_ID = re.compile(r"(.*[\W_])?(?i:u?id|case|name)|.*[a-z](Id|U?ID)")
_ENDING = re.compile(r"(?<=[^\s.])\.([a-z][a-z0-9]{1,5}|[A-Z][A-Z0-9]{2,3})(\.gz|\.GZ)?$")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def quoted(value: object) -> str:
    """Writes a value for a message: short, and with nothing left in it that steers a terminal."""
    return _short.repr(value)


def words(name: object) -> list[str]:
    """Splits a name into words: `testFold_2` gives `test` and `fold`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", str(name)).lower())


def marked_side(value: object) -> str | None:
    """Returns `train`, `val` or `test`, if a cell says so."""
    return _MARKS.get(simplified(value).removesuffix("set")) if isinstance(value, str) else None


def is_fold_name(name: object) -> bool:
    return simplified(name) in ("fold", "kfold")


def is_side_name(name: object) -> bool:
    """Tells whether a column of this name may mark cases as train, val or test."""
    return simplified(name) in ("split", "set", "subset", "partition")


def is_patient_name(name: object) -> bool:
    """Tells whether a column is named as the id of a patient or subject, as `Subject No.` and `hospital_mrn` are."""
    return bool(_PATIENT.fullmatch(simplified(name)) or _QUALIFIED_PATIENT.fullmatch(" ".join(words(name))))


def is_lesion_name(name: object) -> bool:
    return simplified(name) in ("lesionid", "lesionuid")


def is_site_name(name: object) -> bool:
    return bool(
        re.fullmatch("(site|cent(re|er)|hospital|institution|clinic|cohort|dataset)(id|name)?", simplified(name))
    )


def is_id_name(name: object) -> bool:
    """Tells whether a column holds ids. Such a column's fractions stay text, so a change here changes runs' digests."""
    return bool(_PATIENT.fullmatch(simplified(name)) or _ID.fullmatch(str(name)))


def is_file_name(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_ENDING.search(value[-16:])))


def texts_in(value: Any, levels: int) -> Iterator[str]:
    """Yields all that may name a file in a value, down to so many levels of lists and mappings."""
    if isinstance(value, (str, os.PathLike)):
        yield str(value)
    elif levels and isinstance(value, Mapping):
        for item in value.values():
            yield from texts_in(item, levels - 1)
    elif levels and isinstance(value, (list, tuple)) and not _is_numbers(value):
        for item in value:
            yield from texts_in(item, levels - 1)


def _is_numbers(items: list[Any] | tuple[Any, ...]) -> bool:
    """Tells by its first items whether a list holds numbers, and so can be skipped."""
    return all(isinstance(item, (int, float)) for item in items[:8])


def stem(path: str) -> str:
    """Returns a file's name without folder and ending: `scans/a.nii.gz` gives `a`."""
    return _ENDING.sub("", re.split(r"[/\\]", path.rstrip("/\\"))[-1])
