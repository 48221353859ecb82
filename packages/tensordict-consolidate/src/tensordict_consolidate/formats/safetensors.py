"""safetensors files, through the safetensors package."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.document import validate
from tensordict_consolidate.block.filling import copying
from tensordict_consolidate.block.rebuild import check_offsets, rebuild, with_classes
from tensordict_consolidate.common.checks import check_version, parse_json
from tensordict_consolidate.common.dtypes import CPU, as_bytes
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    MetadataError,
    UnstorableError,
    show_key,
)
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.files import PathLike, replacing
from tensordict_consolidate.common.objects import OBJECT_KINDS
from tensordict_consolidate.common.streaming import CHUNK_BYTES
from tensordict_consolidate.formats.safetensors_structure import (
    StructureReader,
    StructureWriter,
    structure_of_names,
)
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike

VERSION = 1
_KEY = "tensordict"


def to_safetensors(data: TensorCollection, path: PathLike) -> None:
    """Save a tensordict as a safetensors file, each tensor under its keys joined with dots.

    Batch sizes, names, classes and non-tensor values go in the file's metadata. An existing file
    stays until the new one is complete. Needs the ``safetensors`` package.

    Args:
        data: Any tensordict or tensorclass.
        path: The file.

    Raises:
        UnstorableError: If safetensors lacks a dtype, or a value has no encoding without pickle.
        ValueError: If two keys give one name, as ``"a.b"`` and ``("a", "b")`` do.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_safetensors, to_safetensors
        >>> to_safetensors(TensorDict(head={"bias": torch.zeros(2)}), "head.safetensors")
        >>> from_safetensors("head.safetensors")["head", "bias"]
        tensor([0., 0.])
    """
    library = extra("safetensors.torch")
    description, members = capture(data)
    check_sources(description, members)
    with replacing(path) as draft, contextlib.ExitStack() as cleanup, copying(False):
        scratch = _Scratch(draft.parent, cleanup)
        writer = StructureWriter(description, members, scratch.stack)
        is_column = description.tree[0] in OBJECT_KINDS
        root = (writer.entry if is_column else writer.container)(description.tree, ())
        _check_dtypes(library, writer)
        _check_names(writer)
        # ``format`` is what the loaders of model hubs look for.
        metadata = {_KEY: json.dumps({"version": VERSION, "root": root}), "format": "pt"}
        try:
            library.save_file(scratch.apart(writer.tensors), draft, metadata)
        except extra("safetensors").SafetensorError as error:
            raise OSError(f"Cannot write {os.fspath(path)}: {error}") from error


def from_safetensors(path: PathLike, *, device: DeviceLike | None = None) -> Any:
    """Load a safetensors file. Needs the ``safetensors`` package.

    A file of ``to_safetensors`` gets its structure back. In any other, names are split at their
    dots, which gives the tree that ``to_module`` takes. They stay whole if one name would be both
    a tensor and a level.

    Args:
        path: The file.
        device: Move the tensors there, and make it the device of the result.

    Raises:
        FormatError: If the file is damaged or of another kind, or names a nested class that is
            not defined.
        OSError: If it cannot be opened.
    """
    td, _ = open_safetensors(path, needs_classes=True)
    return td if device is None else td.to(device)


def open_safetensors(path: PathLike, *, needs_classes: bool = False) -> tuple[Any, int | None]:
    """Return the tensordict, and the version of its structure if the file has one."""
    library, source = extra("safetensors"), os.fspath(path)
    with open(source, "rb"):  # Unlike the library's, these errors have the usual classes.
        pass
    try:
        with library.safe_open(source, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (library.SafetensorError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise ForeignDataError(source, f"it is not an intact safetensors file ({error})") from None
    root = structure_of_names(sorted(tensors)) if text is None else _root_in(text, source)
    reader = StructureReader(tensors, source)
    description = with_classes(
        validate(reader.document(root), source), source, strict=needs_classes
    )
    check_offsets(description, reader.tensors, source)
    return rebuild(description, reader.tensors, CPU), None if text is None else VERSION


def _root_in(text: str, source: str) -> Any:
    structure = parse_json(text.encode(), source)
    if type(structure) is not dict or "root" not in structure:
        raise MetadataError(source, "its metadata does not describe a tensordict")
    check_version(structure.get("version"), VERSION, source)
    return structure["root"]


def _check_dtypes(library: Any, writer: StructureWriter) -> None:
    """Ask the library, whose dtypes grow from release to release."""
    for dtype, name in {t.dtype: name for name, t in writer.tensors.items()}.items():
        try:
            library.save({"probe": torch.empty(1, dtype=dtype, device=CPU)})
        except Exception as error:
            raise UnstorableError(
                f"Cannot store {show_key(writer.paths[name])}: safetensors has no {dtype}."
            ) from error
    for name, tensor in writer.tensors.items():
        # The library counts the two halves of each byte along the last dimension.
        if not tensor.ndim and tensor.dtype is torch.float4_e2m1fn_x2:
            raise UnstorableError(
                f"Cannot store {show_key(writer.paths[name])}: safetensors holds {tensor.dtype} "
                "only with at least one dimension."
            )


def _check_names(writer: StructureWriter) -> None:
    for name, path in writer.paths.items():
        try:
            name.encode()
        except UnicodeEncodeError:
            raise UnstorableError(
                f"Cannot store {show_key(path)}: a name in a safetensors file must be valid UTF-8."
            ) from None


class _Scratch:
    """Makes the copies that the library needs all at once. Past a budget, they go to the disk."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._budget = 4 * CHUNK_BYTES
        self._made = 0
        self._spill: str | None = None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = torch.Size(shape).numel()
        nbytes = count * dtype.itemsize
        if nbytes <= max(self._budget, 1 << 16):
            self._budget -= nbytes
            return torch.empty(tuple(shape), dtype=dtype, device=CPU)
        if self._spill is None:
            folder = tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True)
            self._spill = self._cleanup.enter_context(folder)
        self._made += 1
        name = os.path.join(self._spill, str(self._made))
        with open(name, "wb") as file:
            if hasattr(os, "posix_fallocate"):  # A full disk under a mapping would be a crash.
                os.posix_fallocate(file.fileno(), 0, nbytes)
        return torch.from_file(name, True, count, dtype=dtype, device=CPU).view(tuple(shape))

    def stack(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        shape = list(tensors[0].shape)
        shape.insert(dim, len(tensors))
        stacked = self.empty(shape, tensors[0].dtype)
        for row, tensor in zip(stacked.unbind(dim), tensors, strict=True):
            row.copy_(tensor)
        return stacked

    def apart(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return contiguous CPU tensors of which no two share memory, copying few."""
        result, end = {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
            as_is = tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() >= end
            if as_is and tensor.numel() and not tensor.is_conj() and not tensor.is_neg():
                end = tensor.data_ptr() + tensor.nbytes
                # A storage of its own over the same bytes: the library refuses shared storages.
                alone = torch.from_numpy(as_bytes(tensor).numpy())
                result[name] = alone.view(tensor.dtype).view(tensor.shape)
            else:
                result[name] = self.empty(tensor.shape, tensor.dtype).copy_(tensor)
        return result
