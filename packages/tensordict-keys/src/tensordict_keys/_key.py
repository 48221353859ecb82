"""What a key is, and its two canonical spellings.

- A key is a string, or a non-empty tuple of keys.
- Its path is the flat tuple of its strings. Its shortest form drops the tuple around one string.
- These functions run on every keyed access and under ``torch.compile``: plain loops, no cache.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, TypeAlias, TypeGuard

KEY_SEPARATOR: Final = "."
KeyPath: TypeAlias = tuple[str, ...]

if TYPE_CHECKING:
    from collections.abc import Sequence

    NestedKey: TypeAlias = str | tuple["NestedKey", ...]
else:
    # A recursive alias cannot be given to isinstance, so at run time the name is a class.

    class _KeyCheck(type):
        def __instancecheck__(cls, obj):
            return is_key(obj)

        def __subclasscheck__(cls, subclass):
            # torch.compile answers isinstance from the type alone, by asking this.
            return subclass is cls or issubclass(subclass, (str, tuple))

    class NestedKey(metaclass=_KeyCheck):
        """The type of a key: a string, or a non-empty tuple of keys.

        Use it in annotations and in ``isinstance``. It has no instances of its own.
        ``torch.compile`` lets ``isinstance`` see only the type, so there any tuple passes.
        :func:`is_key` is exact everywhere.

        Examples:
            >>> from tensordict_keys import NestedKey
            >>> isinstance(("arm", "pos"), NestedKey), isinstance(("arm", 0), NestedKey)
            (True, False)
        """

        def __init__(self, *args, **kwargs):
            raise TypeError('NestedKey is only a type. Write a key as "a" or as ("a", "b").')


def unravel_key_to_tuple(key: object) -> KeyPath:
    """Return the flat tuple of strings that ``key`` spells, or ``()`` if it is not a key.

    Args:
        key: Any object. :func:`key_path` is the variant that raises.

    Examples:
        >>> from tensordict_keys import unravel_key_to_tuple
        >>> unravel_key_to_tuple("time"), unravel_key_to_tuple((("arm",), "pos"))
        (('time',), ('arm', 'pos'))
        >>> unravel_key_to_tuple(("arm", 0))
        ()
    """
    if type(key) is tuple:
        for part in key:
            if type(part) is not str:
                return _flattened(key)
        return key
    if isinstance(key, str):
        return (key,)
    return _flattened(key) if isinstance(key, tuple) else ()


def _flattened(key: tuple[object, ...]) -> KeyPath:
    path: KeyPath = ()
    for part in key:
        inner = (part,) if type(part) is str else unravel_key_to_tuple(part)
        if not inner:
            return ()
        path += inner
    return path


def is_key(obj: object) -> TypeGuard[NestedKey]:
    """Tell whether ``obj`` is a string or a non-empty tuple of keys.

    Args:
        obj: Any object.
    """
    return type(obj) is str or len(unravel_key_to_tuple(obj)) > 0


def key_path(key: object) -> KeyPath:
    """Return the flat tuple of strings that ``key`` spells.

    Args:
        key: A nested key. A subclass of ``str``, such as a ``StrEnum``, counts as a string.

    Raises:
        KeyError: If ``key`` is not a key.

    Examples:
        >>> from tensordict_keys import key_path
        >>> key_path("time"), key_path(("arm", ("gripper", "force")))
        (('time',), ('arm', 'gripper', 'force'))
    """
    if type(key) is str:
        return (key,)
    if type(key) is tuple and key:
        # Repeated from unravel_key_to_tuple: a call costs as much as this loop.
        for part in key:
            if type(part) is not str:
                break
        else:
            return key
    path = unravel_key_to_tuple(key)
    if not path:
        raise KeyError(
            "Only NestedKeys are supported: a key must be a string or a non-empty, "
            f"possibly nested tuple of strings. Got key {key!r}."
        )
    return path


def shortest_key(path: KeyPath) -> str | KeyPath:
    """Return the only string of ``path``, or ``path`` itself if it has several.

    Args:
        path: A flat tuple of strings. It is not checked.
    """
    return path[0] if len(path) == 1 else path


def unravel_key(key: NestedKey) -> str | KeyPath:
    """Return the shortest spelling of ``key``: a string, or a flat tuple of several strings.

    Args:
        key: A string or a tuple. A tuple that is not a key gives ``()``, so the truth of the
            result tells a nested key from an index such as ``(0, slice(2))``.

    Raises:
        RuntimeError: If ``key`` is neither a string nor a tuple.

    Examples:
        >>> from tensordict_keys import unravel_key
        >>> unravel_key((("time",),)), unravel_key((("arm", "gripper"), "force"))
        ('time', ('arm', 'gripper', 'force'))
    """
    if isinstance(key, str):
        return key
    if not isinstance(key, tuple):
        raise _not_a_key(key)
    path = unravel_key_to_tuple(key)
    return path[0] if len(path) == 1 else path


def unravel_key_list(keys: Sequence[NestedKey]) -> list[str | KeyPath]:
    """Return the shortest spelling of each of ``keys``.

    Args:
        keys: A list or a tuple of keys.

    Raises:
        TypeError: If ``keys`` is anything else, a lone string included.
        RuntimeError: If one of its items is not a key.

    Examples:
        >>> from tensordict_keys import unravel_key_list
        >>> unravel_key_list([("time",), ("arm", ("pos",))])
        ['time', ('arm', 'pos')]
    """
    if not isinstance(keys, (list, tuple)):
        raise TypeError(f"Expected a list or a tuple of keys, got {type(keys).__name__}.")
    unravelled = []
    for key in keys:
        path = unravel_key_to_tuple(key)
        if not path:
            raise _not_a_key(key)
        unravelled.append(shortest_key(path))
    return unravelled


def _not_a_key(obj: object) -> RuntimeError:
    return RuntimeError(f"key should be a Sequence<NestedKey>, got {obj!r}.")
