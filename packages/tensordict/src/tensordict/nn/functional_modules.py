"""What TorchRL's loop-based vmap imports."""

__all__ = []
