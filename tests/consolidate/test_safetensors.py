"""safetensors files, ours and other people's."""

import io
import json
import os
import tracemalloc

import fsspec
import pytest
import torch

from support.blocks import CONTAINERS, Pair, grid, plain, robot
from support.containers import assert_holds, sample
from support.disk import random_tensor
from tensordict import TensorDict, from_safetensors, to_safetensors
from tensordict_consolidate import FormatError, UnstorableError
from tensordict_consolidate.cli import main
from tensordict_consolidate.common import streaming
from tensordict_consolidate.formats import safetensors_file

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


def test_a_key_that_is_not_utf8_is_refused_by_name(tmp_path):
    with pytest.raises(UnstorableError, match=r"ud800.*UTF-8"):
        to_safetensors(TensorDict({"\ud800": grid(2)}), tmp_path / "data")
    assert not os.listdir(tmp_path)


def test_a_float4_scalar_is_refused_by_its_key(tmp_path):
    scalar = torch.zeros((), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(UnstorableError, match=r"\('n', 'packed'\).*one dimension"):
        to_safetensors(TensorDict(n={"packed": scalar}), tmp_path / "data")
    assert os.listdir(tmp_path) == []


def test_any_container_is_written_in_pieces(make, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 64)
    to_safetensors(make(sample(2, 3)), tmp_path / "data")
    assert_holds(from_safetensors(tmp_path / "data").to_tensordict(), sample(2, 3))


def test_every_dtype_goes_both_ways_with_the_library(tmp_path):
    dtypes = safetensors_file._DTYPES
    td = TensorDict({code: random_tensor((3, 1), dtype, 0) for code, dtype in dtypes.items()})
    to_safetensors(td, tmp_path / "ours", metadata={"licence": "é"})
    library.save_file(dict(td.items()), tmp_path / "theirs")
    for back in (library.load_file(tmp_path / "ours"), from_safetensors(tmp_path / "theirs")):
        assert {code: plain(back[code]) for code in dtypes} == {k: plain(td[k]) for k in dtypes}
    assert metadata_of(tmp_path / "ours")["licence"] == "é"


def metadata_of(path):
    with library.safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("metadata", [{"step": 3}, {"tensordict": "mine"}])
def test_bad_metadata_is_refused(metadata, tmp_path):
    with pytest.raises((TypeError, ValueError), match=next(iter(metadata))):
        to_safetensors(robot(), tmp_path / "data", metadata=metadata)
    assert not os.listdir(tmp_path)


def raw_file(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def record(start, stop, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": record(0, 3), "b": record(2, 4)}, "'b'.*do not follow"),
        ({"a": record(1, 4)}, "'a'.*do not follow"),
        ({"a": record(0, 3)}, "1 byte.* follow"),
        ({"a": record(0, 2**40)}, "ends before.*'a'"),
        ({"a": record(0, 4, "F32", [2])}, "'a'.*not those"),
        ({"a": record(0, 3, "F6_E2M3", [4])}, "torch has no.*F6"),
        ({"a": [0, 4]}, "does not describe"),
        ({"a": record(0, 4), "__metadata__": {"step": 1}}, "strings"),
    ],
)
def test_a_bad_header_is_refused_by_name(header, cause, tmp_path):
    with pytest.raises(FormatError, match=cause):
        from_safetensors(raw_file(tmp_path / "data", header, bytes(4)))


def test_tensors_at_odd_offsets_load(tmp_path):
    header = {"a": record(0, 1), "b": record(1, 9, "F32", [2]), "c": record(9, 10)}
    td = from_safetensors(
        raw_file(tmp_path / "data", header, b"\1" + grid(2).numpy().tobytes() + b"\2")
    )
    assert td["b"].tolist() == [0, 1] and td["b"].data_ptr() % 4 == 0


def test_loaded_tensors_are_private_and_apart(tmp_path):
    path = tmp_path / "data"
    to_safetensors(TensorDict(small=grid(2), large=grid(100_000)), path)
    td = from_safetensors(path)
    td["small"].add_(1)
    assert from_safetensors(path)["small"].tolist() == [0, 1]
    to_safetensors(td.neg(), path)
    assert td["large"].equal(grid(100_000))
    torch.save(td["small"], buffer := io.BytesIO())
    assert buffer.tell() < 10_000


def test_a_file_that_is_replaced_after_its_header_was_read_gives_that_version(
    tmp_path, monkeypatch
):
    path, real = tmp_path / "data", safetensors_file.map_file
    to_safetensors(TensorDict(x=grid(2), step="old"), path)

    def late(*arguments):
        to_safetensors(TensorDict(x=-grid(2), step="new"), path)
        return real(*arguments)

    monkeypatch.setattr(safetensors_file, "map_file", late)
    td = from_safetensors(path)
    assert (td["x"].tolist(), td["step"]) == ([0, 1], "old")


@pytest.mark.parametrize("rows", [100_000, 10**12])
def test_a_stack_that_no_bytes_pay_for_comes_back_dense(rows, tmp_path):
    stack = {"batch_size": [rows], "stack_dim": 0, "keys": {"s": {"non_tensor": "a"}}}
    root = {"batch_size": [], "keys": {key: {"td": stack} for key in "ab"}}
    library.save_file(
        {}, tmp_path / "data", {"tensordict": json.dumps({"version": 1, "root": root})}
    )
    tracemalloc.start()
    td = from_safetensors(tmp_path / "data")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (td["b"].batch_size, td["b", "s"]) == ((rows,), "a") and peak < 1 << 20


def test_an_empty_stack_of_the_pypi_release_opens(tmp_path):
    root = {"batch_size": [0, 2], "names": None, "stack_dim": 0, "keys": {}}
    library.save_file(
        {}, tmp_path / "data", {"tensordict": json.dumps({"version": 1, "root": root})}
    )
    td = from_safetensors(tmp_path / "data")
    assert (td.batch_size, td.tensordicts) == ((0, 2), [])


def test_a_class_that_is_not_defined_gives_its_data(tmp_path):
    to_safetensors(TensorDict(p=Pair(x=grid(2), label="a")), tmp_path / "data")
    content = (tmp_path / "data").read_bytes()
    (tmp_path / "data").write_bytes(content.replace(b".Pair", b".Gone"))
    pair = from_safetensors(tmp_path / "data")["p"]
    assert (type(pair), pair["x"].tolist(), pair["label"]) == (TensorDict, [0, 1], "a")


def language_model():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def test_a_weight_that_save_model_stored_once_is_one_tensor_under_both_names(tmp_path):
    saved, model = language_model(), language_model()
    library.save_model(saved, str(tmp_path / "data"), {"note": "text"})
    td = from_safetensors(tmp_path / "data")
    assert list(td.keys()) == ["0", "1"] and td["0", "weight"] is td["1", "weight"]
    td.to_module(model)
    assert model(torch.arange(5)).equal(saved(torch.arange(5)))


def sharded(folder, **homes):
    """Write two shards as a hub's cache keeps them: each name is a link to a file elsewhere."""
    (folder / "blobs").mkdir()
    (folder / "model").mkdir()
    library.save_file({"a.w": grid(2), "b.w": -grid(2)}, folder / "blobs/1", {"format": "pt"})
    library.save_file({"b.w": grid(3), "b.extra": grid(1)}, folder / "blobs/2")
    homes = {"a.w": "one.safetensors", "b.w": "two.safetensors", **homes}
    index = {"metadata": {"total_size": 20, "head": "a.w"}, "weight_map": homes}
    (folder / "blobs/3").write_text(json.dumps(index, indent=2))
    for blob, name in enumerate(["one.safetensors", "two.safetensors", "index.json"], 1):
        (folder / "model" / name).symlink_to(f"../blobs/{blob}")
    return folder / "model/index.json"


def test_shards_open_by_their_index_from_a_path_or_a_url(tmp_path, capsys):
    index = sharded(tmp_path)
    memory = fsspec.filesystem("memory")
    for path in index.parent.iterdir():
        memory.pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    for place in (index, f"memory://{tmp_path.name}/index.json"):
        td = from_safetensors(place)
        found = {key: leaf.tolist() for key, leaf in td.flatten_keys().items()}
        assert found == {"a.w": [0, 1], "b.w": [0, 1, 2], "b.extra": [0], "head": [0, 1]}
        assert td["head"] is td["a", "w"]
    assert main(["inspect", str(index)]) == 0 and "4 tensor" in capsys.readouterr().out
    memory.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize(
    ("home", "cause"),
    [
        ("three.safetensors", "'three.safetensors' is missing"),
        ("one.safetensors", "'one.safetensors' lacks 'c'"),
        ("../blobs/1", "not a file beside it"),
        ("/blobs/1", "not a file beside it"),
        (7, "weight_map"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_is_refused(home, cause, tmp_path):
    with pytest.raises(FormatError, match=cause):
        from_safetensors(sharded(tmp_path, c=home))


def test_a_git_lfs_pointer_is_named_as_a_file_and_as_a_shard(tmp_path):
    index = sharded(tmp_path)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n"
    (tmp_path / "blobs/2").write_text(pointer)
    for path in (index, index.with_name("two.safetensors")):
        with pytest.raises(FormatError, match=r"two\.safetensors.*Git LFS"):
            from_safetensors(path)


def test_convert_keeps_the_metadata_or_says_that_it_cannot(tmp_path, capsys):
    source = tmp_path / "in.safetensors"
    library.save_file({"w": grid(2)}, source, {"licence": "MIT", "format": "pt"})
    assert main(["convert", str(source), str(tmp_path / "out.safetensors")]) == 0
    assert metadata_of(tmp_path / "out.safetensors")["licence"] == "MIT"
    assert not capsys.readouterr().err
    assert main(["convert", str(source), str(tmp_path / "out.td")]) == 0
    assert "'licence'" in capsys.readouterr().err


def test_a_url_is_refused_for_writing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="URL"):
        to_safetensors(robot(), "memory://models/a.safetensors")
    assert not os.listdir(tmp_path)
