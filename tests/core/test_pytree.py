"""The pytree functions, ``torch.func`` and ``torch.export``."""

import io

import pytest
import torch
from torch import nn, vmap
from torch.func import grad, hessian, jacfwd, jacrev
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from support.containers import assert_holds, build, grid, sample
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictBase,
    TensorDictParams,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict_core import IndexView
from tensordict_core._interop.pytree import exclude_from_pytree

KINDS = ["dense", "lazy", "lazy_last", "typed", "typed_lazy", "tensorclass"]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def uneven():
    return lazy_stack([TensorDict(x=grid(2, size)) for size in (1, 3)])


def labelled(*size):
    words = [f"row {at}" for at in range(torch.Size(size).numel())]
    entries = {"x": grid(*size), "all": "same", "table": UnbatchedTensor(grid(7)), "empty": {}}
    column = NonTensorStack(*words).reshape(size)
    return TensorDict(entries | {"n": {"word": column}}, size)


def test_flatten_and_unflatten_give_the_same_container(kind):
    td = build(kind, sample(2, 3, names=["a", "b"], device="cpu"))
    leaves, spec = pytree.tree_flatten(td)
    assert sum(leaf.sum() for leaf in leaves) == sample(2, 3).sum(reduce=True)
    twin = pytree.tree_unflatten(leaves, spec)
    assert type(twin) is type(td) and twin.names == ["a", "b"] and twin.device == td.device
    assert_holds(twin, sample(2, 3))
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec


def test_key_paths_lead_to_the_leaves(kind):
    td = build(kind, sample(2))
    pairs, _ = pytree.tree_flatten_with_path(td)
    assert pytree.keystr(pairs[2][0]).endswith("['d']['z']")
    for path, leaf in pairs:
        assert_close(pytree.key_get(td, path), leaf)


@pytest.mark.parametrize(
    ("fn", "size"),
    [
        (lambda x: x + 1, (3, 2)),
        (lambda x: x[0], (2,)),
        (lambda x: x[:2], (2, 2)),
        (lambda x: x[None], (1, 3, 2)),
        (lambda x: x[..., None], (3, 2)),
        (lambda x: x.reshape(3, -1).sum(1), (3,)),
        (lambda x: x.sum(), ()),
    ],
)
@pytest.mark.parametrize("kind", ["dense", "typed", "tensorclass"])
def test_tree_map_works_out_the_batch_size(kind, fn, size):
    out = pytree.tree_map(fn, build(kind, sample(3, 2)))
    assert out.batch_size == size and out.get("n").get("d").batch_size[: len(size)] == size
    assert_close(out.get(("n", "d", "z")), fn(sample(3, 2)["n", "d", "z"]))


def test_tree_map_over_several_trees_needs_the_same_keys():
    assert_holds(
        pytree.tree_map(lambda a, b: torch.cat([a, b]), sample(2), sample(3)),
        torch.cat([sample(2), sample(3)]),
    )
    with pytest.raises(ValueError, match="mismatch"):
        pytree.tree_map(torch.add, TensorDict(a=1, b=2), TensorDict(b=2, a=1))


def test_tree_map_follows_the_device_and_may_return_anything():
    td = sample(2, device="cpu")
    assert pytree.tree_map(lambda x: x.to("meta"), td)["n"].is_meta
    assert pytree.tree_map(lambda x: x.to("meta") if x.ndim > 1 else x, td).device is None
    ranks = pytree.tree_map(lambda x: x.ndim, td)
    assert ranks["n", "y"] == 2 and pytree.tree_leaves(ranks) == [1, 2, 3]


def test_tree_map_keeps_objects_with_their_rows():
    td = labelled(3).exclude("table")
    assert_holds(pytree.tree_map(lambda x: x[[2, 0, 1]], td), td[[2, 0, 1]])
    assert_holds(pytree.tree_map(lambda x: x[1:], td), td[1:])
    doubled = pytree.tree_map_only(torch.Tensor, lambda x: x * 2, labelled(3))
    assert type(doubled["table"]) is UnbatchedTensor and doubled["table"][1] == 2


def test_an_uneven_lazy_stack_is_mapped_member_by_member():
    out = pytree.tree_map(lambda x: x + 1, uneven())
    assert_close(out[1]["x"], grid(2, 3) + 1)
    assert pytree.keystr(pytree.tree_flatten_with_path(out)[0][1][0]) == "[1]['x']"
    assert pytree.tree_map(torch.neg, LazyStackedTensorDict(batch_size=[3])).batch_size == (0, 3)
    with pytest.raises(RuntimeError, match="Failed to stack"):
        vmap(lambda td: td["x"].sum())(uneven())
    stack = lazy_stack([TensorDict(x=grid(2, size), batch_size=[2]) for size in (1, 3)])
    got = vmap(lambda td: td * 2, 1, 0)(stack)
    assert (got.batch_size, got.stack_dim) == ((2, 2), 1)
    assert_close(got[:, 1]["x"], grid(2, 3) * 2)


@pytest.mark.parametrize(("in_dim", "out_dim", "stack_dim"), [(0, 0, 0), (0, 1, 1), (1, 0, 1)])
def test_a_lazy_stack_that_vmap_returns_is_lazy(in_dim, out_dim, stack_dim):
    stack = build("lazy", sample(2, 3))
    got = vmap(lambda td: td.set("new", td["x"] + 1), in_dim, out_dim)(stack)
    assert (type(got), got.stack_dim) == (LazyStackedTensorDict, stack_dim)
    assert_holds(got, sample(2, 3).set("new", grid(2, 3) + 1).movedim(in_dim, out_dim))
    assert "new" not in stack


def test_params_stay_a_module_only_while_their_leaves_are_parameters():
    params = TensorDictParams(sample(2))
    assert type(pytree.tree_map(lambda x: x, params)) is TensorDictParams
    assert type(pytree.tree_map(torch.neg, params)) is TensorDict


def test_containers_can_be_made_leaves(kind):
    td = build(kind, sample(2))
    with exclude_from_pytree():
        with exclude_from_pytree():
            pass
        assert pytree.tree_leaves([td])[0] is td
    assert all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves([td]))


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("out_dim", [0, 1])
@pytest.mark.parametrize("in_dim", [0, 1])
@pytest.mark.parametrize("size", [(3, 4), (5, 5)])
def test_vmap_equals_a_loop(kind, size, in_dim, out_dim, chunk_size):
    def step(td):
        assert td.batch_size == (size[1 - in_dim],)
        assert td.get("n").get("d").batch_size == (size[1 - in_dim], 2)
        return td * td.get("x").sum()

    got = vmap(step, in_dim, out_dim, chunk_size=chunk_size)(build(kind, sample(*size)))
    assert_holds(got, torch.stack([step(row) for row in sample(*size).unbind(in_dim)], out_dim))
    assert got.get("n").get("d").batch_size == (*got.batch_size, 2)


def levels(td):
    nested = {key: levels(value) for key, value in td.items() if isinstance(value, TensorDictBase)}
    return type(td), td.batch_size, td.device, list(td.keys()), nested


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("out_dim", [0, 1, -1])
@pytest.mark.parametrize("in_dim", [0, 1, -1, -2, None])
def test_vmap_counts_batch_dimensions_at_every_level(in_dim, out_dim, chunk_size):
    deep = TensorDict(z=grid(3, 3, 3, 3), batch_size=[3, 3, 3])
    td = TensorDict({"x": grid(3, 3, 3), "e": {}, "n": {"d": deep}}, [3, 3], device="cpu")

    def step(td, gain):
        return td.apply(lambda leaf: leaf * gain, filter_empty=False).set("fixed", grid(*td.shape))

    got = vmap(step, (in_dim, 0), out_dim, chunk_size=chunk_size)(td, grid(3))
    rows = [td] * 3 if in_dim is None else td.unbind(in_dim)
    want = torch.stack([step(*pair) for pair in zip(rows, grid(3), strict=True)], out_dim)
    assert levels(got) == levels(want)
    assert_holds(got, want)


@pytest.mark.parametrize("out_dim", [0, 1, -1, None])
def test_vmap_returns_a_container_that_depends_on_no_row(out_dim):
    got = vmap(lambda x: sample(2), out_dims=out_dim)(grid(3))
    assert_holds(got, sample(2) if out_dim is None else torch.stack([sample(2)] * 3, out_dim))
    with pytest.raises(ValueError, match="out_dim is None"):
        vmap(lambda td: td, out_dims=None)(sample(2))


def test_vmap_returns_no_unbatched_entry_that_depends_on_the_row():
    with pytest.raises(RuntimeError, match="'gain'"):
        vmap(lambda td: td.set("gain", UnbatchedTensor(td["x"])))(sample(2))


def test_vmap_over_a_container_without_tensors():
    got = vmap(lambda td: td.set("x", torch.ones(td.shape)), 1)(TensorDict(batch_size=[2, 3]))
    assert_holds(got, TensorDict(x=torch.ones(3, 2), batch_size=[3, 2]))


def test_in_dims_may_be_a_tree_like_the_argument():
    td = TensorDict({"rows": grid(3, 2), "n": {"shared": grid(2)}})
    dims = pytree.tree_map(lambda leaf: 0 if leaf.ndim == 2 else None, td)
    got = vmap(lambda td: td["rows"] + td["n", "shared"], (dims,))(td)
    assert_close(got, grid(3, 2) + grid(2))
    with pytest.raises(ValueError, match="not compatible with the structure"):
        vmap(lambda td: td["rows"], (dims,))(td.clone().rename_key_(("n", "shared"), ("n", "b")))


def test_a_tree_of_numbers_passes_through_vmap_unmapped():
    ranks = pytree.tree_map(lambda leaf: leaf.ndim, sample(2))
    got = vmap(lambda x, ranks: x * ranks["n", "y"], (0, None))(grid(3), ranks)
    assert_close(got, 2 * grid(3))


def test_nested_vmap_and_an_unmapped_argument(kind):
    def add(row, whole):
        assert row.batch_size == () and whole.batch_size == (2, 3)
        return TensorDict(total=row.get("x") + whole.get("x").sum())

    td = build(kind, sample(2, 3))
    got = vmap(vmap(add, (0, None)), (0, None))(td, td)
    assert got.batch_size == (2, 3)
    assert_close(got["total"], grid(2, 3) + 15)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_out_dims_of_one_result_may_be_a_tuple(kind, chunk_size):
    got = vmap(lambda td: td, (0,), (1,), chunk_size=chunk_size)(build(kind, sample(3, 4)))
    assert_holds(got, sample(3, 4).transpose(0, 1))


def test_vmap_keeps_the_names_of_the_other_dimensions():
    def check(td):
        assert td.names == ["time"]
        return td

    assert vmap(check, out_dims=1)(sample(2, 3, names=["env", "time"])).names == ["time", None]


@pytest.mark.parametrize("in_dim", [-2, 1])
def test_vmap_refuses_a_feature_dimension(kind, in_dim):
    td = build(kind, TensorDict({"n": {"x": grid(3, 3)}}, [3]))
    with pytest.raises(ValueError, match="dimensionality 1"):
        vmap(lambda td: td.get(("n", "x")), in_dim)(td)


@pytest.mark.parametrize(("in_dim", "out_dim"), [(0, 0), (1, 0), (0, 1)])
def test_entries_that_are_not_mapped_pass_through_vmap(in_dim, out_dim):
    def step(td):
        assert td["all"] == "same" and td["empty"].batch_size == td.batch_size
        return td.flip(0).set("y", td["x"] + td["table"].sum())

    td = labelled(2, 3)
    want = torch.stack([step(row) for row in td.unbind(in_dim)], out_dim)
    got = vmap(step, in_dim, out_dim)(td)
    assert got["all"] == "same" and got["empty"].batch_size == want.batch_size
    assert_holds(got.exclude("all"), want.exclude("all"))


def test_per_row_objects_pass_through_nested_vmap_or_are_repeated():
    td = labelled(2, 3)
    assert vmap(vmap(lambda row: row))(td)["n", "word"] == td["n", "word"]
    got = vmap(lambda whole, gain: whole.set("x", whole["x"] * gain), (None, 0))(td, grid(4))
    assert got["n", "word"] == [td["n", "word"]] * 4 and got["table"].shape == (7,)


def test_per_row_objects_keep_their_rows_and_cannot_be_used_inside_vmap():
    with pytest.raises(RuntimeError, match="'word'.*inside vmap"):
        vmap(lambda td: td["x"] * (td["n", "word"] == "row 0"))(labelled(3))
    td = labelled(3, 3)
    for chunk_size in (None, 2):
        got = vmap(lambda td: td, 1, 0, chunk_size=chunk_size)(td)
        assert got["n", "word"] == td.transpose(0, 1)["n", "word"]


def energy(td):
    return td.get("x").square().sum() + td.get(("n", "y")).sum()


def test_grad_returns_a_container_like_its_argument(kind):
    td = build(kind, sample(3))
    for got in (grad(energy)(td), vmap(grad(energy))(td)):
        assert got.batch_size == (3,)
        assert_close(got.get("x"), 2 * grid(3))
        assert_close(got.get(("n", "y")), torch.ones(3, 5))


def test_grad_reaches_an_unbatched_entry():
    td = TensorDict(x=grid(3), gain=UnbatchedTensor(torch.tensor(2.0)), note="a", batch_size=[3])
    got = grad(lambda td: (td["x"] * td["gain"]).sum())(td)
    assert got["gain"] == 3 and got["x"].tolist() == [2, 2, 2] and got["note"] == "a"


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
@pytest.mark.parametrize("size", [(), (2,), (3,)])
def test_jacobians_equal_those_of_plain_tensors(transform, size):
    x = grid(*size, 4)
    got = transform(lambda td: td["x"].reshape(-1)[:2].square())(TensorDict(x=x, batch_size=size))
    assert_close(got["x"], transform(lambda x: x.reshape(-1)[:2].square())(x))
    got = transform(lambda x: TensorDict(y=x.square(), batch_size=size))(x)
    assert_close(got["y"], transform(torch.square)(x))
    assert got.batch_size == size
    assert transform(lambda td: td * 2)(TensorDict(x=x, batch_size=size)).batch_size == size


def test_jacrev_of_a_lazy_stack():
    got = jacrev(lambda td: td["x"].square().sum(0))(
        lazy_stack(TensorDict(x=grid(3, 2), batch_size=[3]).unbind(0))
    )
    assert_close(got[1]["x"], torch.diag(2 * grid(3, 2)[1]))


def test_hessian():
    got = hessian(lambda td: td["x"].pow(3).sum())(TensorDict(x=grid(3)))
    assert_close(got["x"]["x"], torch.diag(6 * grid(3)))
    got = hessian(energy)(sample(3))
    assert got.batch_size == got["x"].batch_size == (3,)


class Step(nn.Module):
    def forward(self, td):
        out = td * 2
        out.set("x", td.get(("n", "y")).sum(-1))
        return out


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["dense", "lazy", "typed", "tensorclass"])
def test_export_and_its_file(kind, strict):
    td = build(kind, sample(3))
    program = reloaded(torch.export.export(Step(), (td,), strict=strict))
    got = program.module()(td + 1)
    assert type(got).__name__ == type(td).__name__
    assert_holds(got, Step()(sample(3) + 1))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch_and_a_constant(strict):
    def example(size, mode="fast"):
        return TensorDict({"x": grid(size), "n": {"y": grid(size, 2)}, "m": mode, "e": {}}, [size])

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Step(), (example(3),), dynamic_shapes=([batch, [batch]],), strict=strict
    )
    for module in (program.module(), reloaded(program).module()):
        got = module(example(5))
        assert_holds(got, Step()(example(5)))
        assert got["e"].batch_size == got.get("m").batch_size == (5,)
        with pytest.raises(ValueError, match="tree spec"):
            module(example(5, "slow"))


def test_a_constant_that_cannot_be_saved_is_named():
    with pytest.raises(TypeError, match="'handle'"):
        pytree.treespec_dumps(pytree.tree_structure(TensorDict(x=grid(1), handle=object())))


def test_export_lifts_the_parameters_of_a_tensordict():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.p = TensorDictParams({"w": grid(2), "n": {"b": grid(2)}})

        def forward(self, x):
            return x * self.p["w"] + self.p["n", "b"]

    program = torch.export.export(Model(), (grid(2),))
    assert list(program.graph_signature.parameters) == ["p.w", "p.n.b"]
    assert program.module()(torch.ones(2)).tolist() == [0, 2]


def test_vmap_builds_a_tensorclass_without_running_its_post_init_again():
    class Shifted(TensorClass):
        x: torch.Tensor

        def __post_init__(self):
            self.x = self.x + 1

    assert_close(vmap(lambda row: row)(Shifted(x=grid(3), batch_size=[3])).x, grid(3) + 1)


@pytest.mark.parametrize("index", [slice(1, None), [2, 0]])
def test_vmap_runs_over_the_rows_of_an_index_view(index):
    td = TensorDict({"x": grid(3, 2), "n": {"y": grid(3)}}, [3])
    assert_holds(torch.vmap(lambda row: row * 2)(IndexView(td, index)), td[index] * 2)
