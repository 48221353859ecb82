"""A dataclass that acts as a batch of tensors."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor
from torch.compiler import is_compiling

from tensordict_core import is_non_tensor
from tensordict_core.backend import DeviceLike, ObjectColumn, SizeLike, class_of
from tensordict_keys import NestedKey, key_path
from tensordict_typed._definition import Defined, missing_attribute
from tensordict_typed._options import Options, subscript
from tensordict_typed._schema import Schema
from tensordict_typed._static import PositionalFields
from tensordict_typed._storage import FieldStorage

if TYPE_CHECKING:
    from tensordict_typed._static import DeviceKeyword, NamesKeyword, SizeKeyword


# TorchRL reads ``__getattr__`` from a class whose options are in brackets, to chain its own to it.
# Other classes go without unless they need it, since it slows every attribute down.
_BRACKETED = (("__getattr__", missing_attribute),)
_PROPERTIES = (property, functools.cached_property)


class TensorClass(Defined, metaclass=PositionalFields):
    """A dataclass whose fields share a batch size, and that has every operation of a tensordict.

    A field holds a tensor, another container, ``None``, or any Python value, which comes back as it
    went in. Defaults, ``dataclasses.field``, ``InitVar`` and ``__post_init__`` work as they do in a
    dataclass. ``__post_init__`` never changes the fields of loaded data, or of the result of an
    operation such as indexing. It runs on those only to set their other attributes, if it has any.

    Options are class keywords, and are inherited. The switches can also go in brackets, as in
    ``TensorClass["nocast", "shadow"]``.

    - ``nocast``: numbers and NumPy arrays stay as they are. By default they become tensors.
    - ``autocast``: each value is converted to the type that its field is annotated with.
    - ``tensor_only``: annotations may name only tensors and containers.
    - ``frozen``: attributes cannot be assigned, and the constructor locks the instance.
    - ``shadow``: a field may take the name of a method or attribute, and hides it.
    - ``skip_post_init_on_rebuild``: an operation never runs ``__post_init__``.
    - ``cast_filter``: the default for the argument of that name of ``to`` and the dtype casts.
    - ``kw_only``: the fields of this class, not of its subclasses, are taken by keyword only.

    Args:
        *args: The fields, in order.
        batch_size: The dimensions that every tensor starts with. By default, none.
        device: The device that tensors are moved to. By default each keeps its own.
        names: A name or ``None`` for each batch dimension.
        lock: Lock the instance. By default, only that of a frozen class is.
        **fields: The fields, by name.

    Raises:
        TypeError: If a field without a default is missing, or a name is not a field.
        RuntimeError: If a tensor does not start with the batch size.

    Examples:
        >>> import torch
        >>> from tensordict_typed import TensorClass
        >>> class Rays(TensorClass):
        ...     origin: torch.Tensor
        ...     heading: torch.Tensor
        ...     camera: str = "front"
        ...     def at(self, distance):
        ...         return self.origin + distance * self.heading
        >>> rays = Rays(torch.zeros(8, 3), torch.ones(8, 3), batch_size=[8])
        >>> rays[0].at(2.0), rays[0].camera
        (tensor([2., 2., 2.]), 'front')
    """

    if TYPE_CHECKING:
        # These make the keywords known. mypy compares what they give, not take, with the setters.
        _: dataclasses.KW_ONLY
        batch_size: SizeKeyword = SizeKeyword()  # type: ignore[override]
        device: DeviceKeyword = DeviceKeyword()  # type: ignore[override]
        names: NamesKeyword = NamesKeyword()  # type: ignore[override]
        lock: bool | None = None

    def __class_getitem__(cls, item: Any) -> Any:
        return subscript(cls, item, Options._fields, _BRACKETED)

    @classmethod
    def from_tensordict(
        cls, tensordict: Any, non_tensordict: dict[str, Any] | None = None, safe: bool | None = None
    ) -> Self:
        """Return an instance that keeps its data in ``tensordict``. No leaf is copied.

        ``__post_init__`` runs, unless the data is consolidated, or lies in a file or a store.
        Fields that it lacks are ``None``. In a ``TensorDict``, a nested level whose field is
        annotated with a tensorclass becomes an instance of that class. That, or a value in
        ``non_tensordict``, makes the instance use a shallow copy, and leave the original as it is.

        Args:
            tensordict: Any tensordict: in memory, a lazy stack, an HDF5 file or a store.
            non_tensordict: Python values for further fields.
            safe: Deprecated. ``False`` skips the test that ``tensordict`` is one.

        Raises:
            TypeError: If it is not a tensordict.
            ValueError: If one of its keys is not a field.
            KeyError: If both arguments give the same field.
        """
        if safe is not None and not is_compiling():
            warnings.warn("safe is deprecated: leave it out.", DeprecationWarning, stacklevel=2)
        source = cls._with_nested_classes(tensordict)
        return cls._from_tensordict(source, non_tensordict, safe is not False)

    @classmethod
    def from_dict(
        cls,
        input_dict: Any,
        *,
        auto_batch_size: bool | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """Build an instance from a dictionary, with the arguments of ``TensorDict.from_dict``.

        Fields that it lacks are ``None``, with a ``FutureWarning`` if they have another default.

        Raises:
            ValueError: If a key is not a field.
        """
        if isinstance(input_dict, dict):
            _warn_of_unused_defaults(cls._schema, input_dict)
            input_dict = _without_unset(cls._schema, input_dict)
        result: Self = super().from_dict(
            input_dict,
            auto_batch_size=auto_batch_size,
            batch_size=batch_size,
            device=device,
            batch_dims=batch_dims,
            names=names,
        )
        return result

    @classmethod
    def fields(cls) -> tuple[dataclasses.Field[Any], ...]:
        """Return what ``dataclasses.fields`` does, which is to be preferred."""
        warnings.warn(
            "fields() is deprecated: use dataclasses.fields().", DeprecationWarning, stacklevel=2
        )
        return dataclasses.fields(cls._schema.template)

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        """Return a field or a property of the author's, or an entry further down.

        Args:
            key: The name of a field, or a nested key.
            default: The result if there is no such field or entry. A field that is ``None`` exists.
            **ragged: As for ``TensorDict.get``.
        """
        if type(key) is str and key in self._plain and not ragged:
            return getattr(self, key)
        *above, name = key_path(key)
        parent = self._branch(above)
        if not isinstance(parent, FieldStorage):
            return super().get(key, default, **ragged)
        if name not in parent._schema.fields:
            member = getattr(type(parent), name, None)
            if isinstance(member, _PROPERTIES) and not hasattr(TensorClass, name):
                return getattr(parent, name)
            return super().get(key, default, **ragged)
        if ragged and not is_non_tensor(class_of(parent._describe(name))):
            value = super().get(key, None, **ragged)
            if value is not None:
                return value
        return parent._field_value(name)

    def get_at(self, key: NestedKey, index: Any, default: Any = None, **ragged: Any) -> Any:
        """Return some rows of a field or an entry. A Python value comes as :meth:`get` gives it.

        Args:
            key: The name of a field, or a nested key.
            index: The rows.
            default: The result if there is no such field or entry.
            **ragged: As in :meth:`get`.
        """
        value = super().get_at(key, index, default, **ragged)
        if type(value) is Tensor:
            return value
        if value is default:
            return self.get(key, default)
        return value._content() if isinstance(value, ObjectColumn) else value

    def non_tensor_items(self, include_nested: bool = False) -> tuple[tuple[Any, Any], ...]:
        """Return the non-tensor entries with their keys, and then the fields that are ``None``.

        Args:
            include_nested: Also list the non-tensor entries of nested levels.
        """
        unset = [(name, None) for name in self._unset_fields()]
        return (*super().non_tensor_items(include_nested), *unset)

    def set(
        self, key: NestedKey, value: Any, inplace: bool = False, non_blocking: bool = False
    ) -> Self:
        """Store a field as assignment does, even in a frozen class, or an entry further down.

        Args:
            key: The name of a field, or a nested key that starts with one.
            value: The value. ``None`` unsets a field.
            inplace: Copy into the tensor that is there, if there is one.
            non_blocking: Do not wait for a copy between devices.

        Raises:
            AttributeError: If there is no such field.
            RuntimeError: If the instance is locked, or the value does not fit the batch size.
        """
        # A tensor needs no casting, so the source can take it by its own quickest way.
        if type(value) is Tensor and type(key) is str and key in self._direct:
            self._tensordict.set(key, value, inplace, non_blocking=non_blocking)
            return self
        path = key_path(key)
        parent = self._branch(path[:-1])
        if isinstance(parent, FieldStorage):
            parent._set_field(path[-1], value, inplace, non_blocking)
        else:
            self._set_path(path, value, inplace, non_blocking)
        return self

    def del_(self, key: NestedKey) -> Self:
        """Set a field to ``None``, or remove an entry further down.

        Args:
            key: The name of a field, or a nested key.

        Raises:
            KeyError: If there is no such field or entry.
        """
        path = key_path(key)
        if len(path) > 1 or path[0] not in self._schema.fields:
            return super().del_(key)
        self._set_field(path[0], None)
        return self


def _warn_of_unused_defaults(schema: Schema, values: Mapping[Any, Any]) -> None:
    if is_compiling():
        return
    given = {key_path(key)[0] for key in values}
    unused = [
        name
        for name, field in schema.fields.items()
        if name not in given and field.in_init and (field.default is not None or field.factory)
    ]
    if unused:
        warnings.warn(
            f"{schema.title}.from_dict() leaves the missing fields {unused} as None. From "
            "TensorDict 0.17 on they will get their defaults.",
            FutureWarning,
            stacklevel=3,
        )


def _without_unset(schema: Schema, values: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out the fields that are ``None``, in nested tensorclasses too."""
    kept = {}
    for key, value in values.items():
        if isinstance(value, dict) and key in schema.fields:
            target = schema.fields[key].container
            if target is not None and issubclass(target, FieldStorage):
                value = _without_unset(target._schema, value)
        if value is not None or key not in schema.fields:
            kept[key] = value
    return kept
