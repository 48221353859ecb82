"""How a container comes apart as a pytree, and how it is put together again."""
