"""Turns a tree into dictionaries, lists and named tuples."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from tensordict_core._convert.build import is_none
from tensordict_core._errors import blame
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries, python_value

TensorForm: TypeAlias = bool | Literal["numpy"]


class Export(NamedTuple):
    """What becomes of the entries that are not plain dictionaries in the result."""

    convert: Callable[[Tensor], Any] | None
    retain_none: bool = True
    tolist_first: bool = False


AS_THEY_ARE = Export(None)


def converter(form: TensorForm) -> Callable[[Tensor], Any] | None:
    """Return the function that ``convert_tensors`` stands for."""
    if isinstance(form, str) and form != "numpy":
        raise ValueError(f"convert_tensors must be False, True or 'numpy', got {form!r}")
    return _as_array if form == "numpy" else _as_list if form else None


def to_dict(node: Node, how: Export) -> dict[str, Any]:
    """Return the tree as nested dictionaries."""
    entries, convert = all_entries(node, "to_dict"), how.convert
    result = dict(entries)
    for key, value in entries.items():
        if type(value) is Tensor and convert is None:
            continue
        try:
            if not isinstance(value, Node):
                result[key] = value if convert is None else convert(value)
            elif how.retain_none or not is_none(value):
                result[key] = _exported(value, how)
            else:
                del result[key]
        except Exception as error:
            blame(error, key, value)
            raise
    if how.retain_none and node._is_tensorclass:
        result.update(dict.fromkeys(node._unset_fields()))
    return result


def to_rows(node: Any, how: Export | None) -> Any:
    """Return one level of lists per batch dimension, around dictionaries or else containers."""
    if not node._batch_size:
        return node if how is None else to_dict(node, how)
    return [to_rows(row, how) for row in node.unbind(0)]


def to_namedtuple(node: Node, wanted: Any, *, is_root: bool = True) -> Any:
    """Return the tree as named tuples, of the class ``wanted`` where that takes the keys."""
    fields = {}
    for key, value in all_entries(node, "to_namedtuple").items():
        if is_branch(value):
            fields[key] = to_namedtuple(value, wanted, is_root=False)
        elif not is_none(value) or key in getattr(wanted, "_fields", ()):
            fields[key] = python_value(value) if isinstance(value, Node) else value
    if wanted is not None and (is_root or _takes(wanted, set(fields))):
        return wanted(**fields)
    return _generic_tuple(tuple(fields))(*fields.values())


def _exported(value: Any, how: Export) -> Any:
    if value._is_objects:
        return value.tolist() if how.tolist_first else python_value(value)
    return to_rows(value, how) if how.tolist_first else to_dict(value, how)


def _as_list(leaf: Tensor) -> Any:
    return [row.tolist() for row in leaf.unbind(0)] if leaf.is_nested else leaf.tolist()


def _as_array(leaf: Tensor) -> Any:
    return tuple(row.numpy() for row in leaf.unbind(0)) if leaf.is_nested else leaf.numpy()


def _takes(kind: Any, keys: set[str]) -> bool:
    fields = set(kind._fields)
    return fields - kind._field_defaults.keys() <= keys <= fields


@lru_cache(maxsize=128)
def _generic_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("GenericDict", fields)
