"""Takes a tensordict apart, into its description and its tensors. Nothing is copied."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.cache import recall, remember
from tensordict_consolidate.block.layout import LEVEL, Description, Frame, Layout, Tree, plan
from tensordict_consolidate.common.checks import MAX_DEPTH, check_write_depth
from tensordict_consolidate.common.dtypes import DTYPES, check_storable, is_wrapper
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.common.ragged import Form
from tensordict_consolidate.common.streaming import Source, unread_entries
from tensordict_core import LazyStackedTensorDict, TensorDict, UnbatchedTensor
from tensordict_core.backend import Kind, Node, is_dense_tensor, split

# The tensors, by number. Only ``capture(..., streaming=True)`` puts a ``Source`` among them.
Leaves: TypeAlias = list[Any]

ONLY_TENSORS = frozenset({Tensor})
_STORABLE = frozenset(DTYPES.values())
_STRIDED = frozenset({(torch.strided, False)})
_layout_and_meta = operator.attrgetter("layout", "is_meta")
_frame_of = functools.partial(tuple.__new__, Frame)


def capture(
    root: Node, *, streaming: bool = False, exact: bool = False
) -> tuple[Description, Leaves]:
    """Return the description of ``root`` over a new block, and the tensors to put in that block.

    Args:
        root: Any container. The description shows its cells, and not copies.
        streaming: Leave the tensors of a remote container unread.
        exact: Refuse what would come back as a plainer class, or without attributes of its own.

    Raises:
        UnstorableError: If ``exact`` refuses something.
        TooDeepError: If it is too deep, or contains itself.
    """
    walker = _Walker(streaming, exact)
    tree = walker.level(root, root._parts(), None, 0) if type(root) is TensorDict else None
    key = (tree or walker.entry(root, 0), tuple(walker.forms))
    layout = recall(key)
    if layout is None:
        slabs, nbytes = plan(key[1], list(map(len, walker.slabs)))
        layout = Layout(key[0], slabs, nbytes, len(walker.frames), "the tensordict")
        remember(key, layout, layout.footprint * 3 // 2)
    frames = tuple(map(_frame_of, walker.frames))
    leaves: Leaves = functools.reduce(operator.iadd, walker.slabs, [])
    return tuple.__new__(Description, (layout, frames, walker.objects)), leaves


def check_sources(layout: Layout, leaves: Leaves, *, allow_meta: bool = False) -> None:
    """Refuse tensors that cannot be copied into a block, before anything is written.

    Raises:
        UnstorableError: Naming the first such tensor.
    """
    if (
        ONLY_TENSORS.issuperset(map(type, leaves))
        and _STRIDED.issuperset(map(_layout_and_meta, leaves))
        and _STORABLE.issuperset(map(operator.itemgetter(0), layout.slabs))
    ):
        return
    for number, leaf in enumerate(leaves):
        if type(leaf) is Source or (allow_meta and leaf.is_meta):
            continue
        if (
            is_wrapper(leaf)
            or _layout_and_meta(leaf) not in _STRIDED
            or leaf.dtype not in _STORABLE
        ):
            check_storable(leaf, path := layout.path(number))
            raise UnstorableError(
                f"Cannot store {show_key(path)}: a {type(leaf).__name__} has no bytes of its own. "
                "Convert it to a plain tensor first."
            )


def comes_back_as_it_is(node: Node) -> bool:
    """Tell whether a container is no more than its class, its frame and its parts."""
    inner = node._unwrapped()
    if inner is node:
        is_known = isinstance(node, (TensorDict, LazyStackedTensorDict))
    else:
        is_known = hasattr(node, "_around") and type(inner) in (TensorDict, LazyStackedTensorDict)
    return is_known and all(name.startswith("_") for name in vars(node))


class _Walker:
    def __init__(self, streaming: bool, exact: bool) -> None:
        self.streaming, self.exact = streaming, exact
        self.frames: dict[tuple[Any, ...], int] = {}
        self.forms: dict[Form, int] = {}
        self.slabs: list[Leaves] = []
        self.objects: list[Any] = []

    def entry(self, entry: Any, depth: int) -> Tree:
        if isinstance(entry, (Tensor, Source)):
            return self.tensor(entry)
        if self.exact and not (entry._is_objects or comes_back_as_it_is(entry)):
            raise UnstorableError(f"A {type(entry).__name__} is more than its entries.")
        (kind, size, names, device, dim, cls), parts = split(entry, read=False)
        if kind in Kind.OBJECTS:
            self.objects.append(parts["cells"])
            return kind, self.frame(size, names, device, False, None), len(self.objects) - 1
        if entry._remote:
            is_unread = self.streaming and kind == Kind.DENSE
            parts = unread_entries(entry) if is_unread else entry._snapshot()._parts()
        elif kind == Kind.DENSE:
            parts = entry._parts()
        if kind == Kind.DENSE:
            return self.level(entry, parts, cls, depth)
        check_write_depth(depth)
        # The members have their own sizes, so that of the frame matters only if there are none.
        inner = Size(() if parts else (*size[:dim], *size[dim + 1 :]))
        frame = self.frame(inner, None, device, entry._locked, cls)
        members = tuple([self.entry(member, depth + 1) for member in parts.values()])
        return kind, frame, dim, names[dim] if names else None, members

    def level(self, node: Node, parts: dict[str, Any], cls: Any, depth: int) -> Tree:
        if depth > MAX_DEPTH:
            check_write_depth(depth)
        frames, forms, slabs = self.frames, self.forms, self.slabs
        attributes = (node._batch_size, node._names, node._device, node._locked, cls)
        frame = frames.setdefault(attributes, len(frames))
        entries = []
        for value in parts.values():
            if type(value) is Tensor and not value.is_nested:
                # ``dense`` written out: every leaf passes here.
                slab = forms.get(form := (value.dtype, value.shape))
                if slab is None:
                    slab = forms[form] = len(slabs)
                    slabs.append([value])
                else:
                    slabs[slab].append(value)
                entries.append(slab)
            elif type(value) is TensorDict:
                entries.append(self.level(value, value._data, None, depth + 1))
            else:
                entries.append(self.entry(value, depth + 1))
        return LEVEL, frame, tuple(parts), tuple(entries)

    def frame(self, *attributes: Any) -> int:
        return self.frames.setdefault(attributes, len(self.frames))

    def dense(self, tensor: Tensor | Source) -> int:
        slab = self.forms.setdefault((tensor.dtype, tensor.shape), len(self.slabs))
        if slab == len(self.slabs):
            self.slabs.append([])
        self.slabs[slab].append(tensor)
        return slab

    def tensor(self, leaf: Tensor | Source) -> Tree:
        if isinstance(leaf, Source) or is_dense_tensor(leaf):
            if self.exact:
                raise UnstorableError(f"A {type(leaf).__name__} is more than its values.")
            return self.dense(leaf)
        if isinstance(leaf, UnbatchedTensor):
            return Kind.UNBATCHED, self.dense(leaf)  # Itself, since a fused write has to reach it.
        level, parts = split(leaf, compact=True)
        if level.kind == Kind.JAGGED:
            return level.kind, level.dim, tuple(map(self.dense, parts.values()))
        return level.kind, self.dense(parts["values"]), tuple(map(tuple, parts["sizes"].tolist()))
