"""Moving between the host and a CUDA device."""

import pytest
import torch

from support.containers import assert_holds, grid, sample
from tensordict import TensorDict

pytestmark = pytest.mark.cuda


def busy(size=2**24):
    """Return tensors on the device that are still being computed."""
    leaf = torch.zeros(size, device="cuda")
    for _ in range(200):
        leaf += 1
    return TensorDict({"a": leaf, "n": {"b": leaf + 1}})


def waits(action):
    """Return how often ``action`` makes the host wait for the device."""
    action()
    with torch.profiler.profile() as profile:
        action()
    return sum(event.name == "cudaStreamSynchronize" for event in profile.events())


def test_copies_to_the_host_are_complete_on_return():
    for move in (lambda td: td.cpu(), lambda td: TensorDict(td.to_dict(), device="cpu")):
        td = move(busy())
        assert (td["a"][-1], td["n", "b"][-1]) == (200, 201)


def test_a_plain_tensordict_waits_at_most_once():
    host = sample(64)
    device = host.cuda()
    assert waits(device.cpu) == 1
    assert waits(host.cuda) == waits(lambda: device.cpu(non_blocking=True)) == 0
    assert waits(lambda: device.cpu(non_blocking=False)) == 3


def test_pinned_tensors_may_change_once_the_move_returns():
    host = TensorDict(a=torch.ones(2**24)).pin_memory(num_threads=2)
    assert host["a"].is_pinned()
    busy()
    device = host.cuda()
    host.zero_()
    assert device["a"].min() == 1


def test_one_pinned_tensor_among_pageable_ones_is_waited_for():
    host = TensorDict({f"small{at}": torch.ones(1) for at in range(5)})
    host["large"] = torch.ones(2**26).pin_memory()
    device = host.cuda()
    host["large"][-1] = 0
    assert device["large"].min() == 1


def test_pinning_in_place_keeps_the_container():
    td = sample(2)
    assert td.pin_memory_() is td and td["x"].is_pinned()
    assert_holds(td, sample(2))


def test_the_device_is_spelt_as_the_tensors_spell_it():
    td = sample(2).to("cuda", non_blocking_pin=True, num_threads=2)
    assert td.device == td["x"].device == TensorDict(device="cuda").device
    assert td.is_cuda and td.cuda(0) is td.record_stream(torch.cuda.current_stream())


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("lazy", [False, True])
def test_an_index_on_either_device_reaches_tensors_and_objects(where, lazy):
    td = TensorDict(on_device=grid(3).cuda(), on_host=grid(3), word=["a", "b", "c"], batch_size=[3])
    td = td.to_lazystack() if lazy else td
    for index in (torch.tensor([-1, 0]), torch.tensor([False, True, True])):
        rows = td[index.to(where)]
        assert rows["on_device"].tolist() == rows["on_host"].tolist() == grid(3)[index].tolist()
        assert rows["word"] == ["abc"[at] for at in torch.arange(3)[index]]
    td[torch.tensor([1], device=where)] = td[:1].cpu()
    assert (td["on_device"].tolist(), td["word"]) == ([0, 0, 2], ["a", "a", "c"])
    assert td.gather(0, torch.tensor([2], device=where))["word"] == ["c"]


def test_a_block_moves_changes_back():
    td = sample(2)
    with td.to("cuda") as moved:
        moved.add_(1)
    assert_holds(td, sample(2) + 1)
