"""Small tools that code written for the ``tensordict.utils`` module expects."""

from tensordict_core.utils._expanding import expand_as_right, expand_right
from tensordict_core.utils._reports import logger, print_directory_tree, timeit

__all__ = ["expand_as_right", "expand_right", "logger", "print_directory_tree", "timeit"]
