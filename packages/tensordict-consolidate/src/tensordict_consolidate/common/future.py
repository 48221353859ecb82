"""The result of a write that goes on in the background."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent import futures as concurrent
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class TensorDictFuture(Generic[T]):
    """A tensordict that threads are still writing, as ``return_early=True`` gives it.

    Leave the source's tensors unchanged until :meth:`result` has returned.

    Args:
        futures: The work to wait for.
        resulting_td: What :meth:`result` returns. With ``None``, that is the result of the last
            of ``futures``.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> future = TensorDict(a=torch.ones(2)).consolidate(num_threads=2, return_early=True)
        >>> future.result()["a"]
        tensor([1., 1.])
    """

    def __init__(self, futures: Sequence[concurrent.Future[Any]], resulting_td: T | None) -> None:
        self._futures = list(futures)
        self._result = resulting_td

    def done(self) -> bool:
        """Tell whether :meth:`result` would return or raise without waiting."""
        return all(future.done() for future in self._futures)

    def _wait(self) -> None:
        concurrent.wait(self._futures)

    def result(self) -> T:
        """Wait for all the work, and return the tensordict.

        Raises:
            Exception: Whatever the first part of the work to fail raised.
        """
        self._wait()
        results: list[T] = [future.result() for future in self._futures]
        return results[-1] if self._result is None else self._result


def in_background(job: Callable[[], T]) -> TensorDictFuture[T]:
    """Start ``job`` on a thread of its own. The interpreter waits for it before it exits."""
    pool = concurrent.ThreadPoolExecutor(1)
    future = pool.submit(job)
    pool.shutdown(wait=False)
    return TensorDictFuture([future], None)


def run_jobs(jobs: Sequence[Callable[[], object]], num_threads: int) -> None:
    """Run every job, on ``num_threads`` threads if that is above 1, and raise the first error."""
    if num_threads <= 1 or len(jobs) <= 1:
        for job in jobs:
            job()
        return
    with concurrent.ThreadPoolExecutor(num_threads) as pool:
        started = [pool.submit(job) for job in jobs]
    for future in started:
        future.result()


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> None:
    """Let the accelerators of some tensors finish: other threads do not wait for our streams."""
    for device in {tensor.device for tensor in tensors}:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
