"""Tensordicts between the ranks of a ``torch.distributed`` process group."""

from tensordict_consolidate.transport._collectives import (
    all_gather,
    broadcast,
    gather_and_stack,
    scatter,
)
from tensordict_consolidate.transport._outline import RankMismatchError
from tensordict_consolidate.transport._pairs import (
    from_remote_init,
    init_remote,
    irecv,
    isend,
    recv,
)
from tensordict_consolidate.transport._reductions import all_reduce, reduce

__all__ = [
    "RankMismatchError",
    "all_gather",
    "all_reduce",
    "broadcast",
    "from_remote_init",
    "gather_and_stack",
    "init_remote",
    "irecv",
    "isend",
    "recv",
    "reduce",
    "scatter",
]
