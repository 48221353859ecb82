"""Saving to a memmap directory, opening it, and changing it in place."""

import collections
import fractions
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensordict
from support.disk import ODD_KEYS, content, files_in, rows, trees
from tensordict import (
    LazyStackedTensorDict,
    MemoryMappedTensor,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictParams,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
    load_memmap,
)
from tensordict_consolidate import (
    LimitError,
    PickleRefusedError,
    UnstorableError,
)
from tensordict_consolidate.common import streaming
from tensordict_consolidate.memmap import _directory, convert_to_memmap, open_memmap


class Pair(TensorClass):
    x: torch.Tensor
    label: str
    spare: torch.Tensor | None = None


class State(TypedTensorDict):
    x: torch.Tensor


def labelled():
    return rows().update({"word": NonTensorStack(*"abcd"), "split": "train"})


def ragged(layout):
    return torch.nested.nested_tensor([torch.ones(1, 2), torch.rand(3, 2)], layout=layout)


def with_holes():
    values, offsets = torch.rand(9, 2), torch.tensor([0, 4, 9])
    return torch.nested.nested_tensor_from_jagged(values, offsets, torch.tensor([2, 3]))


CONTAINERS = {
    "lazy": lambda: lazy_stack([rows(), rows().set("c", torch.ones(4))], 1).rename(None, "copy"),
    "uneven": lambda: lazy_stack([rows(2), rows(3)]),
    "no_members": lambda: LazyStackedTensorDict(batch_size=[3]),
    "tensorclass": lambda: Pair(x=torch.ones(2), label="hi", batch_size=[2]),
    "inner_class": lambda: TensorDict(p=Pair(x=torch.ones(2), label="hi", batch_size=[2])),
    "typed": lambda: State(x=torch.ones(2), batch_size=[2]),
    "strided": lambda: TensorDict({"j": ragged(torch.strided), "j.shape": torch.ones(2)}, [2]),
    "jagged": lambda: TensorDict({"j": ragged(torch.jagged), "k": with_holes()}, [2]),
    "unbatched": lambda: TensorDict({"u": UnbatchedTensor(torch.rand(7))}, [2]),
    "column": lambda: NonTensorStack([1, 2], [3, 4]),
    "odd_leaves": lambda: TensorDict({key: torch.rand(1) for key in ODD_KEYS}, [1], names=["t"]),
    "odd_levels": lambda: TensorDict({key: rows() for key in ODD_KEYS if key != "a"} | {"a": 1}),
}


@pytest.mark.usefixtures("unsynced")
@given(td=trees(), atomic=st.booleans(), portable=st.booleans())
def test_round_trip_over_whatever_was_there(tmp_path_factory, td, atomic, portable):
    folder = tmp_path_factory.getbasetemp() / "overwritten"
    options = {"checksum": True, "portable": portable}
    assert content(td.memmap(folder, atomic=atomic, **options)) == content(td)
    assert content(load_memmap(folder, verify=True)) == content(td)
    fresh = tmp_path_factory.mktemp("fresh")
    td.memmap(fresh, **options)
    assert files_in(folder) == files_in(fresh)


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_comes_back(tmp_path, name):
    td = CONTAINERS[name]()
    results = [td.save(tmp_path / "a", checksum=True), load_memmap(tmp_path / "a", verify=True)]
    results += [td.save(tmp_path / "c.tdz"), load_memmap(tmp_path / "c.tdz", verify=True)]
    results += [td.memmap_like(tmp_path / "a")]
    for result in [*results, td.memmap(), td.clone().memmap_(tmp_path / "b")]:
        assert type(result) is type(td)
        assert content(result) == content(td)
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c.tdz"]


def test_the_result_is_locked_and_mapped_and_the_source_is_unchanged(tmp_path):
    source = rows()
    stored = source.memmap(tmp_path)
    assert (stored.is_locked, stored.is_memmap(), stored.device.type) == (True, True, "cpu")
    assert (stored.saved_path, stored["n"].saved_path) == (tmp_path, tmp_path / "n")
    stored.add_(1)
    loaded = tensordict.load(tmp_path)
    assert content(loaded) == content(rows() + 1) and not loaded.is_locked
    assert content(source) == content(rows()) and not source.is_memmap()


def test_in_place_keeps_the_nested_containers_and_later_the_mappings(tmp_path):
    td = labelled()
    child = td["n"]
    assert td.memmap_(tmp_path) is td and td["n"] is child and child.is_locked
    leaf = td["a"]
    with td.unlock_():
        td["new"] = torch.ones(4)
    td.memmap_(tmp_path, atomic=True).memmap_()
    assert td["a"] is leaf
    leaf.fill_(3)
    assert content(load_memmap(tmp_path)) == content(td)


def test_mapping_a_level_of_a_consolidated_tensordict_leaves_no_stale_block():
    td = rows().consolidate()
    td["n"].memmap_().add_(1)
    assert (td + td)["n", "b"][0].tolist() == [22, 22]
    assert content(pickle.loads(pickle.dumps(td))) == content(td)


@pytest.mark.parametrize("anonymous", [False, True])
def test_rows_reach_another_process_by_reference(tmp_path, anonymous):
    stored = rows(100_000).memmap(None if anonymous else tmp_path)
    message = ForkingPickler.dumps(stored[10:90_000].unsqueeze(1))
    assert len(message) < 3000
    pickle.loads(message).zero_()
    assert stored["a"][9:11].tolist() == [9, 0]


def test_preallocation_is_sparse_and_reopens_a_buffer(tmp_path):
    model = rows(1).expand(1_000_000)
    model.memmap_like(tmp_path)[5] = rows()[3]
    found = os.stat(tmp_path / "a.memmap")
    assert getattr(found, "st_blocks", 0) * 512 < found.st_size == 4_000_000
    assert model.memmap_like(tmp_path)["a"][4:6].tolist() == [0, 3]
    with pytest.warns(FutureWarning, match="grown"):
        assert rows(1).expand(1_000_001).memmap_like(tmp_path)["a"][5] == 3
    assert model.to("meta").memmap_like()["n", "b"].shape == (1_000_000, 2)


def test_an_open_handle_follows_an_overwrite_in_place_but_not_a_replacement(tmp_path):
    handle = rows().set("s", "old").memmap(tmp_path)
    rows(start=1).set("s", "new").memmap(tmp_path, atomic=False)
    assert handle["s"] == "new"
    rows(start=2).save(tmp_path)
    assert content(handle) == content(rows(start=1).set("s", "new"))
    assert content(handle.memmap_refresh_()) == content(rows(start=2)) and handle.is_locked


@pytest.mark.parametrize("atomic", [False, True])
def test_views_can_be_saved_over_their_own_files(tmp_path, atomic):
    square = TensorDict(a=torch.rand(3, 3), b=torch.rand(3, 3), batch_size=[3, 3])
    stored = square.memmap(tmp_path)
    swapped = TensorDict(a=stored["b"], b=stored["a"].t(), batch_size=[3, 3])
    wanted = content(swapped)
    swapped.memmap(tmp_path, copy_existing=True, atomic=atomic)
    assert content(load_memmap(tmp_path)) == wanted


def test_threads(tmp_path):
    future = rows().memmap(tmp_path, num_threads=2, return_early=True)
    assert content(future.result()) == content(load_memmap(tmp_path)) == content(rows())


def test_mode_r_keeps_writes_in_the_process(tmp_path):
    labelled().memmap(tmp_path)
    private = load_memmap(tmp_path, mode="r")
    private[0] = labelled()[2]
    assert private[0]["word"] == "c"
    assert content(load_memmap(tmp_path)) == content(labelled())


def test_subpath_device_and_out(tmp_path):
    TensorDict(rows=rows(), lazy=lazy_stack([rows(), rows(start=1)])).memmap(tmp_path)
    assert content(load_memmap(tmp_path, subpath="lazy/1")) == content(rows(start=1))
    assert load_memmap(tmp_path, subpath=("lazy", "n")).batch_size == (2, 4)
    assert load_memmap(tmp_path, "meta")["rows", "a"].is_meta
    os.remove(tmp_path / "lazy/0/a.memmap")
    out = TensorDict(n={"old": torch.ones(1)}, gone=1)
    child = out["n"]
    assert load_memmap(tmp_path, subpath="rows", out=out) is out
    assert out["n"] is child and sorted(out.keys(True, True), key=str) == [("n", "b"), "a"]
    for subpath in ("none", "rows/a"):
        with pytest.raises(ValueError, match="no nested tensordict"):
            load_memmap(tmp_path, subpath=subpath)
    with pytest.raises(RuntimeError, match="locked"):
        rows().lock_().load_(tmp_path / "rows")
    with pytest.raises(ValueError, match="into this"):
        lazy_stack([rows()]).load_memmap_(tmp_path / "rows")


def test_make_memmap_adds_files_that_other_handles_find(tmp_path):
    stored = rows().memmap(tmp_path)
    other = load_memmap(tmp_path)
    stored.make_memmap("shape", [4, 2], dtype=torch.int8).fill_(1)
    stored.make_memmap(("n", "deep", "er", "j"), torch.tensor([[1], [2], [3], [4]]))[3].fill_(2)
    other.make_memmap_from_tensor("c", torch.arange(4))
    other.memmap_refresh_(), stored.memmap_refresh_()
    assert other["shape"].sum() == 8 and other["n", "deep", "er", "j"][3].tolist() == [2] * 4
    assert stored["c"].tolist() == [0, 1, 2, 3] and stored["n", "deep"].is_locked
    assert isinstance(TensorDict(note="x").memmap_().make_memmap("a", [2]), MemoryMappedTensor)


def test_make_memmap_sets_a_field_of_a_tensorclass(tmp_path):
    CONTAINERS["tensorclass"]().memmap(tmp_path).make_memmap_from_tensor("spare", torch.ones(2))
    assert Pair.load_memmap(tmp_path).spare.tolist() == [1, 1]


def test_refused_arguments_change_no_file(tmp_path):
    stored = rows().memmap(tmp_path / "a")
    before = files_in(tmp_path)
    refused = [
        ("copy_existing", lambda: stored.memmap(tmp_path / "b")),
        ("already exists", lambda: rows().memmap(tmp_path / "a", existsok=False)),
        ("already exists", lambda: TensorDict(z=1).memmap(tmp_path / "a", existsok=False)),
        ("robust_key", lambda: rows().memmap(tmp_path / "a", robust_key=False)),
        ("need a path", lambda: rows().memmap(checksum=True)),
        ("needs an archive", lambda: rows().memmap(tmp_path / "b", compression="deflate")),
        ("compression must", lambda: rows().memmap(tmp_path / "b.tdz", compression="zip")),
        ("URL", lambda: rows().save("s3://bucket/run")),
        ("URL", lambda: MemoryMappedTensor.zeros(2, filename="s3://bucket/x")),
        ("private", lambda: TensorDict.load(tmp_path / "a").make_memmap("z", [4])),
        ("'s'", lambda: TensorDict(s=torch.eye(2).to_sparse()).memmap(tmp_path / "a")),
        ("'f'", lambda: TensorDict(f=NonTensorData(lambda: 0)).memmap(tmp_path / "a")),
        ("in-place", lambda: TensorDictParams(rows()).memmap_(tmp_path / "a")),
        ("already exists", lambda: stored.make_memmap("a", [4])),
        ("batch dimension", lambda: stored.make_memmap(("m", "z"), [3])),
        ("memory-mapped", lambda: rows().make_memmap("z", [4])),
        ("no path", lambda: rows().memmap().memmap_refresh_()),
    ]
    for text, action in refused:
        with pytest.raises((RuntimeError, ValueError), match=text):
            action()
    assert files_in(tmp_path) == before


def test_objects_written_in_place_reach_the_directory(tmp_path):
    labelled().memmap(tmp_path)
    first, second = load_memmap(tmp_path), load_memmap(tmp_path)
    first[0] = {"word": (1, b"x"), "split": "test"}
    second[1:3].set_at_("word", "z", 1)
    second[3] = {"split": "valid"}
    loaded = load_memmap(tmp_path)
    assert loaded["word"] == [(1, b"x"), "b", "z", "d"]
    assert loaded["split"] == ["test", "train", "train", "valid"]


def test_an_object_write_that_cannot_reach_the_directory_is_refused_whole(tmp_path):
    stored = labelled().memmap(tmp_path)
    with pytest.raises(RuntimeError, match="pickled"):
        stored[0] = {"a": 9.0, "word": NonTensorData(lambda: 0)}
    stored[:2].update_({"split": "train"})
    assert content(load_memmap(tmp_path)) == content(labelled())
    labelled().save(tmp_path)
    with pytest.raises(RuntimeError, match="replaced"):
        stored[0] = labelled()[1]


@pytest.mark.parametrize("value", [fractions.Fraction(1, 3), collections.Counter("aab")])
def test_a_pickle_loads_only_on_request(tmp_path, value):
    td = TensorDict(one=NonTensorData(value), each=NonTensorStack(value, 1), batch_size=[2])
    td.memmap(tmp_path)
    with pytest.raises(PickleRefusedError, match="'one'.*allow_pickle"):
        load_memmap(tmp_path)
    assert content(load_memmap(tmp_path, allow_pickle=True)) == content(td)


def test_an_unknown_class_is_not_imported(tmp_path):
    CONTAINERS["tensorclass"]().memmap(tmp_path)
    (tmp_path / "meta.json").write_text("""{"_type": "<class 'this.Zen'>"}""")
    assert type(load_memmap(tmp_path)) is TensorDict and "this" not in sys.modules
    assert Pair.load_memmap(tmp_path).label == "hi"
    td, version, checksummed = open_memmap(tmp_path)
    assert (type(td), td["label"], version, checksummed) == (TensorDict, "hi", 1, False)


def test_leaves_past_the_limit_on_mappings_are_read_into_memory(tmp_path, monkeypatch):
    td = TensorDict({f"k{i}": torch.rand(i + 1) for i in range(4)})
    td.memmap(tmp_path)
    monkeypatch.setattr(_directory, "FEW_FILES", 1)
    monkeypatch.setattr(_directory, "spare_mappings", lambda: 2)
    loaded = TensorDict.load(tmp_path)
    assert content(loaded) == content(td)
    assert [isinstance(leaf, MemoryMappedTensor) for leaf in loaded.values()] == [1, 1, 1, 0]
    with pytest.raises(LimitError, match="max_map_count"):
        load_memmap(tmp_path)


@pytest.mark.parametrize("limit", [4, 8, 24, 50, 1000])
def test_windows_cover_a_shape_in_order_within_the_limit(limit, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", limit)
    grid = torch.arange(30, dtype=torch.int32).view(2, 5, 3)
    pieces = [grid[window].flatten() for window in streaming.windows(grid.shape, 4)]
    assert torch.equal(torch.cat(pieces), grid.flatten())
    assert max(piece.nbytes for piece in pieces) <= limit


def test_a_large_leaf_streams_between_the_formats(tmp_path):
    pytest.importorskip("h5py")
    td, steps = TensorDict(x=torch.rand(2, 4_500_000), s="text"), []
    with td.to_h5(tmp_path / "a.h5", checksum=True) as stored:
        convert_to_memmap(stored, tmp_path / "a", checksum=True, progress=steps.append)
    assert sum(steps) == td["x"].nbytes and max(steps) <= 16 << 20
    assert torch.equal(load_memmap(tmp_path / "a", verify=True)["x"], td["x"])
    TensorDict.from_h5(tmp_path / "a.h5", verify=True).close()


@pytest.mark.parametrize("storage", [None, "shared", "memmap", "h5"])
def test_from_schema_gives_zeros(tmp_path, storage):
    options = {"memmap": {"prefix": tmp_path}, "h5": {"filename": tmp_path / "a.h5"}}
    schema = {"a": ([], torch.float32), ("n", "b"): ([2], torch.float32)}
    td = TensorDict.from_schema(schema, batch_size=[4], storage=storage, **options.get(storage, {}))
    assert content(td) == content(rows().zero_())
    assert (td.is_shared(), td.is_memmap()) == (storage == "shared", storage == "memmap")


def test_from_schema_refuses_what_it_would_ignore():
    with pytest.raises(ValueError, match="tape"):
        TensorDict.from_schema({}, storage="tape")
    with pytest.raises(ValueError, match="CPU"):
        TensorDict.from_schema({}, storage="memmap", device="meta")
    with pytest.raises(TypeError, match="prefix"):
        TensorDict.from_schema({}, prefix="here")
    with pytest.raises(TypeError, match="filename"):
        TensorDict.from_schema({}, storage="h5")


@pytest.mark.cuda
def test_cuda_tensors_are_saved_and_loaded(tmp_path):
    assert content(rows().cuda().memmap(tmp_path)) == content(rows())
    loaded = load_memmap(tmp_path, "cuda")
    assert loaded["n", "b"].is_cuda and content(loaded.cpu()) == content(rows())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_of_scalars_opens_and_one_without_rows_is_refused(tmp_path):
    scalars = torch.nested.nested_tensor([torch.tensor(1.0), torch.tensor(2.0)])
    TensorDict(x=scalars, batch_size=[2]).memmap(tmp_path)
    with pytest.raises(UnstorableError, match="'x'.*no rows"):
        TensorDict(x=torch.nested.nested_tensor([])).memmap(tmp_path)
    assert [row.tolist() for row in load_memmap(tmp_path)["x"].unbind()] == [1.0, 2.0]
