"""A tensordict that is also a module, so that its leaves are trained, moved and saved."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from tensordict_core._base import TensorDictBase
from tensordict_core._containers.dense import TensorDict
from tensordict_core._containers.tree_module import TreeModule
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._modules.registered import (
    Register,
    as_buffer,
    as_parameter,
)
from tensordict_core._node.kernels import is_branch
from tensordict_core._ops.admission import same_objects
from tensordict_core._pickle.trees import class_named, name_of_class
from tensordict_core._registry import containers, register_class

Method = TypeVar("Method", bound=Callable[..., Any])
ReadHook = Callable[["TensorDictParams", Tensor], Tensor | None]


def _without_grad(method: Method) -> Method:
    """Let a method that overwrites values do so on parameters."""

    @functools.wraps(method)
    def overwrite(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return method(*args, **kwargs)
        with torch.no_grad():
            return method(*args, **kwargs)

    return cast(Method, overwrite)


def _through_guard(method: Method) -> Method:
    """Let a method that changes keys pass the lock that ``lock=True`` put on the source."""

    @functools.wraps(method)
    def change(self: TensorDictParams, *args: Any, **kwargs: Any) -> Any:
        if self._locked or not self._tensordict._locked:
            return method(self, *args, **kwargs)
        self._tensordict._unlock()
        try:
            return method(self, *args, **kwargs)
        finally:
            self._tensordict._lock()

    return cast(Method, change)


def _on_source(name: str) -> Any:
    """Return the source's method: a cast whose result keeps the graph, where ``to`` cuts it."""

    @functools.wraps(getattr(TensorDict, name))
    def method(self: TensorDictParams, **kwargs: Any) -> Any:
        return getattr(self._tensordict, name)(**kwargs)

    return method


class TensorDictParams(TreeModule):
    """A tensordict whose tensors are the parameters and buffers of a module.

    As an attribute of another module it is seen by ``parameters()``, ``state_dict()`` and ``to()``,
    with each leaf under its keys joined by dots. That holds after every write, also after one
    made to a nested container or to the wrapped one. Operations give plain tensordicts, except for
    :meth:`clone`, :meth:`copy`, :meth:`replace`, :meth:`rename` and :meth:`to`.

    Args:
        parameters: The container to wrap, or a dictionary. It is not copied: its tensors are
            replaced by parameters and buffers over the same memory.
        no_convert: Make a buffer of every tensor that is not a parameter yet. By default float16,
            float32 and float64 tensors become parameters, unless they are ``nn.Buffer`` instances.
        lock: Lock the wrapped container, so that its keys change only through this one.
        **kwargs: The entries, instead of ``parameters``.

    Raises:
        TypeError: If both forms of entries are given, or if the container is not in memory.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDictParams
        >>> params = TensorDictParams({"head": {"weight": torch.ones(2)}, "step": torch.tensor(0)})
        >>> [name for name, _ in params.named_parameters()]
        ['head.weight']
        >>> [name for name, _ in params.named_buffers()]
        ['step']
    """

    # The source stays locked while this container is not.
    _guards = False
    _locked_itself = False
    _read_hooks: tuple[ReadHook, ...] = ()

    def __init__(
        self,
        parameters: TensorDictBase | Mapping[Any, Any] | None = None,
        *,
        no_convert: bool = False,
        lock: bool = False,
        **kwargs: Any,
    ) -> None:
        source = _as_source(parameters, kwargs)
        self._hold(Register(source, not no_convert))
        self._register.settle()
        if lock or source._locked:
            self._guards = True
            source._lock()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)
        register_class(cls)

    @classmethod
    def _around(cls, source: Any) -> Any:
        """Wrap ``source`` if that changes none of its leaves."""
        if all(isinstance(leaf, (nn.Parameter, nn.Buffer)) for leaf in source._leaves()):
            return object.__new__(cls)._hold(Register(source, True)) if source._leaves() else source
        return source

    # Locks

    @property
    def _locked(self) -> bool:
        return bool(self._tensordict._locked) and (self._locked_itself or not self._guards)

    @_locked.setter
    def _locked(self, value: bool) -> None:
        self._tensordict._locked = value

    def _lock(self, holder: weakref.ref[Any] | None = None) -> None:
        self._tensordict._lock(holder)
        self._locked_itself = True

    def _unlock(self) -> None:
        self._tensordict._unlock()
        self._guard_again()

    def _release(self, holder: weakref.ref[Any] | None) -> None:
        self._tensordict._release(holder)
        self._guard_again()

    def _guard_again(self) -> None:
        self._locked_itself = self._tensordict._locked
        if self._guards:
            self._tensordict._lock()

    # Writes

    @_through_guard
    def _set_path(self, path: Any, value: Any, inplace: bool, non_blocking: bool) -> None:
        if inplace and torch.is_grad_enabled():
            with torch.no_grad():
                self._tensordict._set_path(path, value, inplace, non_blocking)
        else:
            self._tensordict._set_path(path, value, inplace, non_blocking)
        self._register.settle(path)

    @_through_guard
    def _update(self, source: Any, options: Any, only: Any) -> None:
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not options.inplace):
                self._tensordict._update(source, options, only)
        finally:
            self._register.settle()

    del_ = _through_guard(TensorDictBase.del_)
    rename_key_ = _through_guard(TensorDictBase.rename_key_)
    pop = _through_guard(TensorDictBase.pop)
    # A plan keeps the mode of each step, so these also serve a write to a tree that holds this one.
    _plan = _without_grad(TreeModule._plan)
    _plan_entry = _without_grad(TreeModule._plan_entry)
    _write_rows = _without_grad(TensorDictBase._write_rows)
    set_ = _without_grad(TensorDictBase.set_)
    update_ = _without_grad(TensorDictBase.update_)
    set_at_ = _without_grad(TensorDictBase.set_at_)
    apply_ = _without_grad(TensorDictBase.apply_)
    fill_ = _without_grad(TensorDictBase.fill_)
    zero_ = _without_grad(TensorDictBase.zero_)

    # Reads

    def register_get_post_hook(self, hook: ReadHook) -> None:
        """Call ``hook(params, tensor)`` on each tensor that is read by key or listed.

        Args:
            hook: What it returns is given to the reader in place of the tensor, unless it is
                ``None``. The stored tensor does not change.

        Raises:
            ValueError: If ``hook`` cannot be called.
        """
        if not callable(hook):
            raise ValueError(f"The hook must be callable, not {type(hook).__name__}.")
        self._read_hooks = (*self._read_hooks, hook)

    def _hooked(self, value: Any) -> Any:
        for hook in self._read_hooks:
            replacement = hook(self, value) if isinstance(value, Tensor) else None
            value = value if replacement is None else replacement
        return value

    def get(self, key: Any, default: Any = None, **ragged: Any) -> Any:
        """Act as :meth:`TensorDict.get`, with the hooks of :meth:`register_get_post_hook`."""
        value = self._tensordict.get(key, default, **ragged)
        return value if value is default else self._hooked(value)

    def __getitem__(self, index: Any) -> Any:
        return self._hooked(self._tensordict[index])

    def items(self, *args: Any, **kwargs: Any) -> Any:
        """Act as :meth:`TensorDict.items`, with the hooks of :meth:`register_get_post_hook`."""
        pairs = self._tensordict.items(*args, **kwargs)
        return ((key, self._hooked(value)) for key, value in pairs) if self._read_hooks else pairs

    def values(self, *args: Any, **kwargs: Any) -> Any:
        """Act as :meth:`TensorDict.values`, with the hooks of :meth:`register_get_post_hook`."""
        values = self._tensordict.values(*args, **kwargs)
        return map(self._hooked, values) if self._read_hooks else values

    # Copies

    def clone(self, recurse: bool = True, *, memory_format: Any = None) -> Self:
        """Act as :meth:`TensorDict.clone`. The copy of a parameter is a new parameter."""
        if not recurse:
            return self.copy()
        return self._recast(lambda tree: tree.clone(memory_format=memory_format))

    def copy(self) -> Self:
        """Return another module over the same parameters and buffers."""
        self._register.settle()
        return self._over(self._tensordict._copy())

    def replace(self, *args: Any, **kwargs: Any) -> Self:
        """Act as :meth:`TensorDict.replace`. The result is another module."""
        return self._settled_over(self._tensordict.replace(*args, **kwargs))

    def rename(self, *names: Any, **rename_map: str | None) -> Self:
        """Act as :meth:`TensorDict.rename`. The result is another module."""
        return self._settled_over(self._tensordict.rename(*names, **rename_map))

    def _settled_over(self, tree: Any) -> Self:
        result = self._over(tree)
        result._register.settle()
        return result

    def to(self, *args: Any, inplace: bool = False, **kwargs: Any) -> Self:
        """Act as :meth:`TensorDict.to`. Each converted parameter is a new parameter.

        With ``inplace=True``, as under ``to()`` of a module that owns this one, the parameters keep
        their identity where torch allows it.
        """
        result = self._recast(lambda tree: tree.to(*args, **kwargs))
        if result is self:
            return self._on_exit(None)
        if not inplace:
            return result._writing_back(self, same_objects, cast=True)
        converted = {
            id(old): new for old, new in zip(self._leaves(), result._leaves(), strict=True)
        }
        self._apply(
            lambda t: converted[id(t)].detach() if id(t) in converted else _cast(t, args, kwargs)
        )
        self._tensordict._set_device(result._device)
        self._tensordict._set_batch_size(result._batch_size)
        return self

    bfloat16 = _on_source("bfloat16")
    half = float16 = _on_source("half")
    float = float32 = _on_source("float")
    double = float64 = _on_source("double")

    @property
    def data(self) -> Any:
        """A tensordict of the same tensors, outside of autograd. It can be assigned."""
        return self._tensordict.data

    @data.setter
    def data(self, value: Any) -> None:
        self._tensordict.data = value

    def _recast(self, convert: Callable[[Any], Any]) -> Self:
        """Return a module of converted leaves, in which each has the role and ties that it had."""
        self._register.settle()
        with torch.no_grad():
            tree = convert(self._tensordict)
        if tree is self._tensordict:
            return self
        twins: dict[int, Tensor] = {}
        for old, new in zip(self._leaves(), tree._leaves(), strict=True):
            if id(old) not in twins:
                twins[id(old)] = old if new is old else self._in_role_of(old, new)
        leaves = iter([twins[id(old)] for old in self._leaves()])
        return self._over(tree._map(lambda _: next(leaves), objects=same_objects))

    @staticmethod
    def _in_role_of(old: Tensor, new: Tensor) -> Tensor:
        if isinstance(old, nn.Parameter):
            can_train = new.is_floating_point() or new.is_complex()
            return as_parameter(new, old.requires_grad and can_train)
        return as_buffer(new)

    def _role_giver(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return ``_in_role_of`` for one load. It keeps ties, and a parameter that fits."""
        made: dict[int, tuple[Tensor, Tensor]] = {}

        def give(old: Tensor, new: Tensor) -> Tensor:
            if type(new) is type(old) is nn.Parameter and new.requires_grad == old.requires_grad:
                return new
            return made.setdefault(id(new), (new, self._in_role_of(old, new)))[1]

        return give

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._over(copy.deepcopy(self._tensordict, memo))
        return twin._resume(copy.deepcopy(self._module_state(), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind = name_of_class(type(self), protocol)
        return rebuild_params, (kind, self._tensordict, self._register.trains, self._module_state())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only the pickles of the PyPI release have a state.
        TensorDictParams.__init__(self, state["_param_td"], no_convert=bool(state["no_convert"]))
        self.training = state["training"]

    def _module_state(self) -> dict[str, Any]:
        """Return the attributes in which this module differs from a new one."""
        fresh = self._over(self._tensordict).__dict__
        state = {
            name: value
            for name, value in self.__dict__.items()
            if name not in _NOT_STATE and (name not in fresh or value != fresh[name])
        }
        return state | {"_locked_itself": self._locked}

    def _resume(self, state: dict[str, Any]) -> Self:
        self.__dict__.update(state)
        if self._guards or self._locked_itself:
            self._tensordict._lock()
        return self


_NOT_STATE = frozenset(
    ["_tensordict", "_register", "_parameters", "_buffers", "_undo", "_open_blocks"]
)


def _as_source(parameters: Any, entries: dict[str, Any]) -> Any:
    if parameters is None:
        return TensorDict(entries)
    if entries:
        raise TypeError(
            f"parameters cannot be passed along with extra keyword arguments, got {list(entries)}."
        )
    if isinstance(parameters, TensorDictParams):
        return parameters._tensordict
    if is_branch(parameters):
        if parameters._remote:
            raise TypeError("Parameters have to be in memory. Call to_tensordict() first.")
        return parameters
    if not isinstance(parameters, Mapping):
        raise TypeError(f"Expected a tensordict or a mapping, got {type(parameters).__name__}.")
    return TensorDict(parameters)


def _cast(grad: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    options = {name: value for name, value in kwargs.items() if name != "batch_size"}
    converted: Tensor = TensorDict(grad=grad).to(*args, **options)["grad"]
    return converted


def rebuild_params(kind: Any, source: Any, trains: bool, state: dict[str, Any]) -> Any:
    """Undo ``TensorDictParams.__reduce_ex__``."""
    cls = class_named(kind, TensorDictParams)
    return object.__new__(cls)._hold(Register(source, trains))._resume(state)


containers.params = TensorDictParams
register_pytree(TensorDictParams)
register_class(TensorDictParams)
