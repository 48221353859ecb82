"""Runs modules in turn over one tensordict, and works out the keys of the whole."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from torch import nn

from tensordict_core import LazyStackedTensorDict, TensorCollection
from tensordict_core._torch_private import module_tables
from tensordict_core.nn._base import TensorDictModuleBase
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._keys import Keys, absent_keys, key_list, shortest_keys
from tensordict_core.nn._module import InPlace, TensorDictModule
from tensordict_core.nn._skipping import is_skipped
from tensordict_core.nn._wrappers import WrapModule
from tensordict_keys import KeyPath, NestedKey, key_path

# The modules in order, each under its name, or under its position if they have no names.
Steps: TypeAlias = dict[Any, Any]


class TensorDictSequential(TensorDictModule):
    """Runs modules one after another, each on the tensordict that the one before returned.

    Its ``in_keys`` are the keys that are read before anything writes them, and its ``out_keys``
    are all the keys written. Index it by position, slice or name. Adding, replacing and deleting
    a module keep the keys up to date.

    Args:
        *modules: The modules, or one list of them, or one dict from name to module. A callable
            that declares no keys gets the whole tensordict, as in a :class:`WrapModule`.
        partial_tolerant: Pass over a module whose inputs are missing. On a lazy stack, such a
            module still runs on the members that have them.
        selected_out_keys: The outputs to keep, as for :meth:`select_out_keys`.
        inplace: Where the outputs go in the end, as for :class:`TensorDictModule`. With ``None``
            the result is that of the last module.

    Raises:
        ValueError: If a module is not callable, or a selected key is not an output.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule, TensorDictSequential
        >>> chain = TensorDictSequential(
        ...     TensorDictModule(lambda price, count: price * count, ["price", "count"], "net"),
        ...     TensorDictModule(lambda net, tax: net + tax, ["net", "tax"], "gross"),
        ... )
        >>> chain.in_keys, chain.out_keys
        (['price', 'count', 'tax'], ['net', 'gross'])
        >>> chain(TensorDict(price=5, count=2, tax=1))["gross"]
        tensor(11)
    """

    def __init__(
        self,
        *modules: Any,
        partial_tolerant: bool = False,
        selected_out_keys: Keys | None = None,
        inplace: InPlace = None,
    ) -> None:
        steps = as_steps(modules)
        in_keys, out_keys = self._compute_in_and_out_keys(steps.values())
        super().__init__(_container(steps), in_keys, out_keys, inplace=inplace)
        self.partial_tolerant = partial_tolerant
        if selected_out_keys is not None:
            self.select_out_keys(*key_list(selected_out_keys, "selected_out_keys"))

    @staticmethod
    def _compute_in_and_out_keys(modules: Iterable[Any]) -> tuple[list[NestedKey], list[NestedKey]]:
        read: dict[NestedKey, None] = {}
        written: dict[NestedKey, None] = {}
        for module in modules:
            for key in shortest_keys(module.in_keys):
                if key not in written:
                    read[key] = None
            for key in shortest_keys(module.out_keys):
                written[key] = written.pop(key, None)  # It counts where it is last written.
        return list(read), list(written)

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: Any, tensordict_out: Any = None, **kwargs: Any) -> Any:
        """Run every module, and return the tensordict that has the outputs.

        Args:
            tensordict: Holds the inputs.
            tensordict_out: Gets the outputs, and the input is left as it was.
            **kwargs: Must be empty, since no module could be told that they are its own.

        Raises:
            RuntimeError: If a keyword names no input key.
        """
        if is_skipped(self, tensordict):
            return tensordict
        if kwargs:
            raise RuntimeError(
                f"{type(self).__name__} does not support keyword arguments other than "
                f"'tensordict_out' or in_keys: {self.in_keys}. Got {list(kwargs)}."
            )
        result = self._workspace(tensordict, tensordict_out)
        for module in self._in_order():
            result = self._run(module, result) if self.partial_tolerant else module(result)
        return self._delivered(tensordict, result, tensordict_out)

    def _in_order(self) -> Iterable[Any]:
        container = module_tables(self)[2]["module"]
        return module_tables(container)[2].values()

    def _steps(self) -> Steps:
        modules = self.module
        return dict(modules.items() if isinstance(modules, nn.ModuleDict) else enumerate(modules))

    def _run(self, module: Any, tensordict: TensorCollection, **kwargs: Any) -> Any:
        if not self.partial_tolerant or not absent_keys(tensordict, module.in_keys):
            return module(tensordict, **kwargs)
        if isinstance(tensordict, LazyStackedTensorDict):
            for member in tensordict.tensordicts:
                result = self._run(module, member, **kwargs)
                if result is not member:
                    member.update(result)
        return tensordict

    def _workspace(self, tensordict: TensorCollection, tensordict_out: Any) -> Any:
        """Return what the modules write into: the input, if it is to get all that they write."""
        keeps_all = tensordict_out is None and self._all_out_keys is None
        return tensordict if keeps_all and self.inplace in (None, True) else tensordict.copy()

    def _delivered(self, tensordict: TensorCollection, result: Any, tensordict_out: Any) -> Any:
        keys = self.out_keys
        if tensordict_out is None:
            if self.inplace is not None:
                tensordict_out = self._destination(tensordict)
            elif self._all_out_keys is None:
                return result
            else:
                keys = [*keys, *iter(tensordict._unwrapped().keys(True, True))]
                if result.batch_size != tensordict.batch_size:
                    return result.select(*keys, strict=False)
                tensordict_out = tensordict
        if tensordict_out is not result:
            tensordict_out.update(result.select(*keys, strict=False))
        return tensordict_out

    def _enforce_selection(self) -> None:
        """Need no hook: ``forward`` works on a copy and delivers the selected keys."""

    def select_subsequence(
        self,
        in_keys: Iterable[NestedKey] | None = None,
        out_keys: Iterable[NestedKey] | None = None,
    ) -> TensorDictSequential:
        """Return the part of the sequence that leads from some inputs to some outputs.

        The result shares its modules with this one. A nested sequence is cut down too.

        Args:
            in_keys: The entries that will be given. A module that needs any other is dropped,
                unless a kept module writes it. By default, this sequence's ``in_keys``.
            out_keys: The entries wanted. A module that adds nothing to them is dropped. By
                default, this sequence's ``out_keys``.

        Raises:
            ValueError: If that leaves no module.

        Examples:
            >>> from tensordict.nn import TensorDictModule, TensorDictSequential
            >>> steps = [TensorDictModule(abs, "x", "y"), TensorDictModule(abs, "x", "z")]
            >>> TensorDictSequential(*steps).select_subsequence(out_keys=["z"]).out_keys
            ['z']
        """
        given = shortest_keys(self.in_keys if in_keys is None else in_keys)
        wanted = shortest_keys(self.out_keys if out_keys is None else out_keys)
        steps = _needed(_runnable(self._steps(), _KeySet(given)), _KeySet(wanted))
        if not steps:
            raise ValueError(
                f"No modules left after selection: none leads from {given} to {wanted}."
            )
        return self._with_steps(steps)

    def _with_steps(self, steps: Steps, kind: type | None = None) -> TensorDictSequential:
        """Return a sequence of other modules with this one's options."""
        # A subclass whose constructor builds its own modules cannot be given others.
        kind = next(cls for cls in (kind or type(self)).__mro__ if _takes_modules(cls))
        sequence: TensorDictSequential = kind(*as_arguments(steps))
        sequence.partial_tolerant, sequence.inplace = self.partial_tolerant, self.inplace
        return sequence

    def _replace_steps(self, steps: Steps) -> None:
        selected = None if self._all_out_keys is None else self.out_keys
        self.module = _container(steps)
        self.in_keys, self.out_keys = self._compute_in_and_out_keys(steps.values())
        if selected is not None:
            self.select_out_keys(*[key for key in selected if key in self.out_keys])

    def _name_at(self, index: int | str) -> Any:
        names = list(self._steps())
        if not isinstance(index, str):
            if not -len(names) <= index < len(names):
                raise IndexError(f"index {index} is out of range for {len(names)} module(s)")
            return names[index]
        if index not in names:
            raise KeyError(f"No module is named {index!r}. The sequence has {names}.")
        return index

    def append(self, module: Any) -> Self:
        """Act as :meth:`insert` at the end, for ``module``."""
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        """Act as :meth:`insert` at the end, for each of ``modules``."""
        return self._spliced(len(self), modules)

    def insert(self, index: int, module: Any) -> Self:
        """Add a module, bring the keys up to date, and return this sequence.

        Args:
            index: The position before which it goes, as for a list.
            module: What the constructor takes as one module.

        Raises:
            TypeError: If the modules have names. Assign to a new name instead.
            ValueError: If ``module`` is not callable.
        """
        return self._spliced(index, [module])

    def pop(self, index: int | str = -1) -> Any:
        """Remove the module at a position or a name, ``index``, as ``del`` does, and return it.

        Raises:
            IndexError: If there is no such position.
            KeyError: If there is no such name.
        """
        module = self[index]
        del self[index]
        return module

    def _spliced(self, index: int, added: Iterable[Any]) -> Self:
        if isinstance(self.module, nn.ModuleDict):
            raise TypeError("These modules have names. Add one with sequence[name] = module.")
        modules = list(self._in_order())
        modules[index:index] = [_as_module(module) for module in added]
        self._replace_steps(dict(enumerate(modules)))
        return self

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._in_order())

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, slice):
            return self._with_steps(dict(list(self._steps().items())[index]))
        return self.module[self._name_at(index)]

    def __setitem__(self, index: int | str, module: Any) -> None:
        adds_name = isinstance(index, str) and isinstance(self.module, nn.ModuleDict)
        name = index if adds_name else self._name_at(index)
        self._replace_steps({**self._steps(), name: _as_module(module)})

    def __delitem__(self, index: int | slice | str) -> None:
        steps = self._steps()
        names = list(steps)[index] if isinstance(index, slice) else [self._name_at(index)]
        self._replace_steps({name: step for name, step in steps.items() if name not in names})


def as_steps(arguments: Sequence[Any]) -> Steps:
    """Read the modules that a constructor was given, in any of their three forms."""
    if len(arguments) == 1:
        if isinstance(arguments[0], (Mapping, nn.ModuleDict)):
            return {name: _as_module(module) for name, module in arguments[0].items()}
        if isinstance(arguments[0], (list, tuple, nn.ModuleList)):
            arguments = list(arguments[0])
    return dict(enumerate([_as_module(module) for module in arguments]))


def as_arguments(steps: Steps) -> list[Any]:
    """Return the positional arguments that give a constructor these modules."""
    return [steps] if _are_named(steps) else list(steps.values())


def _are_named(steps: Steps) -> bool:
    return any(isinstance(name, str) for name in steps)


def _container(steps: Steps) -> nn.Module:
    return nn.ModuleDict(steps) if _are_named(steps) else nn.ModuleList(list(steps.values()))


def _as_module(module: Any) -> Any:
    if not TensorDictModuleBase.is_tdmodule_compatible(module):
        return WrapModule(module)
    if isinstance(module, nn.Module):
        return module
    return WrapModule(module, in_keys=module.in_keys, out_keys=module.out_keys)


def _takes_modules(cls: type) -> bool:
    parameters = list(inspect.signature(cls).parameters.values())
    return bool(parameters) and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL


def _cut_down(sequence: TensorDictSequential, steps: Steps) -> TensorDictSequential:
    return sequence if steps == sequence._steps() else sequence._with_steps(steps)


class _KeySet:
    """Keys, each of which also stands for the levels above it and the entries below it."""

    def __init__(self, keys: Iterable[NestedKey]) -> None:
        self.paths: set[KeyPath] = set()
        self.levels: set[KeyPath] = set()
        self.update(keys)

    def update(self, keys: Iterable[NestedKey]) -> None:
        for path in map(key_path, keys):
            self.paths.add(path)
            self.levels.update(path[:depth] for depth in range(1, len(path)))

    def __contains__(self, key: NestedKey) -> bool:
        path = key_path(key)
        return path in self.levels or any(path[: at + 1] in self.paths for at in range(len(path)))


def _runnable(steps: Steps, available: _KeySet) -> Steps:
    """Keep the modules whose inputs will exist. ``available`` grows by what they write."""
    kept = {}
    for name, module in steps.items():
        if isinstance(module, TensorDictSequential):
            if inner := _runnable(module._steps(), available):
                kept[name] = _cut_down(module, inner)
        elif all(key in available for key in module.in_keys):
            kept[name] = module
            available.update(module.out_keys)
    return kept


def _needed(steps: Steps, wanted: _KeySet) -> Steps:
    """Keep the modules that lead to a wanted key. ``wanted`` grows by what they read."""
    kept = {}
    for name, module in reversed(steps.items()):
        if isinstance(module, TensorDictSequential):
            if inner := _needed(module._steps(), wanted):
                kept[name] = _cut_down(module, inner)
        elif any(key in wanted for key in module.out_keys):
            kept[name] = module
            wanted.update(module.in_keys)
    return dict(reversed(kept.items()))
