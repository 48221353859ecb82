"""A module that builds a distribution from some entries, and writes a value of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from tensordict_core import TensorCollection
from tensordict_core._arguments import as_size
from tensordict_core.nn._base import TensorDictModuleBase
from tensordict_core.nn._composite import SUMMED_LOG_PROB, CompositeDistribution, sample_keys
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._distributions import Delta
from tensordict_core.nn._failures import explain, require
from tensordict_core.nn._generators import Reseed, as_generator, resolve_generator, use_generator
from tensordict_core.nn._keys import DISCARD, Keys, as_argument, contains_key, key_list, with_suffix
from tensordict_core.nn._modes import (
    InteractionType,
    as_interaction_type,
    composite_lp_aggregate,
    interaction_type,
    set_composite_lp_aggregate,
)
from tensordict_core.nn._sampling import (
    ESTIMATE_SIZE,
    drawn_and_scored,
    log_prob_of,
    summed,
    value_of,
)
from tensordict_core.nn._skipping import is_skipped
from tensordict_keys import NestedKey, key_path


class ProbabilisticTensorDictModule(TensorDictModuleBase):
    """Builds a distribution from entries of a tensordict, and writes a value taken from it.

    Args:
        in_keys: The parameters. The last part of each key names the argument that it fills; a
            dict from argument name to key says so outright.
        out_keys: Where the value goes, with one key for each tensor of a tuple. A
            :class:`CompositeDistribution` names its own, and otherwise the default is ``"_"``.
        default_interaction_type: How the value is taken, outside :class:`set_interaction_type`.
        distribution_class: The class of the distribution, or a function that builds it.
        distribution_kwargs: Its other arguments. Pass a ``TensorDictParams`` for tensors that
            are to move with the module.
        return_log_prob: Write the value's log-probability too, at ``<key>_log_prob``. Under
            :class:`set_composite_lp_aggregate` the key is ``"sample_log_prob"``.
        log_prob_keys: Other keys for the log-probabilities, one for each output key.
        log_prob_key: Another key for the only log-probability, or for the sum.
        cache_dist: Must be ``False``: the distribution is built in every call.
        n_empirical_estimate: How many draws estimate a mean that has no formula.
        num_samples: Take this many values. The result gets these leading dimensions.
        generator: The source of the draws, in place of the global one: a ``torch.Generator``, a
            seed, or the key of an entry that holds either. A seed in an entry is replaced by the
            next one at each call.

    Raises:
        ValueError: If the keys are invalid, or a log-probability would overwrite a value.
        RuntimeError: If the log-probability keys do not suit the aggregation mode.
        TypeError: If ``generator`` is none of the three.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import ProbabilisticTensorDictModule
        >>> coin = ProbabilisticTensorDictModule(
        ...     "probs", "heads", distribution_class=torch.distributions.Bernoulli,
        ...     return_log_prob=True,
        ... )
        >>> toss = coin(TensorDict(probs=0.8))
        >>> toss["heads"], toss["heads_log_prob"].exp()
        (tensor(1.), tensor(0.8000))
    """

    # TorchRL's subclass reads these two, under these spellings.
    _composite_lp_aggreate_at_init: bool
    _CHANGE_IN_C_LP_A = (
        "{} was built while composite_lp_aggregate() was {}, and now it is {}. Its keys depend on "
        "that mode, so set it before building the module."
    )

    def __init__(
        self,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        *,
        default_interaction_type: InteractionType | str = InteractionType.DETERMINISTIC,
        distribution_class: Callable[..., Any] = Delta,
        distribution_kwargs: Any = None,
        return_log_prob: bool = False,
        log_prob_keys: Sequence[NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        cache_dist: bool = False,
        n_empirical_estimate: int = ESTIMATE_SIZE,
        num_samples: Sequence[int] | int | None = None,
        generator: torch.Generator | int | NestedKey | None = None,
    ) -> None:
        super().__init__()
        if cache_dist:
            raise ValueError("cache_dist=True is not supported: no distribution is kept.")
        if isinstance(in_keys, Mapping):
            self.in_keys = key_list(list(in_keys.values()), "in_keys")
            self.dist_keys = list(in_keys)
        else:
            self.in_keys = key_list(in_keys, "in_keys")
            self.dist_keys = [key_path(key)[-1] for key in self.in_keys]
        self.default_interaction_type = as_interaction_type(default_interaction_type)
        self.distribution_class = distribution_class
        self.distribution_kwargs = {} if distribution_kwargs is None else distribution_kwargs
        self.return_log_prob = return_log_prob
        self.n_empirical_estimate = n_empirical_estimate
        self.num_samples = None if num_samples is None else as_size(num_samples)
        self._generator = as_generator(generator)
        self._composite_lp_aggreate_at_init = composite_lp_aggregate()
        self._out_keys = key_list(self._own_keys() if out_keys is None else out_keys, "out_keys")
        self._custom_log_prob_keys = self._checked_log_prob_keys(log_prob_keys, log_prob_key)

    def _own_keys(self) -> list[NestedKey]:
        names = self.distribution_kwargs.get("distribution_map", None)
        if names is None:
            return [DISCARD]
        return sample_keys(names, self.distribution_kwargs.get("name_map", None))

    def _checked_log_prob_keys(
        self, several: Sequence[NestedKey] | None, one: NestedKey | None
    ) -> list[NestedKey] | None:
        if several is None and one is None:
            return None
        aggregates = self._composite_lp_aggreate_at_init
        if several is not None and aggregates:
            raise RuntimeError("With composite_lp_aggregate on, pass log_prob_key, not several.")
        keys = key_list([one] if several is None else list(several), "log_prob_keys")
        if not aggregates and len(keys) != len(self._out_keys):
            raise RuntimeError(
                f"log_prob_keys needs one key for each of {self._out_keys}, got {keys}."
            )
        for key in keys if self.return_log_prob else []:
            if any(contains_key(key, out) or contains_key(out, key) for out in self._out_keys):
                raise ValueError(
                    f"The log-probability key {key!r} would overwrite a sample at {self._out_keys}."
                )
        return keys

    def _score_keys(self) -> list[NestedKey]:
        if self._custom_log_prob_keys is not None:
            return self._custom_log_prob_keys
        if self._composite_lp_aggreate_at_init:
            return [SUMMED_LOG_PROB]
        return [with_suffix(key, "_log_prob") for key in self._out_keys]

    def _check_mode(self) -> None:
        built, now = self._composite_lp_aggreate_at_init, composite_lp_aggregate()
        if built != now:
            raise RuntimeError(self._CHANGE_IN_C_LP_A.format(type(self).__name__, built, now))

    @property
    def out_keys(self) -> list[NestedKey]:
        """The keys of the values, and then those of the log-probabilities if they are written."""
        return [*self._out_keys, *(self._score_keys() if self.return_log_prob else [])]

    @out_keys.setter
    def out_keys(self, keys: Sequence[NestedKey]) -> None:
        raise AttributeError(f"The out_keys of a {type(self).__name__} are fixed when it is built.")

    def select_out_keys(self, *out_keys: NestedKey) -> Self:
        """Refuse, with ``RuntimeError``. Select on a sequence that holds this module."""
        raise RuntimeError(
            f"{type(self).__name__} does not support select_out_keys. Put it in a sequence, and "
            "select there."
        )

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The keys of the log-probabilities. ``RuntimeError`` if the aggregation mode changed."""
        self._check_mode()
        return list(self._score_keys())

    @property
    def log_prob_key(self) -> NestedKey:
        """The one item of :attr:`log_prob_keys`. ``RuntimeError`` if there are several."""
        keys = self.log_prob_keys
        if len(keys) != 1:
            raise RuntimeError(f"There is no single log_prob_key: log_prob_keys is {keys}.")
        return keys[0]

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the distribution's parameters."""
        return list(self.in_keys)

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of the values, without those of the log-probabilities."""
        return list(self._out_keys)

    def get_dist(self, tensordict: TensorCollection) -> Any:
        """Return the distribution that the parameters in ``tensordict`` describe.

        Raises:
            KeyError: If the distribution cannot do without a parameter that is missing.
            TypeError: If it has no argument of a parameter's name.
        """
        arguments = {
            name: as_argument(tensordict.get(key, None))
            for name, key in zip(self.dist_keys, self.in_keys, strict=True)
        }
        try:
            return self.distribution_class(**arguments, **dict(self.distribution_kwargs.items()))
        except Exception as error:
            if isinstance(error, ValueError):
                require(self, self.distribution_class, tensordict, self.in_keys)
            explain(error, self, self.distribution_class, tensordict)
            raise

    def build_dist_from_params(self, tensordict: TensorCollection) -> Any:
        """Act as ``get_dist(tensordict)``."""
        return self.get_dist(tensordict)

    def log_prob(self, tensordict: TensorCollection, *, dist: Any = None) -> Any:
        """Score the value that ``tensordict`` holds at the output keys.

        Args:
            tensordict: Holds the value, and the parameters unless ``dist`` is given.
            dist: The distribution, if it is already built.

        Returns:
            A tensor, or for a :class:`CompositeDistribution` a tensordict at
            :attr:`log_prob_keys`. Under :class:`set_composite_lp_aggregate` those entries are
            written into ``tensordict``, and their sum is returned.

        Raises:
            KeyError: If the value is missing.
        """
        dist = self.get_dist(tensordict) if dist is None else dist
        scores = self._stored_scores(dist, tensordict)
        if not isinstance(scores, TensorCollection):
            return scores
        if not composite_lp_aggregate():
            return self._update_td_lp(scores)
        tensordict.update(scores)
        return summed([scores], scores.ndim)

    def _stored_scores(self, dist: Any, tensordict: TensorCollection) -> Any:
        if isinstance(dist, CompositeDistribution):
            return self._scores(dist, tensordict)
        require(self, self.distribution_class, tensordict, self._out_keys)
        values = tuple([tensordict.get(key) for key in self._out_keys])
        return self._scores(dist, values[0] if len(values) == 1 else values)

    def _scores(self, dist: Any, sample: Any) -> Any:
        with self._by_component(dist):
            return log_prob_of(dist, sample)

    def _by_component(self, dist: Any) -> set_composite_lp_aggregate:
        """Return a block in which a composite distribution keeps its terms apart."""
        if isinstance(dist, CompositeDistribution):
            self._check_mode()
        return set_composite_lp_aggregate(False, thread_local=True)

    def _update_td_lp(self, scores: Any) -> Any:
        """Move the terms of a composite log-probability to this module's keys, in place."""
        if self._custom_log_prob_keys is not None and not self._composite_lp_aggreate_at_init:
            defaults = [with_suffix(key, "_log_prob") for key in self._out_keys]
            terms = [scores.pop(key, None) for key in defaults]
            for key, term in zip(self._custom_log_prob_keys, terms, strict=True):
                if term is not None:
                    scores.set(key, term)
        return scores

    @dispatch(auto_batch_size=False)
    def forward(
        self,
        tensordict: TensorCollection,
        tensordict_out: Any = None,
        _requires_sample: bool = True,
    ) -> Any:
        """Write a value, and its log-probability if that was asked for.

        Args:
            tensordict: Holds the parameters, and by default gets the results.
            tensordict_out: Gets the results instead.
            _requires_sample: With ``False``, the value in ``tensordict`` is kept and scored.

        Returns:
            The tensordict that got the results, expanded if ``num_samples`` is set.

        Raises:
            KeyError: If a parameter is missing.
            NotImplementedError: If the distribution lacks the statistic that is asked for.
        """
        if is_skipped(self, tensordict):
            return tensordict
        dist = self.get_dist(tensordict)
        result = tensordict if tensordict_out is None else tensordict_out
        if not _requires_sample:
            if self.return_log_prob:
                self._write_scores(result, self._stored_scores(dist, tensordict))
            return result
        generator, reseed = self._resolve_generator(tensordict)
        with use_generator(generator):
            sample, scores = self._sample_and_scores(dist)
        if reseed is not None and generator is not None:
            reseed(generator)
        if self.num_samples is not None:
            result = result.expand((*self.num_samples, *result.batch_size))
        self._write_sample(result, sample)
        if scores is not None:
            self._write_scores(result, scores)
        return result

    def _sample_and_scores(self, dist: Any) -> tuple[Any, Any | None]:
        kind = self._interaction_type()
        if self.return_log_prob and kind is InteractionType.RANDOM:
            with self._by_component(dist):
                return drawn_and_scored(dist, as_size(self.num_samples), dist.has_rsample)
        sample = self._dist_sample(dist, kind)
        return sample, self._scores(dist, sample) if self.return_log_prob else None

    def _interaction_type(self) -> InteractionType:
        return interaction_type() or as_interaction_type(self.default_interaction_type)

    def _dist_sample(self, dist: Any, interaction_type: InteractionType | None = None) -> Any:
        kind = interaction_type or self._interaction_type()
        return value_of(dist, kind, as_size(self.num_samples), self.n_empirical_estimate)

    def _write_sample(self, tensordict: TensorCollection, sample: Any) -> None:
        if isinstance(sample, TensorCollection):
            tensordict.update(sample)
            return
        values = sample if isinstance(sample, (tuple, list)) else (sample,)
        if len(values) != len(self._out_keys):
            raise ValueError(
                f"The distribution gave {len(values)} value(s) for the out_keys {self._out_keys}."
            )
        for key, value in zip(self._out_keys, values, strict=True):
            tensordict.set(key, value)

    def _write_scores(self, tensordict: TensorCollection, scores: Any) -> None:
        keys = self._score_keys()
        if isinstance(scores, TensorCollection):
            tensordict.update(self._update_td_lp(scores))
            if self._composite_lp_aggreate_at_init:
                tensordict.set(keys[0], summed([scores], scores.ndim))
        elif len(keys) == 1:
            tensordict.set(keys[0], scores)
        else:
            raise RuntimeError(
                f"The distribution gave one log-probability for the keys {keys}. Build the module "
                "under set_composite_lp_aggregate(True) to store a joint one."
            )

    def _resolve_generator(
        self, tensordict: TensorCollection
    ) -> tuple[torch.Generator | None, Reseed | None]:
        """Return the generator of this call, and what stores the next seed if one is due."""
        return resolve_generator(self._generator, tensordict, self.in_keys)

    def _described(self) -> dict[str, Any]:
        options = "distribution_class distribution_kwargs default_interaction_type num_samples"
        return {**super()._described(), **{name: getattr(self, name) for name in options.split()}}
