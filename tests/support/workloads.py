"""The data that the benchmarks run on, and the same work written by hand on dictionaries."""

import os
import tempfile
from dataclasses import dataclass

import torch

import tensordict

BATCH = 32
_scratch = tempfile.TemporaryDirectory()


@dataclass
class Scale:
    """How the data differs from the plain case."""

    leaves: int = 1
    width: int = 1
    named: bool = False


VARIANTS = {
    "plain": Scale(),
    "leaves": Scale(leaves=10),
    "bytes": Scale(width=10),
    "named": Scale(named=True),
}
scale = VARIANTS[os.environ.get("BENCHMARK_VARIANT", "plain")]


def step(batch=BATCH):
    """One reinforcement-learning step: ten leaves on three levels."""

    def leaf(*features):
        return torch.randn(batch, *features, *([scale.width] if scale.width > 1 else []))

    def one():
        info = {"x": leaf(), "v": leaf(), "t": leaf()}
        after = {"obs": leaf(17), "reward": leaf(1), "done": leaf(1), "info": info}
        return {
            "obs": leaf(17),
            "action": leaf(6),
            "log_prob": leaf(),
            "done": leaf(1),
            "next": after,
        }

    return {**one(), **{f"agent{i}": one() for i in range(1, scale.leaves)}}


def weights(layers=250):
    """A model's parameters: four leaves a layer."""
    width = 16 * scale.width
    return {
        f"layer{i}": {
            "weight": torch.randn(16, width),
            "bias": torch.randn(width),
            "scale": torch.randn(width),
            "shift": torch.randn(width),
        }
        for i in range(layers * scale.leaves)
    }


def blobs():
    """128 MiB in 32 leaves. More leaves share the same bytes."""
    shape = (1024 // scale.leaves, 1024 * scale.width)
    return {f"shard{i}": torch.ones(shape) for i in range(32 * scale.leaves)}


def options(batch):
    return {"device": "cpu", "names": ["row"] * len(batch) or None} if scale.named else {}


def both(tree, batch=(BATCH,)):
    """Return a tree as a tensordict, and as it is."""
    return tensordict.TensorDict(tree, batch_size=batch, **options(batch)), tree


def walk(fn, tree):
    return {k: walk(fn, v) if type(v) is dict else fn(v) for k, v in tree.items()}


def walk_many(fn, trees):
    return {
        k: (walk_many(fn, [t[k] for t in trees]) if type(v) is dict else fn([t[k] for t in trees]))
        for k, v in trees[0].items()
    }


def walk_pairs(fn, left, right):
    for k, v in right.items():
        if type(v) is dict:
            walk_pairs(fn, left[k], v)
        else:
            fn(left[k], v)


def leaves(tree):
    out = []
    for v in tree.values():
        if type(v) is dict:
            out += leaves(v)
        else:
            out.append(v)
    return out


def scatter(fn, tree):
    columns = [scatter(fn, v) if type(v) is dict else fn(v) for v in tree.values()]
    return [dict(zip(tree, row)) for row in zip(*columns)]


def path(name):
    return os.path.join(_scratch.name, name)
