"""Tells whether tensors share memory, so that a write can read its source as it was.

The answers err on the side of sharing: views of unlike shapes that interleave count as overlapping.
That costs a copy, and never a wrong value.
"""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tensordict_core._node.protocol import ORDINARY
from tensordict_core._torch_private import in_transform, is_compiling

_storage = Tensor.untyped_storage
_address, _is_resizable = UntypedStorage.data_ptr, UntypedStorage.resizable


def overlaps_itself(leaf: Tensor) -> bool:
    """Tell whether several elements lie at one address, as those of an expanded tensor do."""
    return any(size > 1 and not step for size, step in zip(leaf.shape, leaf.stride(), strict=True))


def has_addresses() -> bool:
    """Tell whether tensors can say where they lie. In a graph or a transform they cannot."""
    return not (is_compiling() or in_transform())


def are_separate(tensors: Sequence[Tensor], read: Sequence[Tensor] = ()) -> bool:
    """Tell quickly whether ordinary tensors have data, and share none. False may be a mistake.

    Those that are only ``read`` may share theirs with each other.

    Raises:
        RuntimeError: If one has no storage, as a sparse tensor has not.
    """
    storages = set(map(_storage, tensors))
    count = len(tensors)
    if read:
        others = set(map(_storage, read))
        storages, count = storages | others, count + len(others)
    each_has_one = len(storages) == count
    # A storage that can be resized owns its memory. One that is lent can lie anywhere.
    if each_has_one and all(map(_is_resizable, storages)):
        return all(map(_address, storages))
    files = list(filter(None, _file_of_each(storages)))
    if len(set(files)) != len(files):
        return False
    if each_has_one:
        return len(files) == count or _lie_apart(storages)
    tensors = [*tensors, *read]
    if not all(map(Tensor.is_contiguous, tensors)):
        return _lie_apart(storages) and _take_turns(tensors, len(storages))
    return _follow_each_other(list(map(Tensor.data_ptr, tensors)), [t.nbytes for t in tensors])


def _take_turns(tensors: Sequence[Tensor], storages: int) -> bool:
    """Tell whether the views of each storage have one form, and interleave as columns do."""
    groups: dict[Any, list[Any]] = {}
    for view in tensors:
        form = _storage(view), view.shape, view.stride(), view.itemsize
        groups.setdefault(form, []).append(view.storage_offset())
    if len(groups) != storages:
        return False
    for (_, shape, strides, _), starts in groups.items():
        # Each view is runs of adjacent elements, which start at multiples of a period.
        run, period = 1, 0
        for step, size in sorted(zip(strides, shape)):
            if step == run and not period:
                run *= size
            elif size > 1:
                period = math.gcd(period, step)
        places = sorted([start % period for start in starts] if period else starts)
        ends = places[1:] + [places[0] + period] * bool(period)
        if len(starts) > 1 and min(map(operator.sub, ends, places)) < run:
            return False
    return True


def file_of(storage: UntypedStorage) -> object:
    """Return what names the file that a storage maps. Two mappings share it, but no address."""
    return getattr(storage, "file_identity", None)


def _file_of_each(storages: Iterable[UntypedStorage]) -> Iterable[object]:
    return map(getattr, storages, itertools.repeat("file_identity"), itertools.repeat(None))


def _files(storages: Iterable[UntypedStorage]) -> set[object]:
    return set(_file_of_each(storages))


def _lie_apart(storages: set[UntypedStorage]) -> bool:
    return _follow_each_other(list(map(_address, storages)), map(UntypedStorage.nbytes, storages))


def _follow_each_other(starts: list[int], sizes: Iterable[int]) -> bool:
    stops = sorted(map(operator.add, starts, sizes))
    return all(starts) and all(map(operator.le, stops, sorted(starts)[1:]))


def are_apart(targets: list[Tensor], values: list[Tensor]) -> bool:
    """Tell whether ordinary values have data, of which no write into the targets changes any."""
    read = set(map(_storage, values))
    if all(map(_is_resizable, read)):
        if all(map(_address, read)) and read.isdisjoint(map(_storage, targets)):
            return True
    elif read.isdisjoint(written := set(map(_storage, targets))):
        theirs, mine = _files(read), _files(written)
        if (theirs & mine) - {None}:
            return False
        if None not in theirs | mine or _lie_apart(read | written):
            return True
    elif (_files(read - written) & _files(written)) - {None}:
        return False
    if are_separate(targets + values):
        return True
    return not any(value.is_meta for value in values) and not overlapping(targets, values)


def _span(storage: UntypedStorage) -> tuple[int, int]:
    start = _address(storage)
    return start, start + storage.nbytes()


def _extent(leaf: Any) -> tuple[int, int]:
    """Return the address of the first byte of any tensor, and that after its last."""
    is_ordinary = type(leaf) in ORDINARY
    if not is_ordinary and hasattr(leaf, "__tensor_flatten__"):
        # It wraps others, of which the first holds the values.
        return _extent(getattr(leaf, leaf.__tensor_flatten__()[0][0]))
    is_plain = is_ordinary or type(leaf).__torch_dispatch__ is _PLAIN_DISPATCH
    if not is_plain or leaf.layout is not torch.strided:
        return id(leaf), id(leaf) + 1
    if leaf.is_nested:
        return _span(leaf.untyped_storage())
    start = leaf.data_ptr()
    if not start or leaf.is_contiguous():
        return start, start and start + leaf.nbytes
    strides = leaf.stride()
    last = sum(map(operator.mul, leaf.shape, strides)) - sum(strides)
    return start, start + (last + 1) * leaf.itemsize


_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def window(leaf: Tensor) -> Any:
    """Return what two tensors have in common exactly if they show the same elements."""
    start, stop = _extent(leaf)
    if start == stop:
        return id(leaf)
    if leaf.is_nested or leaf.layout is not torch.strided:
        return start, stop, leaf.dtype
    return start, leaf.device, leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()


def windows(leaves: Sequence[Tensor]) -> list[Any]:
    """Return a mark for each tensor that is equal where ``window`` is, in fewer steps."""
    try:
        if ORDINARY.issuperset(map(type, leaves)):
            starts = list(map(Tensor.data_ptr, leaves))
            counts = Counter(starts)
            return [at if counts[at] == 1 else window(leaf) for at, leaf in zip(starts, leaves)]
    except RuntimeError:
        pass  # A sparse tensor has no address.
    return list(map(window, leaves))


def same_window(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors are known to show the same elements."""
    return has_addresses() and bool(window(first) == window(second))


def any_overlap(leaves: Sequence[Tensor]) -> bool:
    """Tell whether two of these share memory."""
    extents = sorted([extent for extent in map(_extent, leaves) if extent[0] != extent[1]])
    return any(second[0] < first[1] for first, second in itertools.pairwise(extents))


def overlapping(targets: Sequence[Tensor], values: Sequence[Tensor]) -> list[int]:
    """Return the positions of the values that writing into the targets could change."""
    if not has_addresses():
        return list(range(len(values))) if targets else []
    extents = sorted(map(_extent, targets))
    starts = [start for start, _ in extents]
    reach = list(itertools.accumulate([stop for _, stop in extents], max))
    written = set(map(_mapping, targets)) - {None}
    files = _files(written)
    return [
        at
        for at, (start, stop) in enumerate(map(_extent, values))
        if ((before := bisect_left(starts, stop)) and reach[before - 1] > start)
        or (files and (read := _mapping(values[at])) not in written and file_of(read) in files)
    ]


def _mapping(leaf: Tensor) -> Any:
    """Return the storage of a tensor that lies in a file, or else ``None``."""
    if type(leaf) not in ORDINARY or leaf.layout is not torch.strided:
        return None
    return storage if file_of(storage := _storage(leaf)) else None


def independent(targets: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    """Return a value for each target, with a copy of each that one of the writes could change.

    A value that is its own target needs none: each element is read just before it is written.
    """
    safe, exact = list(values), has_addresses()
    copies: dict[int, Tensor] = {}
    for at in overlapping(targets, values):
        value = values[at]
        if not exact:
            safe[at] = value.clone()
        elif not same_window(value, targets[at]):
            if id(value) not in copies:
                copies[id(value)] = value.clone()
            safe[at] = copies[id(value)]
    return safe
