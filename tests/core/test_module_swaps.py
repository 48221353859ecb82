"""``from_module``, ``from_modules`` and ``to_module``."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from tensordict import TensorDict, TensorDictParams, from_module, from_modules


def network():
    return nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.BatchNorm1d(2))


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def shared():
    layer = nn.Linear(2, 2)
    return nn.Sequential(layer, nn.Tanh(), layer)


def registered(module):
    """Every parameter and buffer, in order, with its identity."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    return [(name, id(tensor)) for name, tensor in tensors]


def copy_of(module):
    return from_module(module).data.clone()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.scale = torch.ones(())
        self.note = "old"

    def forward(self):
        self.calls = self.calls + 1

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_from_module_holds_the_modules_own_tensors():
    model = network()
    params = TensorDict.from_module(model)
    state = model.state_dict(keep_vars=True)
    assert list(params.flatten_keys().keys()) == list(state)
    assert all(params[tuple(name.split("."))] is tensor for name, tensor in state.items())
    assert not params.is_locked and from_module(model).is_locked


@pytest.mark.parametrize("use_state_dict", [False, True])
def test_submodules_without_tensors_are_kept_on_request(use_state_dict):
    assert "1" not in from_module(network(), use_state_dict=use_state_dict)
    assert from_module(network(), use_state_dict=use_state_dict, filter_empty=False)["1"].is_empty()


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match="Module"):
        from_module({})
    with pytest.raises(TypeError, match="Module"):
        TensorDict().to_module({})


def test_as_module_registers_the_same_parameters():
    model = network()
    params = from_module(model, as_module=True)
    assert isinstance(params, TensorDictParams) and params.is_locked
    assert [id(p) for p in params.parameters()] == [id(p) for p in model.parameters()]
    assert params["2", "running_var"].is_set_to(model[2].running_var)


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("fail", [True, False])
@pytest.mark.parametrize("build", [network, tied, shared])
def test_a_block_gives_back_every_tensor_in_its_order(build, fail, preserve):
    model = build()
    before, zeros = registered(model), copy_of(model).zero_()
    try:
        with zeros.exclude(("0", "bias")).to_module(model, preserve_module_state=preserve):
            assert not model[0].weight.any()
            assert isinstance(model[0].weight, nn.Parameter) == preserve
            assert ("0.weight" in dict(model.named_parameters())) == preserve
            if fail:
                raise InterruptedError
    except InterruptedError:
        pass
    assert registered(model) == before and "weight" not in vars(model[0])


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("build", [network, tied, shared])
def test_the_returned_tensors_undo_a_swap(build, preserve):
    model = build()
    before = registered(model)
    old = copy_of(model).to_module(model, preserve_module_state=preserve)
    assert registered(model) != before
    assert old.to_module(model, preserve_module_state=preserve, return_swap=False) is None
    assert registered(model) == before


@pytest.mark.parametrize("inplace", [None, True])
@pytest.mark.parametrize("key", [("2", "absent"), ("absent", "weight"), ("2", "training")])
def test_a_refused_swap_changes_nothing(key, inplace):
    model = network()
    before, weight = registered(model), model[0].weight.clone()
    params = copy_of(model).zero_().set(key, torch.zeros(2))
    with pytest.raises(KeyError, match="absent|training"):
        params.to_module(model, inplace=inplace)
    assert registered(model) == before and torch.equal(model[0].weight, weight)


def test_a_leaf_that_cannot_be_trained_is_named():
    with pytest.raises(RuntimeError) as caught:
        TensorDict({("0", "bias"): torch.arange(2)}).to_module(network())
    assert "('0', 'bias')" in caught.value.__notes__[0]


def test_frozen_parameters_stay_frozen_and_buffers_stay_buffers():
    model = network()
    model[0].requires_grad_(False)
    source = from_module(network(), lock=False)
    source["2", "running_var"] = nn.Parameter(torch.ones(2))
    source.to_module(model)
    assert not model[0].weight.requires_grad and source["0", "weight"].requires_grad
    assert model[0].weight.is_set_to(source["0", "weight"])
    assert "running_var" in dict(model[2].named_buffers())
    with source.to_module(model, preserve_module_state=False):
        assert "running_var" in dict(model[2].named_parameters())
    assert list(dict(model[2].named_buffers()))[1] == "running_var"


@pytest.mark.parametrize("preserve", [True, False])
def test_gradients_reach_computed_leaves(preserve):
    layer, scale = nn.Linear(2, 1, bias=False), torch.tensor(2.0, requires_grad=True)
    params = TensorDict(weight=scale * torch.ones(1, 2))
    with params.to_module(layer, preserve_module_state=preserve):
        layer(torch.tensor([3.0, 4.0])).backward()
    assert scale.grad == 7 and layer.weight.grad is None


def test_tied_weights_stay_tied():
    model = tied()
    from_module(tied()).data.to_module(model)
    assert model[0].weight is model[1].weight
    stacked = from_modules(tied(), tied())
    assert stacked["0", "weight"] is stacked["1", "weight"]


@pytest.mark.parametrize("build", [tied, shared])
@pytest.mark.parametrize("options", [{}, {"inplace": True}, {"use_state_dict": True}], ids=str)
@pytest.mark.parametrize("holds", ["copies", "parameters", "first", "last"])
def test_one_value_serves_every_name_of_a_tied_weight(build, options, holds):
    model, other = build(), build()
    weights = copy_of(other).apply(nn.Parameter if holds == "parameters" else torch.clone)
    first, last = weights.keys()
    if holds in ("first", "last"):
        del weights[last if holds == "first" else first, "weight"]
    before, old = registered(model), model[0].weight.clone()
    with weights.to_module(model, **options):
        assert model[0].weight is model[-1].weight
        assert_close(model(torch.ones(2)), other(torch.ones(2)))
    assert registered(model) == before
    assert_close(model[-1].weight, old)


@pytest.mark.parametrize("inplace", [None, True])
@pytest.mark.parametrize("build", [tied, shared])
def test_different_values_for_a_tied_weight_are_refused(build, inplace):
    model = build()
    before, values = registered(model), copy_of(model)
    weights = values.apply(torch.rand_like)
    with pytest.raises(RuntimeError, match=r"ties \('0', 'weight'\) and \('.', 'weight'\)"):
        weights.to_module(model, inplace=inplace)
    assert registered(model) == before
    assert (copy_of(model) == values).all()


def test_ties_in_reading_and_in_giving_back():
    state = from_module(tied(), use_state_dict=True)
    assert state["0", "weight"] is state["1", "weight"]
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = registered(model)
    from_module(tied()).to_module(model).to_module(model)
    assert registered(model) == before


def test_computed_leaves_of_a_tied_weight_each_get_their_gradient():
    model = tied()
    halves = from_module(model).apply(lambda weight: weight * 1)
    with halves.to_module(model):
        loss = model(torch.ones(2)).sum()
    shares = torch.autograd.grad(loss, [halves["0", "weight"], halves["1", "weight"]])
    assert_close(sum(shares), torch.autograd.grad(model(torch.ones(2)).sum(), model[0].weight)[0])


def test_copies_of_a_tied_buffer_stay_equal_through_a_block():
    norm = nn.BatchNorm1d(2)
    model = nn.Sequential(norm, norm)
    weights = copy_of(model).apply(torch.clone)
    for _ in range(2):
        with weights.to_module(model):
            model(torch.rand(3, 2))
    assert weights["1", "num_batches_tracked"] == 4


@pytest.mark.parametrize("form", ["directory", "file", "parameters"])
@pytest.mark.parametrize("preserve", [True, False])
def test_a_model_never_trains_into_a_file(form, preserve, tmp_path):
    model, values = network(), copy_of(network())
    weights = (
        values.consolidate(tmp_path / "w") if form == "file" else values.memmap(tmp_path / "w")
    )
    given = weights
    if form == "parameters":
        given = weights.apply(lambda leaf: leaf.as_subclass(torch.Tensor))
        given["0", "weight"] = nn.Parameter(given["0", "weight"])
    given.to_module(model, preserve_module_state=preserve)
    result = model(torch.rand(4, 3))
    if form == "parameters":
        result.square().sum().backward()
        assert given["0", "weight"].grad is not None
    model[0].weight.data.zero_()
    assert (weights == values).all()
    assert str(tmp_path).encode() not in pickle.dumps(model.state_dict())


def test_a_swap_that_the_module_refuses_changes_nothing():
    model = nn.Sequential(Counter(), nn.Linear(2, 2))
    before, values = registered(model), copy_of(model)
    weights = values + 1
    weights["0", "_extra_state"] = "has no note"
    for inplace in (None, True):
        with pytest.raises(TypeError):
            weights.to_module(model, inplace=inplace)
    with pytest.raises(RuntimeError, match="meta"):
        (values + 1).set(("0", "calls"), torch.ones((), device="meta")).to_module(
            model, inplace=True
        )
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (values + 1).to_module(model, use_state_dict=True)
    assert registered(model) == before
    assert (copy_of(model) == values).all()


def test_in_place_reads_the_weights_as_they_were():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    own, values = from_module(model), copy_of(model)
    TensorDict({"0": own["1"], "1": own["0"]}).to_module(model, inplace=True, return_swap=False)
    assert_close([model[0].weight, model[1].weight], [values["1", "weight"], values["0", "weight"]])


def test_a_parameter_in_the_place_of_a_buffer_goes_in_as_a_plain_tensor():
    model = network()
    with TensorDictParams(copy_of(model)).to_module(model):
        assert type(model[2].running_mean) is torch.Tensor
        model(torch.rand(4, 3))


def test_in_place_keeps_identities_and_a_block_restores_values():
    model = network()
    before, values = registered(model), copy_of(model)
    with copy_of(model).zero_().to_module(model, inplace=True) as old:
        assert registered(model) == before and not model[0].weight.any()
        assert (old == values).all()
    assert (copy_of(model) == values).all()
    wrong = copy_of(model).zero_().set(("2", "bias"), torch.zeros(1))
    with pytest.raises(RuntimeError, match="bias"):
        wrong.to_module(model, inplace=True)
    assert (copy_of(model) == values).all()
    with pytest.raises(RuntimeError, match="use_state_dict"):
        values.to_module(model, inplace=True, use_state_dict=True)


def test_swap_dest_takes_the_displaced_tensors():
    layer, dest = nn.Linear(2, 2), TensorDict()
    weight = layer.weight
    assert copy_of(layer).to_module(layer, swap_dest=dest) is dest and dest["weight"] is weight


def test_a_missing_bias_can_be_filled_and_taken_away():
    layer = nn.Linear(2, 2, bias=False)
    old = from_module(nn.Linear(2, 2)).to_module(layer)
    assert layer.bias.shape == (2,)
    old.to_module(layer)
    assert layer.bias is None


def test_a_buffer_that_the_module_rebinds_ends_up_in_the_tensordict():
    module = Counter()
    state = TensorDict(calls=torch.tensor(5.0), scale=torch.tensor(3.0))
    with state.to_module(module):
        module()
        assert module.scale == 3
    assert state["calls"] == 6 and module.calls == 0 and module.scale == 1
    with state.lock_().to_module(module):
        module()
    assert state["calls"] == 6


def test_state_dict_hooks_and_extra_state():
    def hide(module, state, prefix, metadata):
        state[prefix + "doubled"] = state.pop(prefix + "calls") * 2

    def show(module, state, prefix, *_):
        state[prefix + "calls"] = state.pop(prefix + "doubled") / 2

    loads, model = [], nn.Sequential(Counter())
    model[0].register_state_dict_post_hook(hide)
    model[0].register_load_state_dict_pre_hook(show)
    model[0].register_load_state_dict_post_hook(lambda module, keys: loads.append(module))
    state = from_module(model, lock=False, use_state_dict=True)
    assert state["0", "_extra_state"] == {"note": "old"}
    state["0", "doubled"] = torch.tensor(8.0)
    state.set_non_tensor(("0", "_extra_state"), {"note": "new"})
    with state.to_module(model, use_state_dict=True) as old:
        assert model[0].calls == 4 and model[0].note == "new" and old["0", "doubled"] == 0
    assert model[0].calls == 0 and model[0].note == "old" and loads == [model[0]]


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(3, 2),
        lambda: nn.GRU(3, 2, num_layers=2),
        lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: parametrizations.orthogonal(nn.Linear(3, 3)),
    ],
    ids=["lstm", "gru", "weight_norm", "orthogonal"],
)
def test_modules_that_derive_their_weights(build, preserve):
    model, donor, x = build(), build(), torch.randn(4, 3)
    own = model(x)
    with copy_of(donor).to_module(model, preserve_module_state=preserve):
        assert_close(model(x), donor(x))
    assert_close(model(x), own)


@pytest.mark.parametrize("lazy_stack", [False, True])
def test_an_ensemble_under_vmap_has_the_gradients_of_its_members(lazy_stack):
    members, x = [shared() for _ in range(3)], torch.randn(5, 2)
    twins, skeleton = copy.deepcopy(members), shared().to("meta")
    params = from_modules(*members, lazy_stack=lazy_stack)

    def call(member):
        with member.to_module(skeleton):
            return skeleton(x)

    got, want = torch.vmap(call)(params), torch.stack([twin(x) for twin in twins])
    assert_close(got, want)
    (got.sum() + want.sum()).backward()
    assert_close(params.grad["0", "bias"], torch.stack([twin[0].bias.grad for twin in twins]))
    assert (members[0][0].bias.grad is not None) == lazy_stack


def test_from_modules_keeps_roles_and_can_expand_what_is_shared():
    first, second = network(), network()
    second[0] = first[0]
    first[2].bias.requires_grad_(False)
    params = from_modules(first, second, expand_identical=True, as_module=True)
    assert params.batch_size == (2,) and params.is_locked
    assert params["0", "weight"].data_ptr() == first[0].weight.data_ptr()
    assert list(dict(params.named_parameters())) == ["2.weight", "2.bias"]
    assert not params["2", "bias"].requires_grad


@pytest.mark.parametrize(
    ("modules", "options", "message"),
    [
        ([], {}, "at least one"),
        ([nn.Linear(1, 1), nn.Linear(1, 1, bias=False)], {}, "bias"),
        ([nn.Linear(1, 1), nn.Linear(2, 1)], {}, "equal size"),
        ([nn.Linear(1, 1), nn.LazyLinear(1)], {}, "Only some"),
        ([nn.Linear(1, 1)], {"lazy_stack": True, "as_module": True}, "exclude"),
        ([nn.LazyLinear(1)], {"lazy_stack": True}, "uninitialized"),
    ],
)
def test_from_modules_refuses(modules, options, message):
    with pytest.raises(RuntimeError, match=message):
        from_modules(*modules, **options)


@pytest.mark.parametrize("preserve", [True, False])
def test_a_lazy_module_initializes_the_tensors_that_it_was_given(preserve):
    params, layer = from_module(nn.LazyLinear(2)), nn.LazyLinear(2)
    from_module(layer).data.to("meta").to_module(layer, preserve_module_state=preserve)
    with params.to_module(layer, preserve_module_state=preserve):
        layer(torch.ones(5))
    assert params["weight"].shape == (2, 5)


@pytest.mark.parametrize(
    "twin", [lambda p: p, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
@pytest.mark.parametrize("as_module", [False, True])
def test_a_stack_of_lazy_modules_is_initialized_by_its_first_vmap(as_module, twin):
    def build():
        return nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 1))

    params = twin(from_modules(build(), build(), build(), as_module=as_module))
    skeleton, x = build(), torch.randn(4, 5)

    def call(member):
        with member.to_module(skeleton):
            return skeleton(x)

    first = torch.vmap(call)(params)
    weight = params["0", "weight"]
    assert type(weight) is nn.Parameter and weight.shape == (3, 2, 5)
    assert not torch.equal(weight[0], weight[1]) and weight.abs().max() <= 5**-0.5
    assert_close(torch.vmap(call)(params), first)
    first.sum().backward()
    assert weight.grad.any() and not skeleton[0]._forward_pre_hooks


@pytest.mark.parametrize("preserve", [True, False])
def test_params_as_a_submodule(preserve):
    model = nn.Module()
    model.extra = TensorDictParams({"w": torch.ones(2), "mean": {"b": torch.ones(2), "i": 3}})
    before, own = registered(model), from_module(model)
    with copy_of(model).zero_().to_module(model, preserve_module_state=preserve):
        assert not model.extra["mean", "b"].any() and own["extra", "mean", "b"].all()
        assert [name for name, _ in registered(model)] == [name for name, _ in before]
    assert registered(model) == before


def test_scripted_and_compiled_modules():
    donor, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    for model in (
        torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), x),
        torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager"),
    ):
        own = model(x)
        with from_module(donor).to_module(model):
            assert_close(model(x), donor(x))
        assert_close(model(x), own)
