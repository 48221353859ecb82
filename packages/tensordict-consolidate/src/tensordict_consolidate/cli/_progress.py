"""A progress bar for a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

_WIDTH = 30


def human_size(nbytes: float) -> str:
    """Return a size such as ``1.5 MiB``."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes further bytes done. It draws only on a terminal."""
    stream, done, shown = sys.stderr, 0, -1
    visible = stream.isatty()

    def advance(nbytes: int) -> None:
        nonlocal done, shown
        done += nbytes
        percent = min(100 * done // total, 100) if total else 100
        if visible and percent != shown:
            shown = percent
            bar = "#" * (percent * _WIDTH // 100)
            stream.write(f"\r{label} [{bar:<{_WIDTH}}] {percent:3}% of {human_size(total)}")
            stream.flush()

    advance(0)
    try:
        yield advance
    finally:
        if visible:
            stream.write("\r\x1b[K")
