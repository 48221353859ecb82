"""Arrow, Parquet and pandas."""

import datetime
import decimal
import io
import json
import random
import uuid

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    from_any,
    from_arrow,
    from_csv,
    from_json,
    from_pandas,
    from_parquet,
    lazy_stack,
    to_arrow,
)
from tensordict_consolidate import FormatError, UnstorableError
from tensordict_consolidate.cli import main
from tensordict_consolidate.common.dtypes import DTYPES, as_bytes

BIG = 2**60 + 1


def jagged(*lengths, features=()):
    rows = [torch.rand(length, *features) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def objects(*values):
    return NonTensorStack(*values)


def content(entry):
    """All that a round trip has to keep."""
    if isinstance(entry, (NonTensorStack, NonTensorData, MetaData)):
        return type(entry), entry.batch_size, repr(entry.tolist())
    if not isinstance(entry, torch.Tensor):
        return entry.batch_size, entry.names, [(k, content(entry.get(k))) for k in entry.keys()]
    if entry.is_nested:
        return [content(row) for row in entry.unbind()]
    return isinstance(entry, UnbatchedTensor), entry.dtype, entry.shape, as_bytes(entry).tolist()


def through_arrow(td):
    return from_arrow(to_arrow(td))


def through_parquet(td):
    td.to_parquet(file := io.BytesIO())
    return from_parquet(file)


def episode():
    tokens = jagged(2, 0, 3)
    agents = TensorDict(
        x=torch.rand(3, 2, 4), role=[["a", "b"]] * 3, batch_size=[3, 2], names=["time", "agent"]
    )
    entries = {
        "id": torch.tensor([BIG, -1, 0]),
        "image": torch.rand(3, 4, 2).transpose(1, 2),
        "done": torch.tensor([[True], [False], [True]]),
        "nothing": torch.ones(3, 0, 2),
        "tokens": tokens,
        "weights": tokens + 1,
        "points": jagged(1, 2, 0, features=(2,)),
        "words": objects("a", "", "é"),
        "a.b": objects("x", None, "z"),
        "task": "lift",
        "about": MetaData({"fps": 30}),
        "gain": UnbatchedTensor(torch.ones(5)),
        "agents": agents,
        "arm": {"hand": {"angle": torch.rand(3)}, "none": {}},
    }
    return TensorDict(entries, [3], names=["time"])


ROUTES = pytest.mark.parametrize("through", [through_arrow, through_parquet])


@ROUTES
def test_a_tree_comes_back_whole(through):
    td = episode()
    back = through(td)
    assert content(back) == content(td)
    assert (back["tokens"] + back["weights"]).is_nested
    assert content(through(td[1:])) == content(td[1:])
    dense = td.select("id", "image", "words", "arm")
    assert content(through(dense[:0])) == content(dense[:0])
    assert through(TensorDict(batch_size=[5])).batch_size == (5,)


@ROUTES
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_values(through):
    for dtype in set(DTYPES.values()):
        data = torch.randint(2, (3, 2, dtype.itemsize), dtype=torch.uint8).view(dtype)
        td = TensorDict(flat=data[:, 0, 0], rows=data, batch_size=[3])
        assert content(through(td)) == content(td), dtype


@ROUTES
@pytest.mark.parametrize(
    "values",
    [
        (1, 2),
        (1, 2.5),
        (1.5, True),
        (2**70, None),
        ("a", b"b"),
        ("\ud800", "x"),
        ({"a": 1}, {"b": 2}),
        ({}, {}),
        ((1, 2), (3,)),
        ([1], [2, 3]),
        (None, None),
        (decimal.Decimal("1.5"), decimal.Decimal("2.5")),
        (datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)),
    ],
    ids=ascii,
)
def test_objects_keep_their_types(through, values):
    td = TensorDict(value=objects(*values), batch_size=[2])
    assert content(through(td)) == content(td)


def test_numbers_cross_arrow_without_a_copy(tmp_path):
    td = episode().select("id", "tokens", "agents")
    table = to_arrow(td)
    back = from_arrow(table)
    for key in ("id", ("agents", "x")):
        assert back[key].data_ptr() == td[key].data_ptr()
    assert back["tokens"].values().data_ptr() == td["tokens"].values().data_ptr()
    assert from_arrow(table[1:])["id"].data_ptr() == td["id"][1:].data_ptr()
    assert from_arrow(table, copy=True)["id"].data_ptr() != td["id"].data_ptr()

    frozen = pa.Array.from_buffers(pa.int64(), 2, [None, pa.py_buffer(bytes(16))])
    table, address = pa.table({"x": frozen}), frozen.buffers()[1].address
    assert from_arrow(table)["x"].add_(1).data_ptr() != address
    assert from_arrow(table, copy=False)["x"].data_ptr() == address


def test_slices_and_chunks_of_a_table():
    td = episode().exclude("gain", "about")
    table = to_arrow(td)
    back = from_arrow(pa.concat_tables([table[2:], table[:2]]))
    assert content(back) == content(td[[2, 0, 1]])
    other = to_arrow(TensorDict(task="push", batch_size=[1]))
    assert from_arrow(pa.concat_tables([table.select(["task"])[:1], other]))["task"] == [
        "lift",
        "push",
    ]


def test_columns_of_other_writers():
    images = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    table = pa.table(
        {
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
            "label": pa.array(["b", "a"]).dictionary_encode(),
            "words": [["a"], []],
            "when": pa.array([0, 1], pa.timestamp("s")),
        }
    )
    td = from_arrow(table.to_batches()[0])
    assert td["image"].tolist() == images.tolist()
    assert (td["pair"].dtype, td["pair"].tolist()) == (torch.int8, [[1, 2], [3, 4]])
    assert (td["label"], td["words"]) == (["b", "a"], [["a"], []])
    assert td["when"][1] == datetime.datetime(1970, 1, 1, 0, 0, 1)


def with_nulls():
    return pa.table(
        {
            "small": [1, None],
            "big": [BIG, None],
            "flag": [True, None],
            "real": pa.array([0.5, None], pa.float32()),
            "pair": pa.array([[1, 2], None], pa.list_(pa.uint16(), 2)),
            "ids": [[1], None],
            "n": [{"x": 1.0}, None],
            "word": ["a", None],
            "when": pa.array([1, None], pa.timestamp("s")),
        }
    )


def test_nulls_are_refused_filled_or_masked():
    table = with_nulls()
    for name in table.column_names:
        with pytest.raises(ValueError, match=f"'{name}'.*null"):
            from_arrow(table.select([name]))
    with pytest.raises(ValueError, match="'ids'.*null"):
        from_arrow(pa.table({"ids": [[1, None]]}))
    td = from_arrow(table, nulls="mask", mask_key=("has", "value"))
    assert (td["big"].tolist(), td["flag"].tolist()) == ([BIG, 0], [True, False])
    assert td["pair"].tolist() == [[1, 2], [0, 0]]
    assert [row.tolist() for row in td["ids"].unbind()] == [[1], []]
    assert td["n", "x"][1].isnan() and td["word"] == ["a", None]
    assert [mask.tolist() for mask in td["has"].values(True, True)] == [[True, False]] * 9
    assert set(from_arrow(table, nulls="fill").keys()) == set(table.column_names)
    for bad in ({"nulls": "drop"}, {"mask_key": "m"}, {"nulls": "mask", "mask_key": "big"}):
        with pytest.raises(ValueError, match="nulls|mask_key"):
            from_arrow(table, **bad)


def test_a_file_loses_no_integer_null_or_time():
    never = datetime.datetime(9999, 12, 31)
    table = with_nulls().drop_columns("pair").append_column("far", [[never] * 2])
    table = table.append_column("exact", pa.array([BIG, 0], pa.timestamp("ns", "UTC")))
    pq.write_table(table, file := io.BytesIO())
    try:
        pq.read_table(file)
    except pa.ArrowInvalid:
        pytest.skip("this pyarrow cannot read its own null in a list of fixed size")
    td = from_parquet(file)
    assert repr(td["small"].tolist()) == "[1.0, nan]"
    assert (td["big"], td["flag"], td["ids"]) == ([BIG, None], [True, None], [[1], None])
    assert td["when"] == [datetime.datetime(1970, 1, 1, 0, 0, 1), None]
    assert (td["far"], td["exact"].tolist()) == ([never] * 2, [BIG, 0])
    with pytest.raises(ValueError, match="'small' has nulls"):
        from_parquet(file, dtype=torch.int32)
    masked = from_parquet(file, columns=["small"], dtype=torch.int32, nulls="mask")
    assert (masked["small"].dtype, masked["_mask", "small"].dtype) == (torch.int32, torch.bool)


def test_a_dtype_rounds_no_time_and_wraps_no_number():
    frame = pd.DataFrame({"at": pd.to_datetime([10**18 + 1]), "n": [300]})
    td = TensorDict.from_pandas(frame, dtype=torch.float32)
    assert (td["at"].item(), td["n"].dtype) == (10**18 + 1, torch.float32)
    assert TensorDict.from_pandas(frame, dtype=torch.int16)["n"].item() == 300
    for column in (frame[["n"]], frame[["n"]].astype("Int64"), frame[["n"]] * 1.5):
        with pytest.raises(ValueError, match="'n' has a value that does not fit"):
            TensorDict.from_pandas(column, dtype=torch.int8)
    with pytest.raises(TypeError, match="dtype must be one"):
        TensorDict.from_pandas(frame, dtype={"n": str})


def test_only_a_column_that_lacks_a_row_gets_a_mask():
    td = from_arrow(pa.table({"inner": [[1, None], []], "outer": [[1], None]}), nulls="mask")
    assert list(td["_mask"].keys()) == ["outer"]


def test_parquet_is_read_by_columns_and_in_batches(tmp_path):
    td, path = episode(), tmp_path / "steps.parquet"
    td.to_parquet(path, row_group_size=2, compression="zstd")
    keys = ["words", "a.b", ("arm", "hand", "angle")]
    for options in ({}, {"use_threads": False}):
        assert content(from_parquet(path, columns=keys, **options)) == content(td.select(*keys))
    assert list(from_parquet(path, columns=["agents.x"])["agents"].keys()) == ["x"]
    assert from_parquet(path, columns=["words"], filters=[("id", "<", 1)])["words"] == ["", "é"]
    assert from_parquet(tmp_path, columns=["id"])["id"].tolist() == [BIG, -1, 0]
    assert from_parquet(path, columns=[]).batch_size == (3,)
    with pytest.raises(ValueError, match="no column 'word'"):
        from_parquet(path, columns=["word"])
    batches = TensorDict.iter_parquet(path, 2)
    assert list(map(content, batches)) == [content(td[:2]), content(td[2:])]


def test_only_parquet_takes_several_batch_dimensions():
    td = episode()["agents"].clone().update({("n", "y"): torch.rand(3, 2), "task": "lift"})
    td.names = ["env", "time"]
    assert content(through_parquet(td)) == content(td)
    for write in (to_arrow, TensorDict.to_pandas, lambda td: td.to_json(io.StringIO())):
        with pytest.raises(ValueError, match="one batch dimension"):
            write(td)


def test_only_floats_that_do_not_repeat_go_without_a_dictionary():
    td = TensorDict(x=torch.rand(99), n={"x": torch.rand(99, 2), "y": torch.ones(99, 2)}, y="a")
    td.to_parquet(file := io.BytesIO())
    group = pq.read_metadata(file).row_group(0)
    assert [group.column(n).has_dictionary_page for n in range(4)] == [False, False, True, True]


def test_a_separator_joins_and_splits_keys(tmp_path):
    td = TensorDict(arm={"x": torch.rand(2), "y": torch.rand(2, 3)}, z=["a", "b"], batch_size=[2])
    td.to_parquet(path := tmp_path / "flat.parquet", separator="/")
    assert list(from_parquet(path).keys()) == ["arm/x", "arm/y", "z"]
    assert content(from_parquet(path, separator="/")) == content(td)
    for columns in (["arm"], ["arm/x", ("arm", "y")]):
        assert content(from_parquet(path, separator="/", columns=columns)) == content(
            td.select("arm")
        )
    with pytest.raises(ValueError, match="'arm/x'"):
        td.clone().set("arm/x", td["arm", "x"]).to_parquet(path, separator="/")
    for names in (["a", "a.b"], ["a.b", "a"], ["a", "a"]):
        with pytest.raises(ValueError, match="Key conflict"):
            from_pandas(pd.DataFrame([[1, 2]], columns=names), separator=".")


class Hand(TensorClass):
    angle: torch.Tensor


class Arm(TensorClass):
    hand: Hand
    name: str


def test_classes_and_the_options_of_a_constructor(tmp_path):
    arm = Arm(hand=Hand(angle=torch.ones(2, 3), batch_size=[2]), name="left", batch_size=[2])
    arm.to_parquet(path := tmp_path / "arm.parquet")
    back = Arm.from_parquet(path, dtype=torch.float64, device="meta")
    assert (type(back.hand), back.name) == (Hand, "left")
    assert (back.hand.angle.dtype, back.hand.angle.is_meta) == (torch.float64, True)
    assert from_parquet(path, columns=["hand"], auto_batch_size=True).batch_size == (2, 3)
    assert from_parquet(path, columns=["hand"], batch_size=[]).batch_size == ()
    with pytest.raises(TypeError, match="Conflicting"):
        from_parquet(path, batch_size=[2], auto_batch_size=True)


@pytest.mark.parametrize(
    ("td", "words"),
    [
        (TensorDict(x=torch.ones(2), y=torch.ones(3)), "one batch dimension"),
        (TensorDict(x=torch.ones(2).to_sparse(), batch_size=[2]), "'x'"),
        (TensorDict(x=objects(object(), 1), batch_size=[2]), "'x'"),
        (lazy_stack([TensorDict(x=1, y=2), TensorDict(x=1)]), "'y'"),
        (lazy_stack([TensorDict(x=[1]), TensorDict(x=[1, 2])]), "'x'"),
    ],
)
@pytest.mark.parametrize("method", ["to_parquet", "to_csv", "to_json"])
def test_a_refused_write_keeps_the_old_file(tmp_path, td, words, method):
    (path := tmp_path / "old").write_text("old")
    with pytest.raises((UnstorableError, RuntimeError), match=words):
        getattr(td, method)(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("old", "old")]


def test_damage_gives_the_right_data_or_a_named_error(tmp_path):
    td, path = TensorDict(x=torch.rand(500), batch_size=[500]), tmp_path / "x.parquet"
    td.to_parquet(path)
    data, seeded, refused = path.read_bytes(), random.Random(0), 0
    footer = int.from_bytes(data[-8:-4], "little")
    for at in seeded.sample(range(100, len(data) - footer - 8), 40):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            assert content(from_parquet(path)) == content(td)
        except FormatError as error:
            refused += "x.parquet" in str(error)
    assert refused > 30
    for text in (data[:-20], b"", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(text)
        with pytest.raises(FormatError, match="x.parquet"):
            from_parquet(path)


@pytest.mark.parametrize(
    "note",
    [
        [],
        {"dtype": "torch.complex64"},
        {"dtype": 1},
        {"kind": "unbatched"},
        {"kind": "column", "encoded": True},
        {"kind": "column", "shape": [2]},
    ],
    ids=json.dumps,
)
def test_a_note_that_does_not_fit_its_column_is_refused(note):
    field = pa.field("x", pa.float32(), metadata={"tensordict": json.dumps(note)})
    with pytest.raises(FormatError, match="'x'"):
        from_arrow(pa.table([[1.0, 2.0, 3.0]], pa.schema([field])))


@pytest.mark.parametrize(
    ("kind", "read"), [("parquet", from_parquet), ("csv", from_csv), ("json", from_json)]
)
def test_a_url_is_read_and_never_written(tmp_path, monkeypatch, kind, read):
    monkeypatch.chdir(tmp_path)
    td, url = TensorDict(x=torch.arange(3), batch_size=[3]), f"memory://{uuid.uuid4()}/x.{kind}"
    with fsspec.open(url, "wb") as file:
        getattr(td, f"to_{kind}")(file)
    assert content(read(url)) == content(td)
    with pytest.raises(ValueError, match="URL"):
        getattr(td, f"to_{kind}")(url)
    assert not list(tmp_path.iterdir())


def test_a_frame_becomes_a_copy_with_one_value_for_each_row():
    frame = pd.DataFrame(
        {
            "x": [1.5, np.nan],
            7: [1j, 2],
            "word": ["a", None],
            "mixed": [1, "b"],
            "big": pd.array([BIG, None], "Int64"),
            "whole": pd.array([1, 2], "Int32"),
            "label": pd.Categorical(["b", "a"]),
            "when": pd.to_datetime([0, 1], unit="s"),
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "sparse": pd.arrays.SparseArray([0, 3]),
        },
        index=[10, 5],
    )
    td = from_pandas(frame)
    assert td["word"] == ["a", None] and td[1]["mixed"] == "b" and td["big"] == [BIG, None]
    assert (td["7"].dtype, td["whole"].dtype) == (torch.complex128, torch.int32)
    assert (td["label"].tolist(), td["when"].tolist()) == ([1, 0], [0, 10**9])
    assert (str(td["month"][1]), td["sparse"].tolist()) == ("2020-02", [0, 3])
    assert content(from_any(frame)) == content(from_any({"n": frame})["n"]) == content(td)
    td["x"].zero_(), td["whole"].zero_()
    assert (frame["x"][10], frame["whole"][10]) == (1.5, 1)
    with pytest.raises(ValueError, match="'x'.*null"):
        from_pandas(frame, nulls="raise")


YEAR = pd.Period("2020", freq="Y")


@pytest.mark.parametrize(
    ("column", "filled"),
    [
        (pd.Categorical(["b", None, "a"]), [1, 0, 0]),
        (pd.Series(["b", float("nan"), "a"], dtype=object), ["b", None, "a"]),
        (pd.Series(["b", pd.NA, 1], dtype=object), ["b", None, 1]),
        (pd.PeriodIndex(["2020", None, "2020"], freq="Y"), [YEAR, None, YEAR]),
    ],
)
def test_what_pandas_calls_missing_is_a_null(column, filled):
    frame = pd.DataFrame({"x": column})
    with pytest.raises(ValueError, match="'x'.*1 null"):
        from_pandas(frame, nulls="raise")
    td = from_pandas(frame, nulls="mask")
    assert (td.get("x").tolist(), td["_mask", "x"].tolist()) == (filled, [True, False, True])


def test_to_pandas():
    hand = Hand(angle=torch.ones(2).bfloat16(), batch_size=[2])
    td = TensorDict(x=torch.arange(2), big=objects(BIG, None), s="a", hand=hand, batch_size=[2])
    frame = td.to_pandas(separator=".")
    assert frame.to_dict("list") == {
        "x": [0, 1],
        "big": [BIG, None],
        "s": ["a", "a"],
        "hand.angle": [1, 1],
    }
    td["x"] += 1
    assert frame["x"].tolist() == [0, 1]
    assert type(td.to_pandas()["hand"][0]) is Hand
    assert TensorDict(x=torch.arange(2)).to_pandas().shape == (2, 1)
    for bad, words in ((torch.ones(2, 2), "Only 1D"), ({"y": torch.ones(2)}, "separator")):
        with pytest.raises(ValueError, match=f"'n'.*{words}"):
            TensorDict(n=bad, batch_size=[2]).to_pandas()


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "tsv", "json", "jsonl", "csv.gz"])
def test_the_command_line(tmp_path, capsys, suffix):
    td = TensorDict(x=torch.arange(3), n={"word": ["a", "1", "=b"]}, batch_size=[3])
    if suffix in ("parquet", "arrow"):
        td = episode()
    first, table, last = (str(tmp_path / name) for name in ("a.td", f"b.{suffix}", "c.td"))
    td.consolidate(first)
    for command in (["convert", first, table], ["convert", table, last], ["verify", table]):
        assert main(command) == 0
    assert main(["diff", first, table]) == main(["diff", first, last]) == 0
    capsys.readouterr()
    assert main(["inspect", table, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == suffix.removesuffix(".gz")


def test_the_command_line_reads_parquet_by_groups_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("tensordict_consolidate.common.streaming.CHUNK_BYTES", 48)
    td = TensorDict(x=torch.rand(20), image=torch.rand(20, 4, 4), batch_size=[20])
    td.to_parquet(table := str(tmp_path / "a.parquet"), row_group_size=7)
    read, groups = pq.ParquetFile.read_row_groups, []
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_groups", lambda *a: groups.append(len(a[1])) or read(*a)
    )
    assert main(["inspect", table]) == 0 and not groups
    assert main(["convert", table, block := str(tmp_path / "a.td")]) == 0
    assert max(groups) == 2
    assert (TensorDict.from_consolidated(block) == td).all()


EXCHANGE = """
import sys, torch, pyarrow.parquet as pq, tensordict
from tensordict import TensorDict
folder = sys.argv[1]
for kind in ("parquet", "csv", "json"):
    td = getattr(TensorDict, f"from_{kind}")(f"{folder}/ours.{kind}", separator=".")
    words = td.get("words")
    td["words"] = list(words.data if type(words).__name__ == "NonTensorData" else words.tolist())
    getattr(td, f"to_{kind}")(f"{folder}/theirs.{kind}", separator=".")
td = tensordict.from_arrow(pq.read_table(f"{folder}/tree.parquet"))
pq.write_table(tensordict.to_arrow(td), f"{folder}/their_tree.parquet")
"""


def test_tables_go_to_the_pypi_release_and_back(pypi_release, tmp_path):
    flat = {"id": [BIG, 2], "done": [True, False], "words": ["a b", "c,d"]}
    td = TensorDict(flat | {("arm", "angle"): torch.tensor([0.5, 1.25]).double()}, [2])
    for kind in ("parquet", "csv", "json"):
        getattr(td, f"to_{kind}")(tmp_path / f"ours.{kind}", separator=".")
    tree = episode().select("id", "image", "done", "tokens", "points", "words", ("arm", "hand"))
    tree.to_parquet(tmp_path / "tree.parquet")
    pypi_release.run(EXCHANGE, tmp_path)
    for kind in ("parquet", "csv", "json"):
        back = getattr(TensorDict, f"from_{kind}")(tmp_path / f"theirs.{kind}", separator=".")
        assert content(back) == content(td), kind
    assert content(from_parquet(tmp_path / "their_tree.parquet")) == content(tree.rename(None))


def test_a_directory_gives_the_columns_of_all_its_files(tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"a": [2.5], "b": ["x"]}), tmp_path / "1.parquet")
    td = from_parquet(tmp_path)
    assert (td["a"].tolist(), td["b"]) == ([1.0, 2.5], [None, "x"])
    assert from_parquet(tmp_path, columns=["b"])["b"] == [None, "x"]


def test_a_file_is_not_decoded_by_the_note_of_another(tmp_path):
    for number, cells in enumerate([[(1, 2), (3, 4)], ["1", "2"]]):
        td = TensorDict(s=NonTensorStack(*cells), x=[5, 6], batch_size=[2])
        td.to_parquet(tmp_path / f"{number}.parquet")
    with pytest.raises(FormatError, match="'s' in different ways"):
        from_parquet(tmp_path)
    assert from_parquet(tmp_path, columns=["x"])["x"].tolist() == [5, 6, 5, 6]


def test_a_time_of_day_keeps_its_nanoseconds():
    table = pa.table({"at": pa.array([1001, None], pa.time64("ns"))})
    assert from_arrow(table, nulls="keep")["at"] == [np.timedelta64(1001, "ns"), None]
