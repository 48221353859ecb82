"""Asserts that two trees hold nearly the same numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensordict_core._base import TensorCollection
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries
from tensordict_keys import KeyPath, NestedKey, key_path, shortest_key


class _ShapeError(AssertionError, RuntimeError):
    """Two tensors differ in shape. Callers catch either base class."""


class _Tolerance(NamedTuple):
    rtol: float | None
    atol: float | None
    equal_nan: bool
    intersection: bool
    msg: str


def assert_close(
    actual: TensorCollection,
    expected: TensorCollection,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    intersection: bool = False,
    msg: str = "",
    prefix: NestedKey = (),
) -> bool:
    """Check each pair of tensors with :func:`torch.testing.assert_close`, and return ``True``.

    Non-tensor entries must be there on both sides, but their values are not compared.

    Args:
        actual: The tree to check.
        expected: The tree to check it against.
        rtol: The relative tolerance. By default torch's for the dtype.
        atol: The absolute tolerance. Give both or neither.
        equal_nan: Let a NaN equal another.
        intersection: Pass over keys that only one side has.
        msg: Text to add to the error.
        prefix: A key to put before those in the error.

    Raises:
        AssertionError: If two entries differ in values, shape, dtype, device or kind.
        KeyError: If the keys differ.
        TypeError: If either side is not a tensordict or a tensorclass.

    Examples:
        >>> from tensordict import TensorDict, assert_close
        >>> assert_close(TensorDict({"x": 0.1 + 0.2}), TensorDict({"x": 0.3}))
        True
    """
    if not (isinstance(actual, Node) and isinstance(expected, Node)):
        raise TypeError(
            f"assert_allclose inputs must be of TensorDict type, got {type(actual)} and "
            f"{type(expected)}"
        )
    tolerance = _Tolerance(rtol, atol, equal_nan, intersection, msg)
    _compare(actual, expected, key_path(prefix) if prefix else (), tolerance)
    return True


assert_allclose_td = assert_close


def _compare(actual: Any, expected: Any, path: KeyPath, tolerance: _Tolerance) -> None:
    if is_branch(actual) and is_branch(expected):
        _compare_levels(actual, expected, path, tolerance)
    elif isinstance(actual, Tensor) and isinstance(expected, Tensor):
        _compare_tensors(actual, expected, path, tolerance)
    elif any(isinstance(side, Tensor) or is_branch(side) for side in (actual, expected)):
        kinds = f"{type(actual).__name__} against {type(expected).__name__}"
        raise AssertionError(f"key {path} does not match, got {kinds}. {tolerance.msg}".strip())


def _compare_levels(actual: Any, expected: Any, path: KeyPath, tolerance: _Tolerance) -> None:
    dim = expected._stack_dim if actual._stack_dim is None else actual._stack_dim
    if dim is not None and actual._batch_size[: dim + 1] == expected._batch_size[: dim + 1]:
        for position, pair in enumerate(zip(actual.unbind(dim), expected.unbind(dim), strict=True)):
            try:
                _compare_levels(*pair, path, tolerance)
            except (AssertionError, KeyError) as error:
                error.add_note(f"In stack member {position}.")
                raise
        return
    mine, theirs = all_entries(actual, "assert_close"), all_entries(expected, "assert_close")
    if mine.keys() != theirs.keys() and not tolerance.intersection:
        first, second = _all_paths(actual), _all_paths(expected)
        raise KeyError(
            f"keys in tensordicts mismatch{f' under {path}' if path else ''}. Only the first has "
            f"{_topmost(first - second)}, and only the second has {_topmost(second - first)}. "
            f"{tolerance.msg}".strip()
        )
    for key, value in mine.items():
        if key in theirs:
            _compare(value, theirs[key], (*path, key), tolerance)


def _all_paths(node: Any) -> set[KeyPath]:
    return set(map(key_path, node._unwrapped().keys(include_nested=True)))


def _topmost(paths: set[KeyPath]) -> list[NestedKey]:
    return [shortest_key(path) for path in sorted(paths) if path[:-1] not in paths]


def _compare_tensors(
    actual: Tensor, expected: Tensor, path: KeyPath, tolerance: _Tolerance
) -> None:
    is_nested = actual.is_nested or expected.is_nested
    try:
        torch.testing.assert_close(
            actual.unbind(0) if is_nested else actual.as_subclass(Tensor),
            expected.unbind(0) if is_nested else expected.as_subclass(Tensor),
            rtol=tolerance.rtol,
            atol=tolerance.atol,
            equal_nan=tolerance.equal_nan,
        )
    except AssertionError as error:
        heading = f"key {path} does not match. {tolerance.msg}".strip()
        same_shape = is_nested or actual.shape == expected.shape
        raise (AssertionError if same_shape else _ShapeError)(f"{heading}\n{error}") from None
