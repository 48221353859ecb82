"""The work that the benchmarks time. It runs on this project and on the PyPI release alike.

A job builds its data and returns two callables: the work through the public API, and a baseline or
``None``. The baseline is the same work on plain dictionaries, with the fewest torch calls and no
checks; in the group ``rivals`` it is the same work done by another library.
"""

import itertools
import mmap
import os
import pickle

import torch

import tensordict
from support.workloads import (
    BATCH,
    blobs,
    both,
    leaves,
    options,
    path,
    scatter,
    step,
    walk,
    walk_many,
    walk_pairs,
    weights,
)

JOBS = {}


def job(group):
    def register(build):
        JOBS[f"{group}/{build.__name__}"] = build
        return build

    return register


# Reading and writing entries


@job("keys")
def get():
    td, _ = both(step())
    return lambda: td["obs"], None


@job("keys")
def get_nested():
    td, _ = both(step())
    return lambda: td["next", "info", "x"], None


@job("keys")
def get_default():
    td, _ = both(step())
    return lambda: td.get(("next", "missing"), None), None


@job("keys")
def contains_nested():
    td, _ = both(step())
    return lambda: ("next", "info", "x") in td, None


@job("keys")
def set_entry():
    td, _ = both(step())
    x = torch.randn(BATCH, 17)
    return lambda: td.set("obs", x), None


@job("keys")
def set_nested():
    td, _ = both(step())
    x = torch.randn(BATCH)
    return lambda: td.__setitem__(("next", "info", "x"), x), None


@job("keys")
def list_leaf_keys():
    td, _ = both(step())
    return lambda: list(td.keys(True, True)), None


@job("keys")
def list_leaf_items():
    td, _ = both(step())
    return lambda: list(td.items(True, True)), None


@job("keys")
def construct():
    tree = step()
    extra = options([BATCH])
    return lambda: tensordict.TensorDict(tree, batch_size=[BATCH], **extra), None


# Changing the tree


@job("tree")
def update():
    (td, _), (other, _) = both(step()), both(step())
    other = other.flatten_keys()
    return lambda: td.update(other), None


@job("tree")
def update_nested_dict():
    td, _ = both(step())
    other = step()
    return lambda: td.update(other), None


@job("tree")
def select():
    td, _ = both(step())
    return lambda: td.select("obs", "action", ("next", "reward")), None


@job("tree")
def exclude():
    td, _ = both(step())
    return lambda: td.exclude("action", ("next", "reward")), None


@job("tree")
def rename_keys():
    td, _ = both(step())
    mapping = {"obs": "observation", ("next", "reward"): "reward", ("next", "info"): "info"}
    return lambda: td.rename_keys(mapping), None


@job("tree")
def flatten_keys():
    td, _ = both(step())
    return lambda: td.flatten_keys(), None


@job("tree")
def unflatten_keys():
    flat = both(step())[0].flatten_keys()
    return lambda: flat.unflatten_keys(), None


@job("tree")
def shallow_copy():
    td, _ = both(step())
    return lambda: td.copy(), None


@job("tree")
def lock_unlock():
    td, _ = both(step())
    return lambda: td.lock_().unlock_(), None


# Tensor operations on every leaf


@job("batch")
def index_int():
    td, tree = both(step())
    return lambda: td[3], lambda: walk(lambda t: t[3], tree)


@job("batch")
def index_slice():
    td, tree = both(step())
    return lambda: td[4:12], lambda: walk(lambda t: t[4:12], tree)


@job("batch")
def sample_replay_buffer():
    td, tree = both(step(100_000), (100_000,))
    rows = torch.randint(100_000, (256,))
    return lambda: td[rows], lambda: walk(lambda t: t.index_select(0, rows), tree)


@job("batch")
def index_mask():
    td, tree = both(step(1024), (1024,))
    mask = torch.rand(1024) > 0.5

    def by_hand():
        rows = mask.nonzero()[:, 0]
        return walk(lambda t: t.index_select(0, rows), tree)

    return lambda: td[mask], by_hand


@job("batch")
def write_row():
    td, tree = both(step())
    row, row_tree = both(walk(lambda t: t[0].clone(), step()), ())
    return (
        lambda: td.__setitem__(3, row),
        lambda: walk_pairs(lambda a, b: a.__setitem__(3, b), tree, row_tree),
    )


@job("batch")
def update_in_place():
    (td, tree), (other, other_tree) = both(step()), both(step())
    return lambda: td.update_(other), lambda: torch._foreach_copy_(leaves(tree), leaves(other_tree))


@job("batch")
def stack():
    tds, trees = zip(*(both(step()) for _ in range(16)))
    return lambda: torch.stack(tds), lambda: walk_many(torch.stack, trees)


@job("batch")
def cat():
    tds, trees = zip(*(both(step()) for _ in range(16)))
    return lambda: torch.cat(tds), lambda: walk_many(torch.cat, trees)


@job("batch")
def unbind():
    td, tree = both(step())
    return lambda: td.unbind(0), lambda: scatter(torch.unbind, tree)


@job("batch")
def split():
    td, tree = both(step())
    return lambda: td.split(8), lambda: scatter(lambda t: t.split_with_sizes([8] * 4), tree)


@job("batch")
def reshape():
    td, tree = both(step())
    return lambda: td.reshape(4, 8), lambda: walk(lambda t: t.reshape(4, 8, *t.shape[1:]), tree)


@job("batch")
def clone():
    td, tree = both(step())
    return lambda: td.clone(), lambda: walk(torch.clone, tree)


@job("batch")
def to_dtype():
    td, tree = both(step())
    return lambda: td.to(torch.float64), lambda: walk(torch.Tensor.double, tree)


@job("batch")
def apply():
    td, tree = both(step())
    return lambda: td.apply(torch.neg), lambda: walk(torch.neg, tree)


@job("batch")
def moving_average():
    (td, tree), (other, other_tree) = both(weights(50), ()), both(weights(50), ())
    return (
        lambda: td.lerp_(other, 0.01),
        lambda: torch._foreach_lerp_(leaves(tree), leaves(other_tree), 0.01),
    )


@job("batch")
def rollout():
    """Fifty steps of an environment loop, then one stack."""
    td, _ = both(step())

    def run():
        state, steps = td.select("obs"), []
        for _ in range(50):
            state["action"] = td["action"]
            state["next"] = td["next"].exclude("info")
            steps.append(state)
            state = state["next"].select("obs", "done").exclude("done")
        return torch.stack(steps, 1)

    return run, None


# Typed containers


def typed_state(base):
    class State(base):
        obs: torch.Tensor
        action: torch.Tensor
        reward: torch.Tensor
        done: torch.Tensor

    fields = {name: torch.randn(BATCH, 4) for name in ("obs", "action", "reward", "done")}
    return State, fields, State(**fields, batch_size=[BATCH])


@job("typed")
def typed_construct():
    cls, fields, _ = typed_state(tensordict.TypedTensorDict)
    return lambda: cls(**fields, batch_size=[BATCH]), None


@job("typed")
def typed_read():
    *_, state = typed_state(tensordict.TypedTensorDict)
    return lambda: state.obs, None


@job("typed")
def typed_write():
    _, fields, state = typed_state(tensordict.TypedTensorDict)
    return lambda: setattr(state, "obs", fields["obs"]), None


@job("typed")
def typed_index():
    _, fields, state = typed_state(tensordict.TypedTensorDict)
    return lambda: state[3], lambda: walk(lambda t: t[3], fields)


@job("typed")
def class_construct():
    cls, fields, _ = typed_state(tensordict.TensorClass)
    return lambda: cls(**fields, batch_size=[BATCH]), None


@job("typed")
def class_read():
    *_, state = typed_state(tensordict.TensorClass)
    return lambda: state.obs, None


@job("typed")
def class_stack():
    _, fields, state = typed_state(tensordict.TensorClass)
    return lambda: torch.stack([state] * 8), lambda: walk_many(torch.stack, [fields] * 8)


# One block of memory: 1,000 small leaves, or 128 MiB in 32


def read_all(td):
    return list(td.values(True, True))


def pack(tree):
    return torch.cat([t.view(-1) for t in leaves(tree)])


@job("block")
def consolidate_small_leaves():
    td, _ = both(weights(), ())
    return lambda: read_all(td.consolidate()), None


@job("block")
def pickle_small_leaves():
    td = both(weights(), ())[0].consolidate()
    return lambda: read_all(pickle.loads(pickle.dumps(td, 5))), None


@job("block")
def pickle_unconsolidated():
    td, _ = both(step())
    return lambda: read_all(pickle.loads(pickle.dumps(td, 5))), None


@job("block")
def write_small_leaves():
    td, _ = both(weights(), ())
    return lambda: td.consolidate(path("small-out")), None


@job("block")
def open_and_read_one():
    both(weights(), ())[0].consolidate(path("small-one"))
    return lambda: tensordict.from_consolidated(path("small-one"))["layer7", "bias"].sum(), None


@job("block")
def open_and_read_all():
    both(weights(), ())[0].consolidate(path("small-all"))
    return lambda: read_all(tensordict.from_consolidated(path("small-all"))), None


@job("fused")
def moving_average_block():
    (td, tree), (other, other_tree) = both(weights(), ()), both(weights(), ())
    td, other = td.consolidate(), other.consolidate()
    return (
        lambda: td.lerp_(other, 0.01),
        lambda: torch._foreach_lerp_(leaves(tree), leaves(other_tree), 0.01),
    )


@job("fusing")
def moving_average_read_leaves():
    td, other = (both(weights(), ())[0].consolidate() for _ in range(2))
    for block in (td, other):
        list(block.values(True, True))
    return lambda: td.lerp_(other, 0.01), None


@job("fusing")
def moving_average_large_leaves():
    td, other = (both(blobs(), ())[0].consolidate() for _ in range(2))
    return lambda: td.lerp_(other, 0.01), None


@job("fused")
def update_block():
    (td, tree), (other, other_tree) = both(weights(), ()), both(weights(), ())
    td, other = td.consolidate(), other.consolidate()
    return lambda: td.update_(other), lambda: torch._foreach_copy_(leaves(tree), leaves(other_tree))


@job("fused")
def zero_block():
    td, tree = both(weights(), ())
    td = td.consolidate()
    return lambda: td.zero_(), lambda: torch._foreach_zero_(leaves(tree))


@job("bulk")
def consolidate_128_mib():
    td, tree = both(blobs(), ())
    return lambda: read_all(td.consolidate()), lambda: pack(tree)


@job("bulk")
def pickle_128_mib():
    td, tree = both(blobs(), ())
    td, block = td.consolidate(), pack(tree).numpy()
    return (
        lambda: read_all(pickle.loads(pickle.dumps(td, 5))),
        lambda: pickle.loads(pickle.dumps(block, 5)),
    )


@job("bulk")
def write_128_mib():
    td, tree = both(blobs(), ())
    serial = itertools.count()

    def run():
        name = path(f"big{next(serial)}")
        td.consolidate(name)
        os.unlink(name)

    def by_hand():
        name = path(f"raw{next(serial)}")
        with open(name, "w+b", buffering=0) as file:
            for leaf in leaves(tree):
                file.write(leaf.numpy())
            mmap.mmap(file.fileno(), 0).close()
        os.unlink(name)

    return run, by_hand


# Other containers


@job("backends")
def lazy_stack_build():
    tds = [both(step())[0] for _ in range(16)]
    return lambda: tensordict.lazy_stack(tds), None


@job("backends")
def lazy_stack_read():
    tds, trees = zip(*(both(step()) for _ in range(16)))
    lazy = tensordict.lazy_stack(list(tds))
    return lambda: lazy["next", "obs"], lambda: torch.stack([t["next"]["obs"] for t in trees])


@job("backends")
def memmap_sample():
    td, tree = both(step(100_000), (100_000,))
    td.memmap(path("memmap"))
    stored, rows = tensordict.load_memmap(path("memmap")), torch.randint(100_000, (256,))
    return lambda: read_all(stored[rows]), lambda: walk(lambda t: t.index_select(0, rows), tree)


@job("backends")
def hdf5_read_rows():
    stored = both(step(100_000), (100_000,))[0].to_h5(path("rows.h5"))
    return lambda: stored[500:756].to_tensordict(), None


@job("backends")
def swap_parameters():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
    params = tensordict.from_module(model).clone()

    def run():
        with params.to_module(model):
            pass

    return run, None


# Python objects beside the tensors: 4,096 rows with one string each


def labelled():
    prompts = tensordict.NonTensorStack(*(f"prompt {i}" for i in range(4096)))
    return tensordict.TensorDict({"ids": torch.zeros(4096, 16), "prompt": prompts}, [4096])


@job("objects")
def clone_with_strings():
    td = labelled()
    return lambda: td.clone()["prompt"][7], None


@job("objects")
def shuffle_with_strings():
    td, order = labelled(), torch.randperm(4096)
    return lambda: td[order]["prompt"][7], None


@job("objects")
def chunk_and_cat_with_strings():
    td = labelled()
    return lambda: torch.cat(td.chunk(8))["prompt"][7], None


@job("objects")
def pickle_with_strings():
    td = labelled()
    return lambda: pickle.loads(pickle.dumps(td.consolidate()))["prompt"][7], None


# Modules that read and write entries


def chain(count):
    from tensordict.nn import TensorDictModule

    return [
        TensorDictModule(torch.nn.Identity(), ["obs"], [("out", f"y{i}")]) for i in range(count)
    ]


@job("nn")
def module_call():
    (module,), (td, _) = chain(1), both(step())
    return lambda: module(td), None


@job("nn")
def sequential_call():
    from tensordict.nn import TensorDictSequential

    module, (td, _) = TensorDictSequential(*chain(5)), both(step())
    return lambda: module(td), None


# Other libraries: 1,000 small leaves, or 128 MiB in 32


def against(library, direction, make_tree):
    def build():
        from safetensors.torch import load_file, save_file

        td = both(make_tree(), ())[0]
        flat = dict(td.flatten_keys().items())
        save, load = (
            (save_file, load_file) if library == "safetensors" else (torch.save, torch.load)
        )

        def save_anew(write):
            write(path("anew"))
            os.unlink(path("anew"))

        if direction == "save":
            return lambda: save_anew(td.consolidate), lambda: save_anew(
                lambda name: save(flat, name)
            )
        ours, theirs = path(f"ours-{build.__name__}"), path(f"theirs-{build.__name__}")
        td.consolidate(ours)
        save(flat, theirs)
        # Summing makes a library that maps its file pay for reading it.
        return (
            lambda: [leaf.sum() for leaf in read_all(tensordict.from_consolidated(ours))],
            lambda: [leaf.sum() for leaf in load(theirs).values()],
        )

    build.__name__ = f"{direction}_{make_tree.__name__}_{library}"
    return build


for arguments in itertools.product(
    ["safetensors", "torch_save"], ["save", "load"], [weights, blobs]
):
    job("rivals")(against(*arguments))


@job("rivals")
def map_optree():
    import optree

    td, tree = both(step())
    return lambda: td.apply(torch.neg), lambda: optree.tree_map(torch.neg, tree)


# A CUDA device: 1,000 small leaves. Each job waits for the device before it ends.


def waiting(fn):
    return lambda: (fn(), torch.cuda.synchronize())


def on_device():
    return both(walk(torch.Tensor.cuda, weights()), ())


@job("cuda")
def to_device():
    td, tree = both(weights(), ())
    return waiting(lambda: td.to("cuda")), waiting(
        lambda: walk(lambda t: t.to("cuda", non_blocking=True), tree)
    )


@job("cuda")
def to_host():
    td, tree = on_device()
    return waiting(lambda: td.to("cpu")), waiting(
        lambda: walk(lambda t: t.to("cpu", non_blocking=True), tree)
    )


@job("cuda")
def block_to_device():
    td = both(weights(), ())[0].consolidate()
    return waiting(lambda: read_all(td.to("cuda"))), None


@job("cuda")
def block_to_host():
    td = on_device()[0].consolidate(device="cuda")
    return waiting(lambda: read_all(td.to("cpu"))), None


@job("cuda")
def consolidate_on_device():
    td = on_device()[0]
    return waiting(lambda: read_all(td.consolidate(device="cuda"))), None


@job("cuda")
def moving_average_on_device():
    (td, tree), (other, other_tree) = on_device(), on_device()
    td, other = td.consolidate(device="cuda"), other.consolidate(device="cuda")
    return (
        waiting(lambda: td.lerp_(other, 0.01)),
        waiting(lambda: torch._foreach_lerp_(leaves(tree), leaves(other_tree), 0.01)),
    )


@job("cuda")
def sample_on_device():
    td, tree = both(walk(torch.Tensor.cuda, step(100_000)), (100_000,))
    rows = torch.randint(100_000, (256,), device="cuda")
    return waiting(lambda: td[rows]), waiting(lambda: walk(lambda t: t[rows], tree))
