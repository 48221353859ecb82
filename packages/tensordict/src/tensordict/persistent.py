"""Tensordicts in HDF5 files."""

__all__ = []
