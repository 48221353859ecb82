"""Runs a function over the rows of a tensordict in a pool of local processes."""

from tensordict_consolidate.workers._map import iterate_chunks, map_chunks

__all__ = ["iterate_chunks", "map_chunks"]
