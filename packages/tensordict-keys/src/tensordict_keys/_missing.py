"""The error for a missing key, with a guess at the key that was meant."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensordict_keys._key import KEY_SEPARATOR, KeyPath, shortest_key

# Callers catch this error in loops, so its cost must not follow the size of the container.
_MOST_KEYS = 1000
_LONGEST_DIFFERENCE = 32
_MOST_PARTS = 16


def missing_key_error(key: str, keys: Iterable[str], container: str) -> KeyError:
    """Build the ``KeyError`` for a name that one level of a tree lacks.

    The message lists the names that the level has, sorted. Beyond 1,000 names, it lists the first
    1,000 and counts the rest. If a listed name is a typo away from ``key``, a note suggests it.

    Args:
        key: The missing name.
        keys: The names that are there.
        container: What to call the level, usually the name of its class.

    Examples:
        >>> from tensordict_keys import missing_key_error
        >>> error = missing_key_error("rewrad", ["reward", "action"], "dict")
        >>> print(error.args[0])
        key "rewrad" not found in dict with keys ['action', 'reward']
        >>> error.__notes__
        ['Did you mean "reward"?']
    """
    names = list(keys)
    listed = sorted(names[:_MOST_KEYS])
    message = f'key "{key}" not found in {container} with keys {listed}'
    if len(names) > _MOST_KEYS:
        message += f" and {len(names) - _MOST_KEYS} more"
    error = KeyError(message)
    guess = _closest(key, listed)
    if guess is not None:
        error.add_note(f'Did you mean "{guess}"?')
    return error


def suggest_spelling(error: KeyError, path: KeyPath, exists: Callable[[KeyPath], bool]) -> KeyError:
    """Note on ``error`` the key that differs from ``path`` only in which dots part its levels.

    That is ``("a", "b")`` for ``"a.b"``, and the reverse. It replaces a guess at a typo.

    Args:
        error: The error for the missing key. It is returned.
        path: The missing key.
        exists: Tells whether the tree has an entry at a path.

    Examples:
        >>> from tensordict_keys import suggest_spelling
        >>> paths = {("arm",), ("arm", "pos")}
        >>> suggest_spelling(KeyError("arm.pos"), ("arm.pos",), paths.__contains__).__notes__
        ["Did you mean ('arm', 'pos')? A dot in a key does not lead into a level."]
    """
    parts = KEY_SEPARATOR.join(path).split(KEY_SEPARATOR)
    found = _spelling(parts, (), exists) if 1 < len(parts) <= _MOST_PARTS else None
    if found is not None and found != path:
        error.__notes__ = [
            f"Did you mean {shortest_key(found)!r}? A dot in a key does not lead into a level."
        ]
    return error


def _spelling(
    parts: list[str], above: KeyPath, exists: Callable[[KeyPath], bool]
) -> KeyPath | None:
    for end in range(1, len(parts) + 1):
        path = (*above, KEY_SEPARATOR.join(parts[:end]))
        if exists(path):
            found = path if end == len(parts) else _spelling(parts[end:], path, exists)
            if found is not None:
                return found
    return None


def _closest(key: str, names: list[str]) -> str | None:
    wanted = key.lower()
    letters = set(wanted)
    # Any two very short names are an edit apart, so those must match but for their case.
    allowed = min(3, (len(wanted) + 1) // 4)
    best = None
    for name in names:
        if abs(len(name) - len(wanted)) > allowed or name == key:
            continue
        candidate = name.lower()
        if len(letters - set(candidate)) > allowed:
            continue
        edits = _count_edits(wanted, candidate)
        if edits <= allowed:
            best, allowed = name, edits - 1
    return best


def _count_edits(left: str, right: str) -> int:
    """Count the insertions, deletions, replacements and swaps of neighbours between two words."""
    left, right = _differing_parts(left, right)
    longest = max(len(left), len(right))
    if longest > _LONGEST_DIFFERENCE:
        return longest
    rows = [list(range(len(right) + 1))]
    for i, letter in enumerate(left):
        row = [i + 1]
        for j, other in enumerate(right):
            cost = min(row[j] + 1, rows[i][j + 1] + 1, rows[i][j] + int(letter != other))
            if i and j and letter == right[j - 1] and other == left[i - 1]:
                cost = min(cost, rows[i - 1][j - 1] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


def _differing_parts(left: str, right: str) -> tuple[str, str]:
    shortest = min(len(left), len(right))
    start = 0
    while start < shortest and left[start] == right[start]:
        start += 1
    end = 0
    while start + end < shortest and left[-1 - end] == right[-1 - end]:
        end += 1
    return left[start : len(left) - end], right[start : len(right) - end]
