"""Compares the files of a directory with their checksums."""

from __future__ import annotations

import os

from tensordict_consolidate.common.checksums import damaged_leaf, missing_checksum, no_checksum
from tensordict_consolidate.memmap._raw import file_checksum
from tensordict_consolidate.memmap._tree import Folder, Objects, folders_of, leaves_of


def has_checksums(tree: Folder) -> list[bool]:
    """Tell of each leaf and each non-tensor entry whether it has a checksum."""
    found = [leaf.checksum is not None for leaf in leaves_of(tree)]
    return found + [entry.checksummed for entry in folders_of(tree) if isinstance(entry, Objects)]


def verify_leaves(tree: Folder, root: str) -> None:
    """Compare every file of elements with its checksum."""
    found = has_checksums(tree)
    if found and not any(found):
        raise no_checksum(root)
    for leaf in leaves_of(tree):
        file = os.path.join(root, leaf.file)
        if leaf.checksum is None:
            raise missing_checksum(file, leaf.path)
        if leaf.checksum != file_checksum(file, leaf.nbytes):
            raise damaged_leaf(file, leaf.path)
    for entry in folders_of(tree):
        if isinstance(entry, Objects) and not entry.checksummed:
            raise missing_checksum(root, entry.path)
