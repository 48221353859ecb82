"""Nested keys: what one is, and everything that can be decided from keys alone."""

from tensordict_keys._comparing import Diff, MergeConflictError, diff, merge
from tensordict_keys._dicts import (
    exclude_keys,
    flatten_keys,
    get_entry,
    rename_keys,
    select_keys,
    set_entry,
    unflatten_keys,
)
from tensordict_keys._joining import join_keys, split_keys
from tensordict_keys._key import (
    KEY_SEPARATOR,
    KeyPath,
    NestedKey,
    is_key,
    key_path,
    shortest_key,
    unravel_key,
    unravel_key_list,
    unravel_key_to_tuple,
)
from tensordict_keys._missing import missing_key_error, suggest_spelling
from tensordict_keys._patterns import KeyPattern, expand_patterns
from tensordict_keys._renaming import plan_renames
from tensordict_keys._tree import KeyTree, find_overlap, key_tree

__all__ = [
    "KEY_SEPARATOR",
    "Diff",
    "KeyPath",
    "KeyPattern",
    "KeyTree",
    "MergeConflictError",
    "NestedKey",
    "diff",
    "exclude_keys",
    "expand_patterns",
    "find_overlap",
    "flatten_keys",
    "get_entry",
    "is_key",
    "join_keys",
    "key_path",
    "key_tree",
    "merge",
    "missing_key_error",
    "plan_renames",
    "rename_keys",
    "select_keys",
    "set_entry",
    "shortest_key",
    "split_keys",
    "suggest_spelling",
    "unflatten_keys",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
]
