"""What TorchRL asks about the registration with torch's pytree."""

from tensordict_core.compat import PYTREE_REGISTERED_TDS

__all__ = ["PYTREE_REGISTERED_TDS"]
