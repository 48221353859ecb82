"""What TorchRL asks about the registration with torch's pytree."""

__all__ = []
