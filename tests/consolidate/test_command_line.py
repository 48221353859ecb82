"""``tensordict inspect``, ``verify`` and ``convert``."""

import itertools
import json
import os
import sys

import pytest

import tensordict
from support.blocks import CONTAINERS, grid, plain, robot
from tensordict_consolidate.cli import main
from tensordict_consolidate.common import streaming

pytest.importorskip("h5py")
pytest.importorskip("safetensors")

LOADERS = {
    "td": tensordict.from_consolidated,
    "mm": tensordict.load_memmap,
    "h5": lambda path: tensordict.from_h5(path).to_tensordict(),
    "safetensors": tensordict.from_safetensors,
}


def sample():
    return robot().set("note", "hello").set("wide", grid(2, 100, start=1000))


@pytest.fixture(autouse=True)
def _source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample().consolidate("source.td")


@pytest.mark.parametrize(("first", "second"), list(itertools.product(LOADERS, repeat=2)))
def test_any_format_converts_to_any_other(first, second, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 16)
    assert main(["convert", "source.td", f"a.{first}"]) == 0
    assert main(["convert", f"a.{first}", f"b.{second}"]) == 0
    assert plain(LOADERS[second](f"b.{second}")) == plain(sample())
    assert sorted(os.listdir()) == [f"a.{first}", f"b.{second}", "source.td"]


def test_inspect_prints_the_tree(capsys):
    assert main(["inspect", "source.td"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "source.td: consolidated, format version 1"
    assert "    pos  float32 [2, 3, 2]  48 B" in lines
    assert main(["inspect", "--json", "source.td"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["tensors"], facts["nbytes"], facts["tree"]["names"]) == (6, 872, ["env"])


@pytest.mark.parametrize("name", CONTAINERS)
def test_inspect_shows_every_container_in_printable_text(name, capsys):
    CONTAINERS[name]().consolidate("any.td")
    assert main(["inspect", "any.td"]) == 0
    assert all(line.isprintable() for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("kind", ["td", "mm", "h5"])
def test_verify_and_convert_name_the_damaged_leaf(kind, tmp_path, capsys):
    assert main(["convert", "source.td", f"a.{kind}", "--checksum"]) == 0
    assert main(["verify", f"a.{kind}", "--require-checksums"]) == 0
    path = tmp_path / ("a.mm/wide.memmap" if kind == "mm" else f"a.{kind}")
    content = bytearray(path.read_bytes())
    content[content.index(grid(4, start=1000).numpy().tobytes())] ^= 1
    path.write_bytes(content)
    for command in (["verify", f"a.{kind}"], ["convert", f"a.{kind}", "b.td"]):
        assert main(command) == 1
        assert "wide" in capsys.readouterr().err


def test_verify_says_when_there_is_nothing_to_compare(capsys):
    assert main(["verify", "source.td"]) == 0
    assert "not verified" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("inspect missing", "missing"),
        ("inspect junk", "junk"),
        ("inspect .", "meta.json"),
        ("verify source.td --require-checksums", "no checksums"),
        ("convert source.td junk --to h5", "--force"),
        ("convert source.td nameless", "--to"),
        ("convert source.td a.safetensors --checksum", "--checksum"),
        ("convert source.td nowhere/a.td", "nowhere"),
    ],
)
def test_bad_input_gets_one_line_and_a_status(command, words, tmp_path, capsys):
    (tmp_path / "junk").write_text("just some text")
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_bad_arguments_get_one_line_and_status_2(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "source.td"])
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_only_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    assert main(["convert", "source.td", "a.td"]) == 0
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["convert", "source.td", "source.td", "--force"]) == 0
    assert "100%" in capsys.readouterr().err
    assert plain(tensordict.from_consolidated("source.td")) == plain(sample())


def test_an_empty_target_does_not_mean_the_current_directory(capsys):
    assert main(["convert", "source.td", "", "--to", "memmap"]) == 1
    assert "empty name" in capsys.readouterr().err
    assert os.listdir() == ["source.td"]


@pytest.mark.parametrize(("part", "kind"), [("arm", "memmap"), ("t.memmap", "consolidated")])
def test_no_part_of_the_source_is_replaced(part, kind, capsys):
    sample().save("source.mm")
    assert main(["convert", "source.mm", f"source.mm/{part}", "--to", kind, "--force"]) == 1
    assert "is a part of source.mm" in capsys.readouterr().err
    assert plain(tensordict.load_memmap("source.mm")) == plain(sample())
