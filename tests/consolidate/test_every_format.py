"""Every format against every container and kind of entry. The manual's table gives the outcomes."""

import csv
import io
import re

import numpy as np
import pytest
import torch

import tensordict as td
from support import REPOSITORY, example_format
from support.containers import assert_holds, contents, grid, sample
from support.formats import CONVERTERS, MESSAGES, WRITERS, on_server
from tensordict import MetaData, NonTensorStack, TensorDict, lazy_stack
from tensordict_consolidate.cli import main
from tensordict_consolidate.registry import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Shot(td.TensorClass):
    x: torch.Tensor


class Pose(td.TypedTensorDict):
    x: torch.Tensor


def holding(**entries):
    return TensorDict(first=grid(2), **entries, batch_size=[2])


def ragged(layout):
    return holding(rows=torch.nested.nested_tensor([grid(3), grid(1)], layout=layout))


DTYPES = "bool uint8 int16 uint32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn"
# The columns of the manual's table. A format gets the worst outcome among the samples of one.
KINDS = {
    "Batch sizes": [lambda: sample(2, 3, names=["time", "agent"]), lambda: sample()],
    "Shapes": [
        lambda: sample(2, names=["time"]),
        lambda: sample(0),
        lambda: holding(strided=grid(3, 2).T, spread=grid(1).expand(2), nothing=grid(2, 0)),
    ],
    "Keys": [lambda: holding(**{"a.b": grid(2), "a/c": grid(2), "é ": grid(2), "empty": {}})],
    "Dtypes": [lambda: holding(**{d: grid(2, 2).to(getattr(torch, d)) for d in DTYPES.split()})],
    "Strings": [lambda: holding(each=NonTensorStack("é", ""), one="all")],
    "Objects": [
        lambda: holding(each=NonTensorStack((1, None), {2: b"x"})),
        lambda: holding(about=MetaData({"rate": 0.1})),
    ],
    "Nested": [lambda: ragged(torch.strided)],
    "Jagged": [lambda: ragged(torch.jagged)],
    "Unbatched": [lambda: holding(table=td.UnbatchedTensor(grid(3)))],
    "Lazy stacks": [
        lambda: lazy_stack([TensorDict(x=grid(1)), TensorDict(x=grid(1, start=4))]),
        lambda: lazy_stack([TensorDict(x=grid(1)), TensorDict(x=grid(2), y=grid(1))]),
    ],
    "Classes": [
        lambda: Shot(x=grid(2), batch_size=[2]),
        lambda: holding(shot=Shot(x=grid(2), batch_size=[2]), pose=Pose(x=grid(2), batch_size=[2])),
    ],
}
OUTCOMES = ["yes", "values", "refused", "differs"]
# They cannot say what a key or a value was.
TEXT = ("csv", "tsv", "json", "jsonl")


def manual_table():
    page = (REPOSITORY / "docs" / "choosing-a-format.rst").read_text()
    header, rows = re.search(
        r"(?s)What each format keeps\n.*?:header: (.*?)\n\n(.*?)\n\n", page
    ).groups()
    table = csv.DictReader([header, *map(str.strip, rows.splitlines())], skipinitialspace=True)
    return {row.pop("Format").strip("`"): row for row in table}


def written_and_read(writer):
    def trip(data, path):
        writer.write(data, path := path.with_suffix(writer.suffix))
        return writer.read(path)

    return trip


TRIPS = {name: (writer.format, written_and_read(writer)) for name, writer in WRITERS.items()}
TRIPS |= {
    name: (writer.format, written_and_read(writer))
    for name, writer in CONVERTERS.items()
    if writer.format not in dict(TRIPS.values())
}
TRIPS |= {name: (name, trip) for name, trip in MESSAGES.items()}


def described(entry):
    """All that there is to an entry."""
    if isinstance(entry, torch.Tensor):
        kind = isinstance(entry, td.UnbatchedTensor), entry.is_nested and entry.layout
        return kind, entry.dtype, values(entry), entry.is_nested or entry.shape
    if td.is_non_tensor(entry):
        return type(entry), entry.batch_size, repr(entry.tolist())
    kind = type(entry) if isinstance(entry, (Shot, Pose)) else entry._stack_dim
    parts = {key: described(part) for key, part in entry._parts().items()}
    return kind, entry.batch_size, entry.names, parts


def values(entry):
    if isinstance(entry, torch.Tensor):
        rows = entry.unbind(0) if entry.is_nested else None
        return entry.to(torch.complex128).tolist() if rows is None else list(map(values, rows))
    if not td.is_tensor_collection(entry):
        return entry
    if entry._stack_dim is not None or td.is_non_tensor(entry):
        return entry.tolist() if td.is_non_tensor(entry) else list(map(values, entry.unbind(0)))
    return {key: values(leaf) for key, leaf in contents(entry).items()}


def outcome(trip, data, path):
    try:
        found = trip(data, path)
    except (TypeError, ValueError, RuntimeError):
        assert not list(path.parent.glob(f"{path.name}*")), "it wrote what it cannot read"
        return "refused"
    if described(found) == described(data):
        return "yes"
    if data._stack_dim is not None:
        data, found = (lazy_stack(list(side.unbind(0))) for side in (data, found))
    return "values" if values(found) == values(data) else "differs"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*TRIPS, "redis"])
def test_each_kind_of_entry_fares_as_the_manual_says(name, kind, tmp_path, request):
    if name == "redis":
        row, trip = name, written_and_read(on_server(request.getfixturevalue("redis_address")))
    else:
        row, trip = TRIPS[name]
    found = [outcome(trip, make(), tmp_path / f"data{at}") for at, make in enumerate(KINDS[kind])]
    assert max(found, key=OUTCOMES.index) == manual_table()[row][kind], found
    assert row in TEXT or "differs" not in found


@pytest.mark.parametrize("name", ["consolidate", "save", "to_safetensors", "to_h5", "bytes"])
def test_an_empty_numpy_string_is_read_back(name, tmp_path):
    data = holding(words=NonTensorStack(*np.array(["a", ""])))
    assert outcome(TRIPS[name][1], data, tmp_path / "data") == "yes"


def test_every_format_is_in_the_manual_and_is_tried():
    assert {row.name for row in FORMATS} <= manual_table().keys()
    assert manual_table().keys() == {"redis", *(row for row, _ in TRIPS.values())}


def test_every_container_is_stored_with_its_values(make, tmp_path):
    expected = TensorDict(x=grid(4, start=0.5), n={"y": grid(4, start=0.25)}, batch_size=[4])
    data = make(expected)
    for name, (row, trip) in TRIPS.items():
        found = trip(data, tmp_path / f"by_{name.replace('.', '_')}")
        assert_holds(found.float() if row in TEXT else found, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_format_of_the_contributors_guide_keeps_all(kind, tmp_path):
    trip = written_and_read(example_format.WRITER)
    assert {outcome(trip, make(), tmp_path / "data") for make in KINDS[kind]} == {"yes"}


def test_one_row_gives_that_format_every_command(tmp_path, monkeypatch, request, capsys):
    monkeypatch.chdir(tmp_path)
    sample(2).consolidate("data.td")
    assert main(["convert", "data.td", "data.tree"]) == 1
    FORMATS.append(example_format.ROW)
    request.addfinalizer(FORMATS.pop)
    commands = ["convert data.td data.tree", "verify data.tree", "diff data.td data.tree"]
    assert [main(command.split()) for command in [*commands, "inspect data.tree"]] == [0] * 4
    assert "data.tree: tree, format version 1" in capsys.readouterr().out


SECRET = torch.tensor(list(b"not to be handed out" * 2), dtype=torch.uint8)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("form", ["container", "state_dict", "leaf"])
def test_torch_save_holds_the_selected_values_of_its_moment(make, form, protocol, tmp_path):
    data = make(
        TensorDict(x=grid(2, 3), n={"y": grid(2)}, other=SECRET.view(2, -1), batch_size=[2])
    )
    chosen = data.select("x", "n")
    file = io.BytesIO()
    if form == "leaf":
        # torch itself stores all the memory of a plain tensor.
        torch.save(data.state_dict()["x"], file, pickle_protocol=protocol)
    else:
        torch.save(
            chosen if form == "container" else chosen.state_dict(), file, pickle_protocol=protocol
        )
    assert SECRET[:20].numpy().tobytes() not in file.getvalue()
    whole = io.BytesIO()
    torch.save(data if form == "container" else data.state_dict(), whole, pickle_protocol=protocol)
    assert str(tmp_path).encode() not in whole.getvalue()
    assert b"127.0.0.1" not in whole.getvalue()
    data.zero_()
    for saved in (file, whole):
        found = torch.load(io.BytesIO(saved.getvalue()), weights_only=protocol == 2)
        x = found if isinstance(found, torch.Tensor) else found.get("x")
        assert torch.equal(x, grid(2, 3))
