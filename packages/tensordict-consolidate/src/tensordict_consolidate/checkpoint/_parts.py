"""Reads the state of each kind of object, checks that saved state fits it, and writes it back."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensordict_consolidate.common.errors import KeyPath, brief, show_key
from tensordict_core.backend import Node, Stub, is_branch, is_dense_tensor, local_part

# For each piece of memory that a load will fill: the first key that leads to it, and its new value.
Ties: TypeAlias = dict[Any, tuple[KeyPath, Tensor]]


class CheckpointMismatchError(ValueError, RuntimeError):
    """A checkpoint does not fit the objects that it should restore. None of them has changed."""


def mismatch(key: KeyPath, cause: str) -> CheckpointMismatchError:
    """Return the error for one part, or for an entry in it."""
    within = f"at {show_key(key[1:])}, " if key[1:] else ""
    return CheckpointMismatchError(f"The checkpoint does not fit {key[0]!r}: {within}{cause}.")


class Part:
    """An object with ``state_dict`` and ``load_state_dict``, which may do anything."""

    # Whether ``write`` copies the tensors that it is given.
    copies = False
    # Parts are written in this order. From 2, a write that has passed its checks does not fail.
    stage = 0

    def __init__(self, target: Any) -> None:
        self.target = target

    def read(self) -> Any:
        """Return the state."""
        return self.target.state_dict()

    def write(self, state: Any) -> None:
        """Take a state."""
        self.target.load_state_dict(state)

    def backup(self) -> Any:
        """Return a state that ``write`` leaves alone."""
        return copy.deepcopy(self.read())

    def layout(self) -> Any:
        """Return tensors, in the places of the state, that say how to lay out the saved ones."""
        return self.read()

    def facts(self) -> Any:
        """Return what ``check`` needs to know about the object that is saved, as JSON."""
        return type(self.target).__name__

    def check(self, state: Any, facts: Any, key: KeyPath, ties: Ties) -> None:
        """Raise unless the state fits. Keys alone can change with a library's version."""
        own = self.read()
        if facts != self.facts() and isinstance(own, Mapping) and isinstance(state, Mapping):
            _check_none_missing(own, state, key, f"the {facts} that was saved")


class _Module(Part):
    copies = True

    def __init__(self, target: Any) -> None:
        # These wrappers would put their own names before each key.
        while isinstance(target, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or (
            "_orig_mod" in target._modules
        ):
            (target,) = target.children()
        self.target = target
        self.stage = 2 if all(map(_loads_plainly, target.modules())) else 0

    def backup(self) -> Any:
        state = self.read()
        lazy = {id(value): value for value in state.values() if is_lazy(value)}
        return copy.deepcopy(state, lazy)

    def layout(self) -> Any:
        return {key: value for key, value in self.read().items() if not is_lazy(value)}

    def check(self, state: Any, facts: Any, key: KeyPath, ties: Ties) -> None:
        own = self.layout()
        if not isinstance(state, Mapping):
            raise mismatch(key, f"it holds a {type(state).__name__}, and not the state of a module")
        if self.stage:  # Any other module may rename keys and resize tensors as it loads.
            _check_same_keys(own, state, key)
        for name, mine in own.items():
            theirs: Any = state.get(name)
            if not self.stage and not (is_dense_tensor(mine) and is_dense_tensor(theirs)):
                continue
            if self.stage and _is_expanded(mine):
                raise mismatch((*key, name), "it is expanded, and so cannot be filled. Clone it")
            if self.stage or mine.shape == theirs.shape:
                _check_entry(mine, theirs, (*key, name), ties)


def _is_expanded(value: Any) -> bool:
    if not is_dense_tensor(value) or value.layout is not torch.strided or not value.numel():
        return False
    return any(size > 1 and not step for size, step in zip(value.shape, value.stride()))


def _loads_plainly(module: nn.Module) -> bool:
    """Tell whether loading only copies each tensor, as batch normalization does too."""
    cls: Any = type(module)
    plain = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)
    return (
        cls._load_from_state_dict in plain
        and cls.load_state_dict is nn.Module.load_state_dict
        and cls.set_extra_state is nn.Module.set_extra_state
        and not (module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
    )


class _Optimizer(Part):
    def _params(self) -> list[Tensor]:
        return [param for group in self.target.param_groups for param in group["params"]]

    def write(self, state: Any) -> None:
        super().write(state)
        own, saved = self.target.state, state.get("state", {})
        for at, param in enumerate(self._params()):
            if param in own and at in saved:
                own[param] = _uncast(own[param], saved[at])

    def backup(self) -> Any:
        # torch's own method replaces the tensors, and does not write to them.
        replaces = type(self.target).load_state_dict is torch.optim.Optimizer.load_state_dict
        return self.read() if replaces else super().backup()

    def layout(self) -> Any:
        params = enumerate(self._params())
        return {"state": {at: _LikeParameter(p) for at, p in params if not is_lazy(p)}}

    def facts(self) -> Any:
        groups = [group["params"] for group in self.target.param_groups]
        return [super().facts(), [[None if is_lazy(p) else [*p.shape] for p in g] for g in groups]]

    def check(self, state: Any, facts: Any, key: KeyPath, ties: Ties) -> None:
        if type(facts) is not list:
            raise mismatch(key, f"it holds the state of a {facts}, and not of an optimizer")
        (kind, groups), (saved_kind, saved_groups) = self.facts(), facts
        if (sizes := [*map(len, groups)]) != (saved_sizes := [*map(len, saved_groups)]):
            cause = f"the groups have {sizes} parameters here, and {saved_sizes} in the checkpoint"
            raise mismatch((*key, "param_groups"), cause)
        shapes, saved_shapes = ([s for group in g for s in group] for g in (groups, saved_groups))
        for at, (mine, theirs) in enumerate(zip(shapes, saved_shapes, strict=True)):
            if mine != theirs and None not in (mine, theirs):
                cause = f"the parameter has shape {mine} here, and {theirs} in the checkpoint"
                raise mismatch((*key, "state", at), cause)
        names, saved_names = (
            [name for group in holder for name in group.get("param_names", ())]
            for holder in (self.target.param_groups, state["param_groups"])
        )
        if names != saved_names and sorted(names) == sorted(saved_names):
            cause = f"the checkpoint has the parameters in another order, {brief(saved_names, 400)}"
            raise mismatch((*key, "param_groups"), cause)
        for group in state["param_groups"] if kind != saved_kind else ():
            saved = f"the {saved_kind} that was saved"
            _check_none_missing(self.target.defaults, group, (*key, "param_groups"), saved)


def _uncast(own: Any, saved: Any) -> Any:
    """Undo what torch does to an optimizer's state as it loads, at any depth.

    It rounds each tensor to the dtype of the parameter, and builds each iterable anew from its
    items. That garbles a string, and loses the class of a mapping and the bound of a deque.
    """
    if is_dense_tensor(own) and is_dense_tensor(saved):
        return own if own.dtype == saved.dtype else saved.to(own.device)
    if isinstance(own, dict) and isinstance(saved, dict):
        for name in own.keys() & saved.keys():
            own[name] = _uncast(own[name], saved[name])
        if type(own) is dict and type(saved) is not dict:
            own, items = copy.copy(saved), own
            own.clear()
            own.update(items)
    elif type(own) is type(saved) in (list, tuple, collections.deque) and len(own) == len(saved):
        bound = [saved.maxlen] if type(saved) is collections.deque else []
        return type(saved)(map(_uncast, own, saved), *bound)
    return saved if type(own) is type(saved) is str else own


class _LikeParameter(dict[str, Any]):
    """An optimizer has no state before its first step. It lays out its moments as the parameter."""

    def __init__(self, param: Tensor) -> None:
        self._param = param

    def get(self, name: str, default: Any = None) -> Any:
        return default if name == "step" else self._param


class _Data(Part):
    """A tensor or a tensordict, which is its own state."""

    copies, stage = True, 1

    def read(self) -> Any:
        return self.target

    def write(self, state: Any) -> None:
        with torch.no_grad():
            (self.target.copy_ if isinstance(self.target, Tensor) else self.target.update_)(state)

    def backup(self) -> Any:
        return self.target.detach().clone()

    def check(self, state: Any, facts: Any, key: KeyPath, ties: Ties) -> None:
        _check_entry(self.target, state, key, ties)


class _Generator(Part):
    """A source of random numbers, or the module of ``random`` or of NumPy."""

    def read(self) -> Any:
        if isinstance(self.target, np.random.Generator):
            bits = self.target.bit_generator  # ``spawn`` draws from its seeds, not from its state.
            return {**bits.state, "seeds": getattr(bits.seed_seq, "state", None)}
        if self.target is np.random or isinstance(self.target, np.random.RandomState):
            return self.target.get_state(legacy=False)
        return (getattr(self.target, "get_state", None) or self.target.getstate)()

    def write(self, state: Any) -> None:
        if isinstance(self.target, np.random.Generator):
            self.target.bit_generator.state = state
            seeds = self.target.bit_generator.seed_seq
            if state.get("seeds") and isinstance(seeds, np.random.SeedSequence):
                np.random.SeedSequence.__init__(seeds, **state["seeds"])  # It has no setters.
        else:
            (getattr(self.target, "set_state", None) or self.target.setstate)(state)


class RandomStates(Part):
    """The global generators of Python, NumPy, torch and each accelerator in use."""

    def __init__(self) -> None:
        sources = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        self.target = {name: _Generator(source) for name, source in sources.items()}

    def read(self) -> Any:
        """Return the states by name."""
        states = {name: part.read() for name, part in self.target.items()}
        for kind, (package, count) in _accelerators().items():
            if getattr(package, "is_initialized", lambda: True)():
                # Asking a device for its state does not put a context on it.
                states[kind] = [package.get_rng_state(at) for at in range(count)]
        return states

    def write(self, state: Any) -> None:
        """Take the states of the generators that this machine has."""
        for name, part in self.target.items():
            part.write(state[name])
        for kind, (package, count) in _accelerators().items():
            for at, saved in enumerate(state.get(kind, ())[:count]):
                package.set_rng_state(saved, at)


def _accelerators() -> dict[str, tuple[Any, int]]:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return {}
    return {device.type: (torch.get_device_module(device), torch.accelerator.device_count())}


def part_of(value: Any) -> Part | None:
    """Return the part for an object that can be restored in place."""
    if isinstance(value, (Tensor, Node)):
        return _Data(value)
    if isinstance(value, nn.Module):
        return _Module(value)
    if isinstance(value, torch.optim.Optimizer):
        return _Optimizer(value)
    generators = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
    if isinstance(value, generators):
        return _Generator(value)
    return Part(value) if hasattr(value, "state_dict") else None


def is_value(part: Part | None) -> bool:
    """Tell whether what is saved is the thing itself, and so of use without an object."""
    return part is None or isinstance(part, _Data)


def write_all(steps: list[tuple[str, Part, Any]]) -> None:
    """Give each part its state, or leave all as they were."""
    steps = sorted(steps, key=lambda step: step[1].stage)
    with contextlib.ExitStack() as undo:
        for at, (name, part, state) in enumerate(steps):
            # A tensordict refuses a write before it starts, so the last of them needs no copy.
            next_stage = steps[at + 1][1].stage if steps[at + 1 :] else 2
            if part.stage == 0 or next_stage < 2:
                undo.callback(part.write, part.backup())
            try:
                part.write(state)
            except Exception as error:  # Each class has errors of its own.
                raise mismatch((name,), f"{type(error).__name__}: {error}".rstrip(". ")) from error
        undo.pop_all()


def _check_none_missing(own: Any, other: Any, key: KeyPath, holder: str) -> None:
    if missing := [name for name in own if name not in other]:
        raise mismatch(key, f"{holder} lacks {brief(missing, 400)}")


def _check_same_keys(own: Any, saved: Any, key: KeyPath) -> None:
    _check_none_missing(own, saved, key, "the checkpoint")
    _check_none_missing(saved, own, key, "the object")


def _check_entry(mine: Any, theirs: Any, key: KeyPath, ties: Ties) -> None:
    if (own := _summary(mine)) != (saved := _summary(theirs)):
        raise mismatch(key, f"it is {own} here, and {saved} in the checkpoint")
    if isinstance(mine, Tensor) and mine.is_meta:
        raise mismatch(key, "it is on the meta device, and so has no memory to fill")
    is_strided = isinstance(mine, Tensor) and mine.layout is torch.strided and not mine.is_nested
    if is_strided and (address := local_part(mine).data_ptr()):
        memory = mine.device, address, mine.dtype, mine.shape, mine.stride()
        first, value = ties.setdefault(memory, (key, theirs))
        if value is not theirs and not torch.equal(local_part(value), local_part(theirs)):
            raise mismatch(key, f"it is tied to {show_key(first)}, and their saved values differ")
    if is_branch(mine):
        by_member = mine._stack_dim is not None and mine._stack_dim == theirs._stack_dim
        own, saved = (n._parts() if by_member else n._outline() for n in (mine, theirs))
        _check_same_keys(own, saved, key)
        for name, entry in own.items():
            _check_entry(entry, saved[name], (*key, name), ties)


def _summary(entry: Any) -> Any:
    if is_branch(entry):
        return f"a tensordict of batch size {list(entry._batch_size)}"
    if isinstance(entry, Node) or (isinstance(entry, Stub) and entry.dtype is None):
        return "a non-tensor entry"
    if isinstance(entry, Tensor) and entry.is_nested:
        return f"{entry.dtype} with the rows {[list(row.shape) for row in entry.unbind(0)]}"
    if isinstance(entry, (Tensor, Stub)):
        return f"{entry.dtype} {list(entry.shape)}"
    return f"a {type(entry).__name__}"
