"""The short forms of ``to(dtype)``. Their names hide built-in ones, so they stand apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, cast, overload

import torch

from tensordict_core._ops.device import CastFilter, Device

T = TypeVar("T")

T_co = TypeVar("T_co", covariant=True)


class _Cast(Protocol[T_co]):
    def __call__(self, *, cast_filter: CastFilter | None = None) -> T_co: ...


class CastMethod(Protocol):
    """A method that casts to one dtype, and returns the class that it is called on."""

    @overload
    def __get__(self, obj: None, owner: type[Any], /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, obj: T, owner: type[Any] | None = None, /) -> _Cast[T]: ...


def _caster(name: str) -> CastMethod:
    dtype = getattr(torch, name)

    def method(self: Any, *, cast_filter: CastFilter | None = None) -> Any:
        return self.to(dtype, cast_filter=cast_filter)

    method.__name__, method.__qualname__ = name, f"TensorDictBase.{name}"
    method.__module__ = "tensordict_core"
    method.__doc__ = f"Act as ``to({dtype}, cast_filter=cast_filter)``."
    return cast(CastMethod, method)


class Casts(Device):
    """One method for each dtype."""

    def type(self, dst_type: torch.dtype | str, *, cast_filter: CastFilter | None = None) -> Self:
        """Act as ``to``, for a dtype or a tensor type such as ``"torch.FloatTensor"``.

        Args:
            dst_type: The dtype or tensor type to cast to.
            cast_filter: As in ``to``.
        """
        return self.to(torch.empty(0).type(dst_type).dtype, cast_filter=cast_filter)

    bfloat16 = _caster("bfloat16")
    bool = _caster("bool")
    complex32 = _caster("complex32")
    complex64 = _caster("complex64")
    complex128 = _caster("complex128")
    half = float16 = _caster("float16")
    float = float32 = _caster("float32")
    double = float64 = _caster("float64")
    int8 = _caster("int8")
    int16 = _caster("int16")
    int = int32 = _caster("int32")
    int64 = _caster("int64")
    uint8 = _caster("uint8")
    uint16 = _caster("uint16")
    uint32 = _caster("uint32")
    uint64 = _caster("uint64")
