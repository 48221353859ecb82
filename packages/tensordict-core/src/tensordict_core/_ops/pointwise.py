"""Element-wise arithmetic. It touches tensors only, and carries non-tensor entries over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tensordict_core._index import whole
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.pairs import fill_each
from tensordict_core._ops.elementwise import Kernel, compute, compute_in_place, kernel
from tensordict_core._ops.listing import Listing
from tensordict_core._ops.pointwise_factories import (
    binary,
    binary_in_place,
    logical,
    operator,
    scaled,
    scaled_in_place,
    unary,
)
from tensordict_core._ops.writes import Plan
from tensordict_keys import NestedKey, key_path

_LERP, _LERP_ = kernel("lerp"), kernel("lerp_")
_ADDCMUL, _ADDCMUL_ = kernel("addcmul"), kernel("addcmul_")
_ADDCDIV, _ADDCDIV_ = kernel("addcdiv"), kernel("addcdiv_")
_FILL_ = kernel("fill_")


def _tensor_for(leaf: Tensor, other: Any) -> Tensor:
    return other if isinstance(other, Tensor) else torch.tensor(other, device=leaf.device)


def _clamp(leaf: Tensor, low: Any, high: Any) -> Tensor:
    if not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        return leaf.clamp(low, high)
    return leaf.clamp_min(low).clamp_max(high)


def _extreme(fn: Callable[[Tensor, Tensor], Tensor], clamp: str) -> Kernel:
    """The clamp gives the same values and also takes a number, but shares no gradient at a tie."""
    op = kernel(clamp)
    return op._replace(one=lambda a, b: fn(a, b) if isinstance(b, Tensor) else op.one(a, b))


def _mul_each_(leaves: list[Tensor], other: Any) -> None:
    # On the CPU, the list kernel rounds a number to half precision for such leaves: a loss scale
    # of 65536 would become infinite. It does not round a tensor.
    if type(other) in _WIDEST and leaves[0].is_cpu:
        other = torch.scalar_tensor(other, dtype=_WIDEST[type(other)], device="cpu")
    _foreach_mul_(leaves, other)


_WIDEST = {int: torch.int64, float: torch.float64}
_foreach_mul_: Any = kernel("mul_").many
_MUL_ = kernel("mul_")._replace(many=_mul_each_)


class Pointwise(Listing):
    """The methods and operators of a tensor that work on each element alone."""

    # Where the last digit depends on an element's position, a function is not fusable.
    abs = unary("abs")
    abs_ = unary("abs_")
    acos = unary("acos")
    acos_ = unary("acos_")
    asin = unary("asin")
    asin_ = unary("asin_")
    atan = unary("atan")
    atan_ = unary("atan_")
    ceil = unary("ceil")
    ceil_ = unary("ceil_")
    cos = unary("cos")
    cos_ = unary("cos_")
    cosh = unary("cosh")
    cosh_ = unary("cosh_", fusable=False)
    erf = unary("erf")
    erf_ = unary("erf_")
    erfc = unary("erfc")
    erfc_ = unary("erfc_")
    exp = unary("exp")
    exp_ = unary("exp_")
    expm1 = unary("expm1")
    expm1_ = unary("expm1_")
    floor = unary("floor")
    floor_ = unary("floor_")
    frac = unary("frac")
    frac_ = unary("frac_")
    lgamma = unary("lgamma")
    lgamma_ = unary("lgamma_")
    log = unary("log")
    log_ = unary("log_")
    log10 = unary("log10")
    log10_ = unary("log10_")
    log1p = unary("log1p")
    log1p_ = unary("log1p_")
    log2 = unary("log2")
    log2_ = unary("log2_")
    neg = unary("neg")
    neg_ = unary("neg_")
    reciprocal = unary("reciprocal")
    reciprocal_ = unary("reciprocal_")
    round = unary("round")
    round_ = unary("round_")
    sigmoid = unary("sigmoid")
    sigmoid_ = unary("sigmoid_", fusable=False)
    sign = unary("sign")
    sign_ = unary("sign_")
    sin = unary("sin")
    sin_ = unary("sin_")
    sinh = unary("sinh")
    sinh_ = unary("sinh_", fusable=False)
    sqrt = unary("sqrt")
    sqrt_ = unary("sqrt_")
    tan = unary("tan")
    tan_ = unary("tan_")
    tanh = unary("tanh")
    tanh_ = unary("tanh_")
    trunc = unary("trunc")
    trunc_ = unary("trunc_")
    isfinite = unary("isfinite")
    isnan = unary("isnan")
    isneginf = unary("isneginf")
    isposinf = unary("isposinf")
    isreal = unary("isreal")
    zero_ = unary("zero_")

    add = scaled("add")
    add_ = scaled_in_place("add_")
    sub = scaled("sub")
    sub_ = scaled_in_place("sub_")
    rsub = scaled("rsub", Kernel(torch.rsub))
    mul = binary("mul")
    mul_ = binary_in_place("mul_", _MUL_)
    div = binary("div")
    div_ = binary_in_place("div_")
    pow = binary("pow")
    pow_ = binary_in_place("pow_", kernel("pow_", fusable=False))
    mod = binary("mod", kernel("remainder"))
    clamp_max = binary("clamp_max")
    clamp_max_ = binary_in_place("clamp_max_")
    clamp_min = binary("clamp_min")
    clamp_min_ = binary_in_place("clamp_min_")
    maximum = binary("maximum", _extreme(torch.maximum, "clamp_min"))
    maximum_ = binary_in_place("maximum_", kernel("clamp_min_"))
    minimum = binary("minimum", _extreme(torch.minimum, "clamp_max"))
    minimum_ = binary_in_place("minimum_", kernel("clamp_max_"))
    bitwise_and = binary("bitwise_and")
    logical_and = binary("logical_and", Kernel(lambda a, b: a.logical_and(_tensor_for(a, b))))

    __abs__ = unary("abs")
    __neg__ = unary("neg")
    __invert__ = unary("bitwise_not")
    __add__ = __radd__ = scaled("add")
    __iadd__ = scaled_in_place("add_")
    __sub__ = scaled("sub")
    __isub__ = scaled_in_place("sub_")
    __mul__ = __rmul__ = binary("mul")
    __imul__ = binary_in_place("mul_", _MUL_)
    __truediv__ = binary("div")
    __itruediv__ = binary_in_place("div_")
    __pow__ = binary("pow")
    __ipow__ = binary_in_place("pow_", kernel("pow_", fusable=False))
    __rsub__ = operator(lambda leaf, other: other - leaf, takes_tensor_scalar=True)
    __rtruediv__ = operator(lambda leaf, other: other / leaf)
    __rpow__ = operator(lambda leaf, other: other**leaf)
    __mod__ = operator(lambda leaf, other: leaf % other)
    __and__ = __rand__ = logical(lambda leaf, other: leaf & other)
    __or__ = __ror__ = logical(lambda leaf, other: leaf | other)
    __xor__ = __rxor__ = logical(lambda leaf, other: leaf ^ other)

    # Makes NumPy hand ``array * td`` over to the reflected operator.
    __array_ufunc__ = None

    def lerp(self, end: Any, weight: Any) -> Self:
        """Return ``self + weight * (end - self)``. The operands and errors are those of ``add``."""
        return self._computed(_LERP, end, weight)

    def lerp_(self, end: Any, weight: Any) -> Self:
        """Act as ``lerp``, in place. On consolidated operands it is one kernel per dtype.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> target = TensorDict(w=torch.zeros(2))
            >>> target.lerp_(TensorDict(w=torch.ones(2)), 0.25)["w"]
            tensor([0.2500, 0.2500])
        """
        compute_in_place(self, _LERP_, (end, weight), {})
        return self

    def addcmul(self, other1: Any, other2: Any, *, value: float = 1) -> Self:
        """Return ``self + value * other1 * other2``, for tensordicts or per-row tensors."""
        return self._computed(_ADDCMUL, other1, other2, value=value)

    def addcmul_(self, other1: Any, other2: Any, *, value: float = 1) -> Self:
        """Act as ``addcmul``, in place."""
        compute_in_place(self, _ADDCMUL_, (other1, other2), {"value": value})
        return self

    def addcdiv(self, other1: Any, other2: Any, value: float = 1) -> Self:
        """Return ``self + value * other1 / other2``, for tensordicts or per-row tensors."""
        return self._computed(_ADDCDIV, other1, other2, value=value)

    def addcdiv_(self, other1: Any, other2: Any, *, value: float = 1) -> Self:
        """Act as ``addcdiv``, in place."""
        compute_in_place(self, _ADDCDIV_, (other1, other2), {"value": value})
        return self

    def clamp(self, min: Any = None, max: Any = None, *, out: Any = None) -> Self:
        """Return every tensor held between two bounds.

        Args:
            min: The lower bound, as an operand of ``add``.
            max: The upper bound.
            out: A container to write the result into.

        Raises:
            RuntimeError: If neither bound is given.
        """
        if min is None and max is None:
            raise RuntimeError("clamp needs at least one of min and max.")
        if min is None or max is None:
            result = self.clamp_max(max) if min is None else self.clamp_min(min)
        else:
            result = self._computed(Kernel(_clamp), min, max)
        return result._into(out)

    def fill_(self, key: NestedKey, value: Any) -> Self:
        """Fill a tensor, or every tensor of a nested level, and return this container.

        Args:
            key: The tensor or the level. Non-tensor entries stay as they are.
            value: A number, or a tensor with no dimension.

        Raises:
            KeyError: If the key is missing.
        """
        path = key_path(key)
        if self._data and len(path) == 1 and fill_each([self._get(path[0])], value):
            return self
        entry = self._require_outline(path)
        if is_branch(entry):
            compute_in_place(entry, _FILL_, (value,), {})
            return self
        holders = self._holders_of(path)
        if fill_each([holder._data and holder._data[path[-1]] for holder in holders], value):
            return self

        def fill(plan: Plan) -> None:
            for holder in holders:
                if not holder.is_non_tensor(path[-1]):
                    holder._plan_entry(path[-1], whole(holder._batch_size), value, plan, False)

        self._run_plan(fill, False, False)
        return self

    def _computed(self, op: Kernel, *operands: Any, **options: Any) -> Self:
        result: Self = compute(self, op, operands, options)
        return result
