"""Three distributions that policies use and torch lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Categorical, Distribution, RelaxedOneHotCategorical, constraints
from torch.distributions.utils import broadcast_all
from torch.nn.functional import one_hot

from tensordict_core._arguments import as_size

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
_SMALLEST_SCALE = 1e-6
# Stands for an infinite bound, in standard deviations. Infinity itself makes gradients NaN.
_FAR = 1e6
# This many deviations from its peak, a normal density is too small to count, even in float64.
_REACH = 9.0


class Delta(Distribution):
    """The distribution that always gives ``param``.

    Args:
        param: The value.
        atol: How far from it a value may lie and still count as it, as in ``torch.isclose``.
        rtol: The same, relative to ``param``.
        batch_shape: The leading dimensions, which hold separate distributions.
        event_shape: The other dimensions. If neither shape is given, the last one.
    """

    def __init__(
        self,
        param: Tensor,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        batch_shape: Sequence[int] | None = None,
        event_shape: Sequence[int] | None = None,
    ) -> None:
        self.param, self.atol, self.rtol = param, atol, rtol
        batch, event = as_size(batch_shape), as_size(event_shape)
        if not batch:
            event = event or param.shape[-1:]
            batch = param.shape[: param.ndim - len(event)]
        super().__init__(batch, event, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """Empty: any tensor will do."""
        return {}

    def update(self, param: Tensor) -> None:
        """Move the distribution to ``param``, which has the same shape."""
        self.param = param

    def log_prob(self, value: Tensor) -> Tensor:
        """Return infinity where ``value`` is ``param``, and minus infinity elsewhere."""
        hits = (value - self.param).abs() <= self.atol + self.rtol * self.param.abs()
        for _ in self.event_shape:
            hits = hits.all(-1)
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        return torch.where(hits, math.inf, -math.inf).to(dtype)

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Return ``param``, expanded by the leading dimensions ``sample_shape``."""
        return self.param.expand((*as_size(sample_shape), *self.param.shape))

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Act as ``rsample(sample_shape)``."""
        return self.rsample(sample_shape)

    @property
    def deterministic_sample(self) -> Tensor:
        """``param``, which is the mean and the mode too."""
        return self.param

    mean = mode = deterministic_sample


def rand_one_hot(values: Tensor, do_softmax: bool = True) -> Tensor:
    """Draw one category for each row, and return it as a one-hot row of integers.

    Args:
        values: The logits, along the last dimension.
        do_softmax: With ``False``, ``values`` are probabilities.
    """
    totals = (values.softmax(-1) if do_softmax else values).cumsum(-1)
    threshold = torch.rand_like(totals[..., -1:]) * totals[..., -1:]
    return one_hot((totals > threshold).long().argmax(-1), values.shape[-1])


class OneHotCategorical(Categorical):
    """A ``Categorical`` that gives and scores one-hot rows of integers.

    Args:
        logits: Log-probabilities, up to a constant, along the last dimension. A trailing
            dimension of size one is dropped first.
        probs: Probabilities, in place of ``logits``.
        **kwargs: Options of ``Categorical``.

    Raises:
        ValueError: Unless exactly one of ``logits`` and ``probs`` is given.

    Examples:
        >>> import torch
        >>> from tensordict.nn import OneHotCategorical
        >>> OneHotCategorical(probs=torch.tensor([0.0, 1.0, 0.0])).sample()
        tensor([0, 1, 0])
    """

    num_params = 1

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, **kwargs: Any
    ) -> None:
        super().__init__(probs=_squeezed(probs), logits=_squeezed(logits), **kwargs)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability of the category that each row of ``value`` marks."""
        log_prob: Tensor = cast(Any, super()).log_prob(value.argmax(-1))
        return log_prob

    @property
    def mode(self) -> Tensor:
        """The likeliest category, or the first of several."""
        return one_hot(self.logits.argmax(-1), self.param_shape[-1])

    deterministic_sample = mode

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw one-hot rows, with the leading dimensions ``sample_shape``."""
        return one_hot(cast(Any, super()).sample(as_size(sample_shape)), self.param_shape[-1])

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw one-hot rows of floats, with the leading dimensions ``sample_shape``.

        Their gradient is that of a Gumbel softmax at temperature 1.
        """
        relaxed = RelaxedOneHotCategorical(self.logits.new_ones(()), logits=self.logits)
        soft = relaxed.rsample(as_size(sample_shape))
        return one_hot(soft.argmax(-1), self.param_shape[-1]) + (soft - soft.detach())


def _squeezed(weights: Tensor | None) -> Tensor | None:
    return weights.squeeze(-1) if weights is not None and weights.ndim > 1 else weights


class TruncatedNormal(Distribution):
    """A normal distribution that is cut off outside ``[a, b]``. Its samples carry gradients.

    The attributes ``a`` and ``b`` hold the bounds in standard deviations from ``loc``.

    Args:
        loc: The mean before the cut.
        scale: The standard deviation before the cut. The least is 1e-6.
        a: The lower bound, which may be minus infinity.
        b: The upper bound, which may be infinity.
        validate_args: As for any ``Distribution``.

    Raises:
        ValueError: If ``a`` is not below ``b``.

    Examples:
        >>> from tensordict.nn import TruncatedNormal
        >>> TruncatedNormal(0.0, 1.0, 0.0, float("inf")).mean
        tensor(0.7979)
    """

    has_rsample = True

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        a: Tensor | float,
        b: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.loc, spread, self._low, self._high = broadcast_all(loc, scale, a, b)
        self.scale = spread.clamp_min(_SMALLEST_SCALE)
        if not is_compiling() and not constraints.positive.check(self._high - self._low).all():
            raise ValueError(f"Incorrect truncation range: a={a} must be below b={b}.")
        self.a, self.b = self._standard_bound(self._low), self._standard_bound(self._high)
        # The left tail keeps its precision in floating point, so the right one is mirrored.
        self._mirrored = self.a + self.b > 0
        self._left = torch.where(self._mirrored, -self.b, self.a)
        self._right = torch.where(self._mirrored, -self.a, self.b)
        self._log_below_right = torch.special.log_ndtr(self._right)
        self._log_ratio = torch.special.log_ndtr(self._left) - self._log_below_right
        self._log_mass = self._log_below_right + (-self._log_ratio.expm1()).log()
        super().__init__(self.loc.shape, validate_args=validate_args)

    def _standard_bound(self, bound: Tensor) -> Tensor:
        finite = (bound.nan_to_num(0.0, 0.0, 0.0) - self.loc) / self.scale
        return torch.where(bound.isinf(), bound.sign() * _FAR, finite)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """The bounds are any real numbers."""
        return {"a": constraints.real, "b": constraints.real}

    @property
    def support(self) -> constraints.Constraint:
        """The interval between the bounds."""
        return constraints.interval(self._low, self._high)

    def _log_density(self, standard: Tensor) -> Tensor:
        log_density: Tensor = -standard.square() / 2 - _LOG_SQRT_TWO_PI - self._log_mass
        return log_density

    @property
    def mean(self) -> Tensor:
        """The mean after the cut."""
        # Written so that no two densities, or logarithms of them, are taken from each other.
        left, right = self._left, self._right
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-right.clamp_max(_REACH) / 2**0.5)
        shift = -hazard * ((right - left) * (right + left) / 2).expm1() / self._log_ratio.expm1()
        mean = self.loc + self.scale * torch.where(self._mirrored, -shift, shift)
        return torch.clamp(mean, self._low, self._high)

    @property
    def mode(self) -> Tensor:
        """The point of the interval that is nearest to ``loc``."""
        return torch.clamp(self.loc, self._low, self._high)

    @property
    def deterministic_sample(self) -> Tensor:
        """The mean."""
        return self.mean

    @property
    def variance(self) -> Tensor:
        """The variance after the cut."""
        # By tanh-sinh quadrature: in a narrow interval or a far tail, the formula's terms cancel.
        start = self._left.maximum(-(self._right.clamp_max(0).square() + _REACH**2).sqrt())
        stop = self._right.clamp_max(_REACH)
        middle, half = (start + stop)[..., None] / 2, (stop - start)[..., None] / 2
        steps = torch.linspace(-2.8, 2.8, 129, dtype=half.dtype, device=half.device)
        angles = math.pi / 2 * steps.sinh()
        offsets, weights = half * angles.tanh(), steps.cosh() / angles.cosh().square()
        shares = (weights.log() - offsets * (middle + offsets / 2)).softmax(-1)
        deviations = offsets - (shares * offsets).sum(-1, keepdim=True)
        return torch.square(self.scale) * (shares * deviations.square()).sum(-1)

    def entropy(self) -> Tensor:
        """Return the differential entropy, in nats."""
        at_a, at_b = self._log_density(self.a).exp(), self._log_density(self.b).exp()
        standard = _LOG_SQRT_TWO_PI + self._log_mass + (1 + self.a * at_a - self.b * at_b) / 2
        return torch.log(self.scale).add(standard)

    def _standardised(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return torch.div(value - self.loc, self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density at ``value``, which lies between the bounds."""
        return self._log_density(self._standardised(value)) - torch.log(self.scale)

    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability of a sample below ``value``."""
        standard = self._standardised(value)
        log_below = torch.special.log_ndtr(torch.where(self._mirrored, -standard, standard))
        above = (log_below - self._log_below_right).expm1() / self._log_ratio.expm1()
        return torch.where(self._mirrored, above, 1 - above).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        """Return the point below which a sample falls with probability ``value``."""
        below = torch.where(self._mirrored, 1 - value, value)
        limits = torch.finfo(below.dtype)
        log_share = (below + (1 - below) * self._log_ratio.exp()).clamp_min(limits.tiny).log()
        probability = (log_share + self._log_below_right).exp()
        exact = torch.special.ndtri(probability.clamp(limits.tiny, 1 - limits.eps / 2))
        # Where the probability underflows, the logarithm of the tail is all but a parabola.
        tail = -(self._right.square() - 2 * log_share).clamp_min(1).sqrt()
        standard = torch.where(probability > limits.tiny, exact, tail)
        point = self.loc + self.scale * torch.where(self._mirrored, -standard, standard)
        return torch.clamp(point, self._low, self._high)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw values, with the leading dimensions ``sample_shape``."""
        shape, eps = (*sample_shape, *self.batch_shape), torch.finfo(self.a.dtype).eps
        uniform = torch.rand(shape, dtype=self.a.dtype, device=self.a.device)
        return self.icdf(uniform.clamp(eps, 1 - eps))


class TruncatedStandardNormal(TruncatedNormal):
    """A :class:`TruncatedNormal` with a mean of 0 and a deviation of 1 before the cut."""

    def __init__(
        self, a: Tensor | float, b: Tensor | float, validate_args: bool | None = None
    ) -> None:
        super().__init__(0.0, 1.0, a, b, validate_args)

    @property
    def auc(self) -> Tensor:
        """The probability that the uncut distribution has between the bounds."""
        mass: Tensor = self._log_mass.exp()
        return mass
