"""Connects a function of tensors to the entries of a tensordict."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tensordict_core import TensorCollection, TensorDict
from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._convert.build import fields_of
from tensordict_core._node.kernels import is_branch
from tensordict_core._torch_private import module_tables
from tensordict_core.nn._base import TensorDictModuleBase
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._failures import describe, explain, require
from tensordict_core.nn._keys import DISCARD, Keys, as_argument, key_list
from tensordict_core.nn._skipping import is_skipped, skipping
from tensordict_keys import NestedKey

InPlace: TypeAlias = bool | Literal["empty"] | None

_PLAIN_OPTIONS = {
    "inplace": True,
    "method": None,
    "method_kwargs": None,
    "strict": False,
    "_get_kwargs": None,
    "_parameter_names": None,
    "_all_out_keys": None,
}


class TensorDictModule(TensorDictModuleBase):
    """Calls ``module`` on some entries of a tensordict, and stores what it returns.

    It can be called on tensors as well (see :class:`dispatch`). Public attributes of ``module``
    can be read through it.

    Args:
        module: Any callable. It returns one value per output key, as a tuple if there are
            several, or a dict or tensordict that has all the output keys. A value that is itself
            a tuple or a dataclass of tensors becomes a nested level.
        in_keys: The entries to pass by position, or a dict from parameter name to key. A
            non-tensor entry arrives as its Python value.
        out_keys: Where the results go. A result whose key is ``"_"`` is dropped.
        out_to_in_map: ``False`` reads a dict ``in_keys`` as from key to parameter name.
        inplace: ``True`` writes into the input, ``False`` into a new tensordict with no batch
            size, and ``"empty"`` into ``input.empty()``.
        method: The name of a method of ``module`` to call in its place.
        method_kwargs: Constant keyword arguments of each call.
        strict: Refuse a missing input at once. By default it is passed as ``None``.
        get_kwargs: Options of the ``get`` that reads each input, such as ``as_padded_tensor``.

    Raises:
        ValueError: If the keys or ``inplace`` are invalid, or there is nothing to call.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> head = TensorDictModule(torch.nn.Linear(4, 2), [("state", "x")], ["logits"])
        >>> head(TensorDict({("state", "x"): torch.zeros(8, 4)}, [8]))["logits"].shape
        torch.Size([8, 2])
        >>> head(state_x=torch.zeros(4)).shape
        torch.Size([2])
    """

    module: Any
    # Whether one of ``_PLAIN_OPTIONS`` has another value. Each assignment updates it.
    _has_options = False

    def __init__(
        self,
        module: Any,
        in_keys: Keys | Mapping[Any, Any],
        out_keys: Keys,
        *,
        out_to_in_map: bool | None = None,
        inplace: InPlace = True,
        method: str | None = None,
        method_kwargs: Mapping[str, Any] | None = None,
        strict: bool = False,
        get_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not callable(module if method is None else getattr(module, method, None)):
            target = repr(module) if method is None else f"The method {method!r} of {module!r}"
            raise ValueError(f"{target} is not callable. Pass a callable, or name its method.")
        if inplace not in (True, False, None, "empty"):
            raise ValueError(f"inplace must be True, False, 'empty' or None, got {inplace!r}.")
        self._parameter_names, keys = _named_inputs(in_keys, out_to_in_map)
        self.in_keys = key_list(keys, "in_keys")
        self.out_keys = key_list(out_keys, "out_keys")
        if DISCARD in self.in_keys:
            warnings.warn('The key "_" discards an output, so nothing writes it.', stacklevel=2)
        self.module = module
        self.inplace = inplace
        self.method = method
        self.method_kwargs = method_kwargs
        self.strict = strict
        self._get_kwargs = get_kwargs

    def forward(
        self, tensordict: Any = NO_DEFAULT, *args: Any, tensordict_out: Any = None, **kwargs: Any
    ) -> Any:
        """Run the module, and return the tensordict that got its results.

        Args:
            tensordict: Holds the inputs. In a call on tensors, the first of them.
            *args: In a call on tensors, the others.
            tensordict_out: Gets the results, whatever ``inplace`` says.
            **kwargs: Inputs by name. The others are handed to ``module``.

        Raises:
            KeyError: If ``module`` cannot do without an input that is missing.
            RuntimeError: If it returns more or fewer values than there are output keys.
            ValueError: If there are more positional arguments than inputs.
        """
        unusual = args or kwargs or tensordict_out is not None or self._has_options
        may_skip = skipping.shared or skipping.thread.held  # Cheaper than ``get``, and as safe.
        if unusual or may_skip or not isinstance(tensordict, TensorCollection):
            given = args if tensordict is NO_DEFAULT else (tensordict, *args)
            return self._forward_any(*given, tensordict_out=tensordict_out, **kwargs)
        # The usual call, which ``_forward_any`` would serve too, only slower.
        try:
            values = []
            for key in self.in_keys:
                value = tensordict.get(key)
                values.append(value if type(value) is Tensor else as_argument(value))
            # As an attribute, a submodule is found only after a failed look-up, ten times slower.
            callee = module_tables(self)[2].get("module")
            result = (self.module if callee is None else callee)(*values)
            keys = self.out_keys
            if type(result) is Tensor and len(keys) == 1 and keys[0] != DISCARD:
                return tensordict.set(keys[0], result)
            return self._write_to_tensordict(tensordict, self._as_results(result))
        except Exception as error:
            explain(error, self, self.module, tensordict)
            raise

    @dispatch(auto_batch_size=False)
    def _forward_any(
        self, tensordict: TensorCollection, *args: Any, tensordict_out: Any = None, **kwargs: Any
    ) -> Any:
        if is_skipped(self, tensordict):
            return tensordict
        if args:
            raise ValueError(
                f"{describe(self, self.module)} got {len(args)} positional argument(s) too many. "
                "Pass tensordict_out and the arguments of the module by name."
            )
        if self.strict:
            require(self, self.module, tensordict, self.in_keys)
        try:
            results = self._as_results(self._call_on(tensordict, kwargs))
            return self._write_to_tensordict(tensordict, results, tensordict_out)
        except Exception as error:
            explain(error, self, self.module, tensordict)
            raise

    def _call_on(self, tensordict: TensorCollection, kwargs: dict[str, Any]) -> Any:
        options = self._get_kwargs or {}
        values = [as_argument(tensordict.get(key, None, **options)) for key in self.in_keys]
        callee = self.module if self.method is None else getattr(self.module, self.method)
        kwargs = {**kwargs, **(self.method_kwargs or {})}
        if self._parameter_names is not None:
            return callee(**dict(zip(self._parameter_names, values, strict=True)), **kwargs)
        return callee(*values, **kwargs)

    def _as_results(self, result: Any) -> Sequence[Any]:
        if isinstance(result, tuple):
            return result
        if isinstance(result, dict) or is_branch(result):
            keys = self.out_keys_source
            present = result if isinstance(result, dict) else result._unwrapped().keys(True)
            # A tensorclass is one value, also where a field has the name of the only key.
            is_one = len(keys) == 1 and not isinstance(result, dict) and result._is_tensorclass
            if not is_one and all(key in present for key in keys):
                return [result.get(key) for key in keys]
        return () if result is None else (result,)

    def _write_to_tensordict(
        self, tensordict: TensorCollection, tensors: Sequence[Any], tensordict_out: Any = None
    ) -> Any:
        keys = self.out_keys_source
        if len(tensors) != len(keys):
            returned = f"{len(tensors)} value(s)" if tensors else "None"
            more = "tensors than out_keys" if len(tensors) > len(keys) else "out_keys than tensors"
            raise RuntimeError(f"There are more {more}: got {returned} for the out_keys {keys}.")
        if tensordict_out is None:
            tensordict_out = tensordict if self.inplace is True else self._destination(tensordict)
        for position, key in enumerate(keys):
            if key != DISCARD:
                value = tensors[position]
                tensordict_out.set(key, value if type(value) is Tensor else _as_output(value))
        return tensordict_out

    def _destination(self, tensordict: TensorCollection) -> Any:
        if self.inplace == "empty":
            return tensordict.empty()
        return TensorDict() if self.inplace is False else tensordict

    @property
    def device(self) -> torch.device:
        """The device of the first parameter, or the CPU if there is none."""
        return next((weight.device for weight in self.parameters()), torch.device("cpu"))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _PLAIN_OPTIONS and (self._has_options or value is not _PLAIN_OPTIONS[name]):
            state = vars(self)
            state["_has_options"] = any(
                state.get(option, plain) is not plain for option, plain in _PLAIN_OPTIONS.items()
            )

    def _described(self) -> dict[str, Any]:
        return {"module": self.module, **super()._described()}

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_") or not hasattr(self.module, name):
                raise
        return getattr(self.module, name)


def _as_output(value: Any) -> Any:
    """Make a level of a tuple or dataclass of tensors. Stacked or kept whole, it loses its rows."""
    if type(value) is dict:
        return {key: _as_output(part) for key, part in value.items()}
    if isinstance(value, Mapping) or (parts := fields_of(value)) is None:
        return value
    entries = {name: _as_output(part) for name, part in parts.items()}
    has_rows = any(isinstance(part, Tensor) or is_branch(part) for part in entries.values())
    return TensorDict(entries) if has_rows else value


def _named_inputs(in_keys: Any, out_to_in_map: bool | None) -> tuple[list[str] | None, Any]:
    """Return the parameter names, if the inputs are passed by name, and their keys."""
    if not isinstance(in_keys, Mapping):
        if out_to_in_map is not None:
            warnings.warn("out_to_in_map applies only when in_keys is a dict.", stacklevel=3)
        return None, in_keys
    if out_to_in_map is False:
        return list(in_keys.values()), list(in_keys)
    return list(in_keys), list(in_keys.values())


class as_tensordict_module:
    """Decorates a function or method of tensors, so that it acts as a :class:`TensorDictModule`.

    Args:
        in_keys: The entries that it takes, in order.
        out_keys: Where its results go.

    Raises:
        ValueError: If the keys are invalid.

    Examples:
        >>> from tensordict import TensorDict, as_tensordict_module
        >>> @as_tensordict_module(in_keys=["low", "high"], out_keys="span")
        ... def span(low, high):
        ...     return high - low
        >>> span(TensorDict(low=2, high=7))["span"]
        tensor(5)
    """

    def __init__(self, *, in_keys: Keys, out_keys: Keys) -> None:
        self.in_keys: list[NestedKey] = key_list(in_keys, "in_keys")
        self.out_keys: list[NestedKey] = key_list(out_keys, "out_keys")

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that takes a tensordict where ``func`` takes tensors."""
        is_method = list(inspect.signature(func).parameters)[:1] == ["self"]

        # The instance travels with the call, so that one module serves a whole class.
        @functools.wraps(func)
        def run(*values: Any, _owner: tuple[Any, ...], **kwargs: Any) -> Any:
            return func(*_owner, *values, **kwargs)

        module = TensorDictModule(run, self.in_keys, self.out_keys)

        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = 1 if is_method else 0
            return module(*args[start:], _owner=args[:start], **kwargs)

        return call
