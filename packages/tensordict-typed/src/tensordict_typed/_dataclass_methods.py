"""Keeps the methods that ``@dataclass`` wrote for a base class from hiding a tensorclass's."""

from __future__ import annotations

import inspect

_REPLACEABLE = ("__eq__", "__repr__", "__hash__", "__setattr__", "__delattr__")


def is_generated(cls: type, name: str) -> bool:
    """Tell whether ``@dataclass``, and not the author of ``cls``, put ``name`` in its body."""
    body = vars(cls)
    if "__dataclass_fields__" not in body or name not in ("__init__", *_REPLACEABLE):
        return False
    if name == "__hash__" and body[name] is None:
        return True
    code = getattr(inspect.unwrap(body[name]), "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__")


def skip_generated(cls: type) -> None:
    """Make ``cls`` inherit the first definition of each special method that someone wrote."""
    for name in _REPLACEABLE:
        owners = [base for base in cls.__mro__ if name in vars(base)]
        written = next(base for base in owners if not is_generated(base, name))
        if written is not owners[0]:
            setattr(cls, name, vars(written)[name])
