"""``consolidate``: copies the leaves of a tensordict into one block of memory, or into a file."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any, NamedTuple

import torch

from tensordict_consolidate.block.capture import Members, capture, check_sources
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.filling import new_block, wait_for
from tensordict_consolidate.block.inplace import check_inplace
from tensordict_consolidate.block.memory import BackingFile, map_block
from tensordict_consolidate.block.packed import PackedBlock, attach, packed_block
from tensordict_consolidate.block.rebuild import rebuild
from tensordict_consolidate.block.views import leaf_views
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.files import PathLike, identity_of
from tensordict_consolidate.common.future import in_background
from tensordict_consolidate.formats.trailer import write_trailer
from tensordict_consolidate.formats.writing import rewrite_trailer, write_file
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike, as_device, replace_leaves

# From a helper here, through ``consolidate`` and the method in core, to the caller.
_CALLER = 4


class _Request(NamedTuple):
    """The arguments of ``consolidate``."""

    path: str | None
    num_threads: int
    device: torch.device | None
    non_blocking: bool
    inplace: bool
    in_background: bool
    use_buffer: bool
    share_memory: bool
    pin_memory: bool
    atomic: bool
    checksum: bool

    @property
    def writes_through(self) -> bool:
        """Whether the file itself is the block."""
        return self.path is not None and not self.use_buffer


def consolidate(
    td: TensorCollection,
    filename: PathLike | None = None,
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
    atomic: bool = False,
    checksum: bool = False,
) -> Any:
    """Return a locked copy of ``td`` whose tensors are all views of one block.

    This is :meth:`tensordict.TensorDictBase.consolidate`, which says more.

    Args:
        td: Any tensordict or tensorclass. One that is consolidated already is returned as it is.
        filename: Make this file the block.
        num_threads: How many threads copy.
        device: Where the block goes.
        non_blocking: Do not wait for copies between devices.
        inplace: Replace the tensors of ``td``, and return it.
        return_early: With more than one thread, return a ``TensorDictFuture``.
        use_buffer: Keep the block in shared memory, and write the file from it.
        share_memory: Put the block in shared memory.
        pin_memory: Put the block in pinned memory.
        metadata: Both values give the same result: the structure always travels with the block.
        atomic: Keep an existing file until the new one is complete and synced.
        checksum: Store a checksum of each tensor in the file.

    Raises:
        UnstorableError: If an entry cannot be stored. An existing file is left as it was.
        BlockingIOError: If ``filename`` is an HDF5 file that is open for writing.
        ValueError: If options contradict each other. Some pairs raise ``RuntimeError``.

    Examples:
        >>> import torch
        >>> from tensordict_consolidate import consolidate, is_consolidated
        >>> from tensordict_core import TensorDict
        >>> is_consolidated(consolidate(TensorDict(gain=torch.ones(2)), "gains.td", atomic=True))
        True
    """
    del metadata  # Both values get what ``True`` asks for.
    threads = num_threads or 0
    request = _Request(
        path=None if filename is None else os.path.realpath(filename),
        num_threads=threads,
        device=as_device(device),
        non_blocking=non_blocking,
        inplace=inplace,
        in_background=return_early and threads > 1,
        use_buffer=use_buffer,
        share_memory=share_memory,
        pin_memory=pin_memory,
        atomic=atomic,
        checksum=checksum,
    )
    description, members = capture(td)
    packed = packed_block(td)
    if packed is not None and _still_holds(packed, description, members):
        return _already_consolidated(td, packed, description, members, request)
    _check(td, request)
    target = request.device or (CPU if request.path or pin_memory else td._device or CPU)
    check_sources(description, members, allow_meta=target.type == "meta")
    trailer = write_trailer(description, members, checksum) if request.path else b""
    job = partial(_pack, td, description, members, target, trailer, request)
    if not request.in_background:
        return job()
    wait_for({tensor.device for tensors in members for tensor in tensors})
    return in_background(torch.inference_mode(torch.is_inference_mode_enabled())(job))


def is_consolidated(td: TensorCollection) -> bool:
    """Tell whether ``td`` has a block, and all its tensors still lie in it."""
    packed = packed_block(td)
    return packed is not None and _still_holds(packed, *capture(td))


def _still_holds(packed: PackedBlock, description: Description, members: Members) -> bool:
    return packed.is_laid_out_as(description, members) or packed.holds(members)


def _check(td: TensorCollection, request: _Request) -> None:
    """Refuse arguments that contradict each other."""
    off_cpu = request.device is not None and request.device.type != "cpu"
    if request.num_threads < 0:
        raise ValueError(f"num_threads cannot be negative, got {request.num_threads}.")
    if request.path and off_cpu:
        raise RuntimeError("device and filename are mutually exclusive arguments, but for the CPU.")
    if not request.path and (request.atomic or request.checksum):
        raise ValueError("atomic=True and checksum=True concern a file: give a filename.")
    if request.in_background and (request.use_buffer or request.non_blocking):
        option = "use_buffer" if request.use_buffer else "non_blocking"
        raise NotImplementedError(f"return_early=True is not supported with {option}=True.")
    if request.pin_memory and (request.path or request.share_memory or off_cpu):
        raise ValueError("A pinned block cannot also be a file, shared memory or on a device.")
    if request.pin_memory and not torch.accelerator.is_available():
        raise RuntimeError("pin_memory=True requires an accelerator, and there is none.")
    if request.inplace:
        check_inplace(td, writes_through=request.writes_through)


def _pack(
    td: TensorCollection,
    description: Description,
    members: Members,
    device: torch.device,
    trailer: bytes,
    request: _Request,
) -> Any:
    path, file = request.path, None
    if not request.writes_through:
        block, members = new_block(
            description,
            members,
            device,
            shared=request.share_memory or path is not None,
            pinned=request.pin_memory,
            num_threads=request.num_threads,
            # A file is written from the block at once, so the copies must have finished.
            non_blocking=request.non_blocking and path is None,
        )
    if path is not None:
        file = _write(path, description, members, trailer, request)
        if request.writes_through:
            block = map_block(path, file.identity, description.nbytes, "r+")
            members = leaf_views(block, description.slabs)
    result = rebuild(description, members, block.device, set_device=path is not None)
    if request.inplace:
        replace_leaves(td, result)
        result = td
    result._lock()
    return attach(result, block, description, file)


def _write(
    path: str, description: Description, members: Members, trailer: bytes, request: _Request
) -> BackingFile:
    threaded = request.num_threads > 1 and (
        request.in_background or not all(t.is_cpu for tensors in members for t in tensors)
    )
    identity = write_file(
        path,
        description,
        members,
        trailer,
        atomic=request.atomic,
        keep_larger=request.use_buffer,
        num_threads=request.num_threads if threaded else 0,
    )
    return BackingFile(
        path, identity, request.writes_through, request.checksum, description.root.locked
    )


def _already_consolidated(
    td: TensorCollection,
    packed: PackedBlock,
    description: Description,
    members: Members,
    request: _Request,
) -> Any:
    block, device = packed.block, request.device
    if request.path is not None:
        file = packed.file
        if file and (request.path == file.path or identity_of(request.path) == file.identity):
            file = file._replace(path=request.path)
            packed.file = _write_again(packed, file, description, members, request)
        else:
            warnings.warn(
                f"The tensordict is already consolidated, so {request.path} was not written. "
                "td.contiguous().consolidate(filename) writes a new file.",
                UserWarning,
                stacklevel=_CALLER,
            )
    elsewhere = device is not None and (
        device.type != block.device.type or device.index not in (None, block.device.index or 0)
    )
    if elsewhere or (request.share_memory and not block.is_shared()):
        option = "device" if elsewhere else "share_memory"
        warnings.warn(
            f"The tensordict is already consolidated, so {option} is ignored. A later release "
            "will honour it, as td.contiguous().consolidate(...) does now.",
            FutureWarning,
            stacklevel=_CALLER,
        )
    if (
        request.pin_memory
        and not (request.path or request.inplace or request.in_background or elsewhere)
        and block.is_cpu
        and torch.accelerator.is_available()
        and not block.is_pinned()
    ):
        pinning = request._replace(share_memory=False)
        return _pack(td, description, members, CPU, b"", pinning)
    return td


def _write_again(
    packed: PackedBlock,
    file: BackingFile,
    description: Description,
    members: Members,
    request: _Request,
) -> BackingFile:
    """Bring the tensordict's own file up to date."""
    if not file.was_locked:  # The lock that consolidating put on it is not the user's.
        description = description._replace(
            frames=[frame._replace(locked=False) for frame in description.frames]
        )
    file = file._replace(has_checksums=file.has_checksums or request.checksum)
    trailer = write_trailer(description, members, file.has_checksums)
    mapped = file.writes_through and file.is_intact()
    if mapped and not request.atomic and packed.is_laid_out_as(description, members):
        rewrite_trailer(file.path, description.nbytes, trailer)
        return file
    identity = write_file(file.path, description, members, trailer, atomic=request.atomic)
    return file._replace(identity=identity, writes_through=False)
