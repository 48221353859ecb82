"""Makes a tensorclass of a class that was written without ``TensorClass`` as a base."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, Generic, TypeVar, dataclass_transform, overload

from torch import Tensor

from tensordict_core import TensorDict
from tensordict_core.backend import Node, register_dataclass_converter
from tensordict_typed._dataclass_methods import is_generated
from tensordict_typed._definition import CastFilter
from tensordict_typed._options import Options
from tensordict_typed._schema import own_schema
from tensordict_typed._tensorclass import TensorClass

T = TypeVar("T")

_NOT_COPIED = frozenset(
    {"__dict__", "__weakref__", "__slots__", "__dataclass_fields__", "__dataclass_params__"}
)


@overload
def tensorclass(cls: type[T], /) -> type[T]: ...


@overload
def tensorclass(
    cls: Any = None,
    /,
    *,
    autocast: bool = False,
    frozen: bool = False,
    nocast: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    skip_post_init_on_rebuild: bool = False,
    cast_filter: CastFilter | None = None,
    kw_only: bool = False,
) -> Any: ...


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def tensorclass(
    cls: Any = None,
    /,
    *,
    autocast: bool = False,
    frozen: bool = False,
    nocast: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    skip_post_init_on_rebuild: bool = False,
    cast_filter: CastFilter | None = None,
    kw_only: bool = False,
) -> Any:
    """Turn a class with annotated fields into a subclass of :class:`TensorClass`.

    The result is a new class with the same name and body. A type checker sees its fields but not
    the inherited operations, so prefer to derive from :class:`TensorClass`.

    Args:
        cls: The class. Leave it out to get a decorator with the options below, which
            :class:`TensorClass` describes. An option that a base class sets stays set.
        autocast: Convert each value to the type of its field.
        frozen: Refuse attribute assignment, and lock new instances.
        nocast: Keep Python numbers and NumPy arrays as they are.
        shadow: Let a field hide a method or attribute of the same name.
        tensor_only: Refuse annotations other than tensors and containers.
        skip_post_init_on_rebuild: Never run ``__post_init__`` during an operation.
        cast_filter: Chooses the leaves that a dtype cast changes, by default.
        kw_only: Take the fields of this class by keyword only.

    Raises:
        TypeError: If ``cls`` is not a class, or the options contradict each other.
        AttributeError: If a field would hide a method, without ``shadow``.

    Examples:
        >>> import torch
        >>> from tensordict_typed import tensorclass
        >>> @tensorclass
        ... class Sample:
        ...     image: torch.Tensor
        ...     subset: str = "train"
        >>> batch = Sample(torch.zeros(8, 28, 28), batch_size=[8])
        >>> batch[:2].image.shape, batch[0].subset
        (torch.Size([2, 28, 28]), 'train')
    """
    options = Options(autocast, nocast, tensor_only, frozen, shadow, skip_post_init_on_rebuild)
    keywords: dict[str, Any] = dict.fromkeys(options.chosen(), True)
    if kw_only:
        keywords["kw_only"] = True
    if cast_filter is not None:
        keywords["cast_filter"] = cast_filter

    return functools.partial(_remade, keywords=keywords) if cls is None else _remade(cls, keywords)


def _remade(cls: Any, keywords: dict[str, Any]) -> type:
    """Define ``cls`` again, with ``TensorClass`` among its bases."""
    if not isinstance(cls, type):
        raise TypeError(f"tensorclass decorates a class, got {cls!r}.")
    schema = own_schema(cls)
    # A subclass of a tensorclass became one when it was defined, and its body was rewritten then.
    body = dict(schema.body) if schema else _plain_body(cls)
    body = {name: value for name, value in body.items() if name not in _NOT_COPIED}
    body["__qualname__"] = cls.__qualname__
    for cell in _class_cells(cls, body):
        body["__classcell__"] = cell
    bases = [base for base in cls.__bases__ if base is not object]
    if not issubclass(cls, TensorClass):
        bases.insert(bases.index(Generic) if Generic in bases else len(bases), TensorClass)
    if schema:
        keywords = schema.keywords | keywords
    elif getattr(vars(cls).get("__dataclass_params__"), "frozen", False):
        keywords = keywords | {"frozen": True}
    keywords = keywords | {"metaclass": type(cls)}
    return types.new_class(cls.__name__, tuple(bases), keywords, lambda ns: ns.update(body))


def _plain_body(cls: type) -> dict[str, Any]:
    """Return the body of a class as it was before ``@dataclass``, if that was applied."""
    body = {
        name: value
        for name, value in vars(cls).items()
        if not (is_generated(cls, name) or isinstance(value, types.MemberDescriptorType))
    }
    specs = vars(cls).get("__dataclass_fields__", {})
    for name in inspect.get_annotations(cls):
        if name in specs and specs[name] in dataclasses.fields(cls):
            body[name] = copy.copy(specs[name])
    return body


def _class_cells(cls: type, body: dict[str, Any]) -> Iterator[types.CellType]:
    """Find the cell through which ``super()`` in the methods of ``cls`` knows their class."""
    pending, seen = list(body.values()), set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                try:
                    content = cell.cell_contents
                except ValueError:
                    continue
                if name == "__class__" and content is cls:
                    yield cell
                    return
                pending.append(content)
        # The functions inside properties, class methods and decorators that are objects.
        if item is not cls and hasattr(type(item), "__get__"):
            inner = ("fget", "fset", "fdel", "__func__", "__wrapped__", "func")
            pending += [getattr(item, name, None) for name in inner]


def from_dataclass(
    obj: Any,
    *,
    dest_cls: type | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: Any = None,
    frozen: bool = False,
    autocast: bool = False,
    nocast: bool = False,
    inplace: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    device: Any = None,
) -> Any:
    """Make a tensorclass of a dataclass, or an instance of one from an instance of the other.

    The new class is named ``<name>_tc`` and derives from the dataclass, so it keeps the methods.
    Equal calls give the same class, which lets their results be stacked.

    Args:
        obj: A dataclass or an instance of one. Tensors are not copied.
        dest_cls: The tensorclass to build, in place of a new one.
        auto_batch_size: Take the longest shape that the fields start with as the batch size.
        batch_dims: Does the same, up to this many dimensions.
        batch_size: The batch size, if it is not to be found from the fields.
        frozen: An option of the new class, as in :class:`TensorClass`.
        autocast: Likewise.
        nocast: Likewise.
        shadow: Likewise.
        tensor_only: Likewise.
        inplace: Only ``False`` is accepted: the dataclass itself is never changed.
        device: The device of the instance.

    Raises:
        TypeError: If ``obj`` is not a dataclass, or the arguments contradict each other.

    Examples:
        >>> import dataclasses, torch
        >>> from tensordict_typed import from_dataclass
        >>> @dataclasses.dataclass
        ... class Ray:
        ...     origin: torch.Tensor
        ...     length: torch.Tensor
        >>> rays = from_dataclass(Ray(torch.zeros(5, 3), torch.ones(5)), auto_batch_size=True)
        >>> type(rays).__name__, rays[0].origin.shape
        ('Ray_tc', torch.Size([3]))
    """
    if not dataclasses.is_dataclass(obj):
        raise TypeError(f"Expected a dataclass or an instance of one, got {obj!r}.")
    if inplace:
        raise TypeError("inplace=True is not supported: use the class that from_dataclass returns.")
    options = Options(autocast, nocast, tensor_only, frozen, shadow).chosen()
    automatic = auto_batch_size or batch_dims is not None
    if isinstance(obj, type):
        if automatic or any(value is not None for value in (dest_cls, batch_size, device)):
            raise TypeError("dest_cls, device and the batch size are for an instance, not a class.")
        return _converted(obj, options)
    if automatic and batch_size is not None:
        raise TypeError("batch_size is exclusive with auto_batch_size and batch_dims.")
    if dest_cls is not None and options:
        raise TypeError(f"{options[0]} is an option of a new class, so it cannot go with dest_cls.")
    if dest_cls is not None and not issubclass(dest_cls, TensorClass):
        raise TypeError(f"dest_cls must be a tensorclass, got {dest_cls!r}.")
    cls: Any = dest_cls or _converted(type(obj), options)
    result = cls._around(TensorDict(batch_size=batch_size, device=device))
    for spec in dataclasses.fields(obj):
        value = getattr(obj, spec.name, None)
        # Kept as an object, the tensors of an inner dataclass would not follow the rows.
        if _holds_tensors(value):
            value = from_dataclass(value, batch_size=batch_size, nocast=cls._schema.options.nocast)
        result._set_field(spec.name, value)
    if automatic:
        result._tensordict.auto_batch_size_(batch_dims)
    # The dataclass has run its own __post_init__ on these values already.
    if dest_cls is not None:
        result._run_post_init()
    if cls._schema.options.frozen:
        result._lock()
    return result


def _holds_tensors(value: Any) -> bool:
    """Tell whether a value is an instance of a plain dataclass with a tensor in a field."""
    if isinstance(value, (type, Node)) or not dataclasses.is_dataclass(value):
        return False
    inner = [getattr(value, spec.name, None) for spec in dataclasses.fields(value)]
    return any(isinstance(item, (Tensor, Node)) or _holds_tensors(item) for item in inner)


def _converted(cls: Any, options: tuple[str, ...]) -> Any:
    if issubclass(cls, TensorClass):
        return cls
    # A class knows its subclasses, so finding an earlier result needs no cache that keeps it alive.
    name = f"{cls.__name__}_tc"
    keywords = dict.fromkeys(options, True)
    if cls.__dataclass_params__.frozen:
        keywords["frozen"] = True
    for known in type.__subclasses__(cls):
        schema = own_schema(known)
        if schema and known.__name__ == name and schema.keywords == keywords:
            return known
    body = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}_tc"}
    return types.new_class(name, (cls, TensorClass), keywords, lambda ns: ns.update(body))


register_dataclass_converter(from_dataclass)
