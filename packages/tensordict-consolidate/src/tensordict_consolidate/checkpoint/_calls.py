"""``save_checkpoint`` and ``load_checkpoint``."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from tensordict_consolidate.checkpoint._file import (
    CheckpointFile,
    is_checkpoint,
    open_files,
    write_file,
)
from tensordict_consolidate.checkpoint._parts import (
    RandomStates,
    Ties,
    is_value,
    mismatch,
    part_of,
    write_all,
)
from tensordict_consolidate.checkpoint._values import Decoder, Encoder
from tensordict_consolidate.common.errors import FormatError, MetadataError, brief
from tensordict_consolidate.common.files import PathLike, local_path
from tensordict_consolidate.common.future import TensorDictFuture, in_background

RANDOM = "__random__"

# The save that a process has going on in the background, by its id: a fork does not inherit it.
_running: dict[int, TensorDictFuture[None]] = {}


def save_checkpoint(
    path: PathLike,
    parts: Mapping[str, Any],
    *,
    random_state: bool = True,
    background: bool = False,
) -> TensorDictFuture[None] | None:
    """Save the state of a run, with checksums and without pickle.

    An existing checkpoint stays until the new one is complete. If a part holds a ``DTensor``, as
    under FSDP2, every rank makes this call and ``path`` becomes a directory.

    Args:
        path: The file.
        parts: By name: objects with a ``state_dict``, random generators, tensors, tensordicts and
            plain values.
        random_state: Also save the global generators of torch, NumPy and ``random``.
        background: Copy the state, and return while a thread writes it. The next save or load
            waits for that, as does the end of the program.

    Returns:
        With ``background``, a future whose ``result()`` waits, and raises if the write failed.

    Raises:
        UnstorableError: If a value has no encoding without pickle. Nothing was written.

    Examples:
        >>> import torch
        >>> from tensordict import load_checkpoint, save_checkpoint
        >>> model = torch.nn.Linear(2, 1)
        >>> save_checkpoint("run.ckpt", {"model": model, "step": 1200})
        >>> load_checkpoint("run.ckpt", {"model": model})
        {'step': 1200}
    """
    target = os.path.abspath(local_path(path))
    _check_names(parts)
    _wait_for_background()
    encoder, saved = Encoder(snapshot=background), {}
    chosen = {name: part_of(value) for name, value in parts.items()}
    for name, part in (chosen | ({RANDOM: RandomStates()} if random_state else {})).items():
        state = encoder.encode(parts[name] if part is None else part.read(), (name,))
        saved[name] = {"state": state, "object": None if is_value(part) else part and part.facts()}
    structure = {"parts": saved, "rank": _rank_and_size()[0]}
    job: Callable[[], None]
    if encoder.sharded or is_checkpoint(target, None):
        group = _sharded().own_group() if encoder.sharded and background else None
        job = functools.partial(_sharded().write_shards, target, structure, encoder, group)
    else:
        job = functools.partial(write_file, target, structure, encoder.tensors)
    return _in_background(job, target) if background else job()


def _in_background(job: Callable[[], None], target: str) -> TensorDictFuture[None]:
    def run() -> None:
        try:
            job()
        except Exception as error:  # Nobody may ask the future.
            logging.getLogger("tensordict").error("%s was not saved: %s", target, error)
            raise

    future = _running[os.getpid()] = in_background(run)
    return future


def _wait_for_background() -> None:
    """Keep saves in their order, and no more than one snapshot in memory."""
    if (future := _running.get(os.getpid())) is not None:
        future._wait()


def load_checkpoint(
    path: PathLike, parts: Mapping[str, Any] | None = None, *, random_state: bool = True
) -> dict[str, Any]:
    """Restore objects in place from what ``save_checkpoint`` wrote.

    The number of processes, and the way in which tensors are sharded, may differ from the save.

    Args:
        path: The checkpoint. That of a single file may be a URL.
        parts: The objects to restore, under the names that they were saved with. Saved objects
            that it leaves out are passed over. A plain value in it only has to be in the file.
            With ``{}`` in the place of an object, its state is returned.
        random_state: Also restore the global generators, if they were saved.

    Returns:
        The plain values by name, with the tensors and tensordicts that ``parts`` does not have.

    Raises:
        CheckpointMismatchError: If a name, key, shape or dtype does not fit. It names the part and
            the key.
        FormatError: If the checkpoint is damaged. After either error, no object has changed.
    """
    parts = {} if parts is None else parts
    _check_names(parts)
    _wait_for_background()
    files = open_files(os.fsdecode(path))
    rank, size = _rank_and_size()
    file = files[rank % len(files)]
    with _as_format_error(file.name):
        saved = {name: (p["state"], p["object"]) for name, p in file.structure["parts"].items()}
    targets = {name: part for name, value in parts.items() if (part := part_of(value)) is not None}
    as_data = [name for name, value in parts.items() if type(value) is dict and not value]
    for name in parts:
        if name not in saved:
            raise mismatch((name,), f"it has only {[part for part in saved if part != RANDOM]}")
        if name not in as_data and is_value(targets.get(name)) != (saved[name][1] is None):
            held = "a value" if saved[name][1] is None else "the state of an object"
            raise mismatch((name,), f"it holds {held}, and this is a {type(parts[name]).__name__}")
    # A rank that saved nothing keeps its own stream, or two would draw the same numbers.
    is_own = size == 1 or rank == file.structure.get("rank", rank % len(files))
    if random_state and RANDOM in saved and is_own:
        targets[RANDOM] = RandomStates()
    layouts = {name: part.layout() for name, part in targets.items()}
    decoder = Decoder(file)
    # Between them, the ranks verify all. Each also verifies the chunks that it reads.
    with _verifying(files[rank::size] or [file]), _as_format_error(file.name):
        states = {
            name: decoder.decode(saved[name][0], layouts[name], part.copies)
            for name, part in targets.items()
        }
        values = {
            name: decoder.decode(state)
            for name, (state, facts) in saved.items()
            if name in as_data or (facts is None and name not in targets)
        }
    if decoder.sharded:
        _sharded().read_shards(files, decoder.sharded)
    ties: Ties = {}
    for name, part in targets.items():
        part.check(states[name], saved[name][1], (name,), ties)
    write_all([(name, part, states[name]) for name, part in targets.items()])
    if RANDOM in targets:  # Again, since a part may have drawn numbers as it loaded.
        targets[RANDOM].write(states[RANDOM])
    return values


def read_states(files: list[CheckpointFile], outline_only: bool) -> dict[str, Any]:
    """Return all that the first rank saved. Tensors stay in the file, unless they are sharded."""
    file = files[0]
    decoder = Decoder(file)
    with _as_format_error(file.name):
        parts = file.structure["parts"].items()
        states = {name: decoder.decode(part["state"], borrow=True) for name, part in parts}
    if decoder.sharded and not outline_only:
        _sharded().read_shards(files, decoder.sharded)
    return states


def _rank_and_size() -> tuple[int, int]:
    is_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_group else (0, 1)


def _check_names(parts: Any) -> None:
    if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
        raise TypeError(f"parts must map names to what they stand for, got {brief(parts)}.")
    if RANDOM in parts:
        raise ValueError(f"The name {RANDOM!r} is that of the random states. Choose another.")


@contextmanager
def _verifying(files: list[CheckpointFile]) -> Iterator[None]:
    """Verify files on a thread while the block runs. Damage explains any error of the block."""
    with futures.ThreadPoolExecutor(1) as pool:
        verified = pool.map(CheckpointFile.verify, files)
        try:
            yield
        finally:
            list(verified)


@contextmanager
def _as_format_error(source: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MetadataError(source, f"its structure is malformed: {brief(error)}") from error


def _sharded() -> Any:
    # torch's package for this takes half a second to import.
    return importlib.import_module("._sharded", __package__)
