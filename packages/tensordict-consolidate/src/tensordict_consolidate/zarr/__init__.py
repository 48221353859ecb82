"""Zarr stores, through zarr."""

from tensordict_consolidate.zarr._store import ZarrStore

__all__ = ["ZarrStore"]
