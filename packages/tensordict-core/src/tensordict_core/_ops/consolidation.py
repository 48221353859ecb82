"""One block of memory, one file or one buffer. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

import os
from typing import Any, Literal, Protocol, Self, TypeVar, overload

import torch

from tensordict_core._arguments import DeviceLike, as_device
from tensordict_core._ops.admission import Admission
from tensordict_core._upward import consolidate_package

T_co = TypeVar("T_co", covariant=True)
# The method ``bytes`` hides the type inside the class.
_Bytes = bytes


class Pending(Protocol[T_co]):
    """What type checkers know of a ``TensorDictFuture``."""

    def result(self) -> T_co:
        """Wait for the tensordict."""


def unpickle_block(state: tuple[Any, ...], data: Any) -> Any:
    """Load the pickle of a consolidated tensordict. Stored pickles name this function.

    It is here so that ``torch.load(weights_only=True)`` accepts it once core is imported.
    """
    return consolidate_package().from_pickle(state, data)


torch.serialization.add_safe_globals([unpickle_block])


class Consolidation(Admission):
    """Packs every tensor into one block."""

    _unpickle_block = staticmethod(unpickle_block)

    @overload
    def consolidate(
        self,
        filename: str | os.PathLike[str] | None = ...,
        *,
        num_threads: int = ...,
        device: DeviceLike | None = ...,
        non_blocking: bool = ...,
        inplace: bool = ...,
        return_early: Literal[False] = ...,
        use_buffer: bool = ...,
        share_memory: bool = ...,
        pin_memory: bool = ...,
        metadata: bool = ...,
        atomic: bool = ...,
        checksum: bool = ...,
        portable: bool | None = ...,
    ) -> Self: ...

    @overload
    def consolidate(
        self,
        filename: str | os.PathLike[str] | None = ...,
        *,
        return_early: bool,
        **options: Any,
    ) -> Self | Pending[Self]: ...

    def consolidate(  # type: ignore[misc]  # The second overload abridges the options.
        self,
        filename: str | os.PathLike[str] | None = None,
        *,
        num_threads: int = 0,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        inplace: bool = False,
        return_early: bool = False,
        use_buffer: bool = False,
        share_memory: bool = False,
        pin_memory: bool = False,
        metadata: bool = False,
        atomic: bool = True,
        checksum: bool = False,
        portable: bool | None = None,
    ) -> Any:
        """Return a locked copy whose tensors are all views of one block of memory.

        Pickling, ``to`` and sending then move that block whole, and in-place arithmetic runs as
        one kernel per dtype. The copies are detached. Unlocking the result ends all this.

        A tensordict that is consolidated already is returned as it is, and its own ``filename``
        brings that file up to date. Another ``filename``, another ``device``, ``share_memory`` or
        ``pin_memory`` alone gives a new one. ``td.contiguous().consolidate()`` always does.

        Args:
            filename: Make this file the block, so that writes to the tensors of the result reach
                it. Its objects cannot change. An existing file is replaced once the new one is
                complete and synced, and whoever has loaded it keeps the old values.
            num_threads: How many threads copy. One thread writes CPU tensors to a file, unless
                ``return_early`` is set.
            device: Where the block goes. By default the tensordict's device, or else the CPU.
            non_blocking: Do not wait for copies between devices.
            inplace: Replace the tensors of this tensordict, lock it and return it.
            return_early: With more than one thread, return a ``TensorDictFuture`` at once.
            use_buffer: With ``filename``, keep the block in shared memory and write the file from
                it. Later writes do not reach the file.
            share_memory: Put the block in shared memory.
            pin_memory: Put the block in pinned memory.
            metadata: Both values give the same result: the structure always travels with the
                block, which is what ``True`` asks for.
            atomic: If false, write into an existing file, which shows in whatever maps it. One that
                holds data of the source, or is larger and ``use_buffer`` is not set, is replaced.
            checksum: Store a checksum of each tensor in the file, for ``verify=True``. A write to
                the result outdates it, until ``consolidate(filename)`` is called on that result.
            portable: ``True`` writes version 1 of the format, which the PyPI release reads.
                ``False`` stores the rows of non-tensor entries as columns, which are read one at a
                time. By default only large ones are.

        Raises:
            UnstorableError: If a tensor is sparse or quantized, or a file cannot hold a non-tensor
                value. An existing file is left as it was.
            RuntimeError: If ``filename`` comes with a device other than the CPU, ``return_early``
                with ``use_buffer`` or ``non_blocking``, or ``pin_memory`` without an accelerator.
            ValueError: If ``pin_memory`` comes with another placement, ``checksum`` or
                ``portable`` without a file, or the tensordict is over 100 levels deep.
            BlockingIOError: If ``filename`` is an HDF5 file that is open for writing.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(w=torch.ones(2, 2), head={"b": torch.zeros(2)}).consolidate()
            >>> td.is_consolidated(), td.is_locked
            (True, True)
            >>> td.add_(1)["head", "b"]
            tensor([1., 1.])
        """
        del metadata
        return consolidate_package().consolidate(
            self,
            filename,
            num_threads=num_threads or 0,
            device=as_device(device),
            non_blocking=non_blocking,
            inplace=inplace,
            return_early=return_early,
            use_buffer=use_buffer,
            share_memory=share_memory,
            pin_memory=pin_memory,
            atomic=atomic,
            checksum=checksum,
            portable=portable,
        )

    def is_consolidated(self) -> bool:
        """Tell whether the tensors are still those that were packed into one block.

        This is false after ``unlock_``, and once a tensor was added, removed or replaced.
        """
        return self._packed is not None and bool(consolidate_package().is_consolidated(self))

    @classmethod
    def from_consolidated(cls, filename: str | os.PathLike[str], *, verify: bool = False) -> Self:
        """Act as :func:`tensordict.from_consolidated`, and give the root this class."""
        return cls._adopt_block(consolidate_package().from_consolidated(filename, verify=verify))

    def to_bytes(self, *, checksum: bool = True, portable: bool | None = None) -> _Bytes:
        """Return what a consolidated file would contain, for a socket or a queue.

        Args:
            checksum: Store a checksum of each tensor, which ``from_bytes`` compares.
            portable: As in ``consolidate``.

        Raises:
            UnstorableError: If a tensor or a non-tensor value cannot be stored without pickle.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> message = TensorDict(x=torch.arange(3), note="hello").to_bytes()
            >>> TensorDict.from_bytes(message)["note"]
            'hello'
        """
        data: _Bytes = consolidate_package().to_bytes(self, checksum=checksum, portable=portable)
        return data

    @classmethod
    def from_bytes(
        cls, data: _Bytes | bytearray | memoryview, *, verify: bool | None = None
    ) -> Self:
        """Undo ``to_bytes``. The tensors are views of ``data`` if it is writable.

        Args:
            data: Any contiguous buffer that holds one message, and nothing else. It is copied
                once if it is read-only, or does not start at a multiple of 16 bytes.
            verify: Whether to compare the tensors with their checksums. By default it does, if
                there are any.

        Raises:
            FormatError: If the data is damaged or of another kind.
        """
        loaded = consolidate_package().from_bytes(data, verify=verify)
        return loaded if type(loaded) is cls else cls._adopt_block(loaded)

    @classmethod
    def _adopt_block(cls, loaded: Any) -> Self:
        """Give a loaded root this class. It stays consolidated if it keeps its tensors."""
        adopted: Self = cls._adopt(loaded)
        if adopted._packed is None and loaded._packed is not None:
            loaded._packed.hand_over(adopted)
        return adopted
