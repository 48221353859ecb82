"""The names of the files in a directory, and how a key becomes one."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Collection, Sequence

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
NEW = "%new"
LOCK = "%lock"
WORK_NAMES = frozenset({INCOMPLETE, DRAFT, NEXT, NEW, LOCK})
# The files of a non-tensor entry, besides its metadata.
OBJECT_FILE = re.compile(r"(offsets|data|edits)\.\d+\.memmap|other\.pickle|pickle\.pkl")

EXTENSION = "__tensordict__"
_FIXED_KEYS = frozenset({"shape", "device", "_type", EXTENSION})
_ESCAPES = {code: f"%{code:02X}" for code in [*range(0x21), 0x7F, *b'"%*/:<>?\\|']}
_LONGEST_NAME = 255
_ALIAS_STEM = 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_WINDOWS_REFUSES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.", re.IGNORECASE)


def below(folder: str, name: str) -> str:
    """Return the name of a file within a tree, whose root is the folder ``""``."""
    return f"{folder}/{name}" if folder else name


def escape(key: str) -> str:
    """Return the name under which a key is stored. It never leaves its directory."""
    if key in ("", ".", ".."):
        return "%2E" * len(key) or "%"
    return key if key.isalnum() else key.translate(_ESCAPES)


def stem_of(folder: str, key: str, is_leaf: bool, size_of: Callable[[str], int | None]) -> str:
    """Return the name of a stored entry, without a suffix. Early PyPI releases escaped no key."""
    stem, raw = below(folder, escape(key)), below(folder, key)
    if stem == raw or key in ("", ".", "..") or set(key) & set("/\\:\0"):
        return stem
    end = TENSOR_SUFFIX if is_leaf else f"/{META}"
    return raw if size_of(stem + end) is None and size_of(raw + end) is not None else stem


def folded(name: str) -> str:
    """Return a name as a caseless volume compares it."""
    return unicodedata.normalize("NFC", name).casefold()


def is_caseless(path: str) -> bool:
    """Tell whether the volume of a path, which need not exist, folds case or Unicode forms."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    with tempfile.NamedTemporaryFile(prefix="%probe", suffix="A\u00e9", dir=path) as probe:
        return any(os.path.exists(probe.name[:-2] + end) for end in ("a\u00e9", "Ae\u0301"))


class Namer:
    """Gives each entry of one level the key that it is stored under: its own, or an alias.

    Args:
        keys: All keys of the level, which no alias may equal.
        has_names: Whether ``meta.json`` needs its ``_names`` item.
        root: Where the tree goes, if that is a directory.
    """

    def __init__(self, keys: Collection[str], has_names: bool, root: str | None) -> None:
        self._keys, self._root = keys, root
        self._fixed = {*_FIXED_KEYS, "_names"} if has_names else set(_FIXED_KEYS)
        self._files, self._folded = {META}, {META}
        self._aliases = 0
        self._is_caseless: bool | None = None

    def claim(self, key: str, suffixes: Sequence[str]) -> str:
        """Return the stored key of an entry, whose files have these suffixes."""
        stored = key
        while not self._is_free(stored, suffixes):
            self._aliases += 1
            stem = _SURROGATE.sub("_", key[:_ALIAS_STEM]).replace(".", "_")
            if (alias := f"{stem}~{self._aliases}") not in self._keys:
                stored = alias
        self.reserve(stored, suffixes)
        return stored

    def reserve(self, stored: str, suffixes: Sequence[str]) -> None:
        """Note an entry that has its name."""
        self._fixed.add(stored)
        for suffix in suffixes:
            self._files.add(name := escape(stored) + suffix)
            self._folded.add(folded(name))

    def _is_free(self, key: str, suffixes: Sequence[str]) -> bool:
        if key in self._fixed or _SURROGATE.search(key):
            return False
        return all(self._allows(escape(key) + suffix) for suffix in suffixes)

    def _allows(self, name: str) -> bool:
        if name in self._files or len(name.encode()) > _LONGEST_NAME:
            return False
        if sys.platform == "win32" and _WINDOWS_REFUSES.fullmatch(name):
            return False
        if self._root is None or folded(name) not in self._folded:
            return True
        # The PyPI release would show the alias as the key, so the volume is asked first.
        if self._is_caseless is None:
            self._is_caseless = is_caseless(self._root)
        return not self._is_caseless
