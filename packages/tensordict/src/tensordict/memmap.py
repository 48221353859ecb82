"""Tensors and tensordicts in memory-mapped files."""

__all__ = []
