"""The memmap directory. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, cast

import torch
from torch import Tensor

from tensordict_core._arguments import DeviceLike, SizeLike, as_device, as_size
from tensordict_core._ops.admission import Admission
from tensordict_core._registry import containers
from tensordict_core._upward import consolidate_package
from tensordict_keys import NestedKey, key_path, shortest_key

PathLike: TypeAlias = str | os.PathLike[str]
Mode: TypeAlias = Literal["r", "r+"] | None

_STORAGES = (None, "memmap", "h5", "zarr", "shared", "redis", "dragonfly")


class Files(Admission):
    """Keeps the entries in files, of which only the parts that are used are read."""

    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        archive: bool | None = None,
        compression: str | int | None = None,
        atomic: bool = True,
        checksum: bool = False,
        portable: bool | None = None,
    ) -> Self:
        """Write each tensor to a file of its own, and return a locked tensordict that maps them.

        In-place writes to the result reach the files. Whatever happens, the directory holds the
        whole old version or the whole new one. Files in it that no save has made are left alone.

        Args:
            prefix: The directory. By default ``saved_path``, or else anonymous shared memory.
            copy_existing: Allow tensors that write through to other files to be copied.
            num_threads: Write this many files at a time.
            return_early: With ``num_threads > 1``, return a ``TensorDictFuture`` at once.
            share_non_tensor: Let the result load the pickles that other processes write there,
                as ``allow_pickle`` does. Objects that need no pickle are always shared.
            existsok: Allow the files of an earlier save to be replaced.
            robust_key: Keys are always escaped in file names, so false is refused.
            archive: Write one zip file. By default, if ``prefix`` ends in ``.tdz``. The result
                is then unlocked and mapped privately, and ``copy_existing`` is not needed.
            compression: For an archive: ``"stored"``, ``"deflate"``, ``"bzip2"``, ``"lzma"``, or
                a constant of ``zipfile``.
            atomic: If false, nothing is synced, and each tensor that keeps its dtype and shape is
                written into its old file, where those who map it see the new values. An
                interruption then leaves a directory that refuses to load.
            checksum: Store checksums for ``load_memmap(verify=True)``. An archive always has them.
            portable: ``True`` keeps columns of strings as JSON, which the PyPI release reads.
                ``False`` stores them as offsets and UTF-8. By default, only the large ones are.

        Raises:
            RuntimeError: If ``copy_existing`` or ``existsok`` forbids the write.
            UnstorableError: If an entry cannot be stored. No file has changed then.
            BlockingIOError: If the old files are open for writing, from :meth:`memmap_like`,
                :meth:`from_schema` or ``mode="r+"``.
            OSError: If a file cannot be written.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> stored = TensorDict(x=torch.zeros(3), batch_size=[3]).memmap("rows")
            >>> stored[1] = {"x": 5.0}
            >>> TensorDict.load_memmap("rows")["x"]
            MemoryMappedTensor([0., 5., 0.])
        """
        return cast(Self, _write("memmap", **locals()))

    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        atomic: bool = True,
        checksum: bool = False,
        portable: bool | None = None,
    ) -> Self:
        """Act as :meth:`memmap`, but replace the tensors of this container, lock it and return it.

        Raises:
            RuntimeError: If it holds a module's parameters, or is in an HDF5 file or a store.
        """
        return cast(Self, _write("memmap_", **locals()))

    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        existsok: bool = True,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        robust_key: bool | None = True,
        archive: bool | None = None,
    ) -> Self:
        """Act as :meth:`memmap`, but give the tensors zeros, which take no space until written.

        Rows that are stored there already stay, with their objects, so this also reopens a buffer.
        New entries and further rows are added. Writes to the result reach an archive too.

        Raises:
            RuntimeError: If a stored entry has no place in this container, or another dtype or
                shape of a row, or more rows. The other errors are those of :meth:`memmap`.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> buffer = TensorDict(obs=torch.ones(3)).expand(1_000_000).memmap_like("buffer")
            >>> buffer[-1]["obs"]
            MemoryMappedTensor([0., 0., 0.])
        """
        return cast(Self, _write("memmap_like", **locals()))

    def save(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        robust_key: bool | None = True,
        archive: bool | None = None,
        compression: str | int | None = None,
        atomic: bool = True,
        checksum: bool = False,
        portable: bool | None = None,
    ) -> Self:
        """Act as :meth:`memmap`. An earlier save is always replaced.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> saved = TensorDict(step=torch.tensor(7)).save("checkpoint")
            >>> TensorDict.load("checkpoint")["step"].item()
            7
        """
        return cast(Self, _write("save", **locals()))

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
            RuntimeError: If this container is not memory-mapped, the key is taken here or in the
                directory, or the shape does not start with the batch size.
        """
        return cast(Tensor, _package(robust_key).make_memmap(self, key, shape, dtype))

    def make_memmap_from_storage(
        self,
        key: NestedKey,
        storage: torch.UntypedStorage,
        shape: Sequence[int] | Tensor,
        *,
        dtype: torch.dtype | None = None,
        robust_key: bool | None = True,
    ) -> Tensor:
        """Act as :meth:`make_memmap`, for a tensor with the bytes of a storage.

        Args:
            key: Where to put it.
            storage: It is viewed if it maps the file of the new entry, or if this container has no
                directory. Otherwise it is copied to that file.
            shape: As for :meth:`make_memmap`.
            dtype: By default torch's default dtype.
            robust_key: As for :meth:`memmap`.

        Raises:
            RuntimeError: If the storage writes through to another file, or as for
                :meth:`make_memmap`.
        """
        return cast(Tensor, _package(robust_key).make_memmap(self, key, shape, dtype, storage))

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
            tensor: A dense or nested tensor.
            copy_data: If false, take only its shape and its dtype.
            existsok: Allow a stray file with the name of the new one to be used.
            robust_key: As for :meth:`memmap`.

        Raises:
            RuntimeError: As for :meth:`make_memmap`.
        """
        return cast(Tensor, _package(robust_key).add_tensor(self, key, tensor, copy_data, existsok))

    @classmethod
    def load_memmap(
        cls,
        prefix: PathLike,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        *,
        out: Any = None,
        robust_key: bool | None = True,
        subpath: NestedKey | None = None,
        mode: Mode = None,
        num_threads: int = 0,
        allow_pickle: bool | None = None,
        verify: bool = False,
    ) -> Self:
        """Map a directory, so that in-place writes reach its files. The result is not locked.

        Args:
            prefix: The directory, or the path or the URL of an archive.
            device: Copy the tensors there. ``"meta"`` gives only their shapes and dtypes.
            non_blocking: Do not wait for those copies.
            out: Put the entries into this container, in place of its own, and return it.
            robust_key: As for :meth:`memmap`.
            subpath: Load only this nested tensordict: a nested key, or keys joined by ``/``.
            mode: With ``"r"``, in-place writes stay in this process. With ``"r+"``, they reach the
                files, and no save replaces those while the result lives. By default they reach a
                directory that can be written, and no archive.
            num_threads: Decompress this many tensors of an archive at a time.
            allow_pickle: Load objects that are stored as pickles, which can run any code.
            verify: Read all the data, and compare it with its checksums.

        Raises:
            FileNotFoundError: If nothing was saved there.
            FormatError: If the data is damaged or incomplete, or holds a pickle that is not
                allowed. The message names the file.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> _ = TensorDict(head={"bias": torch.zeros(2)}).save("model", checksum=True)
            >>> TensorDict.load_memmap("model", subpath="head", verify=True)["bias"]
            MemoryMappedTensor([0., 0.])
        """
        td = _package(robust_key).read_memmap(
            prefix, device, non_blocking, out, subpath, mode, num_threads, allow_pickle, verify
        )
        return cast(Self, td if out is not None else cls._adopt(td))

    @classmethod
    def load(cls, prefix: PathLike, *args: Any, mode: Mode = None, **kwargs: Any) -> Self:
        """Act as :meth:`load_memmap`, but keep in-place writes in memory, unless ``mode="r+"``."""
        return cls.load_memmap(prefix, *args, mode=mode or "r", **kwargs)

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

        Raises:
            RuntimeError: If this container is locked, and not because it is memory-mapped. The
                other errors are those of :meth:`load_memmap`.
        """
        options: Any = {"mode": mode, "allow_pickle": allow_pickle, "verify": verify}
        return self.load_memmap(prefix, out=self, robust_key=robust_key, **options)

    def load_(self, prefix: PathLike, *args: Any, mode: Mode = None, **kwargs: Any) -> Self:
        """Act as :meth:`load` with ``out=self``. See :meth:`load_memmap_` for the arguments."""
        return self.load_memmap_(prefix, *args, mode=mode or "r", **kwargs)

    def memmap_refresh_(self, *, allow_pickle: bool | None = None) -> Self:
        """Map ``saved_path`` again, to see new entries, appended rows, or a later save.

        Args:
            allow_pickle: As in :meth:`load_memmap`.

        Raises:
            RuntimeError: If this container does not write through to a directory.
        """
        if self._directory is None:
            raise RuntimeError(
                "Cannot refresh a TensorDict that is not memory mapped or has no path associated. "
                "One from load() is a private copy: load it again, or use load_memmap()."
            )
        return self.load_memmap_(self._directory, allow_pickle=allow_pickle)

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[Any, Any],
        *,
        batch_size: SizeLike | None = None,
        storage: str | None = None,
        device: DeviceLike | None = None,
        **kwargs: Any,
    ) -> Any:
        """Allocate zeros. In a file or on a server, they are never built in memory first.

        Args:
            schema: For each key, the shape of one row and the dtype, or a nested schema.
            batch_size: The leading dimensions of every entry.
            storage: ``None`` for ordinary memory, ``"shared"``, ``"memmap"``, ``"h5"``,
                ``"zarr"``, or ``"redis"`` (also called ``"dragonfly"``).
            device: The device of the result. A memory-mapped one is always on the CPU.
            **kwargs: The arguments of :meth:`memmap_like`, which keeps the rows that are stored,
                or ``filename`` and the options of :meth:`to_h5` or :meth:`to_zarr`, or those of
                ``TensorDictStore.from_schema``.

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
        size, schema = as_size(batch_size), _flat_schema(schema, ())
        if storage in ("redis", "dragonfly"):
            store = consolidate_package().TensorDictStore
            options = {"backend": storage, **kwargs}
            return cls._adopt(store.from_schema(schema, batch_size=size, device=device, **options))
        shapes = {
            key: torch.empty((*size, *as_size(shape)), dtype=dtype, device="meta")
            for key, (shape, dtype) in schema.items()
        }
        return cls._adopt(_allocated(containers.dense(shapes, size), storage, device, kwargs))


def _flat_schema(schema: Mapping[Any, Any], above: tuple[str, ...]) -> dict[Any, Any]:
    flat = {}
    for key, entry in schema.items():
        path = (*above, *key_path(key))
        if isinstance(entry, Mapping):
            flat.update(_flat_schema(entry, path))
        elif isinstance(entry, (list, tuple)) and len(entry) == 2 and type(entry[1]) is torch.dtype:
            flat[shortest_key(path)] = entry
        else:
            raise TypeError(f"The schema needs a shape and a dtype for {path}, not {entry!r:.60}")
    return flat


def _package(robust_key: bool | None) -> Any:
    """Return the package that does the work, and refuse the old mode without escaped keys."""
    if robust_key is not None and not robust_key:
        raise ValueError(
            "robust_key=False is not supported: keys are always escaped in file names. "
            "Directories with unescaped names load without it."
        )
    return consolidate_package()


def _write(call: str, self: Any, robust_key: bool | None, **options: Any) -> Any:
    return _package(robust_key).write_memmap(call, self, **options)


def _allocated(
    model: Any, storage: str | None, device: DeviceLike | None, options: dict[str, Any]
) -> Any:
    """Return zeros with the shapes and dtypes of ``model``."""
    if storage == "memmap":
        if device is not None and torch.device(device).type != "cpu":
            raise ValueError(f"Memory-mapped tensors are on the CPU, not on {device}.")
        return model.memmap_like(**options)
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
