"""A file holds what the tensordict shows and no more, and vouches only for what was checked."""

import pickle
from fractions import Fraction

import pytest
import torch

from support.formats import WRITERS, Writer
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    pack_memmap,
)
from tensordict_consolidate import ChecksumError, UnstorableError

SECRET = 0x5EC2E75EC2E75EC2
TAKE_JAGGED = ("consolidate", "save", "save_archive", "to_safetensors", "save_checkpoint")
WITH_PICKLES = {name: WRITERS[name] for name in TAKE_JAGGED} | {
    "torch.save": Writer("", "", torch.save, lambda path: torch.load(path, weights_only=False)),
    "pickle": Writer(
        "",
        "",
        lambda data, path: path.write_bytes(pickle.dumps(data)),
        lambda path: pickle.loads(path.read_bytes()),
    ),
    "to_bytes": Writer(
        "",
        "",
        lambda data, path: path.write_bytes(data.to_bytes()),
        lambda path: TensorDict.from_bytes(path.read_bytes()),
    ),
}


def narrowed():
    padded = torch.tensor([[1, SECRET, SECRET], [2, 3, SECRET]])
    starts, lengths = torch.tensor([0, 0]), torch.tensor([1, 2])
    return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)


def inner_rows():
    values = torch.tensor([SECRET, 1, 2, 3, SECRET])
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([1, 2, 4]))


@pytest.mark.parametrize("leaf", [narrowed, inner_rows])
@pytest.mark.parametrize("writer", WITH_PICKLES.values(), ids=WITH_PICKLES)
def test_values_outside_jagged_rows_are_not_written(tmp_path, writer, leaf):
    path = tmp_path / f"data{writer.suffix}"
    writer.write(TensorDict(tokens=leaf(), batch_size=[2]), path)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert SECRET.to_bytes(8, "little") not in stored
    tokens = writer.read(path)["tokens"]
    assert tokens.values().tolist() == [1, 2, 3]
    assert tokens.offsets().tolist() == [0, 1, 3]


@pytest.mark.parametrize("suffix", ["", ".tdz"])
@pytest.mark.parametrize(
    ("key", "value"),
    [("jagged", inner_rows()), ("whole", UnbatchedTensor(torch.ones(3))), ("shape", torch.ones(2))],
)
def test_portable_refuses_what_the_pypi_release_cannot_read(tmp_path, suffix, key, value):
    td = TensorDict(n={key: value}, batch_size=[2])
    with pytest.raises(UnstorableError, match=f"portable form of .*{key}"):
        td.save(tmp_path / f"data{suffix}", portable=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["x.memmap", "text/data.0.memmap"])
def test_packing_hides_no_damage(tmp_path, name):
    td = TensorDict(
        a=NonTensorData(Fraction(1, 2)),  # It needs a pickle, which is not opened.
        text=NonTensorStack("a", "b"),
        x=torch.zeros(2),
        batch_size=[2],
    )
    td.save(tmp_path / "run", checksum=True, portable=False)
    whole = pack_memmap(tmp_path / "run", tmp_path / "run.tdz").read_bytes()
    with open(tmp_path / "run" / name, "r+b") as file:
        file.write(b"z")
    with pytest.raises(ChecksumError, match="does not match"):
        pack_memmap(tmp_path / "run", tmp_path / "run.tdz")
    assert (tmp_path / "run.tdz").read_bytes() == whole


@pytest.mark.parametrize(("row", "x"), [({"x": 7.0, "text": "new"}, 7), ({"text": "new"}, 0)])
def test_a_directory_that_was_written_to_is_packed_once_it_has_new_checksums(tmp_path, row, x):
    td = TensorDict(x=torch.zeros(2), text=NonTensorStack("a", "b"), batch_size=[2])
    td = td.memmap(tmp_path / "run", checksum=True, portable=False)
    td[1] = row
    with pytest.raises(ChecksumError):
        TensorDict.load_memmap(tmp_path / "run", verify=True)
    with pytest.raises(ChecksumError, match="written in place"):
        pack_memmap(tmp_path / "run", tmp_path / "run.tdz")
    td.memmap_(checksum=True)
    packed = TensorDict.load(pack_memmap(tmp_path / "run", tmp_path / "run.tdz"), verify=True)
    assert (packed["x"].tolist(), packed["text"]) == ([0, x], ["a", "new"])
