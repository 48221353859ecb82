"""Pickles the tensors of one tree together.

torch writes the whole storage for each view of it. Here a storage is written once if its views
cover it, and otherwise only the views are.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from pickle import PickleBuffer
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tensordict_core._jagged import jagged_from_parts
from tensordict_core._node.tree import split
from tensordict_core._unbatched import UnbatchedTensor

# A leaf loads as a tensor, or as a tuple that starts with one of these. Only version 1 has _RAW.
_RAW, _VIEW, _JAGGED, _UNBATCHED, _PARAMETER = range(5)
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Leaves:
    """Distinct tensors, which unpickle as a list.

    It is a class so that multiprocessing can be told to treat it in its own way.

    Args:
        tensors: The tensors.
        raw: Memory may go as plain bytes. ``torch.save`` needs real tensors, for ``map_location``.
    """

    def __init__(self, tensors: list[Tensor], raw: bool) -> None:
        self.tensors, self._raw = tensors, raw

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return rebuild_leaves, (_records(self.tensors, self._raw, handles=False),)


def _reduce_for_a_process(leaves: Leaves) -> tuple[Any, ...]:
    # torch moves what it sends to shared memory.
    copies = {id(leaf): leaf.clone() for leaf in lent_leaves(leaves.tensors)}
    tensors = [copies.get(id(leaf), leaf) for leaf in leaves.tensors]
    return rebuild_leaves, (_records(tensors, raw=False, handles=True),)


ForkingPickler.register(Leaves, _reduce_for_a_process)
torch.serialization.add_safe_globals([UnbatchedTensor])


def _records(tensors: list[Tensor], raw: bool, handles: bool) -> list[Any]:
    """Return what to pickle for each tensor.

    Args:
        tensors: No two are the same object.
        raw: Memory on the CPU may go as a plain buffer.
        handles: Shared and CUDA memory goes as a handle, and so must not be copied.
    """
    records: list[Any] = list(tensors)
    by_storage: dict[int, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if type(tensor) is Tensor and (tensor.is_conj() or tensor.is_neg()):
            # These are flags on a view, which multiprocessing would drop.
            resolved = tensor.detach().resolve_conj().resolve_neg()
            records[at] = resolved.requires_grad_(tensor.requires_grad)
        elif not _is_plain(tensor):
            records[at] = _special(tensor, raw, handles)
        elif not (handles and tensor.is_shared()):
            by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(at)
    for address, places in by_storage.items():
        views = [tensors[at] for at in places]
        storage = views[0].untyped_storage()
        if not address or sum([view.nbytes for view in views]) < storage.nbytes():
            made = [_own(_compacted(view, raw), raw) for view in views]
        elif len(views) == 1 or handles:
            made = [_own(view, raw) for view in views]
        else:
            made = _over_one_base(views, raw)
        for at, record in zip(places, made, strict=True):
            records[at] = record
    return records


def _is_plain(tensor: Tensor) -> bool:
    """Tell whether dtype, shape, strides and values are all that there is to a tensor."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.__dict__)
    )


def _special(tensor: Tensor, raw: bool, handles: bool) -> Any:
    is_jagged = type(tensor) is not Tensor and tensor.layout is torch.jagged
    if (is_jagged or isinstance(tensor, UnbatchedTensor)) and isinstance(tensor, nn.Parameter):
        return _PARAMETER, [_special(tensor.detach(), raw, handles)], tensor.requires_grad
    if isinstance(tensor, UnbatchedTensor):
        plain = tensor.detach().as_subclass(Tensor).requires_grad_(tensor.requires_grad)
        return _UNBATCHED, _records([plain], raw, handles), tensor.batch_size
    if is_jagged:
        level, parts = split(tensor, compact=not handles)
        values, *bounds = parts.values()
        values = values.detach().requires_grad_(tensor.requires_grad)
        return _JAGGED, _records([values, *bounds], raw, handles), level.dim
    return tensor


def _compacted(view: Tensor, raw: bool) -> Tensor:
    """Return the values of a view without the rest of its storage."""
    if raw and _goes_raw(view):
        return view
    distinct = view.detach()[tuple([slice(None if step else 1) for step in view.stride()])]
    return distinct.clone().expand(view.shape).detach().requires_grad_(view.requires_grad)


def _goes_raw(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad


def _own(tensor: Tensor, raw: bool) -> Any:
    """Return the record of a tensor that needs no other."""
    if not (raw and _goes_raw(tensor)):
        return tensor
    return _in_pickles.get(id(tensor)) or _in_pickles.setdefault(id(tensor), _Bytes(tensor))


class _Bytes:
    """A contiguous tensor on the CPU, pickled without torch's own, far slower, serialization."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        tensor = self._tensor
        data = bytes_to_pickle(tensor, protocol)
        return rebuild_bytes, (data, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))


def bytes_to_pickle(tensor: Tensor, protocol: int) -> PickleBuffer | bytes:
    """Return the memory of a contiguous CPU tensor, which cannot move while a buffer shows it."""
    # Not through NumPy, which lacks some dtypes and would leave the storage unable to grow.
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return PickleBuffer(_lent.setdefault(id(memory), memory)) if protocol >= 5 else memory.raw


# A pickler keeps these alive, so a tensor that two containers hold is written once.
_in_pickles: WeakValueDictionary[int, _Bytes] = WeakValueDictionary()
# The memory that out-of-band buffers show.
_lent: WeakValueDictionary[int, Any] = WeakValueDictionary()


def lent_leaves(leaves: Iterable[Tensor]) -> list[Tensor]:
    """Return the leaves whose memory must not move, because the buffers of a pickle show it."""
    lent = {memory.owner.untyped_storage().data_ptr() for memory in list(_lent.values())}
    if not (lent := lent - {0}):
        return []
    movable = [leaf for leaf in leaves if _is_plain(leaf) and not leaf.is_shared()]
    return [leaf for leaf in movable if leaf.untyped_storage().data_ptr() in lent]


def rebuild_bytes(data: Any, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor over ``data``, or over a copy if that is read-only."""
    memory = memoryview(data)
    if memory.readonly or not memory.nbytes:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        if tensor.nbytes != memory.nbytes:
            raise ValueError(f"{memory.nbytes} bytes are no {dtype} of shape {list(shape)}.")
        ctypes.memmove(tensor.data_ptr(), bytes(data), memory.nbytes)
        return tensor
    flat = torch.frombuffer(data, dtype=DTYPES[dtype])
    return flat if len(shape) == 1 and flat.shape == shape else flat.view(shape)


def _over_one_base(views: list[Tensor], raw: bool) -> list[Any]:
    """Return records that name their common storage, which the pickler then writes once."""
    first = views[0]
    memory = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    base = [_own(memory, raw)]
    return [
        _own(_compacted(view, raw), raw)
        if view.requires_grad
        else (
            _VIEW,
            base,
            _DTYPE_NAMES[view.dtype],
            view.storage_offset(),
            view.shape,
            view.stride(),
        )
        for view in views
    ]


def rebuild_leaves(records: list[Any]) -> list[Tensor]:
    """Return the tensors that ``records`` describe."""
    return [_rebuilt(record) if type(record) is tuple else record for record in records]


def _rebuilt(record: tuple[Any, ...]) -> Tensor:
    kind, content = record[:2]
    if kind == _RAW:
        return rebuild_bytes(content, *record[2:])
    content[:] = parts = rebuild_leaves(content)  # Views share this list, and so one base.
    if kind == _PARAMETER:
        return nn.Parameter(parts[0], record[2])
    if kind == _UNBATCHED:
        return UnbatchedTensor(parts[0], record[2])
    if kind == _JAGGED:
        return jagged_from_parts(parts[0], parts[1], parts[2] if parts[2:] else None, record[2])
    dtype, base = DTYPES[record[2]], parts[0]
    whole = base[: base.numel() // dtype.itemsize * dtype.itemsize].view(dtype)
    # as_strided checks the bounds, where set_ would grow the storage.
    return whole.as_strided(record[4], record[5], record[3]).detach()
