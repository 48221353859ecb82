"""A sequence with random steps, which can also give their distribution and score a sample."""

from __future__ import annotations

from typing import Any

from torch import Size

from tensordict_core import TensorCollection
from tensordict_core._arguments import as_size
from tensordict_core.nn._composite import CompositeDistribution
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._keys import Keys, absent_keys, key_list
from tensordict_core.nn._modes import InteractionType, interaction_type, set_interaction_type
from tensordict_core.nn._module import InPlace
from tensordict_core.nn._probabilistic import ProbabilisticTensorDictModule
from tensordict_core.nn._sampling import value_of
from tensordict_core.nn._sequence import Steps, TensorDictSequential, as_arguments, as_steps
from tensordict_core.nn._skipping import is_skipped
from tensordict_keys import NestedKey


class ProbabilisticTensorDictSequential(TensorDictSequential):
    """A :class:`TensorDictSequential` that can return the distribution it samples from.

    The usual form is a network that computes parameters, and then a
    :class:`ProbabilisticTensorDictModule`.

    Args:
        *modules: As for :class:`TensorDictSequential`, and so are the last two options.
        partial_tolerant: Pass over a module whose inputs are missing.
        return_composite: Whether :meth:`get_dist` joins the distributions of all probabilistic
            modules, or gives that of the last module. By default it joins them unless the last
            module is the only probabilistic one.
        selected_out_keys: The outputs to keep.
        inplace: Where the outputs go.

    Raises:
        ValueError: If there is no module.
        TypeError: If ``return_composite`` is ``False`` and the last module is not probabilistic.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, nn
        >>> policy = nn.ProbabilisticTensorDictSequential(
        ...     nn.TensorDictModule(torch.nn.Linear(4, 3), "state", "logits"),
        ...     nn.ProbabilisticTensorDictModule(
        ...         "logits", "action", distribution_class=torch.distributions.Categorical
        ...     ),
        ... )
        >>> states = TensorDict(state=torch.zeros(8, 4), batch_size=[8])
        >>> policy.get_dist(states)
        Categorical(logits: torch.Size([8, 3]))
        >>> policy.log_prob(policy(states)).shape
        torch.Size([8])
    """

    def __init__(
        self,
        *modules: Any,
        partial_tolerant: bool = False,
        return_composite: bool | None = None,
        selected_out_keys: Keys | None = None,
        inplace: InPlace = None,
    ) -> None:
        steps = as_steps(modules)
        if return_composite is None:
            return_composite = not _ends_at_random(steps) or _random_count(steps) > 1
        _check(steps, return_composite)
        # The next constructor may be TorchRL's, which takes these two options only.
        super().__init__(*as_arguments(steps), partial_tolerant=partial_tolerant, inplace=inplace)
        self.return_composite = return_composite
        self._requires_sample = _leaves_sample_to_last(steps)
        if selected_out_keys is not None:
            self.select_out_keys(*key_list(selected_out_keys, "selected_out_keys"))

    def _replace_steps(self, steps: Steps) -> None:
        _check(steps, self.return_composite)
        super()._replace_steps(steps)
        self._requires_sample = _leaves_sample_to_last(steps)

    def _with_steps(self, steps: Steps, kind: type | None = None) -> TensorDictSequential:
        sequence = super()._with_steps(
            steps, kind if _random_count(steps) else TensorDictSequential
        )
        if isinstance(sequence, ProbabilisticTensorDictSequential) and _ends_at_random(steps):
            sequence.return_composite = self.return_composite
        return sequence

    def _random_modules(self) -> list[ProbabilisticTensorDictModule]:
        """Return the probabilistic modules, nested ones too, from the last to the first."""
        return [m for m in _flattened(self)[::-1] if isinstance(m, ProbabilisticTensorDictModule)]

    def _last_random_module(self) -> ProbabilisticTensorDictModule:
        modules = self._random_modules()
        if not modules:
            raise RuntimeError(f"No distribution module found in {self}.")
        return modules[0]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The log-probability keys of all probabilistic modules, from the last to the first."""
        return [key for module in self._random_modules() for key in module.log_prob_keys]

    @property
    def log_prob_key(self) -> NestedKey:
        """The one item of :attr:`log_prob_keys`. ``AttributeError`` if there are several."""
        keys = self.log_prob_keys
        if len(keys) != 1:
            raise AttributeError(f"There is no single log_prob_key: log_prob_keys is {keys}.")
        return keys[0]

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The parameter keys of all probabilistic modules, from the last to the first."""
        return [key for module in self._random_modules() for key in module.dist_params_keys]

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The sample keys of all probabilistic modules, from the last to the first."""
        return [key for module in self._random_modules() for key in module.dist_sample_keys]

    @property
    def num_samples(self) -> tuple[int, ...]:
        """The dimensions that a call puts in front of the batch size."""
        return tuple([n for module in self._random_modules() for n in as_size(module.num_samples)])

    @property
    def default_interaction_type(self) -> InteractionType | None:
        """That of the last probabilistic module, or :func:`interaction_type` if there is none."""
        modules = self._random_modules()
        return modules[0].default_interaction_type if modules else interaction_type()

    @property
    def det_part(self) -> TensorDictSequential:
        """A sequence of all modules but the last."""
        return self._with_steps(dict(list(self._steps().items())[:-1]), TensorDictSequential)

    @dispatch(auto_batch_size=False)
    def forward(
        self,
        tensordict: TensorCollection,
        tensordict_out: Any = None,
        _requires_sample: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run every module, and return the tensordict that has the outputs.

        Args:
            tensordict: Holds the inputs.
            tensordict_out: Gets the outputs, and the input is left as it was.
            _requires_sample: With ``False``, the last module scores the value that is there and
                takes none. That is the default where an earlier module writes that value.
            **kwargs: Handed to every module that is not probabilistic.
        """
        if is_skipped(self, tensordict):
            return tensordict
        *first, last = self._in_order()
        result = self._workspace(tensordict, tensordict_out)
        if self.return_composite:
            result = self._run_all(first, result, kwargs)
        else:
            result = self.get_dist_params(result, **kwargs)
        if not (self._requires_sample if _requires_sample is None else _requires_sample):
            kwargs = {**_arguments_for(last, kwargs), "_requires_sample": False}
            result = self._run(last, result, **kwargs)
        else:
            result = self._run_all([last], result, kwargs)
        return self._delivered(tensordict, result, tensordict_out)

    def _run_all(
        self, modules: list[Any], tensordict: TensorCollection, kwargs: dict[str, Any]
    ) -> Any:
        for module in modules:
            tensordict = self._run(module, tensordict, **_arguments_for(module, kwargs))
        return tensordict

    def get_dist_params(
        self, tensordict: TensorCollection, tensordict_out: Any = None, **kwargs: Any
    ) -> Any:
        """Run all modules but the last, and return the tensordict that has their outputs.

        Probabilistic modules among them follow :attr:`default_interaction_type`, unless
        :class:`set_interaction_type` says otherwise.

        Args:
            tensordict: Holds the inputs, and by default gets the outputs.
            tensordict_out: Gets the outputs instead.
            **kwargs: Handed to every module that is not probabilistic.
        """
        first = list(self._in_order())[:-1]
        result = tensordict if tensordict_out is None else tensordict.copy()
        with set_interaction_type(
            interaction_type() or self.default_interaction_type, thread_local=True
        ):
            result = self._run_all(first, result, kwargs)
        if tensordict_out is None:
            return result
        written = self._compute_in_and_out_keys(first)[1]
        return tensordict_out.update(result.select(*written, strict=False))

    def build_dist_from_params(self, tensordict: TensorCollection) -> Any:
        """Return the last distribution, from the parameters that ``tensordict`` already holds.

        Raises:
            RuntimeError: If no module is probabilistic.
        """
        return self._last_random_module().get_dist(tensordict)

    def get_dist(
        self, tensordict: TensorCollection, tensordict_out: Any = None, **kwargs: Any
    ) -> Any:
        """Return the distribution of the sample, given the inputs.

        With ``return_composite`` it is a :class:`CompositeDistribution`, in which each component
        depends on values taken from the earlier ones, and ``tensordict`` is left as it was.

        Args:
            tensordict: Holds the inputs. Without ``return_composite`` it gets the parameters.
            tensordict_out: Gets the parameters instead.
            **kwargs: Handed to every module that is not probabilistic.

        Raises:
            RuntimeError: If no module is probabilistic.
        """
        if self.return_composite:
            return self._joint_dist(tensordict, kwargs, keep_samples=False)
        params = self.get_dist_params(tensordict, tensordict_out, **kwargs)
        if tensordict_out is not None:
            params = tensordict.copy().update(params)
        return list(self._in_order())[-1].get_dist(params)

    def _joint_dist(
        self, tensordict: TensorCollection, kwargs: dict[str, Any], keep_samples: bool
    ) -> CompositeDistribution:
        self._last_random_module()
        modules, result = _flattened(self), tensordict.copy()
        dists: dict[NestedKey, Any] = {}
        for position, module in enumerate(modules):
            if isinstance(module, ProbabilisticTensorDictModule):
                dist = module.get_dist(result)
                is_joint = isinstance(dist, CompositeDistribution)
                dists.update(dist.dists if is_joint else {module.dist_sample_keys[0]: dist})
                is_given = keep_samples and not absent_keys(result, module.dist_sample_keys)
                if is_given or position == len(modules) - 1:
                    continue
            result = self._run_all([module], result, kwargs)
        return CompositeDistribution.from_distributions(result, dists)

    def log_prob(
        self,
        tensordict: TensorCollection,
        tensordict_out: Any = None,
        *,
        dist: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Score the sample that ``tensordict`` holds.

        Args:
            tensordict: Holds the inputs and the sample.
            tensordict_out: As for :meth:`get_dist`.
            dist: The distribution, if it is already built.
            **kwargs: Handed to every module that is not probabilistic.

        Returns:
            What the last module's ``log_prob`` gives. With ``return_composite``, a tensordict at
            :attr:`log_prob_keys` in which each value is scored given the stored earlier ones, or
            the sum under :class:`set_composite_lp_aggregate`.

        Raises:
            KeyError: If a value is missing.
        """
        if not self.return_composite:
            dist = self.get_dist(tensordict, tensordict_out, **kwargs) if dist is None else dist
            return list(self._in_order())[-1].log_prob(tensordict, dist=dist)
        dist = self._joint_dist(tensordict, kwargs, keep_samples=True) if dist is None else dist
        scores = dist.log_prob(tensordict)
        if isinstance(scores, TensorCollection):
            for module in self._random_modules():
                module._update_td_lp(scores)
        return scores

    def _dist_sample(self, dist: Any, interaction_type: InteractionType | None = None) -> Any:
        last = self._last_random_module()
        kind = interaction_type or last._interaction_type()
        return value_of(dist, kind, Size(self.num_samples), last.n_empirical_estimate)


def _is_random(module: Any) -> bool:
    return isinstance(module, (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential))


def _random_count(steps: Steps) -> int:
    return sum([_is_random(module) for module in steps.values()])


def _ends_at_random(steps: Steps) -> bool:
    return bool(steps) and _is_random(list(steps.values())[-1])


def _check(steps: Steps, return_composite: bool) -> None:
    if not steps:
        raise ValueError("A ProbabilisticTensorDictSequential needs at least one module.")
    if not return_composite and not _ends_at_random(steps):
        raise TypeError(
            "With return_composite=False, the last module must be a ProbabilisticTensorDictModule "
            "or a ProbabilisticTensorDictSequential."
        )


def _leaves_sample_to_last(steps: Steps) -> bool:
    *first, last = steps.values()
    if not isinstance(last, ProbabilisticTensorDictModule):
        return True
    written = TensorDictSequential._compute_in_and_out_keys(first)[1]
    return any(key not in written for key in last.dist_sample_keys)


def _arguments_for(module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {} if isinstance(module, ProbabilisticTensorDictModule) else kwargs


def _flattened(sequence: ProbabilisticTensorDictSequential) -> list[Any]:
    modules: list[Any] = []
    for module in sequence._in_order():
        is_nested = isinstance(module, ProbabilisticTensorDictSequential)
        modules += _flattened(module) if is_nested else [module]
    return modules
