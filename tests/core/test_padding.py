"""Padding a batch, padding samples into a batch, and the way back."""

import collections
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.containers import assert_holds, contents, grid, sample
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    collate,
    lazy_stack,
    pad,
    pad_sequence,
    unpad_sequence,
)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LAYOUTS = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)


class Text(TensorClass):
    ids: torch.Tensor
    valid: TensorDict | None = None


def by_hand(td, widths, value):
    def padded(leaf):
        pairs = [widths[at : at + 2] for at in range(0, len(widths), 2)]
        last_first = [0, 0] * (leaf.ndim - len(pairs)) + [n for p in pairs[::-1] for n in p]
        return torch.nn.functional.pad(leaf, last_first, value=value)

    return {key: padded(leaf) for key, leaf in contents(td).items()}


def rows_of(leaf):
    return [row.tolist() for row in leaf.unbind(0)]


def sentence(n):
    return TensorDict({"ids": torch.arange(n) + 1, "n": {"v": grid(n + 1, 2)}, "text": f"t{n}"})


def episode(n):
    entries = {"r": grid(n, start=1), "n": {"id": NonTensorStack(*"abcdef"[:n])}, "task": "walk"}
    return TensorDict(entries, [n], names=["time"])


@pytest.mark.parametrize("widths", [[], [1, 2], [0, 0, 2, 0], [1, -1, -1, 2]], ids=str)
def test_pad_is_torchs_on_each_leaf(make, widths):
    result = pad(make(sample(2, 3)), widths, 7)
    assert_holds(result, by_hand(sample(2, 3), widths, 7))
    assert result.get(("n", "d")).batch_size == (*result.get("x").shape, 2)


def test_pad_in_place(make_in_memory):
    td = make_in_memory(sample(2, 3, names=["env", "time"]))
    if make_in_memory.kind == "view":
        with pytest.raises(RuntimeError, match="inplace=False"):
            td.pad([0, 1], inplace=True)
        return
    assert td.pad([1, 0, 0, 2], 7, inplace=True) is td
    assert (td.batch_size, td.names) == ((3, 5), ["env", "time"])
    assert_holds(td, by_hand(sample(2, 3), [1, 0, 0, 2], 7))


def test_a_level_held_twice_grows_once():
    inner = TensorDict({"x": grid(2)}, [2])
    td = TensorDict({"a": inner, "b": inner}, [2]).pad([0, 1], inplace=True)
    assert td["b", "x"].shape == (3,)


def test_a_refused_pad_in_place_changes_nothing():
    td = TensorDict({"a": grid(2), "n": {"small": torch.zeros(2, dtype=torch.int8)}}, [2])
    with pytest.raises(RuntimeError) as caught:
        td.pad([0, 1], 1000, inplace=True)
    assert "('n', 'small')" in caught.value.__notes__[-1]
    td["n"].lock_()
    with pytest.raises(RuntimeError, match="locked"):
        td.pad([0, 1], inplace=True)
    assert td["a"].shape == (2,)


@pytest.mark.parametrize("widths", [[1], [0, 0, 0, 0], [-2, -1]], ids=str)
def test_bad_widths(widths):
    with pytest.raises(RuntimeError, match="pad_size"):
        sample(2).pad(widths)


def test_new_rows_hold_no_object():
    td = episode(2).set("table", UnbatchedTensor(grid(5)))
    for source in (td, td.to_lazystack(0)):
        result = source.pad([1, 1], 9)
        assert (result["n", "id"], result.names) == ([None, "a", "b", None], ["time"])
        assert result["task"] == [None, "walk", "walk", None]
        assert result["table"].tolist() == grid(5).tolist()
    assert td.pad([0, 0])["task"] == "walk"
    assert td.get(("n", "id")).pad([0, 1]).numpy() == ["a", "b", None]


def test_a_large_integer_is_not_rounded():
    large = 2**62 + 1
    assert sentence(1).unsqueeze(0).exclude("n").pad([0, 1], large)["ids"][1] == large
    assert (
        pad_sequence([sentence(1), sentence(2)], padding_value={"ids": large})["ids"][0, 1] == large
    )


def test_an_uneven_stack_gains_members():
    result = lazy_stack([sentence(1), sentence(2)]).pad([1, 1], 9)
    assert [row.tolist() for row in result.get("ids", as_list=True)] == [[9], [1], [1, 2], [9, 9]]


@LAYOUTS
def test_a_nested_tensor_gains_empty_rows(layout):
    td = TensorDict({"j": torch.nested.as_nested_tensor([grid(1), grid(2)], layout=layout)}, [2])
    assert rows_of(td.pad([1, 2])["j"]) == [[], [0], [0, 1], [], []]
    assert rows_of(td.pad([-1, 1], inplace=True)["j"]) == [[0, 1], []]


@LAYOUTS
def test_to_padded_tensor(layout):
    rows = [grid(n, 2, start=1).requires_grad_() for n in (1, 3, 2)]
    nested = torch.nested.as_nested_tensor(rows, layout=layout)
    td = TensorDict({"n": {"j": nested}, "x": grid(3), "task": "walk"}, [3], names=["row"])
    result = td.to_padded_tensor(-1)
    wanted = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    assert torch.equal(result["n", "j"], wanted)
    assert (result["x"] is td["x"], result["task"], result.names) == (False, "walk", ["row"])
    assert td.exclude("task").to_padded_tensor()["x"] is td["x"]
    assert td[[0, 2]].to_padded_tensor()["n", "j"].shape == (2, 2, 2)
    result["n", "j"].sum().backward()
    assert (rows[0].grad == 1).all()
    with pytest.raises(RuntimeError, match="mask_key"):
        td.to_padded_tensor(mask_key="valid")


def test_to_padded_tensor_with_a_ragged_last_dimension():
    nested = torch.nested.as_nested_tensor([grid(1, 2), grid(3, 2)], layout=torch.jagged)
    padded = TensorDict({"j": nested.transpose(1, 2)}, [2]).to_padded_tensor()["j"]
    assert padded.tolist() == [[[0, 0, 0], [1, 0, 0]], [[0, 2, 4], [1, 3, 5]]]


def test_a_ragged_batch_becomes_rectangular():
    stack = lazy_stack([episode(2), episode(1)])
    result = stack.to_padded_tensor(mask_key=("n", "valid"))
    assert result.batch_size == result["n"].batch_size == (2, 2)
    assert result["r"].tolist() == [[1, 2], [1, 0]]
    assert result["n", "valid"].tolist() == [[True, True], [True, False]]
    assert result["n", "id"] == [["a", "b"], ["a", None]]
    for layout in (torch.strided, torch.jagged):
        nested = stack.select("r").densify(layout=layout).to_padded_tensor(mask_key="valid")
        assert nested["valid"].tolist() == result["n", "valid"].tolist()


def test_pad_sequence_takes_any_container(make):
    result = pad_sequence([make(sample(1)), make(sample(3))], padding_value=-1)
    assert_holds(result[0], by_hand(sample(1), [0, 2], -1))
    assert_holds(result[1], sample(3))


@given(
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=3),
    pad_dim=st.integers(-3, 2),
    batch_dims=st.integers(0, 3),
    side=st.sampled_from(["left", "right"]),
)
def test_unpadding_undoes_padding(lengths, pad_dim, batch_dims, side):
    samples = []
    for length in lengths:
        shape = [2, 2, 2]
        shape[pad_dim] = length
        leaves = {"a": grid(*shape, start=1), "n": {"b": grid(*shape, start=50)}}
        samples.append(TensorDict(leaves, shape[:batch_dims]))
    padded = pad_sequence(samples, pad_dim, return_mask=True, padding_side=side)
    assert padded["a"].count_nonzero() == 4 * sum(lengths)
    assert padded["a"].is_contiguous()
    for got, wanted in zip(unpad_sequence(padded, pad_dim=pad_dim), samples, strict=True):
        assert_holds(got, wanted)


def test_objects_follow_a_padded_batch_dimension():
    samples = [
        episode(1).set("u", UnbatchedTensor(grid(5))),
        episode(2).set("u", UnbatchedTensor(grid(5))),
    ]
    padded = pad_sequence(samples, return_mask=True, padding_side="left")
    assert (padded.batch_size, padded.names) == ((2, 2), [None, "time"])
    assert padded["n", "id"] == [[None, "a"], ["a", "b"]]
    for got, wanted in zip(unpad_sequence(padded), samples, strict=True):
        assert_holds(got, wanted)


def test_each_tensor_has_its_own_length_value_and_mask():
    out = TensorDict(batch_size=[2])
    result = pad_sequence([sentence(1), sentence(2)], 0, {"ids": -1}, out, ("info", "valid"))
    assert result is out
    assert (out["ids"].tolist(), out["text"]) == ([[1, -1], [1, 2]], ["t1", "t2"])
    assert out["n", "v"][0, 2].tolist() == [0, 0]
    assert out["info", "valid", "n", "v"].sum(1).tolist() == [2, 3]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [1, 10_000])
def test_small_and_large_samples_are_padded_as_torch_does(side, width):
    rows = [grid(n, width) for n in (2, 0, 3)]
    wanted = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
    samples = [TensorDict({"x": row.T}) for row in rows]
    assert torch.equal(pad_sequence(samples, 1, -1, padding_side=side)["x"], wanted.mT)


def test_gradients_reach_the_samples():
    leaves = [grid(n).requires_grad_() for n in (1, 2)]
    padded = pad_sequence([TensorDict({"x": leaf}) for leaf in leaves], padding_side="left")
    (padded["x"] * grid(2, 2)).sum().backward()
    assert [leaf.grad.tolist() for leaf in leaves] == [[1], [2, 3]]


def test_unpadded_samples_are_views():
    padded = TensorDict({"x": grid(2, 2)}, [2])
    unpad_sequence(padded, torch.tensor([[False, True], [False, False]]))[0]["x"].fill_(9)
    assert padded["x"].tolist() == [[0, 9], [2, 3]]


def with_x(*values):
    return [TensorDict({"x": value}) for value in values]


JAGGED = torch.nested.as_nested_tensor([grid(1)], layout=torch.jagged)
GAP = torch.tensor([[True, False, True]])
PADDED = TensorDict({"x": grid(1, 3)}, [1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pad_sequence([]), RuntimeError, "empty"),
        (lambda: pad_sequence([sentence(1)], padding_side="up"), ValueError, "padding_side"),
        (lambda: pad_sequence([sentence(1)], padding_value={"n": 1}), KeyError, "'n'"),
        (lambda: pad_sequence([sentence(1)], return_mask="ids"), ValueError, "'ids'"),
        (lambda: pad_sequence([sentence(1)], 1), IndexError, "pad_dim"),
        (lambda: pad_sequence([sentence(1), sentence(1).exclude("ids")]), RuntimeError, "'ids'"),
        (lambda: pad_sequence(with_x(grid(1, 1), grid(1, 2))), RuntimeError, "key x"),
        (lambda: pad_sequence(with_x(1, 2)), RuntimeError, "scalars"),
        (lambda: pad_sequence(with_x(grid(1), "text")), RuntimeError, "kinds"),
        (lambda: pad_sequence(with_x(JAGGED)), RuntimeError, "to_padded_tensor"),
        (lambda: pad_sequence([sample(1), sample(2)], -1), ValueError, "batch sizes"),
        (lambda: pad_sequence([Text(ids=grid(1))], return_mask=True), RuntimeError, "tensorclass"),
        (lambda: unpad_sequence(sentence(1)), ValueError, "batch dimension"),
        (lambda: unpad_sequence(PADDED), ValueError, "masks"),
        (lambda: unpad_sequence(PADDED, GAP), ValueError, "contiguous"),
        (lambda: unpad_sequence(PADDED, GAP[:, :2]), ValueError, "shape"),
        (lambda: unpad_sequence(PADDED, GAP, pad_dim=1), IndexError, "pad_dim"),
        (lambda: unpad_sequence(PADDED, PADDED.empty()), KeyError, "'x'"),
        (lambda: collate([sentence(1)], mask_key="m"), ValueError, "pad_keys"),
        (lambda: collate([sentence(1)], pad_keys=["ids"]), TypeError, "pad_keys"),
        (lambda: collate([sentence(1)], nested_keys="ids"), TypeError, "nested_keys"),
        (lambda: collate([sentence(1)], pad_keys={"absent": 0}), KeyError, "absent"),
        (lambda: collate([sentence(1)], pad_keys={"ids": 0}, mask_key="n"), ValueError, "'n'"),
        (lambda: collate([sentence(1)], pad_keys={"a": 0}, nested_keys=["a"]), ValueError, "both"),
        (lambda: collate([episode(1)], pad_keys={"r": 0}), ValueError, "batch dimensions"),
        (lambda: collate([sentence(1), sentence(2)], nested_keys=["ids"]), ValueError, "densely"),
        (lambda: collate([(1,), (1, 2)]), RuntimeError, "equal size"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_collate_goes_through_python_containers():
    pair = collections.namedtuple("Pair", ["td", "rest"])
    batch = collate([pair(sentence(2), ({"label": n}, ["name"])) for n in range(3)])
    assert (type(batch), type(batch.td), batch.td.batch_size) == (pair, TensorDict, (3,))
    assert (batch.rest[0]["label"].tolist(), batch.rest[1]) == ([0, 1, 2], [["name"] * 3])
    assert isinstance(collate([sentence(1), sentence(2)]), LazyStackedTensorDict)
    assert collate(batch.td) is batch.td


def test_collate_pads_and_nests_in_a_data_loader():
    options = {"pad_keys": {"ids": -1}, "nested_keys": [("n", "v")], "mask_key": "valid"}
    samples = [sentence(n).set("label", n) for n in (1, 2)]
    (batch,) = torch.utils.data.DataLoader(
        samples, 2, collate_fn=functools.partial(collate, **options)
    )
    assert (batch["ids"].tolist(), batch["label"].tolist()) == ([[1, -1], [1, 2]], [1, 2])
    assert batch["valid", "ids"].tolist() == [[True, False], [True, True]]
    assert rows_of(batch["n", "v"]) == [grid(2, 2).tolist(), grid(3, 2).tolist()]


def test_collate_keeps_a_tensorclass():
    batch = collate([Text(ids=grid(1)), Text(ids=grid(2))], pad_keys={"ids": 0}, mask_key="valid")
    assert type(batch) is Text
    assert batch.valid["ids"].sum() == 3


def test_the_masks_of_entries_of_one_length_share_no_memory():
    samples = [TensorDict(a=torch.ones(n), b=torch.ones(n)) for n in (1, 2)]
    masks = pad_sequence(samples, return_mask=True)["masks"]
    masks["a"].zero_()
    assert masks["b"].tolist() == [[True, False], [True, True]]
