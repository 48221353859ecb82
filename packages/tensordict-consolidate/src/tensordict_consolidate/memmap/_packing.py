"""Turns a directory into an archive and back, file by file."""

from __future__ import annotations

import contextlib
import os
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tensordict_consolidate.common.errors import FormatError, PickleRefusedError
from tensordict_consolidate.common.files import PathLike, identity_of
from tensordict_consolidate.memmap._archive import open_archive, write_archive
from tensordict_consolidate.memmap._directory import Directory
from tensordict_consolidate.memmap._draft import drafted, one_writer
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._names import META, NEXT, WORK_NAMES
from tensordict_consolidate.memmap._raw import file_pieces, is_writable, regular_size, write_file
from tensordict_consolidate.memmap._read import Reader
from tensordict_consolidate.memmap._tensor import absolute
from tensordict_consolidate.memmap._write import Put

# An entry of the central directory, with the lengths of the three fields that follow it.
_INDEX_ENTRY = struct.Struct("<28x3H12x")
_CRC_IN_HEADER, _CRC_IN_INDEX = 14, 16
_HAS_DESCRIPTOR = 8


def is_memmap_archive(path: PathLike) -> bool:
    """Tell whether a path or a URL is a zip file with a ``meta.json`` at its top.

    Args:
        path: Anything else, or nothing, may be there.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, is_memmap_archive
        >>> _ = TensorDict(x=torch.ones(2)).save("ones.tdz")
        >>> is_memmap_archive("ones.tdz"), is_memmap_archive("none.tdz")
        (True, False)
    """
    try:
        with open_archive(path) as archive:
            return not archive.top
    except (FormatError, FileNotFoundError, NotADirectoryError):
        return False


def pack_memmap(
    prefix: PathLike,
    archive_path: PathLike,
    *,
    compression: str | int | None = None,
    compresslevel: int | None = None,
) -> Path:
    """Put every file of a memmap directory into an archive, and return the archive's path.

    Args:
        prefix: The directory.
        archive_path: The file to create or replace, outside the directory.
        compression: As in :meth:`TensorDictBase.memmap`.
        compresslevel: The level of that method, as ``zipfile`` takes it.

    Raises:
        ValueError: If no whole tensordict is saved there, or the archive would lie inside it.
        ChecksumError: If the directory has checksums, and its data does not match them.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, pack_memmap, unpack_memmap
        >>> _ = TensorDict(x=torch.ones(2)).save("run")
        >>> archive = pack_memmap("run", "run.tdz", compression="deflate")
        >>> TensorDict.load(unpack_memmap(archive, "copy"))["x"].tolist()
        [1.0, 1.0]
    """
    root, target = os.path.realpath(absolute(prefix)), absolute(archive_path)
    with (
        one_writer(root) if os.path.isdir(root) and is_writable(root) else contextlib.nullcontext()
    ):
        tree = f"{root}/{NEXT}" if os.path.isdir(f"{root}/{NEXT}") else root
        if regular_size(f"{tree}/{META}") is None:
            raise ValueError(f"{root} is not a memory-mapped tensordict directory: no {META}.")
        names = sorted(_files_below(tree, "", set()), key=lambda name: name.count("/"))
        own = {identity_of(f"{tree}/{name}") for name in names}
        if Path(target).resolve().is_relative_to(root) or identity_of(target) in own:
            raise ValueError(f"The archive {target} must be outside the directory {root}.")
        # The archive's own checksums would vouch for whatever goes into it.
        _check_loads(Directory(tree, "r"), compare=True)

        def fill(put: Put) -> None:
            for name in names:
                put(name, file_pieces(f"{tree}/{name}", os.path.getsize(f"{tree}/{name}")))

        write_archive(target, fill, compression, compresslevel).close()
    return Path(archive_path)


def _files_below(root: str, folder: str, seen: set[object]) -> Iterator[str]:
    seen.add(identity_of(f"{root}/{folder}"))
    for name in sorted(
        set(os.listdir(f"{root}/{folder}")) - WORK_NAMES, key=lambda n: (n != META, n)
    ):
        path = f"{root}/{folder}{name}"
        if os.path.isfile(path):
            yield folder + name
        elif os.path.isdir(path) and identity_of(path) not in seen:
            yield from _files_below(root, f"{folder}{name}/", seen)


def _check_loads(files: Files, compare: bool = False) -> None:
    """Refuse a damaged tree before it replaces a good one. Pickles stay unread."""
    with contextlib.suppress(PickleRefusedError):
        Reader(files, blank="meta", compare=compare).tree()


def unpack_memmap(archive_path: PathLike, prefix: PathLike) -> Path:
    """Extract an archive, and return the directory. A tensordict that is saved there is replaced.

    Args:
        archive_path: A path or a URL.
        prefix: The directory.

    Raises:
        FormatError: If the archive is damaged, or a member would lie outside the directory. The
            directory has not changed then.
    """
    root = absolute(prefix)
    with open_archive(archive_path) as archive:
        for name in archive.members:
            parts = name.replace("\\", "/").split("/")
            if (
                not WORK_NAMES.union(("", ".", "..")).isdisjoint(parts)
                or os.path.splitdrive(name)[0]
            ):
                raise FormatError(archive.root, f"its member {name!r} has no place in a directory")
        _check_loads(archive)
        with drafted(root) as draft:
            draft.begin(archive.members, existsok=True)
            draft.refuse_open_writers(())
            for name, member in archive.members.items():
                pieces = archive.pieces(name, member.file_size)
                write_file(f"{draft.path}/{name}", pieces, sync=draft.sync)
            draft.commit()
    return Path(prefix)


def refresh_archive_checksums(archive_path: PathLike) -> Path:
    """Bring the checksums of an archive up to date after writes with ``mode="r+"``.

    Args:
        archive_path: The file. It is changed in place, and its path is returned.

    Raises:
        ValueError: If it is no archive.
    """
    path = absolute(archive_path)
    with open_archive(path) as archive, open(path, "r+b") as file:
        names, entry = {id(m): name for name, m in archive.members.items()}, archive.index_start
        for member in archive.listed:
            is_stored = id(member) in names and member.compress_type == zipfile.ZIP_STORED
            crc = archive.checksum(names[id(member)], member.file_size) if is_stored else member.CRC
            if crc != member.CRC:
                own = member.header_offset + _CRC_IN_HEADER
                if member.flag_bits & _HAS_DESCRIPTOR:
                    own = file.seek(archive.start(member) + member.compress_size)
                    own += 4 if file.read(4) == b"PK\7\x08" else 0
                for place in (own, entry + _CRC_IN_INDEX):
                    file.seek(place)
                    file.write(crc.to_bytes(4, "little"))
            file.seek(entry)
            entry += _INDEX_ENTRY.size + sum(_INDEX_ENTRY.unpack(file.read(_INDEX_ENTRY.size)))
    return Path(archive_path)
