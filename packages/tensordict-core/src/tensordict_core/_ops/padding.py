"""Padding, of the batch dimensions and of nested tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, cast

from tensordict_core._node.sharing import sharing_all_or_nothing
from tensordict_core._ops.batch import Batch
from tensordict_core._pad.batch import check_can_grow, pad_in_place, padded, read_widths, rehearse
from tensordict_core._pad.ragged import valid_rows, without_nested
from tensordict_keys import NestedKey


class Padding(Batch):
    """Makes a batch larger, or a ragged one rectangular."""

    def pad(
        self, pad_size: Sequence[int], value: float = 0.0, inplace: bool = False, safe: bool = True
    ) -> Self:
        """Add rows at the ends of the batch dimensions.

        A new row holds ``None`` in a non-tensor entry, and is empty in a nested tensor.

        Args:
            pad_size: How many rows come before and after, for the first dimension, then for the
                second and so on. A negative number removes rows.
            value: What the new rows of a tensor hold.
            inplace: Change and return this container. Its leaves are replaced one at a time, so
                the memory of only one is needed twice.
            safe: With ``inplace``, first make sure that every leaf can be padded.

        Raises:
            RuntimeError: If ``pad_size`` is odd or too long, or with ``inplace`` if the container
                is locked or does not own its rows.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict({"x": torch.tensor([1, 2])}, batch_size=[2]).pad([1, 2], value=-1)["x"]
            tensor([-1,  1,  2, -1, -1])
        """
        widths = read_widths(pad_size, self._batch_size)
        if not inplace:
            return cast(Self, padded(self, widths, value))
        check_can_grow(self)
        if safe:
            rehearse(self, widths, value)
        pad_in_place(self, widths, value, set())
        return self

    def to_padded_tensor(self, padding: float = 0.0, mask_key: NestedKey | None = None) -> Self:
        """Return a dense tree, with nested tensors and the leaves of lazy stacks padded.

        The other leaves are shared, unless there are non-tensor entries: rows stay whole. A ragged
        batch dimension, of size -1, becomes its longest.

        Args:
            padding: What fills the short rows.
            mask_key: Where to store which positions of a ragged batch hold data.

        Raises:
            RuntimeError: If ``mask_key`` is given and no batch dimension is ragged.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> rows = [torch.tensor([1, 2]), torch.tensor([3])]
            >>> ids = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
            >>> TensorDict({"ids": ids}, batch_size=[2]).to_padded_tensor()["ids"].tolist()
            [[1, 2], [3, 0]]
        """
        dense: Any = without_nested(self, padding)
        if not self._remote and dense.non_tensor_items(True):
            dense = sharing_all_or_nothing(self, dense)
        if mask_key is None:
            return cast(Self, dense)
        # The members of a lazy stack may just happen to be equally long.
        if -1 not in self._batch_size and (self._stack_dim is None or self.ndim < 2):
            raise RuntimeError(
                "mask_key should only be provided if a batch dimension is ragged, but the batch "
                f"size is {list(self._batch_size)}. collate(pad_keys=, mask_key=) masks features."
            )
        return cast(Self, dense.set(mask_key, valid_rows(self)))
