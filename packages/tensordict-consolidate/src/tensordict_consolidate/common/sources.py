"""The bytes of one stored file, by ranges: from a local path or, through fsspec, from a URL."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from tensordict_consolidate.common.checks import check_metadata_size, refuse_lfs_pointer
from tensordict_consolidate.common.errors import ForeignDataError, FormatError, TruncatedError
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.files import Identity, PathLike, is_url

# Opening a pipe would wait for its other end.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_REQUEST_BYTES = 32 << 20
_LFS_POINTER_BYTES = 1024
# A user and password, and a query, which may hold a signature.
_SECRETS = re.compile(r"(?<=/)[^/]*@|\?.*")
# What tells one version of a file from the next, as the file systems of fsspec call it.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "Last-Modified", "created")


class Source(io.RawIOBase):
    """A file that is open for reading. It also serves a library that wants a seekable file.

    Attributes:
        name: What messages call it. It holds no password.
        size: Its length in bytes.
        path: Its local path, or ``None`` if it has none and so cannot be mapped.
        identity: That of the local file, whose descriptor is ``fileno()``.
    """

    name: str
    size: int
    path: str | None = None
    identity: Identity | None = None
    _position = 0

    def _fetch(self, start: int, count: int) -> bytes:
        raise NotImplementedError

    def read_at(self, start: int, count: int) -> bytes:
        """Return ``count`` bytes from ``start``, or fewer at the end."""
        count = min(count, self.size - start)
        data = self._fetch(start, count) if count > 0 else b""
        while len(data) < count:
            more = self._fetch(start + len(data), count - len(data))
            if not more:
                raise TruncatedError(self.name, "it became shorter while it was being read")
            data += more
        return data

    def read_metadata(self) -> bytes:
        """Return all of a file that holds only metadata, unless it is past the limit on that."""
        check_metadata_size(self.size, self.name)
        return self.read_at(0, self.size)

    def read_into(self, buffer: Any, start: int) -> None:
        """Fill a writable buffer with the bytes from ``start``, with little memory besides."""
        view = memoryview(buffer).cast("B")
        if start + len(view) > self.size:
            raise TruncatedError(self.name, f"it has {self.size} bytes of {start + len(view)}")
        for done in range(0, len(view), _REQUEST_BYTES):
            part = view[done : done + _REQUEST_BYTES]
            part[:] = self.read_at(start + done, len(part))

    def refresh(self) -> None:
        """Look again at the size of a local file."""

    def check_unchanged(self) -> None:
        """Raise unless all reads so far saw one version. The end of a ``with`` block does this."""

    def __exit__(self, kind: Any, *rest: Any) -> None:
        with contextlib.closing(self):
            if kind is None:
                self.check_unchanged()

    def readable(self) -> bool:
        """Return true."""
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the position of ``read``."""
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Read from the position, and return how many bytes there were."""
        view = memoryview(buffer).cast("B")[: max(self.size - self._position, 0)]
        if view:
            self.read_into(view, self._position)
        self._position += len(view)
        return len(view)

    def readall(self) -> bytes:
        """Return all that follows the position."""
        return self.read(max(self.size - self._position, 0)) or b""


class LocalFile(Source):
    """A regular file at a local path, whatever it holds."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self.name = self.path = path
        self._descriptor = os.open(path, _READ_FLAGS)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            hint = ": load_memmap opens a directory" if stat.S_ISDIR(status.st_mode) else ""
            raise ForeignDataError(path, f"it is not a regular file{hint}")
        self.size, self.identity = status.st_size, (status.st_dev, status.st_ino)

    def _fetch(self, start: int, count: int) -> bytes:
        if hasattr(os, "pread"):  # Threads and forked children would share a position.
            return os.pread(self._descriptor, count, start)
        os.lseek(self._descriptor, start, os.SEEK_SET)
        return os.read(self._descriptor, count)

    def refresh(self) -> None:
        """Look again at the size."""
        self.size = os.fstat(self._descriptor).st_size

    def fileno(self) -> int:
        """Return the descriptor."""
        return self._descriptor

    def close(self) -> None:
        """Close the descriptor, once."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
        super().close()


class _RemoteFile(Source):
    def __init__(self, url: str) -> None:
        self.name, self._whole = shown_name(url), b""
        with self._naming_errors():
            self._system, self._key = extra("fsspec").url_to_fs(url)
        self._version = self._current_version()
        if self._version["size"] is None:
            with self._naming_errors():
                self._whole = self._system.cat_file(self._key)
        self.size = len(self._whole) or self._version["size"] or 0

    def _current_version(self) -> dict[str, Any]:
        with self._naming_errors():
            self._system.invalidate_cache(self._key)
            info = self._system.info(self._key)
        if info["type"] == "directory":
            raise ForeignDataError(self.name, "it is a directory, and only one file opens by URL")
        return {field: info.get(field) for field in _VERSION_FIELDS}

    def _fetch(self, start: int, count: int) -> bytes:
        if not self._whole:
            with self._naming_errors():
                data: bytes = self._system.cat_file(self._key, start=start, end=start + count)
            if len(data) <= count:
                return data
            self._whole = data  # The server knows no ranges.
        return self._whole[start : start + count]

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise FormatError(self.name, "it was replaced while it was being read")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        # Each protocol has errors of its own, and their texts repeat the URL with its secrets.
        try:
            yield
        except ImportError:
            raise
        except Exception as error:
            cause: Any = error.__cause__ or error
            status = getattr(cause, "status", None)
            if isinstance(error, FileNotFoundError) and (cause is error or status == 404):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), self.name) from None
            text = " ".join(_SECRETS.sub("", word) for word in str(cause).split())
            raise OSError(f"Cannot read {self.name}: {type(cause).__name__}: {text}") from None


def open_source(location: PathLike) -> Source:
    """Open a local file or a URL.

    Raises:
        ForeignDataError: If it is not a regular file, or is a Git LFS pointer.
        OSError: If it cannot be opened.
    """
    text = os.fsdecode(location)
    source = _RemoteFile(text) if is_url(text) else LocalFile(text)
    if source.size < _LFS_POINTER_BYTES:
        try:
            refuse_lfs_pointer(source.read_at(0, source.size), source.name)
        except BaseException:
            source.close()
            raise
    return source


def shown_name(location: PathLike) -> str:
    """Return a path, or a URL without its secrets."""
    text = os.fsdecode(location)
    return _SECRETS.sub("", text) if is_url(text) else text
