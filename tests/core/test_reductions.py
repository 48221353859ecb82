"""Reductions give on every container what torch gives on each leaf."""

import pytest
import torch

from support.containers import assert_holds, contents, grid, sample
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)

MANY_DIMS = ["sum", "nansum", "mean", "nanmean", "std", "var", "amax", "amin"]


def shuffled(*size, **options):
    generator = torch.Generator().manual_seed(0)
    return sample(*size, **options).apply(lambda leaf: torch.rand(leaf.shape, generator=generator))


def each(td, fn):
    return {key: fn(leaf) for key, leaf in contents(td).items()}


def ragged():
    return lazy_stack(
        [TensorDict({"a": grid(2, n, start=1), "n": {"b": grid(2)}}, [2]) for n in (1, 3)]
    )


def jagged(layout=torch.jagged):
    rows = [grid(n, 2, start=1) for n in (1, 3)]
    return TensorDict({"j": torch.nested.as_nested_tensor(rows, layout=layout)}, [2])


def test_batch_dimensions_are_reduced_as_in_torch(make):
    dense = shuffled(2, 3)
    td = make(dense)
    for name in MANY_DIMS:
        for dim, leaf_dim in [(0, 0), (-1, 1), ((0, 1), (0, 1))]:
            for keepdim in (False, True):
                result = getattr(td, name)(dim, keepdim)
                fn = getattr(torch, name)
                assert result.batch_size == fn(grid(2, 3), leaf_dim, keepdim=keepdim).shape
                assert result.get(("n", "d")).batch_size == (*result.batch_size, 2)
                wanted = {k: fn(v, leaf_dim, keepdim=keepdim) for k, v in contents(dense).items()}
                assert_holds(result, wanted)


def test_without_dim_every_element_is_reduced(make):
    dense = shuffled(2, 3)
    td = make(dense)
    for name in [*MANY_DIMS, "prod", "max", "min", "norm"]:
        result = getattr(td, name)()
        assert result.batch_size == result.get(("n", "d")).batch_size == ()
        assert_holds(result, each(dense, getattr(torch, name)))


def test_keepdim_without_dim_leaves_ones(make):
    result = make(sample(2, 3)).sum(keepdim=True)
    assert result.get(("n", "d")).batch_size == (1, 1, 1)
    assert_holds(result, each(sample(2, 3), lambda leaf: leaf.sum(None, keepdim=True)))


def test_feature_dimensions_are_those_after_the_batch_size_of_each_level(make):
    dense = shuffled(2, 3)
    wanted = {
        ("x",): dense["x"],
        ("n", "y"): dense["n", "y"].sum(2),
        ("n", "d", "z"): dense["n", "d", "z"].sum(3),
    }
    assert_holds(make(dense).sum("feature"), wanted)


def test_reduce_gives_one_tensor(make):
    dense = shuffled(2, 3)
    td, leaves = make(dense), list(contents(dense).values())
    everything = torch.cat([leaf.flatten() for leaf in leaves])
    features = torch.cat([leaf.reshape(2, 3, -1) for leaf in leaves], -1)
    torch.testing.assert_close(td.std(reduce=True), everything.std())
    torch.testing.assert_close(td.max(reduce=True), everything.max())
    torch.testing.assert_close(td.mean("feature", reduce=True), features.mean(-1))
    torch.testing.assert_close(td.min("feature", reduce=True).values, features.amin(-1))


@pytest.mark.parametrize("name", ["max", "min", "cummax", "cummin"])
def test_values_come_with_indices(make, name):
    dense = shuffled(2, 3)
    td, fn = make(dense), getattr(torch, name)
    for dim in (0, 1):
        result = getattr(td, name)(dim)
        assert type(result) is getattr(torch.return_types, name)
        assert_holds(result.values, {k: fn(v, dim)[0] for k, v in contents(dense).items()})
        assert_holds(result.indices, {k: fn(v, dim)[1] for k, v in contents(dense).items()})
        assert_holds(getattr(td, name)(dim, return_indices=False), result.values)


def test_the_other_reductions(make):
    dense = shuffled(2, 3)
    td = make(dense)
    assert_holds(td.softmax(0), each(dense, lambda leaf: leaf.softmax(0)))
    assert_holds(td.softmax(-1, torch.double), each(dense, lambda v: v.softmax(1, torch.double)))
    assert_holds(td.logsumexp(), each(dense, lambda leaf: leaf.logsumexp((0, 1))))
    assert_holds(td.logsumexp(1, True), each(dense, lambda leaf: leaf.logsumexp(1, True)))
    assert_holds(td.prod((0, 1), True), each(dense, lambda v: v.prod(0, True).prod(1, True)))
    assert_holds(td.prod((1, 0)), each(dense, lambda leaf: leaf.prod(0).prod(0)))
    assert_holds(td.var(1, correction=0), each(dense, lambda leaf: leaf.var(1, correction=0)))
    assert_holds(td.sum(0, dtype=torch.double), each(dense, lambda leaf: leaf.double().sum(0)))
    assert_holds(td.norm(dtype=torch.double), each(dense, lambda leaf: leaf.double().norm()))
    assert_holds(td.max((0, 1), return_indices=False), each(dense, lambda v: v.amax((0, 1))))


def test_several_quantiles_add_a_first_dimension(make):
    dense, q = shuffled(2, 3), torch.tensor([0.1, 0.4, 0.6, 0.9])
    td = make(dense)
    lower = td.quantile(0.3, 1, interpolation="lower")
    assert_holds(lower, each(dense, lambda leaf: leaf.quantile(0.3, 1, interpolation="lower")))
    assert_holds(td.quantile(q), each(dense, lambda leaf: leaf.quantile(q)))
    assert_holds(td.quantile(q, 0), each(dense, lambda leaf: leaf.quantile(q, 0)))
    assert_holds(td.quantile(q, 1, True), each(dense, lambda leaf: leaf.quantile(q, 1, True)))
    assert td.quantile(q, (0, 1), True).batch_size == (4, 1, 1)
    by_feature = td.quantile(q, "feature")
    assert by_feature.batch_size == (4, 2, 3)
    torch.testing.assert_close(by_feature.get(("n", "y")), dense["n", "y"].quantile(q, -1))


def test_all_and_any(make):
    dense = sample(2, 3)
    td = make(dense)
    assert (td.all(), td.any()) == (False, True)
    assert (make(dense + 1).all(), make(dense * 0).any()) == (True, False)
    assert_holds(td.all(0), each(dense, lambda leaf: leaf.all(0)))
    assert_holds(td.any(-1), each(dense, lambda leaf: leaf.any(1)))


def test_names_follow(make_in_memory):
    td = make_in_memory(sample(2, 3, names=["env", "time"]))
    assert td.sum(0).names == td.max(0).indices.names == ["time"]
    assert td.mean(1, True).names == td.softmax(0).names == ["env", "time"]
    assert td.sum("feature").names == td.sum(keepdim=True).names == ["env", "time"]
    assert td.quantile(torch.tensor([0.5]), 1).names == [None, "env"]


def test_objects_stay_as_long_as_their_rows_do():
    table = UnbatchedTensor(grid(5))
    td = TensorDict({"x": grid(2), "task": "walk", "id": NonTensorStack("a", "b"), "u": table}, [2])
    for result in (td.sum(), td.sum(0), td.norm(), td.max(0).values, td.sum(keepdim=True)):
        assert list(result.keys()) == ["x", "task", "u"]
        assert result["task"] == "walk"
        assert result.get("task").batch_size == result.batch_size
        assert torch.equal(result["u"], table)
    for result in (td.sum("feature"), td.softmax(0), td.cummax(0).indices):
        assert result["id"] == ["a", "b"]
        assert torch.equal(result["u"], table)


def test_an_unbatched_tensor_counts_once_in_a_lazy_stack():
    member = TensorDict({"x": torch.ones(()), "u": UnbatchedTensor(torch.ones(5))})
    total = lazy_stack([member, member]).sum(reduce=True)
    assert type(total) is torch.Tensor
    assert total == 7


def test_members_of_unequal_shapes_are_pooled():
    td = ragged()
    assert td.sum()["a"] == td.sum(reduce=True) - 2 == 3 + 21
    assert td.mean()["a"] == 3
    assert td.sum("feature")["a"].tolist() == [[1, 2], [6, 15]]
    along_time = td.sum(1)
    assert isinstance(along_time, LazyStackedTensorDict)
    assert [row.tolist() for row in along_time.get("a", as_list=True)] == [[3], [5, 7, 9]]
    with pytest.raises(RuntimeError, match="'a'"):
        td.sum(0)


def test_keys_of_only_some_members_are_never_dropped():
    td = lazy_stack([TensorDict({"a": 1.0, "b": 5.0}), TensorDict({"a": 2.0})])
    assert td.sum().to_dict(convert_tensors=True) == {"a": 3, "b": 5}
    for along_the_stack in (td.softmax, td.cummax, td.sum, td.max):
        with pytest.raises(RuntimeError, match="exclusive keys"):
            along_the_stack(0)


def test_members_that_disagree_on_the_kind_of_an_entry_are_refused():
    with pytest.raises(TypeError, match="kinds") as caught:
        lazy_stack([TensorDict({"a": 1.0}), TensorDict({"a": "text"})]).sum()
    assert "'a'" in caught.value.__notes__[-1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])
def test_nested_tensors(layout):
    td = jagged(layout)
    assert td.sum()["j"] == td.sum(reduce=True) == 24
    assert td[1:].mean()["j"] == 3.5
    assert td.max("feature").values["j"].tolist() == [2, 6]
    assert TensorDict({"j": td["j"]}).sum("feature")["j"] == 24
    assert td.all()


def test_reduce_along_a_dimension_concatenates_first():
    td = TensorDict({"a": grid(2, 3), "b": grid(2, 3, start=6)}, [2])
    assert td.sum(0, reduce=True).tolist() == [18, 22, 26]
    assert td.max(0, reduce=True).indices.tolist() == [3, 3, 3]
    assert td.cummin(0, reduce=True).values.shape == (4, 3)
    assert td.cummax(1, reduce=True, return_indices=False).shape == (2, 6)
    with pytest.warns(FutureWarning, match="last dimension of the leaves"):
        assert td.sum(-1, reduce=True).tolist() == [24, 42]
    with pytest.raises(RuntimeError) as caught:
        td.set("c", grid(2, 4)).sum(0, reduce=True)
    assert "'c'" in caught.value.__notes__[-1]


def test_key_transform_renames_every_level(make):
    result = make(sample(2)).mean(key_transform=str.upper)
    assert set(contents(result)) == {("X",), ("N", "Y"), ("N", "D", "Z")}
    assert ("X",) in contents(make(sample(2, 2)).mean(1, key_transform=str.upper))


def test_key_transform_cannot_merge_two_entries():
    with pytest.raises(KeyError, match="key_transform"):
        sample(2).norm(key_transform=lambda key: "same")


def test_out_takes_the_result_in_place():
    td = TensorDict({"w": torch.tensor([3.0, 4.0])}, [2])
    out = TensorDict({"w": 0.0})
    leaf = out["w"]
    assert td.norm(out=out) is out
    assert leaf == 5
    assert td.logsumexp(out=out) is out
    assert leaf == td["w"].logsumexp(0)


def test_a_column_on_its_own():
    assert NonTensorData("kept", batch_size=[2]).sum().data == "kept"
    with pytest.raises(TypeError, match="objects"):
        NonTensorStack(1, 2).sum(0)


def test_reductions_under_vmap():
    td = shuffled(2, 3).exclude(("n", "d"))
    for name in ("norm", "sum", "max"):
        wanted = torch.stack([getattr(row, name)() for row in td])
        assert_holds(torch.vmap(lambda row, name=name: getattr(row, name)())(td), wanted)


def test_gradients_flow():
    leaf = grid(2, 2, start=1).requires_grad_()
    td = TensorDict({"w": leaf}, [2])
    (td.norm()["w"] + td.max(0).values.sum(reduce=True)).backward()
    torch.testing.assert_close(leaf.grad, leaf / leaf.norm() + torch.tensor([[0.0], [1.0]]))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda td: td.sum(2), IndexError),
        (lambda td: td.sum((0, -2)), RuntimeError),
        (lambda td: td.sum("time"), TypeError),
        (lambda td: td.sum(0.5), TypeError),
        (lambda td: td.sum("feature", True), TypeError),
        (lambda td: td.max((0, 1)), TypeError),
        (lambda td: td.all(2), RuntimeError),
        (lambda td: td.softmax(-3), IndexError),
        (lambda td: td[0, 0].logsumexp(), ValueError),
        (lambda td: td.empty().sum(reduce=True), ValueError),
        (lambda td: td.empty().sum(0, reduce=True), ValueError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call(sample(2, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda td: td.mean(),
        lambda td: td.mean(0),
        lambda td: td.mean("feature"),
        lambda td: td.mean(keepdim=True),
        lambda td: td.softmax(0),
        lambda td: td.norm(),
    ],
)
def test_a_failing_leaf_is_named(call):
    with pytest.raises((RuntimeError, NotImplementedError)) as caught:
        call(TensorDict({"ok": grid(2), "n": {"count": torch.arange(2)}}, [2]))
    assert "('n', 'count')" in caught.value.__notes__[-1]


def test_reductions_compile_as_one_graph():
    def quantiles(td):
        # Earlier releases of torch cannot compile the quantile of a tensor.
        return [td.quantile(0.5, 1)] if torch.__version__ >= "2.13" else []

    def summary(td):
        parts = [td.sum(), td.mean(0), td.std("feature"), td.softmax(0), td.norm(), *td.max(1)]
        return [*parts, td.all(0), *quantiles(td), td.pad([1, 0])], td.sum(reduce=True)

    td = shuffled(2, 3).exclude("x")
    parts, total = torch.compile(summary, backend="eager", fullgraph=True)(td)
    torch.testing.assert_close(total, summary(td)[1])
    for got, wanted in zip(parts, summary(td)[0], strict=True):
        assert_holds(got, wanted)


@pytest.mark.parametrize("dim", [0, 1, "feature"])
def test_a_lazy_stack_of_equal_tensors_reduces_to_a_dense_tensordict(dim):
    td = TensorDict({"x": grid(2, 3, 4), "n": {"y": grid(2, 3)}}, [2, 3], names=["env", "time"])
    result = td.to_lazystack().sum(dim)
    assert (type(result), result.names) == (TensorDict, td.sum(dim).names)
    assert_holds(result, td.sum(dim))
