"""Gradients and sizes in memory, which complete the chain of operations that others build on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._errors import batch_error, blame_path
from tensordict_core._jagged import jagged_parts, without_holes
from tensordict_core._kinds import is_tensor_class
from tensordict_core._node.kernels import Node, check_container
from tensordict_core._node.protocol import Stub
from tensordict_core._node.walks import counterparts
from tensordict_core._ops.admission import same_objects
from tensordict_core._ops.apply import Apply
from tensordict_core._ops.device import Device
from tensordict_core._pytree.regions import OPERATORS
from tensordict_core._registry import containers, torch_functions
from tensordict_core._torch_private import is_view


class TensorLike(Device, Apply):
    """All that a container needs to act as a tensor."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in OPERATORS:
            return OPERATORS[name](func, *args, **(kwargs or {}))
        handler = torch_functions.get(func) or torch_functions.get(name)
        return NotImplemented if handler is None else handler(*args, **(kwargs or {}))

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires gradients."""
        for value in self._layout().values():
            if type(value) is not Stub and value.requires_grad:
                return True
        return False

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set ``requires_grad`` on every tensor. An integer one raises ``RuntimeError``."""
        if requires_grad:
            self._check_holds_tensors("requires_grad_()")
        leaves = [leaf for leaf in self._leaves() if leaf.requires_grad != requires_grad]
        if not all([t.is_leaf and t.is_floating_point() and not t.is_inference() for t in leaves]):
            # Tried on an alias first, so that a refusal changes no leaf.
            self._map(
                lambda leaf: (leaf.detach() if leaf.is_leaf else leaf).requires_grad_(requires_grad)
            )
        for leaf in leaves:
            leaf.requires_grad_(requires_grad)
        return self

    @property
    def data(self) -> Any:
        """The same tree over ``Tensor.data``: the same memory, outside autograd."""
        return self._map(lambda leaf: leaf.data, NO_DEFAULT, same_objects)._locked_like(self)

    @data.setter
    def data(self, value: Any) -> None:
        check_container(value, "data")
        if value._batch_size != self._batch_size:
            raise batch_error("data", self._batch_size, value._batch_size)
        if extra := [key for key in value.keys(True, True, is_tensor_class) if key not in self]:
            raise KeyError(f"Cannot assign .data: only the source has the keys {extra}.")
        self._assign("data", value)

    @property
    def grad(self) -> Any:
        """The same tree over the gradients that exist, or ``None`` if there is none."""
        return self.apply(lambda leaf: leaf.grad, filter_empty=True, propagate_lock=True)

    @grad.setter
    def grad(self, value: Any) -> None:
        self._assign("grad", *([] if value is None else [value]), default=None)

    def _assign(self, attribute: str, *values: Any, **options: Any) -> None:
        """Set an attribute of every tensor, or of none."""
        self._check_holds_tensors(f"Assigning {attribute}")
        pairs = []

        def rehearse(leaf: Tensor, new: Tensor | None = None) -> None:
            if new is not None:
                setattr(leaf.detach().requires_grad_(leaf.requires_grad), attribute, new)
            # The source may be another of these leaves, whose data is about to change.
            pairs.append((leaf, new.data if attribute == "data" and new is not None else new))

        self.apply(rehearse, *values, **options)
        for leaf, new in pairs:
            setattr(leaf, attribute, new)

    def _check_holds_tensors(self, action: str) -> None:
        remote: list[Any] = []
        if not self._remote:
            self._collect([], remote)
        if self._remote or remote:
            raise RuntimeError(
                f"{action} would change only a copy: a file, a store or a view makes its tensors "
                "anew at each read. Call to_tensordict() first."
            )

    def zero_grad(self, set_to_none: bool = True) -> Self:
        """Drop the gradient of every tensor, or fill it with zeros if not ``set_to_none``."""
        for leaf in self._leaves():
            if set_to_none:
                leaf.grad = None
            elif leaf.grad is not None:
                leaf.grad.detach_().zero_()
        return self

    def detach(self) -> Self:
        """Return the same tree over tensors that share memory with these but not their graph."""
        return self._map(Tensor.detach, NO_DEFAULT, same_objects)._locked_like(self)

    def detach_(self) -> Self:
        """Cut every tensor from its graph, in place."""
        # torch refuses a view, and says so before any leaf has changed.
        self._map(lambda leaf: leaf.detach_() if leaf.requires_grad and is_view(leaf) else leaf)
        self._map(lambda leaf: leaf.detach_() if leaf.requires_grad else leaf)
        return self

    def backward(
        self,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Node | Sequence[Tensor] | None = None,
    ) -> None:
        """Run one backward pass from all the tensors that require gradients.

        Args:
            gradient: A tensordict with the gradient of each. Without it, each must be a scalar.
            retain_graph: As in ``torch.autograd.backward``.
            create_graph: As in ``torch.autograd.backward``.
            inputs: A tensordict or tensors, to which alone gradients are added.

        Raises:
            KeyError: If ``gradient`` lacks one.
            RuntimeError: If no tensor requires gradients, or a gradient does not fit.
        """
        outputs = [(path, leaf) for path, leaf in self._named_leaves() if leaf.requires_grad]
        if not outputs:
            raise RuntimeError("backward() found no leaf tensor requiring gradients.")
        gradients = [_gradient_for(self, gradient, path, leaf) for path, leaf in outputs]
        if isinstance(inputs, Node):
            inputs = [leaf for leaf in inputs._leaves() if leaf.requires_grad]
        roots = [leaf for _, leaf in outputs]
        torch.autograd.backward(roots, gradients, retain_graph, create_graph, inputs=inputs)

    def param_count(self, *, count_duplicates: bool = True) -> int:
        """Return the number of elements. A tensor under several keys can be counted once.

        Args:
            count_duplicates: Count a tensor once for each key that it stands under.
        """
        return sum(map(_elements, self._counted(count_duplicates)))

    def data_ptr(self, *, storage: bool = False) -> Any:
        """Return a tensordict with the address of each tensor, or of its ``storage``.

        The members of a lazy stack appear under the keys ``"0"``, ``"1"`` and so on.
        """
        addresses = {
            tuple(map(str, path)): leaf.untyped_storage().data_ptr() if storage else leaf.data_ptr()
            for path, leaf in self._named_leaves()
        }
        return containers.dense(addresses, device="cpu")

    def _counted(self, count_duplicates: bool) -> list[Any]:
        leaves = self._leaf_outlines()
        return leaves if count_duplicates else list({id(leaf): leaf for leaf in leaves}.values())

    def bytes(self, *, count_duplicates: bool = True) -> int:
        """Return the size in bytes of the tensors, with their gradients and jagged offsets.

        Args:
            count_duplicates: Count a tensor once for each key that it stands under.
        """
        return sum(map(_bytes, self._counted(count_duplicates)))


def _elements(leaf: Any) -> int:
    if type(leaf) is Tensor:
        return leaf.numel()
    if not isinstance(leaf, Tensor):
        return Size(leaf.shape).numel()
    return (
        jagged_parts(without_holes(leaf))[0].numel()
        if leaf.layout is torch.jagged
        else leaf.numel()
    )


def _bytes(leaf: Any) -> int:
    size: int = _elements(leaf) * leaf.dtype.itemsize
    if not isinstance(leaf, Tensor):
        return size
    if leaf.layout is torch.jagged:
        size += sum(part.nbytes for part in jagged_parts(leaf)[1:3] if part is not None)
    has_grad = (leaf.is_leaf or leaf.retains_grad) and leaf.grad is not None
    return size + _bytes(leaf.grad) if has_grad else size


def _gradient_for(root: Any, gradient: Any, path: tuple[Any, ...], leaf: Tensor) -> Any:
    try:
        if gradient is None:
            if leaf.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            return torch.ones_like(leaf)
        for part in path:
            root, gradient = root._parts()[part], counterparts(root, gradient).get(part)
            if gradient is None:
                raise KeyError(f"Missing gradient entry for key {part!r}.")
        if gradient.shape != leaf.shape:
            raise RuntimeError(f"Mismatch in shape: the gradient has {list(gradient.shape)}.")
    except (KeyError, RuntimeError) as error:
        blame_path(error, path, leaf)
        raise
    return gradient
