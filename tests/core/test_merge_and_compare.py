"""The functions that merge trees, compare them, or treat their rows as a set."""

import pytest
import torch

import tensordict
from support.containers import assert_holds, grid, sample
from tensordict import NonTensorStack, TensorDict, assert_close, lazy_stack, merge_tensordicts
from tensordict_core import group_by, isin, remove_duplicates


def test_the_first_value_wins(make_open):
    other = sample(2, start=1).set(("n", "new"), grid(2))
    merged = merge_tensordicts(make_open(sample(2)), other)
    assert_holds(merged, sample(2).set(("n", "new"), grid(2)))


def test_a_merge_shares_leaves_but_no_level():
    first, second = TensorDict({"a": 1, "s": "x"}), TensorDict({"n": {"b": 2}, "s": "y"})
    merged = merge_tensordicts(first.lock_(), second)
    assert (merged["n", "b"] is second["n", "b"], merged["s"]) == (True, "x")
    merged["n", "c"] = 3
    assert "c" not in second["n"]


def test_callbacks_combine_what_all_inputs_have():
    trees = [TensorDict({"a": 1, "n": {"b": 1}, "some": {"c": 1}}) for _ in range(3)]
    del trees[2]["some"]
    summed = merge_tensordicts(*trees, callback_exist=lambda *leaves: sum(leaves))
    assert summed.to_dict(convert_tensors=True) == {"a": 3, "n": {"b": 3}, "some": {"c": 1}}
    by_key = merge_tensordicts(*trees[:2], callback_exist={("n", "b"): torch.add})
    assert (by_key["a"], by_key["n", "b"]) == (1, 2)


def test_uneven_stacks_merge_member_by_member():
    stack = lazy_stack([TensorDict({"a": grid(n)}) for n in (1, 2)])
    merged = merge_tensordicts(stack, TensorDict({"b": grid(2)}, [2]))
    assert merged[1].to_dict(convert_tensors=True) == {"a": [0, 1], "b": 1}


def test_bad_merges():
    with pytest.raises(RuntimeError, match="at least 2"):
        merge_tensordicts(sample(2))
    with pytest.raises(TypeError, match="dict"):
        merge_tensordicts(sample(2), {})
    with pytest.raises(RuntimeError, match="'long'"):
        merge_tensordicts(sample(2), TensorDict({"long": grid(3)}))


def test_assert_close_finds_the_key(make):
    td, changed = make(sample(2, 3)), sample(2, 3)
    assert assert_close(td, changed)
    changed["n", "y"][1, 2, 0] += 0.5
    assert tensordict.assert_allclose_td(changed, td, rtol=0, atol=1)
    with pytest.raises(AssertionError, match=r"key \('top', 'n', 'y'\) does not match. step 3"):
        assert_close(td, changed, msg="step 3", prefix="top")


def test_assert_close_on_keys_kinds_and_nans():
    with pytest.raises(KeyError, match="'x'"):
        assert_close(sample(2), sample(2).exclude("x"))
    assert assert_close(sample(2), sample(2).exclude("x"), intersection=True)
    assert assert_close(TensorDict({"s": "a"}), TensorDict({"s": "b"}))
    with pytest.raises(AssertionError, match="NonTensorData"):
        assert_close(TensorDict({"s": 1}), TensorDict({"s": "b"}))
    with pytest.raises(AssertionError):
        assert_close(*[TensorDict({"x": float("nan")})] * 2, equal_nan=False)
    with pytest.raises(TypeError):
        assert_close(grid(1), grid(1))


def test_assert_close_on_rows_of_unequal_lengths():
    stack = lazy_stack([TensorDict({"a": grid(n)}) for n in (1, 2)])
    for td in (stack, stack.densify(layout=torch.jagged)):
        assert assert_close(td, td.clone())
        with pytest.raises(AssertionError, match="'a'"):
            assert_close(td, td * 2)


def test_rows_as_a_set(make):
    keys = torch.tensor([[2, 0], [1, 5], [2, 0], [1, 4]])
    td = make(TensorDict({"n": {"key": keys}, "row": torch.arange(4)}, [4]))
    unique, groups = remove_duplicates(td, ("n", "key"), return_indices=True)
    assert (unique.get("row").tolist(), groups.tolist()) == ([3, 1, 0], [2, 1, 2, 0])
    assert isin(td, td[:1], ("n", "key")).tolist() == [True, False, True, False]


@pytest.mark.parametrize("features", [(), (1,), (2,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_equals_nothing_and_leaves_the_other_rows_alone(features, dtype):
    ids = torch.tensor([1, torch.nan, 1, torch.nan, 0, 1, 0], dtype=dtype)
    ids = ids.view(7, *[1] * len(features)).expand(7, *features)
    td = TensorDict(id=ids, row=torch.arange(7), batch_size=[7])
    assert remove_duplicates(td, "id")["row"].tolist() == [4, 0, 1, 3]
    assert isin(td[:5], td[3:6], "id").tolist() == [True, False, True, False, True]
    values, groups = group_by(td, "id")
    assert [group["row"].tolist() for group in groups] == [[4, 6], [0, 2, 5], [1], [3]]
    torch.testing.assert_close(values, ids[[4, 0, 1, 3]], equal_nan=True)
    assert len(remove_duplicates(td[:0], "id")) == len(group_by(td[:0], "id")[0]) == 0


def test_duplicates_along_another_dimension_take_their_objects_with_them():
    names = NonTensorStack.from_list([["a", "b", "c"]])
    td = TensorDict({"key": torch.tensor([[7, 3, 7]]), "name": names}, [1, 3])
    assert remove_duplicates(td, "key", dim=-1)["name"] == [["b", "a"]]
    with pytest.raises(KeyError, match="name"):
        remove_duplicates(td, "name")
    with pytest.raises(ValueError, match="dim"):
        remove_duplicates(td, "key", dim=2)
    with pytest.raises(ValueError, match="number of dimensions in the batch size"):
        isin(td, td[0], "key")


@pytest.mark.parametrize(
    ("value", "answers"),
    [
        (torch.tensor(True), ["is_bool"]),
        (torch.tensor(1, dtype=torch.uint8), ["is_integer"]),
        (torch.tensor(1.0), ["is_floating", "is_inexact"]),
        (torch.tensor(1j), ["is_inexact"]),
        ("text", []),
    ],
)
def test_dtype_predicates(value, answers):
    names = ["is_bool", "is_floating", "is_inexact", "is_integer"]
    assert [name for name in names if getattr(tensordict, name)(value)] == answers
    assert [name for name in names if getattr(tensordict, name)("key", value)] == answers
