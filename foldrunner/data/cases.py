"""Gives one view of every kind of data: a data list, a sequence, an array, a DataFrame or a dataset.

Splitting and the audit ask this view for rows and columns, and so need not know the kind, nor load any image.
"""

from __future__ import annotations

import csv
import io
import json
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.alignment import align, align_with_rows, has_index, only_counts
from foldrunner.core.options.checks import is_instance, spell
from foldrunner.core.options.matching import matching_column
from foldrunner.core.store.records import CASE_DIGEST_LENGTH
from foldrunner.core.trial.trial import take
from foldrunner.data.datalists import DataList, read_datalist
from foldrunner.data.datalists.model import resolved_rows
from foldrunner.data.names import is_id_name, is_patient_name, quoted
from foldrunner.errors import DataError, suggest
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.syntax import short_hash

Indices = NDArray[np.int64]

_MOST_CASE_DIGESTS = 20_000  # they are stored with the run
_WIDE = 50  # columns, beyond which whole numbers are features too
_EXAMPLES = 3


class Cases:
    """Holds the data of a call, and reads it by rows and columns."""

    def __init__(self, data: Any) -> None:
        self.datalist: DataList | None = None
        if isinstance(data, (str, bytes, os.PathLike)):
            self.datalist = read_datalist(data)
            data = resolved_rows(self.datalist)
        if isinstance(data, Mapping) or not hasattr(data, "__getitem__"):
            raise DataError(
                "data must be the path of a data list, or a sequence, array, DataFrame or map-style dataset with "
                f"one item per case, not a {type(data).__name__}."
            )
        self.data = data
        try:
            self.count = int(data.shape[0]) if hasattr(data, "tocsr") else len(data)
        except TypeError:
            raise DataError(f"data is a {type(data).__name__} without a length, so it cannot be split.") from None
        if self.count == 0:
            raise DataError("data is empty. If it comes from a file pattern, check the path.")
        self._is_frame = is_instance(data, "pandas", "DataFrame")
        self.name_of: Callable[[int], str] = self._own_name  # of a case, among others in a message

    def _own_name(self, index: int) -> str:
        return self.datalist.place(index) if self.datalist else f"case {index}"

    @cached_property
    def rows(self) -> Any:
        """Returns the cases as they are listed, without loading or transforming any, or `None` if it cannot."""
        data = self.data
        if self.datalist:
            return self.datalist.rows
        if is_instance(data, "monai.data", "Dataset"):
            data = getattr(data, "data", None)
            return data if isinstance(data, (list, tuple)) and len(data) == self.count else None
        if self._is_frame:
            return [dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False, name=None)]
        if is_instance(data, "pandas", "Series"):
            return data.tolist()
        return data if isinstance(data, (list, tuple, range, np.ndarray)) else None

    @property
    def resolved_rows(self) -> Any:
        """Returns `rows`, with the paths of a data list made absolute."""
        return self.data if self.datalist else self.rows

    def _each(self) -> Iterable[Any]:
        rows = self.resolved_rows
        return (self.data[index] for index in range(self.count)) if rows is None else rows

    def place(self, index: int) -> str:
        """Says where the user finds this case."""
        return f"{self.datalist.path}, {self.datalist.place(index)}" if self.datalist else f"Case {index}"

    def examples(self, indices: Sequence[int] | NDArray[Any]) -> str:
        """Names the first few of these cases, for a message."""
        return _first_few(indices, self.name_of)

    @cached_property
    def columns(self) -> list[Any]:
        if self._is_frame:
            return list(self.data.columns)
        if isinstance(self.data, np.ndarray) and self.data.dtype != object:
            return list(self.data.dtype.names or ())
        rows = () if self.rows is None or isinstance(self.rows, range) else self.rows
        return list(dict.fromkeys(key for row in rows if isinstance(row, Mapping) for key in row))

    def find_column(self, name: str) -> Any:
        return matching_column(name, self.columns)

    def column(self, name: Any, absent: Any = None) -> list[Any]:
        if self._is_frame:
            return list(self.data.iloc[:, self.columns.index(name)].tolist())
        if isinstance(self.data, np.ndarray) and self.data.dtype.names:
            return list(self.data[name].tolist())
        return [row.get(name, absent) if isinstance(row, Mapping) else None for row in self.rows]

    def column_with(self, values: list[Any]) -> str | None:
        """Returns the column from which these values were taken, as in `groups=table['patient']`."""
        for name in self.descriptive_columns:
            pairs = zip(self.column(name), values, strict=True)
            if isinstance(name, str) and all(str(own) == str(given) for own, given in pairs):
                return name
        return None

    @cached_property
    def descriptive_columns(self) -> list[Any]:
        """Returns the columns that may name a file, a subject or a fold. The others are features."""
        if self._is_frame:
            first = self.data.iloc[:1].astype(object).to_numpy()[0]
        elif self.columns and isinstance(self.rows[0], Mapping):
            first = [self.rows[0].get(name) for name in self.columns]
        else:
            return self.columns
        descriptive = []
        for name, value in zip(self.columns, first, strict=True):
            is_fraction = isinstance(value, (float, np.floating)) and value % 1 > 0
            is_feature = is_fraction or (isinstance(value, numbers.Number) and len(self.columns) > _WIDE)
            if not is_feature or _is_descriptive_name(name):
                descriptive.append(name)
        return descriptive

    def values(self, source: Any, argument: str, absent: Any = None) -> list[Any]:
        """Returns one value per case, from a column name, a function of one case, or a sequence.

        A case that lacks the named key has the value `absent`.
        """
        option = spell(argument)
        is_sequence = hasattr(source, "__len__") and not isinstance(source, (Mapping, set))
        if isinstance(source, str):
            values = self._named(source, argument, absent)
        elif callable(source):
            values = []
            for index, case in enumerate(self._each()):
                try:
                    values.append(source(case))
                except Exception as error:
                    if error.__traceback__:
                        error.__traceback__ = error.__traceback__.tb_next  # only the user's frames
                    raise DataError(f"{self.place(index)}: the {option} function failed with {error!r}") from error
        elif is_sequence and getattr(source, "ndim", 1) > 0:
            if len(source) != self.count:
                raise DataError(f"{option} has {len(source)} values, but the data has {self.count} cases.")
            source = self.aligned(source, argument)
            values = list(source.to_numpy() if is_instance(source, "pandas", "DataFrame") else source)
        else:
            raise DataError(
                f"{option} must be a column name, a sequence or a function of one case, not {quoted(source)}."
            )
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        missing = [index for index, value in enumerate(values) if is_missing(value)]
        if missing:
            wanted = spell(argument, source, quoted) if isinstance(source, str) else option
            more = f" It is the first of {len(missing):,} such cases." if len(missing) > 1 else ""
            raise DataError(f"{self.place(missing[0])} has no value for {wanted}.{more} Fill it in, or drop the case.")
        return values

    def aligned(self, values: Any, argument: str) -> Any:
        """Puts one value per case into the cases' order, if the values have a pandas index."""
        data = self.data
        if not has_index(values):
            return values
        if not has_index(data):
            column = self.find_column(values.name) if values.ndim == 1 and isinstance(values.name, str) else None
            own = None if column is None else self.column(column)
            aligned = align_with_rows(values, own, is_file=self.datalist is not None)
            if aligned is None:
                raise DataError(
                    f"The index of {spell(argument)} does not count the cases from 0, so it cannot be told which value "
                    "belongs to which case. Name a column, or pass its .to_numpy() if the order is the data's."
                )
            return aligned
        if values.index.equals(data.index) or _is_column(values, data):
            return values
        aligned = align(values, data.index, may_be_new=values.ndim == 1 and values.name is None)
        # If the data's index only counts, it may have been reset after the values were taken from the data.
        if aligned is None or (only_counts(data.index) and aligned is not values and not _is_column(aligned, data)):
            raise DataError(
                f"The index of {spell(argument)} differs from that of the data, so it cannot be told which value "
                "belongs to which case. Pass its .loc[data.index] to match by label, or its .to_numpy() if the order "
                "is the data's."
            )
        return aligned

    def _named(self, name: str, argument: str, absent: Any) -> list[Any]:
        given = spell(argument, name, quoted)
        column = self.find_column(name)
        if column is not None:
            if self.columns.count(column) > 1:
                raise DataError(f"{given} names several columns of the data. Rename all but one.")
            return self.column(column, absent)
        if self.columns:
            owner = self.datalist.path if self.datalist else "the data"
            raise DataError(f"{given} is not a column of {owner}. {suggest(name, self.columns)}")
        if self.rows is None and isinstance(first := self.data[0], Mapping):
            key = matching_column(name, list(first))
            if key is None:
                raise DataError(f"{given} is not a key of the cases. {suggest(name, first)}")
            return [case.get(key) for case in self._each()]
        raise DataError(f"{given} names a column, but the cases have none. Pass one value per case.")

    def digests(self) -> tuple[str, str]:
        """Returns the digest of the whole data, and those of the cases in one string if there are few enough."""
        digester, each = _digester(), ""
        if self.count <= _MOST_CASE_DIGESTS and self.rows is not None:
            each = "".join(_digest(row, digester)[:CASE_DIGEST_LENGTH] for row in self.rows)
        return _digest(self.datalist.rows if self.datalist else self.data, digester), each

    def each_digest(self) -> list[str]:
        digester = _digester()
        return [_digest(row, digester) for row in self.rows]

    @property
    def file_format(self) -> str:
        if self.datalist:
            return self.datalist.format
        return "csv" if self._is_frame else "json"

    def file_content(self, indices: Sequence[int]) -> bytes:
        """Writes these cases for a command to read. Values stay as they are, since no spreadsheet opens this."""
        if self._is_frame:
            return str(self.data.iloc[list(indices)].to_csv(index=False)).encode()
        chosen = take(self.data if self.rows is None else self.resolved_rows, list(indices))
        if self.file_format == "json":
            try:
                return json.dumps(list(chosen), default=_for_json, indent=1).encode()
            except TypeError as error:
                raise DataError(f"{{train}} and {{val}} are JSON files, which cannot hold a case: {error}.") from None
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(chosen)
        return text.getvalue().encode()


def _is_descriptive_name(name: Any) -> bool:
    return is_id_name(name) or is_patient_name(name) or bool(re.search("(?i)fold|split|test|val", str(name)))


def _digester() -> Digester:
    return Digester(is_replayed=lambda value: getattr(value, "__module__", "") == "__main__")


def _digest(value: Any, digester: Digester) -> str:
    try:
        return short_hash(json.dumps(value, sort_keys=True))
    except (TypeError, ValueError):
        return digester.digest(value)


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, (float, np.floating)):
        return bool(value != value)  # only NaN differs from itself
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _for_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise DataError(f"{{train}} and {{val}} are JSON files, which cannot hold a case's {type(value).__name__}.")


def _is_column(values: Any, data: Any) -> bool:
    """Tells whether the data's own column of the same name confirms this order."""
    if values.ndim != 1 or data.ndim != 2 or values.name not in data.columns.tolist():
        return False
    own, given = (one.reset_index(drop=True).astype(object) for one in (data[values.name], values))
    return bool(own.equals(given))


class Labels:
    """Numbers the values that cases hold, such as their groups or files, so that many splits are quick to check.

    There is a value per case, or per entry of `owners`, which gives its case. `None` is equal to no other value.
    """

    def __init__(self, values: Iterable[Any], owners: Sequence[int] | None = None) -> None:
        numbers: dict[Any, int] = {}
        keys = ((index,) if value is None else value for index, value in enumerate(values))
        self.codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        self.values = list(numbers)  # by code
        self._owners = None if owners is None else np.array(owners, np.int64)

    @classmethod
    def as_split_by(cls, values: list[Any]) -> Labels:
        """Numbers groups or classes, which count as equal where they do for a splitter."""
        return cls(group_labels(values).tolist())

    def counts(self, side: Indices) -> Indices:
        """Counts how often these cases hold each value, by code."""
        entries = side if self._owners is None else np.isin(self._owners, side)
        return np.bincount(self.codes[entries], minlength=len(self.values))

    def shared(self, one: Indices, other: Indices) -> Indices:
        """Returns the codes of the values that both sets of cases hold."""
        return np.flatnonzero((self.counts(one) > 0) & (self.counts(other) > 0))

    def holders(self, codes: Indices) -> Indices:
        """Returns the cases that hold any of these codes."""
        entries = np.flatnonzero(np.isin(self.codes, codes))
        return entries if self._owners is None else np.unique(self._owners[entries])

    def examples(self, codes: Indices, value_of: Callable[[int], Any] | None = None) -> str:
        """Names the first few of these values, for a message."""
        value = value_of or self.values.__getitem__
        return _first_few(codes, lambda code: quoted(value(code)))


def _first_few(numbers: Sequence[int] | NDArray[Any], name_of: Callable[[int], str]) -> str:
    """Lists the first few as `listing` does, without naming the rest, which may be millions."""
    rest = f", and {len(numbers) - _EXAMPLES:,} more" if len(numbers) > _EXAMPLES else ""
    return ", ".join(map(name_of, numbers[:_EXAMPLES])) + rest


def group_labels(values: list[Any]) -> NDArray[Any]:
    """Returns the values as scikit-learn would see them. Mixed types and tuples become text: 7 and '7' are one."""
    kinds = {type(value) for value in values}
    return np.asarray(values if kinds <= {int, float, bool} else [str(value) for value in values])
