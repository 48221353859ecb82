"""``autocast`` gives each field its declared class, and leaves each row its own value."""

import dataclasses
import enum
from collections.abc import Sequence

import pytest
import torch

from tensordict import NonTensorData, TensorClass


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


def holder(annotation):
    return type("Holder", (TensorClass["autocast"],), {"__annotations__": {"value": annotation}})


@pytest.mark.parametrize(
    ("annotation", "rows"),
    [
        (bool, [False, True]),
        (int, [1, 2]),
        (float | None, [None, 0.5]),
        (str, ["a", "b"]),
        (Side, [Side.LEFT, Side.RIGHT]),
        (tuple, [(1, 2), (3, 4)]),
        (tuple[int, int], [(1, 2), (3, 4)]),
        (dict, [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
    ],
)
def test_a_field_can_be_written_back_as_it_was_read(annotation, rows):
    cls = holder(annotation)
    batch = torch.stack([cls(row) for row in rows])
    again = dataclasses.replace(batch, batch_size=[2])
    batch.value = batch.value
    assert [row.value for row in batch] == [row.value for row in again] == rows


def test_rows_are_converted_one_by_one():
    batch = holder(int)([["1", 2.5], [NonTensorData(3), 4]], batch_size=[2, 2])
    assert batch.value == [[1, 2], [3, 4]]


def test_a_list_of_flags_has_to_fit_the_batch():
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        holder(bool)([False] * 3, batch_size=[2])


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (tuple[int, ...], [1, 2], (1, 2)),
        (set[int], [1, 2], {1, 2}),
        (list[int], (1, 2), [1, 2]),
        (Sequence[int], [1, 2], [1, 2]),
    ],
)
def test_a_collection_gets_its_declared_class(annotation, given, expected):
    value = holder(annotation)(given).value
    assert type(value) is type(expected)
    assert value == expected


def test_a_tensor_type_gives_its_dtype_to_what_is_no_tensor():
    assert holder(torch.FloatTensor)([1, 2]).value.dtype == torch.float32


def test_a_tensor_in_a_field_of_any_object_follows_its_rows():
    assert holder(object)(torch.arange(2), batch_size=[2])[1].value.tolist() == 1
