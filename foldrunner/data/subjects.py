"""Finds the columns that behave like a subject's id: many values, a few cases each, and no label or measurement."""

from __future__ import annotations

import itertools
import math
import numbers
import re
import statistics
from collections import Counter
from typing import Any

from foldrunner.data.cases import is_missing
from foldrunner.data.names import is_file_name, is_id_name, simplified, words

# Values alone cannot tell twenty sites or ages from twenty subjects, so a word of the name can rule a column out.
_OTHER_MEANING = re.compile(
    r"""(label|class|classname|categor(y|ie)|target|y|dx|diagnos[ie]|icd|finding|disease|species|breed|type|kind
    |cohort|arm|treatment|condition|task|grade|stage|tnm|klasse|befund
    |site|cent(er|re)|hospital|clinic|ward|institution|scanner|device|model|vendor|manufacturer|protocol|batch|version
    |country|state|city|region|location|zip|zipcode|postcode|klinik|standort|zentrum
    |rater|reader|annotator|observer|radiologist|operator|atlas|template
    |age|alter|weight|gewicht|height|größe|groesse|width|depth|length|size|shape|area|bmi|dose|score|count|total|rate
    |voxel|pixel|diameter|thickness|pressure|temperature|level|price|mm|cm|ml|kg
    |date|datum|time|timestamp|timepoint|year|jahr|month|week|day|hour|duration|survival
    |slice|frame|instance|channel|position|row|col|column|x|z|fold|kfold|split|seed
    |note|comment|description|text)(e?s)?""",
    re.VERBOSE,
)
_SAVED_INDEX = ("index", "idx", "unnamed0", "level0")
_UNKNOWN = {"", "unknown", "none", "missing", "na", "nan", "null", "n/a", "not available", "other"}
_CODE = re.compile(
    r"""[^\W\d][\w.:/-]*(\ [\w-]+)?  # P017, HAM_0000118, Mouse 4
    |0\d+|\d{3,}|\d+(\.\d+){3,}  # 007, a DICOM UID
    |(?=.*[a-f])[0-9a-f-]{8,}  # a hash
    |\d+_\w+|\d{1,3}-\d{3,}  # 002_S_0295, 01-003, but no date, range or quantity""",
    re.VERBOSE,
)
_SUBJECT_IN_PATH = re.compile(r"(?<![a-z])(?:patient|subject|subj|sub|participant|person)[-_]?\d+", re.IGNORECASE)
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FEWEST, _MANY = 4, 8  # subjects
_MOST = 0.8  # of a column's values


def subject_ids(name: Any, column: list[Any], groups: list[Any] | None) -> list[Any] | None:
    """Each case's subject, if this column seems to tell it."""
    if any(map(_OTHER_MEANING.fullmatch, words(name))):
        return None
    ids = _as_ids(column)
    # What is equal within a group, such as a patient's weight, repeats only if other groups have it too.
    units = ids
    if ids and groups:
        units = [value for value, _ in dict.fromkeys(zip(ids, groups, strict=False))] + ids[len(groups) :]
    known = [value for value in units if value is not None]
    sizes = Counter(known)
    if not _FEWEST <= len(sizes) < len(known) or max(sizes.values()) > max(len(known) / 3, 2):
        return None
    are_many = len(sizes) >= _MANY
    have_few_each = len(known) / len(sizes) <= len(sizes)
    if is_id_name(name) and "name" not in words(name):
        return ids if are_many or have_few_each else None
    if not (are_many and have_few_each):
        return None

    texts = [str(value) for value in sizes]
    if sum(bool(_WHOLE.fullmatch(text)) for text in texts) >= _MOST * len(texts):  # one word leaves a column text
        as_number = {value: int(value) for value in sizes if _WHOLE.fullmatch(str(value))}
        whole = [as_number[value] for value in known if value in as_number]
        is_subject = simplified(name) not in _SAVED_INDEX and _are_serial_numbers(whole, Counter(whole))
    elif sum(bool(re.search(r"\d", text)) for text in texts) * 2 > len(texts):
        is_subject = sum(bool(_CODE.fullmatch(text)) for text in texts) >= _MOST * len(texts)
    else:  # names of people, or of things
        is_regular = _are_listed_together(known, sizes) or len(set(sizes.values())) == 1
        is_subject = is_regular and all(len(text.split()) <= 3 for text in texts)
    return ids if is_subject else None


def subjects_in_paths(column: list[Any]) -> list[Any] | None:
    """The `patient00001` of `train/patient00001/study1/view1.jpg`."""
    ids = []
    for value in column:
        if not (is_file_name(value) and (found := _SUBJECT_IN_PATH.findall(str(value)))):
            return None
        ids.append(found[-1])
    return ids if len(set(ids)) > 1 else None


def _as_ids(column: list[Any]) -> list[Any]:
    """Empty if a value cannot be an id: a fraction, a file, a list."""
    try:
        meaning: dict[Any, Any] = dict.fromkeys(column)
    except TypeError:
        return []
    for value in meaning:
        if is_missing(value):
            continue
        if isinstance(value, str) and not is_file_name(value):
            meaning[value] = None if value.lower().strip(" -?.") in _UNKNOWN else value
        elif isinstance(value, numbers.Real) and value % 1 == 0:
            meaning[value] = None if value == -1 else math.floor(value)
        else:
            return []
    return list(map(meaning.get, column))


def _are_listed_together(values: list[Any], sizes: Counter[Any]) -> bool:
    runs = sum(1 for _ in itertools.groupby(values))
    return runs == len(sizes) and len(values) >= 1.25 * runs


def _are_serial_numbers(values: list[int], sizes: Counter[int]) -> bool:
    """Whole-number measurements repeat by chance. Ids repeat in a way that chance does not explain."""
    low, high = min(sizes), max(sizes)
    if low < 0:
        return False
    if _are_listed_together(values, sizes):
        return True
    if high - low + 1 == len(sizes):  # no number is left out
        is_even = max(sizes.values()) <= 3 * len(values) / len(sizes)
        chance_of_no_gap = (1 - math.exp(-len(values) / len(sizes))) ** len(sizes)
        is_regular = len(set(sizes.values())) == 1 or (is_even and chance_of_no_gap < 0.01)
        return is_regular and (low % 100 <= 1 or low >= 1000)
    # Far apart, not rounded, and yet mostly repeated.
    steps = [later - earlier for earlier, later in itertools.pairwise(sorted(sizes))]
    is_sparse = statistics.median(steps) >= 20 * math.gcd(*steps)
    return low >= 1000 and is_sparse and sum(size > 1 for size in sizes.values()) * 2 > len(sizes)
