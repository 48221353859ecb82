"""The private names under which TorchRL imports parts of this package. Nothing here uses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor

from tensordict_core import (
    IndexView,
    LazyStackedTensorDict,
    TensorCollection,
    TensorDict,
    is_non_tensor,
    is_tensor_collection,
)
from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._index import parse_index
from tensordict_core._interop.pytree import exclude_from_pytree
from tensordict_core._jagged import leaf_shape
from tensordict_core._move import batch_dim
from tensordict_core._pickle.pypi_release import (
    make_consolidated,
    make_container,
    make_typed_metadata,
)
from tensordict_core._stored_names import Unused
from tensordict_keys import unravel_key_to_tuple

__all__ = [
    "NO_DEFAULT",
    "PYTREE_REGISTERED_TDS",
    "_ACCEPTED_CLASSES",
    "_NESTED_TENSORS_AS_LISTS",
    "_H5Backend",
    "_LockedSchema",
    "_OutKeysSelect",
    "_StringOnlyDict",
    "_SubTensorDict",
    "_VmappedMethod",
    "_ZarrBackend",
    "_exclude_td_from_pytree",
    "_getitem_batch_size",
    "_is_non_tensor",
    "_make_td",
    "_maybe_correct_neg_dim",
    "_rebuild_tensordict_files_consolidated",
    "_reconstruct_typed_metadata",
    "_shape",
    "_unravel_key_to_tuple",
]

PYTREE_REGISTERED_TDS = (TensorDict, LazyStackedTensorDict)
_ACCEPTED_CLASSES = (Tensor, TensorCollection)
_exclude_td_from_pytree = exclude_from_pytree
# The pickles of the PyPI release name these.
_H5Backend = _LockedSchema = _OutKeysSelect = _VmappedMethod = _ZarrBackend = Unused
_StringOnlyDict = dict
_SubTensorDict = IndexView
_make_td = make_container
_rebuild_tensordict_files_consolidated = make_consolidated
_reconstruct_typed_metadata = make_typed_metadata

_is_non_tensor = is_non_tensor
_unravel_key_to_tuple = unravel_key_to_tuple


class _TensorsOfMembers:
    """An ``is_leaf`` for tensors alone, under which ``values`` does not stack a lazy stack."""

    opens_stacks = True

    def __call__(self, cls: type) -> bool:
        return not is_tensor_collection(cls)


_NESTED_TENSORS_AS_LISTS = _TensorsOfMembers()


def _getitem_batch_size(batch_size: Sequence[int], index: Any) -> Size:
    return parse_index(index, Size(batch_size)).size


def _maybe_correct_neg_dim(dim: int, shape: Sequence[int]) -> int:
    return batch_dim(dim, len(shape))


def _shape(value: Any) -> Size:
    return leaf_shape(value) if isinstance(value, Tensor) else Size(value.shape)
