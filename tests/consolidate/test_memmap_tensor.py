"""MemoryMappedTensor: its constructors, its views, and how they travel."""

import copy
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from tensordict import MemoryMappedTensor as Mapped
from tensordict import TensorDict
from tensordict_consolidate import TruncatedError

GRID = torch.arange(12_000.0).view(1000, 4, 3)
VIEWS = {
    "row": lambda t: t[5],
    "stepped": lambda t: t[3::2, None, ..., 1],
    "scalar_index": lambda t: t[torch.tensor(2)],
    "transposed": lambda t: t.transpose(0, 2),
    "flat": lambda t: t.reshape(-1),
    "chunk": lambda t: t.chunk(2)[1],
    "unbound": lambda t: t.unbind(1)[3],
    "expanded": lambda t: t[:1].expand(7, 4, 3),
    "bytes": lambda t: t.view(torch.uint8),
}


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "grid.memmap"


def test_the_file_holds_the_raw_bytes_and_takes_writes(file):
    tensor = Mapped.from_tensor(GRID.transpose(1, 2), filename=file)
    tensor[0] = -1
    wanted = GRID.transpose(1, 2).contiguous()
    wanted[0] = -1
    assert file.read_bytes() == wanted.numpy().tobytes()
    assert tensor.filename == tensor[3].filename == str(file)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("anonymous", [False, True])
def test_a_view_keeps_the_class_and_travels_without_its_data(file, name, anonymous):
    view = VIEWS[name](Mapped.from_tensor(GRID, filename=None if anonymous else file))
    message = ForkingPickler.dumps(view)
    twin = pickle.loads(message)
    assert type(view) is type(twin) is Mapped
    assert len(message) < 1000
    assert torch.equal(twin, VIEWS[name](GRID))
    twin[(0,) * twin.ndim] = 77
    assert view[(0,) * twin.ndim] == 77


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_plain_view_travels_by_reference_too_and_stays_mapped(file, anonymous):
    tensor = Mapped.from_tensor(GRID, filename=None if anonymous else file)
    plain = torch.transpose(tensor, 0, 1).share_memory_()
    message = ForkingPickler.dumps(plain)
    assert type(plain) is torch.Tensor and len(message) < 1000
    pickle.loads(message)[1, 2] = -1
    assert sent(tensor)[2, 1].tolist() == [-1] * 3
    assert torch.equal(pickle.loads(pickle.dumps(plain)), plain)
    assert torch.equal(sent(copy.deepcopy(plain)), plain)


def test_a_mapped_table_under_vmap(file):
    table, picks = Mapped.from_tensor(GRID, filename=file), torch.tensor([3, 1])
    assert torch.equal(torch.vmap(lambda row: table[row])(picks), GRID[picks])


def test_printing():
    counts = Mapped.from_tensor(torch.arange(3))
    assert (repr(counts), f"{counts[2]:03}") == ("MemoryMappedTensor([0, 1, 2])", "002")
    assert f"{counts}" == repr(counts)


def test_copies_are_plain_tensors(file):
    tensor = Mapped(GRID, filename=file)
    results = [tensor + 1, tensor[[0, 1]], tensor[torch.tensor([1])], tensor.clone()]
    results += [tensor.transpose(0, 1).reshape(-1), copy.deepcopy(tensor)]
    assert {type(result) for result in results} == {torch.Tensor}
    assert not torch.overrides.has_torch_function((tensor,))


def test_a_pickle_holds_the_data_where_a_reference_would_give_other_values(file):
    anonymous = Mapped.from_tensor(GRID)
    assert torch.equal(pickle.loads(pickle.dumps(anonymous[3])), GRID[3])
    replaced = Mapped.from_tensor(GRID, filename=file)
    private = Mapped.from_filename(file, GRID.dtype, GRID.shape, mode="r")
    assert len(ForkingPickler.dumps(private)) < 1000 < len(pickle.dumps(private))
    assert torch.equal(sent(private.mT), GRID.mT)
    private[0] = 5
    assert sent(private.mT)[0].unique().tolist() == [5]
    assert sent(private)[0].unique().tolist() == [5]
    assert torch.equal(replaced, GRID)
    Mapped.zeros(GRID.shape, filename=file, existsok=True)
    assert torch.equal(sent(replaced), GRID)
    assert not replaced.is_shared()


def test_constructors(file):
    like = torch.ones(2, 3, dtype=torch.int8)
    made = [
        (Mapped.zeros(2, 3, dtype=torch.int8), 0),
        (Mapped.empty(shape=[2, 3], dtype=torch.int8, device="cpu", filename=file), 0),
        (Mapped.ones((2, 3), dtype=torch.int8), 1),
        (Mapped.full(2, 3, fill_value=4, dtype=torch.int8), 4),
        (Mapped.zeros_like(like), 0),
        (Mapped.ones_like(like), 1),
        (Mapped.full_like(like, 6), 6),
        (Mapped.from_tensor(like, copy_data=False), 0),
        (Mapped.from_tensor(like[0], shape=(2, 3)), 1),
        (Mapped.from_storage(like.untyped_storage(), shape=(2, 3), dtype=torch.int8), 1),
    ]
    for tensor, value in made:
        assert (type(tensor), tensor.dtype) == (Mapped, torch.int8)
        assert tensor.tolist() == [[value] * 3] * 2
    assert Mapped.zeros(0, 3, filename=file, existsok=True).shape == (0, 3)
    assert Mapped.zeros(()).shape == ()
    assert not hasattr(Mapped.zeros(2), "filename")


def test_nested_tensors(file):
    parts = [torch.ones(1, 2), torch.full((3, 2), 2.0)]
    tensor = Mapped.from_tensor(torch.nested.nested_tensor(parts), filename=file)
    again = Mapped.from_filename(file, torch.float32, torch.tensor([[1, 2], [3, 2]]))
    sent(tensor)[1].add_(1)
    assert [row.tolist() for row in again.unbind(0)] == [[[1, 1]], [[3, 3]] * 3]
    assert Mapped.ones(torch.tensor([[1], [2]]))[1].tolist() == [1, 1]


def test_a_tensor_that_is_in_its_place_is_returned(file):
    anonymous, stored = Mapped.zeros(3), Mapped.zeros(3, filename=file)
    assert Mapped.from_tensor(anonymous) is anonymous
    assert Mapped.from_tensor(stored, filename=file) is stored is stored.share_memory_()


def test_a_view_can_replace_its_own_file(file):
    stored = Mapped.from_tensor(GRID, filename=file)
    assert torch.equal(Mapped.from_tensor(stored[1:], filename=file, existsok=True), GRID[1:])
    assert torch.equal(stored, GRID)


def test_refusals_leave_the_file_alone(file, tmp_path):
    stored = Mapped.from_tensor(GRID, filename=file)
    refused = [
        (RuntimeError, "already exists", lambda: Mapped.zeros(2, filename=file)),
        (
            RuntimeError,
            "copy_existing",
            lambda: Mapped.from_tensor(stored, filename=tmp_path / "b"),
        ),
        (RuntimeError, "requires_grad", lambda: Mapped.from_tensor(torch.ones(1).requires_grad_())),
        (RuntimeError, "CPU", lambda: Mapped.zeros(2, device="meta")),
        (
            RuntimeError,
            "too small",
            lambda: Mapped.from_storage(GRID.untyped_storage(), shape=10**6),
        ),
        (TypeError, "ndarray", lambda: Mapped.from_tensor(GRID.numpy())),
        (TypeError, "not both", lambda: Mapped.zeros(2, shape=[2])),
        (ValueError, "negative", lambda: Mapped.zeros(-1, filename=file, existsok=True)),
        (ValueError, "mode", lambda: Mapped.from_filename(file, torch.uint8, [1], mode="w")),
        (TruncatedError, "grid", lambda: Mapped.from_filename(file, torch.int64, GRID.shape)),
        (
            FileNotFoundError,
            "none",
            lambda: Mapped.from_filename(tmp_path / "none", torch.int8, [1]),
        ),
    ]
    for kind, text, action in refused:
        with pytest.raises(kind, match=text):
            action()
    assert os.listdir(tmp_path) == [file.name]
    assert file.read_bytes() == GRID.numpy().tobytes()


def test_a_mapped_tensordict_compiles(tmp_path):
    td = TensorDict(x=GRID[:4], batch_size=[4]).memmap(tmp_path)
    compiled = torch.compile(
        lambda td: td["x"][1:].reshape(-1) * 2, backend="eager", fullgraph=True
    )
    assert torch.equal(compiled(td), GRID[1:4].reshape(-1) * 2)


def test_reopening_a_file_refuses_an_unknown_argument(tmp_path):
    Mapped.zeros(2, filename=tmp_path / "x")
    with pytest.raises(TypeError, match="dtpye"):
        Mapped.empty(2, filename=tmp_path / "x", existsok=True, dtpye=torch.int8)
