"""Stored runs with a prediction per case, for studies that would take too many processes to produce."""

from dataclasses import replace

import numpy as np

from foldrunner.core.store.case_table import CaseTable, write_case_table
from foldrunner.core.store.predictions import write_predictions
from foldrunner.core.store.records import DataInfo, TrialRef
from support.stored import StoredRun


def predicted(values, *, key="dice", folds=2, groups=None, columns=None, path="run"):
    """`values` has an array per config's name, with a row per repeat if several. Without `key`, they are saved bare."""
    arrays = [np.atleast_2d(one) for one in values.values()]
    repeats, count = arrays[0].shape
    stored = StoredRun(
        [{"model": name} for name in values], folds, repeats, (count - count // folds, count // folds), path
    )
    stored.folder.write_manifest(replace(stored.folder.manifest(), data=DataInfo(count, "", "", "")))
    codes = None if groups is None else [int(group) for group in groups]
    write_case_table(stored.folder, CaseTable(columns or {}, codes))
    fold_of_case = np.array(codes or range(count)) % folds
    for config, array in enumerate(arrays):
        for position, split in enumerate(stored.splits):
            indices = np.flatnonzero(fold_of_case == split.fold)
            numbers = array[split.repeat, indices]
            stored.attempt(config, position, metrics={key or "score": float(np.nanmean(numbers))})
            saved = [{key: number} for number in numbers.tolist()] if key else numbers.tolist()
            write_predictions(stored.folder.trial(TrialRef(stored.configs[config], split).id), indices.tolist(), saved)
    return stored
