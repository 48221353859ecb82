"""Splits a tensordict into chunks for the workers, and joins what they return."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tensordict_consolidate.workers._pool import Options, results
from tensordict_consolidate.workers._worker import Changes, Function
from tensordict_core import TensorCollection, maybe_dense_stack
from tensordict_core.backend import (
    IndexView,
    Node,
    is_branch,
    is_dense_tensor,
    overlapping,
    overlaps_itself,
    walk,
    whole,
    window,
)

Rows = tuple[Any, ...]


def map_chunks(
    self: TensorCollection, fn: Function, dim: int, out: TensorCollection | None, **given: Any
) -> Any:
    """Do the work of ``map``, which documents the arguments."""
    options, dim = Options(**given), _checked_dim(self, dim)
    chunks = _chunks(self.batch_size[dim], dim, options)
    if out is not None and out.batch_size[dim : dim + 1] != self.batch_size[dim : dim + 1]:
        raise ValueError(
            f"out must have {self.batch_size[dim]} rows along dimension {dim}, "
            f"but its batch size is {list(out.batch_size)}."
        )
    td = self.clone() if out is not None and _writes_other_rows(self, out) else self
    shared_out = out if out is not None and _workers_can_write(out) else None
    with closing(_outputs(td, fn, chunks, shared_out, options)) as outputs:
        if out is None:
            return _joined(list(outputs), dim, stack=options.chunksize == 0)
        for rows, result in zip(chunks, outputs, strict=True):
            if result is not None:
                out.update_at_(result, rows)
    return out


def iterate_chunks(self: TensorCollection, fn: Function, dim: int, **given: Any) -> Iterator[Any]:
    """Do the work of ``map_iter``, which documents the arguments."""
    options, dim = Options(**given), _checked_dim(self, dim)
    return _outputs(self, fn, _chunks(self.batch_size[dim], dim, options), None, options)


def _outputs(
    td: TensorCollection, fn: Function, chunks: list[Rows], out: Any, options: Options
) -> Generator[Any, None, None]:
    tasks = _tasks(td, chunks, out, options.index_with_generator)
    outputs = results(fn, tasks, options, partial(_take_objects, td, chunks))
    return _with_bar(outputs, len(chunks)) if options.pbar else outputs


def _writes_other_rows(td: Any, out: Any) -> bool:
    """Tell whether the result of one chunk could land in the rows of another."""
    if td is out or td._remote != out._remote:
        return False
    if td._remote:
        return _viewed(td) is _viewed(out)
    mine, theirs = td._leaves(), out._leaves()
    # A leaf that is the very same in both takes each row's result in that row.
    same = set(map(window, mine))
    others = [leaf for leaf in theirs if window(leaf) not in same]
    own = {id(column._own_cells()): column for column in td._columns()}
    shifted = any(
        own.get(id(column._own_cells()), column) is not column for column in out._columns()
    )
    return shifted or bool(overlapping(others, mine))


def _viewed(td: Any) -> Any:
    return _viewed(td._parent) if isinstance(td, IndexView) else td._unwrapped()


def _take_objects(td: TensorCollection, chunks: list[Rows], number: int, changes: Changes) -> None:
    """Write the objects that a worker changed in its chunk, if its writes to tensors arrive too."""
    rows = chunks[number]
    if td._remote or isinstance(rows[-1], Tensor):
        return
    chunk = td[rows]
    if any(_is_shared(leaf) for leaf in chunk._leaves()):
        columns = chunk._columns()
        for place, column in changes.items():
            columns[place]._write(whole(column.batch_size), column, False)


def _checked_dim(td: TensorCollection, dim: int) -> int:
    ndim = len(td.batch_size)
    if not -ndim <= dim < ndim:
        raise IndexError(f"dim {dim} is out of range for the batch size {list(td.batch_size)}.")
    return dim % ndim


def _chunks(length: int, dim: int, options: Options) -> list[Rows]:
    """Return the index of each chunk."""
    chunksize, num_chunks, generator = options.chunksize, options.num_chunks, options.generator
    workers = options.size()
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
    if options.shuffle:
        device = "cpu" if generator is None else generator.device
        order = torch.randperm(length, generator=generator, device=device).cpu()
        picks = [order[pick] for pick in picks] if chunksize else order.tolist()
    return [(*[slice(None)] * dim, pick) for pick in picks]


def _tasks(
    td: TensorCollection, chunks: list[Rows], out: TensorCollection | None, lazily: bool
) -> Iterable[tuple[Any, Any]]:
    # A file or a server is read here, chunk by chunk: its handle may not work in a worker.
    tasks = ((td[rows]._snapshot(), None if out is None else out[rows]) for rows in chunks)
    return (
        (_to_send(chunk), rows) for chunk, rows in (tasks if lazily or td._remote else [*tasks])
    )


def _to_send(chunk: Any) -> Any:
    """Copy the tensors that are not shared. torch would share some, and so a part of each row."""
    if all(_is_shared(leaf) for leaf in chunk._leaves()):
        return chunk
    return chunk._map(_unless_shared, objects=lambda column: column)


def _unless_shared(leaf: Tensor) -> Tensor:
    is_expanded = is_dense_tensor(leaf) and leaf.layout is torch.strided and overlaps_itself(leaf)
    if is_expanded or _is_shared(leaf):
        return leaf
    return leaf.detach().clone().requires_grad_(leaf.requires_grad)


def _is_shared(leaf: Tensor) -> bool:
    memory = leaf.values() if leaf.is_nested else leaf
    return memory.layout is torch.strided and memory.is_shared()


def _workers_can_write(out: Node) -> bool:
    """Tell whether a write in another process is seen in this one. Python objects are not."""
    return all(not e._remote if is_branch(e) else _is_common_memory(e) for _, e in walk(out))


def _is_common_memory(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu and not leaf.is_nested and leaf.is_shared()


def _with_bar(outputs: Generator[Any, None, None], total: int) -> Generator[Any, None, None]:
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
