"""Appending beside resizable h5py datasets, and what rows cost as a directory grows.

Run: python tests/benchmarks/compare_appending.py
Each figure is the median over paired rounds, in CPU time. Nothing is synced on either side.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import torch

from tensordict import NonTensorStack, TensorDict, append_memmap

ROUNDS, CALLS = 9, 50


def steps(count):
    outcome = {"reward": torch.rand(count), "done": torch.zeros(count, dtype=torch.bool)}
    entries = {"obs": torch.rand(count, 32), "action": torch.rand(count, 7), "next": outcome}
    return TensorDict(entries, [count])


def captions(count):
    words = NonTensorStack(*(f"caption {number}" for number in range(count)))
    return TensorDict(label=torch.arange(count), text=words, batch_size=[count])


def microseconds(action):
    start = time.process_time()
    for _ in range(CALLS):
        action()
    return (time.process_time() - start) / CALLS * 1e6


def compare(name, first, second):
    first(), second()
    pairs = [(microseconds(first), microseconds(second)) for _ in range(ROUNDS)]
    times = " / ".join(f"{statistics.median(side):.0f} us" for side in zip(*pairs))
    print(f"{name:60} {statistics.median(a / b for a, b in pairs):5.2f}  ({times})")


def h5_appender(file, rows):
    """The file and its datasets stay open. The flush lets a reader or a restart find the rows."""
    arrays = {key: leaf.numpy() for key, leaf in rows.flatten_keys("/").items()}
    datasets = [
        file.create_dataset(key, data=a, maxshape=(None, *a.shape[1:]), chunks=(1024, *a.shape[1:]))
        for key, a in arrays.items()
    ]

    def append():
        for dataset, array in zip(datasets, arrays.values()):
            length = len(dataset)
            dataset.resize(length + len(array), axis=0)
            dataset[length:] = array
        file.flush()

    return append


def main(folder):
    for count in (1, 1000):
        rows = steps(count)
        rows.save(folder / f"log{count}")
        with h5py.File(folder / f"log{count}.h5", "w") as file:
            ours = partial(append_memmap, folder / f"log{count}", rows)
            compare(f"append {count} row(s), over h5py", ours, h5_appender(file, rows))
    row = steps(1)
    for count in (1000, 10_000_000):
        row.expand(count).memmap_like(folder / f"long{count}")
    appends = [partial(append_memmap, folder / f"long{n}", row) for n in (10_000_000, 1000)]
    compare("append a row to 10,000,000, over a row to 1,000", *appends)
    large, small = (captions(n).memmap(folder / f"text{n}") for n in (1_000_000, 100_000))
    jobs = {
        "open": lambda td: TensorDict.load(td.saved_path),
        "read a row of": lambda td: td[77]["text"],
        "write a row of": lambda td: td.__setitem__(77, {"text": "new"}),
    }
    for name, job in jobs.items():
        compare(f"{name} 1,000,000 strings, over 100,000", partial(job, large), partial(job, small))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
