"""Takes a tensordict apart, into its description and its tensors. Nothing is copied."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.description import (
    JAGGED,
    LAZY,
    LEVEL,
    NESTED,
    UNBATCHED,
    Description,
    Frame,
    Tree,
    plan,
    tensor_paths,
)
from tensordict_consolidate.common.checks import MAX_DEPTH, check_write_depth
from tensordict_consolidate.common.classes import is_typed
from tensordict_consolidate.common.collector import without_collections
from tensordict_consolidate.common.dtypes import DTYPES, check_storable
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.common.objects import split_objects
from tensordict_consolidate.common.ragged import nested_values
from tensordict_consolidate.common.streaming import Source, unread_entries
from tensordict_core import LazyStackedTensorDict, TensorDict, UnbatchedTensor
from tensordict_core.backend import Node, Wrapper, jagged_parts, nested_sizes

# The tensors of each slab. Only ``capture(..., streaming=True)`` puts a ``Source`` among them.
Members: TypeAlias = list[list[Any]]


@without_collections
def capture(
    root: Node, *, streaming: bool = False, exact: bool = False
) -> tuple[Description, Members]:
    """Return the description of ``root`` over a new block, and the tensors to put in that block.

    Args:
        root: Any container.
        streaming: Leave the tensors of a remote container unread.
        exact: Refuse what would come back as a plainer class, or without attributes of its own.

    Raises:
        UnstorableError: If ``exact`` refuses something.
        TooDeepError: If it is too deep, or contains itself.
    """
    walker = _Walker(streaming, exact)
    tree = walker.container(root, 0)
    slabs, nbytes = plan(list(walker.forms), [len(tensors) for tensors in walker.members])
    frames = [Frame(*frame) for frame in walker.frames]
    description = Description(tree, frames, slabs, walker.objects, nbytes, None, walker.has_ragged)
    return description, walker.members


def check_sources(description: Description, members: Members, *, allow_meta: bool = False) -> None:
    """Refuse tensors that cannot be copied into a block, before anything is written.

    Raises:
        UnstorableError: Naming the first such tensor.
    """
    strided = torch.strided
    for at, (slab, tensors) in enumerate(zip(description.slabs, members, strict=True)):
        if str(slab.dtype) in DTYPES and all(
            type(t) is Tensor and t.layout is strided and not t.is_meta for t in tensors
        ):
            continue
        for row, tensor in enumerate(tensors):
            if type(tensor) is Source or (allow_meta and tensor.is_meta):
                continue
            wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
            has_bytes = str(slab.dtype) in DTYPES and tensor.layout is strided
            if wraps or tensor.is_meta or not has_bytes:
                path = tensor_paths(description)[at][row]
                check_storable(tensor, path)
                raise UnstorableError(
                    f"Cannot store {show_key(path)}: a {type(tensor).__name__} has no bytes of "
                    "its own. Convert it to a plain tensor first."
                )


class _Walker:
    def __init__(self, streaming: bool, exact: bool) -> None:
        self.streaming, self.exact = streaming, exact
        self.has_ragged = False
        self.frames: dict[tuple[Any, ...], int] = {}
        self.forms: dict[tuple[torch.dtype, Size], int] = {}
        self.members: Members = []
        self.objects: list[list[Any]] = []

    def container(self, node: Node, depth: int) -> Tree:
        if depth > MAX_DEPTH:
            check_write_depth(depth)
        if type(node) is TensorDict:
            return self.level(node, node._parts(), None, depth)
        if node._is_objects:
            return self.column(node)
        cls = _class_to_restore(node)
        if self.exact and not _comes_back_as_it_is(node):
            raise UnstorableError(f"A {type(node).__name__} is more than its entries.")
        if not node._remote:
            parts = node._parts()
        elif self.streaming and node._stack_dim is None:
            parts = unread_entries(node)
        else:
            parts = node._snapshot()._parts()
        if node._stack_dim is None:
            return self.level(node, parts, cls, depth)
        dim, size, names = node._stack_dim, node._batch_size, node._names
        # The members have their own sizes, so that of the frame matters only if there are none.
        inner = Size(() if parts else (*size[:dim], *size[dim + 1 :]))
        frame = self.frame(inner, None, node._device, node._locked, cls)
        members = tuple([self.container(member, depth + 1) for member in parts.values()])
        return (LAZY, frame, dim, names[dim] if names else None, members)

    def level(self, node: Node, parts: dict[str, Any], cls: type | None, depth: int) -> Tree:
        frames, forms, members = self.frames, self.forms, self.members
        attributes = (node._batch_size, node._names, node._device, node._locked, cls)
        frame = frames.setdefault(attributes, len(frames))
        entries = []
        for value in parts.values():
            if type(value) is Tensor and not value.is_nested:
                # ``dense`` written out: every leaf passes here.
                form = (value.dtype, value.shape)
                slab = forms.get(form)
                if slab is None:
                    slab = forms[form] = len(members)
                    members.append([])
                members[slab].append(value)
                entries.append(slab)
            elif isinstance(value, Node):
                entries.append(self.container(value, depth + 1))
            else:
                entries.append(self.unusual_tensor(value))
        return (LEVEL, frame, tuple(parts), tuple(entries))

    def frame(self, *attributes: Any) -> int:
        return self.frames.setdefault(attributes, len(self.frames))

    def column(self, entry: Any) -> Tree:
        kind, values = split_objects(entry)
        self.objects.append(values)
        frame = self.frame(entry._batch_size, entry._names, entry._device, False, None)
        return (kind, frame, len(self.objects) - 1)

    def dense(self, tensor: Tensor | Source) -> int:
        slab = self.forms.setdefault((tensor.dtype, tensor.shape), len(self.members))
        if slab == len(self.members):
            self.members.append([])
        self.members[slab].append(tensor)
        return slab

    def unusual_tensor(self, leaf: Tensor | Source) -> Tree:
        if isinstance(leaf, Source) or not leaf.is_nested:
            if self.exact and not isinstance(leaf, UnbatchedTensor):
                raise UnstorableError(f"A {type(leaf).__name__} is more than its values.")
            slab = self.dense(leaf)
            return (UNBATCHED, slab) if isinstance(leaf, UnbatchedTensor) else slab
        self.has_ragged = True
        if leaf.layout is torch.jagged:
            *parts, ragged_dim = jagged_parts(leaf)
            slabs = [self.dense(part) for part in parts if isinstance(part, Tensor)]
            return (JAGGED, ragged_dim, tuple(slabs))
        shapes = tuple(map(tuple, nested_sizes(leaf).tolist())) if leaf.size(0) else ()
        return (NESTED, self.dense(nested_values(leaf)), shapes)


def _class_to_restore(node: Node) -> type | None:
    """Views, stores and modules come back as plain containers. Typed ones and subclasses do not."""
    if isinstance(node, Wrapper):
        return type(node) if is_typed(type(node)) else None
    is_subclass = isinstance(node, (TensorDict, LazyStackedTensorDict))
    return type(node) if is_subclass and type(node) is not LazyStackedTensorDict else None


def _comes_back_as_it_is(node: Node) -> bool:
    if isinstance(node, Wrapper):
        if not is_typed(type(node)) or type(node._source) not in (
            TensorDict,
            LazyStackedTensorDict,
        ):
            return False
    elif not isinstance(node, (TensorDict, LazyStackedTensorDict)):
        return False
    return all(name.startswith("_") for name in vars(node))
