"""Reads the printed form of a tensordict back."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core import TensorDict
from tensordict_core._display.compact import short_name

_DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    for name in (str(dtype), short_name(dtype))
}
_SIZES = r"\[([\d, ]*)\]"
_DEVICE = r"(\w+(?::\d+)?)"
_KEY = r"([^\n]*?): "
_COMPACT_HEAD = rf"\w+\(batch_size={_SIZES}(?:, device={_DEVICE})?(?:, stack_dim=\d+)?, fields=\{{"
_COMPACT_LEVEL = rf"\w*(?:{_SIZES})?\{{"
_COMPACT_LEAF = rf"(\w+){_SIZES}(?:@{_DEVICE})?"
_LONG_HEAD = r"\w+\(\s*fields=\{"
_LONG_TAIL = (
    rf",\s*(?:exclusive_fields=\{{\s*\}},\s*)?batch_size=torch\.Size\({_SIZES}\),"
    rf"\s*device={_DEVICE},\s*is_shared=\w+(?:,\s*stack_dim=\d+)?\)"
)
_LONG_LEAF = (
    rf"\w+\(\s*shape=torch\.Size\({_SIZES}\),\s*device={_DEVICE},\s*dtype=([\w.]+),"
    r"\s*is_shared=\w+\)"
)


def parse_tensor_dict_string(s: str) -> TensorDict:
    """Return a tensordict of zeros with the keys, shapes, dtypes and devices of a printed one.

    Args:
        s: What ``repr`` gave, with the default print options or with ``compact=False``.

    Raises:
        ValueError: If the text is cut short, or shows anything but tensors and nested levels.

    Examples:
        >>> from tensordict import parse_tensor_dict_string
        >>> td = parse_tensor_dict_string("TensorDict(batch_size=[2], fields={arm: {pos: f32[3]}})")
        >>> td["arm", "pos"].shape
        torch.Size([2, 3])
    """
    text = _Text(s)
    if head := text.take(_COMPACT_HEAD):
        result = _compact_level(text, _size(head[1]), head[2])
        text.expect(r"\)")
    else:
        text.expect(_LONG_HEAD)
        result = _long_level(text)
    text.expect(r"\Z")
    return result


class _Text:
    """Some text, and how far it has been read."""

    def __init__(self, content: str) -> None:
        self.content, self.position = content, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*+{pattern}").match(self.content, self.position)
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise ValueError(
            "Expected the whole printed form of a tensordict that holds only tensors, but cannot "
            f"read {self.content[self.position :].lstrip()[:40]!r} at character {self.position}."
        )


def _compact_level(text: _Text, size: Size, device: str | None) -> TensorDict:
    entries: dict[str, Any] = {}
    while not text.take(r"\}"):
        key = text.expect(_KEY)[1]
        if level := text.take(_COMPACT_LEVEL):
            entries[key] = _compact_level(text, size + _size(level[1]), device)
        else:
            dtype, shape, place = text.expect(_COMPACT_LEAF).groups()
            entries[key] = _zeros(key, size + _size(shape), dtype, place or device or "cpu")
        text.take(",")
    return TensorDict(entries, size, device)


def _long_level(text: _Text) -> TensorDict:
    entries: dict[str, Any] = {}
    while not text.take(r"\}"):
        key = text.expect(_KEY)[1]
        if text.take(_LONG_HEAD):
            entries[key] = _long_level(text)
        else:
            shape, place, dtype = text.expect(_LONG_LEAF).groups()
            entries[key] = _zeros(key, _size(shape), dtype, place)
        text.take(",")
    size, device = text.expect(_LONG_TAIL).groups()
    return TensorDict(entries, _size(size), None if device == "None" else device)


def _size(text: str | None) -> Size:
    return Size(map(int, re.findall(r"\d+", text or "")))


def _zeros(key: str, shape: Size, dtype: str, device: str) -> Tensor:
    if dtype not in _DTYPES:
        raise ValueError(f"The entry {key!r} is no tensor: {dtype!r} is not a dtype.")
    return torch.zeros(shape, dtype=_DTYPES[dtype], device=device)
