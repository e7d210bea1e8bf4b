"""Finds the columns that behave like a subject's id: many values, a few cases each, and no label or measurement.

A forgotten `groups` inflates every score in silence. This is a guess that leads to a warning, and false warnings
teach people to ignore true ones, so each rule asks for something that labels, sites and measurements seldom show.
"""

from __future__ import annotations

import itertools
import math
import numbers
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from foldrunner.core.options.matching import simplified
from foldrunner.data.cases import is_missing
from foldrunner.data.names import is_file_name, is_fold_name, is_id_name, is_patient_name, is_side_name, words

# Values alone cannot tell many classes or ages from as many subjects, so one of these words rules a column out.
_OTHER_MEANING = re.compile(
    r"""(label|class|classname|categor(y|ie)|target|y|dx|diagnos[ie]|icd|finding|disease|species|breed|type|kind
    |cohort|arm|treatment|condition|task|grade|stage|tnm|klasse|befund|synset|wnid
    |vendor|manufacturer|protocol|batch|version
    |country|state|city|region|location|zip|zipcode|postcode
    |rater|reader|annotator|observer|radiologist|operator|atlas|template
    |age|alter|weight|gewicht|height|größe|groesse|width|depth|length|size|shape|area|bmi|dose|score|count|total|rate
    |voxel|pixel|diameter|thickness|pressure|temperature|level|price|mm|cm|ml|kg
    |date|datum|time|timestamp|timepoint|year|jahr|month|week|day|hour|duration|survival
    |slice|frame|instance|channel|position|row|col|column|x|z|fold|kfold|split|seed
    |note|comment|description|text)(e?s)?""",
    re.VERBOSE,
)
# A study has few of these, so here the values can overrule the name: a `hospital_number` is often a patient's.
_SITE = re.compile(
    r"(site|cent(er|re)|hospital|clinic|ward|institution|scanner|device|model|klinik|standort|zentrum)s?"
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
_FEWEST_SUBJECTS = 4
_MANY_SUBJECTS = 8
_MORE_THAN_SITES = 30  # values
_SMALLEST_CLASS = 5  # cases: with fewer, a class could hardly be learnt and validated
_MOST = 0.8  # of a column's values; not all, as a stray word turns a column of numbers into text
_BEYOND_CHANCE = 1e-6  # small, as every column of numbers is tried against every trait


def subject_ids(
    name: Any, column: list[Any], groups: list[Any] | None, traits: Sequence[list[Any]], is_only_target: bool
) -> list[Any] | None:
    """Each case's subject, if this column seems to tell it.

    Args:
        traits: What `trait_columns` gives for the table.
        is_only_target: No other column can hold the label.
    """
    if any(map(_OTHER_MEANING.fullmatch, words(name))):
        return None
    ids = _as_ids(column)
    if _is_named_as_site(name) and not _are_too_many_for_sites(ids):
        return None
    known = _independent_ids(ids, groups)
    values = list(known.values())
    sizes = Counter(values)
    if not _FEWEST_SUBJECTS <= len(sizes) < len(values):
        return None
    if max(sizes.values()) > max(len(values) / 3, 2):  # no one subject has over a third of the cases
        return None
    are_many = len(sizes) >= _MANY_SUBJECTS
    have_few_each = len(values) / len(sizes) <= len(sizes)
    if is_id_name(name) and "name" not in words(name):
        return ids if are_many or have_few_each else None
    if not (are_many and have_few_each):
        return None
    if is_only_target and min(sizes.values()) >= _SMALLEST_CLASS:
        return None

    texts = [str(value) for value in sizes]
    if _count_matches(_WHOLE, texts) >= _MOST * len(texts):
        is_subject = simplified(name) not in _SAVED_INDEX and _numbers_are_ids(known, traits)
    elif sum(bool(re.search(r"\d", text)) for text in texts) * 2 > len(texts):
        is_subject = _count_matches(_CODE, texts) >= _MOST * len(texts)
    else:  # names of people, or of things
        is_regular = _are_listed_together(values, sizes) or len(set(sizes.values())) == 1
        is_subject = is_regular and all(len(text.split()) <= 3 for text in texts)
    return ids if is_subject else None


def trait_columns(columns: Iterable[list[Any]]) -> list[list[Any]]:
    """The columns with a handful of values, such as sex or diagnosis, on which a subject's cases may agree."""
    traits = []
    for column in columns:
        try:
            if 1 < len(set(column)) < _MANY_SUBJECTS:
                traits.append(column)
        except TypeError:  # lists or arrays
            continue
    return traits


def only_target(names: Iterable[Any], columns: Mapping[Any, list[Any]]) -> Any:
    """The name of the one column that a table has beside its images, ids and folds. It is likely the label."""
    images, others = [], []
    for name in names:
        if name in columns and is_file_name(columns[name][0]):
            images.append(name)
        elif not (is_id_name(name) or is_fold_name(name) or is_side_name(name) or simplified(name) in _SAVED_INDEX):
            others.append(name)
    # A second file may be a mask, and so the label.
    return others[0] if len(images) == len(others) == 1 else None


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


def _count_matches(pattern: re.Pattern[str], texts: list[str]) -> int:
    return sum(bool(pattern.fullmatch(text)) for text in texts)


def _is_named_as_site(name: Any) -> bool:
    """`hospital_id` and `patient_site` are; `hospital_mrn` and `site_subject_id` go on to name a patient."""
    named = words(name)
    sites = [at for at, word in enumerate(named) if _SITE.fullmatch(word)]
    return bool(sites) and not is_patient_name("".join(named[sites[-1] + 1 :]))


def _are_too_many_for_sites(ids: list[Any]) -> bool:
    """As are 40 values with up to 5 cases each, or 400 with up to 50."""
    known = [value for value in ids if value is not None]
    count = len(set(known))
    return count >= _MORE_THAN_SITES and len(known) / count <= count / 8


def _independent_ids(ids: list[Any], groups: list[Any] | None) -> dict[int, Any]:
    """The known ids by case. What is equal within a group, such as a patient's weight, counts once for that group."""
    known = {}
    seen = set()
    for case, value in enumerate(ids):
        if groups and case < len(groups):  # a list's test cases come last, and have no group
            if (value, groups[case]) in seen:
                continue
            seen.add((value, groups[case]))
        if value is not None:
            known[case] = value
    return known


def _are_listed_together(values: list[Any], sizes: Counter[Any]) -> bool:
    """Each value's cases are in a row, and enough values repeat for that to mean something."""
    runs = sum(1 for _ in itertools.groupby(values))
    return runs == len(sizes) and len(values) >= 1.25 * runs


def _numbers_are_ids(known: dict[int, Any], traits: Sequence[list[Any]]) -> bool:
    """Whole-number measurements repeat by chance. Ids repeat in a way that chance does not explain."""
    as_number = {value: int(value) for value in set(known.values()) if _WHOLE.fullmatch(str(value))}
    whole = {case: as_number[value] for case, value in known.items() if value in as_number}
    if min(as_number.values()) < 0:
        return False
    return _are_serial_numbers(list(whole.values())) or any(_share_trait(whole, trait) for trait in traits)


def _share_trait(ids: dict[int, int], trait: list[Any]) -> bool:
    """Whether equal numbers always agree on the trait, although neighbouring numbers do not.

    A measurement can decide a trait too, as a score does a diagnosis, but then its neighbours agree.
    """
    trait_of: dict[int, Any] = {}
    for case, number in ids.items():
        if len({trait_of.setdefault(number, trait[case]), trait[case]}) > 1:  # `!=` has no answer for pandas' NA
            return False
    counts = Counter(trait[case] for case in ids)
    chance_to_agree = sum((count / len(ids)) ** 2 for count in counts.values())
    if chance_to_agree ** (len(ids) - len(trait_of)) > _BEYOND_CHANCE:
        return False
    in_order = [trait_of[number] for number in sorted(trait_of)]
    changes = sum(len(set(pair)) > 1 for pair in itertools.pairwise(in_order))
    changes_by_chance = (1 - chance_to_agree) * len(in_order)
    # A measurement that is cut into bands changes once per band, or twice if it can be too high and too low.
    return changes > max(changes_by_chance / 2, 2 * len(counts))


def _are_serial_numbers(values: list[int]) -> bool:
    sizes = Counter(values)
    low, high = min(sizes), max(sizes)
    are_round = all(value % 5 == 0 for value in sizes)  # a setting that the table is sorted by, such as 80, 85, 90 kV
    if _are_listed_together(values, sizes) and not are_round:
        return True
    if high - low + 1 == len(sizes):  # no number is left out
        is_even = max(sizes.values()) <= 3 * len(values) / len(sizes)
        chance_of_no_gap = (1 - math.exp(-len(values) / len(sizes))) ** len(sizes)
        is_regular = len(set(sizes.values())) == 1 or (is_even and chance_of_no_gap < 0.01)
        return is_regular and (low % 100 <= 1 or low >= 1000)  # where people start to count
    # Far apart, not rounded, and yet mostly repeated.
    steps = [later - earlier for earlier, later in itertools.pairwise(sorted(sizes))]
    is_sparse = statistics.median(steps) >= 20 * math.gcd(*steps)
    return low >= 1000 and is_sparse and sum(size > 1 for size in sizes.values()) * 2 > len(sizes)
