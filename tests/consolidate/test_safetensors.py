"""safetensors files, ours and other people's."""

import os

import pytest
import torch

from support.blocks import CONTAINERS, Pair, grid, plain, robot
from tensordict import TensorDict, from_safetensors, lazy_stack, to_safetensors
from tensordict_consolidate import FormatError, UnstorableError
from tensordict_consolidate.formats import safetensors as ours

library = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "dtypes"])
def test_a_container_comes_back_whole(name, tmp_path):
    td = CONTAINERS[name]()
    for source in (td, td.consolidate()):
        to_safetensors(source, tmp_path / "data")
        assert plain(from_safetensors(tmp_path / "data")) == plain(td)


def test_a_root_keeps_its_class_and_takes_a_device(tmp_path):
    to_safetensors(Pair(x=grid(2), label="a", batch_size=[2]), tmp_path / "data")
    back = from_safetensors(tmp_path / "data", device="meta")
    assert (type(back), back.device.type, back.x.is_meta) == (Pair, "meta", True)


def test_tied_tensors_are_saved_under_the_names_of_a_state_dict(tmp_path):
    weight = grid(4)
    to_safetensors(TensorDict(a={"w": weight}, b={"w": weight}, c=weight[1:]), tmp_path / "data")
    saved = {name: tensor.tolist() for name, tensor in library.load_file(tmp_path / "data").items()}
    assert saved == {"a.w": [0, 1, 2, 3], "b.w": [0, 1, 2, 3], "c": [1, 2, 3]}


@pytest.mark.parametrize(
    ("names", "keys"),
    [(["0.w", "0.b", "x"], [("0", "b"), ("0", "w"), "x"]), (["a", "a.b.c"], ["a", "a.b.c"])],
)
def test_foreign_names_are_split_at_dots_unless_they_collide(names, keys, tmp_path):
    library.save_file({name: grid(2) for name in names}, tmp_path / "data")
    assert list(from_safetensors(tmp_path / "data").keys(True, True)) == keys


def test_refused_input_leaves_the_file_alone(tmp_path):
    to_safetensors(robot(), tmp_path / "data")
    with pytest.raises(UnstorableError, match=r"'z'.*complex128"):
        to_safetensors(TensorDict(z=grid(2, dtype=torch.complex128)), tmp_path / "data")
    with pytest.raises(ValueError, match="both be named"):
        to_safetensors(TensorDict({"a.b": grid(1), "a": {"b": grid(1)}}), tmp_path / "data")
    assert plain(from_safetensors(tmp_path / "data")) == plain(robot())
    assert os.listdir(tmp_path) == ["data"]


def test_a_file_cut_short_is_refused_by_name(tmp_path):
    to_safetensors(robot(), tmp_path / "data")
    content = (tmp_path / "data").read_bytes()
    for length in range(0, len(content), 7):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(FormatError, match="cut: "):
            from_safetensors(tmp_path / "cut")


def test_copies_past_the_budget_go_through_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(ours, "CHUNK_BYTES", 0)
    td = lazy_stack([TensorDict(a=grid(20_000, start=at)) for at in range(2)])
    to_safetensors(td, tmp_path / "data")
    assert from_safetensors(tmp_path / "data")["a"].equal(td["a"])
    assert os.listdir(tmp_path) == ["data"]


def test_a_key_that_is_not_utf8_is_refused_by_name(tmp_path):
    with pytest.raises(UnstorableError, match=r"ud800.*UTF-8"):
        to_safetensors(TensorDict({"\ud800": grid(2)}), tmp_path / "data")
    assert not os.listdir(tmp_path)


def test_a_float4_scalar_is_refused_by_its_key(tmp_path):
    scalar = torch.zeros((), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(UnstorableError, match=r"\('n', 'packed'\).*one dimension"):
        to_safetensors(TensorDict(n={"packed": scalar}), tmp_path / "data")
    assert os.listdir(tmp_path) == []
