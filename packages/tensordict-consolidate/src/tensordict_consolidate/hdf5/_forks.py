"""Keeps a forked child from a file that its parent writes.

HDF5 writes its idea of the file's end when it closes one, and that of a child is stale. The child
also shares the lock, which would outlast the parent's closing.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import tempfile
import weakref
from typing import Any

from tensordict_consolidate.common.files import identity_of

# The ``h5py.File`` objects that we opened for writing, and those that came from a parent.
_writers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: dict[int, Any] = {}


def watch_writer(file: Any) -> None:
    """Have children of this process only read a file."""
    _writers[id(file)] = file


def close_file(file: Any) -> None:
    """Close a file. What HDF5 would write into an inherited one goes to a scratch file."""
    if _inherited.pop(id(file), None):
        with tempfile.TemporaryFile() as scratch:
            os.dup2(scratch.fileno(), file.id.get_vfd_handle(), inheritable=False)
    file.close()


def _inherit_writers() -> None:
    for file in filter(None, list(_writers.values())):
        _inherited[id(file)], handle = file, file.id.get_vfd_handle()
        atexit.register(close_file, file)
        with contextlib.suppress(OSError), open(file.filename, "rb") as reader:
            if identity_of(reader.fileno()) == identity_of(handle):
                os.dup2(reader.fileno(), handle, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inherit_writers)
