"""A tensordict whose entries stay in an HDF5 file, and the ways to get one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self

from torch import Size

from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.hdf5._file import OpenFile, open_file
from tensordict_consolidate.hdf5._format import reading
from tensordict_consolidate.hdf5._group import Group
from tensordict_consolidate.hdf5._survey import Survey
from tensordict_consolidate.hdf5._write import Writer, plan, write_h5, write_plan
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import DeviceLike, Names, SizeLike, as_device, as_size


class PersistentTensorDict(Group):
    """A tensordict in an HDF5 file. Each read copies from the file, and each write goes to it.

    Indexing gives a window on some rows, which reads and writes only those. An operation that
    makes a new tensordict makes it in memory. A ``with`` block closes the file at its end.

    Args:
        batch_size: The leading dimensions of every dataset. By default none.
        filename: The file to open.
        group: An open ``h5py.Group`` or ``h5py.File``, in place of ``filename``.
        mode: As for ``h5py.File``: ``"r"``, ``"r+"``, ``"w"``, ``"w-"``, ``"x"`` or ``"a"``.
        backend: ``"h5"``, the only one.
        device: Where tensors go when they are read.
        validate_batch_size: Check every dataset against the batch size now, not when it is read.
        non_tensor_as_stack: Read row by row an array of strings or records that another program
            wrote, if it starts with the batch size. If false, it is one object.
        **kwargs: Options of ``h5py.Group.create_dataset`` for new entries, such as ``compression``.

    Raises:
        FormatError: If the file is no HDF5 file, or a dataset does not fit the batch size.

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
        filename: PathLike | None = None,
        group: Any = None,
        mode: str = "r",
        backend: str = "h5",
        device: DeviceLike | None = None,
        validate_batch_size: bool = True,
        non_tensor_as_stack: bool = True,
        **kwargs: Any,
    ) -> None:
        if (filename is None) == (group is None):
            raise RuntimeError("Either group or filename must be provided, and not both.")
        if backend != "h5":
            raise ValueError(f"backend={backend!r} is not supported: the only one is 'h5'.")
        size, writer, place = as_size(batch_size), Writer(kwargs), as_device(device)
        file = group.file if filename is None else open_file(filename, mode)
        try:
            with reading(file.filename, ()):
                root = (file if group is None else group)["."]
                self._attach(OpenFile(file, writer, place, non_tensor_as_stack), root, None)
            self._assume(size, None)
            if self._facts is not None and self._facts.checksum:
                self._file.add_checksums()
            if self._file.is_writable and self._facts is None and not len(root):
                self._file.transaction(self._store_facts)
            if validate_batch_size:
                Survey().check(self)
        except BaseException:
            if group is None:
                file.close()
            raise
        if group is None:
            self._on_exit(_close)

    @classmethod
    def from_dict(  # type: ignore[override]
        cls,
        input_dict: Mapping[Any, Any] | TensorCollection,
        filename: PathLike,
        *,
        auto_batch_size: bool = False,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """Write a dictionary or a tensordict to a new file, and return it open for writing.

        Args:
            input_dict: The data.
            filename: The file, which is replaced if it exists.
            auto_batch_size: Infer the batch size of a tensordict too, as is done for a dictionary.
            batch_size: The batch size of the result.
            device: Where tensors go when they are read.
            batch_dims: Infer at most this many dimensions.
            **kwargs: As for :meth:`~tensordict.TensorDictBase.to_h5`.

        Raises:
            UnstorableError: If HDF5 cannot hold an entry.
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
        return cls._written_from(data, filename, device, **kwargs)

    @classmethod
    def _written_from(
        cls,
        data: TensorCollection,
        filename: PathLike,
        device: DeviceLike | None,
        atomic: bool = False,
        checksum: bool = False,
        **options: Any,
    ) -> Self:
        write_h5(data, filename, atomic=atomic, checksum=checksum, progress=None, **options)
        return cls(
            filename=filename,
            mode="r+",
            batch_size=data._batch_size,
            device=device,
            validate_batch_size=False,
            **options,
        )

    @property
    def file(self) -> Any:
        """The ``h5py`` file or, for a nested tensordict, the group."""
        return self._file.file if self._group.name == "/" else self._group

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
        self._file.file.close()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        file = self._file
        file.check_open()
        if file.is_writable:
            file.file.flush()
        options = {
            **file.writer.options,
            "device": file.device,
            "non_tensor_as_stack": file.columns,
        }
        place = os.path.abspath(file.name), self._group.name, self.mode
        return _reopened, (*place, options, _batch_sizes(self), self._locked)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin


def to_h5(data: TensorCollection, filename: PathLike, **kwargs: Any) -> PersistentTensorDict:
    """Write an HDF5 file, and return it open for writing.

    Args:
        data: Any tensordict or tensorclass.
        filename: The file. One that exists is replaced once the new one is whole.
        **kwargs: ``atomic``, ``checksum`` and the options of a dataset, as for
            :meth:`tensordict.TensorDictBase.to_h5`.

    Raises:
        UnstorableError: If HDF5 cannot hold an entry. An existing file is left as it was.
        TypeError: If an option is unknown.
    """
    return PersistentTensorDict._written_from(data, filename, data._device, **kwargs)


def allocate_h5(
    model: TensorCollection, filename: PathLike, device: DeviceLike | None = None, **options: Any
) -> PersistentTensorDict:
    """Make a file of zeros with the shapes and dtypes of ``model``, and open it for writing.

    Args:
        model: Gives the keys, shapes and dtypes. Its tensors may be on the meta device.
        filename: The file to make.
        device: Where entries go when they are read.
        **options: Those of the datasets, as for ``to_h5``.

    Raises:
        UnstorableError: If HDF5 cannot hold an entry. An existing file is left as it was.
    """
    write_plan(plan(model, (), 0, with_data=False), filename, Writer(options), sync=False)
    return PersistentTensorDict(
        filename=filename, mode="r+", batch_size=model._batch_size, device=device, **options
    )


def from_h5(
    h5_file: PathLike,
    *,
    mode: str = "r",
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: SizeLike | None = None,
    non_tensor_as_stack: bool = True,
    verify: bool = False,
) -> PersistentTensorDict:
    """Open any HDF5 file as a tensordict. No data is read.

    This is :meth:`tensordict.TensorDictBase.from_h5`, which says more.

    Args:
        h5_file: The file.
        mode: As for ``h5py.File``. ``"r+"`` allows writes.
        auto_batch_size: Infer the batch sizes even where they are stored.
        batch_dims: Infer them, with at most this many dimensions.
        batch_size: Use this one.
        non_tensor_as_stack: Read another program's arrays of strings or records row by row.
        verify: Read all the data, and compare it with its checksums.

    Raises:
        FormatError: If the file is damaged, or a dataset does not start with ``batch_size``.
        TypeError: If ``batch_size`` is both given and to be inferred.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_h5
        >>> TensorDict(x=torch.arange(4), batch_size=[4]).to_h5("rows.h5").close()
        >>> with from_h5("rows.h5") as stored:
        ...     stored[2:]["x"]
        tensor([2, 3])
    """
    infers = auto_batch_size or batch_dims is not None
    _check_one_way(batch_size, infers)
    td = PersistentTensorDict(
        filename=h5_file,
        mode=mode,
        batch_size=batch_size,
        validate_batch_size=batch_size is not None,
        non_tensor_as_stack=non_tensor_as_stack,
    )
    try:
        if infers:
            Survey().infer(td, batch_dims)
        elif batch_size is None:
            Survey().restore(td)
        if verify:
            Survey().verify(td)
    except BaseException:
        td.close()
        raise
    return td


def h5_format(td: PersistentTensorDict) -> tuple[int | None, bool]:
    """Return a file's format version (``None`` if it is not ours) and whether it has checksums."""
    return (None, False) if td._facts is None else (td._facts.version, td._facts.checksum)


def _check_one_way(batch_size: SizeLike | None, infers: bool) -> None:
    if batch_size is not None and infers:
        raise TypeError("Pass batch_size, or auto_batch_size and batch_dims, but not both.")


def _close(td: PersistentTensorDict, failed: bool) -> None:
    td.close()


def _batch_sizes(node: Group) -> tuple[Size, Names | None, dict[str, Any]]:
    """Return what a handle knows and its file may not: the batch size and names of each group."""
    below = {
        key: _batch_sizes(item) for key, (_, item) in node._open.items() if isinstance(item, Group)
    }
    return node._batch_size, node._names, below


def _apply(node: Group, sizes: tuple[Size, Names | None, dict[str, Any]]) -> None:
    node._batch_size, node._names, below = sizes
    for key, nested in below.items():
        if isinstance(child := node._describe(key), Group):
            _apply(child, nested)


def _reopened(
    filename: str, group: str, mode: str, options: dict[str, Any], sizes: Any, locked: bool
) -> PersistentTensorDict:
    try:
        file = open_file(filename, mode)
    except BlockingIOError:
        # HDF5 allows one writer. It has flushed, so this process can at least read.
        file = open_file(filename, "r", locking=False)
    td = PersistentTensorDict(
        group=file[group], batch_size=sizes[0], validate_batch_size=False, **options
    )
    _apply(td, sizes)
    td._locked = locked
    return td
