"""``functional_vmap``, tracing with ``torch.fx``, and pickles of modules around lambdas."""

import copy
import pickle
from functools import partial

import cloudpickle
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.containers import assert_holds, grid
from tensordict import TensorDict, from_module, from_modules
from tensordict.nn import TensorDictModule, TensorDictSequential, WrapModule, functional_vmap
from tensordict.prototype.fx import symbolic_trace

WAYS = [{}, {"loop": True}, {"chunk_size": 4}, {"method": "forward"}]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [(6,), (2, 3)])
def test_each_row_of_weights_gets_its_own_input(size, way):
    layers, x = [nn.Bilinear(2, 2, 1) for _ in range(6)], grid(5, 6, 2)
    params, given = from_modules(*layers).view(size), {"input2": x.view(5, *size, 2)}
    got = functional_vmap(
        layers[0], params=params, args=(x[:, 0],), kwargs=given, in_dims={"input2": 1}, **way
    )
    want = torch.stack([layer(x[:, 0], x[:, at]) for at, layer in enumerate(layers)])
    assert_close(got, want.view(*size, 5, 1))
    assert got.requires_grad


@pytest.mark.parametrize("way", WAYS)
def test_a_tensordict_input_is_left_alone(way):
    heads = [TensorDictModule(nn.Linear(2, 1), "x", "y") for _ in range(3)]
    data = TensorDict(x=grid(4, 2), batch_size=[4])
    got = functional_vmap(heads[0], params=from_modules(*heads), args=(data,), **way)
    assert list(data.keys()) == ["x"]
    assert_holds(got, torch.stack([head(data.copy()) for head in heads]))
    assert_holds(functional_vmap(heads[0], params=from_module(heads[1]), args=(data,)), got[1])


def test_what_functional_vmap_refuses():
    layer = nn.Linear(2, 1)
    run = partial(functional_vmap, layer, params=from_modules(layer, layer))
    with pytest.raises(KeyError, match="'input'"):
        run(args=(grid(2, 2),), in_dims={"input": 0})
    with pytest.raises(ValueError, match=r"\[3, 2\]"):
        run(kwargs={"input": grid(3, 2)}, in_dims={"input": 0})
    with pytest.raises(ValueError, match="randomness"):
        run(args=(grid(2),), loop=True, randomness="same")


def test_a_traced_sequence_is_one_graph_with_the_same_results():
    inner = TensorDictSequential(
        TensorDictModule(lambda h: (h * 2, h + 1, h), "h", ["y", ("out", "z"), "_"]),
        TensorDictModule(torch.sub, {"other": "y", "input": ("in", "x")}, "h"),
    )
    model = TensorDictSequential(TensorDictModule(nn.Linear(2, 2), [("in", "x")], "h"), inner)
    traced, data = symbolic_trace(model), TensorDict({("in", "x"): grid(3, 2)}, [3])
    assert_holds(traced(data.copy()), model(data.copy()))
    assert set(traced(data, tensordict_out=TensorDict()).keys()) == {"h", "y", "out"}
    assert [node.op for node in traced.graph.nodes].count("call_module") == 1
    assert set(traced.parameters()) == set(model.parameters())
    with pytest.raises(TypeError, match="WrapModule"):
        symbolic_trace(TensorDictSequential(lambda td: td))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_modules_around_lambdas_can_be_copied(duplicate):
    add = TensorDictModule(partial(lambda x, n: x + n, n=1), "x", "y")
    for module in (add, TensorDictSequential(WrapModule(lambda td: td), add)):
        assert duplicate(module)(TensorDict(x=1))["y"] == 2


def test_under_cloudpickle_a_closure_shares_its_layer_with_the_module():
    layer = nn.Linear(1, 1)
    module = TensorDictModule(lambda: layer.bias, [], "y")
    module.layer = layer
    twin = pickle.loads(cloudpickle.dumps(module))
    assert twin(TensorDict())["y"] is twin.layer.bias
