"""Writes many entries at once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from tensordict_core._errors import blame
from tensordict_core._index import parse_index, whole
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.pairs import NUMBERS
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.writable import WriteError
from tensordict_core._ops.admission import starts_with
from tensordict_core._ops.indexing import Indexing, Rows
from tensordict_core._ops.listing import IsLeaf
from tensordict_core._ops.rollback import remember
from tensordict_core._ops.selection import Selection
from tensordict_core._ops.update_input import (
    as_input,
    chosen_keys,
    cloned,
    keys_of,
    limited,
    with_keywords,
)
from tensordict_core._ops.update_source import as_it_is_now
from tensordict_core._torch_private import is_compiling
from tensordict_keys import KeyPath, KeyTree, NestedKey, key_path, key_tree

Source = Node | Mapping[Any, Any]


class Options(NamedTuple):
    """How ``update`` writes each entry."""

    clone: bool = False
    inplace: bool = False
    non_blocking: bool = False
    is_leaf: IsLeaf | None = None
    resize: bool = False


PLAIN = Options()
IN_PLACE = Options(inplace=True)


class Update(Indexing, Selection):
    """Merges another tree into this one."""

    # What another instance of this class holds can be stored here as it is.
    _takes_twins = False

    def update(
        self,
        input_dict_or_td: Source | None = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        is_leaf: IsLeaf | None = None,
        update_batch_size: bool = False,
        ignore_lock: bool = False,
        **kwargs: Any,
    ) -> Self:
        """``set`` each entry of the input, merge nested levels, and return this container.

        If an entry is refused, those before it stay written. ``update_atomic`` takes them back.

        Args:
            input_dict_or_td: A tensordict, or a mapping that may be nested and have tuple keys.
            clone: Store copies of the values.
            inplace: Copy into the entries that exist, rather than replace them.
            non_blocking: Do not wait for copies between devices.
            keys_to_update: Write only these keys.
            is_leaf: Says of a nested container's class whether it replaces what is there whole.
            update_batch_size: Take the batch size of the input if the two contradict each other.
                The input must then have every key of this container.
            ignore_lock: Deprecated. It warns, and the lock holds all the same.
            **kwargs: More top-level entries. They win over those of the input.

        Raises:
            KeyError: If a key is not valid.
            RuntimeError: If a value does not start with the batch size, or a lock forbids it.

        Examples:
            >>> from tensordict import TensorDict
            >>> td = TensorDict({"arm": {"angle": 0.5}})
            >>> list(td.update({"arm": {"speed": 2.0}}, step=3).keys(True, True))
            [('arm', 'angle'), ('arm', 'speed'), 'step']
        """
        if ignore_lock:
            _warn("ignore_lock has no effect, and goes in TensorDict 0.17.", DeprecationWarning)
        options = PLAIN
        if clone or inplace or non_blocking or is_leaf or update_batch_size:
            options = Options(clone, inplace, non_blocking, is_leaf, update_batch_size)
        only = None if keys_to_update is None else chosen_keys(keys_to_update)
        source = input_dict_or_td
        if kwargs or (type(source) is not dict and type(source) is not type(self)):
            source = with_keywords(source, kwargs)
        if self._remote:
            source = as_it_is_now(self, source, inplace)
            self._atomically(lambda: self._update(source, options, only))
        elif (source is not self or clone) and not self._merge_quickly(source, options, only):
            self._update(as_it_is_now(self, source, inplace), options, only)
        return self

    def update_atomic(
        self,
        input_dict_or_td: Source | None = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        is_leaf: IsLeaf | None = None,
        update_batch_size: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Act as ``update``, with its arguments and errors, but write everything or nothing.

        It keeps what it overwrites until it is done, which with ``inplace`` costs a copy of those
        tensors. Another process that shares them may see the values before they are taken back.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(batch_size=[2])
            >>> try:
            ...     td.update_atomic(fits=torch.ones(2), too_long=torch.ones(3))
            ... except RuntimeError:
            ...     list(td.keys())
            []
        """
        source = with_keywords(input_dict_or_td, kwargs)
        only = None if keys_to_update is None else chosen_keys(keys_to_update)
        options = Options(clone, inplace, non_blocking, is_leaf, update_batch_size)
        is_plain = options == PLAIN and isinstance(source, Node) and not self._remote
        if is_plain and self._merge_quickly(source, PLAIN, only):
            return self
        source = as_it_is_now(self, source, inplace)
        written = keys_of(source) if only is None else only
        undo: list[Callable[[], object]] = []
        remember(self, written, inplace, undo)
        try:
            self._update(source, options, only)
        except BaseException:
            with torch.no_grad():
                for step in undo:
                    step()
            raise
        return self

    def update_(
        self,
        input_dict_or_td: Source | None = None,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Copy each entry of the input into the one that exists here, also under a lock.

        Between consolidated containers of one layout, this is one copy per dtype. If a value is
        refused, nothing changes.

        Args:
            input_dict_or_td: A tensordict, or a mapping that may be nested and have tuple keys.
            clone: Copy the values first. Those that share memory with a target always are.
            non_blocking: Do not wait for copies between devices.
            keys_to_update: Write only these keys.
            **kwargs: More top-level entries. They win over those of the input.

        Raises:
            KeyError: If a key is missing here. A locked buffer that is wholly in shared memory
                passes over the non-tensor entries that it lacks.
            RuntimeError: If a value does not fit its entry.
        """
        source: Any = input_dict_or_td
        if kwargs or clone or keys_to_update is not None or type(source) is not type(self):
            source = with_keywords(source, kwargs)
            if type(source) is dict:
                source = self._with_scalars_spread(source, ())
            source = self._prepared(source, self._batch_size, clone, keys_to_update)
        if source is self or (self._packed is not None and self._copy_blocks(source, non_blocking)):
            return self
        rows = whole(self._batch_size)
        if not self._write_plainly(rows, source, non_blocking):
            source = self._without_unshareable(source)
            self._write(rows, self._rows_from(source, rows), False, non_blocking)
        return self

    def copy_(self, tensordict: Source, non_blocking: bool = False) -> Self:
        """Act as ``update_``."""
        return self.update_(tensordict, non_blocking=non_blocking)

    def update_at_(
        self,
        input_dict_or_td: Source,
        idx: Rows,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
    ) -> Self:
        """Act as ``update_``, with its arguments and errors, on the rows ``idx``."""
        rows = parse_index(idx, self._batch_size)
        source = self._prepared(as_input(input_dict_or_td), rows.size, clone, keys_to_update)
        self._write_rows(rows, source, False, non_blocking)
        return self

    def copy_at_(
        self, tensordict: Source, idx: Rows, non_blocking: bool = False, *, fast: bool = True
    ) -> Self:
        """Act as ``update_at_``.

        Args:
            tensordict: The values to copy.
            idx: The rows to write.
            non_blocking: Let a copy between devices run asynchronously.
            fast: Accept only a tensordict, and an index of integers and slices.

        Raises:
            RuntimeError: With ``fast``, if the input is not a tensordict or ``idx`` would copy the
                rows: this guards a hot loop against the slower ways.
        """
        if fast is None:
            raise TypeError("copy_at_(..., fast=None) is no longer supported. Pass True or False.")
        rows = parse_index(idx, self._batch_size)
        if fast and (rows.advanced or not isinstance(tensordict, Node)):
            raise RuntimeError(
                "copy_at_(..., fast=True) requires a tensordict, and integers and slices as the "
                "index. Pass fast=False for anything else."
            )
        self._write_rows(rows, tensordict, False, non_blocking)
        return self

    def replace(self, *args: Source, **kwargs: Any) -> Self:
        """Return a new tree over the same leaves, updated with one mapping and with keywords.

        Raises:
            RuntimeError: If there is more than one positional argument, or it is no mapping.
        """
        if len(args) > 1 or (args and not isinstance(args[0], (dict, Node, Mapping))):
            raise RuntimeError("replace() takes one dictionary or tensordict, and keywords.")
        result = self._copy()
        result._update(with_keywords(args[0] if args else None, kwargs), PLAIN, None)
        return result

    def _merge_path(self, path: KeyPath, value: Any) -> None:
        """Store one value, and merge it with the level that is there if it is one too."""
        self._update({path: value}, PLAIN, None)

    def _prepared(
        self, source: Any, size: torch.Size, clone: bool, keys: Sequence[NestedKey] | None
    ) -> Any:
        only = None if keys is None else chosen_keys(keys)
        if not isinstance(source, Node):
            source = self._as_source(source if only is None else limited(source, only), size)
        if only is not None:
            source = source._select(only, False)
        return source._map(torch.clone) if clone else source

    def _with_scalars_spread(self, source: dict[Any, Any], above: KeyPath) -> dict[Any, Any]:
        """Return a dictionary in which each scalar for a tensor has become one for each row."""
        spread = source.copy()
        for key, value in source.items():
            if type(value) is dict and self._branch(path := above + key_path(key)) is not None:
                spread[key] = self._with_scalars_spread(value, path)
            elif type(value) in NUMBERS or (type(value) is Tensor and not value.ndim):
                target: Any = self._look_at(above + key_path(key))
                if class_of(target) in ORDINARY and -1 not in self._batch_size:
                    # A number that the dtype cannot hold is refused here, where a copy would wrap.
                    is_number = type(value) is not Tensor
                    scalar = torch.tensor(value, dtype=target.dtype) if is_number else value
                    spread[key] = scalar.expand(self._batch_size)
        return spread

    def _without_unshareable(self, source: Any) -> Any:
        """Leave out the objects that a buffer in shared memory has no entry for.

        TorchRL's workers send them through a pipe instead, and also write to what ``exclude``
        makes of such a buffer.
        """
        if not (self._locked or self._is_part_of_locked) or self._directory or self._packed:
            return source
        objects = source._list(True, True, is_non_tensor, False, read=False)
        absent = [key_path(key) for key, _ in objects if key not in self]
        if not absent or not cast(Any, self).is_shared():
            return source
        source = source._exclude(key_tree(absent))
        source._prune(absent)
        return source

    def _merge_quickly(self, source: Any, options: Options, only: KeyTree | None) -> bool:
        """Do a whole update that cannot be refused. If it is not such a one, return false."""
        if not isinstance(source, Update) or source._remote:
            return False
        if only is not None:
            source = source._select(only, False)
        if options is not PLAIN:
            rows = whole(self._batch_size)
            return options == IN_PLACE and (
                self._copy_blocks(source, False) or self._write_plainly(rows, source, False)
            )
        # All is read before anything is written: a level of the source may be one of the target.
        writes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        if not _pair_twins(self, source, writes):
            return False
        for data, entries in writes:
            data.update(entries)
        return True

    def _update(self, source: Any, options: Options, only: KeyTree | None) -> None:
        if isinstance(source, Update):
            if options.resize:
                self._resize_for(source, options, only)
            if self._stack_dim is not None and len(source._batch_size) > self._stack_dim:
                self._update_members(source, options, only)
                return
            source = self._entries_of(source, only)
        for key, value in list(source.items()):
            if type(key) is not str:
                key, *rest = key_path(key)
                value = {tuple(rest): value} if rest else value
            if only is None:
                self._update_entry(key, value, options, None)
            elif key in only:
                self._update_entry(key, value, options, only[key])

    def _entries_of(self, source: Any, only: KeyTree | None) -> dict[str, Any]:
        """Return the entries of a container that is merged into this level."""
        if only is not None and source._stack_dim is not None:
            source = source._select(only, False)
        entries: dict[str, Any] = source._dense_entries()
        size, theirs = self._batch_size, source._batch_size
        shared = min(len(size), len(theirs))
        # One object for all rows fits any batch size, so only this tells that the rows are others.
        if entries and -1 not in theirs and not starts_with(theirs[:shared], size[:shared]):
            raise RuntimeError(
                f"batch dimension mismatch: update() got a source with batch size {theirs}, where "
                f"{next(iter(entries))!r} needs {size}. Pass update_batch_size=True to take it."
            )
        return entries

    def _update_entry(self, key: str, value: Any, options: Options, only: KeyTree | None) -> None:
        nested = is_branch(value) or (isinstance(value, Mapping) and not isinstance(value, Node))
        if nested and not (options.is_leaf and is_branch(value) and options.is_leaf(type(value))):
            target = self._describe(key)
            if is_branch(target) and _needs_members(self, target, value, options):
                target = target.to_lazystack(value._stack_dim)._copy()
                target._update(value, options, only)
                self._set_path((key,), target, False, False)
                return
            if is_branch(target):
                try:
                    target._update(value, options, only)
                except Exception as error:
                    blame(error, key)
                    raise
                return
            if target is None and self._stack_dim is not None and self._stores((key,)):
                self._update_members(
                    self._as_source({key: value}, self._batch_size), options, {key: only}
                )
                return
        if only is not None:
            if not nested:
                return
            value = value._select(only, False) if is_branch(value) else limited(value, only)
        value = cloned(value) if options.clone else value
        self._set_path((key,), value, options.inplace, options.non_blocking)

    def _update_members(self, source: Any, options: Options, only: KeyTree | None) -> None:
        dim, members = self._stack_dim, self._members()
        rows = source._unbind(dim)
        if len(rows) != len(members):
            raise WriteError(
                "batch dimension mismatch: cannot update stacked tensordicts with different "
                f"shapes, of {len(members)} and {len(rows)} members. Pass update_batch_size=True."
            )
        for member, row in zip(members, rows, strict=True):
            member._update(row, options, only)

    def _resize_for(self, source: Any, options: Options, only: KeyTree | None) -> None:
        mine, theirs = self._batch_size, source._batch_size
        if starts_with(mine, theirs):
            return
        if starts_with(theirs, mine):
            _warn(
                f"The batch size stays {list(mine)}, as the input's {list(theirs)} starts with it. "
                "From TensorDict 0.17 on, update_batch_size=True will replace it.",
                FutureWarning,
            )
            return
        if options.inplace or only is not None:
            raise RuntimeError(
                "update_batch_size=True cannot change the batch size together with inplace=True or "
                "keys_to_update."
            )
        self._check_unlocked()
        leaves = self._list(True, True, None, False, read=False)
        if lacking := [key for key, _ in leaves if key not in source]:
            raise RuntimeError(
                f"Some keys of the dest tensordict are not present in the source: {lacking}. "
                "update_batch_size=True needs every key."
            )
        self._resize(source)

    def _resize(self, source: Any) -> None:
        """Take the batch size of ``source``, whose entries are about to replace all of these."""
        size = source._batch_size
        if len(size) != len(self._batch_size):
            self._rename_dims(None)
        self._reshape_batch(size)
        for key, value in self._outline().items():
            if is_branch(value) and key not in source._keys():
                value._set_batch_size(size)


def _pair_twins(node: Any, source: Any, writes: list[tuple[Any, Any]]) -> bool:
    """Add what each level takes, if the leaves fit their own container and so this one."""
    if type(source) is not type(node):
        return False
    stored, given = node._unwrapped(), source._unwrapped()
    data, size, device = stored._data, stored._batch_size, stored._device
    if given._batch_size != size or (device is not None and device != given._device):
        return False
    if data is None or given._data is None:
        if stored._stack_dim is None or stored._stack_dim != given._stack_dim or stored is not node:
            return False
        return all(_pair_twins(a, b, writes) for a, b in zip(stored._members(), given._members()))
    if stored._locked or not node._takes_twins:
        return False
    entries = given._data.copy()
    writes.append((data, entries))
    for key, value in entries.items():
        if type(value) in ORDINARY:
            continue
        if is_branch(value):
            entries[key] = old = data.get(key)
            if not _pair_twins(old, value, writes):
                return False
        elif getattr(value, "_batch_size", None) != size or stored._names != given._names:
            return False
    return True


def _needs_members(parent: Node, level: Any, value: Any, options: Options) -> bool:
    """Tell whether a dense level has to become a lazy stack, to take members that differ."""
    if options.inplace or parent._remote or level._stack_dim is not None or not is_branch(value):
        return False
    return (
        value._stack_dim is not None
        and value._batch_size == level._batch_size
        and not value._unwrapped()._is_even()
    )


def _warn(message: str, category: type[Warning]) -> None:
    if not is_compiling():
        warnings.warn(message, category, stacklevel=3)
