"""The names of the files in a directory, and how a key becomes one."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from collections.abc import Collection, Sequence

META = "meta.json"
TENSOR_SUFFIX = ".memmap"
TABLE_SUFFIX = ".shape.memmap"
FIELDS = "_tensordict"
SHARED_PICKLE = "other.pickle"
COLUMN_PICKLE = "pickle.pkl"
# No key gives these names, because two hexadecimal digits follow each % of an escaped key.
INCOMPLETE = "%incomplete"
DRAFT = "%draft"
NEXT = "%next"

EXTENSION = "__tensordict__"
_FIXED_KEYS = frozenset({"shape", "device", "_type", EXTENSION})
_ESCAPES = {code: f"%{code:02X}" for code in [*range(0x21), 0x7F, *b'"%*/:<>?\\|']}
_LONGEST_NAME = 255
_ALIAS_STEM = 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_WINDOWS_REFUSES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.", re.IGNORECASE)


def escape(key: str) -> str:
    """Return the name under which a key is stored. It never leaves its directory."""
    if key in ("", ".", ".."):
        return "%2E" * len(key) or "%"
    return key.translate(_ESCAPES)


def existing_name(folder: str, key: str, suffix: str) -> str:
    """Return the name of an existing entry. Early PyPI releases did not escape keys."""
    name = escape(key)
    may_be_raw = name != key and key not in ("", ".", "..") and not set(key) & set("/\\:\0")
    if not may_be_raw or os.path.exists(os.path.join(folder, name + suffix)):
        return name
    return key if os.path.exists(os.path.join(folder, key + suffix)) else name


def final_root(root: str) -> str:
    """Return where a tree is or, if an atomic write is still moving it, where it will be."""
    above, name = os.path.split(root)
    return above if name == NEXT else root


def folded(name: str) -> str:
    """Return a name as the usual file system of this platform compares it."""
    if sys.platform in ("darwin", "win32"):
        return unicodedata.normalize("NFC", name).casefold()
    return name


class Namer:
    """Gives each entry of one level the key that it is stored under: its own, or an alias.

    Args:
        keys: All keys of the level, which no alias may equal.
        has_names: Whether ``meta.json`` needs its ``_names`` item.
    """

    def __init__(self, keys: Collection[str], has_names: bool) -> None:
        self._keys = keys
        self._fixed = {*_FIXED_KEYS, "_names"} if has_names else set(_FIXED_KEYS)
        self._files = {META}
        self._aliases = 0

    def claim(self, key: str, suffixes: Sequence[str]) -> str:
        """Return the stored key of an entry, whose files have these suffixes."""
        stored = key
        while not self._take(stored, suffixes):
            self._aliases += 1
            stem = _SURROGATE.sub("_", key[:_ALIAS_STEM]).replace(".", "_")
            if (alias := f"{stem}~{self._aliases}") not in self._keys:
                stored = alias
        return stored

    def reserve(self, stored: str, suffixes: Sequence[str]) -> None:
        """Note an entry that is stored already."""
        self._fixed.add(stored)
        self._files.update(folded(escape(stored) + suffix) for suffix in suffixes)

    def _take(self, key: str, suffixes: Sequence[str]) -> bool:
        if key in self._fixed or _SURROGATE.search(key):
            return False
        names = [folded(escape(key) + suffix) for suffix in suffixes]
        if not self._files.isdisjoint(names) or not all(map(_is_allowed, names)):
            return False
        self._files.update(names)
        return True


def _is_allowed(name: str) -> bool:
    if sys.platform == "win32" and _WINDOWS_REFUSES.fullmatch(name):
        return False
    return len(name.encode()) <= _LONGEST_NAME
