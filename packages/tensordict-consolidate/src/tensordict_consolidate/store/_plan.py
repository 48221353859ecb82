"""What a script is sent: the keys that it touches, what it relies on, and its steps."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tensordict_consolidate.store._catalog import Catalog
from tensordict_consolidate.store._records import Leaf
from tensordict_consolidate.store._rows import Runs
from tensordict_consolidate.store._scripts import READ, STAMP, TOKEN_LENGTH
from tensordict_consolidate.store._server import Command, Server, StoreError, StoreUnavailableError

# Lua cannot pass many more to one command.
ARGUMENTS_PER_CALL = 2000
_FIRST = Runs(np.array([0]), np.array([1]))


class StalePlanError(Exception):
    """The server no longer has what was planned on. Nothing was changed."""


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
        self._commands: list[Command] = []
        # By name, the key of each leaf's record and what it has to say.
        self.relied_on: dict[str, tuple[int, str]] = {}

    def key(self, end: str) -> int:
        return self._keys.setdefault(end, len(self._keys) + 1)

    def runs(self, runs: Runs) -> int:
        return self._runs.setdefault(runs, len(self._runs) + 1)

    def argument(self, *values: Any) -> int:
        """Add arguments, and return the position of the first. The plan itself comes before."""
        self.arguments += values
        return len(self.arguments) - len(values) + 2

    def rely_on(self, leaf: Leaf) -> None:
        self.relied_on[leaf.name] = (self.key(f"m:{leaf.name}"), leaf.guard)

    def ask(self, name: str, key: str, *arguments: Any) -> int:
        """Add a plain command to a read, and return the place of its reply."""
        self._commands.append((name, key, *arguments))
        # Those replies come last, and in reverse.
        return -len(self._commands)

    def ask_stamp(self) -> int:
        """Have a read give the token of the latest write, and return the place of that reply."""
        self.steps.append((self.key(STAMP), TOKEN_LENGTH, self.runs(_FIRST)))
        return len(self.steps) - 1

    def read(self, server: Server, layout: Catalog | None) -> list[Any]:
        """Return the replies to the steps and to the plain commands, from one atomic step."""
        commands = self._commands[::-1]
        plain = [(name, server_key(self.prefix, key), *rest) for name, key, *rest in commands]
        try:
            script = self.command(READ, layout, commands=[])
            gathered, *replies = server.run([script, *plain], nbytes=self.nbytes)
        except StoreError as error:
            if not plain or isinstance(error, StoreUnavailableError):
                raise
            # A full server refuses MULTI, and still runs a script that only reads.
            inner = [(name, self.key(key), *rest) for name, key, *rest in commands]
            script = self.command(READ, layout, commands=inner)
            gathered, *replies = server.run([script], nbytes=self.nbytes)
        if not isinstance(gathered, list):
            raise StalePlanError
        return gathered + replies

    def command(self, script: str, layout: Catalog | None, **more: Any) -> Command:
        """Return the call. With ``layout``, it also relies on there being no other entries."""
        plan = {
            "guards": list(self.relied_on.values()),
            "runs": [runs.flat for runs in self._runs],
            "steps": self.steps,
            **more,
        }
        if layout is not None:
            plan |= {"version": layout.version, "count": len(layout.leaf_names)}
        text = json.dumps(plan, separators=(",", ":"), ensure_ascii=False)
        keys = [server_key(self.prefix, end) for end in self._keys]
        return ("EVAL", script, len(keys), *keys, server_key("", text), *self.arguments)
