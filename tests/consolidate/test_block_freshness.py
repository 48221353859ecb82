"""A block is pickled, moved or fused only while that equals doing so leaf by leaf."""

import copy
import io
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tensordict_consolidate as stored
from support.blocks import CONTAINERS, grid, one_storage, plain, robot
from tensordict import TensorDict, TensorDictParams


class Kernels(TorchDispatchMode):
    """Records the name of each operation that reaches torch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


def weights(start=1):
    layers = {f"l{at}": {"w": grid(3, 3, start=start + at), "b": grid(3)} for at in range(9)}
    return TensorDict({**layers, "wide": grid(5, dtype=torch.float64, start=start)})


def swap(td):
    first, second = td["l0", "w"], td["l1", "w"]
    first.data, second.data = second.data, first.data


def unlocked(change):
    def run(td):
        with td.unlock_():
            change(td)

    return run


CHANGES = {
    "data": lambda td: setattr(td["l2", "w"], "data", torch.ones(3, 3)),
    "swap": swap,
    "transpose": lambda td: td["l2", "w"].t_(),
    "dtype": lambda td: setattr(td["l2", "w"], "data", td["l2", "w"].view(torch.int32)),
    "swap_tensors": lambda td: torch.utils.swap_tensors(td["l2", "w"], torch.ones(3, 3)),
    "narrow": lambda td: setattr(td["wide"], "data", td["wide"][:1]),
    "replace": unlocked(lambda td: td.set(("l2", "w"), torch.ones(3, 3))),
    "child_in_place": lambda td: td["l2"].consolidate(inplace=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_pickle_and_to(change):
    td = weights().consolidate()
    CHANGES[change](td)
    for twin in (pickle.loads(pickle.dumps(td)), copy.deepcopy(td), td.to("cpu")):
        assert plain(twin) == plain(td)
    assert plain(stored.from_bytes(td.to_bytes())) == plain(td)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("read", [lambda td: None, lambda td: td["l2", "w"], plain], ids=range(3))
def test_a_change_stops_fusing(change, read):
    td, other = weights().consolidate(), weights(50).consolidate()
    read(td)
    other.add_(td)
    CHANGES[change](td)
    twin = weights().lock_() if change != "child_in_place" else weights()
    CHANGES[change](twin)
    wanted = plain((weights(50) + weights()).add_(twin)), plain(twin.mul_(2))
    assert (plain(other.add_(td)), plain(td.mul_(2))) == wanted


@pytest.mark.parametrize("toggled_before", [False, True])
def test_gradients_flow_through_a_leaf_that_needs_them_later(toggled_before):
    td, other = weights().consolidate(), weights().consolidate()
    leaf = other["l3", "b"]
    if toggled_before:
        leaf.requires_grad_().requires_grad_(False)
    td.add_(other)
    leaf.requires_grad_()
    td.add_(other, alpha=2)["l3", "b"].sum().backward()
    assert leaf.grad.tolist() == [2, 2, 2]
    assert not td["l4", "b"].requires_grad
    assert pickle.loads(pickle.dumps(other))["l3", "b"].requires_grad
    with pytest.raises(RuntimeError, match="leaf Variable"):
        other.zero_()


def test_autograd_notices_a_fused_write():
    td = weights().consolidate()
    loss = (torch.ones(3, requires_grad=True) * td["l0", "b"]).sum()
    td.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("kernel", "run"),
    [
        ("lerp_", lambda td, other: td.lerp_(other, 0.5)),
        ("mul_", lambda td, other: td.mul_(3)),
        ("div_", lambda td, other: td.div_(other)),
        ("zero_", lambda td, other: td.zero_()),
    ],
)
def test_in_place_arithmetic_is_one_kernel_per_dtype(kernel, run):
    td, other = weights().consolidate(), (weights(7) + 1).consolidate()
    wanted = plain(run(weights(), weights(7) + 1))
    with Kernels() as kernels:
        run(td, other)
    assert (kernels.names.count(kernel), plain(td)) == (2, wanted)


def test_other_keys_are_not_fused_by_position():
    td = TensorDict(a=grid(2), b=grid(2)).consolidate()
    td.update_(TensorDict(b=grid(2, start=5), a=grid(2, start=9)).consolidate())
    assert (td["a"].tolist(), td["b"].tolist()) == ([9, 10], [5, 6])


@pytest.mark.parametrize("name", ["jagged", "lazy", "lazy_unequal", "unbatched", "text", "many"])
def test_fusing_equals_the_general_way(name):
    make = CONTAINERS[name]
    assert plain(make().consolidate().add_(2)) == plain(make().clone().add_(2))


def test_an_unlocked_copy_is_consolidated_until_its_entries_change():
    td = pickle.loads(pickle.dumps(weights().consolidate()))
    assert (td.is_locked, td.is_consolidated()) == (False, True)
    td.add_(1)["l0", "new"] = torch.ones(2)
    assert not td.is_consolidated()
    assert td.lock_().zero_()["l0", "new"].tolist() == [0, 0]


def test_objects_batch_sizes_and_names_are_pickled_as_they_are_now():
    td = robot().set("s", "old").consolidate()
    td[0] = {"s": "new"}
    td.names, td["arm"].batch_size = ["row"], [2]
    back = pickle.loads(pickle.dumps(td))
    assert (plain(back), one_storage(back)) == (plain(td), True)


class Tagged(TensorDict):
    pass


def test_a_pickle_keeps_what_a_block_cannot_describe():
    frozen = TensorDictParams(weights()).requires_grad_(False).consolidate(inplace=True)
    assert type(pickle.loads(pickle.dumps(frozen))) is TensorDictParams
    tagged = Tagged(a=grid(2)).consolidate()
    tagged.tag = "mine"
    assert pickle.loads(pickle.dumps(tagged)).tag == "mine"


def test_out_of_band_buffers_copy_nothing():
    td, buffers = TensorDict(a=grid(10_000)).consolidate(), []
    data = pickle.dumps(td, 5, buffer_callback=buffers.append)
    assert len(data) < 1000
    assert pickle.loads(data, buffers=buffers)["a"].data_ptr() == td["a"].data_ptr()


def test_map_location_moves_the_block_and_the_device():
    td, file = TensorDict(a=grid(2), n={"b": grid(3)}, device="cpu").consolidate(), io.BytesIO()
    torch.save({"td": td, "leaf": td["a"]}, file)
    file.seek(0)
    back = torch.load(file, map_location="meta", weights_only=True)["td"]
    assert {back.device, back["n"].device, back["n", "b"].device} == {torch.device("meta")}


def add_one(pipe):
    pipe.recv()["a"].numpy()[:] += 1


@pytest.mark.parametrize("place", ["private", "shared", "file"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_shared_memory_and_files_reach_another_process_as_handles(place, tmp_path):
    path = tmp_path / "data" if place == "file" else None
    td = TensorDict(a=torch.zeros(1000)).consolidate(path, share_memory=place == "shared")
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    child = context.Process(target=add_one, args=(there,))
    child.start()
    here.send(td)
    child.join(60)
    assert (child.exitcode, td["a"][0].item()) == (0, place != "private")


def test_a_removed_file_travels_as_data(tmp_path):
    td = robot().consolidate(tmp_path / "data")
    assert pickle.loads(ForkingPickler.dumps(td)).is_consolidated()
    (tmp_path / "data").unlink()
    assert plain(pickle.loads(ForkingPickler.dumps(td))) == plain(robot())


def test_consolidating_again_honours_another_place_and_else_returns_the_same(tmp_path):
    td = robot().consolidate()
    assert td.consolidate(device="cpu", num_threads=2, inplace=True) is td
    assert td.consolidate(device="meta")["t"].is_meta
    shared = td.consolidate(share_memory=True)
    assert (shared.is_shared(), td.is_shared()) == (True, False)
    assert shared.consolidate(share_memory=True) is shared
    td.consolidate(tmp_path / "data")["t"].zero_()
    assert stored.from_consolidated(tmp_path / "data")["t"].tolist() == [0, 0] != td["t"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filename": "unused", "device": "meta"}, "mutually exclusive"),
        ({"checksum": True}, "give a filename"),
        ({"num_threads": -1}, "negative"),
        ({"num_threads": 2, "return_early": True, "non_blocking": True}, "non_blocking"),
        ({"pin_memory": True, "share_memory": True}, "pinned"),
    ],
)
def test_arguments_that_contradict_each_other_are_refused(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        robot().consolidate(**options)


def test_threads_work_under_inference_mode():
    with torch.inference_mode():
        td = weights().consolidate(num_threads=2, return_early=True).result().add_(1)
    assert plain(td) == plain(weights() + 1)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_block_goes_to_the_gpu_and_back(name, tmp_path):
    td = CONTAINERS[name]()
    for there in (td.consolidate().to("cuda"), td.consolidate(device="cuda", num_threads=2)):
        assert there.is_consolidated() == (name != "nested")
        assert all(leaf.is_cuda for leaf in there._leaves())
        assert plain(there.to("cpu")) == plain(pickle.loads(pickle.dumps(there))) == plain(td)
        assert plain(there.clone().consolidate(tmp_path / "data", num_threads=2)) == plain(td)


@pytest.mark.cuda
def test_moving_a_block_is_one_copy_and_can_be_asynchronous():
    pinned = weights().consolidate().consolidate(pin_memory=True)
    assert pinned["wide"].is_pinned()
    assert pinned.consolidate(pin_memory=True) is pinned
    assert weights().consolidate().pin_memory().is_consolidated()
    with Kernels() as kernels:
        there = pinned.to("cuda", non_blocking=True)
    assert sum(name in ("_to_copy", "copy_") for name in kernels.names) == 1
    assert plain(there.lerp_(there, 0.5).add_(1)) == plain(weights() + 1)
    assert plain(pinned.update_(there)) == plain(weights() + 1)


def test_a_block_is_dropped_when_another_parent_takes_over_its_child():
    first = weights().consolidate().add_(1)
    TensorDict(borrowed=first["l0"]).consolidate(inplace=True)
    assert plain(first.add_(1).to_tensordict()) == plain(weights() + 2)
