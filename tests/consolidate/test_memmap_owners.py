"""Who owns mapped data: private and write-through mappings, open writers, and stored rows."""

import copy
import fractions
import io
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from support.disk import content, files_in, in_fork, rows
from tensordict import (
    MemoryMappedTensor,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    append_memmap,
    load_memmap,
)
from tensordict_consolidate import PickleRefusedError

pytestmark = pytest.mark.usefixtures("unsynced")
FORMS = pytest.mark.parametrize("portable", [None, False], ids=["json", "text"])


def labelled(start=0):
    words = NonTensorStack(*(f"w{start + n}" for n in range(4)))
    return rows(start=start).update({"word": words, "split": f"s{start}"})


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    assert b".memmap" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


TRAVELS = {
    "pickle": lambda td: pickle.loads(pickle.dumps(td)),
    "worker": lambda td: pickle.loads(ForkingPickler.dumps(td)),
    "deepcopy": copy.deepcopy,
    "torch.save": through_torch_save,
    "torch.save 5": lambda td: through_torch_save(td, pickle_protocol=5),
}


@FORMS
@pytest.mark.parametrize("way", TRAVELS)
@pytest.mark.parametrize("load", [TensorDict.load, load_memmap])
def test_a_copy_writes_through_only_if_it_is_a_reference(tmp_path, load, way, portable):
    labelled().save(tmp_path, portable=portable)
    original, wanted = load(tmp_path), labelled()
    with torch.inference_mode():
        original[0] = labelled(5)[0]
    twin = TRAVELS[way](original)
    twin[1] = labelled(7)[1]
    if load is load_memmap:
        wanted[0] = labelled(5)[0]
        if way in ("pickle", "worker"):
            wanted[1] = labelled(7)[1]
    assert (twin[0]["word"], twin[0]["a"], twin[1]["split"]) == ("w5", 5, "s7")
    assert content(load_memmap(tmp_path)) == content(wanted)


@FORMS
@pytest.mark.parametrize("name", ["run", "run.tdz"])
def test_what_was_loaded_keeps_its_values_when_the_path_is_written_again(tmp_path, name, portable):
    labelled().save(tmp_path / name, portable=portable)
    loaded = TensorDict.load(tmp_path / name)
    message = pickle.dumps(loaded)
    labelled(1).memmap(tmp_path / name, portable=portable)
    assert content(loaded) == content(pickle.loads(message)) == content(labelled())
    assert content(loaded.save(tmp_path / "copy")) == content(labelled())


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs Linux")
def test_a_worker_gets_private_writes_that_torch_does_not_count(tmp_path):
    TensorDict(x=torch.zeros(100_000)).save(tmp_path)
    leaf = TensorDict.load(tmp_path)["x"]
    assert not leaf.any() and len(ForkingPickler.dumps(leaf)) < 1000
    leaf.numpy()[-1] = 1
    assert TRAVELS["worker"](leaf)[-1] == 1 and len(ForkingPickler.dumps(leaf[:50_000])) < 1000


def test_torch_save_of_a_view_holds_its_values_and_no_others(tmp_path):
    secret = torch.frombuffer(bytearray(b"open....not for publication....."), dtype=torch.uint8)
    stored = TensorDict(x=secret.view(4, 8), batch_size=[4]).memmap(tmp_path)
    for value in (stored[:1], stored["x"][0], stored["x"][:1, ::2], stored[0].state_dict()):
        torch.save(value, file := io.BytesIO())
        assert b"publication" not in file.getvalue() and b"x.memmap" not in file.getvalue()
    torch.save(stored["x"], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).equal(stored["x"])


@FORMS
@pytest.mark.parametrize("load", [TensorDict.load, load_memmap])
def test_a_row_from_another_process_reaches_every_view_whole(tmp_path, load, portable):
    writer, wanted = labelled().memmap(tmp_path, portable=portable), labelled()
    handles = [load(tmp_path) for _ in range(6)]
    tail, row, sample = handles[0][2:], handles[1][3], handles[1][[3]]
    assert in_fork(lambda: writer.__setitem__(3, labelled(5)[0])) == 0
    wanted[3] = labelled(5)[0]
    assert tail["split"] == ["s0", "s5"]
    assert content(tail) == content(wanted[2:]) and content(row) == content(wanted[3])
    assert content(handles[2][[3, 0]]) == content(wanted[[3, 0]])
    assert content(handles[3].clone()) == content(wanted)
    assert content(handles[5].memmap(tmp_path / "copy", copy_existing=True)) == content(wanted)
    assert handles[4]["split"] == wanted["split"] and sample["split"] == "s0"
    writer[0] = wanted[0] = labelled(9)[0]
    assert content(load_memmap(tmp_path)) == content(wanted)


def test_a_row_of_anonymous_memory_is_whole_too():
    stored = labelled().memmap()
    assert in_fork(lambda: stored.__setitem__(1, {"a": 9.0, "word": "new"})) == 0
    assert (stored[1]["a"], stored[1]["word"]) == (9, "new")


@FORMS
def test_a_pickle_from_another_process_needs_permission_and_ones_own_does_not(tmp_path, portable):
    third = NonTensorData(fractions.Fraction(1, 3))
    stored = labelled().memmap(tmp_path, portable=portable)
    other = labelled().memmap_like(tmp_path, share_non_tensor=True)
    wary = load_memmap(tmp_path)
    stored[0] = {"word": third}
    assert stored[0]["word"] == other[0]["word"] == third.data
    with pytest.raises(PickleRefusedError, match="allow_pickle"):
        wary[0]["word"]
    with pytest.raises(TypeError, match="allow_pickle"):
        load_memmap(tmp_path, allow_pickle="false")


def test_allocation_reopens_grows_and_adds_without_erasing(tmp_path):
    model = TensorDict(a=torch.tensor(0.0), caption="")
    model.expand(3).memmap_like(tmp_path)[0] = {"a": 7.0, "caption": "bus"}
    before = files_in(tmp_path)
    assert model.expand(3).memmap_like(tmp_path)["caption"] == ["bus", "", ""]
    assert files_in(tmp_path) == before
    with pytest.warns(FutureWarning, match="grown"):
        model.set("b", torch.tensor(1)).expand(4).memmap_like(tmp_path)
    wanted = {"a": [7, 0, 0, 0], "caption": ["bus", "", "", ""], "b": [0] * 4}
    assert load_memmap(tmp_path).to_dict(convert_tensors=True) == wanted


MISFITS = {
    "fewer_rows": ("'a'", lambda: rows(3)),
    "dtype": ("'a'", lambda: rows().int()),
    "row_shape": ("'b'", lambda: rows().set(("n", "b"), torch.zeros(4, 3))),
    "missing_key": ("'n'", lambda: rows().exclude("n")),
    "leaf_for_level": ("'n'", lambda: rows().set("n", torch.zeros(4))),
    "object_for_leaf": ("'a'", lambda: rows().set("a", "text")),
}


@pytest.mark.parametrize("name", MISFITS)
@pytest.mark.parametrize("target", ["buffer", "buffer.tdz"])
def test_allocation_that_would_erase_rows_is_refused_by_key(tmp_path, name, target):
    rows(start=1).save(tmp_path / target)
    before = files_in(tmp_path)
    with pytest.raises(RuntimeError, match=MISFITS[name][0]):
        MISFITS[name][1]().memmap_like(tmp_path / target)
    assert files_in(tmp_path) == before


def test_files_without_metadata_keep_their_rows(tmp_path):
    for name in ("x", "y"):
        MemoryMappedTensor.ones(2, filename=tmp_path / f"{name}.memmap")
    schema = {"x": ([], torch.float32)}
    td = TensorDict.from_schema(schema, batch_size=[2], storage="memmap", prefix=tmp_path)
    assert td["x"].tolist() == td.make_memmap("y", [2]).tolist() == [1, 1]
    again = MemoryMappedTensor.empty(3, filename=tmp_path / "y.memmap", existsok=True)
    assert again.tolist() == [1, 1, 0]


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
@pytest.mark.parametrize("target", ["buffer", "buffer.tdz"])
@pytest.mark.parametrize("how", ["memmap_like", "r+"])
def test_an_open_writer_is_not_replaced(tmp_path, how, target):
    path = tmp_path / target
    rows().save(path)
    leaf = (load_memmap(path, mode="r+") if how == "r+" else rows().memmap_like(path))["n", "b"]

    def refused():
        with pytest.raises(BlockingIOError, match="open for writing"):
            rows(start=1).save(path)

    refused()
    assert in_fork(refused) == 0
    leaf[0] = -1
    assert TensorDict.load(path)["n", "b"][0].tolist() == [-1, -1]
    del leaf
    rows(start=1).save(path)
    assert content(load_memmap(path)) == content(rows(start=1))


WRITES = {
    "row": lambda td: td.__setitem__(0, rows()[3]),
    "view": lambda td: td[1:].zero_(),
    "reshaped": lambda td: td.view(2, 2).add_(1),
    "update_": lambda td: td.update_(rows(start=5)),
    "set_": lambda td: td.set_("a", torch.ones(4)),
    "operator": lambda td: td["a"].__iadd__(1),
    "out": lambda td: torch.neg(torch.ones(4), out=td["a"]),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_handle_whose_files_were_replaced_keeps_its_values_and_refuses_writes(tmp_path, name):
    stale = rows().memmap(tmp_path)
    rows(start=1).save(tmp_path)
    with pytest.raises(RuntimeError, match="memmap_refresh_"):
        WRITES[name](stale)
    assert content(stale) == content(stale.clone().add_(0)) == content(rows())
    assert content(pickle.loads(ForkingPickler.dumps(stale))) == content(rows())
    WRITES[name](stale.memmap_refresh_())
    assert content(load_memmap(tmp_path)) == content(stale) != content(rows(start=1))


CONTAINER_WRITES = {
    **{name: WRITES[name] for name in ("row", "view", "reshaped", "update_", "set_")},
    "rows": lambda td: td.__setitem__(torch.tensor([2, 0]), rows(2, 7)),
    "level": lambda td: td["n"].mul_(2),
    "fused": lambda td: td.add_(rows().consolidate()),
    "block": lambda td: td.copy_(rows(start=5).consolidate()),
    "set_at_": lambda td: td.set_at_("a", torch.tensor(9.0), 1),
    "fill_": lambda td: td.fill_("a", 9),
    "zero_": lambda td: td.zero_(),
    "masked_fill_": lambda td: td.masked_fill_(torch.ones(4, dtype=torch.bool), 9),
    "apply_": lambda td: td.apply_(torch.neg),
    "stack_out": lambda td: torch.stack(rows(start=5).unbind(0), out=td),
}
TENSOR_WRITES = {
    "operator": WRITES["operator"],
    "item": lambda td: td["a"].__setitem__(0, 9),
    "method": lambda td: td["n", "b"][1:].normal_(),
}
HANDLES = {
    "memmap": (TensorDict.memmap, TensorDict.save),
    "load_memmap": (lambda td, path: load_memmap(td.save(path).saved_path), TensorDict.save),
    "other_keys": (TensorDict.memmap, lambda td, path: td.rename_key_("a", "z").save(path)),
    "consolidate": (TensorDict.consolidate, TensorDict.consolidate),
}


@pytest.mark.parametrize("kind", HANDLES)
def test_a_handle_refuses_writes_once_another_process_has_replaced_it(tmp_path, kind):
    make, replace = HANDLES[kind]
    stale = make(rows(), tmp_path / "run").add_(0).update_(rows())
    assert in_fork(lambda: replace(rows(start=1), tmp_path / "run")) == 0
    before, accepted = files_in(tmp_path), []
    writes = CONTAINER_WRITES | ({} if kind == "consolidate" else TENSOR_WRITES)
    for name, write in writes.items():
        try:
            write(stale)
            accepted.append(name)
        except RuntimeError as error:
            assert "would be lost" in str(error)
        write(stale.clone())
    assert accepted == []
    assert content(stale) == content(rows()) and files_in(tmp_path) == before


def test_a_row_is_refused_whole_if_one_of_its_files_was_replaced(tmp_path):
    stale = rows().memmap(tmp_path).update_(rows())
    assert in_fork(lambda: load_memmap(tmp_path).set(("n", "b"), torch.ones(4)).memmap_()) == 0
    with pytest.raises(RuntimeError, match=r"b\.memmap was replaced"):
        stale[0] = rows()[3]
    stale["a"][1] = 7
    assert load_memmap(tmp_path)["a"].tolist() == [0, 7, 2, 3]


@pytest.mark.parametrize("make", [TensorDict.memmap, TensorDict.consolidate])
def test_a_handle_whose_path_was_moved_goes_on_writing(tmp_path, make):
    handle = make(rows(), tmp_path / "run")
    (tmp_path / "run").rename(tmp_path / "old")
    handle.add_(1)
    load = load_memmap if make is TensorDict.memmap else TensorDict.from_consolidated
    assert content(load(tmp_path / "old")) == content(rows(start=1))


CHANGES = {
    "append": lambda path: append_memmap(path, rows()),
    "new_tensor": lambda path: load_memmap(path).make_memmap(("n", "c"), [4]).fill_(1),
    "save": lambda path: rows(start=1).save(path),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "make", [TensorDict.memmap, lambda td, p: load_memmap(td.save(p).saved_path)]
)
def test_saving_without_a_path_does_not_undo_what_others_have_stored(tmp_path, make, change):
    stale = make(rows(), tmp_path)
    twin = pickle.loads(pickle.dumps(stale))
    assert in_fork(lambda: CHANGES[change](tmp_path)) == 0
    wanted = content(TensorDict.load(tmp_path))
    for handle in (stale,) if change == "new_tensor" else (stale, twin):
        with pytest.raises(RuntimeError, match=r"has (changed|grown)"):
            handle.memmap_(checksum=True)
    stale.memmap_refresh_().memmap_(checksum=True)
    assert content(TensorDict.load(tmp_path, verify=True)) == wanted


def test_saving_without_a_path_stores_ones_own_deletions(tmp_path):
    rows().set("empty", torch.zeros(4, 0)).save(tmp_path)
    handle = load_memmap(tmp_path)
    handle.make_memmap("late", [4])
    handle.del_("late").del_("n").memmap_()
    assert list(load_memmap(tmp_path).keys()) == ["a", "empty"]


def test_a_level_and_then_its_parent_are_saved_without_a_path(tmp_path):
    rows().select("n").set("z", torch.ones(4)).save(tmp_path)
    handle = load_memmap(tmp_path)
    handle["n"].set("c", torch.ones(4, 3)).memmap_()
    handle.memmap_(checksum=True)
    assert content(TensorDict.load(tmp_path, verify=True)) == content(handle)


@pytest.mark.parametrize("write", [TensorDict.save, TensorDict.memmap_like, TensorDict.consolidate])
def test_an_empty_path_does_not_mean_the_current_directory(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="empty name"):
        write(rows(), "")
    assert os.listdir() == []


def test_a_level_is_saved_over_only_with_the_batch_size_of_its_parent(tmp_path):
    rows().save(tmp_path)
    with pytest.raises(RuntimeError, match=r"is a level of .* batch size \[4\]"):
        rows(3).save(tmp_path / "n")
    rows(3).save(tmp_path / "apart")
    assert content(load_memmap(tmp_path)) == content(rows())
    rows().save(tmp_path / "n")
    assert content(load_memmap(tmp_path)["n"]) == content(rows())


def test_a_directory_is_not_saved_into_a_zarr_store(tmp_path):
    pytest.importorskip("zarr")
    rows().to_zarr(tmp_path / "run").close()
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="Zarr store"):
        rows(start=1).save(tmp_path / "run")
    assert files_in(tmp_path) == before


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_a_new_level_of_a_shared_directory_is_shared_too(tmp_path):
    rows().save(tmp_path)
    tmp_path.chmod(0o770)
    rows().set(("p", "q", "x"), torch.ones(4)).save(tmp_path).make_memmap(("r", "s", "y"), [4])
    modes = {(tmp_path / level).stat().st_mode & 0o777 for level in ("p", "p/q", "r", "r/s")}
    assert modes == {0o770}


def test_a_writer_may_save_its_own_rows(tmp_path):
    buffer = rows().memmap_like(tmp_path).add_(1)
    buffer.memmap_(checksum=True)[:2].save(tmp_path, copy_existing=True)
    assert load_memmap(tmp_path)["a"].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["run", "run.tdz"])
def test_jagged_leaves_go_on_sharing_their_offsets(tmp_path, name):
    offsets = torch.tensor([0, 1, 3])
    x, y = (torch.nested.nested_tensor_from_jagged(torch.rand(3), offsets) for _ in "xy")
    td = TensorDict(x=x, n={"y": y}, batch_size=[2])
    options = {"compression": "deflate"} if name.endswith("z") else {}
    for result in (
        td.memmap(tmp_path / name, **options),
        load_memmap(tmp_path / name),
        td.memmap(),
    ):
        assert (result["x"] + result["n", "y"]).values().equal((td["x"] + td["n", "y"]).values())


def test_a_storage_is_viewed_where_that_loses_nothing_and_else_copied(tmp_path):
    stored, ramp = rows().memmap(tmp_path / "run"), torch.arange(4.0)
    own = MemoryMappedTensor.from_tensor(ramp, filename=tmp_path / "run/own.memmap")
    stored.make_memmap_from_storage("own", own.untyped_storage(), [4]).add_(1)
    stored.make_memmap_from_storage(("m", "copied"), ramp.untyped_storage(), [4])
    loaded = load_memmap(tmp_path / "run")
    assert loaded["own"].tolist() == own.tolist() == [1, 2, 3, 4]
    assert loaded["m", "copied"].tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="already has a file"):
        stored.make_memmap_from_storage("other", own.untyped_storage(), [4])
    rows().memmap().make_memmap_from_storage("viewed", ramp.untyped_storage(), [4]).zero_()
    assert not ramp.any()


def test_a_storage_that_torch_has_mapped_keeps_its_file(tmp_path):
    file = tmp_path / "x.memmap"
    storage = torch.UntypedStorage.from_file(str(file), True, 16)
    for options in ({}, {"filename": file}):
        tensor = MemoryMappedTensor.from_storage(storage, dtype=torch.int32, **options)
        pickle.loads(pickle.dumps(tensor)).add_(1)
    assert (tensor.filename, tensor.tolist(), storage[0]) == (str(file), [2] * 4, 2)
    for wrong in (storage, torch.ones(4).untyped_storage()):
        with pytest.raises(RuntimeError, match="does not map"):
            MemoryMappedTensor.from_storage(wrong, filename=__file__)


def test_a_mapped_tensor_is_not_written_through_a_link(tmp_path):
    (tmp_path / "notes").write_text("keep")
    (tmp_path / "x").symlink_to("notes")
    for make in (MemoryMappedTensor.zeros, MemoryMappedTensor.empty):
        with pytest.raises(RuntimeError, match="symbolic link"):
            make(2, filename=tmp_path / "x", existsok=True)
    assert (tmp_path / "notes").read_text() == "keep"


def test_a_link_to_a_directory_stays_a_link(tmp_path):
    (tmp_path / "latest").symlink_to("run")
    for start in (0, 1):
        rows(start=start).save(tmp_path / "latest")
        assert content(load_memmap(tmp_path / "run")) == content(rows(start=start))
    assert (tmp_path / "latest").is_symlink()


@pytest.mark.parametrize("name", ["run", "run.tdz"])
def test_loading_under_fake_tensor_mode(tmp_path, name):
    from torch._subclasses import FakeTensor, FakeTensorMode

    labelled().save(tmp_path / name, portable=False)
    with FakeTensorMode():
        loaded = load_memmap(tmp_path / name)
    assert isinstance(loaded["n", "b"], FakeTensor) and loaded["n", "b"].shape == (4, 2)
    assert loaded["word"] == labelled()["word"]
