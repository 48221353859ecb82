"""What the server says of each entry, parsed and checked. Our own writes pass through here too."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size

from tensordict_consolidate.common.checks import (
    check_batch,
    malformed,
    parse_json,
    read_dtype,
    read_names,
    read_shape,
)
from tensordict_consolidate.common.errors import FormatError, brief
from tensordict_consolidate.common.ragged import common_shape
from tensordict_consolidate.store._scripts import GUARDED_FIELDS
from tensordict_consolidate.store._server import MEBIBYTE
from tensordict_core.backend import Kind, Names

Path: TypeAlias = tuple[str, ...]
Fields: TypeAlias = dict[str, str]
Integers: TypeAlias = NDArray[np.int64]

_ENCODINGS = ("json", "json_array", "pickle", "tagged_json")
_MAX_PAGES = 1 << 20


@dataclass(frozen=True)
class Leaf:
    """An entry that is not a container.

    Attributes:
        path: Its key, from the root.
        name: What stands for the path in the keys of the server.
        fields: Its record, as the server holds it.
    """

    path: Path
    name: str
    fields: Fields

    @property
    def order(self) -> int:
        text = self.fields.get("order", "")
        return int(text) if text.isdecimal() and len(text) < 20 else 0

    @cached_property
    def guard(self) -> str:
        return "|".join([self.fields.get(name, "") for name in GUARDED_FIELDS])

    def value_keys(self) -> list[str]:
        """Return the ends of all keys that may hold its data."""
        return [f"d:{self.name}", f"o:{self.name}"]


@dataclass(frozen=True)
class BrokenLeaf(Leaf):
    """An entry with an invalid record. It can be replaced or deleted, but not read."""

    error: FormatError


@dataclass(frozen=True)
class TensorLeaf(Leaf):
    """A tensor, stored row-major once its dimension ``first_dim`` is moved to the front.

    Attributes:
        shapes: The shape of each member of a lazy stack, where they differ. ``shape`` then has
            -1 in the dimensions that vary.
        page: The bytes in each of its values, or 0 if it is one value.
    """

    dtype: torch.dtype
    shape: Size
    first_dim: int
    shapes: list[Size] | None
    page: int
    unbatched: bool

    @cached_property
    def offsets(self) -> Integers:
        """Where the bytes of each member start, and where those of the last one end."""
        counts = [0, *[shape.numel() for shape in self.shapes or [self.shape]]]
        return np.cumsum(counts, dtype=np.int64) * self.dtype.itemsize

    @cached_property
    def nbytes(self) -> int:
        return int(self.offsets[-1])

    @property
    def pages(self) -> int:
        return -(-self.nbytes // self.page) if self.page else 1

    def page_key(self, number: int) -> str:
        return f"d{number or ''}:{self.name}"

    def page_length(self, number: int) -> int:
        return min(self.page, self.nbytes - number * self.page) if self.page else self.nbytes

    def value_keys(self) -> list[str]:
        keys = [self.page_key(number) for number in range(self.pages)]
        return [*keys, f"d:{self.name}:idx"] if self.shapes else keys


@dataclass(frozen=True)
class ObjectLeaf(Leaf):
    """Python objects: a base value, and if ``per_row`` a hash of the rows that differ from it.

    Attributes:
        encoding: That of the base value.
        shape: The batch size of the column, or ``None`` where it is that of its container.
    """

    encoding: str
    per_row: bool
    shape: Size | None

    @property
    def is_shared(self) -> bool:
        return not self.per_row and self.encoding != "json_array"

    @property
    def kind(self) -> str:
        if not self.is_shared:
            return Kind.COLUMN
        return Kind.METADATA if "meta_data" in self.fields else Kind.OBJECT

    @property
    def is_marked(self) -> bool:
        """Whether its hash of rows must have the field ``ROWS_MARK``."""
        return self.per_row and "marked" in self.fields


@dataclass
class Branch:
    """A container. ``typed`` is the name of its typed class, if it has one."""

    batch_size: Size
    names: Names | None = None
    typed: str | None = None
    order: int = 0
    entries: dict[str, Leaf | Branch] = field(default_factory=dict)

    def copy(self) -> Branch:
        """Return a copy of the containers, over the same leaves."""
        entries = {k: v.copy() if isinstance(v, Branch) else v for k, v in self.entries.items()}
        return replace(self, entries=entries)

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("batch_size", "names", "typed", "order")}


def parse_field(text: str | None, source: str) -> Any:
    """Return the JSON value of a field, or ``None`` for a field that is missing."""
    return None if text is None else parse_json(text.encode(errors="surrogateescape"), source)


def parse_path(parts: Any, source: str) -> Path:
    if type(parts) is not list or not parts or any(type(part) is not str for part in parts):
        raise malformed(source, (), f"{brief(parts)} is not a key")
    return tuple(parts)


def parse_branch(record: Any, source: str, path: Path) -> Branch:
    if (
        type(record) is not dict
        or type(record.get("order")) is not int
        or not isinstance(record.get("typed"), str | None)
    ):
        raise malformed(source, path, f"{brief(record)} does not describe a container")
    batch_size = read_shape(record.get("batch_size"), source, path)
    names = read_names(record.get("names"), len(batch_size), source, path)
    return Branch(batch_size, names, record.get("typed"), record["order"])


def parse_leaf(path: Path, name: str, fields: Fields, stack_dim: int | None, source: str) -> Leaf:
    """Return the leaf that a record describes. A fault in it shows when the leaf is used."""
    try:
        if "is_non_tensor" in fields:
            return _object_leaf(path, name, fields, source)
        return _tensor_leaf(path, name, fields, stack_dim, source)
    except FormatError as error:
        return BrokenLeaf(path, name, fields, error)


def _object_leaf(path: Path, name: str, fields: Fields, source: str) -> ObjectLeaf:
    per_row = fields.get("encoding") == "rows"
    encoding = fields.get("base" if per_row else "encoding")
    if encoding not in _ENCODINGS:
        raise malformed(source, path, f"{brief(encoding)} is not a known encoding")
    shape = None
    if "shape" in fields:
        shape = read_shape(parse_field(fields["shape"], source), source, path)
    return ObjectLeaf(path, name, fields, encoding, per_row, shape)


def _tensor_leaf(
    path: Path, name: str, fields: Fields, stack_dim: int | None, source: str
) -> TensorLeaf:
    dtype = read_dtype(fields.get("dtype"), source, path)
    shape = read_shape(parse_field(fields.get("shape"), source), source, path)
    unbatched = "unbatched" in fields
    first_dim, shapes = 0, None
    if stack_dim is not None and not unbatched and fields.get("layout") != "batch":
        if stack_dim >= len(shape):
            raise malformed(source, path, f"the shape {list(shape)} has no stack dimension")
        first_dim, count, inner = stack_dim, shape[0], list(shape[1:])
        if fields.get("homogeneous") == "0":
            shapes = _member_shapes(parse_field(fields.get("shapes"), source), count, source, path)
            inner = _member_shape(shapes)
        shape = Size([*inner[:stack_dim], count, *inner[stack_dim:]])
    page = parse_field(fields.get("page", "0"), source)
    if type(page) is not int or page < 0 or page % MEBIBYTE:
        raise malformed(source, path, f"{brief(page)} is not a page size")
    leaf = TensorLeaf(path, name, fields, dtype, shape, first_dim, shapes, page, unbatched)
    if leaf.pages > _MAX_PAGES:
        raise malformed(source, path, f"it has {leaf.pages} pages")
    return leaf


def _member_shapes(listed: Any, count: int, source: str, path: Path) -> list[Size]:
    if type(listed) is not list or len(listed) != count or not count:
        raise malformed(source, path, f"it does not list the shapes of {count} members")
    return [read_shape(shape, source, path) for shape in listed]


def _member_shape(shapes: list[Size]) -> list[int]:
    distinct = set(shapes)
    common = common_shape(distinct)
    return common if len({len(shape) for shape in distinct}) == 1 else [*common, -1]


def usable(leaf: Leaf, batch_size: Size, source: str) -> TensorLeaf | ObjectLeaf:
    """Return a leaf of a container with that batch size, or raise what is wrong with it."""
    if isinstance(leaf, BrokenLeaf):
        raise leaf.error.with_traceback(None)
    assert isinstance(leaf, TensorLeaf | ObjectLeaf)
    if leaf.shape is not None and not (isinstance(leaf, TensorLeaf) and leaf.unbatched):
        check_batch(leaf.shape, batch_size, source, leaf.path)
    return leaf
