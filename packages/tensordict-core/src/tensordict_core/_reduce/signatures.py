"""What a type checker knows of the methods that the factories make.

At run time each is a plain function. Here it is a descriptor, so that the result keeps the class
of the container, and ``reduce=True`` is seen to give a tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from tensordict_core._reduce.run import Dims, KeyTransform

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
PerLeaf: TypeAlias = Literal[False] | None


class BoundTotal(Protocol[T_co]):
    @overload
    def __call__(
        self,
        dim: Dims = ...,
        keepdim: bool = ...,
        *,
        dtype: torch.dtype | None = ...,
        reduce: PerLeaf = ...,
        key_transform: KeyTransform = ...,
    ) -> T_co: ...
    @overload
    def __call__(
        self,
        dim: Dims = ...,
        keepdim: bool = ...,
        *,
        dtype: torch.dtype | None = ...,
        reduce: Literal[True],
    ) -> Tensor: ...


class BoundSpread(Protocol[T_co]):
    @overload
    def __call__(
        self,
        dim: Dims = ...,
        keepdim: bool = ...,
        *,
        correction: float = ...,
        reduce: PerLeaf = ...,
        key_transform: KeyTransform = ...,
    ) -> T_co: ...
    @overload
    def __call__(
        self,
        dim: Dims = ...,
        keepdim: bool = ...,
        *,
        correction: float = ...,
        reduce: Literal[True],
    ) -> Tensor: ...


class BoundLimit(Protocol[T_co]):
    @overload
    def __call__(self, dim: Dims = ..., keepdim: bool = ..., *, reduce: PerLeaf = ...) -> T_co: ...
    @overload
    def __call__(
        self, dim: Dims = ..., keepdim: bool = ..., *, reduce: Literal[True]
    ) -> Tensor: ...


class BoundExtreme(Protocol[T_co]):
    @overload
    def __call__(self, dim: None = ..., *, reduce: PerLeaf = ...) -> T_co: ...
    @overload
    def __call__(
        self, dim: Dims = ..., keepdim: bool = ..., *, return_indices: Literal[False]
    ) -> T_co: ...
    @overload
    def __call__(
        self,
        dim: Dims = ...,
        keepdim: bool = ...,
        *,
        reduce: bool | None = ...,
        return_indices: bool = ...,
    ) -> Any: ...


class BoundRunningExtreme(Protocol[T_co]):
    @overload
    def __call__(self, dim: int, *, return_indices: Literal[False]) -> T_co: ...
    @overload
    def __call__(
        self, dim: int, *, reduce: bool | None = ..., return_indices: bool = ...
    ) -> Any: ...


class BoundTruth(Protocol[T_co]):
    @overload
    def __call__(self, dim: None = ...) -> bool: ...
    @overload
    def __call__(self, dim: int | Sequence[int]) -> T_co: ...


class Total(Protocol):
    def __get__(self, obj: T, owner: type | None = ...) -> BoundTotal[T]: ...


class Spread(Protocol):
    def __get__(self, obj: T, owner: type | None = ...) -> BoundSpread[T]: ...


class Limit(Protocol):
    def __get__(self, obj: T, owner: type | None = ...) -> BoundLimit[T]: ...


class Extreme(Protocol):
    def __get__(self, obj: T, owner: type | None = ...) -> BoundExtreme[T]: ...


class RunningExtreme(Protocol):
    def __get__(self, obj: T, owner: type | None = ...) -> BoundRunningExtreme[T]: ...


class Truth(Protocol):
    def __get__(self, obj: T, owner: type | None = ...) -> BoundTruth[T]: ...
