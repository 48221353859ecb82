"""The main job: group a model's weights, type them, pack them, and open them in another process.

python docs/examples/quickstart.py [CHECKPOINT]

CHECKPOINT is a .safetensors file, or a state dict that torch.save wrote. Without one, the weights
are those of a new torch.nn.TransformerEncoderLayer.
"""

import argparse
import multiprocessing
import pickle
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from tensordict import TensorDict, TypedTensorDict, from_safetensors

timings = {}


class Checkpoint(TypedTensorDict):
    weights: TensorDict
    step: torch.Tensor


@contextmanager
def step(name):
    start = time.perf_counter()
    yield
    timings[name] = time.perf_counter() - start


def read_weights(path):
    """Return the tensors in a checkpoint file, nested along the dots in their names."""
    if path.suffix == ".safetensors":
        flat = from_safetensors(path)
    else:
        flat = TensorDict(torch.load(path, map_location="cpu", weights_only=True))
    return flat.unflatten_keys(".")


def fingerprint(tree):
    """Return the shape, dtype and CRC of each tensor, by nested key."""
    return {
        key: (leaf.shape, leaf.dtype, zlib.crc32(leaf.flatten().view(torch.uint8).numpy()))
        for key, leaf in tree.items(include_nested=True, leaves_only=True)
    }


def open_file(path):
    """Run in the second process: map the file, check its schema and read every byte."""
    start = time.perf_counter()
    checkpoint = Checkpoint.from_tensordict(TensorDict.from_consolidated(path))
    return time.perf_counter() - start, fingerprint(checkpoint)


def main(weights, folder):
    print(weights)
    key = max(weights.keys(True, True), key=lambda key: weights[key].numel())

    with step("read by nested key"):
        largest = weights[key]
    halved = largest.to(torch.bfloat16)
    with step("replace by nested key"):
        weights[key] = halved
    print(f"\nThe largest tensor, {key}, is now {weights[key].dtype}.")

    with step("give it a typed schema"):
        checkpoint = Checkpoint(weights=weights, step=torch.tensor(1000))

    with step("lock it"):
        checkpoint.lock_()
    try:
        checkpoint.weights["stray"] = torch.zeros(1)
    except RuntimeError as error:
        print(f"A new key is refused: {error}")

    with step("pack it into one block"):
        packed = checkpoint.consolidate()
    with step("pickle the block"):
        pickled = pickle.dumps(packed, protocol=5)
    print(f"Packed and pickled, it takes {len(pickled):,} bytes.")

    path = folder / "checkpoint.td"
    with step("pack it into one file"):
        checkpoint.consolidate(path)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        timings["open it in another process"], found = process.submit(open_file, path).result()
    if found != fingerprint(checkpoint):
        raise SystemExit("The file does not hold what was saved.")
    print(f"Another process read the same {len(found)} tensors from {path.name}.\n")

    for name, seconds in timings.items():
        print(f"{name:<32}{seconds * 1000:>10.3f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", nargs="?", type=Path, help="a .safetensors or .pt file")
    source = parser.parse_args().checkpoint
    if source is None:
        model = torch.nn.TransformerEncoderLayer(d_model=256, nhead=4)
        with step("group the model's parameters"):
            tree = TensorDict.from_module(model).detach()
    elif source.is_file():
        with step("read the checkpoint"):
            tree = read_weights(source)
    else:
        parser.error(f"{source} is not a file")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        main(tree, Path(scratch))
