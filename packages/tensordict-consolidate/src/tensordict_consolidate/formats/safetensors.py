"""safetensors files: ours, those of other programs, and checkpoints in several shards."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tensordict_consolidate.common.checks import parse_json, parse_versioned
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    MetadataError,
    TruncatedError,
    UnstorableError,
    brief,
)
from tensordict_consolidate.common.files import PathLike, is_url
from tensordict_consolidate.common.sources import Source, open_source
from tensordict_consolidate.common.streaming import Progress
from tensordict_consolidate.common.values import has_surrogate_pair
from tensordict_consolidate.formats.safetensors_file import TensorFile, write_tensors
from tensordict_consolidate.formats.safetensors_structure import (
    StructureReader,
    StructureWriter,
    tree_of_names,
)
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike, as_device

VERSION = 1
_STRUCTURE = "tensordict"
# The loaders of model hubs look for this.
_FRAMEWORK = {"format": "pt"}
# JSON has no NUL, and the length that starts a file of tensors has some.
_INDEX_START = re.compile(rb"\s*\{[^\0]*")
# A path that leaves its folder, or that would mean something else in a URL.
_UNSAFE_NAME = re.compile(r"^$|^/|(^|/)\.\.(/|$)|[\\:?#%\0]")


class Safetensors(NamedTuple):
    """The content of a file, or of all the shards of an index.

    Attributes:
        version: That of the stored structure, or ``None`` if another program wrote the file.
        metadata: All but the structure and the names of tied tensors, which ``td`` holds.
    """

    td: Any
    version: int | None
    metadata: dict[str, str]


def to_safetensors(
    data: TensorCollection, path: PathLike, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Save a tensordict as a safetensors file, each tensor under its keys joined with dots.

    Batch sizes, names, classes and non-tensor values go in the file's metadata. An existing file
    stays until the new one is complete.

    Args:
        data: Any tensordict or tensorclass.
        path: The file.
        metadata: More strings for the file's metadata, such as a licence.

    Raises:
        UnstorableError: If safetensors lacks a dtype, or a value has no encoding without pickle.
        ValueError: If two keys give one name, as ``"a.b"`` and ``("a", "b")`` do.
        TypeError: If ``metadata`` holds anything but strings.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_safetensors, to_safetensors
        >>> to_safetensors(TensorDict(head={"bias": torch.zeros(2)}), "head.safetensors")
        >>> from_safetensors("head.safetensors")["head", "bias"]
        tensor([0., 0.])
    """
    write_safetensors(data, path, metadata)


def write_safetensors(
    data: object, path: PathLike, metadata: Mapping[str, str] | None, progress: Progress = None
) -> None:
    """Do ``to_safetensors``, and tell ``progress`` the number of bytes after each write."""
    if not isinstance(data, TensorCollection):
        raise TypeError(f"data must be a tensordict, not {type(data).__name__}.")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps strings to strings, not {key!r} to {brief(value)}.")
        if key == _STRUCTURE:
            raise ValueError(f"The metadata {key!r} holds the structure. Choose another name.")
    writer = StructureWriter()
    structure = json.dumps(record := {"version": VERSION, "root": writer.root(data)})
    if "\\ud" in structure and has_surrogate_pair(json.dumps(record, ensure_ascii=False)):
        raise UnstorableError("Cannot store a key or a name with two lone surrogates in a row.")
    items = {**_FRAMEWORK, **(metadata or {}), _STRUCTURE: structure}
    write_tensors(path, writer.tensors, items, progress)


def from_safetensors(path: PathLike, *, device: DeviceLike | None = None) -> Any:
    """Load a safetensors file, or a checkpoint in shards. A local file is mapped privately.

    A file of ``to_safetensors`` gets its structure back. In any other, names are split at their
    dots, which gives the tree that ``to_module`` takes. They stay whole if one name would be both
    a tensor and a level. A tied weight that is stored once is one tensor under each of its names.

    Args:
        path: The file, or the index of the shards (``model.safetensors.index.json``). It may be a
            URL.
        device: Move the tensors there, and make it the device of the result. With ``"meta"``, only
            the header is read, unless the file holds ragged tensors.

    Raises:
        FormatError: If a file is damaged or of another kind, or a shard is missing.
        OSError: If it cannot be opened.
    """
    place = as_device(device)
    td = open_safetensors(path, read=place is None or place.type != "meta").td
    return td if place is None else td.to(place)


def open_safetensors(path: PathLike, *, read: bool = True) -> Safetensors:
    """Open a file or an index. Unless ``read``, dense tensors may be on the meta device."""
    with open_source(path) as source:
        if is_index(source):
            tensors, metadata = _read_shards(os.fsdecode(path), source, read)
        else:
            file = TensorFile(source)
            metadata = file.metadata
            if _STRUCTURE in metadata:
                text = metadata.pop(_STRUCTURE).encode(errors="surrogatepass")
                root = parse_versioned(text, VERSION, source.name).get("root")
                # A mapping reads nothing, and the rows of a ragged tensor must be checked.
                reader = StructureReader(file.tensors, read or source.path is not None, source.name)
                return Safetensors(reader.root(root), VERSION, _without_default(metadata))
            tensors = file.tensors(read)
    # This is how save_model records the names under which it did not store a tied tensor.
    ties = {
        name: tensors[kept]
        for name, kept in metadata.items()
        if kept in tensors and name not in tensors and name not in _FRAMEWORK
    }
    rest = {key: value for key, value in metadata.items() if key not in ties}
    return Safetensors(tree_of_names(tensors | ties), None, _without_default(rest))


def is_index(source: Source | None) -> bool:
    """Tell whether a file starts as JSON, as an index of shards does."""
    first = b"" if source is None else source.read_at(0, 8)
    return len(first) == 8 and _INDEX_START.fullmatch(first) is not None


def _without_default(metadata: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if key not in _FRAMEWORK}


def _read_shards(path: str, source: Source, read: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and metadata of all shards. Of two with one name, the index decides."""
    index = parse_json(source.read_metadata(), source.name)
    homes, own = index.get("weight_map"), index.get("metadata")
    if type(homes) is not dict or {*map(type, homes.values())} - {str}:
        raise ForeignDataError(source.name, "it is JSON, but no weight_map in it names the shards")
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard in dict.fromkeys(homes.values()):
        if _UNSAFE_NAME.search(shard):
            raise MetadataError(source.name, f"its shard {brief(shard)} is not a file beside it")
        try:
            opened = open_source(_beside(path, shard))
        except FileNotFoundError:
            raise TruncatedError(source.name, f"its shard {brief(shard)} is missing") from None
        with opened:
            file = TensorFile(opened)
            found = file.tensors(read)
        metadata |= file.metadata
        for name in [name for name in found if homes.get(name, shard) == shard]:
            if name in tensors:
                raise MetadataError(source.name, f"it does not say which shard has {brief(name)}")
            tensors[name] = found[name]
    for name in sorted(homes.keys() - tensors.keys()):
        raise TruncatedError(source.name, f"its shard {brief(homes[name])} lacks {brief(name)}")
    metadata.pop(_STRUCTURE, None)
    strings = own.items() if type(own) is dict else ()
    return tensors, metadata | {key: value for key, value in strings if type(value) is str}


def _beside(path: str, name: str) -> str:
    """Return the place of a shard. No link is resolved: in a hub's cache, each file is one."""
    if not is_url(path):
        return os.path.join(os.path.dirname(path), name)
    # In a chain of protocols, the first names the file.
    first, chain, rest = path.partition("::")
    address, mark, query = first.partition("?")
    folder = address.rpartition("/")[0]
    return f"{folder}/{name}{mark}{query}{chain}{rest}"
