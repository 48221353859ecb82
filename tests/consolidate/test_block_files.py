"""A block that is a file: its views in other processes, and sources that map the target."""

import contextlib
import copy
import io
import multiprocessing
import pickle
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler

import fsspec
import numpy as np
import pytest
import torch

import tensordict_consolidate as stored
from support.blocks import CONTAINERS, grid, plain, pypi_file, robot
from tensordict import (
    MemoryMappedTensor,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    from_consolidated,
    from_module,
    from_safetensors,
    load_memmap,
    to_safetensors,
)
from tensordict_consolidate.common import mapped as mappings
from tensordict_consolidate.formats import writing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PARTS = {
    "leaf": lambda td: td["t"],
    "slice": lambda td: td[1:],
    "child": lambda td: td["arm"],
    "selection": lambda td: td.select("u"),
}


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def zero_what_arrives(pipe):
    pipe.recv().zero_()


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_a_part_reaches_another_process_and_writes_to_the_file(part, tmp_path):
    td, expected = robot().consolidate(tmp_path / "data"), robot()
    part(expected).zero_()
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    child = context.Process(target=zero_what_arrives, args=(there,), daemon=True)
    child.start()
    here.send(part(td))
    child.join(60)
    assert child.exitcode == 0
    assert td.is_consolidated()
    assert plain(td) == plain(from_consolidated(tmp_path / "data")) == plain(expected)


def test_workers_read_one_file_and_write_another(tmp_path):
    source = TensorDict(x=grid(4), batch_size=[4]).consolidate(tmp_path / "source")
    out = source.clone().zero_().consolidate(tmp_path / "out")
    source.map(TensorDict.neg, num_workers=2, out=out, mp_start_method="fork")
    assert from_consolidated(tmp_path / "out")["x"].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("part", [*PARTS.values(), lambda td: td], ids=[*PARTS, "whole"])
def test_a_file_that_was_replaced_travels_as_a_copy(part, tmp_path):
    td = robot().consolidate(tmp_path / "data")
    robot().consolidate(tmp_path / "data")
    td["t"].add_(1)
    assert plain(sent(part(td))) == plain(part(td))
    assert not td["t"].is_shared()
    with pytest.raises(RuntimeError, match="no longer at"):
        td["t"].share_memory_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.uint16])
@pytest.mark.parametrize("part", [lambda td: td, lambda td: td["b"]], ids=["whole", "leaf"])
def test_saved_and_copied_values_do_not_depend_on_the_file(part, dtype, tmp_path):
    source = TensorDict(a=grid(3, dtype=dtype), b=grid(2, dtype=dtype, start=5))
    td, file = source.consolidate(tmp_path / "data"), io.BytesIO()
    torch.save(part(td), file)
    twin = copy.deepcopy(part(td))
    td["b"].view(torch.uint8).zero_()
    file.seek(0)
    assert plain(torch.load(file, weights_only=True)) == plain(twin) == plain(part(source))


def test_writes_to_a_strided_nested_tensor_reach_the_file_and_no_neighbour(tmp_path):
    td, expected = CONTAINERS["nested"]().consolidate(tmp_path / "data"), CONTAINERS["nested"]()
    td["n"].mul_(2)
    expected["n"].mul_(2)
    assert td.is_consolidated()
    assert plain(from_consolidated(tmp_path / "data")) == plain(sent(td)) == plain(expected)


def by_safetensors(values, path):
    pytest.importorskip("safetensors")
    to_safetensors(TensorDict(x=values), path)
    return from_safetensors(path)["x"]


def by_torch(values, path):
    torch.save(values, path)
    return torch.load(path, mmap=True)


def by_numpy(values, path):
    values.numpy().tofile(path)
    return torch.from_numpy(np.memmap(path, np.float32))


def by_memmap(values, path):
    return MemoryMappedTensor.from_tensor(values, filename=path)


@pytest.mark.parametrize("mapped", [by_safetensors, by_torch, by_numpy, by_memmap])
@pytest.mark.parametrize("use_buffer", [False, True])
def test_a_source_that_maps_the_target_keeps_its_values(mapped, use_buffer, tmp_path):
    path, values = tmp_path / "data", grid(100_000)
    td = TensorDict(first=torch.ones(50_000), x=mapped(values, path))
    td.consolidate(path, atomic=False, use_buffer=use_buffer)
    assert torch.equal(from_consolidated(path)["x"], values)
    assert torch.equal(td["x"], values)


@pytest.mark.parametrize(("old", "leaf"), [(b"", np.ones(3)), (b"other", torch.ones(3))])
def test_a_file_that_cannot_hold_the_source_is_written_in_place(old, leaf, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(old)
    with path.open("rb") as held:
        TensorDict(x=leaf).consolidate(path, atomic=False)
        assert held.read() == path.read_bytes() != old


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file is mapped")
def test_memory_of_numpy_that_is_no_file_does_not_stop_a_write_in_place(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"other")
    with path.open("rb") as held:
        TensorDict(x=np.ones(3)).consolidate(path, atomic=False)
        assert held.read() == path.read_bytes()


def test_where_the_system_cannot_tell_a_foreign_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "_MAPPINGS", str(tmp_path / "absent"))
    test_a_source_that_maps_the_target_keeps_its_values(by_numpy, False, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file is mapped")
def test_leaf_files_that_numpy_maps_can_trade_places(tmp_path):
    TensorDict(a=torch.zeros(5000), b=torch.ones(5000)).memmap(tmp_path)
    a, b = (np.memmap(tmp_path / f"{key}.memmap", np.float32) for key in "ab")
    TensorDict(a=torch.from_numpy(b), b=torch.from_numpy(a)).memmap(tmp_path)
    loaded = load_memmap(tmp_path)
    assert (loaded["a"].sum(), loaded["b"].sum()) == (5000, 0)


def shared_child():
    child = TensorDict(weight=grid(2))
    return TensorDict({"0": child, "1": child})


def tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return from_module(model, as_module=True)


@pytest.mark.parametrize("make", [shared_child, tied_weights])
def test_one_object_is_not_moved_into_two_places_of_a_file(make, tmp_path):
    td, path = make(), tmp_path / "data"
    with pytest.raises(RuntimeError, match=r"'0'.* and .*'1'.* are one object"):
        td.consolidate(path, inplace=True)
    assert not path.exists()
    td.consolidate(path, inplace=True, use_buffer=True)
    assert torch.equal(from_consolidated(path)["0", "weight"], td["1", "weight"])


@pytest.mark.parametrize("write", ["consolidate", "memmap"])
def test_storages_made_from_that_of_a_file_are_not_the_file(write, tmp_path):
    storage = getattr(TensorDict(x=grid(4)), write)(tmp_path / "data")["x"].untyped_storage()
    assert storage.new().nbytes() == 0
    assert not storage[4:8].is_shared()
    assert sent(storage[4:8]).tolist() == storage.tolist()[4:8]


def chats():
    return TensorDict(score=grid(2), text=NonTensorStack("a", "b"), batch_size=[2])


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize(
    "way", [lambda td: td, sent, lambda td: sent(td[:1])], ids=["here", "sent", "part"]
)
def test_a_row_that_could_not_reach_the_file_whole_is_refused(way, portable, tmp_path):
    td = way(chats().consolidate(tmp_path / "data", portable=portable))
    with pytest.raises(RuntimeError, match="objects cannot follow"):
        td[0] = {"score": 9.0, "text": "z"}
    assert plain(from_consolidated(tmp_path / "data")) == plain(chats())
    td[0] = {"score": 9.0, "text": "a"}
    assert from_consolidated(tmp_path / "data")["score"].tolist() == [9, 1]


def test_a_row_of_a_shared_block_reaches_other_processes_whole():
    td = chats().consolidate(share_memory=True)
    sent(td)[0] = {"score": 9.0, "text": "z"}
    assert (td["score"].tolist(), td["text"]) == ([9, 1], ["z", "b"])


def test_a_private_load_keeps_its_values_when_the_file_is_written_again(tmp_path):
    robot().consolidate(tmp_path / "data")
    loaded = from_consolidated(tmp_path / "data")
    TensorDict(ids=torch.arange(400)).consolidate(tmp_path / "data")
    assert plain(loaded) == plain(robot())


def test_a_shape_that_no_reader_accepts_replaces_nothing(tmp_path):
    robot().consolidate(tmp_path / "data")
    with pytest.raises(stored.UnstorableError, match=r"'x'.*64"):
        TensorDict(x=torch.ones([1] * 65)).consolidate(tmp_path / "data")
    assert plain(from_consolidated(tmp_path / "data")) == plain(robot())


@pytest.mark.parametrize("spare", [1, 19, 20, 21, 10_000])
def test_a_buffered_write_in_place_keeps_the_size_and_none_of_the_old_bytes(spare, tmp_path):
    robot().consolidate(path := tmp_path / "data")
    size = path.stat().st_size + spare
    path.write_bytes(b"\x07" * size)
    robot().consolidate(path, use_buffer=True, atomic=False)
    assert (path.stat().st_size, b"\x07\x07" in path.read_bytes()) == (size, False)
    assert plain(from_consolidated(path)) == plain(robot())


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("names", [["a much longer name" * 9], [None]])
def test_its_own_file_is_whole_at_each_step_of_an_update(names, portable, tmp_path, monkeypatch):
    td = chats().refine_names("row").consolidate(path := tmp_path / "data", portable=portable)
    held, seen, put = td["score"], [], writing._put

    def put_in_halves(file, start, chunks, progress):
        (chunk,) = chunks
        for part in (chunk[: len(chunk) // 2], chunk) if len(chunk) > 64 else (chunk,):
            put(file, start, [part], progress)
            file.flush()
            seen.append(from_consolidated(path).names)

    monkeypatch.setattr(writing, "_put", put_in_halves)
    td.names = names
    assert td.consolidate(path, checksum=True) is td
    assert seen == [["row"]] * 3 + [names] * 3
    assert plain(from_consolidated(path, verify=True)) == plain(td)
    held.add_(1)
    assert from_consolidated(path)["score"].tolist() == [1, 2]


def test_a_full_disk_leaves_its_own_file_as_it_was(tmp_path, monkeypatch):
    td = robot().consolidate(path := tmp_path / "data")
    before, put = path.read_bytes(), writing._put

    def fill_the_disk(file, start, chunks, progress):
        put(file, start, [chunks[0][:100]], progress)
        if len(chunks[0]) > 100:
            raise OSError("No space left on device")

    monkeypatch.setattr(writing, "_put", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        td.consolidate(path, checksum=True)
    assert path.read_bytes() == before


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("extra", [b"\0" * 8, b"\0" * 64, "itself"], ids=repr)
def test_bytes_around_a_message_or_a_file_are_an_error(extra, checksum, tmp_path):
    message = robot().to_bytes(checksum=checksum)
    TensorDict.from_bytes(message)
    extra = message if extra == "itself" else extra
    for content in (extra + message, message + extra):
        (tmp_path / "data").write_bytes(content)
        with pytest.raises(stored.ForeignDataError, match="other bytes"):
            TensorDict.from_bytes(content)
        with pytest.raises(stored.ForeignDataError, match="other bytes"):
            from_consolidated(tmp_path / "data")


def test_any_changed_byte_of_a_message_of_a_known_layout_is_refused_or_is_padding():
    message, harmless = TensorDict(a=grid(2)).to_bytes(), 0
    TensorDict.from_bytes(message)
    for at in range(len(message)):
        changed = bytearray(message)
        changed[at] ^= 1
        with contextlib.suppress(stored.FormatError):
            harmless += TensorDict.from_bytes(changed)["a"].tolist() == [0, 1] or 1000
    assert harmless == 64 - 8


@pytest.mark.parametrize(
    ("dim", "outer", "size"), [(0, [], [0]), (1, [], [0]), (1, [2, 0], [2, 0])]
)
def test_a_stack_without_members_of_the_pypi_release_opens(dim, outer, size):
    node = {"non_tensors": {}, "leaves": {}}
    stack = {**node, "cls": "LazyStackedTensorDict", "cls_metadata": {"stack_dim": dim}}
    root = {**node, "cls": "TensorDict", "cls_metadata": {"batch_size": outer}, "s": stack}
    assert list(TensorDict.from_bytes(pypi_file(b"", root))["s"].batch_size) == size


@pytest.fixture
def url(tmp_path, monkeypatch):
    """The URL of a file in memory, and the number of bytes of each request."""
    system, requests = fsspec.filesystem("memory"), []
    td = TensorDict(a=grid(2, 200_000), b=grid(2, 200_000, start=1), batch_size=[2]).update(chats())
    system.pipe(name := f"memory://{tmp_path.name}.td", td.to_bytes(portable=False))
    fetch = type(system).cat_file

    def counted(*arguments, **options):
        requests.append(len(data := fetch(*arguments, **options)))
        return data

    monkeypatch.setattr(type(system), "cat_file", counted)
    yield name, td, requests
    system.rm(name)


def test_a_url_is_fetched_as_its_entries_are_read_and_no_part_twice(url):
    name, wanted, requests = url
    td = from_consolidated(name)
    assert sum(requests) < 2000
    assert td["b"].add_(1).equal(wanted["b"].add_(1))
    assert wanted["b"].nbytes < sum(requests) < wanted["b"].nbytes * 1.1
    assert (pickle.loads(pickle.dumps(td)) == wanted).all()
    assert from_consolidated(name, verify=True)["text"] == ["a", "b"]


@pytest.mark.parametrize("key", ["a", "text"])
def test_a_url_that_was_replaced_gives_no_mixture(key, url):
    name, wanted, _ = url
    td = from_consolidated(name)
    fsspec.filesystem("memory").pipe(name, wanted.set("c", grid(2)).to_bytes(portable=False))
    with pytest.raises(stored.FormatError, match="replaced"):
        td[key]


def test_a_url_is_no_target():
    with pytest.raises(ValueError, match="is a URL"):
        robot().consolidate("memory://bucket/data.td")


def test_saving_a_loaded_file_again_hides_no_damage(tmp_path):
    path = tmp_path / "a.td"
    TensorDict(x=torch.arange(5.0), note="old").consolidate(path, checksum=True)
    from_consolidated(path).set_("note", "new").consolidate(path)
    assert from_consolidated(path, verify=True)["note"] == "new"
    with open(path, "r+b") as file:
        file.write(b"\x7f")
    before, loaded = path.read_bytes(), from_consolidated(path)
    with pytest.raises(stored.ChecksumError, match="(?s)'x'.*checksum=True"):
        loaded.consolidate(path)
    assert path.read_bytes() == before
    loaded.consolidate(path, checksum=True)
    assert from_consolidated(path, verify=True)["x"].equal(loaded["x"])


@pytest.mark.parametrize("entry", [NonTensorStack(b"a", b"b"), UnbatchedTensor(torch.ones(3))])
def test_the_portable_form_is_refused_where_the_pypi_release_could_not_read_it(tmp_path, entry):
    td, path = TensorDict(x=torch.ones(2), odd=entry, batch_size=[2]), tmp_path / "a.td"
    mapped = td.consolidate(path)
    before = path.read_bytes()
    for write in (td.to_bytes, partial(td.consolidate, path), partial(mapped.consolidate, path)):
        with pytest.raises(stored.UnstorableError, match="portable"):
            write(portable=True)
    assert path.read_bytes() == before
    assert mapped.consolidate(path) is mapped
