"""A description as JSON, and the one function that validates a layout.

Every reader of a block calls ``validate`` before it makes any tensor, and so does every writer
before it touches a file. What passes cannot reach outside the block, share bytes or contradict a
batch size. The *head* of the text holds the layout and the frames, and is worked on only once.
"""

from __future__ import annotations

import itertools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Size

from tensordict_consolidate.block.cache import recall, remember
from tensordict_consolidate.block.layout import LEVEL, Description, Entry, Frame, Layout
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.dtypes import DTYPES
from tensordict_consolidate.common.errors import (
    FormatError,
    KeyPath,
    UnstorableError,
    brief,
    show_key,
)
from tensordict_consolidate.common.ragged import (
    common_shape,
    jagged_shape,
    nested_rows,
    stack_level,
)
from tensordict_consolidate.common.values import decode_values, encode_values
from tensordict_core.backend import Kind, class_name

Head: TypeAlias = tuple[Layout, tuple[Frame, ...]]
ReadObjects: TypeAlias = Callable[[Any, object, KeyPath], Any]

# The first field after the head. No string before it can look like this, and no object is there.
OBJECTS = b',"objects":'
_HEAD_FIELDS = (b'{"nbytes":', b',"frames":', b',"slabs":', b',"tree":')
FRAME_BYTES = 512


def as_json(value: Any) -> bytes:
    """Return compact JSON in UTF-8. With escapes, two lone surrogates could become one pair."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), check_circular=False)
    return text.encode(errors="surrogatepass")


def layout_text(layout: Layout) -> bytes:
    """Return the slabs and the tree. Layouts with the same text are the same."""
    if (text := recall(layout)) is None:
        slabs = [(str(dtype), shape, rows, start) for dtype, shape, rows, start, *_ in layout.slabs]
        text = as_json({"slabs": slabs, "tree": layout.tree(layout.root)})[1:-1]
        remember(layout, text, len(text) + layout.footprint)
    return text


def write_head(layout: Layout, frames: tuple[Frame, ...]) -> bytes:
    """Return the start of a description, up to ``OBJECTS``.

    Raises:
        UnstorableError: If a reader would refuse it.
    """
    if (head := recall((layout, frames))) is None:
        records = [
            [
                list(size),
                names and list(names),
                device and str(device),
                locked,
                cls and class_name(cls),
            ]
            for size, names, device, locked, cls in frames
        ]
        try:
            validate(layout, tuple([read_frame(record, "") for record in records]), "")
        except FormatError as error:
            raise UnstorableError(f"Cannot store what no reader accepts: {error.cause}.") from None
        head = b'{"nbytes":%d,"frames":%b,%b' % (
            layout.nbytes,
            as_json(records),
            layout_text(layout),
        )
        remember((layout, frames), head, len(head) + layout.footprint + FRAME_BYTES * len(frames))
    return head


def read_head(head: bytes, source: object) -> Head:
    """Undo ``write_head``. Classes are left as names.

    Raises:
        FormatError: Naming ``source``, the entry and the cause.
    """
    if (known := recall(head)) is None:
        layout, frames = known = read_document(checks.parse_json(head + b"}", source), source)
        remember(head, known, len(head) + layout.footprint + FRAME_BYTES * len(frames))
    return known


def parse(text: bytes, source: object) -> tuple[Head, dict[str, Any]]:
    """Return the validated head of a description, and its other fields as JSON gives them."""
    head, found, rest = text.partition(OBJECTS)
    known = recall(head)
    if known or (found and all(field in head for field in _HEAD_FIELDS)):
        return known or read_head(head, source), checks.parse_json(b'{"objects":' + rest, source)
    document = checks.parse_json(text, source)  # Another program has laid it out in its own way.
    return read_document(document, source), document


def read_document(document: Any, source: object) -> Head:
    """Check the head of a parsed description, and return what it holds."""
    if type(document) is not dict or {type(document.get(f)) for f in ("frames", "slabs")} != {list}:
        raise checks.malformed(source, (), "it does not describe a tensordict")
    nbytes = document.get("nbytes")
    if type(nbytes) is not int or not 0 <= nbytes < 2**62:
        raise checks.malformed(source, (), f"{brief(nbytes)} is not a size of its data")
    frames = tuple([read_frame(record, source) for record in document["frames"]])
    slabs = _read_slabs(document["slabs"], source)
    layout = Layout(document.get("tree"), slabs, nbytes, len(frames), source)
    validate(layout, frames, source)
    return layout, frames


def read_frame(record: Any, source: object) -> Frame:
    """Check the record of a frame."""
    if type(record) is not list or len(record) != len(Frame._fields):
        raise checks.malformed(source, (), f"{brief(record)} is not a frame")
    size, names, device, locked, cls = record
    if type(locked) is not bool or (cls is not None and (type(cls) is not str or not cls)):
        raise checks.malformed(source, (), f"bad lock state {brief(locked)} or class {brief(cls)}")
    size = checks.read_shape(size, source, ())
    names = checks.read_names(names, len(size), source, ())
    return Frame(size, names, checks.read_device(device, source, ()), locked, cls)


def _read_slabs(records: list[Any], source: object) -> list[Any]:
    """Check the types column by column, which costs no Python call for each slab."""
    try:
        names, shapes, counts, starts = zip(*records, strict=True) if records else [()] * 4
        sizes = list(itertools.chain(counts, *shapes))
        if (
            {list}.issuperset(map(type, shapes))
            and {int}.issuperset(map(type, (*sizes, *starts)))
            and 0 <= min(sizes, default=0) <= max(sizes, default=0) < 2**62
            and max(map(len, shapes), default=0) <= checks.MAX_DIMS
            and all(counts)
        ):
            return list(zip(map(DTYPES.__getitem__, names), map(Size, shapes), counts, starts))
    except (KeyError, TypeError, ValueError):
        pass
    while len(records) > 1:  # Halving finds the culprit in linear time.
        _read_slabs(records[: len(records) // 2], source)
        records = records[len(records) // 2 :]
    cause = f"is not a dtype, a shape of up to {checks.MAX_DIMS} sizes, a count and a start"
    raise checks.malformed(source, (), f"{brief(records[0])} {cause}")


def validate(layout: Layout, frames: Sequence[Frame], source: object) -> None:
    """Refuse a layout whose tensors overlap, leave the block or do not fit their batch size."""
    end, before = 0, 0
    for slab in sorted(layout.slabs, key=operator.itemgetter(3)):
        dtype, shape, rows, start, first, size, step = slab
        stop = start + (rows - 1) * step + size
        # An empty tensor has strides too, and they must not overflow.
        if len(shape) > checks.MAX_DIMS or (
            not size and math.prod(filter(None, shape)) > checks.MAX_ELEMENTS
        ):
            cause = f"the shape {brief(shape)} is too large, or has over {checks.MAX_DIMS} sizes"
        elif start < 0 or stop > layout.nbytes:
            cause = f"its bytes {brief(start)} to {brief(stop)} lie outside the data"
        elif start % dtype.itemsize:
            cause = f"its start, {start}, is misaligned"
        elif size and start < end:
            cause = f"its bytes overlap those of {show_key(layout.path(before))}"
        else:
            end, before = (stop, first) if size else (end, before)
            continue
        raise checks.malformed(source, layout.path(first), cause)
    _shape_of(layout.root, layout, frames, source, ())


def _shape_of(
    entry: Entry, layout: Layout, frames: Sequence[Frame], source: object, path: KeyPath
) -> Sequence[int] | None:
    """Check an entry, and return its shape, or ``None`` if it need not fit a batch size."""
    kind, frame, parts, detail = entry
    size = frames[frame].batch_size
    if kind == LEVEL:
        for key, part in parts.items():
            if type(part) is not int:
                shape = _shape_of(part, layout, frames, source, (*path, key))
            elif size:
                shape = layout.place(part)[0].shape
            if size and shape is not None:
                checks.check_batch(shape, size, source, (*path, key))
    elif kind == Kind.LAZY:
        if any(member.kind not in (LEVEL, Kind.LAZY) for member in parts.values()):
            raise checks.malformed(source, path, "its members are not tensordicts")
        sizes = [_shape_of(m, layout, frames, source, (*path, at)) or () for at, m in parts.items()]
        return stack_level(sizes, detail[0], detail[1], source, path, size).batch_size
    elif kind == Kind.JAGGED:
        return jagged_shape([layout.place(p)[0][:2] for p in parts.values()], detail, source, path)
    elif kind == Kind.NESTED:
        rows = nested_rows(detail, layout.place(parts["values"])[0].shape, source, path)
        return [len(rows), *common_shape(rows)]
    return None if kind == Kind.UNBATCHED else size


def write_values(description: Description, at: int) -> list[Any]:
    """Return the values of a non-tensor entry, for JSON."""
    return encode_values(list(description.objects[at]), description.layout.objects[at][0])


def read_objects(head: Head, records: Any, source: object, read: ReadObjects) -> Description:
    """Return the description, with ``read(record, source, path)`` as the cells of each entry."""
    layout, frames = head
    if type(records) is not list or len(records) != len(layout.objects):
        raise checks.malformed(source, (), "it does not have one record for each non-tensor entry")
    objects = []
    for record, (path, entry) in zip(records, layout.objects):
        objects.append(cells := read(record, source, path))
        checks.check_cell_count(
            len(cells), entry.kind, frames[entry.frame].batch_size, source, path
        )
    return Description(layout, frames, objects)


def read_values(record: Any, source: object, path: KeyPath) -> list[Any]:
    """Undo ``write_values``."""
    if type(record) is not list:
        raise checks.malformed(source, path, f"{brief(record)} is not a list of values")
    return decode_values(record, source, path)
