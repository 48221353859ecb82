"""A damaged or half-written directory gives the right data or an error that names it."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.disk import content, die_at_call, files_in, in_fork, rows
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    append_memmap,
    lazy_stack,
    load_memmap,
)
from tensordict_consolidate import (
    ChecksumError,
    ForeignDataError,
    FormatError,
    LimitError,
    MetadataError,
    TruncatedError,
    VersionError,
)
from tensordict_consolidate.memmap import _names

resource = pytest.importorskip("resource", reason="needs Unix")


def everything():
    parts = [torch.ones(1, 2), torch.ones(3, 2)]
    entries = {
        "lazy": lazy_stack([rows()[0], rows()[1]]),
        "strided": torch.nested.nested_tensor(parts),
        "jagged": torch.nested.nested_tensor(parts, layout=torch.jagged),
        "words": NonTensorStack("x", "y"),
        "pair": NonTensorData((1, 2)),
    }
    return rows(2).update(entries)


def edit(file, change):
    meta = json.loads(file.read_text())
    change(meta)
    file.write_text(json.dumps(meta))


def as_the_pypi_release_writes(folder):
    for file in folder.rglob("meta.json"):
        if "jagged" not in str(file.relative_to(folder)):
            edit(file, lambda meta: meta.pop("__tensordict__", None))


DAMAGE = {
    "short_leaf": (TruncatedError, "b.memmap", lambda p: os.truncate(p / "n/b.memmap", 4)),
    "no_leaf": (TruncatedError, "a.memmap", lambda p: os.remove(p / "a.memmap")),
    "no_level": (TruncatedError, "'n'", lambda p: shutil.rmtree(p / "n")),
    "no_last_member": (TruncatedError, "'lazy', 1", lambda p: shutil.rmtree(p / "lazy/1")),
    "no_pickle": (TruncatedError, "'pair'", lambda p: os.remove(p / "pair/other.pickle")),
    "pipe": (
        TruncatedError,
        "a.memmap",
        lambda p: (os.remove(p / "a.memmap"), os.mkfifo(p / "a.memmap")),
    ),
    "loop": (
        MetadataError,
        "same place",
        lambda p: (shutil.rmtree(p / "n"), os.symlink(p, p / "n")),
    ),
    "dtype": (
        ChecksumError,
        "checksum",
        lambda p: edit(p / "meta.json", lambda m: m["a"].update(dtype="torch.int32")),
    ),
    "lost_record": (
        ChecksumError,
        "checksum",
        lambda p: edit(p / "meta.json", lambda m: m.pop("a")),
    ),
    "later": (
        VersionError,
        "version 2",
        lambda p: edit(p / "meta.json", lambda m: m["__tensordict__"].update(version=2)),
    ),
    "foreign": (ForeignDataError, "meta.json", lambda p: (p / "meta.json").write_text("[]")),
    "huge": (LimitError, "limit", lambda p: os.truncate(p / "meta.json", 1 << 32)),
    "deep": (LimitError, "levels", lambda p: (p / "meta.json").write_text("[" * 100_000)),
    "table": (
        MetadataError,
        "'strided'",
        lambda p: (p / "strided.shape.memmap").write_bytes(b"\xff" * 32),
    ),
    "offsets": (
        MetadataError,
        "outside",
        lambda p: (p / "jagged/offsets.memmap").write_bytes(b"\x01" * 24),
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(tmp_path, name):
    kind, text, damage = DAMAGE[name]
    everything().memmap(tmp_path)
    damage(tmp_path)
    with pytest.raises(kind, match=text) as caught:
        load_memmap(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_a_stack_without_a_count_refuses_a_gap(tmp_path):
    lazy_stack([rows()] * 3).memmap(tmp_path)
    as_the_pypi_release_writes(tmp_path)
    assert load_memmap(tmp_path).batch_size == (3, 4)
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(TruncatedError):
        load_memmap(tmp_path)


def test_unescaped_names_of_early_releases_load(tmp_path):
    td = TensorDict({"a b": torch.ones(1), "50%": {"c": torch.ones(1)}})
    td.memmap(tmp_path)
    as_the_pypi_release_writes(tmp_path)
    os.rename(tmp_path / "a%20b.memmap", tmp_path / "a b.memmap")
    os.rename(tmp_path / "50%25", tmp_path / "50%")
    assert content(load_memmap(tmp_path)) == content(td)


def test_what_is_no_directory_of_ours(tmp_path):
    with pytest.raises(FileNotFoundError, match="none"):
        load_memmap(tmp_path / "none")
    (tmp_path / "file").write_text("text")
    with pytest.raises(ForeignDataError, match="is a file"):
        load_memmap(tmp_path / "file")
    with pytest.raises(NotADirectoryError):
        rows().memmap(tmp_path / "file")


@pytest.fixture(scope="module")
def specimens(tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    everything().memmap(ours, checksum=True)
    everything().memmap(theirs)
    as_the_pypi_release_writes(theirs)
    return ours, theirs


@contextlib.contextmanager
def holding(file, data):
    old = file.read_bytes()
    file.write_bytes(data)
    try:
        yield
    finally:
        file.write_bytes(old)


@settings(max_examples=200)
@given(data=st.data())
def test_changed_or_cut_bytes_never_verify_as_other_data(specimens, data):
    folder = specimens[0]
    name, old = data.draw(st.sampled_from(sorted(files_in(folder).items())))
    at = data.draw(st.integers(0, len(old) - 1))
    tail = data.draw(
        st.just(b"") | st.binary(min_size=1, max_size=1).map(lambda b: b + old[at + 1 :])
    )
    with holding(folder / name, old[:at] + tail), contextlib.suppress(FormatError):
        assert content(load_memmap(folder, verify=True)) == content(everything())


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


@settings(max_examples=250)
@given(data=st.data())
def test_any_value_in_the_metadata_loads_or_gives_a_format_error(specimens, data):
    file = data.draw(st.sampled_from(sorted(f for p in specimens for f in p.rglob("meta.json"))))
    meta = json.loads(file.read_text())
    holder, key = data.draw(st.sampled_from(list(places(meta))))
    odd = [None, True, -1, 0, 3, 2**70, 1.5, "", "x", [], [[]], [2, 2**40], {}, {"type": 1}]
    holder[key] = data.draw(st.sampled_from(odd))
    with holding(file, json.dumps(meta).encode()), contextlib.suppress(FormatError):
        root = next(folder for folder in specimens if folder in file.parents)
        assert content(load_memmap(root))


def test_verify_names_the_leaf_and_needs_checksums(tmp_path):
    stored = rows().memmap(tmp_path, checksum=True)
    stored["n", "b"][0] = 5
    with pytest.raises(ChecksumError, match=r"\('n', 'b'\)"):
        load_memmap(tmp_path, verify=True)
    stored.memmap_(checksum=True)
    assert content(load_memmap(tmp_path, verify=True)) == content(stored)
    stored.make_memmap("late", [4])
    with pytest.raises(ChecksumError, match="'late'"):
        load_memmap(tmp_path, verify=True)
    rows().memmap(tmp_path)
    with pytest.raises(ChecksumError, match="checksum=True"):
        load_memmap(tmp_path, verify=True)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_writer_killed_at_every_step_leaves_old_or_new(tmp_path, atomic, unsynced):
    old, new = rows().set("gone", torch.ones(4)), rows(start=1).set("s", "new")
    seen = set()
    for step in itertools.count():
        old.memmap(tmp_path)
        code = in_fork(lambda: (die_at_call(step), new.memmap(tmp_path, atomic=atomic)))  # noqa: B023
        try:
            found = content(load_memmap(tmp_path))
        except ForeignDataError as error:
            found = "interrupted" in str(error)
        seen.add([content(old), content(new), True].index(found))
        if code != -signal.SIGKILL:
            break
    assert code == 0
    assert seen == ({0, 1} if atomic else {0, 1, 2})
    assert not list(tmp_path.rglob("%*"))


def test_a_first_save_that_is_killed_leaves_nothing_or_all_and_no_draft(tmp_path):
    for step in itertools.count():
        code = in_fork(lambda: (die_at_call(step), rows().save(tmp_path / "run")))  # noqa: B023
        if (tmp_path / "run").exists():
            break
        assert code == -signal.SIGKILL
    assert step > 3 and content(load_memmap(tmp_path / "run")) == content(rows())
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 1


def test_a_replacement_is_synced_before_it_counts_and_a_new_directory_is_not(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    rows().save(tmp_path / "run")
    assert not synced
    rows().save(tmp_path / "run")
    assert {path.stat().st_ino for path in (tmp_path / "run").rglob("*.*")} <= set(synced)


def test_a_replacement_keeps_permissions_and_gives_them_to_new_files(tmp_path):
    rows().set("s", NonTensorStack(*"abcd")).memmap(tmp_path)
    group = 12345 if os.getuid() == 0 else os.getgid()
    for path in tmp_path.rglob("*"):
        path.chmod(0o750 if path.is_dir() else 0o640)
        os.chown(path, -1, group)
    stored = rows().update({"s": NonTensorStack(*"abcd"), "new": torch.ones(4)}).memmap(tmp_path)
    stored[0] = {"s": NonTensorData(b"pickled")}
    stored.make_memmap("late", [4])
    append_memmap(tmp_path, stored[:1].clone())
    found = {(path.stat().st_mode & 0o777, path.stat().st_gid) for path in tmp_path.rglob("*.*")}
    assert found == {(0o640, group)}


def test_a_git_lfs_pointer_is_named_even_if_it_is_longer_than_its_tensor(tmp_path):
    rows().memmap(tmp_path)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16\n"
    for name in ("a.memmap", "meta.json"):
        (tmp_path / name).write_text(pointer)
        with pytest.raises(ForeignDataError, match=f"{name}.*Git LFS"):
            load_memmap(tmp_path)


def test_keys_that_a_caseless_volume_would_merge_get_an_alias_only_there(tmp_path, monkeypatch):
    td = TensorDict(Q=torch.ones(2), q=torch.zeros(2))
    if not _names.is_caseless(str(tmp_path)):
        td.memmap(tmp_path / "exact")
        assert {"Q.memmap", "q.memmap"} < files_in(tmp_path / "exact").keys()
        os.remove(tmp_path / "exact/q.memmap")
        os.link(tmp_path / "exact/Q.memmap", tmp_path / "exact/q.memmap")
        with pytest.raises(MetadataError, match="same place"):
            load_memmap(tmp_path / "exact")
    monkeypatch.setattr(_names, "is_caseless", lambda path: True)
    td.memmap(tmp_path / "folding")
    assert len({name.lower() for name in files_in(tmp_path / "folding")}) == 3
    assert content(load_memmap(tmp_path / "folding")) == content(td)


def test_a_save_that_stopped_after_its_commit_is_read_and_then_finished(tmp_path):
    rows().memmap(tmp_path)
    rows(start=1).set("s", "new").memmap(tmp_path / "%next")
    loaded = load_memmap(tmp_path)
    assert (loaded.saved_path, loaded["a"].filename) == (tmp_path, str(tmp_path / "a.memmap"))
    loaded[0] = {"a": 9.0, "s": "kept"}
    loaded["n"].make_memmap("c", [4])
    assert not (tmp_path / "%next").exists()
    assert content(load_memmap(tmp_path)) == content(loaded)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_full_disk_raises_and_leaves_no_mixture(tmp_path, atomic):
    rows().memmap(tmp_path)
    before = files_in(tmp_path)

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match=r"big\.memmap"):
            rows(start=1).set("big", torch.ones(4, 999)).memmap(tmp_path, atomic=atomic)

    assert in_fork(write) == 0
    if atomic:
        assert files_in(tmp_path) == before
    else:
        with pytest.raises(ForeignDataError, match="interrupted"):
            load_memmap(tmp_path)


def test_a_reader_beside_atomic_writers_sees_whole_versions(tmp_path, unsynced):
    versions = [rows(start=start) for start in range(3)]
    versions[0].save(tmp_path)
    writers = [
        threading.Thread(target=lambda td=td: [td.save(tmp_path) for _ in range(10)])
        for td in versions[1:]
    ]
    for writer in writers:
        writer.start()
    seen = []
    while any(writer.is_alive() for writer in writers):
        seen.append(content(load_memmap(tmp_path)))
    assert seen and all(found in list(map(content, versions)) for found in seen)


@pytest.mark.parametrize("atomic", [False, True])
def test_files_that_are_not_ours_stay(tmp_path, atomic):
    rows().memmap(tmp_path)
    theirs = {"notes.txt": b"1", "stray.memmap": b"2", os.path.join("n", "log"): b"3"}
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    TensorDict(z=torch.ones(1)).memmap(tmp_path, atomic=atomic)
    found = files_in(tmp_path)
    assert found.keys() - theirs.keys() == {"meta.json", "z.memmap"}
    assert theirs.items() <= found.items()


def test_saving_without_hard_links(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    rows().save(tmp_path).save(tmp_path).add_(1)
    assert content(load_memmap(tmp_path)) == content(rows() + 1)


def test_what_is_in_the_way_is_refused_and_no_link_is_written_through(tmp_path):
    target, outside = tmp_path / "target", tmp_path / "outside"
    target.mkdir(), outside.mkdir()
    (outside / "file").write_bytes(bytes(16))
    (target / "meta.json").write_text('{"author": "another program"}')
    with pytest.raises(FileExistsError):
        rows().memmap(target)
    os.remove(target / "meta.json")
    os.symlink(outside, target / "n")
    with pytest.raises(NotADirectoryError):
        rows().memmap(target)
    os.remove(target / "n")
    os.symlink(outside / "file", target / "a.memmap")
    rows().memmap(target)
    assert files_in(outside) == {"file": bytes(16)}


def test_read_only_files_load_and_are_not_overwritten():
    def as_a_user(folder):
        if os.getuid() == 0:
            os.setuid(65534)
        with pytest.warns(RuntimeWarning, match="read-only"):
            loaded = load_memmap(folder).add_(1)
        assert content(loaded) == content(TensorDict.load(folder) + 1)
        for action in (lambda: load_memmap(folder, mode="r+"), lambda: rows().memmap(folder)):
            with pytest.raises(PermissionError):
                action()

    with tempfile.TemporaryDirectory() as folder:
        rows().memmap(folder)
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o777 if path.is_dir() else 0o444)
        assert in_fork(lambda: as_a_user(folder)) == 0


@pytest.mark.parametrize("anonymous", [False, True])
def test_more_leaves_than_descriptors(tmp_path, anonymous):
    td = TensorDict({f"k{i}": torch.full((2,), i) for i in range(300)})

    def store():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        assert content(td.memmap(None if anonymous else tmp_path)) == content(td)

    assert in_fork(store) == 0


def test_a_tensor_without_bytes_leaves_the_old_tree_also_in_place(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    TensorDict(x=torch.ones(3)).save(tmp_path)
    with pytest.raises(RuntimeError):
        TensorDict(x=TwoTensor(torch.zeros(3), torch.zeros(3))).save(tmp_path, atomic=False)
    assert TensorDict.load(tmp_path)["x"].tolist() == [1, 1, 1]
