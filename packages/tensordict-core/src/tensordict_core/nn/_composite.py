"""Independent distributions under one roof, whose samples are tensordicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch import Size
from torch.distributions import Distribution, constraints

from tensordict_core import TensorCollection, TensorDict
from tensordict_core._arguments import as_size
from tensordict_core.nn._keys import as_argument, with_suffix
from tensordict_core.nn._modes import composite_lp_aggregate
from tensordict_core.nn._sampling import deterministic_value, drawn_and_scored, summed
from tensordict_keys import NestedKey, unravel_key

SUMMED_LOG_PROB = "sample_log_prob"


class CompositeDistribution(Distribution, Mapping[NestedKey, Any]):
    """Several distributions that are sampled and scored together, one entry for each.

    It is also a read-only mapping from the key of each sample to its distribution.

    Args:
        params: For each name, a tensordict of that distribution's keyword arguments. Its batch
            size is the batch shape.
        distribution_map: For each name, the class of the distribution, or a function that
            builds it.
        name_map: For some names, another key to keep the sample under.
        extra_kwargs: For some names, arguments that are not in ``params``.
        log_prob_key: Where a summed log-probability goes. By default ``"sample_log_prob"``.
        entropy_key: Where a summed entropy goes. By default ``"entropy"``.

    Raises:
        KeyError: If ``params`` lacks one of the names.

    Examples:
        >>> import torch
        >>> from torch.distributions import Bernoulli, Normal
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import CompositeDistribution
        >>> params = TensorDict(
        ...     steer={"loc": torch.zeros(5), "scale": torch.ones(5)},
        ...     brake={"logits": torch.zeros(5)},
        ...     batch_size=[5],
        ... )
        >>> controls = CompositeDistribution(params, {"steer": Normal, "brake": Bernoulli})
        >>> sorted(controls.log_prob(controls.sample()).keys())
        ['brake_log_prob', 'steer_log_prob']
    """

    log_prob_key: NestedKey = SUMMED_LOG_PROB
    entropy_key: NestedKey = "entropy"

    def __init__(
        self,
        params: TensorCollection,
        distribution_map: Mapping[Any, Callable[..., Any]],
        *,
        name_map: Mapping[Any, NestedKey] | None = None,
        extra_kwargs: Mapping[Any, Mapping[str, Any]] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> None:
        extras, components = _by_key(extra_kwargs), {}
        for name, build in _by_key(distribution_map).items():
            entry = params.get(name, None)
            if entry is None:
                raise KeyError(
                    f"params has no entry for the distribution {name!r}, only the keys "
                    f"{list(params.keys(True, True))}."
                )
            arguments = {key: as_argument(value) for key, value in entry.items()}
            components[name] = build(**arguments, **extras.get(name, {}))
        self._hold(params.batch_size, components, name_map, log_prob_key, entropy_key)

    @classmethod
    def from_distributions(
        cls,
        params: TensorCollection,
        distributions: Mapping[Any, Any],
        *,
        name_map: Mapping[Any, NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> Self:
        """Join distributions that are already built.

        Args:
            params: Only its batch size is used, as the batch shape.
            distributions: The distribution for each name.
            name_map: As in the constructor.
            log_prob_key: As in the constructor.
            entropy_key: As in the constructor.
        """
        joined = cls.__new__(cls)
        joined._hold(params.batch_size, _by_key(distributions), name_map, log_prob_key, entropy_key)
        return joined

    def _hold(
        self,
        batch_shape: Size,
        components: dict[NestedKey, Any],
        name_map: Mapping[Any, NestedKey] | None,
        log_prob_key: NestedKey | None,
        entropy_key: NestedKey | None,
    ) -> None:
        self.dists = dict(zip(sample_keys(components, name_map), components.values(), strict=True))
        self.log_prob_key = log_prob_key or self.log_prob_key
        self.entropy_key = entropy_key or self.entropy_key
        super().__init__(batch_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """Empty: each component checks its own arguments."""
        return {}

    def _each(self, read: Callable[[Any], Any], shape: Sequence[int] = ()) -> TensorDict:
        values = {key: read(dist) for key, dist in self.dists.items()}
        return TensorDict(values, (*shape, *self.batch_shape))

    def sample(self, shape: Sequence[int] | None = None) -> Any:
        """Draw from each component, into a tensordict of batch size ``shape + batch_shape``."""
        return self._each(lambda dist: dist.sample(as_size(shape)), as_size(shape))

    def rsample(self, shape: Sequence[int] | None = None) -> Any:
        """Act as ``sample(shape)``, with gradients. Every component needs an ``rsample``."""
        return self._each(lambda dist: dist.rsample(as_size(shape)), as_size(shape))

    @property
    def mode(self) -> Any:
        """The mode of each component, as a tensordict."""
        return self._each(lambda dist: dist.mode)

    @property
    def mean(self) -> Any:
        """The mean of each component, as a tensordict."""
        return self._each(lambda dist: dist.mean)

    @property
    def deterministic_sample(self) -> Any:
        """What ``InteractionType.DETERMINISTIC`` takes from each component, as a tensordict."""
        return self._each(deterministic_value)

    def sample_and_log_prob(self, shape: Sequence[int] | None = None) -> tuple[Any, Any]:
        """Return what ``sample(shape)`` gives, and what :meth:`log_prob` says of that draw."""
        return self._drawn_and_scored(as_size(shape), reparameterize=False)

    def rsample_and_log_prob(self, shape: Sequence[int] | None = None) -> tuple[Any, Any]:
        """Return what ``rsample(shape)`` gives, and what :meth:`log_prob` says of that draw."""
        return self._drawn_and_scored(as_size(shape), reparameterize=True)

    def _drawn_and_scored(self, shape: Size, reparameterize: bool) -> tuple[Any, Any]:
        samples, scores = {}, {}
        for key, dist in self.dists.items():
            samples[key], scores[key] = drawn_and_scored(dist, shape, reparameterize)
        sample = TensorDict(samples, (*shape, *self.batch_shape))
        if composite_lp_aggregate():
            return sample, summed(list(scores.values()), sample.ndim)
        return sample, _table(scores, "_log_prob", sample.batch_size, None)

    def _scores(self, sample: TensorCollection) -> dict[NestedKey, Any]:
        return {key: dist.log_prob(sample[key]) for key, dist in self.dists.items()}

    def log_prob(self, sample: Any) -> Any:
        """Score a tensordict that has a value for each component.

        Returns:
            A tensordict with a ``<key>_log_prob`` entry for each. Under
            :class:`set_composite_lp_aggregate`, their sum, shaped as the batch of ``sample``.

        Raises:
            KeyError: If a value is missing.
        """
        if composite_lp_aggregate():
            return summed(list(self._scores(sample).values()), sample.ndim)
        return self.log_prob_composite(sample)

    def log_prob_composite(
        self, sample: TensorCollection, *, include_sum: bool | None = None
    ) -> Any:
        """Return a tensordict with a ``<key>_log_prob`` entry for each component.

        Args:
            sample: The values. Under :class:`set_composite_lp_aggregate` it gets the entries
                itself, and is returned.
            include_sum: Add their sum, at ``log_prob_key``. By default, only in that mode.
        """
        total_key = _total_key(self.log_prob_key, include_sum)
        table = _table(self._scores(sample), "_log_prob", sample.batch_size, total_key)
        return sample.update(table) if composite_lp_aggregate() else table

    def _entropies(self, samples_mc: int) -> dict[NestedKey, Any]:
        return {key: _entropy(dist, samples_mc) for key, dist in self.dists.items()}

    def entropy(self, samples_mc: int = 1, *, include_sum: bool | None = None) -> Any:
        """Return what :meth:`entropy_composite` gives for ``samples_mc`` and ``include_sum``.

        Under :class:`set_composite_lp_aggregate`, return the sum alone, as a tensor.
        """
        if composite_lp_aggregate():
            return summed(list(self._entropies(samples_mc).values()), len(self.batch_shape))
        return self.entropy_composite(samples_mc, include_sum=include_sum)

    def entropy_composite(self, samples_mc: int = 1, *, include_sum: bool | None = None) -> Any:
        """Return a tensordict with a ``<key>_entropy`` entry for each component.

        Args:
            samples_mc: How many draws estimate an entropy that has no formula.
            include_sum: Add their sum, at ``entropy_key``. By default, only under
                :class:`set_composite_lp_aggregate`.
        """
        total_key = _total_key(self.entropy_key, include_sum)
        return _table(self._entropies(samples_mc), "_entropy", self.batch_shape, total_key)

    def cdf(self, sample: Any) -> Any:
        """Add each component's cumulative probability to ``sample``, at ``<key>_cdf``."""
        for key, dist in self.dists.items():
            sample.set(with_suffix(key, "_cdf"), dist.cdf(sample[key]))
        return sample

    def icdf(self, sample: Any) -> Any:
        """Add each component's quantile to ``sample``, at ``<key>_icdf``.

        The probability is read at ``<key>_cdf``, or else computed from the value at ``key``.

        Raises:
            KeyError: If ``sample`` has neither.
        """
        for key, dist in self.dists.items():
            probability = sample.get(with_suffix(key, "_cdf"), None)
            if probability is None:
                probability = dist.cdf(sample[key])
            sample.set(with_suffix(key, "_icdf"), dist.icdf(probability))
        return sample

    def __getitem__(self, key: NestedKey) -> Any:
        return self.dists[unravel_key(key)]

    def __iter__(self) -> Iterator[NestedKey]:
        return iter(self.dists)

    def __len__(self) -> int:
        return len(self.dists)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dists})"


def sample_keys(names: Mapping[Any, Any], name_map: Mapping[Any, Any] | None) -> list[NestedKey]:
    """Return the key of each component's sample."""
    renamed = _by_key(name_map)
    return [unravel_key(renamed.get(name, name)) for name in _by_key(names)]


def _by_key(mapping: Mapping[Any, Any] | None) -> dict[NestedKey, Any]:
    return {} if mapping is None else {unravel_key(key): value for key, value in mapping.items()}


def _total_key(key: NestedKey, include_sum: bool | None) -> NestedKey | None:
    return key if (composite_lp_aggregate() if include_sum is None else include_sum) else None


def _table(
    terms: dict[NestedKey, Any], suffix: str, batch_size: Size, total_key: NestedKey | None
) -> TensorDict:
    entries = {with_suffix(key, suffix): term for key, term in terms.items()}
    if total_key is not None:
        entries[total_key] = summed(list(terms.values()), len(batch_size))
    return TensorDict(entries, batch_size)


def _entropy(dist: Any, samples_mc: int) -> Any:
    try:
        return dist.entropy()
    except NotImplementedError:
        return -drawn_and_scored(dist, Size([samples_mc]), dist.has_rsample)[1].mean(0)
