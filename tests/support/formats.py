"""Every way to store a tensordict at a path. A row here joins the tables of faults and round trips.

Each row of the registry joins too, through the writer that ``tensordict convert`` uses.
"""

import contextlib
import io
import json
import mmap
import os
import pickle
from collections.abc import Callable
from typing import NamedTuple

import torch

import tensordict as td
from tensordict import TensorDict
from tensordict_consolidate import TruncatedError
from tensordict_consolidate.registry import FORMATS, open_stored


class Writer(NamedTuple):
    """A public call that writes, and one that reads what it wrote.

    Attributes:
        format: Its name in the registry, and in the manual's table of what each format keeps.
        suffix: The end of the path.
        write: ``write(data, path)``. It leaves nothing open.
        read: ``read(path)`` returns the data, and leaves nothing open.
        source: ``source(data, path)`` returns what ``write`` takes, if that is stored data.
    """

    format: str
    suffix: str
    write: Callable
    read: Callable
    source: Callable = lambda data, path: data


def closing(opened):
    with contextlib.closing(opened):
        return opened.to_tensordict()


WRITERS = {
    "consolidate": Writer(
        "consolidated", ".td", lambda data, path: data.consolidate(path), td.from_consolidated
    ),
    "save": Writer(
        "memmap", ".mm", lambda data, path: data.save(path, copy_existing=True), td.load
    ),
    "memmap": Writer(
        "memmap", ".mm", lambda data, path: data.memmap(path, copy_existing=True), td.load_memmap
    ),
    "to_safetensors": Writer("safetensors", ".safetensors", td.to_safetensors, td.from_safetensors),
    "to_h5": Writer(
        "h5",
        ".h5",
        lambda data, path: data.to_h5(path).close(),
        lambda path: closing(td.from_h5(path)),
    ),
    "to_zarr": Writer(
        "zarr",
        ".zarr",
        lambda data, path: data.to_zarr(path).close(),
        lambda path: closing(td.from_zarr(path)),
    ),
    "save_archive": Writer(
        "archive", ".tdz", lambda data, path: data.save(path, copy_existing=True), td.load
    ),
    "to_parquet": Writer(
        "parquet", ".parquet", lambda data, path: data.to_parquet(path), td.from_parquet
    ),
    "to_csv": Writer(
        "csv",
        ".csv",
        lambda data, path: data.to_csv(path, separator="."),
        lambda path: td.from_csv(path, separator="."),
    ),
    "to_json": Writer("json", ".json", lambda data, path: data.to_json(path), td.from_json),
    "save_checkpoint": Writer(
        "checkpoint",
        ".ckpt",
        lambda data, path: td.save_checkpoint(path, {"data": data}),
        lambda path: td.load_checkpoint(path, random_state=False)["data"],
    ),
}


def append(data, path):
    if os.path.exists(path):
        td.append_memmap(path, data)
    else:
        data.save(path)


# Its version is its last rows.
APPENDER = Writer("memmap", ".mm", append, td.load)


def save_as_ranks(data, path):
    """One process saves to the directory of a sharded checkpoint, as each rank would."""
    if not os.path.exists(path) and "://" not in str(path):
        os.mkdir(path)
        files = {"version": 1, "files": ["rank-0-0.safetensors"]}
        (path / "checkpoint.json").write_text(json.dumps(files))
    td.save_checkpoint(path, {"data": data})


SHARDED = WRITERS["save_checkpoint"]._replace(write=save_as_ranks)


def saved_as(suffix):
    def save(data, path):
        data.save(f"{path}{suffix}")
        return f"{path}{suffix}"

    return save


PACKER = Writer("archive", ".tdz", td.pack_memmap, td.load, saved_as(".mm"))
UNPACKER = Writer("memmap", ".mm", td.unpack_memmap, td.load, saved_as(".tdz"))


def last_message(log):
    """Return the last whole message, and where it ends."""
    last = None, 0
    with contextlib.suppress(TruncatedError):
        for message in td.read_stream(log):
            last = message, log.tell()
    return last


class ShortWrites(io.FileIO):
    """A message takes several writes, so that a kill can tear it."""

    def write(self, data):
        return os.write(self.fileno(), data[:4096])


def add_message(data, path):
    """Go on with a log as the manual does. Taking turns is up to the owner of the file."""
    import fcntl

    with ShortWrites(path, "a+") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if path.stat().st_size:  # Mapped, it takes as many system calls however long it is.
            log.truncate(last_message(mmap.mmap(log.fileno(), 0))[1])
        td.write_stream(log, data)


# Its version is its last message.
STREAM = Writer(
    "stream", ".log", add_message, lambda path: last_message(io.BytesIO(path.read_bytes()))[0]
)


def read_any(path):
    with open_stored(str(path)) as stored:
        found = stored.opened.td
        return found.to_tensordict() if found._remote else found


def converter(row):
    def write(data, path):
        row.write(data, str(path), progress=lambda count: None)

    return Writer(row.name, row.suffixes[0].rstrip("/"), write, read_any)


CONVERTERS = {f"convert_to_{row.name}": converter(row) for row in FORMATS if row.write is not None}


def through_torch_save(data, path):
    torch.save(data, path)
    return torch.load(path, weights_only=True)


def through_a_stream(data, path):
    file = io.BytesIO()
    td.write_stream(file, data)
    file.seek(0)
    (found,) = td.read_stream(file)
    return found


def on_server(address):
    """Return the row of Redis. A path stands for the identifier of a store."""

    def write(data, path):
        td.TensorDictStore.from_tensordict(data, td_id=str(path), overwrite=True, **address)

    def read(path):
        found = td.TensorDictStore.from_store(td_id=str(path), **address)
        return found.clone() if hasattr(found, "_around") else found._snapshot()

    return Writer("redis", "", write, read)


# These write no path of their own: ``trip(data, path)`` returns a copy.
MESSAGES = {
    "bytes": lambda data, path: TensorDict.from_bytes(data.to_bytes()),
    "stream": through_a_stream,
    "pickle": lambda data, path: pickle.loads(pickle.dumps(data)),
    "torch.save": through_torch_save,
}
