"""The files of a checkpoint.

One is a safetensors file. Its metadata has the structure, and its last tensor the checksums: that
of the header, and then one for each other tensor. A sharded checkpoint is a directory with one such
file for each rank, and a manifest that names them.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensordict_consolidate.common import checks, streaming
from tensordict_consolidate.common.checksums import (
    altered_metadata,
    crc32,
    damaged_leaf,
    json_checksum,
)
from tensordict_consolidate.common.dtypes import byte_view
from tensordict_consolidate.common.errors import ForeignDataError, MetadataError, TruncatedError
from tensordict_consolidate.common.files import replacing
from tensordict_consolidate.common.sources import Source, open_source
from tensordict_consolidate.formats.safetensors_file import TensorFile, plan_file

VERSION = 1
MANIFEST = "checkpoint.json"
RANK_FILE = re.compile(r"rank-\d+-[0-9a-f]+\.safetensors")
CHECKSUMS = "__checksums__"

_STRUCTURE = "tensordict_checkpoint"
# Small enough to stay in the cache of a core.
_PIECE_BYTES = 256 << 10


def write_file(
    path: str,
    structure: dict[str, Any],
    tensors: Mapping[str, streaming.Source],
    sync: bool | None = None,
) -> None:
    """Write one file, atomically."""
    text = json.dumps({"version": VERSION, **structure}, separators=(",", ":"))
    checks.check_json_limits(text.encode(), path)  # What a reader would refuse replaces nothing.
    sums = dict.fromkeys(sorted(tensors), 0)
    # Of the narrowest dtype and added last, so it comes last.
    table = streaming.source_of(torch.empty(4 * len(sums) + 4, dtype=torch.uint8, device="meta"))
    header, ordered = plan_file({**tensors, CHECKSUMS: table}, {"format": "pt", _STRUCTURE: text})
    del ordered[CHECKSUMS]
    sync = os.path.exists(path) if sync is None else sync

    def read_back(name: str, start: int, count: int) -> None:
        written.seek(start)
        for done in range(0, count, _PIECE_BYTES):
            sums[name] = crc32(written.read(min(_PIECE_BYTES, count - done)), sums[name])
        if sync and hasattr(os, "posix_fadvise"):
            # This starts the disk on these bytes, so that the final sync has little left to do.
            os.posix_fadvise(written.fileno(), start, count, os.POSIX_FADV_DONTNEED)

    # A checksum is never taken of a tensor itself, which another thread may be changing.
    with (
        replacing(path, sync=sync or None) as draft,
        open(draft, "wb", _PIECE_BYTES) as file,
        open(draft, "rb", 0) as written,
        ThreadPoolExecutor(1) as pool,
    ):
        file.write(header)
        jobs = []
        for name, source in ordered.items():
            is_small = source.shape.numel() * source.dtype.itemsize < _PIECE_BYTES
            for data in streaming.chunks_of(source):
                if is_small:
                    file.write(copy := bytes(data))
                    sums[name] = crc32(copy, sums[name])
                else:
                    file.write(data)
                    file.flush()
                    place = name, file.tell() - len(data), len(data)
                    try:
                        jobs.append(pool.submit(read_back, *place))
                    except RuntimeError:  # The program is ending, and pools take no more work.
                        pool.shutdown()
                        read_back(*place)
        for job in jobs:
            job.result()
        file.write(np.array([_header_checksum(text, tensors), *sums.values()], "<u4").tobytes())


def _header_checksum(text: str, records: Mapping[str, Any]) -> int:
    layouts = sorted((name, str(record.dtype), *record.shape) for name, record in records.items())
    return json_checksum([text, layouts])


class CheckpointFile:
    """An open file, whose header matches its checksum.

    Attributes:
        tensors: By name. They map the file privately, and are not verified.
    """

    def __init__(self, source: Source) -> None:
        self.name, file = source.name, TensorFile(source)
        if not _has_marks(file):
            raise ForeignDataError(self.name, "save_checkpoint did not write it")
        self.tensors, text = file.tensors(True), file.metadata.get(_STRUCTURE, "")
        table = bytes(byte_view(self.tensors.pop(CHECKSUMS, torch.empty(0))))
        sums = np.frombuffer(table, "<u4", len(table) // 4).tolist()
        if len(sums) != len(self.tensors) + 1 or sums[0] != _header_checksum(text, self.tensors):
            raise altered_metadata(self.name, ())
        self._unverified = dict(zip(sorted(self.tensors), sums[1:], strict=True))
        self.structure = checks.parse_versioned(text.encode(), VERSION, self.name)

    def verified(self, name: str, progress: streaming.Progress = None) -> Tensor:
        """Return a tensor, after comparing it with its checksum."""
        tensor = self.tensors[name]
        if name in self._unverified and crc32(byte_view(tensor)) != self._unverified[name]:
            raise damaged_leaf(self.name, (name,))
        self._unverified.pop(name, None)
        if progress is not None:
            progress(tensor.nbytes)
        return tensor

    def verify(self, progress: streaming.Progress = None) -> None:
        """Compare every tensor with its checksum."""
        for name in self.tensors:
            self.verified(name, progress)


def _has_marks(file: TensorFile) -> bool:
    # Either will do, so that damage to one does not make a plain safetensors file of it.
    return _STRUCTURE in file.metadata or CHECKSUMS in file.records


def is_checkpoint(path: str, source: Source | None) -> bool:
    """Tell whether a file, or a directory if there is no ``source``, is a checkpoint."""
    if source is None:
        return os.path.exists(os.path.join(path, MANIFEST))
    return source.read_at(8, 1) == b"{" and _has_marks(TensorFile(source))


def rank_files(folder: str) -> list[str]:
    """Return the names of the files of a sharded checkpoint, by rank."""
    with open_source(os.path.join(folder, MANIFEST)) as source:
        names = checks.parse_versioned(source.read_metadata(), VERSION, source.name).get("files")
    if type(names) is not list or not names or not all(RANK_FILE.fullmatch(str(n)) for n in names):
        raise MetadataError(source.name, "it does not list the files of a checkpoint")
    return names


def open_files(path: str) -> list[CheckpointFile]:
    """Open the files of one version of a checkpoint, by rank."""
    return _open_ranks(path) if os.path.isdir(path) else [_open(path)]


def _open(path: str) -> CheckpointFile:
    with open_source(path) as source:
        return CheckpointFile(source)


def _open_ranks(folder: str) -> list[CheckpointFile]:
    names = rank_files(folder)
    while True:
        with contextlib.suppress(FileNotFoundError):
            return [_open(os.path.join(folder, name)) for name in names]
        # A writer removes the old files once the manifest names the new ones.
        tried, names = names, rank_files(folder)
        if names == tried:
            lost = [name for name in names if not os.path.exists(os.path.join(folder, name))]
            raise TruncatedError(folder, f"its files {lost} are missing")
