"""Walks over all groups of a file, without reading data unless it is to verify it."""

from __future__ import annotations

from typing import Any

from torch import Size, Tensor

from tensordict_consolidate.common.arrays.group import Group
from tensordict_consolidate.common.arrays.leaf import Leaf
from tensordict_consolidate.common.checks import check_batch
from tensordict_consolidate.common.checksums import no_checksum
from tensordict_consolidate.common.errors import KeyPath, LimitError
from tensordict_core import NonTensorStack

# Links can make a small file a tree of any size.
_MOST_REVISITS = 100_000


class Survey:
    """One walk over the groups below a root."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        self._revisits = 0

    def check(self, node: Group) -> None:
        """Refuse an array that does not start with the batch size of its group."""
        for item in self._items(node):
            if isinstance(item, Leaf):
                check_batch(
                    item.role(node._batch_size)[1], node._batch_size, node._file.name, item.path
                )
            else:
                self.check(item)

    def restore(self, node: Group) -> None:
        """Give each group its stored batch size. Where that does not fit, infer one."""
        self._settle(node, None, None, keep_stored=True)

    def infer(self, node: Group, most: int | None) -> None:
        """Give each group the longest batch size that its entries share, up to ``most`` dims."""
        self._settle(node, None, most, keep_stored=False)

    def verify(self, node: Group) -> None:
        """Compare every array with its checksum."""
        if not node._file.checksum:
            raise no_checksum(node._file.name)
        for item in self._items(node):
            if isinstance(item, Leaf):
                item.verify()
            else:
                self.verify(item)

    def attributes(self, node: Group) -> dict[KeyPath, dict[str, Any]]:
        """Return the attributes that are not ours, by key."""
        with node._file.reading(node._path):
            found = {node._path: node._file.user_attributes(node._node)}
            for item in self._items(node):
                if isinstance(item, Group):
                    found.update(self.attributes(item))
                elif item.node is not None:
                    found[item.path] = node._file.user_attributes(item.node)
        return {path: attributes for path, attributes in found.items() if attributes}

    def _items(self, node: Group) -> list[Leaf | Group]:
        items: list[Leaf | Group] = list(node._items().values())
        if node._stamp in self._seen:
            self._revisits += len(items)
            if self._revisits > _MOST_REVISITS:
                cause = f"its links repeat more than {_MOST_REVISITS} entries"
                raise LimitError(node._file.name, cause)
        self._seen.add(node._stamp)
        return items

    def _settle(
        self, node: Group, parent: Group | None, most: int | None, keep_stored: bool
    ) -> bool:
        """Return whether anything in the group had a say in its batch size."""
        shapes, columns, silent = [], [], []
        for item in self._items(node):
            if isinstance(item, Group):
                if self._settle(item, node, most, keep_stored):
                    shapes.append(item._batch_size)
                else:
                    silent.append(item)
            elif item.is_foreign_column:
                columns += [item.shape()] if node._file.columns else []
            elif (role := item.role(Size()))[0] in (Tensor, NonTensorStack):
                shapes.append(role[1])
        stored = None if node._facts is None else node._facts.batch_size
        if keep_stored and stored is not None and _common([stored, *shapes]) == stored:
            size = stored
        else:
            size = _common(shapes or columns or [stored or Size()])
            # A column of strings beside the tensors has their rows, if it is as long as they are.
            size = _common([size, *[shape for shape in columns if shape[:1] == size[:1]]])[:most]
        node._assume(size, parent)
        for child in silent:
            _spread(child, size, node)
        return bool(shapes or columns) or (keep_stored and stored is not None)


def _spread(node: Group, least: Size, parent: Group | None) -> None:
    """Give ``node`` and the open groups below it a batch size that starts with ``least``."""
    node._take_batch_size(least, parent)
    for _, item in node._open.values():
        if isinstance(item, Group):
            _spread(item, node._batch_size, node)


def _common(shapes: list[Size]) -> Size:
    count = 0
    while all(len(shape) > count and shape[count] == shapes[0][count] for shape in shapes):
        count += 1
    return shapes[0][:count]
