"""A value that only compares equal to the stored one is still a change."""

import pytest

from tensordict import NonTensorData, TensorDict, from_h5, load_memmap


def rows(value, count):
    return TensorDict(flag=NonTensorData(value, batch_size=[count]), batch_size=[count])


def test_a_directory_keeps_true_apart_from_one(tmp_path):
    td = rows(1, 3).memmap(tmp_path)
    td[:2].update_(rows(True, 2))
    assert repr(load_memmap(tmp_path).get("flag").tolist()) == "[True, True, 1]"


def test_hdf5_keeps_true_apart_from_one_inside_a_value(tmp_path):
    pytest.importorskip("h5py")
    td = rows({"k": 1}, 2).to_h5(tmp_path / "data")
    td[:1] = rows({"k": True}, 1)
    td.close()
    assert repr(from_h5(tmp_path / "data").get("flag").tolist()) == "[{'k': True}, {'k': 1}]"
