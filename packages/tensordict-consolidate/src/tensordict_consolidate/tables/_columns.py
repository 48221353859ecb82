"""From a tree to an Arrow table. What a type does not say is a note in the field's metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensordict_consolidate.common.checks import check_write_depth, check_write_size
from tensordict_consolidate.common.dtypes import byte_view, check_storable
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.common.values import encode_value
from tensordict_consolidate.tables._io import pa
from tensordict_core import TensorCollection
from tensordict_core.backend import Entry, Kind, is_branch, is_dense_tensor, split

Path: TypeAlias = tuple[str, ...]
Note: TypeAlias = dict[str, Any]

NOTE_KEY = b"tensordict"
# The dtypes that Arrow has, by its names for them.
ARROW_DTYPES = {
    **{name: getattr(torch, name) for n in (8, 16, 32, 64) for name in (f"int{n}", f"uint{n}")},
    "bool": torch.bool, "halffloat": torch.float16, "float": torch.float32, "double": torch.float64,
}  # fmt: skip
_ARROW_NAMES = {dtype: name for name, dtype in ARROW_DTYPES.items()}


class NoColumnError(UnstorableError, ValueError):
    """An entry cannot become a column of this kind of table."""


def no_column(path: Path, cause: str) -> NoColumnError:
    """Return the error for one entry."""
    return NoColumnError(f"Cannot make a column of {show_key(path)}: {cause}.")


def with_rows(td: Any, several: bool = False) -> Any:
    """Return a container in memory with one batch dimension, or ``several``.

    If it has none, its entries give it one.
    """
    if not is_branch(td):
        raise TypeError(f"Expected a tensordict, got {type(td).__name__}.")
    td = td._snapshot()
    if not td.batch_size:
        td = td._copy().auto_batch_size_(1) if td._keys() else td.expand(0)
    if not td.batch_size or (len(td.batch_size) > 1 and not several):
        advice = "Call reshape(-1)" if td.batch_size else "Its entries need one length"
        raise NoColumnError(
            f"A table needs a tensordict with one batch dimension, and the batch size is "
            f"{list(td.batch_size)}. {advice}."
        )
    return td


def named_entries(
    node: Any, separator: str | None, above: Path = ()
) -> dict[str, tuple[Path, Entry]]:
    """Return the path and the entry of each column. A ``separator`` joins nested keys."""
    if separator == "":
        raise ValueError("separator cannot be empty.")
    found: dict[str, tuple[Path, Entry]] = {}
    for path, entry in _walk(node, above, separator is not None):
        name = (separator or "").join(path[len(above) :])
        if name in found:
            raise no_column(path, f"{show_key(found[name][0])} has the name {name!r} too")
        found[name] = path, entry
    return found


def _walk(node: Any, above: Path, deep: bool) -> Iterator[tuple[Path, Entry]]:
    check_write_depth(len(above))
    for key, entry in node._dense_entries().items():
        if deep and is_branch(entry) and entry._keys():
            yield from _walk(entry, (*above, key), deep)
        else:
            yield (*above, key), entry


def to_arrow(td: TensorCollection) -> Any:
    """Return a ``pyarrow.Table`` with one column for each entry.

    The columns of contiguous tensors on the CPU are views, unless Arrow lacks their dtype. Nested
    keys become structs, features ``fixed_shape_tensor``, and jagged tensors ``large_list``.

    Args:
        td: A container with one batch dimension.

    Raises:
        ValueError: If it has more or fewer, or an entry has no column. The message names it.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, to_arrow
        >>> to_arrow(TensorDict(arm={"angle": torch.ones(2)}, batch_size=[2])).to_pylist()
        [{'arm': {'angle': 1.0}}, {'arm': {'angle': 1.0}}]
    """
    if is_branch(td) and not td.batch_size:
        raise NoColumnError("A table needs one batch dimension, and this tensordict has none.")
    return to_table(with_rows(td))


def to_table(td: Any, separator: str | None = None, for_parquet: bool = False, **note: Any) -> Any:
    """Return the table of a container. ``note`` is added to what it says of itself."""
    td = with_rows(td, several=True)
    fields, arrays = _Columns(len(td), for_parquet).of(td, separator, ())
    if td.ndim > 1:
        note["shape"] = td.batch_size[1:]
    if td._names:
        note["names"] = td._names
    if not fields:
        note["rows"] = len(td)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, _metadata(note, ())))


def _metadata(note: Note, path: Path) -> dict[bytes, str] | None:
    if not note:
        return None
    check_write_size(len(text := json.dumps(note)), path)
    return {NOTE_KEY: text}


class _Columns:
    """Makes columns of one length. Parquet has no struct without fields, and no list of size 0."""

    def __init__(self, rows: int, for_parquet: bool) -> None:
        self._rows, self._for_parquet = rows, for_parquet

    def of(self, node: Any, separator: str | None, above: Path) -> tuple[list[Any], list[Any]]:
        fields, arrays = [], []
        for name, (path, entry) in named_entries(node, separator, above).items():
            array, note = self._column(entry, path)
            fields.append(pa.field(name, array.type, metadata=_metadata(note, path)))
            arrays.append(array)
        return fields, arrays

    def _column(self, entry: Any, path: Path) -> tuple[Any, Note]:
        if is_dense_tensor(entry):
            return self._tensor(entry, path)
        level, parts = split(entry, read=False)
        if level.kind == Kind.UNBATCHED:
            value = encode_value(parts["data"].detach().cpu(), path)
            return pa.nulls(self._rows), {"kind": level.kind, "value": value}
        if isinstance(entry, Tensor):
            if level.kind != Kind.JAGGED or level.dim != 1:
                raise no_column(path, "a nested tensor needs layout=torch.jagged and ragged dim 1")
            if "lengths" in parts:
                parts = split(entry.contiguous())[1]
            values, note = self._tensor(parts["values"], path)
            return pa.LargeListArray.from_arrays(_numbers(parts["offsets"].long()), values), note
        inner = list(level.batch_size[1:])
        note = {"shape": inner} if inner else {}
        if level.kind in Kind.OBJECTS:
            array, more = _objects(entry._flat(), path)
            if level.kind != Kind.COLUMN or array.null_count or array.type != pa.string():
                more["kind"] = level.kind
            if inner:
                offsets = torch.arange(self._rows + 1, device="cpu") * level.batch_size[1:].numel()
                array = pa.LargeListArray.from_arrays(_numbers(offsets), array)
                more["kind"] = level.kind
            return array, note | more
        if level.names and any(level.names[1:]):
            note["names"] = level.names[1:]
        fields, arrays = self.of(entry._snapshot(), None, path)
        if not fields and self._for_parquet:
            return pa.nulls(self._rows), note | {"kind": Kind.DENSE}
        return pa.Array.from_buffers(pa.struct(fields), self._rows, [None], children=arrays), note

    def _tensor(self, tensor: Tensor, path: Path) -> tuple[Any, Note]:
        check_storable(tensor, path)
        note: Note = {} if tensor.dtype in _ARROW_NAMES else {"dtype": str(tensor.dtype)}
        if self._for_parquet and 0 in tensor.shape[1:]:
            return pa.nulls(len(tensor)), {"dtype": str(tensor.dtype), "shape": tensor.shape[1:]}
        tensor = in_common_dtype(tensor)
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        array = _numbers(tensor)
        if tensor.ndim > 1:
            kind = pa.fixed_shape_tensor(
                array.type, tensor.shape[1:], permutation=range(tensor.ndim - 1)
            )
            rows = pa.Array.from_buffers(kind.storage_type, len(tensor), [None], children=[array])
            array = pa.ExtensionArray.from_storage(kind, rows)
        return array, note


def is_opaque(dtype: torch.dtype) -> bool:
    """Tell whether the elements of a dtype are bits that torch cannot convert."""
    return str(dtype).startswith(("torch.bits", "torch.float4"))


def in_common_dtype(tensor: Tensor) -> Tensor:
    """Return the same values on the CPU, in a dtype that NumPy has."""
    tensor = tensor.detach().as_subclass(Tensor).cpu().resolve_conj().resolve_neg()
    if tensor.dtype in _ARROW_NAMES or tensor.dtype in (torch.complex64, torch.complex128):
        return tensor
    if is_opaque(tensor.dtype):
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.uint16)
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)


def _numbers(tensor: Tensor) -> Any:
    """Return all elements as a flat array."""
    data: Any = byte_view(tensor)
    if tensor.dtype is torch.bool:
        data = np.packbits(data, bitorder="little")
    kind = pa.type_for_alias(_ARROW_NAMES[tensor.dtype])
    return pa.Array.from_buffers(kind, tensor.numel(), [None, pa.py_buffer(data)], 0)


def _objects(values: list[Any], path: Path) -> tuple[Any, Note]:
    """Return objects in the type that Arrow infers or, if that would change one, as JSON."""
    try:
        array = pa.array(values)
        if array.type == pa.string() or (
            "struct<>" not in str(array.type) and repr(array.to_pylist()) == repr(values)
        ):
            return _unchunked(array), {}
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        pass
    texts = [json.dumps(encode_value(value, path)) for value in values]
    return pa.array(texts, pa.large_string()), {"encoded": True}


def _unchunked(array: Any) -> Any:
    """Text of over 2 GiB comes in chunks, which a struct cannot hold."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    large = pa.large_string() if array.type == pa.string() else pa.large_binary()
    return array.cast(large).combine_chunks()
