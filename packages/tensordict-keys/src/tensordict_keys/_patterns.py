"""Patterns that stand for many keys, in nested trees and in flat ones alike.

- A pattern sees a key as its *parts*: its names, each split at the separator.
- It matches the first parts of a key, so it names a level even where only dots mark one.
- Each ``**`` takes as few parts as it can. No choice is ever undone, so nothing is exponential.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from tensordict_keys._joining import check_separator
from tensordict_keys._key import KEY_SEPARATOR, KeyPath, NestedKey, key_path, shortest_key

Parts: TypeAlias = tuple[str, ...]
_ONE, _ANY = "*", "**"


class KeyPattern:
    """Stands for every key of one form, where entries are selected, excluded or renamed.

    ``*`` is one level, ``**`` is any number of them, none included, and ``{name}`` is one level
    that a rename can put elsewhere. Any other level has to be spelt exactly. A separator inside a
    key counts as the start of a level, so a pattern serves a flat ``state_dict`` too.

    Args:
        text: The levels, with ``separator`` between them.
        separator: What parts the levels, in ``text`` and in flat keys.

    Raises:
        TypeError: If either argument is not a string.
        ValueError: If a level is empty, or is a wildcard only in part, as ``layer*`` is.

    Examples:
        >>> from tensordict_keys import KeyPattern, rename_keys
        >>> moves = {KeyPattern("h.{n}.attn"): KeyPattern("blocks.{n}.self_attn")}
        >>> rename_keys({"h.0.attn.weight": 1, "h.0.mlp.weight": 2}, moves)
        {'h.0.mlp.weight': 2, 'blocks.0.self_attn.weight': 1}
        >>> rename_keys({"h": {"0": {"attn": {"weight": 1}}}}, moves)
        {'blocks': {'0': {'self_attn': {'weight': 1}}}}
    """

    def __init__(self, text: str, separator: str = KEY_SEPARATOR) -> None:
        if not isinstance(text, str):
            raise TypeError(f'A pattern is one string, such as "h.*.attn", got {text!r}.')
        check_separator(separator, splitting=True)
        self._separator = separator
        self._levels = tuple(text.split(separator))
        for level in self._levels:
            if not _is_wildcard(level) and (not level or any(sign in level for sign in "*{}")):
                raise ValueError(
                    f"{self!r} has the level {level!r}. Each level is a name, or is wholly "
                    "*, ** or {name}."
                )

    def match(self, key: NestedKey) -> dict[str, str] | None:
        """Return the captures by name, or ``None`` unless ``key`` or a level of it matches.

        Args:
            key: A nested key, or a flat one.

        Raises:
            ValueError: If the pattern has two captures of one name.

        Examples:
            >>> from tensordict_keys import KeyPattern
            >>> KeyPattern("h.{n}.attn").match("h.3.attn.weight")
            {'n': '3'}
        """
        self._check_captures()
        taken = _take(self._levels, self._parts(key_path(key)))
        if taken is None:
            return None
        pairs = zip(self._levels, taken)
        return {level[1:-1]: parts[0] for level, parts in pairs if _is_capture(level)}

    def __repr__(self) -> str:
        other = "" if self._separator == KEY_SEPARATOR else f", {self._separator!r}"
        return f"KeyPattern({self._separator.join(self._levels)!r}{other})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyPattern) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash((self._levels, self._separator))

    def _parts(self, path: KeyPath) -> Parts:
        return tuple(part for name in path for part in str(name).split(self._separator))

    def _check_captures(self) -> None:
        captures = [level for level in self._levels if _is_capture(level)]
        if len(set(captures)) < len(captures):
            raise ValueError(f"{self!r} captures two levels under one name.")

    def _find(self, levels: Parts, tree: Outline) -> dict[KeyPath, list[Parts]]:
        """Return the outermost entries that ``levels`` match, with what each level took."""
        self._check_captures()
        found: dict[KeyPath, list[Parts]] = {}
        for leaf in tree.leaves():
            taken = _take(levels, self._parts(leaf))
            if taken is not None:
                depth, left = 0, sum(map(len, taken))
                while left > 0:
                    left -= len(self._parts(leaf[depth : depth + 1]))
                    depth += 1
                found.setdefault(leaf[:depth], taken)
        return found


class Outline:
    """The keys of a tree, listed once however many patterns ask for them."""

    def __init__(
        self, is_leaf: Callable[[KeyPath], bool], children: Callable[[KeyPath], Iterable[str]]
    ) -> None:
        self.is_leaf, self.children = is_leaf, children
        self._leaves: list[KeyPath] | None = None
        self._flat: dict[tuple[KeyPath, str], bool] = {}

    def leaves(self) -> list[KeyPath]:
        """Return the paths of the leaves, and of the empty levels."""
        if self._leaves is None:
            self._leaves = list(self._under(()))
        return self._leaves

    def is_flat(self, path: KeyPath, separator: str) -> bool:
        """Tell whether an entry is spelt with separators, or is a leaf beside one that is."""
        if any(separator in name for name in path):
            return True
        key = path[:-1], separator
        if key not in self._flat:
            self._flat[key] = any(separator in str(name) for name in self.children(path[:-1]))
        return self._flat[key] and self.is_leaf(path)

    def _under(self, path: KeyPath) -> Iterator[KeyPath]:
        names = [] if path and self.is_leaf(path) else list(self.children(path))
        if path and not names:
            yield path
        for name in names:
            yield from self._under((*path, name))


def expand_patterns(
    keys: Iterable[NestedKey | KeyPattern],
    is_leaf: Callable[[KeyPath], bool],
    children: Callable[[KeyPath], Iterable[str]],
    *,
    strict: bool = True,
) -> list[NestedKey]:
    """Return ``keys``, with each pattern replaced by the keys that it matches in a tree.

    Args:
        keys: Nested keys and patterns.
        is_leaf: Tells whether the entry at a path is a leaf.
        children: Lists the names in the level at a path. The path of the root is ``()``.
        strict: Whether a pattern that matches nothing is an error.

    Raises:
        KeyError: If ``strict`` and a pattern matches nothing.

    Examples:
        >>> from tensordict_keys import KeyPattern, expand_patterns
        >>> expand_patterns([KeyPattern("*.bias")], bool, lambda path: ["a.bias", "a.weight"])
        [('a.bias',)]
    """
    tree = Outline(is_leaf, children)
    expanded: list[NestedKey] = []
    for key in keys:
        if not isinstance(key, KeyPattern):
            expanded.append(key)
            continue
        levels = key._levels
        while levels and levels[-1] == _ANY:
            levels = levels[:-1]
        found = key._find(levels or (_ONE,), tree)
        if strict and not found:
            raise _no_match(key, tree)
        expanded += list(found)
    return expanded


def pattern_moves(
    old: NestedKey | KeyPattern, new: NestedKey | KeyPattern, tree: Outline, strict: bool
) -> list[tuple[KeyPath, KeyPath]]:
    """Return the source and the destination of each entry that one rule of a renaming moves."""
    if not isinstance(old, KeyPattern):
        raise TypeError(f"Cannot rename {old!r} to {new!r}: make the old key a pattern too.")
    levels, template = old._levels, new._levels if isinstance(new, KeyPattern) else ()
    # What lies under a match moves with it. Moved whole, a level keeps its class and batch size.
    if levels[-1:] == template[-1:] == (_ANY,):
        end = (_ONE,) if 1 in (len(levels), len(template)) else ()
        levels, template = levels[:-1] + end, template[:-1] + end
    slots = _slots(levels, template, f"Cannot rename {old!r} to {new!r}")
    found = old._find(levels, tree)
    if strict and not found:
        raise _no_match(old, tree)
    moves = []
    for source, taken in found.items():
        rest = old._parts(key_path(source))[sum(map(len, taken)) :]
        if isinstance(new, KeyPattern):
            filled = [(slot,) if isinstance(slot, str) else taken[slot] for slot in slots]
            destination = (*[part for parts in filled for part in parts], *rest)
            if not destination:
                raise ValueError(f"Cannot rename {shortest_key(source)!r}: {new!r} leaves no key.")
            if tree.is_flat(source, old._separator):
                destination = _flat_like(source, destination, new._separator)
        else:
            *above, name = key_path(new)
            destination = (*above, old._separator.join((name, *rest)))
        moves.append((source, destination))
    return moves


def _is_capture(level: str) -> bool:
    return level[:1] == "{" and level[-1:] == "}" and level[1:-1].isidentifier()


def _is_wildcard(level: str) -> bool:
    return level in (_ONE, _ANY) or _is_capture(level)


def _take(levels: Parts, parts: Parts) -> list[Parts] | None:
    """Match the start of ``parts``, and return what each level took. A last ``**`` takes all."""
    taken: list[Parts] = []
    position = 0
    while len(taken) < len(levels):
        skips = levels[len(taken)] == _ANY
        ahead = levels[len(taken) + skips :]
        run = ahead[: ahead.index(_ANY)] if _ANY in ahead else ahead
        last = len(parts) - len(run)
        first = position if ahead else last
        for start in range(first, (last if skips else min(first, last)) + 1):
            if all(want == part or _is_wildcard(want) for want, part in zip(run, parts[start:])):
                break
        else:
            return None
        if skips:
            taken.append(parts[position:start])
        position = start + len(run)
        taken += [(part,) for part in parts[start:position]]
    return taken


def _slots(levels: Parts, template: Parts, title: str) -> Sequence[str | int]:
    """Return ``template``, each wildcard replaced by the position of the level that fills it."""
    slots: list[str | int] = []
    for index, level in enumerate(template):
        if not _is_wildcard(level):
            slots.append(level)
            continue
        fillers = [position for position, other in enumerate(levels) if other == level]
        if not fillers or not (_is_capture(level) or len(fillers) == template.count(level)):
            raise ValueError(f"{title}: {level} has to stand as often in the old one.")
        slots.append(fillers[0 if _is_capture(level) else template[:index].count(level)])
    return slots


def _flat_like(source: KeyPath, parts: Parts, separator: str) -> KeyPath:
    """Join ``parts`` into one name, under the levels that they share with ``source``."""
    depth = 0
    while depth < min(len(source), len(parts)) - 1 and source[depth] == parts[depth]:
        depth += 1
    return (*parts[:depth], separator.join(parts[depth:]))


def _no_match(pattern: KeyPattern, tree: Outline) -> KeyError:
    some = [shortest_key(path) for path in tree.leaves()[:3]]
    return KeyError(
        f"{pattern!r} matches no key. It has to match from the start of one, such as {some}. "
        "Pass strict=False to skip it."
    )
