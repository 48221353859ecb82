"""A tensor whose memory is a file, or an anonymous block that other processes can map."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_compiling

from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.files import (
    Identity,
    PathLike,
    identity_of,
    local_path,
    replacing,
)
from tensordict_consolidate.common.mapped import (
    FileOrigin,
    MappedStorage,
    Mode,
    bytes_of,
    lost_write,
    map_anonymous,
    map_file,
    mapped_inodes,
    origin_of,
    plain_alias,
)
from tensordict_consolidate.common.streaming import chunks_of, fill
from tensordict_consolidate.memmap._raw import (
    exists_error,
    lives_at,
    refuse_open_writer,
    refuse_second_copy,
    regular_size,
    write_file,
)
from tensordict_consolidate.memmap._views import (
    Shape,
    as_shape,
    element_count,
    shape_of,
    strided_view,
    view,
)
from tensordict_core.backend import (
    ORDINARY,
    DeviceLike,
    disabled_torch_function,
    in_transform,
    is_torch_save,
    nested_sizes,
    no_subclass_dispatch,
)

_get_item = Tensor.__getitem__
# The tensors that were mapped to write through to a file.
_WRITING: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
_WRITES = re.compile(r"__(setitem|i(?!n|ter)\w+)__|(?!requires_grad_|share_memory_)\w*[^_]_")
_VIEWS = """
    as_strided chunk detach expand expand_as flatten movedim narrow permute reshape select split
    split_with_sizes squeeze t tensor_split transpose unbind unflatten unsqueeze view
"""


def _keeping_class(name: str) -> Any:
    """Return the tensor method ``name``, whose results keep the class if they are views."""
    method = getattr(Tensor, name)
    may_copy = name in ("flatten", "reshape")

    def run(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs) if kwargs else method(self, *args)
        if is_compiling() or in_transform():
            return result
        if type(result) is not Tensor:
            for part in () if isinstance(result, Tensor) else result:
                if type(part) is Tensor:
                    part.__class__ = type(self)
        elif not may_copy or result.untyped_storage() is self.untyped_storage():
            result.__class__ = type(self)
        return result

    run.__name__ = name
    run.__doc__ = f"Act as ``torch.Tensor.{name}``. A view is a ``MemoryMappedTensor``."
    return run


def _guarded(name: str) -> Any:
    """Return the in-place method ``name``, which refuses a file that has been replaced."""
    method = getattr(Tensor, name)

    def run(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or in_transform()):
            getattr(self.untyped_storage(), "check_current", bool)()
        return method(self, *args, **kwargs)

    run.__name__, run.__doc__ = name, f"Act as ``torch.Tensor.{name}``."
    return run


class _GuardedTensor(Tensor):
    """A tensor whose in-place methods all check its file first."""

    vars().update({name: _guarded(name) for name in filter(_WRITES.fullmatch, dir(Tensor))})


class MemoryMappedTensor(_GuardedTensor):
    """A CPU tensor that lives in a file or, without a file name, in anonymous shared memory.

    Only the pages that are used are read, so it can be larger than memory. Its views are
    memory-mapped tensors too, and reach another process as a path or a handle, with no data.
    Every other operation gives a plain tensor, and costs what it costs on one.

    Make one with :meth:`from_tensor`, :meth:`from_filename`, :meth:`empty` or their relatives.

    Args:
        source: A tensor to copy, as :meth:`from_tensor` does.
        filename: The file to create.

    Examples:
        >>> import torch
        >>> from tensordict import MemoryMappedTensor
        >>> ramp = MemoryMappedTensor.from_tensor(torch.arange(4), filename="ramp.memmap")
        >>> ramp[2:] = 0
        >>> MemoryMappedTensor.from_filename("ramp.memmap", torch.int64, [4])
        MemoryMappedTensor([0, 1, 0, 0])
    """

    _is_memmap = True
    __torch_function__ = disabled_torch_function

    def __new__(cls, source: Tensor, *, filename: PathLike | None = None) -> Any:
        return cls.from_tensor(source, filename=filename)

    def __init__(self, source: Tensor, *, filename: PathLike | None = None) -> None:
        """Do nothing: ``__new__`` has made the tensor."""

    @classmethod
    def from_tensor(
        cls,
        input: Tensor,
        *,
        filename: PathLike | None = None,
        existsok: bool = False,
        copy_existing: bool = False,
        copy_data: bool = True,
        shape: Any = None,
    ) -> MemoryMappedTensor:
        """Return a memory-mapped copy of a tensor, or the tensor if it is already in that place.

        Args:
            input: A dense or strided nested tensor, on any device.
            filename: The file to write. By default, anonymous shared memory.
            existsok: Replace the file if there is one.
            copy_existing: Allow ``input`` to be mapped from another file.
            copy_data: If false, take only the shape and the dtype, and fill with zeros.
            shape: Another shape, to which ``input`` is broadcast.

        Raises:
            RuntimeError: If ``input`` requires grad, or ``existsok`` or ``copy_existing`` forbids.
            TypeError: If ``input`` is no tensor, or is sparse, jagged or quantized.
        """
        if not isinstance(input, Tensor):
            raise TypeError(f"from_tensor() takes a tensor, not {type(input).__name__}.")
        if input.requires_grad:
            raise RuntimeError(
                "MemoryMappedTensor.from_tensor is incompatible with tensor.requires_grad. "
                "Call detach() first."
            )
        path = None if filename is None else absolute(filename)
        if shape is None and isinstance(input, MemoryMappedTensor) and lives_at(input, path):
            return input
        size = shape_of(input) if shape is None else as_shape((shape,))
        if not copy_data:
            return _create(size, input.dtype, path, existsok)
        check_storable(input, ("input",))
        if path is not None and not copy_existing:
            refuse_second_copy(input, path)
        if isinstance(size, Tensor):
            rows = input.unbind(0) if input.is_nested else [input] * len(size)
            parts = [row.expand(sizes) for row, sizes in zip(rows, size.tolist(), strict=True)]
        else:
            parts = [input.expand(size)]
        return _create(size, input.dtype, path, existsok, parts)

    @classmethod
    def from_filename(
        cls,
        filename: PathLike,
        dtype: torch.dtype,
        shape: Any,
        index: Any = None,
        mode: Mode = None,
    ) -> MemoryMappedTensor:
        """Map the start of a file of raw, row-major bytes.

        Args:
            filename: The file. It is never created or grown.
            dtype: The dtype of its elements.
            shape: The shape or, for a nested tensor, a table with the shape of each row.
            index: Return only ``tensor[index]``.
            mode: With ``"r+"``, writes reach the file. With ``"r"``, they stay in this process.
                By default, ``"r+"`` if the file can be written.

        Raises:
            FileNotFoundError: If there is no such file.
            PermissionError: If ``mode="r+"`` and the file is read-only.
            TruncatedError: If the file is too short.
        """
        check_mode(mode)
        size = as_shape((shape,))
        storage = map_file(absolute(filename), element_count(size) * dtype.itemsize, mode)
        return _indexed(mapped(view(storage, dtype, size)), index)

    @classmethod
    def from_storage(
        cls,
        storage: UntypedStorage,
        *,
        shape: Any = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        index: Any = None,
        filename: PathLike | None = None,
    ) -> MemoryMappedTensor:
        """View a CPU storage without a copy, such as that of another memory-mapped tensor.

        Args:
            storage: The bytes. Unless it is known to map a file, a pickle holds a copy.
            shape: As in :meth:`from_filename`. By default one dimension over the whole storage.
            dtype: By default that of a typed storage, or ``torch.uint8``.
            device: The CPU, if given.
            index: Return only ``tensor[index]``.
            filename: The file that the storage maps from its start, with writes that reach it.

        Raises:
            RuntimeError: If the storage is too small, not on the CPU, or does not map that file.
        """
        _check_cpu(device)
        _check_cpu(storage.device)
        dtype = dtype or getattr(storage, "dtype", torch.uint8)
        storage = _with_its_file(storage.untyped(), filename)
        size = as_shape((storage.nbytes() // dtype.itemsize if shape is None else shape,))
        if element_count(size) * dtype.itemsize > storage.nbytes():
            raise RuntimeError(f"A storage of {storage.nbytes()} bytes is too small for {shape}.")
        return _indexed(mapped(view(storage, dtype, size)), index)

    @classmethod
    def zeros(
        cls,
        *size: Any,
        shape: Any = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        filename: PathLike | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """Return a new tensor of zeros. Its pages take space only once they are written.

        Args:
            *size: The shape or, for a nested tensor, a table with the shape of each row.
            shape: The same, by keyword.
            dtype: By default torch's default dtype.
            device: The CPU, if given.
            filename: The file to create. By default, anonymous shared memory.
            existsok: Replace the file if there is one.

        Raises:
            RuntimeError: If the file exists, or the device is another.
        """
        return _create(*_request(size, shape, dtype, device, filename, existsok))

    @classmethod
    def empty(cls, *size: Any, **options: Any) -> MemoryMappedTensor:
        """Act as :meth:`zeros`, but with ``existsok=True`` a file that exists keeps its bytes."""
        shape, dtype, path, existsok = _request(size, **options)
        if path is None or not existsok or regular_size(path) is None or os.path.islink(path):
            return _create(shape, dtype, path, existsok)
        if os.path.getsize(path) < (nbytes := element_count(shape) * dtype.itemsize):
            os.truncate(path, nbytes)
        return cls.from_filename(path, dtype, shape, mode="r+")

    @classmethod
    def full(cls, *size: Any, fill_value: complex, **options: Any) -> MemoryMappedTensor:
        """Act as :meth:`zeros`, with ``fill_value`` in every element."""
        # Converted first, so that a value that does not fit leaves an existing file alone.
        torch.full((), fill_value, dtype=options.get("dtype") or torch.get_default_dtype())
        tensor = cls.zeros(*size, **options)
        (tensor.values() if tensor.is_nested else tensor).fill_(fill_value)
        return tensor

    @classmethod
    def ones(cls, *size: Any, **options: Any) -> MemoryMappedTensor:
        """Act as :meth:`zeros`, with ones."""
        return cls.full(*size, fill_value=1, **options)

    @classmethod
    def zeros_like(cls, input: Tensor, *, filename: PathLike | None = None) -> MemoryMappedTensor:
        """Act as :meth:`zeros`, with the shape and the dtype of ``input``."""
        return cls.zeros(shape_of(input), dtype=input.dtype, filename=filename)

    empty_like = zeros_like

    @classmethod
    def full_like(
        cls, input: Tensor, fill_value: complex, *, filename: PathLike | None = None
    ) -> MemoryMappedTensor:
        """Act as :meth:`full`, with the shape and the dtype of ``input``."""
        shape = shape_of(input)
        return cls.full(shape, fill_value=fill_value, dtype=input.dtype, filename=filename)

    @classmethod
    def ones_like(cls, input: Tensor, *, filename: PathLike | None = None) -> MemoryMappedTensor:
        """Act as :meth:`ones`, with the shape and the dtype of ``input``."""
        return cls.full_like(input, 1, filename=filename)

    @property
    def filename(self) -> str:
        """The absolute path of the file. Anonymous memory has none, and raises ``RuntimeError``."""
        origin = origin_of(self)
        if not isinstance(origin, FileOrigin):
            raise NoFileError("The MemoryMappedTensor has no file associated.")
        return origin.path

    def __getitem__(self, index: Any) -> Any:
        result = _get_item(self, index)
        kind = type(index)
        if (kind is Tensor and index.ndim) or is_compiling() or in_transform():
            return result
        if kind is int or kind is slice or result.untyped_storage() is self.untyped_storage():
            result.__class__ = type(self)
        return result

    vars().update({name: _keeping_class(name) for name in _VIEWS.split()})

    def __format__(self, format_spec: str) -> str:
        # torch formats only a plain tensor as a number, and ``repr`` relies on that.
        if self.ndim:
            return object.__format__(self, format_spec)
        return format(self.item(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        writes_through = getattr(self.untyped_storage(), "writes_through", False)
        # A checkpoint outlives its source, and what is private keeps its values.
        if writes_through and not is_torch_save(protocol):
            return _recipe(self, protocol, between_processes=False)
        return _values_of(self).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        alias: Tensor = self.detach()
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin: Tensor = memo.setdefault(
            id(self), (self.detach() if self.requires_grad else self).clone()
        )
        return twin


class ReplacedTensor(MemoryMappedTensor):
    """A mapping whose file this process has replaced. It keeps its values, and takes no write."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args and _WRITES.fullmatch(func.__name__) else kwargs.get("out")
        for tensor in target if isinstance(target, (list, tuple)) else (target,):
            if isinstance(tensor, cls):
                raise lost_write(tensor.filename)
        with no_subclass_dispatch():
            result = func(*args, **kwargs)
            for part in result if isinstance(result, (list, tuple)) else (result,):
                origin = origin_of(part) if type(part) is Tensor else None
                if isinstance(origin, FileOrigin) and origin.shared and not origin.is_current():
                    part.__class__ = cls
        return result


def retire(files: Collection[Identity | None]) -> None:
    """Refuse further writes to the mappings of these files, if they were replaced or removed."""
    # One step makes the list, so that no other thread can change it meanwhile.
    for reference in _WRITING.valuerefs() if files else ():
        tensor: Any = reference()
        origin = None if tensor is None else origin_of(tensor)
        if isinstance(origin, FileOrigin) and origin.identity in files and not origin.is_current():
            tensor.__class__ = ReplacedTensor


class NoFileError(RuntimeError, AttributeError):
    """Anonymous memory was asked for its file name. ``hasattr`` takes this as a no."""


def mapped(tensor: Tensor) -> MemoryMappedTensor:
    """Give the class to a new tensor over a mapped storage."""
    tensor.__class__ = MemoryMappedTensor
    if getattr(tensor.untyped_storage(), "writes_through", False):
        _WRITING[id(tensor)] = tensor
    assert isinstance(tensor, MemoryMappedTensor)
    return tensor


def _indexed(tensor: MemoryMappedTensor, index: Any) -> MemoryMappedTensor:
    rows: MemoryMappedTensor = tensor if index is None else tensor[index]
    return rows


def absolute(path: PathLike) -> str:
    """Return a local path that no change of directory affects. A URL is refused."""
    return os.path.abspath(local_path(path))


def check_mode(mode: Mode) -> None:
    """Raise ``ValueError`` for an unknown way to map a file."""
    if mode not in (None, "r", "r+"):
        raise ValueError(f"mode must be None, 'r' or 'r+', got {mode!r}.")


def _request(
    size: tuple[Any, ...],
    shape: Any = None,
    dtype: torch.dtype | None = None,
    device: DeviceLike | None = None,
    filename: PathLike | None = None,
    existsok: bool = False,
) -> tuple[Shape, torch.dtype, str | None, bool]:
    """Check the arguments of ``zeros``, and return those of ``_create``."""
    _check_cpu(device)
    if size and shape is not None:
        raise TypeError("Pass the shape either by position or by keyword, not both.")
    shape, dtype = as_shape(size if shape is None else (shape,)), dtype or torch.get_default_dtype()
    return shape, dtype, None if filename is None else absolute(filename), existsok


def _with_its_file(storage: UntypedStorage, filename: PathLike | None) -> UntypedStorage:
    """Return the same memory as a storage that knows its file, if it has one."""
    pages = bytes_of(storage)
    known = getattr(origin_of(pages), "path", None) or storage.filename
    if filename is not None:
        # A file system that is stacked on another may number its devices in two ways.
        _, inode = identity_of(absolute(filename)) or (0, None)
        inodes = {os.stat(known).st_ino} if known else mapped_inodes([pages])
        if inodes is not None and inode not in inodes:
            raise RuntimeError(f"The storage does not map {filename}, but {known or 'no file'}.")
    if origin_of(pages) is not None or not (path := filename or known):
        return storage
    return map_file(absolute(path), storage.nbytes(), None)


def _check_cpu(device: DeviceLike | None) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise RuntimeError(f"Only CPU tensors are supported, and {device} is another device.")


def _create(
    shape: Shape, dtype: torch.dtype, path: str | None, existsok: bool, parts: Sequence[Tensor] = ()
) -> MemoryMappedTensor:
    nbytes = element_count(shape) * dtype.itemsize
    pieces = (chunk for part in parts for chunk in chunks_of(part))
    if path is None:
        (storage,) = map_anonymous([nbytes])
        fill(bytes_of(storage), pieces)
        return mapped(view(storage, dtype, shape))
    if not existsok and os.path.lexists(path):
        raise exists_error(path)
    if os.path.islink(path):
        raise RuntimeError(f"{path} is a symbolic link. Remove it, or name its target.")
    refuse_open_writer(path)
    old = identity_of(path)
    with replacing(path) as draft:
        write_file(os.fspath(draft), pieces, at=0)
        os.truncate(draft, nbytes)
    retire({old} - {None})
    return mapped(view(map_file(path, nbytes, None), dtype, shape))


def _recipe(tensor: Tensor, protocol: int, between_processes: bool) -> Any:
    """Return how to pickle a view: by reference where the receiver would see the same values."""
    storage = tensor.untyped_storage()
    opener = (
        storage.reference(tensor, between_processes) if isinstance(storage, MappedStorage) else None
    )
    if opener is not None and not (tensor.is_conj() or tensor.is_neg()):
        if not tensor.is_nested:
            place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            return _open_view, (*opener, tensor.dtype, *place)
        if tensor.is_contiguous() and tensor.data_ptr() == tensor.untyped_storage().data_ptr():
            return _open_rows, (*opener, tensor.dtype, nested_sizes(tensor).tolist())
    return tensor.detach().clone().__reduce_ex__(protocol)


def _values_of(tensor: Tensor) -> Tensor:
    """Return a plain tensor whose storage holds these values and no others."""
    if tensor.is_nested or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    start = int(tensor.storage_offset()) * tensor.element_size()
    storage = plain_alias(tensor.untyped_storage(), start, start + tensor.nbytes).untyped_storage()
    return view(storage, tensor.dtype, tensor.shape).requires_grad_(tensor.requires_grad)


def _open_view(opener: Callable[..., UntypedStorage], args: Any, *layout: Any) -> Tensor:
    return mapped(strided_view(opener(*args), *layout))


def _open_rows(
    opener: Callable[..., UntypedStorage], args: Any, dtype: torch.dtype, sizes: list[list[int]]
) -> Tensor:
    return mapped(view(opener(*args), dtype, torch.tensor(sizes, device="cpu")))


ForkingPickler.register(MemoryMappedTensor, lambda tensor: _recipe(tensor, 4, True))


ORDINARY.add(MemoryMappedTensor)
