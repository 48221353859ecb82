"""The four formats behind one face: recognise, open, verify and write."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.rebuild import with_classes
from tensordict_consolidate.common.errors import ForeignDataError, FormatError
from tensordict_consolidate.common.streaming import Progress
from tensordict_consolidate.formats.consolidated import ConsolidatedFile
from tensordict_consolidate.formats.safetensors import open_safetensors, to_safetensors
from tensordict_consolidate.formats.targets import is_hdf5
from tensordict_consolidate.formats.trailer import verify_data, write_trailer
from tensordict_consolidate.formats.writing import write_file
from tensordict_consolidate.hdf5 import from_h5, h5_format, write_h5
from tensordict_consolidate.memmap import open_memmap, write_memmap
from tensordict_core import TensorCollection

FORMATS = CONSOLIDATED, MEMMAP, HDF5, SAFETENSORS = ("consolidated", "memmap", "h5", "safetensors")
SUFFIXES = {
    ".td": CONSOLIDATED,
    ".tdc": CONSOLIDATED,
    ".memmap": MEMMAP,
    ".mm": MEMMAP,
    ".h5": HDF5,
    ".hdf5": HDF5,
    ".safetensors": SAFETENSORS,
}


class Stored(NamedTuple):
    """Data that is open for reading. No leaf has been read.

    Attributes:
        version: That of our format, or ``None`` if other software wrote the data.
    """

    path: str
    format: str
    version: int | None
    has_checksums: bool
    td: Any


@contextlib.contextmanager
def open_stored(path: str, *, allow_pickle: bool = False) -> Iterator[Stored]:
    """Open data in whichever format it is. A class that is not defined is left out."""
    if os.path.isdir(path):
        td, version, has_checksums = open_memmap(path, allow_pickle=allow_pickle)
        yield Stored(path, MEMMAP, version, has_checksums, td)
        return
    # A consolidated file starts with the user's data, which can look like anything.
    try:
        stored = _open_consolidated(path)
    except FormatError as error:
        other = _format_by_start(path)
        if other is None or (other == SAFETENSORS and not isinstance(error, ForeignDataError)):
            raise
    else:
        yield stored
        return
    if other == SAFETENSORS:
        td, version = open_safetensors(path)
        yield Stored(path, SAFETENSORS, version, False, td)
        return
    with contextlib.closing(from_h5(path, mode="r")) as td:
        version, has_checksums = h5_format(td)
        yield Stored(path, HDF5, version, has_checksums, td)


def verify_checksums(stored: Stored, progress: Progress, *, allow_pickle: bool = False) -> None:
    """Compare all the data with its checksums."""
    if stored.format == MEMMAP:
        open_memmap(stored.path, verify=True, allow_pickle=allow_pickle)
    elif stored.format == HDF5:
        from_h5(stored.path, mode="r", verify=True).close()
    else:
        with ConsolidatedFile(stored.path) as file:
            verify_data(file.description, file.read, file.path, progress)


def write(stored: Stored, path: str, kind: str, checksum: bool, progress: Progress) -> None:
    """Write the data in a format, atomically and in bounded memory."""
    td = stored.td
    if kind == MEMMAP:
        write_memmap(td, path, checksum=checksum, progress=progress)
    elif kind == HDF5:
        write_h5(td, path, checksum=checksum, progress=progress)
    elif kind == CONSOLIDATED:
        _write_consolidated(td, path, checksum, progress, atomic=True)
    elif stored.format == HDF5:
        # The library takes all tensors at once, and those of an HDF5 file cannot be mapped.
        beside = Path(path).resolve().parent
        with tempfile.TemporaryDirectory(dir=beside, ignore_cleanup_errors=True) as folder:
            staged = os.path.join(folder, "staged")
            _write_consolidated(td, staged, False, progress, atomic=False)
            to_safetensors(_open_consolidated(staged).td, path)
    else:
        to_safetensors(td, path)


def _open_consolidated(path: str) -> Stored:
    with ConsolidatedFile(path) as file:
        description, version = file.description, file.version
        td = file.load(with_classes(description, path, strict=False), "read")
    return Stored(path, CONSOLIDATED, version, description.checksums is not None, td)


def _write_consolidated(
    td: TensorCollection, path: str, checksum: bool, progress: Progress, *, atomic: bool
) -> None:
    description, members = capture(td, streaming=True)
    check_sources(description, members)
    trailer = write_trailer(description, members, checksum)
    write_file(path, description, members, trailer, atomic=atomic, progress=progress)


def _format_by_start(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        if file.read(9)[8:] == b"{":
            return SAFETENSORS
    return HDF5 if is_hdf5(path) else None
