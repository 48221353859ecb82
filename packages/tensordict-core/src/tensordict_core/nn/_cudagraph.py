"""Records a call as a CUDA graph, so that later calls cost one launch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from tensordict_core import TensorCollection
from tensordict_core._arguments import DeviceLike, as_device
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._keys import Keys, key_list
from tensordict_core.nn._modes import InteractionType
from tensordict_core.nn._probabilistic import ProbabilisticTensorDictModule
from tensordict_core.nn._recording import Recording, TensorDictRecording, check_detached
from tensordict_keys import NestedKey


class CudaGraphModule:
    """Records the kernels that one call of ``module`` launches, and from then on replays them.

    A replay runs no Python code of ``module``. So the function must take the same path, on the
    same shapes, in every call, and must not wait for a value from the GPU. Results are detached
    copies: a training step does its ``backward`` and its optimiser step inside the function. The
    graph works on its own copies of the inputs, so writes in place do not reach the caller's.

    Without CUDA the constructor warns, and each call is a plain call.

    Args:
        module: A function of tensors, or a function or module that takes a tensordict.
        warmup: The number of the call that is recorded. Earlier calls run as they are, which
            gives libraries and ``torch.compile`` the time to set up.
        in_keys: The entries that it reads, which marks it as taking a tensordict. An empty list
            means any entry. The ``in_keys`` of ``module`` take precedence.
        out_keys: The entries that it writes. The ``out_keys`` of ``module`` take precedence.
        device: The GPU to use. By default the current one.

    Raises:
        ValueError: If ``warmup`` is not a positive integer. In a call, if an input has another
            shape or dtype than the recorded one, or an argument that is no tensor has changed.
        KeyError: In a call, if a recorded input is missing.
        RuntimeError: In a call, if an input requires a gradient.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        warmup: int = 2,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        if not isinstance(warmup, int) or warmup < 1:
            raise ValueError(f"warmup must be an integer greater than 0, got {warmup!r}.")
        self.module = module
        self.warmup = warmup
        self.in_keys = _declared_keys(module, "in_keys", in_keys)
        self.out_keys = _declared_keys(module, "out_keys", out_keys)
        if self.in_keys is not None and self.out_keys is None:
            self.out_keys = []
        self.device = self._graph_device(device)
        self._calls = 0
        self._recording: Callable[..., Any] | None = None
        submodules = module.modules() if isinstance(module, nn.Module) else []
        self._samplers = [m for m in submodules if isinstance(m, ProbabilisticTensorDictModule)]
        self._recorded_types: list[InteractionType] | None = None

    def _graph_device(self, device: DeviceLike | None) -> torch.device | None:
        if torch.cuda.is_available():
            found = as_device("cuda" if device is None else device)
            if found is not None and found.type == "cuda":
                return found
        warnings.warn(
            "CudaGraphModule has no CUDA device to record on, so it calls the module directly.",
            stacklevel=3,
        )
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return what ``module`` returns for these arguments."""
        if self.in_keys is None or (args and isinstance(args[0], TensorCollection)):
            return self._call(*args, **kwargs)
        return self._call_on_entries(*args, **kwargs)

    @dispatch(auto_batch_size=False)
    def _call_on_entries(self, tensordict: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(tensordict, *args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if self.device is None:
            return self.module(*args, **kwargs)
        check_detached(args, kwargs, self.in_keys)
        if self._recording is None:
            if self._calls + 1 < self.warmup:
                result = self._warm_up(lambda: self.module(*args, **kwargs))
                self._calls += 1
                return result
            self._recording = self._recorded(args, kwargs, self.device)
        self._check_interaction_types()
        return self._recording(*args, **kwargs)

    def _recorded(self, args: Any, kwargs: Any, device: torch.device) -> Callable[..., Any]:
        self._recorded_types = self._interaction_types()
        if self.in_keys is None:
            return Recording(self.module, args, kwargs, device, self._capture)
        keys = (self.in_keys, self.out_keys or [])
        return TensorDictRecording(self.module, args, kwargs, device, self._capture, keys)

    def _warm_up(self, call: Callable[[], Any]) -> Any:
        # Capture needs the lazy set-up of autograd and cuBLAS done off the default stream.
        current, side = torch.cuda.current_stream(self.device), self._side_stream
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                return call()
        finally:
            current.wait_stream(side)

    def _capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=self._side_stream):
            result = call()
        return result, graph.replay

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def _interaction_types(self) -> list[InteractionType]:
        return [sampler._interaction_type() for sampler in self._samplers]

    def _check_interaction_types(self) -> None:
        if self._recorded_types and self._recorded_types != self._interaction_types():
            warnings.warn(
                f"The graph keeps the interaction type that it was recorded under "
                f"({self._recorded_types[-1]}). Use one CudaGraphModule for each type.",
                stacklevel=4,
            )
            self._recorded_types = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state of ``module``, which is empty for a plain function."""
        return dict(self.module.state_dict()) if hasattr(self.module, "state_dict") else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy ``state_dict`` into ``module`` in place, so that the graph sees it.

        Raises:
            ValueError: If ``module`` is a plain function and the state is not empty.
        """
        if hasattr(self.module, "load_state_dict"):
            self.module.load_state_dict(state_dict)
        elif state_dict:
            raise ValueError(f"{self.module!r} has no load_state_dict for {list(state_dict)}.")

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(module={self.module!r}, warmup={self.warmup}, "
            f"in_keys={self.in_keys}, out_keys={self.out_keys})"
        )


def _declared_keys(module: Any, name: str, given: Keys | None) -> list[NestedKey] | None:
    keys = None if given is None else key_list(given, name)
    if getattr(module, name, None) is None:
        return keys
    own = key_list(list(getattr(module, name)), name)
    if keys and keys != own:
        warnings.warn(f"The module's own {name}, {own}, are used, not {keys}.", stacklevel=3)
    return own
