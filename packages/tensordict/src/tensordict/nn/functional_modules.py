"""What TorchRL's loop-based vmap imports."""

from tensordict_core.compat import _exclude_td_from_pytree

__all__ = ["_exclude_td_from_pytree"]
