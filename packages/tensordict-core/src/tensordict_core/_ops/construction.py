"""Class methods that build a container from the containers of Python and NumPy."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

from torch import Size

from tensordict_core._arguments import DeviceLike, SizeLike
from tensordict_core._convert import build
from tensordict_core._convert.build import Batching, batching, strict_batching
from tensordict_core._convert.pytree import described
from tensordict_core._convert.structured import Array, is_struct_array, struct_fields
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._ops.admission import Admission
from tensordict_core._registry import containers
from tensordict_core._upward import consolidate_package
from tensordict_keys import NestedKey


class Construction(Admission):
    """The ``from_*`` methods. Each builds a dense tensordict, which the class then adopts."""

    @classmethod
    def _constructed(cls, dense: Any) -> Any:
        """Act as ``_adopt``, for new values. Unlike loaded data, these pass ``__post_init__``."""
        return cls._adopt(dense)

    @classmethod
    def _built(
        cls,
        fields: Mapping[Any, Any],
        how: Batching,
        device: DeviceLike | None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        return cast(Self, cls._constructed(build.build(fields, how, device, names)))

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any],
        *,
        auto_batch_size: bool | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """Build a tensordict from a nested dictionary, without copying its tensors.

        Values are converted as :meth:`from_any` does it. A number becomes a tensor, except under
        a ``batch_size`` with dimensions, where it stays an object that all rows share.

        Args:
            input_dict: The entries, under strings or tuples of strings.
            auto_batch_size: Give each level the longest shape that its entries start with.
                By default this is done if ``batch_dims`` is given.
            batch_size: The batch size. It wins over ``auto_batch_size``.
            device: Where the tensors are moved to.
            batch_dims: The most dimensions that a batch size found from the entries may have.
            names: The names of the batch dimensions.

        Raises:
            RuntimeError: If an entry does not start with ``batch_size``.
            TypeError: If ``input_dict`` is no mapping.
            ValueError: If both ``batch_size`` and ``batch_dims`` are given.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> data = {"x": torch.ones(2, 3), "id": ["a", "b"]}
            >>> TensorDict.from_dict(data, auto_batch_size=True)
            TensorDict(batch_size=[2], fields={id: NonTensorStack, x: f32[3]})
        """
        how = batching(batch_size, auto_batch_size, batch_dims)
        as_it_is = how.size is None and not how.is_auto and device is None and names is None
        if as_it_is and is_branch(input_dict):
            return cast(Self, cls._constructed(input_dict))
        fields = build.mapping_fields(input_dict, "from_dict")
        return cls._built(fields, how, device, names)

    def from_dict_instance(
        self,
        input_dict: Mapping[Any, Any],
        *,
        auto_batch_size: bool | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """Act as :meth:`from_dict`, but give each level the class that it has in this container.

        This undoes :meth:`to_dict` on a tree with typed levels. No value of this container is used.
        """
        how = batching(batch_size, auto_batch_size, batch_dims)
        fields = build.with_objects_of(self, build.mapping_fields(input_dict, "from_dict_instance"))
        return cast(Self, build.with_classes_of(self, build.build(fields, how, device, names)))

    @classmethod
    def from_any(
        cls,
        obj: Any,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
    ) -> Any:
        """Convert an object by its type, and likewise all that it contains.

        A mapping, a tuple, a dataclass instance, a structured array, a data frame or an open HDF5
        file becomes a tensordict. A list becomes a tensor if it is an array of numbers, and else a
        ``NonTensorStack``. Anything else is returned as it is.

        Args:
            obj: What to convert.
            auto_batch_size: As in :meth:`from_dict`, for an object that becomes a tensordict.
            batch_dims: Likewise.
            device: Likewise.
            batch_size: Likewise.

        Raises:
            ValueError: If the batch size is asked for in two ways, or ``obj`` contains itself.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict.from_any({"pair": (torch.ones(2), [1, 2])}, auto_batch_size=True)
            TensorDict(batch_size=[2], fields={pair: {0: f32[], 1: i64[]}})
        """
        if isinstance(obj, list):
            return build.from_values(obj)
        if build.is_data_frame(obj):
            sizing = {"auto_batch_size": auto_batch_size, "batch_dims": batch_dims}
            return cast(Any, cls).from_pandas(obj, device=device, batch_size=batch_size, **sizing)
        if (fields := build.fields_of(obj)) is None:
            return obj
        read = batching if isinstance(obj, Mapping) else strict_batching
        how = read(batch_size, auto_batch_size or batch_dims is not None, batch_dims)
        if "h5py" in sys.modules and isinstance(obj, sys.modules["h5py"].File):
            return cls._adopt(_over_file(obj, how, device))
        if is_struct_array(obj):
            how = _shaped_like(obj, how)
        return cls._built(fields, how, device)

    @classmethod
    def from_list(
        cls,
        input: Sequence[Any],
        *,
        auto_batch_size: bool | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
        lazy: bool | None = None,
    ) -> Self:
        """Stack rows, given as dictionaries or tensordicts, along a new first dimension.

        Args:
            input: The rows. Each passes through :meth:`from_dict`.
            auto_batch_size: As in :meth:`from_dict`.
            batch_size: The batch size of the result, which starts with the number of rows.
            device: As in :meth:`from_dict`.
            batch_dims: The most batch dimensions of the result, the new one included.
            names: The names of the batch dimensions of the result.
            lazy: Whether the stack is lazy. By default only if the rows differ in shapes or keys.

        Raises:
            ValueError: If ``batch_size`` does not start with the number of rows.

        Examples:
            >>> from tensordict import TensorDict
            >>> TensorDict.from_list([{"x": 1.0}, {"x": 2.0}])["x"]
            tensor([1., 2.])
        """
        how = batching(batch_size, auto_batch_size, batch_dims)
        if how.size is not None and how.size[:1] != (len(input),):
            raise ValueError(f"batch_size={list(how.size)} does not start with {len(input)} rows.")
        size = None if how.size is None else how.size[1:]
        each = Batching(size, how.is_auto, None if batch_dims is None else max(batch_dims - 1, 0))
        dense = containers.dense
        stack = (
            dense.maybe_dense_stack if lazy is None else dense.lazy_stack if lazy else dense.stack
        )
        result = stack([_row(row, each, device) for row in input], 0)
        if names is not None:
            result.names = names
        return cast(Self, cls._constructed(result))

    @classmethod
    def from_tuple(
        cls,
        obj: Sequence[Any],
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
    ) -> Self:
        """Build a tensordict with the keys ``"0"``, ``"1"`` and so on from the items of ``obj``.

        Args:
            obj: The items, which are converted as :meth:`from_any` does it.
            auto_batch_size: Give each level the longest shape that its entries start with.
            batch_dims: Do so, with at most this many dimensions.
            device: Where the tensors are moved to.
            batch_size: The batch size, in place of those two.

        Raises:
            TypeError: If ``batch_size`` comes with ``auto_batch_size`` or ``batch_dims``.
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        return cls._built(build.numbered(obj), how, device)

    @classmethod
    def from_namedtuple(
        cls,
        named_tuple: Any,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
    ) -> Self:
        """Build a tensordict from the fields of a named tuple, or of what ``torch.max`` returns.

        Args:
            named_tuple: The fields, which are converted as :meth:`from_any` does it.
            auto_batch_size: Give each level the longest shape that its entries start with.
            batch_dims: Do so, with at most this many dimensions.
            device: Where the tensors are moved to.
            batch_size: The batch size, in place of those two.

        Raises:
            TypeError: If it is no named tuple, or the batch size is asked for in two ways.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict.from_namedtuple(torch.tensor([3, 8]).max(0))["indices"]
            tensor(1)
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        return cls._built(build.named_fields(named_tuple), how, device)

    @classmethod
    def from_dataclass(
        cls,
        dataclass: Any,
        *,
        dest_cls: type | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        as_tensorclass: bool = False,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
    ) -> Any:
        """Build a tensordict from the fields of a dataclass instance.

        Args:
            dataclass: The instance.
            dest_cls: The tensorclass to build, with ``as_tensorclass``. By default a new one.
            auto_batch_size: As in :meth:`from_dict`.
            batch_dims: As in :meth:`from_dict`.
            as_tensorclass: Return a tensorclass, which takes ``tensordict-typed``.
            device: As in :meth:`from_dict`.
            batch_size: As in :meth:`from_dict`.

        Raises:
            TypeError: If it is no such instance, if the batch size is asked for in two ways, or
                if ``dest_cls`` comes without ``as_tensorclass``.

        Examples:
            >>> from dataclasses import make_dataclass
            >>> from tensordict import TensorDict
            >>> Point = make_dataclass("Point", ["x", "y"])
            >>> TensorDict.from_dataclass(Point(1.0, 2.0))["y"]
            tensor(2.)
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        if as_tensorclass:
            return build.dataclass_converter()(
                dataclass,
                dest_cls=dest_cls,
                auto_batch_size=how.is_auto,
                batch_dims=batch_dims,
                device=device,
                batch_size=batch_size,
            )
        if dest_cls is not None:
            raise TypeError("dest_cls names a tensorclass, so it needs as_tensorclass=True.")
        return cls._built(build.dataclass_fields(dataclass), how, device)

    @classmethod
    def from_struct_array(
        cls,
        struct_array: Array,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
    ) -> Self:
        """Build a tensordict over a structured array, whose shape is the default batch size.

        A field of numbers shares the array's memory if torch can view it, and is copied if it is
        misaligned, read-only or in another byte order. Any other field becomes one object per row.

        Args:
            struct_array: A NumPy array with named fields.
            auto_batch_size: Give each level the longest shape that its entries start with.
            batch_dims: Do so, with at most this many dimensions.
            device: Where the tensors are moved to.
            batch_size: The batch size, in place of those two.

        Raises:
            TypeError: If the array has no fields, or the batch size is asked for in two ways.

        Examples:
            >>> import numpy as np
            >>> from tensordict import TensorDict
            >>> records = np.array([(1, 0.5), (2, 1.5)], dtype=[("id", "i4"), ("x", "f4")])
            >>> TensorDict.from_struct_array(records)
            TensorDict(batch_size=[2], fields={id: i32[], x: f32[]})
        """
        if not is_struct_array(struct_array):
            raise TypeError("from_struct_array expects a NumPy array with named fields.")
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        return cls._built(struct_fields(struct_array), _shaped_like(struct_array, how), device)

    @classmethod
    def from_pytree(
        cls,
        pytree: Any,
        *,
        batch_size: SizeLike | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Any:
        """Build a tensordict from which :meth:`to_pytree` rebuilds a nest of Python containers.

        Each list, tuple, dictionary or deque describes itself as text, in the entry
        ``"_pytree_type"``, so the result can be stored without a pickle.

        Args:
            pytree: The nest. Its arrays become tensors. So do its Python numbers, without loss, and
                they come back as numbers. Any other leaf becomes a non-tensor entry.
            batch_size: The batch size.
            auto_batch_size: Without ``batch_size``, take the longest shape that the leaves share.
            batch_dims: Do so, with at most this many dimensions.

        Raises:
            ValueError: If both ``batch_size`` and ``batch_dims`` are given.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> (TensorDict.from_pytree([torch.ones(1), {7: torch.ones(1)}]) * 2).to_pytree()
            [tensor([2.]), {7: tensor([2.])}]
        """
        fields = described(pytree)
        if not isinstance(fields, dict):
            return fields
        how = batching(batch_size, auto_batch_size or None, batch_dims)
        return cls._built(fields, how, None)

    @classmethod
    def fromkeys(cls, keys: Iterable[NestedKey], value: Any = 0) -> Self:
        """Build a tensordict without batch dimensions that has ``value`` under every key.

        Args:
            keys: The keys, which may be nested.
            value: A number gives each key its own tensor. A tensor is shared by all keys.

        Raises:
            KeyError: If a key is not valid.
        """
        return cast(Self, cls._constructed(containers.dense(dict.fromkeys(keys, value))))


def _shaped_like(records: Array, how: Batching) -> Batching:
    return how._replace(size=Size(records.shape)) if how.size is None and not how.is_auto else how


def _over_file(file: object, how: Batching, device: DeviceLike | None) -> Any:
    td = consolidate_package().PersistentTensorDict(group=file, batch_size=how.size, device=device)
    return td.auto_batch_size_(how.max_dims) if how.is_auto else td


def _row(row: Any, how: Batching, device: DeviceLike | None) -> Any:
    if not isinstance(row, Node):
        return build.build(build.mapping_fields(row, "from_list"), how, device)
    own: Any = row if device is None else cast(Any, row).to(device)
    if how.is_auto:
        return own._copy().auto_batch_size_(how.max_dims)
    if how.size is not None and how.size != own._batch_size:
        own = own._copy()
        own.batch_size = how.size
    return own
