"""Trees of tensors that share batch dimensions: an independent implementation of the API.

This package only re-exports. ``memmap`` and ``tensorclass`` are each a module and a function:
both modules are loaded here, so that no later import can put one in its function's place.
"""

from typing import TYPE_CHECKING

from tensordict import _loading
from tensordict import base as base
from tensordict import utils as utils
from tensordict.tensorclass import tensorclass
from tensordict_core import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorDataBase,
    NonTensorStack,
    TensorCollection,
    TensorDict,
    TensorDictBase,
    TensorDictParams,
    UnbatchedTensor,
    assert_allclose_td,
    assert_close,
    capture_non_tensor_stack,
    cat,
    collate,
    default_is_leaf,
    dense_stack_tds,
    from_any,
    from_dict,
    from_module,
    from_modules,
    from_namedtuple,
    from_pytree,
    from_struct_array,
    from_tuple,
    fromkeys,
    get_defaults_to_none,
    get_printoptions,
    is_bool,
    is_floating,
    is_inexact,
    is_integer,
    is_leaf_nontensor,
    is_non_tensor,
    is_tensor_collection,
    is_tensorclass,
    lazy_legacy,
    lazy_stack,
    list_to_stack,
    make_tensordict,
    maybe_dense_stack,
    merge_tensordicts,
    pad,
    pad_sequence,
    set_capture_non_tensor_stack,
    set_get_defaults_to_none,
    set_lazy_legacy,
    set_list_to_stack,
    set_printoptions,
    stack,
    unpad_sequence,
)
from tensordict_keys import (
    KEY_SEPARATOR,
    NestedKey,
    unravel_key,
    unravel_key_list,
    unravel_key_to_tuple,
)
from tensordict_typed import TensorClass, TypedTensorDict, from_dataclass

if TYPE_CHECKING:
    from tensordict import nn as nn
    from tensordict.memmap import memmap
    from tensordict_consolidate import (
        LazyStackedTensorDictStore,
        MemoryMappedTensor,
        PersistentTensorDict,
        TensorDictFuture,
        TensorDictStore,
        from_consolidated,
        from_h5,
        from_safetensors,
        load,
        load_memmap,
        save,
        to_safetensors,
    )
    from tensordict_core.nn import as_tensordict_module
else:
    from tensordict import memmap

    del memmap
    __getattr__, __dir__ = _loading.on_first_use(
        __name__, nn="tensordict.nn", as_tensordict_module="tensordict.nn"
    )

__version__ = "0.15.7+mono.1"

__all__ = [
    "KEY_SEPARATOR",
    "LazyStackedTensorDict",
    "LazyStackedTensorDictStore",
    "MemoryMappedTensor",
    "MetaData",
    "NestedKey",
    "NonTensorData",
    "NonTensorDataBase",
    "NonTensorStack",
    "PersistentTensorDict",
    "TensorClass",
    "TensorCollection",
    "TensorDict",
    "TensorDictBase",
    "TensorDictFuture",
    "TensorDictParams",
    "TensorDictStore",
    "TypedTensorDict",
    "UnbatchedTensor",
    "__version__",
    "as_tensordict_module",
    "assert_allclose_td",
    "assert_close",
    "capture_non_tensor_stack",
    "cat",
    "collate",
    "default_is_leaf",
    "dense_stack_tds",
    "from_any",
    "from_consolidated",
    "from_dataclass",
    "from_dict",
    "from_h5",
    "from_module",
    "from_modules",
    "from_namedtuple",
    "from_pytree",
    "from_safetensors",
    "from_struct_array",
    "from_tuple",
    "fromkeys",
    "get_defaults_to_none",
    "get_printoptions",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_leaf_nontensor",
    "is_non_tensor",
    "is_tensor_collection",
    "is_tensorclass",
    "lazy_legacy",
    "lazy_stack",
    "list_to_stack",
    "load",
    "load_memmap",
    "make_tensordict",
    "maybe_dense_stack",
    "memmap",
    "merge_tensordicts",
    "pad",
    "pad_sequence",
    "save",
    "set_capture_non_tensor_stack",
    "set_get_defaults_to_none",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "stack",
    "tensorclass",
    "to_safetensors",
    "unpad_sequence",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
]
