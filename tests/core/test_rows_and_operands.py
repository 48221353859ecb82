"""Rows, gradients and dtypes where torch alone would pair, share or round them otherwise."""

import pickle
import random
from copy import deepcopy

import numpy as np
import pytest
import torch

from tensordict import NonTensorStack, TensorDict, lazy_stack

ones, tensor = torch.ones, torch.tensor


def rows(nested):
    return [row.tolist() for row in nested.unbind(0)]


def jagged(*lengths):
    return torch.nested.nested_tensor([ones(n) for n in lengths], layout=torch.jagged)


def with_holes():
    buffer = torch.full((3, 4), 9.0)
    for row, length in enumerate((1, 2, 3)):
        buffer[row, :length] = 1
    return torch.nested.narrow(buffer, 1, tensor([0, 0, 0]), tensor([1, 2, 3]), layout=torch.jagged)


@pytest.mark.parametrize("name", ["mul", "add", "sub", "div"])
def test_in_place_arithmetic_aligns_by_row(name):
    td = TensorDict(x=tensor([[1.0, 3.0], [2.0, 6.0]]), batch_size=[2])
    totals = td.sum("feature")
    want = getattr(td["x"], name)(totals["x"][:, None])
    assert getattr(td, name)(totals)["x"].equal(want)
    assert getattr(td, name + "_")(totals)["x"].equal(want)


def test_arithmetic_aligns_by_row_under_a_root_without_batch():
    a = TensorDict(n=TensorDict(x=tensor([[1.0], [2.0]]), batch_size=[2]))
    b = TensorDict(n=TensorDict(x=tensor([1.0, 2.0]), batch_size=[2]))
    assert (a["n"] - b["n"])["x"].tolist() == [[0.0], [0.0]]
    assert (a - b)["n", "x"].tolist() == [[0.0], [0.0]]


@pytest.mark.parametrize("width", [1, 2])
def test_where_aligns_by_row(width):
    td = TensorDict(x=ones(2, width), batch_size=[2])
    other = TensorDict(x=tensor([5.0, 6.0]), batch_size=[2])
    assert td.where(tensor([True, False]), other)["x"].tolist() == [[1.0] * width, [6.0] * width]


@pytest.mark.parametrize("size", [[4], [4, 4]])
def test_list_of_scalar_tensors_picks_rows(size):
    x = torch.arange(16).view(4, 4)
    picked = TensorDict(x=x, batch_size=size)[list(tensor([3, 1]))]
    assert picked["x"].tolist() == x[[3, 1]].tolist()


def test_list_of_scalar_tensors_writes_rows():
    td = TensorDict(x=ones(3, 3), batch_size=[3, 3])
    td[list(tensor([2, 0]))] = 0
    assert td["x"].sum(1).tolist() == [0, 3, 0]


def test_nested_list_indexes_the_first_dimension():
    x = torch.arange(6).view(2, 3)
    picked = TensorDict(x=x, batch_size=[2, 3])[[[0, 1], [1, 0]]]
    assert picked["x"].tolist() == x[tensor([[0, 1], [1, 0]])].tolist()


def test_in_place_on_a_slice_of_jagged_rows_with_holes_leaves_other_rows():
    td = TensorDict(j=with_holes(), batch_size=[3])
    td[:1].mul_(5)
    assert rows(td["j"]) == [[5], [1, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    "write",
    [
        lambda part: part.mul_(5),
        lambda part: part.add_(part.clone()),
        lambda part: part.update_(part * 5),
        lambda part: part.set_("j", part["j"] * 5),
        lambda part: part.fill_("j", 5),
        lambda part: part.__setitem__(0, 5),
    ],
)
@pytest.mark.parametrize(
    ("layout", "cut"),
    [
        (torch.jagged, lambda td: td[::2]),
        (torch.strided, lambda td: td[:2]),
        (torch.strided, lambda td: td.split(2)[0]),
    ],
)
def test_a_slice_that_had_to_copy_nested_rows_refuses_a_write(layout, cut, write):
    nested = torch.nested.nested_tensor([ones(n) for n in (1, 2, 3)], layout=layout)
    td = TensorDict(d=ones(3), j=nested, batch_size=[3])
    with pytest.raises(RuntimeError, match="no view of these rows"):
        write(cut(td))
    assert td["d"].tolist() == [1, 1, 1]
    for copy in (cut(td).clone(), pickle.loads(pickle.dumps(cut(td))), deepcopy(cut(td))):
        assert rows(copy.mul_(5)["j"])[0] == [5]


def test_slices_with_holes_and_equal_lengths_are_combined_row_by_row():
    starts, lengths = tensor([0, 2, 4]), tensor([1, 1])
    leaf = torch.nested.nested_tensor_from_jagged(torch.arange(1.0, 5), starts, lengths)
    td = TensorDict(j=leaf, batch_size=[2])
    assert rows((td[:1] + td[1:])["j"]) == [[4]]
    td[:1].add_(td[1:])
    assert rows(td["j"]) == [[4], [3]]


def test_sum_keepdim_leaves_out_holes():
    td = TensorDict(j=with_holes(), batch_size=[3])
    assert td.sum()["j"].item() == 6
    assert td.sum(keepdim=True)["j"].item() == 6


def test_param_count_leaves_out_holes():
    assert TensorDict(j=with_holes(), batch_size=[3]).param_count() == 6


def test_per_row_value_into_jagged_rows():
    td = TensorDict(j=jagged(2, 2), d=ones(2, 2), batch_size=[2])
    td[:] = TensorDict(j=tensor([7.0, 8.0]), d=tensor([7.0, 8.0]), batch_size=[2])
    assert rows(td["j"]) == td["d"].tolist() == [[7, 7], [8, 8]]


@pytest.mark.parametrize(
    ("x", "derive"),
    [
        (lambda: ones(2, 2, 3).transpose(1, 2)[:, :2, 0], lambda td: td.contiguous()),
        (lambda: ones(2, 2).t(), lambda td: td.reshape(4).view(2, 2)),
        (lambda: ones(2, 2), lambda td: td.as_tensor()),
        (lambda: ones(2, 2), lambda td: td.view(torch.float32)),
        (lambda: ones(2, 2), lambda td: td.to_padded_tensor()),
    ],
    ids=["contiguous", "reshape", "as_tensor", "view_dtype", "to_padded_tensor"],
)
def test_source_sees_a_whole_row_or_none(x, derive):
    names = NonTensorStack.from_list([["a", "b"], ["c", "d"]])
    td = TensorDict(x=x(), s=names, batch_size=[2, 2])
    derive(td)[0, 0] = TensorDict(x=tensor(5.0), s="z")
    assert (td["x"][0, 0].item(), td[0, 0]["s"]) in [(1, "a"), (5, "z")]


def test_gradient_of_a_row_written_twice():
    td = TensorDict(x=torch.zeros(3), batch_size=[3])
    value = ones(2, requires_grad=True)
    td[tensor([0, 0])] = TensorDict(x=value, batch_size=[2])
    td["x"].sum().backward()
    assert value.grad.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_gradient_at_a_tie(name):
    a, b = ones(1, requires_grad=True), ones(1, requires_grad=True)
    getattr(TensorDict(x=a), name)(TensorDict(x=b))["x"].sum().backward()
    assert (a.grad.item(), b.grad.item()) == (0.5, 0.5)


def test_update_in_place_with_a_number():
    td = TensorDict(x=ones(2, 3), batch_size=[2])
    assert td.update_({"x": 0.0})["x"].tolist() == [[0] * 3] * 2


def test_expand_to_no_batch():
    td = TensorDict(x=tensor(1.0))
    assert td.expand(torch.Size([]))["x"].item() == 1


def test_split_by_an_array():
    pieces = TensorDict(x=ones(3), batch_size=[3]).split(np.array([1, 2]))
    assert [len(piece) for piece in pieces] == [1, 2]


@pytest.mark.parametrize("how", ["new_tensor", "rows", "product"])
def test_python_floats_are_not_rounded(how):
    td = TensorDict(x=ones(2, dtype=torch.float64), batch_size=[2])
    if how == "rows":
        td[:] = [0.1, 0.2]
    else:
        td = td.new_tensor([0.1, 0.2]) if how == "new_tensor" else td * [0.1, 0.2]
    assert td["x"].tolist() == [0.1, 0.2]


def test_refused_clamp_changes_nothing():
    td = TensorDict(a=tensor([torch.inf], dtype=torch.float64), b=ones(1))
    with pytest.raises(RuntimeError):
        td.clamp_max_(1e300)
    assert td["a"].item() == torch.inf


def test_refused_split_keys_loses_nothing():
    td = TensorDict(x=ones(2), n=TensorDict(y=ones(2), empty=TensorDict()))
    td["n"].lock_()
    with pytest.raises(RuntimeError, match="locked"):
        td.split_keys(["x"], inplace=True)
    assert "x" in td


def test_refused_detach_changes_nothing():
    graph = ones(2, 2, requires_grad=True) * 2
    td = TensorDict(a=graph * 1, b=graph[0])
    with pytest.raises(RuntimeError, match="detach"):
        td.detach_()
    assert td["a"].requires_grad


@pytest.mark.parametrize(
    "index",
    [tensor([2, 0]), tensor([-1, 1]), tensor([[0], [2]]), tensor([True, False, True]), 1, slice(2)],
    ids=str,
)
@pytest.mark.parametrize(
    "value", [7, 0.5, tensor(7.0), tensor([7, 8]), tensor([7.0, 8.0])], ids=str
)
def test_set_at_writes_what_torch_would(index, value):
    td, expected = TensorDict(x=torch.zeros(3, 2), batch_size=[3]), torch.zeros(3, 2)
    expected[index] = torch.as_tensor(value).float()
    assert td.set_at_("x", value, index)["x"].equal(expected)


@pytest.mark.parametrize("index", [tensor([0, 3]), tensor([0, -4]), tensor([True, False])], ids=str)
def test_set_at_with_a_bad_index_writes_no_row(index):
    td = TensorDict(x=torch.zeros(3), batch_size=[3])
    with pytest.raises(IndexError):
        td.set_at_("x", ones(2), index)
    assert not td["x"].any()


def test_set_at_reads_its_index_and_its_value_as_they_were():
    td = TensorDict(x=tensor([1, 2, 0]), batch_size=[3])
    assert td.set_at_("x", tensor([0, 1, 2]), td["x"])["x"].tolist() == [2, 0, 1]
    assert td.set_at_("x", td["x"], tensor([1, 2, 0]))["x"].tolist() == [1, 2, 0]


@pytest.mark.parametrize("number", [0.1, 3, 2**24 + 1, 1e30, float("nan")])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x > n,
        lambda x, n: x == n,
        lambda x, n: n - x,
        lambda x, n: x * n,
        lambda x, n: x / n,
        lambda x, n: x.where(tensor([True, False, False]), n),
    ],
)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_number_meets_each_dtype_as_it_does_in_torch(fn, number, needs_grad):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.int64]
    leaves = {
        str(dtype): tensor([0.1, 3, 2**24], dtype=torch.float64).to(dtype) for dtype in dtypes
    }
    leaves["torch.float32"].requires_grad_(needs_grad)
    result = fn(TensorDict(leaves, [3]), number)
    for key, leaf in leaves.items():
        torch.testing.assert_close(result[key], fn(leaf, number), rtol=0, atol=0, equal_nan=True)


MIXED = {
    "mul": lambda td, other, number: td * other,
    "number": lambda td, other, number: td * number,
    "compare": lambda td, other, number: td == other * 228,
    "addcmul": lambda td, other, number: td.addcmul(other, number),
    "where": lambda td, other, number: td.where(tensor([True, False]), other),
    "where a number": lambda td, other, number: td.where(tensor([True, False]), number),
}


@pytest.mark.parametrize("fn", MIXED.values(), ids=MIXED)
@pytest.mark.parametrize(("narrow", "wide"), [("uint8", "int64"), ("bfloat16", "float32")])
@pytest.mark.parametrize("nested", [False, True])
def test_a_lazy_stack_gives_the_dtypes_of_a_dense_one(fn, narrow, wide, nested):
    narrow, wide = getattr(torch, narrow), getattr(torch, wide)
    leaves = {"one": torch.full((2,), 200, dtype=narrow), "row": torch.full((2, 3), 200).to(narrow)}
    dense = TensorDict(n=leaves, batch_size=[2])
    other = TensorDict(n=dict.fromkeys(leaves, tensor([2, 3], dtype=wide)), batch_size=[2])
    lazy = lazy_stack(list(dense))
    if nested:
        lazy = TensorDict(n=lazy["n"], batch_size=[2])
    want, got = (fn(td, other, tensor(3, dtype=wide)) for td in (dense, lazy))
    for key in leaves:
        torch.testing.assert_close(got["n", key], want["n", key], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("target", "source", "want"),
    [(slice(1, None), slice(-1), [5, 5, 7]), ([0, 1], [1, 0], [5, 5, 7])],
)
def test_members_of_a_stack_are_moved_within_it_with_the_keys_they_had(target, source, want):
    stack = lazy_stack([TensorDict(x=0, e=5), TensorDict(x=1), TensorDict(x=2, e=7)])
    x = stack["x"]
    x[target] = x[source].clone()
    stack[target] = stack[source]
    assert stack["x"].equal(x)
    assert stack["e"].tolist() == want


@pytest.mark.parametrize("operand", ["tree", "itself", "scalar", "own element"])
@pytest.mark.parametrize("alias", [lambda w: w, torch.detach, lambda w: w[:]])
def test_a_tied_leaf_changes_once_by_the_operand_as_it_was(alias, operand):
    w = tensor([2.0, 3.0])
    td = TensorDict(a=w, b=tensor([4.0, 5.0]), c=alias(w))
    other = {"tree": td.clone(), "itself": td, "scalar": tensor(2.0), "own element": w[0]}[operand]
    want = td * other
    assert (td.mul_(other) == want).all()


def test_a_bad_operand_of_a_tied_leaf_is_named():
    w = ones(2)
    td = TensorDict(a=w, b=w, c=ones(2))
    with pytest.raises(RuntimeError, match="must match") as caught:
        td.add_(TensorDict(a=ones(3), b=ones(2), c=ones(2)))
    assert "'a'" in "".join(caught.value.__notes__) + str(caught.value)
    assert (td == 1).all()


@pytest.mark.parametrize("seed", range(4))
def test_views_that_interleave_change_once_by_operands_as_they_were(seed):
    rng = random.Random(seed)
    for _ in range(300):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        strides = [rng.choice([1, 2, 3, 4, 6, 8, 12]) for _ in shape]
        buffer, numbers = torch.arange(128.0), torch.arange(128)
        offsets = [rng.randrange(14) for _ in range(4)]
        a, b, c, d = [buffer.as_strided(shape, strides, at) for at in offsets]
        places = [numbers.as_strided(shape, strides, at).flatten() for at in offsets]
        if len(places[0].unique()) < len(places[0]):
            continue
        shifted, copied = buffer.clone(), buffer.clone()
        shifted[torch.cat(places[:2])] += 1000
        copied[places[0]], copied[places[1]] = places[2].float(), places[3].float()
        TensorDict(x=a, y=b).add_(1000)
        assert buffer.equal(shifted)
        if torch.isin(*places[:2]).any():
            continue  # Two values for one place.
        buffer.copy_(numbers)
        TensorDict(x=a, y=b).update_(TensorDict(x=c, y=d))
        assert buffer.equal(copied)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inside", [False, True])
def test_a_block_takes_a_scalar_tensor_as_its_leaves_do(dtype, inside):
    td = TensorDict(a=tensor(1.3), b=tensor([0.7, 2.1])).to(dtype)
    block = td.consolidate()
    for one in (td, block):
        one.add_(one["a"] if inside else tensor(0.123))
    assert (td == block).all()


@pytest.mark.parametrize("index", [[3, -1, 3], tensor([3, -1, 3]), [True] + [False] * 7])
@pytest.mark.parametrize("value", [7, tensor([1.0, 2.0])])
def test_a_few_rows_of_one_entry_of_a_lazy_stack(index, value):
    dense = TensorDict(n={"x": torch.arange(16.0).view(8, 2)}, batch_size=[8])
    lazy = lazy_stack(list(dense.clone())).lock_()
    assert lazy.get_at(("n", "x"), index).equal(dense["n", "x"][index])
    assert (lazy.set_at_(("n", "x"), value, index) == dense.set_at_(("n", "x"), value, index)).all()
    with pytest.raises(IndexError):
        lazy.set_at_(("n", "x"), 0, [0, 8])
    assert (lazy == dense).all()
