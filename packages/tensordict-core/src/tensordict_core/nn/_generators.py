"""Lets a module draw from a generator of its own, or from a seed that travels with the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Generator, Tensor

from tensordict_core import TensorCollection
from tensordict_core.nn._keys import as_argument
from tensordict_keys import NestedKey, is_key, unravel_key

Reseed: TypeAlias = Callable[[Generator], None]

_SEED_LIMIT = 2**62


def as_generator(generator: Any) -> Generator | NestedKey | None:
    """Return a module's ``generator`` argument with a seed turned into a generator.

    Raises:
        TypeError: If it is not a generator, a seed, a key or ``None``.
    """
    if generator is None or isinstance(generator, Generator):
        return generator
    if isinstance(generator, int):
        return Generator().manual_seed(generator)
    if is_key(generator):
        return unravel_key(generator)
    raise TypeError(f"generator must be a torch.Generator, a seed or a key, got {generator!r}.")


def resolve_generator(
    source: Generator | NestedKey | None,
    tensordict: TensorCollection,
    parameter_keys: list[NestedKey],
) -> tuple[Generator | None, Reseed | None]:
    """Return the generator for one call, and what stores the next seed if ``source`` names one.

    Raises:
        ValueError: If that entry is neither a generator nor one integer.
    """
    if source is None or isinstance(source, Generator):
        return source, None
    seed = as_argument(tensordict.get(source, None))
    if seed is None or isinstance(seed, Generator):
        return seed, None
    if not isinstance(seed, int) and not (isinstance(seed, Tensor) and seed.numel() == 1):
        raise ValueError(f"The entry {source!r} must hold a generator or a scalar seed: {seed!r}")

    def reseed(used: Generator) -> None:
        drawn = torch.randint(_SEED_LIMIT, (), generator=used, device=used.device)
        if isinstance(seed, Tensor):
            tensordict.set(source, drawn.to(seed.device).view(seed.shape))
        else:
            tensordict.set_non_tensor(source, int(drawn))

    parameters = tensordict.select(*parameter_keys, strict=False)._leaves()
    return Generator(parameters[0].device if parameters else "cpu").manual_seed(int(seed)), reseed


def use_generator(generator: Generator | None) -> AbstractContextManager[None]:
    """Return a block whose random numbers come from ``generator``, unless that is ``None``."""
    return nullcontext() if generator is None else _borrowed_state(generator)


@contextmanager
def _borrowed_state(generator: Generator) -> Iterator[None]:
    # Distributions take no generator, so the device's own is lent this one's state.
    device = generator.device
    source: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    saved = source.get_rng_state(*where)
    source.set_rng_state(generator.get_state(), *where)
    try:
        yield
    finally:
        generator.set_state(source.get_rng_state(*where))
        source.set_rng_state(saved, *where)
