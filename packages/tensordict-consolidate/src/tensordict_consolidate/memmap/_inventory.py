"""Finds which files of a directory an earlier save made. No other file is ever removed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from typing import Any

from tensordict_consolidate.common.checks import MAX_DEPTH, MAX_METADATA_BYTES, parse_json
from tensordict_consolidate.common.classes import class_in
from tensordict_consolidate.common.errors import FormatError
from tensordict_consolidate.memmap._meta import Json, extension_of, kind_of, records_of
from tensordict_consolidate.memmap._names import (
    COLUMN_PICKLE,
    FIELDS,
    INCOMPLETE,
    META,
    SHARED_PICKLE,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    existing_name,
)
from tensordict_consolidate.memmap._raw import regular_size
from tensordict_consolidate.memmap._tree import OBJECT_FOLDERS, Kind


class Inventory:
    """What the metadata in a directory lists, as far as it can still be read.

    Args:
        root: The directory.
        wanted: The folders of the new tree, parents first. They are searched too.

    Attributes:
        folders: Each folder that has metadata, parents first.
        files: The record of each data file, which is empty for a pickle or a table.
        foreign: The ``meta.json`` files that some other program wrote.
    """

    def __init__(self, root: str, wanted: Collection[str]) -> None:
        self._root = root
        self.folders: dict[str, None] = {}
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
                self._remove(self._at(file))
        for folder in reversed(self.folders):
            if folder not in folders:
                self._remove(self._at(folder, INCOMPLETE))
                with contextlib.suppress(OSError):
                    os.rmdir(self._at(folder))

    def forget(self) -> None:
        """Remove the marks of ``invalidate``, once the new tree is whole."""
        for folder in self.folders:
            self._remove(self._at(folder, INCOMPLETE))

    def _at(self, *names: str) -> str:
        return os.path.join(self._root, *names)

    @staticmethod
    def _remove(path: str) -> None:
        if os.path.islink(path) or os.path.isfile(path):
            os.unlink(path)

    def _search(self, folder: str) -> None:
        where = self._at(folder)
        is_link = bool(folder) and os.path.islink(where)
        if folder in self.folders or is_link or folder.count(os.sep) > 2 * MAX_DEPTH:
            return
        meta = self._meta(folder)
        if meta is None:
            return
        self.folders[folder] = None
        kind = kind_of(meta) if meta else None
        if kind in OBJECT_FOLDERS:
            if meta.get("data", COLUMN_PICKLE) == COLUMN_PICKLE:
                name = COLUMN_PICKLE if kind is Kind.COLUMN else SHARED_PICKLE
                self.files[os.path.join(folder, name)] = {}
        elif kind is Kind.TENSORCLASS:
            self._search(os.path.join(folder, FIELDS))
        elif kind is Kind.LAZY:
            count = extension_of(meta).get("count")
            for name in os.listdir(where):
                if (
                    name.isascii()
                    and name.isdigit()
                    and (type(count) is not int or int(name) < count)
                ):
                    self._search(os.path.join(folder, name))
        else:
            for key, record in records_of(meta).items():
                self._note(folder, key, record)

    def _note(self, folder: str, key: str, record: Json) -> None:
        suffix = "" if "type" in record else TENSOR_SUFFIX
        stem = os.path.join(folder, existing_name(self._at(folder), key, suffix))
        if not suffix:
            self._search(stem)
            return
        self.files[stem + suffix] = record
        if record.get("is_nested"):
            self.files[stem + TABLE_SUFFIX] = {}

    def _meta(self, folder: str) -> Json | None:
        """Return the metadata of a folder: empty if it is damaged, ``None`` if it is not ours."""
        for name in (META, INCOMPLETE):
            file = self._at(folder, name)
            if regular_size(file) is None:
                continue
            with open(file, "rb") as opened:
                text = opened.read(min(os.fstat(opened.fileno()).st_size, MAX_METADATA_BYTES))
            try:
                meta: Any = parse_json(text, file)
            except FormatError:
                if text[:1] in (b"", b"{", b"\0"):
                    return {}
                meta = None
            if type(meta) is dict and class_in(str(meta.get("_type"))):
                return meta
            self.foreign.append(file)
            break
        return None
