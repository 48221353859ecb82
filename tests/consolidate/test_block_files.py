"""A block that is a file: its views in other processes, and sources that map the target."""

import copy
import io
import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from support.blocks import CONTAINERS, grid, plain, robot
from tensordict import (
    MemoryMappedTensor,
    TensorDict,
    from_consolidated,
    from_module,
    from_safetensors,
    load_memmap,
    to_safetensors,
)
from tensordict_consolidate.common import mapped as mappings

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
def test_a_source_that_maps_the_target_keeps_its_values(mapped, tmp_path):
    path, values = tmp_path / "data", grid(100_000)
    td = TensorDict(first=torch.ones(50_000), x=mapped(values, path))
    td.consolidate(path, atomic=False)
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
    test_a_source_that_maps_the_target_keeps_its_values(by_numpy, tmp_path)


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
