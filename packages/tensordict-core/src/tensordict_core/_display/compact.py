"""The default form: each entry as its dtype and its feature dimensions, ``f32[3]``."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensordict_core._display.outline import Leaf, Level, Options, clipped, remainder
from tensordict_core._kinds import class_of
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor

_WIDTH = 80
_INDENT = "    "
_SHORT_WORDS = (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


class _Item(NamedTuple):
    """Some text, and the items in the braces that follow it, if any do."""

    text: str
    inside: list[_Item] | None = None


def compact(top: Level, options: Options) -> str:
    """Return the text of a tree, on one line if it fits."""
    head = f"{type(top.node).__name__}({', '.join([*attributes(top, options), 'fields='])}"
    fields = _Item(head, _items(top, options))
    if not (members := _exclusive_items(top, options)):
        return _laid_out(fields, "", ")")
    exclusive = _Item(", exclusive_fields=", members)
    if len(line := f"{_on_one_line(fields)}{_on_one_line(exclusive)})") <= _WIDTH:
        return line
    before, newline, last = _broken(fields, "", "").rpartition("\n")
    return before + newline + _laid_out(_Item(last + exclusive.text, members), "", ")")


def attributes(level: Level, options: Options) -> list[str]:
    """Return what is said of a container as a whole."""
    node, found = level.node, []
    if options["show_batch_size"]:
        found.append(f"batch_size={sizes(node._batch_size)}")
    if options["show_device"] and node._device is not None:
        found.append(f"device={node._device}")
    if level.is_stack:
        found.append(f"stack_dim={node._stack_dim}")
    return found


def branch_label(level: Level, parent: Level) -> str:
    """Return the class and the further batch dimensions of a container, where they are news."""
    expected = type(level.node) is containers.dense or (level.is_stack and parent.is_stack)
    further = level.node._batch_size[len(parent.node._batch_size) :]
    return ("" if expected else type(level.node).__name__) + (sizes(further) if further else "")


def leaf_label(leaf: Leaf | None, options: Options) -> str:
    """Return the dtype and feature dimensions of a tensor, or the type of an object."""
    if leaf is None:
        return "None"
    stub, holder = leaf.stub, leaf.holder
    if stub.dtype is None:
        return _object_label(leaf)
    skipped = 0 if issubclass(stub.kind, UnbatchedTensor) else len(holder._batch_size)
    label = (short_name(stub.dtype) if options["show_dtype"] else "") + sizes(stub.shape[skipped:])
    if holder._device is None and stub.device is not None and stub.device.type != "cpu":
        label += f"@{stub.device}"
    return label


def sizes(shape: Sequence[int]) -> str:
    """Return a shape without spaces."""
    return f"[{','.join(map(str, shape))}]"


def _object_label(leaf: Leaf) -> str:
    entry, holder = leaf.entry, leaf.holder
    while holder._stack_dim is not None:
        holder = holder._members()[0]
        entry = holder._describe(leaf.key)
    if type(entry) is containers.shared_object:
        return type(entry.data).__name__
    return class_of(entry).__name__


@functools.cache
def short_name(dtype: torch.dtype) -> str:
    """Return ``f32`` for ``torch.float32``, and so on."""
    name = str(dtype).removeprefix("torch.")
    for word, letter in _SHORT_WORDS:
        name = name.replace(word, letter)
    return name


def _items(level: Level, options: Options) -> list[_Item]:
    items = [
        _Item(f"{clipped(key)}: {branch_label(entry, level)}", _items(entry, options))
        if isinstance(entry, Level)
        else _Item(f"{clipped(key)}: {leaf_label(entry, options)}")
        for key, entry in level.entries.items()
    ]
    return [*items, *map(_Item, remainder(level.omitted))]


def _exclusive_items(level: Level, options: Options) -> list[_Item]:
    items = [_Item(f"{at}: ", _items(member, options)) for at, member in level.exclusive.items()]
    return [*items, *map(_Item, remainder(level.omitted_members))]


def _on_one_line(item: _Item) -> str:
    if item.inside is None:
        return item.text
    return f"{item.text}{{{', '.join([_on_one_line(part) for part in item.inside])}}}"


def _laid_out(item: _Item, indent: str, tail: str) -> str:
    """Return an item followed by ``tail``, on one line if both fit."""
    line = indent + _on_one_line(item) + tail
    return line if len(line) <= _WIDTH else _broken(item, indent, tail)


def _broken(item: _Item, indent: str, tail: str) -> str:
    if not item.inside:
        return indent + _on_one_line(item) + tail
    lines = [_laid_out(part, indent + _INDENT, ",") for part in item.inside[:-1]]
    last = _laid_out(item.inside[-1], indent + _INDENT, "}" + tail)
    return "\n".join([f"{indent}{item.text}{{", *lines, last])
