"""Arithmetic, apply, devices and gradients, where containers do not differ."""

import numpy as np
import pytest
import torch

import tensordict
from support.containers import assert_holds, grid, sample
from support.robot import all_keys, leaves, robot, vec
from tensordict import TensorDict, lazy_stack


def test_a_tensor_under_two_keys_changes_once():
    weight = torch.zeros(2)
    td = TensorDict(encoder=weight, decoder=weight.data)
    target = torch.ones(2)
    td.add_(1).lerp_(
        TensorDict(encoder=target * 3, decoder=target * 3).apply(lambda _: target), 0.5
    )
    assert weight.tolist() == [1, 1]


def test_leaves_with_fewer_features_are_paired_by_row():
    wide, narrow = (
        TensorDict(a=torch.zeros(2, 2), batch_size=[2]),
        TensorDict(a=grid(2), batch_size=[2]),
    )
    assert (wide + narrow)["a"].tolist() == (narrow + wide)["a"].tolist() == [[0, 0], [1, 1]]


def test_batch_sizes_broadcast():
    assert_holds(sample(3) + sample(2, 1), sample(3).expand(2, 3) + sample(2, 1).expand(2, 3))
    assert (np.ones((4, 3)) * sample(3)).batch_size == (4, 3)


def test_default_settles_keys_that_one_side_lacks():
    left, right = TensorDict({"a": 1.0, "n": {"b": 2.0}}), TensorDict({"a": 10.0, "m": {"c": 20.0}})
    assert left.add(right, default="intersection").to_dict() == {"a": 11}
    assert left.sub(right, default=torch.tensor(0.0)).to_dict() == {
        "a": -9,
        "n": {"b": 2},
        "m": {"c": -20},
    }
    with pytest.raises(ValueError, match="intersection"):
        left.mul(right, default="union")


def test_where_pads_what_one_side_lacks():
    left, right = TensorDict({"a": grid(2), "s": "x"}, [2]), TensorDict({"n": {"b": grid(2)}}, [2])
    mask = torch.tensor([True, False])
    with pytest.raises(KeyError, match="pad"):
        left.where(mask, right)
    result = left.where(mask, right, pad=9, out=TensorDict(batch_size=[2]))
    assert (result["a"].tolist(), result["n", "b"].tolist(), result["s"]) == (
        [0, 9],
        [9, 1],
        ["x", None],
    )
    assert torch.where(mask, 5.0, right)["n", "b"].tolist() == [5, 1]


def test_logical_operators():
    td = TensorDict(a=torch.tensor([True, False]), batch_size=[2])
    assert ((td & ~td) | (td ^ True)).logical_and(True).bitwise_and(~td)["a"].tolist() == [
        False,
        True,
    ]
    assert (td == None) is False  # noqa: E711
    assert (td == {"a": [True, False]}).all()


def test_each_result_has_a_graph_of_its_own():
    td = TensorDict(a=torch.ones(()), b=torch.ones(())).requires_grad_()
    target = torch.zeros_like(td).update_(td.exp() * td)
    target["a"].backward()
    assert td["b"].grad is None
    target["b"].backward()
    assert td.grad["a"] == td.grad["b"]


def test_backward_and_gradients():
    td = sample(2).requires_grad_()
    assert td.grad is None
    with pytest.raises(RuntimeError, match="scalar"):
        (td * 3).backward()
    with pytest.raises(KeyError):
        (td * 3).backward(torch.ones_like(td).exclude("x"))
    (td * 3).backward(torch.ones_like(td), inputs=td.select("n"))
    assert_holds(td.grad, torch.full_like(td.select("n"), 3))
    assert not td.zero_grad(set_to_none=False).grad.any()
    td.grad = td.data
    assert td["x"].grad.tolist() == [0, 1]
    assert td.zero_grad().grad is None
    td.data = sample(2, start=5)
    assert (
        td.requires_grad and not td.detach().requires_grad and not (td + 1).detach_().requires_grad
    )
    assert td["x"].tolist() == [5, 6]


def test_apply_options():
    td = robot(lock=True)
    assert td.apply(lambda leaf: None) is None
    assert all_keys(td.apply(lambda leaf: None, filter_empty=False)) == {"arm", ("arm", "gripper")}
    assert td.apply(torch.neg, propagate_lock=True, device="meta").is_locked
    assert td.apply(lambda entry: type(entry).__name__, call_on_nested=True)["arm"] == "TensorDict"
    assert (
        td.apply(lambda leaf, other: leaf * other, TensorDict(batch_size=[3]), default=0)[
            "time"
        ].sum()
        == 0
    )
    out = TensorDict(kept=vec(), batch_size=[3])
    assert td.named_apply(lambda key, leaf: leaf if key == "pos" else None, out=out) is out
    assert leaves(out) == {"kept", ("arm", "pos")}
    with pytest.raises(KeyError, match="arm"):
        td.apply(torch.add, td.select("time"))
    words = TensorDict(s="a").apply(
        lambda entry: entry.data.upper(), is_leaf=tensordict.is_leaf_nontensor
    )
    assert words["s"] == "A"


def test_to_takes_every_form():
    td = TensorDict({"image": grid(1, 2, 2, 2), "n": {"count": torch.ones(1).long()}}, [1])
    assert (
        td.half(cast_filter=lambda key, leaf: key == ("image",))["n", "count"].dtype is torch.long
    )
    assert td.to(other=td.to("meta", torch.int8)).dtype is torch.int8
    assert td.type("torch.DoubleTensor").dtype is torch.float64
    assert not td.to(memory_format=torch.channels_last).is_contiguous()
    assert td.to(batch_size=[]) is td
    on_cpu = td.cpu(non_blocking=False)
    assert on_cpu.is_cpu and on_cpu.to("cpu", True) is on_cpu
    assert on_cpu.clear_device_()["n"].device is None
    assert on_cpu.auto_device_()["n"].is_cpu
    with pytest.raises(TypeError, match="1.5"):
        td.to(1.5)


def test_shared_memory():
    td = sample(2)
    assert not td.is_shared() and not td.is_memmap()
    assert td.share_memory_().is_locked
    assert td[0].is_shared() and not td.clone().is_shared()


def test_sizes_and_addresses():
    leaf = grid(2, 3)
    td = TensorDict(a=leaf, b=leaf, s="text")
    assert (td.param_count(), td.bytes(count_duplicates=False)) == (12, 24)
    assert lazy_stack([td]).data_ptr()["0", "b"] == leaf.data_ptr()
    assert td.new_tensor([1, 2], dtype=torch.int8)["b"].tolist() == [1, 2]
    odd = TensorDict(a=grid(1, 3).t()).contiguous(canonical=True)
    assert odd["a"].stride() == (1, 1)
    assert sample(2, names=["a"]).empty(True, batch_size=[5], names=["b"])["n"].names == ["b"]


def test_one_row_is_not_taken_for_a_batch_of_the_same_length():
    td = TensorDict(a=grid(3, 3), batch_size=[3])
    mean, centred = td.mean(0), grid(3, 3) - grid(3, 3).mean(0)
    assert torch.equal((td - mean)["a"], centred)
    assert_holds(mean - td, TensorDict(a=-centred, batch_size=[3]))
    assert (td == TensorDict(a=grid(3, 3))).all()
    td[:] = mean
    assert td["a"].tolist() == [[3, 4, 5]] * 3
