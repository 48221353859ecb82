"""Writes the files of a plan: to a directory, or through any other function that stores a file."""

from __future__ import annotations

import os
import stat
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tensordict_consolidate.common.dtypes import is_wrapper
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.common.files import sync_file
from tensordict_consolidate.common.future import run_jobs
from tensordict_consolidate.common.mapped import FileOrigin, mapped_inodes, origin_of
from tensordict_consolidate.common.streaming import (
    Progress,
    chunks_between,
    chunks_of,
    reported,
)
from tensordict_consolidate.common.strings import encode_rows
from tensordict_consolidate.memmap._draft import Draft, link
from tensordict_consolidate.memmap._inventory import Inventory
from tensordict_consolidate.memmap._meta import TYPES, encoded, sealed, type_of
from tensordict_consolidate.memmap._names import EXTENSION, META, below
from tensordict_consolidate.memmap._objects import is_text, json_files
from tensordict_consolidate.memmap._plan import Plan, TensorFile
from tensordict_consolidate.memmap._raw import (
    Pieces,
    changed_error,
    entry_at,
    file_checksum,
    lives_at,
    refuse_second_copy,
    write_file,
)
from tensordict_consolidate.memmap._text import text_names, write_text
from tensordict_core.backend import Kind

# Stores a file by its name, and returns its checksum if one is wanted.
Put: TypeAlias = Callable[[str, Pieces], int | None]

# A smaller column stays JSON, which the PyPI release reads.
_JSON_BYTES = 1 << 20


@dataclass(frozen=True)
class Options:
    """The arguments of ``TensorDict.memmap`` and its relatives, which core documents.

    Attributes:
        amends: No path was given, so what others have stored in the directory must not go.
    """

    copy_existing: bool = False
    num_threads: int = 0
    return_early: bool = False
    share_non_tensor: bool = False
    existsok: bool = True
    archive: bool | None = None
    compression: str | int | None = None
    atomic: bool = True
    checksum: bool = False
    portable: bool | None = None
    progress: Progress = None
    amends: bool = False


class Writer:
    """One write of one plan. Making it refuses the objects that cannot be stored.

    Attributes:
        names: Those of all the files.
    """

    def __init__(self, plan: Plan, options: Options) -> None:
        self._plan, self._options = plan, options
        self._texts: dict[str, bytes] = {}
        self._columns: list[str] = []
        self.names = {file.name for file in plan.tensors if file.nbytes}
        if options.portable:
            _check_portable(plan)
        limit = _JSON_BYTES if options.portable is None else -1
        for folder, (objects, path) in plan.objects.items():
            may_be_text = objects.kind == Kind.COLUMN and not options.portable
            if may_be_text and is_text(objects.cells, limit):
                self._columns.append(folder)
                self.names.update(below(folder, name) for name in (*text_names(0)[:2], META))
                continue
            extension = {"portable": options.portable, **({"crc32": 0} if options.checksum else {})}
            objects = objects._replace(cells=list(objects.cells), extension=extension)
            plan.objects[folder] = objects, path
            for name, text in json_files(objects, path, options.checksum).items():
                self._texts[below(folder, name)] = text
        self._render_levels()
        self.names.update(self._texts)

    def _render_levels(self) -> None:
        for folder, (meta, path) in self._plan.levels.items():
            self._texts[below(folder, META)] = encoded(sealed(meta), path)

    def write_columns(self, put: Put) -> None:
        """Write the objects that are stored as offsets and UTF-8."""
        for folder in self._columns:
            objects, path = self._plan.objects[folder]
            rows = encode_rows(objects.cells, path, allow_pickle=True)
            within = partial(_within, put, folder)
            write_text(within, objects.size, rows, {"generation": 0})
            self._plan.objects[folder] = objects._replace(cells=None), path

    def write_texts(self, put: Put) -> None:
        """Write the metadata and the other objects. The tensors' checksums have to be known."""
        if self._options.checksum:
            self._render_levels()
        for name, text in self._texts.items():
            put(name, (text,))

    def to_archive(self, put: Put) -> None:
        """Put every file into an archive, which keeps checksums of its own."""
        self.write_columns(put)
        self.write_texts(put)
        for file in self._plan.tensors:
            zeros = chunks_between(lambda _, count: bytes(count), 0, file.nbytes)
            if file.nbytes:
                pieces = zeros if file.source is None else chunks_of(file.source)
                put(file.name, reported(pieces, self._options.progress))

    def to_directory(self, root: str, draft: Draft) -> None:
        """Fill a draft of ``root``, and commit it."""
        options, files = self._options, self._plan.tensors
        for file in files:
            if file.original is not None and lives_at(file.original, f"{root}/{file.name}"):
                file.reuse, file.source = f"{root}/{file.name}", None
            elif file.original is not None and not options.copy_existing:
                refuse_second_copy(file.original, f"{root}/{file.name}")
        kept = {file.name for file in files if file.reuse and file.original is not None}
        self._check_fits_parent(root)
        draft.begin(self.names, options.existsok, kept)
        if options.amends:
            self._check_up_to_date(root, draft)
        in_place = set() if draft.is_new else self._take_over(root, draft)
        draft.sync &= options.atomic
        put = partial(self.put, draft.path, draft.sync)
        self.write_columns(put)  # Their values may show files that are about to change.
        if in_place:
            draft.old.invalidate()
        jobs = [
            partial(self.write_tensor, f, draft.path, draft.sync, f.name in in_place) for f in files
        ]
        run_jobs(jobs, options.num_threads)
        self.write_texts(put)
        draft.commit()

    def _check_fits_parent(self, root: str) -> None:
        """Refuse to give a level of a stored tree a batch size with which that would not load."""
        above, name = os.path.split(root)
        shape = self._plan.levels.get("", ({},))[0].get("shape")
        levels = Inventory(above, ("",)).folders if os.access(f"{above}/{META}", os.R_OK) else {}
        size = levels[""].get("shape") if name in levels else None
        if size and shape is not None and shape[: len(size)] != size:
            raise RuntimeError(f"{root} is a level of {above}, and needs its batch size {size}.")

    def _check_up_to_date(self, root: str, draft: Draft) -> None:
        """Refuse to undo a save, or a new tensor, that came after this tree was mapped."""
        trees: dict[int, set[str]] = {}  # A tensor that came through a pickle has none.
        for file in self._plan.tensors:
            storage: Any = file.original is not None and file.original.untyped_storage()
            if getattr(storage, "writes_through", False):
                if storage.was_replaced():
                    raise changed_error(root)
                if f"{root}/{file.name}" in getattr(storage, "tree", ()):
                    trees[id(storage.tree)] = storage.tree
        stored = {f"{root}/{name}" for name, record in draft.old.files.items() if record}
        if trees and stored.difference(*trees.values()):
            raise changed_error(root)

    def _take_over(self, root: str, draft: Draft) -> set[str]:
        """Decide which old files stay, and return the names of those that get new values."""
        files = self._plan.tensors
        sources = [file.source.tensor for file in files if file.source is not None]
        # A source that is read on demand, or mapped by another library, may lie in these files.
        # A wrapper may turn out to have no bytes, and the old ones must still be there then.
        is_known = (source is not None and not is_wrapper(source) for source in sources)
        in_use = mapped_inodes(sources) if not self._options.atomic and all(is_known) else None
        in_place = set()
        for file in files:
            path, record = f"{root}/{file.name}", draft.old.files.get(file.name)
            found = entry_at(path) if file.nbytes and file.reuse is None else None
            if found is None or not stat.S_ISREG(found.st_mode):
                continue
            if file.source is None:
                file.reuse = path  # Its rows have lost their metadata, and are not erased.
            elif (
                in_use is not None
                and found.st_ino not in in_use
                and (found.st_nlink, found.st_size) == (1, file.nbytes)
                and record is not None
                and not record.get("is_nested")
                and all(record.get(item) == file.record[item] for item in ("dtype", "shape"))
            ):
                file.reuse = path
                in_place.add(file.name)
        # Whoever saves a writer's own tensors knows of that writer.
        origins = [origin_of(source) for source in sources if source is not None]
        own = [
            origin.path for origin in origins if isinstance(origin, FileOrigin) and origin.shared
        ]
        draft.refuse_open_writers({*own, *(file.reuse for file in files)})
        return in_place

    def put(
        self, base: str, sync: bool, name: str, pieces: Pieces, at: int | None = None
    ) -> int | None:
        """Write one file below ``base``."""
        crc = 0 if self._options.checksum else None
        return write_file(f"{base}/{name}", pieces, at=at, crc=crc, sync=sync)

    def write_tensor(self, file: TensorFile, base: str, sync: bool, in_place: bool = False) -> None:
        """Write one file of elements below ``base``, and note its checksum."""
        path, crc = f"{base}/{file.name}", 0
        if file.nbytes and file.reuse is not None:
            link(file.reuse, path)
        if file.nbytes and file.source is not None:
            pieces = reported(chunks_of(file.source), self._options.progress)
            crc = self.put(base, sync, file.name, pieces, 0 if in_place else None) or 0
        elif file.nbytes:
            write_file(path, (), at=0)
            if (size := os.path.getsize(path)) < file.nbytes:
                if file.reuse is not None:
                    message = f"{file.reuse} has {size} bytes, and is grown to {file.nbytes}."
                    warnings.warn(message, FutureWarning, stacklevel=2)
                os.truncate(path, file.nbytes)
            if sync:
                sync_file(path)
            crc = file_checksum(path, file.nbytes) if self._options.checksum else 0
        if self._options.checksum:
            file.record[file.crc_item] = crc


def _within(put: Put, folder: str, name: str, pieces: Pieces) -> int | None:
    return put(below(folder, name), pieces)


def _check_portable(plan: Plan) -> None:
    """Refuse what the PyPI release would not load, or would load under another key."""
    for meta, path in plan.levels.values():
        if aliases := meta.get(EXTENSION, {}).get("keys"):
            path, what = (*path, *[*aliases.values()][:1]), "a key that is no file name"
        elif type_of(meta) in (TYPES[Kind.JAGGED], TYPES[Kind.UNBATCHED]):
            what = "a jagged or an unbatched tensor"
        else:
            continue
        raise UnstorableError(
            f"Cannot write the portable form of {show_key(path)}: the PyPI release reads no "
            f"directory with {what}."
        )
