"""Tells type checkers that typed classes have the constructor of a dataclass.

The marker sits on a metaclass, since a checker would refuse a frozen subclass of a marked base
class. At run time there is no metaclass, so typed classes mix with ``abc.ABC`` and the like.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar, dataclass_transform

if TYPE_CHECKING:
    from abc import ABCMeta

    import torch

    from tensordict_core.backend import DeviceLike, SizeLike

    Read = TypeVar("Read")
    Written = TypeVar("Written")

    class Keyword(Generic[Read, Written]):
        """An attribute that is also a keyword of the constructor, with a wider type there."""

        def __get__(self, instance: object, owner: type | None = None) -> Read: ...
        def __set__(self, instance: object, value: Written) -> None: ...

    SizeKeyword = Keyword[torch.Size, SizeLike | None]
    DeviceKeyword = Keyword[torch.device | None, DeviceLike | None]
    NamesKeyword = Keyword[list[str | None], Sequence[str | None] | None]

    @dataclass_transform(
        kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,)
    )
    class KeywordFields(ABCMeta):
        """The fields are keyword arguments."""

    @dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
    class PositionalFields(ABCMeta):
        """The fields are positional or keyword arguments."""

else:
    KeywordFields = PositionalFields = type
