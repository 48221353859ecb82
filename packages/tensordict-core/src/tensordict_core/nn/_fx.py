"""Traces modules over tensordicts into one graph of ``torch.fx``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from tensordict_core.nn._keys import DISCARD, shortest_keys
from tensordict_core.nn._module import TensorDictModule
from tensordict_core.nn._sequence import TensorDictSequential
from tensordict_keys import NestedKey


class TDGraphModule(nn.Module):
    """What :func:`symbolic_trace` returns. It has the ``graph`` and ``code`` of ``graph_module``.

    Args:
        graph_module: Takes a tensordict, and returns one value for each output key.
        out_keys: Where those values go.
    """

    def __init__(self, graph_module: fx.GraphModule, out_keys: Sequence[NestedKey]) -> None:
        super().__init__()
        self.graph_module, self.out_keys = graph_module, shortest_keys(out_keys)

    def forward(self, tensordict: Any, tensordict_out: Any = None) -> Any:
        """Run the graph on ``tensordict``, and write into ``tensordict_out`` or else the input."""
        result = tensordict if tensordict_out is None else tensordict_out
        for key, value in zip(self.out_keys, self.graph_module(tensordict), strict=True):
            result.set(key, value)
        return result

    def __getattr__(self, name: str) -> Any:
        if name in ("graph", "code"):
            return getattr(self.graph_module, name)
        return super().__getattr__(name)


def symbolic_trace(td_module: TensorDictModule) -> TDGraphModule:
    """Trace a module or a sequence into one graph, which shares its weights.

    Values pass from one step to the next directly, and only the outputs are stored.

    Args:
        td_module: Every callable in it must suit ``torch.fx.symbolic_trace``.

    Raises:
        TypeError: If a step is no :class:`TensorDictModule` or :class:`TensorDictSequential`.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from tensordict.prototype.fx import symbolic_trace
        >>> traced = symbolic_trace(TensorDictModule(torch.nn.ReLU(), "x", "y"))
        >>> traced(TensorDict(x=torch.tensor([-1.0, 2.0])))["y"]
        tensor([0., 2.])
    """
    root = _Root(td_module)
    return TDGraphModule(fx.symbolic_trace(root), root.out_keys)


class _Root(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = _checked(module)
        self.out_keys = [key for key in module.out_keys if key != DISCARD]

    def forward(self, tensordict: Any) -> tuple[Any, ...]:
        values = {key: tensordict.get(key) for key in self.module.in_keys}
        _run(self.module, values)
        return tuple([values[key] for key in self.out_keys])


def _checked(module: Any) -> Any:
    if not isinstance(module, TensorDictModule):
        raise TypeError(f"Unsupported type {type(module)}: only a TensorDictModule can be traced.")
    return module


def _run(module: Any, values: dict[NestedKey, Any]) -> None:
    written = dict(values)
    if isinstance(module, TensorDictSequential):
        for step in module:
            _run(_checked(step), written)
    else:
        result, keys = module._call_on(values, {}), module.out_keys_source
        several = isinstance(result, fx.Proxy) and len(keys) > 1
        results = [result[at] for at in range(len(keys))] if several else module._as_results(result)
        written.update(zip(keys, results, strict=True))
    values.update({key: written[key] for key in module.out_keys})
