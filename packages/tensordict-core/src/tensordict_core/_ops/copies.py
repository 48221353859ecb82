"""Copies of a container, and new containers modelled on one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Size, Tensor

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    NoDefault,
    SizeLike,
    as_device,
    as_dims,
    as_names,
    as_size,
)
from tensordict_core._kinds import is_tensor_class
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.overlap import has_addresses
from tensordict_core._node.pairs import clone_each
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.sharing import sharing_all_or_nothing, view_of_objects
from tensordict_core._ops.apply import Apply
from tensordict_core._ops.device import Device
from tensordict_core._ops.join import Join
from tensordict_core._registry import containers
from tensordict_core._torch_private import is_compiling
from tensordict_core._unbatched import UnbatchedTensor, for_batch
from tensordict_core._values import in_full_precision
from tensordict_keys import key_path, key_tree


class Copies(Join, Device, Apply):
    """The results are unlocked."""

    def clone(
        self, recurse: bool = True, *, memory_format: torch.memory_format | None = None
    ) -> Self:
        """Return a copy that shares nothing with this container. Python objects are deep-copied.

        Args:
            recurse: If false, act as ``copy``.
            memory_format: As in ``Tensor.clone``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.ones(2))
            >>> td.clone().zero_()["x"], td["x"]
            (tensor([0., 0.]), tensor([1., 1.]))
        """
        if not recurse:
            return self._copy()
        if memory_format is None:
            twin = self._packed.clone(self) if self._packed and has_addresses() else None
            return self._cloned(_deep_copy) if twin is None else twin
        return self._map(
            lambda leaf: leaf.clone(memory_format=memory_format), NO_DEFAULT, _deep_copy
        )

    def _cloned(self, objects: Callable[[Any], Any]) -> Self:
        leaves: list[Tensor] = []
        copies: list[tuple[Any, Any]] = []
        if not self._remote and not is_compiling():
            self._collect(leaves, copies)
            if not copies and ORDINARY.issuperset(map(type, leaves)):
                # ``next`` takes the old leaf as a default that it never needs.
                return self._map(partial(next, iter(clone_each(leaves))), NO_DEFAULT, objects)
        return self._map(torch.clone, NO_DEFAULT, objects)

    def copy(self) -> Self:
        """Return a new tree of containers over the same leaves."""
        return self._copy()

    def to_tensordict(self, *, retain_none: bool | None = None) -> Any:
        """Return a copy as a plain ``TensorDict``, at every level and whatever the backend.

        Args:
            retain_none: Store the fields of a tensorclass that are ``None`` as entries.

        Raises:
            RuntimeError: If the members of a lazy stack differ in their keys, or in the shape of
                a leaf.
        """
        if (dense := self._stacked_if_plain()) is not None:
            return dense
        node = self._snapshot()
        fresh = self._stack_dim is not None or self._reads_are_copies()
        entries = {}
        for key, value in node._dense_entries().items():
            if isinstance(value, Tensor):
                entries[key] = value if fresh else value.clone()
            else:
                entries[key] = (
                    Copies.to_tensordict(value, retain_none=retain_none)
                    if is_branch(value)
                    else value._copy()
                )
        if retain_none:
            for key in self._unset_fields():
                entries[key] = containers.shared_object(None, batch_size=self._batch_size)
        return containers.dense._of(entries, self._batch_size, self._device, self._names)

    def contiguous(self, *, canonical: bool = False, inplace: bool = False) -> Self:
        """Return a dense container of contiguous tensors. Those that already are, are shared.

        Args:
            canonical: Also copy a tensor that has odd strides in dimensions of size one.
            inplace: Replace the leaves of this container, and return it.
        """
        if inplace and not canonical and self.is_contiguous():
            return self
        fn = _canonical if canonical else Tensor.contiguous
        if inplace:
            return self._become(self._map(fn, NO_DEFAULT, _contiguous_objects))
        are_kept: list[bool] = []

        def contiguous_objects(column: Any) -> Any:
            new = column._contiguous()
            are_kept.append(new is column)
            return new

        result = self._stacked(fn, contiguous_objects)
        if are_kept and self._data and (canonical or not (all(are_kept) and self.is_contiguous())):
            result = sharing_all_or_nothing(self, result)
        return result

    def is_contiguous(self) -> bool:
        """Tell whether every entry is stored as one contiguous tensor in memory."""
        if self._remote or self._stack_dim is not None:
            return False
        return all(value.is_contiguous() for value in self._entries().values())

    def as_tensor(self) -> Self:
        """Return a tree in which each leaf that has an ``as_tensor`` method is what that gives."""
        plain = self._map(
            lambda leaf: getattr(leaf, "as_tensor", lambda: leaf)(), objects=view_of_objects
        )
        return plain._locked_like(self)

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: SizeLike | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        names: Sequence[str | None] | NoDefault | None = NO_DEFAULT,
    ) -> Self:
        """Return a container like this one that holds no tensor.

        Args:
            recurse: Keep the nested levels and the non-tensor entries.
            batch_size: That of the result, if it is another. The names are then dropped.
            device: That of the result, if it is another.
            names: Those of the result, if they are others.
        """
        target = self._device if device is NO_DEFAULT else as_device(device)
        size = self._batch_size if batch_size is None else as_size(batch_size)
        if size == self._batch_size:
            result = self._emptied(recurse, target)
        else:
            result = self._emptied(recurse, target)._stacked()
            result._set_batch_size(size)
        if names is not NO_DEFAULT:
            result._set_names(as_names(names, len(size)))
        return result

    def _emptied(self, recurse: bool, device: torch.device | None) -> Self:
        parts = {}
        if recurse or self._stack_dim is not None:
            for key, value in self._layout().items():
                if type(value) is not Tensor and isinstance(value, Copies):
                    parts[key] = (
                        value._copy() if value._is_objects else value._emptied(recurse, device)
                    )
        return self._rebuild(parts, device)

    def new_zeros(self, *size: SizeLike, **options: Any) -> Self:
        """Return the same tree under the batch size ``size``, filled with zeros.

        Each leaf keeps its feature dimensions. Objects that differ by row become ``None``.

        Args:
            *size: The batch size, as integers or one sequence.
            **options: ``dtype``, ``device``, ``requires_grad``, ``layout`` and ``pin_memory``, as
                in ``Tensor.new_zeros``; and ``empty_lazy``, to leave lazy stacks without entries.
        """
        return self._new("new_zeros", Size(as_dims(size)), (), **options)

    def new_ones(self, *size: SizeLike, **options: Any) -> Self:
        """Act as ``new_zeros``, with ones."""
        return self._new("new_ones", Size(as_dims(size)), (), **options)

    def new_empty(self, *size: SizeLike, **options: Any) -> Self:
        """Act as ``new_zeros``, and leave the memory as it comes."""
        return self._new("new_empty", Size(as_dims(size)), (), **options)

    def new_full(self, size: SizeLike, fill_value: Any, **options: Any) -> Self:
        """Act as ``new_zeros``, with ``fill_value``."""
        return self._new("new_full", as_size(size), (fill_value,), **options)

    def new_tensor(
        self,
        data: Any,
        *,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        pin_memory: bool | None = None,
    ) -> Self:
        """Return the same tree with a copy of ``data`` in each leaf, in that leaf's dtype.

        The shape of ``data`` is the batch size. A tensordict as ``data`` is matched by key. The
        keywords are those of ``Tensor.new_tensor``.
        """
        if not isinstance(data, Node):
            data = torch.as_tensor(in_full_precision(data))

        def copy(leaf: Any, source: Tensor = data) -> Tensor:
            new = source.detach().to(target or source.device, dtype or leaf.dtype, copy=True)
            return (new.pin_memory() if pin_memory else new).requires_grad_(requires_grad)

        target = data.device if device is NO_DEFAULT else as_device(device)
        if isinstance(data, Tensor):
            return self.apply(copy, batch_size=data.shape, device=target, filter_empty=False)
        keys = [*self.keys(True, True, is_tensor_class), *dict(data.non_tensor_items(True))]
        model: Self = data._select(key_tree(keys), True)
        return model.named_apply(
            lambda key, source: copy(self._look_at(key_path(key)), source),
            nested_keys=True,
            device=target,
            filter_empty=False,
        )

    def _new(
        self,
        method: str,
        size: Size,
        arguments: tuple[Any, ...],
        *,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        layout: torch.layout = torch.strided,
        pin_memory: bool | None = None,
        empty_lazy: bool = False,
    ) -> Self:
        target = self._device if device is NO_DEFAULT else as_device(device)
        given = {"dtype": dtype, "device": target, "pin_memory": pin_memory}
        # Each keyword that torch has to parse costs as much as a small leaf.
        options: dict[str, Any] = {name: value for name, value in given.items() if value}
        with_layout, create = {**options, "layout": layout}, getattr(Tensor, method)

        def make(leaf: Tensor, shape: Sequence[int]) -> Tensor:
            keywords = options if leaf.layout is layout else with_layout
            new: Tensor = create(leaf, shape, *arguments, **keywords)
            return new.requires_grad_() if requires_grad else new

        result: Self = self._modelled(make, len(self._batch_size), size, target, empty_lazy)
        return result

    def _modelled(
        self,
        make: Callable[[Tensor, Sequence[int]], Tensor],
        ndim: int,
        size: Size,
        device: torch.device | None,
        empty_lazy: bool,
    ) -> Any:
        """Return the tree with ``size`` in place of its first ``ndim`` batch dimensions."""
        old, dim = self._batch_size, self._stack_dim
        batch_size = Size((*size, *old[ndim:]))
        if dim is not None and dim >= ndim:
            members = [m._emptied(False, device) if empty_lazy else m for m in self._members()]
            members = [member._modelled(make, ndim, size, device, empty_lazy) for member in members]
            return self._restack(members, dim - ndim + len(size), None)
        if dim is not None and empty_lazy:
            place = max(dim - ndim + len(size), 0)
            if not size or not size[place]:
                return self._like({}, batch_size, device, None)
            inner = Size((*batch_size[:place], *batch_size[place + 1 :]))
            members = [containers.dense._of({}, inner, device, None) for _ in range(size[place])]
            return self._restack(members, place, None)
        entries: dict[str, Any] = {}
        lengths = tuple(size)
        for key, value in self._dense_entries().items():
            if type(value) is not Tensor and isinstance(value, UnbatchedTensor):
                entries[key] = for_batch(value.to(device, copy=True), batch_size)
            elif isinstance(value, Tensor):
                entries[key] = make(value, lengths + tuple(value.shape)[ndim:])
            else:
                entries[key] = value._modelled(make, ndim, size, device, empty_lazy)
        extra = len(size) - ndim
        kept = self._names is not None and (extra == 0 or size[max(extra, 0) :] == old[:ndim])
        names = (*[None] * extra, *(self._names or ())) if kept else None
        return self._like(entries, batch_size, device, names)


def _deep_copy(column: Any) -> Any:
    return column._deep_copy()


def _contiguous_objects(column: Any) -> Any:
    return column._contiguous()


def _canonical(leaf: Tensor) -> Tensor:
    if leaf.is_nested or leaf.stride() == torch.empty(leaf.shape, device="meta").stride():
        return leaf.contiguous()
    return leaf.clone(memory_format=torch.contiguous_format)
