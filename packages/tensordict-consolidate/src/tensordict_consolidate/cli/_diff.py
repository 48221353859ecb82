"""Compares two stored tensordicts, one window of one leaf at a time."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensordict_consolidate.cli._report import describe
from tensordict_consolidate.common.dtypes import byte_view
from tensordict_consolidate.common.errors import KeyPath, brief, show_key
from tensordict_consolidate.common.ragged import jagged_values
from tensordict_consolidate.common.streaming import Source, source_of, unread_entries, windows
from tensordict_consolidate.common.values import encode_value
from tensordict_core.backend import IndexView, Kind, Node, is_dense_tensor, same_object, split

# ``key``, ``kind``, and what ``line`` shows of that kind.
Difference: TypeAlias = dict[str, Any]

# Values are compared as float64 or complex128, whatever they are stored as.
_WIDEST_ITEM = 16


class Comparison(NamedTuple):
    """Values differ if ``|first - second| > atol + rtol * |second|``. NaN equals NaN."""

    rtol: float
    atol: float
    progress: Callable[[int], object]

    def entries(self, first: Any, second: Any, key: KeyPath) -> Iterator[Difference]:
        """Yield what differs between two entries. ``None`` stands for one that is missing."""
        if first is None or second is None:
            yield _difference(key, "missing", only_in="second" if first is None else "first")
        elif (kind := _kind(first)) != _kind(second):
            yield _difference(key, "kind", first=kind, second=_kind(second))
        elif kind == "tensordict":
            yield from self._levels(first, second, key)
        elif kind == "non_tensor":
            yield from _objects(first, second, key)
        else:
            yield from self._tensors(first, second, key)

    def _levels(self, first: Any, second: Any, key: KeyPath) -> Iterator[Difference]:
        sizes = list(first._batch_size), list(second._batch_size)
        if sizes[0] != sizes[1]:
            yield _difference(key, "batch_size", first=sizes[0], second=sizes[1])
        elif first.names != second.names:
            yield _difference(key, "names", first=first.names, second=second.names)
        dim = second._stack_dim if first._stack_dim is None else first._stack_dim
        if dim is None:
            mine, theirs = unread_entries(first), unread_entries(second)
            for name in {**mine, **theirs}:
                yield from self.entries(mine.get(name), theirs.get(name), (*key, name))
        elif min(map(len, sizes)) > dim:
            pairs = itertools.zip_longest(_members(first, dim), _members(second, dim))
            for at, (mine, theirs) in enumerate(pairs):
                yield from self.entries(mine, theirs, (*key, at))

    def _tensors(self, first: Any, second: Any, key: KeyPath) -> Iterator[Difference]:
        (mine, my_rows), (theirs, their_rows) = _dense_values(first), _dense_values(second)
        shapes = _shape(first), _shape(second)
        if shapes[0] != shapes[1] or not np.array_equal(my_rows, their_rows):
            yield _difference(key, "shape", first=shapes[0], second=shapes[1])
        elif first.dtype != second.dtype:
            yield _difference(key, "dtype", first=str(first.dtype), second=str(second.dtype))
        else:
            count, largest = 0, 0.0
            for gaps in self._gaps(mine, theirs):
                count, largest = count + gaps.size, max(largest, gaps.max(initial=0).item())
            if count:
                total = mine.shape.numel()
                finite = largest if math.isfinite(largest) else None
                yield _difference(key, "values", count=count, total=total, largest=finite)

    def _gaps(self, first: Source, second: Source) -> Iterator[Any]:
        """Yield, as arrays, the distances between the values that are not close."""
        for window in windows(first.shape, _WIDEST_ITEM):
            mine, theirs = first.read(window), second.read(window)
            if not np.array_equal(byte_view(mine), byte_view(theirs)):
                yield self._not_close(mine.flatten(), theirs.flatten())
            self.progress(mine.nbytes)

    def _not_close(self, first: Tensor, second: Tensor) -> Any:
        if first.is_floating_point() or first.is_complex():
            wide = torch.complex128 if first.is_complex() else torch.float64
            first, second = first.to(wide), second.to(wide)
            far = ~torch.isclose(first, second, self.rtol, self.atol, equal_nan=True)
            return (first[far] - second[far]).abs().nan_to_num(math.inf, math.inf).numpy()
        # As floats, two large integers could be equal. As uint64, their distance is exact.
        mine, theirs = first.numpy(), second.numpy()
        gaps = np.maximum(mine, theirs).astype("u8") - np.minimum(mine, theirs).astype("u8")
        return gaps[gaps > self.atol + self.rtol * np.abs(theirs.astype("f8"))]


def _difference(key: KeyPath, kind: str, **facts: Any) -> Difference:
    return {"key": list(key), "kind": kind, **facts}


def _kind(entry: Any) -> str:
    if isinstance(entry, Node):
        return "non_tensor" if entry._is_objects else "tensordict"
    return "tensor" if isinstance(entry, Source) or is_dense_tensor(entry) else split(entry)[0].kind


def _members(node: Any, dim: int) -> Iterable[Any]:
    if node._stack_dim == dim:
        return list(node._members())
    return (IndexView(node, (*[slice(None)] * dim, at)) for at in range(node._batch_size[dim]))


def _dense_values(leaf: Any) -> tuple[Source, Any]:
    """Return the values of any tensor, and the sizes of its rows if it is ragged."""
    if _kind(leaf) == "tensor":
        return leaf if isinstance(leaf, Source) else source_of(leaf), ()
    level, parts = split(leaf)
    if level.kind == Kind.UNBATCHED:
        return source_of(parts["data"]), ()
    if level.kind == Kind.NESTED:
        return source_of(parts["values"]), parts["sizes"].numpy()
    values, lengths = jagged_values(leaf)
    return source_of(values), lengths.numpy()


def _shape(leaf: Any) -> list[int]:
    return list(leaf.shape if _kind(leaf) == "tensor" else describe(leaf)["shape"])


def _objects(first: Any, second: Any, key: KeyPath) -> Iterator[Difference]:
    if first._batch_size != second._batch_size and not (
        first._is_shared_object and second._is_shared_object
    ):
        sizes = {"first": list(first._batch_size), "second": list(second._batch_size)}
        yield _difference(key, "shape", **sizes)
        return
    columns = [entry for entry in (first, second) if not entry._is_shared_object]
    total = columns[0]._batch_size.numel() if columns else 1
    mine, theirs = (
        itertools.repeat(entry.data, total) if entry._is_shared_object else split(entry)[1]["cells"]
        for entry in (first, second)
    )
    unequal = (pair for pair in zip(mine, theirs, strict=True) if not _same_object(*pair))
    for one, other in unequal:  # The first pair is shown, and the count uses up the rest.
        shown = {"first": brief(one), "second": brief(other)}
        yield _difference(key, "values", count=1 + sum(1 for _ in unequal), total=total, **shown)


def _same_object(first: Any, second: Any) -> bool:
    if same_object(first, second, exact=True):
        return True
    # Encoded, a NaN equals a NaN, at whatever depth. As text, 1 is not True.
    one, other = (encode_value(value, allow_pickle=True) for value in (first, second))
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def line(difference: Difference, first: str, second: str) -> str:
    """Return one difference as text."""
    kind = difference["kind"]
    if kind == "missing":
        text = f"missing in {second if difference['only_in'] == 'first' else first}"
    elif kind == "values":
        text = f"{difference['count']} of {difference['total']} values differ"
        if "largest" in difference:
            largest = difference["largest"]
            text += ", by NaN or infinity" if largest is None else f", by up to {largest:.6g}"
        else:
            pair = f"{difference['first']} against {difference['second']}"
            text = pair if difference["total"] == 1 else f"{text}, first {pair}"
    elif difference["first"] == difference["second"]:
        text = "the shapes of its rows differ"
    else:
        text = f"{kind} {difference['first']} against {difference['second']}".replace("torch.", "")
    return f"{show_key(difference['key'])}: {text}"
