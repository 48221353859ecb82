"""Version 2 of the consolidated file: rows as offsets and UTF-8."""

import contextlib
import io
import itertools
import json
import pathlib
import pickle
import random
import sys
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import tensordict_consolidate as stored
from support.blocks import grid, join_file, plain, split_file
from tensordict import NonTensorStack, TensorDict, from_consolidated
from tensordict_consolidate.cli import main
from tensordict_consolidate.common import strings

VERSION_2 = pathlib.Path(__file__).with_name("version_2")
MIXED = ["", "é語🙂", "\ud83d\ude42"[:1], "\ud83d" + "\ude42", None, 7, b"\xff", {"k": (1,)}]


def sample():
    words = NonTensorStack(*[f"row {at}" for at in range(16)]).reshape(8, 2)
    nested = TensorDict(words=words, batch_size=[8, 2])
    return TensorDict(
        ids=grid(8), mixed=NonTensorStack(*MIXED), n=nested, tag="all", batch_size=[8]
    )


def prompts(rows, width=1):
    text = NonTensorStack(*[f"prompt {at}" * width for at in range(rows)])
    return TensorDict(ids=torch.arange(rows), text=text, batch_size=[rows])


def version_of(content):
    return 2 if any(type(record) is dict for record in split_file(content)[1]["objects"]) else 1


def test_the_sample_of_version_2_still_opens():
    assert plain(from_consolidated(VERSION_2 / "columns.td", verify=True)) == plain(sample())


def test_the_specification_is_enough_to_read_a_row():
    content = sample().to_bytes(portable=False)
    column = split_file(content)[1]["objects"][0]
    start, size = column["start"], column["size"]
    offsets = np.frombuffer(content, "<i8", column["rows"] + 1, start + size + -size % 64)
    rows = [content[start + a : start + b] for a, b in itertools.pairwise(offsets)]
    assert (rows[1].decode(), rows[5][:1], json.loads(rows[5][1:])) == (MIXED[1], b"\xff", 7)


@pytest.mark.parametrize(
    ("td", "portable", "version"),
    [
        (prompts(100), None, 1),
        (prompts(100), False, 2),
        (prompts(strings.MAX_PORTABLE_ROWS + 1), None, 2),
        (prompts(2, 100_000), None, 2),
        (prompts(2, 100_000), True, 1),
        (TensorDict(x=grid(2), s="one value"), False, 1),
    ],
    ids=range(6),
)
def test_size_or_request_chooses_the_version(td, portable, version):
    content = td.to_bytes(portable=portable)
    assert version_of(content) == version
    assert TensorDict.from_bytes(content).to_dict().keys() == td.to_dict().keys()


def test_convert_gives_the_portable_form(tmp_path):
    command = ["convert", str(tmp_path / "a.td"), str(tmp_path / "b.td"), "--portable"]
    sample().consolidate(tmp_path / "a.td", portable=False)
    assert main(command) != 0  # The PyPI release reads no bytes.
    sample().exclude("mixed").consolidate(tmp_path / "a.td", portable=False)
    assert main(command) == 0
    assert version_of((tmp_path / "b.td").read_bytes()) == 1
    assert plain(from_consolidated(tmp_path / "b.td")) == plain(sample().exclude("mixed"))


@pytest.mark.parametrize("command", [None, "inspect", "verify"])
def test_no_column_is_held_in_memory(command, tmp_path):
    def run(path):
        if command is None:
            assert from_consolidated(path)[torch.tensor([1])]["text"] == ["prompt 1" * 20]
        else:
            assert main([command, str(path)]) == 0

    for name, rows in [("small", 2), ("large", 100_000)]:
        prompts(rows, 20).consolidate(tmp_path / name, checksum=True, portable=False)
    run(tmp_path / "small")
    tracemalloc.start()
    run(tmp_path / "large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "large").stat().st_size / 4


def test_written_rows_stay_in_the_process_until_they_are_saved(tmp_path):
    prompts(3).consolidate(path := tmp_path / "data", portable=False)
    td = from_consolidated(path)
    td[1] = {"ids": 9, "text": "new"}
    assert from_consolidated(path)[1]["text"] == "prompt 1"
    td.consolidate(path, portable=False)
    assert plain(from_consolidated(path)) == plain(td)


@pytest.mark.parametrize("dump", [pickle.dumps, ForkingPickler.dumps, torch.save], ids=range(3))
@pytest.mark.parametrize("kind", ["loaded", "mapped", "shared"])
@pytest.mark.parametrize("index", [1, slice(1, 2)])
def test_a_saved_selection_holds_no_other_row_and_no_path(index, kind, dump, tmp_path):
    if dump == ForkingPickler.dumps and kind != "loaded":
        pytest.skip("another process shares the whole block")
    td = prompts(3).consolidate(path := tmp_path / "secret", portable=False)
    td = {
        "loaded": from_consolidated(path),
        "shared": td.clone().consolidate(share_memory=True),
    }.get(kind, td)
    file = io.BytesIO()
    torch.save(td[index], file) if dump is torch.save else file.write(dump(td[index]))
    assert [word in file.getvalue() for word in (b"prompt 1", b"prompt 2", b"secret")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"prompt 1", b"prompt\xc3\x28", "'text' is not valid UTF-8"),
        (np.int64([8, 16]).tobytes(), np.int64([17, 16]).tobytes(), "offsets of 'text'"),
        (np.int64([16, 24]).tobytes(), np.int64([16, 2**40]).tobytes(), "offsets of 'text'"),
    ],
    ids=["utf-8", "decreasing", "outside"],
)
def test_a_bad_column_is_refused_by_name(old, new, cause):
    content = prompts(3).to_bytes(portable=False).replace(old, new)
    with pytest.raises(stored.ChecksumError, match="data of 'text'"):
        TensorDict.from_bytes(content)
    with pytest.raises(stored.MetadataError, match=cause):
        TensorDict.from_bytes(content, verify=False)["text"]


def test_seeded_mutations_of_the_bytes_give_the_right_data_or_a_named_error():
    content, wanted, chance, refused = (
        sample().to_bytes(portable=False),
        plain(sample()),
        random.Random(0),
        0,
    )
    for _ in range(600):
        changed, at = bytearray(content), chance.randrange(len(content))
        changed[at : at + chance.choice([0, 1, 1, 8])] = chance.randbytes(
            chance.choice([0, 1, 1, 8])
        )
        try:
            assert plain(TensorDict.from_bytes(changed)) == wanted
        except stored.FormatError:
            refused += 1
        with contextlib.suppress(stored.FormatError):
            plain(TensorDict.from_bytes(changed, verify=False))
    assert refused > 400


@pytest.mark.parametrize("field", ["start", "size", "rows", "checksums"])
@pytest.mark.parametrize("junk", [None, True, -1, 0, 1, 64, 2**70, 1.5, "", [], [0, 0]], ids=repr)
def test_a_malformed_record_of_a_column_is_refused(field, junk, tmp_path):
    data, description, index = split_file(sample().to_bytes(portable=False))
    description["objects"][1][field] = junk
    (tmp_path / "bad.td").write_bytes(join_file(data, description, index, version=2))
    with pytest.raises(stored.FormatError, match=r"bad\.td"):
        from_consolidated(tmp_path / "bad.td", verify=True)


@pytest.mark.parametrize("options", [{}, {"use_buffer": True}, {"portable": True}], ids=str)
@pytest.mark.parametrize("opened", [False, True])
def test_a_source_with_only_a_column_in_the_target_keeps_its_rows(tmp_path, opened, options):
    written = prompts(50).consolidate(path := tmp_path / "data.td", portable=False)
    source = (from_consolidated(path) if opened else written).exclude("ids")
    source["wider"] = torch.ones(50, 100)
    source.consolidate(path, atomic=False, **{"portable": False, **options})
    assert from_consolidated(path)["text"] == source["text"] == prompts(50)["text"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file is mapped")
def test_a_column_of_another_file_does_not_stop_a_write_in_place(tmp_path):
    source = prompts(50).consolidate(tmp_path / "source.td", portable=False)
    (path := tmp_path / "data.td").write_bytes(b"other")
    with path.open("rb") as held:
        source.consolidate(path, atomic=False, portable=False)
        assert held.read() == path.read_bytes()
