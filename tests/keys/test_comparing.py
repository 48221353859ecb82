"""Differences between nested dicts, and their union."""

import copy
import math
import pickle

import pytest

from tensordict_keys import MergeConflictError, diff, exclude_keys, flatten_keys, merge

np, torch = pytest.importorskip("numpy"), pytest.importorskip("torch")
TensorDict = pytest.importorskip("tensordict").TensorDict

OLD = {"seed": 0, "optim": {"lr": 0.1, "betas": [0.9, 0.99]}, "data": {"path": "a"}, "log": {}}
NEW = {"optim": {"betas": [0.9, 0.99], "lr": 0.3, 7: None}, "data": "b", "log": {}}


def test_diff_names_each_key_and_prints_one_line_for_it():
    found = diff(OLD, NEW)
    assert (found.removed, found.added) == ({"seed": 0}, {("optim", 7): None})
    assert found.changed == {("optim", "lr"): (0.1, 0.3), "data": ({"path": "a"}, "b")}
    assert str(found).splitlines() == [
        "- 'seed': 0",
        "+ ('optim', 7): None",
        "~ ('optim', 'lr'): 0.1 -> 0.3",
        "~ 'data': {'path': 'a'} -> 'b'",
    ]
    assert not diff(OLD, copy.deepcopy(OLD))
    assert len(str(diff({"a": "x" * 10**4, "b": torch.ones(99, 99)}, {}))) < 120


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (float("nan"), float("nan"), True),
        (1, 1.0, True),
        (1, True, False),
        ([1], (1,), False),
        ([{"a": np.ones(2)}], [{"a": np.ones(2)}], True),
        (np.array([1, np.nan]), np.array([1, np.nan]), True),
        (np.ones(2), np.ones((1, 2)), False),
        (np.ones(2), 1, False),
        (np.ones(2), torch.ones(2), False),
        (torch.ones(2), torch.tensor([1.0, 2.0]), False),
        (torch.ones(2), torch.ones(2).double(), False),
        (torch.ones(()), torch.ones(()).double(), False),
        ({}, None, False),
    ],
)
def test_which_leaves_are_the_same(a, b, same):
    assert bool(diff({"k": a}, {"k": b})) is bool(diff({"k": b}, {"k": a})) is not same


def test_diff_takes_a_test_of_its_own_and_any_mapping():
    assert not diff({"a": 0.3}, {"a": 0.1 + 0.2}, equal=math.isclose)
    td = TensorDict(a=torch.ones(2), n={"b": torch.ones(2)}, batch_size=[2])
    assert list(diff(td, td.clone().set(("n", "b"), torch.zeros(2))).changed) == [("n", "b")]
    with pytest.raises(TypeError, match="takes mappings, got list"):
        diff({}, [])


def test_merge_names_every_conflict():
    with pytest.raises(MergeConflictError, match=r"\('optim', 'lr'\): 0.1 and 0.3") as caught:
        merge(OLD, NEW)
    assert pickle.loads(pickle.dumps(caught.value)).conflicts == diff(OLD, NEW).changed


@pytest.mark.parametrize(
    ("choice", "rate", "data"),
    [
        ("first", 0.1, {"path": "a"}),
        ("last", 0.3, "b"),
        (lambda key, a, b: (key, b), (("optim", "lr"), 0.3), ("data", "b")),
    ],
)
def test_merge_settles_conflicts_and_changes_no_input(choice, rate, data):
    before = copy.deepcopy((OLD, NEW))
    merged = merge(OLD, NEW, {"log": {"every": 5}}, on_conflict=choice)
    optim = {"lr": rate, "betas": [0.9, 0.99], 7: None}
    assert merged == {"seed": 0, "optim": optim, "data": data, "log": {"every": 5}}
    assert before == (OLD, NEW)


def test_merge_refuses_an_unknown_choice():
    with pytest.raises(ValueError, match="on_conflict"):
        merge({}, on_conflict="right")


def test_the_objects_of_a_tensordict_are_leaves():
    old, new = (TensorDict(n={"task": task}, batch_size=[2]) for task in ("lift", "push"))
    old["words"], new["words"] = ["a", "b"], ["a", "c"]
    assert diff(old, new).changed == {
        ("n", "task"): ("lift", "push"),
        "words": (["a", "b"], ["a", "c"]),
    }
    assert merge(old) == exclude_keys(old) == {"n": {"task": "lift"}, "words": ["a", "b"]}
    assert flatten_keys(old) == {"n.task": "lift", "words": ["a", "b"]}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_ragged_tensors_are_compared_by_row(layout):
    def ragged(*sizes):
        return {"x": torch.nested.nested_tensor(list(torch.ones(3).split(sizes)), layout=layout)}

    assert not diff(ragged(1, 2), ragged(1, 2))
    assert str(diff(ragged(1, 2), ragged(2, 1))).startswith("~ 'x': (tensor([1.]), tensor([1., 1.")


def test_long_values_print_what_sets_them_apart():
    old = {"w": np.array([math.nan, 0, 0]), "ids": list(range(99))}
    new = {"w": np.array([math.nan, 0, 1]), "ids": [*range(50), 0]}
    assert str(diff(old, new)).splitlines() == [
        "~ 'w': float64[3], 1 value(s) differ",
        "~ 'ids': [0, 1, 2, 3, 4, 5, ...], which differs from position 50",
    ]
