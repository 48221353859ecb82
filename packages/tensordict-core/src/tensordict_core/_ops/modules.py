"""Parameters as data: out of a module into a tree, and back."""

from __future__ import annotations

from functools import partial
from typing import Any, Self, cast

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensordict_core._modules.parallel import FieldsForTorch, tensors_for_torch
from tensordict_core._modules.reading import Stacker, read_module, tree_of_state
from tensordict_core._modules.swap import Swap
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.walks import walk
from tensordict_core._ops.entries import content_of
from tensordict_core._ops.listing import Listing
from tensordict_core._registry import containers
from tensordict_core._torch_private import run_load_hooks, run_loaded_hooks


class Modules(Listing):
    """Exchanges tensors with ``torch.nn`` modules."""

    # Set on what ``to_module`` returns, which a later call puts back without a second look.
    _was_displaced = False
    __dataclass_fields__ = FieldsForTorch()

    @property
    def _tensors_for_torch(self) -> Any:
        return tensors_for_torch(self)

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        as_module: bool = False,
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> Self:
        """Return the parameters and buffers of a module, nested as its submodules are.

        The leaves are the module's own tensors. Weights that it ties are one tensor here too.

        Args:
            module: The module to read.
            as_module: Return a ``TensorDictParams``, which another module can own.
            lock: Lock the result.
            use_state_dict: Read ``module.state_dict()``, with its hooks and extra state. The
                leaves are then detached, and non-persistent buffers are left out.
            filter_empty: Leave out the submodules that hold no tensor.

        Raises:
            TypeError: If ``module`` is not a module.

        Examples:
            >>> from torch import nn
            >>> from tensordict import TensorDict
            >>> model = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
            >>> params = TensorDict.from_module(model)
            >>> params["0", "weight"] is model[0].weight
            True
        """
        return cls._holding(read_module(module, use_state_dict, filter_empty), as_module, lock)

    @classmethod
    def from_modules(
        cls,
        *modules: nn.Module,
        as_module: bool = False,
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: bool = False,
        expand_identical: bool = False,
    ) -> Self:
        """Stack the parameters and buffers of several modules, for use with ``torch.vmap``.

        The leaves are new tensors: train those, since no gradient reaches the modules.

        Args:
            *modules: Modules with the same names and shapes. Each gives one row.
            as_module: Return a ``TensorDictParams``.
            lock: Lock the result.
            use_state_dict: As in :meth:`from_module`.
            lazy_stack: Return a lazy stack of the modules' own tensors, which then do get the
                gradients. The modules may differ.
            expand_identical: Expand a tensor that all the modules share, instead of copying it.
                A lazy stack copies nothing in any case.

        Raises:
            RuntimeError: If there is no module, if the modules differ, or if ``lazy_stack`` comes
                with ``as_module`` or with uninitialized parameters.

        Examples:
            >>> from torch import nn
            >>> from tensordict import TensorDict
            >>> TensorDict.from_modules(nn.Linear(3, 2), nn.Linear(3, 2))["weight"].shape
            torch.Size([2, 2, 3])
        """
        if not modules:
            raise RuntimeError("from_modules() needs at least one module.")
        trees = [read_module(module, use_state_dict, True) for module in modules]
        if not lazy_stack:
            return cls._holding(Stacker(expand_identical).stack(trees), as_module, lock)
        if as_module:
            raise RuntimeError("lazy_stack=True and as_module=True exclude each other.")
        if any(is_lazy(leaf) for tree in trees for leaf in tree._leaves()):
            raise RuntimeError("lazy_stack=True is not compatible with uninitialized lazy modules.")
        return cls._holding(containers.lazy(*trees), False, lock)

    @classmethod
    def _holding(cls, tree: Any, as_module: bool, lock: bool) -> Self:
        result = containers.params(tree, no_convert=True) if as_module else cls._adopt(tree)
        if lock:
            result._lock()
        return cast(Self, result)

    def to_module(
        self,
        module: nn.Module,
        *,
        inplace: bool | None = None,
        return_swap: bool = True,
        swap_dest: Any = None,
        use_state_dict: bool = False,
        non_blocking: bool = False,
        preserve_module_state: bool = True,
    ) -> Any:
        """Put the leaves into a module, and return the tensors that they displace.

        In a ``with`` statement the module gets its own tensors back at the end, also after an
        exception. If the module bound another tensor to one of the names meanwhile, this container
        takes it, unless it is locked. A call that is refused leaves the module as it was.

        Weights that the module ties stay tied, and one leaf serves all their names. A leaf through
        which writes reach a file is copied, so that training leaves the file alone.

        Args:
            module: Has a tensor for each leaf, and a submodule for each nested container.
            inplace: Copy the values into the module's tensors instead of replacing these. Each
                process takes its shard of a whole tensor that goes into a ``DTensor``.
            return_swap: If false, return ``None``.
            swap_dest: A container that takes the displaced tensors, and is returned.
            use_state_dict: The keys are those of ``module.state_dict()``. The module's hooks for
                loading run, and the result has that form too.
            non_blocking: With ``inplace``, do not wait for copies between devices.
            preserve_module_state: A plain tensor that replaces a parameter becomes a parameter
                over the same memory, with the old ``requires_grad``, and buffers stay buffers.
                A tensor that requires gradients, or any tensor under a transform, goes in as it
                is. If false, the class of each leaf decides: a ``Parameter`` is registered as one,
                and a plain tensor in the place of a parameter becomes an ordinary attribute.

        Raises:
            KeyError: If the module has nothing under one of the keys.
            RuntimeError: If the leaves for one tied weight differ, or FSDP shards a parameter and
                ``inplace`` is not set; if ``inplace`` meets another shape, or comes with
                ``use_state_dict``.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from tensordict import TensorDict
            >>> layer = nn.Linear(3, 1)
            >>> zeros = TensorDict.from_module(layer).data.clone().zero_()
            >>> with zeros.to_module(layer):
            ...     layer(torch.ones(3)).item()
            0.0
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, got {type(module).__name__}.")
        if use_state_dict and inplace is not None:
            raise RuntimeError("inplace argument cannot be passed when use_state_dict=True.")
        swap = Swap(preserve_module_state, bool(inplace), self._was_displaced)
        before = swap.plan(_as_loaded(self, module) if use_state_dict else self, module)
        undo: Any = swap.undo
        if return_swap and inplace:
            before = before._map(_detached_copy)
            undo = partial(_copy_back, before._copy(), module)
        elif return_swap and use_state_dict:
            before = tree_of_state(module.state_dict(keep_vars=True))
            before = before.select(*self.keys(True, True), strict=False)
        if return_swap and swap_dest is not None:
            before = swap_dest.update(before)
        if inplace:
            swap.copy(non_blocking)
        else:
            swap.apply()
        if use_state_dict:
            try:
                for child in reversed(list(module.modules())):
                    run_loaded_hooks(child)
            except Exception:
                swap.undo(None, True)
                raise
        if not return_swap:
            return None
        if swap_dest is None:
            before._was_displaced = True
        return before._on_exit(undo)


def _as_loaded(tree: Node, module: nn.Module) -> Any:
    """Return ``tree`` as the module's hooks for loading a state dict leave it."""
    state = {
        ".".join(path): content_of(entry)
        for path, entry in walk(tree, lambda level: level._entries())
        if not is_branch(entry)
    }
    for name, child in module.named_modules(remove_duplicate=False):
        run_load_hooks(child, state, f"{name}." if name else "")
    return tree_of_state(state)


def _detached_copy(leaf: Tensor) -> Tensor:
    return leaf.detach().clone()


def _copy_back(saved: Modules, module: nn.Module, result: object, failed: bool) -> None:
    saved.to_module(module, inplace=True, return_swap=False)
