"""Every container reads and writes rows as a tensor of its batch size would."""

import numpy as np
import pytest
import torch

from support.containers import assert_holds, contents, grid, sample
from tensordict import NonTensorStack, TensorDict

MASK = torch.tensor([[True, False, True, True], [False, False, False, False], [True] * 4])
INDICES = {
    "int": 1,
    "negative": -1,
    "numpy_int": np.int64(2),
    "scalar_tensor": torch.tensor(1),
    "slice": slice(1, None),
    "stepped": (slice(None), slice(None, None, 2)),
    "no_rows": slice(0, 0),
    "two_ints": (2, 3),
    "none": None,
    "none_between": (slice(None), None, 1),
    "ellipsis": (..., 2),
    "ellipsis_last": (1, ...),
    "list": [2, 0],
    "empty_list": [],
    "range": range(1, 3),
    "tuple_inside": ((2, 0), 1),
    "tensor": torch.tensor([-1, 0]),
    "int32": torch.tensor([1, 0], dtype=torch.int32),
    "matrix": torch.tensor([[0], [2]]),
    "numpy": np.array([1, 2])[::-1],
    "second_dim": (slice(None), [3, 0]),
    "pairs": ([0, 2], [1, 3]),
    "outer": (torch.tensor([[0], [2]]), torch.tensor([1, 3])),
    "parted": ([0, 2], None, [1, 3]),
    "row_mask": torch.tensor([True, False, True]),
    "numpy_mask": np.array([False, True, True]),
    "list_mask": (..., [True, False, False, True]),
    "full_mask": MASK,
    "true": True,
}
by_index = pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)


def rows_of(index):
    """The row-major numbers of the rows that plain torch picks from a [3, 4] batch."""
    index = index.copy() if isinstance(index, np.ndarray) else index
    return torch.arange(12).view(3, 4)[index]


def picked(td, index):
    return {key: leaf.flatten(0, 1)[rows_of(index)] for key, leaf in contents(td).items()}


@by_index
def test_reading(make, index):
    rows = make(sample(3, 4))[index]
    assert rows.batch_size == rows_of(index).shape
    assert rows.get(("n", "d")).batch_size == (*rows.batch_size, 2)
    assert_holds(rows, picked(sample(3, 4), index))


@by_index
def test_writing(make, index):
    td, new = make(sample(3, 4)), sample(*rows_of(index).shape, start=1000)
    td[index] = new
    expected = contents(sample(3, 4))
    for key, leaf in contents(new).items():
        expected[key].flatten(0, 1)[rows_of(index)] = leaf
    assert_holds(td, expected)


@pytest.mark.parametrize("name", ["int", "slice", "tensor", "pairs", "full_mask", "second_dim"])
def test_objects_follow_their_rows(make, name):
    words = NonTensorStack.from_list([[f"{4 * i + j}" for j in range(4)] for i in range(3)])
    td, index = make(TensorDict(x=grid(3, 4), word=words, batch_size=[3, 4])), INDICES[name]
    found = contents(td[index])
    assert np.array(found["word",], dtype=float).tolist() == found["x",].tolist()
    if make.kind == "h5":
        return
    td[index] = TensorDict(
        x=-torch.ones(rows_of(index).shape), word="-1", batch_size=rows_of(index).shape
    )
    found = contents(td)
    assert (found["x",] == -1).sum() == rows_of(index).numel()
    assert np.array(found["word",], dtype=float).tolist() == found["x",].tolist()


def test_indexing_twice(make):
    td = make(sample(3, 4))
    assert_holds(td[1:][[1, 0], 2], picked(sample(3, 4), ([2, 1], 2)))


def test_repeated_rows_are_read_as_separate_copies(make):
    rows = make(sample(3))[[1, 1]].to_tensordict()
    rows[0] = 0
    assert rows["x"].tolist() == [0, 1]


def test_iteration_gives_the_rows(make):
    assert [row.get("x").item() for row in make(sample(3))] == [0, 1, 2]


def test_a_number_fills_every_tensor(make):
    td = make(sample(3))
    td[1] = 7
    assert all((leaf[1] == 7).all() and (leaf[2] != 7).all() for leaf in contents(td).values())


def test_a_dictionary_writes_only_its_keys(make):
    td = make(sample(3))
    td[1:] = {"n": {"y": torch.zeros(2, 5, dtype=torch.int32)}}
    expected = contents(sample(3))
    expected["n", "y"][1:] = 0
    assert_holds(td, expected)


def test_one_row_is_broadcast_over_many(make):
    td = make(sample(3, 4))
    td[1:] = sample(4, start=50)
    assert_holds(td[2], sample(4, start=50))


def test_the_first_write_allocates_its_entries(make_open):
    td = make_open(sample(3))
    td[[2]] = {"new": {"a": torch.ones(1, 2, dtype=torch.int16)}}
    expected = torch.tensor([[0, 0], [0, 0], [1, 1]], dtype=torch.int16)
    if "lazy" in make_open.kind and make_open.kind != "lazy_store":
        assert td[2].get(("new", "a")).tolist() == [1, 1]
    else:
        torch.testing.assert_close(td.get(("new", "a")), expected)


def test_a_refused_write_changes_nothing(make):
    td = make(sample(3))
    with pytest.raises(RuntimeError, match="'y'"):
        td[0] = TensorDict({"x": -1.0, "n": {"y": torch.zeros(4)}})
    with pytest.raises(IndexError):
        td[[0, 3]] = sample(2, start=9)
    assert_holds(td, sample(3))


def test_a_refused_write_takes_back_what_it_allocated(make_open):
    td = make_open(sample(3))
    with pytest.raises(RuntimeError):
        td[0] = TensorDict({"new": 1.0, "n": {"y": torch.zeros(4)}})
    assert "new" not in td[0].keys()


@pytest.mark.parametrize(
    "index",
    [3, -4, (0, 0, 0), torch.ones(4, dtype=torch.bool), 1.5, torch.ones(1), ([0, 1], [0, 1, 2])],
    ids=str,
)
def test_what_a_tensor_refuses_is_refused(make, index):
    with pytest.raises(IndexError):
        make(sample(3, 4))[index]


def test_set_at_and_get_at(make):
    td = make(sample(3))
    td.set_at_(("n", "y"), -1.0, (1, slice(2, 4))).set_at_("x", torch.tensor([8.0, 9.0]), [2, 0])
    td.set_at_(("n", "d"), {"z": torch.zeros(2, 2)}, 0)
    assert td.get_at(("n", "y"), 1).tolist() == [105, 106, -1, -1, 109]
    assert td.get_at("x", slice(None)).tolist() == [9, 1, 8]
    assert td.get(("n", "d", "z"))[0].sum() == 0
    assert td.get_at(("n", "absent"), 0, "default") == "default"


def test_update_at_needs_keys_that_exist(make):
    td = make(sample(3))
    td.update_at_(sample(2, start=30), [0, 2], keys_to_update=["x"])
    td.copy_at_(TensorDict(x=5.0), 1)
    assert td.get("x").tolist() == [30, 5, 31]
    with pytest.raises(KeyError):
        td.update_at_({"n": {"absent": torch.zeros(())}}, 0)
    with pytest.raises(RuntimeError, match="fast"):
        td.copy_at_(sample(1), [0])


def test_names_follow_the_index(make):
    td = make(sample(3, 4, names=["env", "time"]))
    assert td[0].names == ["time"]
    assert td[:, None, [0, 1]].names == ["env", None, "time"]
    assert td[MASK].names == [None]
    assert td[:, 0].get(("n", "d")).names == ["env", None]


@pytest.mark.parametrize(
    "index", [(slice(None), slice(1, None)), (slice(None), [1, 2, 3])], ids=str
)
def test_rows_can_be_shifted_onto_themselves(make, index):
    td = make(sample(3, 4))
    td[index] = td[:, :-1]
    assert_holds(td[:, 1:], sample(3, 4)[:, :-1])


def test_objects_are_shifted_with_their_rows(make_in_memory):
    td = make_in_memory(TensorDict(x=grid(3), word=["a", "b", "c"], batch_size=[3]))
    td[1:] = td[:-1]
    assert_holds(td, {("x",): torch.tensor([0.0, 0, 1]), ("word",): ["a", "a", "b"]})
