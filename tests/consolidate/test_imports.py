"""A program loads only the formats that it uses."""

import subprocess
import sys

import tensordict_consolidate


def test_every_name_of_the_table_is_found():
    assert set(tensordict_consolidate.__all__) <= set(dir(tensordict_consolidate))
    for name in {*tensordict_consolidate._HOMES, *tensordict_consolidate.__all__}:
        assert callable(getattr(tensordict_consolidate, name))
    assert not hasattr(tensordict_consolidate, "nothing")


def test_a_block_loads_no_other_format(tmp_path):
    script = """
import sys, torch
from tensordict import TensorDict
td = TensorDict(x=torch.ones(2), text="a").consolidate()
TensorDict(x=TensorDict.from_bytes(td.to_bytes())["x"]).consolidate("x.td")
TensorDict.from_consolidated("x.td")
folders = "cli checkpoint hdf5 memmap store tables transport workers zarr".split()
others = ["fsspec", "h5py", "pyarrow", "redis", "safetensors", "zarr"]
print([n for n in others + [f"tensordict_consolidate.{f}" for f in folders] if n in sys.modules])
import tensordict_consolidate.memmap
print(callable(tensordict_consolidate.memmap))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=tmp_path)
    assert done.stdout.split() == [b"[]", b"True"], done.stderr
