"""Memmap directories and HDF5 files, exchanged with the PyPI release and with our own past."""

import shutil
from pathlib import Path

import pytest
import torch

from support.disk import content
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    from_h5,
    lazy_stack,
    load_memmap,
)

h5py = pytest.importorskip("h5py")

FROZEN = Path(__file__).parent / "frozen"


class Exchanged(TensorClass):
    __module__ = "exchange"
    x: torch.Tensor
    label: str


def for_both_formats():
    entries = {
        "x": torch.arange(6.0).view(2, 3),
        "a b": torch.tensor([True, False]),
        "empty": torch.zeros(2, 0),
        "n": {"z": torch.tensor([1j, 2])},
        "words": NonTensorStack("é", ""),
        "counts": NonTensorStack(1, 2),
        "count": NonTensorData(3),
    }
    return TensorDict(entries, [2], names=["t"])


def for_a_directory():
    entries = {
        "a/b": torch.ones(2, dtype=torch.bfloat16),
        "text": "hi",
        "raw": NonTensorData(b"\0"),
        "each": NonTensorStack(b"a", None),
        "rows": torch.nested.nested_tensor([torch.ones(1, 2), torch.zeros(3, 2)]),
        "lazy": lazy_stack([TensorDict(v=torch.ones(n)) for n in (1, 2)]),
        "typed": Exchanged(x=torch.ones(2), label="l", batch_size=[2]),
    }
    return for_both_formats().rename(None).update(entries)


THEIR_SIDE = """
import sys, warnings
import tensordict
from tensordict import TensorClass, TensorDict
import torch

warnings.simplefilter("ignore")
class Exchanged(TensorClass):
    __module__ = "exchange"
    x: torch.Tensor
    label: str

folder = sys.argv[1]
ours = TensorDict.load_memmap(f"{folder}/ours", allow_pickle=True)
assert ours["raw"] == b"\\0" and type(ours["typed"]) is Exchanged
ours.memmap(f"{folder}/theirs", copy_existing=True)

# Writing over our files, and adding to them, must not leave our additions stale.
changed = TensorDict.load_memmap(f"{folder}/changed", allow_pickle=True)
changed["raw"] = tensordict.NonTensorData(b"new")
del changed["x"]
changed.memmap_(f"{folder}/changed").make_memmap("late", (2,)).fill_(7)

stored = TensorDict.from_h5(f"{folder}/ours.h5", batch_size=[2]).to_tensordict()
stored["count"] = tensordict.NonTensorData(int(stored["count"]))
stored.rename_("t").to_h5(f"{folder}/theirs.h5").close()
"""


def in_key_order(td):
    return TensorDict({key: td.get(key) for key in sorted(td.keys())}, [2], names=td.names)


def test_both_formats_go_to_the_pypi_release_and_come_back(tmp_path, pypi_release):
    for name in ("ours", "changed"):
        for_a_directory().save(tmp_path / name, checksum=True)
    for_both_formats().to_h5(tmp_path / "ours.h5", checksum=True).close()
    pypi_release.run(THEIR_SIDE, str(tmp_path))
    theirs = load_memmap(tmp_path / "theirs", allow_pickle=True)
    assert content(in_key_order(theirs)) == content(in_key_order(for_a_directory()))
    changed = load_memmap(tmp_path / "changed", allow_pickle=True)
    assert (changed["raw"], changed["late"].tolist(), "x" in changed) == (b"new", [7, 7], False)
    with from_h5(tmp_path / "theirs.h5") as stored:
        assert content(stored.to_tensordict()) == content(in_key_order(for_both_formats()))


def frozen_h5():
    """The content of version1.h5. Neither this function nor the file may change."""
    entries = {
        "x": torch.arange(6.0).view(2, 3),
        "a/b": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "shape": torch.zeros(2, 0, dtype=torch.int8),
        "n": {"flag": torch.tensor([True, False])},
        "text": "é",
        "count": NonTensorData(3),
        "pair": NonTensorData((1, b"\0", {2: None})),
        "words": NonTensorStack("a", ""),
        "mixed": NonTensorStack([1, 2], (3,)),
    }
    return TensorDict(entries, [2], names=["t"])


def frozen_directory():
    """The content of version1.memmap. Neither this function nor the files may change."""
    parts = [torch.ones(1, 2), torch.zeros(2, 2)]
    entries = {
        "strided": torch.nested.nested_tensor(parts),
        "jagged": torch.nested.nested_tensor(parts, layout=torch.jagged),
        "unbatched": UnbatchedTensor(torch.arange(3)),
        "lazy": lazy_stack([TensorDict(v=torch.ones(n)) for n in (1, 2)]),
        "typed": Exchanged(x=torch.ones(2), label="l", batch_size=[2]),
    }
    return frozen_h5().update(entries)


def test_files_of_version_1_still_open(tmp_path):
    copy = shutil.copytree(FROZEN / "version1.memmap", tmp_path / "copy")
    assert content(load_memmap(copy, verify=True)) == content(frozen_directory())
    with from_h5(FROZEN / "version1.h5", verify=True) as stored:
        assert content(stored) == content(frozen_h5())
