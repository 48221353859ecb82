"""Columns of strings as offsets and UTF-8."""

import math

import numpy as np
import pytest

from tensordict_consolidate import FormatError, UnstorableError
from tensordict_consolidate.common.strings import StringCells, encode_rows

COLUMNS = {
    "empty": [],
    "ascii": ["", "a", "\0", "null", "two words"],
    "unicode": ["é", "", "日本語", "😀", "ÿ"],
    "surrogates": ["\ud800", "ok", "\ud83d\ude00", "😀"],
    "mixed": [
        "a",
        None,
        1,
        1.0,
        True,
        b"\xff",
        (1, "b"),
        {"k": ["\udc00"]},
        math.inf,
        np.str_("n"),
    ],
    "many": [f"row {i}" for i in range(20_000)],
    "long": ["x" * 3_000_000, "é" * 3_000_000, "", "y" * 5_000_000],
}


def buffers(rows):
    pieces = list(encode_rows(rows, ("text",)))
    offsets = np.concatenate([np.zeros(1, np.int64), *(ends for ends, _ in pieces)])
    return offsets, bytearray().join(data for _, data in pieces)


def stored(offsets, data):
    return StringCells(offsets, data, "rows.td", ("text",))


@pytest.mark.parametrize("name", COLUMNS)
def test_rows_come_back_with_their_types(name):
    rows = COLUMNS[name]
    cells = stored(*buffers(rows))
    cells.verify()
    assert [(type(row), row) for row in cells] == [(type(row), row) for row in rows]
    assert cells.read(range(len(rows) - 1, -1, -2)) == rows[::-2]
    assert list(stored(*buffers(cells))) == rows


def test_a_piece_holds_a_few_megabytes():
    assert max(len(data) for _, data in encode_rows(["x" * 100_000] * 200)) <= 4 << 20


def test_writes_and_changes_in_place_stay_private():
    offsets, data = buffers(["a", ["b"], "c"])
    cells = stored(offsets, data)
    cells[0] = "new"
    cells[1].append("d")
    assert list(cells) == list(stored(*buffers(cells))) == ["new", ["b", "d"], "c"]
    assert list(stored(offsets, data)) == ["a", ["b"], "c"]


@pytest.mark.parametrize("offsets", [[], [1, 2, 3], [0, 1, 4], [0, 3, 2], [0, -1, 3], [0, 9, 3]])
def test_bad_offsets_are_refused_by_name(offsets):
    with pytest.raises(FormatError, match=r"rows\.td: the offsets of 'text'"):
        stored(np.array(offsets, np.int64), b"abc").verify()


@pytest.mark.parametrize("row", [b"a\xff", b"\xc3", b"\xed\xa0\x80", b"\xff{", b'\xff{"$":1}'])
def test_a_bad_row_is_refused_by_name_and_the_others_are_read(row):
    cells = stored(np.array([0, 2, 2 + len(row)]), b"ok" + row)
    assert cells[0] == "ok"
    with pytest.raises(FormatError, match="'text'"):
        cells[1]


def test_a_value_without_an_encoding_is_refused_by_name():
    with pytest.raises(UnstorableError, match="'text'"):
        buffers(["a", object()])
