"""Columns as offsets and UTF-8 in a directory: format version 2."""

import contextlib
import itertools
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import tracemalloc
from pathlib import Path

import pytest
import torch

from support.disk import content, die_at_call, files_in, in_fork
from tensordict import NonTensorStack, TensorDict, append_memmap, load_memmap, pack_memmap
from tensordict_consolidate import ChecksumError, FormatError
from tensordict_consolidate.memmap import _text, open_memmap

pytestmark = pytest.mark.usefixtures("unsynced")
FROZEN = Path(__file__).parent / "frozen"
ODD = ["", "é日本", "\ud800", "\ud83d\ude00"[:1] + "\ude00", None, 3, (1, b"\xff"), {"a": [1.5]}]


def table(words):
    return TensorDict(n=torch.arange(len(words)), s=NonTensorStack(*words), batch_size=[len(words)])


def captions(count):
    return table([f"caption {n:07}" * 6 for n in range(count)])


@pytest.mark.parametrize(
    ("count", "portable", "version"),
    [(1000, None, 1), (20_000, None, 2), (20_000, True, 1), (3, False, 2)],
)
def test_version_2_is_for_large_columns_or_on_request(tmp_path, count, portable, version):
    captions(count).save(tmp_path, portable=portable)
    td, found, _ = open_memmap(tmp_path)
    assert found == version and td["s"] == captions(count)["s"]


@pytest.mark.parametrize(("portable", "version"), [(None, 2), (True, 1)])
def test_a_row_write_turns_a_long_column_into_text_unless_it_is_portable(
    tmp_path, portable, version
):
    captions(1000).memmap(tmp_path, portable=portable)[5] = {"s": "new"}
    td, found, _ = open_memmap(tmp_path)
    assert (found, td[5]["s"], td[6]["s"]) == (version, "new", captions(7)[6]["s"])


def test_opening_verifying_and_rows_take_no_memory_for_the_column(tmp_path):
    captions(50_000).save(tmp_path, checksum=True)
    tracemalloc.start()
    try:
        td = load_memmap(tmp_path)
        td[7] = td[49_999]
        assert td[[7]]["s"] == ["caption 0049999" * 6]
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()
    with pytest.raises(ChecksumError, match="'s'|'n'"):
        load_memmap(tmp_path, verify=True)
    td.memmap_(checksum=True)
    assert load_memmap(tmp_path, verify=True)[7]["s"] == "caption 0049999" * 6


def test_writes_and_appends_from_two_handles_match_a_list_in_bounded_space(tmp_path, monkeypatch):
    monkeypatch.setattr(_text, "_LEAST_EDIT_BYTES", 300)
    chance, model, folder = random.Random(0), list(ODD), tmp_path / "run"
    table(model).save(folder, portable=False)
    handles = [load_memmap(folder), load_memmap(folder)]
    for step in range(200):
        handle = chance.choice(handles)
        if step % 40 == 39:
            append_memmap(folder, table(ODD))
            model += ODD
            handles[1].memmap_refresh_()
        places = chance.sample(range(len(handle)), chance.randint(1, 3))
        words = [chance.choice([*ODD, "x" * chance.randrange(400)]) for _ in places]
        handle[places] = table(words)
        for place, word in zip(places, words):
            model[place] = word
        assert all(list(each["s"]) == model[: len(each)] for each in handles)
    assert json.loads((folder / "s/meta.json").read_text())["__tensordict__"]["generation"] > 3
    assert sum(map(len, files_in(folder / "s").values())) < 20_000
    assert load_memmap(pack_memmap(folder, tmp_path / "run.tdz"))["s"] == model


@pytest.mark.parametrize("new", ["short", "long" * 300_000], ids=["edit", "merge"])
def test_a_row_writer_killed_at_every_step_leaves_the_old_row_or_the_new(tmp_path, new):
    stored = table(["a", "b", "c"]).memmap(tmp_path, portable=False)
    for step in itertools.count():
        code = in_fork(lambda: (die_at_call(step), stored.set_at_("s", new, 1)))  # noqa: B023
        assert load_memmap(tmp_path)["s"] in (["a", "b", "c"], ["a", new, "c"])
        if code != -signal.SIGKILL:
            break
    assert code == 0 and stored["s"] == ["a", new, "c"]
    assert len(os.listdir(tmp_path / "s")) <= 7  # The next merge removes the older generation.


@pytest.mark.parametrize(
    ("name", "at", "cause"),
    [
        ("data", 1, "'s' is not valid UTF-8"),
        ("offsets", 15, "offsets of 's'"),
        ("edits", 25, "'s'"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, name, at, cause):
    table(["ab", "c", "d"]).memmap(tmp_path, portable=False)[2] = {"s": "e"}
    with open(tmp_path / f"s/{name}.0.memmap", "r+b") as file:
        file.seek(at)
        file.write(b"\xc0")
    with pytest.raises(FormatError, match=cause):
        list(load_memmap(tmp_path)["s"])


def test_copying_a_column_does_not_hide_later_writes_to_it(tmp_path):
    stored = table([{"a": 1}, "b"]).memmap(tmp_path / "run", portable=False)
    stored[1] = {"s": "c"}
    assert stored["s"][1] == stored.save(tmp_path / "copy", copy_existing=True)["s"][1] == "c"
    stored[0] = {"s": "new"}
    assert stored["s"] == ["new", "c"]


def test_mutations_give_the_right_data_or_a_named_error(tmp_path):
    table(ODD).save(tmp_path, portable=False, checksum=True)
    chance, files = random.Random(0), files_in(tmp_path / "s")
    for _ in range(300):
        name, old = chance.choice(sorted(files.items()))
        at = chance.randrange(len(old))
        tail = chance.choice([b"", chance.randbytes(1) + old[at + 1 :]])
        (tmp_path / "s" / name).write_bytes(old[:at] + tail)
        with contextlib.suppress(FormatError):
            content(load_memmap(tmp_path))
        with contextlib.suppress(FormatError):
            assert content(load_memmap(tmp_path, verify=True)) == content(table(ODD))
        (tmp_path / "s" / name).write_bytes(old)


def test_the_frozen_samples_of_version_2_open(tmp_path):
    """They hold ``table(ODD)``. The directory then took the row "edited" and an append."""
    copy = shutil.copytree(FROZEN / "version2.memmap", tmp_path / "copy")
    assert load_memmap(copy)["s"] == [ODD[0], "edited", *ODD[2:], "appended"]
    assert content(load_memmap(FROZEN / "version2.tdz", verify=True)) == content(table(ODD))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("start", ["shared", "json", "text"])
def test_processes_that_write_rows_and_append_at_once_lose_nothing(tmp_path, monkeypatch, start):
    monkeypatch.setattr(_text, "_LEAST_EDIT_BYTES", 500)
    td = table([""] * 2).set("s", "") if start == "shared" else table([""] * 2)
    stored = td.memmap(tmp_path, portable=False if start == "text" else None)

    def write(row):
        for number in range(60):
            stored[row] = {"s": str(number) * number}
            assert stored[row]["s"] == str(number) * number

    def append():
        for number in range(60):
            append_memmap(tmp_path, table([str(number)]))

    context = multiprocessing.get_context("fork")
    jobs = [context.Process(target=write, args=(row,)) for row in (0, 1)]
    jobs.append(context.Process(target=append))
    for job in jobs:
        job.start()
    valid = {str(number) * number for number in range(60)}
    while any(job.is_alive() for job in jobs):
        assert stored[1]["s"] in valid and TensorDict.load(tmp_path)[0]["s"] in valid
    assert [job.exitcode for job in jobs] == [0, 0, 0]
    assert load_memmap(tmp_path)["s"] == ["59" * 59] * 2 + list(map(str, range(60)))


def test_an_archive_of_an_edited_column_verifies_by_its_own_checksums(tmp_path):
    captions(3).memmap(tmp_path / "run", portable=False)[1] = {"n": 7, "s": "new"}
    archive = pack_memmap(tmp_path / "run", tmp_path / "run.tdz")
    assert load_memmap(archive, verify=True)[1]["s"] == "new"
    archive.write_bytes(archive.read_bytes().replace(b"new\0", b"old\0"))
    with pytest.raises(ChecksumError, match="edits"):
        load_memmap(archive, verify=True)


def test_a_column_is_read_before_the_files_that_it_shows_change(tmp_path):
    old = TensorDict(n=torch.tensor([5, 6]), batch_size=[2]).save(tmp_path)
    rows = [{"old": row} for row in old["n"].as_subclass(torch.Tensor)]
    table(rows).save(tmp_path, atomic=False, portable=False)
    assert load_memmap(tmp_path)["s"] == [{"old": 5}, {"old": 6}]


@pytest.mark.parametrize("count", [50, 20_000])
@pytest.mark.parametrize("index", [3, slice(3, 5)], ids=str)
def test_a_pickle_of_loaded_rows_holds_no_others(tmp_path, count, index):
    td = captions(count)
    td.save(tmp_path / "d")
    data = pickle.dumps(TensorDict.load(tmp_path / "d")[index])
    assert b"caption 0000040" not in data
    assert pickle.loads(data)["s"] == td[index]["s"]
