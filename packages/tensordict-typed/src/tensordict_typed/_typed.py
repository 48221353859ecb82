"""A tensordict whose keys are declared."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch.compiler import is_compiling

from tensordict_core import TensorDict, TensorDictBase
from tensordict_core.backend import (
    DeviceLike,
    SizeLike,
    is_branch,
    rebuilds_for_torch,
    took_tensors,
)
from tensordict_typed._declared import Declared
from tensordict_typed._flat import flat_source
from tensordict_typed._options import CASTING_MODES, subscript
from tensordict_typed._schema import Schema, inherited_options, own_copy
from tensordict_typed._static import KeywordFields

if TYPE_CHECKING:
    from tensordict_typed._static import DeviceKeyword, NamesKeyword, SizeKeyword

_KEYWORDS = ("device", "names", "non_blocking", "lock")


class TypedTensorDict(Declared, TensorDictBase, metaclass=KeywordFields):
    """A tensordict whose entries are declared as annotations, and read as attributes.

    A subclass adds its fields to those of its parents. A field may be left out if it has a default,
    which its attribute then gives without storing it, or if it is marked ``NotRequired``. Every
    operation of :class:`TensorDictBase` works, and keeps the class.

    Two options are set as class keywords or in brackets, ``TypedTensorDict["frozen"]``, and are
    inherited. ``frozen`` makes the constructor lock each instance. ``shadow`` lets a field take the
    name of a method or attribute, and hide it.

    Args:
        batch_size: The dimensions that every entry starts with. By default, none.
        device: The device that entries are moved to. By default each keeps its own.
        names: A name or ``None`` for each batch dimension.
        non_blocking: As for :class:`TensorDict`.
        lock: Lock the instance.
        **fields: The value of each field. They may also come as one mapping, by position.

    Raises:
        TypeError: If a required field is missing, or a name is not a field.

    Examples:
        >>> import torch
        >>> from tensordict_typed import TypedTensorDict
        >>> class Step(TypedTensorDict):
        ...     obs: torch.Tensor
        ...     reward: torch.Tensor
        >>> steps = Step(obs=torch.zeros(8, 4), reward=torch.ones(8), batch_size=[8])
        >>> steps[:2].obs.shape
        torch.Size([2, 4])
        >>> steps["reward"] is steps.reward
        True
    """

    # A field takes over the keyword of the same name.
    _takes_batch_size: ClassVar[bool] = True
    # Keywords that need no check and no step besides being stored, if there are such.
    _usual_fields: ClassVar[tuple[str, ...] | None] = None
    __required_keys__: ClassVar[frozenset[str]] = frozenset()
    __optional_keys__: ClassVar[frozenset[str]] = frozenset()

    if TYPE_CHECKING:
        # These make the keywords known. mypy compares what they give, not take, with the setters.
        batch_size: SizeKeyword = SizeKeyword()  # type: ignore[override]
        device: DeviceKeyword = DeviceKeyword()  # type: ignore[override]
        names: NamesKeyword = NamesKeyword()  # type: ignore[override]
        non_blocking: bool | None = None
        lock: bool = False

    else:
        # With the keywords named here, Python would compare every field with each of them.
        @rebuilds_for_torch
        def __init__(self, source=None, /, **fields):
            batch_size = fields.pop("batch_size", None) if self._takes_batch_size else None
            data = None
            if source is None and tuple(fields) == self._usual_fields:
                data = flat_source(fields, batch_size)
            if data is None:
                if took_tensors(self, fields):
                    return
                data = self._new_source(source, fields, batch_size)
            object.__setattr__(self, "_tensordict", data)

    def __init_subclass__(
        cls,
        *,
        shadow: bool | None = None,
        frozen: bool | None = None,
        autocast: bool | None = None,
        nocast: bool | None = None,
        tensor_only: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        for name, value in zip(CASTING_MODES, (autocast, nocast, tensor_only), strict=True):
            if value:
                warnings.warn(
                    f"{name} has no effect on a TypedTensorDict, and goes in TensorDict 0.17.",
                    DeprecationWarning,
                    stacklevel=2,
                )
        options = inherited_options(cls).overridden(shadow=shadow, frozen=frozen)
        schema = Schema(cls, options, kw_only=True, private=False)
        cls._declare(schema)
        cls._finishes_results = schema.may_nest or bool(schema.mutable_defaults)
        cls._takes_batch_size = "batch_size" not in schema.fields
        cls._usual_fields = None if options.frozen else schema.names
        cls.__required_keys__ = frozenset(schema.required)
        cls.__optional_keys__ = frozenset(schema.names) - cls.__required_keys__

    def __class_getitem__(cls, item: Any) -> Any:
        return subscript(cls, item, ("shadow", "frozen", *CASTING_MODES))

    @classmethod
    def from_tensordict(cls, td: Any, *, check: bool = True) -> Self:
        """Return an instance that keeps its data in ``td``, so that each sees the other's writes.

        Args:
            td: Any container: in memory, a lazy stack, an HDF5 file or a store. No leaf is read.
                Keys that are not fields stay, and can be read by key.
            check: Refuse it if a required field is missing. If not, reading that field raises
                ``AttributeError`` until it is set.

        Raises:
            TypeError: If ``td`` is no container, or lacks a required field.

        Examples:
            >>> import torch
            >>> from tensordict_core import TensorDict
            >>> from tensordict_typed import TypedTensorDict
            >>> class Step(TypedTensorDict):
            ...     reward: torch.Tensor
            >>> data = TensorDict(reward=torch.zeros(2), batch_size=[2])
            >>> Step.from_tensordict(data).reward = torch.ones(2)
            >>> data["reward"]
            tensor([1., 1.])
        """
        title = f"{cls.__name__}.from_tensordict()"
        if not is_branch(td):
            raise TypeError(f"{title} takes a tensordict, not {type(td).__name__}.")
        if check and (missing := cls._schema.missing(td._keys())):
            raise TypeError(_missing_text(title, missing))
        return cls._around(td._tensordict if type(td) is cls else td)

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
        check: bool = True,
    ) -> Self:
        """Build an instance from a dictionary. Keys that are not fields are kept.

        Args:
            input_dict: The values. A dictionary among them becomes a ``TensorDict``.
            auto_batch_size: Take the longest shape that all entries start with as the batch size.
            batch_size: The batch size, if it is not to be found from the entries.
            device: The device that entries are moved to.
            batch_dims: Find the batch size, with this many dimensions at most.
            names: A name or ``None`` for each batch dimension.
            check: Give a ``FutureWarning`` if a required field is missing.

        Raises:
            ValueError: If both ``batch_size`` and ``batch_dims`` are given.
        """
        result: Self = super().from_dict(
            input_dict,
            auto_batch_size=auto_batch_size,
            batch_size=batch_size,
            device=device,
            batch_dims=batch_dims,
            names=names,
        )
        if check and (missing := cls._schema.missing(result._keys())) and not is_compiling():
            warnings.warn(
                _missing_text(f"{cls.__name__}.from_dict()", missing)
                + ". This becomes a TypeError in TensorDict 0.17; check=False allows it.",
                FutureWarning,
                stacklevel=2,
            )
        return result

    @classmethod
    def _constructed(cls, dense: Any) -> Any:
        if isinstance(dense, cls):
            return dense
        return cls._around(dense._tensordict if isinstance(dense, Declared) else dense)

    @classmethod
    def _from_tensordict(cls, tensordict: Any) -> Self:
        return cls._around(tensordict)

    def _finish_result(self, result: Self) -> None:
        super()._finish_result(result)
        if self._own_defaults:
            result._own_defaults = {
                name: own_copy(value) for name, value in self._own_defaults.items()
            }

    def _field_value(self, name: str) -> Any:
        value = self._tensordict._get(name)
        if value is not None:
            return self._as_declared(name, value)
        field = self._schema.fields[name]
        if not field.has_default:
            raise AttributeError(f"{type(self).__name__!r} has field {name!r} declared but not set")
        if name not in self._schema.mutable_defaults:
            return field.default
        if name not in self._own_defaults:
            self._own_defaults = {**self._own_defaults, name: field.initial_value()}
        return self._own_defaults[name]

    def _set_field(self, name: str, value: Any) -> None:
        if value is None and name in self._schema.none_by_default:
            self._tensordict.exclude(name, inplace=True)
        else:
            self._set_path((name,), value, False, False)

    def _new_source(self, source: Any, given: dict[str, Any], batch_size: Any) -> TensorDict:
        if type(self) is TypedTensorDict:
            raise TypeError("TypedTensorDict has no fields: derive a class that declares some.")
        schema = self._schema
        keywords = {k: given.pop(k) for k in _KEYWORDS if k in given and k not in schema.fields}
        if schema.options.frozen:
            keywords["lock"] = True
        if source is not None or tuple(given) != schema.names or schema.none_by_default:
            given = self._checked(source, given)
        return TensorDict(given, batch_size, **keywords)

    def _checked(self, source: Mapping[str, Any] | None, given: dict[str, Any]) -> dict[str, Any]:
        """Return the entries for the arguments of the constructor, in the order of the fields."""
        schema, title = self._schema, f"{type(self).__name__}()"
        if source is not None:
            if not isinstance(source, Mapping):
                raise TypeError(f"{title} takes its fields by keyword, or as one mapping.")
            given = {**dict(source.items()), **given}
        if unknown := [str(name) for name in given if name not in schema.fields]:
            raise TypeError(
                f"{title} got unexpected field(s): {', '.join(unknown)}. "
                + schema.hint_for(unknown[0])
            )
        if missing := schema.missing(given):
            raise TypeError(_missing_text(title, missing))
        for name in schema.factories:
            if name not in given:
                given[name] = schema.fields[name].initial_value()
        return {
            name: given[name]
            for name in schema.names
            if name in given and not (given[name] is None and name in schema.none_by_default)
        }


def _missing_text(title: str, missing: list[str]) -> str:
    return f"{title} missing required field(s): {', '.join(sorted(missing))}"
