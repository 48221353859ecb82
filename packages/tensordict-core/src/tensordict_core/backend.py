"""What a package needs to add a container or a storage format.

A backend derives from ``TensorDictBase`` and writes the methods of ``Storage``. Those methods, and
the kernels of ``Node``, start with an underscore because users of a container never call them.
"""

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    NoDefault,
    SizeLike,
    as_device,
    as_names,
    as_size,
)
from tensordict_core._cells import StoredCells
from tensordict_core._containers.dense_storage import allocate
from tensordict_core._containers.object_stores import FixedCells
from tensordict_core._containers.object_values import deep_copies, same_object
from tensordict_core._containers.objects import ObjectColumn
from tensordict_core._containers.remote import Remote
from tensordict_core._containers.view import IndexView
from tensordict_core._containers.wrapper import Wrapper
from tensordict_core._convert.attributes import describe_tensor
from tensordict_core._convert.build import register_dataclass_converter
from tensordict_core._dtensor import is_dtensor, local_part, spread_like
from tensordict_core._errors import MixedKindsError, blame, locked_error
from tensordict_core._index import Index, parse_index, whole
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._jagged import jagged_from_parts, jagged_parts, leaf_shape, nested_over
from tensordict_core._kinds import class_of
from tensordict_core._modules.parallel import FieldsForTorch, rebuilds_for_torch, took_tensors
from tensordict_core._move import Move, Names, names_or_none
from tensordict_core._node.kernels import Node, is_branch, move_entry
from tensordict_core._node.overlap import overlapping, overlaps_itself, window
from tensordict_core._node.pending import PendingEntries
from tensordict_core._node.protocol import ORDINARY, Entry, Packed, Parts, Storage, Stub
from tensordict_core._node.tree import (
    Kind,
    Level,
    build,
    can_replace_leaves,
    class_name,
    forget_block,
    is_dense_tensor,
    replace_leaves,
    restore_class,
    split,
)
from tensordict_core._pickle.trees import is_torch_save, name_of_class
from tensordict_core._registry import find_class, register_class
from tensordict_core._stored_names import moved_names
from tensordict_core._torch_private import (
    any_requires_grad,
    disabled_torch_function,
    foreach,
    in_forward_ad,
    in_transform,
    nested_sizes,
    no_subclass_dispatch,
    outside_modes,
    ragged_dim,
    row_count,
    runs_plainly,
    write_count,
)
from tensordict_core._transfer import BLOCKING, Transfer
from tensordict_core._upward import optional_import

__all__ = [
    "BLOCKING",
    "NO_DEFAULT",
    "ORDINARY",
    "DeviceLike",
    "Entry",
    "FieldsForTorch",
    "FixedCells",
    "Index",
    "IndexView",
    "Kind",
    "Level",
    "MixedKindsError",
    "Move",
    "Names",
    "NoDefault",
    "Node",
    "ObjectColumn",
    "Packed",
    "Parts",
    "PendingEntries",
    "Remote",
    "SizeLike",
    "Storage",
    "StoredCells",
    "Stub",
    "Transfer",
    "Wrapper",
    "allocate",
    "any_requires_grad",
    "as_device",
    "as_names",
    "as_size",
    "blame",
    "build",
    "can_replace_leaves",
    "class_name",
    "class_of",
    "deep_copies",
    "describe_tensor",
    "disabled_torch_function",
    "find_class",
    "foreach",
    "forget_block",
    "in_forward_ad",
    "in_transform",
    "is_branch",
    "is_dense_tensor",
    "is_dtensor",
    "is_torch_save",
    "jagged_from_parts",
    "jagged_parts",
    "leaf_shape",
    "local_part",
    "locked_error",
    "move_entry",
    "moved_names",
    "name_of_class",
    "names_or_none",
    "nested_over",
    "nested_sizes",
    "no_subclass_dispatch",
    "optional_import",
    "outside_modes",
    "overlapping",
    "overlaps_itself",
    "parse_index",
    "ragged_dim",
    "rebuilds_for_torch",
    "register_class",
    "register_dataclass_converter",
    "register_pytree",
    "replace_leaves",
    "restore_class",
    "row_count",
    "runs_plainly",
    "same_object",
    "split",
    "spread_like",
    "took_tensors",
    "whole",
    "window",
    "write_count",
]
