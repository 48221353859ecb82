"""What storing costs: time by the number of leaves, and memory by the number of bytes.

The memory cases need Linux and about 13 GiB of disk. ``STORAGE_GIB`` sets another size than 4.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tensordict import TensorDict, from_consolidated

MIB = 1 << 20
GIB = float(os.environ.get("STORAGE_GIB", "4"))
FORMATS = ["td", "mm", "h5", "safetensors"]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Runs the statement in argv[2] after the setup in argv[1], and prints the growth of private memory.
PEAK = """
import pickle, sys, threading, time
import torch

def private():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))

def sample():
    while True:
        seen.append(private())
        time.sleep(0.002)

torch.ones(2).add_(1)
exec(sys.argv[1])
seen = [private()]
threading.Thread(target=sample, daemon=True).start()
exec(sys.argv[2])
print(max([*seen, private()]) - seen[0])
"""


def extra_memory(benchmark, setup, statement):
    def run():
        command = [sys.executable, "-c", PEAK, setup, statement]
        return int(subprocess.check_output(command, text=True).splitlines()[-1])

    extra = benchmark.pedantic(run, rounds=1)
    benchmark.extra_info["private_mib"] = round(extra / MIB, 1)
    return extra


def command_memory(benchmark, *arguments):
    statement = f"from tensordict_consolidate.cli import main; assert not main({arguments!r})"
    return extra_memory(benchmark, "", statement)


def remove(path):
    (shutil.rmtree if path.is_dir() else os.remove)(path)


@pytest.fixture(scope="module", params=FORMATS)
def large(request, tmp_path_factory):
    """Half of the bytes in one leaf, and half in 64."""
    folder, rows = tmp_path_factory.mktemp("large"), int(GIB * 1024) // 2
    row = torch.arange(MIB // 4, dtype=torch.float32)
    shards = {f"s{at}": row.expand(max(rows // 64, 1), -1) for at in range(64)}
    first, path = folder / "first.td", folder / f"large.{request.param}"
    TensorDict(big=row.expand(rows, -1), shards=shards).consolidate(first)
    checksum = [] if request.param == "safetensors" else ["--checksum"]
    convert = [sys.executable, "-m", "tensordict_consolidate.cli", "convert"]
    subprocess.run([*convert, first, path, *checksum], check=True)
    first.unlink()
    yield path
    shutil.rmtree(folder)


@linux_only
@pytest.mark.parametrize("target", FORMATS)
def test_convert_takes_bounded_memory(benchmark, large, target):
    path = large.with_name(f"target.{target}")
    assert command_memory(benchmark, "convert", str(large), str(path)) < 300 * MIB
    remove(path)


@linux_only
def test_verify_takes_bounded_memory(benchmark, large):
    assert command_memory(benchmark, "verify", str(large)) < 300 * MIB


SOURCE = """
from tensordict import TensorDict, from_consolidated
td = TensorDict({f"k{at}": torch.ones(1 << 20) for at in range(64)})
td.update({f"s{at}": torch.ones(1 << 10) for at in range(1024)})
"""


@linux_only
@pytest.mark.parametrize(
    ("setup", "statement", "share"),
    [
        pytest.param("", "kept = td.consolidate()", 1.05, id="consolidate"),
        pytest.param("", "kept = td.consolidate(path)", 0.05, id="write"),
        pytest.param("td.consolidate(path)", "kept = from_consolidated(path)", 0.05, id="open"),
        pytest.param(
            "td, buffers = td.consolidate(), []",
            "kept = pickle.loads(pickle.dumps(td, 5, buffer_callback=buffers.append), "
            "buffers=buffers)",
            0.05,
            id="pickle_out_of_band",
        ),
    ],
)
def test_memory_as_a_share_of_the_block(benchmark, setup, statement, share, tmp_path):
    setup = f"{SOURCE}\npath = {str(tmp_path / 'data')!r}\n{setup}"
    assert extra_memory(benchmark, setup, statement) < share * 260 * MIB


@pytest.mark.parametrize("leaves", [10_000, 100_000])
@pytest.mark.parametrize("step", ["consolidate", "write", "open"])
def test_time_by_leaf_count(benchmark, step, leaves, tmp_path):
    td = TensorDict({f"k{at}": leaf for at, leaf in enumerate(torch.ones(leaves, 2))})
    td.consolidate(path := tmp_path / "data")
    run = {
        "consolidate": td.consolidate,
        "write": lambda: td.consolidate(path),
        "open": lambda: from_consolidated(path),
    }[step]
    benchmark.group = f"{step}, by leaf count"
    assert len(benchmark.pedantic(run, rounds=3).keys()) == leaves


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["plain", "consolidated", "pinned"])
def test_moving_1000_leaves_to_the_gpu(benchmark, form):
    td = TensorDict({f"k{at}": torch.ones(256) for at in range(1000)})
    if form != "plain":
        td = td.consolidate(pin_memory=form == "pinned")

    def move():
        moved = td.to("cuda", non_blocking=True)
        torch.cuda.synchronize()
        return moved

    benchmark.group = "to the GPU"
    assert benchmark(move)["k7"].is_cuda
