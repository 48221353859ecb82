"""Finds which files of a directory an earlier save made. No other file is ever removed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from typing import Any

from tensordict_consolidate.common.checks import MAX_DEPTH, MAX_METADATA_BYTES, parse_json
from tensordict_consolidate.common.errors import FormatError
from tensordict_consolidate.memmap._meta import (
    OBJECT_FOLDERS,
    TENSORCLASS,
    Json,
    extension_of,
    kind_of,
    records_of,
)
from tensordict_consolidate.memmap._names import (
    FIELDS,
    INCOMPLETE,
    META,
    NEW,
    OBJECT_FILE,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    below,
    stem_of,
)
from tensordict_consolidate.memmap._raw import regular_size, remove_file
from tensordict_core.backend import Kind


class Inventory:
    """What the metadata in a directory lists, as far as it can still be read.

    Args:
        root: The directory.
        wanted: The folders of the new tree, parents first. They are searched too.

    Attributes:
        folders: The metadata of each folder that has any, parents first.
        files: The record of each data file, which is empty for any but a tensor's.
        foreign: The ``meta.json`` files that some other program wrote.
    """

    def __init__(self, root: str, wanted: Iterable[str]) -> None:
        self._root = root
        self.folders: dict[str, Json] = {}
        self.files: dict[str, Json] = {}
        self.foreign: list[str] = []
        for folder in wanted:
            self._search(folder)

    def invalidate(self) -> None:
        """Make every reader refuse the old tree, and keep its list of files for a later save."""
        for folder in self.folders:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._at(folder, META), self._at(folder, INCOMPLETE))

    def remove_all_but(self, folders: Collection[str], files: Collection[str]) -> None:
        """Remove the old files and folders that the new tree does not have."""
        for file in self.files:
            if file not in files:
                remove_file(self._at(file))
        for folder in reversed(self.folders):
            remove_file(self._at(folder, NEW))
            if folder not in folders:
                remove_file(self._at(folder, INCOMPLETE))
                with contextlib.suppress(OSError):
                    os.rmdir(self._at(folder))

    def forget(self) -> None:
        """Remove the marks of ``invalidate``, once the new tree is whole."""
        for folder in self.folders:
            remove_file(self._at(folder, INCOMPLETE))

    def _at(self, *names: str) -> str:
        return os.path.join(self._root, *names)

    def _search(self, folder: str) -> None:
        where = self._at(folder)
        is_link = bool(folder) and os.path.islink(where)
        if folder in self.folders or is_link or folder.count("/") > 2 * MAX_DEPTH:
            return
        meta = self._meta(folder)
        if meta is None:
            return
        self.folders[folder] = meta
        kind = kind_of(meta) if meta else None
        if kind in OBJECT_FOLDERS:
            for name in filter(OBJECT_FILE.fullmatch, os.listdir(where)):
                self.files[below(folder, name)] = {}
        elif kind == TENSORCLASS:
            self._search(below(folder, FIELDS))
        elif kind == Kind.LAZY:
            count = extension_of(meta).get("count")
            for name in filter(str.isdecimal, os.listdir(where)):
                if type(count) is not int or int(name) < count:
                    self._search(below(folder, name))
        else:
            for key, record in records_of(meta).items():
                self._note(folder, key, record)

    def _note(self, folder: str, key: str, record: Json) -> None:
        stem = stem_of(folder, key, "type" not in record, lambda name: regular_size(self._at(name)))
        if "type" in record:
            self._search(stem)
            return
        self.files[stem + TENSOR_SUFFIX] = record
        if record.get("is_nested"):
            self.files[stem + TABLE_SUFFIX] = {}

    def _meta(self, folder: str) -> Json | None:
        """Return the metadata of a folder: empty if it is damaged, ``None`` if it is not ours."""
        for name in (META, INCOMPLETE):
            file = self._at(folder, name)
            if (size := regular_size(file)) is None:
                continue
            with open(file, "rb") as opened:
                text = opened.read(min(size, MAX_METADATA_BYTES))
            try:
                meta: Any = parse_json(text, file)
            except FormatError:
                if text[:1] in (b"", b"{", b"\0"):
                    return {}
                meta = None
            if type(meta) is dict and str(meta.get("_type")).startswith("<class '"):
                return meta
            self.foreign.append(file)
            break
        return None
