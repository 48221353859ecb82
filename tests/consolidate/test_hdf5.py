"""HDF5 files: ours, those of h5py's users, and damaged ones."""

import fractions
import os
import pickle
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.disk import ODD_KEYS, content, in_fork, rows, trees
from tensordict import (
    NonTensorData,
    NonTensorStack,
    PersistentTensorDict,
    TensorDict,
    UnbatchedTensor,
    from_h5,
    lazy_stack,
)
from tensordict_consolidate import ChecksumError, FormatError, UnstorableError, allocate_h5
from tensordict_consolidate.hdf5 import h5_format

h5py = pytest.importorskip("h5py")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.h5"


@given(td=trees())
def test_round_trip(tmp_path_factory, td):
    file = tmp_path_factory.getbasetemp() / "round_trip.h5"
    with td.to_h5(file, checksum=True, compression="gzip") as written:
        assert content(written) == content(td)
    with from_h5(file, verify=True) as stored:
        assert content(stored.to_tensordict()) == content(td)
        assert h5_format(stored) == (1, True)


def test_odd_keys(file):
    td = TensorDict({key: {key: torch.rand(1)} for key in ODD_KEYS})
    with td.to_h5(file) as stored:
        assert content(stored) == content(td)
        assert all(torch.equal(stored[key, key], td[key, key]) for key in ODD_KEYS)
        assert stored.get("A/A") is None


def cube():
    numbers = torch.arange(60).view(3, 4, 5)
    words = NonTensorStack._of([str(n) for n in range(60)], numbers.shape)
    wide = torch.stack([numbers, -numbers], -1).bfloat16()
    return TensorDict({"x": numbers, "n": {"wide": wide}, "words": words}, numbers.shape)


def item(length):
    position = st.integers(-length, length - 1)
    bound = st.none() | st.integers(-6, 6)
    return st.one_of(
        position,
        position.map(torch.tensor),
        st.builds(slice, bound, bound, st.integers(1, 3)),
        st.lists(position, min_size=3, max_size=3).map(torch.tensor),
        st.lists(position, min_size=2, max_size=2).map(lambda at: torch.tensor(at)[:, None]),
    )


@st.composite
def indices(draw):
    if draw(st.integers(0, 9)) == 0:
        return (cube()["x"][..., 0] % draw(st.integers(1, 7)) == 1,)
    items = [draw(item(length)) for length in (3, 4, 5)[: draw(st.integers(1, 3))]]
    if draw(st.booleans()):
        items.insert(draw(st.integers(0, len(items))), draw(st.sampled_from([None, True, ...])))
    return tuple(items)


@settings(max_examples=100)
@given(index=indices())
def test_any_index_reads_and_writes_as_in_memory(tmp_path_factory, index):
    wanted = cube()
    with wanted.to_h5(tmp_path_factory.getbasetemp() / "cube.h5") as stored:
        assert content(stored[index].to_tensordict()) == content(wanted[index])
        new = wanted.flip(0)[index].clone()
        stored[index], wanted[index] = new, new
        assert content(stored) == content(wanted)


def test_only_the_rows_are_read_and_written(file):
    schema = {"x": ([1000], torch.float64)}
    options = {"storage": "h5", "filename": file, "chunks": (1, 1000)}
    with TensorDict.from_schema(schema, batch_size=[10**9], **options) as stored:
        picks = torch.randint(10**9, (600,), generator=torch.Generator().manual_seed(0))
        values = torch.rand(600, 1000, dtype=torch.float64)
        stored[picks] = {"x": values}
        assert torch.equal(stored[picks.flip(0)]["x"], values.flip(0))
        with pytest.raises(IndexError):
            stored.get_at("x", [10**9])
    assert file.stat().st_size < 10_000_000


def test_entries_change_in_the_file_and_other_handles_see_it(file):
    with rows().to_h5(file) as stored, from_h5(file, mode="r+") as other:
        assert other["a"].dtype is torch.float32
        stored["a"] = torch.ones(4, 3, dtype=torch.int8)
        stored["n", "b"] = torch.zeros(4, 2)
        stored.rename_key_("n", "m")
        stored[1] = {"late": 5}
        stored.names = ["t"]
        assert other["a"].dtype is torch.int8 and "n" not in other
    with from_h5(file) as stored:
        assert (stored["m"].names, stored["late"].tolist()) == (["t"], [0, 5, 0, 0])
        assert not stored["m", "b"].any()
        with pytest.raises(RuntimeError, match="read-only"):
            stored[0] = {"late": 1}
    with pytest.raises(ValueError, match="closed"):
        stored.get("a", None)


def test_objects_of_another_form_rewrite_their_dataset(file):
    td = TensorDict(split="train", word=NonTensorStack("a", "b"), batch_size=[2])
    with td.to_h5(file) as stored:
        stored[0] = {"split": "train", "word": (1, None)}
        assert stored["split"] == "train"
        stored[1] = {"split": "test", "word": "z"}
        assert (stored["split"], stored["word"]) == (["train", "test"], [(1, None), "z"])


def test_a_refused_write_changes_nothing(file):
    td = rows().set("s", "text")
    odd = NonTensorData(fractions.Fraction(1, 3))
    td.to_h5(file).close()
    for refused in (
        rows().set("z", odd),
        lazy_stack([rows(), rows().set("z", torch.ones(4))]),
        lazy_stack([TensorDict(z=torch.ones(n)) for n in (1, 2)]),
        TensorDict(z=torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)),
    ):
        with pytest.raises(UnstorableError, match="'z'"):
            refused.to_h5(file)
    with pytest.raises(TypeError, match="compresion"):
        PersistentTensorDict(filename=file, mode="w", compresion="gzip")
    with pytest.raises(ValueError, match="unavailable"):
        td.to_h5(file, compression="none such")
    with from_h5(file, mode="r+") as stored:
        with pytest.raises(UnstorableError):
            stored[0] = {"a": 9.0, "s": odd}
        with pytest.raises(UnstorableError):
            stored["n"] = {"z": odd}
        assert content(stored) == content(td)
    assert os.listdir(file.parent) == [file.name]


def test_a_full_disk_keeps_the_old_file(file):
    resource = pytest.importorskip("resource", reason="needs Unix")
    rows().to_h5(file).close()

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        with pytest.raises((OSError, RuntimeError)):
            rows(100_000).to_h5(file, atomic=True)

    assert in_fork(write) == 0
    with from_h5(file) as stored:
        assert content(stored) == content(rows())


def test_a_lazy_stack_is_stored_dense(file):
    members = [rows(start=start).set("s", str(start)) for start in range(2)]
    with lazy_stack(members, 1).to_h5(file) as stored:
        assert content(stored) == content(torch.stack(members, 1))


def test_nested_handles_follow_the_lock(file):
    with rows().to_h5(file) as stored:
        child = stored["n"]
        stored.lock_()
        with pytest.raises(RuntimeError, match="locked"):
            child["new"] = torch.ones(4)
        with pytest.raises(RuntimeError, match="locked graph"):
            child.unlock_()
        child.lock_()
        stored.unlock_()
        child["new"] = torch.ones(4)


def test_a_pickle_reopens_the_file_and_never_empties_it(file):
    with PersistentTensorDict(filename=file, mode="w", batch_size=[1000]) as stored:
        stored.update(rows(1000))
        message = pickle.dumps(stored["n"])
        assert len(message) < 1000
        twin = pickle.loads(message)
        twin.set_at_("b", -1, 0)
        assert stored["n", "b"][:2, 0].tolist() == [-1, 11]
        assert content(pickle.loads(pickle.dumps(stored[2:4]))) == content(rows(2, start=2))


def test_from_dict(file):
    data = {"a": torch.ones(2, 3), "n": {"b": torch.ones(2, 3, 4)}}
    for options, size in [({}, (2, 3)), ({"batch_dims": 1}, (2,)), ({"batch_size": []}, ())]:
        with PersistentTensorDict.from_dict(data, file, **options) as stored:
            assert stored.batch_size == size
    with PersistentTensorDict.from_dict(rows(), file, batch_size=[], device="meta") as stored:
        assert stored["a"].is_meta and (stored.filename, stored.mode) == (str(file), "r+")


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
        assert h5_format(stored) == (None, False) and "type" not in stored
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


def test_links_that_lead_nowhere_or_in_a_circle(file):
    for link in (lambda raw: h5py.SoftLink("/none"), lambda raw: raw["/"]):
        with h5py.File(file, "w") as raw:
            raw["g/bad"] = link(raw)
        with pytest.raises(FormatError, match=r"data\.h5.*'bad'"):
            from_h5(file)


def test_verify_names_the_leaf(file):
    with rows().to_h5(file, checksum=True) as stored:
        stored["c"] = "added later"
        stored["a"] = torch.ones(4)
    with from_h5(file, mode="r+", verify=True) as stored:
        stored.file["n/b"][0] = 1
    with pytest.raises(ChecksumError, match=r"\('n', 'b'\)"):
        from_h5(file, verify=True)
    rows().to_h5(file).close()
    with pytest.raises(ChecksumError, match="checksum=True"):
        from_h5(file, verify=True)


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


@pytest.mark.cuda
def test_cuda_tensors(file):
    with rows().cuda().to_h5(file) as stored:
        picks = torch.tensor([3, 0], device="cuda")
        stored[picks] = rows(2).cuda()
        assert stored[picks]["a"].is_cuda and stored["a"].tolist() == [1, 1, 2, 0]


@pytest.mark.parametrize("use_buffer", [False, True])
def test_consolidating_over_a_file_that_is_open_for_writing_is_refused(use_buffer, file):
    with rows().to_h5(file) as stored:
        for source in (stored, TensorDict(large=torch.ones(100_000))):
            with pytest.raises(BlockingIOError, match=f"open for writing.*{file.name}"):
                source.consolidate(file, use_buffer=use_buffer)
        stored["later"] = torch.ones(stored.batch_size)
    with from_h5(file) as stored:
        assert content(stored.exclude("later")) == content(rows()) and stored["later"].all()


def test_a_reader_keeps_its_data_when_the_file_is_consolidated_over(file):
    TensorDict(x=torch.arange(5000)).to_h5(file).close()
    with from_h5(file) as stored:
        TensorDict(large=torch.ones(100_000)).consolidate(file)
        assert stored["x"].equal(torch.arange(5000))
    assert TensorDict.from_consolidated(file)["large"].equal(torch.ones(100_000))


def test_an_allocated_file_keeps_the_objects_of_its_model(file):
    model = TensorDict(x=torch.ones(2, device="meta"), y=torch.ones(2), s="text", batch_size=[2])
    with allocate_h5(model, file) as stored:
        assert (stored["x"].tolist(), stored["y"].tolist(), stored["s"]) == ([0, 0], [0, 0], "text")


def test_a_model_that_cannot_be_allocated_leaves_the_old_file(file):
    rows().to_h5(file).close()
    with pytest.raises(UnstorableError, match="'u'"):
        allocate_h5(TensorDict(u=UnbatchedTensor(torch.ones(3)), batch_size=[2]), file)
    with from_h5(file) as stored:
        assert content(stored) == content(rows())
