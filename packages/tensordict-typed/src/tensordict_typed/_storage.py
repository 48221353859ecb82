"""How a tensorclass keeps its fields in a tensordict.

- A field that is ``None`` is an absent key. Any other Python value is a non-tensor entry.
- No write adds a key that is not a field.
- ``__post_init__`` works on new values only. A result or loaded data has been through it, and
  gets no more from it than the Python attributes that it sets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from tensordict_core import TensorDict, TensorDictBase
from tensordict_core.backend import Entry, Index, ObjectColumn, Transfer, is_branch
from tensordict_keys import KeyPath, KeyTree
from tensordict_typed._casting import storable
from tensordict_typed._declared import Declared
from tensordict_typed._replay import replay


class FieldStorage(Declared):
    """The storage protocol of a tensorclass."""

    _is_tensorclass = True
    _has_post_init: ClassVar[bool] = False
    _post_init_names: ClassVar[frozenset[str]] = frozenset()
    _has_own_setattr: ClassVar[bool] = False
    # The constructor has nothing to do with tensors but to store them.
    _only_stores: ClassVar[bool] = False
    # True while a constructor or ``__post_init__`` that the author wrote is running.
    _is_initialising = False
    _lock_at_end = False
    # What ``__post_init__`` was given, if it has set Python attributes on this instance.
    _post_init_extras: Sequence[Any] | None = None
    # True while it runs for those attributes alone.
    _keeps_fields = False

    # Making instances

    def _finish_result(self, result: Self) -> None:
        super()._finish_result(result)
        extras = self._post_init_extras
        if (
            extras is None
            or self._is_initialising
            or self._schema.options.skip_post_init_on_rebuild
        ):
            return
        # An empty shell or a selection lacks fields that ``__post_init__`` may read.
        if len(result._keys()) >= max(len(self._keys()), 1):
            result._renew_attributes(extras)

    def _renew_attributes(self, extras: Sequence[Any]) -> None:
        if self._stack_dim is None and not self._remote:
            replay(self, extras)

    def _copy(self) -> Self:
        return self._around(self._tensordict._copy())

    @classmethod
    def _from_tensordict(
        cls, tensordict: Any, non_tensordict: dict[str, Any] | None = None, safe: bool = True
    ) -> Self:
        """Return an instance over a tensordict from outside, and run ``__post_init__``."""
        if safe and not isinstance(tensordict, TensorDictBase):
            raise NotATensorDictError(
                f"Expected a TensorDictBase instance but got {type(tensordict)}."
            )
        node = cls._around(tensordict)
        node._check_fields(tensordict._all_keys())
        if non_tensordict:
            node = node._with_objects(non_tensordict)
        # Stored data is loaded data, and a write to it would add up with each opening.
        if cls._has_post_init and not _is_stored(tensordict):
            node._run_post_init()
        return node

    @classmethod
    def _adopt(cls, dense: Any) -> Any:
        node = super()._adopt(dense)
        node._check_fields(node._all_keys())
        return node

    @classmethod
    def _constructed(cls, dense: Any) -> Any:
        if isinstance(dense, cls):
            return dense
        return cls._from_tensordict(cls._with_nested_classes(dense._unwrapped()))

    @classmethod
    def _with_nested_classes(cls, source: Any) -> Any:
        """Return ``source``, with each level that is annotated as a tensorclass wrapped in it."""
        if type(source) is not TensorDict:
            return source
        wrapped = {}
        for name, entry in source._entries().items():
            target = cls._declared_class(name, entry)
            if target is not None and target._is_tensorclass:
                wrapped[name] = target._constructed(entry)
        if not wrapped:
            return source
        twin = source._rebuild({**source._entries(), **wrapped}, source._device)
        return twin._locked_like(source)

    def _with_objects(self, objects: dict[str, Any]) -> Self:
        self._check_fields(list(objects))
        given = {name: value for name, value in objects.items() if value is not None}
        node = self._copy() if given else self
        for name, value in given.items():
            if name in self._keys():
                raise KeyError(f"{name} is present in both tensor and non-tensor dicts.")
            node._tensordict.set_non_tensor(name, value)
        return node._locked_like(self) if given else node

    def _run_post_init(self, extras: Sequence[Any] | None = None) -> None:
        """Run ``__post_init__``. With no ``extras``, each ``InitVar`` needs a default."""
        if not self._has_post_init:
            return
        if extras is None:
            init_vars = self._schema.init_vars.values()
            if not all(field.has_default for field in init_vars):
                return
            extras = [field.default for field in init_vars]
        if self._stack_dim is not None:
            for member in self._members():
                if type(member) is not type(self):
                    self._around(member)._run_post_init(extras)
            return
        self._call_post_init(extras)

    def _call_post_init(self, extras: Sequence[Any]) -> None:
        was_initialising = self._is_initialising
        object.__setattr__(self, "_is_initialising", True)
        author: Any = self
        count = len(author.__dict__)
        try:
            author.__post_init__(*extras)
        finally:
            object.__setattr__(self, "_is_initialising", was_initialising)
        if len(author.__dict__) > count:
            object.__setattr__(self, "_post_init_extras", extras)

    # Reading

    def _field_value(self, name: str) -> Any:
        return self._as_declared(name, _plain_value(self._tensordict, name))

    def _unset_fields(self) -> Sequence[str]:
        held = self._data or self._all_keys()
        return [name for name in self._schema.names if name not in held]

    # Writing

    def _set_field(
        self, name: str, value: Any, inplace: bool = False, non_blocking: bool = False
    ) -> None:
        if self._keeps_fields and name in self._keys():
            return
        # Only here is a dictionary one object. To ``update`` it is a nested level.
        if isinstance(value, dict) and not (inplace and name in self._keys()):
            value = self._storable(name, value)
        self._set_path((name,), value, inplace, non_blocking)

    def _set_path(self, path: KeyPath, value: Any, inplace: bool, non_blocking: bool) -> None:
        self._check_fields(path[:1])
        if value is None and len(path) == 1 and not (inplace and path[0] in self._keys()):
            self._tensordict.exclude(path[0], inplace=True)
        else:
            super()._set_path(path, value, inplace, non_blocking)

    def _admit(self, key: str, value: Any, transfer: Transfer) -> Entry:
        if type(value) is Tensor and key in self._direct:
            return self._tensordict._admit(key, value, transfer)
        self._check_fields((key,))
        if not isinstance(value, dict) or self._schema.fields[key].container is not None:
            value = self._storable(key, value)
        return self._tensordict._admit(key, value, transfer)

    def _storable(self, name: str, value: Any) -> Any:
        schema = self._schema
        self._check_fields((name,))
        return storable(schema.fields[name], value, schema.options, self._batch_size)

    def _update(self, source: Any, options: Any, only: KeyTree | None) -> None:
        if is_branch(source):
            keys = source._all_keys()
            self._check_fields([key for key in keys if only is None or key in only])
        super()._update(source, options, only)

    def _plan(self, index: Index, source: Any, plan: Any) -> None:
        if is_branch(source):
            self._check_fields(source._all_keys())
        super()._plan(index, source, plan)

    def _move_entry(self, old: KeyPath, new: KeyPath) -> None:
        self._check_fields(new[:1])
        super()._move_entry(old, new)

    def _check_destinations(self, paths: Sequence[KeyPath]) -> None:
        self._check_fields([path[0] for path in paths])

    def _check_fields(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._schema.fields:
                raise self._schema.unknown_field(name)


class NotATensorDictError(RuntimeError, TypeError):
    """A tensorclass was asked to wrap something else."""


def _is_stored(source: Any) -> bool:
    return source._remote or source._directory is not None or source.is_consolidated()


def _plain_value(source: Any, name: str) -> Any:
    """Return an entry as a field shows it. Members of a lazy stack that disagree give a list."""
    if source._stack_dim is not None and _members_disagree(source, name):
        return _member_values(source, name)
    value = source._get(name)
    return value._content() if isinstance(value, ObjectColumn) else value


def _member_values(stack: Any, name: str) -> list[Any]:
    return [
        _plain_value(member, name) if member._stack_dim is None else _member_values(member, name)
        for member in stack._members()
    ]


def _members_disagree(stack: Any, name: str) -> bool:
    """Tell whether Python values, ``None`` included, keep the members' entries from stacking."""
    kinds = set()
    for member in stack._members():
        if member._stack_dim is not None and _members_disagree(member, name):
            return True
        if name not in member._keys():
            kinds.add("unset")
        else:
            kinds.add("objects" if member._unwrapped().is_non_tensor(name) else "data")
    return len(kinds) > 1 or ("objects" in kinds and -1 in stack._batch_size)
