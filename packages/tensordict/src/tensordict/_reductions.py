"""What the pickles of the PyPI release call to rebuild a container."""

from tensordict_core.compat import _make_td

__all__ = ["_make_td"]
