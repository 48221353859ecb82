"""Devices, dtypes and kinds of memory."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    NoDefault,
    SizeLike,
    as_device,
    as_size,
)
from tensordict_core._convert.attributes import targets_of
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.sharing import view_of_objects
from tensordict_core._ops.admission import same_objects
from tensordict_core._ops.indexing import Indexing
from tensordict_core._ops.write_back import WriteBack
from tensordict_core._transfer import Transfer, as_tensors_report
from tensordict_keys import KeyPath

_HOST = torch.device("cpu")

CastFilter: TypeAlias = Callable[[KeyPath, Tensor], bool]
# These parse no argument, which for a small leaf is a tenth of the cost.
_QUICK_CASTS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.bfloat16: Tensor.bfloat16,
    torch.float16: Tensor.half,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
    torch.int64: Tensor.long,
}


class Device(Indexing, WriteBack):
    """Where the tensors are."""

    # A typed class can declare which leaves its casts touch.
    _cast_filter: CastFilter | None = None

    @property
    def device(self) -> torch.device | None:
        """The device that every entry is moved to, or ``None`` if each keeps its own."""
        return self._device

    @device.setter
    def device(self, value: DeviceLike | None) -> None:
        raise RuntimeError("device cannot be set. Use td.to(device), or clear_device_().")

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that all tensors share, or ``None``."""
        dtypes = {leaf.dtype for leaf in self._leaf_outlines()}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def is_cpu(self) -> bool:
        """Whether ``device`` is the CPU."""
        return self._device is not None and self._device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether ``device`` is a CUDA device."""
        return self._device is not None and self._device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether ``device`` is the meta device."""
        return self._device is not None and self._device.type == "meta"

    def is_floating_point(self) -> bool:
        """Tell whether every tensor has a floating-point dtype."""
        return all(leaf.dtype.is_floating_point for leaf in self._leaf_outlines())

    def _leaf_outlines(self) -> list[Any]:
        """Return the tensors, with stubs for those that are remote."""
        found = []
        for value in self._layout().values():
            if type(value) is not Tensor and isinstance(value, Device):
                found += value._leaf_outlines()
            elif value.dtype is not None:
                found.append(value)
        return found

    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool | None = None,
        memory_format: torch.memory_format | None = None,
        batch_size: SizeLike | None = None,
        other: Any = None,
        non_blocking_pin: bool = False,
        num_threads: int | None = None,
        inplace: bool = False,
        cast_filter: CastFilter | None = None,
    ) -> Self:
        """Return the tensors on another device, in another dtype, or both.

        A consolidated container changes device in one copy. The result is locked if this container
        is. A ``with`` block over it stores its changes here, in the old dtype and device.

        A tensor that needs no change is shared with the result. If there are non-tensor entries,
        rows stay whole: the result shares all its tensors and objects, or none.

        Args:
            *args: A device, a dtype, both, or a tensor that has them; then ``non_blocking``.
                Or the ``attrs()`` of another tree, which give each key its own.
            device: The device of the result.
            dtype: The dtype for every tensor, integers and booleans too.
            non_blocking: ``True`` never waits for the copies, and ``False`` waits for each. By
                default it waits once at the end, and only if the host could see them unfinished.
            memory_format: The memory format for the tensors of four or five dimensions.
            batch_size: The batch size of the result.
            other: A tensordict whose device, and dtype if it has just one, are taken.
            non_blocking_pin: Pin the tensors first, so that the copies overlap.
            num_threads: How many threads do that pinning.
            inplace: Replace the leaves of this container, and return it.
            cast_filter: Takes the key, as a tuple, and the tensor; says whether to cast it.

        Raises:
            TypeError: If an argument is none of these.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict(x=torch.zeros(2)).to("cpu", torch.float16)["x"].dtype
            torch.float16
        """
        for arg in args if other is None else (*args, other):
            if type(arg) is torch.dtype:
                dtype = arg
            elif isinstance(arg, bool):
                non_blocking = arg
            elif isinstance(arg, Device) and not arg._batch_size and (targets := targets_of(arg)):
                if device or dtype or memory_format or batch_size or cast_filter:
                    raise TypeError("With attrs(), to() takes only non_blocking and inplace.")
                result = self._following(targets, non_blocking)
                return self._become(result) if inplace else result._locked_like(self)
            elif isinstance(arg, (Tensor, Device)):
                device, dtype = arg.device, arg.dtype
            elif arg is None or isinstance(arg, (torch.device, str, int)):
                device = arg
            else:
                raise TypeError(f"to() takes a device, a dtype or a tensor, not {arg!r:.60}")
        target = None if device is None else as_device(device)
        if dtype is None and memory_format is None and target in (None, self._device):
            if batch_size is not None:
                self._set_batch_size(as_size(batch_size))
            return self._on_exit(None)
        source = self.pin_memory(num_threads) if non_blocking_pin else self
        result = source._converted(target, dtype, memory_format, non_blocking, cast_filter)
        if non_blocking_pin and result._locked and not self._locked:
            result._unlock()
        if batch_size is not None:
            result._set_batch_size(as_size(batch_size))
        if inplace:
            return self._become(result)
        return result._locked_like(self)._writing_back(self, same_objects, True)

    def _following(self, targets: dict[KeyPath, Any], non_blocking: bool | None) -> Self:
        """Give each leaf the device and the dtype that stand under its key, or under none."""
        transfer, source = Transfer(non_blocking), self._snapshot()
        paths = [tuple(p for p in path if type(p) is str) for path, _ in source._named_leaves()]
        wanted = iter([targets.get(path) or targets.get((), (None, None)) for path in paths])

        def convert(leaf: Tensor) -> Tensor:
            device, dtype = next(wanted)
            return leaf.to(device, dtype, device is not None and transfer.start(leaf, device))

        result = source._with_whole_rows(convert, None)
        transfer.finish()
        return result

    def _converted(
        self,
        device: torch.device | None,
        dtype: torch.dtype | None,
        memory_format: torch.memory_format | None,
        non_blocking: bool | None,
        cast_filter: CastFilter | None,
    ) -> Self:
        cast_filter = cast_filter or self._cast_filter
        if dtype is not None and not (device or memory_format or cast_filter):
            return self._with_whole_rows(_QUICK_CASTS.get(dtype) or (lambda leaf: leaf.to(dtype)))
        if (
            device
            and self._packed
            and dtype is None
            and memory_format is None
            and not is_compiling()
        ):
            moved: Self | None = self._packed.to(self, device, non_blocking is True)
            if moved is not None:
                return moved
        transfer, source = Transfer(non_blocking), self._snapshot()
        chosen, target = None, device and as_tensors_report(device)
        if cast_filter is not None and dtype is not None:
            paths = [
                (tuple(p for p in path if type(p) is str), t) for path, t in source._named_leaves()
            ]
            chosen = iter([cast_filter(path, leaf) for path, leaf in paths])

        only_to_host = dtype is None and memory_format is None and target == _HOST

        def convert(leaf: Tensor) -> Tensor:
            if only_to_host and leaf.is_cpu:
                return leaf
            wanted = dtype if chosen is None or next(chosen) else None
            overlaps = device is not None and transfer.start(leaf, device)
            if memory_format is not None and leaf.ndim in (4, 5):
                return leaf.to(target, wanted, overlaps, memory_format=memory_format)
            return leaf.to(target, wanted, overlaps)

        result = source._with_whole_rows(convert, device or NO_DEFAULT)
        transfer.finish()
        return result

    def _with_whole_rows(
        self,
        convert: Callable[[Tensor], Tensor],
        device: torch.device | NoDefault | None = NO_DEFAULT,
    ) -> Self:
        """Act as ``_map``, for a function that may return its argument.

        A write to a row of the result has to reach all of that row here, or none of it. So a tree
        with objects shares them if no tensor changed, and otherwise shares nothing.
        """
        source = self._snapshot()
        columns: list[Any] = []

        def note(column: Any) -> Any:
            columns.append(column)
            return column

        result = source._map(convert, device, note)
        if not columns:
            return result
        pairs = list(zip(source._leaves(), result._leaves(), strict=True))
        if all([new is old for old, new in pairs]):
            return source._map(lambda leaf: leaf, device, view_of_objects)
        own = iter([new.clone() if new is old else new for old, new in pairs])
        return source._map(partial(next, own), device)

    def cpu(self, **kwargs: Any) -> Self:
        """Act as ``to("cpu", **kwargs)``."""
        return self.to("cpu", **kwargs)

    def cuda(self, device: DeviceLike | None = None, **kwargs: Any) -> Self:
        """Act as ``to``, onto the given CUDA device or the current one."""
        index = torch.device("cuda", device) if isinstance(device, int) else device
        return self.to(index or "cuda", **kwargs)

    def clear_device_(self) -> Self:
        """Set ``device`` to ``None`` at every level. No tensor moves."""
        self._set_device(None)
        return self

    def auto_device_(self) -> Self:
        """Set ``device`` to the one that all tensors are on, or to ``None`` if there is none."""
        devices = {leaf.device for leaf in self._leaf_outlines()}
        if devices:
            self._set_device(devices.pop() if len(devices) == 1 else None)
        return self

    def _set_device(self, device: torch.device | None) -> None:
        self._device = device
        for value in self._layout().values():
            if type(value) is not Tensor and is_branch(value):
                value._set_device(device)

    def pin_memory(self, num_threads: int | None = None, inplace: bool = False) -> Self:
        """Return the tensors in pinned memory. A consolidated container stays one block.

        Args:
            num_threads: How many threads copy. By default, the calling one.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            RuntimeError: If there is no accelerator, or a tensor is not on the CPU.
        """
        pinned: Self | None = None if self._packed is None or inplace else self._packed.pin(self)
        if pinned is not None:
            return pinned
        if num_threads and num_threads > 1:
            with ThreadPoolExecutor(num_threads) as pool:
                copies = pool.map(Tensor.pin_memory, self._leaves())
                pinned = self._with_whole_rows(lambda _: next(copies))
        else:
            pinned = self._with_whole_rows(Tensor.pin_memory)
        return self._become(pinned) if inplace else pinned._locked_like(self)

    def pin_memory_(self, num_threads: int | None = 0) -> Self:
        """Act as ``pin_memory`` with ``inplace=True``."""
        return self.pin_memory(num_threads, inplace=True)

    def record_stream(self, stream: torch.Stream) -> Self:
        """Tell the allocator that ``stream`` uses every tensor that is on an accelerator."""
        for leaf in self._leaves():
            if not (leaf.is_cpu or leaf.is_meta):
                leaf.record_stream(stream)
        return self
