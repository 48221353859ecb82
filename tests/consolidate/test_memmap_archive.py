"""Archives: writing, mapping, zips of other tools, damage, and exchange with the PyPI release."""

import contextlib
import io
import os
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile
from multiprocessing.reduction import ForkingPickler

import fsspec
import pytest
import torch

from support.disk import content, files_in, rows
from tensordict import (
    NonTensorStack,
    TensorDict,
    append_memmap,
    is_memmap_archive,
    lazy_stack,
    load_memmap,
    pack_memmap,
    refresh_archive_checksums,
    unpack_memmap,
)
from tensordict_consolidate import ChecksumError, FormatError, TruncatedError

pytestmark = pytest.mark.usefixtures("unsynced")
METHODS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def episode():
    entries = {"é x": torch.arange(4).double(), "word": NonTensorStack(*"abcd"), "task": "lift"}
    return rows().update(entries).set("lazy", lazy_stack([TensorDict(v=n) for n in range(4)]))


def rezipped(path, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", method) as new:
        for name, data in members.items():
            new.writestr(name, data)


@pytest.mark.parametrize("compression", [None, "deflate", "bzip2", "lzma", zipfile.ZIP_DEFLATED])
def test_an_archive_is_a_zip_of_the_directory(tmp_path, compression):
    episode().save(tmp_path / "run")
    result = episode().save(tmp_path / "a", archive=True, compression=compression)
    assert content(result) == content(episode()) and not (result.is_locked or result.is_memmap())
    for path in (
        tmp_path / "a",
        pack_memmap(tmp_path / "run", tmp_path / "b", compression=compression),
    ):
        with zipfile.ZipFile(path) as file:
            assert {name: file.read(name) for name in file.namelist()} == files_in(tmp_path / "run")
        assert is_memmap_archive(path)
        assert content(load_memmap(path, num_threads=2, verify=True)) == content(episode())
        assert files_in(unpack_memmap(path, tmp_path / "back")) == files_in(tmp_path / "run")


def test_a_large_member_inflates_in_several_steps(tmp_path):
    td = TensorDict(zeros=torch.zeros(20 << 20, dtype=torch.uint8), noise=torch.rand(400_000))
    assert (td.save(tmp_path / "a.tdz", compression="deflate") == td).all()


def test_stored_tensors_are_aligned_private_mappings_with_storages_of_their_own(tmp_path):
    episode().save(path := tmp_path / "a.tdz")
    loaded, before = load_memmap(path), path.read_bytes()
    assert all(leaf.data_ptr() % 64 == 0 for leaf in (loaded["a"], loaded["é x"], loaded["n", "b"]))
    assert loaded["a"].untyped_storage().nbytes() == 16
    loaded[0] = episode()[1]
    assert path.read_bytes() == before
    load_memmap(path, mode="r+")["é x"].fill_(9)
    assert load_memmap(path, subpath="n")["b"].equal(rows()["n", "b"])
    assert load_memmap(path)["é x"].tolist() == [9] * 4


def test_writes_in_place_reach_the_file_and_need_new_checksums(tmp_path):
    buffer = episode().memmap_like(path := tmp_path / "a.tdz")
    pickle.loads(ForkingPickler.dumps(buffer))[1] = {"a": 5.0}
    with pytest.raises(RuntimeError, match="archive cannot change"):
        buffer[2] = {"a": 6.0, "word": "new"}
    torch.save(buffer, io.BytesIO())
    assert episode().memmap_like(path)["a"].tolist() == [0, 5, 0, 0]
    for action in (
        lambda: load_memmap(path, verify=True),
        lambda: unpack_memmap(path, tmp_path / "d"),
    ):
        with pytest.raises(ChecksumError, match="refresh_archive_checksums"):
            action()
    assert os.listdir(tmp_path) == ["a.tdz"]
    with zipfile.ZipFile(refresh_archive_checksums(path)) as file:
        assert file.testzip() is None
    rows().save(tmp_path / "b.tdz", compression="deflate")
    with pytest.raises(ValueError, match="uncompressed"):
        load_memmap(tmp_path / "b.tdz", mode="r+")


def test_zips_of_other_tools_load(tmp_path):
    episode().save(tmp_path / "run")
    inside = shutil.make_archive(tmp_path / "inside", "zip", tmp_path / "run")
    around = shutil.make_archive(tmp_path / "around", "zip", tmp_path, "run")
    episode().save(unaligned := tmp_path / "unaligned.tdz")
    rezipped(unaligned, lambda members: None)
    for path in (inside, around, unaligned):
        assert content(load_memmap(path)) == content(episode())
    found = [
        is_memmap_archive(path) for path in (inside, around, tmp_path, __file__, tmp_path / "x")
    ]
    assert found == [True, False, False, False, False]


@pytest.mark.parametrize("top", ["", "run\\"])
def test_a_zip_with_the_separator_of_windows_loads(tmp_path, top):
    TensorDict(a={"b": torch.arange(3)}).save(tmp_path / "a.tdz", compression="deflated")
    with zipfile.ZipFile(tmp_path / "a.tdz") as ours, zipfile.ZipFile(tmp_path / "w", "w") as other:
        other.writestr(f"{top}a\\", b"")
        for name in ours.namelist():
            other.writestr(top + name.replace("/", "\\"), ours.read(name))
    for path in (tmp_path / "w", unpack_memmap(tmp_path / "w", tmp_path / "copy")):
        assert TensorDict.load(path)["a", "b"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="compresslevel=99"):
        pack_memmap(tmp_path / "copy", tmp_path / "b.tdz", compression="deflate", compresslevel=99)


def test_an_archive_opens_from_a_url_and_reads_only_what_is_asked_for(tmp_path, monkeypatch):
    episode().set("big", torch.rand(4, 100_000)).save(tmp_path / "a.tdz")
    system, sizes = fsspec.filesystem("memory"), []
    system.pipe("/archives/a.tdz", (tmp_path / "a.tdz").read_bytes())
    fetch = type(system).cat_file

    def counting(self, *args, **kwargs):
        sizes.append(len(data := fetch(self, *args, **kwargs)))
        return data

    monkeypatch.setattr(type(system), "cat_file", counting)
    assert content(TensorDict.load("memory://archives/a.tdz", subpath="n")) == content(rows()["n"])
    assert 0 < sum(sizes) < 100_000
    assert content(load_memmap("memory://archives/a.tdz")) == content(
        load_memmap(tmp_path / "a.tdz")
    )
    with pytest.raises(FormatError, match="directory"):
        load_memmap("memory://archives")
    with pytest.raises(ValueError, match="URL"):
        load_memmap("memory://archives/a.tdz", mode="r+")
    system.rm("/archives/a.tdz")


@pytest.mark.parametrize("name", ["../out", "/out", "n/../../out", "..\\out", "%next/meta.json"])
def test_no_member_reaches_outside_the_target(tmp_path, name):
    rows().save(path := tmp_path / "a.tdz")
    rezipped(path, lambda members: members.update({name: b"x"}))
    with pytest.raises(FormatError, match="no place"):
        unpack_memmap(path, tmp_path / "deep/run")
    assert os.listdir(tmp_path) == ["a.tdz"]


@pytest.mark.parametrize("method", METHODS)
def test_a_member_that_inflates_past_its_size_is_refused_at_once(tmp_path, method):
    TensorDict(a=torch.zeros(4)).save(path := tmp_path / "a.tdz")
    rezipped(path, lambda members: members.update({"a.memmap": bytes(12_345_678)}), method)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<I", 12_345_678), struct.pack("<I", 16))
    )
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=r"a\.memmap.*inflates past"):
            load_memmap(path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000  # LZMA's dictionary takes 8 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("data", [None, b"abc"])
def test_a_missing_or_short_member_is_named_and_replaces_nothing(tmp_path, data):
    rows().save(path := tmp_path / "a.tdz"), rows().save(tmp_path / "run")
    rezipped(path, lambda all: all.update({"n/b.memmap": data}) if data else all.pop("n/b.memmap"))
    for action in (load_memmap, lambda path: unpack_memmap(path, tmp_path / "run")):
        with pytest.raises(TruncatedError, match="'n', 'b'"):
            action(path)
    assert content(load_memmap(tmp_path / "run")) == content(rows())


@pytest.mark.parametrize("compression", [None, "deflate", "lzma"])
def test_mutations_give_the_right_data_or_a_named_error(tmp_path, compression):
    td = rows().set("s", NonTensorStack(*"abcd"))
    td.save(path := tmp_path / "a.tdz", compression=compression, portable=False)
    chance, old = random.Random(0), path.read_bytes()
    for _ in range(250):
        at = chance.randrange(len(old))
        os.remove(path)
        path.write_bytes(old[:at] + (chance.randbytes(1) + old[at + 1 :]) * (chance.random() > 0.1))
        with contextlib.suppress(FormatError):
            assert content(load_memmap(path, verify=True)) == content(td)


def test_packing_refuses_what_is_no_tensordict_or_would_hold_itself(tmp_path):
    rows().save(tmp_path / "run")
    for source, target in [("", "a.tdz"), ("none", "a.tdz"), ("run", "run/n/a.tdz")]:
        with pytest.raises(ValueError, match="directory"):
            pack_memmap(tmp_path / source, tmp_path / target)
    with pytest.raises(ValueError, match="not a zip"):
        refresh_archive_checksums(tmp_path / "run/meta.json")


THEIR_SIDE = """
import sys, warnings
import tensordict, torch
from tensordict import TensorDict

warnings.simplefilter("ignore")
folder = sys.argv[1]
for name, compression in [("stored", None), ("deflate", "deflate")]:
    ours = TensorDict.load_memmap(f"{folder}/{name}.tdz")
    ours.save(f"{folder}/their_{name}.tdz", compression=compression)
TensorDict.load_memmap(f"{folder}/stored.tdz", mode="r+")["a"].add_(1)
tensordict.refresh_archive_checksums(f"{folder}/stored.tdz")
log = TensorDict.load_memmap(f"{folder}/log")
assert log["n", "b"][:, 0].tolist() == list(range(10, 16))
log.clone().save(f"{folder}/their_log")
for path in ("text", "text.tdz"):
    try:
        TensorDict.load_memmap(f"{folder}/{path}")
    except Exception:
        continue
    sys.exit(f"{path} has format version 2, and was not refused")
"""


def test_archives_and_appends_go_both_ways_and_version_2_is_refused(tmp_path, pypi_release):
    for name in ("stored", "deflate"):
        episode().save(tmp_path / f"{name}.tdz", compression=name)
    for name in ("text", "text.tdz"):
        episode().save(tmp_path / name, portable=False)
    rows().save(tmp_path / "log")
    append_memmap(tmp_path / "log", rows(2, 4))
    pypi_release.run(THEIR_SIDE, str(tmp_path))
    for name in ("stored", "deflate"):
        theirs = load_memmap(tmp_path / f"their_{name}.tdz", verify=True)
        assert all(content(theirs.get(key)) == content(value) for key, value in episode().items())
    assert load_memmap(tmp_path / "stored.tdz", verify=True)["a"].tolist() == [1, 2, 3, 4]
    append_memmap(tmp_path / "their_log", rows(2, 6))
    assert (load_memmap(tmp_path / "their_log") == rows(8)).all()
