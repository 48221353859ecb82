"""Lets a module return at once when its outputs are already in the tensordict."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from tensordict_core import TensorCollection
from tensordict_core.nn._keys import shortest_keys
from tensordict_core.nn._switch import F, Mode, ModeBlock
from tensordict_keys import NestedKey

Skipping: TypeAlias = bool | list[NestedKey]

skipping: Mode[Skipping] = Mode(False)


def skip_existing() -> Skipping:
    """Return what :class:`set_skip_existing` has set: a flag or a list of keys."""
    return skipping.get()


class set_skip_existing(ModeBlock[Skipping]):
    """Skips the modules whose outputs all exist, as a block or a decorator of ``forward``.

    A module that overwrites one of its own inputs is never skipped.

    Args:
        mode: ``True`` or ``False`` for all modules. With a list of keys, only a module that
            writes nothing else may be skipped. ``None`` makes a decorated method obey the block
            that it is called in.
        in_key_attr: Where a decorated method's module keeps its input keys.
        out_key_attr: Where it keeps its output keys.
        thread_local: Change it for this thread alone. Blocks nested in this one then do so too.

    Raises:
        RuntimeError: If a block is entered with ``mode=None``.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule, set_skip_existing
        >>> square = TensorDictModule(lambda side: side * side, "side", "area")
        >>> with set_skip_existing():
        ...     square(TensorDict(side=3, area=-1))["area"]
        tensor(-1)
    """

    def __init__(
        self,
        mode: bool | Sequence[NestedKey] | None = True,
        in_key_attr: str = "in_keys",
        out_key_attr: str = "out_keys",
        *,
        thread_local: bool = False,
    ) -> None:
        keys = shortest_keys(mode) if isinstance(mode, (list, tuple)) else None
        super().__init__(skipping, bool(mode) if keys is None else keys, thread_local)
        self.in_key_attr = in_key_attr
        self.out_key_attr = out_key_attr
        self._obeys_caller = mode is None

    def __enter__(self) -> None:
        if self._obeys_caller:
            raise RuntimeError("set_skip_existing(None) is a decorator only: a block needs a mode.")
        super().__enter__()

    def __call__(self, func: F) -> F:
        """Return the method ``func(module, tensordict, ...)`` with the check in front of it."""

        @functools.wraps(func)
        def forward(module: Any, tensordict: TensorCollection, *args: Any, **kwargs: Any) -> Any:
            if is_skipped(module, tensordict, self.in_key_attr, self.out_key_attr):
                return tensordict
            return func(module, tensordict, *args, **kwargs)

        return cast(F, forward if self._obeys_caller else super().__call__(forward))


def is_skipped(
    module: Any,
    tensordict: TensorCollection,
    in_key_attr: str = "in_keys",
    out_key_attr: str = "out_keys",
) -> bool:
    """Tell whether the current mode lets ``module`` return ``tensordict`` as it is."""
    mode = skipping.get()
    if not mode:
        return False
    in_keys, present = getattr(module, in_key_attr), tensordict._unwrapped().keys(True)
    return all(
        key in present and key not in in_keys and (isinstance(mode, bool) or key in mode)
        for key in getattr(module, out_key_attr)
    )
