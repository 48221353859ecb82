"""The libraries, and the files that they read and write. An open file may stand for a path."""

from __future__ import annotations

import contextlib
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from tensordict_consolidate.common.errors import FormatError
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.files import local_path, replacing
from tensordict_consolidate.common.sources import open_source, shown_name

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz", ".zip": "zip"}
_CODEC_ERRORS = (lzma.LZMAError, zipfile.BadZipFile, zlib.error, EOFError)


class _Library:
    """A module that is imported when it is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that look through a module do not need the library.
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(extra(self._module), name))


pa, pd = _Library("pyarrow"), _Library("pandas")
pc, pcsv, pq = (_Library(f"pyarrow.{name}") for name in ("compute", "csv", "parquet"))


def name_of(path: Any) -> str:
    """Return what a message calls a path, a URL or an open file."""
    return str(getattr(path, "name", "the file")) if hasattr(path, "read") else shown_name(path)


@contextlib.contextmanager
def reading(path: Any) -> Iterator[Any]:
    """Yield a file for pyarrow to read, under ``named_errors``."""
    with contextlib.ExitStack() as stack:
        file = path
        if not hasattr(path, "read"):
            file = stack.enter_context(open_source(path))
            if file.path is not None:
                file = stack.enter_context(pa.OSFile(file.path))
        with named_errors(name_of(path)):
            yield file


@contextlib.contextmanager
def named_errors(source: str) -> Iterator[None]:
    """Turn what pyarrow finds wrong with a file into a ``FormatError``."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, *_CODEC_ERRORS) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise FormatError(source, str(error).strip()) from None


def read_text(path: Any, encoding: str | None = None, compression: str | None = "infer") -> str:
    """Return all of a text file, which by default is compressed if its name says so."""
    codec = _codec(path, compression)
    with reading(path) as file:
        data = _inflated(file.read(), codec) if codec else file.read()
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    try:
        return str(data, encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = f'line {line} is not {error.encoding}. Name the encoding, as in encoding="cp1252"'
        raise FormatError(name_of(path), cause) from None


def first_line(path: Any, encoding: str = "utf-8", compression: str | None = "infer") -> str:
    """Return the first line of a local text file, without inflating the rest."""
    if (codec := _codec(path, compression)) == "zip":
        return ""  # Only an append asks, and a zip refuses it.
    with reading(path) as file:
        if codec == "xz":
            file = lzma.open(file)  # noqa: SIM115
        elif codec:
            file = pa.input_stream(file, codec)
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            return text.readline().removeprefix("\ufeff")


@contextlib.contextmanager
def writing(path: Any) -> Iterator[Any]:
    """Yield where pyarrow is to write: a draft that then replaces ``path``."""
    if hasattr(path, "write"):
        yield path
    else:
        with replacing(path) as draft:
            yield str(draft)


def write_text(
    path: Any,
    text: str,
    encoding: str = "utf-8",
    compression: str | None = "infer",
    mode: str = "w",
) -> None:
    """Write a file for ``read_text``, or with ``mode="a"`` add to its end."""
    codec = _codec(path, compression)
    if mode not in ("w", "a") or (mode, codec) == ("a", "zip"):
        raise ValueError(f"mode must be 'w' or, unless the file is a zip, 'a'. Got {mode!r}.")
    name = PurePath(name_of(path)).stem
    if hasattr(path, "write"):
        is_text = isinstance(path, io.TextIOBase) and not codec
        path.write(text if is_text else _deflated(text.encode(encoding), codec, name))
    elif mode == "w":
        with replacing(path) as draft:
            draft.write_bytes(_deflated(text.encode(encoding), codec, name))
    else:
        with open(local_path(path), "a+b", buffering=0) as file:
            # Only the start of a file has a byte order mark.
            mark = "".encode(encoding) if (size := file.tell()) else b""
            ends = [end.encode(encoding).removeprefix(mark) for end in "\n\r"]
            file.seek(max(size - len(ends[0]), 0))
            if size > len(mark) and not codec and file.read() not in ends:
                text = f"\n{text}"  # The last row was saved without a line end.
            data = _deflated(text.encode(encoding).removeprefix(mark), codec, name)
            try:
                while data:
                    data = data[file.write(data) :]
            except BaseException:
                file.truncate(size)
                raise


def take_file_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return those about the file: pandas only sees text, and would pass over them."""
    if "storage_options" in options:
        raise TypeError("In place of storage_options, pass a file that fsspec.open has opened.")
    return {key: options.pop(key) for key in ("encoding", "compression", "mode") if key in options}


def _codec(path: Any, compression: str | None) -> str | None:
    if compression == "infer":
        is_open = hasattr(path, "read") or hasattr(path, "write")
        return None if is_open else _CODECS.get(PurePath(shown_name(path)).suffix.lower())
    if compression not in (None, *_CODECS.values()):
        raise ValueError(f"compression must be one of {[*_CODECS.values()]}, got {compression!r}.")
    return compression


def _inflated(data: bytes, codec: str) -> Any:
    if codec == "zip":
        archive = zipfile.ZipFile(io.BytesIO(data))
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise zipfile.BadZipFile(f"it holds {len(names)} files, and a table is one")
        return archive.read(names[0])
    if codec == "xz":
        return lzma.decompress(data)
    return pa.input_stream(pa.py_buffer(data), codec).read()


def _deflated(data: bytes, codec: str | None, name: str) -> Any:
    if codec == "zip":
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, data)
        return packed.getvalue()
    if codec in (None, "xz"):
        return lzma.compress(data) if codec else data
    with pa.output_stream(packed := pa.BufferOutputStream(), codec) as file:
        file.write(data)
    return packed.getvalue().to_pybytes()
