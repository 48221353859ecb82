"""Sharded tensors, through ``torch.distributed.checkpoint``.

It decides which rank writes each chunk, and which chunks a rank reads. The storage is ours, because
its own holds pickles, has no checksums, and overwrites the files of the previous version.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Size, Tensor
from torch.distributed.checkpoint import api, metadata, state_dict_loader, state_dict_saver, storage
from torch.futures import Future

from tensordict_consolidate.checkpoint import _file
from tensordict_consolidate.checkpoint._values import Decoder, Encoder
from tensordict_consolidate.common import files
from tensordict_consolidate.common.streaming import source_of


class _Storage:
    """The steps of torch's protocols that this storage has no use for."""

    def reset(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_up_storage_writer = set_up_storage_reader = reset

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


def _done(result: Any) -> Any:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Writer(_Storage, storage.StorageWriter):
    """Each rank writes a file with a new name. Then the first replaces the manifest."""

    def __init__(self, folder: str, structure: dict[str, Any], encoder: Encoder) -> None:
        self._folder, self._structure, self._encoder = Path(folder), structure, encoder
        self.closing = contextlib.ExitStack()

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        folder, token = self._folder, os.urandom(6).hex()
        folder.mkdir(exist_ok=True)
        self.closing.enter_context(files.lock_file(folder / ".lock"))
        self.closing.callback(self._remove_unlisted)
        self._remove_unlisted()
        self._names = [f"rank-{rank}-{token}.safetensors" for rank in range(len(plans))]
        return [
            dataclasses.replace(plan, storage_data=name)
            for plan, name in zip(plans, self._names, strict=True)
        ]

    def _remove_unlisted(self) -> None:
        has_manifest = (self._folder / _file.MANIFEST).exists()
        # Beside a damaged manifest, any file may be wanted.
        with contextlib.suppress(ValueError):
            listed = _file.rank_files(str(self._folder)) if has_manifest else []
            for path in self._folder.iterdir():
                if _file.RANK_FILE.match(path.name.lstrip(".")) and path.name not in listed:
                    path.unlink(missing_ok=True)

    def write_data(self, plan: Any, planner: Any) -> Any:
        chunks = []
        for item in plan.items:
            name, offsets = item.index.fqn, list(item.tensor_data.chunk.offsets)
            source = source_of(planner.resolve_data(item).detach())
            chunks.append([name, offsets, self._encoder.add(source, (name, *offsets))])
        path, manifest = self._folder / plan.storage_data, self._folder / _file.MANIFEST
        structure = {**self._structure, "chunks": chunks}
        _file.write_file(str(path), structure, self._encoder.tensors, sync=manifest.exists())
        if manifest.exists():
            files.copy_access(manifest, path)
        return _done([])

    def finish(self, metadata: Any, results: Any) -> None:
        with files.replacing(self._folder / _file.MANIFEST) as draft:
            draft.write_text(json.dumps({"version": _file.VERSION, "files": self._names}))


class _Reader(_Storage, storage.StorageReader):
    def __init__(self, ranks: list[_file.CheckpointFile], targets: dict[str, Tensor]) -> None:
        self._targets = targets
        self._chunks = {
            (name, Size(offsets)): (file, node)
            for file in ranks
            for name, offsets, node in file.structure.get("chunks", ())
            if name in targets
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        found: dict[str, Any] = {
            name: metadata.TensorStorageMetadata(
                metadata.TensorProperties(target.dtype), target.shape, []
            )
            for name, target in self._targets.items()
        }
        for (name, offsets), (_, node) in self._chunks.items():
            found[name].chunks.append(metadata.ChunkStorageMetadata(offsets, Size(node[3])))
        return metadata.Metadata(found)

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            file, node = self._chunks[item.storage_index.fqn, item.storage_index.offset]
            file.verified(node[1])
            chunk = Decoder(file).decode(node, borrow=True)
            for dim, start in enumerate(item.storage_offsets):
                chunk = chunk.narrow(dim, start, item.lengths[dim])
            target = planner.resolve_tensor(item).detach().copy_(chunk)
            planner.commit_tensor(item, target)
        return _done(None)


@functools.cache
def _group_beside(world: object) -> Any:
    return dist.new_group(backend="gloo")


def own_group() -> Any:
    """Return a group of all ranks, so that a background save does not meet training's messages."""
    return _group_beside(dist.group.WORLD)


def write_shards(folder: str, structure: dict[str, Any], encoder: Encoder, group: Any) -> None:
    """Write a directory. If anything is sharded, every rank calls this, and all fail or none."""
    if os.path.isfile(folder):
        raise FileExistsError(f"{folder} is a file, and sharded state needs a directory.")
    writer, state = _Writer(folder, structure, encoder), dict(encoder.sharded)
    with writer.closing, _first_failure():
        state_dict_saver.save(state, storage_writer=writer, process_group=group, no_dist=not state)


def read_shards(ranks: list[_file.CheckpointFile], targets: dict[str, Tensor]) -> None:
    """Fill whole or sharded tensors from the chunks that they overlap. No other rank takes part."""
    with _first_failure(), torch.no_grad():
        state_dict_loader.load(dict(targets), storage_reader=_Reader(ranks, targets), no_dist=True)


@contextlib.contextmanager
def _first_failure() -> Any:
    # That one process works alone is no mistake here.
    warnings.filterwarnings("ignore", ".*single process", module="torch.distributed.checkpoint")
    try:
        yield
    except api.CheckpointException as error:  # It is no ``Exception``.
        raise error.failures[min(error.failures)][0] from None
