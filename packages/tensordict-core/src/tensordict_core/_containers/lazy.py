"""A stack that keeps its members apart, so that they can differ in keys and shapes."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    SizeLike,
    as_device,
    as_names,
    as_size,
)
from tensordict_core._base import TensorDictBase
from tensordict_core._containers import lazy_entries, lazy_rows, lazy_writes
from tensordict_core._containers.lazy_builders import StackBuilders
from tensordict_core._containers.lazy_members import MemberList
from tensordict_core._errors import batch_error, locked_error
from tensordict_core._index import EVERYTHING, Index
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._jagged import common_shape
from tensordict_core._kinds import default_is_leaf
from tensordict_core._move import Move, Names, batch_dim, names_or_none
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.pairs import copy_each
from tensordict_core._node.protocol import Entry, Parts, Stub
from tensordict_core._node.walks import levels
from tensordict_core._ops.admission import starts_with
from tensordict_core._ops.writes import Plan
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING, Transfer
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_keys import NestedKey


class _PerMember(list[Entry]):
    """An admitted value that is already cut into one entry for each member."""


class LazyStackedTensorDict(StackBuilders):
    """Several tensordicts seen as one, with one more batch dimension. Nothing is copied.

    Its keys are those that all members have. Reading a leaf stacks it into a new tensor, so writing
    into that tensor reaches no member; ``set_``, ``set_at_`` and the in-place methods do.

    Args:
        *tensordicts: The members. Where their batch sizes differ, that of the stack has a -1.
        stack_dim: The place of the new dimension.
        batch_size: The batch size of the members that an empty stack will get.
        device: The device of an empty stack.
        names: The names of all the batch dimensions.
        stack_dim_name: The name of the new dimension.
        strict_shape: Refuse members whose batch sizes differ.

    Raises:
        RuntimeError: If the members differ in device or in their number of batch dimensions.
        TypeError: If a member is not a tensordict.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, lazy_stack
        >>> rows = lazy_stack([TensorDict(ids=torch.ones(2)), TensorDict(ids=torch.ones(1))])
        >>> rows.get("ids", as_padded_tensor=True)
        tensor([[1., 1.],
                [1., 0.]])
    """

    _stack_dim: int
    _finds_nested_keys = True
    _checks_leaf_membership = True
    # An empty stack has no member to keep its lock and its names.
    _locked_itself = False
    _member_names: Names | None = None

    def __init__(
        self,
        *tensordicts: Any,
        stack_dim: int = 0,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        names: Sequence[str | None] | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> None:
        members = list(tensordicts)
        are_alike = _check_members(members, strict_shape)
        inner = members[0]._batch_size if members else as_size(batch_size)
        self._stack_dim = dim = batch_dim(stack_dim, len(inner) + 1)
        self._stack_dim_name = stack_dim_name
        if not members:
            self._batch_size = Size((*inner[:dim], 0, *inner[dim:]))
            self._device = as_device(device)
        self._hold(members, are_alike)
        if (
            members
            and batch_size is not None
            and as_size(batch_size) not in (inner, self._batch_size)
        ):
            raise RuntimeError(
                f"batch_size={batch_size} is not that of the members, {list(inner)}."
            )
        if members and device is not None and as_device(device) != self._device:
            raise RuntimeError(f"device={device} is not that of the members, {self._device}.")
        if names is not None:
            self._name_dims(names)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    @classmethod
    def _of(cls, members: list[Any], dim: int, name: str | None) -> Self:
        """Build one around members that are known to fit. There is at least one."""
        stack = object.__new__(cls)
        stack._stack_dim, stack._stack_dim_name = dim, name
        stack._hold(members)
        return stack

    @classmethod
    def _adopt(cls, dense: Any) -> Any:
        """Stack the entries ``"0"``, ``"1"`` and so on, if those are the keys."""
        members = [dense._describe(str(at)) for at in range(len(dense._keys()))]
        stackable = members and dense._stack_dim is None and all(map(is_branch, members))
        return cls(*members) if stackable else dense

    def _hold(self, members: list[Any], are_alike: bool = False) -> None:
        """Take ``members``, and the batch size and the device that follow from them."""
        self._stacked_members = members
        dim = self._stack_dim
        if members:
            inner: Sequence[int] = members[0]._batch_size
            for member in () if are_alike else members:
                if member._batch_size != inner:
                    inner = common_shape([member._batch_size for member in members])
                    break
            self._device = members[0]._device
        else:
            inner = self._member_size()
        size = list(inner)
        size.insert(dim, len(members))
        self._batch_size = Size(size)

    def _member_size(self) -> Size:
        """Return the batch size of a member, with -1 where they differ."""
        size, dim = self._batch_size, self._stack_dim
        return size[:dim] + size[dim + 1 :]

    @property
    def tensordicts(self) -> list[Any]:
        """The members. A change to this list is checked, and changes the stack."""
        if type(self._stacked_members) is list and not is_dynamo_compiling():
            self._stacked_members = MemberList(self)
        return self._stacked_members

    @tensordicts.setter
    def tensordicts(self, members: Iterable[Any]) -> None:
        new = list(members)
        self._check_unlocked()
        _check_members(new, False)
        for position, member in enumerate(new):
            self._refuse_cycle(str(position), member)
        if new and len(new[0]._batch_size) < self._stack_dim:
            raise batch_error("a member", self._batch_size, new[0]._batch_size)
        held = self._stacked_members
        list.__setitem__(held, slice(None), new)
        self._packed = None
        self._hold(held)

    def _takes_as_it_is(self, member: Any) -> bool:
        """Tell whether a member can replace another with no change to the stack's own state."""
        self._check_unlocked()
        self._refuse_cycle("a member", member)
        fits = is_branch(member) and member._batch_size == self._member_size()
        return fits and member._device == self._device and self._packed is None

    @property
    def stack_dim(self) -> int:
        """The batch dimension that counts the members."""
        return self._stack_dim

    @property
    def stack_dim_name(self) -> str | None:
        """The name of that dimension."""
        return self._stack_dim_name

    @stack_dim_name.setter
    def stack_dim_name(self, name: str | None) -> None:
        names = list(self._names or [None] * len(self._batch_size))
        names[self._stack_dim] = name
        self._check_names(as_names(names, len(names)))
        self._stack_dim_name = name

    def insert(self, index: int, tensordict: Any) -> None:
        """Add a member.

        Args:
            index: The position before which it goes, as in a list.
            tensordict: The new member, which is held by reference.

        Raises:
            RuntimeError: If the stack is locked.
            TypeError: If it is not a tensordict.
            ValueError: If its batch size or its device is not that of the others.
        """
        self._add_members(index, [tensordict])

    def append(self, tensordict: Any) -> None:
        """Add a member at the end. The errors are those of ``insert``.

        A parent does not grow with it, and refuses to move rows until its batch size fits again.

        Args:
            tensordict: The new member, which is held by reference.

        Examples:
            >>> from tensordict import TensorDict, lazy_stack
            >>> steps = lazy_stack([TensorDict(reward=1)])
            >>> steps.append(TensorDict(reward=2))
            >>> steps["reward"]
            tensor([1, 2])
        """
        self._add_members(len(self._stacked_members), [tensordict])

    def extend(self, tensordict: Iterable[Any] | TensorDictBase) -> None:
        """Add members at the end, all or none. The errors are those of ``insert``.

        Args:
            tensordict: The members, or a tensordict whose rows along ``stack_dim`` they are.
        """
        new = tensordict._unbind(self._stack_dim) if is_branch(tensordict) else list(tensordict)
        self._add_members(len(self._stacked_members), new)

    def _add_members(self, position: int, new: list[Any]) -> None:
        self._check_unlocked()
        members, dim, size = self._stacked_members, self._stack_dim, self._batch_size
        _check_members(new, False)
        inner = self._member_size()
        for member in new:
            self._refuse_cycle(str(position), member)
            sizes = member._batch_size
            fits = len(sizes) == len(inner) and starts_with(sizes, inner)
            if (members or inner) and not fits:
                raise ValueError(
                    f"Batch sizes in tensordicts differs: stack has {inner}, new one has {sizes}."
                )
            if members and member._device != self._device:
                raise ValueError(f"Devices differ: stack has {self._device}, not {member._device}.")
        count = len(members)
        list.__setitem__(members, slice(position, position), new)
        self._packed = None
        if count:
            self._batch_size = Size((*size[:dim], len(members), *size[dim + 1 :]))
        else:
            self._hold(members)

    def get_nestedtensor(
        self, key: NestedKey, default: Any = NO_DEFAULT, *, layout: torch.layout | None = None
    ) -> Any:
        """Return a leaf as a nested tensor with one row per member.

        Args:
            key: A string, or a tuple of them for a nested entry.
            default: What to return for a missing key.
            layout: That of the result. By default, ``torch.strided``.

        Raises:
            KeyError: If the key is missing and there is no default.
            RuntimeError: If the stack dimension is not the first.
        """
        if self._stack_dim:
            raise RuntimeError(
                "Because nested tensors can only be stacked along their first dimension, "
                "LazyStackedTensorDict.get_nestedtensor can only be called when the stack_dim is 0."
            )
        return self.get(key, default, as_nested_tensor=True, layout=layout or torch.strided)

    def numel(self) -> int:
        """Return the number of rows, also where the members differ in batch size."""
        if -1 in self._batch_size:
            return sum(member.numel() for member in self._stacked_members)
        return super().numel()

    def _reshape(self, lengths: list[int]) -> Self:
        # This also joins members that differ in batch size.
        is_ragged = -1 in self._batch_size and lengths == [-1]
        return self.flatten() if is_ragged else super()._reshape(lengths)

    def flatten(
        self, start_dim: int | None = None, end_dim: int | None = None, *, inplace: bool = False
    ) -> Self:
        """Merge batch dimensions. From the stack dimension on, they may vary between members.

        Args:
            start_dim: The first dimension to merge. By default, the first of all.
            end_dim: The last dimension to merge. By default, the last of all.
            inplace: As in :meth:`TensorDictBase.flatten`.

        Raises:
            IndexError: If a dimension is not a batch dimension, or the end precedes the start.
        """
        ndim, dim = len(self._batch_size), self._stack_dim
        end = batch_dim(-1 if end_dim is None else end_dim, ndim)
        if (
            inplace
            or batch_dim(start_dim or 0, ndim) != dim
            or -1 not in self._batch_size[dim : end + 1]
        ):
            return super().flatten(start_dim, end_dim, inplace=inplace)
        merged = [member.flatten(dim, end - 1) for member in self._stacked_members]
        return self._of([row for member in merged for row in member._unbind(dim)], dim, None)

    if not TYPE_CHECKING:  # Type checkers go by the overloads of the general method.

        def __getitem__(self, index):
            members = self._stacked_members
            if self._stack_dim == 0 and type(index) is not tuple:
                if type(index) is int and -len(members) <= index < len(members):
                    return members[index]
                index = lazy_rows.allow_backwards(index, len(members))
            return super().__getitem__(index)

    def __iter__(self) -> Iterator[Self]:
        return super().__iter__() if self._stack_dim else iter(self._members())

    # Names and locks live in the members

    @property
    def _names(self) -> Names | None:
        members, dim = self._stacked_members, self._stack_dim
        inner = members[0]._names if members else self._member_names
        if inner is None and self._stack_dim_name is None:
            return None
        inner = inner or (None,) * (len(self._batch_size) - 1)
        return (*inner[:dim], self._stack_dim_name, *inner[dim:])

    @_names.setter
    def _names(self, names: Names | None) -> None:
        dim = self._stack_dim
        self._stack_dim_name = None if names is None else names[dim]
        inner = names and names_or_none(names[:dim] + names[dim + 1 :])
        if not self._stacked_members:
            self._member_names = inner
        for member in self._stacked_members:
            member._set_names(inner)

    @property
    def _locked(self) -> bool:
        members = self._stacked_members
        if not members:
            return self._locked_itself
        return members[0]._locked and all(member._locked for member in members)

    @_locked.setter
    def _locked(self, value: bool) -> None:
        self._locked_itself = value

    def _is_held(self, apart_from: weakref.ref[Any] | None = None) -> bool:
        if super()._is_held(apart_from):
            return True
        # A stack that only shows the locked members of another has no lock of its own to lift.
        members = self._stacked_members
        return not self._locked_itself and self._locked and any(m._is_held() for m in members)

    def _unlock(self) -> None:
        if not self._locked_itself and not self._is_held():
            for member in self._stacked_members:
                if not member._is_held():
                    member._unlock()
        super()._unlock()

    # The storage protocol

    def _keys(self) -> Collection[str]:
        return lazy_entries.common_keys(self)

    def _get(self, key: str) -> Entry | None:
        return lazy_entries.stack_of(
            self, key, [member._get(key) for member in self._stacked_members]
        )

    def _lookup(self, path: Sequence[str]) -> Entry | None:
        values = self._stacked_members
        try:
            # Level by level through plain dictionaries, which spares a call for each member.
            for key in path:
                values = [value._data.get(key) for value in values]
        except AttributeError:
            values = [member._lookup(path) for member in self._stacked_members]
        return lazy_entries.stack_of(self, path[-1], values)

    def _describe(self, key: str) -> Entry | Stub | None:
        return lazy_entries.describe(self, key)

    def _skeleton(self) -> dict[str, Entry]:
        keys = self._keys()
        first = self._stacked_members[0]._skeleton() if keys else {}
        return {key: self._describe(key) if is_branch(first[key]) else first[key] for key in keys}

    def _by_member(self, value: Any) -> list[Any] | None:
        """Return the items of a list or a nested tensor that has one entry for each member."""
        if self._stack_dim or not self._stacked_members:
            return None
        if isinstance(value, Tensor) and value.is_nested:
            value = list(value.unbind(0))
        if not isinstance(value, list) or len(value) != len(self._stacked_members):
            return None
        return value if all(isinstance(item, (Tensor, Node, str)) for item in value) else None

    def _admit(self, key: str, value: Any, transfer: Transfer) -> Entry:
        items = self._by_member(value)
        if items is None:
            return super()._admit(key, value, transfer)
        pairs = zip(self._stacked_members, items, strict=True)
        return _PerMember([member._admit(key, item, transfer) for member, item in pairs])

    def _as_source(self, values: Mapping[Any, Any], size: Size) -> Any:
        columns: list[Any] = list(map(self._by_member, values.values()))
        if size != self._batch_size or not any(columns):
            return super()._as_source(values, size)
        for at, (key, value) in enumerate(values.items()):
            if columns[at] is None:
                whole = super()._as_source({key: value}, size)
                columns[at] = [row.get(key) for row in whole._unbind(0)]
        rows = [
            member._as_source(dict(zip(values, row, strict=True)), member._batch_size)
            for member, *row in zip(self._stacked_members, *columns, strict=True)
        ]
        return LazyStackedTensorDict._of(rows, 0, None)

    def _put(self, key: str, value: Entry) -> None:
        members, dim = self._stacked_members, self._stack_dim
        if not members:
            raise RuntimeError(f"Cannot store {key!r} in a lazy stack that has no member.")
        if isinstance(value, _PerMember):
            rows: Sequence[Entry] = value
        elif isinstance(value, UnbatchedTensor):
            rows = [value] * len(members)
        elif type(value) is Tensor and not (torch.is_grad_enabled() or value.is_nested):
            rows = value.unbind(dim)
        elif isinstance(value, Tensor):
            # Unlike the results of ``unbind``, these may be changed in place under autograd.
            before: Any = (EVERYTHING,) * dim
            rows = [value[(*before, at) if dim else at] for at in range(len(members))]
        else:
            rows = value._unbind(dim)
        inner = self._member_size()
        # The rows of a tensor that fits the stack fit the members that are as it took them.
        plain = containers.dense if type(value) is Tensor else None
        if plain is None:
            _refuse_cycles(key, members, rows)
        entries = []
        for member, row in zip(members, rows, strict=True):
            if member._locked:
                raise locked_error()
            if (
                type(member) is not plain
                or member._batch_size != inner
                or member._device != self._device
            ):
                row = member._admit(key, row, BLOCKING)
            entries.append(row)
        for member, entry in zip(members, entries, strict=True):
            member._put(key, entry)

    def _drop(self, key: str) -> None:
        for member in self._stacked_members:
            if key in member._keys():
                member._drop(key)

    def _parts(self) -> Parts:
        return dict(enumerate(self._stacked_members))

    def _members(self) -> list[Any]:
        return list(self._stacked_members)

    def _rebuild(self, parts: Parts, device: torch.device | None) -> Self:
        if parts:
            return self._of(list(parts.values()), self._stack_dim, self._stack_dim_name)
        dim, inner = self._stack_dim, self._member_size()
        return type(self)(
            stack_dim=dim, batch_size=inner, device=device, stack_dim_name=self._stack_dim_name
        )

    # The kernels that would otherwise stack the leaves

    def _rebatch(self, move: Move) -> Any:
        return lazy_rows.rebatch(self, move)

    def _read(self, index: Index) -> Any:
        return lazy_rows.read(self, index.over(self._batch_size))

    def _cut(self, dim: int, lengths: Sequence[int] | None) -> list[Any]:
        return lazy_rows.cut(self, dim, lengths)

    def _is_even(self) -> bool:
        """Tell whether a dense copy would hold everything."""
        return lazy_entries.is_even(self)

    def _stacked_if_plain(self) -> Any | None:
        members = self._stacked_members
        return lazy_entries.plainly_stacked(members, self._stack_dim, self._stack_dim_name)

    def _rows_from(self, value: Any, rows: Index) -> Any:
        item, rest = lazy_rows.split_index(rows, self._stack_dim)
        if type(value) is dict and type(item) is int and not rest:
            # Looking at the entries of all members would cost more with each.
            return self._stacked_members[item]._as_source(value, rows.size)
        return super()._rows_from(value, rows)

    def _write_plainly(self, index: Index, value: Any, non_blocking: bool) -> bool:
        return lazy_writes.write_members(self, index, value, non_blocking)

    def _set_in_place(self, key: str, value: Any, non_blocking: bool, may_add: bool) -> None:
        members, dim = self._stacked_members, self._stack_dim
        if (
            type(value) is Tensor
            and not value.is_nested
            and value.shape[dim:][:1] == (len(members),)
        ):
            targets = [member._data and member._data.get(key) for member in members]
            if copy_each(targets, value.unbind(dim), non_blocking):
                return
        super()._set_in_place(key, value, non_blocking, may_add)

    def _write_leaf(self, key: str, rows: Index, value: Any, non_blocking: bool) -> None:
        if not lazy_writes.write_one_member(self, key, rows, value, non_blocking):
            super()._write_leaf(key, rows, value, non_blocking)

    def _plan(self, index: Index, source: Any, plan: Plan) -> None:
        lazy_writes.plan_rows(self, index, source, plan)

    def _plan_entry(self, key: str, index: Index, value: Any, plan: Plan, aligned: bool) -> None:
        lazy_writes.plan_entry(self, key, index, value, plan, aligned)

    def _resize(self, source: Any) -> None:
        dim, members = self._stack_dim, self._stacked_members
        if len(source._batch_size) <= dim:
            raise batch_error("the update", self._batch_size, source._batch_size)
        rows = [row.clone() for row in source._unbind(dim)]
        pairs = zip(members, rows, strict=False)
        grows = len(rows) > len(members) and all(a._batch_size == b._batch_size for a, b in pairs)
        self._hold([*members, *rows[len(members) :]] if grows else rows)


def _refuse_cycles(key: str, members: list[Any], rows: Sequence[Entry]) -> None:
    """Raise if any of the rows holds any of the members. Each row is walked once."""
    branches = [row for row in rows if is_branch(row)]
    if is_dynamo_compiling():  # It has no ids of new objects.
        for member, row in itertools.product(members, branches):
            member._refuse_cycle(key, row)
        return
    held = {id(member._unwrapped()) for member in members}
    for row in branches:
        for level in levels(row):
            if id(level._unwrapped()) in held:
                level._refuse_cycle(key, row)


def _check_members(members: list[Any], strict_shape: bool) -> bool:
    """Raise unless they can be stacked, and tell whether they have one batch size."""
    for kind in set(map(type, members)):
        if default_is_leaf(kind):
            raise TypeError(
                f"Expected new value to be TensorDictBase instance, not {kind.__name__}."
            )
    if not members:
        return True
    first, device, are_alike = members[0]._batch_size, members[0]._device, True
    for member in members:
        if (size := member._batch_size) != first:
            are_alike = False
            if strict_shape or len(size) != len(first):
                raise RuntimeError(
                    f"batch sizes in tensordicts differs: {list(first)} and {list(size)} are not "
                    "congruent batch sizes."
                )
        if member._device != device:
            raise RuntimeError(f"devices differ, got {device} and {member._device}")
    return are_alike


containers.lazy = LazyStackedTensorDict
register_pytree(LazyStackedTensorDict)
