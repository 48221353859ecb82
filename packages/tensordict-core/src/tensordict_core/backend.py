"""What a package needs to add a container or a storage format.

A backend derives from ``TensorDictBase`` and writes the methods of ``Storage``. Those methods, and
the kernels of ``Node``, start with an underscore because users of a container never call them.

This module is all that typed and consolidate may use of core, besides its public names. A change to
anything in it raises their lower bound on core.
"""

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    NoDefault,
    SizeLike,
    as_device,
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
from tensordict_core._errors import ExclusiveKeysError, MixedKindsError
from tensordict_core._index import Index, parse_index, whole
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._jagged import leaf_shape, nested_over
from tensordict_core._kinds import class_of
from tensordict_core._modules.parallel import FieldsForTorch, rebuilds_for_torch, took_tensors
from tensordict_core._move import Move, Names, names_or_none
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.overlap import overlapping, overlaps_itself, window
from tensordict_core._node.pending import PendingEntries
from tensordict_core._node.protocol import ORDINARY, Entry, Parts, Stub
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
from tensordict_core._node.walks import levels, walk
from tensordict_core._node.writable import check_writable
from tensordict_core._pickle.leaves import bytes_to_pickle
from tensordict_core._pickle.trees import is_torch_save, name_of_class
from tensordict_core._registry import find_class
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
    row_count,
    runs_plainly,
    write_count,
)
from tensordict_core._transfer import Transfer
from tensordict_core._upward import optional_import

__all__ = [
    "NO_DEFAULT",
    "ORDINARY",
    "PRIVATE_MEMBERS",
    "DeviceLike",
    "Entry",
    "ExclusiveKeysError",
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
    "Parts",
    "PendingEntries",
    "Remote",
    "SizeLike",
    "StoredCells",
    "Stub",
    "Transfer",
    "Wrapper",
    "allocate",
    "any_requires_grad",
    "as_device",
    "as_size",
    "build",
    "bytes_to_pickle",
    "can_replace_leaves",
    "check_writable",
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
    "leaf_shape",
    "levels",
    "local_part",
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
    "rebuilds_for_torch",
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
    "walk",
    "whole",
    "window",
    "write_count",
]

_PROTOCOL = """
    _atomically _batch_size _check_at _data _declares _describe _device _directory _drop _entries
    _get _get_at _is_objects _is_tensorclass _keys _like _locked _names _outline _packed _parts _put
    _put_at _put_zeros _rebuild _remote _stack_dim _unset_fields _unwrapped
"""
_KERNELS = """
    _branch _copy _index _layout _leaves _look_at _lookup _map _members _named_leaves _read _rebatch
    _refill _snapshot
"""
_OPERATIONS = """
    _admit _adopt _all_keys _at _by_member _cells _check_batch_size _check_destinations
    _check_unlocked _check_write _checks_leaf_membership _columns _constructed _content _convert
    _deep_copy _dense_entries _fill _finds_nested_keys _first_rows _fitted _flat _hold _is_held
    _is_shared_object _joined _lock _locked_like _missing _model_of _move_entry _of _on_exit _origin
    _own_cells _parent _plan _plan_tensor _release _rename_dims _renames_keys _require
    _reshape_batch _rows _run _run_job _set_batch_size _set_names _set_path _settle _share_objects
    _stack _stack_lazily _stacked _take _take_over _takes_twins _tensordict _unpickle_block _update
    _wrap _write _write_rows _written
"""
# The private members of containers that a sibling may call or override.
PRIVATE_MEMBERS = frozenset(f"{_PROTOCOL} {_KERNELS} {_OPERATIONS}".split())
