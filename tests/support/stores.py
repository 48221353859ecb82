"""What the tests of the Redis stores share."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from tensordict_core import NonTensorStack, TensorDict, lazy_stack


def grid(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)


def sample():
    nested = TensorDict({"b": grid(4, 3, 2, dtype=torch.int16)}, [4, 3, 2])
    words = NonTensorStack.from_list([[f"{i}{j}" for j in range(3)] for i in range(4)])
    entries = {"z": grid(4, 3, 5), "n": nested, "none": grid(4, 3, 0), "s": "same", "w": words}
    return TensorDict(entries, [4, 3], names=["row", None])


def ragged(stack_dim=0):
    members = [
        TensorDict({"a": grid(2, 3) + i, "n": {"h": grid(2, i) - i}, "s": f"s{i}"}, [2])
        for i in range(3)
    ]
    return lazy_stack(members, stack_dim)


def plain(td):
    """Everything that a tensordict holds, in order, as values that compare with ==."""
    found = [list(td.batch_size), td.names]
    for key, value in td._unwrapped()._entries().items():
        if isinstance(value, torch.Tensor):
            found.append((key, value.dtype, list(value.shape), value.tolist()))
        else:
            found.append((key, value.tolist() if td.is_non_tensor(key) else plain(value)))
    return found


def raw_client(address):
    import redis

    return redis.Redis(**address)


@contextlib.contextmanager
def traffic(address):
    """Count the bytes that the server moves in the block, and the round trips of this process."""
    from tensordict_consolidate.store import _server

    def moved():
        stats = client.info("stats")
        return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]

    client, seen = raw_client(address), SimpleNamespace()
    moved()
    first, before = moved(), moved()
    with mock.patch.object(_server, "_send", side_effect=_server._send) as send:
        yield seen
    seen.trips, seen.nbytes = send.call_count, moved() - before - (before - first)
