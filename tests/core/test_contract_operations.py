"""Every container gives, for each operation, what plain torch gives on each leaf."""

import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensordict
from support.containers import IN_MEMORY, KINDS, REMOTE, assert_holds, build, contents, grid, sample
from tensordict import NonTensorStack, TensorDict

PICKS = torch.tensor([[3, 0], [1, 1], [2, 0]])
# Each works alike on a container and on a tensor whose shape is the batch size [3, 4].
MOVES = {
    "reshape": lambda t: t.reshape(2, -1),
    "view": lambda t: t.view(12),
    "flatten": lambda t: t.flatten(),
    "unflatten": lambda t: t.unflatten(-1, (2, -1)),
    "unsqueeze": lambda t: t.unsqueeze(1),
    "squeeze": lambda t: t[:1].unsqueeze(-1).squeeze(),
    "permute": lambda t: t.unsqueeze(0).permute(2, 0, 1),
    "transpose": lambda t: t.transpose(0, -1),
    "swapaxes": lambda t: t.swapaxes(0, 1),
    "movedim": lambda t: t.unsqueeze(0).movedim(0, -1),
    "expand": lambda t: t.unsqueeze(1).expand(2, 3, 2, -1),
    "broadcast_to": lambda t: t.broadcast_to((1, 3, 4)),
    "narrow": lambda t: t.narrow(1, -3, 2),
    "flip": lambda t: t.flip((0, 1)),
    "fliplr": lambda t: t.fliplr(),
    "flipud": lambda t: t.flipud(),
    "roll": lambda t: t.roll(1, 1),
    "roll_flat": lambda t: t.roll(5),
    "rot90": lambda t: t.rot90(),
    "repeat": lambda t: t.repeat(2, 1),
    "tile": lambda t: t.tile((2, 1, 2)),
    "repeat_interleave": lambda t: t.repeat_interleave(2, dim=1),
    "repeat_by_row": lambda t: t.repeat_interleave(torch.tensor([0, 2, 1]), dim=0),
    "repeat_flat": lambda t: t.repeat_interleave(2),
    "gather": lambda t: t.gather(1, PICKS),
    "masked_select": lambda t: t.masked_select(grid(3, 4) % 3 == 0),
    "unbind": lambda t: t.unbind(1)[2],
    "split": lambda t: t.split(3, 1)[1],
    "split_sizes": lambda t: t.split([1, 2])[1],
    "chunk": lambda t: t.chunk(2, -1)[0],
    "tensor_split": lambda t: t.tensor_split(3, 1)[0],
    "tensor_split_at": lambda t: t.tensor_split([1, 3], 1)[1],
    "stack": lambda t: torch.stack([t, t.flip(0)], 1),
    "stack_last": lambda t: torch.stack([t, t], -1),
    "cat": lambda t: torch.cat([t, t[:1]]),
    "cat_last": lambda t: torch.cat([t, t[:, 1:]], -1),
    "where": lambda t: torch.where(grid(3, 4) % 2 == 0, t, t.flip(0)),
    "torch_function": lambda t: torch.transpose(torch.unsqueeze(t, 0), 0, 2),
    "clone": lambda t: t.clone(),
    "contiguous": lambda t: t.transpose(0, 1).contiguous(),
}


def labelled(*size):
    td = sample(*size)
    words = NonTensorStack(*map(str, range(td.numel()))).reshape(size)
    return td.set("word", words)


def assert_rows(result, source, numbers):
    """Check that ``result`` holds the rows of ``source`` that ``numbers`` lists."""
    assert result.batch_size == numbers.shape
    ndim, expected = source.ndim, {}
    for key, leaf in contents(source).items():
        if isinstance(leaf, torch.Tensor):
            expected[key] = leaf.flatten(0, ndim - 1)[numbers]
        else:
            expected[key] = numbers.numpy().astype(str).tolist()
    assert_holds(result, expected)


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_rows_and_their_objects_move_together(make, move):
    source = labelled(3, 4)
    assert_rows(move(make(source)), source, move(torch.arange(12).view(3, 4)))


@st.composite
def steps(draw, size):
    """Draw an operation that suits a tensor or a container of the given size."""
    ndim = len(size)
    place = draw(st.integers(-ndim - 1, ndim))
    options = [
        lambda t: t.unsqueeze(place),
        lambda t: torch.stack([t, t], place),
        lambda t: t[None],
    ]
    if ndim:
        dim, other = draw(st.integers(0, ndim - 1)), draw(st.integers(-ndim, -1))
        rows = draw(st.lists(st.integers(-size[dim], size[dim] - 1), min_size=1, max_size=3))
        lead, start = (slice(None),) * dim, draw(st.integers(0, size[dim] - 1))
        options += [
            lambda t: t[(*lead, rows[0])],
            lambda t: t[(*lead, slice(start, None, 2))],
            lambda t: t[(*lead, rows)],
            lambda t: t[(*lead, torch.arange(size[dim]) >= start)],
            lambda t: t.transpose(dim, other),
            lambda t: t.flip(dim),
            lambda t: t.roll(start, other),
            lambda t: t.reshape(-1),
            lambda t: t.flatten(dim, -1),
            lambda t: t.squeeze(dim),
            lambda t: t.repeat_interleave(2, dim),
            lambda t: t.chunk(2, dim)[-1],
            lambda t: t.unbind(dim)[start],
            lambda t: torch.cat([t, t], other),
        ]
    if ndim > 1:
        options.append(lambda t: t[[0, -1], ..., [-1, 0]])
    return draw(st.sampled_from(options))


@pytest.mark.parametrize("kind", KINDS)
def test_chains_of_operations(kind, tmp_path, request):
    address = request.getfixturevalue("redis_address") if "store" in kind else None
    source = labelled(2, 3)
    start = build(kind, source, tmp_path, address)

    @settings(max_examples=40 if kind in IN_MEMORY else 15)
    @given(st.data())
    def check(data):
        td, numbers = start, torch.arange(6).view(2, 3)
        for _ in range(data.draw(st.integers(1, 4))):
            step = data.draw(steps(numbers.shape))
            td, numbers = step(td), step(numbers)
        assert_rows(td, source, numbers)

    check()


UNARY = [
    "abs",
    "acos",
    "asin",
    "atan",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "frac",
    "lgamma",
    "log",
    "log10",
    "log1p",
    "log2",
    "neg",
    "reciprocal",
    "round",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]


def test_unary_methods(make):
    source = sample(3).apply(lambda leaf: leaf / 300 + 0.01)
    td = make(source)
    for name in [*UNARY, "isfinite", "isnan", "isneginf", "isposinf", "isreal"]:
        expected = {key: getattr(leaf, name)() for key, leaf in contents(source).items()}
        assert_holds(getattr(td, name)(), expected)
    assert td.sqrt_().neg_() is td
    assert_holds(td, {key: -leaf.sqrt() for key, leaf in contents(source).items()})


def per_leaf(operand, key, leaf):
    if isinstance(operand, TensorDict):
        return operand[key]
    if isinstance(operand, torch.Tensor) and operand.ndim:
        return operand.expand(3, 4).reshape(3, 4, *[1] * (leaf.ndim - 2))
    return torch.as_tensor(operand)


def reordered():
    other = sample(3, 4).apply(lambda leaf: leaf % 3 + 1)
    return other.select(("n", "d"), ("n", "y"), "x")


OPERANDS = {
    "number": lambda: 2.0,
    "scalar_tensor": lambda: torch.tensor(2.0),
    "per_row": lambda: grid(3, 4) % 2 + 1,
    "per_column": lambda: grid(4) % 2 + 1,
    "tensordict": reordered,
}


@pytest.mark.parametrize("operand", OPERANDS.values(), ids=OPERANDS)
def test_binary_methods(make, operand):
    source, other = sample(3, 4), operand()
    td = make(source)
    methods = ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max"]
    operators = [
        operator.mod,
        operator.lt,
        operator.le,
        operator.gt,
        operator.ge,
        operator.eq,
        operator.ne,
    ]
    calls = [lambda a, b, name=name: getattr(a, name)(b) for name in methods] + operators
    calls += [
        lambda a, b: a.add(b, alpha=3),
        lambda a, b: a.lerp(b * torch.ones(()), 0.25),
        lambda a, b: a.clamp(b, b + 5),
    ]
    for call in calls:
        expected = {k: call(leaf, per_leaf(other, k, leaf)) for k, leaf in contents(source).items()}
        assert_holds(call(td, other), expected)


@pytest.mark.parametrize("operand", OPERANDS.values(), ids=OPERANDS)
def test_in_place_methods_reach_the_storage(make, operand):
    other = operand()
    td, expected = make(sample(3, 4)), contents(sample(3, 4))
    for name in ["add_", "mul_", "sub_", "div_", "clamp_min_", "clamp_max_", "pow_"]:
        assert getattr(td, name)(other) is td
        for key, leaf in expected.items():
            getattr(leaf, name)(per_leaf(other, key, leaf))
        assert_holds(td, expected)


def test_ternary_methods(make):
    source, other = sample(3, 4), reordered()
    td = make(source)
    assert_holds(td.addcmul(other, other, value=2), source + 2 * other * other)
    assert_holds(td.addcdiv(other, other, value=2), source + 2)
    td.addcmul_(other, other).addcdiv_(other, other, value=3).lerp_(other, 0.5)
    assert_holds(td, (source + other * other + 3 + other) / 2)


def test_reflected_operators(make):
    td, source = make(sample(3) / 100 + 1), sample(3) / 100 + 1
    for call in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow):
        assert_holds(call(2, td), {key: call(2, leaf) for key, leaf in contents(source).items()})


def test_containers_combine_with_each_other(make):
    td = make(sample(3))
    assert_holds(sample(3) + td, sample(3) * 2)
    assert_holds(td * td, sample(3) ** 2)
    assert (td == td).all()


def test_operands_are_matched_by_key(make):
    td = make(sample(3))
    for other in (sample(3).exclude(("n", "y")), sample(3).set(("n", "extra"), grid(3))):
        with pytest.raises(KeyError, match="mismatch"):
            td + other
        with pytest.raises(KeyError, match="mismatch"):
            td.add_(other)
    assert_holds(td, sample(3))


def test_masks(make):
    td, mask = make(labelled(3, 4)), torch.tensor([True, False, True])
    expected = contents(labelled(3, 4))
    for key in contents(sample(3, 4)):
        expected[key][mask] = -1
    assert_holds(td.masked_fill(mask, -1), expected)
    assert_holds(td.where(~mask, -1), expected)
    assert_holds(td.masked_fill_(mask, -1), expected)


def test_filling(make):
    td = make(sample(3))
    td.fill_("x", 4).fill_("n", 2)
    assert [leaf.unique().item() for leaf in contents(td).values()] in ([4, 2, 2], [2, 2, 4])
    assert not td.zero_().any()


def test_apply(make):
    td, source = make(labelled(3)), labelled(3)
    assert_holds(td.apply(torch.add, source), source * 2)
    named = td.named_apply(lambda key, leaf: leaf if key == ("n", "y") else None, nested_keys=True)
    assert set(contents(named)) == {("n", "y"), ("word",)}
    assert td.apply_(torch.neg) is td
    assert_holds(td, -source)


def test_apply_to_another_batch_size(make):
    result = make(sample(3, 4)).apply(lambda leaf: leaf.sum(0), batch_size=[4], names=["t"])
    assert (result.batch_size, result.names) == ((4,), ["t"])
    assert_holds(result, {key: leaf.sum(0) for key, leaf in contents(sample(3, 4)).items()})


def test_casts_and_devices(make):
    td = make(sample(3))
    assert td.dtype is torch.float32
    assert td.is_floating_point()
    assert td.double().dtype is td.to(torch.zeros(1).double()).dtype is torch.float64
    moved = td.to("meta")
    assert (
        moved.device
        == moved.get("n").device
        == moved.get(("n", "y")).device
        == torch.device("meta")
    )
    assert (td.param_count(), td.bytes()) == (30, 120)


def test_copies_share_nothing(make):
    td = make(labelled(3))
    for copy in (td.clone(), td.to_tensordict(), td.repeat(1), torch.cat([td]), td + 0):
        copy[0] = labelled(3)[2]
        assert_holds(td, labelled(3))
    assert type(td.to_tensordict()) is TensorDict


def test_new_containers_keep_the_feature_dimensions(make):
    td = make(sample(3))
    assert_holds(td.new_ones(2, 4), torch.ones_like(sample(2, 4)))
    assert_holds(td.new_full((1,), 5, dtype=torch.int8), torch.full_like(sample(1), 5).int8())
    assert_holds(torch.zeros_like(td), sample(3) * 0)
    assert td.new_empty(5).get(("n", "d")).batch_size == (5, 2)
    assert td.empty().is_empty()
    assert list(td.empty(recurse=True).keys(True)) == [("n", "d"), "n"]


def test_names_follow_shape_operations(make):
    td = make(sample(3, 4, names=["env", "time"]))
    assert td.transpose(0, 1).names == ["time", "env"]
    assert td.unsqueeze(1).names == ["env", None, "time"]
    assert td.unflatten(1, (2, 2)).names == ["env", None, "time"]
    assert td.flatten().names == [None]
    assert td.repeat(2, 2).names == torch.cat([td, td]).names == ["env", "time"]
    assert torch.stack([td, td], 1).names == ["env", None, "time"]
    assert td.unbind(0)[0].get(("n", "d")).names == ["time", None]


def test_gradients_flow(make_in_memory):
    weight = torch.tensor(2.0, requires_grad=True)
    td = make_in_memory(sample(3) * weight)
    loss = torch.stack([td, td.flip(0)])[:, [0, 0]].reshape(-1).mul(3).get("x").sum()
    loss.backward()
    assert weight.grad == 12


def test_results_keep_a_typed_class(make_in_memory):
    td = make_in_memory(sample(3))
    if isinstance(td, (tensordict.TypedTensorDict, tensordict.TensorClass)):
        results = [
            td[0],
            td + 1,
            td.reshape(1, 3),
            torch.stack([td, td]),
            td.unbind(0)[0],
            td.clone(),
        ]
        assert {type(result) for result in results} == {type(td)}
    else:
        assert type(td.clone()) in (type(td), TensorDict)


def test_tensors_that_are_made_anew_at_each_read_take_no_gradient(make):
    td = make(sample(3))
    if make.kind in [*REMOTE, "view"]:
        with pytest.raises(RuntimeError, match="only a copy"):
            td.requires_grad_()
    else:
        assert td.requires_grad_().requires_grad
