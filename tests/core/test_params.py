"""``TensorDictParams`` as a module."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensordict import TensorDict, TensorDictParams, UnbatchedTensor, lazy_stack
from tensordict_core import IndexView


def source(**options):
    entries = {"w": torch.ones(2, 3), "n": {"b": torch.ones(2), "i": torch.arange(2)}}
    return TensorDict(entries, [2], **options)


class Owner(nn.Module):
    def __init__(self, params=None):
        super().__init__()
        self.p = TensorDictParams(source()) if params is None else params

    def forward(self, x):
        return (self.p["w"] * x).sum(-1) + self.p["n", "b"]


def names(module):
    return list(dict(module.named_parameters())), list(dict(module.named_buffers()))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_floats_become_parameters_over_the_same_memory():
    td = source()
    weight = td["w"]
    td.update(tied=weight, half=torch.ones(2).bfloat16(), kept=nn.Buffer(torch.ones(2)), note="a")
    params = TensorDictParams(td)
    assert names(params) == (["w", "n.b"], ["n.i", "half", "kept"])
    assert params["w"] is td["w"] is params["tied"] is params.w and params["w"].is_set_to(weight)
    assert names(TensorDictParams(source(), no_convert=True)) == ([], ["w", "n.b", "n.i"])
    assert names(TensorDictParams(a=torch.ones(1))) == (["a"], [])
    assert TensorDictParams(params)["w"] is params["w"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: TensorDictParams({}, a=1),
        lambda: TensorDictParams(3),
        lambda: TensorDictParams(IndexView(source(), 0)),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(TypeError):
        build()


WRITES = {
    "set": (lambda p: p.set("z", torch.ones(2)), ["w", "n.b", "z"]),
    "nested_key": (lambda p: p.set(("n", "z"), torch.ones(2)), ["w", "n.b", "n.z"]),
    "new_level": (lambda p: p.set(("k", "z"), torch.ones(2)), ["w", "n.b", "k.z"]),
    "update": (lambda p: p.update({"n": {"b": torch.zeros(2)}}), ["w", "n.b"]),
    "attribute": (lambda p: setattr(p, "z", nn.Parameter(torch.ones(2))), ["w", "n.b", "z"]),
    "delete": (lambda p: p.del_(("n", "b")), ["w"]),
    "pop": (lambda p: p.pop(("n", "b")), ["w"]),
    "rename": (lambda p: p.rename_key_(("n", "b"), "v"), ["w", "v"]),
    "exclude": (lambda p: p.exclude("w", inplace=True), ["n.b"]),
}


@pytest.mark.parametrize("lock", [False, True])
@pytest.mark.parametrize(("write", "expected"), WRITES.values(), ids=WRITES)
def test_parameters_follow_every_write(write, expected, lock):
    params = TensorDictParams(source(), lock=lock)
    write(params)
    assert all(isinstance(params[tuple(name.split("."))], nn.Parameter) for name in expected)
    assert names(params)[0] == expected and params["n"].is_locked == lock


def test_writes_that_go_around_it_are_registered_too():
    td = source()
    params = TensorDictParams(td)
    params["n"]["b"] = torch.zeros(2)
    td["z"] = torch.zeros(2)
    found = dict(params.named_parameters())
    assert list(found) == ["w", "n.b", "z"] and found["n.b"] is params["n", "b"]
    assert found["z"].requires_grad


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.zero_(),
        lambda p: p.fill_("w", 0),
        lambda p: p.set_("w", torch.zeros(2, 3)),
        lambda p: p.set("w", torch.zeros(2, 3), inplace=True),
        lambda p: p.update_(source().zero_()),
        lambda p: p.update(source().zero_(), inplace=True),
        lambda p: p.apply_(lambda leaf: leaf * 0),
        lambda p: p.__setitem__(slice(None), source().zero_()),
        lambda p: p.load_state_dict(source().zero_().state_dict()),
    ],
)
def test_values_can_be_overwritten_in_place(write):
    params = TensorDictParams(source())
    weight = params["w"]
    write(params)
    assert params["w"] is weight and not weight.any() and weight.requires_grad


def test_locks():
    params = TensorDictParams(source(), lock=True)
    assert not params.is_locked
    with pytest.raises(RuntimeError, match="locked"):
        params["n"]["z"] = torch.ones(2)
    with params.lock_(), pytest.raises(RuntimeError, match="locked"):
        params["z"] = torch.ones(2)
    parent = TensorDict(p=params, lock=True)
    assert params.is_locked
    parent.unlock_()
    assert not params.is_locked and params["n"].is_locked


def test_an_optimizer_trains_it():
    model = Owner()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert_close(model.p["w"], torch.full((2, 3), 0.5))
    assert_close(model.p.grad["n", "b"], torch.ones(2))


def test_the_owner_casts_and_moves_it():
    model = Owner(TensorDictParams(source(device="cpu")))
    model.p["kept"] = nn.Buffer(torch.ones(2))
    weight = model.p["w"]
    model.double()
    assert model.p["w"] is weight and weight.dtype == model.p["kept"].dtype == torch.float64
    assert model.p["n", "i"].dtype == torch.int64
    model.to("meta")
    assert model.p.is_meta and model.p["n"].is_meta and model.p["n", "i"].is_meta
    assert names(model) == (["p.w", "p.n.b"], ["p.n.i", "p.kept"])


@pytest.mark.cuda
def test_the_owner_moves_it_to_a_gpu():
    model = Owner(TensorDictParams(source(device="cpu"))).cuda()
    assert model.p.is_cuda and model(torch.ones(3, device="cuda")).tolist() == [4, 4]


def test_to_makes_new_parameters_unless_it_is_in_place():
    params = TensorDictParams(w=torch.ones(2))
    weight = params["w"]
    moved = params.to(torch.float64)
    assert names(moved) == (["w"], []) and moved.dtype == torch.float64 != weight.dtype
    params.double()["w"].sum().backward()
    assert params.to(torch.float64, inplace=True) is params and params["w"] is weight
    assert weight.dtype == weight.grad.dtype == torch.float64


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_use_dotted_names(assign):
    model = Owner()
    weight = model.p["w"]
    assert list(model.state_dict()) == ["p.w", "p.n.b", "p.n.i"]
    state = {name: value * 3 for name, value in model.state_dict().items()}
    model.load_state_dict(state | {"p.__batch_size": torch.Size([2])}, assign=assign)
    assert model.p["n", "b"].tolist() == [3, 3] and model.p["n", "i"].tolist() == [0, 3]
    assert (model.p["w"] is weight) != assign and names(model) == names(Owner())
    del state["p.n.b"]
    result = model.load_state_dict(state | {"p.n.z": torch.ones(2)}, strict=False)
    assert result == (["p.n.b"], ["p.n.z"])


def test_a_state_dict_of_the_pypi_release_loads(pypi_release, tmp_path):
    pypi_release.run(
        "import sys, torch, tensordict\n"
        "model = torch.nn.Module()\n"
        "tree = {'w': torch.zeros(2, 3), 'n': {'b': torch.full((2,), 7.0), 'i': torch.arange(2)}}\n"
        "model.p = tensordict.TensorDictParams(tensordict.TensorDict(tree, [2]))\n"
        "torch.save(model.state_dict(), sys.argv[1])",
        str(tmp_path / "state.pt"),
    )
    model = Owner()
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert model(torch.ones(3)).tolist() == [7, 7]


@pytest.mark.parametrize(
    "twin_of",
    [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p)), saved_and_loaded, lambda p: p.clone()],
)
def test_copies_have_their_own_parameters_in_the_same_roles(twin_of):
    params = TensorDictParams(source().set("kept", nn.Buffer(torch.ones(2))))
    params["tied"] = params["w"]
    params["n", "b"].requires_grad_(False)
    twin = twin_of(params)
    assert type(twin) is TensorDictParams and names(twin) == names(params)
    assert twin["w"] is twin["tied"] and not twin["w"].is_set_to(params["w"])
    assert twin["w"].is_leaf and not twin["n", "b"].requires_grad and (twin == params).all()


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_copies_keep_the_state_of_the_module(twin_of):
    params = TensorDictParams(source(), lock=True).eval()
    params.pending = {"w"}
    twin, weight = twin_of([params, params["w"]])
    assert twin["w"] is weight and twin.pending == {"w"} and not twin.training
    assert twin["n"].is_locked and not twin.is_locked and twin_of(params.lock_()).is_locked


def test_a_shallow_copy_shares_the_parameters():
    params = TensorDictParams(source())
    for twin in (copy.copy(params), params.clone(recurse=False)):
        twin["z"] = torch.ones(2)
        assert twin["w"] is params["w"] and "z" not in params and "z" in names(twin)[0]


def test_functional_call_reaches_nested_entries():
    model, x = Owner(), torch.ones(3)
    values = {"p.w": torch.zeros(2, 3), "p.n.b": torch.tensor([1.0, 2.0])}
    assert torch.func.functional_call(model, values, x).tolist() == [1, 2]
    grads = torch.func.grad(lambda v: torch.func.functional_call(model, v, x).sum())(values)
    assert_close(grads["p.n.b"], torch.ones(2))
    assert model(x).tolist() == [4, 4] and names(model) == names(Owner())


def test_dotted_keys_and_lazy_stacks_have_names_too():
    stack = lazy_stack([TensorDict({"a.b": torch.ones(size)}) for size in (1, 2)])
    model = Owner(TensorDictParams(stack))
    assert names(model) == (["p.0.a.b", "p.1.a.b"], [])
    assert model.to("meta").p[1]["a.b"].is_meta


def test_unbatched_and_jagged_parameters_keep_their_class():
    rows = torch.nested.as_nested_tensor([torch.ones(1), torch.ones(3)], layout=torch.jagged)
    params = TensorDictParams(TensorDict(u=UnbatchedTensor(torch.ones(5)), j=rows, batch_size=[2]))
    for twin in (params, params.clone(), copy.deepcopy(params), saved_and_loaded(params)):
        assert names(twin) == (["u", "j"], [])
        assert twin[1]["u"].shape == (5,) and twin[1]["j"].shape == (3,)
    params[0]["u"].sum().backward()
    assert params["u"].grad.tolist() == [1] * 5


def test_a_cast_in_a_with_block_writes_back():
    params = TensorDictParams(source(device="cpu"), no_convert=True)
    assert params.to("cpu") is params
    with params.to(torch.float64) as wide:
        wide["w"] += 1
    assert params["w"].dtype == torch.float32 and params["w"].sum() == 12


def test_moved_parameters_are_no_longer_taken_for_one_block():
    params = TensorDictParams(source().exclude(("n", "i")).consolidate(), no_convert=True)
    parent = TensorDict(p=params).lock_()
    Owner(params).double()
    parent.zero_()
    assert not params.is_consolidated() and not params.zero_()["n", "b"].any()


def test_read_hooks():
    params = TensorDictParams(source())
    params.register_get_post_hook(lambda owner, value: None)
    params.register_get_post_hook(lambda owner, value: value * 2)
    assert params["n", "b"].tolist() == params.get(("n", "b")).tolist() == [2, 2]
    assert dict(params.items())["w"].sum() == next(iter(params.values())).sum() == 12
    assert params.state_dict()["w"].sum() == 6
    with pytest.raises(ValueError, match="callable"):
        params.register_get_post_hook(1)


def test_it_is_freed_without_the_collector():
    gc.disable()
    try:
        weight = weakref.ref(TensorDictParams(source(), lock=True)["w"])
        assert weight() is None
    finally:
        gc.enable()


NESTED_WRITES = {
    "update_": lambda td, new: td.update_(new),
    "update": lambda td, new: td.update(new, inplace=True),
    "rows": lambda td, new: td.__setitem__(slice(None), new),
    "picked rows": lambda td, new: td.update_at_(new, torch.arange(2)),
}


@pytest.mark.parametrize("write", NESTED_WRITES)
def test_a_write_to_a_tree_reaches_the_parameters_inside_it(write):
    params = TensorDictParams(TensorDict({"w": torch.zeros(2), "n": {"b": torch.zeros(2)}}, [2]))
    td, weight = TensorDict(x=torch.zeros(2), p=params, batch_size=[2]), params["w"]
    new = td.apply(lambda leaf: torch.ones(2, requires_grad=True))
    NESTED_WRITES[write](td, new)
    assert params["w"] is weight and weight.is_leaf
    assert (td == 1).all() and td["x"].grad_fn is not None


def test_a_write_to_parameters_is_whole_and_reads_its_source_first():
    rows = torch.arange(3.0)
    params = TensorDictParams(TensorDict(a=rows.clone(), b=rows + 3, batch_size=[3]))
    with pytest.raises(RuntimeError, match="'b'"):
        params.update_(TensorDict(a=rows + 9, b=torch.ones(3, 2), batch_size=[3]))
    params.update_({"a": params["b"], "b": params["a"]})
    params[1:] = params[:2]
    assert (params["a"].tolist(), params["b"].tolist()) == ([3, 3, 4], [0, 0, 1])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("nested", [False, True])
def test_the_owner_of_a_lazy_stack_of_parameters_loads_its_own_state(dim, nested):
    def owner(count=3):
        rows = [
            TensorDict(w=torch.rand(2), n={"b": torch.rand(2)}, batch_size=[2])
            for _ in range(count)
        ]
        stack, module = lazy_stack(rows, dim), nn.Module()
        module.p = TensorDictParams(TensorDict(s=stack) if nested else stack)
        return module

    saved, loaded = owner(), owner()
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.p == saved.p).all()
    with pytest.raises(RuntimeError, match="Missing key"):
        loaded.load_state_dict(owner(4).state_dict())
