"""A container as dictionaries, lists, arrays, a state dict or one tensor, and back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor

from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._convert import export
from tensordict_core._convert.attributes import ALL_FIELDS, describe_tensors
from tensordict_core._convert.export import Export, TensorForm, converter
from tensordict_core._convert.load import load_state
from tensordict_core._convert.packing import PackLayout, pack
from tensordict_core._convert.pytree import rebuilt
from tensordict_core._convert.state import state_of, write_state
from tensordict_core._convert.structured import Array, to_struct_array
from tensordict_core._errors import locked_error
from tensordict_core._node.reading import keyed_tensors, python_value
from tensordict_core._ops.entries import Entries
from tensordict_core._reduce.run import join_leaves
from tensordict_core._registry import containers
from tensordict_keys import NestedKey, key_path, shortest_key


class Conversion(Entries):
    """The methods that turn a container into something else."""

    def pack(self, dim: int = -1, *, layout: PackLayout | None = None) -> tuple[Tensor, PackLayout]:
        """Return the features of all leaves side by side in one tensor, and its layout.

        The leaves come in the order of their sorted keys. ``layout.unpack(flat)`` is the reverse.

        Args:
            dim: Where the columns go among the batch dimensions.
            layout: An earlier layout, which the leaves must fit, and whose order they take.

        Raises:
            KeyError: If the keys are not those of ``layout``.
            TypeError: If an entry is no dense tensor, or the dtypes differ.
            ValueError: If the devices differ, or a shape or ``dim`` is not that of ``layout``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(pose=torch.ones(4, 2, 3), grip=torch.zeros(4), batch_size=[4])
            >>> flat, layout = td.pack()
            >>> flat.shape, layout.unpack(flat[0])["pose"].shape
            (torch.Size([4, 7]), torch.Size([2, 3]))
        """
        return pack(self, dim, layout)

    def attrs(self, *, fields: Sequence[str] = ALL_FIELDS, num_threads: int | None = None) -> Any:
        """Return the same tree with a ``TensorAttrs`` for each tensor, which ``to`` can follow.

        Args:
            fields: Which of ``"device"``, ``"dtype"`` and ``"shape"`` to record.
            num_threads: How many threads share the work. By default, the calling one does it.

        Raises:
            ValueError: If ``fields`` has another name.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> model = TensorDict(step=torch.tensor(1), gain=torch.tensor(0.5).half())
            >>> TensorDict(step=2.0, gain=1.0).to(model.attrs())["step"]
            tensor(2)
        """
        if not num_threads:
            return describe_tensors(self, fields)
        with ThreadPoolExecutor(num_threads) as pool:
            return describe_tensors(self, fields, pool.map)

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: TensorForm = False,
        tolist_first: bool = False,
    ) -> dict[str, Any]:
        """Return nested dictionaries over the same tensors, with objects as their Python values.

        Args:
            retain_none: Keep the entries and tensorclass fields that are ``None``.
            convert_tensors: ``True`` gives lists in place of tensors, and ``"numpy"`` arrays.
            tolist_first: Pass each nested tensordict and object through :meth:`tolist`.

        Raises:
            RuntimeError: If the members of a lazy stack differ in their keys or shapes.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict({"obs": {"x": torch.arange(2)}, "task": "walk"}, batch_size=[2])
            >>> td.to_dict(convert_tensors=True)
            {'obs': {'x': [0, 1]}, 'task': 'walk'}
        """
        if retain_none and not (convert_tensors or tolist_first):
            return export.to_dict(self, export.AS_THEY_ARE)
        return export.to_dict(self, Export(converter(convert_tensors), retain_none, tolist_first))

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: TensorForm = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Any:
        """Return the rows as dictionaries, inside one level of lists for each batch dimension.

        Args:
            convert_nodes: ``False`` leaves each row a tensordict.
            convert_tensors: As in :meth:`to_dict`.
            tolist_first: As in :meth:`to_dict`.
            as_linked_list: Return a list that writes an assigned item into this container.

        Raises:
            TypeError: If tensors are to be converted but the rows are not.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict({"x": torch.arange(2)}, batch_size=[2]).tolist(convert_tensors=True)
            [{'x': 0}, {'x': 1}]
        """
        if convert_tensors and not convert_nodes:
            raise TypeError("convert_tensors requires convert_nodes=True.")
        how = Export(converter(convert_tensors), True, tolist_first) if convert_nodes else None
        node = self._snapshot()
        rows = export.to_rows(node._unwrapped() if convert_nodes else node, how)
        if as_linked_list and self._batch_size:
            return containers.linked_list(rows, td=self)
        return rows

    def numpy(self) -> Any:
        """Return nested dictionaries of arrays that share the memory of the tensors.

        A nested tensor gives a tuple of arrays, objects give their values, and ``None`` is dropped.

        Raises:
            RuntimeError: If a tensor requires gradients.
            TypeError: If a tensor is not on the CPU, or NumPy lacks its dtype.
        """
        if self._is_objects:
            return python_value(self)
        return export.to_dict(self, Export(converter("numpy"), retain_none=False))

    def to_namedtuple(self, dest_cls: type | None = None) -> Any:
        """Return nested named tuples over the same tensors. ``None`` is dropped.

        Args:
            dest_cls: The class of the result, and of each nested level whose keys it takes.

        Raises:
            ValueError: If a key cannot be the name of a field.

        Examples:
            >>> from tensordict import TensorDict
            >>> TensorDict(arm={"angle": 0.5}).to_namedtuple().arm.angle
            tensor(0.5000)
        """
        return export.to_namedtuple(self, dest_cls)

    def to_struct_array(self) -> Array:
        """Return a copy as a structured array, with the batch size as its shape.

        Strings become a text field that is wide enough, and other objects a field of objects.

        Raises:
            TypeError: If an entry is a nested tensor, or NumPy lacks its dtype.
        """
        return to_struct_array(self)

    def to_pytree(self) -> Any:
        """Return the nest that :meth:`from_pytree` took, with the present leaves.

        A tensordict that was built in any other way is returned as it is.
        """
        return rebuilt(self)

    def state_dict(
        self,
        destination: OrderedDict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> OrderedDict[str, Any]:
        """Return the tensors by name, as a module does, for :meth:`load_state_dict`.

        Batch sizes and non-tensor entries travel in the ``_metadata`` attribute of the result,
        which ``torch.save`` keeps. A tensor that is part of a larger one, of a block or of a file
        is copied. Any other shares its memory with the entry.

        Args:
            destination: A dictionary to add to and return. A plain ``dict`` has no attributes, so
                it takes the tensors alone.
            prefix: Text to put before every key.
            keep_vars: Do not detach the tensors.
            flatten: Join nested keys with dots. Otherwise each level is a state dict of its own.

        Raises:
            KeyError: If joining gives two entries the same name.
            TypeError: If there are non-tensor entries, and ``destination`` is a plain ``dict``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> saved = TensorDict({"net": {"w": torch.ones(2)}, "note": "best"}).state_dict()
            >>> list(saved)
            ['net.w']
            >>> fresh = TensorDict({"net": {"w": torch.zeros(2)}, "note": ""})
            >>> fresh.load_state_dict(saved)["note"]
            'best'
        """
        if destination is None and not prefix:
            own: OrderedDict[str, Any] = state_of(self, keep_vars, flatten)
            return own
        state = OrderedDict() if destination is None else destination
        write_state(self, state, prefix, keep_vars, flatten)
        return state

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
        from_flatten: bool | None = None,
    ) -> Self:
        """Take the values and batch sizes of a state dict, and return this container.

        Keys, shapes and locks are checked before anything is written.

        Args:
            state_dict: What :meth:`state_dict` or the method of a module returned.
            strict: Demand the same keys on both sides. Otherwise new keys are added.
            assign: Hold the tensors of the state dict, instead of copying their values.
            from_flatten: Whether dots in its keys stand for nesting. By default they do where
                this container or the state dict has a level of that name.

        Raises:
            RuntimeError: If keys or shapes do not match, or a lock forbids a change.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(weight=torch.zeros(1, 2))
            >>> layer = torch.nn.Linear(2, 1, bias=False)
            >>> torch.equal(td.load_state_dict(layer.state_dict())["weight"], layer.weight)
            True
        """
        load_state(self, state_dict, strict, assign, from_flatten)
        return self

    def cat_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Concatenate all tensors into one.

        Args:
            dim: A dimension of the leaves, where the batch dimensions count too.
            sorted: ``True`` for alphabetical order, or the keys of all tensors in the order wanted.
            out: A tensor to write into.

        Raises:
            RuntimeError: If the tensors do not fit together, or ``sorted`` has other keys.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(b=torch.ones(1), a=torch.zeros(2))
            >>> td.cat_from_tensordict(sorted=True)
            tensor([0., 0., 1.])
        """
        leaves = _ordered(keyed_tensors(self, "cat_from_tensordict"), sorted)
        return join_leaves(torch.cat, leaves, dim, out=out)

    def stack_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Stack all tensors into one. The arguments are those of :meth:`cat_from_tensordict`."""
        leaves = _ordered(keyed_tensors(self, "stack_from_tensordict"), sorted)
        return join_leaves(torch.stack, leaves, dim, out=out)

    def cat_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Replace some entries by their concatenation, and return this container.

        If it fails, every entry is still there.

        Args:
            *keys: The entries to join.
            out_key: The key of the result, which may be one of ``keys``.
            dim: A dimension of the entries, where the batch dimensions count too.
            keep_entries: Do not remove the entries.

        Raises:
            KeyError: If one of ``keys`` is missing.
            RuntimeError: If the entries do not fit together, or a lock forbids the change.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict({"pos": torch.ones(2, 3), "vel": torch.ones(2, 1)}, batch_size=[2])
            >>> td.cat_tensors("pos", "vel", out_key="obs", dim=-1)
            TensorDict(batch_size=[2], fields={obs: f32[4]})
        """
        return self._join_entries(torch.cat, keys, out_key, dim, keep_entries)

    def stack_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Replace some entries by their stack. The arguments are those of :meth:`cat_tensors`."""
        return self._join_entries(torch.stack, keys, out_key, dim, keep_entries)

    def _join_entries(
        self,
        join: Callable[..., Any],
        keys: Sequence[NestedKey],
        out_key: NestedKey,
        dim: int,
        keep_entries: bool,
    ) -> Self:
        target = key_path(out_key)
        removed = [] if keep_entries else list(dict.fromkeys(map(key_path, keys)))
        joined = join([self.get(key, NO_DEFAULT) for key in keys], dim)
        if any(self._branch(path[:-1]).is_locked for path in removed):
            raise locked_error()
        # The result may lie inside an entry that it replaces, or hold the place of several.
        top = min([path for path in removed if target[: len(path)] == path], default=target)
        self.set(top, joined if top == target else {target[len(top) :]: joined})
        for path in removed:
            if path[: len(top)] != top and self._look_at(path) is not None:
                self.del_(path)
        return self


def _ordered(
    leaves: dict[tuple[str, ...], Tensor], order: bool | Sequence[NestedKey] | None
) -> dict[tuple[str, ...], Tensor]:
    if order is None or isinstance(order, bool):
        paths = sorted(leaves, key=".".join) if order else list(leaves)
    else:
        paths = [key_path(key) for key in order]
        if sorted(paths) != sorted(leaves):
            raise RuntimeError(
                f"The provided set of keys differs from the tensordict list of keys: {list(order)} "
                f"against {[shortest_key(path) for path in leaves]}."
            )
    return {path: leaves[path] for path in paths}
