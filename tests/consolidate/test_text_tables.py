"""CSV and JSON, as we write them and as people save them."""

import csv
import datetime
import functools
import io
import json
import re
import warnings

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensordict import NonTensorStack, TensorDict, from_csv, from_json
from tensordict_consolidate import FormatError

CLEAN = "id,name,score,done\n1,ann,0.5,true\n2,bob lee,1250.25,false\n3,çé,,true\n"
COLUMNS = {
    "id": [1, 2, 3],
    "name": ["ann", "bob lee", "çé"],
    "score": [0.5, 1250.25, float("nan")],
    "done": [True, False, True],
}


def columns(td):
    """As text, in which NaN equals NaN and 1 differs from 1.0."""
    return repr({key: td.get(key).tolist() for key in td.keys(True, True)})


def read(text, reader=from_csv, **options):
    return reader(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options)


def written(td, method="to_csv", **options):
    getattr(td, method)(file := io.StringIO(newline=""), **options)
    return file.getvalue()


SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": CLEAN.replace("1250.25", '"1,250.25"'),
    "thousands with dots": SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
    "thousands with spaces": SEMICOLONS.replace(".", ",").replace("1250", "1\u202f250"),
    "separator hint": "sep=;\n" + SEMICOLONS,
    "byte order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": ",,,\n" + CLEAN.replace("\n", "\n,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Scores, by name\n\n" + CLEAN,
    "filled title": "Scores;;;\nMade on;2024-01-02;;\n;;;\n" + SEMICOLONS,
    "quotes": re.sub(r"[^,\n]+|(?<=,)(?=,)", lambda cell: f'"{cell[0]}"', CLEAN),
    "spaces": CLEAN.replace(",", ", "),
    "capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "missing": CLEAN.replace(",,", ",N/A,"),
    "plus signs": CLEAN.replace("\n2", "\n+2"),
    "exponent": CLEAN.replace("0.5", "+5E-01"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(way):
    assert columns(read(SAVED[way])) == repr(COLUMNS)
    part = read(SAVED[way], usecols=["score", "id"], nrows=2)
    assert columns(part) == repr({"id": [1, 2], "score": [0.5, 1250.25]})


def test_choosing_a_part_changes_no_value():
    text = "007;2,5\n008;3\nend of file\n"
    td = read(text, header=None, names=["a", "b"], nrows=2)
    assert columns(td) == repr({"a": ["007", "008"], "b": [2.5, 3.0]})
    assert read(CLEAN, nrows=0).batch_size == (0,)
    assert read("a,b\n1,-9\n", na_values=[-9])["b"].isnan().all()
    with pytest.raises(ValueError, match="no column 'age'"):
        read(CLEAN, usecols=["age"])
    with pytest.raises(ValueError, match="nrows must be"):
        read(CLEAN, nrows=-1)


LINES = [("csv", from_csv, {}, {"header": False}), ("json", from_json, {"lines": True}, {})]


@pytest.mark.parametrize(("kind", "reader", "options", "more"), LINES)
@pytest.mark.parametrize(("suffix", "encoding"), [("", "utf-8-sig"), (".gz", "utf-16")])
def test_appending_keeps_the_rows_that_are_there(
    tmp_path, kind, reader, options, more, suffix, encoding
):
    td, path = TensorDict(s=["007", "b"], x=[1, 2], batch_size=[2]), tmp_path / f"t{suffix}"
    write = functools.partial(getattr(td, f"to_{kind}"), path, encoding=encoding, **options)
    write(mode="a")
    write(mode="a", **more)
    with pytest.raises(ValueError, match="mode must be"):
        write(mode="x")
    with pytest.raises(ValueError, match="lines=True"):
        td.to_json(path, mode="a")
    assert columns(reader(path, **options)) == columns(torch.cat([td, td]))


def test_an_append_that_fails_leaves_no_half_row(tmp_path):
    resource = pytest.importorskip("resource")
    td, path = TensorDict(x=torch.arange(100), batch_size=[100]), tmp_path / "t.csv"
    td[:2].to_csv(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            td.to_csv(path, mode="a", header=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "x\n0\n1\n"


@pytest.mark.parametrize(("kind", "reader"), [("csv", from_csv), ("json", from_json)])
@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("xz", "xz"), ("zip", "zip")]
)
def test_compressed_text_goes_to_pandas_and_back(tmp_path, kind, reader, suffix, codec):
    td = TensorDict(x=[1, 2], batch_size=[2])
    for name, options in {f"t.{suffix}": {}, "t": {"compression": codec}}.items():
        getattr(td, f"to_{kind}")(path := tmp_path / name, **options)
        frame = getattr(pd, f"read_{kind}")(path, compression=codec)
        getattr(frame, f"to_{kind}")(path, index=False, compression=codec)
        assert columns(reader(path, **options)) == columns(td)
        path.write_bytes(path.read_bytes()[:-12])
        with pytest.raises(FormatError):
            reader(path, **options)


@pytest.mark.parametrize("cells", [["", ""], ["", None], ["a\x1a"]])
def test_text_that_looks_like_nothing_reads_back(cells):
    td = TensorDict(s=NonTensorStack(*cells), batch_size=[len(cells)])
    assert read(written(td))["s"] == cells


@pytest.mark.parametrize(
    ("text", "words", "options", "result"),
    [
        ("a;b\n1.234;5\n", "'1.234'.*decimal", {"decimal": ","}, {"a": [1234], "b": [5]}),
        ('a\n"1,234"\n', "'1,234'.*decimal", {"decimal": "."}, {"a": [1234]}),
        ('a,b\n"1,5",2\n', "'1,5'.*decimal", {"decimal": ","}, {"a": [1.5], "b": [2]}),
        ("1,2\n3,4\n", "only numbers", {"names": ["a", "b"]}, {"a": [1, 3], "b": [2, 4]}),
        ("Names\na,b\nx,y\n", "skiprows", {"skiprows": 1}, {"a": ["x"], "b": ["y"]}),
        ("a,b\nx,1\nTotal,1\n", "skipfooter", {"skipfooter": 1}, {"a": ["x"], "b": [1]}),
        ("a,b,c\nx,1,2\nBy us,,", "note", {"skipfooter": 1}, {"a": ["x"], "b": [1], "c": [2]}),
        ("Ages\n\na\n1\n2\n", "skiprows", {"skiprows": 2}, {"a": [1, 2]}),
        ("t\na; b\nc; d\n", "skiprows", {"skiprows": 0}, {"t": ["a; b", "c; d"]}),
        ("a\né\n".encode("cp1252"), "line 2.*encoding", {"encoding": "cp1252"}, {"a": ["é"]}),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(text, words, options, result):
    with pytest.raises(FormatError, match=words):
        read(text)
    assert columns(read(text, **options)) == repr(result)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no header"),
        (CLEAN + "4,eve\n", "'4,eve' has 2 cell"),
        (CLEAN + '4,eve,1,"true\n', "quote is never closed"),
        (CLEAN + CLEAN, "header is repeated"),
        ("a,a\n1,2\n", "two columns.*'a'"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(text, words):
    with pytest.raises(FormatError, match=words):
        read(text)


@pytest.mark.parametrize("title", ["People\n\n", "People,,\n"])
def test_a_title_above_nothing_but_text(title):
    assert columns(read(f"{title}a,b,c\nx,y,z\n")) == repr({"a": ["x"], "b": ["y"], "c": ["z"]})


def test_a_late_cell_decides_as_an_early_one():
    for last, value in {"0.5": 0.5, "007": "007", "0x1F": "0x1F", str(2**63): 2**63}.items():
        with warnings.catch_warnings(action="ignore"):
            assert read("a\n" + "1\n" * 300 + last).get("a").tolist()[-1] == value


def test_reading_changes_no_value():
    big = 2**60 + 1
    text = f"a,b,c,d,e,f,g\n{big},{big},{2**63},{2**70},007,NA,2020-01-02\n,0.5,1,1,12,DE,\n"
    assert columns(read(text)) == repr(
        {
            "a": [big, None],
            "b": [big, 0.5],
            "c": [2**63, 1],
            "d": [2**70, 1],
            "e": ["007", "12"],
            "f": ["NA", "DE"],
            "g": ["2020-01-02", None],
        }
    )
    assert read(f"a,b\n{big},1\n,2\n", usecols=["a"])["a"] == [big, None]
    assert columns(read(",a\n0,x\n")) == repr({"Unnamed: 0": [0], "a": ["x"]})
    with pytest.warns(UserWarning, match="'a' has '3 kg'") as caught:
        assert read("a\n1\n2\n3 kg\n")["a"] == ["1", "2", "3 kg"]
    assert caught[0].filename == __file__


RISKY = ["=1+1", "+1", "-x", "@sum", "\tx", "\rx", " =1", "007", "1e5", "1/2", "12:30", "50%"]
RISKY += ["2020-01-02", "MARCH1", "1-Sep", "$5", "TRUE", "NA", "nan", "#N/A", "'=1", " ", "Total"]


@pytest.mark.parametrize("options", [{}, {"lineterminator": "\r\n"}], ids=["ours", "pandas"])
def test_text_stays_text_in_a_spreadsheet(options):
    plain = ["plain", "it's", "'tis", "a;=1", 'say "1,2"', "two\nlines", "route 66"]
    td = TensorDict({"=name": RISKY + plain, "x": -torch.ones(30)}, [30])
    text = written(td, **options)
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == ["'=name", "x"]
    assert rows == [[cell, "-1.0"] for cell in [f"'{word}" for word in RISKY] + plain]
    assert columns(read(text)) == columns(td)


CELLS = (
    st.none()
    | st.sampled_from([*RISKY, "a note"])
    | st.text("'\"=,;| \t\r\n.-1a\0\ufeffé", max_size=4)
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=3), st.booleans())
def test_any_text_reads_back_the_same(cells, with_numbers):
    td = TensorDict({f"c{n}": NonTensorStack("'", *row) for n, row in enumerate(cells)}, [4])
    if with_numbers:
        td["x"] = torch.arange(4)
    assert columns(read(written(td))) == columns(td)


def test_numbers_read_back_the_same(tmp_path):
    real = torch.tensor([1.0, 1e300, 1 / 3, -torch.inf, torch.nan, 1e17], dtype=torch.float64)
    td = TensorDict(real=real, id=torch.arange(6) + 2**60, n={"flag": real > 1}, batch_size=[6])
    td["count"] = NonTensorStack(2**70, None, 1, 2, 3, 4)
    for kind, reader in (("csv", from_csv), ("json", from_json)):
        getattr(td, f"to_{kind}")(path := tmp_path / f"t.{kind}.gz", separator=".")
        assert path.read_bytes().startswith(b"\x1f\x8b")
        assert columns(reader(path, separator=".")) == columns(td)
    small = TensorDict(x=torch.rand(50), batch_size=[50])
    assert read(written(small, sep=";"), dtype=torch.float32)["x"].equal(small["x"])
    day = TensorDict(day=NonTensorStack(datetime.date(2020, 1, 2)), batch_size=[1])
    assert read(written(day))["day"] == ["2020-01-02"]


@pytest.mark.parametrize("lines", [False, True])
def test_json_keeps_nested_keys_features_and_jagged_rows(lines):
    ids = torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged)
    words = NonTensorStack("NaN \u2028", {"a": [1]})
    td = TensorDict(n={"x": torch.full((2, 2, 1), torch.nan)}, ids=ids, w=words, batch_size=[2])
    text = written(td, "to_json", lines=lines)
    for part in text.splitlines():
        json.loads(part, parse_constant=pytest.fail)
    td["n", "x"][0] = 0.5
    back = read(written(td, "to_json", lines=lines), from_json, lines=lines)
    assert [row.tolist() for row in back.pop("ids").unbind()] == [[1], [2, 3]]
    assert columns(back) == columns(td.exclude("ids"))


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff[{"a": 1, "b": "x"},\r\n {"b": null, "a": 2}]',
        '[{"a": 1, "b": "x"}, {"a": 2}]'.encode("utf-16"),
        '{"a": [1, 2], "b": ["x", null]}',
        '{"a": {"0": 1, "1": 2}, "b": {"1": null, "0": "x"}}',
    ],
)
def test_json_in_other_forms(text):
    assert columns(read(text, from_json)) == repr({"a": [1, 2], "b": ["x", None]})


def test_json_changes_no_value():
    records = {"a": [2**60 + 1, 0.5], "b": [1.5, True], "c": [{"x": 1}, {}], "d": [[], []]}
    assert columns(read(json.dumps(records), from_json)) == repr(records)
    split = written(TensorDict(a=[1, 2], batch_size=[2]), "to_json", orient="split")
    assert read(split, from_json, orient="split")["a"].tolist() == [1, 2]


def test_options_of_json_change_no_value():
    real = torch.tensor([1 / 3e20, torch.inf], dtype=torch.float64)
    td = TensorDict(x=real, id=NonTensorStack(2**60 + 1, None), s=["1", "2"], batch_size=[2])
    text = written(td, "to_json", indent=2, force_ascii=False, orient="records")
    assert text.startswith("[\n  {")
    assert columns(read(text, from_json, orient="records")) == columns(td)
    with pytest.raises(FormatError, match="would round"):
        read(written(td, "to_json", orient="split"), from_json, orient="split")
    td = TensorDict(x=[0.1 + 0.2], s=["1"], batch_size=[1])
    assert columns(read(written(td, "to_json"), from_json, lines=False, typ="frame")) == columns(td)


@pytest.mark.parametrize(
    ("text", "lines", "words"),
    [
        ('{"a": 1}\n{"a": 2}\n', False, "line 2.*lines=True"),
        ('{"a": 1}\n\n{"a": 2,}\n', True, "line 3"),
        ('[{"a": 1}]', True, "Leave out lines"),
        ('{"a": 1}', False, "from_dict"),
        ("[1, 2]", False, "not a list of records"),
        ('[{"a": 1, "a": 2}]', False, "'a' twice"),
        ("[" * 100_000, False, "too deeply"),
        (json.dumps([{str(n): 1} for n in range(3000)]), False, "few in common"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_that_is_no_table_is_refused_with_its_cause(text, lines, words):
    with pytest.raises(FormatError, match=words):
        read(text, from_json, lines=lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_an_added_row_has_its_own_line_and_the_order_of_the_header(tmp_path, encoding, end):
    td, path = TensorDict(b=[20], a=[10], batch_size=[1]), tmp_path / "t"
    path.write_bytes(f"a,b\n1,2{end}".encode(encoding))
    td.to_csv(path, mode="a", header=False, encoding=encoding)
    assert columns(from_csv(path)) == repr({"a": [1, 10], "b": [2, 20]})
    path.write_bytes(f'{{"a":1,"b":2}}{end}'.encode(encoding))
    td.to_json(path, mode="a", lines=True, encoding=encoding)
    assert columns(from_json(path, lines=True)) == repr({"a": [1, 10], "b": [2, 20]})


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".zst", ".xz"])
def test_added_rows_follow_the_header_or_are_refused(tmp_path, suffix):
    path = tmp_path / f"t.csv{suffix}"
    TensorDict(a=[1], b=[2], batch_size=[1]).to_csv(path)
    TensorDict(b=[20], a=[10], batch_size=[1]).to_csv(path, mode="a", header=False)
    for names in ("ac", "b", "abc"):
        with pytest.raises(ValueError, match=r"which has \['a', 'b'\]"):
            TensorDict({name: [0] for name in names}, [1]).to_csv(path, mode="a", header=False)
    assert columns(from_csv(path)) == repr({"a": [1, 10], "b": [2, 20]})


@pytest.mark.parametrize("sep", ";,\t")
def test_addresses_are_not_thousands(sep):
    td = read(f"host{sep}load\n192.168.100.200{sep}1\n172.116.254.101{sep}2\n")
    assert columns(td) == repr({"host": ["192.168.100.200", "172.116.254.101"], "load": [1, 2]})
    late = read("host;n\n" + ";1\n" * 70 + "192.168.100.200;2\n", nulls="keep")
    assert late["host"][-1] == "192.168.100.200"
    assert read("sum;n\n1.168.100.200;1\n1.999.100.200;2\n")["sum"][1] == 1_999_100_200


def test_versions_and_telephone_numbers_are_not_thousands():
    td = read("version;phone;rupees\n1.10.100;+49 30 123;12,34,567.5\n")
    assert columns(td) == repr(
        {"version": ["1.10.100"], "phone": ["+49 30 123"], "rupees": [1234567.5]}
    )


@pytest.mark.parametrize("value", [["x", None], [{"b": None}], [["x"], [None]]])
def test_a_null_is_refused_at_any_depth(value):
    text = json.dumps([{"a": value}])
    assert read(text, from_json)["a"] == [value]
    with pytest.raises(ValueError, match="1 null"):
        read(text, from_json, nulls="raise")


@pytest.mark.parametrize("options", [{}, {"float_format": "%.1f"}])
def test_added_rows_get_no_second_header(tmp_path, options):
    path = tmp_path / "log.csv"
    TensorDict(a=["x"], b=[2], batch_size=[1]).to_csv(path, mode="a", **options)
    TensorDict(b=[20], a=["y"], batch_size=[1]).to_csv(path, mode="a", **options)
    with pytest.raises(ValueError, match=r"which has \['a', 'b'\]"):
        TensorDict(c=[1], d=[2], batch_size=[1]).to_csv(path, mode="a", **options)
    assert path.read_text() == "a,b\nx,2\ny,20\n"


@pytest.mark.parametrize("options", [{}, {"header": False}])
def test_rows_with_another_separator_are_not_added(tmp_path, options):
    td, path = TensorDict(a=[1], b=[2], batch_size=[1]), tmp_path / "log.csv"
    td.to_csv(path, sep=";")
    with pytest.raises(ValueError, match="it uses ';'"):
        td.to_csv(path, mode="a", **options)
    td.to_csv(path, mode="a", sep=";", **options)
    assert path.read_text() == "a;b\n1;2\n1;2\n"
