"""All the features of a row side by side in one tensor, and back."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._move import batch_dim
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.reading import keyed_leaves
from tensordict_core._node.tree import is_dense_tensor, restore_class
from tensordict_core._registry import containers
from tensordict_keys import KEY_SEPARATOR, NestedKey, key_path, shortest_key


@dataclasses.dataclass(frozen=True)
class PackLayout:
    """Where ``pack`` put each leaf. It is hashable, and compares by value.

    Attributes:
        keys: The keys of the leaves, in the order of their columns.
        shapes: The shape of each leaf after the batch dimensions.
        dim: The dimension of the columns, counted from the last.
        nested: For each nested level: its key, its further batch dimensions and its tensorclass.
        device: The device of the container that was packed.
        cls: Its class, if that is a tensorclass.
        offsets: The first column of each leaf.
        numel: The number of columns.
    """

    keys: tuple[NestedKey, ...]
    shapes: tuple[Size, ...]
    dim: int = -1
    nested: tuple[tuple[NestedKey, Size, type | None], ...] = ()
    device: torch.device | None = None
    cls: type | None = None
    offsets: tuple[int, ...] = dataclasses.field(init=False, compare=False)
    numel: int = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.shapes):
            raise ValueError(f"A layout needs one shape for each of the keys {self.keys}.")
        shapes = tuple([Size(shape) for shape in self.shapes])
        ends = [0, *itertools.accumulate([shape.numel() for shape in shapes])]
        settled = {
            "keys": tuple(self.keys),
            "shapes": shapes,
            "nested": tuple([(key, Size(size), cls) for key, size, cls in self.nested]),
            "offsets": tuple(ends[:-1]),
            "numel": ends[-1],
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def unpack(self, flat: Tensor) -> Any:
        """Return the tree whose leaves are views of the columns of ``flat``.

        Args:
            flat: A tensor with these columns. Its other dimensions become the batch size.

        Raises:
            ValueError: If it has another number of columns.
        """
        columns = flat.movedim(self.dim, -1)
        size = columns.shape[:-1]
        if columns.shape[-1] != self.numel:
            raise ValueError(
                f"Expected {self.numel} entries along dim {self.dim} of the packed tensor, got "
                f"{columns.shape[-1]}."
            )
        root = containers.dense._of({}, size, self.device and flat.device, None)
        # Parents come first here, and last when they get their class.
        levels = sorted(self.nested, key=lambda level: len(key_path(level[0])))
        for key, more, _ in levels:
            root.set(key, containers.dense._of({}, size + more, root._device, None))
        for key, start, shape in zip(self.keys, self.offsets, self.shapes, strict=True):
            root.set(key, columns.narrow(-1, start, shape.numel()).view(size + shape))
        for key, _, cls in reversed(levels):
            if cls is not None:
                root.set(key, restore_class(root.get(key), cls))
        return root if self.cls is None else restore_class(root, self.cls)


def pack(node: Any, dim: int, layout: PackLayout | None) -> tuple[Tensor, PackLayout]:
    """Do ``TensorDictBase.pack``."""
    size = node._batch_size
    ndim = len(size)
    dim = batch_dim(dim, ndim + 1) - ndim - 1
    leaves = keyed_leaves(node, "pack")
    _check_alike(leaves)
    if layout is None:
        paths = sorted(leaves, key=lambda path: (KEY_SEPARATOR.join(path), path))
        shapes = tuple([leaves[path].shape[ndim:] for path in paths])
        nested = [
            (key, level._batch_size[ndim:], _tensorclass_of(level))
            for key, level in node._list(True, False, None, True, read=False)
            if is_branch(level)
        ]
        keys = tuple([shortest_key(path) for path in paths])
        layout = PackLayout(keys, shapes, dim, tuple(nested), node._device, _tensorclass_of(node))
    else:
        paths = [key_path(key) for key in layout.keys]
        _check_fits(layout, paths, leaves, ndim, dim)
    columns = [leaves[p].reshape(*size, shape.numel()) for p, shape in zip(paths, layout.shapes)]
    flat = torch.cat(columns, -1) if columns else torch.empty(*size, 0, device=node._device)
    return flat.movedim(-1, dim).contiguous(), layout


def _tensorclass_of(level: Any) -> type | None:
    return type(level) if level._is_tensorclass else None


def _check_alike(leaves: dict[tuple[str, ...], Any]) -> None:
    first = None
    for path, leaf in leaves.items():
        key = shortest_key(path)
        if not is_dense_tensor(leaf):
            raise TypeError(
                f"Cannot pack the non-tensor, nested or unbatched entry {key!r}. Leave it out with "
                "exclude() or filter_non_tensor_data()."
            )
        first = leaf if first is None else first
        if leaf.dtype != first.dtype:
            raise TypeError(
                f"Cannot pack leaves of different dtypes: {first.dtype} and {leaf.dtype} at "
                f"{key!r}. Cast them to one first."
            )
        if leaf.device != first.device:
            raise ValueError(
                f"Cannot pack leaves on different devices: {first.device} and {leaf.device} at "
                f"{key!r}."
            )


def _check_fits(layout: PackLayout, paths: list[Any], leaves: Any, ndim: int, dim: int) -> None:
    if layout.dim not in (dim, dim + ndim + 1):
        raise ValueError(f"Cannot pack along dim {dim} with a layout for dim {layout.dim}.")
    if odd := [shortest_key(path) for path in sorted(set(paths) ^ set(leaves))]:
        raise KeyError(f"The leaves differ from the keys of the layout: only one has {odd}.")
    for key, path, shape in zip(layout.keys, paths, layout.shapes, strict=True):
        if leaves[path].shape[ndim:] != shape:
            raise ValueError(
                f"The feature shapes differ from those of the layout: {key!r} has "
                f"{list(leaves[path].shape[ndim:])}, not {list(shape)}."
            )
