"""Stacks whose members stay apart."""

import pytest
import torch

import tensordict
from support.containers import assert_holds, grid
from support.robot import all_keys, leaves, robot, same, vec
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack
from tensordict_core import IndexView


def lazy(*tds, dim=0):
    return tensordict.LazyStackedTensorDict(*tds, stack_dim=dim)


def lazy_of(*values):
    return lazy(*[TensorDict({"a": torch.tensor(float(v))}) for v in values])


def test_lazy_get_takes_arguments_for_entries_of_different_shapes():
    td = lazy(TensorDict({"a": vec(n=2)}), TensorDict({"a": vec(n=3)}))
    assert [t.tolist() for t in td.get("a", as_list=True)] == [[0, 1], [0, 1, 2]]


def test_lazy_update_batch_size_grows_the_stack_with_copies():
    td, source = lazy_of(0, 0), lazy_of(1, 2, 3)
    td.update(source, update_batch_size=True)
    same(td["a"], vec(1))
    td[2]["new"] = torch.zeros(())
    assert "new" not in source[2]


def test_lazy_update_batch_size_refills_from_a_shorter_stack():
    td = lazy_of(0, 0, 0).update(lazy_of(1, 2), update_batch_size=True)
    assert td.batch_size == torch.Size([2])
    same(td["a"], vec(1, n=2))


def test_lazy_update_batch_size_refills_from_a_dense_input():
    td = lazy_of(0, 0).update(TensorDict({"a": vec(1)}, batch_size=[3]), update_batch_size=True)
    assert isinstance(td, tensordict.LazyStackedTensorDict)
    same(td["a"], vec(1))


def test_lazy_update_refuses_more_members_than_it_has():
    td = lazy_of(0, 0)
    with pytest.raises(RuntimeError, match="update_batch_size"):
        td.update(lazy_of(1, 2, 3))
    assert td["a"].tolist() == [0, 0]


def test_lazy_rename_keys_renames_in_each_tensordict():
    rows = [TensorDict({"a": vec(n=n)}) for n in (2, 3)]
    out = lazy(*rows).rename_keys({"a": ("n", "b")})
    assert type(out) is tensordict.LazyStackedTensorDict
    for i, row in enumerate(rows):
        assert out[i]["n", "b"] is row["a"] and "a" not in out[i]


def test_lazy_rename_keys_keeps_stack_dim_and_names():
    td = lazy(robot(), robot(), dim=1)
    td.names = ["env", "copy"]
    out = td.lock_().rename_keys({"time": "t"})
    assert (list(out.batch_size), list(out.names), out.is_locked) == (
        [3, 2],
        ["env", "copy"],
        False,
    )


def test_lazy_rename_keys_removes_a_level_emptied_everywhere():
    out = lazy(*[TensorDict({"n": {"a": vec()}}) for _ in range(2)]).rename_keys({("n", "a"): "a"})
    assert all_keys(out[0]) == all_keys(out[1]) == {"a"}


def test_lazy_rename_keys_keeps_a_level_that_one_member_still_uses():
    out = lazy(
        TensorDict({"n": {"a": vec()}}), TensorDict({"n": {"a": vec(), "b": vec()}})
    ).rename_keys({("n", "a"): "a"})
    assert all_keys(out[0]) == {"a", "n"}
    assert all_keys(out[1]) == {"a", "n", ("n", "b")}


def ragged(dim=0):
    rows = [
        TensorDict({"a": grid(2, n), "n": {"b": grid(2)}, f"only{n}": grid(2)}, [2]) for n in (1, 3)
    ]
    return lazy_stack(rows, dim)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "operation",
    [
        lambda td: td.transpose(0, 1).transpose(0, 1),
        lambda td: td.unsqueeze(0).squeeze(0),
        lambda td: td.reshape(-1).reshape(2, 2),
        lambda td: td.flip((0, 1)).flip((1, 0)),
        lambda td: td[[1, 0]][[1, 0]],
        lambda td: torch.cat(td.chunk(2)),
        lambda td: torch.stack([td, td])[1],
        lambda td: (td * 2 - td).clone().contiguous(inplace=True),
        lambda td: td.apply(torch.maximum, td),
        lambda td: td.flatten_keys().unflatten_keys(),
        lambda td: td.where(torch.tensor([True, False]), td),
    ],
)
def test_members_of_unequal_shapes_and_keys_survive(dim, operation):
    source = ragged(dim)
    result = operation(source)
    for row in ((0, 0), (0, 1), (1, 0), (1, 1)):
        assert_holds(result[row], source[row])


def test_the_keys_are_those_that_all_members_have():
    td = ragged()
    assert list(td.keys(True, True)) == ["a", ("n", "b")]
    assert td.get("only1") is None
    assert td.get_item_shape("a") == (2, 2, -1)
    assert "n" not in td.keys(leaves_only=True)
    with pytest.warns(FutureWarning):
        assert ("n", "b") in td.keys()
    assert "only3" not in td.del_("only3")[1]


def test_a_ragged_leaf_is_read_in_the_form_asked_for():
    td = lazy_stack([TensorDict(a=vec(1, n)) for n in (1, 2)])
    with pytest.raises(RuntimeError, match="^Failed to stack tensors within a tensordict"):
        td["a"]
    assert td.get("a", as_padded_tensor=True, padding_side="left", padding_value=9).tolist() == [
        [9, 1],
        [1, 2],
    ]
    assert td.get("a", as_nested_tensor=True).layout is torch.jagged
    assert td.get_nestedtensor("a")[1].tolist() == td.densify()["a"][1].tolist() == [1, 2]
    assert td.get("absent", 0, as_list=True) == 0
    with pytest.raises(ValueError, match="only one"):
        td.get("a", as_list=True, as_padded_tensor=True)


def test_a_list_or_a_nested_tensor_gives_each_member_its_own_shape():
    td = lazy_of(0, 0)
    td["a"] = [vec(n=1), vec(n=2)]
    td["b"] = td.get("a", as_nested_tensor=True)
    assert td[1]["a"].shape == td[1]["b"].shape == (2,)


def test_a_nested_write_keeps_a_level_that_only_some_members_have():
    for write in (
        lambda td: td.set(("n", "new"), vec(n=2)),
        lambda td: td.update({"n": {"new": vec(n=2)}}),
    ):
        td = lazy_stack([TensorDict(n={"old": 1}), TensorDict()])
        write(td)
        assert leaves(td[0]) == {("n", "old"), ("n", "new")}


def test_members_are_shared_unless_an_index_repeats_one():
    td = lazy_of(0, 1)
    assert td[1] is td[1:][0] is td[[1]][0] is td.tensordicts[1]
    assert td[[1, -1]].add_(1)["a"].tolist() == [2, 2]


def test_growing():
    td = LazyStackedTensorDict(stack_dim_name="step")
    td.append(TensorDict(a=1.0))
    td.extend(lazy_of(2, 3))
    td.insert(0, TensorDict(a=0.0))
    assert (td["a"].tolist(), td.names) == ([0, 1, 2, 3], ["step"])
    for bad, error in (
        (TensorDict(batch_size=[2]), ValueError),
        (TensorDict(device="meta"), ValueError),
        (vec(), TypeError),
    ):
        with pytest.raises(error):
            td.append(bad)
    with pytest.raises(RuntimeError, match="locked"):
        td.lock_().append(TensorDict(a=4.0))


def test_batch_sizes_may_differ_unless_strict():
    rows = [TensorDict(a=vec(n=n), batch_size=[n]) for n in (1, 2)]
    td = lazy_stack(rows)
    assert td.batch_size == (2, -1)
    assert td[:, 0]["a"].tolist() == [0, 0]
    assert td.unsqueeze(0)[0, 1].batch_size == (2,)
    with pytest.raises(RuntimeError, match="differ"):
        lazy_stack(rows, strict_shape=True)
    with pytest.raises(RuntimeError, match="varies"):
        td.unbind(1)


def test_only_the_levels_that_differ_are_stacked_lazily():
    rows = [TensorDict({"x": 1, "n": {"a": vec(n=n)}}) for n in (1, 2)]
    td = tensordict.maybe_dense_stack(rows)
    assert (type(td), type(td["n"])) == (TensorDict, LazyStackedTensorDict)
    assert td.new_zeros(0, empty_lazy=True)["n"].is_empty()
    with pytest.raises(RuntimeError, match="incompatible"):
        tensordict.maybe_dense_stack(rows, strict=True)
    with pytest.raises(RuntimeError, match="exclusive"):
        torch.stack([TensorDict(a=1), TensorDict(b=1)])
    assert type(tensordict.dense_stack_tds(lazy_of(1, 2))) is TensorDict
    assert tensordict.dense_stack_tds([TensorDict(a=1, b=2), TensorDict(a=3)], 0)[0]["b"] == 2


def test_densify_fills_in_what_a_member_lacks():
    td = lazy_stack([TensorDict(a=vec(), s="x", n={"b": vec()}), TensorDict()]).densify(
        torch.jagged
    )
    assert (
        [len(row) for row in td["a"].unbind()]
        == [len(row) for row in td["n", "b"].unbind()]
        == [3, 0]
    )
    assert td["s"] == ["x", None]


def test_the_batch_size_cannot_be_assigned():
    with pytest.raises(RuntimeError, match="lazy stack"):
        lazy_of(1, 2).batch_size = []


def test_episodes_of_unequal_lengths_flatten_into_rows():
    td = lazy_stack([TensorDict(a=vec(10 * n, n), batch_size=[n]) for n in (1, 2)])
    td["name"] = ["short", "long"]
    assert td.numel() == 3
    assert td["name"] == ["short", "long"]
    assert td[::-1].flatten()["a"].tolist() == [20, 21, 10]


def test_default_is_settled_member_by_member():
    td = ragged()
    assert_holds(
        td.sub(td.exclude("a"), default=torch.tensor(0.0))[1].select("a"), td[1].select("a")
    )
    assert "only3" in td.add(td.exclude("a"), default="intersection")[1]


def test_a_ragged_stack_is_found_among_the_values_before_reading_it_fails():
    td = TensorDict(agents=ragged())
    assert any(value is td["agents"] for value in td.values(True))
    with pytest.raises(RuntimeError, match="Failed to stack"):
        list(td.items(True))


def test_the_first_write_of_a_nested_stack_keeps_its_members_apart():
    buffer = TensorDict(batch_size=[3])
    buffer[1] = TensorDict(agents=ragged())
    assert_holds(buffer[1]["agents"][1], ragged()[1])
    assert buffer["agents"][0, 0]["a"].sum() == 0


def uneven():
    return lazy_stack([TensorDict(a=vec(n=1), n={"extra": vec(n=1)}), TensorDict(a=vec(n=1), n={})])


@pytest.mark.parametrize(
    "densify",
    [
        lambda td: td.contiguous(),
        lambda td: td.to_tensordict(),
        lambda td: torch.stack([td.exclude(("n", "extra")).contiguous(), td]),
        lambda td: TensorDict(td["n"], batch_size=[2]),
        lambda td: TensorDict(batch_size=[2]).update(td["n"]),
        lambda td: TensorDict(agents=td).contiguous(),
        lambda td: TensorDict(agents=td).flatten_keys(),
        lambda td: TensorDict(agents=td, batch_size=[2, 1]),
        lambda td: TensorDict(batch_size=[2]).__setitem__(slice(None), td),
        lambda td: td.where(torch.tensor([True, False]), torch.zeros(1)),
        lambda td: td.new_zeros(3),
        lambda td: td.exclude(("n", "extra")).contiguous() + td,
        lambda td: td.apply(lambda leaf: leaf[:1], batch_size=[1]),
    ],
)
def test_a_dense_result_is_refused_rather_than_lose_a_key(densify):
    with pytest.raises(RuntimeError) as caught:
        densify(uneven())
    assert "['extra']" in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.filterwarnings("error")
def test_listing_the_common_keys_or_stacking_them_alone_does_not_warn():
    assert [key for key, _ in uneven().items(True, True)] == ["a"]
    assert type(uneven().exclude(("n", "extra")).contiguous()) is TensorDict


def test_cat_keeps_the_members_of_a_lazy_stack_that_does_not_come_first():
    joined = torch.cat([TensorDict(a=grid(1, 5), batch_size=[1]), uneven()])
    assert ("n", "extra") in joined[1]


def test_flattening_keys_in_place_refuses_to_lose_an_entry():
    td = TensorDict(agents=uneven())
    with pytest.raises(RuntimeError, match="extra"):
        td.flatten_keys(inplace=True)
    assert ("n", "extra") in td["agents"][0]


@pytest.mark.parametrize(
    "view", [lambda td: td.unflatten(0, (1, 2)), lambda td: td.transpose(0, 1)]
)
def test_a_block_that_fails_leaves_the_members_alone(view):
    td = ragged()
    with pytest.raises(ZeroDivisionError), view(td) as rows:
        rows["new"] = torch.zeros(rows.shape)
        raise ZeroDivisionError
    assert "new" not in td[0]


def test_a_reshape_keeps_the_members_whole_where_it_can():
    source = TensorDict(a=grid(4, 3), batch_size=[4, 3], names=["env", "time"])
    td = source.to_lazystack()
    result = td.reshape(2, 2, 3)
    assert_holds(result, source.reshape(2, 2, 3))
    assert type(result[1, 0]) is TensorDict
    assert (result.names, td.names) == ([None] * 3, ["env", "time"])


@pytest.mark.parametrize(
    "write",
    [
        lambda td, source: td.set_at_("a", source["a"][:-1], slice(1, None)),
        lambda td, source: td.__setitem__(slice(1, None), source["a"][:-1]),
        lambda td, source: td[1:].update_(source[:-1]),
    ],
)
def test_a_value_that_views_the_members_is_read_before_they_are_written(write):
    source = TensorDict(a=grid(3), batch_size=[3])
    write(source.to_lazystack(), source)
    assert source["a"].tolist() == [0, 0, 1]


def test_a_view_of_a_lazy_stack_sees_the_keys_that_it_adds():
    td = lazy_of(0, 1, 2)
    td[0]["b"] = torch.tensor(5.0)
    view = IndexView(td, slice(1, None))
    view["b"] = vec(1, 2)
    view["n", "c"] = vec(1, 2)
    assert (td["b"].tolist(), view["n", "c"].tolist()) == ([5, 1, 2], [1, 2])


def episodes():
    return lazy_stack([TensorDict(a=vec(n=n), note="x", batch_size=[n]) for n in (2, 3)])


@pytest.mark.parametrize(
    "operation",
    [
        lambda td, dim: td.flip(dim),
        lambda td, dim: td.roll(1, dim),
        lambda td, dim: td.repeat(*[1] * dim, 2),
        lambda td, dim: td.repeat_interleave(2, dim),
        lambda td, dim: td.unsqueeze(-1).repeat(*[1] * dim, 1, 2).flatten(dim),
    ],
)
def test_an_operation_along_a_dimension_that_varies_acts_on_each_member(operation):
    result = operation(episodes(), 1)
    assert result.batch_size == (2, -1)
    for mine, member in zip(result, episodes(), strict=True):
        assert_holds(mine, operation(member, 0))


def test_episodes_of_unequal_lengths_are_reshaped_written_and_densified():
    td = episodes().set_("a", [vec(5, 2), vec(7, 3)])
    assert td.reshape(-1)["a"].tolist() == [5, 6, 7, 8, 9]
    assert td.densify(torch.jagged)["note"] == ["x", "x"]


def test_densify_leaves_an_unbatched_tensor_unbatched():
    td = lazy_of(0, 1).set("table", tensordict.UnbatchedTensor(vec(n=5)))
    assert td.densify()[1]["table"].shape == td.densify()["table"].shape == (5,)
