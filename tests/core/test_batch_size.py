"""The batch size, its names, and arguments that do not fit them."""

import pytest
import torch

import tensordict
from support.containers import assert_holds, grid, sample
from tensordict import TensorDict
from tensordict_core import IndexView


def test_assigning_reaches_the_levels_that_are_too_short():
    td = TensorDict({"n": {"a": grid(2, 3)}, "s": "text"}, [2], names=["env"])
    td.batch_size = [2, 3]
    assert td["n"].batch_size == td.get("s").batch_size == (2, 3)
    assert td.names == ["env", None]
    td.shape = 2
    assert (td.size(), td.size(-1), td.ndim, td.dim(), td.batch_dims, td["n"].numel()) == (
        (2,),
        2,
        1,
        1,
        1,
        6,
    )


def test_a_refused_batch_size_changes_nothing():
    td = TensorDict({"ok": {"a": grid(2, 3)}, "bad": {"b": grid(2)}}, [2])
    with pytest.raises(RuntimeError, match="incompatible"):
        td.batch_size = [2, 3]
    assert td.batch_size == td["ok"].batch_size == (2,)


def test_auto_batch_size():
    def build():
        return TensorDict({"a": grid(2, 3, 1), "n": {"b": grid(2, 3, 4)}, "empty": {}, "s": "text"})

    td = build().auto_batch_size_()
    assert (td.batch_size, td["n"].batch_size, td["empty"].batch_size) == (
        (2, 3),
        (2, 3, 4),
        (2, 3),
    )
    assert build().auto_batch_size_(1)["n"].batch_size == (2,)
    assert td.auto_batch_size_(1, keep_compliant_size=True)["n"].batch_size == (2, 3, 4)


def test_a_child_is_fitted_in_a_copy():
    child = TensorDict(a=grid(2))
    td = TensorDict({"n": child}, [2], device="cpu", names=["env"])
    assert (td["n"].batch_size, td["n"].names, td["n"].device) == (
        (2,),
        ["env"],
        torch.device("cpu"),
    )
    assert (child.batch_size, child.names, child.device) == ((), [], None)
    assert TensorDict({"m": {"n": td["n"]}}, [2]).names == ["env"]


def test_names():
    td = sample(2, 3).refine_names(..., "time")
    assert td["n", "d"].names == [None, "time", None]
    assert td.rename(time="step").names == [None, "step"]
    assert td.rename_("env", ...).names == ["env", "time"]
    with pytest.raises(RuntimeError, match="cannot coerce"):
        td.refine_names("other", "time")
    for names, by_keyword in (
        (("a", "a"), {}),
        (("a",), {}),
        ((), {"absent": "a"}),
        (("a", "b"), {"env": "c"}),
    ):
        with pytest.raises(ValueError):
            td.rename(*names, **by_keyword)
    assert td.rename_(None)["n"].names == [None, None]


@pytest.mark.parametrize(
    "operation",
    [
        lambda td: td.reshape(4),
        lambda td: td.reshape(-1, -1),
        lambda td: td.transpose(0, 1).view(6),
        lambda td: td.unsqueeze(3),
        lambda td: td.transpose(0, 2),
        lambda td: td.permute(0, 0),
        lambda td: td.movedim((0, 1), 0),
        lambda td: td.flatten(1, 0),
        lambda td: td.unflatten(0, (3, 1)),
        lambda td: td.expand(3),
        lambda td: td.expand(4, 3),
        lambda td: td.narrow(0, 1, 2),
        lambda td: td.rot90(1, (0, 0)),
        lambda td: td.repeat(2),
        lambda td: td.gather(1, torch.zeros(1).long()),
        lambda td: td.split([1, 2]),
        lambda td: td.split(0),
        lambda td: td.chunk(0),
        lambda td: td.tensor_split(0),
        lambda td: td[::-1],
        lambda td: torch.cat([td, td[:, :1]]),
        lambda td: torch.stack([td, td[:1]]),
        lambda td: torch.stack([td], out=td),
        lambda td: tensordict.stack([]),
        lambda td: td + grid(2),
        lambda td: td.add_(grid(5, 2, 3)),
        lambda td: td.masked_fill(torch.ones(3, dtype=torch.bool), 0),
        lambda td: td.apply(torch.sum),
        lambda td: td.__setitem__(0, sample(2)),
    ],
)
def test_what_does_not_fit_the_batch_is_refused(operation):
    td = sample(2, 3)
    with pytest.raises((RuntimeError, ValueError)):
        operation(td)
    assert_holds(td, sample(2, 3))


@pytest.mark.parametrize(
    "operation",
    [
        lambda td, **k: td.flatten(**k),
        lambda td, **k: td.unflatten(0, (1, 2), **k),
        lambda td, **k: td.repeat(2, 1, **k),
        lambda td, **k: td.repeat_interleave(2, 1, **k),
        lambda td, **k: td.roll(1, 1, **k),
        lambda td, **k: td.gather(0, torch.ones(1, 3).long(), **k),
        lambda td, **k: td.masked_select(grid(2, 3, 1) > 2, **k),
        lambda td, **k: td.to(torch.int32, **k),
    ],
)
def test_inplace_keeps_the_containers_and_replaces_the_leaves(operation):
    td = sample(2, 3)
    child = td["n"]
    assert operation(td, inplace=True) is td
    assert td["n"] is child
    assert_holds(td, operation(sample(2, 3)))
    with pytest.raises(RuntimeError, match="locked"):
        operation(sample(2, 3, lock=True), inplace=True)


def test_without_batch_dimensions():
    td = TensorDict(a=grid(3))
    assert td[None].batch_size == td.flatten().batch_size == td.atleast_1d().batch_size == (1,)
    assert (td + grid(2))["a"].tolist() == [[0, 1, 2], [1, 2, 3]]
    assert td.masked_fill(grid(3) > 0, 7)["a"].tolist() == [0, 7, 7]
    with pytest.raises(IndexError):
        td[0]
    with pytest.raises(TypeError, match="0-d"):
        list(td)


def test_out_receives_the_result():
    out = torch.zeros_like(sample(2, 3))
    leaf = out["x"]
    assert torch.stack(sample(2, 3).unbind(0), out=out) is out
    assert out["x"] is leaf
    assert_holds(out, sample(2, 3))
    assert_holds(torch.stack([sample(3)] * 2, out=out.to_lazystack()), sample(3).expand(2, 3))
    assert_holds(torch.cat([sample(1, 3)] * 2, out=out), sample(1, 3).expand(2, 3))


def test_viewing_as_another_dtype():
    assert TensorDict(a=grid(2, 2), batch_size=[2]).view(torch.uint8)["a"].shape == (2, 8)
    with pytest.raises(RuntimeError, match="incompatible"):
        sample(2).view(torch.uint8)


def test_the_names_of_a_view_reach_its_levels_and_not_its_parent():
    td = TensorDict({"n": {"x": torch.zeros(3)}}, [3])
    view = IndexView(td, [0, 2]).rename_("picked")
    assert (view["n"].names, td["n"].names) == (["picked"], [None])


def test_a_level_of_a_locked_tensordict_keeps_the_dimensions_of_its_parent():
    td = TensorDict({"n": {"x": torch.zeros(3, 2, 4)}}, [3, 2], lock=True)
    with pytest.raises(RuntimeError, match="inside a locked tensordict"):
        td["n"].batch_size = [3]
    td["n"].batch_size = [3, 2, 4]
    assert td[0]["n"].batch_size == (2, 4)


def test_rows_are_not_written_into_an_entry_that_grew_on_its_own():
    td = TensorDict(words=["a", "b"], x=torch.zeros(2), batch_size=[2])
    td.get("words").append("c")
    with pytest.raises(RuntimeError, match="'words' was resized on its own"):
        td[-1] = {"x": 1.0, "words": "z"}
    assert td["x"].tolist() == [0, 0]


def _grow_a_stack(td):
    td["n"] = td["n"].to_lazystack()
    td["n"].append(td["n"][0].clone())


def _grow_a_column(td):
    td["n"] = ["a", "b"]
    td.get("n").append("c")


@pytest.mark.parametrize(
    "resize",
    [_grow_a_stack, _grow_a_column, lambda td: td["n"].repeat(2, inplace=True)],
)
@pytest.mark.parametrize(
    "read",
    [lambda td: td[-1], lambda td: td[[1]], lambda td: td.flip(0), lambda td: td.unbind(0)],
)
def test_the_rows_of_an_entry_that_was_resized_on_its_own_are_refused(resize, read):
    td = TensorDict({"n": {"x": torch.zeros(2)}}, [2])
    resize(td)
    with pytest.raises(RuntimeError, match="'n' was resized on its own"):
        read(td)


def test_a_level_with_a_shorter_batch_size_is_read_while_its_leaves_still_fit():
    td = TensorDict({"n": {"x": torch.zeros(3, 2)}}, [3, 2])
    td["n"].batch_size = [3]
    assert td.unbind(1)[0]["n"].batch_size == td[:, 0]["n"].batch_size == (3,)
    td["n", "y"] = torch.zeros(3, 5)
    with pytest.raises(RuntimeError, match="resized on its own"):
        td[:, 0]


@pytest.mark.parametrize("index", [-1, torch.tensor([-1])])
def test_rows_are_not_written_into_a_level_that_grew_on_its_own(index):
    td = TensorDict({"n": {"x": torch.zeros(2)}}, [2])
    new = td[index] + 1
    td["n"].repeat(2, inplace=True)
    with pytest.raises(RuntimeError, match="'n' was resized on its own"):
        td[index] = new
    assert not td["n", "x"].any()


def test_iteration_gives_a_view_of_every_row_of_a_long_batch():
    td = TensorDict(x=torch.arange(150), word=[str(at) for at in range(150)], batch_size=[150])
    assert [(int(row["x"]), row["word"]) for row in td] == [(at, str(at)) for at in range(150)]
    for row in td:
        row["x"].neg_()
    assert td["x"].tolist() == [-at for at in range(150)]


@pytest.mark.parametrize(("lengths", "expected"), [([2, 3], [2, 3]), (2, [2, 2, 1])])
def test_split_takes_its_lengths_from_a_tensor(lengths, expected):
    pieces = TensorDict(x=torch.arange(5), batch_size=[5]).split(torch.tensor(lengths))
    assert [len(piece["x"]) for piece in pieces] == expected
