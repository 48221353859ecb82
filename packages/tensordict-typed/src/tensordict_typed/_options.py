"""The options of a typed class, given as class keywords or as ``Base["option"]``."""

from __future__ import annotations

import functools
import types
from typing import Any, Generic, NamedTuple

CASTING_MODES = ("autocast", "nocast", "tensor_only")
Members = tuple[tuple[str, Any], ...]


class Options(NamedTuple):
    """The switches that a subclass inherits."""

    autocast: bool = False
    nocast: bool = False
    tensor_only: bool = False
    frozen: bool = False
    shadow: bool = False
    skip_post_init_on_rebuild: bool = False

    def chosen(self) -> tuple[str, ...]:
        """Return the names of those that are on."""
        return tuple(name for name, value in self._asdict().items() if value)

    def overridden(self, **given: bool | None) -> Options:
        """Return these options with those that a subclass sets. ``None`` keeps one.

        Raises:
            TypeError: If two ways to cast are given.
        """
        chosen = {name: bool(value) for name, value in given.items() if value is not None}
        modes = [name for name in CASTING_MODES if chosen.get(name)]
        if len(modes) > 1:
            raise TypeError(f"{modes[0]} is exclusive with {modes[1]}: set only one of them.")
        if modes:
            chosen = dict.fromkeys(CASTING_MODES, False) | chosen
        return self._replace(**chosen)


class UnknownOptionError(TypeError, ValueError):
    """The brackets after a typed class hold something that is not one of its options."""


def subscript(cls: type, item: Any, known: tuple[str, ...], members: Members = ()) -> Any:
    """Return what ``cls[item]`` means: a base class with options set, or a generic alias."""
    names = item if isinstance(item, tuple) else (item,)
    if all(isinstance(name, str) and name in known for name in names):
        return _with_options(cls, tuple(sorted(set(names))), members)
    if Generic in cls.__mro__ and getattr(cls, "__parameters__", None):
        return vars(Generic)["__class_getitem__"].__get__(None, cls)(item)
    raise UnknownOptionError(
        f"Unknown option in {cls.__name__}[{item!r}]. The options are: {', '.join(known)}."
    )


@functools.cache
def _with_options(cls: type, names: tuple[str, ...], members: Members) -> type:
    title = f"{cls.__name__}[{', '.join(map(repr, names))}]"
    body = {"__module__": cls.__module__, "__doc__": cls.__doc__, **dict(members)}
    return types.new_class(title, (cls,), dict.fromkeys(names, True), lambda ns: ns.update(body))
