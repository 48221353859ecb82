"""Runs a user's function on every leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    NoDefault,
    SizeLike,
    as_device,
    as_names,
    as_size,
)
from tensordict_core._errors import blame
from tensordict_core._index import whole
from tensordict_core._kinds import is_non_tensor
from tensordict_core._node.kernels import Node, check_container, is_branch
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.walks import counterparts
from tensordict_core._ops.admission import starts_with
from tensordict_core._ops.listing import IsLeaf
from tensordict_core._ops.update import Update
from tensordict_core._registry import containers
from tensordict_core._torch_private import row_count
from tensordict_core._transfer import BLOCKING
from tensordict_core._unbatched import UnbatchedTensor, for_batch, like_source
from tensordict_keys import KeyPath, key_tree, missing_key_error, shortest_key

_same_size = Tensor.is_same_size


@dataclass(slots=True)
class Job:
    """What ``apply`` was asked for. It is the same at every level."""

    fn: Callable[..., Any]
    batch_size: Size | None = None
    device: Any = NO_DEFAULT
    inplace: bool = False
    default: Any = NO_DEFAULT
    filter_empty: bool | None = None
    call_on_nested: bool = False
    is_leaf: IsLeaf | None = None
    named: bool = False
    nested_keys: bool = False


class Apply(Update):
    """``apply`` and its relatives."""

    def apply(
        self,
        fn: Callable[..., Any],
        *others: Any,
        batch_size: SizeLike | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        names: Sequence[str | None] | NoDefault | None = NO_DEFAULT,
        inplace: bool = False,
        default: Any = NO_DEFAULT,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        is_leaf: IsLeaf | None = None,
        out: Any = None,
        lock: bool = False,
        named: bool = False,
        nested_keys: bool = False,
    ) -> Self:
        """Return the same tree, holding what ``fn`` makes of each tensor.

        Where ``fn`` returns ``None``, the entry is left out. Non-tensor entries are carried over.

        Args:
            fn: Takes a leaf, then the entry of each of ``others`` that has the same key.
            *others: More containers.
            batch_size: That of the result, if ``fn`` changes it. Per-row objects that do not
                fit it are left out.
            device: That of the result, to which its leaves are moved.
            names: Those of the result. A new ``batch_size`` drops the old ones.
            inplace: Copy the results into the leaves once all are known, and return this container.
            default: What ``fn`` gets for an entry that one of ``others`` lacks.
            filter_empty: Leave out the levels that end up empty; if all do, return ``None``. By
                default only those that ``fn`` emptied are left out.
            propagate_lock: Lock the result if this container is locked.
            call_on_nested: Call ``fn`` on nested containers too, rather than go into them.
            is_leaf: Says of an entry's class whether ``fn`` is called on it.
            out: A container to store the results in, which is returned.
            lock: Lock the result.
            named: Pass ``fn`` the last part of the key first.
            nested_keys: With ``named``, pass the whole key.

        Raises:
            KeyError: If one of ``others`` lacks an entry and there is no default.
            RuntimeError: If a result does not start with the batch size.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.ones(2), batch_size=[2])
            >>> td.apply(lambda mine, theirs: mine + theirs, td)["x"]
            tensor([2., 2.])
        """
        changes_tree = (
            others or inplace or call_on_nested or is_leaf or propagate_lock or lock or named
        )
        if not changes_tree and device is names is NO_DEFAULT and batch_size is out is None:
            job = Job(fn)
            job.filter_empty = filter_empty
            result: Self = self._applied(job, (), ())
            return result
        size = None if batch_size is None else as_size(batch_size)
        job = Job(fn, size, device, inplace, default, filter_empty, call_on_nested, is_leaf)
        job.named, job.nested_keys = named, nested_keys
        return self._run_job(job, others, names, lock or (propagate_lock and self._locked), out)

    def named_apply(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Self:
        """Act as ``apply`` with ``named=True``: ``fn`` takes the key, then the leaves."""
        return Apply.apply(self, fn, *others, named=True, **options)

    def apply_(self, fn: Callable[..., Any], *others: Any, **kwargs: Any) -> Self:
        """Act as ``apply`` with ``inplace=True``, and return this container."""
        self.apply(fn, *others, inplace=True, **kwargs)
        return self

    def _run_job(self, job: Job, others: Sequence[Any], names: Any, lock: bool, out: Any) -> Self:
        if job.device is not NO_DEFAULT:
            job.device = as_device(job.device)
        if job.inplace and (out is not None or job.batch_size not in (None, self._batch_size)):
            raise RuntimeError("inplace=True goes with neither out nor another batch_size.")
        if job.inplace and job.device not in (NO_DEFAULT, None):
            _check_stays_on(self, job.device)
        for other in others:
            if other is not None:
                check_container(other, "Each other operand of apply")
        if out is not None:
            check_container(out, "out")
            for name, given in (("batch_size", job.batch_size), ("device", job.device)):
                if given not in (None, NO_DEFAULT, getattr(out, name)):
                    raise RuntimeError(f"{name} and out.{name} must be equal, if both are given.")
        result: Self = self._applied(job, others, ())
        if result is None:
            return result if out is None or job.filter_empty else out
        if job.inplace:
            # Only now, so that ``fn`` has seen the old values, and a refusal changes none.
            self._write(whole(self._batch_size), result, may_add=True)
            result = self
        if names is not NO_DEFAULT:
            result._set_names(as_names(names, len(result._batch_size)))
        if out is not None:
            # One object for all rows is about its container, and ``out`` keeps its own.
            objects = out._list(True, True, _is_shared_object, False, read=False)
            kept = [key for key, _ in objects if _is_shared_object(type(result.get(key)))]
            out.update_atomic(result._exclude(key_tree(kept)) if kept else result)
            result = out
        if lock:
            result._lock()
        return result

    def _applied(self, job: Job, others: Sequence[Any], prefix: KeyPath) -> Any:
        """Return the result for this level, or ``None`` if it is to be left out."""
        if self._stack_dim is not None and job.batch_size in (None, self._batch_size):
            return self._applied_to_members(job, others, prefix)
        device = self._device if job.device is NO_DEFAULT else job.device
        size, names = self._batch_size, self._names
        if job.batch_size is not None:
            size, names = job.batch_size, None
        entries: dict[str, Any] = {}
        if job.inplace:
            result = containers.dense._of(entries, size, None, None)
        else:
            result = self._like(entries, size, device, names)
        mine = self._parts() if self._stack_dim is None else self._dense_entries()
        fn, wrote = job.fn, False
        # A result that is shaped like its leaf, or has its rows, can be stored as it is.
        is_checked = job.batch_size is None and not is_dynamo_compiling()
        in_place = job.inplace
        rows = size[0] if len(size) == 1 else 0
        is_direct = len(others) == 0 and not job.named and job.is_leaf is None
        calls = (
            None if is_direct or is_dynamo_compiling() else _arguments(job, mine, others, prefix)
        )
        try:
            for key, value in mine.items():
                arguments = None if calls is None else next(calls)
                if (is_direct or arguments) and (type(value) is Tensor or type(value) in ORDINARY):
                    new = fn(*arguments) if arguments else fn(value)
                    if (
                        is_checked
                        and type(new) is Tensor
                        and (row_count(new) == rows if rows else _same_size(new, value))
                        and (device is None or new.device == device)
                        and not (in_place and new is value)
                    ):
                        entries[key], wrote = new, True
                        continue
                elif is_direct and not job.call_on_nested and type(value) is containers.dense:
                    new = value._applied(job, others, prefix)
                else:
                    new = _result_for(job, key, value, others, prefix, size)
                if new is None:
                    continue
                wrote = True
                if in_place and new is value and (not self._remote or is_non_tensor(value)):
                    continue
                if _is_level_like(new, result):
                    entries[key] = new
                elif in_place:
                    entries[key] = self._as_source({key: new}, size)._get(key)
                else:
                    entries[key] = result._admit(key, new, BLOCKING)
        except Exception as error:
            blame(error, key, value)
            raise
        if not wrote and (
            job.filter_empty or (job.filter_empty is None and not self._has_no_leaf())
        ):
            return None
        return result

    def _applied_to_members(self, job: Job, others: Sequence[Any], prefix: KeyPath) -> Any:
        theirs = [None if other is None else counterparts(self, other) for other in others]
        each = job if job.batch_size is None else replace(job, batch_size=None)
        members = self._members()
        results = [
            member._applied(each, [rows and rows[at] for rows in theirs], prefix)
            for at, member in enumerate(members)
        ]
        if members and all(result is None for result in results):
            return None
        if job.inplace:
            changes = [
                containers.dense._of({}, member._batch_size, None, None) if new is None else new
                for member, new in zip(members, results, strict=True)
            ]
            return containers.lazy._of(changes, self._stack_dim, None) if members else None
        device = self._device if job.device is NO_DEFAULT else job.device
        parts = {
            at: member._like({}, member._batch_size, device, member._names) if new is None else new
            for at, (member, new) in enumerate(zip(members, results, strict=True))
        }
        return self._rebuild(parts, device)


def _is_level_like(entry: Any, level: Any) -> bool:
    return (
        type(entry) is type(level) is containers.dense
        and entry._batch_size == level._batch_size
        and entry._device == level._device
        and entry._names == level._names
    )


def _arguments(
    job: Job, entries: dict[str, Any], others: Sequence[Any], prefix: KeyPath
) -> Iterator[tuple[Any, ...]] | None:
    """Return what ``fn`` would take for each entry, if it is a tensor that all the others have."""
    columns: list[Iterable[Any]] = [entries.values()]
    for other in others:
        data = None if other is None else other._data
        if data is None or not all(map(data.__contains__, entries)):
            return None
        columns.append([data[key] for key in entries])
    if job.named:
        columns.insert(
            0, [(*prefix, k) for k in entries] if job.nested_keys and prefix else entries
        )
    return zip(*columns) if job.is_leaf is None else None


def _is_shared_object(kind: type) -> bool:
    return getattr(kind, "_is_shared_object", False)


def _check_stays_on(node: Node, device: torch.device) -> None:
    if any(leaf.device != device for leaf in node._leaves()):
        raise RuntimeError(f"inplace=True keeps the tensors, and cannot move them to {device}.")


def _result_for(
    job: Job, key: str, value: Any, others: Sequence[Any], prefix: KeyPath, size: Size
) -> Any:
    path = (*prefix, key)
    if job.is_leaf is not None:
        leaf = job.is_leaf(type(value)) or not isinstance(value, Node)
    else:
        leaf = not isinstance(value, Node)
    if not leaf and not job.call_on_nested:
        if value._is_objects:
            return value if job.inplace else _carried_over(value, job.batch_size)
        below = [_partner(job, other, key) for other in others]
        if job.default is NO_DEFAULT and below and not all(map(is_branch, below)):
            raise KeyError(f"{key!r} is a nested tensordict in one operand and a leaf in another.")
        return value._applied(job, [item if is_branch(item) else None for item in below], path)
    if job.batch_size is not None and isinstance(value, UnbatchedTensor):
        return for_batch(value, size)
    partners = [_partner(job, other, key) for other in others]
    named = [shortest_key(path) if job.nested_keys else key] if job.named else []
    return like_source(job.fn(*named, value, *partners), value)


def _partner(job: Job, other: Any, key: str) -> Any:
    found = None if other is None else other._get(key)
    if found is None and job.default is NO_DEFAULT:
        raise missing_key_error(key, () if other is None else other._keys(), type(other).__name__)
    return job.default if found is None else found


def _carried_over(column: Any, size: Size | None) -> Any:
    if size is not None and column._is_shared_object:
        return column._fitted(size)
    # What became of the rows is known only to the function, which did not see these.
    return column._copy() if size is None or starts_with(column._batch_size, size) else None
