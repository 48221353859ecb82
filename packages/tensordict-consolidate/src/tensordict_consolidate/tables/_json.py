"""JSON files of records. Python parses them, since it rounds no integer."""

from __future__ import annotations

import datetime
import io
import itertools
import json
import re
from typing import Any

from torch import Tensor

from tensordict_consolidate.common.checks import MAX_DIMS, check_depth
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import FormatError, LimitError, brief
from tensordict_consolidate.common.values import is_plain_json
from tensordict_consolidate.tables._columns import (
    Path,
    in_common_dtype,
    named_entries,
    no_column,
    with_rows,
)
from tensordict_consolidate.tables._entries import EXACT_INTEGERS, Columns, Reader
from tensordict_consolidate.tables._frames import read_frame, to_frame
from tensordict_consolidate.tables._io import (
    name_of,
    pa,
    pd,
    read_text,
    take_file_options,
    write_text,
)
from tensordict_core.backend import Entry, is_branch, is_dense_tensor

# JSON has no such words. A reader takes null for NaN, and a number this large for infinity.
_NOT_FINITE = {"NaN": "null", "Infinity": "1e999"}
_STRING_OR_WORD = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')
_LONG_INTEGER = re.compile(r"[:,\[]\s*-?\d{16,}\s*[,\]}]")
# Records that share no keys would make a table that grows with the square of their number.
_MOST_CELLS_PER_VALUE = 1000


def write_json(
    td: Any, path: Any, separator: str | None = None, lines: bool = False, **options: Any
) -> None:
    """Write one record for each row. With ``options`` that are unknown here, pandas does it."""
    file_options, options = take_file_options(options), {"orient": "records"} | options
    if file_options.get("mode") == "a" and not lines:
        raise ValueError("mode='a' needs lines=True: an array cannot be continued.")
    if options["orient"] != "records" or options.keys() - {"orient", "indent", "force_ascii"}:
        options = {"lines": lines, "double_precision": 15} | options
        write_text(path, to_frame(td, separator).to_json(**options), **file_options)
        return
    if lines and options.get("indent"):
        raise ValueError("With lines=True a record has one line, and so no indent.")
    encode = json.JSONEncoder(
        separators=(",", ":"),
        indent=options.get("indent") or None,
        ensure_ascii=options.get("force_ascii", True),
    ).encode
    records = _records(with_rows(td), separator, ())
    text = "".join([f"{encode(record)}\n" for record in records]) if lines else encode(records)
    if any(word in text for word in _NOT_FINITE):
        text = _STRING_OR_WORD.sub(lambda found: _NOT_FINITE.get(found[0], found[0]), text)
    write_text(path, text, **file_options)


def _records(node: Any, separator: str | None, above: Path) -> list[dict[str, Any]]:
    found = named_entries(node, separator, above)
    columns = [_values(entry, path) for path, entry in found.values()]
    return [dict(zip(found, row)) for _, *row in zip(range(len(node)), *columns)]


def _values(entry: Entry, path: Path) -> list[Any]:
    if is_branch(entry):
        return _records(entry._snapshot(), None, path)
    if not isinstance(entry, Tensor):
        return [v if type(v) is str else plain_value(v, path) for v in entry.tolist()]
    if entry.is_nested:
        return [_values(row, path) for row in entry.unbind(0)]
    if not is_dense_tensor(entry) or entry.is_complex():
        raise no_column(path, "JSON holds no complex or unbatched tensor. Parquet does")
    check_storable(entry, path)
    return in_common_dtype(entry).tolist()


def plain_value(value: Any, path: Path) -> Any:
    """Return an object as a text file holds it. A date or a time becomes its ISO 8601 text."""
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if not is_plain_json(value):
        raise no_column(path, f"a text file would not give {brief(value)} back. Parquet would")
    return value


def read_json(path: Any, how: dict[str, Any], lines: bool = False, **options: Any) -> Any:
    """Read records, or an object of columns. Other ``options`` go to pandas."""
    source, text = name_of(path), read_text(path, **take_file_options(options))
    if options not in ({}, {"orient": "records"}, {"orient": "columns"}):
        # Left to itself, pandas would take text for numbers. Dates need that guesswork.
        guesses = any("date" in name for name in options)
        options = {"dtype": guesses, "precise_float": True} | options
        frame = pd.read_json(io.StringIO(text), lines=lines, **options)
        td = read_frame(frame, how, source)
        is_large = frame.select_dtypes("float").abs() >= EXACT_INTEGERS
        if is_large.any(axis=None) and _LONG_INTEGER.search(text):
            raise FormatError(source, "pandas would round its integers. Leave out its options")
        return td
    if lines:
        numbered = enumerate(io.StringIO(text, newline=None), 1)
        data: Any = [_parse(line, source, number) for number, line in numbered if line.strip()]
    else:
        data = _parse(text, source, 1)
    if type(data) is dict:
        data = _transposed(data, source)
    if type(data) is not list or {*map(type, data)} - {dict}:
        advice = " Leave out lines=True for one array." if lines else ""
        raise FormatError(source, f"it holds {brief(data)}, and not a list of records.{advice}")
    keys = dict.fromkeys(itertools.chain.from_iterable(data))
    if len(keys) * len(data) > _MOST_CELLS_PER_VALUE * (len(data) + sum(map(len, data))):
        raise LimitError(
            source, f"its {len(data)} records have {len(keys)} keys, and few in common"
        )
    columns: Columns = [
        (key, _column([row.get(key) for row in data], source, (key,)), {}) for key in keys
    ]
    return Reader(source, **how).tree(columns, [len(data)])


def _parse(text: str, source: str, first_line: int) -> Any:
    try:
        return _decoder.decode(text)
    except json.JSONDecodeError as error:
        line, rest = first_line + error.lineno - 1, text[error.pos : error.pos + 30]
        cause = f"line {line} is not JSON at {rest!r}: {error.msg}"
        advice = ". One record on each line needs lines=True" * (error.msg == "Extra data")
        raise FormatError(source, cause + advice) from None
    except RecursionError:
        raise LimitError(source, "it is nested too deeply") from None
    except ValueError as error:
        raise FormatError(source, str(error)) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = next(key for key, value in pairs if record.pop(key, pairs) is pairs)
        raise ValueError(f"a record has the key {brief(twice)} twice")
    return record


_decoder = json.JSONDecoder(object_pairs_hook=_unique)


def _transposed(columns: dict[str, Any], source: str) -> list[dict[str, Any]]:
    """Return the records of columns that are lists or, as pandas writes them, objects."""
    first: Any = next(iter(columns.values()), [])
    if type(first) is dict and all(
        type(c) is dict and c.keys() == first.keys() for c in columns.values()
    ):
        return [{name: column[row] for name, column in columns.items()} for row in first]
    if all(type(column) is list and len(column) == len(first) for column in columns.values()):
        return [dict(zip(columns, row)) for row in zip(*columns.values())]
    raise FormatError(
        source,
        "it holds one object, and neither records nor columns of one length. Use from_dict() on "
        "what json.load() gives, or lines=True for one record on each line",
    )


def _column(values: list[Any], source: str, path: Path, ndim: int = 1) -> Any:
    """Return an array if Arrow holds the values exactly, columns for records, else the values."""
    check_depth(path[:-1], source)
    kinds = {*map(type, values)}
    if kinds == {dict} and ndim == 1 and all(row.keys() == values[0].keys() for row in values):
        return {k: _column([row[k] for row in values], source, (*path, k)) for k in values[0]}
    if kinds == {list} and ndim < MAX_DIMS:
        inner = _column(list(itertools.chain.from_iterable(values)), source, path, ndim + 1)
        lengths = list(map(len, values))
        if isinstance(inner, list):
            return values
        if len(set(lengths)) == 1:
            return pa.FixedSizeListArray.from_arrays(inner, lengths[0])
        offsets = [0, *itertools.accumulate(lengths)]
        return pa.LargeListArray.from_arrays(offsets, inner) if ndim == 1 else values
    kinds.discard(type(None))
    return numbers_of(values) if kinds in ({bool}, {int}, {float}, {int, float}) else values


def numbers_of(values: list[Any]) -> Any:
    """Return Python numbers as an array, or as they are if that would round one."""
    for kind in (None, pa.uint64()):
        try:
            if kind is None or float not in map(type, values):
                return pa.array(values, kind)
        except (OverflowError, pa.ArrowInvalid):
            pass
    return values
