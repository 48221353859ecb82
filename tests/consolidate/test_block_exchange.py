"""The PyPI release reads our files, and we read its files."""

import json
import pickle
from pathlib import Path

import pytest

import tensordict_consolidate as stored
from support.blocks import COMMON, OURS_ONLY, Pair, grid, one_storage, plain, row
from tensordict import NonTensorStack, TensorDict, lazy_stack

# Opens each file, and writes what it found again. Only right reading gives right writing.
REWRITE = """
import json, pathlib, pickle, sys, warnings
import torch, tensordict

warnings.simplefilter("ignore")

class Pair(tensordict.TensorClass):
    __module__, __qualname__ = "support.blocks", "Pair"
    x: torch.Tensor
    label: str

sys.modules["support"] = sys.modules["support.blocks"] = sys.modules[__name__]
refused = []
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    is_block = path.suffix == ".td"
    try:
        td = (tensordict.from_consolidated if is_block else tensordict.from_safetensors)(path)
    except Exception:
        refused.append(path.name)
        continue
    if not is_block:
        tensordict.to_safetensors(td, f"{path}.back")
    elif path.stem == "dtypes":  # Its writer cannot align a complex128 after a byte.
        td.select("complex128").update(td).consolidate(f"{path}.back")
    else:
        pickle.loads(pickle.dumps(td)).clone().consolidate(f"{path}.back")
    if path.name == "robot.td":
        td = td.clone()
        td.names = ["renamed"]
        td.consolidate(path, use_buffer=True)
print(json.dumps(refused))
"""
BLOCKS = {
    **COMMON,
    "unicode": lambda: TensorDict(s=NonTensorStack("語", "\udc80"), batch_size=[2]),
    "stack": lambda: lazy_stack([row(0), row(5)], 1),
    "typed": lambda: TensorDict(p=Pair(x=grid(2), label="a", batch_size=[2])),
}
SAFETENSORS = ["robot", "many", "empty", "no_elements", "stack", "text", "typed"]


def unordered(value):
    """The PyPI release keeps no key order."""
    if len(value) == 4 and isinstance(value[0], str) and value[0] != "torch.jagged":
        return [*value[:3], {key: unordered(child) for key, child in value[3]}]
    return value


@pytest.fixture(scope="module")
def exchanged(pypi_release, tmp_path_factory):
    pytest.importorskip("safetensors")
    folder = tmp_path_factory.mktemp("exchange")
    for name, make in {**BLOCKS, **OURS_ONLY}.items():
        make().consolidate(folder / f"{name}.td")
    BLOCKS["column"]().consolidate(folder / "version_2.td", portable=False)
    for name in SAFETENSORS:
        stored.to_safetensors(BLOCKS[name](), folder / f"{name}.safetensors")
    return Path(folder), json.loads(pypi_release.run(REWRITE, str(folder)))


@pytest.mark.parametrize("name", BLOCKS)
def test_a_consolidated_file_goes_there_and_back(name, exchanged):
    back = stored.from_consolidated(exchanged[0] / f"{name}.td.back")
    assert back.is_consolidated()
    sent = pickle.loads(pickle.dumps(back))
    assert unordered(plain(back)) == unordered(plain(sent)) == unordered(plain(BLOCKS[name]()))
    assert one_storage(sent)


@pytest.mark.parametrize("name", SAFETENSORS)
def test_a_safetensors_file_goes_there_and_back(name, exchanged):
    back, wanted = (
        stored.from_safetensors(exchanged[0] / f"{name}.safetensors.back"),
        BLOCKS[name](),
    )
    assert plain(back) == plain(wanted)


def test_it_refuses_what_it_cannot_hold_and_nothing_else(exchanged):
    assert exchanged[1] == sorted(f"{name}.td" for name in [*OURS_ONLY, "version_2"])


def test_a_file_of_ours_that_it_overwrote_in_place_still_opens(exchanged):
    back = stored.from_consolidated(exchanged[0] / "robot.td")
    assert back.names == ["renamed"]
    assert (back == BLOCKS["robot"]()).all()
