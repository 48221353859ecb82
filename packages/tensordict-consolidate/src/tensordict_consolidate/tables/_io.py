"""The libraries, and the files that they read and write. An open file may stand for a path."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

from tensordict_consolidate.common.errors import FormatError
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.files import replacing
from tensordict_consolidate.common.sources import open_source, shown_name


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
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise FormatError(source, str(error).strip()) from None


def read_text(path: Any, encoding: str | None) -> str:
    """Return all of a text file, which is compressed if its name says so."""
    with reading(path) as file:
        codec = _codec(path)
        data = (pa.CompressedInputStream(file, codec) if codec else file).read()
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    try:
        return str(data, encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = f'line {line} is not {error.encoding}. Name the encoding, as in encoding="cp1252"'
        raise FormatError(name_of(path), cause) from None


@contextlib.contextmanager
def writing(path: Any) -> Iterator[Any]:
    """Yield where pyarrow is to write: a draft that then replaces ``path``."""
    if hasattr(path, "write"):
        yield path
    else:
        with replacing(path) as draft:
            yield str(draft)


def write_text(path: Any, text: str, encoding: str = "utf-8") -> None:
    """Write a text file, compressed if its name says so."""
    if hasattr(path, "write"):
        path.write(text if isinstance(path, io.TextIOBase) else text.encode(encoding))
        return
    with writing(path) as draft, pa.output_stream(draft, _codec(path)) as file:
        file.write(text.encode(encoding))


def _codec(path: Any) -> str | None:
    ending = "" if hasattr(path, "read") else shown_name(path).lower().rpartition(".")[2]
    return {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}.get(ending)
