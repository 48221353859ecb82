"""The side of ``TensorDictParams`` that torch sees: a module whose tables are a tree."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

from torch import Tensor, nn

from tensordict_core._base import TensorDictBase
from tensordict_core._containers.wrapper import Wrapper
from tensordict_core._modules.registered import Register, Table, as_buffer
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.tree import forget_block
from tensordict_core._node.walks import levels
from tensordict_core._registry import containers
from tensordict_core._torch_private import replace_module_tables, takes_data_of
from tensordict_keys import key_path

# Keys that older PyPI releases wrote into a state dict beside the tensors.
_OLD_METADATA = ("__batch_size", "__device")
_OBJECTS = "_objects"


class TreeModule(Wrapper, TensorDictBase, nn.Module):  # type: ignore[misc]
    """A wrapper that is a module. Where both have a method of one name, it is the wrapper's."""

    _register: Register

    def _hold(self, register: Register) -> Self:
        nn.Module.__init__(self)
        self.__dict__.update(_tensordict=register.tree, _register=register)
        replace_module_tables(self, Table(register, True), Table(register, False))
        return self

    def _over(self, source: Any) -> Self:
        """Return a module like this one around a tree whose leaves are settled."""
        return object.__new__(type(self))._hold(Register(source, self._register.trains))

    def _wrap(self, source: Any) -> Any:
        return source

    def _submodule(self, key: str) -> Any:
        """Return a nested container as a module, for tools that follow dotted names."""
        if not is_branch(self._tensordict._describe(key)):
            return None
        return object.__new__(containers.params)._hold(self._register.below(key))

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name[0] != "_" and "_tensordict" in self.__dict__:
            module = self._submodule(name)
            if module is not None:
                return module
        return nn.Module.__getattr__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_" and not isinstance(value, (Tensor, nn.Module)):
            object.__setattr__(self, name, value)
        elif isinstance(value, Tensor) and (place := self._register.find(name)) is not None:
            was_parameter = self._register.is_parameter(name, place[0]._get(place[1]))
            self._register.place(name, value, was_parameter or isinstance(value, nn.Parameter))
        elif isinstance(value, (nn.Parameter, nn.Buffer)):
            self.set(name, value)
        elif isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
        else:
            nn.Module.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(params={self._tensordict!r})"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # torch would replace each buffer, and whoever holds one would be left with the old values.
        buffers = {id(leaf): leaf for leaf in self._register.named(False).values()}
        done: dict[int, Tensor] = {}

        def convert(leaf: Tensor) -> Tensor:
            if id(leaf) not in buffers:
                return fn(leaf)
            if id(leaf) not in done:
                done[id(leaf)] = _converted_in_place(leaf, fn(leaf))
            return done[id(leaf)]

        cast(Any, nn.Module._apply)(self, convert, recurse)
        for level in levels(self._tensordict):  # torch has replaced the data of their leaves.
            forget_block(level)
            if level._device is not None:
                level.auto_device_()
        return self

    def state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> Any:
        """Act as :meth:`TensorDict.state_dict`, without the buffers that are not persistent."""
        tree, passing = self._tensordict, self._non_persistent_buffers_set
        tree = tree.exclude(*passing) if passing else tree
        state = tree.state_dict(destination, prefix, keep_vars, flatten)
        if prefix and hasattr(state, "_metadata") and (objects := _objects_of(tree)):
            # When the owner loads, torch gives this module its own record alone.
            record = state._metadata[prefix.removesuffix(".")]
            record[_OBJECTS] = tree.select(*objects).state_dict()._metadata
        return state

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
        from_flatten: bool | None = None,
    ) -> Self:
        """Act as :meth:`TensorDict.load_state_dict`. Buffers that are not persistent stay."""
        if passing := self._non_persistent_buffers_set:
            state: Any = copy.copy(state_dict)
            state.update(
                {name: self._tensordict.get(name) for name in passing if name not in state}
            )
            state_dict = state
        return super().load_state_dict(state_dict, strict, assign, from_flatten)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        _cut_by_member(self._tensordict, state_dict, prefix)
        # torch takes a dotted name for that of a submodule, and so reports ours as unexpected.
        unknown: list[str] = []
        cast(Any, nn.Module._load_from_state_dict)(
            self, state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
        )
        if _OBJECTS in local_metadata:
            objects: Any = OrderedDict()
            objects._metadata = local_metadata[_OBJECTS]
            self._tensordict.load_state_dict(objects, strict=False)
        parameters, buffers = self._register.named(True), self._register.named(False)
        for key in unknown:
            name = key.removeprefix(prefix)
            if not (name in parameters or name in buffers or name.endswith(_OLD_METADATA)):
                unexpected_keys.append(key)


def _objects_of(tree: Any) -> list[Any]:
    return [key for key, _ in tree.non_tensor_items(True)]


def _cut_by_member(level: Any, state: dict[str, Any], prefix: str) -> None:
    """Give each member of a lazy stack its rows of the stacked entries, under its own names."""
    if (dim := level._stack_dim) is not None:
        count = level._batch_size[dim]
        for path in map(key_path, level.keys(True, True)):
            value = state.get(name := prefix + ".".join(path))
            if isinstance(value, Tensor) and value.shape[dim:][:1] == (count,):
                for at, row in enumerate(state.pop(name).unbind(dim)):
                    state[f"{prefix}{at}.{'.'.join(path)}"] = row
    for key, part in level._parts().items():
        if is_branch(part):
            _cut_by_member(part, state, f"{prefix}{key}.")


def _converted_in_place(old: Tensor, new: Tensor) -> Tensor:
    plain = type(old) is type(new) is Tensor and not (old.is_nested or old.requires_grad)
    if new is not old and plain and takes_data_of(old, new):
        old.data = new
        return old
    return as_buffer(new)
