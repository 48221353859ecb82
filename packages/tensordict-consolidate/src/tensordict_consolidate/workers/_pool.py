"""Feeds a process pool a few chunks at a time, and notices when a worker dies."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import queue
import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, Pool
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from tensordict_consolidate.workers import _worker

_POLL_SECONDS = 0.2
# How long the chunks that are under way get to finish, when their results are no longer wanted.
_GRACE_SECONDS = 2
_CHUNKS_AHEAD_PER_WORKER = 4

Changed = Callable[[int, _worker.Changes], None]


@dataclass(frozen=True)
class Options:
    """The options of ``map`` and ``map_iter``."""

    chunksize: int | None
    num_chunks: int | None
    index_with_generator: bool
    pbar: bool
    pool: Pool | None
    num_workers: int | None
    generator: torch.Generator | None
    max_tasks_per_child: int | None
    worker_threads: int
    mp_start_method: str | None
    shuffle: bool = False

    def __post_init__(self) -> None:
        if self.pool is None:
            return
        given = {
            "num_workers": self.num_workers not in (None, self.size()),
            "generator": self.generator is not None and not self.shuffle,
            "max_tasks_per_child": self.max_tasks_per_child is not None,
            "worker_threads": self.worker_threads != 1,
            "mp_start_method": self.mp_start_method is not None,
        }
        if idle := [name for name, is_given in given.items() if is_given]:
            raise ValueError(f"{idle} would set up a new pool, and cannot go with pool=.")

    def size(self) -> int:
        """Return the number of workers."""
        if self.pool is not None:
            return len(_processes_of(self.pool)) or os.cpu_count() or 1
        if self.num_workers is not None and self.num_workers < 1:
            raise ValueError(f"num_workers must be at least 1, got {self.num_workers}.")
        return self.num_workers or os.cpu_count() or 1


def results(
    fn: _worker.Function, tasks: Iterable[tuple[Any, Any]], options: Options, changed: Changed
) -> Generator[Any, None, None]:
    """Yield the result of each ``(chunk, out)``. Only a few are in flight, which bounds memory.

    ``changed`` gets the number of a task, and the objects that ``fn`` has changed in its chunk.
    """
    window = _CHUNKS_AHEAD_PER_WORKER * options.size()
    with (
        ExitStack() as afterwards,
        _pool_for(fn, options) as (pool, cancelled),
        ExitStack() as first,
    ):
        flight = _Flight(pool, None if options.pool is None else fn, not options.shuffle, changed)
        # A chunk whose result is never taken may have written to its rows all the same.
        afterwards.callback(flight.take_in)
        if cancelled is not None:
            first.callback(flight.cancel, cancelled)
        for task in tasks:
            flight.submit(task)
            if flight.count >= window:
                yield flight.take()
        while flight.count:
            yield flight.take()


@contextmanager
def _pool_for(fn: _worker.Function, options: Options) -> Iterator[tuple[Pool, Any]]:
    """Yield a pool and, if it is made here, the flag that tells its workers to skip chunks."""
    if options.pool is not None:
        yield options.pool, None
        return
    context = multiprocessing.get_context(options.mp_start_method)
    device = "cpu" if options.generator is None else options.generator.device
    seed = int(torch.randint(2**62, (), generator=options.generator, device=device))
    cancelled = context.RawValue("b", 0)
    arguments = (fn, seed, context.Value("q", 0), options.worker_threads, cancelled)
    with ExitStack() as afterwards:
        if context.get_start_method() == "fork":
            # Until a worker has dropped the parent's handler, the signal that ends it has to wait.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            afterwards.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        pool = context.Pool(options.size(), _worker.start, arguments, options.max_tasks_per_child)
    try:
        yield pool, cancelled
    finally:
        pool.terminate()
        pool.join()


def _processes_of(pool: Pool) -> list[BaseProcess]:
    # A pool has no public list of its workers, and silently replaces those that die.
    return list(getattr(pool, "_pool", ()))


class _Flight:
    """The chunks that were sent and whose results were not taken yet."""

    def __init__(
        self, pool: Pool, fn: _worker.Function | None, in_order: bool, changed: Changed
    ) -> None:
        self._pool, self._fn, self._in_order, self._changed = pool, fn, in_order, changed
        self._arrivals: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._arrived: dict[int, bytes | BaseException] = {}
        self._workers = set(_processes_of(pool))
        self._sent = self._taken = 0
        self._running: list[AsyncResult[Any]] = []

    @property
    def count(self) -> int:
        return self._sent - self._taken

    def submit(self, task: tuple[Any, Any]) -> None:
        number = self._sent

        def arrive(outcome: tuple[Any, bytes] | BaseException) -> None:
            self._arrivals.put((number, outcome))

        result = self._pool.apply_async(_worker.run, (self._fn, *task), {}, arrive, arrive)
        self._running = [*(other for other in self._running if not other.ready()), result]
        self._sent += 1

    def cancel(self, cancelled: Any) -> None:
        """Let the workers fall idle. Ending a pool while one sends a result can hang for good."""
        cancelled.value = 1
        deadline = time.monotonic() + _GRACE_SECONDS
        for result in self._running:
            result.wait(max(deadline - time.monotonic(), 0))

    def take(self) -> Any:
        while not (self._taken in self._arrived if self._in_order else self._arrived):
            self._check_workers()
            self.take_in(_POLL_SECONDS)
        outcome = self._arrived.pop(self._taken if self._in_order else next(iter(self._arrived)))
        self._taken += 1
        if isinstance(outcome, BaseException):
            raise outcome
        return pickle.loads(outcome)

    def take_in(self, seconds: float = 0) -> None:
        """Note all that has arrived, after waiting that long for the first."""
        with suppress(queue.Empty):
            while True:
                number, outcome = self._arrivals.get(timeout=seconds)
                if not isinstance(outcome, BaseException):
                    outcome, changes = outcome
                    if changes:
                        self._changed(number, pickle.loads(changes))
                self._arrived[number], seconds = outcome, 0

    def _check_workers(self) -> None:
        workers = self._workers.union(_processes_of(self._pool))
        for worker in workers:
            if worker.exitcode:
                raise RuntimeError(
                    f"Worker process {worker.pid} died with exit code {worker.exitcode}, so its "
                    "chunk has no result. It may have run out of memory, or failed to import fn."
                )
        self._workers = {worker for worker in workers if worker.exitcode != 0}
