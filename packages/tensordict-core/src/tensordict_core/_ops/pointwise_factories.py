"""Makes the element-wise methods, which differ only in their kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast, overload

import torch
from torch import Tensor

from tensordict_core._kinds import is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.walks import counterparts
from tensordict_core._ops.elementwise import Kernel, compute, compute_in_place, kernel

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_OTHER = """
    Args:
        other: A number; a tensor that broadcasts with the batch size, and so gives one value per
            row; or a tensordict, whose leaves are matched by key."""
_ALPHA = """
        alpha: A factor for ``other``."""
_DEFAULT = """
        default: For keys that only one tensordict has: ``"intersection"`` leaves them out, and a
            tensor stands in for the missing leaf."""
_RAISES = """

    Raises:
        KeyError: If only one tensordict has a tensor under some key.
        RuntimeError: If the shapes do not broadcast.
    """


class _Binary(Protocol[T_co]):
    def __call__(self, other: Any, *, default: Tensor | str | None = None) -> T_co: ...


class _Scaled(Protocol[T_co]):
    def __call__(
        self, other: Any, *, alpha: float | None = None, default: Tensor | str | None = None
    ) -> T_co: ...


class _ScaledInPlace(Protocol[T_co]):
    def __call__(self, other: Any, alpha: float | None = None) -> T_co: ...


class BinaryMethod(Protocol):
    """A method that takes one more operand, and returns the class that it is called on."""

    @overload
    def __get__(self, obj: None, owner: type[Any], /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, obj: T, owner: type[Any] | None = None, /) -> _Binary[T]: ...


class ScaledMethod(Protocol):
    """A ``BinaryMethod`` that also takes ``alpha``."""

    @overload
    def __get__(self, obj: None, owner: type[Any], /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, obj: T, owner: type[Any] | None = None, /) -> _Scaled[T]: ...


class ScaledInPlaceMethod(Protocol):
    """The in-place form of a ``ScaledMethod``."""

    @overload
    def __get__(self, obj: None, owner: type[Any], /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, obj: T, owner: type[Any] | None = None, /) -> _ScaledInPlace[T]: ...


def _named(method: Any, name: str, details: str = "") -> Any:
    summary = f"Return ``Tensor.{name}`` of every tensor."
    if name.endswith("_"):
        summary = (
            f"Run ``Tensor.{name}`` on every tensor, also under a lock. Return this container."
        )
    method.__name__, method.__qualname__ = name, f"TensorDictBase.{name}"
    # With the name, this lets pickle find the method, as a process pool needs.
    method.__module__ = "tensordict_core"
    method.__doc__ = inspect.cleandoc(f"{summary}\n{details}")
    return method


def unary(name: str, fusable: bool = True) -> Callable[[T], T]:
    """Return the method that runs ``Tensor.<name>``, in place if the name says so."""
    op = kernel(name, fusable)

    def new(self: Any) -> Any:
        return compute(self, op, (), {})

    def in_place(self: Any) -> Any:
        compute_in_place(self, op, (), {})
        return self

    return cast(Callable[[T], T], _named(in_place if name.endswith("_") else new, name))


def binary(name: str, op: Kernel | None = None) -> BinaryMethod:
    """Return the method that runs ``Tensor.<name>(other)``."""
    chosen = op or kernel(name)

    def method(self: Any, other: Any, *, default: Tensor | str | None = None) -> Any:
        mine, theirs = with_same_keys(self, other, default)
        return compute(mine, chosen, (theirs,), {})

    return cast(BinaryMethod, _named(method, name, _OTHER + _DEFAULT + _RAISES))


def binary_in_place(name: str, op: Kernel | None = None) -> Callable[[T, Any], T]:
    """Return the method that runs ``Tensor.<name>(other)`` in place."""
    chosen = op or kernel(name)

    def method(self: Any, other: Any) -> Any:
        compute_in_place(self, chosen, (other,), {})
        return self

    return cast(Callable[[T, Any], T], _named(method, name, _OTHER + _RAISES))


def scaled(name: str, op: Kernel | None = None) -> ScaledMethod:
    """Return the method that runs ``Tensor.<name>(other, alpha=alpha)``."""
    chosen = op or kernel(name)

    def method(
        self: Any, other: Any, *, alpha: float | None = None, default: Tensor | str | None = None
    ) -> Any:
        mine, theirs = with_same_keys(self, other, default)
        return compute(mine, chosen, (theirs,), {} if alpha is None else {"alpha": alpha})

    return cast(ScaledMethod, _named(method, name, _OTHER + _ALPHA + _DEFAULT + _RAISES))


def scaled_in_place(name: str) -> ScaledInPlaceMethod:
    """Return the method that runs ``Tensor.<name>(other, alpha=alpha)`` in place."""
    op = kernel(name)

    def method(self: Any, other: Any, alpha: float | None = None) -> Any:
        compute_in_place(self, op, (other,), {} if alpha is None else {"alpha": alpha})
        return self

    return cast(ScaledInPlaceMethod, _named(method, name, _OTHER + _ALPHA + _RAISES))


def operator(
    fn: Callable[[Tensor, Any], Any], takes_tensor_scalar: bool = False
) -> Callable[[T, Any], T]:
    """Return the special method that runs ``fn(leaf, other)`` on every tensor."""
    op = Kernel(fn, takes_tensor_scalar=takes_tensor_scalar)

    def method(self: Any, other: Any) -> Any:
        return compute(self, op, (other,), {})

    return method


def logical(fn: Callable[[Tensor, Any], Any]) -> Callable[[T, Any], T]:
    """Act as ``operator``. Between two containers, objects that are all booleans take part."""
    op = Kernel(fn)

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, Node):
            self, other = _with_flags(self), _with_flags(other)
            if isinstance(self, Tensor):
                return fn(self, other)
        return compute(self, op, (other,), {})

    return method


def _with_flags(node: Any) -> Any:
    return node._map(lambda leaf: leaf, objects=lambda column: column._as_flags())


def with_same_keys(mine: Any, theirs: Any, default: Any) -> tuple[Any, Any]:
    """Return two operands with the tensors that only one has left out, or paired by ``default``."""
    if default is None or not isinstance(theirs, Node):
        return mine, theirs
    if isinstance(default, str) and default != "intersection":
        raise ValueError(f"default must be a tensor or 'intersection', got {default!r}")
    return _evened(mine, theirs, default)


def _evened(mine: Any, theirs: Any, default: Any) -> tuple[Any, Any]:
    left, right = dict(mine._parts()), dict(counterparts(mine, theirs))
    for key in {**left, **right}:
        for side, other in ((left, right), (right, left)):
            if key not in side and isinstance(value := other.get(key), (Tensor, Node)):
                if isinstance(default, str) and not is_non_tensor(value):
                    del other[key]
                elif is_branch(value):
                    side[key] = value._select({}, False)
                elif isinstance(value, Tensor):
                    side[key] = torch.as_tensor(default, device=value.device).expand_as(value)
        if is_branch(left.get(key)) and is_branch(right.get(key)):
            left[key], right[key] = _evened(left[key], right[key], default)
    if mine._stack_dim is not None:
        return mine._rebuild(left, mine._device), mine._rebuild(right, theirs._device)
    return mine._rebuild(left, mine._device), theirs._like(right, theirs._batch_size, None, None)
