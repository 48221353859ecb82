"""Turns the raw output of a network into the location and scale of a distribution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor, nn

from tensordict_core._arguments import DeviceLike, as_size

Elementwise: TypeAlias = Callable[[Tensor], Tensor]

_SMALLEST_SOFTPLUS = 1e-6
# Past this, softplus is the identity to within rounding, and ``expm1`` heads for overflow.
_LINEAR_FROM = 40.0


@overload
def inv_softplus(bias: float) -> float: ...
@overload
def inv_softplus(bias: Tensor) -> Tensor: ...
def inv_softplus(bias: float | Tensor) -> float | Tensor:
    """Return the value whose softplus is ``bias``.

    Args:
        bias: A number or a tensor. One too close to zero, or negative, counts as 1e-6.
    """
    if isinstance(bias, Tensor):
        curved = bias.clamp_max(_LINEAR_FROM).expm1().clamp_min(_SMALLEST_SOFTPLUS).log()
        return torch.where(bias > _LINEAR_FROM, bias, curved)
    return bias if bias > _LINEAR_FROM else math.log(max(math.expm1(bias), _SMALLEST_SOFTPLUS))


class biased_softplus(nn.Module):
    """A softplus that is moved to pass through ``(0, bias)``.

    Args:
        bias: The value at zero.
        min_val: The value that it approaches for very negative inputs.
    """

    def __init__(self, bias: float, min_val: float = 0.01) -> None:
        super().__init__()
        self.bias = inv_softplus(bias - min_val)
        self.min_val = min_val

    def forward(self, x: Tensor) -> Tensor:
        """Map each element of ``x``."""
        return nn.functional.softplus(x + self.bias) + self.min_val


def expln(x: Tensor) -> Tensor:
    """Map each element to a positive one: ``exp(x)`` up to zero, and ``1 + log1p(x)`` past it."""
    return torch.where(x <= 0, x.clamp_max(0).exp(), x.clamp_min(0).log1p() + 1)


def _unchanged(x: Tensor) -> Tensor:
    return x


_BIASED = "biased_softplus"
_mappings: dict[str, Elementwise] = {
    "softplus": nn.functional.softplus,
    "exp": torch.exp,
    "relu": torch.relu,
    "expln": expln,
    "none": _unchanged,
}


def mappings(key: str) -> Elementwise:
    """Return the element-wise function of that name.

    Args:
        key: ``"softplus"``, ``"exp"``, ``"relu"``, ``"expln"``, ``"none"``, a name given to
            :func:`add_custom_mapping`, or ``"biased_softplus"``. The last may go on with the
            arguments of :class:`biased_softplus`, as in ``"biased_softplus_0.5_0.01"``.

    Raises:
        NotImplementedError: If the name is unknown.
        ValueError: If what follows ``"biased_softplus"`` is not one or two numbers.
    """
    if key in _mappings:
        return _mappings[key]
    if not key.startswith(_BIASED):
        raise NotImplementedError(f"Unknown mapping {key!r}. Known: {[*_mappings, _BIASED]}.")
    try:
        numbers = [float(text) for text in key.removeprefix(_BIASED).split("_")[1:]]
        return biased_softplus(1.0) if key == _BIASED else biased_softplus(*numbers)
    except (TypeError, ValueError):
        raise ValueError(f"{key!r} must read {_BIASED}_BIAS or {_BIASED}_BIAS_MINIMUM.") from None


def add_custom_mapping(name: str, mapping: Elementwise) -> None:
    """Teach :func:`mappings` a name, or give one a new meaning.

    Args:
        name: What to pass as ``scale_mapping`` from now on.
        mapping: An element-wise function of a tensor.
    """
    _mappings[name] = mapping


class NormalParamExtractor(nn.Module):
    """Cuts the last dimension of a tensor in two: a location, then a positive scale.

    Args:
        scale_mapping: Names the function, of :func:`mappings`, that makes the scale positive.
        scale_lb: The least scale.

    Raises:
        NotImplementedError: If ``scale_mapping`` names no function.

    Examples:
        >>> import torch
        >>> from tensordict.nn import NormalParamExtractor
        >>> NormalParamExtractor()(torch.tensor([3.0, 0.0]))
        (tensor([3.]), tensor([1.]))
    """

    def __init__(self, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__()
        self.scale_mapping = mappings(scale_mapping)
        self.scale_lb = scale_lb

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        """Return the location and scale from the first argument, and then the others."""
        loc, raw_scale = tensors[0].chunk(2, -1)
        return loc, self.scale_mapping(raw_scale).clamp_min(self.scale_lb), *tensors[1:]


class AddStateIndependentNormalScale(nn.Module):
    """Pairs a location with a scale that is a weight of its own, the same for every input.

    Args:
        scale_shape: The shape of that weight, which the location's shape has to end in.
        scale_mapping: Names the function, of :func:`mappings`, that makes the scale positive.
        scale_lb: The least scale.
        device: Where the weight lives.
        make_param: With ``False`` the weight is a buffer, which no optimiser sees.
        init_value: The weight's first value, before the mapping.

    Raises:
        NotImplementedError: If ``scale_mapping`` names no function.

    Examples:
        >>> import torch
        >>> from tensordict.nn import AddStateIndependentNormalScale
        >>> loc, scale = AddStateIndependentNormalScale(2)(torch.zeros(5, 2))
        >>> scale.shape
        torch.Size([5, 2])
    """

    state_independent_scale: Tensor

    def __init__(
        self,
        scale_shape: Sequence[int] | int | None = None,
        *,
        scale_mapping: str = "exp",
        scale_lb: float = 1e-4,
        device: DeviceLike | None = None,
        make_param: bool = True,
        init_value: float = 0.0,
    ) -> None:
        super().__init__()
        self.scale_shape = as_size(scale_shape)
        self.scale_mapping = scale_mapping
        self.scale_lb = scale_lb
        self._positive = mappings(scale_mapping)
        weight = torch.full(self.scale_shape, float(init_value), device=device)
        self.state_independent_scale = nn.Parameter(weight) if make_param else nn.Buffer(weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not hasattr(self, "_positive"):  # The PyPI release stores the name alone.
            self._positive = mappings(self.scale_mapping)

    def forward(self, loc: Tensor, *others: Any) -> tuple[Any, ...]:
        """Return ``loc``, a scale of its shape, and then ``others``.

        Raises:
            RuntimeError: If the shape of ``loc`` does not end in ``scale_shape``.
        """
        if self.scale_shape and loc.shape[-len(self.scale_shape) :] != self.scale_shape:
            raise RuntimeError(
                f"The shape of loc, {list(loc.shape)}, must end in {list(self.scale_shape)}."
            )
        scale = self._positive(self.state_independent_scale.expand_as(loc))
        return loc, scale.clamp_min(self.scale_lb), *others
