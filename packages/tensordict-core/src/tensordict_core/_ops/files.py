"""The memmap directory. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, cast

import torch
from torch import Tensor

from tensordict_core._arguments import DeviceLike, SizeLike, as_device, as_size
from tensordict_core._ops.tensorlike import TensorLike
from tensordict_core._registry import containers
from tensordict_core._upward import consolidate_package
from tensordict_keys import NestedKey

PathLike: TypeAlias = str | os.PathLike[str]
Mode: TypeAlias = Literal["r", "r+"] | None

_STORAGES = (None, "memmap", "h5", "zarr", "shared", "redis", "dragonfly")


class Files(TensorLike):
    """Keeps the entries in files, of which only the parts that are used are read."""

    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        atomic: bool = False,
        checksum: bool = False,
    ) -> Self:
        """Write each tensor to a file of its own, and return a locked tensordict that maps them.

        In-place writes to the result reach the files. An interrupted write leaves a directory that
        refuses to load. Files in the directory that no save has made are left alone.

        Args:
            prefix: The directory. By default ``saved_path``, or else anonymous shared memory.
            copy_existing: Allow tensors that are mapped from other files to be copied.
            num_threads: Write this many files at a time.
            return_early: With ``num_threads > 1``, return a ``TensorDictFuture`` at once.
            existsok: Allow the files of an earlier save to be replaced.
            robust_key: Keys are always escaped in file names, so false is refused.
            atomic: Keep the old data until the new is complete and synced to the disk.
            checksum: Store checksums for ``load_memmap(verify=True)``.

        Raises:
            RuntimeError: If ``copy_existing`` or ``existsok`` forbids the write.
            UnstorableError: If an entry cannot be stored. No file has changed then.
            OSError: If a file cannot be written.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> stored = TensorDict(x=torch.zeros(3), batch_size=[3]).memmap("rows")
            >>> stored[1] = {"x": 5.0}
            >>> TensorDict.load_memmap("rows")["x"]
            MemoryMappedTensor([0., 5., 0.])
        """
        result = consolidate_package().memmap(
            self,
            prefix,
            copy_existing,
            num_threads=num_threads,
            return_early=return_early,
            existsok=existsok,
            robust_key=robust_key,
            atomic=atomic,
            checksum=checksum,
        )
        return cast(Self, result)

    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        atomic: bool = False,
        checksum: bool = False,
    ) -> Self:
        """Act as :meth:`memmap`, but replace the tensors of this container, lock it and return it.

        Raises:
            RuntimeError: If it holds a module's parameters, or is in an HDF5 file or a store.
        """
        result = consolidate_package().memmap_(
            self,
            prefix,
            copy_existing,
            num_threads=num_threads,
            return_early=return_early,
            existsok=existsok,
            robust_key=robust_key,
            atomic=atomic,
            checksum=checksum,
        )
        return cast(Self, result)

    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        existsok: bool = True,
        num_threads: int = 0,
        return_early: bool = False,
        robust_key: bool | None = True,
    ) -> Self:
        """Act as :meth:`memmap`, but give the tensors zeros, which take no space until written.

        An existing file keeps its content if its dtype and its rows are those of the new
        tensor, so this also reopens a buffer. Non-tensor entries take the values of this container.

        Args:
            prefix: The directory. By default ``saved_path``, or else anonymous shared memory.
            copy_existing: Allow tensors that are mapped from other files to serve as models.
            existsok: Allow the files of an earlier save to be reopened or replaced.
            num_threads: Make this many files at a time.
            return_early: With ``num_threads > 1``, return a ``TensorDictFuture`` at once.
            robust_key: As for :meth:`memmap`.

        Raises:
            RuntimeError: If ``copy_existing`` or ``existsok`` forbids the write.
            UnstorableError: If an entry cannot be stored.
            OSError: If a file cannot be made.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> buffer = TensorDict(obs=torch.ones(3)).expand(1_000_000).memmap_like("buffer")
            >>> buffer[-1]["obs"]
            MemoryMappedTensor([0., 0., 0.])
        """
        result = consolidate_package().memmap_like(
            self,
            prefix,
            copy_existing,
            existsok=existsok,
            num_threads=num_threads,
            return_early=return_early,
            robust_key=robust_key,
        )
        return cast(Self, result)

    def save(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        robust_key: bool | None = True,
        atomic: bool = True,
        checksum: bool = False,
    ) -> Self:
        """Act as :meth:`memmap`, but keep the old data until the new is complete and on the disk.

        Args:
            prefix: The directory. An earlier save there is replaced.
            copy_existing: Allow tensors that are mapped from other files to be copied.
            num_threads: Write this many files at a time.
            return_early: With ``num_threads > 1``, return a ``TensorDictFuture`` at once.
            robust_key: As for :meth:`memmap`.
            atomic: Must be true. :meth:`memmap` makes the other kind of write.
            checksum: Store checksums for ``load_memmap(verify=True)``.

        Raises:
            ValueError: If ``atomic`` is false. The other errors are those of :meth:`memmap`.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> saved = TensorDict(step=torch.tensor(7)).save("checkpoint")
            >>> TensorDict.load("checkpoint")["step"].item()
            7
        """
        result = consolidate_package().save(
            self,
            prefix,
            copy_existing,
            num_threads=num_threads,
            return_early=return_early,
            robust_key=robust_key,
            atomic=atomic,
            checksum=checksum,
        )
        return cast(Self, result)

    dumps = save

    def make_memmap(
        self,
        key: NestedKey,
        shape: Sequence[int] | Tensor,
        *,
        dtype: torch.dtype | None = None,
        robust_key: bool | None = True,
    ) -> Tensor:
        """Add a tensor of zeros to this memory-mapped container, despite its lock, and return it.

        Args:
            key: Where to put it. Missing levels are made.
            shape: Its shape or, for a nested tensor, a table with the shape of each row.
            dtype: By default torch's default dtype.
            robust_key: As for :meth:`memmap`.

        Raises:
            RuntimeError: If this container is not memory-mapped, the key is taken, or the shape
                does not start with the batch size.
        """
        make = consolidate_package().make_memmap
        return cast(Tensor, make(self, key, shape, dtype=dtype, robust_key=robust_key))

    def make_memmap_from_tensor(
        self,
        key: NestedKey,
        tensor: Tensor,
        *,
        copy_data: bool = True,
        existsok: bool = True,
        robust_key: bool | None = True,
    ) -> Tensor:
        """Act as :meth:`make_memmap`, for a copy of ``tensor``.

        Args:
            key: Where to put it.
            tensor: A dense or strided nested tensor.
            copy_data: If false, take only its shape and its dtype.
            existsok: Allow a stray file with the name of the new one to be replaced.
            robust_key: As for :meth:`memmap`.

        Raises:
            RuntimeError: As for :meth:`make_memmap`.
        """
        result = consolidate_package().make_memmap_from_tensor(
            self, key, tensor, copy_data=copy_data, existsok=existsok, robust_key=robust_key
        )
        return cast(Tensor, result)

    @classmethod
    def load_memmap(
        cls,
        prefix: PathLike,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        *,
        out: TensorLike | None = None,
        robust_key: bool | None = True,
        subpath: NestedKey | None = None,
        mode: Mode = None,
        allow_pickle: bool | None = None,
        verify: bool = False,
    ) -> Self:
        """Map a directory that :meth:`memmap` or :meth:`save` wrote. The result is not locked.

        Args:
            prefix: The directory.
            device: Copy the tensors there. ``"meta"`` gives only their shapes and dtypes.
            non_blocking: Do not wait for those copies.
            out: Put the entries into this container, in place of its own, and return it.
            robust_key: As for :meth:`memmap`.
            subpath: Load only this nested tensordict: a nested key, or keys joined by ``/``.
            mode: With ``"r+"``, in-place writes reach the files. With ``"r"``, they stay in this
                process. By default, ``"r+"`` for each file that can be written.
            allow_pickle: Load objects that are stored as pickles, which can run any code.
            verify: Read all the data, and compare it with its checksums.

        Raises:
            FileNotFoundError: If nothing was saved there.
            FormatError: If the directory is damaged or incomplete, holds a pickle that is not
                allowed, or names a class that is not defined. The message names the file.
        """
        td = consolidate_package().load_memmap(
            prefix,
            device,
            non_blocking,
            out=out,
            robust_key=robust_key,
            subpath=subpath,
            mode=mode,
            allow_pickle=allow_pickle,
            verify=verify,
        )
        return cast(Self, td if out is not None else cls._adopt(td))

    @classmethod
    def load(cls, prefix: PathLike, *args: Any, **kwargs: Any) -> Self:
        """Another name for :meth:`load_memmap`."""
        return cls.load_memmap(prefix, *args, **kwargs)

    def load_memmap_(
        self,
        prefix: PathLike,
        robust_key: bool | None = True,
        *,
        allow_pickle: bool | None = None,
        mode: Mode = None,
        verify: bool = False,
    ) -> Self:
        """Act as :meth:`load_memmap` with ``out=self``. Nested containers stay the same objects.

        Args:
            prefix: The directory.
            robust_key: As for :meth:`memmap`.
            allow_pickle: Load objects that are stored as pickles, which can run any code.
            mode: With ``"r+"``, in-place writes reach the files. With ``"r"``, they do not.
            verify: Read all the data, and compare it with its checksums.

        Raises:
            RuntimeError: If this container is locked, and not because it is memory-mapped. The
                other errors are those of :meth:`load_memmap`.
        """
        return self.load_memmap(
            prefix,
            out=self,
            robust_key=robust_key,
            mode=mode,
            allow_pickle=allow_pickle,
            verify=verify,
        )

    def load_(self, prefix: PathLike, *args: Any, **kwargs: Any) -> Self:
        """Another name for :meth:`load_memmap_`."""
        return self.load_memmap_(prefix, *args, **kwargs)

    def memmap_refresh_(self, *, allow_pickle: bool | None = None) -> Self:
        """Load ``saved_path`` again, to see the entries and objects that others have written.

        Args:
            allow_pickle: As in :meth:`load_memmap`.

        Raises:
            RuntimeError: If this container is not mapped from a directory.
        """
        if self._directory is None:
            raise RuntimeError(
                "Cannot refresh a TensorDict that is not memory mapped or has no path associated."
            )
        return self.load_memmap_(self._directory, allow_pickle=allow_pickle)

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[Any, tuple[SizeLike, torch.dtype]],
        *,
        batch_size: SizeLike | None = None,
        storage: str | None = None,
        device: DeviceLike | None = None,
        **kwargs: Any,
    ) -> Any:
        """Allocate zeros. In a file or on a server, they are never built in memory first.

        Args:
            schema: For each key, the shape of one row and the dtype.
            batch_size: The leading dimensions of every entry.
            storage: ``None`` for ordinary memory, ``"shared"``, ``"memmap"``, ``"h5"``,
                ``"zarr"``, or ``"redis"`` (also called ``"dragonfly"``).
            device: The device of the result. A memory-mapped one is always on the CPU.
            **kwargs: ``prefix`` and ``existsok`` for a directory, ``filename`` and the options of
                :meth:`to_h5` or :meth:`to_zarr`, or those of ``TensorDictStore.from_schema``.

        Raises:
            ValueError: If ``storage`` is none of these, or cannot be on ``device``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> schema = {"obs": ([4], torch.float32), "done": ([], torch.bool)}
            >>> TensorDict.from_schema(schema, batch_size=[100], storage="memmap")["obs"].shape
            torch.Size([100, 4])
        """
        if storage not in _STORAGES:
            raise ValueError(f"Unknown storage {storage!r}: it must be one of {_STORAGES}.")
        size = as_size(batch_size)
        if storage in ("redis", "dragonfly"):
            store = consolidate_package().TensorDictStore
            options = {"backend": storage, **kwargs}
            return cls._adopt(store.from_schema(schema, batch_size=size, device=device, **options))
        shapes = {
            key: torch.empty((*size, *as_size(shape)), dtype=dtype, device="meta")
            for key, (shape, dtype) in schema.items()
        }
        return cls._adopt(_allocated(containers.dense(shapes, size), storage, device, kwargs))


def _allocated(
    model: Any, storage: str | None, device: DeviceLike | None, options: dict[str, Any]
) -> Any:
    """Return zeros with the shapes and dtypes of ``model``."""
    if storage == "memmap":
        if device is not None and torch.device(device).type != "cpu":
            raise ValueError(f"Memory-mapped tensors are on the CPU, not on {device}.")
        return consolidate_package().allocate_memmap(model, **options)
    if storage in ("h5", "zarr"):
        if "filename" not in options:
            raise TypeError(f"storage={storage!r} needs a filename.")
        return consolidate_package().allocate_arrays(storage, model, device=device, **options)
    if options:
        raise TypeError(f"Unexpected keyword arguments {sorted(options)} for storage={storage!r}.")
    zeros = model._map(
        lambda leaf: torch.zeros(leaf.shape, dtype=leaf.dtype, device=device), as_device(device)
    )
    return zeros.share_memory_() if storage == "shared" else zeros
