"""What ``attrs()`` makes of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from tensordict_core.backend import describe_tensor
from tensordict_typed._tensorclass import TensorClass


class TensorAttrs(TensorClass):
    """The device, dtype and shape of one tensor. Those that were not asked for are ``None``."""

    tgt_device: Any = None
    tgt_dtype: Any = None
    tgt_shape: Any = None

    @classmethod
    def from_tensor(
        cls, tensor: Tensor, *, fields: Sequence[str] = ("device", "dtype", "shape")
    ) -> Self:
        """Describe a tensor.

        Args:
            tensor: The tensor.
            fields: The attributes to record.
        """
        described: Self = cls._adopt(describe_tensor(tensor, fields))
        return described
