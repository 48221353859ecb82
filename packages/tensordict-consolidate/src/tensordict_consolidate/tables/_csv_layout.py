"""Finds the separator and the header of a CSV file, from its first lines."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensordict_consolidate.common.errors import FormatError, brief

SEPARATORS = ",;\t|"
# How a number is said to be missing. In a column of text, these are text.
MISSING = r"(?i:n/?a|#n/a|null|none|<na>|-|\?|)"
NOT_FINITE = r"(?i:[+-]?(?:inf|infinity|nan))"
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s*")
# Excel takes the separator from such a first line.
_HINT = re.compile(r'"?sep=(.)"?[\r\n]', re.IGNORECASE)


class Row(NamedTuple):
    """The cells of a row, and the number of its last line."""

    cells: list[str]
    line: int

    def filled(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if cell.strip()}

    def numbers(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if _NUMBER.fullmatch(cell)}


def find_layout(text: str, source: str, sep: str | None, skip: int | None) -> tuple[str, Row]:
    """Return the separator and the header. With ``skip``, that is the row after so many lines."""
    hint = _HINT.match(text)
    first = int(hint is not None) if skip is None else skip
    separators = sep or (hint and hint[1]) or SEPARATORS
    sep, rows = find_separator(text, separators, first)
    if skip is not None and rows and len(rows[0].cells) == 1:
        sep = separators[0]
    if not rows:
        raise FormatError(source, "it has no header, and no rows")
    return sep, rows[0] if skip is not None else _header(rows, source)


def find_separator(text: str, separators: str, skip: int) -> tuple[str, list[Row]]:
    """Return the separator that makes the first rows most alike, and those rows."""
    samples = [(sep, first_rows(text, sep, skip)) for sep in separators]
    return max(samples, key=lambda sample: _evenness(sample[1]))


def lines_of(text: str) -> Iterator[str]:
    """Yield the lines with their ends, and look no further than they are taken."""
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n|\Z)", text))


def first_rows(text: str, sep: str, skip: int, count: int = _SAMPLE_ROWS) -> list[Row]:
    """Return up to ``count`` rows that are not empty, after ``skip`` lines."""
    reader = csv.reader(itertools.islice(lines_of(text), skip, None), delimiter=sep)
    rows: list[Row] = []
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append(Row(cells, skip + reader.line_num))
            if len(rows) == count:
                break
    except csv.Error:  # A cell is longer than this module takes. The rows before it have to do.
        pass
    return rows


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _evenness(rows: list[Row]) -> tuple[float, int]:
    """Return which share of the rows have the usual number of cells, if that is more than one."""
    width = _usual_width(rows)
    return (
        (sum(len(row.cells) == width for row in rows) / len(rows), width) if width > 1 else (0, 1)
    )


def _header(rows: list[Row], source: str) -> Row:
    """Return the first row that names every column. The first may be an index, with no name."""
    width = _usual_width(rows)
    used = set().union(*[row.filled() for row in rows if len(row.cells) == width]) - {0}
    at = next((n for n, row in enumerate(rows) if used <= row.filled()), 0)
    header, below = rows[at], [row.numbers() for row in rows[at + 1 :]]
    # Words are names if numbers follow, or if the title above is plainly one.
    last = rows[at - 1]
    is_set_off = header.line > last.line + 1 or (len(last.cells) > 2 and len(last.filled()) == 1)
    if at and (header.numbers() or not (any(below) or is_set_off)):
        doubt = (
            f"line {header.line} is the first to fill every column, and does not look like names"
        )
    elif header.numbers() == header.filled() and header.cells != [*map(str, range(width))]:
        doubt = (
            f"line {header.line} holds only numbers (for a file with no header, pass names=[...])"
        )
    elif len(below) > 2 and not below[0] and _heads_numbers(rows[at + 1], below[1:]):
        doubt = f"line {rows[at + 1].line} looks like one too"
    else:
        return header
    raise FormatError(
        source,
        f"cannot tell whether the header is {brief(rows[0].cells)}: {doubt}. Pass skiprows= with "
        "the number of lines above the header",
    )


def _heads_numbers(row: Row, below: list[set[int]]) -> bool:
    """Tell whether a row has a word above each column of numbers."""
    numbers = set.intersection(*below)
    return bool(numbers) and all(_is_word(row.cells[n]) for n in numbers if n < len(row.cells))


def _is_word(cell: str) -> bool:
    """Tell whether a cell that is no number could not stand among numbers either."""
    return not re.fullmatch(rf"{MISSING}|{NOT_FINITE}|'.*", cell.strip(), re.DOTALL)
