"""``consolidate``: copies the leaves of a tensordict into one block of memory, or into a file."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NamedTuple

import torch

from tensordict_consolidate.block.capture import Leaves, capture, check_sources
from tensordict_consolidate.block.filling import new_block
from tensordict_consolidate.block.inplace import check_inplace
from tensordict_consolidate.block.layout import Description
from tensordict_consolidate.block.memory import BackingFile, map_block
from tensordict_consolidate.block.packed import PackedBlock, packed_block, taken_apart
from tensordict_consolidate.common.dtypes import CPU, byte_view
from tensordict_consolidate.common.errors import ChecksumError
from tensordict_consolidate.common.files import PathLike, identity_of, local_path
from tensordict_consolidate.common.future import in_background, wait_for_devices
from tensordict_consolidate.common.sources import open_source
from tensordict_consolidate.formats.consolidated import (
    column_cells,
    read_stored,
    reader_of,
    verify_data,
)
from tensordict_consolidate.formats.trailer import Trailer
from tensordict_consolidate.formats.writing import exchange_trailer, writing
from tensordict_core import TensorCollection
from tensordict_core.backend import replace_leaves


class _Options(NamedTuple):
    """The arguments of :meth:`tensordict.TensorDictBase.consolidate`."""

    path: str | None
    num_threads: int
    device: torch.device | None
    non_blocking: bool
    inplace: bool
    return_early: bool
    use_buffer: bool
    share_memory: bool
    pin_memory: bool
    atomic: bool
    checksum: bool
    portable: bool | None

    @property
    def writes_through(self) -> bool:
        """Whether the file itself is the block."""
        return self.path is not None and not self.use_buffer

    @property
    def in_background(self) -> bool:
        """Whether the caller gets a future."""
        return self.return_early and self.num_threads > 1


def consolidate(td: TensorCollection, filename: PathLike | None, **arguments: Any) -> Any:
    """Do the work of :meth:`tensordict.TensorDictBase.consolidate`."""
    path = None if filename is None else os.path.realpath(local_path(filename))
    options, packed = _Options(path, **arguments), packed_block(td)
    if packed is not None and is_consolidated(td):
        options = _beyond(packed, options)
        if path is not None and _saves_to_own_file(td, packed, path, options):
            options = options._replace(path=None)
        if not (options.path or options.device or options.share_memory or options.pin_memory):
            return td
    _check(td, options)
    description, leaves = capture(td)
    device = options.device or (CPU if path or options.pin_memory else td._device or CPU)
    check_sources(description.layout, leaves, allow_meta=device.type == "meta")
    trailer = Trailer(description, options.portable) if options.path else None
    job = partial(_pack, td, description, leaves, device, trailer, options)
    if not options.in_background:
        return job()
    wait_for_devices(leaves)
    return in_background(torch.inference_mode(torch.is_inference_mode_enabled())(job))


def is_consolidated(td: TensorCollection) -> bool:
    """Tell whether ``td`` has a block, and all its tensors still lie in it."""
    if (packed := packed_block(td)) is None:
        return False
    return packed.is_block_of(contents := packed.contents(td)) or packed.holds(contents)


def _beyond(packed: PackedBlock, options: _Options) -> _Options:
    """Drop the placements that a block has already, and a pin that comes with another request."""
    block, device = packed.block, options.device
    if (
        device
        and device.type == block.device.type
        and device.index in (None, block.device.index or 0)
    ):
        device = None
    shares = options.share_memory and not block.is_shared()
    pins = (
        options.pin_memory
        and not (options.path or options.inplace or options.in_background or device or shares)
        and block.is_cpu
        and torch.accelerator.is_available()
        and not block.is_pinned()
    )
    return options._replace(device=device, share_memory=shares, pin_memory=pins)


def _check(td: TensorCollection, options: _Options) -> None:
    """Refuse arguments that contradict each other."""
    off_cpu = options.device is not None and options.device.type != "cpu"
    if options.num_threads < 0:
        raise ValueError(f"num_threads cannot be negative, got {options.num_threads}.")
    if options.path and off_cpu:
        raise RuntimeError("device and filename are mutually exclusive arguments, but for the CPU.")
    if not options.path and (options.checksum or options.portable is not None):
        raise ValueError("checksum and portable concern a file: give a filename.")
    if options.in_background and (options.use_buffer or options.non_blocking):
        option = "use_buffer" if options.use_buffer else "non_blocking"
        raise NotImplementedError(f"return_early=True is not supported with {option}=True.")
    if options.pin_memory and (options.path or options.share_memory or off_cpu):
        raise ValueError("A pinned block cannot also be a file, shared memory or on a device.")
    if options.pin_memory and not torch.accelerator.is_available():
        raise RuntimeError("pin_memory=True requires an accelerator, and there is none.")
    if options.inplace:
        check_inplace(td, writes_through=options.writes_through)


def _pack(
    td: TensorCollection,
    description: Description,
    leaves: Leaves,
    device: torch.device,
    trailer: Trailer | None,
    options: _Options,
) -> Any:
    layout, frames, objects = description
    path, file, block = options.path, None, None
    if not options.writes_through:
        block = new_block(
            layout,
            leaves,
            device,
            shared=options.share_memory or path is not None,
            pinned=options.pin_memory,
            num_threads=options.num_threads,
            # A file is written from the block at once, so the copies must have finished.
            non_blocking=options.non_blocking and path is None,
        )
    records: list[Any] = [None] * len(objects)
    if path is not None and trailer is not None:
        is_threaded = options.in_background or not all(leaf.is_cpu for leaf in leaves)
        with writing(
            path,
            trailer,
            leaves if block is None else block,
            options.checksum,
            atomic=options.atomic,
            buffered=leaves if options.use_buffer else None,
            num_threads=options.num_threads if is_threaded else 0,
        ) as name:
            # Mapped before the rename, after which another writer may take the path.
            identity = identity_of(name)
            if block is None:
                block, whole = map_block(name, identity, "r+", path, layout.nbytes, trailer.end)
                records = trailer.records
        was_locked = frames[layout.root.frame].locked
        file = BackingFile(path, identity, options.writes_through, options.checksum, was_locked)
    assert block is not None
    objects = [
        column_cells(reader_of(whole), record, path, key) if type(record) is dict else list(cells)
        for cells, record, (key, _) in zip(objects, records, layout.objects)
    ]
    description = description._replace(objects=objects).with_frames(locked=True)
    packed = PackedBlock(description.with_frames(device=CPU) if path else description, block, file)
    result = packed.root()
    if objects and not options.writes_through and (options.share_memory or path) and block.is_cpu:
        result._share_objects()
    if options.inplace:
        replace_leaves(td, result)
        td._lock()
        packed.hand_over(result := td)
    return result


def _saves_to_own_file(td: Any, packed: PackedBlock, path: str, options: _Options) -> bool:
    """If ``path`` is the file of this block, bring it up to date and keep the block as it is."""
    file = packed.file
    if file is None or (path != file.path and identity_of(path) != file.identity):
        return False
    if options.device or options.share_memory or (file.writes_through and not file.is_intact()):
        return False
    description, data = taken_apart(td)
    if not file.was_locked:  # The lock that consolidating put on it is not the user's.
        description = description.with_frames(locked=False)
    checksum = file.has_checksums or options.checksum
    if file.writes_through:
        if data is not packed.block:
            return False
        sums = description.layout.checksums(byte_view(data)) if checksum else None
        packed.file = file._replace(has_checksums=checksum)
        return exchange_trailer(path, file.identity, description, sums, options.portable)
    if file.has_checksums and not options.checksum:
        _check_before_renewing(path, file)
    trailer = Trailer(description, options.portable)
    with writing(path, trailer, data, checksum, atomic=options.atomic) as name:
        identity = identity_of(name)
    packed.file = BackingFile(path, identity, False, checksum, file.was_locked)
    return True


def _check_before_renewing(path: str, file: BackingFile) -> None:
    """Raise if the data that was loaded fails its checksums: new ones would hide the damage."""
    if identity_of(path) != file.identity:
        return
    try:
        with open_source(path) as source:
            if (stored := read_stored(source)).checksums is not None:
                verify_data(stored, source.read_at, path)
    except ChecksumError as error:
        error.add_note("Nothing was saved. If that data is right, save with checksum=True.")
        raise
