"""Modules whose input and output are tensorclasses. Importing this loads ``tensordict_core.nn``."""

from __future__ import annotations

import abc
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from torch import nn

from tensordict_core import is_tensorclass
from tensordict_core.nn import TensorDictModuleBase, dispatch
from tensordict_keys import KeyPath
from tensordict_typed._validation import may_be_none

__all__ = ["TensorClassModuleBase", "TensorClassModuleWrapper"]

InputClass = TypeVar("InputClass")
OutputClass = TypeVar("OutputClass")


class TensorClassModuleBase(nn.Module, abc.ABC, Generic[InputClass, OutputClass]):
    """A module that declares the classes of its input and output, in brackets.

    Attributes:
        input_type: The first class in the brackets: a tensorclass, or ``torch.Tensor``.
        output_type: The second one.

    Examples:
        >>> import torch
        >>> from tensordict import TensorClass, TensorClassModuleBase, TensorDict
        >>> class Box(TensorClass):
        ...     width: torch.Tensor
        ...     height: torch.Tensor
        >>> class Measure(TensorClass):
        ...     area: torch.Tensor
        >>> class Area(TensorClassModuleBase[Box, Measure]):
        ...     def forward(self, box: Box) -> Measure:
        ...         return Measure(box.width * box.height, batch_size=box.batch_size)
        >>> Area().as_td_module()(TensorDict(width=2, height=3, colour="red"))["area"]
        tensor(6)
    """

    input_type: type[InputClass]
    output_type: type[OutputClass]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in vars(cls).get("__orig_bases__", ()):
            origin: Any = typing.get_origin(base)
            if isinstance(origin, type) and issubclass(origin, TensorClassModuleBase):
                # A generic subclass leaves type variables for its own subclasses to fill.
                given = dict(zip(vars(origin)["__parameters__"], typing.get_args(base)))
                variables = vars(TensorClassModuleBase)["__parameters__"]
                for name, variable in zip(("input_type", "output_type"), variables):
                    declared = getattr(origin, name, variable)
                    setattr(cls, name, given.get(declared, declared))

    @abc.abstractmethod
    def forward(self, x: InputClass) -> OutputClass:
        """Compute the output.

        Args:
            x: The input.
        """

    if typing.TYPE_CHECKING:

        def __call__(self, x: InputClass) -> OutputClass:
            """Run :meth:`forward` with the hooks."""

    def as_td_module(self) -> TensorClassModuleWrapper:
        """Return this module as one that takes and returns a tensordict.

        Raises:
            ValueError: Unless both classes are tensorclasses.
        """
        return TensorClassModuleWrapper(self)


class TensorClassModuleWrapper(TensorDictModuleBase):
    """Runs a :class:`TensorClassModuleBase` on a tensordict, with the fields as its keys.

    Args:
        module: The module. Its input and output have to be tensorclasses.

    Raises:
        ValueError: If they are not.
    """

    _required_keys: Sequence[KeyPath] = ()

    def __init__(self, module: TensorClassModuleBase[Any, Any]) -> None:
        super().__init__()
        classes = [getattr(module, name, None) for name in ("input_type", "output_type")]
        if not all(isinstance(cls, type) and is_tensorclass(cls) for cls in classes):
            raise ValueError(
                "Only TensorClassModuleBase implementations with both input and output type as "
                f"TensorClass can be converted to TensorDictModule. {type(module).__name__} has "
                f"{classes[0]} and {classes[1]}."
            )
        self.tc_module = module
        inputs = dict(_field_paths(module.input_type, ()))
        self.in_keys = list(inputs)
        self.out_keys = list(dict(_field_paths(module.output_type, ())))
        self._required_keys = [path for path, is_required in inputs.items() if is_required]

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: Any, tensordict_out: Any = None) -> Any:
        """Return the fields of the output in a new tensordict. The input is not changed.

        Args:
            tensordict: The input. Entries that are not fields of the input class are left out.
            tensordict_out: A tensordict to write the output into, and to return.

        Raises:
            KeyError: If the input lacks a field that has no default and cannot be ``None``.
        """
        cls = self.tc_module.input_type
        for key in self._required_keys:
            tensordict.entry_class(key)
        fields = tensordict.select(*self.in_keys, strict=False, as_tensordict=True)
        output = self.tc_module(cls.from_tensordict(fields)).to_tensordict()
        return output if tensordict_out is None else tensordict_out.update(output)


def _field_paths(cls: Any, outer: tuple[type, ...]) -> Iterator[tuple[KeyPath, bool]]:
    """Yield the key of each field, through nested tensorclasses, and whether it has to be set."""
    for name, field in cls._schema.fields.items():
        is_required, inner = field.required and not may_be_none(field), field.container
        if inner is not None and is_tensorclass(inner) and inner not in (cls, *outer):
            for path, is_inner_required in _field_paths(inner, (cls, *outer)):
                yield (name, *path), is_required and is_inner_required
        else:
            yield (name,), is_required
