"""Times work on many keys, parents or members, at two sizes. Ten times the size is ten times the
time where the cost is linear.
"""

import pytest
import torch

from tensordict import TensorDict, lazy_stack

LEAF = torch.zeros(2)


def wide(count):
    return TensorDict({f"k{at}": LEAF for at in range(count)}, [2])


def stack_of(count):
    return lazy_stack([TensorDict(x=LEAF.clone(), batch_size=[2]) for _ in range(count)])


def select_and_exclude(count):
    td = wide(count)
    keys = list(td.keys())
    return lambda: (td.select(*keys), td.exclude(*keys))


def split_keys(count):
    td = wide(count)
    keys = list(td.keys())
    return lambda: (td.split_keys(keys[::2]), td.copy().separates(*keys))


def rename_keys(count):
    td = wide(count)
    mapping = {key: ("moved", key) for key in td.keys()}
    return lambda: td.rename_keys(mapping).flatten_keys().unflatten_keys()


def write_in_place(count):
    td, other = wide(count).clone(), wide(count).clone()
    return lambda: td.update_(other).add_(other).update(other.copy())


def write_from_overlapping_leaves(count):
    block = torch.zeros(count + 1, 2)
    td = TensorDict({f"k{at}": block[at] for at in range(count)}, [2])
    shifted = TensorDict({f"k{at}": block[at + 1] for at in range(count)}, [2])
    return lambda: td.update_(shifted)


def lock_many_parents(count):
    child = wide(1)
    parents = [TensorDict(child=child, batch_size=[2]) for _ in range(count)]
    return lambda: ([p.lock_() for p in parents], [p.unlock_() for p in parents])


def append_members(count):
    member = wide(1)

    def work():
        stack = lazy_stack([member])
        for _ in range(count):
            stack.append(member)

    return work


def read_and_write_members(count):
    stack, order = stack_of(count), torch.arange(count).flip(0)
    return lambda: stack.update_(stack[order]).contiguous()


def read_each_member(count):
    stack = stack_of(count)
    return lambda: [stack[at, 0] for at in range(count)]


def write_each_member(count):
    stack, row = stack_of(count), TensorDict(x=LEAF, batch_size=[2])
    return lambda: [stack.__setitem__(at, row) for at in range(count)]


JOBS = [
    select_and_exclude,
    split_keys,
    rename_keys,
    write_in_place,
    write_from_overlapping_leaves,
    lock_many_parents,
    append_members,
    read_and_write_members,
    read_each_member,
    write_each_member,
]


@pytest.mark.parametrize("count", [1_000, 10_000])
@pytest.mark.parametrize("job", JOBS)
def test_growth(benchmark, job, count):
    benchmark.group = job.__name__
    benchmark.pedantic(job(count), rounds=3)
