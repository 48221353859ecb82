"""The private names that TorchRL calls do what its call sites rely on."""

import pytest
import torch

from tensordict_core import TensorDict, compat, lazy_stack

ONES = torch.ones(2)


def test_new_unsafe_takes_tensors_on_trust_and_converts_the_rest():
    source = {"a": torch.ones(3), "n": {"b": ONES}, ("n", "c"): ONES, "text": "hi"}
    td = TensorDict._new_unsafe(source, [2], device="cpu")
    assert td["a"] is source["a"]
    assert (td["n"].batch_size, td["n"].device) == ((2,), torch.device("cpu"))
    assert (list(td["n"].keys()), td["text"]) == (["b", "c"], "hi")


def test_get_str_raises_only_for_no_default():
    td, sentinel = TensorDict(a=ONES), object()
    assert td._get_str("a", None) is ONES
    assert td._get_str("b", default=sentinel) is sentinel
    with pytest.raises(KeyError, match='"b"'):
        td._get_str("b", compat.NO_DEFAULT)


@pytest.mark.parametrize("wrap", [lambda td: td, lambda td: lazy_stack(td.unbind(0))])
def test_set_str_binds_or_copies_and_respects_a_lock(wrap):
    td = wrap(TensorDict(batch_size=[2]))
    assert td._set_str("a", torch.zeros(2), inplace=False, validated=True) is td
    with pytest.raises(RuntimeError, match="batch"):
        td._set_str("b", torch.zeros(3), inplace=False, validated=False)
    td.lock_()._set_str("a", ONES, inplace=True, validated=True)
    assert td["a"].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="locked"):
        td._set_str("a", ONES, inplace=False, validated=True)


def test_fast_apply_keeps_empty_levels_unless_told():
    td = TensorDict(a=ONES, n={"b": ONES})
    assert list(td._fast_apply(lambda x: None).keys()) == ["n"]
    assert td._fast_apply(lambda x: None, filter_empty=True) is None
    named = td._fast_apply(lambda key, x: x * len(key), named=True, nested_keys=True)
    assert (named["a"][0], named["n", "b"][0]) == (1, 2)


def test_has_names():
    assert TensorDict(batch_size=[2, 3], names=[None, "time"])._has_names()
    assert not TensorDict(batch_size=[2], names=[None])._has_names()


@pytest.mark.parametrize(
    ("second", "exclusive"),
    [
        ({"a": torch.ones(5), "n": {"b": ONES}}, False),
        ({"n": {"b": ONES}}, True),
        ({"a": ONES, "n": {}}, True),
    ],
)
def test_exclusive_keys_are_found_at_any_depth(second, exclusive):
    stack = lazy_stack([TensorDict(a=ONES, n={"b": ONES}), TensorDict(second)])
    assert stack._has_exclusive_keys is exclusive


def test_writes_through_a_window_and_a_stack_reach_the_storage():
    storage = TensorDict(a=torch.zeros(4, 2), batch_size=[4, 2])
    storage._get_sub_tensordict(torch.tensor([0, 3])).fill_("a", 1)
    columns = [TensorDict(a=n * ONES, batch_size=[2]) for n in (2, 3)]
    storage[1:3]._stack_onto_(columns, dim=1)
    assert storage["a"].tolist() == [[1, 1], [2, 3], [2, 3], [1, 1]]


def test_the_tensors_of_a_ragged_stack_can_be_listed():
    td = TensorDict(rows=lazy_stack([TensorDict(a=ONES), TensorDict(a=torch.ones(3))]), tag="x")
    tensors = td.values(True, True, is_leaf=compat._NESTED_TENSORS_AS_LISTS)
    assert [len(tensor) for tensor in tensors] == [2, 3]


def test_shapes_without_data():
    assert compat._getitem_batch_size((4, 5), (None, torch.tensor([0, 1]))) == (1, 2, 5)
    assert compat._maybe_correct_neg_dim(-1, (4, 5)) == 1
    assert compat._shape(TensorDict(batch_size=[4])) == (4,)
    ragged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])
    assert compat._shape(ragged) == (2, -1, 3)
