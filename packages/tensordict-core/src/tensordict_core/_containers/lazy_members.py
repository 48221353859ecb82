"""The list of a lazy stack's members, as a user gets it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any


def _through_stack(method: Callable[..., Any]) -> Any:
    """Return ``method`` of a list, tried on a copy that the stack then checks and takes."""

    @functools.wraps(method)
    def call(self: MemberList, *args: Any, **kwargs: Any) -> Any:
        stack = self._stack()
        if stack is None or stack._stacked_members is not self:
            return method(self, *args, **kwargs)
        if method is list.append and getattr(args[0], "batch_size", None) == stack._member_size():
            return stack.append(args[0])  # Which costs the same however many members there are.
        if method is list.__setitem__ and type(args[0]) is int and stack._takes_as_it_is(args[1]):
            return method(self, *args)
        members = list(self)
        result = method(members, *args, **kwargs)
        stack.tensordicts = members
        return self if result is members else result

    return call


class MemberList(list[Any]):
    """A list whose changes keep the batch size of its stack true."""

    def __init__(self, stack: Any) -> None:
        super().__init__(stack._stacked_members)
        self._stack = weakref.ref(stack)

    append = _through_stack(list.append)
    extend = _through_stack(list.extend)
    insert = _through_stack(list.insert)
    pop = _through_stack(list.pop)
    remove = _through_stack(list.remove)
    clear = _through_stack(list.clear)
    __setitem__ = _through_stack(list.__setitem__)
    __delitem__ = _through_stack(list.__delitem__)
    __iadd__ = _through_stack(list.__iadd__)
    __imul__ = _through_stack(list.__imul__)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
