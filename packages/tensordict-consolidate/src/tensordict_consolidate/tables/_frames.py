"""Data frames, and the columns of single values that they have in common with CSV."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.tables._columns import (
    Path,
    in_common_dtype,
    named_entries,
    no_column,
    with_rows,
)
from tensordict_consolidate.tables._entries import Columns, Reader
from tensordict_consolidate.tables._io import pa, pd
from tensordict_core.backend import Entry, is_branch, is_dense_tensor


def single_values(entry: Entry, path: Path) -> Tensor | list[Any]:
    """Return the number or the object that an entry has in each row."""
    if is_branch(entry):
        raise no_column(path, "a nested tensordict requires a separator, as in separator='.'")
    if not isinstance(entry, Tensor):
        return list(entry.tolist())
    if not is_dense_tensor(entry) or entry.ndim != 1:
        raise no_column(
            path,
            "Only 1D tensors have one number in each row, as this kind of table needs. Parquet "
            "and Arrow keep features and jagged rows",
        )
    check_storable(entry, path)
    return in_common_dtype(entry)


def flat_entries(td: Any, separator: str | None) -> dict[str, tuple[Path, Entry]]:
    """Act as ``named_entries``, without the levels that hold nothing."""
    found = named_entries(td, separator).items()
    return {name: (p, e) for name, (p, e) in found if not is_branch(e) or e._keys()}


def to_frame(td: Any, separator: str | None) -> Any:
    """Return a ``pandas.DataFrame`` with a copy of the values."""
    td, columns = with_rows(td), {}
    for name, (path, entry) in flat_entries(td, separator).items():
        is_record = is_branch(entry) and entry._is_tensorclass
        values = list(entry.unbind(0)) if is_record else single_values(entry, path)
        if isinstance(values, Tensor):
            columns[name] = pd.Series(values.numpy(), copy=True)
        else:
            # Left to itself, pandas would round large integers that have a None among them.
            dtype = None if {*map(type, values)} == {str} else object
            columns[name] = pd.Series(np.fromiter(values, object, len(values)), dtype=dtype)
    return pd.DataFrame(columns, pd.RangeIndex(len(td)), copy=False)


def read_frame(frame: Any, how: dict[str, Any], source: str = "the frame") -> Any:
    """Return a tensordict with a copy of the columns. ``how`` has the options of a ``Reader``."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"Expected a pandas.DataFrame, got {type(frame).__name__}.")
    reader = Reader(source, copy=True, **how)
    columns: Columns = [(str(name), _column(series, reader), {}) for name, series in frame.items()]
    return reader.tree(columns, [len(frame)])


def _column(series: Any, reader: Reader) -> Any:
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.cat.codes
        if reader.nulls != "keep":
            return pa.array(series, mask=series.to_numpy() < 0)
    if series.dtype == object:
        # NaN, NaT and NA are missing to pandas, as None is.
        return (series if reader.nulls == "keep" else series.where(series.notna(), None)).tolist()
    kind = series.dtype.kind if isinstance(series.dtype, np.dtype) else "O"
    # NaN is how pandas says that a float is missing.
    if kind in "biuc" or (kind == "f" and reader.nulls == "keep" and reader.dtype is None):
        return torch.from_numpy(series.to_numpy(series.dtype.newbyteorder("="), copy=True))
    try:
        array = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError):  # Such as a sparse column.
        return _column(pd.Series(np.asarray(series)), reader)
    # Periods and intervals come as the integers and the pairs that they are stored as.
    is_foreign = isinstance(array.type, pa.ExtensionType)
    return _column(series.astype(object), reader) if is_foreign else array
