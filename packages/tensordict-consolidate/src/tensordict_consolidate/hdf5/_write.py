"""Writes entries into a group. A value is planned whole first, so that a refusal writes nothing."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_write_depth
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_consolidate.common.files import PathLike, replacing
from tensordict_consolidate.common.objects import COLUMN, METADATA, split_objects
from tensordict_consolidate.common.streaming import Progress, Source, source_of, unread_entries
from tensordict_consolidate.hdf5._format import (
    FILE_OPTIONS,
    NUMPY_DTYPES,
    STACK_ATTRIBUTE,
    STRING_ATTRIBUTE,
    GroupFacts,
    h5py,
    name_of,
    store_entry_facts,
    stored_dtype,
)
from tensordict_consolidate.hdf5._objects import Encoded, encode, encode_shared, values_checksum
from tensordict_core import TensorCollection, UnbatchedTensor

_FILTER_OPTIONS = frozenset({"compression", "compression_opts", "shuffle"})
_DATASET_OPTIONS = _FILTER_OPTIONS | {
    "chunks",
    "dapl",
    "dcpl",
    "fill_time",
    "fletcher32",
    "maxshape",
    "rdcc_nbytes",
    "rdcc_nslots",
    "rdcc_w0",
    "scaleoffset",
    "track_times",
}
_MAX_DIMS = 32


class Zeros(NamedTuple):
    """A tensor that needs no write, because HDF5 reads what was never written as zeros."""

    dtype: torch.dtype
    shape: Size


class _Objects(NamedTuple):
    encoded: Encoded
    values: list[Any]
    stack_size: Size | None
    facts: dict[str, Any]


class _Group(NamedTuple):
    facts: GroupFacts
    # The plan of each entry.
    entries: dict[str, Any]


Plan = Source | Zeros | _Objects | _Group


def plan(value: Any, path: KeyPath, parent_ndim: int, with_data: bool = True) -> Plan:
    """Return how to write an entry. Without data, its tensors become zeros.

    Raises:
        UnstorableError: If HDF5 cannot hold it, or some entry below it.
    """
    if isinstance(value, TensorCollection):
        check_write_depth(len(path))
        _check_shape(value._batch_size, path)
        return (
            _plan_objects(value, path, parent_ndim)
            if value._is_objects
            else _plan_group(value, path, with_data)
        )
    if isinstance(value, Tensor):
        if value.is_nested or isinstance(value, UnbatchedTensor):
            kind = "a nested" if value.is_nested else "an unbatched"
            raise UnstorableError(f"Cannot store {show_key(path)}: HDF5 cannot hold {kind} tensor.")
        if with_data or not value.is_meta:
            check_storable(value, path)
        value = source_of(value)
    assert isinstance(value, (Source, Zeros))
    _check_shape(value.shape, path)
    return value if with_data else Zeros(value.dtype, value.shape)


def _check_shape(shape: Size, path: KeyPath) -> None:
    if len(shape) > _MAX_DIMS or min(shape, default=0) < 0:
        raise UnstorableError(f"Cannot store {show_key(path)}, of shape {list(shape)}, in HDF5.")


def _plan_group(node: TensorCollection, path: KeyPath, with_data: bool) -> _Group:
    if node._stack_dim is not None:
        _check_members_alike(node, path)
    entries = unread_entries(node)
    ndim = len(node._batch_size)
    planned = {key: plan(entry, (*path, key), ndim, with_data) for key, entry in entries.items()}
    return _Group(GroupFacts(node._batch_size, node._names), planned)


def _check_members_alike(stack: TensorCollection, path: KeyPath) -> None:
    outline = stack._outline()
    for key in stack._all_keys():
        if key not in outline or -1 in getattr(outline[key], "shape", ()):
            raise UnstorableError(
                f"Cannot store {show_key((*path, key))} in HDF5: the members of the lazy stack "
                "do not all have it in one shape."
            )


def _plan_objects(column: Any, path: KeyPath, parent_ndim: int) -> _Objects:
    size, facts = column._batch_size, dict[str, Any]()
    kind, values = split_objects(column)
    if kind == COLUMN:
        return _Objects(encode(values, size, path), values, size, facts)
    if kind == METADATA:
        facts["meta_data"] = True
    if size[parent_ndim:]:
        facts["extra_dims"] = list(size[parent_ndim:])
    return _Objects(encode_shared(values[0], path), values, None, facts)


@dataclass(frozen=True)
class Writer:
    """Carries out plans.

    Attributes:
        options: For ``h5py.Group.create_dataset``.
        checksum: Whether each dataset gets one.
    """

    options: Mapping[str, Any]
    checksum: bool = False
    progress: Progress = None

    def __post_init__(self) -> None:
        if unknown := sorted(self.options.keys() - _DATASET_OPTIONS):
            raise TypeError(
                f"Unexpected keyword arguments {unknown}. "
                f"The options of a dataset are {sorted(_DATASET_OPTIONS)}."
            )

    def write(self, group: Any, name: str, entry: Plan) -> None:
        """Create the dataset or the group ``name``."""
        if isinstance(entry, _Group):
            self.fill(group.create_group(name, track_order=True), entry)
        elif isinstance(entry, _Objects):
            self._objects(group, name, entry)
        else:
            self._tensor(group, name, entry)

    def fill(self, group: Any, entry: _Group) -> None:
        """Write the facts and the entries of an empty group."""
        entry.facts._replace(checksum=self.checksum).store(group)
        for key, below in entry.entries.items():
            self.write(group, name_of(key), below)

    def _tensor(self, group: Any, name: str, source: Source | Zeros) -> None:
        shape, dtype = tuple(source.shape), stored_dtype(source.dtype)
        # HDF5 has no chunks, and so no filters, for a scalar or an empty dataset.
        options = self.options if shape and (0 not in shape or "maxshape" in self.options) else {}
        dataset = group.create_dataset(name, shape, dtype, **options)
        facts: dict[str, Any] = {} if source.dtype in NUMPY_DTYPES else {"dtype": str(source.dtype)}
        if isinstance(source, Source):
            crc = 0
            for window, data in source.pieces():
                rest = (-1, *shape[len(window) :]) if window else shape
                dataset[(*window, ...)] = np.frombuffer(data, dtype).reshape(rest)
                crc = zlib.crc32(data, crc) if self.checksum else 0
                if self.progress is not None:
                    self.progress(len(data))
            if self.checksum:
                facts["crc32"] = crc
        store_entry_facts(dataset, facts)

    def _objects(self, group: Any, name: str, entry: _Objects) -> None:
        (array, encoding), facts = entry.encoded, dict(entry.facts)
        filters = _FILTER_OPTIONS.intersection(self.options) if array.ndim and array.size else ()
        options = {option: self.options[option] for option in filters}
        dataset = group.create_dataset(name, data=array, dtype=array.dtype, **options)
        if entry.stack_size is not None:
            dataset.attrs[STACK_ATTRIBUTE] = np.array(entry.stack_size, np.int64)
        elif type(entry.values[0]) is str and encoding is None:
            dataset.attrs[STRING_ATTRIBUTE] = True
        if encoding is not None:
            facts["encoding"] = encoding
        if self.checksum:
            facts["crc32"] = values_checksum(entry.values)
        store_entry_facts(dataset, facts)


def write_h5(
    data: TensorCollection,
    filename: PathLike,
    *,
    atomic: bool = True,
    checksum: bool = False,
    progress: Progress = None,
    **options: Any,
) -> None:
    """Write any container to an HDF5 file in bounded memory, and close the file.

    Args:
        data: Any tensordict or tensorclass.
        filename: The file. The new one is written beside it, and takes its name at the end.
        atomic: Sync it to the disk before that.
        checksum: Store checksums for ``from_h5(verify=True)``.
        progress: Called with the number of bytes after each write.
        **options: Those of ``h5py.Group.create_dataset``.

    Raises:
        UnstorableError: If HDF5 cannot hold an entry. An existing file is left as it was.
        TypeError: If an option is unknown.
    """
    write_plan(plan(data, (), 0), filename, Writer(options, checksum, progress), sync=atomic)


def write_plan(root: Plan, filename: PathLike, writer: Writer, sync: bool) -> None:
    """Make a file that holds ``root``, and put it in the place of ``filename``."""
    if not isinstance(root, _Group):
        raise UnstorableError("An HDF5 file holds a tensordict, not one non-tensor entry.")
    with replacing(filename, sync=sync) as draft, h5py().File(draft, "w", **FILE_OPTIONS) as file:
        writer.fill(file, root)
