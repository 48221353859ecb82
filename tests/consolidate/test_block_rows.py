"""Scattered rows of a large block are read and written as those of any tensordict."""

import tracemalloc

import pytest
import torch

from support.blocks import grid, plain
from tensordict import TensorDict
from tensordict_consolidate.block import packed, rows


@pytest.fixture(autouse=True)
def every_block_is_large(monkeypatch):
    monkeypatch.setattr(packed, "MIN_BLOCK_BYTES", 0)


def buffer(count=6, start=0):
    deep = TensorDict(z=grid(count, 2, 3, dtype=torch.int16, start=start), batch_size=[count, 2])
    leaves = {"a": grid(count, 3, start=start), "b": grid(count, 3, start=start + 50)}
    flags = grid(count, start=start) % 3 == 0
    return TensorDict({**leaves, "n": {"done": flags, "deep": deep}}, [count], names=["t"])


CHANGES = {
    "unread": lambda td: None,
    "read": plain,
    "moved": lambda td: td.share_memory_(),
    "pointed_elsewhere": lambda td: setattr(td["a"], "data", grid(6, 3, start=9)),
    "renamed": lambda td: setattr(td["n", "deep"], "names", ["t", "inner"]),
    "needs_grad": lambda td: td["b"].requires_grad_(),
}
INDICES = [[4, 0, 2], [-1, 3, -6], [1, 5, 1], [0, 6, 1], [0, -7, 1]]
SOURCES = {
    "fitting": lambda td: buffer(3, 100),
    "strided": lambda td: buffer(6, 100)[::2],
    "own_rows": lambda td: td[1:4].detach(),
    "fewer_keys": lambda td: buffer(3, 100).exclude("a"),
    "more_keys": lambda td: buffer(3, 100).set("new", grid(3)),
    "other_dtype": lambda td: buffer(3, 100).set("b", grid(3, 3, dtype=torch.int32)),
    "broadcast": lambda td: buffer(3, 100).update({"a": grid(3, 1), "b": grid(3, 1)}),
    "wrong_shape": lambda td: buffer(3, 100).set(("n", "done"), torch.ones(3, 2, dtype=torch.bool)),
    "wrong_rows": lambda td: buffer(2, 100),
}


def outcome(action):
    try:
        return action()
    except (IndexError, RuntimeError) as error:
        return type(error)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_rows_are_read_as_from_a_plain_tensordict(index, change):
    found = []
    for td in (buffer().lock_(), buffer().consolidate()):
        td[torch.tensor([0])]
        CHANGES[change](td)
        td["a"].add_(1)
        found.append(outcome(lambda td=td: plain(td[torch.tensor(index)])))
    assert found[0] == found[1]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("source", SOURCES)
def test_rows_are_written_as_into_a_plain_tensordict(source, change):
    found = []
    for td in (buffer().lock_(), buffer().consolidate()):
        CHANGES[change](td)
        writes = [
            lambda i=i, td=td: td.__setitem__(torch.tensor(i), SOURCES[source](td)) for i in INDICES
        ]
        found.append(([outcome(write) for write in writes], plain(td)))
    assert found[0] == found[1]


def test_a_sample_of_leaves_with_padding_copies_only_its_rows():
    count = 100_001
    td = TensorDict(a=grid(count, 3), b=grid(count, 3, start=7), batch_size=[count]).consolidate()
    index = torch.tensor([5, 0, count - 1])
    td[index]
    tracemalloc.start()
    rows = td[index]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count
    assert rows["b"].equal(td["b"][index])


def test_the_quick_way_is_taken_and_tells_autograd(monkeypatch):
    results, put = [], rows.Rows.put
    monkeypatch.setattr(rows.Rows, "put", lambda *args: results.append(put(*args)) or results[-1])
    td = buffer().consolidate()
    loss = (torch.ones(3, requires_grad=True) * td["a"]).sum()
    td[torch.tensor([4, 0, 2])] = buffer(3, 100)
    assert results == [True]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
