"""The long form: a line for each tensor with its whole shape, and the values of objects."""

from __future__ import annotations

from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from tensordict_core._display.outline import Leaf, Level, Options, clipped, remainder
from tensordict_core._node.reading import flat_values
from tensordict_core._registry import containers
from tensordict_core._torch_private import is_view

_INDENT = "    "
_NEED_THE_TENSOR = ("show_grad", "show_is_contiguous", "show_is_view", "show_storage_size", "plain")
_COLUMN_WIDTH = 50


def detailed(level: Level, options: Options) -> str:
    """Return the text of a tree."""
    node = level.node
    if node._is_tensorclass:
        parts = _lines(level, "=", options)
    else:
        parts = [_braces("fields", _lines(level, ": ", options))]
    if level.is_stack:
        parts.append(_braces("exclusive_fields", _exclusive_lines(level, options)))
    if options["show_batch_size"]:
        parts.append(f"batch_size={node._batch_size}")
    if options["show_device"]:
        parts.append(f"device={node._device}")
    if options["show_is_shared"]:
        parts.append(f"is_shared={not node._remote and node.is_shared()}")
    if level.is_stack:
        parts.append(f"stack_dim={node._stack_dim}")
    if isinstance(node, containers.params):
        return f"{type(node).__name__}(params=TensorDict(\n{_block(parts)}))"
    return f"{type(node).__name__}(\n{_block(parts)})"


def objects_text(column: Any) -> str:
    """Return the text of a column of objects, which is the same in both forms."""
    name, size, device = type(column).__name__, column._batch_size, column._device
    if column._is_shared_object:
        return f"{name}(data={clipped(str(column.data))}, batch_size={size}, device={device})"
    # No row takes less than a character, so later rows are never seen.
    first_rows = column[tuple(slice(_COLUMN_WIDTH) for _ in size)] if size else column
    rows = clipped(str(first_rows.tolist()), _COLUMN_WIDTH)
    return f"{name}(\n{_block([rows, f'batch_size={size}', f'device={device}'])})"


def _block(parts: list[str]) -> str:
    return indent(",\n".join(parts), _INDENT)


def _braces(name: str, lines: list[str]) -> str:
    return f"{name}={{\n{_block(lines)}}}"


def _lines(level: Level, joint: str, options: Options) -> list[str]:
    lines = [clipped(key) + joint + _text(entry, options) for key, entry in level.entries.items()]
    return lines + remainder(level.omitted)


def _exclusive_lines(level: Level, options: Options) -> list[str]:
    lines = [
        f"{position} ->\n{_block(_lines(member, ': ', options))}"
        for position, member in level.exclusive.items()
    ]
    return lines + remainder(level.omitted_members)


def _text(entry: Level | Leaf | None, options: Options) -> str:
    if entry is None:
        return "None"
    if isinstance(entry, Level):
        return detailed(entry, options)
    stub = entry.stub
    if stub.dtype is None:
        return objects_text(entry.read())
    facts = {
        "show_shape": f"shape={stub.shape}",
        "show_field_device": f"device={stub.device}",
        "show_dtype": f"dtype={stub.dtype}",
        "show_field_is_shared": f"is_shared={_is_shared(entry.entry)}",
    }
    parts = [fact for option, fact in facts.items() if options[option]]
    is_readable = isinstance(entry.entry, Tensor) or -1 not in stub.shape
    if is_readable and any(options[option] for option in _NEED_THE_TENSOR):
        parts += _tensor_facts(entry.read(), options)
    return f"{stub.kind.__name__}({', '.join(parts)})"


def _is_shared(entry: object) -> bool:
    if not isinstance(entry, Tensor):
        return False
    stored = _storage_of(entry)
    return entry.is_cuda or (stored is not None and stored.is_shared())


def _storage_of(leaf: Tensor) -> torch.UntypedStorage | None:
    try:
        return (leaf.values() if leaf.layout is torch.jagged else leaf).untyped_storage()
    except NotImplementedError:  # A sparse tensor has none, nor has one inside vmap.
        return None


def _tensor_facts(leaf: Tensor, options: Options) -> list[str]:
    facts = []
    if options["show_grad"]:
        facts.append(f"requires_grad={leaf.requires_grad}")
    if options["show_is_contiguous"]:
        facts.append(f"is_contiguous={leaf.is_contiguous()}")
    if options["show_is_view"]:
        facts.append(f"is_view={is_view(leaf)}")
    if options["show_storage_size"] and (stored := _storage_of(leaf)) is not None:
        facts.append(f"storage_size={stored.nbytes()}")
    if options["plain"] and not leaf.is_meta:
        facts.append(_statistics(flat_values(leaf.detach().to_dense() if leaf.is_sparse else leaf)))
    return facts


def _statistics(values: Tensor) -> str:
    if not values.numel():
        return "[]"
    if not (values.is_floating_point() or values.is_complex()):
        return f"min={values.min().item()}, max={values.max().item()}"
    deviation = values.std().item() if values.numel() > 1 else float("nan")
    return f"mean={values.mean().item():.4g}, std={deviation:.4g}"
