"""Zarr stores: those of zarr's users and of the PyPI release, pickles, and damage."""

import fractions
import json
import os
import pickle
import warnings

import numpy as np
import pytest
import torch

from support.disk import content, files_in, in_fork, rows
from tensordict import NonTensorData, NonTensorStack, PersistentTensorDict, TensorDict, from_zarr
from tensordict_consolidate import FormatError, PickleRefusedError, UnstorableError
from tensordict_consolidate.cli import main
from tensordict_consolidate.zarr import _directory

zarr = pytest.importorskip("zarr")

THIRD = fractions.Fraction(1, 3)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data.zarr"


def test_a_row_touches_only_its_own_chunks(folder):
    count = 5000
    td = TensorDict(x=torch.ones(count, 128), batch_size=[count])
    td["text"] = NonTensorStack(*map(str, range(count)))
    td["info"] = NonTensorStack._of([{"n": n} for n in range(count)], td.batch_size)
    with td.to_zarr(folder) as stored:
        before = files_in(folder)
        stored[1] = {"x": torch.zeros(128), "text": "new", "info": NonTensorData({"n": -1})}
        changed = {name for name, data in files_in(folder).items() if data != before[name]}
        assert changed == {"x/c/0/0", "text/c/0", "info/c/0"}
        for name in before.keys() - changed:
            if "/c/" in name:
                (folder / name).write_bytes(b"damaged")
        row = stored[[1, 2]].to_tensordict()
        assert (row["text"], row["info"]) == (["new", "2"], [{"n": -1}, {"n": 2}])
        with pytest.raises(FormatError, match="'x'"):
            stored[-1]["x"]


@pytest.mark.parametrize("options", [{"chunks": 2}, {"chunks": (1,), "shards": (2,)}])
def test_chunks_and_shards_cut_the_leading_dimensions(folder, options):
    td = rows().set("task", "lift").set("word", NonTensorStack(*"abcd"))
    with td.to_zarr(folder, **options) as stored:
        array = stored.file["n/b"]
        assert (array.shards or array.chunks) == (2, 2) and content(stored) == content(td)


def test_pickles_need_permission_both_ways(folder):
    td = TensorDict(x=torch.ones(2), batch_size=[2])
    td["one"], td["each"] = NonTensorData(THIRD), NonTensorStack(THIRD, None)
    with pytest.raises(UnstorableError, match=r"'one'.*allow_pickle=True"):
        td.to_zarr(folder)
    with td.to_zarr(folder, allow_pickle=True, checksum=True) as stored:
        assert content(pickle.loads(pickle.dumps(stored))) == content(td)
    with from_zarr(folder, verify=True) as stored:
        assert stored["x"].all()
        for key in ("one", "each"):
            with pytest.raises(PickleRefusedError, match=key):
                stored[key]
    assert main(["verify", str(folder)]) == 1
    assert main(["verify", str(folder), "--allow-pickle"]) == 0


def test_the_pickle_codec_of_zarr_2_needs_permission_too(folder):
    numcodecs = pytest.importorskip("numcodecs")
    group = zarr.open_group(folder, zarr_format=2)
    group.create_array("x", shape=(2,), dtype=str, compressors=numcodecs.Pickle())
    with from_zarr(folder) as stored, pytest.raises(PickleRefusedError, match="'x'"):
        stored["x"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_of_a_zarr_user_opens_as_it_is_and_stays_true(folder, version):
    group = zarr.open_group(folder, zarr_format=version, attributes={"task": "lift"})
    group.create_array("g/x", data=np.arange(6, dtype=">i4").reshape(3, 2), chunks=(2, 1))
    group.create_array("name", shape=(3,), dtype=str)[:] = ["a", "é", "c"]
    group.create_array("old", shape=(3,), dtype="f4", fill_value=7)
    group.create_array("when", data=np.arange(3).astype("M8[D]"))
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(folder)
    with from_zarr(folder, mode="r+") as stored:
        assert (stored.batch_size, stored["g"].batch_size, stored[0]["old"]) == ((3,), (3, 2), 7)
        stored[[2, 0]] = {"name": NonTensorStack("q", "r"), "g": {"x": torch.ones(2, 2)}}
        assert stored[1]["when"] == np.datetime64("1970-01-02")
        stored["g", "new"] = torch.ones(3, 2)
        del stored["old"]
    group = zarr.open_group(folder, mode="r")
    assert (sorted(group), sorted(group["g"])) == (["g", "name", "when"], ["new", "x"])
    assert (group["name"][:].tolist(), group.attrs["task"]) == (["r", "é", "q"], "lift")
    assert group["g/x"][:].tolist() == [[1, 1], [2, 3], [1, 1]]
    with PersistentTensorDict(group=group["g"], backend="zarr", batch_size=[3]) as part:
        assert pickle.loads(pickle.dumps(part))[1]["x"].tolist() == [2, 3]


def test_store_objects(tmp_path):
    td = rows().set("s", NonTensorStack(*"abcd"))
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as archive:
        td.to_zarr(archive).close()
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="r") as archive:
        stored = from_zarr(archive).to_zarr(memory := zarr.storage.MemoryStore())
    assert content(stored) == content(td)
    stored["n"] = stored[[3, 2, 1, 0]]["n"]
    stored.rename_key_("a", "z")[0] = {"s": None}
    assert stored["n", "b"][:, 0].tolist() == [13, 12, 11, 10]
    assert (list(stored.keys()), stored["s"]) == (["n", "z", "s"], [None, "b", "c", "d"])
    before = content(stored)
    assert content(pickle.loads(pickle.dumps(stored))) == content(stored.to_zarr(memory)) == before


def test_only_a_store_is_replaced_and_other_files_stay(folder):
    folder.mkdir()
    (folder / "README").write_text("notes")
    with pytest.raises(FileExistsError, match="other files"):
        rows().to_zarr(folder)
    with pytest.raises(FormatError, match=r"no zarr\.json"):
        from_zarr(folder)
    zarr.open_group(folder).create_array("old", data=np.ones(2))
    with rows().to_zarr(folder) as stored:
        assert content(stored) == content(rows()) and (folder / "README").read_text() == "notes"


def test_a_bare_array_is_not_replaced(folder):
    zarr.create_array(folder, data=np.ones(2))
    with pytest.raises(FileExistsError, match="one Zarr array"):
        rows().to_zarr(folder)


def test_negative_zeros_are_not_taken_for_empty_chunks(folder):
    td = TensorDict(real=torch.tensor(-0.0), complex=torch.tensor(complex(-0.0, 0)))
    with td.to_zarr(folder) as stored:
        assert content(stored) == content(td)


def test_a_writer_that_was_killed_between_two_renames_loses_nothing(folder, monkeypatch):
    monkeypatch.setattr(_directory, "_exchange", lambda first, second: False)
    rows().to_zarr(folder).close()
    rename = os.rename

    def write():
        os.rename = lambda old, new: (rename(old, new), os._exit(9))
        rows(2).to_zarr(folder)

    assert in_fork(write) == 9 and not folder.exists()
    with from_zarr(folder) as stored:
        assert content(stored) == content(rows())
    with rows(3).to_zarr(folder) as stored:
        assert content(stored) == content(rows(3)) and os.listdir(folder.parent) == [folder.name]


def test_processes_write_other_rows_of_one_chunk(folder):
    with TensorDict(x=torch.zeros(40), batch_size=[40]).to_zarr(folder) as stored:

        def write():
            first = int(os.fork() == 0)
            for row in range(first, 40, 2):
                stored[row] = {"x": 1}
            if not first:
                assert os.wait()[1] == 0

        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            assert in_fork(write) == 0
        assert stored["x"].all()


def test_the_handle_of_a_replaced_group_says_so(folder):
    with rows().to_zarr(folder) as stored:
        old = stored["n"]
        stored["n"] = {"b": torch.zeros(4, 2)}
        with pytest.raises(FormatError, match="'n' was replaced"):
            old["b"]


@pytest.mark.parametrize(
    ("node", "change"),
    [
        ("", {"attributes": {"__tensordict__": "text"}}),
        ("", {"zarr_format": 9}),
        ("a", {"codecs": [{"name": "none such"}]}),
        ("a", {"shape": [4, 2**70]}),
        ("a", {"attributes": {"__tensordict_non_tensor__": {"encoding": "json"}}}),
        ("s", {"shape": [10**12]}),
        ("s", {"shape": [3]}),
        ("each", {"attributes": {"__tensordict_stack__": [4, 9]}}),
        ("n", None),
    ],
)
def test_damaged_metadata_is_named(folder, node, change):
    rows().set("s", "text").set("each", NonTensorStack(1, 2, 3, 4)).to_zarr(folder).close()
    file = folder / node / "zarr.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **change}) if change else "{")
    with pytest.raises(FormatError, match=r"data\.zarr"):
        from_zarr(folder).to_tensordict()


def test_a_link_to_an_ancestor_is_named(folder):
    rows().to_zarr(folder).close()
    (folder / "n" / "loop").symlink_to(folder)
    with pytest.raises(FormatError, match=r"'loop'.*contains it"):
        from_zarr(folder).to_tensordict()


def test_a_key_that_is_too_long_and_a_url_are_refused(folder):
    with pytest.raises(UnstorableError, match="too long"):
        TensorDict({"k" * 256: 1}).to_zarr(folder)
    with pytest.raises(ValueError, match="is a URL"):
        from_zarr("memory://data.zarr")


EXCHANGE = """
import fractions, sys, torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

ours = TensorDict.from_zarr(sys.argv[1] + "/ours.zarr", allow_pickle=False)
assert (ours.batch_size, ours.names, ours["n"].batch_size) == ((2,), ["t"], (2, 3))
assert ours["config"] == {"gains": [1, 2]} and ours[1]["counts"] == 4 and ours[0]["words"] == "é"
try:
    misread = ours["pairs"]
except Exception:
    pass
else:
    raise AssertionError(misread)
td = TensorDict({key: ours.get(key) for key in ours.keys() if key != "pairs"}, [2], names=["t"])
td["odd"] = NonTensorData(fractions.Fraction(1, 3), batch_size=[2])
td["raw"] = NonTensorStack(b"a", b"b")
td.to_zarr(sys.argv[1] + "/theirs.zarr", chunks=(1,))
"""


def test_both_ways_with_the_pypi_release(pypi_release, tmp_path):
    td = TensorDict(x=torch.tensor([[True], [False]]), batch_size=[2], names=["t"])
    td["n"] = TensorDict(y=torch.rand(2, 3, dtype=torch.float64), batch_size=[2, 3])
    td["config"], td["task"] = NonTensorData({"gains": [1, 2]}), "lift"
    td["words"], td["counts"] = NonTensorStack("é", ""), NonTensorStack(3, 4)
    pairs = NonTensorStack._of([(1, 2), (3, 4)], td.batch_size)
    td.copy().set("pairs", pairs).to_zarr(tmp_path / "ours.zarr").close()
    pypi_release.run(EXCHANGE, tmp_path)
    with from_zarr(tmp_path / "theirs.zarr", allow_pickle=True) as stored:
        assert (stored.names, stored["odd"], stored["raw"]) == (["t"], THIRD, [b"a", b"b"])
        for key in td.keys():
            assert content(stored.get(key)) == content(td.get(key)), key
