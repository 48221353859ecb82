"""Options, tests of kind, key helpers and small tools."""

from typing import TYPE_CHECKING

from torch.nn import Buffer

from tensordict._loading import on_first_use
from tensordict_core import (
    LinkedList,
    assert_allclose_td,
    assert_close,
    capture_non_tensor_stack,
    get_printoptions,
    is_bool,
    is_floating,
    is_inexact,
    is_integer,
    is_non_tensor,
    is_tensorclass,
    isin,
    lazy_legacy,
    list_to_stack,
    remove_duplicates,
    set_capture_non_tensor_stack,
    set_lazy_legacy,
    set_list_to_stack,
    set_printoptions,
)
from tensordict_core.compat import (
    _getitem_batch_size,
    _is_non_tensor,
    _LockedSchema,
    _maybe_correct_neg_dim,
    _shape,
    _unravel_key_to_tuple,
)
from tensordict_core.utils import (
    expand_as_right,
    expand_right,
    logger,
    print_directory_tree,
    timeit,
)
from tensordict_keys import NestedKey, unravel_key, unravel_key_list, unravel_key_to_tuple

if TYPE_CHECKING:
    from tensordict_consolidate import TensorDictFuture
else:
    __getattr__, __dir__ = on_first_use(__name__)

__all__ = [
    "Buffer",
    "LinkedList",
    "NestedKey",
    "TensorDictFuture",
    "_LockedSchema",
    "_getitem_batch_size",
    "_is_non_tensor",
    "_maybe_correct_neg_dim",
    "_shape",
    "_unravel_key_to_tuple",
    "assert_allclose_td",
    "assert_close",
    "capture_non_tensor_stack",
    "expand_as_right",
    "expand_right",
    "get_printoptions",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_non_tensor",
    "is_tensorclass",
    "isin",
    "lazy_legacy",
    "list_to_stack",
    "logger",
    "print_directory_tree",
    "remove_duplicates",
    "set_capture_non_tensor_stack",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "timeit",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
]
