"""Stores pass between this project and the PyPI release."""

import torch

from support.stores import grid
from tensordict_consolidate.store import LazyStackedTensorDictStore, TensorDictStore
from tensordict_core import TensorDict

THEIR_SIDE = """
import sys, torch
from tensordict import NonTensorStack, TensorDict, TensorDictStore, lazy_stack
from tensordict import LazyStackedTensorDictStore as LazyStore

at = {"host": sys.argv[1], "port": int(sys.argv[2])}
def grid(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).float()

td = TensorDict({"a": grid(2, 3), "n": {"b": grid(2).int()}, "a.dot": grid(2), "s": "text"}, [2])
td["w"] = NonTensorStack("x", "y")
TensorDictStore.from_tensordict(td, td_id="their dense", **at)
TensorDictStore(batch_size=[3], td_id="their rows", **at)[1] = TensorDict(a=grid(2), s="row")
for dim in (0, 1):
    members = [TensorDict({"a": grid(3) + i, "h": grid(3, i + 1)}, [3]) for i in range(2)]
    LazyStore.from_lazy_stack(lazy_stack(members, dim), td_id=f"their lazy {dim}", **at)
LazyStore(count=2, stack_dim=1, inner_batch_size=[3], td_id="their set", **at)["a"] = grid(3, 2)

ours = TensorDictStore.from_store(td_id="our dense", **at)
assert (ours["n", "b"].tolist(), ours["s"]) == ([0, 1], "text")
ours["a"] = grid(2, 5).long()
"""


def test_stores_open_on_the_other_side(pypi_release, redis_address):
    def opened(td_id):
        return TensorDictStore.from_store(td_id=td_id, **redis_address)

    td = TensorDict({"a": grid(2, 3), "n": {"b": grid(2)}, "s": "text"}, [2])
    ours = td.to_store(td_id="our dense", **redis_address)
    pypi_release.run(THEIR_SIDE, redis_address["host"], str(redis_address["port"]))
    assert torch.equal(ours[1]["a"], torch.arange(5, 10))

    dense = opened("their dense")
    row = dense[1]
    assert (row["a"].tolist(), row["n", "b"], row["a.dot"]) == ([3, 4, 5], 1, 1)
    assert (row["s"], row["w"]) == ("text", "y")
    dense[0] = {"w": "new", "s": "other"}
    dense["a"] = grid(2)
    dense = opened("their dense")
    assert (dense["w"], dense["s"], dense["a"].tolist()) == (
        ["new", "y"],
        ["other", "text"],
        [0, 1],
    )

    rows = opened("their rows")
    rows[2] = TensorDict(a=grid(2) + 5)
    assert (rows["a"].tolist(), rows[1]["s"]) == ([[0, 0], [0, 1], [5, 6]], "row")

    for dim in (0, 1):
        lazy = opened(f"their lazy {dim}")
        assert type(lazy) is LazyStackedTensorDictStore
        assert torch.equal(lazy["a"], torch.stack([grid(3), grid(3) + 1], dim))
        assert torch.equal(lazy.get("h", as_list=True)[1], grid(3, 2))
    assert torch.equal(opened("their set")[:, 1]["a"], grid(3, 2)[:, 1])
