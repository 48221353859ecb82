"""A consolidated file gives the right data, or an error that names it and the cause."""

import contextlib
import copy
import json
import os
import struct
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensordict_consolidate as stored
from support.blocks import CONTAINERS, grid, join_file, plain, pypi_file, robot, split_file
from tensordict import NonTensorData, TensorDict
from tensordict_consolidate.common import checks
from tensordict_consolidate.formats import writing

JUNK = [None, True, -1, 0, 1, 7, 2**70, 1.5, "", "lazy", "torch.bool", [], [0], [[]], {}, {"$": 1}]


def places(node, path=()):
    yield path
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in items:
        yield from (
            places(child, (*path, key)) if isinstance(child, (dict, list)) else [(*path, key)]
        )


def mutated(document, data):
    document = copy.deepcopy(document)
    *parents, last = data.draw(st.sampled_from(list(places(document))[1:]))
    node = document
    for key in parents:
        node = node[key]
    if data.draw(st.integers(0, 5)):
        node[last] = data.draw(st.sampled_from(JUNK))
    else:
        del node[last]
    return document


def test_a_file_cut_at_any_length_is_refused():
    content = robot().to_bytes()
    for length in range(len(content)):
        with pytest.raises(stored.FormatError):
            stored.from_bytes(content[:length])


def test_a_change_of_any_byte_is_refused_or_harmless():
    td = TensorDict(a=grid(2), t=NonTensorData((1, 2)))
    content, harmless = td.to_bytes(checksum=True), 0
    for at in range(len(content)):
        changed = bytearray(content)
        changed[at] ^= 0x29 if content[at] == 9 else 1  # A tab becomes a space.
        with contextlib.suppress(stored.FormatError):
            assert plain(stored.from_bytes(changed, verify=True)) == plain(td)
            harmless += 1
    assert harmless == 64 - 8  # The padding.


@settings(max_examples=400)
@given(st.sampled_from(list(CONTAINERS)), st.booleans(), st.data())
def test_malformed_metadata_raises_no_internal_error(name, as_pypi, data):
    content, description, index = split_file(CONTAINERS[name]().to_bytes(checksum=True))
    if as_pypi:
        file = pypi_file(content, mutated(json.loads(index), data))
    else:
        file = join_file(
            content, mutated(description, data), index, compact=data.draw(st.booleans())
        )
    try:
        loaded = stored.from_bytes(file, verify=False)
    except stored.FormatError:
        return
    assert plain(loaded) == plain(stored.from_bytes(loaded.to_bytes()))


@settings(max_examples=200)
@given(st.sampled_from(["lazy", "lazy_unequal", "jagged", "values", "nested", "column"]), st.data())
def test_a_malformed_safetensors_structure_raises_no_internal_error(tmp_path_factory, name, data):
    library = pytest.importorskip("safetensors.torch")
    path = tmp_path_factory.getbasetemp() / "mutated.safetensors"
    stored.to_safetensors(CONTAINERS[name](), path)
    content = path.read_bytes()
    header = json.loads(content[8 : 8 + struct.unpack("<q", content[:8])[0]])
    structure = mutated(json.loads(header["__metadata__"]["tensordict"]), data)
    path.write_bytes(library.save(library.load(content), {"tensordict": json.dumps(structure)}))
    try:
        stored.from_safetensors(path)
    except stored.FormatError as error:
        assert error.source == str(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d["slabs"][1].__setitem__(3, 0), "overlap"),
        (lambda d: d["slabs"][1].__setitem__(3, 66), r"\('arm', 'pos'\).*misaligned"),
        (lambda d: d["slabs"][1].__setitem__(3, -64), "outside"),
        (lambda d: d["slabs"][1].__setitem__(1, [2, 3, 2**40]), "outside"),
        (lambda d: d["slabs"][0].__setitem__(1, [3]), "'id'.*batch size"),
        (lambda d: d["slabs"][0].__setitem__(0, "torch.qint8"), "dtype"),
        (lambda d: d["tree"][2].__setitem__(0, "t"), "distinct key"),
        (lambda d: d.update(nbytes=10**6), "bytes of 1000000"),
    ],
)
def test_an_impossible_description_names_the_file_and_the_cause(edit, cause, tmp_path):
    data, description, index = split_file(robot().to_bytes())
    edit(description)
    (tmp_path / "bad.td").write_bytes(join_file(data, description, index))
    with pytest.raises(stored.FormatError, match=rf"bad\.td: .*{cause}"):
        stored.from_consolidated(tmp_path / "bad.td")


def test_a_later_version_is_refused_by_name():
    with pytest.raises(stored.VersionError, match="version 3"):
        stored.from_bytes(join_file(*split_file(robot().to_bytes()), version=3))


def test_a_directory_is_not_a_consolidated_file(tmp_path):
    with pytest.raises(stored.ForeignDataError, match="load_memmap"):
        stored.from_consolidated(tmp_path)


def test_offsets_that_leave_their_values_are_refused():
    content = bytearray(CONTAINERS["jagged"]().to_bytes(checksum=False))
    stored.from_bytes(content)["j"].offsets()[-1] = 99
    with pytest.raises(stored.MetadataError, match="jagged tensor 'j'"):
        stored.from_bytes(content)


def test_the_limits_hold_for_readers_and_writers(monkeypatch):
    text = b'{"n":' * 200_000 + b"{}" + b"}" * 200_000
    with pytest.raises(stored.LimitError, match="100 levels"):
        stored.from_bytes(text + struct.pack("<q", len(text)))
    deepest = TensorDict({("n",) * 100 + ("x",): grid(1), "s": "[" * 9999 + '\\"'})
    assert stored.from_bytes(deepest.to_bytes())[("n",) * 100 + ("x",)].shape == (1,)
    with pytest.raises(stored.TooDeepError):
        TensorDict(n=deepest).consolidate()
    content = robot().to_bytes(checksum=False)
    monkeypatch.setattr(checks, "MAX_METADATA_BYTES", 100)
    with pytest.raises(stored.LimitError, match="limit is 100"):
        stored.from_bytes(content)
    with pytest.raises(stored.UnstorableError, match="readers accept 100"):
        robot().to_bytes()


def test_verify_names_the_leaf_and_follows_a_new_save(tmp_path):
    path = tmp_path / "data"
    packed = robot().consolidate(path, checksum=True)
    packed["u"].add_(1)
    with pytest.raises(stored.ChecksumError, match="data of 'u'"):
        stored.from_consolidated(path, verify=True)
    packed.consolidate(path)
    assert stored.from_consolidated(path, verify=True)["u"].tolist() == [1, 2]
    with pytest.raises(stored.ChecksumError, match="checksum=True"):
        stored.from_bytes(robot().to_bytes(checksum=False), verify=True)


@pytest.mark.parametrize(
    "entry",
    [NonTensorData(threading.Lock()), grid(2, 2).to_sparse(), torch.ones(2, device="meta")],
    ids=["object", "sparse", "meta"],
)
def test_refused_input_is_named_and_leaves_the_file_alone(entry, tmp_path):
    path = tmp_path / "data"
    robot().consolidate(path)
    before = path.read_bytes()
    with pytest.raises(stored.UnstorableError, match=r"\('n', 'bad'\)"):
        TensorDict({"a": grid(900), ("n", "bad"): entry}).consolidate(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_a_write_that_fails_half_way_never_loads(exists, atomic, tmp_path, monkeypatch):
    path, chunks = tmp_path / "data", writing._chunks
    if exists:
        robot().consolidate(path)

    def fill_the_disk(*arguments):
        yield next(chunks(*arguments))
        raise OSError("No space left on device")

    monkeypatch.setattr(writing, "_chunks", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        robot().zero_().consolidate(path, atomic=atomic, checksum=True)
    assert os.listdir(tmp_path) == (["data"] if exists else [])
    if exists and atomic:
        assert plain(stored.from_consolidated(path)) == plain(robot())
    elif exists:
        with pytest.raises(stored.ForeignDataError, match="did not finish"):
            stored.from_consolidated(path)


def test_saving_onto_the_mapped_file_keeps_the_source(tmp_path):
    path = tmp_path / "data"
    robot().consolidate(path)
    swapped = stored.from_consolidated(path).rename_keys({"t": "u", "u": "t"})
    swapped = TensorDict({key: swapped[key] for key in reversed(list(swapped.keys()))}, [2])
    wanted = plain(swapped.set("more", grid(2, 500)))
    swapped.consolidate(path)
    assert plain(stored.from_consolidated(path)) == plain(swapped) == wanted


@pytest.mark.parametrize("how", ["loaded", "buffered", "mapped", "in_place", "removed"])
def test_its_own_filename_saves_what_the_tensordict_holds_now(how, tmp_path):
    path = tmp_path / "data"
    td = robot().consolidate(path, use_buffer=how == "buffered")
    if how == "loaded":
        td = stored.from_consolidated(path)
    if how == "removed":
        path.unlink()
    for _ in range(2):
        td["t"].add_(1)
        again = td.consolidate(path, atomic=how != "in_place")
        assert (again is td) == (how != "removed")
        assert plain(stored.from_consolidated(path)) == plain(td)


def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path):
    robot().consolidate(tmp_path / "data")
    (tmp_path / "data").chmod(0o640)
    (tmp_path / "link").symlink_to("data")
    TensorDict(a=grid(1)).consolidate(tmp_path / "link", atomic=True)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "data").stat().st_mode & 0o777 == 0o640
    with pytest.raises(IsADirectoryError):
        robot().consolidate(tmp_path)
