"""Times transfers between ranks and rows of a Redis store, here and in the PyPI release.

    python tests/benchmarks/compare_network.py [--rounds 3] [--check]

Both sides run the same cases, in turns, on two gloo ranks and a private server on loopback. Each
figure is the least of the rounds' medians. With --check, it fails if one of the three main cases
is slower here. With large leaves both sides do little but wait for gloo, and so come out alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.pypi_release import install
from support.ranks import on_ranks
from support.redis_server import RedisServer

LEAVES, ROWS, CAPACITY = 1000, 256, 100_000
MAIN_CASES = (
    "broadcast, 1,000 leaves",
    "all_reduce, 1,000 leaves",
    "store: sample 256 rows of 10 leaves",
)


def median_seconds(action, repeats, together=lambda: None):
    times = []
    for _ in range(repeats + 1):
        together()
        start = time.perf_counter()
        action()
        together()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def rank_cases(rank):
    import torch
    import torch.distributed as dist

    from tensordict import TensorDict

    def leaves(value):
        return TensorDict({f"k{i}": torch.full((16,), float(value)) for i in range(LEAVES)})

    td, zeros, total = leaves(rank + 1), leaves(0), leaves(rank + 1)
    large = TensorDict({f"k{i}": torch.zeros(2**20) for i in range(16)})
    total.all_reduce()
    assert (total == 3).all()
    assert (td.broadcast(0) == 1).all()
    cases = {
        "broadcast, 1,000 leaves": lambda: td.broadcast(0),
        "all_reduce, 1,000 leaves": zeros.all_reduce,
        "all_reduce, same, bucket_bytes=25 MiB": lambda: zeros.all_reduce(bucket_bytes=25 << 20),
        "all_reduce, 16 leaves of 4 MiB": large.all_reduce,
        "send and recv, 1,000 leaves": lambda: zeros.recv(0) if rank else td.send(1),
        "send and recv, 16 leaves of 4 MiB": lambda: large.recv(0) if rank else large.send(1),
    }
    return {name: median_seconds(case, 7, dist.barrier) for name, case in cases.items()}


def store_cases(port):
    import torch

    from tensordict import TensorDict, TensorDictStore

    torch.manual_seed(0)
    widths = [64, 64, 32, 16, 8, 8, 4, 1, 1, 1]
    td = TensorDict({f"k{i}": torch.randn(CAPACITY, n) for i, n in enumerate(widths)}, [CAPACITY])
    store = TensorDictStore.from_tensordict(td, host="127.0.0.1", port=port)
    rows = torch.randperm(CAPACITY)[:ROWS]
    batch = td[rows]
    assert (store[rows] == batch).all()
    cases = {
        "store: sample 256 rows of 10 leaves": lambda: store[rows],
        "store: write 256 rows of 10 leaves": lambda: store.__setitem__(rows, batch),
        "store: read one row of 10 leaves": lambda: store[7],
    }
    seconds = {name: median_seconds(case, 41) for name, case in cases.items()}
    store.clear_redis()
    return seconds


def measure(port, output):
    """Time every case on whichever tensordict this process imports."""

    @on_ranks(2, seconds=900)
    def _(rank):
        seconds = rank_cases(rank)
        if rank == 0:
            output.write_text(json.dumps(seconds))

    output.write_text(json.dumps(json.loads(output.read_text()) | store_cases(port)))


def compare(rounds):
    sides = {"release": install().env, "here": os.environ}
    results = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as name, RedisServer(Path(name)) as server:
        output = Path(name) / "seconds.json"
        command = [sys.executable, __file__, "--measure", str(server.address["port"]), output]
        for _ in range(rounds):
            for side, env in sides.items():
                subprocess.run(command, env={**env, "OMP_NUM_THREADS": "1"}, check=True)
                results[side].append(json.loads(output.read_text()))
    print(f"{'case':42}{'release ms':>12}{'here ms':>10}{'ratio':>8}")
    ratios = {}
    for case in results["here"][0]:
        theirs, ours = (min(run[case] for run in results[side]) for side in sides)
        ratios[case] = theirs / ours
        print(f"{case:42}{theirs * 1e3:12.2f}{ours * 1e3:10.2f}{ratios[case]:7.1f}x")
    return [ratios[case] for case in MAIN_CASES]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(int(options.measure[0]), Path(options.measure[1]))
    elif min(compare(options.rounds)) < 1 and options.check:
        sys.exit("A main case is slower than in the PyPI release.")
