"""The keys, shapes and dtypes that ranks must agree on, and the words for where they do not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tensordict_consolidate.common.errors import KeyPath, show_key
from tensordict_core.backend import Node, jagged_parts

# By path, the kind of an entry (a dtype, for a tensor) and its shape.
Signature: TypeAlias = dict[KeyPath, tuple[str, list[int]]]

OBJECTS = "Python objects"


class RankMismatchError(RuntimeError, ValueError):
    """Ranks that take part in one operation differ in their keys, shapes or dtypes."""


class Outline:
    """The leaves of a tree, by path.

    Attributes:
        tensors: Each as an ordinary tensor over the memory of the leaf.
        objects: The container of each column of objects.
    """

    def __init__(self, td: Node, with_offsets: bool = True) -> None:
        self.tensors: dict[KeyPath, Tensor] = {}
        self.objects: dict[KeyPath, Any] = {}
        self._with_offsets = with_offsets
        self._copies: list[tuple[Any, Any]] = []
        self._add(td, ())

    def _add(self, node: Node, prefix: KeyPath) -> None:
        if node._remote:
            self._copies.append((node, node._snapshot()))
            node = self._copies[-1][1]
        tensors = self.tensors
        for key, value in node._parts().items():
            path = (*prefix, key)
            if type(value) is Tensor and not value.is_nested and not value.requires_grad:
                tensors[path] = value
            elif not isinstance(value, Node):
                self._add_unusual(value, path)
            elif value._is_objects:
                self.objects[path] = node
            else:
                self._add(value, path)

    def _add_unusual(self, leaf: Tensor, path: KeyPath) -> None:
        if not leaf.is_nested:
            self.tensors[path] = _plain(leaf)
            return
        leaf = leaf.detach()
        parts: Iterable[Tensor | None]
        if leaf.layout is torch.jagged:
            values, offsets, lengths, _ = jagged_parts(leaf)
            parts = (values, offsets, lengths) if self._with_offsets else (values,)
        else:
            parts = leaf.unbind(0)
        self.tensors |= {(*path, n): part for n, part in enumerate(parts) if part is not None}

    def column(self, path: KeyPath) -> Any:
        return self.objects[path]._get(path[-1])

    def signature(self) -> Signature:
        found = {path: (str(t.dtype), list(t.shape)) for path, t in self.tensors.items()}
        return found | {p: (OBJECTS, list(self.column(p).batch_size)) for p in self.objects}

    def check_writable(self) -> None:
        """Refuse now what would fail halfway through a transfer."""
        outside = not torch.is_inference_mode_enabled()
        for path, tensor in self.tensors.items():
            if tensor.is_meta or (outside and tensor.is_inference()):
                cause = "it is a meta tensor" if tensor.is_meta else "it is an inference tensor"
            elif _overlaps_itself(tensor):
                cause = "it is expanded. Call clone() first"
            else:
                continue
            raise RuntimeError(f"Cannot write into {show_key(path)}: {cause}.")

    def write_back(self) -> None:
        """Carry what was written into the leaves to the files, stores and views they came from."""
        for node, copy in self._copies:
            node.update_(copy)


def _plain(leaf: Tensor) -> Tensor:
    # A write into a detached sparse tensor would not reach the original.
    return leaf.detach().as_subclass(Tensor) if leaf.layout is torch.strided else leaf


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return False
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride()))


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
