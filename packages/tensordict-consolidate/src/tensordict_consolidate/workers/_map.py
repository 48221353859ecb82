"""Splits a tensordict into chunks for the workers, and joins what they return."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.workers._pool import PoolOptions, results
from tensordict_consolidate.workers._worker import Function
from tensordict_core import TensorCollection, maybe_dense_stack
from tensordict_core.backend import Node, is_branch, optional_import

Rows = tuple[Any, ...]


def map_chunks(
    td: TensorCollection,
    fn: Function,
    dim: int,
    *,
    out: TensorCollection | None,
    chunksize: int | None,
    num_chunks: int | None,
    index_with_generator: bool,
    pbar: bool,
    **pool_options: Any,
) -> Any:
    """Call ``fn`` on chunks of rows in worker processes, and join its results.

    Args:
        td: Any tensordict or tensorclass.
        fn: Takes a chunk, and returns a tensordict, a tensor or ``None``.
        dim: The batch dimension to split.
        out: Where to write the results.
        chunksize: The rows in a chunk. With 0, ``fn`` gets single rows.
        num_chunks: How many chunks, in place of ``chunksize``.
        index_with_generator: Make each chunk when it is needed.
        pbar: Show a progress bar.
        **pool_options: All of ``pool``, ``num_workers``, ``generator``, ``max_tasks_per_child``,
            ``worker_threads`` and ``mp_start_method``, as for
            :meth:`tensordict.TensorDictBase.map`.

    Raises:
        Exception: Whatever ``fn`` raised.
        RuntimeError: If a worker dies.
        ValueError: If both ``chunksize`` and ``num_chunks`` are given.
    """
    options = PoolOptions(**pool_options)
    dim = _checked_dim(td, dim)
    chunks = _chunks(td.batch_size[dim], dim, chunksize, num_chunks, options.size(), False)
    if out is not None and out.batch_size[dim : dim + 1] != td.batch_size[dim : dim + 1]:
        raise ValueError(
            f"out must have {td.batch_size[dim]} rows along dimension {dim}, "
            f"but its batch size is {list(out.batch_size)}."
        )
    shared_out = out if out is not None and _workers_can_write(out) else None
    tasks = _tasks(td, chunks, shared_out, index_with_generator)
    with closing(_progress(results(fn, tasks, options, True), len(chunks), pbar)) as outputs:
        if out is None:
            return _joined(list(outputs), dim, stack=chunksize == 0)
        for rows, result in zip(chunks, outputs, strict=True):
            if result is not None:
                out.update_at_(result, rows)
    return out


def iterate_chunks(
    td: TensorCollection,
    fn: Function,
    dim: int,
    *,
    shuffle: bool,
    chunksize: int | None,
    num_chunks: int | None,
    index_with_generator: bool,
    pbar: bool,
    **pool_options: Any,
) -> Iterator[Any]:
    """Act as :func:`map_chunks`, with its arguments and errors, but yield each result.

    With ``shuffle``, rows are drawn without replacement and results come as they are ready.
    """
    options = PoolOptions(**pool_options)
    dim = _checked_dim(td, dim)
    length = td.batch_size[dim]
    chunks = _chunks(length, dim, chunksize, num_chunks, options.size(), shuffle, options.generator)
    tasks = _tasks(td, chunks, None, index_with_generator)
    outputs: Iterator[Any] = _progress(results(fn, tasks, options, not shuffle), len(chunks), pbar)
    return outputs


def _checked_dim(td: TensorCollection, dim: int) -> int:
    ndim = len(td.batch_size)
    if not -ndim <= dim < ndim:
        raise IndexError(f"dim {dim} is out of range for the batch size {list(td.batch_size)}.")
    return dim % ndim


def _chunks(
    length: int,
    dim: int,
    chunksize: int | None,
    num_chunks: int | None,
    workers: int,
    shuffle: bool,
    generator: torch.Generator | None = None,
) -> list[Rows]:
    """Return the index of each chunk."""
    if chunksize is not None and num_chunks is not None:
        raise ValueError("Either chunksize or num_chunks must be provided, but not both.")
    if chunksize is None:
        count = workers if num_chunks is None else num_chunks
        if count < 1:
            raise ValueError(f"num_chunks must be at least 1, got {count}.")
        chunksize = max(1, -(length // -count))
    if chunksize < 0:
        raise ValueError(f"chunksize cannot be negative, got {chunksize}.")
    picks: Sequence[Any] = range(length)
    if chunksize:
        # No rows still make one chunk, so that the result has the keys that fn gives it.
        picks = [slice(i, i + chunksize) for i in range(0, max(length, 1), chunksize)]
    if shuffle:
        device = "cpu" if generator is None else generator.device
        order = torch.randperm(length, generator=generator, device=device).cpu()
        picks = [order[pick] for pick in picks] if chunksize else order.tolist()
    return [(*[slice(None)] * dim, pick) for pick in picks]


def _tasks(
    td: TensorCollection, chunks: list[Rows], out: TensorCollection | None, lazily: bool
) -> Iterable[tuple[Any, Any]]:
    # A file or a server is read here, chunk by chunk: its handle may not work in a worker.
    tasks = ((td[rows]._snapshot(), None if out is None else out[rows]) for rows in chunks)
    return tasks if lazily or td._remote else list(tasks)


def _workers_can_write(out: Node) -> bool:
    """Tell whether a write in another process is seen in this one. Python objects are not."""
    if out._remote:
        return False
    return all(
        _workers_can_write(part) if is_branch(part) else _is_common_memory(part)
        for part in out._parts().values()
    )


def _is_common_memory(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu and not leaf.is_nested and leaf.is_shared()


def _progress(outputs: Any, total: int, shown: bool) -> Any:
    return (
        _with_bar(outputs, total, optional_import("tqdm", "it with `pip install tqdm`").tqdm)
        if shown
        else outputs
    )


def _with_bar(outputs: Any, total: int, tqdm: Any) -> Iterator[Any]:
    with closing(outputs), tqdm(total=total, unit="chunk") as bar:
        for result in outputs:
            bar.update()
            yield result


def _joined(outputs: list[Any], dim: int, stack: bool) -> Any:
    kept = [result for result in outputs if result is not None]
    if not kept:
        return None
    if not stack:
        return torch.cat(kept, dim)
    if isinstance(kept[0], Tensor):
        return torch.stack(kept, dim)
    return maybe_dense_stack(kept, dim)
