"""An open file, and what all the groups of one handle have in common."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tensordict_consolidate.common.errors import ForeignDataError, TruncatedError
from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.hdf5._format import FILE_OPTIONS, LIBRARY_ERRORS, h5py
from tensordict_consolidate.hdf5._write import Writer

T = TypeVar("T")

MODES = ("r", "r+", "w", "w-", "x", "a")
# An open dataset takes tens of kilobytes, and opening one takes longer than reading a few rows.
_MOST_OPEN_DATASETS = 1024


def open_file(filename: PathLike, mode: str, **options: Any) -> Any:
    """Open an HDF5 file. A new one lists its keys in the order in which they were added."""
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}.")
    path = os.path.abspath(filename)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ForeignDataError(path, "it is not a regular file")
    try:
        return h5py().File(path, mode, **FILE_OPTIONS, **options)
    except LIBRARY_ERRORS as error:
        if getattr(error, "errno", None) is not None:
            raise
        if "already open" in str(error):
            raise OSError(f"Cannot open {path} in mode {mode!r} before it is closed.") from error
        kind = TruncatedError if "truncated" in str(error) else ForeignDataError
        raise kind(path, f"it is not a whole HDF5 file ({error})") from error


class OpenFile:
    """The file behind a ``PersistentTensorDict`` and its nested handles.

    Attributes:
        columns: Whether foreign arrays of strings or records are read row by row.
    """

    def __init__(
        self, file: Any, writer: Writer, device: torch.device | None, columns: bool
    ) -> None:
        self.file, self.writer, self.device, self.columns = file, writer, device, columns
        self.name: str = file.filename
        self.is_writable: bool = file.mode != "r"
        self.open_datasets = 0
        self._pending: list[Callable[[], None]] | None = None

    def has_room(self) -> bool:
        """Tell whether one more dataset may stay open."""
        return self.open_datasets < _MOST_OPEN_DATASETS

    def add_checksums(self) -> None:
        """Give a checksum to each entry that is added from now on."""
        self.writer = dataclasses.replace(self.writer, checksum=True)

    def check_open(self) -> None:
        """Raise ``ValueError`` if the file is closed."""
        if not self.file.id.valid:
            raise ValueError(f"The HDF5 file {self.name} is closed.")

    def check_writable(self) -> None:
        """Raise if the file cannot be written."""
        self.check_open()
        if not self.is_writable:
            raise ReadOnlyError(f"{self.name} is open read-only. To write, open it with mode='r+'.")

    def transaction(self, action: Callable[[], T]) -> T:
        """Run ``action``, then the row writes that it asked for, and flush."""
        if self._pending is not None:
            return action()
        self._pending = []
        try:
            result = action()
            self.catch_up()
        finally:
            self._pending = None
        if self.is_writable:
            self.file.flush()
        return result

    def later(self, write: Callable[[], None]) -> None:
        """Do a write once all the others of its transaction have been accepted."""
        if self._pending is None:
            self.transaction(write)
        else:
            self._pending.append(write)

    def catch_up(self) -> None:
        """Do the writes that wait, so that what comes next sees them."""
        if self._pending:
            writes, self._pending = self._pending, None
            try:
                for write in writes:
                    write()
            finally:
                self._pending = []


class ReadOnlyError(RuntimeError, PermissionError):
    """A write to a file that was opened for reading."""
