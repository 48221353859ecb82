"""The tree that a notebook shows. It folds through ``<details>``, so it needs no script.

All text passes through ``_tag``, which escapes it. Colours are inherited, to suit any theme.
"""

from __future__ import annotations

import reprlib
from html import escape

from tensordict_core._display.compact import attributes, branch_label, leaf_label
from tensordict_core._display.outline import Leaf, Level, Options, clipped, remainder
from tensordict_core._node.kernels import Node

_PAGE = "font-family:monospace;line-height:1.5;text-align:left"
_LIST = "list-style:none;margin:0 0 0 0.3em;padding-left:1.2em;border-left:1px solid #8886"
_FAINT = "opacity:0.7"
# A nested level starts folded if it lies this deep, or has more entries than this.
_FOLDED_DEPTH = 2
_FOLDED_SIZE = 20
_PREVIEW_WIDTH = 60


def html_tree(top: Level, options: Options) -> str:
    """Return a fragment of HTML."""
    facts = attributes(top, options)
    if top.node._names is not None:
        facts.append(f"names={list(top.node._names)}")
    title = f"{_tag('b', type(top.node).__name__)} {_faint(', '.join(facts))}"
    return f'<div style="{_PAGE}">{_fold(title, _rows(top, options), is_open=True)}</div>'


def _tag(name: str, text: str, style: str = "") -> str:
    opening = f'{name} style="{style}"' if style else name
    return f"<{opening}>{escape(clipped(text))}</{name}>"


def _faint(text: str) -> str:
    return _tag("span", text, _FAINT)


def _fold(title: str, rows: list[str], *, is_open: bool) -> str:
    items = "".join(f"<li>{row}</li>" for row in rows)
    return (
        f"<details{' open' if is_open else ''}>"
        f'<summary style="display:list-item;cursor:pointer">{title}</summary>'
        f'<ul style="{_LIST}">{items}</ul></details>'
    )


def _rows(level: Level, options: Options) -> list[str]:
    rows = [
        _branch(key, entry, level, options)
        if isinstance(entry, Level)
        else f"{_tag('span', f'{key}:')} {_faint(leaf_label(entry, options) + _preview(entry))}"
        for key, entry in level.entries.items()
    ]
    rows += map(_faint, remainder(level.omitted))
    for position, member in level.exclusive.items():
        title = _tag("i", f"only in member {position}")
        rows.append(_fold(title, _rows(member, options), is_open=False))
    return [*rows, *map(_faint, remainder(level.omitted_members))]


def _branch(key: str, level: Level, parent: Level, options: Options) -> str:
    count = len(level.entries) + level.omitted
    summary = f"{branch_label(level, parent)} ({count} {'entry' if count == 1 else 'entries'})"
    is_open = level.depth < _FOLDED_DEPTH and count <= _FOLDED_SIZE
    title = f"{_tag('b', key)} {_faint(summary.lstrip())}"
    return _fold(title, _rows(level, options), is_open=is_open)


def _preview(leaf: Leaf | None) -> str:
    """Return the start of the objects of a column that is in memory."""
    if leaf is None or not isinstance(leaf.entry, Node):
        return ""
    column = leaf.read()
    values = column.data if column._is_shared_object else column._flat()
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = _PREVIEW_WIDTH
    return f" = {clipped(shortener.repr(values), _PREVIEW_WIDTH)}"
