"""The keys, shapes and dtypes that ranks must agree on, and the words for where they do not."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tensordict_consolidate.common.dtypes import byte_view
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_core.backend import (
    Kind,
    Node,
    check_writable,
    is_dense_tensor,
    is_dtensor,
    split,
)

# By path, the kind of an entry (a dtype, for a tensor) and its shape.
Signature: TypeAlias = dict[KeyPath, tuple[str, list[int]]]

OBJECTS = "Python objects"


class RankMismatchError(RuntimeError, ValueError):
    """Ranks that take part in one operation differ in their keys, shapes or dtypes."""


class Outline:
    """The leaves of a tree, by path.

    Attributes:
        tensors: Each as an ordinary tensor over the memory of the leaf.
        objects: The non-tensor entries.
        lengths: For a jagged tensor, whose values are in ``tensors``, words that tell the lengths
            of its rows from others. They stay as they are, since other tensors share them.
    """

    def __init__(self, td: Node) -> None:
        self.tensors: dict[KeyPath, Tensor] = {}
        self.objects: dict[KeyPath, Any] = {}
        self.lengths: dict[KeyPath, str] = {}
        self._copies: list[tuple[Any, Any]] = []
        self._add(td, ())

    def _add(self, node: Node, prefix: KeyPath) -> None:
        if node._remote:
            self._copies.append((node, node._snapshot()))
            node = self._copies[-1][1]
        tensors = self.tensors
        for key, value in split(node)[1].items():
            path = (*prefix, key)
            if type(value) is Tensor and not value.is_nested and not value.requires_grad:
                tensors[path] = value
            elif not isinstance(value, Node):
                self._add_unusual(value, path)
            elif value._is_objects:
                self.objects[path] = value
            else:
                self._add(value, path)

    def _add_unusual(self, leaf: Tensor, path: KeyPath) -> None:
        refuse_dtensor(leaf, path)
        if is_dense_tensor(leaf):
            # A write into a detached sparse tensor would not reach the original.
            is_sparse = leaf.layout is not torch.strided
            self.tensors[path] = leaf if is_sparse else leaf.detach().as_subclass(Tensor)
            return
        level, parts = split(leaf.detach())
        if level.kind == Kind.UNBATCHED:
            self.tensors[path] = parts["data"]
        elif level.kind == Kind.NESTED:
            # Its values may be a copy.
            self.tensors |= {(*path, n): row for n, row in enumerate(leaf.detach().unbind(0))}
        else:
            self.tensors[path] = parts["values"]
            rows = torch.cat([part.long() for name, part in parts.items() if name != "values"])
            digest = hashlib.blake2b(byte_view(rows), digest_size=8).hexdigest()
            self.lengths[path] = f" (jagged in dimension {level.dim}, row lengths #{digest})"

    def signature(self) -> Signature:
        found = {path: (str(t.dtype), list(t.shape)) for path, t in self.tensors.items()}
        found |= {
            path: (found[path][0] + words, found[path][1]) for path, words in self.lengths.items()
        }
        return found | {p: (OBJECTS, list(entry.batch_size)) for p, entry in self.objects.items()}

    def check_writable(self) -> None:
        """Refuse now what would fail halfway through a transfer."""
        with torch.no_grad():
            for path, tensor in self.tensors.items():
                if tensor.is_meta:
                    raise RuntimeError(f"Cannot write into {show_key(path)}: it is a meta tensor.")
                try:
                    check_writable(tensor, False)
                except RuntimeError as error:
                    raise RuntimeError(f"Cannot write into {show_key(path)}: {error}") from None

    def write_back(self) -> None:
        """Carry what was written into the leaves to the files, stores and views they came from."""
        # A backend writes past autograd, which then could not tell that a saved tensor changed.
        torch.autograd.graph.increment_version(list(self.tensors.values()))
        for node, copy in self._copies:
            node.update_(copy)


def refuse_dtensor(leaf: Tensor, path: KeyPath) -> None:
    """Raise for a leaf of which this rank has only a part: one side cannot gather it alone."""
    if is_dtensor(leaf):
        raise UnstorableError(
            f"Cannot move {show_key(path)} between ranks: it is a DTensor. Take its full_tensor() "
            "on every rank, or its to_local() for the part that this rank has."
        )


def difference(signatures: Mapping[str, Signature]) -> str | None:
    """Describe the first entry that the holders of these signatures disagree on, if any."""
    (first, reference), *others = signatures.items()
    for holder, signature in others:
        if signature == reference:
            continue
        path = next(p for p in (*reference, *signature) if reference.get(p) != signature.get(p))
        return (
            f"The ranks disagree on {show_key(path)}: it is {_described(reference.get(path))} on "
            f"{first}, and {_described(signature.get(path))} on {holder}."
        )
    return None


def _described(entry: tuple[str, list[int]] | None) -> str:
    return "missing" if entry is None else f"{entry[0]} of shape {entry[1]}"


def to_rows(signature: Signature) -> list[Any]:
    """Return a signature in a form that JSON keeps."""
    return list(signature.items())


def from_rows(rows: list[Any]) -> Signature:
    return {tuple(path): (kind, shape) for path, (kind, shape) in rows}
