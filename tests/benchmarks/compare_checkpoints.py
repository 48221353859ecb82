"""Times checkpoints beside ``torch.save`` and ``torch.load``, and prints our time over torch's.

Both sides take turns in one run, at equal durability: a new file is not synced, and one that
replaces another is synced and renamed into place. Loading ends with the objects restored.
Times are means: a median would hide the full garbage collections that some calls start.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from tensordict import load_checkpoint, save_checkpoint
from tensordict_consolidate.common.files import replacing, sync_file

ROUNDS = 21
# Layers, and the width of each.
MODELS = {"38 MB tensors": (2, 3072), "9 MB tensors": (8, 1536), "16 kB tensors": (300, 64)}


def run_of(layers, width):
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(layers)])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def save_with_torch(path, run):
    with replacing(path) as draft:
        torch.save({name: part.state_dict() for name, part in run.items()}, draft)


def load_with_torch(path, run):
    for name, state in torch.load(path).items():
        run[name].load_state_dict(state)


def timed(function, *arguments):
    start = time.perf_counter(), time.process_time()
    function(*arguments)
    return time.perf_counter() - start[0], time.process_time() - start[1]


def one_round(path, run, save, load):
    times = {"save": timed(save, path, run)}
    sync_file(path)
    times["replace"] = timed(save, path, run)
    fresh = {**run, "optimizer": torch.optim.AdamW(run["model"].parameters())}
    times["load"] = timed(load, path, fresh)
    path.unlink()
    return times


def main():
    for name, size in MODELS.items():
        run = run_of(*size)
        run["model"](torch.ones(size[1])).sum().backward()
        run["optimizer"].step()
        sides = (save_checkpoint, load_checkpoint), (save_with_torch, load_with_torch)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run")
            rounds = [[one_round(path, run, *side) for side in sides] for _ in range(ROUNDS)]
        megabytes = 3 * sum(weight.nbytes for weight in run["model"].parameters()) / 1e6
        print(f"{name}, {megabytes:.0f} MB")
        for job in rounds[0][0]:
            (ours, our_cpu), (theirs, their_cpu) = (
                map(statistics.fmean, zip(*[pair[side][job] for pair in rounds], strict=True))
                for side in (0, 1)
            )
            times = f"{ours * 1e3:5.0f} ms against {theirs * 1e3:5.0f} ms"
            print(f"  {job:8}{times}: {ours / theirs:.2f}, and {our_cpu / their_cpu:.2f} in CPU")


if __name__ == "__main__":
    main()
