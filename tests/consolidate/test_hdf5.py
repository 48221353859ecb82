"""HDF5 files: ours, those of h5py's users, and damaged ones."""

import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from support.disk import content, in_fork, rows
from tensordict import (
    NonTensorStack,
    TensorDict,
    from_h5,
)
from tensordict_consolidate import FormatError
from tensordict_consolidate.cli import main
from tensordict_consolidate.registry import open_stored

h5py = pytest.importorskip("h5py")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.h5"


def test_a_file_of_an_h5py_user_opens_as_it_is(file):
    with h5py.File(file, "w") as raw:
        raw.create_dataset("x", data=np.arange(6, dtype=">i4").reshape(3, 2), compression="gzip")
        raw["name"] = ["a", "é", "c"]
        raw["code"] = np.array([b"x", b"yz", b"w"])
        raw["record"] = np.array([(1, 2.0)] * 3, dtype=[("i", "i2"), ("f", "f4")])
        raw["g/y"] = np.ones((3, 5), bool)
        raw["link"] = h5py.SoftLink("/x")
        raw["nothing"] = h5py.Empty("f4")
        raw["title"] = "run"
        raw["type"] = np.dtype("f4")
        raw.create_dataset("lists", (3,), h5py.vlen_dtype("i4"))[1] = [4, 5]
    with from_h5(file, mode="r+") as stored:
        assert (stored.batch_size, stored["g"].batch_size) == ((3,), (3, 5))
        assert "type" not in stored
        stored[[2, 0]] = {"x": torch.tensor([[7, 7], [8, 8]]), "name": NonTensorStack("q", "r")}
        picked = stored[[2, 1, 1]].to_tensordict()
        assert picked["link"].tolist() == [[7, 7], [2, 3], [2, 3]]
        assert (picked["name"], picked["code"]) == (["q", "é", "é"], [b"w", b"yz", b"yz"])
        assert (picked["nothing"], picked["title"], stored[0]["record"]["f"]) == (None, "run", 2)
        assert stored[1]["lists"].tolist() == [4, 5]
        assert stored.file["x"].dtype == ">i4"
        stored.file["rate"] = np.array(0.5, ">f8")
    with from_h5(file) as stored:
        assert stored.batch_size == () and stored["rate"].item() == 0.5
    with from_h5(file, batch_size=[3], non_tensor_as_stack=False) as stored:
        assert stored[0]["rate"] == 0.5 and stored[0]["name"].tolist() == ["r", "é", "q"]
    with pytest.raises(FormatError, match=r"batch size \[2\]"):
        from_h5(file, batch_size=[2])


def test_batch_sizes_are_inferred_on_request_or_where_the_stored_one_no_longer_fits(file):
    TensorDict(x=torch.ones(2, 3), empty={}, batch_size=[2]).to_h5(file, maxshape=(9, 3)).close()
    for options, size in [({}, (2,)), ({"auto_batch_size": True}, (2, 3)), ({"batch_dims": 0}, ())]:
        with from_h5(file, **options) as stored:
            assert stored.batch_size == size == stored["empty"].batch_size[: len(size)]
    with from_h5(file, mode="r+") as stored:
        stored.file["x"].resize(1, 0)
        with pytest.raises(FormatError, match="'x'"):
            stored["x"]
        del stored["empty"]
    with from_h5(file) as stored:
        assert stored.batch_size == (1, 3)


@pytest.mark.parametrize(
    ("place", "attribute", "value"),
    [
        ("/", "__tensordict__", "{"),
        ("/", "__tensordict__", 3),
        ("n", "__tensordict__", '{"batch_size": [-1]}'),
        ("n", "__tensordict__", '{"batch_size": [4], "extension": {"version": 2}}'),
        ("a", "__tensordict_entry__", '{"dtype": "torch.bfloat16"}'),
        ("a", "__tensordict_entry__", '{"encoding": "pickle"}'),
        ("a", "__tensordict_stack__", [9]),
    ],
)
def test_bad_attributes(file, place, attribute, value):
    with rows().to_h5(file) as stored:
        stored.file[place].attrs[attribute] = value
    with pytest.raises(FormatError, match=r"data\.h5"):
        from_h5(file)


def test_changed_or_cut_bytes_never_verify_as_other_data(file):
    td = rows().set("s", NonTensorStack(*"abcd"))
    td.to_h5(file, checksum=True).close()
    whole = file.read_bytes()
    used = [at for at, byte in enumerate(whole) if byte][::9]
    variants = [whole[:at] for at in range(0, len(whole), 499)]
    variants += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in used]

    # The length of each string in the heap. HDF5 itself loops for ever on these.
    lengths = range(whole.index(b"GCOL") + 24, whole.index(b"GCOL") + 120, 24)
    variants += [whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in lengths]

    def read_all():
        for number, data in enumerate(variants):
            changed = file.with_name(f"changed{number}.h5")
            changed.write_bytes(data)
            try:
                with from_h5(changed, verify=True) as stored:
                    found = content(stored)
            except FormatError as error:
                found = changed.name in str(error)
            assert found in (True, content(td)), number

    assert in_fork(read_all) == 0


@pytest.mark.parametrize("use_buffer", [False, True])
def test_consolidating_over_a_file_that_is_open_for_writing_is_refused(use_buffer, file):
    with rows().to_h5(file) as stored:
        for source in (stored, TensorDict(large=torch.ones(100_000))):
            with pytest.raises(BlockingIOError, match=f"open for writing.*{file.name}"):
                source.consolidate(file, use_buffer=use_buffer)
        stored["later"] = torch.ones(stored.batch_size)
    with from_h5(file) as stored:
        assert content(stored.exclude("later")) == content(rows()) and stored["later"].all()


def test_a_worker_gets_the_version_that_its_reader_has(file):
    rows().to_h5(file).close()
    with from_h5(file) as stored:
        rows(start=1).to_h5(file).close()
        for part, wanted in (
            (stored, rows()),
            (stored["n"], rows()["n"]),
            (stored[1:], rows()[1:]),
        ):
            assert content(pickle.loads(pickle.dumps(part)).to_tensordict()) == content(wanted)


def test_a_reader_keeps_its_data_when_the_file_is_consolidated_over(file):
    TensorDict(x=torch.arange(5000)).to_h5(file).close()
    with from_h5(file) as stored:
        TensorDict(large=torch.ones(100_000)).consolidate(file)
        assert stored["x"].equal(torch.arange(5000))
    assert TensorDict.from_consolidated(file)["large"].equal(torch.ones(100_000))


@pytest.mark.parametrize("kind", ["nowhere", "no file", "itself", "ancestor", "no dtype"])
def test_an_entry_that_cannot_be_read_is_named_and_leaves_the_others(file, kind):
    with h5py.File(file, "w") as raw:
        raw["g/x"] = [1, 2]
        if kind == "no dtype":
            (int24 := h5py.h5t.STD_I32LE.copy()).set_size(3)
            h5py.h5d.create(raw["g"].id, b"bad", int24, h5py.h5s.create_simple((2,)))
        else:
            raw["g/bad"] = {
                "nowhere": h5py.SoftLink("/none"),
                "no file": h5py.ExternalLink("none.h5", "/x"),
                "itself": h5py.SoftLink("/g/bad"),
                "ancestor": raw["/"],
            }[kind]
    with from_h5(file, mode="r+") as stored:
        assert stored[1]["g", "x"] == 2
        with pytest.raises(FormatError, match=r"data\.h5.*'bad'"):
            stored.to_tensordict()
        del stored["g", "bad"]
        assert list(stored.to_tensordict().keys(True, True)) == [("g", "x")]


@pytest.mark.parametrize("kind", ["hard", "soft", "external"])
def test_set_rebinds_a_link_and_a_write_in_place_follows_it(file, kind):
    other = file.with_name("other.h5")
    with h5py.File(other, "w") as raw:
        raw["raw"] = [0, 0]
    with h5py.File(file, "w") as raw:
        raw["raw"] = [0, 0]
        links = {"soft": h5py.SoftLink("/raw"), "external": h5py.ExternalLink("other.h5", "/raw")}
        raw["alias"] = links.get(kind, raw["raw"])
    with from_h5(file, mode="r+") as stored:
        stored[0] = {"alias": 1}
        stored["alias"] = torch.tensor([9, 9])
        assert stored["alias"].tolist() == [9, 9]
    with h5py.File(other if kind == "external" else file) as raw:
        assert raw["raw"][:].tolist() == [1, 0]


def test_a_rename_between_levels_keeps_attributes_and_inferred_batch_sizes(file):
    with h5py.File(file, "w") as raw:
        raw["id"], raw["g/x"], raw["g/y"] = [1, 2], np.ones((2, 3)), np.ones((2, 3))
        raw["g/x"].attrs["unit"] = raw["g"].attrs["unit"] = "m"
    with from_h5(file, mode="r+") as stored:
        stored.rename_key_(("g", "x"), "x").rename_key_("g", "h")
        assert stored.file["x"].attrs["unit"] == stored.file["h"].attrs["unit"] == "m"
        assert stored["h"].batch_size == (2, 3)
        with pytest.raises(RuntimeError, match="batch"):
            stored.rename_key_("id", ("h", "id"))


def test_a_soft_link_follows_the_name(file):
    with h5py.File(file, "w") as raw:
        raw["current"], raw["next"], raw["latest"] = [1], [2], h5py.SoftLink("/current")
    with from_h5(file, mode="r+") as stored:
        assert stored["latest"] == 1
        assert stored.rename_key_("next", "current")["latest"] == 2


def test_a_group_in_another_file_is_pickled_and_renamed_as_that(file):
    with h5py.File(file.with_name("other.h5"), "w") as raw:
        raw["data/x"], raw["data/s"] = [7, 8], ["a", "b"]
    with h5py.File(file, "w") as raw:
        raw["data/x"], raw["theirs"] = [1, 2], h5py.ExternalLink("other.h5", "/data")
    with from_h5(file) as stored:
        assert stored["theirs", "s"] == ["a", "b"]
        assert pickle.loads(pickle.dumps(stored["theirs"]))["x"].tolist() == [7, 8]
    with from_h5(file, mode="r+") as stored:
        assert stored.rename_key_(("theirs", "x"), "x")["x"].tolist() == [7, 8]


def test_the_pickle_of_a_writer_opens_beside_a_reader(file):
    with rows().to_h5(file) as stored:
        message = pickle.dumps(stored)
    with from_h5(file):
        assert content(pickle.loads(message)) == content(rows())


@pytest.mark.parametrize(
    "index", [1, [2, 0], (slice(None), 1), ([3, 1], [0, 2]), (slice(1, 3), [2, 0], 1), (0, 1, 1)]
)
def test_array_elements_are_trailing_dimensions(file, index):
    wanted = torch.arange(24.0).view(4, 3, 2)
    with h5py.File(file, "w") as raw:
        raw.create_dataset("xyz", (4,), np.dtype(("f4", (3, 2))), chunks=(2,))[...] = wanted.numpy()
    with from_h5(file, mode="r+") as stored:
        assert stored[index]["xyz"].equal(wanted[index])
        stored[index] = {"xyz": -wanted[index]}
        wanted[index] = -wanted[index]
        assert stored["xyz"].equal(wanted)


@pytest.mark.parametrize("target", ["out.td", "out.h5", "out.mm", "out.safetensors"])
def test_records_and_enums_are_written_and_converted(file, target, capsys):
    plain = np.array([(3, (0, 1)), (7, (2, 3))], dtype=[("step", "i4"), ("at", "f8", (2,))])
    named = np.array([("a", 1), ("b", 2)], dtype=[("name", h5py.string_dtype()), ("n", "i2")])
    with h5py.File(file, "w") as raw:
        raw["log"], raw["named"], raw["legend"] = plain, named, ["x", "y", "z"]
        raw["opaque"] = np.array([np.void(b"ab"), np.void(b"cd")])
        raw["mode"] = np.array([0, 1], h5py.enum_dtype({"off": 0, "on": 1}, "i1"))
    with from_h5(file, mode="r+") as stored:
        stored[0] = stored[1].exclude("named", "legend")
        assert stored.file["log"].dtype == plain.dtype and stored["mode"].tolist() == [1, 1]
    out = file.with_name(target)
    assert main(["convert", str(file), str(out)]) == 0
    assert "'enum' of 'mode'" in capsys.readouterr().err
    with open_stored(str(out)) as converted:
        row = converted.opened.td[0]
        assert bytes(row["opaque"]) == b"cd"
        assert (row["log"]["step"], row["log"]["at"].tolist()) == (7, [2, 3])
        assert (row["named"]["name"], row["legend"].tolist()) == (b"a", ["x", "y", "z"])


@pytest.mark.parametrize("index", [0, [2, 0], slice(0, 2)])
def test_rows_that_fit_leave_the_types_of_another_program_as_they_are(file, index):
    with h5py.File(file, "w") as raw:
        raw["fixed"] = np.array([b"a", b"bcd", b"e"])
        raw["utf8"] = np.array([b"a", "é".encode(), b"c"], h5py.string_dtype("utf-8", 2))
        raw["ascii"] = np.array([b"a", b"bb", b"c"], h5py.string_dtype("ascii"))
        raw["dates"] = np.arange(3).astype(h5py.opaque_dtype("M8[s]"))
        raw["named"] = np.array([("a",), ("b",), ("c",)], [("name", h5py.string_dtype())])
        raw.create_dataset("lists", (3,), h5py.vlen_dtype("i4"))[1] = [4, 5]
        types = {key: raw[key].id.get_type().encode() for key in raw}
    with from_h5(file, mode="r+") as stored:
        row = stored[1].to_tensordict()
        stored[index] = row
        assert content(stored[0].to_tensordict()) == content(row)
        assert {key: stored.file[key].id.get_type().encode() for key in types} == types
        stored[0] = {"fixed": b"longer", "utf8": "éé"}
        assert (stored[0]["fixed"], stored[0]["utf8"]) == (b"longer", "éé")


SWMR_WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    loss = file.create_dataset("loss", data=[1.0, 2.0], maxshape=(None,))
    file.swmr_mode = True
    input("ready\\n")
    loss.resize((3,))
    loss[1:] = [5.0, 3.0]
    loss.flush()
    input("flushed\\n")
"""


def test_a_file_that_another_process_is_appending_to(file):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", SWMR_WRITER, file], **pipes) as writer:
        try:
            assert writer.stdout.readline() == b"ready\n"
            with from_h5(file) as two, from_h5(file, batch_size=[]) as growing:
                assert two["loss"].tolist() == growing["loss"].tolist() == [1, 2]
                writer.stdin.write(b"\n")
                assert writer.stdout.readline() == b"flushed\n"
                assert (two[-1]["loss"], two["loss"].tolist()) == (5, [1, 5])
                assert growing["loss"].tolist() == [1, 5, 3]
        finally:
            writer.kill()


def test_a_forked_child_reads_but_does_not_write(file):
    with rows().to_h5(file) as stored:

        def child():
            assert content(stored) == content(rows())
            with pytest.raises(PermissionError, match="forked"):
                stored[0] = {"a": 5.0}

        assert in_fork(child) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_closes_late_harms_nothing_and_holds_no_lock(file):
    rows().set("s", NonTensorStack(*"abcd")).to_h5(file).close()

    def parent():
        writer = from_h5(file, mode="r+")
        wait, go = os.pipe()
        if not os.fork():
            os.read(wait, 1)
            assert writer["s"] == list("abcd")
            writer.close()
            return
        try:
            writer["large"] = torch.ones(4, 10_000)
            writer.close()
            from_h5(file).close()
        finally:
            os.write(go, b"!")
        assert os.wait()[1] == 0

    assert in_fork(parent) == 0
    with from_h5(file) as stored:
        assert stored["large"].all()


def test_a_missing_filter_is_named(file):
    with h5py.File(file, "w") as raw:
        options = {"compression": 32008, "allow_unknown_filter": True}
        raw.create_dataset("x", (4,), "i1", **options).id.write_direct_chunk((0,), b"1234")
    with from_h5(file) as stored, pytest.raises(FormatError, match=r"'x'.*filter 32008"):
        stored["x"]


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("holder", ["plain", "compressed", "records", "attribute"])
def test_a_damaged_heap_never_hangs_a_reader(file, holder, mode):
    texts = [f"text {n}" for n in range(5000)]
    with h5py.File(file, "w") as raw:
        if holder == "attribute":
            raw.attrs["__tensordict__"] = '{"batch_size": [5000], "version": 1}'
        elif holder == "records":
            raw["text"] = np.array([(text,) for text in texts], [("s", h5py.string_dtype())])
        else:
            raw.create_dataset(
                "text", data=texts, compression=4 if holder == "compressed" else None
            )
    data = bytearray(file.read_bytes())
    start = data.index(b"GCOL") + 16
    data[start : start + 512] = bytes(512)
    file.write_bytes(data)

    def read():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        with pytest.raises(FormatError, match="heap"):
            from_h5(file, mode=mode)[1:]["text"]

    assert in_fork(read) == 0


def test_a_handle_on_a_group_outlives_an_assignment(tmp_path):
    with TensorDict({"n": {"x": torch.ones(2)}}, [2]).to_h5(tmp_path / "t.h5") as stored:
        group = stored["n"]
        stored["n"] = group
        group["y"] = torch.zeros(2)
        assert list(stored["n"].keys()) == ["x", "y"]
        stored["n"] = {"z": torch.ones(2)}
        group["y"] = torch.arange(2)
        group.rename_key_("x", "w")
        assert (group["y"].tolist(), group["w"].tolist()) == ([0, 1], [1, 1])
        assert list(stored["n"].keys()) == ["z"]
