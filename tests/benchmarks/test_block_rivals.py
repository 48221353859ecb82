"""Blocks, beside the best other library for each job, at the usual size and at ten times it.

``hatch run bench tests/benchmarks/test_block_rivals.py -s`` prints our CPU time over the rival's,
and the growth of resident memory on each side, mapped pages included. It needs Linux and 4 GiB.
A job named ``floor_*`` makes only the calls that our format cannot do without, and checks nothing
but checksums.
"""

import itertools
import mmap
import pickle
import statistics
import sys
import time

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from zlib_ng.zlib_ng import crc32

from tensordict import NonTensorStack, TensorDict, from_consolidated
from tensordict_consolidate.common.dtypes import ALIGNMENT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

JOBS = {}


def job(make):
    JOBS[make.__name__] = make
    return make


def leaves(td):
    return list(td.values(True, True))


def flat(td):
    return dict(td.flatten_keys().items())


def through_pickle(tensors):
    data = pickle.dumps({key: leaf.numpy() for key, leaf in tensors.items()}, 5)
    return [torch.from_numpy(array) for array in pickle.loads(data).values()]


def transition(rows):
    widths = {"obs": 17, "action": 6, "reward": 1, "done": 1, "value": 1}
    half = {key: torch.rand(rows, width) for key, width in widths.items()}
    return TensorDict({**half, "next": half}, [rows]).clone()


def model(count, prefix="layer"):
    """No two of a thousand leaves have one shape."""
    shapes = itertools.cycle(itertools.product(range(1, 11), repeat=3))
    return TensorDict(
        {(f"{prefix}{n // 4}", "abcd"[n % 4]): torch.rand(next(shapes)) for n in range(count)}
    )


def draws(rows):
    return itertools.cycle(torch.randperm(rows).split(256)[:-1])


@job
def message_round_trip(scale, folder):
    td = transition(32 * scale)
    tensors = flat(td)
    return lambda: leaves(TensorDict.from_bytes(td.to_bytes())), lambda: through_pickle(tensors)


@job
def message_read_one(scale, folder):
    td = transition(32 * scale)
    columns = {
        key: pa.FixedSizeListArray.from_arrays(leaf.numpy().ravel(), leaf.shape[1])
        for key, leaf in flat(td).items()
    }
    batch = pa.record_batch(columns)
    ours, theirs, schema = td.to_bytes(), batch.serialize(), batch.schema

    def rival():
        column = pa.ipc.read_record_batch(theirs, schema)["next.reward"]
        return torch.from_numpy(column.values.to_numpy().reshape(len(column), -1))

    return lambda: TensorDict.from_bytes(ours)["next", "reward"], rival


def opening(scale, folder, names):
    for name in names:
        td = model(1000 * scale, f"{name}-")
        td.consolidate(folder / f"{name}.td")
        safetensors.torch.save_file(flat(td), folder / f"{name}.safetensors")
    ours, theirs = itertools.cycle(names), itertools.cycle(names)

    def run():
        name = next(ours)
        return from_consolidated(folder / f"{name}.td")[f"{name}-7", "b"].sum()

    def rival():
        name = next(theirs)
        with safetensors.safe_open(folder / f"{name}.safetensors", "pt") as file:
            return file.get_tensor(f"{name}-7.b").sum()

    return run, rival


@job
def open_known_layout(scale, folder):
    return opening(scale, folder, range(1))


@job
def open_new_layout(scale, folder):
    """More layouts than the cache holds."""
    return opening(scale, folder, range(130 // scale))


@job
def send_model(scale, folder):
    td = model(1000 * scale)
    block, tensors = td.consolidate(), flat(td)
    return lambda: leaves(pickle.loads(pickle.dumps(block, 5))), lambda: through_pickle(tensors)


@job
def snapshot_and_restore(scale, folder):
    td = model(1000 * scale)
    block, tensors = td.consolidate(), leaves(td)
    return (
        lambda: block.update_(block.clone()),
        lambda: torch._foreach_copy_(tensors, torch._foreach_clone(tensors)),
    )


@job
def sample_rows(scale, folder):
    td = transition(300_000 * scale)
    block, tensors, rows = td.consolidate(), leaves(td), draws(len(td))

    def rival():
        index = next(rows)
        return [leaf.index_select(0, index) for leaf in tensors]

    return lambda: block[next(rows)], rival


@job
def write_rows(scale, folder):
    td, new = transition(300_000 * scale), transition(256)
    block, pairs, rows = td.consolidate(), list(zip(leaves(td), leaves(new))), draws(len(td))

    def rival():
        index = next(rows)
        return [leaf.index_copy_(0, index, value) for leaf, value in pairs]

    return lambda: block.__setitem__(next(rows), new), rival


def texts(scale):
    return [f"task {n}: " + "open the drawer " * (1 + n % 7) for n in range(200_000 * scale)]


def prompts(scale, folder):
    words = texts(scale)
    ids = torch.arange(len(words))
    td = TensorDict(ids=ids, text=NonTensorStack(*words), batch_size=[len(words)])

    def rival():
        batch = pa.record_batch({"ids": ids.numpy(), "text": pa.array(words)})
        with pa.ipc.new_file(folder / "theirs", batch.schema) as file:
            file.write_batch(batch)

    return lambda: td.consolidate(folder / "ours"), rival


def each_to_a_new_file(writers, folder):
    ours, theirs = writers
    return (
        lambda: (ours(), (folder / "ours").unlink()),
        lambda: (theirs(), (folder / "theirs").unlink()),
    )


@job
def save_strings(scale, folder):
    return each_to_a_new_file(prompts(scale, folder), folder)


@job
def sample_strings(scale, folder):
    for write in prompts(scale, folder):
        write()
    rows = draws(200_000 * scale)

    def rival():
        batch = pa.ipc.open_file(pa.memory_map(str(folder / "theirs"))).get_batch(0)
        return batch.take(next(rows).numpy())["text"].to_pylist()

    return lambda: from_consolidated(folder / "ours")[next(rows)]["text"], rival


def shards(scale, folder):
    tensors = {f"shard{n}": torch.rand(1 << 20) for n in range(32 * scale)}
    return (
        lambda: TensorDict(tensors).consolidate(folder / "ours", checksum=True),
        lambda: safetensors.torch.save_file(tensors, folder / "theirs"),
    )


@job
def save_checked(scale, folder):
    return each_to_a_new_file(shards(scale, folder), folder)


@job
def load_checked(scale, folder):
    for write in shards(scale, folder):
        write()
    return (
        lambda: [leaf.sum() for leaf in from_consolidated(folder / "ours", verify=True).values()],
        lambda: [leaf.sum() for leaf in safetensors.torch.load_file(folder / "theirs").values()],
    )


def mapping(path):
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE))


@job
def floor_message_read_one(scale, folder):
    message, rows = transition(32 * scale).to_bytes(), 32 * scale

    def run():
        crc32(message)
        block = torch.frombuffer(bytearray(message), dtype=torch.float32, count=52 * rows)
        return block.data.as_strided_((rows, 1), (1, 1), 50 * rows)

    return run, message_read_one(scale, folder)[1]


@job
def floor_save_strings(scale, folder):
    _, rival = prompts(scale, folder)
    words, ids = texts(scale), np.arange(200_000 * scale)

    def run():
        ends = np.fromiter(map(len, words), np.int64, len(words)).cumsum()
        with open(folder / "ours", "wb") as file:
            file.write(ids)
            for start in range(0, len(words), 4096):
                file.write(text := "".join(words[start : start + 4096]).encode())
                crc32(text)
            file.write(ends)

    return each_to_a_new_file((run, rival), folder)


@job
def floor_sample_strings(scale, folder):
    _, rival = sample_strings(scale, folder)
    count, rows, size = 200_000 * scale, draws(200_000 * scale), sum(map(len, texts(scale)))

    def run():
        data, picks = mapping(folder / "ours"), next(rows).numpy()
        ids, text = np.frombuffer(data, np.int64, count), data[8 * count :]
        offsets = np.frombuffer(text, np.int64, count + 1, size + -size % ALIGNMENT)
        spans = zip(offsets[picks].tolist(), offsets[picks + 1].tolist())
        return torch.from_numpy(ids[picks]), [str(text[a:b], "utf-8") for a, b in spans]

    assert all(row.startswith("task") for row in run()[1])
    return run, rival


@job
def floor_load_checked(scale, folder):
    _, rival = load_checked(scale, folder)

    def run():
        data = mapping(folder / "ours")
        crc32(data)
        block = torch.frombuffer(data, dtype=torch.float32, count=32 * scale << 20)
        return [leaf.sum() for leaf in block.split(1 << 20)]

    return run, rival


def cpu_seconds(run, calls):
    start = time.process_time()
    for _ in range(calls):
        run()
    return (time.process_time() - start) / calls


def peak_mib(run):
    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(field))

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    before = status("VmRSS")
    run()
    return round((status("VmHWM") - before) / 1024, 1)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("name", JOBS)
def test_beside_the_rival(benchmark, name, scale, tmp_path):
    ours, rival = JOBS[name](scale, tmp_path)
    peaks = [peak_mib(ours), peak_mib(rival)]
    calls = max(1, int(0.005 / max(cpu_seconds(ours, 1), cpu_seconds(rival, 1))))
    ratio = statistics.median(
        cpu_seconds(ours, calls) / cpu_seconds(rival, calls) for _ in range(7)
    )
    benchmark.group = name
    benchmark.extra_info.update(ratio=ratio, peak_mib=peaks[0], rival_peak_mib=peaks[1])
    benchmark.pedantic(ours, rounds=3)
    print(f"\n{name} x{scale}: {ratio:.2f} of the rival's time; {peaks[0]} MiB beside {peaks[1]}")
    for file in tmp_path.iterdir():
        file.unlink()
