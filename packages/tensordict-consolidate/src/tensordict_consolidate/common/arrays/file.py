"""An open file of groups and arrays: all that the shared code asks of HDF5 and of Zarr."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote, unquote

import numpy as np
import torch
from torch import Size

from tensordict_consolidate.common.arrays.format import Encoded, is_plain_text
from tensordict_consolidate.common.checks import malformed
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    FormatError,
    KeyPath,
    brief,
    show_key,
)

T = TypeVar("T")

# Threads take turns, so each sees whole rows. With a lock for each file, two that copy between two
# files could wait for each other. A forked child must not inherit a write that is half done.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


class ReadOnlyError(RuntimeError, PermissionError):
    """A write to a file that cannot take one."""


@dataclass(eq=False)
class ArrayFile(ABC):
    """The file behind a ``PersistentTensorDict`` and its nested handles.

    A *node* is a group or an array of the library. Its *stamp* tells it from any other node, also
    from one that later takes its name.

    Attributes:
        options: Those of the library for a new array.
        device: Where tensors go when they are read.
        columns: Whether foreign arrays of strings or records are read row by row.
        checksum: Whether a new array gets one.
        name: What messages call the file.
        root: The group that was opened, or ``None`` once the file is closed.
    """

    options: dict[str, Any] = field(default_factory=dict)
    device: torch.device | None = None
    columns: bool = True
    allow_pickle: bool = False
    checksum: bool = False
    name: str = ""
    root: Any = None
    is_writable: bool = False
    open_arrays: int = 0
    _in_transaction: bool = False

    backend: ClassVar[str]
    title: ClassVar[str]
    known_options: ClassVar[list[str]]
    # What starts the name of a key that cannot be its own name, and which keys those are.
    escape: ClassVar[str]
    reserved: ClassVar[re.Pattern[str]]
    # Whether a handle on a group can still read it once another has taken its name.
    keeps_replaced_nodes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if unknown := sorted(self.options.keys() - self.known_options):
            raise TypeError(
                f"Unexpected keyword arguments {unknown}. "
                f"The options of an array in {self.title} are {self.known_options}."
            )

    @abstractmethod
    def open(self, location: Any, writable: bool, *, is_copy: bool = False) -> None:
        """Open what exists. The copy that a pickle makes may have to do with reading."""

    @abstractmethod
    def attach(self, group: Any) -> None:
        """Use a group that the caller has opened."""

    @abstractmethod
    def create(
        self, location: Any, fill: Callable[[], None], replace: bool, sync: bool | None
    ) -> None:
        """Have ``fill`` write below the root of a draft, put that in place, and leave it open."""

    @abstractmethod
    def close(self) -> None:
        """Close the file, if it is open."""

    @abstractmethod
    def locate(self, group: Any) -> tuple[Any, str] | None:
        """Return what opens the file of a group again, and its path there, if there is a way."""

    @abstractmethod
    def names(self, group: Any) -> list[str]:
        """Return the names that may be those of nodes, in the order of the keys."""

    @abstractmethod
    def stamp(self, group: Any, name: str) -> Hashable | None:
        """Return that of a node, or ``None`` if there is none. ``"."`` is the group itself."""

    @abstractmethod
    def check_current(self, node: Any, stamp: Hashable) -> None:
        """Raise if what was just read from a node may have come from another."""

    @abstractmethod
    def child(self, group: Any, name: str, path: KeyPath) -> Any:
        """Return a group, or the ``Leaf`` of an array."""

    @abstractmethod
    def attribute(self, node: Any, name: str) -> Any:
        """Return one of our attributes as a JSON value, or ``None``."""

    @abstractmethod
    def user_attributes(self, node: Any) -> dict[str, Any]:
        """Return all the other attributes."""

    @abstractmethod
    def set_attributes(self, node: Any, attributes: Mapping[str, Any]) -> None:
        """Add or replace some attributes."""

    @abstractmethod
    def encode(self, values: list[Any], size: Size | None, path: KeyPath) -> Encoded:
        """Return a column of that batch size or, without one, one object for all rows."""

    @abstractmethod
    def check_entry(self, path: KeyPath, shape: Size) -> None:
        """Raise ``UnstorableError`` for a key or a shape that the format cannot hold."""

    @abstractmethod
    def add_group(self, group: Any, name: str, attributes: Mapping[str, Any]) -> Any:
        """Create a group."""

    @abstractmethod
    def adding_array(
        self, group: Any, name: str, shape: Size, dtype: np.dtype[Any], attributes: Any
    ) -> contextlib.AbstractContextManager[Any]:
        """Create an array of zeros, and yield it to be filled."""

    @abstractmethod
    def can_move(self, group: Any, target: Any) -> bool:
        """Tell whether a node can go from one group to another without a copy."""

    @abstractmethod
    def move(self, group: Any, name: str, target: Any, new_name: str) -> None:
        """Move a node, over any that has the new name."""

    @abstractmethod
    def delete(self, group: Any, name: str) -> None:
        """Remove a node, if there is one."""

    @abstractmethod
    def is_only_name(self, group: Any, name: str) -> bool:
        """Tell whether a write into an array would change nothing but this entry."""

    @abstractmethod
    def changing(self) -> contextlib.AbstractContextManager[object]:
        """Surround one whole write. At its end, other readers can see it."""

    def check_writable(self, new_bytes: int = 0) -> None:
        """Raise if the file cannot be written, or cannot grow by that much."""
        self.check_open()
        if not self.is_writable:
            raise ReadOnlyError(f"{self.name} is open read-only. To write, open it with mode='r+'.")

    def check_open(self) -> None:
        """Raise ``ValueError`` if the file is closed."""
        if self.root is None:
            raise ValueError(f"The {self.title} file {self.name} is closed.")

    def transaction(self, action: Callable[[], T]) -> T:
        """Run one whole write, while no other runs."""
        with LOCK:
            if self._in_transaction or not self.is_writable:
                return action()
            self.check_open()
            self._in_transaction = True
            try:
                with self.changing():
                    return action()
            finally:
                self._in_transaction = False

    @property
    def pending(self) -> str:
        """The name under which an entry is written, before it takes the place of the old one."""
        return f"{self.escape}%pending"

    def name_of(self, key: str) -> str:
        """Return the name of the node that stores a key."""
        if self.reserved.search(key) or key.startswith(self.escape) or not is_plain_text(key):
            return self.escape + quote(key, safe="", errors="surrogatepass")
        return key

    def key_of(self, name: str) -> str:
        """Undo ``name_of``. Any other name is its own key."""
        if name.startswith(self.escape):
            with contextlib.suppress(UnicodeError):
                key = unquote(name.removeprefix(self.escape), errors="surrogatepass")
                if self.name_of(key) == name:
                    return key
        return name

    def facts(self, node: Any, name: str, path: KeyPath) -> dict[str, Any]:
        """Return an attribute that holds a JSON object. It is empty if there is none."""
        facts = self.attribute(node, name)
        if facts is not None and type(facts) is not dict:
            raise malformed(self.name, path, f"its attribute {name} is not a JSON object")
        return facts or {}

    @contextlib.contextmanager
    def reading(self, path: KeyPath) -> Iterator[None]:
        """Give an error of the library the name of the file and of the entry."""
        self.check_open()
        try:
            yield
        except (FormatError, MemoryError):
            raise
        except Exception as error:  # Neither library has an exception of its own.
            raise self.unreadable(path, brief(error, 300)) from error

    def unreadable(self, path: KeyPath, cause: str) -> FormatError:
        """Return the error for something that the library could not read."""
        return ForeignDataError(self.name, f"{self.title} cannot read {show_key(path)}: {cause}")
