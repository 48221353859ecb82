"""A directory in one zip file. A tensor that is not compressed is mapped where it lies."""

from __future__ import annotations

import bz2
import contextlib
import lzma
import mmap
import os
import struct
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor
from zlib_ng import zlib_ng

from tensordict_consolidate.common.checks import check_extents
from tensordict_consolidate.common.checksums import checksum_of, crc32
from tensordict_consolidate.common.dtypes import ALIGNMENT, CPU
from tensordict_consolidate.common.errors import (
    ChecksumError,
    ForeignDataError,
    FormatError,
    KeyPath,
    TruncatedError,
)
from tensordict_consolidate.common.files import PathLike, replacing
from tensordict_consolidate.common.future import run_jobs
from tensordict_consolidate.common.mapped import (
    FileOrigin,
    Mode,
    bytes_of,
    map_descriptor,
    map_file,
)
from tensordict_consolidate.common.sources import Source, open_source
from tensordict_consolidate.common.streaming import CHUNK_BYTES, chunks_between, fill
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._names import META, TENSOR_SUFFIX
from tensordict_consolidate.memmap._raw import OpenForWriting, Pieces, refuse_open_writer
from tensordict_consolidate.memmap._tensor import mapped
from tensordict_consolidate.memmap._views import strided_view, view
from tensordict_consolidate.memmap._write import Put
from tensordict_core.backend import FixedCells, Kind

_METHODS = {
    "stored": zipfile.ZIP_STORED,
    "deflate": zipfile.ZIP_DEFLATED,
    "deflated": zipfile.ZIP_DEFLATED,
    "bzip2": zipfile.ZIP_BZIP2,
    "lzma": zipfile.ZIP_LZMA,
}
# A local header ends with the lengths of the name and the extra fields, which follow it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_FIELD_BYTES = 20
_FILLER = struct.Struct("<2sH")
_FIXED = "The objects of an archive cannot change in place. Save it again, or use a directory."


def write_archive(
    path: str,
    put_all: Callable[[Put], None],
    compression: str | int | None,
    level: int | None = None,
) -> Source:
    """Replace ``path`` by the members that ``put_all`` puts, and return that very file, open."""
    method = _METHODS.get(compression or "stored", compression)  # type: ignore[arg-type]
    if method not in _METHODS.values():
        raise ValueError(f"compression must be one of {list(_METHODS)}, got {compression!r}.")
    if level not in (None, *range(1 if method == zipfile.ZIP_BZIP2 else -1, 10)):
        raise ValueError(f"compresslevel={level!r} is no level of {compression!r}. 1 to 9 are.")

    def put(name: str, pieces: Pieces) -> None:
        member: Any = zipfile.ZipInfo(name, max(time.localtime()[:6], (1980, 1, 1, 0, 0, 0)))
        member.external_attr = 0o100644 << 16
        if method != zipfile.ZIP_STORED and not name.endswith(META):
            member.compress_type, member._compresslevel = method, level
        elif name.endswith(TENSOR_SUFFIX):
            header = _LOCAL_HEADER.size + len(name.encode()) + _FILLER.size + _ZIP64_FIELD_BYTES
            gap = -(file.tell() + header) % ALIGNMENT
            member.extra = _FILLER.pack(b"td", gap) + bytes(gap)
        with archive.open(member, "w", force_zip64=True) as opened:
            opened.writelines(pieces)

    os.makedirs(os.path.dirname(path), exist_ok=True)
    refuse_open_writer(os.path.realpath(path))
    with replacing(path) as draft:
        with open(draft, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            put_all(put)
        # Windows renames no file that is open.
        source = open_source(draft) if os.name == "posix" else None
    source = source or open_source(path)
    source.name = source.path = path
    return source


@contextlib.contextmanager
def open_archive(
    where: PathLike | Source, mode: Mode = "r", allow_pickle: bool = False, num_threads: int = 0
) -> Iterator[Archive]:
    """Yield the files of an archive. Its tensors have their values once the block has ended."""
    with where if isinstance(where, Source) else open_source(where) as source:
        archive = Archive(source, mode, allow_pickle)
        yield archive
        run_jobs(archive.pending, num_threads)


class Archive(Files):
    """The members of a zip file, which may be at a URL.

    Attributes:
        members: Each file, by its name below the root of the tree.
        top: The folder that another tool has put around the tree, if any.
        pending: The jobs that fill the tensors which cannot be mapped.
    """

    has_checksums = True

    def __init__(self, source: Source, mode: Mode, allow_pickle: bool) -> None:
        super().__init__(source.name, allow_pickle)
        self._source, self._writes = source, mode == "r+"
        if self._writes and source.path is None:
            raise ValueError(f"mode='r+' needs a local file, and {source.name} is a URL.")
        try:
            with zipfile.ZipFile(source, metadata_encoding="utf-8") as archive:
                self.listed, self.index_start = archive.infolist(), archive.start_dir
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
            if source.read_at(0, 4) == b"PK\3\4":
                raise TruncatedError(self.root, f"this archive is damaged ({error})") from None
            raise ForeignDataError(self.root, "it is a file, and not a zip archive") from None
        # Some tools of Windows write its own separator.
        slash = "\\" if any(m.filename.endswith(f"\\{META}") for m in self.listed) else "/"
        named = [(m.filename.replace(slash, "/"), m) for m in self.listed]
        members = {name.removeprefix("./"): m for name, m in named if not name.endswith("/")}
        tops = [name[: -len(META)] for name in members if name.partition("/")[2] == META]
        if META not in members and len(tops) != 1:
            raise ForeignDataError(self.root, f"it is a zip file with no {META} at its top")
        self.top = "" if META in members else tops[0]
        self.members = {
            name.removeprefix(self.top): m
            for name, m in members.items()
            if name.startswith(self.top)
        }
        # Members that share their bytes could inflate a small file without bound.
        extents = [
            (m.header_offset, m.header_offset + _LOCAL_HEADER.size + m.compress_size, (m.filename,))
            for m in self.listed
        ]
        check_extents(extents, source.size, self.root)
        self.pending: list[Callable[[], None]] = []
        self._storage: Any = None
        self._bytes: Any = None
        self._folders: dict[str, set[str]] = {}

    def size(self, name: str) -> int | None:
        """Return the size of a member, or ``None`` if there is none."""
        return self.members[name].file_size if name in self.members else None

    def identity(self, name: str) -> object:
        """Return the name: an archive has no links."""
        return name

    def listing(self, folder: str) -> Iterable[str]:
        """Return the names of the folders with metadata in a folder."""
        for name in () if self._folders else self.members:
            *above, inner, last = ["", *name.split("/")]
            if last == META:
                self._folders.setdefault("/".join(above[1:]), set()).add(inner)
        return self._folders.get(folder, ())

    def start(self, member: zipfile.ZipInfo) -> int:
        """Return where the bytes of a member start."""
        header = self._source.read_at(member.header_offset, _LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        start: int = member.header_offset + len(header) + name_bytes + extra_bytes
        is_stored = member.compress_type == zipfile.ZIP_STORED
        if member.flag_bits & 1 or member.compress_type not in _METHODS.values():
            cause = "it is encrypted, or compressed by a method that is not supported"
            raise ForeignDataError(self.at(member.filename), cause)
        if (
            magic != b"PK\3\4"
            or start + member.compress_size > self._source.size
            or (is_stored and member.compress_size != member.file_size)
        ):
            raise TruncatedError(self.at(member.filename), "its header is damaged")
        return start

    def pieces(self, name: str, nbytes: int, checked: bool = True) -> Iterator[bytes]:
        """Yield the start of a member. If that is all of it, it is compared with its checksum."""
        member = self.members[name]
        start, done, crc = self.start(member), 0, 0
        pieces = chunks_between(self._source.read_at, start, start + member.compress_size)
        for piece in _inflated(pieces, member, self.at(name)):
            crc = crc32(piece, crc)
            yield piece[: nbytes - done]
            done += len(piece)
            if nbytes <= done < member.file_size:
                return
        if done < member.file_size:
            raise TruncatedError(self.at(name), f"it has {done} bytes of {member.file_size}")
        if checked and crc != member.CRC:
            raise ChecksumError(
                self.at(name),
                "it does not match its checksum: it is damaged, or was written in place. In that "
                "case, call refresh_archive_checksums()",
            )

    def read(self, name: str, nbytes: int) -> bytes:
        """Return the start of a member."""
        return b"".join(self.pieces(name, nbytes))

    def _is_mappable(self, name: str) -> bool:
        is_stored = self.members[name].compress_type == zipfile.ZIP_STORED
        return is_stored and self._source.path is not None

    def buffer(self, name: str, nbytes: int, live: bool = False) -> Any:
        """Act as ``read``, but map the member if that is possible."""
        if nbytes < 1 << 16 or not self._is_mappable(name):
            return b"".join(self.pieces(name, nbytes, self._is_packed(name))) if nbytes else b""
        start = self.start(self.members[name])
        pages = mmap.mmap(self._source.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(pages)[start : start + nbytes]

    def _is_packed(self, name: str) -> bool:
        # A stored member may have been written in place, which leaves its checksum behind.
        return self.members[name].compress_type != zipfile.ZIP_STORED

    def checksum(self, name: str, nbytes: int) -> int:
        """Return the CRC-32 of the start of a member."""
        return checksum_of(self.pieces(name, nbytes, checked=False)) if nbytes else 0

    def verify(self) -> None:
        """Compare every member with its checksum."""
        for name, member in self.members.items():
            checksum_of(self.pieces(name, member.file_size))

    def tensor(self, name: str, dtype: torch.dtype, shape: Size) -> Tensor:
        """Map a member, or else have it read."""
        nbytes = shape.numel() * dtype.itemsize
        if not nbytes:
            empty = torch.empty(shape, dtype=dtype, device=CPU)
            return mapped(empty) if self._writes else empty
        start = self.start(self.members[name])
        if self._is_mappable(name) and start % dtype.itemsize == 0:
            if self._writes:
                place = start // dtype.itemsize, shape, ()
                return mapped(strided_view(self._pages(), dtype, *place))
            # With a storage of its own, a tensor takes no other with it into a pickle.
            self._bytes = bytes_of(self._pages()).numpy() if self._bytes is None else self._bytes
            own = torch.from_numpy(self._bytes[start : start + nbytes]).untyped_storage()
            return view(own, dtype, shape)
        if self._writes:
            raise ValueError(f"mode='r+' needs {self.at(name)} uncompressed and aligned.")
        tensor = torch.empty(shape, dtype=dtype, device=CPU)
        self.pending.append(partial(fill, tensor, self.pieces(name, nbytes, self._is_packed(name))))
        return tensor

    def _pages(self) -> Any:
        if self._storage is None:
            source, path = self._source, os.path.abspath(self.root)
            origin = FileOrigin(path, self._writes, source.identity)
            if self._writes:
                self._storage = map_file(path, source.size, "r+", source.identity)
                vars(self._storage)["hold"] = OpenForWriting(path)
            else:
                self._storage = map_descriptor(source.fileno(), path, source.size, "r", origin)
        return self._storage

    def assemble(self, folder: str, level: Any, parts: Any) -> Any:
        """Return the entry that a folder holds."""
        while level.kind == Kind.JAGGED and self.pending:  # Its offsets are compared at once.
            self.pending.pop()()
        return super().assemble(folder, level, parts)

    def cells(self, folder: str, path: KeyPath, objects: Any, size: Size) -> Any:
        """Return the objects. Where the tensors write through, the objects take no write."""
        return FixedCells(objects.cells, _FIXED) if self._writes else objects.cells


def _inflated(pieces: Iterator[bytes], member: zipfile.ZipInfo, name: str) -> Iterator[bytes]:
    """Decompress in bounded steps, which ``zipfile`` does for only one of the methods."""
    method, left = member.compress_type, member.file_size
    if method == zipfile.ZIP_STORED:
        yield from pieces
        return
    engine: Any = zlib_ng.decompressobj(-15)
    if method != zipfile.ZIP_DEFLATED:
        is_lzma = method == zipfile.ZIP_LZMA
        engine = lzma.LZMADecompressor(lzma.FORMAT_ALONE) if is_lzma else bz2.BZ2Decompressor()
    for number, piece in enumerate(pieces):
        # Zip has the properties of LZMA in a header of its own, without the size.
        has_header = method == zipfile.ZIP_LZMA and not number
        data = piece[4:9] + b"\xff" * 8 + piece[9:] if has_header else piece
        while not engine.eof:
            try:
                out = engine.decompress(data, min(left + 1, CHUNK_BYTES))
            except Exception as error:  # Each method has errors of its own.
                raise FormatError(name, f"it does not decompress ({error})") from None
            if (left := left - len(out)) < 0:
                raise FormatError(name, f"it inflates past its declared {member.file_size} bytes")
            if not out:
                break
            yield out
            data = getattr(engine, "unconsumed_tail", b"")
