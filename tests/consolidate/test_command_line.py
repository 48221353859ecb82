"""``tensordict inspect``, ``verify``, ``convert`` and ``diff``."""

import itertools
import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import tensordict
from support.blocks import CONTAINERS, grid, plain, robot
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from tensordict_consolidate.cli import main
from tensordict_consolidate.common import streaming

pytest.importorskip("h5py")
pytest.importorskip("safetensors")

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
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
    for command in ("inspect", "verify", "diff any.td", "inspect --json"):
        assert main([*command.split(), "any.td"]) == 0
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
        ("convert source.td a.h5 --portable", "--portable"),
        ("convert source.td . --force", "is a part of"),
        ("inspect pointer.safetensors", "Git LFS"),
    ],
)
def test_bad_input_gets_one_line_and_a_status(command, words, tmp_path, capsys):
    (tmp_path / "junk").write_text("just some text")
    (tmp_path / "pointer.safetensors").write_text(POINTER)
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("convert source.td", "target"),
        ("convert source.td a --to tape", "none of consolidated, "),
        ("diff source.td source.td --atol -1", "tolerance"),
    ],
)
def test_bad_arguments_get_one_line_and_status_2(command, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_help_and_version_import_no_torch():
    script = """
import contextlib, sys
from tensordict_consolidate.cli import main
for arguments in (["--help"], ["convert", "--help"], ["--version"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print("torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.endswith("False\n") and "inspect" in printed and "--portable" in printed
    assert f"tensordict-consolidate {metadata.version('tensordict-consolidate')}" in printed


def test_only_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    assert main(["convert", "source.td", "a.td"]) == 0
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["convert", "source.td", "source.td", "--force"]) == 0
    assert "writing:   0%|" in capsys.readouterr().err
    assert plain(tensordict.from_consolidated("source.td")) == plain(sample())


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize(("source", "wanted"), [(0o600, 0o600), (0o640, 0o640), (0o666, 0o644)])
def test_a_new_target_is_no_more_open_than_its_source(suffix, source, wanted):
    os.chmod("source.td", source)
    old = os.umask(0o022)
    try:
        assert main(["convert", "source.td", f"target.{suffix}"]) == 0
    finally:
        assert os.umask(old) == 0o022
    assert os.stat(f"target.{suffix}").st_mode & 0o666 == wanted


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


def test_verify_reads_what_hdf5_itself_checks(tmp_path, capsys):
    import h5py

    with h5py.File("foreign.h5", "w") as file:
        dataset = file.create_dataset("x", data=grid(100).numpy(), chunks=(100,), fletcher32=True)
        start = dataset.id.get_chunk_info(0).byte_offset
    assert main(["verify", "foreign.h5"]) == 0
    content = bytearray((tmp_path / "foreign.h5").read_bytes())
    content[start + 20] ^= 1
    (tmp_path / "foreign.h5").write_bytes(content)
    assert main(["verify", "foreign.h5"]) == 1
    assert "foreign.h5" in capsys.readouterr().err


def differences(first, second, capsys, *options):
    """What ``diff --json`` finds, by key."""
    first.consolidate("first.td")
    second.consolidate("second.td")
    status = main(["diff", "first.td", "second.td", "--json", *options])
    found = json.loads(capsys.readouterr().out)["differences"]
    assert status == bool(found) == main(["diff", "first.td", "second.td", *options])
    assert len(capsys.readouterr().out.splitlines()) == len(found)
    return {tuple(each.pop("key")): each for each in found}


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def values(count, total, **facts):
    return {"kind": "values", "count": count, "total": total, **facts}


NAN, BIG = float("nan"), 2**62
PAIRS = {
    "shape": (grid(2, 3), grid(2, 4), {"kind": "shape", "first": [2, 3], "second": [2, 4]}),
    "dtype": (
        grid(2).half(),
        grid(2).int(),
        {"kind": "dtype", "first": "torch.float16", "second": "torch.int32"},
    ),
    "kind": (grid(2), "text", {"kind": "kind", "first": "tensor", "second": "non_tensor"}),
    "floats": ([1.0, 2.0], [1.5, 0.0], values(2, 2, largest=2.0)),
    "bfloat16": (grid(2).bfloat16(), grid(2).bfloat16() * 3, values(1, 2, largest=2.0)),
    "complex": ([0j, 1j], [3 + 4j, 1j], values(1, 2, largest=5.0)),
    "bools": ([True, False], [True, True], values(1, 2, largest=1)),
    "large integers": ([BIG, 0], [BIG + 1, 0], values(1, 2, largest=1)),
    "distant integers": ([BIG, 0], [-BIG, 0], values(1, 2, largest=2 * BIG)),
    "one NaN": ([NAN, 1.0], [NAN, NAN], values(1, 2, largest=None)),
    "both NaN": ([NAN, 0.0], [NAN, -0.0], None),
    "strings": (
        NonTensorStack("a", "b"),
        NonTensorStack("a", "c"),
        values(1, 2, first="'b'", second="'c'"),
    ),
    "one string for all": (NonTensorStack("a", "a"), "a", None),
    "NaN as an object": (NonTensorStack(NAN, 1), NonTensorStack(NAN, 1), None),
    "jagged": (jagged([1], [2, 3]), jagged([1], [2, 7]), values(1, 3, largest=4)),
    "jagged rows": (
        jagged([1], [2, 3]),
        jagged([1, 2], [3]),
        {"kind": "shape", "first": [2, -1], "second": [2, -1]},
    ),
}


@pytest.mark.parametrize(("first", "second", "expected"), PAIRS.values(), ids=PAIRS)
def test_diff_says_how_one_entry_differs(first, second, expected, capsys):
    trees = [
        TensorDict({"same": grid(2), "n": {"x": torch.tensor(x) if type(x) is list else x}}, [2])
        for x in (first, second)
    ]
    assert differences(*trees, capsys) == ({("n", "x"): expected} if expected else {})


def test_diff_of_keys_levels_and_members(capsys):
    first, second = TensorDict(a=grid(2), batch_size=[2]), TensorDict(b={"c": grid(2)})
    assert differences(first, second, capsys) == {
        (): {"kind": "batch_size", "first": [2], "second": []},
        ("a",): {"kind": "missing", "only_in": "first"},
        ("b",): {"kind": "missing", "only_in": "second"},
    }
    dense = TensorDict(x=grid(2, 3), word=NonTensorStack("a", "b"), batch_size=[2])
    stack = lazy_stack(list(dense.clone().unbind(0)))
    assert differences(dense, stack, capsys) == {}
    stack[1]["x"][0] += 2
    assert differences(stack, dense, capsys) == {(1, "x"): values(1, 3, largest=2.0)}


def test_diff_has_tolerances(capsys):
    first, second = TensorDict(x=[100.0, 1.0], n=[100, 1]), TensorDict(x=[101.0, 1.5], n=[101, 2])
    assert differences(first, second, capsys, "--atol", "1") == {}
    assert differences(first, second, capsys, "--rtol", "0.02") == {
        ("x",): values(1, 2, largest=0.5),
        ("n",): values(1, 2, largest=1),
    }


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(LOADERS, 2)))
def test_diff_compares_any_two_formats_in_windows(first, second, monkeypatch, capsys):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 256)
    changed = sample()
    changed["wide"][1, 99] += 3
    changed.consolidate("changed.td")
    for target in (f"a.{first}", f"b.{second}"):
        assert main(["convert", "source.td", target]) == 0
    assert main(["diff", f"a.{first}", f"b.{second}"]) == 0
    assert main(["convert", "changed.td", f"b.{second}", "--force"]) == 0
    assert main(["diff", f"a.{first}", f"b.{second}"]) == 1
    assert capsys.readouterr().out == "'wide': 1 of 200 values differ, by up to 3\n"
    assert main(["diff", f"a.{first}", "missing"]) == 2


def test_diff_shows_the_objects_that_differ(capsys):
    for name, flag, words in [("a.td", 1, "abc"), ("b.td", True, "axy")]:
        tree = TensorDict(flag=NonTensorData(flag), words=NonTensorStack(*words), batch_size=[3])
        tree.consolidate(name)
    assert main(["diff", "a.td", "b.td"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "'flag': 1 against True",
        "'words': 2 of 3 values differ, first 'b' against 'x'",
    ]


def test_diff_tells_ragged_dimensions_apart(tmp_path, capsys):
    values, offsets = torch.arange(9.0).view(3, 3), torch.tensor([0, 1, 3])
    for dim in (1, 2):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim)
        TensorDict(rows=rows).consolidate(tmp_path / f"{dim}.td")
    assert main(["diff", str(tmp_path / "1.td"), str(tmp_path / "2.td")]) == 1
    assert "shape [2, -1, 3] against [2, 3, -1]" in capsys.readouterr().out
