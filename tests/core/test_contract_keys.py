"""Every container reads and changes its keys in the same way."""

import pytest
import torch

from support.containers import REMOTE, assert_holds, contents, grid, sample
from tensordict import TensorDict

LEAVES = {"x", ("n", "y"), ("n", "d", "z")}


def test_listing(make):
    td = make(sample(3))
    assert set(td.keys()) == td.keys() == {"x", "n"}
    assert set(td.keys(True, True)) == LEAVES
    assert list(td.keys(True, sort=True)) == ["n", ("n", "d"), ("n", "d", "z"), ("n", "y"), "x"]
    assert [key for key, _ in td.items(True)] == list(td.keys(True))
    assert sorted(leaf.ndim for leaf in td.values(True, True)) == [1, 2, 3]
    assert (len(td.keys(True)), td.depth, td.sorted_keys, td.is_empty()) == (
        5,
        2,
        ["n", "x"],
        False,
    )


def test_reading(make):
    td = make(sample(3))
    assert torch.equal(td.get(("n", ("y",))), grid(3, 5, start=100))
    assert ("n", "d", "z") in td
    assert ("x", "below") not in td
    assert td.get(("n", "absent")) is td.get(("x", "below")) is None
    assert td.get_item_shape(("n", "y")) == (3, 5)
    assert issubclass(td.entry_class("x"), torch.Tensor)


def test_writing_and_removing(make_open):
    td = make_open(sample(3))
    td.set(("n", "a", "b"), [1, 2, 3]).set("x", grid(3) + 1)
    assert td.setdefault("x", grid(3)).tolist() == td.get(("n", "a", "b")).tolist() == [1, 2, 3]
    assert td.pop(("n", "a")).get("b").tolist() == [1, 2, 3]
    del td["n", "y"]
    assert set(td.keys(True, True)) == {"x", ("n", "d", "z")}


def test_a_refused_value_leaves_no_level_behind(make_open):
    td = make_open(sample(3))
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        td.set(("a", "b"), grid(4))
    assert "a" not in td


def test_writing_in_place(make):
    td = make(sample(3))
    td.update_(sample(3, start=7))
    assert_holds(td, sample(3, start=7))
    td.set_("x", [0, 1, 2]).update({"n": sample(3)["n"]}, inplace=True)
    assert_holds(td, sample(3))
    with pytest.raises(KeyError, match="absent"):
        td.update_({"x": -grid(3), "n": {"absent": grid(3)}})
    assert_holds(td, sample(3))


@pytest.mark.parametrize("inplace", [False, True])
def test_update_atomic_takes_everything_back(make_open, inplace):
    td = make_open(sample(3))
    changes = {"x": -grid(3), "new": grid(3), "n": {"y": -grid(3, 5), "bad": grid(4)}}
    with pytest.raises(RuntimeError, match="bad"):
        td.update_atomic(changes, inplace=inplace)
    assert_holds(td, sample(3))
    del changes["n"]["bad"]
    assert td.update_atomic(changes, inplace=inplace).get("x").tolist() == [0, -1, -2]


def test_subsets(make):
    td = make(sample(3))
    assert set(contents(td.select(("n", "d"), "x"))) == {("x",), ("n", "d", "z")}
    assert set(contents(td.exclude(("n", "d"), ("n", "absent")))) == {("x",), ("n", "y")}
    assert not td.select("n").get("n").is_locked
    assert_holds(td, sample(3))


def test_subsets_in_place(make_open):
    td = make_open(sample(3))
    with pytest.raises(KeyError):
        td.select("x", ("n", "absent"), inplace=True)
    assert set(td.exclude(("n", "d"), inplace=True).keys(True, True)) == {"x", ("n", "y")}
    assert set(td.select(("n", "y"), inplace=True).keys(True, True)) == {("n", "y")}
    assert td.clear().is_empty()


def test_renaming_in_place(make_open):
    td = make_open(sample(3))
    td.rename_key_(("n", "y"), "y").rename_key_("x", ("x", "inner"))
    assert set(td.keys(True, True)) == {"y", ("x", "inner"), ("n", "d", "z")}
    assert td.get(("x", "inner")).tolist() == [0, 1, 2]


def test_renaming_in_a_copy(make):
    td, mapping = make(sample(3)), {"x": ("n", "y"), ("n", "y"): "x"}
    if make.kind in REMOTE:
        with pytest.raises(NotImplementedError):
            td.rename_keys(mapping)
    else:
        assert td.rename_keys(mapping).get("x").shape == (3, 5)


def test_flattening(make):
    flat = make(sample(3)).flatten_keys("/")
    assert set(flat.keys()) == {"x", "n/y", "n/d/z"}
    assert_holds(flat.unflatten_keys("/"), contents(sample(3)))


def test_locking(make):
    if make.kind == "view":
        pytest.skip("a view has the lock of its parent")
    td = make(sample(3)).lock_()
    assert td.get(("n", "d")).is_locked
    for change in (
        lambda: td.set(("n", "new"), grid(3)),
        lambda: td.del_("x"),
        td.get("n").unlock_,
    ):
        with pytest.raises(RuntimeError, match="lock"):
            change()
    with pytest.raises(RuntimeError, match="lock"):
        td[0] = TensorDict({("n", "new"): 1})
    td.add_(1)
    with td.unlock_():
        td.set(("n", "new"), grid(3))
    assert td.is_locked
    assert td.get("x").tolist() == [1, 2, 3]


def test_a_block_writes_back_through_a_shape_operation(make_open):
    td = make_open(sample(3, 4))
    with td.transpose(0, 1) as swapped:
        swapped.set(("n", "new"), grid(4, 3))
    assert torch.equal(td.get(("n", "new")), grid(4, 3).t())
