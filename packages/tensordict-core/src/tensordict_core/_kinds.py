"""Tells the kinds of entry apart."""

from __future__ import annotations

from torch import Tensor

from tensordict_core._node.kernels import Node
from tensordict_core._node.protocol import Stub


def is_tensor_collection(datatype: object) -> bool:
    """Tell whether an object or a class is a tensordict, a tensorclass or a non-tensor entry.

    Args:
        datatype: The object or class to test.
    """
    return isinstance(datatype, Node) or (isinstance(datatype, type) and issubclass(datatype, Node))


def is_tensorclass(obj: object) -> bool:
    """Tell whether an object or a class is a tensorclass.

    Args:
        obj: The object or class to test.
    """
    cls = obj if isinstance(obj, type) else type(obj)
    return issubclass(cls, Node) and cls._is_tensorclass


def is_non_tensor(data: object) -> bool:
    """Tell whether an object or a class is an entry that holds Python objects.

    Args:
        data: The object or class to test.
    """
    cls = data if isinstance(data, type) else type(data)
    return issubclass(cls, Node) and cls._is_objects


def default_is_leaf(cls: type) -> bool:
    """Tell whether entries of this class are leaves: tensors and non-tensor entries are."""
    return not issubclass(cls, Node) or cls._is_objects


def is_leaf_nontensor(cls: type) -> bool:
    """Tell whether ``update`` writes entries of this class whole: all but nested containers."""
    return default_is_leaf(cls)


def is_tensor_class(cls: type) -> bool:
    """Tell whether entries of this class are tensors."""
    return issubclass(cls, Tensor)


def class_of(entry: object) -> type:
    """Return the class of an entry, or of the leaf that a stub stands for."""
    return entry.kind if type(entry) is Stub else type(entry)
