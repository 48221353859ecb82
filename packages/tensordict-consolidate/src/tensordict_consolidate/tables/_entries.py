"""From Arrow columns to a tree. Every kind of table is read through this."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor
from torch.utils.dlpack import from_dlpack

from tensordict_consolidate.common.checks import (
    check_batch,
    check_depth,
    malformed,
    parse_json,
    read_dtype,
    read_names,
    read_shape,
)
from tensordict_consolidate.common.errors import FormatError, brief, show_key
from tensordict_consolidate.common.values import decode_value
from tensordict_consolidate.tables._columns import ARROW_DTYPES, NOTE_KEY, Note, Path, is_opaque
from tensordict_consolidate.tables._io import pa, pc
from tensordict_core import TensorDict
from tensordict_core.backend import (
    DeviceLike,
    Entry,
    Kind,
    Level,
    Names,
    build,
    is_dense_tensor,
    names_or_none,
)
from tensordict_keys import NestedKey, key_path

# The name of each, its values and its note.
Columns: TypeAlias = list[tuple[str, Any, Note]]
# A float64 holds every integer up to this one.
EXACT_INTEGERS = 2**53


def from_arrow(
    table: Any,
    *,
    copy: bool | None = None,
    nulls: str = "raise",
    mask_key: NestedKey | None = None,
    device: DeviceLike | None = None,
) -> TensorDict:
    """Return a tensordict with one entry for each column. It undoes :func:`to_arrow`.

    Numbers become tensors, lists of them jagged tensors, and structs nested tensordicts. Any other
    column gives one Python object for each row.

    Args:
        table: A table, a record batch, or whatever ``pyarrow.table`` takes.
        copy: By default a tensor is a view of its column, if that is one writable chunk. ``True``
            copies all. ``False`` views read-only memory too, which then must not be written to.
        nulls: ``"raise"`` refuses a null. ``"fill"`` puts NaN, 0, an empty row or ``None`` in its
            place. ``"mask"`` also adds, for each such entry, whether each row is present.
            ``"keep"`` gives NaN or ``None`` only, and changes the dtype where that takes it.
        mask_key: Where the masks go. By default, ``"_mask"``.
        device: The device of the result.

    Raises:
        ValueError: If there is a null that is refused, or two columns have one name.

    Examples:
        >>> import pyarrow as pa
        >>> from tensordict import from_arrow
        >>> td = from_arrow(pa.table({"age": [31, None]}), nulls="mask")
        >>> td["age"], td["_mask", "age"]
        (tensor([31,  0]), tensor([ True, False]))
    """
    if not isinstance(table, pa.Table):
        table = pa.table(table)
    reader = Reader("the table", nulls=nulls, mask_key=mask_key, copy=copy, times_as_numbers=False)
    td: TensorDict = reader.table(table)
    return td if device is None else td.to(device)


def note_of(described: Any, source: str, path: Path = ()) -> Note:
    """Return what our writer has noted in a field or a schema."""
    text = (described.metadata or {}).get(NOTE_KEY)
    note = {} if text is None else parse_json(text, source)
    if type(note) is not dict:
        raise malformed(source, path, f"{brief(note)} is not a note")
    return note


@dataclass
class Reader:
    """Builds tensordicts from columns. The options are those of ``from_arrow`` and ``from_csv``.

    Attributes:
        source: What messages call the table.
        wanted: The paths of the columns to take, or ``None`` for all.
    """

    source: str
    separator: str | None = None
    dtype: torch.dtype | None = None
    nulls: str = "keep"
    mask_key: NestedKey | None = None
    copy: bool | None = None
    times_as_numbers: bool = True
    wanted: list[Path] | None = None
    _offsets: list[Tensor] = field(default_factory=list)
    _masks: dict[Path, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.nulls not in ("raise", "fill", "mask", "keep"):
            raise ValueError(
                f"nulls must be 'raise', 'fill', 'mask' or 'keep', got {self.nulls!r}."
            )
        if self.mask_key is not None and self.nulls != "mask":
            raise ValueError("mask_key needs nulls='mask'.")
        if not isinstance(self.dtype, torch.dtype | None):
            raise TypeError(f"dtype must be one torch.dtype, got {brief(self.dtype)}.")

    def table(self, table: Any) -> Any:
        """Return the tensordict of a ``pyarrow.Table``."""
        note = note_of(table.schema, self.source)
        rows = len(table) if table.num_columns else note.get("rows", len(table))
        inner = read_shape(note.get("shape", []), self.source, ())
        names = read_names(note.get("names"), 1 + len(inner), self.source, ())
        return self.tree(self._fields(table.schema, table.columns, ()), [rows, *inner], names)

    def tree(self, columns: Columns, size: list[int], names: Names | None = None) -> Any:
        """Return the tensordict of named columns: of Arrow, or tensors, lists or dicts of those."""
        self._offsets, self._masks = [], {}
        td = self._level(columns, read_shape(size, self.source, ()), names, ())
        if not self._masks:
            return td
        above = key_path(self.mask_key or "_mask")
        if above in td.keys(True):
            raise ValueError(f"{show_key(above)} is a column, so the masks need another mask_key.")
        return td.update({(*above, *path): mask for path, mask in self._masks.items()})

    def _fields(self, fields: Any, columns: Any, above: Path) -> Columns:
        pairs = zip(fields, columns)
        return [(f.name, c, note_of(f, self.source, (*above, f.name))) for f, c in pairs]

    def _level(self, columns: Columns, size: Size, names: Names | None, above: Path) -> Any:
        check_depth(above, self.source)
        level = Level(Kind.DENSE, size, names)
        root = build(level, {})
        for name, column, note in columns:
            keys = name.split(self.separator) if self.separator and not above else [name]
            path, parent = (*above, *keys), root
            if self.wanted and not any(path[: len(w)] == w[: len(path)] for w in self.wanted):
                continue
            check_depth(path[:-1], self.source)
            for key in keys[:-1]:
                if key not in parent._keys():
                    parent._put(key, build(level, {}))
                parent = parent._get(key)
                if type(parent) is not TensorDict:
                    raise FormatError(
                        self.source, f"Key conflict: {key!r} is a column, and {name!r} is one"
                    )
            if keys[-1] in parent._keys():
                raise FormatError(
                    self.source, f"Key conflict: two columns have or start with the name {name!r}"
                )
            entry = self._entry(column, note, level, path)
            if is_dense_tensor(entry) or not isinstance(entry, Tensor):
                check_batch(entry.shape, size, self.source, path)
            parent._put(keys[-1], entry)
        return root

    def _entry(self, column: Any, note: Note, parent: Level, path: Path) -> Entry:
        kind, rows = note.get("kind"), parent.batch_size[0]
        size = Size([rows, *read_shape(note.get("shape", []), self.source, path)])
        if isinstance(column, Tensor):
            return self._cast(column, path)
        if isinstance(column, list):
            is_null = _holds_null if self.nulls == "raise" else lambda row: row is None
            self._note_nulls(pa.array([not is_null(row) or None for row in column]), path)
            return build(Level(Kind.COLUMN, size), {"cells": column})
        if isinstance(column, dict):
            return self._level([(k, c, {}) for k, c in column.items()], size, None, path)
        if isinstance(column, pa.Array):
            column = pa.chunked_array([column])
        if not column.num_chunks:  # Some of pyarrow's functions crash without one.
            column = pa.chunked_array([pa.nulls(0, column.type)])
        if kind in Kind.OBJECTS:
            return self._own_objects(column, note, size, path)
        if kind == Kind.UNBATCHED:
            data = decode_value(note.get("value"), self.source, path)
            if not isinstance(data, Tensor):
                raise malformed(self.source, path, "its value is not a tensor")
            return build(Level(kind, parent.batch_size), {"data": self._cast(data, path)})
        if (is_struct := pa.types.is_struct(column.type)) or kind == Kind.DENSE:
            inner = read_names(note.get("names"), len(size) - 1, self.source, path)
            both = (parent.names or (None,))[:1] + (inner or (None,) * (len(size) - 1))
            fields = self._fields(column.type, column.flatten(), path) if is_struct else []
            return self._level(fields, size, names_or_none(both), path)
        return self._leaf(column, note, size, path)

    def _leaf(self, column: Any, note: Note, size: Size, path: Path) -> Entry:
        is_empty = "shape" in note and pa.types.is_null(_element_type(column.type))
        has_nulls = not is_empty and self._note_nulls(column, path)
        keeps_nulls = has_nulls and self.nulls == "keep"
        if self.times_as_numbers and pa.types.is_timestamp(column.type) and not keeps_nulls:
            with contextlib.suppress(pa.ArrowInvalid):  # Outside the years 1678 to 2261.
                return self._dense(column.cast(pa.timestamp("ns", column.type.tz)).cast(pa.int64()))
        if keeps_nulls and pa.types.is_integer(column.type):
            bounds = pc.min_max(column).as_py().values()
            if all(abs(bound or 0) <= EXACT_INTEGERS for bound in bounds):
                column = column.cast(pa.float64())
        dtype = ARROW_DTYPES.get(str(_element_type(column.type)))
        is_jagged = _is_list(column.type)
        has_nan = (
            dtype is not None and dtype.is_floating_point and not (is_jagged and column.null_count)
        )
        if not is_empty and (dtype is None or (keeps_nulls and not has_nan)):
            return build(Level(Kind.COLUMN, size[:1]), {"cells": _python_values(column)})
        if (
            keeps_nulls
            and self.dtype
            and not (self.dtype.is_floating_point or self.dtype.is_complex)
        ):
            raise ValueError(
                f"{show_key(path)} has nulls, and {self.dtype} no NaN. Pass nulls='fill' or 'mask'."
            )
        values = self._values(pc.list_flatten(column) if is_jagged else column, note, size, path)
        if not is_jagged:
            return values
        lengths = self._dense(pc.list_value_length(column))
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        return build(
            Level(Kind.JAGGED, dim=1), {"values": values, "offsets": offsets}, self._offsets
        )

    def _values(self, column: Any, note: Note, size: Size, path: Path) -> Tensor:
        """Return a column of numbers in the dtype that was written, or the one asked for."""
        dtype = read_dtype(note["dtype"], self.source, path) if "dtype" in note else None
        if pa.types.is_null(column.type):
            if 0 not in size[1:]:
                raise malformed(self.source, path, "it holds no values")
            return torch.empty(len(column), *size[1:], dtype=self.dtype or dtype, device="cpu")
        tensor: Tensor = self._dense(column)
        try:
            if dtype is not None and dtype.is_complex:
                tensor = torch.view_as_complex(tensor.contiguous())
            if dtype is not None:
                tensor = tensor.view(dtype) if is_opaque(dtype) else tensor.to(dtype)
        except RuntimeError:
            raise malformed(self.source, path, f"it does not hold {dtype}") from None
        return self._cast(tensor, path)

    def _cast(self, tensor: Tensor, path: Path) -> Tensor:
        cast = tensor.to(self.dtype)
        is_inexact = cast.is_floating_point() or cast.is_complex() or cast.dtype is torch.bool
        if cast is tensor or is_inexact or cast.double().equal(tensor.double().trunc()):
            return cast
        raise ValueError(f"{show_key(path)} has a value that does not fit in {self.dtype}.")

    def _dense(self, column: Any) -> Any:
        kind = column.type
        if isinstance(kind, pa.FixedShapeTensorType):
            rows = self._dense(_storage(column)).view(len(column), *kind.shape)
            return rows.permute(0, *[dim + 1 for dim in kind.permutation or range(len(kind.shape))])
        if pa.types.is_fixed_size_list(kind):
            # Flattening leaves the null rows out.
            present = self._dense(pc.list_flatten(column))
            present = present.unflatten(0, (len(column) - column.null_count, kind.list_size))
            if not column.null_count:
                return present
            fill = math.nan if present.is_floating_point() else 0
            rows = present.new_full((len(column), *present.shape[1:]), fill)
            rows.numpy()[column.is_valid().to_numpy()] = present.numpy()
            return rows
        dtype = ARROW_DTYPES[str(kind)]
        if column.null_count and not dtype.is_floating_point:
            column = column.fill_null(False if dtype is torch.bool else 0)
        if dtype is torch.bool and len(column):
            bits = column.combine_chunks()
            packed, stop = np.frombuffer(bits.buffers()[1], np.uint8), bits.offset + len(bits)
            flags = np.unpackbits(packed, count=stop, bitorder="little")
            return torch.from_numpy(flags.view(bool)[bits.offset :])
        if column.num_chunks != 1 or column.null_count or not len(column):
            array = column.to_numpy()
            return torch.from_numpy(array if array.flags.writeable else array.copy())
        chunk = column.chunk(0)
        data = chunk.buffers()[1]
        if (
            self.copy
            or data.address % dtype.itemsize
            or not (data.is_mutable or self.copy is False)
        ):
            return torch.from_numpy(chunk.to_numpy().copy())
        if not data.is_mutable:
            return from_dlpack(chunk)
        return torch.frombuffer(
            data, dtype=dtype, count=len(chunk), offset=chunk.offset * dtype.itemsize
        )

    def _own_objects(self, column: Any, note: Note, size: Size, path: Path) -> Entry:
        """Return what was written as objects, in which ``None`` is a value like any other."""
        is_grid = len(size) > 1 and _is_list(column.type)
        cells = _python_values(pc.list_flatten(column) if is_grid else column)
        if len(cells) != size.numel() or (note.get("encoded") and {*map(type, cells)} - {str}):
            raise malformed(self.source, path, "it does not hold one object for each row")
        # Tables that were joined have the note of the first.
        is_shared = note["kind"] != Kind.COLUMN and cells and cells.count(cells[0]) == len(cells)
        cells = cells[:1] if is_shared else cells
        if note.get("encoded"):
            parsed = [parse_json(text.encode(), self.source) for text in cells]
            cells = [decode_value(value, self.source, path) for value in parsed]
        return build(Level(note["kind"] if is_shared else Kind.COLUMN, size), {"cells": cells})

    def _note_nulls(self, column: Any, path: Path) -> bool:
        """Tell whether a column has nulls at any depth, and refuse or mask them if asked to."""
        count = _count_nulls(column)
        if count and self.nulls == "raise":
            raise ValueError(
                f"The column {path} of {self.source} has {count} null value(s). Pass nulls='fill' "
                "to put values in their place, or nulls='mask' to learn where they were too."
            )
        if column.null_count and self.nulls == "mask":
            self._masks[path] = torch.tensor(
                column.is_valid().to_numpy(zero_copy_only=False), device="cpu"
            )
        return bool(count)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _storage(column: Any) -> Any:
    return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)


def _element_type(kind: Any) -> Any:
    """Return what lies under the lists that a tensor can stand for. Only the first may vary."""
    kind = kind.value_type if _is_list(kind) else kind
    while isinstance(kind, (pa.FixedShapeTensorType, pa.FixedSizeListType)):
        kind = kind.value_type
    return kind


def _count_nulls(column: Any) -> int:
    kind, inner = column.type, []
    if isinstance(kind, pa.BaseExtensionType):
        return _count_nulls(_storage(column))
    if pa.types.is_struct(kind):
        inner = column.flatten()
    elif _is_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = [pc.list_flatten(column)]
    return int(column.null_count + sum(map(_count_nulls, inner)))


def _holds_null(value: Any) -> bool:
    if type(value) in (list, dict):
        return any(map(_holds_null, value.values() if type(value) is dict else value))
    return value is None


def _python_values(column: Any) -> list[Any]:
    if column.type == pa.time64("ns"):
        counts = column.cast(pa.int64()).to_pylist()
        if any(count and count % 1000 for count in counts):  # ``datetime.time`` would cut them.
            return [None if count is None else np.timedelta64(count, "ns") for count in counts]
    is_text = column.type in (pa.string(), pa.large_string())
    # NumPy makes strings several times as fast.
    values: list[Any] = column.to_numpy().tolist() if is_text else column.to_pylist()
    return values
