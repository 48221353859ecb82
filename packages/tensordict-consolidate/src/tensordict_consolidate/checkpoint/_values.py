"""Nested state as JSON and a table of tensors, with its exact types and without pickle."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.checkpoint._file import CHECKSUMS, CheckpointFile
from tensordict_consolidate.common.checks import check_write_depth
from tensordict_consolidate.common.dtypes import DTYPES, as_bytes, check_storable, is_wrapper
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_consolidate.common.streaming import Source, source_of, unread_entries
from tensordict_consolidate.common.values import decode_value, encode_value, is_numpys_own
from tensordict_consolidate.formats.safetensors_file import METADATA, check_tensor
from tensordict_consolidate.formats.safetensors_structure import tree_of_names
from tensordict_core import NonTensorData, TensorDict
from tensordict_core.backend import (
    Kind,
    Level,
    Node,
    build,
    class_name,
    is_dense_tensor,
    is_dtensor,
    split,
    spread_like,
)

_HUGE_BYTES = 4 << 20
_ATOMS = frozenset({str, int, float, bool, type(None)})
_SEQUENCES = {cls.__name__: cls for cls in (list, tuple, collections.deque)}
_MAPPINGS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
}
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, str, list, dict, set)}


class Encoder:
    """Takes state apart.

    Args:
        snapshot: Copy each tensor to the CPU at once, so that the original may change.

    Attributes:
        tensors: What to write, by name.
        sharded: The ``DTensor`` leaves, by name.
    """

    def __init__(self, snapshot: bool) -> None:
        self._snapshot = snapshot
        self.tensors: dict[str, Source] = {}
        self.sharded: dict[str, Tensor] = {}
        self._taken = {METADATA, CHECKSUMS}
        # What is kept for each tensor is flat tuples, which the garbage collector stops tracking.
        # Thousands of lists would start a full collection, which takes longer than the save.
        self._seen: dict[Any, Sequence[Any]] = {}
        self._alive: list[Tensor] = []  # Their memory must not be used again meanwhile.

    def encode(self, value: Any, key: KeyPath) -> Sequence[Any]:
        """Return ``[tag, ...]``, which ``Decoder.decode`` undoes."""
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            return self._tensor(value, key)
        check_write_depth(len(key))
        kind, name = type(value), type(value).__name__
        if isinstance(value, Source):
            return self.add(value, key)
        if isinstance(value, Tensor) and value.layout is torch.sparse_coo:
            parts = value._indices(), value._values(), value.shape, value.is_coalesced()
            return ["sparse", self.encode(parts, key)]
        if is_dense_tensor(value):
            return self._tensor(value, key)
        if isinstance(value, (Node, Tensor)):
            return self._level(value, key)
        if kind is np.ndarray and f"torch.{value.dtype}" in DTYPES and is_numpys_own(value.dtype):
            # An array that is contiguous may still have strides, or a C type, that torch refuses.
            flat = np.frombuffer(np.require(value, None, ["C", "A", "W"]), value.dtype.str)
            return ["array", self._tensor(torch.from_numpy(flat).view(value.shape), key)]
        if kind in (list, tuple) and _ATOMS.issuperset(map(type, value)):
            return ["value", encode_value(value, key)]
        if _SEQUENCES.get(name) is kind:
            items = [self.encode(item, (*key, at)) for at, item in enumerate(value)]
            return [name, getattr(value, "maxlen", None), *items]
        if isinstance(value, collections.OrderedDict) and hasattr(value, "_metadata"):
            return self._mapping("OrderedDict", self.encode(value._metadata, key), value, key)
        factory = getattr(value, "default_factory", None)
        if _MAPPINGS.get(name) is kind and factory in (None, *_FACTORIES.values()):
            return self._mapping(name, factory and factory.__name__, value, key)
        if hasattr(value, "state_dict"):
            raise UnstorableError(
                f"Cannot store {show_key(key)}: give this {name} a name of its own at the top of "
                "the checkpoint, where it can be restored in place."
            )
        return ["value", encode_value(value, key)]

    def _mapping(self, tag: str, extra: Any, value: Mapping[Any, Any], key: KeyPath) -> list[Any]:
        names = [encode_value(name, key) for name in value]
        items = [self.encode(item, (*key, name)) for name, item in value.items()]
        return [tag, extra, names, *items]

    def _level(self, entry: Any, key: KeyPath) -> list[Any]:
        level, parts = split(entry, read=False, compact=True)
        if level.kind in Kind.OBJECTS:
            parts = {"cells": list(parts["cells"])}
        elif level.kind == Kind.DENSE:
            parts = unread_entries(entry)
        fields = list(level._replace(cls=level.cls and class_name(level.cls)))
        return self._mapping("level", encode_value(fields), parts, key)

    def _tensor(self, tensor: Tensor, key: KeyPath) -> Sequence[Any]:
        check_storable(tensor, key)
        if is_dtensor(tensor):
            identity: Any = id(tensor)
        elif is_wrapper(tensor):
            raise UnstorableError(f"Cannot store {show_key(key)}: it is a {type(tensor).__name__}.")
        else:
            view = *tensor.shape, *tensor.stride(), tensor.is_conj(), tensor.is_neg()
            identity = tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, *view
        if identity not in self._seen:
            plain = tensor.detach() if tensor.requires_grad else tensor
            self._seen[identity] = self.add(source_of(plain), key)
            self._alive.append(tensor)
        return self._seen[identity]

    def add(self, source: Source, key: KeyPath) -> Sequence[Any]:
        """Take a dense tensor, under a name of its own that is made from its key."""
        name = ".".join(map(str, key)).encode(errors="backslashreplace").decode()
        while name in self._taken:
            name += f"#{len(self._taken)}"
        self._taken.add(name)
        device = "cpu" if source.tensor is None else str(source.tensor.device)
        record = name, str(source.dtype), tuple(source.shape), device
        if self._snapshot:
            source = source_of(source.read(()).to("cpu", copy=True))
        if is_dtensor(source.tensor):
            self.sharded[name] = source.read(())
            return ("sharded", *record)
        try:
            check_tensor(name, source, key)
        except UnstorableError:  # Such as complex128, which safetensors lacks.
            source = source_of(as_bytes(source.read(())))
        self.tensors[name] = source
        return ("tensor", *record)


class Decoder:
    """Puts state together again.

    Attributes:
        sharded: The tensors that it has allocated and ``read_shards`` has yet to fill, by name.
    """

    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        self.sharded: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        self._offsets: list[Tensor] = []

    def decode(self, node: list[Any], like: Any = None, borrow: bool = False) -> Any:
        """Undo ``Encoder.encode``.

        Args:
            node: What that returned.
            like: Similar state, whose tensors say where and how to lay out the new ones.
            borrow: Tensors may stay in the file, because the caller is about to copy them.
        """
        tag, extra, *items = node
        if tag == "value":
            return decode_value(extra, self._file.name)
        if tag in ("tensor", "sharded"):
            return self._tensor(node, like, borrow)
        if tag == "array":
            return self.decode(extra).numpy()
        if tag == "sparse":
            indices, values, shape, is_coalesced = self.decode(extra)
            options = {"is_coalesced": is_coalesced, "check_invariants": True}
            return torch.sparse_coo_tensor(indices, values, shape, **options)
        names = range(len(items)) if tag in _SEQUENCES else self.decode(["value", items.pop(0)])
        similar = _items_of(like)
        found = {
            name: self.decode(item, similar.get(name), borrow)
            for name, item in zip(names, items, strict=True)
        }
        if tag == "level":
            level = Level(*self.decode(["value", extra]))
            device = level.device and (torch.device("cpu") if borrow else _available(level.device))
            return build(level._replace(device=device), found, self._offsets)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](found.values(), *([] if extra is None else [extra]))
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES.get(extra), found)
        mapping = _MAPPINGS[tag](found)
        if extra is not None:
            mapping._metadata = self.decode(extra)
        return mapping

    def _tensor(self, node: list[Any], like: Any, borrow: bool) -> Tensor:
        tag, name, dtype, shape, device = node
        dtype, shape = DTYPES[dtype], Size(shape)
        fits = is_dense_tensor(like) and like.layout is torch.strided and like.shape == shape
        saved = None if tag == "sharded" else self._file.tensors[name]
        if saved is not None and (saved.dtype, saved.shape) != (dtype, shape):
            aligned = (
                saved.clone().view(dtype) if saved.numel() else saved.new_empty(0, dtype=dtype)
            )
            saved = aligned.view(shape)
        if saved is not None and borrow and not (fits and is_dtensor(like)):
            return saved
        if name not in self._copies:
            fits = fits and not like.is_meta
            place = like.device if fits else _available(torch.device("cpu" if borrow else device))
            if fits and (is_dtensor(like) or not like.is_contiguous()):
                copy = torch.empty_like(like.detach(), dtype=dtype)
            else:
                copy = _empty(shape, dtype, place)
            if saved is None:
                self.sharded[name] = copy
            else:
                copy.copy_(spread_like(saved, copy))
            self._copies[name] = copy
        return self._copies[name]


def _empty(shape: Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    nbytes = shape.numel() * dtype.itemsize
    if device.type != "cpu" or nbytes < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages, which are quicker to fill for the first time.
    return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(shape).detach()


def _items_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Node):
        return {} if value._is_objects or value._remote else value._parts()
    if isinstance(value, (list, tuple, collections.deque)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _available(device: torch.device) -> torch.device:
    """Return the device on which a tensor was saved, or the CPU if this machine lacks it."""
    here = torch.accelerator.current_accelerator(True) if device.type != "cpu" else None
    is_here = here is not None and here.type == device.type
    if is_here and (device.index or 0) < torch.accelerator.device_count():
        return device
    return torch.device("cpu")


def as_tensordict(value: Any) -> Any:
    """Return state as a tree, for the command line. Any key becomes a string."""
    if isinstance(value, (Node, Tensor)):
        return value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value
    items = _items_of(value)
    if not isinstance(value, Mapping) and _ATOMS.issuperset(map(type, items.values())):
        return NonTensorData(list(value) if type(value) is collections.deque else value)
    entries = {key if type(key) is str else repr(key): item for key, item in items.items()}
    if len(entries) < len(items):  # Such as 0 beside "0".
        entries = {repr(key): item for key, item in items.items()}
    if entries and all(type(item) is Tensor and not item.is_sparse for item in entries.values()):
        return tree_of_names(entries)
    return TensorDict({key: as_tensordict(item) for key, item in entries.items()})
