"""Operations that are under way. They have the ``wait`` and ``is_completed`` of torch's work."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

_EXIT_WAIT_SECONDS = 5.0
_lent: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def lend(buffer: Tensor) -> Tensor:
    """Return what to give a collective in place of ``buffer``: an alias that only it holds."""
    if not buffer.is_cpu or buffer.layout is not torch.strided:
        return buffer
    alias = buffer.detach()
    _lent[id(alias)] = alias
    return alias


@atexit.register
def _wait_for_lent_buffers() -> None:
    """Gloo's thread lets go of a tensor after it reports the result, and needs the GIL for that.

    If Python is shutting down by then, the process aborts. ``destroy_process_group`` joins the
    thread only if nothing else holds the group, and modules of torch do.
    """
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while _lent and time.monotonic() < deadline:
        time.sleep(0.02)


def wait_for(works: Iterable[Any]) -> None:
    for work in works:
        work.wait()


def wait_one_behind(works: Iterator[Any]) -> None:
    """Start each work before waiting for the one before it, so that the link is never idle."""
    under_way: list[Any] = []
    for work in works:
        wait_for(under_way)
        under_way = [work]
    wait_for(under_way)


class Background:
    """Runs the steps of a transfer in a thread, so that they go on while the caller does not wait.

    Args:
        job: The steps.
        accelerator: The device that they may use. They get a stream of their own on it.
        after: A transfer that has to end first.
    """

    def __init__(
        self,
        job: Callable[[], object],
        accelerator: torch.device | None,
        after: Background | None = None,
    ) -> None:
        self._error: BaseException | None = None
        stream = None
        if accelerator is not None:
            stream = torch.Stream(accelerator)
            stream.wait_stream(torch.accelerator.current_stream(accelerator))
        inference = torch.is_inference_mode_enabled()

        def run() -> None:
            try:
                if after is not None:
                    after.join()
                if stream is not None:
                    torch.accelerator.set_stream(stream)
                with torch.inference_mode(inference), torch.no_grad():
                    job()
                if stream is not None:
                    stream.synchronize()
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Wait for the end, whatever it is."""
        self._thread.join()

    def is_completed(self) -> bool:
        """Tell whether the transfer has ended. If it failed, raise its error."""
        if self._thread.is_alive():
            return False
        if self._error is not None:
            raise self._error
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the transfer, and raise its error. After a timeout it is still under way."""
        self._thread.join(timeout.total_seconds() if timeout else None)
        if not self.is_completed():
            raise TimeoutError(f"The transfer did not end within {timeout}.")
        return True


class Followed:
    """A collective, and what is left to do once it has ended."""

    def __init__(self, work: Any, finish: Callable[[], object]) -> None:
        self._work = work
        self._finish: Callable[[], object] | None = finish
        self._inference = torch.is_inference_mode_enabled()

    def is_completed(self) -> bool:
        """Tell whether the results are in place. They are put there if they have arrived."""
        return self._finish is None or (bool(self._work.is_completed()) and self.wait())

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the collective, and put its results in place."""
        if self._finish is not None:
            self._work.wait(*[timeout] if timeout else [])
            finish, self._finish, self._work = self._finish, None, None
            with torch.inference_mode(self._inference), torch.no_grad():
                finish()
        return True
