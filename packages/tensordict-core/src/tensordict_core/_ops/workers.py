"""Running a function over the rows in local processes. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import torch

from tensordict_core._node.kernels import Node
from tensordict_core._upward import consolidate_package

if TYPE_CHECKING:
    from multiprocessing.pool import Pool

T = TypeVar("T")


class Workers(Node):
    """Hands chunks of rows to a process pool."""

    def map(
        self,
        fn: Callable[[Self], Any],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        out: Any = None,
        chunksize: int | None = None,
        num_chunks: int | None = None,
        pool: Pool | None = None,
        generator: torch.Generator | None = None,
        max_tasks_per_child: int | None = None,
        worker_threads: int = 1,
        index_with_generator: bool = False,
        pbar: bool = False,
        mp_start_method: str | None = None,
    ) -> Any:
        """Call ``fn`` on chunks of rows in worker processes, and join its results.

        Shared and memory-mapped tensors are not copied, and ``fn`` can write to them in place. The
        objects that it writes into the same rows arrive too.

        Args:
            fn: Takes a chunk, and returns a tensordict, a tensor or ``None``.
            dim: The batch dimension to split.
            num_workers: The size of the pool that is made for this call. By default, one per CPU.
            out: Where to write the results. The workers do that themselves if it holds only shared
                or memory-mapped tensors. Each chunk is one write, which is done whole or refused.
            chunksize: The rows in a chunk. With 0, ``fn`` gets single rows, without ``dim``.
            num_chunks: How many chunks, in place of ``chunksize``. By default, one per worker.
            pool: A ``multiprocessing`` pool to use as it is, in place of ``num_workers``,
                ``generator``, ``max_tasks_per_child``, ``worker_threads`` and ``mp_start_method``.
            generator: Draws the seed that worker ``i`` adds ``i`` to. By default, torch's own.
            max_tasks_per_child: Replace a worker after this many chunks.
            worker_threads: The number of torch threads in each worker.
            index_with_generator: Make each chunk when it is needed, rather than all at the start.
            pbar: Show a progress bar.
            mp_start_method: ``"fork"``, ``"forkserver"`` or ``"spawn"``.

        Returns:
            ``out`` if it is given. Otherwise the results that are not ``None``, joined along
            ``dim`` in the order of the rows, or ``None`` if there is none.

        Raises:
            Exception: Whatever ``fn`` raised. Its cause holds the worker's traceback.
            RuntimeError: If a worker dies.
            ValueError: If both ``chunksize`` and ``num_chunks`` are given, or ``pool`` comes with
                an option that it takes the place of.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.tensor([1.0, 4.0, 9.0]), batch_size=[3]).memmap()
            >>> td.map(TensorDict.sqrt, num_workers=2)["x"]
            tensor([1., 2., 3.])
        """
        return consolidate_package().map_chunks(**locals())

    def map_iter(
        self,
        fn: Callable[[Self], T],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        shuffle: bool = False,
        chunksize: int | None = None,
        num_chunks: int | None = None,
        pool: Pool | None = None,
        generator: torch.Generator | None = None,
        max_tasks_per_child: int | None = None,
        worker_threads: int = 1,
        index_with_generator: bool = True,
        pbar: bool = False,
        mp_start_method: str | None = None,
    ) -> Iterator[T]:
        """Act as :meth:`map`, but yield the result of each chunk. Workers stay a few chunks ahead.

        With ``shuffle``, each chunk is a copy of rows that ``generator`` draws without replacement,
        and results come as they are ready. The other arguments and the errors are those of
        :meth:`map`, except that there is no ``out`` and ``index_with_generator`` is true by
        default. Closing the iterator stops the pool that it made.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.tensor([1.0, 4.0, 9.0]), batch_size=[3]).memmap()
            >>> [chunk["x"] for chunk in td.map_iter(TensorDict.sqrt, num_workers=1, chunksize=2)]
            [tensor([1., 2.]), tensor([3.])]
        """
        return cast(Iterator[T], consolidate_package().iterate_chunks(**locals()))
