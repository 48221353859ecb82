"""The constructors that the classes of stacks have, with their own arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict_core._arguments import DeviceLike, SizeLike
from tensordict_core._base import TensorDictBase
from tensordict_core._registry import containers


class StackBuilders(TensorDictBase):
    """Builds a lazy stack from its members."""

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any] | Sequence[Mapping[Any, Any]],
        *,
        auto_batch_size: bool | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
        stack_dim: int = 0,
        stack_dim_name: str | None = None,
    ) -> Any:
        """Stack lazily what :meth:`TensorDict.from_dict` makes of each dictionary.

        Args:
            input_dict: A list of dictionaries, or one that holds them under ``"0"``, ``"1"`` and so
                on. Any other dictionary gives a dense tensordict.
            auto_batch_size: For each member, as in :meth:`TensorDict.from_dict`.
            batch_size: Likewise.
            device: Likewise.
            batch_dims: Likewise.
            names: The names of all the batch dimensions.
            stack_dim: The place of the new dimension.
            stack_dim_name: Its name, in place of ``names``.
        """
        if names is not None and stack_dim_name is not None:
            raise TypeError("Pass either names or stack_dim_name, not both.")
        options: dict[str, Any] = {"batch_size": batch_size, "device": device}
        each = {**options, "auto_batch_size": auto_batch_size, "batch_dims": batch_dims}
        rows: Any = input_dict
        if isinstance(input_dict, Mapping):
            rows = [input_dict.get(str(at)) for at in range(len(input_dict.keys()))]
            if not rows or not all(isinstance(row, Mapping) for row in rows):
                return containers.dense.from_dict(input_dict, names=names, **each)
        members = [containers.dense.from_dict(row, **each) for row in rows]
        kind: Any = containers.lazy if cls._is_objects else cls
        place = {"stack_dim": stack_dim, "stack_dim_name": stack_dim_name, "names": names}
        return kind(*members, **place, **({} if members else options))

    @classmethod
    def maybe_dense_stack(
        cls, items: Sequence[Any], dim: int = 0, out: Any = None, strict: bool = False
    ) -> Any:
        """Act as :meth:`TensorDictBase.maybe_dense_stack`."""
        return super().maybe_dense_stack(items, dim, out=out, strict=strict)
