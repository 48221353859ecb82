"""group_by, pack and attrs, on every container."""

import pytest
import torch

from support.containers import assert_holds, sample
from tensordict import (
    PackLayout,
    TensorAttrs,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    group_by,
    lazy_stack,
)


class Pose(TensorClass):
    angle: torch.Tensor


def test_groups_hold_the_rows_of_each_value_in_order(make):
    td = sample(5).set("x", torch.tensor([2.0, 0, 2, 1, 0]))
    values, groups = group_by(make(td), "x")
    assert values.tolist() == [0, 1, 2]
    for value, group in zip(values, groups, strict=True):
        assert_holds(group, td[td["x"] == value])


@pytest.mark.parametrize(
    ("entry", "values", "rows"),
    [
        (["b", "a", "b"], ["a", "b"], [[1], [0, 2]]),
        ("same", ["same"], [[0, 1, 2]]),
        ([["b", "x"], ["a", "y"], ["b", "x"]], [("a", "y"), ("b", "x")], [[1], [0, 2]]),
        ([[1, 2], [0, 5], [1, 2]], [[0, 5], [1, 2]], [[1], [0, 2]]),
    ],
)
def test_groups_by_objects_and_by_whole_rows(entry, values, rows):
    found, groups = group_by(TensorDict(by=entry, at=torch.arange(3), batch_size=[3]), "by")
    assert (found if isinstance(found, list) else found.tolist()) == values
    assert [group["at"].tolist() for group in groups] == rows


def test_what_cannot_be_grouped():
    td = TensorDict(n={"x": torch.zeros(2)}, odd=[{}, {"a": None}, None][1:], batch_size=[2])
    assert group_by(td[:0], ("n", "x"))[1] == ()
    for key, error in [("n", TypeError), ("odd", TypeError), ("none", KeyError)]:
        with pytest.raises(error, match=key):
            group_by(td, key)
    with pytest.raises(ValueError, match="batch dimension"):
        group_by(td[0], ("n", "x"))


@pytest.mark.parametrize("dim", [-1, 0, 1, 2])
def test_unpack_undoes_pack(make, dim):
    td = sample(3, 2)
    flat, layout = make(td).pack(dim)
    assert flat.is_contiguous()
    assert flat.shape[dim] == layout.numel == 10
    assert (layout.keys, layout.offsets) == ((("n", "d", "z"), ("n", "y"), "x"), (0, 4, 9))
    tree = layout.unpack(flat)
    assert_holds(tree, td)
    assert tree["n", "d"].batch_size == (3, 2, 2)
    flat.zero_()
    assert not tree["n", "y"].any()


def test_a_layout_keeps_tensorclasses_and_takes_other_batches():
    td = TensorDict(pose=Pose(angle=torch.ones(4, 2), batch_size=[4]), empty={}, batch_size=[4])
    flat, layout = td.pack()
    tree = layout.unpack(flat.expand(3, 4, 2))
    assert (tree.batch_size, type(tree["pose"]), "empty" in tree) == ((3, 4), Pose, True)
    assert {layout: 1}[td[:2].pack(1)[1]] == 1


def test_packing_into_a_layout_follows_its_order():
    td = TensorDict(a=torch.zeros(2), b=torch.ones(2, 2), batch_size=[2])
    flat, _ = td.pack(layout=PackLayout(("b", "a"), ([2], [])))
    assert flat.tolist() == [[1, 1, 0]] * 2


@pytest.mark.parametrize(
    ("extra", "layout", "error"),
    [
        (torch.zeros(2, dtype=torch.long), None, TypeError),
        ("text", None, TypeError),
        (UnbatchedTensor(torch.zeros(2)), None, TypeError),
        (torch.zeros(2, device="meta"), None, ValueError),
        (torch.zeros(2), PackLayout(("a",), ([],)), KeyError),
        (torch.zeros(2, 3), PackLayout(("a", "extra"), ([], [2])), ValueError),
    ],
)
def test_pack_names_the_leaf_that_it_refuses(extra, layout, error):
    with pytest.raises(error, match="extra"):
        TensorDict(a=torch.zeros(2), extra=extra, batch_size=[2]).pack(layout=layout)


def test_pack_compiles_with_its_layout():
    td = sample(3)
    _, layout = td.pack()
    double = torch.compile(
        lambda td: layout.unpack(td.pack(layout=layout)[0] * 2), backend="eager", fullgraph=True
    )
    assert_holds(double(td), td * 2)


@pytest.mark.parametrize("num_threads", [None, 2])
def test_attrs_describe_each_tensor(make, num_threads):
    described = make(sample(3)).attrs(num_threads=num_threads)
    leaf = described["n", "y"]
    assert (described.batch_size, type(leaf)) == ((), TensorAttrs)
    assert (leaf.tgt_device.type, leaf.tgt_dtype, leaf.tgt_shape) == ("cpu", torch.float32, (3, 5))


def test_to_follows_attrs_key_by_key():
    model = TensorDict(a=torch.zeros(1).int(), n={"b": torch.zeros(1, device="meta")})
    row = TensorDict(a=1.5, n={"b": 1}, other=2.0)
    for td in (row, lazy_stack([row, row])):
        cast = td.to(model.attrs())
        assert (cast["a"].dtype, cast["other"].dtype) == (torch.int32, torch.float32)
        assert (cast["n", "b"].is_meta, cast["n", "b"].dtype) == (True, torch.float32)
    assert not row.to(model.attrs(fields=["dtype"]))["n", "b"].is_meta
    assert TensorAttrs.from_tensor(torch.zeros(2), fields=["dtype"]).tgt_shape is None
    with pytest.raises(TypeError, match="attrs"):
        row.to(model.attrs(), dtype=torch.float64)
    with pytest.raises(ValueError, match="stride"):
        row.attrs(fields=["stride"])
