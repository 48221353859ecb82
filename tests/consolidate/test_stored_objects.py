"""A value that only compares equal to the stored one is still a change."""

import datetime

import numpy as np
import pytest

from support.formats import WRITERS
from tensordict import NonTensorData, NonTensorStack, TensorDict, from_h5, load_memmap
from tensordict_consolidate import UnstorableError

PAIR = "a\ud83d" + "\ude00b"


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


@pytest.mark.parametrize(
    "name", ["consolidate", "save", "save_archive", "to_safetensors", "save_checkpoint"]
)
@pytest.mark.parametrize(
    "value",
    [PAIR, {PAIR: [PAIR, "😀"]}, datetime.datetime(2021, 11, 7, 1, 30, fold=1)],
    ids=["surrogates", "nested surrogates", "fold"],
)
def test_what_plain_json_would_lose_comes_back(tmp_path, name, value):
    writer, data = WRITERS[name], rows(value, 2).set("each", NonTensorStack(value, "b"))
    writer.write(data, path := tmp_path / f"data{writer.suffix}")
    found = writer.read(path)
    assert ascii(found.get("flag").tolist()) == ascii([value, value])
    assert ascii(found.get("each").tolist()) == ascii([value, "b"])


def test_lone_surrogates_in_a_key_or_a_name_stay_apart(tmp_path):
    data = TensorDict({PAIR: "text"}, [1], names=[PAIR])
    for writer in (WRITERS["consolidate"], WRITERS["save"], WRITERS["save_checkpoint"]):
        writer.write(data, path := tmp_path / f"data{writer.suffix}")
        found = writer.read(path)
        assert [*found.keys(), *found.names] == [PAIR, PAIR]
    with pytest.raises(UnstorableError, match="two lone surrogates"):
        WRITERS["to_safetensors"].write(data, tmp_path / "data.safetensors")


def test_an_array_of_an_added_dtype_does_not_become_raw_bytes():
    rational = pytest.importorskip("numpy._core._rational_tests").rational
    with pytest.raises(UnstorableError, match="'flag'"):
        rows(np.ones(2, rational), 1).to_bytes()
