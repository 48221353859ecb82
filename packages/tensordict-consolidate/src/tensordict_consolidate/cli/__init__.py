"""The ``tensordict`` command."""

from tensordict_consolidate.cli._main import main

__all__ = ["main"]
