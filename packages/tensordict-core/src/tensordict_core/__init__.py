"""The tensordict container: a tree of tensors that acts as one tensor."""

import tensordict_core._interop.autograd
import tensordict_core._interop.collate
import tensordict_core._interop.operators  # noqa: F401 (lets td * tensor compile)
from tensordict_core._base import TensorCollection, TensorDictBase
from tensordict_core._containers.dense import TensorDict
from tensordict_core._containers.lazy import LazyStackedTensorDict
from tensordict_core._containers.non_tensor import (
    MetaData,
    NonTensorData,
    NonTensorDataBase,
    NonTensorStack,
)
from tensordict_core._containers.object_values import LinkedList
from tensordict_core._containers.params import TensorDictParams
from tensordict_core._containers.view import IndexView
from tensordict_core._convert.packing import PackLayout
from tensordict_core._display.options import get_printoptions, set_printoptions
from tensordict_core._functions.building import (
    from_any,
    from_csv,
    from_dict,
    from_json,
    from_namedtuple,
    from_pandas,
    from_parquet,
    from_pytree,
    from_struct_array,
    from_tuple,
    fromkeys,
    make_tensordict,
)
from tensordict_core._functions.closeness import assert_allclose_td, assert_close
from tensordict_core._functions.collation import collate
from tensordict_core._functions.dtypes import is_bool, is_floating, is_inexact, is_integer
from tensordict_core._functions.groups import group_by
from tensordict_core._functions.merging import merge_tensordicts
from tensordict_core._functions.sequences import pad, pad_sequence
from tensordict_core._functions.sets import isin, remove_duplicates
from tensordict_core._functions.unpadding import unpad_sequence
from tensordict_core._interop.module_functions import from_module, from_modules
from tensordict_core._interop.torch_functions import (
    cat,
    dense_stack_tds,
    lazy_stack,
    maybe_dense_stack,
    stack,
)
from tensordict_core._kinds import (
    default_is_leaf,
    is_leaf_nontensor,
    is_non_tensor,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict_core._options import (
    capture_non_tensor_stack,
    get_defaults_to_none,
    lazy_legacy,
    list_to_stack,
    set_capture_non_tensor_stack,
    set_get_defaults_to_none,
    set_lazy_legacy,
    set_list_to_stack,
)
from tensordict_core._unbatched import UnbatchedTensor

__all__ = [
    "IndexView",
    "LazyStackedTensorDict",
    "LinkedList",
    "MetaData",
    "NonTensorData",
    "NonTensorDataBase",
    "NonTensorStack",
    "PackLayout",
    "TensorCollection",
    "TensorDict",
    "TensorDictBase",
    "TensorDictParams",
    "UnbatchedTensor",
    "assert_allclose_td",
    "assert_close",
    "capture_non_tensor_stack",
    "cat",
    "collate",
    "default_is_leaf",
    "dense_stack_tds",
    "from_any",
    "from_csv",
    "from_dict",
    "from_json",
    "from_module",
    "from_modules",
    "from_namedtuple",
    "from_pandas",
    "from_parquet",
    "from_pytree",
    "from_struct_array",
    "from_tuple",
    "fromkeys",
    "get_defaults_to_none",
    "get_printoptions",
    "group_by",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_leaf_nontensor",
    "is_non_tensor",
    "is_tensor_collection",
    "is_tensorclass",
    "isin",
    "lazy_legacy",
    "lazy_stack",
    "list_to_stack",
    "make_tensordict",
    "maybe_dense_stack",
    "merge_tensordicts",
    "pad",
    "pad_sequence",
    "remove_duplicates",
    "set_capture_non_tensor_stack",
    "set_get_defaults_to_none",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "stack",
    "unpad_sequence",
]
