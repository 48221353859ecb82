"""Feeds a process pool a few chunks at a time, and notices when a worker dies."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import queue
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import Pool
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from tensordict_consolidate.workers import _worker

_POLL_SECONDS = 0.2
_CHUNKS_AHEAD_PER_WORKER = 4


@dataclass(frozen=True)
class PoolOptions:
    """The caller's pool, or how to make one."""

    pool: Pool | None
    num_workers: int | None
    generator: torch.Generator | None
    max_tasks_per_child: int | None
    worker_threads: int
    mp_start_method: str | None

    def size(self) -> int:
        """Return the number of workers."""
        if self.pool is not None:
            return len(_processes_of(self.pool)) or os.cpu_count() or 1
        if self.num_workers is not None and self.num_workers < 1:
            raise ValueError(f"num_workers must be at least 1, got {self.num_workers}.")
        return self.num_workers or os.cpu_count() or 1


def results(
    fn: _worker.Function, tasks: Iterable[tuple[Any, Any]], options: PoolOptions, in_order: bool
) -> Iterator[Any]:
    """Yield the result of each ``(chunk, out)``. Only a few are in flight, which bounds memory."""
    window = _CHUNKS_AHEAD_PER_WORKER * options.size()
    with _pool_for(fn, options) as pool:
        flight = _Flight(pool, None if options.pool is None else fn, in_order)
        for task in tasks:
            flight.submit(task)
            if flight.count >= window:
                yield flight.take()
        while flight.count:
            yield flight.take()


@contextmanager
def _pool_for(fn: _worker.Function, options: PoolOptions) -> Iterator[Pool]:
    if options.pool is not None:
        yield options.pool
        return
    context = multiprocessing.get_context(options.mp_start_method)
    device = "cpu" if options.generator is None else options.generator.device
    seed = int(torch.randint(2**62, (), generator=options.generator, device=device))
    arguments = (fn, seed, context.Value("q", 0), options.worker_threads)
    pool = context.Pool(options.size(), _worker.start, arguments, options.max_tasks_per_child)
    try:
        yield pool
    finally:
        pool.terminate()
        pool.join()


def _processes_of(pool: Pool) -> list[BaseProcess]:
    # A pool has no public list of its workers, and silently replaces those that die.
    return list(getattr(pool, "_pool", ()))


class _Flight:
    """The chunks that were sent and whose results were not taken yet."""

    def __init__(self, pool: Pool, fn: _worker.Function | None, in_order: bool) -> None:
        self._pool, self._fn, self._in_order = pool, fn, in_order
        self._arrivals: queue.SimpleQueue[tuple[int, bytes | BaseException]] = queue.SimpleQueue()
        self._arrived: dict[int, bytes | BaseException] = {}
        self._workers = set(_processes_of(pool))
        self._sent = self._taken = 0

    @property
    def count(self) -> int:
        return self._sent - self._taken

    def submit(self, task: tuple[Any, Any]) -> None:
        number = self._sent

        def arrive(outcome: bytes | BaseException) -> None:
            self._arrivals.put((number, outcome))

        self._pool.apply_async(_worker.run, (self._fn, *task), {}, arrive, arrive)
        self._sent += 1

    def take(self) -> Any:
        while not (self._taken in self._arrived if self._in_order else self._arrived):
            self._check_workers()
            try:
                number, outcome = self._arrivals.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            self._arrived[number] = outcome
        outcome = self._arrived.pop(self._taken if self._in_order else next(iter(self._arrived)))
        self._taken += 1
        if isinstance(outcome, BaseException):
            raise outcome
        return pickle.loads(outcome)

    def _check_workers(self) -> None:
        workers = self._workers.union(_processes_of(self._pool))
        for worker in workers:
            if worker.exitcode:
                raise RuntimeError(
                    f"Worker process {worker.pid} died with exit code {worker.exitcode}, so its "
                    "chunk has no result. It may have run out of memory, or failed to import fn."
                )
        self._workers = {worker for worker in workers if worker.exitcode != 0}
