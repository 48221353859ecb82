"""The module-level functions that build, pad, merge and compare tensordicts."""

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

__all__ = [
    "assert_allclose_td",
    "assert_close",
    "collate",
    "from_any",
    "from_csv",
    "from_dict",
    "from_json",
    "from_namedtuple",
    "from_pandas",
    "from_parquet",
    "from_pytree",
    "from_struct_array",
    "from_tuple",
    "fromkeys",
    "get_printoptions",
    "group_by",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "isin",
    "make_tensordict",
    "merge_tensordicts",
    "pad",
    "pad_sequence",
    "remove_duplicates",
    "set_printoptions",
    "unpad_sequence",
]
