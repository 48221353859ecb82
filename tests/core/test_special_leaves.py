"""Nested and unbatched tensors as leaves."""

import copy

import pytest
import torch

from support.containers import grid
from tensordict import (
    TensorDict,
    UnbatchedTensor,
)

ROWS = [grid(n, 2, start=10 * n) for n in (3, 1, 4, 2)]


def nested(layout=torch.jagged):
    leaf = torch.nested.nested_tensor(ROWS, layout=layout)
    return TensorDict(t=leaf, number=torch.arange(4), batch_size=[4])


def assert_aligned(td):
    assert [row.tolist() for row in td["t"].unbind()] == [ROWS[n].tolist() for n in td["number"]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize(
    "operation",
    [
        lambda td: td[1:3],
        lambda td: td[::2],
        lambda td: td[[3, -4, 3]],
        lambda td: td[td["number"] != 1],
        lambda td: td.chunk(3)[1],
        lambda td: torch.cat([td[2:], td[:1]]),
        lambda td: td.repeat(2),
        lambda td: td.repeat_interleave(2, 0),
        lambda td: td.flip(0),
        lambda td: td.roll(1, 0),
        lambda td: td.gather(0, torch.tensor([2, 2])),
        lambda td: td.clone() * 1,
    ],
)
def test_ragged_rows_follow_the_batch(layout, operation):
    assert_aligned(operation(nested(layout)))


def test_one_ragged_row_is_a_plain_tensor():
    assert torch.equal(nested()[-2]["t"], ROWS[2])
    assert torch.equal(nested().unbind(0)[1]["t"], ROWS[1])


def test_jagged_rows_with_holes_or_another_ragged_dimension():
    holes = torch.nested.narrow(
        grid(2, 4), 1, torch.tensor([1, 0]), torch.tensor([2, 1]), layout=torch.jagged
    )
    td = TensorDict(holes=holes, last=nested()[:2]["t"].transpose(1, 2), batch_size=[2])
    joined = torch.cat([td[1:], td[[0]]])
    assert [row.tolist() for row in joined["holes"].unbind()] == [[4], [1, 2]]
    assert [row.shape for row in joined["last"].unbind()] == [(2, 1), (2, 3)]


def test_jagged_operands_with_equal_offsets_combine():
    assert_aligned(nested() + nested() - nested())
    assert (nested().select("t") * torch.tensor([0.0, 1, 0, 0]))["t"].values().sum() == ROWS[
        1
    ].sum()


def test_ragged_rows_are_written_only_at_their_own_length():
    td = nested()
    td[[1]] = -nested()[[1]]
    td[2] = {"t": torch.zeros(4, 2)}
    assert (td["t"][1].sum(), td["t"][2].sum()) == (-21, 0)
    with pytest.raises(RuntimeError, match="keep their lengths"):
        td[0] = nested()[1]
    assert td["number"][0] == 0
    assert_aligned(td.update_(nested()))


def test_a_nested_tensor_has_one_batch_dimension():
    with pytest.raises(RuntimeError, match="one batch dimension"):
        nested().reshape(2, 2)


def with_table():
    return TensorDict(table=UnbatchedTensor(grid(7)), x=grid(2, 3), batch_size=[2, 3])


@pytest.mark.parametrize(
    "operation",
    [
        lambda td: td[0],
        lambda td: td[[1, 1]],
        lambda td: td.reshape(6),
        lambda td: td.unbind(1)[0],
        lambda td: torch.stack([td, td.clone()]),
        lambda td: torch.cat([td, td]),
        lambda td: td.to_lazystack()[:1].contiguous(),
        lambda td: td.apply(lambda leaf: leaf[0], batch_size=[3]),
        lambda td: (td + 1).sub_(1),
        lambda td: td.auto_batch_size_(1),
        lambda td: copy.deepcopy(td),
    ],
)
def test_an_unbatched_tensor_is_passed_along(operation):
    result = operation(with_table())
    assert isinstance(result["table"], UnbatchedTensor)
    assert result["table"].batch_size == result.batch_size
    assert result["table"].tolist() == grid(7).tolist()


def test_an_unbatched_tensor_is_written_whole():
    td = with_table()
    td[0] = 5
    assert td["table"][1] == 1
    td[0] = td[1] + 1
    assert td["table"][1] == 2


def test_what_has_no_meaning_for_an_unbatched_tensor_is_refused():
    td = with_table()
    with pytest.raises(RuntimeError, match="differ"):
        torch.stack([td, td + 1])
    with pytest.raises(RuntimeError, match="no rows"):
        td * grid(2, 3)


def test_combined_with_rows_it_gives_an_ordinary_tensor():
    assert type(grid(2, 7) * with_table()["table"]) is torch.Tensor


def test_an_unbatched_tensor_has_gradients():
    td = with_table().requires_grad_()
    td["table"].sum().backward()
    assert td.grad["table"].tolist() == [1] * 7


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_where_chooses_the_rows_of_a_nested_tensor(layout):
    def build(*rows):
        leaf = torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=layout)
        return TensorDict(ids=leaf, batch_size=[len(rows)])

    def chosen(other):
        return [row.tolist() for row in td.where(mask, other)["ids"].unbind()]

    td, mask = build([1, 2], [3], [4, 5, 6]), torch.tensor([True, False, True])
    assert chosen(build([7], [8, 9], [7])) == [[1, 2], [8, 9], [4, 5, 6]]
    assert chosen(0) == [[1, 2], [0], [4, 5, 6]]
    assert chosen(torch.tensor([[7], [8], [9]])) == [[1, 2], [8], [4, 5, 6]]


def test_masked_rows_of_a_jagged_leaf_are_filled_in_place():
    leaf = torch.nested.nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged)
    TensorDict(ids=leaf, batch_size=[2]).masked_fill_(torch.tensor([True, False]), 0)
    assert leaf.values().tolist() == [0, 0, 1]
