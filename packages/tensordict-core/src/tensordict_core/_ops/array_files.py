"""Files of arrays that are read by rows. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

from typing import Any

from tensordict_core._arguments import SizeLike
from tensordict_core._ops.files import PathLike
from tensordict_core._ops.tensorlike import TensorLike
from tensordict_core._upward import consolidate_package


class ArrayFiles(TensorLike):
    """Keeps the entries in a file, and reads or writes only the rows that are indexed."""

    def to_h5(
        self, filename: PathLike, *, atomic: bool = False, checksum: bool = False, **kwargs: Any
    ) -> Any:
        """Write an HDF5 file, and return it open for writing as a ``PersistentTensorDict``.

        The file is written under another name, and replaces an old one only once it is whole.

        Args:
            filename: The file.
            atomic: Also sync it to the disk before it takes that name.
            checksum: Store checksums for ``from_h5(verify=True)``.
            **kwargs: Options of ``h5py.Group.create_dataset``, such as ``compression="gzip"``.

        Raises:
            UnstorableError: If HDF5 cannot hold an entry.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict(x=torch.arange(5), batch_size=[5]).to_h5("rows.h5").close()
            >>> with TensorDict.from_h5("rows.h5") as stored:
            ...     stored[[4, 0, 4]]["x"]
            tensor([4, 0, 4])
        """
        write = consolidate_package().to_h5
        return write(self, filename, atomic=atomic, checksum=checksum, **kwargs)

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
            filename: The file.
            mode: As for ``h5py.File``. ``"r+"`` allows writes.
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
        stored = consolidate_package().from_h5(
            filename,
            mode=mode,
            auto_batch_size=auto_batch_size,
            batch_dims=batch_dims,
            batch_size=batch_size,
            non_tensor_as_stack=non_tensor_as_stack,
            verify=verify,
        )
        return cls._adopt(stored)
