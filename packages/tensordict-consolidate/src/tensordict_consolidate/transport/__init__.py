"""Tensordicts between the ranks of a ``torch.distributed`` process group.

The methods of a tensordict that call these functions document their arguments.
"""

from tensordict_consolidate.transport._collectives import (
    all_gather,
    broadcast,
    gather_and_stack,
    scatter,
)
from tensordict_consolidate.transport._outline import RankMismatchError
from tensordict_consolidate.transport._pairs import from_remote_init, init_remote, recv, send
from tensordict_consolidate.transport._reductions import reduce

__all__ = [
    "RankMismatchError",
    "all_gather",
    "broadcast",
    "from_remote_init",
    "gather_and_stack",
    "init_remote",
    "recv",
    "reduce",
    "scatter",
    "send",
]
