"""Containers of tensors whose fields are declared as annotations."""

from tensordict_typed._attrs import TensorAttrs
from tensordict_typed._decorator import from_dataclass, tensorclass
from tensordict_typed._tensorclass import TensorClass
from tensordict_typed._typed import TypedTensorDict
from tensordict_typed._validation import ValidationError

__all__ = [
    "TensorAttrs",
    "TensorClass",
    "TypedTensorDict",
    "ValidationError",
    "from_dataclass",
    "tensorclass",
]
