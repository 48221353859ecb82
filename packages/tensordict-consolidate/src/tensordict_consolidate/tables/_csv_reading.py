"""Reads CSV files as people save them. Where two readings differ, it asks instead of guessing."""

from __future__ import annotations

import functools
import io
import itertools
import re
import warnings
from typing import Any

from tensordict_consolidate.common.errors import FormatError, brief
from tensordict_consolidate.tables._csv_layout import (
    MISSING,
    NOT_FINITE,
    SEPARATORS,
    Row,
    find_layout,
    find_separator,
    first_rows,
    lines_of,
)
from tensordict_consolidate.tables._csv_writing import NULL, TOTAL, matches, unguarded
from tensordict_consolidate.tables._entries import EXACT_INTEGERS, Columns, Reader
from tensordict_consolidate.tables._frames import read_frame
from tensordict_consolidate.tables._io import (
    name_of,
    pa,
    pc,
    pcsv,
    pd,
    read_text,
    take_file_options,
)
from tensordict_consolidate.tables._json import numbers_of

_SPACES = r" '\x{2019}\x{a0}\x{202f}"
# By decimal mark, what may stand between thousands, and a number. With a leading zero it is a code.
_GROUP_MARKS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
# Only commas set off two digits, as in India. With dots or spaces that is a version or a telephone.
_HIGH_GROUPS = {
    ".": rf"(?:,\d\d|{_GROUP_MARKS['.']}\d\d\d)",
    ",": rf"(?:{_GROUP_MARKS[',']}\d\d\d)",
}
_NUMBERS = {
    mark: rf"[+\-\x{{2212}}]?(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}{_HIGH_GROUPS[mark]}*{group}\d\d\d)"
    rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?|{NOT_FINITE}"
    for mark, group in _GROUP_MARKS.items()
}
# An IPv4 address is text, although its dots may stand where those between thousands would.
_ADDRESS = r"\.".join([r"(?:25[0-5]|(?:2[0-4]|1\d|[1-9])?\d)"] * 4)
_BOOLEAN = "(?i:true|false)"
# So many cells tell that a column is text, which spares matching the others.
_FIRST_CELLS = 64
_ANY_NUMBER = "|".join(_NUMBERS.values())
_OWN_OPTIONS = ("names", "usecols", "nrows")


def read_csv(
    path: Any,
    how: dict[str, Any],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    skiprows: Any = None,
    skipfooter: int | None = None,
    **options: Any,
) -> Any:
    """Read a header and rows. With options, or values, that only pandas takes, it does that."""
    source, text = name_of(path), read_text(path, **take_file_options(options))
    sep = options.pop("delimiter", sep)
    names, usecols, nrows = map(options.get, _OWN_OPTIONS)
    if names is not None and options.get("header") is None:
        options.pop("header", None)
    has_names = usecols is None or (isinstance(usecols, list) and {*map(type, usecols)} == {str})
    is_simple = has_names and len(sep or ",") == 1 and isinstance(skiprows, int | None)
    if nrows is not None and (nrows < 0 or skipfooter):
        raise ValueError(f"nrows must be 0 or more, and goes without skipfooter. Got {nrows}.")
    if options.keys() - _OWN_OPTIONS or not is_simple:
        sep = sep or find_separator(text, SEPARATORS, 0)[0]
        options |= {"sep": sep, "decimal": decimal or ".", "skiprows": skiprows}
        options |= {"skipfooter": skipfooter, "engine": "python"} if skipfooter else {}
        frame = pd.read_csv(io.StringIO(text), **{"dtype_backend": "pyarrow"} | options)
        for name, series in frame.items() if isinstance(frame, pd.DataFrame) else ():
            if series.dtype == pd.ArrowDtype(pa.null()):
                frame[name] = series.astype(pd.ArrowDtype(pa.float64()))
            if series.dtype in (pd.ArrowDtype(pa.string()), pd.ArrowDtype(pa.large_string())):
                frame[name] = pd.arrays.ArrowExtensionArray(unguarded(pa.array(series)))
        return read_frame(frame, how, source)
    if decimal not in (None, *_NUMBERS):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    if names is None:
        sep, header = find_layout(text, source, sep, skiprows)
    else:
        header = Row(list(map(str, names)), skiprows or 0)
        sep = sep or find_separator(text, SEPARATORS, header.line)[0]
    if nrows and len(rows := first_rows(text, sep, header.line, nrows)) == nrows:
        text = "".join(itertools.islice(lines_of(text), rows[-1].line))
    text = text.rstrip("\r\n\x1a")
    for _ in range(skipfooter or 0):
        text = text[: max(text.rfind("\n"), text.rfind("\r"), 0)].rstrip("\r\n")
    table = _tidied(_cells(text, source, sep, header), header)[:nrows]
    if skipfooter is None and nrows is None:
        _refuse_footer(table, source)
    if absent := set(usecols or ()).difference(table.column_names):
        raise ValueError(f"{source} has no column {min(absent)!r}, only {table.column_names}.")
    has_points = decimal == "." or (
        decimal is None and sep != ";" and (sep == "," or "," not in text)
    )
    pairs = [p for p in zip(table.column_names, table.columns) if not usecols or p[0] in usecols]
    columns = [_Column(name, cells, source, decimal, has_points) for name, cells in pairs]
    settled = {column.marks[0] for column in columns if len(column.marks) == 1}
    values: Columns = [(column.name, column.values(sep, settled), {}) for column in columns]
    return Reader(source, **how).tree(values, [len(table)])


def _cells(text: str, source: str, sep: str, header: Row) -> Any:
    """Return all that is below the header, as a table of text."""
    start = sum(map(len, itertools.islice(lines_of(text), header.line)))
    names, faults = [str(place) for place in range(len(header.cells))], []

    def skip_if_empty(row: Any) -> str:
        if not row.text.strip(sep + " \t"):
            return "skip"
        faults.append(
            f"the row {brief(row.text)} has {row.actual_columns} cell(s), and the header "
            f"{brief(header.cells)} has {len(names)}"
        )
        return "error"

    # The last row is ours. It does not arrive if a quote was left open.
    data = "\n".join([text[start:], sep.join(["\0"] * len(names)), ""]).encode()
    try:
        table = pcsv.read_csv(
            pa.py_buffer(data),
            pcsv.ReadOptions(
                use_threads=False, block_size=min(len(data), 1 << 30), column_names=names
            ),
            pcsv.ParseOptions(
                delimiter=sep, newlines_in_values=True, invalid_row_handler=skip_if_empty
            ),
            pcsv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise FormatError(source, faults[0] if faults else str(error)) from None
    if (last := table[-1][-1].as_py()) != "\0":
        line = (last or "").partition("\n")[0]
        raise FormatError(source, f"a quote is never closed, before {brief(line)}")
    return table[:-1]


def _tidied(table: Any, header: Row) -> Any:
    """Name the columns. Leave out empty rows and columns, and spaces that line the cells up."""
    names, columns = header.cells, table.columns
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        names = [name.strip().strip('"') for name in names]
        trim = functools.partial(pc.replace_substring_regex, replacement=r"\1\2")
        columns = [trim(column, r'(?s)^ *(?:"(.*)"|(.*?)) *$') for column in columns]
    is_filled = [pc.invert(pc.utf8_is_space(column)).fill_null(False) for column in columns]
    names = unguarded(pa.array([name.strip() or None for name in names], pa.string())).to_pylist()
    kept = [n for n, name in enumerate(names) if name is not None or pc.any(is_filled[n]).as_py()]
    names = [f"Unnamed: {n}" if names[n] is None else names[n] for n in kept]
    table = pa.table([columns[n] for n in kept], names=names)
    return table.filter(functools.reduce(pc.or_, is_filled))


def _refuse_footer(table: Any, source: str) -> None:
    """Spreadsheets fill a total or a note up with separators, so that it looks like a row."""
    if len(table) < 2 or table.num_columns < 2:
        return
    first, *rest = [column[-1].as_py() for column in table.columns]
    has_no_other_gap = all(column.null_count == 1 for column in table.columns[1:])
    is_note = " " in (first or "") and len(rest) > 1 and has_no_other_gap and {*rest} == {None}
    if is_note or re.fullmatch(TOTAL, first or ""):
        cause = f"its last row, {brief(first)}, looks like a total or a note"
        raise FormatError(source, f"{cause}. Pass skipfooter=1 if it is one, and else 0")


def _all(text: Any, pattern: str) -> bool:
    """Tell whether every cell that is not null matches."""
    return bool(pc.all(matches(text, pattern), min_count=0).as_py())


def _without(text: Any, pattern: str) -> Any:
    return pc.if_else(matches(text, pattern), None, text)


def _present(text: Any) -> Any:
    return _without(pc.utf8_trim_whitespace(text), MISSING)


def _plain_numbers(text: Any) -> Any:
    """Return numbers that are written as programs write them, without matching each, or None."""
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    starts = pc.binary_slice(text.cast(pa.large_binary()), 0, 2).unique().drop_null().to_pylist()
    # A code is text, and Arrow takes no integer with a plus sign.
    is_special = any(re.match(rb"0\d|\+", start) for start in starts)
    if is_special or not (pc.max(pc.abs(numbers)).as_py() or 0) < EXACT_INTEGERS:
        return None
    try:
        text[:_FIRST_CELLS].cast(pa.int64())
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        return numbers


class _Column:
    """The cells under one name. With ``has_points``, a point is known to be a decimal mark.

    Attributes:
        marks: The decimal marks with which each cell is a number, or missing.
    """

    def __init__(
        self, name: str, text: Any, source: str, decimal: str | None, has_points: bool
    ) -> None:
        self.name, self._text, self._source, self._decimal = name, text, source, decimal
        first = _present(text[:_FIRST_CELLS]).drop_null()
        if len(first):
            self._is_text = not pc.any(matches(first, f"{_ANY_NUMBER}|{_BOOLEAN}")).as_py()
        else:  # Quotes around nothing are empty text, unless there are numbers too.
            self._is_text = bool(pc.all(pc.equal(_without(text, NULL), "")).as_py())
        self._plain = _plain_numbers(text) if has_points and not self._is_text else None
        if self._plain is not None or self._is_text:
            self.marks = (
                ["."] if self._plain is not None and self._plain.type == pa.float64() else []
            )
        else:
            self._present = _present(text)
            self.marks = [m for m in decimal or _NUMBERS if _all(self._present, _NUMBERS[m])]
            if self.marks == [","] and pc.all(matches(self._present, _ADDRESS)).as_py():
                self._is_text, self.marks = True, []

    def values(self, sep: str, settled: set[str]) -> Any:
        """Return numbers, booleans or text. ``settled`` has the marks that other columns need."""
        if self._plain is not None:
            return self._plain
        if not (self._is_text or self.marks) and _all(self._present, _BOOLEAN):
            return matches(self._present, "(?i:true)")
        if not self.marks:
            if not self._is_text:
                self._report_stray_words()
            return unguarded(pc.if_else(pc.equal(self._text, NULL), None, self._text))
        marks, marked = self.marks, self._present.filter(matches(self._present, ".*[.,].*"))
        if len(marks) > 1 and len(settled) == 1:
            marks = list(settled)
        elif not len(marked) or (sep != ";" and _all(marked, "[^,]*")):
            marks = marks[:1]
        # Where commas separate the cells, one inside a cell may just as well separate a list.
        if len(marked) and not self._decimal and (len(marks) > 1 or marks == [sep]):
            raise FormatError(
                self._source,
                f"the column {self.name!r} has {marked[0].as_py()!r}, which can be read in two "
                "ways. Pass decimal='.' or decimal=','",
            )
        return self._numbers(marks[0])

    def _numbers(self, mark: str) -> Any:
        text = pc.replace_substring_regex(self._present, rf"{_GROUP_MARKS[mark]}|^\+", "")
        text = pc.replace_substring(pc.replace_substring(text, mark, "."), "\u2212", "-")
        are_integers = _all(text, r"-?\d+")
        if not pc.any(matches(text, r"-?\d{19,}" if are_integers else r"-?\d{16,}")).as_py():
            return text.cast(pa.int64() if are_integers else pa.float64())
        try:
            cells = text.to_pylist()
            return numbers_of([c and (int if c.lstrip("-").isdigit() else float)(c) for c in cells])
        except ValueError:  # Python refuses thousands of digits.
            return self._text

    def _report_stray_words(self) -> None:
        present = self._present
        # A code or a guarded cell is no stray word.
        words = _without(present, rf"{_ANY_NUMBER}|\d+|'.*").drop_null()
        numbers = pc.sum(matches(present, _ANY_NUMBER), min_count=0).as_py()
        if len(words) and numbers >= len(words):
            cause = f"the column {self.name!r} has {brief(words[0].as_py())} among its numbers"
            if words[0].as_py() == self.name:
                raise FormatError(self._source, f"{cause}: the header is repeated")
            warnings.warn(f"In {self._source}, {cause}, so it is read as text.", stacklevel=6)
