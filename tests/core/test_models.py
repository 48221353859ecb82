"""Random use of a tensordict, beside a model of what it should do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from support.containers import grid
from tensordict import TensorDict, UnbatchedTensor
from tensordict_core._containers.dense_storage import DenseStorage

paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(tuple)


def find(tree, path):
    for key in path:
        if not isinstance(tree, dict) or key not in tree:
            return None
        tree = tree[key]
    return tree


def as_numbers(td):
    return {k: v.item() if isinstance(v, torch.Tensor) else as_numbers(v) for k, v in td.items()}


class KeysAndLocks(RuleBasedStateMachine):
    """The model is nested dictionaries of numbers, and one flag."""

    def __init__(self):
        super().__init__()
        self.td, self.model, self.locked = TensorDict(batch_size=[1]), {}, False

    def attempt(self, action, change, allowed, changes_keys=True):
        if allowed and not (self.locked and changes_keys):
            action()
            change()
        else:
            with pytest.raises((KeyError, RuntimeError)):
                action()

    def can_store(self, path):
        return not any(isinstance(find(self.model, path[:end]), int) for end in range(1, len(path)))

    def store(self, path, value):
        level = self.model
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value

    def take(self, path):
        return find(self.model, path[:-1]).pop(path[-1])

    @rule(path=paths, number=st.integers(0, 9))
    def set(self, path, number):
        self.attempt(
            lambda: self.td.set(path, torch.tensor([number])),
            lambda: self.store(path, number),
            self.can_store(path),
        )

    @rule(path=paths, number=st.integers(0, 9))
    def set_in_place(self, path, number):
        exists = isinstance(find(self.model, path), int)
        self.attempt(
            lambda: self.td.set_(path, [number]),
            lambda: self.store(path, number),
            exists,
            changes_keys=False,
        )

    @rule(path=paths)
    def pop(self, path):
        self.attempt(
            lambda: self.td.pop(path), lambda: self.take(path), find(self.model, path) is not None
        )

    @rule(old=paths, new=paths)
    def rename(self, old, new):
        inside = new[: len(old)] == old
        allowed = find(self.model, old) is not None and (inside or self.can_store(new))
        self.attempt(
            lambda: self.td.rename_key_(old, new), lambda: self.store(new, self.take(old)), allowed
        )

    @rule(path=paths)
    def exclude(self, path):
        self.attempt(
            lambda: self.td.exclude(path, inplace=True),
            lambda: find(self.model, path) is None or self.take(path),
            True,
        )

    @rule(path=paths)
    def fail_atomically(self, path):
        with pytest.raises(RuntimeError):
            self.td.update_atomic({path: [1], "z": [1, 2]}, inplace=self.locked)

    @rule(locked=st.booleans())
    def lock(self, locked):
        self.td.is_locked = self.locked = locked

    @invariant()
    def agree(self):
        assert as_numbers(self.td) == self.model
        assert all(
            v.is_locked == self.locked for v in self.td.values(True) if isinstance(v, TensorDict)
        )


TestKeysAndLocks = KeysAndLocks.TestCase

values = st.sampled_from(
    [grid(2), grid(2, 3), grid(2).long(), "text", ["x", "y"], UnbatchedTensor(grid(5))]
)
trees = st.recursive(
    values, lambda inner: st.dictionaries(st.sampled_from("abc"), inner), max_leaves=6
)
roots = st.dictionaries(st.sampled_from("abc"), trees)
indices = st.sampled_from(
    [0, -1, 2, slice(1, None), torch.tensor([1, -2]), torch.tensor([True, False])]
)


def general(td):
    """The same tree in the class that has no fast path."""
    entries = {k: general(v) if type(v) is TensorDict else v for k, v in td.items()}
    return DenseStorage._of(entries, td.batch_size, td.device, td._names)


def outcome(action, td):
    try:
        result = action(td)
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        return type(error)
    if not isinstance(result, DenseStorage):
        return repr(result)
    entries = [(k, repr(v)) for k, v in result.items(True, True)]
    return entries, list(result.keys(True)), result.batch_size, result.names, result.device


@given(
    roots,
    roots,
    paths,
    values | st.just(grid(3)),
    indices,
    st.sampled_from([{}, {"names": ["n"], "device": "cpu"}]),
)
def test_fast_paths_equal_the_general_path(tree, other, path, value, index, options):
    actions = [
        lambda td: td[path],
        lambda td: td.get(path),
        lambda td: path in td,
        lambda td: td.set(path, value),
        lambda td: td.set(path, td.clone()),
        lambda td: td.__setitem__(path, value) or td,
        lambda td: td.__setitem__(path[0], td.clone()) or td,
        lambda td: td.set(path[0], value, inplace=True),
        lambda td: td.update(other),
        lambda td: td.update(TensorDict(other, [2])),
        lambda td: td.select(path),
        lambda td: td.exclude(path),
        lambda td: td.copy(),
        lambda td: td.lock_().exclude(path).select(path[0], strict=False).update(other),
        lambda td: td.rename_keys({path: path[::-1]}, strict=False),
        lambda td: td.flatten_keys("a"),
        lambda td: td.flatten_keys().set(".".join(path), grid(2)).unflatten_keys(),
        lambda td: td[index],
        lambda td: td.apply(torch.neg),
        lambda td: td.apply(torch.sum),
        lambda td: torch.stack([td, td], 1),
        lambda td: torch.cat([td, td]),
        lambda td: torch.cat([td, td.exclude(path)]),
        lambda td: torch.stack([td, td.copy().clear_device_()]),
        lambda td: td.unbind(0)[1],
        lambda td: td.split([0, 2])[1],
        lambda td: td.reshape(1, 2).chunk(2, 1)[1],
        lambda td: list(td)[1],
        lambda td: td.clone().set_(path, value),
        lambda td: td.clone().update(TensorDict(other, [2]), inplace=True),
        lambda td: td.update({path[:2]: value, path[-2:]: grid(2)}),
        lambda td: td.lock_().select(path[0], path[-2:]).update(other),
        lambda td: td.clone(),
        lambda td: td.to(torch.float64),
    ]
    for action in actions:
        fast, slow = TensorDict(tree, [2], **options), general(TensorDict(tree, [2], **options))
        assert outcome(action, fast) == outcome(action, slow)


shapes = st.lists(st.integers(0, 2), max_size=2)
tensor_trees = st.recursive(
    shapes.map(torch.zeros),
    lambda inner: st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=3,
)


@given(
    st.dictionaries(st.sampled_from("abc"), tensor_trees, max_size=2),
    shapes,
    st.sampled_from([None, "cpu", "meta"]),
)
def test_the_constructor_takes_what_set_takes(tree, size, device):
    def one_by_one(td):
        for key, value in tree.items():
            td.set(key, value)
        return td

    empty = general(TensorDict(batch_size=size, device=device))
    assert outcome(lambda _: TensorDict(tree, size, device), None) == outcome(one_by_one, empty)


@pytest.mark.parametrize("size", [[0], [1]])
def test_a_scalar_has_no_rows(size):
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        TensorDict({"a": torch.zeros(())}, size)
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        TensorDict({"a": torch.zeros(size)}, size).apply(torch.sum)


def test_rows_are_counted_under_a_default_device():
    with torch.device("meta"):
        td = TensorDict({"a": torch.zeros(2)}, [2]).apply(torch.neg)
        assert td["a"].is_meta
        with pytest.raises(RuntimeError, match="batch dimension mismatch"):
            TensorDict({"a": torch.zeros(3)}, [2])


@pytest.mark.parametrize(
    "leaf",
    [
        grid(2, 2).t(),
        grid(1).expand(2, 3),
        torch.complex(grid(2), grid(2)).conj(),
        grid(2, 2).to_sparse(),
        grid(2).requires_grad_(),
        torch.zeros(2, 2, 2, 2).to(memory_format=torch.channels_last),
    ],
    ids=["transposed", "expanded", "conjugate", "sparse", "differentiable", "channels_last"],
)
def test_a_clone_of_the_tree_equals_a_clone_of_each_leaf(leaf):
    clone = TensorDict({"plain": grid(2), "n": {"odd": leaf}}, [2]).clone()
    torch.testing.assert_close(clone["n", "odd"], leaf.clone(), check_stride=not leaf.is_sparse)
    assert clone["n", "odd"].requires_grad == leaf.requires_grad
    assert not clone["plain"].requires_grad
