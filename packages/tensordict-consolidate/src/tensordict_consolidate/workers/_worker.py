"""What runs inside a worker process."""

from __future__ import annotations

import contextlib
import operator
import pickle
import random
import signal
import traceback
from collections.abc import Callable
from multiprocessing.pool import ExceptionWithTraceback  # type: ignore[attr-defined]
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensordict_core import TensorCollection

Function = Callable[[Any], Any]
# The non-tensor entries of a chunk that were written to, by their place among all.
Changes = dict[int, Any]

# The function of a pool that was made for one call. It is sent once, not with every chunk.
_installed: list[Function] = []
# The flag by which the caller of such a pool says that it wants no more results.
_cancelled: list[Any] = []


def start(
    fn: Function, base_seed: int, started: Synchronized[int], threads: int, cancelled: Any
) -> None:
    """Prepare a new worker. One that replaces another gets a new number, and so a new seed."""
    # A handler of the parent would keep the pool from ending, or clean up the parent's files.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    with started.get_lock():
        number = started.value
        started.value += 1
    torch.set_num_threads(threads)
    torch.manual_seed(base_seed + number)
    random.seed(base_seed + number)
    np.random.seed(np.random.SeedSequence([base_seed, number]).generate_state(4))
    _installed[:], _cancelled[:] = [fn], [cancelled]


def run(fn: Function | None, chunk: TensorCollection, out: Any) -> tuple[Any, bytes]:
    """Call the function on one chunk. Return its pickled result or its error, and its changes.

    The result goes back by value. Shared memory would cost the caller a descriptor per tensor,
    and could not be fetched from a worker that has retired in the meantime.
    """
    if fn is None and _cancelled[0].value:
        return b"", b""
    # Objects in a plain list came as a copy, although the tensors of their rows may be shared.
    columns = dict(enumerate(chunk._columns()))
    before = {n: list(c._flat()) for n, c in columns.items() if isinstance(c._own_cells(), list)}
    try:
        result = (_installed[0] if fn is None else fn)(chunk)
        if out is not None and result is not None:
            out.update_(result)
            result = None
        if fn is None and _cancelled[0].value:
            result = None
        outcome = pickle.dumps(_compact(result), pickle.HIGHEST_PROTOCOL)
    except (Exception, SystemExit) as error:
        outcome = ExceptionWithTraceback(_portable(error), error.__traceback__)
    changes = {
        n: columns[n]._copy()
        for n, old in before.items()
        if any(map(operator.is_not, old, columns[n]._flat()))
    }
    return outcome, pickle.dumps(changes, pickle.HIGHEST_PROTOCOL) if changes else b""


def _compact(result: Any) -> Any:
    if isinstance(result, TensorCollection):
        return result._map(_own_bytes)
    return _own_bytes(result) if isinstance(result, Tensor) else result


def _own_bytes(leaf: Tensor) -> Tensor:
    """Copy a view, whose pickle would hold the whole storage, or name a short-lived file."""
    leaf = leaf.detach()
    if leaf.is_nested or leaf.layout is not torch.strided:
        return leaf.clone()
    is_whole = type(leaf) is Tensor and leaf.untyped_storage().nbytes() <= leaf.nbytes
    return leaf if is_whole else leaf.clone()


def _portable(error: BaseException) -> BaseException:
    """A pool waits for ever on an exit, and on an exception that it cannot unpickle."""
    with contextlib.suppress(Exception):
        if isinstance(pickle.loads(pickle.dumps(error)), Exception):
            return error
    return RuntimeError("".join(traceback.format_exception_only(error)).strip())
