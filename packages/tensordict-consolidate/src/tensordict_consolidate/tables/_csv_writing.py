"""Writes CSV files, with text that a spreadsheet leaves alone.

A cell of text that a spreadsheet would take for a formula, a number or a date is written after an
apostrophe, which reading takes off again.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from torch import Tensor

from tensordict_consolidate.common.files import local_path
from tensordict_consolidate.tables._columns import Path, no_column, with_rows
from tensordict_consolidate.tables._csv_layout import SEPARATORS, find_separator, first_rows
from tensordict_consolidate.tables._frames import flat_entries, single_values
from tensordict_consolidate.tables._io import first_line, pa, pc, take_file_options, write_text
from tensordict_consolidate.tables._json import plain_value

TOTAL = "(?i:(?:grand )?totals?:?|sum:?)"
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_PART = rf"(?:[\pP\pS\pZ\s]|[etz]|[ap]m|(?:{_MONTH})[a-z]{{0,6}})"
# The text that is written after an apostrophe. It may start with some itself.
_NOT_PLAIN = (
    rf"(?is)'*(?:\s*[=+\-@＝＋－＠].*|[\t\r].*|{_PART}*\d(?:\d|{_PART})*"  # noqa: RUF001
    rf"|\s+|{TOTAL}|\s*(?:true|false|inf|infinity|n/?a|#n/a|null|none|nan|<na>|\?)\s*)"
)
# What spreadsheets write for a missing value. Empty cells alone would not pass for a row.
NULL = "#N/A"


def write_csv(
    td: Any, path: Any, separator: str | None = None, *, sep: str = ",", **options: Any
) -> None:
    """Write a header and the rows. With ``options``, pandas lays them out."""
    found, file_options = flat_entries(with_rows(td), separator), take_file_options(options)
    if file_options.get("mode") == "a" and (stored := _stored_names(path, sep, file_options)):
        header = options.get("header")
        if {*stored} == {*found} and not isinstance(header, (list, tuple)):
            found = {name: found[name] for name in stored}
        elif (header is None and not {"columns", "index"} & {*options}) or (
            options == {"header": False} and any(n in found and not n.isdigit() for n in stored)
        ):
            raise ValueError(f"Cannot add the columns {[*found]} to {path}, which has {stored}.")
        options.setdefault("header", False)  # A second one would be read as a row.
    columns = [_cells(single_values(entry, path), path) for path, entry in found.values()]
    # The numbers of the columns are what pandas writes for a frame with no names.
    is_numbered = list(found) == list(map(str, range(len(found))))
    names = pa.array(list(found), pa.large_string())
    names = names if is_numbered else _guarded(names)
    if options and options != {"header": False}:
        frame = pa.table(columns, names=names.to_pylist()).to_pandas(integer_object_nulls=True)
        write_text(path, frame.to_csv(**{"sep": sep, "index": False} | options), **file_options)
        return
    lines = [] if options else [sep.join(_quoted(names, sep).to_pylist())]
    if columns:
        texts = [_text(column, sep) for column in columns]
        is_void = functools.reduce(pc.and_, [text.is_null() for text in texts[1:] or texts])
        texts[-1] = pc.if_else(is_void, pa.scalar(NULL, pa.large_string()), texts[-1])
        joined = pc.binary_join_element_wise(
            *texts, pa.scalar(sep, pa.large_string()), null_handling="replace"
        )
        lines += joined.to_numpy(zero_copy_only=False).tolist()
    write_text(path, "\n".join([*lines, ""]), **file_options)


def _stored_names(path: Any, sep: str, file_options: dict[str, Any]) -> list[str]:
    """Return the first row of a file: rows that are added must follow the order of its header."""
    if hasattr(path, "write") or not os.path.isfile(path := local_path(path)):
        return []
    how = {key: value for key, value in file_options.items() if key != "mode"}
    line = first_line(path, **how) if os.path.getsize(path) else ""
    cells = [cell for row in first_rows(line, sep[0], 0) for cell in row.cells]
    found, _ = find_separator(line, sep[0] + SEPARATORS, 0)
    if found != sep[0] and len(cells) == 1:
        raise ValueError(f"Cannot add rows to {path} with sep={sep!r}: it uses {found!r}.")
    return list(unguarded(pa.array(cells, pa.string())).to_pylist())


def _cells(values: Tensor | list[Any], path: Path) -> Any:
    """Return numbers as an array, and any other column as text that is safe to open."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise no_column(path, "CSV holds no complex numbers. Parquet does")
        return pa.array(values.numpy())
    if {*map(type, values)} - {str, type(None)}:
        values = [plain_value(value, path) for value in values]
    kinds = {*map(type, values)} - {type(None)}
    if kinds in ({bool}, {int}, {float}, {int, float}):
        return pa.array([None if v is None else repr(v) for v in values], pa.large_string())
    if kinds - {str}:
        raise no_column(
            path, "a column of CSV holds either text or numbers. JSON and Parquet hold more"
        )
    try:
        return _guarded(pa.array(values, pa.large_string()))
    except UnicodeError as error:
        raise no_column(path, f"its text is not valid Unicode ({error})") from None


def _guarded(text: Any) -> Any:
    return pc.if_else(matches(text, _NOT_PLAIN), _wrapped("'", text, ""), text)


def unguarded(text: Any) -> Any:
    """Take off the apostrophes that writing has added."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.if_else(matches(text, f"'{_NOT_PLAIN}"), pc.utf8_slice_codeunits(text, 1), text)


def _wrapped(before: str, text: Any, after: str) -> Any:
    before, after, nothing = [pa.scalar(part, text.type) for part in (before, after, "")]
    return pc.binary_join_element_wise(before, text, after, nothing)


def _quoted(text: Any, sep: str) -> Any:
    marks = "".join(rf"\x{{{ord(mark):x}}}" for mark in SEPARATORS + sep)
    needs_quotes = pc.match_substring_regex(text, rf'["\r\n{marks}]|^[\s\x{{feff}}]|[\s\x1a]$|^$')
    return pc.if_else(needs_quotes, _wrapped('"', pc.replace_substring(text, '"', '""'), '"'), text)


def _text(column: Any, sep: str) -> Any:
    if pa.types.is_large_string(column.type):
        return _quoted(column, sep)
    text = column.cast(pa.large_string())
    if pa.types.is_floating(column.type):
        return pc.if_else(matches(text, r"-?\d+"), _wrapped("", text, ".0"), text)
    return pc.utf8_capitalize(text) if pa.types.is_boolean(column.type) else text


def matches(text: Any, pattern: str) -> Any:
    """Tell for each cell whether all of it matches."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$")
