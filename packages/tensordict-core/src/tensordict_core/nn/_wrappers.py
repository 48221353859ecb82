"""Modules around code that already takes a whole tensordict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict_core.nn._base import TensorDictModuleBase
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._keys import Keys, key_list
from tensordict_keys import NestedKey


class WrapModule(TensorDictModuleBase):
    """Makes a module of a function from tensordict to tensordict.

    Args:
        func: The function.
        inplace: Merge its result into the input and return that, not the result itself.
        in_keys: What it reads. This and ``out_keys`` only inform a sequence; nothing checks them.
        out_keys: What it writes.

    Raises:
        ValueError: If ``func`` is not callable, or the keys are invalid.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import WrapModule
        >>> WrapModule(lambda td: td.flatten())(TensorDict(batch_size=[2, 3])).batch_size
        torch.Size([6])
    """

    def __init__(
        self,
        func: Callable[[Any], Any],
        *,
        inplace: bool = False,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__()
        if not callable(func):
            raise ValueError(f"{func!r} is not callable, so it cannot be a module.")
        self.func = func
        self.inplace = inplace
        self.in_keys = key_list(in_keys or [], "in_keys")
        self.out_keys = key_list(out_keys or [], "out_keys")

    def forward(self, data: Any) -> Any:
        """Return what the function makes of ``data``."""
        result = self.func(data)
        return data.update(result) if self.inplace and result is not data else result


class TensorDictModuleWrapper(TensorDictModuleBase):
    """Stands in for another module. A subclass overrides what is to differ.

    Args:
        td_module: Gives the wrapper its keys, its ``forward`` and any attribute that it lacks.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule, TensorDictModuleWrapper
        >>> class Halved(TensorDictModuleWrapper):
        ...     def forward(self, td):
        ...         return self.td_module(td).set("y", td["y"] / 2)
        >>> halved = Halved(TensorDictModule(abs, "x", "y"))
        >>> halved.out_keys, halved(TensorDict(x=-3.0))["y"]
        (['y'], tensor(1.5000))
    """

    def __init__(self, td_module: TensorDictModuleBase) -> None:
        super().__init__()
        self.td_module = td_module

    @TensorDictModuleBase.in_keys.getter  # type: ignore[attr-defined, untyped-decorator]
    def in_keys(self) -> list[NestedKey]:
        """The input keys of ``td_module``, until others are assigned."""
        own: list[NestedKey] | None = self.__dict__.get("_in_keys")
        return self.td_module.in_keys if own is None else own

    @TensorDictModuleBase.out_keys.getter  # type: ignore[attr-defined, untyped-decorator]
    def out_keys(self) -> list[NestedKey]:
        """The output keys of ``td_module``, until others are assigned or selected."""
        own: list[NestedKey] | None = self.__dict__.get("_out_keys")
        return self.td_module.out_keys if own is None else own

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call ``td_module``."""
        call = self.td_module if self._all_out_keys is None else self._call_for_selection
        return call(*args, **kwargs)

    @dispatch(auto_batch_size=False)
    def _call_for_selection(self, tensordict: Any, *args: Any, **kwargs: Any) -> Any:
        # Given tensors, ``td_module`` would return all of its own outputs.
        return self.td_module(tensordict, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "td_module" or name.startswith("__"):
                raise
        return getattr(self.td_module, name)
