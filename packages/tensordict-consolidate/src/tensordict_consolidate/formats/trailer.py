"""What follows the tensors in a consolidated file.

    [ tensors ][ columns ][ gap ][ description ][ footer ][ index, MARK ][ length of the last two ]

The PyPI release reads the index alone. The mark is whitespace to it. To us it says that a footer
must be there, so that damage to the footer cannot pass the file off as one without a description.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensordict_consolidate.block import document
from tensordict_consolidate.block.cache import recall, remember
from tensordict_consolidate.block.layout import Description
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.checksums import altered_metadata, crc32
from tensordict_consolidate.common.dtypes import ALIGNMENT
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    MetadataError,
    TruncatedError,
    UnstorableError,
)
from tensordict_consolidate.common.streaming import Read
from tensordict_consolidate.common.strings import column_chunks, encode_rows, goes_in_column
from tensordict_consolidate.formats.pypi_index import read_index, refusal, write_index
from tensordict_core.backend import Kind

MAGIC = b"\x89TDICT\r\n"
LENGTH = struct.Struct("<q")
# Ends a file whose trailer is being exchanged: where the file ends for now, the magic number, 0.
DETOUR = struct.Struct("<Q8sq")
OFFSET_BYTES = 8

_MARK = b"\t\n\t\n"
# The CRC-32 of the metadata, the version, the length of the description, and the magic number.
_FOOTER = struct.Struct("<IIQ8s")
_LAST = b',"crc":%d,"offset":%d}'
# Room for the digits of any position.
_DIGITS = 20


class Trailer:
    """A trailer that is about to be written. Most of what a reader would refuse is refused here.

    Args:
        description: What the file holds.
        portable: As in ``consolidate``.
        kept: The records of a file whose columns stay where they are.

    Attributes:
        end: Where the tensors and the columns end, as far as they have been written.

    Raises:
        UnstorableError: If a value has no encoding, or a limit is passed.
    """

    def __init__(self, description: Description, portable: bool | None, kept: Any = None) -> None:
        layout, frames, objects = self.description = description
        self.head, self.end = document.write_head(layout, frames), layout.nbytes
        self.records: list[Any] = []
        # A file that is mapped gains no column unless it is asked to.
        stays_json = portable if kept is None else portable is not False
        for at, (_, entry) in enumerate(layout.objects):
            if kept is not None and type(kept[at]) is dict:
                self.records.append(kept[at])
                self.end = column_spans(kept[at])[1].stop
            elif entry.kind == Kind.COLUMN and goes_in_column(objects[at], stays_json):
                self.records.append(None)
            else:
                self.records.append(document.write_values(description, at))
        self.version = 2 if objects and not {list}.issuperset(map(type, self.records)) else 1
        room = checks.MAX_METADATA_BYTES - len(_MARK)
        if self.version == 1:
            index = write_index(description, room, portable is True)
        else:
            index = refusal("string columns")
        self.index = index + _MARK

    def columns(self) -> Iterator[bytes]:
        """Yield the bytes of the columns, in bounded memory, and note where they lie."""
        layout, _, objects = self.description
        for at in [at for at, record in enumerate(self.records) if record is None]:
            size, text_sum, offsets_sum = 0, 0, 0
            with column_chunks(encode_rows(objects[at], layout.objects[at][0])) as (text, offsets):
                for chunk in text:
                    size, text_sum = size + len(chunk), crc32(chunk, text_sum)
                    yield chunk
                yield bytes(-size % ALIGNMENT)
                for chunk in offsets:
                    offsets_sum = crc32(chunk, offsets_sum)
                    yield chunk
            record = {"start": self.end, "size": size, "rows": len(objects[at])}
            self.records[at] = record | {"checksums": [text_sum, offsets_sum]}
            self.end = column_spans(record)[1].stop

    def finish(self, sums: list[int] | None, size: int = 0) -> tuple[int, bytes]:
        """Return where the rest starts, and its bytes.

        Args:
            sums: The checksum of each tensor.
            size: The least size of the file.
        """
        records = document.as_json(self.records) if self.records else b"[]"
        checksums = b"null" if sums is None else self.description[0].checksums_text % tuple(sums)
        text = b'%b,"objects":%b,"checksums":%b,"offset":' % (self.head, records, checksums)
        offset, last = self.end, b"%d}" % self.end
        spare = size - offset - len(text) - len(last) - _FOOTER.size - len(self.index) - LENGTH.size
        if spare > 0:  # Spaces take up what a longer number might need, and a gap takes the rest.
            offset += max(spare - _DIGITS, 0)
            last = (b"%d}" % offset).rjust(len(last) + min(spare, _DIGITS))
        return offset, _sealed(b"", text + last, self.index, self.version)


def small_message(description: Description, block: bytes) -> bytes:
    """Return a message of tensors alone, with one more checksum that spares a reader the others."""
    layout, frames, _ = description
    known = recall(key := (Trailer, layout, frames))
    if known is None:
        trailer = Trailer(description, None)
        head = trailer.head.replace(b"%", b"%%") + document.OBJECTS + b'[],"checksums":'
        known = head + layout.checksums_text + _LAST, trailer.index
        remember(key, known, sum(map(len, known)) + layout.footprint)
    template, index = known
    text = template % (*layout.checksums(memoryview(block)), crc32(block), layout.nbytes)
    return _sealed(block, text, index, 1)


def _sealed(data: bytes, text: bytes, index: bytes, version: int) -> bytes:
    """Return some data and a description, with all that follows the description."""
    if len(text) > checks.MAX_METADATA_BYTES:
        raise UnstorableError(
            f"Cannot store keys and non-tensor values of {len(text)} bytes: readers accept "
            f"{checks.MAX_METADATA_BYTES}. With portable=False, columns do not count."
        )
    footer = _FOOTER.pack(crc32(index, crc32(text)), version, len(text), MAGIC)
    return b"".join((data, text, footer, index, LENGTH.pack(len(index))))


def column_spans(record: dict[str, Any]) -> tuple[slice, slice]:
    """Return the bytes of the text of a column, and those of its offsets."""
    start, size = record["start"], record["size"]
    offsets = start + size + -size % ALIGNMENT
    return slice(start, start + size), slice(offsets, offsets + OFFSET_BYTES * (record["rows"] + 1))


class Stored(NamedTuple):
    """A trailer that was read. The records are still to be decoded.

    Attributes:
        head: The layout and the frames, validated.
        records: Those of the non-tensor entries. Columns are known to lie within the file.
        checksums: That of each tensor, if there are any.
        version: That of the format, or ``None`` if the PyPI release wrote it.
        end: Where the tensors and the columns end.
        size: Where the file ends.
    """

    head: document.Head
    records: Any
    checksums: list[int] | None
    version: int | None
    end: int
    size: int


def read_trailer(read: Read, size: int, source: object, is_file: bool = True) -> Stored:
    """Read and validate the trailer of ``size`` bytes. No leaf data is read.

    Only a file may have a gap, which is left where a larger one was written over.

    Raises:
        FormatError: If they are not one complete and intact consolidated file.
    """
    last = read(size - DETOUR.size, DETOUR.size) if size >= DETOUR.size else bytes(DETOUR.size)
    for_now, magic, length = DETOUR.unpack(last)
    if is_detour := (magic, length) == (MAGIC, 0) and is_file and LENGTH.size < for_now < size:
        size = for_now
        (length,) = LENGTH.unpack(read(size - LENGTH.size, LENGTH.size))
    start = size - LENGTH.size - length
    if length <= 0 or start < 0 or read(start, 1) != b"{":
        cause = "its writer did not finish" if length == 0 < size else "it is cut short"
        raise ForeignDataError(
            source,
            f"its {size} bytes do not end as a consolidated file: it is none, other bytes follow "
            f"it, or {cause}",
        )
    checks.check_metadata_size(length, source)
    index, before = read(start, length), start - _FOOTER.size
    footer = read(before, _FOOTER.size) if before >= 0 else bytes(_FOOTER.size)
    crc, version, length, magic = _FOOTER.unpack(footer)
    if index[-len(_MARK) :] != _MARK:
        return _read_foreign(bytes(index), start, size, magic == MAGIC, source, is_file)
    if magic != MAGIC:
        raise MetadataError(source, "its magic number is damaged")
    if version != 1:
        checks.check_version(version, 2, source)
    if (offset := before - length) < 0:
        raise TruncatedError(source, f"its description of {length} bytes starts before it does")
    checks.check_metadata_size(length, source)
    text = bytes(read(offset, length))
    if crc32(index, crc32(text)) != crc:
        raise altered_metadata(source, ())
    head, fields = document.parse(text, source)
    records, sums, end = fields.get("objects"), fields.get("checksums"), head[0].nbytes
    if version == 2:
        end = _end_of_columns(records, end, source)
    if end > offset:
        raise TruncatedError(source, f"it has {offset} bytes of {end} of data")
    if fields.get("offset", offset if is_file else end) != offset and not is_detour:
        raise _shifted(source)
    if sums is not None:
        if type(sums) is not list or [type(s) is list and len(s) for s in sums] != head[0].counts:
            raise checks.malformed(source, (), "it does not have one checksum for each tensor")
        sums = list(itertools.chain.from_iterable(sums))
    return Stored(head, records, sums, version, end, size)


def remember_message(view: memoryview, stored: Stored) -> None:
    """Note a valid message of tensors alone, so that ``recall_message`` knows the like of it."""
    layout, frames = stored.head
    start = len(view) - LENGTH.size - LENGTH.unpack(view[-LENGTH.size :])[0]
    head = view[layout.nbytes : start].tobytes().partition(document.OBJECTS)[0]
    if stored.version == 1 and not layout.objects and recall(head) is stored.head:
        size = len(view) - layout.nbytes + layout.footprint + document.FRAME_BYTES * len(frames)
        index = view[start : -LENGTH.size].tobytes()
        known = Description(layout, frames, []), head + document.OBJECTS, index
        remember((MAGIC, crc32(index)), known, size)


def recall_message(view: memoryview) -> Description | None:
    """Return the description of an intact message that is laid out as one seen before."""
    start = len(view) - 8 - int.from_bytes(view[-8:], "little")
    # The checksum is only the key, being quicker than a hash. The bytes are compared below.
    if start <= 0 or (known := recall((MAGIC, crc32(index := view[start:-8].tobytes())))) is None:
        return None
    description, head, known_index = known
    nbytes, footer = description[0].nbytes, start - _FOOTER.size
    text = view[nbytes:footer].tobytes()
    is_intact = (
        footer > nbytes
        and index == known_index
        and text.startswith(head)
        and text.endswith(_LAST % (crc32(view[:nbytes]), nbytes))
        and _FOOTER.unpack_from(view, footer) == (crc32(index, crc32(text)), 1, len(text), MAGIC)
    )
    return description if is_intact else None


def _read_foreign(
    index: bytes, start: int, size: int, has_footer: bool, source: object, is_file: bool
) -> Stored:
    parsed = read_index(checks.parse_json(index, source), start, source)
    layout, _ = head = document.read_document(parsed, source)
    end = max([slab.start + slab.size for slab in layout.slabs], default=0)
    if has_footer and end < start:
        raise altered_metadata(source, ())
    if not is_file and parsed["end"] != start:
        raise _shifted(source)
    return Stored(head, parsed["objects"], None, None, start, size)


def _shifted(source: object) -> ForeignDataError:
    return ForeignDataError(
        source,
        "its data does not start at its first byte: some are lost, or other bytes precede it, as "
        "in a stream for read_stream",
    )


def _end_of_columns(records: Any, end: int, source: object) -> int:
    for record in records if type(records) is list else ():
        if type(record) is dict:
            sums = record.get("checksums")
            numbers = [record.get(field) for field in ("start", "size", "rows")]
            numbers += sums if type(sums) is list and len(sums) == 2 else [None]
            if any(type(n) is not int or n < 0 for n in numbers) or numbers[0] != end:
                raise checks.malformed(source, (), "a column does not follow what is before it")
            end = column_spans(record)[1].stop
    return end
