"""What a with block undoes, or writes back."""

import pytest
import torch

from support.containers import assert_holds, grid, sample
from support.robot import Boom, is_robot, robot, same, vec
from tensordict import TensorDict

SHAPE_OPS = {
    "view": (lambda td: td.view(6, 4), lambda t: t.reshape(2, 3, 4, 5)),
    "permute": (lambda td: td.permute(2, 0, 1), lambda t: t.permute(1, 2, 0, 3)),
    "transpose": (lambda td: td.transpose(0, 2), lambda t: t.transpose(0, 2)),
    "unsqueeze": (lambda td: td.unsqueeze(1), lambda t: t.squeeze(1)),
    "flatten": (lambda td: td.flatten(1, 2), lambda t: t.unflatten(1, (3, 4))),
    "flatten_negative": (lambda td: td.flatten(-3, -2), lambda t: t.unflatten(0, (2, 3))),
    "unflatten": (lambda td: td.unflatten(2, (2, 2)), lambda t: t.flatten(2, 3)),
    "unflatten_negative": (lambda td: td.unflatten(-1, (2, 2)), lambda t: t.flatten(2, 3)),
}


def cube():
    return TensorDict({"x": grid(2, 3, 4, 5)}, batch_size=[2, 3, 4])


def test_unlock_block_locks_old_and_new_levels_again():
    td = robot(lock=True)
    with td.unlock_():
        assert not td.is_locked and not td["arm"].is_locked
        td["leg", "pos"] = vec()
    assert td.is_locked and td["arm"].is_locked and td["leg"].is_locked


def test_lock_block_unlocks_again():
    td = robot()
    with td.lock_(), pytest.raises(RuntimeError):
        td["new"] = vec()
    assert not td.is_locked and not td["arm"].is_locked


def test_lock_block_on_a_locked_tensordict_has_nothing_to_undo():
    td = robot(lock=True)
    with td.lock_():
        pass
    assert td.is_locked


def test_unlock_block_on_an_unlocked_tensordict_has_nothing_to_undo():
    td = robot()
    with td.unlock_():
        pass
    assert not td.is_locked


def test_lock_blocks_nest():
    td = robot()
    with td.lock_():
        with td.unlock_():
            td["new"] = vec()
        assert td.is_locked
    assert not td.is_locked


@pytest.mark.parametrize("method, locked", [("unlock_", True), ("lock_", False)])
def test_lock_state_is_restored_after_an_exception(method, locked):
    td = robot(lock=locked)
    with pytest.raises(Boom), getattr(td, method)():
        raise Boom
    assert td.is_locked is locked and td["arm"].is_locked is locked


@pytest.mark.parametrize("name", SHAPE_OPS)
def test_shape_block_writes_new_entries_back(name):
    forward, reverse = SHAPE_OPS[name]
    td = cube()
    with forward(td) as out:
        value = grid(*out.batch_size, 5) + 0.5
        out["n", "y"] = value
    assert td.batch_size == td["n"].batch_size == torch.Size([2, 3, 4])
    same(td["n", "y"], reverse(value))
    same(td["x"], grid(2, 3, 4, 5))


@pytest.mark.parametrize("name", SHAPE_OPS)
def test_shape_block_writes_replaced_entries_back(name):
    td = cube()
    with SHAPE_OPS[name][0](td) as out:
        out["x"] = out["x"] + 1
    same(td["x"], grid(2, 3, 4, 5) + 1)


@pytest.mark.parametrize("name", SHAPE_OPS)
def test_shape_block_writes_nothing_after_an_exception(name):
    td = cube()
    with pytest.raises(Boom), SHAPE_OPS[name][0](td) as out:
        out["y"] = out["x"] = out["x"] + 1
        raise Boom
    assert list(td.keys()) == ["x"]
    same(td["x"], grid(2, 3, 4, 5))


def test_shape_blocks_nest():
    td = cube()
    with td.flatten(0, 1) as flat, flat.transpose(0, 1) as swapped:
        swapped["y"] = swapped["x"] * 2
    same(td["y"], grid(2, 3, 4, 5) * 2)


def test_shape_operation_outside_a_block_writes_nothing_back():
    td = cube()
    td.view(24)["y"] = torch.zeros(24)
    assert "y" not in td


def test_reshape_does_not_write_back():
    td = cube()
    with td.reshape(6, 4) as out:
        out["y"] = torch.ones(6, 4)
    assert "y" not in td


def test_to_block_casts_existing_entries_back():
    td = TensorDict({"f": vec(), "n": {"h": vec().half()}}, batch_size=[3])
    with td.to(torch.float64) as out:
        assert out["f"].dtype == out["n", "h"].dtype == torch.float64
        out["f"] = out["f"] + 1
        out["n", "h"] = out["n", "h"] + 2
    same(td["f"], vec(1))
    same(td["n", "h"], vec(2).half())


def test_to_block_writes_new_entries_back():
    td = robot()
    with td.to(torch.float64) as out:
        out["new"] = out["time"] + 1
    assert td["new"].tolist() == [1.0, 2.0, 3.0]


def test_to_block_writes_nothing_after_an_exception():
    td = robot()
    with pytest.raises(Boom), td.to(torch.float64) as out:
        out["new"] = out["time"] = out["time"] + 1
        raise Boom
    is_robot(td)


def test_entries_that_a_block_leaves_alone_keep_identity_and_precision():
    weight, exact = torch.nn.Parameter(grid(2, 3)), torch.full((2, 3), 0.1, dtype=torch.float64)
    td = TensorDict(weight=weight, exact=exact, label="kept", batch_size=[2, 3])
    for operation in (
        lambda: td.transpose(0, 1),
        lambda: td.to(torch.float16),
        lambda: td.unsqueeze(0),
    ):
        with operation():
            pass
        assert td["weight"] is weight
        assert td["exact"] is exact
        assert td["label"] == "kept"


@pytest.mark.parametrize(
    "operation",
    [
        lambda td: td.double(),
        lambda td: td.flip(0),
        lambda td: td.roll(1),
        lambda td: td.rot90(),
        lambda td: td.flatten_keys(),
        lambda td: td.atleast_3d(),
    ],
)
def test_a_change_in_place_to_a_copy_goes_back_under_a_lock(operation):
    td = sample(2, 3, lock=True)
    leaf = td["x"]
    with operation(td) as result:
        result.add_(1)
    assert td["x"] is leaf
    assert_holds(td, sample(2, 3) + 1)


def test_an_operation_that_returns_its_source_has_nothing_to_undo():
    td = robot().lock_()
    with td.view(3):
        pass
    assert td.is_locked
