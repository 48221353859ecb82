"""Small tools that code written for the ``tensordict.utils`` module expects."""

from tensordict_core.utils._expanding import expand_as_right, expand_right
from tensordict_core.utils._parsing import parse_tensor_dict_string
from tensordict_core.utils._reports import logger, print_directory_tree, timeit
from tensordict_core.utils._vocabulary import (
    NUMPY_TO_TORCH_DTYPE_DICT,
    STORE_BACKENDS,
    TORCH_TO_NUMPY_DTYPE_DICT,
    CompatibleType,
    DeviceType,
    IndexType,
    convert_ellipsis_to_idx,
    get_json_backend,
    set_json_backend,
)

__all__ = [
    "NUMPY_TO_TORCH_DTYPE_DICT",
    "STORE_BACKENDS",
    "TORCH_TO_NUMPY_DTYPE_DICT",
    "CompatibleType",
    "DeviceType",
    "IndexType",
    "convert_ellipsis_to_idx",
    "expand_as_right",
    "expand_right",
    "get_json_backend",
    "logger",
    "parse_tensor_dict_string",
    "print_directory_tree",
    "set_json_backend",
    "timeit",
]
