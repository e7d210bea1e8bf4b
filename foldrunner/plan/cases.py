"""One view of every kind of data that `run_folds` takes."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from foldrunner.errors import DataError, suggest
from foldrunner.plan.digest import Digester
from foldrunner.plan.syntax import short_hash
from foldrunner.worker.cases import take

CASE_DIGEST_LENGTH = 8
_MOST_CASE_DIGESTS = 20_000


class Cases:
    def __init__(self, data: Any) -> None:
        if isinstance(data, (str, bytes, os.PathLike)):
            raise DataError(
                f"data={data!r} is a path. Read the list yourself, as with pandas.read_csv(), and pass that."
            )
        if isinstance(data, Mapping) or not hasattr(data, "__getitem__"):
            raise DataError(
                "data must be a sequence, array, DataFrame or map-style dataset with one item per case, "
                f"not a {type(data).__name__}."
            )
        self.data = data
        try:
            self.count = int(data.shape[0]) if hasattr(data, "tocsr") else len(data)
        except TypeError:
            raise DataError(f"data is a {type(data).__name__} without a length, so it cannot be split.") from None
        if self.count == 0:
            raise DataError("data is empty. If it comes from a file pattern, check the path.")

    def _rows(self) -> Any:
        """The cases as they are listed, without loading or transforming any. `None` if that cannot be had."""
        data = self.data
        if isinstance(data, getattr(sys.modules.get("monai.data"), "Dataset", ())):
            data = getattr(data, "data", None)
            return data if isinstance(data, (list, tuple)) and len(data) == self.count else None
        if isinstance(data, pd.DataFrame):
            return data.to_dict("records")
        if isinstance(data, pd.Series):
            return data.tolist()
        return data if isinstance(data, (list, tuple, range, np.ndarray)) else None

    def _each(self) -> Any:
        rows = self._rows()
        return (self.data[index] for index in range(self.count)) if rows is None else rows

    def columns(self) -> list[Any]:
        if isinstance(self.data, pd.DataFrame):
            return list(self.data.columns)
        if isinstance(self.data, np.ndarray):
            return list(self.data.dtype.names or ())
        rows = self._rows()
        return list(dict.fromkeys(key for row in rows or () if isinstance(row, Mapping) for key in row))

    def values(self, source: Any, argument: str) -> list[Any]:
        """One value per case, from a column name, a function of one case, or a sequence."""
        if isinstance(source, str):
            values = self._column(source, argument)
        elif callable(source):
            values = []
            for index, case in enumerate(self._each()):
                try:
                    values.append(source(case))
                except Exception as error:
                    raise DataError(f"The {argument} function failed on case {index}: {error!r}") from error
        elif hasattr(source, "__len__") and not isinstance(source, (Mapping, set)):
            values = source.tolist() if hasattr(source, "tolist") else list(source)
            if len(values) != self.count:
                raise DataError(f"{argument} has {len(values)} values, but the data has {self.count} cases.")
        else:
            raise DataError(f"{argument} must be a column name, a sequence or a function of one case, not {source!r}.")
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for index, value in enumerate(values):
            if not isinstance(value, (list, tuple)) and (pd.isna(value) or str(value).strip() == ""):
                raise DataError(
                    f"Case {index} has no value for {argument}" + (f"={source!r}." if isinstance(source, str) else ".")
                )
        return values

    def _column(self, name: str, argument: str) -> list[Any]:
        columns = self.columns()
        if name in columns and isinstance(self.data, (pd.DataFrame, np.ndarray)):
            return list(self.data[name].tolist())
        if name in columns:
            return [row.get(name) if isinstance(row, Mapping) else None for row in self._rows()]
        if columns:
            raise DataError(f"{argument}={name!r} is not a column of the data. {suggest(name, columns)}")
        if self._rows() is None and isinstance(first := self.data[0], Mapping) and name in first:
            return [case.get(name) for case in self._each()]
        raise DataError(f"{argument}={name!r} names a column, but the cases have none. Pass one value per case.")

    def digests(self) -> tuple[str, str]:
        """Of the whole, and of each case in a row if there are few enough."""
        digester = Digester(is_replayed=lambda value: getattr(value, "__module__", "") == "__main__")

        def digest(value: Any) -> str:
            try:
                return short_hash(json.dumps(value, sort_keys=True))
            except (TypeError, ValueError):
                return digester.digest(value)

        rows = self._rows() if self.count <= _MOST_CASE_DIGESTS else None
        each = "".join(digest(row)[:CASE_DIGEST_LENGTH] for row in (() if rows is None else rows))
        return digest(self.data), each

    @property
    def file_format(self) -> str:
        return "csv" if isinstance(self.data, pd.DataFrame) else "json"

    def file_content(self, indices: Sequence[int]) -> bytes:
        """These cases, for a command to read."""
        if isinstance(self.data, pd.DataFrame):
            text = io.StringIO()
            self.data.iloc[list(indices)].to_csv(text, index=False, quoting=csv.QUOTE_MINIMAL)
            return text.getvalue().encode()
        rows = self._rows()
        return json.dumps(
            list(take(self.data if rows is None else rows, list(indices))), default=_for_json, indent=1
        ).encode()


def _for_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise DataError(f"{{train}} and {{val}} are JSON files, which cannot hold a case's {type(value).__name__}.")
