"""The members that only TorchRL calls on a tensordict. Nothing in this project calls them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from tensordict_core._arguments import NO_DEFAULT, DeviceLike, SizeLike, as_device, as_size
from tensordict_core._errors import locked_error
from tensordict_core._index import parse_index
from tensordict_core._node.kernels import Node
from tensordict_core._node.reading import exclusive_keys
from tensordict_core._node.walks import levels
from tensordict_core._ops.apply import Apply
from tensordict_core._registry import containers


class Aliases(Apply):
    """Other names for what the public methods do, some of them without the checks."""

    @classmethod
    def _new_unsafe(
        cls,
        source: Mapping[Any, Any] | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
    ) -> Any:
        """Build a tensordict whose tensors and nested tensordicts are taken on trust."""
        built = containers.dense._of({}, as_size(batch_size), as_device(device), None)
        for key, value in {} if source is None else source.items():
            if type(key) is not str:
                built.set(key, value)
            elif isinstance(value, (Tensor, Node)):
                built._put(key, value)
            elif isinstance(value, dict):
                built._put(key, Aliases._new_unsafe(value, batch_size, device))
            else:
                built.set(key, value)
        return cls._adopt(built)

    def _get_str(self, key: str, default: Any) -> Any:
        value = self._get(key)
        if value is not None:
            return value
        if default is NO_DEFAULT:
            raise self._missing((key,))
        return default

    def _set_str(
        self, key: str, value: Any, *, inplace: bool, validated: bool, non_blocking: bool = False
    ) -> Self:
        if inplace or not validated or not isinstance(value, (Tensor, Node)):
            self._set_path((key,), value, inplace, non_blocking)
        elif self._locked:
            raise locked_error()
        else:
            self._put(key, value)
        return self

    def _apply_nest(
        self, fn: Callable[..., Any], *others: Any, named: bool = False, **options: Any
    ) -> Any:
        return (self.named_apply if named else self.apply)(fn, *others, **options)

    def _fast_apply(
        self,
        fn: Callable[..., Any],
        *others: Any,
        filter_empty: bool | None = False,
        **options: Any,
    ) -> Any:
        return self.apply(fn, *others, filter_empty=filter_empty, **options)

    def clear_refs_for_compile_(self) -> Self:
        """Return this container, which holds nothing that ``torch.compile`` cannot trace.

        TorchRL's losses call this while they are compiled. Other code has no need to.
        """
        return self

    def _has_names(self) -> bool:
        return self._names is not None

    @property
    def _has_exclusive_keys(self) -> bool:
        """Whether a lazy stack has a key, at any depth, that some of its members lack."""
        return any(map(exclusive_keys, levels(self, lambda level: level._skeleton())))

    def _get_sub_tensordict(self, index: Any) -> Any:
        return containers.view(self, parse_index(index, self._batch_size))

    def _stack_onto_(self, members: Sequence[Any], dim: int) -> Self:
        self[...] = containers.lazy(*members, stack_dim=dim)
        return self
