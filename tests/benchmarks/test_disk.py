"""What the memmap directory, HDF5, Zarr and the workers cost, and how that grows."""

import pytest
import torch

from tensordict import TensorDict, from_h5, from_zarr

pytestmark = pytest.mark.filterwarnings("ignore:.*too many files")

ROWS = 100_000
FORMATS = {
    "memmap": (TensorDict.save, TensorDict.load),
    "h5": (lambda td, path: td.to_h5(path).close(), from_h5),
    "zarr": (lambda td, path: td.to_zarr(path).close(), from_zarr),
}


def steps():
    return TensorDict({f"k{i}": torch.rand(ROWS, 8) for i in range(10)}, [ROWS])


@pytest.mark.parametrize("rows", ["slice", "random"])
@pytest.mark.parametrize("kind", FORMATS)
def test_read_256_rows_of_ten_leaves(benchmark, tmp_path, kind, rows):
    write, load = FORMATS[kind]
    write(steps(), tmp_path / "data")
    stored = load(tmp_path / "data")
    index = slice(500, 756) if rows == "slice" else torch.randint(ROWS, (256,))
    benchmark(lambda: stored[index].to_tensordict())


@pytest.mark.parametrize("mebibytes", [1, 256])
@pytest.mark.parametrize("kind", FORMATS)
def test_opening_does_not_depend_on_the_size(benchmark, tmp_path, kind, mebibytes):
    write, load = FORMATS[kind]
    write(TensorDict(x=torch.ones(1).expand(mebibytes << 18)), tmp_path / "data")
    benchmark(load, tmp_path / "data")


@pytest.mark.parametrize("leaves", [10_000, 100_000])
@pytest.mark.parametrize("kind", FORMATS)
def test_write_and_open_many_leaves(benchmark, tmp_path, kind, leaves):
    leaves //= 10 if kind == "zarr" else 1  # Each leaf is a directory there.
    write, load = FORMATS[kind]
    td = TensorDict({f"k{i}": leaf for i, leaf in enumerate(torch.ones(leaves, 2))})

    def round_trip():
        write(td, tmp_path / "data")
        return load(tmp_path / "data")

    assert len(benchmark.pedantic(round_trip, rounds=1).keys()) == leaves


@pytest.mark.parametrize("options", [{}, {"atomic": False}, {"checksum": True}], ids=str)
def test_write_a_directory(benchmark, tmp_path, options):
    benchmark(steps().memmap, tmp_path, **options)


def double(chunk):
    return chunk * 2


def test_map_between_mapped_tensordicts(benchmark, tmp_path):
    source = steps().memmap(tmp_path / "in")
    out = source.memmap_like(tmp_path / "out")
    benchmark.pedantic(lambda: source.map(double, num_workers=2, num_chunks=16, out=out), rounds=3)
