"""Files of arrays that are read by rows. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

from typing import Any

from tensordict_core._arguments import SizeLike
from tensordict_core._ops.admission import Admission
from tensordict_core._ops.files import PathLike
from tensordict_core._upward import consolidate_package


class ArrayFiles(Admission):
    """Keeps the entries in a file, and reads or writes only the rows that are indexed."""

    def to_h5(
        self,
        filename: PathLike,
        *,
        atomic: bool | None = None,
        checksum: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Write an HDF5 file, and return it open for writing as a ``PersistentTensorDict``.

        The file is written under another name, and replaces an old one only once it is whole.

        Args:
            filename: The file.
            atomic: Whether the disk must have it before that. By default, if it replaces one.
            checksum: Store checksums for ``from_h5(verify=True)``.
            **kwargs: Options of ``h5py.Group.create_dataset``, such as ``compression="gzip"``.

        Raises:
            UnstorableError: If HDF5 cannot hold an entry.
            BlockingIOError: If the old file is open for writing.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict(x=torch.arange(5), batch_size=[5]).to_h5("rows.h5").close()
            >>> with TensorDict.from_h5("rows.h5") as stored:
            ...     stored[[4, 0, 4]]["x"]
            tensor([4, 0, 4])
        """
        return self._to_arrays("h5", filename, atomic=atomic, checksum=checksum, **kwargs)

    def to_zarr(
        self,
        filename: Any,
        *,
        allow_pickle: bool | None = None,
        checksum: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Write a Zarr 3 store, and return it open for writing as a ``PersistentTensorDict``.

        A directory is written under another name, and replaces an old store once it is whole.

        Args:
            filename: The directory, or a store object of zarr.
            allow_pickle: Pickle the objects that have no other encoding.
            checksum: Store checksums for ``from_zarr(verify=True)``.
            **kwargs: Options of ``zarr.Group.create_array``, such as ``compressors``. ``chunks``
                and ``shards`` cut the leading dimensions, and leave the others whole.

        Raises:
            UnstorableError: If Zarr cannot hold an entry.
            FileExistsError: If the directory holds something other than a store.
            BlockingIOError: If the old store is open for writing.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.arange(5), batch_size=[5])
            >>> with td.to_zarr("rows.zarr", chunks=(2,)) as stored:
            ...     stored[[4, 0, 4]]["x"]
            tensor([4, 0, 4])
        """
        options = {"allow_pickle": allow_pickle, "checksum": checksum, **kwargs}
        return self._to_arrays("zarr", filename, **options)

    def _to_arrays(self, backend: str, filename: Any, **options: Any) -> Any:
        write = consolidate_package().PersistentTensorDict.from_dict
        return write(self, filename, backend=backend, device=self._device, **options)

    @classmethod
    def from_h5(
        cls,
        filename: PathLike,
        *,
        mode: str = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: SizeLike | None = None,
        non_tensor_as_stack: bool = True,
        verify: bool = False,
    ) -> Any:
        """Open any HDF5 file as a ``PersistentTensorDict``. No data is read.

        Each group gets the batch size that is stored with it or, without one, the leading
        dimensions that its entries share.

        Args:
            filename: A path, or a URL that fsspec can read.
            mode: ``"r+"`` allows writes. :class:`~tensordict.PersistentTensorDict` has the others.
            auto_batch_size: Infer the batch sizes even where they are stored.
            batch_dims: Infer them, with at most this many dimensions.
            batch_size: Use this one.
            non_tensor_as_stack: Read row by row an array of strings or records that another program
                wrote, if it starts with the batch size. If false, it is one object.
            verify: Read all the data, and compare it with its checksums.

        Raises:
            FormatError: If the file is damaged, or a dataset does not start with ``batch_size``.
            TypeError: If ``batch_size`` is both given and to be inferred.
        """
        return _opened("h5", **locals())

    @classmethod
    def from_zarr(
        cls,
        filename: Any,
        *,
        mode: str = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: SizeLike | None = None,
        non_tensor_as_stack: bool = True,
        allow_pickle: bool | None = None,
        verify: bool = False,
    ) -> Any:
        """Open any Zarr store as a ``PersistentTensorDict``, as :meth:`from_h5` opens a file.

        Args:
            filename: A local directory, or a store object of zarr.
            mode: ``"r+"`` allows writes.
            auto_batch_size: Infer the batch sizes even where they are stored.
            batch_dims: Infer them, with at most this many dimensions.
            batch_size: Use this one.
            non_tensor_as_stack: Read another program's arrays of strings or records row by row.
            allow_pickle: Read and write the entries that are pickles, which can run any code.
            verify: Read all the data, and compare it with its checksums.

        Raises:
            FormatError: If the store is damaged, or an array does not start with ``batch_size``.
            TypeError: If ``batch_size`` is both given and to be inferred.
        """
        return _opened("zarr", **locals())


def _opened(backend: str, cls: Any, **options: Any) -> Any:
    return cls._adopt(consolidate_package().open_arrays(backend, **options))
