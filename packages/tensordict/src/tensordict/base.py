"""The base class of the containers."""

from tensordict_core import TensorDictBase, default_is_leaf, is_leaf_nontensor, is_tensor_collection
from tensordict_core.compat import _ACCEPTED_CLASSES, _NESTED_TENSORS_AS_LISTS, NO_DEFAULT

__all__ = [
    "NO_DEFAULT",
    "_ACCEPTED_CLASSES",
    "_NESTED_TENSORS_AS_LISTS",
    "TensorDictBase",
    "default_is_leaf",
    "is_leaf_nontensor",
    "is_tensor_collection",
]
