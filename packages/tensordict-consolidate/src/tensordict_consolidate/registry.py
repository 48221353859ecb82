"""Every format behind one face. A format joins by one row of ``FORMATS``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from tensordict_consolidate import checkpoint, tables
from tensordict_consolidate.common.errors import (
    ChecksumError,
    ForeignDataError,
    FormatError,
    KeyPath,
    VersionError,
)
from tensordict_consolidate.common.pickles import pickles_allowed
from tensordict_consolidate.common.sources import Source, open_source
from tensordict_consolidate.common.streaming import Progress
from tensordict_consolidate.formats.consolidated import open_block, read_stored, verify_data
from tensordict_consolidate.formats.safetensors import is_index, open_safetensors, write_safetensors
from tensordict_consolidate.formats.targets import is_hdf5
from tensordict_consolidate.formats.writing import write_consolidated
from tensordict_consolidate.memmap import convert_to_memmap, open_memmap
from tensordict_consolidate.persistent import describe_arrays, file_class, open_arrays, write_arrays

# What a file says about its entries, beside their values: by key, then by name.
Attributes: TypeAlias = Mapping[KeyPath, Mapping[str, Any]]


class Request(NamedTuple):
    """What to open.

    Attributes:
        path: A path or a URL.
        source: Its bytes, or ``None`` if it is a directory.
        allow_pickle: Whether stored pickles may be loaded.
        closing: Takes what has to stay open for as long as the data is used.
        outline_only: Whether keys, shapes and dtypes are enough, so that leaves may be on ``meta``.
    """

    path: str
    source: Source | None
    allow_pickle: bool
    closing: ExitStack
    outline_only: bool = False

    def has(self, signature: bytes, start: int = 0) -> bool:
        """Tell whether this is a file with those bytes at ``start``."""
        return self.source is not None and self.source.read_at(start, len(signature)) == signature


class Opened(NamedTuple):
    """Data that is open for reading. No leaf has been read, if the format allows that.

    Attributes:
        td: The tensordict.
        version: That of our format, or ``None`` if other software wrote the data.
        has_checksums: Whether ``Format.verify`` has something to compare the data with.
        attributes: The attributes in HDF5 or Zarr, or the metadata of a safetensors file.
    """

    td: Any
    version: int | None = None
    has_checksums: bool = False
    attributes: Attributes = MappingProxyType({})


class Format(NamedTuple):
    """One way to store a tensordict.

    Attributes:
        name: What the command line calls it.
        suffixes: The endings of a target's name that ask for it.
        recognise: Tells cheaply whether the data may be in this format.
        open: Validates the metadata. It raises ``ForeignDataError`` for another format.
        verify: Compares all the data with its checksums, if the format can have any.
        write: Called as ``write(td, path, progress=..., **options)``. It replaces the path
            atomically, and takes bounded memory. ``None`` if the format is only read.
        options: Those that it takes, of ``checksum``, ``portable``, ``allow_pickle`` and
            ``attributes``.
        keeps_attribute: Tells whether it can store an attribute, from its key and its value.
    """

    name: str
    suffixes: tuple[str, ...]
    recognise: Callable[[Request], bool]
    open: Callable[[Request], Opened]
    verify: Callable[[Request, Progress], object] | None
    write: Callable[..., object] | None
    options: tuple[str, ...] = ()
    keeps_attribute: Callable[[KeyPath, Any], bool] = lambda key, value: False


def _open_consolidated(request: Request) -> Opened:
    assert request.source is not None
    stored = read_stored(request.source)
    td = open_block(request.source, stored, "read").root()
    return Opened(td, stored.version, stored.checksums is not None)


def _verify_consolidated(request: Request, progress: Progress) -> None:
    source: Any = request.source
    verify_data(read_stored(source), source.read_at, source.name, progress)


def _open_memmap(request: Request) -> Opened:
    options = {"allow_pickle": request.allow_pickle, "outline": request.outline_only}
    return Opened(*open_memmap(request.path, **options))


def _verify_memmap(request: Request, progress: Progress) -> None:
    open_memmap(request.path, verify=True, allow_pickle=request.allow_pickle, outline=True)


def _open_safetensors(request: Request) -> Opened:
    td, version, metadata = open_safetensors(request.path, read=not request.outline_only)
    return Opened(td, version, attributes={(): metadata} if metadata else {})


def _write_safetensors(td: Any, path: str, *, progress: Progress, attributes: Any = None) -> None:
    write_safetensors(td, path, attributes and attributes[()], progress)


def _open_checkpoint(request: Request) -> Opened:
    states = checkpoint.read_states(checkpoint.open_files(request.path), request.outline_only)
    return Opened(checkpoint.as_tensordict(states), checkpoint.VERSION, has_checksums=True)


def _verify_checkpoint(request: Request, progress: Progress) -> None:
    for file in checkpoint.open_files(request.path):
        file.verify(progress)


def _is_hdf5(request: Request) -> bool:
    return request.source is not None and is_hdf5(request.source.read_at)


def _is_zarr(request: Request) -> bool:
    return any(os.path.isfile(os.path.join(request.path, n)) for n in ("zarr.json", ".zgroup"))


def _array_format(name: str, suffixes: tuple[str, ...], recognise: Any, *options: str) -> Format:
    """Return the row of HDF5 or of Zarr."""

    def opened(request: Request, verify: bool = False) -> Any:
        td = open_arrays(name, request.path, allow_pickle=request.allow_pickle, verify=verify)
        return request.closing.enter_context(td)

    return Format(
        name,
        suffixes,
        recognise,
        open=lambda request: Opened(*describe_arrays(opened(request))),
        verify=lambda request, progress: opened(request, verify=True),
        write=lambda td, path, **options: write_arrays(name, td, path, **options).close(),
        options=("checksum", "attributes", *options),
        keeps_attribute=lambda key, value: file_class(name).keeps_attribute(value),
    )


def _open_parquet(request: Request) -> Opened:
    td, has_checksums = tables.open_parquet(request.source)
    return Opened(td, None, has_checksums)


def _verify_parquet(request: Request, progress: Progress) -> None:
    for batch in tables.iterate_parquet(request.path, {}, None, 1024):
        if progress is not None:
            progress(batch.bytes())


def _is_arrow(request: Request) -> bool:
    # The mark of a stream is also how a tensor of -1 starts.
    is_stream = request.has(b"\xff" * 4) and ".arrow" in request.path.lower()
    return is_stream or request.has(b"ARROW1")


def _text_table(
    name: str, read: Callable[..., Any], write: Callable[..., object], **options: Any
) -> Format:
    """Return the row of a table that only the name of its file tells."""
    suffixes = (f".{name}", f".{name}.gz")
    separator = "." if read is tables.read_csv else None
    return Format(
        name,
        suffixes,
        recognise=lambda request: (
            request.source is not None
            and request.source.name.lower().endswith(suffixes)
            and not request.source.name.endswith(".index.json")
        ),
        open=lambda request: Opened(read(request.path, {"separator": separator}, **options)),
        verify=None,
        write=lambda td, path, progress: write(td, path, separator, **options),
    )


# Data is offered to the rows in this order. A consolidated file comes first, because it starts with
# the user's tensors, which can look like anything.
FORMATS = [
    Format(
        "consolidated",
        (".td", ".tdc"),
        recognise=lambda request: request.source is not None,
        open=_open_consolidated,
        verify=_verify_consolidated,
        write=write_consolidated,
        options=("checksum", "portable"),
    ),
    _array_format("zarr", (".zarr",), _is_zarr, "allow_pickle"),
    Format(
        "checkpoint",
        (),
        recognise=lambda request: checkpoint.is_checkpoint(request.path, request.source),
        open=_open_checkpoint,
        verify=_verify_checkpoint,
        write=None,
    ),
    Format(
        "memmap",
        (".mm", ".memmap", "/"),
        recognise=lambda request: request.source is None and not _is_zarr(request),
        open=_open_memmap,
        verify=_verify_memmap,
        write=partial(convert_to_memmap, archive=False),
        options=("checksum", "portable"),
    ),
    Format(
        "archive",
        (".tdz",),
        recognise=lambda request: request.has(b"PK"),
        open=_open_memmap,
        verify=_verify_memmap,
        write=partial(convert_to_memmap, archive=True),
        options=("checksum", "portable"),
    ),
    Format(
        "safetensors",
        (".safetensors",),
        recognise=lambda request: request.has(b"{", 8) or is_index(request.source),
        open=_open_safetensors,
        verify=None,
        write=_write_safetensors,
        options=("attributes",),
        keeps_attribute=lambda key, value: not key and isinstance(value, str),
    ),
    _array_format("h5", (".h5", ".hdf5"), _is_hdf5),
    Format(
        "parquet",
        (".parquet", ".pq"),
        recognise=lambda request: request.has(b"PAR1"),
        open=_open_parquet,
        verify=_verify_parquet,
        write=lambda td, path, progress, checksum=True: tables.write_parquet(
            td, path, write_page_checksum=checksum
        ),
        options=("checksum",),
    ),
    Format(
        "arrow",
        (".arrow", ".feather"),
        recognise=_is_arrow,
        open=lambda request: Opened(tables.read_ipc(request.path)),
        verify=None,
        write=lambda td, path, progress: tables.write_ipc(td, path),
    ),
    _text_table("csv", tables.read_csv, tables.write_csv),
    _text_table("tsv", tables.read_csv, tables.write_csv, sep="\t"),
    _text_table("json", tables.read_json, tables.write_json),
    _text_table("jsonl", tables.read_json, tables.write_json, lines=True),
]


class Stored(NamedTuple):
    """Open data, and where it came from."""

    format: Format
    request: Request
    opened: Opened

    @property
    def name(self) -> str:
        """The path, or the URL without its secrets."""
        source = self.request.source
        return self.request.path if source is None else source.name

    def verify_checksums(self, progress: Progress = None) -> None:
        """Compare all the data with its checksums, if it has any."""
        if self.opened.has_checksums and self.format.verify is not None:
            self.format.verify(self.request, progress)


@contextlib.contextmanager
def open_stored(
    path: str, *, allow_pickle: bool = False, outline_only: bool = False
) -> Iterator[Stored]:
    """Open data in whichever format it is.

    Raises:
        FormatError: If it is in no known format, or damaged.
    """
    with ExitStack() as closing:
        source = None if os.path.isdir(path) else closing.enter_context(open_source(path))
        yield _open(Request(path, source, pickles_allowed(allow_pickle), closing, outline_only))


def _open(request: Request) -> Stored:
    errors = []
    for row in FORMATS:
        try:
            if row.recognise(request):
                return Stored(row, request, row.open(request))
        except FormatError as error:
            # The format is certain, and yet a checkpoint would open as plain safetensors.
            if isinstance(error, (ChecksumError, VersionError)):
                raise
            errors.append(error)
    # A reader that found its own format damaged knows more than those that found another.
    raise next((error for error in errors if not isinstance(error, ForeignDataError)), errors[-1])


def format_for(target: str) -> Format | None:
    """Return the format that the name of a target asks for. A directory asks for ``"/"``."""
    name = target.lower().replace(os.sep, "/")
    for ending in (name.rstrip("/"), f"{name}/" if os.path.isdir(target) else name):
        for row in FORMATS:
            if ending.endswith(row.suffixes):
                return row
    return None
