"""A tensordict whose entries stay in an HDF5 file or a Zarr store, and the ways to get one."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Size, Tensor

from tensordict_consolidate.common.arrays.file import LOCK, ArrayFile
from tensordict_consolidate.common.arrays.group import Group
from tensordict_consolidate.common.arrays.survey import Survey
from tensordict_consolidate.common.arrays.writing import GroupPlan, Planner, fill
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.common.pickles import pickles_allowed
from tensordict_consolidate.common.streaming import Progress
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import DeviceLike, SizeLike, as_device, as_size, is_torch_save

_BACKENDS = {"h5": ("hdf5", "Hdf5File"), "zarr": ("zarr", "ZarrStore")}
_MODES = ("r", "r+", "w", "w-", "x", "a")


class PersistentTensorDict(Group):
    """A tensordict in an HDF5 file or a Zarr store. Each read copies, and each write goes there.

    Indexing gives a window on some rows, which reads and writes only those. An operation that
    makes a new tensordict makes it in memory. A ``with`` block closes the file at its end.

    Args:
        batch_size: The leading dimensions of every array. By default none.
        filename: A path. HDF5 also reads a URL, and Zarr also takes a store object.
        group: An open group or file of h5py or zarr, in place of ``filename``.
        mode: ``"r"`` reads and ``"r+"`` also writes. ``"w"`` replaces the file with an empty one,
            ``"w-"`` and ``"x"`` make one that must not exist, and ``"a"`` makes it if need be.
        backend: ``"h5"`` or ``"zarr"``.
        device: Where tensors go when they are read.
        validate_batch_size: Check every array against the batch size now, not when it is read.
        non_tensor_as_stack: Read row by row an array of strings or records that another program
            wrote, if it starts with the batch size. If false, it is one object.
        allow_pickle: Read and write pickles in a Zarr store. An HDF5 file never holds one.
        **kwargs: Options for new arrays, as for :meth:`~tensordict.TensorDictBase.to_h5` or
            :meth:`~tensordict.TensorDictBase.to_zarr`.

    Raises:
        FormatError: If the file is in another format, or an array does not fit the batch size.

    Examples:
        >>> import torch
        >>> from tensordict import PersistentTensorDict
        >>> with PersistentTensorDict(filename="run.h5", mode="w", batch_size=[4]) as run:
        ...     run["loss"] = torch.zeros(4)
        ...     run[[3, 0]] = {"loss": torch.tensor([0.5, 2.0])}
        ...     run["loss"]
        tensor([2.0000, 0.0000, 0.0000, 0.5000])
    """

    def __init__(
        self,
        *,
        batch_size: SizeLike | None = None,
        filename: Any = None,
        group: Any = None,
        mode: str = "r",
        backend: str = "h5",
        device: DeviceLike | None = None,
        validate_batch_size: bool = True,
        non_tensor_as_stack: bool = True,
        allow_pickle: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if (filename is None) == (group is None):
            raise RuntimeError("Either group or filename must be provided, and not both.")
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.")
        file = _new_file(backend, device, non_tensor_as_stack, allow_pickle, **kwargs)
        size = as_size(batch_size)
        if group is not None:
            file.attach(group)
        elif mode in ("r", "r+"):
            file.open(filename, mode == "r+")
        else:
            try:
                _create(file, filename, Planner(file).plan(TensorDict({}, size), ()), mode == "w")
            except FileExistsError:
                if mode != "a":
                    raise
                file.open(filename, True)
        with _closing_on_error(file) if group is None else contextlib.nullcontext():
            self._take(file, size, closes=group is None)
            if file.is_writable and self._facts is None and not self._keys():
                self._atomically(self._store_facts)
            if validate_batch_size:
                Survey().check(self)

    def _take(self, file: ArrayFile, size: Size, closes: bool = True) -> Self:
        self._attach(file, file.root, None)
        self._assume(size, None)
        file.checksum = self._facts is not None and self._facts.checksum
        return self._on_exit(_close) if closes else self

    @classmethod
    def from_dict(  # type: ignore[override]
        cls,
        input_dict: Mapping[Any, Any] | TensorCollection,
        filename: Any,
        *,
        auto_batch_size: bool = False,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        backend: str = "h5",
        batch_dims: int | None = None,
        allow_pickle: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Write a dictionary or a tensordict to a new file, and return it open for writing.

        Args:
            input_dict: The data.
            filename: The file, which is replaced if it exists.
            auto_batch_size: Infer the batch size of a tensordict too, as is done for a dictionary.
            batch_size: The batch size of the result.
            device: Where tensors go when they are read.
            backend: ``"h5"`` or ``"zarr"``.
            batch_dims: Infer at most this many dimensions.
            allow_pickle: Read and write pickles in a Zarr store.
            **kwargs: As for :meth:`~tensordict.TensorDictBase.to_h5` or
                :meth:`~tensordict.TensorDictBase.to_zarr`.

        Raises:
            UnstorableError: If the format cannot hold an entry.
            TypeError: If ``batch_size`` is both given and to be inferred.
        """
        _check_one_way(batch_size, auto_batch_size or batch_dims is not None)
        data: Any = input_dict
        if not isinstance(data, TensorCollection):
            data, auto_batch_size = TensorDict(data, batch_size), batch_size is None
        elif batch_size is not None:
            data = data._fitted(as_size(batch_size))
        if auto_batch_size or batch_dims is not None:
            data = data._stacked().auto_batch_size_(batch_dims)
        file = write_arrays(backend, data, filename, device, allow_pickle=allow_pickle, **kwargs)
        return object.__new__(cls)._take(file, data._batch_size)

    @property
    def file(self) -> Any:
        """The file or the group, as h5py or zarr has it."""
        is_whole_file = self._file.backend == "h5" and not self._path and self._node.name == "/"
        return self._node.file if is_whole_file else self._node

    @property
    def filename(self) -> str:
        """The path of the file."""
        return self._file.name

    @property
    def mode(self) -> str:
        """``"r+"`` if the file can be written, else ``"r"``."""
        return "r+" if self._file.is_writable else "r"

    def close(self) -> None:
        """Close the file, for this tensordict and for all that are nested in it or index it."""
        with LOCK:
            self._file.close()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        file = self._file
        file.check_open()
        place = None if is_torch_save(protocol) else file.locate(self._node)
        if place is None:
            return super().__reduce_ex__(protocol)
        self._atomically(lambda: None)  # It flushes what was written through the library.
        options = {"backend": file.backend, "allow_pickle": file.allow_pickle, **file.options}
        options.update(device=file.device, non_tensor_as_stack=file.columns)
        return _reopened, (*place, self.mode, options, self._batch_sizes(), self._locked)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin


def file_class(backend: str) -> Any:
    """Return the ``ArrayFile`` of a format. The other format stays unloaded."""
    if backend not in _BACKENDS:
        raise ValueError(f"backend={backend!r} is none of {tuple(_BACKENDS)}.")
    folder, name = _BACKENDS[backend]
    return getattr(importlib.import_module(f"{__package__}.{folder}"), name)


def _new_file(
    backend: str,
    device: DeviceLike | None = None,
    non_tensor_as_stack: bool = True,
    allow_pickle: bool | None = None,
    **options: Any,
) -> ArrayFile:
    settings = as_device(device), non_tensor_as_stack, pickles_allowed(allow_pickle)
    file: ArrayFile = file_class(backend)(options, *settings)
    return file


@contextlib.contextmanager
def _closing_on_error(file: ArrayFile) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # On a full disk this fails too, and the first error is the one that says why.
        with contextlib.suppress(OSError, RuntimeError):
            file.close()
        raise


def _create(
    file: ArrayFile,
    filename: Any,
    plan: Any,
    replace: bool,
    sync: bool | None = None,
    progress: Progress = None,
) -> None:
    if not isinstance(plan, GroupPlan):
        raise UnstorableError(f"{file.title} holds a tensordict, not one non-tensor entry.")

    def write() -> None:
        file.set_attributes(file.root, plan.attributes)
        fill(file, file.root, plan, progress)

    with _closing_on_error(file):
        file.create(filename, write, replace, sync)


def write_arrays(
    backend: str,
    data: TensorCollection,
    filename: Any,
    device: DeviceLike | None = None,
    *,
    atomic: bool | None = None,
    checksum: bool = False,
    progress: Progress = None,
    attributes: Mapping[KeyPath, Mapping[str, Any]] | None = None,
    **options: Any,
) -> ArrayFile:
    """Write any container in bounded memory, and return the file, open for writing."""
    file = _new_file(backend, device, **options)
    file.checksum = checksum
    if data._remote and not isinstance(filename, str) and not hasattr(filename, "__fspath__"):
        data = data._snapshot()  # A store object is emptied first, and may be what holds the data.
    plan = Planner(file, attributes=attributes or {}).plan(data, ())
    _create(file, filename, plan, True, atomic, progress)
    return file


def allocate_arrays(
    backend: str, model: TensorCollection, filename: Any, **options: Any
) -> PersistentTensorDict:
    """Make a file of zeros like ``model``, or open the one that is there if it is like that."""
    file = _new_file(backend, **options)
    try:
        _create(file, filename, Planner(file, with_data=False).plan(model, ()), False)
    except FileExistsError:
        file.open(filename, True)
    with _closing_on_error(file):
        stored = object.__new__(PersistentTensorDict)._take(file, model._batch_size)
        for path, leaf in model._named_leaves():
            old: Any = stored._look_at(path)
            if getattr(old, "kind", 0) is not Tensor or old[1:3] != (leaf.shape, leaf.dtype):
                raise FileExistsError(
                    f"{file.name} exists, and its entry {show_key(path)} is not a {leaf.dtype} "
                    f"tensor of shape {list(leaf.shape)}. Remove it, or choose another name."
                )
        Survey().check(stored)
    return stored


def open_arrays(
    backend: str,
    filename: Any,
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: SizeLike | None = None,
    verify: bool = False,
    **options: Any,
) -> PersistentTensorDict:
    """Open a file, and settle its batch sizes."""
    infers = auto_batch_size or batch_dims is not None
    _check_one_way(batch_size, infers)
    options.update(batch_size=batch_size, validate_batch_size=batch_size is not None)
    td = PersistentTensorDict(filename=filename, backend=backend, **options)
    with _closing_on_error(td._file):
        if infers:
            Survey().infer(td, batch_dims)
        elif batch_size is None:
            Survey().restore(td)
        if verify:
            Survey().verify(td)
    return td


def from_h5(h5_file: PathLike, **options: Any) -> PersistentTensorDict:
    """Open any HDF5 file. The options are those of :meth:`tensordict.TensorDictBase.from_h5`.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_h5
        >>> TensorDict(x=torch.arange(4), batch_size=[4]).to_h5("rows.h5").close()
        >>> with from_h5("rows.h5") as stored:
        ...     stored[2:]["x"]
        tensor([2, 3])
    """
    stored: PersistentTensorDict = TensorDict.from_h5(h5_file, **options)
    return stored


def from_zarr(zarr_file: Any, **options: Any) -> PersistentTensorDict:
    """Open any Zarr store. The options are those of :meth:`tensordict.TensorDictBase.from_zarr`.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_zarr
        >>> TensorDict(x=torch.arange(4), batch_size=[4]).to_zarr("rows.zarr").close()
        >>> with from_zarr("rows.zarr") as stored:
        ...     stored[2:]["x"]
        tensor([2, 3])
    """
    stored: PersistentTensorDict = TensorDict.from_zarr(zarr_file, **options)
    return stored


def describe_arrays(td: PersistentTensorDict) -> tuple[Any, int | None, bool, Any]:
    """Return a file with its format version, whether it has checksums, and its attributes."""
    return td, td._facts and td._facts.version, td._file.checksum, Survey().attributes(td)


def _check_one_way(batch_size: SizeLike | None, infers: bool) -> None:
    if batch_size is not None and infers:
        raise TypeError("Pass batch_size, or auto_batch_size and batch_dims, but not both.")


def _close(td: PersistentTensorDict, failed: bool) -> None:
    td.close()


def _reopened(
    filename: str, group: str, mode: str, options: dict[str, Any], sizes: Any, locked: bool
) -> PersistentTensorDict:
    file = _new_file(**{"backend": "h5", **options})
    file.open(filename, mode == "r+", is_copy=True)
    with _closing_on_error(file):
        with file.reading(()):
            file.root = file.root[group] if group else file.root
        td = object.__new__(PersistentTensorDict)._take(file, sizes[0], closes=False)
        td._take_batch_sizes(sizes)
    td._locked = locked
    return td
