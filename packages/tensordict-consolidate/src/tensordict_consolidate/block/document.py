"""A description as JSON, and the one function that validates stored descriptions.

Every reader of a block turns what it found into a document and calls ``validate``, before it makes
any tensor. What passes cannot reach outside the block, share bytes or contradict a batch size.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Size

from tensordict_consolidate.block.description import (
    JAGGED,
    LAZY,
    LEVEL,
    NESTED,
    UNBATCHED,
    Description,
    Frame,
    Slab,
    Tree,
    walk,
)
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.classes import stored_name
from tensordict_consolidate.common.errors import KeyPath, MetadataError, UnstorableError, brief
from tensordict_consolidate.common.objects import COLUMN, OBJECT_KINDS
from tensordict_consolidate.common.ragged import common_shape, jagged_shape
from tensordict_consolidate.common.values import decode_values, encode_values

Decode: TypeAlias = Callable[[list[Any], KeyPath], list[Any]]

_TABLES = ("frames", "slabs", "objects")
_ONLY_STR = frozenset({str})


def frame_record(frame: Frame) -> list[Any]:
    """Return a frame as a document holds it, but for its class."""
    size, names, device, locked, _ = frame
    return [list(size), names and list(names), device and str(device), locked]


def slab_record(slab: Slab) -> list[Any]:
    """Return a slab as a document holds it."""
    return [str(slab.dtype), list(slab.shape), slab.rows, slab.start]


def encode(description: Description) -> bytes:
    """Return a description as JSON text.

    Raises:
        UnstorableError: If a value has no encoding, or the text would pass the readers' limit.
    """
    if any(-1 in frame.batch_size for frame in description.frames):
        raise UnstorableError("Cannot store a batch size with -1 outside a lazy stack.")
    document = {
        "nbytes": description.nbytes,
        "frames": [[*frame_record(f), stored_name(f.cls)] for f in description.frames],
        "slabs": [slab_record(slab) for slab in description.slabs],
        "tree": description.tree,
        "objects": _encoded_objects(description),
        "checksums": description.checksums,
    }
    text = json.dumps(document, separators=(",", ":"), check_circular=False).encode()
    checks.check_write_size(len(text), ())
    return text


def decode(text: bytes, source: object) -> Description:
    """Undo ``encode``. Classes are left as names.

    Raises:
        FormatError: If the text is not a valid description.
    """
    return validate(
        checks.parse_json(text, source),
        source,
        lambda values, path: decode_values(values, source, path),
    )


def validate(document: Any, source: object, decode_objects: Decode | None = None) -> Description:
    """Check every part of a document, and return the description that it holds.

    Args:
        document: As parsed from JSON.
        source: Where it came from, for messages.
        decode_objects: Gives the values of a non-tensor entry, if they are encoded.

    Raises:
        FormatError: Naming ``source``, the entry and the cause.
    """
    if type(document) is not dict or any(type(document.get(t)) is not list for t in _TABLES):
        raise MetadataError(source, "its metadata does not describe a tensordict")
    tree, nbytes = document.get("tree"), document.get("nbytes")
    if type(nbytes) is not int or not 0 <= nbytes < 2**62:
        raise MetadataError(source, f"{brief(nbytes)} is not a size of its data")
    reader = _Reader(document, source, decode_objects)
    if type(tree) is not list or not tree or tree[0] not in (LEVEL, LAZY, *OBJECT_KINDS):
        raise reader.bad((), "it is not a container")
    reader.entry(tree, ())
    slabs = reader.all_slabs(nbytes)
    frames = [reader.frame(at, ()) for at in range(len(document["frames"]))]
    if len(reader.objects) != len(document["objects"]):
        raise reader.bad((), "it has values that belong to no entry")
    checksums = reader.checksums(slabs)
    return Description(tree, frames, slabs, reader.objects, nbytes, checksums, reader.has_ragged)


def _encoded_objects(description: Description) -> list[list[Any]]:
    try:
        return [encode_values(rows) for rows in description.objects]
    except UnstorableError:
        # Paths cost a walk, so only the second attempt has them.
        for path, entry in walk(description.tree):
            if type(entry) is not int and entry[0] in OBJECT_KINDS:
                try:
                    encode_values(description.objects[entry[2]], path)
                except UnstorableError as error:
                    raise error from None
        raise


def _are_distinct_strings(keys: list[Any]) -> bool:
    return _ONLY_STR.issuperset(map(type, keys)) and len(set(keys)) == len(keys)


class _Reader:
    """Reads each frame and slab where an entry first uses it, so that an error can name a key."""

    def __init__(self, document: dict[str, Any], source: object, decode: Decode | None) -> None:
        self.document, self.source, self.decode = document, source, decode
        self.frames: dict[int, Frame] = {}
        self.slabs: dict[int, tuple[Slab, KeyPath]] = {}
        self.uses = [0] * len(document["slabs"])
        # By frame, the slabs that are known to start with its batch size.
        self.fitting: dict[int, set[int]] = {}
        # Those of the last level, as the layers of a model repeat them.
        self.good_keys: list[str] = []
        self.objects: list[list[Any]] = []
        self.has_ragged = False

    def bad(self, path: KeyPath, cause: str) -> MetadataError:
        return checks.malformed(self.source, path, cause)

    def record(self, table: str, at: Any, length: int | None, path: KeyPath) -> list[Any]:
        records = self.document[table]
        if type(at) is not int or not 0 <= at < len(records):
            raise self.bad(path, f"{brief(at)} is not one of the {table}")
        record = records[at]
        if type(record) is not list or length not in (None, len(record)):
            raise self.bad(path, f"{brief(record)} is not a valid record of {table}")
        return record

    def frame(self, at: Any, path: KeyPath) -> Frame:
        if type(at) is int and at in self.frames:
            return self.frames[at]
        size, names, device, locked, cls = self.record("frames", at, 5, path)
        size = checks.read_shape(size, self.source, path)
        names = checks.read_names(names, len(size), self.source, path)
        if type(locked) is not bool or (cls is not None and (type(cls) is not str or not cls)):
            raise self.bad(path, f"bad lock state {brief(locked)} or class {brief(cls)}")
        device = checks.read_device(device, self.source, path)
        self.frames[at], self.fitting[at] = Frame(size, names, device, locked, cls), set()
        return self.frames[at]

    def tensor(self, at: Any, path: KeyPath) -> Slab:
        if type(at) is not int or at not in self.slabs:
            dtype, shape, rows, start = self.record("slabs", at, 4, path)
            dtype = checks.read_dtype(dtype, self.source, path)
            shape = checks.read_shape(shape, self.source, path)
            if type(rows) is not int or type(start) is not int or start % dtype.itemsize:
                raise self.bad(path, f"bad count {brief(rows)} or misaligned start {brief(start)}")
            self.slabs[at] = Slab(dtype, shape, rows, start), path
        self.uses[at] += 1
        return self.slabs[at][0]

    def entry(self, entry: Tree, path: KeyPath) -> Sequence[int] | None:
        """Check an entry, and return its shape, or ``None`` if it need not fit a batch size."""
        if type(entry) is int:
            return self.tensor(entry, path).shape
        if type(entry) is list and entry:
            kind, length = entry[0], len(entry)
            if kind == LEVEL and length == 4:
                return self.level(entry[1], entry[2], entry[3], path)
            if kind == LAZY and length == 5:
                return self.lazy(entry[1], entry[2], entry[3], entry[4], path)
            if kind in OBJECT_KINDS and length == 3:
                return self.column(kind, entry[1], entry[2], path)
            if kind == JAGGED and length == 3:
                return self.jagged(entry[1], entry[2], path)
            if kind == NESTED and length == 3:
                return self.nested(entry[1], entry[2], path)
            if kind == UNBATCHED and length == 2:
                self.tensor(entry[1], path)
                return None
        raise self.bad(path, f"{brief(entry)} is not an entry")

    def level(self, frame: Any, keys: Any, entries: Any, path: KeyPath) -> Size:
        if len(path) > checks.MAX_DEPTH:
            checks.check_depth(path, self.source)
        size = self.frame(frame, path).batch_size
        if not (
            type(keys) is list
            and type(entries) is list
            and len(keys) == len(entries)
            and (keys == self.good_keys or _are_distinct_strings(keys))
        ):
            raise self.bad(path, f"{brief(keys)} is not one distinct key for each entry")
        self.good_keys = keys
        fitting, uses = self.fitting[frame], self.uses
        for key, entry in zip(keys, entries):
            if type(entry) is int and entry in fitting:
                uses[entry] += 1
                continue
            shape = self.entry(entry, (*path, key))
            if size and shape is not None:
                checks.check_batch(shape, size, self.source, (*path, key))
            if type(entry) is int:
                fitting.add(entry)
        return size

    def lazy(self, frame: Any, dim: Any, name: Any, members: Any, path: KeyPath) -> list[int]:
        checks.check_depth(path, self.source)
        inner = list(self.frame(frame, path).batch_size)
        if type(members) is not list or any(
            type(member) is not list or member[:1] not in ([LEVEL], [LAZY]) for member in members
        ):
            raise self.bad(path, "its members are not tensordicts")
        sizes = [self.entry(member, (*path, at)) or () for at, member in enumerate(members)]
        if len({len(size) for size in sizes}) > 1:
            raise self.bad(path, "its members differ in their number of batch dimensions")
        if sizes:
            inner = common_shape(sizes)
        if type(dim) is not int or not 0 <= dim <= len(inner) or not isinstance(name, str | None):
            raise self.bad(path, f"bad stack dimension {brief(dim)} or name {brief(name)}")
        return [*inner[:dim], len(members), *inner[dim:]]

    def column(self, kind: str, frame: Any, at: Any, path: KeyPath) -> Size:
        size = self.frame(frame, path).batch_size
        values = self.record("objects", at, None, path)
        if at != len(self.objects) or len(values) != (size.numel() if kind == COLUMN else 1):
            raise self.bad(path, f"its {len(values)} value(s) do not fit its rows, {list(size)}")
        self.objects.append(self.decode(values, path) if self.decode else values)
        return size

    def jagged(self, dim: Any, slabs: Any, path: KeyPath) -> list[int]:
        self.has_ragged = True
        if type(slabs) is not list or len(slabs) not in (2, 3):
            raise self.bad(path, "a jagged tensor has values, offsets and perhaps lengths")
        parts = [self.tensor(slab, path) for slab in slabs]
        return jagged_shape([(p.dtype, p.shape) for p in parts], dim, self.source, path)

    def nested(self, slab: Any, shapes: Any, path: KeyPath) -> list[int]:
        flat, self.has_ragged = self.tensor(slab, path), True
        if type(shapes) is not list:
            raise self.bad(path, f"{brief(shapes)} is not a list of shapes")
        sizes = [checks.read_shape(shape, self.source, path) for shape in shapes]
        if len({len(size) for size in sizes}) > 1 or flat.shape != (sum(map(Size.numel, sizes)),):
            raise self.bad(path, "the shapes of its rows do not add up to its data")
        return [len(sizes), *common_shape(sizes)]

    def all_slabs(self, nbytes: int) -> list[Slab]:
        if len(self.slabs) != len(self.uses):
            raise self.bad((), "it has tensors that belong to no entry")
        extents = []
        for at, (slab, path) in self.slabs.items():
            if slab.rows != self.uses[at]:
                raise self.bad(path, f"{self.uses[at]} entries share {brief(slab.rows)} tensors")
            size = (
                slab.leaf_bytes if slab.rows == 1 else slab.leaf_bytes + (slab.rows - 1) * slab.step
            )
            extents.append((slab.start, slab.start + size, path))
        checks.check_extents(extents, nbytes, self.source)
        return [self.slabs[at][0] for at in range(len(self.uses))]

    def checksums(self, slabs: list[Slab]) -> list[list[int]] | None:
        sums = self.document.get("checksums")
        if sums is not None and (
            type(sums) is not list
            or [len(s) if type(s) is list else -1 for s in sums] != [slab.rows for slab in slabs]
        ):
            raise self.bad((), "it does not have one checksum for each tensor")
        return sums
