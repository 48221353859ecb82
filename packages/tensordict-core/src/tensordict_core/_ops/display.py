"""How a container prints, in a terminal and in a notebook."""

from __future__ import annotations

from tensordict_core._display.compact import compact
from tensordict_core._display.detailed import detailed, objects_text
from tensordict_core._display.html import html_tree
from tensordict_core._display.options import get_printoptions
from tensordict_core._display.outline import outline
from tensordict_core._node.kernels import Node


class Display(Node):
    """``repr`` and its HTML counterpart."""

    # The fields that a typed class keeps out of its text.
    _hidden_fields: tuple[str, ...] = ()

    def __repr__(self) -> str:
        if self._is_objects:
            return objects_text(self)
        options = get_printoptions()
        if not options["compact"]:
            return detailed(outline(self, options), options)
        return compact(outline(self, options), options)

    def _repr_html_(self) -> str | None:
        """Return a tree that folds, or ``None`` to have a notebook show the text."""
        options = get_printoptions()
        if self._is_objects or not (options["html"] and options["compact"]):
            return None
        return html_tree(outline(self, options), options)
