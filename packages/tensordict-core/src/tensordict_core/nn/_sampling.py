"""Gets a value out of any distribution, by the rule of an interaction type."""

from __future__ import annotations

from typing import Any

from torch import Size
from torch.distributions import Independent, constraints

from tensordict_core import TensorCollection
from tensordict_core.nn._modes import InteractionType

# How many samples estimate a mean that has no formula, unless a module says otherwise.
ESTIMATE_SIZE = 1000


def value_of(dist: Any, kind: InteractionType, shape: Size, estimate_size: int) -> Any:
    """Return values with the leading dimensions ``shape``: new draws, or one statistic repeated.

    Raises:
        NotImplementedError: If the distribution lacks that statistic.
    """
    if kind is InteractionType.RANDOM:
        return _drawn(dist, shape)
    if kind is InteractionType.DETERMINISTIC:
        value = deterministic_value(dist, estimate_size)
    elif kind is InteractionType.MEAN:
        value = _mean(dist, estimate_size)
    elif (value := _statistic(dist, kind.value)) is None:
        raise NotImplementedError(f"{type(dist).__name__}.{kind.value} is not implemented.")
    if not shape:
        return value
    if isinstance(value, tuple):
        return tuple([part.expand((*shape, *part.shape)) for part in value])
    return value.expand((*shape, *value.shape))


def deterministic_value(dist: Any, estimate_size: int = ESTIMATE_SIZE) -> Any:
    """Return the value that stands for a distribution when nothing may be left to chance."""
    if (value := _statistic(dist, "deterministic_sample")) is not None:
        return value
    if type(dist) is Independent:
        return deterministic_value(dist.base_dist, estimate_size)
    if _prefers_mode(dist) and (value := _statistic(dist, "mode")) is not None:
        return value
    return _mean(dist, estimate_size)


def _prefers_mode(dist: Any) -> bool:
    if type(dist).__module__.startswith("torch.distributions."):
        return bool(dist.has_enumerate_support)
    # Of an unknown distribution, only the mode is sure to lie in a restricted support.
    return _statistic(dist, "support") is not constraints.real


def _statistic(dist: Any, name: str) -> Any | None:
    try:
        return getattr(dist, name, None)
    except NotImplementedError:
        return None


def _drawn(dist: Any, shape: Size) -> Any:
    return dist.rsample(shape) if dist.has_rsample else dist.sample(shape)


def _mean(dist: Any, estimate_size: int) -> Any:
    if (mean := _statistic(dist, "mean")) is not None:
        return mean
    samples = _drawn(dist, Size([estimate_size]))
    # The product makes floats of integer samples, and leaves floats as they are.
    return (samples * 1.0).mean(0)


def log_prob_of(dist: Any, sample: Any) -> Any:
    """Score a sample, which may be a tuple with one tensor per argument of ``log_prob``."""
    return dist.log_prob(*sample) if isinstance(sample, (tuple, list)) else dist.log_prob(sample)


def drawn_and_scored(dist: Any, shape: Size, reparameterize: bool) -> tuple[Any, Any]:
    """Return a draw and its log-probability, in one step if the distribution offers that."""
    name = "rsample" if reparameterize else "sample"
    if (both := getattr(dist, f"{name}_and_log_prob", None)) is not None:
        sample, log_prob = both(shape)
        return sample, log_prob
    sample = getattr(dist, name)(shape)
    return sample, log_prob_of(dist, sample)


def summed(terms: list[Any], ndim: int) -> Any:
    """Add up tensors, or those of tensordicts, over all but their first ``ndim`` dimensions."""
    total: Any = 0.0
    for term in terms:
        for part in term._leaves() if isinstance(term, TensorCollection) else [term]:
            total = total + (part.flatten(ndim).sum(-1) if part.ndim > ndim else part)
    return total
