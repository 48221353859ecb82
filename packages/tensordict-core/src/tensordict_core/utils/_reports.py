"""Reports that a user asks for, and the logger that shows them."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ContextDecorator
from pathlib import Path
from typing import ClassVar, Self

logger = logging.getLogger("tensordict")
# Only the reports below write here, and a user who asks for one expects to see it.
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler())
logger.propagate = False


def print_directory_tree(
    path: str | os.PathLike[str], indent: str = "", display_metadata: bool = True
) -> str:
    """Log the names of everything under a directory, one a line, and return the text.

    Args:
        path: The directory. Links are listed, and not followed.
        indent: Starts each line of the tree.
        display_metadata: Begin with the total size of the files.

    Raises:
        FileNotFoundError: If there is nothing at ``path``.
    """
    found = list(_descend(Path(path).resolve(strict=True), indent))
    lines = [line for line, _ in found]
    if display_metadata:
        lines.insert(0, f"Directory size: {sum(size for _, size in found):,} bytes")
    text = "\n".join(lines)
    logger.info(text)
    return text


def _descend(path: Path, indent: str) -> Iterator[tuple[str, int]]:
    if path.is_symlink() or not path.is_dir():
        yield indent + path.name, path.lstat().st_size
        return
    yield f"{indent}{path.name}/", 0
    for child in sorted(path.iterdir()):
        yield from _descend(child, indent + "    ")


class timeit(ContextDecorator):
    """Adds the wall time of a block, or of each call of a decorated function, to a named total.

    Args:
        name: Which total.

    Examples:
        >>> from tensordict.utils import timeit
        >>> with timeit("load"):
        ...     rows = list(range(1000))
        >>> timeit.print()  # Logs a line such as "load took 0.0140 msec (1 runs, 0.0000 sec)".
        >>> timeit.erase()
    """

    # By name: the number of runs, and their seconds.
    _totals: ClassVar[dict[str, tuple[int, float]]] = {}

    def __init__(self, name: str) -> None:
        self.name = name
        self._starts: list[float] = []

    def __enter__(self) -> Self:
        self._starts.append(time.perf_counter())
        return self

    def __exit__(self, *exception: object) -> None:
        runs, seconds = self._totals.get(self.name, (0, 0.0))
        self._totals[self.name] = (runs + 1, seconds + time.perf_counter() - self._starts.pop())

    @classmethod
    def print(cls, prefix: str | None = None) -> None:
        """Log the mean and the total for each name, after ``prefix`` if there is one."""
        for name, (runs, seconds) in sorted(cls._totals.items()):
            line = f"{name} took {1000 * seconds / runs:.4f} msec ({runs} runs, {seconds:.4f} sec)"
            logger.info(line if prefix is None else f"{prefix} {line}")

    @classmethod
    def erase(cls) -> None:
        """Forget all totals."""
        cls._totals.clear()
