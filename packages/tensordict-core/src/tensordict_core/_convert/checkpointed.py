"""Shows the objects of a state dict to ``torch.distributed.checkpoint``.

That package stores the items of a state dict and not its ``_metadata``, where the objects are. To
it, and to no other caller, they are one more item.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from tensordict_core._torch_private import distributed_checkpoint_asks

_OBJECTS = "_non_tensor_entries"


def mapping_error(node: object) -> TypeError:
    """Return the error for a container that the package would take for a plain mapping."""
    return TypeError(
        f"torch.distributed.checkpoint cannot restore a {type(node).__name__} that lies below the "
        "top level of its dictionary. Put it at the top level, or pass its state_dict()."
    )


class StateWithObjects(OrderedDict[str, Any]):
    """A state dict whose records hold objects. Its pickle is an ordinary ``OrderedDict``."""

    _metadata: dict[str, Any]

    def keys(self) -> Any:
        return [*super().keys(), _OBJECTS] if distributed_checkpoint_asks() else super().keys()

    def items(self) -> Any:
        if distributed_checkpoint_asks():
            return [*super().items(), (_OBJECTS, self[_OBJECTS])]
        return super().items()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key == _OBJECTS and distributed_checkpoint_asks())

    def __missing__(self, key: str) -> Any:
        if key != _OBJECTS:
            raise KeyError(key)
        # A tuple is stored whole. Of a mapping, only the keys that the reader has would load.
        return tuple(self._metadata.items())

    def __setitem__(self, key: str, value: Any) -> None:
        if key == _OBJECTS and type(value) is tuple:
            self._metadata.update(value)
        else:
            super().__setitem__(key, value)

    def copy(self) -> Any:
        """Return the items alone, as a copy of any state dict has them."""
        return OrderedDict(super().items())

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), vars(self), None, iter(super().items())
