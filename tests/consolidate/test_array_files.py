"""What HDF5 files and Zarr stores have in common."""

import copy
import fractions
import io
import os
import pickle
import signal
import stat
import threading
import time
from typing import NamedTuple

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.disk import ODD_KEYS, content, files_in, in_fork, rows, trees
from tensordict import NonTensorData, NonTensorStack, PersistentTensorDict, TensorDict, lazy_stack
from tensordict_consolidate import ChecksumError, FormatError, UnstorableError
from tensordict_consolidate.cli import main


class Backend(NamedTuple):
    name: str
    compression: dict

    def save(self, td, file, **options):
        return getattr(td, f"to_{self.name}")(file, **options)

    def open(self, file, **options):
        return getattr(TensorDict, f"from_{self.name}")(file, **options)

    def read(self, file):
        with self.open(file) as stored:
            return content(stored)


@pytest.fixture(scope="module", params=["h5", "zarr"])
def backend(request):
    pytest.importorskip({"h5": "h5py", "zarr": "zarr"}[request.param])
    options = {"compression": "gzip"} if request.param == "h5" else {"compressors": "auto"}
    return Backend(request.param, options)


@pytest.fixture
def file(backend, tmp_path):
    return tmp_path / f"data.{backend.name}"


@settings(max_examples=30)
@given(td=trees())
def test_round_trip(backend, tmp_path_factory, td):
    file = tmp_path_factory.getbasetemp() / f"round_trip.{backend.name}"
    assume(backend.name == "h5" or "k" * 300 not in repr(content(td)))
    with backend.save(td, file, checksum=True, **backend.compression) as written:
        assert content(written) == content(td)
    with backend.open(file, verify=True) as stored:
        assert content(stored.to_tensordict()) == content(td)


def test_odd_keys(backend, file):
    keys = [*ODD_KEYS, "zarr.json", "a\\b", "%key=a", "%key=%pending", ".zarray", "c", "..."]
    keys = [key for key in keys if backend.name == "h5" or len(key) < 256]
    td = TensorDict({key: {key: torch.rand(1)} for key in keys})
    with backend.save(td, file) as stored:
        assert content(stored) == content(td)
        assert all(torch.equal(stored[key, key], td[key, key]) for key in keys)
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


@settings(max_examples=40)
@given(index=indices())
def test_any_index_reads_and_writes_as_in_memory(backend, tmp_path_factory, index):
    wanted = cube()
    with backend.save(wanted, tmp_path_factory.getbasetemp() / f"cube.{backend.name}") as stored:
        assert content(stored[index].to_tensordict()) == content(wanted[index])
        new = wanted.flip(0)[index].clone()
        stored[index], wanted[index] = new, new
        assert content(stored) == content(wanted)


def test_only_the_rows_are_read_and_written(backend, file):
    schema = {"x": ([1000], torch.float64)}
    options = {"storage": backend.name, "filename": file, "chunks": (1, 1000)}
    with TensorDict.from_schema(schema, batch_size=[10**9], **options) as stored:
        picks = torch.randint(10**9, (300,), generator=torch.Generator().manual_seed(0))
        values = torch.rand(300, 1000, dtype=torch.float64)
        stored[picks] = {"x": values}
        assert torch.equal(stored[picks.flip(0)]["x"], values.flip(0))
        with pytest.raises(IndexError):
            stored.get_at("x", [10**9])
    assert sum(map(len, files_in(file.parent).values())) < 10_000_000


def test_entries_change_in_the_file_and_other_handles_see_it(backend, file):
    with backend.save(rows(), file) as stored, backend.open(file, mode="r+") as other:
        assert other["a"].dtype is torch.float32
        stored["a"] = torch.ones(4, 3, dtype=torch.int8)
        stored["n", "b"] = torch.zeros(4, 2)
        stored.rename_key_("n", "m")
        stored[1] = {"late": 5}
        stored.names = ["t"]
        assert other["a"].dtype is torch.int8 and "n" not in other
    with backend.open(file) as stored:
        assert (stored["m"].names, stored["late"].tolist()) == (["t"], [0, 5, 0, 0])
        assert not stored["m", "b"].any()
        with pytest.raises(RuntimeError, match="read-only"):
            stored[0] = {"late": 1}
    with pytest.raises(ValueError, match="closed"):
        stored.get("a", None)


def test_objects_of_another_form_rewrite_their_array(backend, file):
    td = TensorDict(split="train", word=NonTensorStack("a", "b"), batch_size=[2])
    with backend.save(td, file) as stored:
        stored[0] = {"split": "train", "word": (1, None)}
        assert stored["split"] == "train"
        stored[1] = {"split": "test", "word": "z"}
        assert (stored["split"], stored["word"]) == (["train", "test"], [(1, None), "z"])


def test_a_refused_write_changes_nothing(backend, file):
    td = rows().set("s", "text")
    odd = NonTensorData(fractions.Fraction(1, 3))
    backend.save(td, file).close()
    for refused in (
        rows().set("z", odd),
        lazy_stack([rows(), rows().set("z", torch.ones(4))]),
        lazy_stack([TensorDict(z=torch.ones(n)) for n in (1, 2)]),
        TensorDict(z=torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)),
    ):
        with pytest.raises(UnstorableError, match="'z'"):
            backend.save(refused, file)
    with pytest.raises(TypeError, match="compresion"):
        PersistentTensorDict(backend=backend.name, filename=file, mode="w", compresion="gzip")
    with pytest.raises((TypeError, ValueError)):
        backend.save(td, file, **dict.fromkeys(backend.compression, "none such"))
    with backend.open(file, mode="r+") as stored:
        with pytest.raises(UnstorableError):
            stored[0] = {"a": 9.0, "s": odd}
        with pytest.raises(UnstorableError):
            stored["n"] = {"z": odd}
        assert content(stored) == content(td)
    assert os.listdir(file.parent) == [file.name]


def test_a_full_disk_keeps_the_old_file(backend, file):
    resource = pytest.importorskip("resource", reason="needs Unix")
    backend.save(rows(), file).close()

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        with pytest.raises((OSError, RuntimeError)):
            backend.save(rows(3_000_000), file)
        assert os.listdir(file.parent) == [file.name]

    assert in_fork(write) == 0
    with backend.open(file) as stored:
        assert content(stored) == content(rows())


def test_a_lazy_stack_is_stored_dense(backend, file):
    members = [rows(start=start).set("s", str(start)) for start in range(2)]
    with backend.save(lazy_stack(members, 1), file) as stored:
        assert content(stored) == content(torch.stack(members, 1))


def test_nested_handles_follow_the_lock(backend, file):
    with backend.save(rows(), file) as stored:
        child = stored["n"]
        stored.lock_()
        with pytest.raises(RuntimeError, match="locked"):
            child["new"] = torch.ones(4)
        with pytest.raises(RuntimeError, match="locked graph"):
            child.unlock_()
        child.lock_()
        stored.unlock_()
        child["new"] = torch.ones(4)


def test_a_pickle_reopens_the_file_and_never_empties_it(backend, file):
    with PersistentTensorDict(
        backend=backend.name, filename=file, mode="w", batch_size=[1000]
    ) as stored:
        stored.update(rows(1000))
        message = pickle.dumps(stored["n"])
        assert len(message) < 1000
        twin = pickle.loads(message)
        twin.set_at_("b", -1, 0)
        assert stored["n", "b"][:2, 0].tolist() == [-1, 11]
        assert content(pickle.loads(pickle.dumps(stored[2:4]))) == content(rows(2, start=2))


def test_from_dict(backend, file):
    data = {"a": torch.ones(2, 3), "n": {"b": torch.ones(2, 3, 4)}}
    for options, size in [({}, (2, 3)), ({"batch_dims": 1}, (2,)), ({"batch_size": []}, ())]:
        with PersistentTensorDict.from_dict(data, file, backend=backend.name, **options) as stored:
            assert stored.batch_size == size
    with PersistentTensorDict.from_dict(
        rows(), file, backend=backend.name, batch_size=[], device="meta"
    ) as stored:
        assert stored["a"].is_meta and (stored.filename, stored.mode) == (str(file), "r+")


def test_verify_names_the_leaf(backend, file):
    with backend.save(rows(), file, checksum=True) as stored:
        stored["c"] = "added later"
        stored["a"] = torch.ones(4)
    with backend.open(file, mode="r+", verify=True) as stored:
        stored.file["n/b"][0] = 1
    with pytest.raises(ChecksumError, match=r"\('n', 'b'\)"):
        backend.open(file, verify=True)
    backend.save(rows(), file).close()
    with pytest.raises(ChecksumError, match="checksum=True"):
        backend.open(file, verify=True)


@pytest.mark.cuda
def test_cuda_tensors(backend, file):
    with backend.save(rows().cuda(), file) as stored:
        picks = torch.tensor([3, 0], device="cuda")
        stored[picks] = rows(2).cuda()
        assert stored[picks]["a"].is_cuda and stored["a"].tolist() == [1, 1, 2, 0]


def test_allocating_again_keeps_the_rows_or_refuses_by_key(backend, file):
    def allocate(size=4, **changes):
        schema = {"x": ([2], torch.bfloat16), ("n", "y"): ([], torch.int8), **changes}
        return TensorDict.from_schema(
            schema, batch_size=[size], storage=backend.name, filename=file
        )

    with allocate() as recorder:
        recorder[1] = {"x": torch.ones(2), "later": 3}
    before = backend.read(file)
    with allocate() as recorder:
        assert content(recorder) == before and recorder["x"][1].all()
    for changes in ({"size": 5}, {"x": ([3], torch.bfloat16)}, {"x": ([2], torch.float16)}):
        with pytest.raises(FileExistsError, match="'x'"):
            allocate(**changes)
    with pytest.raises(FileExistsError, match="'new'"):
        allocate(new=([], torch.bool))
    assert backend.read(file) == before


def test_modes(backend, file):
    def opened(mode):
        return PersistentTensorDict(filename=file, mode=mode, backend=backend.name, batch_size=[4])

    for mode in ("r", "r+"):
        with pytest.raises(FileNotFoundError):
            opened(mode)
    with opened("a") as stored:
        stored.update(rows())
    for mode in ("x", "w-"):
        with pytest.raises(FileExistsError):
            opened(mode)
    with opened("a") as stored, opened("r") as reader:
        assert content(stored) == content(rows())
        with pytest.raises(PermissionError, match="read-only"):
            reader["a"] = torch.ones(4)
    with opened("w") as stored:
        assert stored.is_empty()


def test_an_open_writer_is_not_replaced(backend, file):
    with backend.save(rows(), file) as log:
        with pytest.raises(BlockingIOError, match="open for writing"):
            backend.save(rows(2), file)
        with pytest.raises(BlockingIOError, match="open for writing"):
            backend.open(file, mode="w")
        log["later"] = torch.ones(4)
    assert backend.read(file) == content(rows().set("later", torch.ones(4)))
    assert os.listdir(file.parent) == [file.name]


def test_a_file_is_written_over_from_its_own_reader(backend, file):
    backend.save(rows(), file).close()
    with backend.open(file) as stored:
        backend.save(stored[1:3], file).close()
    assert backend.read(file) == content(rows(2, start=1))


@pytest.mark.skipif(os.name != "posix", reason="needs Unix permissions")
def test_a_replacement_stays_private(backend, file):
    backend.save(rows(), file).close()
    mode = 0o700 if file.is_dir() else 0o600
    file.chmod(mode)
    backend.save(rows(2), file).close()
    assert stat.S_IMODE(file.stat().st_mode) == mode


def test_a_killed_writer_leaves_a_whole_version_and_no_pile_of_drafts(backend, file):
    versions = [rows(50_000, start) for start in (0, 1)]
    backend.save(versions[0], file).close()

    def write(seconds):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            for version in versions:
                backend.save(version, file).close()

    for step in range(8):
        assert in_fork(lambda step=step: write(0.02 + 0.013 * step)) == -signal.SIGALRM
        with backend.open(file) as stored:
            assert any((stored == version).all() for version in versions)
    backend.save(rows(), file).close()
    assert os.listdir(file.parent) == [file.name]


def test_a_reader_never_sees_a_mixture(backend, file):
    backend.save(rows(), file).close()
    with backend.open(file) as reader:
        first = reader["a"]
        backend.save(rows(start=100), file).close()
        if backend.name == "h5":
            assert reader["n", "b"][:, 0].equal(first + 10)
        else:
            with pytest.raises(FormatError, match="replaced"):
                reader["n", "b"]


def test_adding_an_entry_on_a_full_disk_keeps_the_others(backend, file):
    resource = pytest.importorskip("resource", reason="needs Unix")
    backend.save(rows(), file).close()

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 17, 1 << 17))
        with backend.open(file, mode="r+") as stored:
            for key in ("a", "new"):
                with pytest.raises(OSError, match=r"No room|too large"):
                    stored[key] = torch.ones(4, 50_000)

    assert in_fork(write) == 0
    assert backend.read(file) == content(rows())


def test_threads_write_and_read_whole_rows(backend, file):
    td = TensorDict(a=torch.zeros(40), s=NonTensorStack(*["0"] * 40), batch_size=[40])
    torn = []
    with backend.save(td, file) as stored:

        def work(first):
            for row in range(first, 40, 4):
                stored[row] = {"a": row, "s": str(row)}
                seen = stored[(row + 1) % 40].to_tensordict()
                torn.append(int(seen["a"]) != int(seen["s"]))
                time.sleep(0)

        threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert stored["a"].tolist() == list(range(40)) and torn == [False] * 40


def test_a_refusal_by_the_file_leaves_the_rest_of_the_row(backend, file):
    odd = NonTensorData(fractions.Fraction(1, 3))
    with backend.save(rows().set("s", NonTensorStack(*"abcd")), file) as stored:
        parent = TensorDict(first=torch.zeros(4), stored=stored, batch_size=[4])
        before = content(parent)
        with pytest.raises(UnstorableError):
            parent[1] = {"first": 1, "stored": {"a": 9.0, "s": odd}}
        with pytest.raises(IndexError):
            stored[[0, 4]] = {"a": torch.ones(2)}
        assert content(parent) == before


def test_a_write_reads_its_own_file_as_it_was(backend, file):
    wanted = rows().set("s", NonTensorStack(*"abcd"))
    with backend.save(wanted, file) as stored:
        stored[1:] = stored[:-1]
        stored["n"] = stored[[3, 2, 1, 0]]["n"]
        wanted = wanted[[0, 0, 1, 2]]
        wanted["n"] = wanted["n"].flip(0)
        assert (stored["s"], stored["n", "b"].tolist()) == (list("aabc"), wanted["n", "b"].tolist())


@pytest.mark.parametrize("way", ["torch.save", "state_dict", "deepcopy"])
def test_a_snapshot_holds_the_values_of_its_moment_and_no_path(backend, file, way):
    with backend.save(rows(), file) as stored:
        if way == "torch.save":
            torch.save(stored, saved := io.BytesIO())
            assert file.name.encode() not in saved.getvalue()
        else:
            kept = stored.state_dict() if way == "state_dict" else copy.deepcopy(stored)
        stored.zero_()
    if way == "torch.save":
        kept = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    assert kept["a"].tolist() == [0, 1, 2, 3]


def test_a_rename_keeps_the_attributes_and_the_chunks(backend, file):
    with backend.save(rows(), file, chunks=(2,) if backend.name == "zarr" else True) as stored:
        stored.file["a"].attrs["unit"], chunks = "m", stored.file["a"].chunks
        stored.rename_key_("a", ("n", "deep", "é"))
        stored.rename_key_("n", "m")
        moved = stored.file["m/deep/é"]
        assert (moved.attrs["unit"], moved.chunks, list(stored.keys())) == ("m", chunks, ["m"])
        stored.rename_key_(("m", "deep", "é"), ("m", "b"))
        assert stored["m", "b"].tolist() == [0, 1, 2, 3]


def test_objects_of_another_form_keep_the_attributes(backend, file):
    with backend.save(TensorDict(s=NonTensorStack("a", "b"), batch_size=[2]), file) as stored:
        stored.file["s"].attrs["language"] = "en"
    with backend.open(file, mode="r+") as stored:
        stored[0] = {"s": (1, 2)}
        assert (stored["s"], stored.file["s"].attrs["language"]) == ([(1, 2), "b"], "en")


@pytest.mark.parametrize("target", ["out.h5", "out.zarr", "out.td"])
def test_convert_keeps_attributes_or_names_them(backend, file, target, capsys):
    pytest.importorskip("h5py"), pytest.importorskip("zarr")
    with backend.save(rows(), file) as stored:
        stored.file.attrs["task"] = "lift"
        stored.file["n/b"].attrs["range"] = [0, 5]
    out = file.with_name(target)
    assert main(["convert", str(file), str(out)]) == 0
    assert main(["diff", str(file), str(out)]) == main(["verify", str(out)]) == 0
    said = capsys.readouterr().err
    if target == "out.td":
        assert "'task'" in said and "'range'" in said
        return
    with Backend(out.suffix[1:], {}).open(out) as stored:
        assert (stored.file.attrs["task"], said) == ("lift", "")
        assert list(stored.file["n/b"].attrs["range"]) == [0, 5]


def test_a_url_is_never_written(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (
        lambda url: backend.save(rows(), url),
        lambda url: backend.open(url, mode="r+"),
        lambda url: backend.open(url, mode="a"),
        lambda url: TensorDict.from_schema({}, storage=backend.name, filename=url),
    ):
        with pytest.raises(ValueError, match="is a URL"):
            attempt("memory://bucket/data")
    assert not os.listdir(tmp_path)


def test_a_git_lfs_pointer_is_named(backend, file):
    backend.save(rows(), file).close()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16\n"
    (file / "a/c/0" if file.is_dir() else file).write_text(pointer)
    with pytest.raises(FormatError, match="Git LFS"):
        backend.read(file)


def test_allow_pickle_is_a_real_bool(backend, file):
    with pytest.raises(TypeError, match="allow_pickle"):
        PersistentTensorDict(filename=file, mode="w", backend=backend.name, allow_pickle="false")
    assert not file.exists()
