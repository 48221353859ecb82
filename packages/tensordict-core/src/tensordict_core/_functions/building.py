"""The class methods of ``TensorDict`` that build one, as functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict_core._arguments import DeviceLike, SizeLike
from tensordict_core._containers.dense import TensorDict

from_any = TensorDict.from_any
from_csv = TensorDict.from_csv
from_json = TensorDict.from_json
from_namedtuple = TensorDict.from_namedtuple
from_pandas = TensorDict.from_pandas
from_parquet = TensorDict.from_parquet
from_pytree = TensorDict.from_pytree
from_struct_array = TensorDict.from_struct_array
from_tuple = TensorDict.from_tuple
fromkeys = TensorDict.fromkeys


def from_dict(
    d: Mapping[Any, Any],
    *,
    auto_batch_size: bool | None = None,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: SizeLike | None = None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """Build a tensordict from the nested dictionary ``d``, without copying its tensors.

    The keywords and the errors are those of :meth:`TensorDict.from_dict`.

    Examples:
        >>> from tensordict import from_dict
        >>> from_dict({"n": {"x": [1, 2]}}, auto_batch_size=True).batch_size
        torch.Size([2])
    """
    return TensorDict.from_dict(
        d,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        names=names,
    )


def make_tensordict(
    input_dict: Mapping[Any, Any] | None = None,
    batch_size: SizeLike | None = None,
    device: DeviceLike | None = None,
    auto_batch_size: bool | None = None,
    **kwargs: Any,
) -> TensorDict:
    """Act as :func:`from_dict`, with entries that may also be given by keyword.

    Args:
        input_dict: Entries. They win over keywords of the same name.
        batch_size: The batch size.
        device: Where the tensors are moved to.
        auto_batch_size: Without ``batch_size``, take the longest shape that all entries start with.
        **kwargs: More entries.

    Raises:
        RuntimeError: If an entry does not start with ``batch_size``.
    """
    entries = kwargs if input_dict is None else {**kwargs, **input_dict}
    return from_dict(entries, batch_size=batch_size, device=device, auto_batch_size=auto_batch_size)
