"""Losses, ``torch.autograd.grad`` and first-class dimensions."""

import pytest
import torch
from functorch.dim import dims
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from support.containers import assert_holds, build, grid, sample
from tensordict import NonTensorStack, TensorDict, from_modules
from tensordict.nn import TensorDictModule

KINDS = ["dense", "lazy", "typed", "tensorclass"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss])
def test_a_loss_is_taken_leaf_by_leaf(kind, reduction, loss):
    guess, truth = sample(2, 3), sample(2, 3).sqrt()
    got = loss(build(kind, guess), build(kind, truth), reduction=reduction)
    assert got.batch_size == ((2, 3) if reduction == "none" else ())
    for key, leaf in guess.items(True, True):
        assert_close(got.get(key), loss(leaf, truth[key], reduction=reduction))


def test_a_loss_takes_options_and_needs_a_target_for_each_leaf():
    td = TensorDict(x=grid(2), run="a", ids=NonTensorStack("p", "q"), batch_size=[2])
    got = nn.SmoothL1Loss(beta=4.0)(td, td * 3)
    assert got.to_dict() == {"x": F.smooth_l1_loss(grid(2), grid(2) * 3, beta=4.0), "run": "a"}
    with pytest.raises(KeyError, match='"x"'):
        F.mse_loss(td, td.exclude("x"))


@pytest.mark.parametrize("kind", KINDS)
def test_grad_pairs_its_arguments_by_key(kind):
    inputs = build(kind, sample(3)).apply(lambda leaf: leaf.clone().requires_grad_())
    weights = sample(3).select("n", "x") + 1
    got = torch.autograd.grad(inputs * inputs, inputs, weights)
    assert type(got) is type(inputs)
    assert_holds(got, 2 * sample(3) * weights)


def test_grad_mixes_containers_and_tensors_and_leaves_out_unused_keys():
    td = TensorDict(x=grid(2).requires_grad_(), idle=grid(2).requires_grad_(), tag="a")
    gain = torch.tensor(3.0, requires_grad=True)
    of_td, of_gain = torch.autograd.grad((td["x"] * gain).sum(), (td, gain), allow_unused=True)
    assert (list(of_td.keys()), of_td["x"].tolist(), of_gain) == (["x", "tag"], [3, 3], 1)
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(td["x"].sum(), td)


@pytest.mark.parametrize("kind", KINDS)
def test_a_first_class_dimension_leaves_the_batch(kind):
    td, (row, column) = build(kind, sample(2, 3, names=["env", "time"])), dims(2)
    assert (td[row].batch_size, td[row].names) == ((3,), ["time"])
    assert td[row, column].batch_size == ()
    assert_close(td[..., column].get(("n", "y")).order(column), td.get(("n", "y")).transpose(0, 1))


def test_a_first_class_dimension_refuses_per_row_objects():
    with pytest.raises(IndexError, match="'ids'"):
        TensorDict(ids=NonTensorStack("p", "q"), batch_size=[2])[dims(1)]


def test_modules_run_over_first_class_dimensions():
    layers, (member, row) = [nn.Linear(3, 1) for _ in range(2)], dims(2)
    data = TensorDict(x=grid(4, 3), batch_size=[4])
    with from_modules(*layers)[member].to_module(layers[0]):
        got = TensorDictModule(layers[0], "x", "y")(data[row])["y"].order(member, row)
    assert_close(got, torch.stack([layer(data["x"]) for layer in layers]))
