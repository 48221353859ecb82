"""Every common operation on every container, as benchmark jobs named ``container/operation``."""

import copy
import functools
import itertools
import pickle
from operator import setitem
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from support.workloads import path
from tensordict import TensorDict, TensorDictParams, TypedTensorDict, lazy_stack, tensorclass

ROWS = 16
BATCH = [ROWS, 4]
_serial = itertools.count()


def tree(batch, extra=0):
    """Four leaves on two levels, and ``extra`` more of unequal shapes, fifty to a level."""

    def leaf(*features):
        return torch.rand(*batch, *features)

    entries = {"x": leaf(5), "y": leaf(), "n": {"u": leaf(2, 3), "v": leaf(1)}}
    level = entries["n"]
    for at in range(extra):
        level = level.setdefault(f"d{at}", {}) if at % 50 == 49 else level
        level[f"k{at}"] = leaf(1 + at % 7)
    return entries


@tensorclass
class Inner:
    u: Tensor
    v: Tensor


@tensorclass
class Record:
    x: Tensor
    y: Tensor
    n: Inner
    label: str = "a caption"
    z: Tensor = None


class State(TypedTensorDict):
    x: Tensor
    y: Tensor
    n: TensorDict


def record(batch):
    entries = tree(batch)
    return Record(**{**entries, "n": Inner(**entries["n"], batch_size=batch)}, batch_size=batch)


CONTAINERS = {
    "small": lambda: TensorDict(tree(BATCH), BATCH),
    "large": lambda: TensorDict(tree(BATCH, 200), BATCH),
    "named": lambda: TensorDict(tree(BATCH, 8), BATCH, device="cpu", names=["env", "time"]),
    "locked": lambda: TensorDict(tree(BATCH, 30), BATCH, lock=True),
    "text": lambda: TensorDict({**tree([ROWS, 4096]), "label": "a caption"}, [ROWS, 4096]),
    "tensorclass": lambda: record(BATCH),
    "state": lambda: State(**tree(BATCH), batch_size=BATCH),
    "lazy": lambda: lazy_stack([TensorDict(tree([4], 8), [4]) for _ in range(ROWS)]),
    "params": lambda: TensorDictParams(TensorDict(tree(BATCH, 30), BATCH)),
    "mapped": lambda: TensorDict(tree(BATCH, 8), BATCH).memmap(path(f"mapped{next(_serial)}")),
    "packed": lambda: TensorDict(tree(BATCH, 30), BATCH).consolidate(),
}

# ``s`` holds another container of the same kind, and parts of it.
OPERATIONS = {
    "get": lambda td, s: td.get("x"),
    "get_nested": lambda td, s: td.get(("n", "u")),
    "get_missing": lambda td, s: td.get(("n", "none"), None),
    "contains": lambda td, s: ("n", "u") in td.keys(True),
    "set": lambda td, s: td.set("x", s.x),
    "set_inplace": lambda td, s: td.set("x", s.x, inplace=True),
    "set_": lambda td, s: td.set_("x", s.x),
    "set_at_": lambda td, s: td.set_at_("x", s.x0, 0),
    "set_at_tensor": lambda td, s: td.set_at_("x", s.x[:4], s.picks),
    "set_at_number": lambda td, s: td.set_at_(("n", "u"), 0.0, 0),
    "get_at": lambda td, s: td.get_at("x", 0),
    "set_and_pop": lambda td, s: td.set(("n", "v"), td.pop(("n", "v"))),
    "rename_key_": lambda td, s: td.rename_key_("x", "z").rename_key_("z", "x"),
    "keys": lambda td, s: list(td.keys()),
    "leaf_keys": lambda td, s: list(td.keys(True, True)),
    "sorted_keys": lambda td, s: td.sorted_keys,
    "items": lambda td, s: list(td.items()),
    "leaf_values": lambda td, s: list(td.values(True, True)),
    "is_empty": lambda td, s: td.is_empty(),
    "is_shared": lambda td, s: td.is_shared(),
    "is_memmap": lambda td, s: td.is_memmap(),
    "attributes": lambda td, s: (td.batch_size, td.device, td.ndim, td.names, td.is_locked),
    "requires_grad": lambda td, s: td.requires_grad,
    "select": lambda td, s: td.select("x", ("n", "u")),
    "exclude": lambda td, s: td.exclude("x", ("n", "u")),
    "empty": lambda td, s: td.empty(recurse=True),
    "copy": lambda td, s: td.copy(),
    "replace": lambda td, s: td.replace({"x": s.x}),
    "flatten_keys": lambda td, s: td.flatten_keys(),
    "to_dict": lambda td, s: td.to_dict(),
    "to_tensordict": lambda td, s: td.to_tensordict(),
    "update": lambda td, s: td.update(s.other),
    "update_some": lambda td, s: td.update(s.other, keys_to_update=["x", ("n", "u")]),
    "update_inplace": lambda td, s: td.update(s.other, inplace=True),
    "update_": lambda td, s: td.update_(s.other),
    "update_at_": lambda td, s: td.update_at_(s.row, 0),
    "index_int": lambda td, s: td[3],
    "index_slice": lambda td, s: td[2:9],
    "index_step": lambda td, s: td[::2],
    "index_two": lambda td, s: td[:, 1],
    "index_last": lambda td, s: td[..., -1],
    "index_list": lambda td, s: td[[1, 5, 2]],
    "index_range": lambda td, s: td[range(3)],
    "index_tensor": lambda td, s: td[s.picks],
    "index_pairs": lambda td, s: td[s.picks, s.picks % 4],
    "index_mask": lambda td, s: td[s.mask],
    "write_row": lambda td, s: setitem(td, 0, s.row),
    "write_slice": lambda td, s: setitem(td, slice(4), s.four),
    "write_tensor": lambda td, s: setitem(td, s.picks, s.four),
    "write_column": lambda td, s: setitem(td, (slice(None), 0), s.column),
    "write_scalar": lambda td, s: setitem(td, 0, 0),
    "write_mask": lambda td, s: setitem(td, s.mask, s.masked),
    "iterate": lambda td, s: list(iter(td)),
    "unbind": lambda td, s: td.unbind(0),
    "chunk": lambda td, s: td.chunk(4),
    "view": lambda td, s: td.view(-1),
    "reshape": lambda td, s: td.reshape(4, -1),
    "flatten": lambda td, s: td.flatten(0, 1),
    "unflatten": lambda td, s: td.unflatten(0, (4, 4)),
    "unsqueeze": lambda td, s: td.unsqueeze(0),
    "transpose": lambda td, s: td.transpose(0, 1),
    "permute": lambda td, s: td.permute(1, 0),
    "expand": lambda td, s: td.expand(3, *td.shape),
    "repeat": lambda td, s: td.repeat(2, 1),
    "gather": lambda td, s: td.gather(0, s.spread),
    "where": lambda td, s: td.where(s.mask, s.other),
    "masked_fill": lambda td, s: td.masked_fill(s.mask, 0),
    "masked_fill_": lambda td, s: td.masked_fill_(s.mask, 0),
    "stack": lambda td, s: torch.stack([td, s.other]),
    "stack_out": lambda td, s: torch.stack(s.rows, out=td),
    "cat": lambda td, s: torch.cat([td, s.other]),
    "lazy_stack": lambda td, s: lazy_stack([td, s.other]),
    "clone": lambda td, s: td.clone(),
    "contiguous": lambda td, s: td.contiguous(),
    "detach": lambda td, s: td.detach(),
    "data": lambda td, s: td.data,
    "to_same": lambda td, s: td.to("cpu"),
    "to_dtype": lambda td, s: td.to(torch.float64),
    "zeros_like": lambda td, s: torch.zeros_like(td),
    "new_zeros": lambda td, s: td.new_zeros(3, 4),
    "zero_": lambda td, s: td.zero_(),
    "add": lambda td, s: td + s.other,
    "mul_scalar": lambda td, s: td * 2.0,
    "lerp_": lambda td, s: td.lerp_(s.other, 0.5),
    "equal": lambda td, s: (td == s.other).all(),
    "addcmul_": lambda td, s: td.addcmul_(s.other, s.other, value=0.0),
    "greater": lambda td, s: td > 0.5,
    "mean": lambda td, s: td.mean(0),
    "sum_all": lambda td, s: td.sum(reduce=True),
    "apply": lambda td, s: td.apply(torch.neg),
    "apply_two": lambda td, s: td.apply(torch.add, s.other),
    "apply_keep": lambda td, s: td.apply(torch.neg, filter_empty=False),
    "named_apply": lambda td, s: td.named_apply(lambda key, leaf: leaf, nested_keys=True),
    "lock_unlock": lambda td, s: td.lock_().unlock_() if s.free else td.unlock_().lock_(),
    "tree_map": lambda td, s: pytree.tree_map(torch.neg, td),
    "vmap": lambda td, s: torch.vmap(lambda each: each.get("x") + 1)(td),
    "pickle": lambda td, s: pickle.loads(pickle.dumps(td)),
    "deepcopy": lambda td, s: copy.deepcopy(td),
    "state_dict": lambda td, s: td.state_dict(),
    "repr": lambda td, s: repr(td),
}


def build(container, operation):
    """Return the job, and no baseline. It has to run without gradients."""
    td, other = CONTAINERS[container](), CONTAINERS[container]()
    with torch.no_grad():
        parts = SimpleNamespace(
            other=other,
            free=not td.is_locked,
            x=other.get("x"),
            x0=other.get("x")[0],
            row=other[0],
            four=other[:4],
            column=other[:, 0],
            rows=list(other.unbind(0)),
            picks=torch.tensor([7, 1, 12, 2]),
            mask=(mask := torch.rand(td.shape) < 0.5),
            masked=other[mask],
            spread=torch.randint(ROWS, td.shape),
        )
    return functools.partial(OPERATIONS[operation], td, parts), None


# A lock forbids these.
_CHANGE_KEYS = {"set", "set_and_pop", "rename_key_", "update", "update_some"}
JOBS = {
    f"{container}/{operation}": functools.partial(build, container, operation)
    for container in CONTAINERS
    for operation in OPERATIONS
    if not (container in ("locked", "mapped", "packed") and operation in _CHANGE_KEYS)
}
