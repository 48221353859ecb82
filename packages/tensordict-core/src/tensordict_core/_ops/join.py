"""Joins several containers into one, key by key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from tensordict_core._errors import ExclusiveKeysError, MixedKindsError, blame
from tensordict_core._index import EVERYTHING, parse_index, whole
from tensordict_core._jagged import cat_nested, leaf_shape
from tensordict_core._kinds import class_of, is_tensor_class
from tensordict_core._move import Names, batch_dim
from tensordict_core._node.kernels import Node, check_container, is_branch
from tensordict_core._node.pairs import write_plainly
from tensordict_core._node.protocol import ORDINARY, Entry
from tensordict_core._ops.writes import Writes
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor, for_batch
from tensordict_core._values import among_objects

if TYPE_CHECKING:
    from tensordict_core import LazyStackedTensorDict

T = TypeVar("T")
_STACK, _CAT = torch.stack, torch.cat
_LARGE_LEAF = 4096


class Join(Writes):
    """Several containers into one. The result has the class of the first."""

    @classmethod
    def stack(cls, input: Sequence[T], dim: int = 0, *, out: T | None = None) -> T:
        """Stack containers along a new batch dimension, as ``torch.stack`` does.

        Args:
            input: Containers with the same batch size, keys and shapes.
            dim: Where the new dimension goes.
            out: A container to write the result into.

        Raises:
            RuntimeError: If the inputs differ in batch size, keys or shapes.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> torch.stack([TensorDict(step=0), TensorDict(step=1)])["step"]
            tensor([0, 1])
        """
        items = _checked(input, "stack")
        target: Any = out
        if not isinstance(items[0], Join):
            return cast(T, torch.stack(items, dim, out=target))
        dim = batch_dim(dim, len(items[0]._batch_size) + 1)
        if out is not None:
            check_container(out, "out")
        result: T = items[0]._stack(items, dim) if out is None else target._stack_into(items, dim)
        return result

    @classmethod
    def cat(cls, input: Sequence[T], dim: int = 0, *, out: T | None = None) -> T:
        """Concatenate containers along a batch dimension, as ``torch.cat`` does.

        Args:
            input: Containers with the same keys, that differ in shape only along ``dim``.
            dim: The batch dimension.
            out: A container to write the result into.

        Raises:
            RuntimeError: If the inputs differ in keys, or in another dimension.
        """
        items = _checked(input, "concatenate")
        if not isinstance(items[0], Join):
            return cast(T, torch.cat(items, dim, out=cast(Any, out)))
        dim = batch_dim(dim, len(items[0]._batch_size), "dim must be in the range of the batch")
        if isinstance(out, Node):
            _check_out(out, cat_size(items, dim), "cat")
        result: T = items[0]._cat(items, dim)._into(out)
        return result

    @classmethod
    def lazy_stack(
        cls,
        input: Sequence[Any],
        dim: int = 0,
        *,
        out: Any = None,
        device: Any = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> LazyStackedTensorDict | Any:
        """Stack containers without a copy. They may differ in keys and shapes.

        Args:
            input: The members. Tensors are stacked at once, and tensorclasses keep their class.
            dim: Where the new dimension goes.
            out: A container to write the result into.
            device: A device to move the members to.
            stack_dim_name: The name of the new dimension.
            strict_shape: Refuse members whose batch sizes differ.

        Raises:
            RuntimeError: If the members differ in device or in their number of batch dimensions.
        """
        items = _checked(input, "stack")
        if not isinstance(items[0], Join):
            return torch.stack(items, dim, out=out)
        if device is not None:
            items = [item.to(device) for item in items]
        result = items[0]._stack_lazily(items, dim, stack_dim_name, strict_shape)
        return result._into(out)

    @classmethod
    def maybe_dense_stack(
        cls, input: Sequence[Any], dim: int = 0, *, out: Any = None, strict: bool = False
    ) -> Any:
        """Act as ``stack``, but stack lazily each level whose keys or shapes differ.

        With ``strict``, such a level is an error after all.
        """
        items = _checked(input, "stack")
        if strict or not isinstance(items[0], Join):
            return cls.stack(items, dim, out=out)
        dim = batch_dim(dim, len(items[0]._batch_size) + 1)
        return items[0]._stack(items, dim, lazily_if_needed=True)._into(out)

    def _stack_lazily(
        self, items: list[Any], dim: int, name: str | None = None, strict_shape: bool = False
    ) -> Any:
        return containers.lazy(
            *items, stack_dim=dim, stack_dim_name=name, strict_shape=strict_shape
        )

    def _stack_into(self, items: list[Any], dim: int) -> Any:
        size = items[0]._batch_size
        size = Size((*size[:dim], len(items), *size[dim:]))
        _check_out(self, size, "stacked")
        if self._data and not is_compiling() and _has_large_leaves(items[0]):
            rows = [parse_index((*[EVERYTHING] * dim, at), size) for at in range(len(items))]
            if write_plainly([(self, *pair) for pair in zip(rows, items)], False, exact=True):
                return self
        if self._stack_dim != dim:
            return items[0]._stack(items, dim, self._stack_dim is not None)._into(self)
        self._write(whole(size), containers.lazy(*items, stack_dim=dim), may_add=True)
        return self

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        """Stack ``items``, of which this container is the first."""
        old = self._batch_size
        same_size = [item._batch_size for item in items].count(old) == len(items)
        if same_size and (inner := _shared_stack_dim(items)) is not None:
            groups = zip(*[item._members() for item in items], strict=True)
            place = dim if dim <= inner else dim - 1
            members = [group[0]._stack(list(group), place, lazily_if_needed) for group in groups]
            return self._restack(members, inner + (dim <= inner), self._name_of(inner))
        if lazily_if_needed and not (same_size and _stack_densely(items)):
            return self._stack_lazily(items, dim)
        if not same_size:
            sizes = [list(item._batch_size) for item in items]
            raise RuntimeError(
                f"stacking tensordicts requires them to have congruent batch sizes, got {sizes}"
            )
        lengths = list(old)
        lengths.insert(dim, len(items))
        return self._joined(items, _STACK, dim, Size(lengths), lazily_if_needed)

    def _cat(self, items: list[Any], dim: int) -> Any:
        """Concatenate ``items``, of which this container is the first."""
        size = cat_size(items, dim)
        inner = self._stack_dim
        if size[dim] and dim in [item._stack_dim for item in items]:
            members = [row for item in items for row in item._unbind(dim)]
            device = _common_device(items)
            copies = [member._map(torch.clone, device) for member in members]
            return self._restack(copies, dim, self._name_of(dim))
        if inner is not None and _shared_stack_dim(items) == inner and size[inner]:
            groups = zip(*[item._members() for item in items], strict=True)
            members = [group[0]._cat(list(group), dim - (dim > inner)) for group in groups]
            return self._restack(members, inner, self._name_of(inner))
        return self._joined(items, _CAT, dim, size)

    def _joined(
        self, items: list[Any], join: Any, dim: int, size: Size, lazily_if_needed: bool = False
    ) -> Any:
        """Join levels that are known to give the batch size ``size``, key by key."""
        rows = [item._data or item._dense_entries() for item in items]
        entries, old, dense = rows[0].copy(), self._batch_size, containers.dense
        for row in rows:
            if len(row) != len(entries):
                raise _exclusive_error(rows, join)
        for key, first in entries.items():
            values, joined = [], None
            try:
                for row in rows:
                    values.append(row[key])
            except KeyError:
                raise _exclusive_error(rows, join) from None
            if type(first) is Tensor or type(first) in ORDINARY:
                try:
                    joined = join(values, dim) if dim else join(values)
                    if join is _CAT and joined.shape[dim] != size[dim]:
                        joined = None  # An unbatched tensor is among them.
                except (RuntimeError, TypeError):
                    pass  # They are nested, or the long way says what is wrong.
            elif type(first) is dense and first._batch_size == old and not lazily_if_needed:
                for value, item in zip(values, items):
                    if type(value) is not dense or value._batch_size != item._batch_size:
                        break
                else:
                    joined = _under_key(key, first._joined, values, join, dim, size)
            if joined is None and join is _CAT:
                joined = _under_key(key, _cat_entries, values, dim, size)
            elif joined is None:
                joined = stack_entries(key, values, dim, size, lazily_if_needed)
            entries[key] = joined
        names = self._names and _common_names(items)
        if names and join is _STACK:
            names = (*names[:dim], None, *names[dim:])
        return self._like(entries, size, self._device and _common_device(items), names)

    def _model_of(self, items: list[Any]) -> Any:
        """Return a container of the class that the join of ``items``, this one first, has."""
        return self

    def _restack(self, members: list[Any], dim: int, name: str | None) -> Any:
        """Return a lazy stack of other members, in the class that wraps this one if any does."""
        return containers.lazy(*members, stack_dim=dim, stack_dim_name=name)


def stack_entries(
    key: str, values: list[Entry], dim: int, size: Size, lazily_if_needed: bool = False
) -> Entry:
    """Stack the entries under one key, for a container of batch size ``size``."""
    values = among_objects(values)
    first = values[0]
    try:
        if isinstance(first, Join):
            _check_kinds(values)
            return first._stack(values, dim, lazily_if_needed)
        if isinstance(first, UnbatchedTensor):
            return one_unbatched(values, size)
        return _stack_tensors(key, values, dim)
    except Exception as error:
        blame(error, key)
        raise


def _cat_entries(values: list[Entry], dim: int, size: Size) -> Entry:
    values = among_objects(values)
    first = values[0]
    _check_kinds(values)
    if isinstance(first, Join):
        return first._cat(values, dim)
    if isinstance(first, UnbatchedTensor):
        return one_unbatched(values, size)
    is_nested = any(value.is_nested for value in values)
    return cat_nested(values, dim) if is_nested else torch.cat(values, dim)


def _under_key(key: str, join: Callable[..., Entry], values: list[Entry], *arguments: Any) -> Entry:
    try:
        return join(values, *arguments)
    except Exception as error:
        blame(error, key, *values[:2])
        raise


def _checked(items: Sequence[Any], verb: str) -> list[Any]:
    found = list(items)
    if not found:
        raise RuntimeError(f"The list of tensordicts to {verb} cannot be empty.")
    _check_kinds(found)
    return found


def _check_out(out: Node, size: Size, result: str) -> None:
    if out._batch_size != size:
        raise RuntimeError(
            f"out.batch_size and {result} batch size must match, got {out._batch_size} and {size}."
        )


def _has_large_leaves(item: Any) -> bool:
    """Tell whether copying each leaf to its place costs less than stacking them first."""
    leaves = item._leaves() if item._data else ()
    return sum([leaf.numel() for leaf in leaves]) > _LARGE_LEAF * len(leaves)


def _check_kinds(values: list[Any]) -> None:
    first = values[0]
    if list(map(type, values)).count(type(first)) == len(values):
        return
    kinds = {(isinstance(v, Node), is_branch(v), isinstance(v, UnbatchedTensor)) for v in values}
    if len(kinds) > 1:
        names = sorted({type(value).__name__ for value in values})
        raise MixedKindsError(f"Cannot join entries of different kinds: {', '.join(names)}.")


def _exclusive_error(rows: list[dict[str, Entry]], join: Any) -> Exception:
    odd = sorted(set().union(*rows) - set(rows[0]).intersection(*rows))
    return ExclusiveKeysError(
        f"The sets of keys in the tensordicts to {'stack' if join is _STACK else 'concatenate'} "
        f"are exclusive: not all have {odd}, and all tensordicts must have the same keys. "
        "lazy_stack() and maybe_dense_stack() accept others."
    )


def cat_size(items: list[Any], dim: int) -> Size:
    sizes = [item._batch_size for item in items]
    first = sizes[0]
    for size in sizes:
        if size != first and (len(size), size[:dim], size[dim + 1 :]) != (
            len(first),
            first[:dim],
            first[dim + 1 :],
        ):
            raise RuntimeError(
                f"Cannot concatenate the batch sizes {list(first)} and {list(size)} along {dim}."
            )
    lengths = list(first)
    lengths[dim] = sum([size[dim] for size in sizes])
    return Size(lengths)


def _stack_tensors(key: str, values: list[Tensor], dim: int) -> Tensor:
    try:
        return torch.stack(values, dim)
    except (RuntimeError, TypeError):
        _check_kinds(values)
        shapes = list(dict.fromkeys([leaf_shape(value) for value in values]))
        if len(shapes) == 1:
            raise
        raise RuntimeError(
            f"The shapes of the tensors to stack is incompatible: {shapes[1]} vs {shapes[0]} "
            f"for key {key}."
        ) from None


def one_unbatched(values: list[Tensor], size: Size) -> Tensor:
    """Return the unbatched tensor that all the joined containers hold."""
    first = values[0]
    for value in values[1:]:
        if value is not first and not is_compiling() and not _same_values(first, value):
            raise RuntimeError(
                "Cannot join UnbatchedTensor entries that differ: one would be lost."
            )
    return for_batch(first, size)


def _same_values(first: Tensor, second: Tensor) -> bool:
    if not isinstance(second, UnbatchedTensor) or first.shape != second.shape:
        return False
    return first.is_meta or bool(
        ((first == second) | ((first != first) & (second != second))).all()
    )


def _shared_stack_dim(items: list[Any]) -> int | None:
    """Return the stack dimension if all items are lazy stacks along it, with members."""
    dim: int | None = items[0]._stack_dim
    if dim is None or not items[0]._batch_size[dim]:
        return None
    return dim if all(item._stack_dim == dim for item in items) else None


def _common_names(items: list[Any]) -> Names | None:
    names: Names | None = items[0]._names
    if names is not None and any(item._names not in (None, names) for item in items):
        return None
    return names


def _common_device(items: list[Any]) -> torch.device | None:
    device: torch.device | None = items[0]._device
    if device is not None and [item._device for item in items].count(device) != len(items):
        return None
    return device


def _stack_densely(items: list[Any]) -> bool:
    """Tell whether the top levels of these containers agree in keys, kinds and shapes."""

    def signature(item: Any) -> dict[str, Any]:
        return {
            key: leaf_shape(value) if isinstance(value, Tensor) else _kind_or_shape(value)
            for key, value in item._outline().items()
        }

    if any(len(item._all_keys()) != len(item._keys()) for item in items):
        return False
    first = signature(items[0])
    ragged = any(isinstance(shape, Size) and -1 in shape for shape in first.values())
    others = map(signature, items[1:])
    return not ragged and all(other == first or _agree(first, other) for other in others)


def _agree(first: dict[str, Any], other: dict[str, Any]) -> bool:
    """Tell whether two signatures differ only where one has objects and the other ``[]``."""
    return first.keys() == other.keys() and all(
        kind == other[key] or (kind, other[key]) in ((False, (0,)), ((0,), False))
        for key, kind in first.items()
    )


def _kind_or_shape(value: Any) -> Any:
    return value.shape if is_tensor_class(class_of(value)) else is_branch(value)
