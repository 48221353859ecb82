"""What a script is sent: the keys that it touches, what it relies on, and its steps."""

from __future__ import annotations

import json
from typing import Any

from tensordict_consolidate.store._catalog import Catalog
from tensordict_consolidate.store._records import Leaf
from tensordict_consolidate.store._rows import Runs
from tensordict_consolidate.store._server import Command

# Lua cannot pass many more to one command.
ARGUMENTS_PER_CALL = 2000


class StalePlanError(Exception):
    """The layout on the server is not the one that was planned on. Nothing was changed."""


def server_key(prefix: str, end: str) -> bytes:
    return (prefix + end).encode(errors="surrogateescape")


class Plan:
    """Collects one call of a script. Positions count from 1, as they do in Lua."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.steps: list[tuple[Any, ...]] = []
        self.nbytes = 0
        self.arguments: list[Any] = []
        self._keys = {"__version__": 1, "__keys__": 2}
        self._runs: dict[Runs, int] = {}
        self._guards: dict[int, str] = {}

    def key(self, end: str) -> int:
        return self._keys.setdefault(end, len(self._keys) + 1)

    def runs(self, runs: Runs) -> int:
        return self._runs.setdefault(runs, len(self._runs) + 1)

    def argument(self, *values: Any) -> int:
        """Add arguments, and return the position of the first. The plan itself comes before."""
        self.arguments += values
        return len(self.arguments) - len(values) + 2

    def rely_on(self, leaf: Leaf) -> None:
        self._guards[self.key(f"m:{leaf.name}")] = leaf.guard

    def command(self, script: str, layout: Catalog | None, **more: Any) -> Command:
        """Return the call. With ``layout``, it also relies on there being no other entries."""
        plan = {
            "guards": list(self._guards.items()),
            "runs": [runs.flat for runs in self._runs],
            "steps": self.steps,
            **more,
        }
        if layout is not None:
            plan |= {"version": layout.version, "count": len(layout.leaf_names)}
        text = json.dumps(plan, separators=(",", ":"), ensure_ascii=False)
        keys = [server_key(self.prefix, end) for end in self._keys]
        return ("EVAL", script, len(keys), *keys, server_key("", text), *self.arguments)
