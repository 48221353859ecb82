"""Both kinds of class under the transforms of PyTorch, and through each way to store them."""

import copy
import io
import pickle

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounter
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, default_collate

from tensordict_core import TensorDict
from tensordict_typed import TensorClass, TypedTensorDict, tensorclass


class Typed(TypedTensorDict):
    x: Tensor
    y: Tensor
    z: Tensor | None = None


class Derived(TensorClass):
    x: Tensor
    y: Tensor
    z: Tensor | None = None


@tensorclass
class Decorated:
    x: Tensor
    y: Tensor
    z: Tensor | None = None


class Shifted(TensorClass):
    x: Tensor
    tag: str = "t"

    def __post_init__(self):
        self.x = self.x - 10


@pytest.fixture(params=[Typed, Derived, Decorated])
def data(request):
    return request.param(x=torch.arange(8.0).view(4, 2), y=torch.arange(4.0), batch_size=[4])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(got, expected):
    assert type(got) is type(expected)
    assert got.batch_size == expected.batch_size
    torch.testing.assert_close(got.to_dict(), expected.to_dict())


def workout(data):
    made = type(data)(y=data.y + 1, x=data.x * 2, batch_size=data.batch_size)
    if made.z is None:
        made.z = data.get("y").exp()
    made.update({"y": made.y * 3})
    data.y = made.z
    swapped = made.rename_keys({"y": "z", "z": "y"})
    return torch.stack([made[0], swapped[1]]).apply(torch.neg) + 1


def test_compile_builds_reads_writes_and_returns(data):
    counter = CompileCounter()
    compiled = torch.compile(workout, backend=counter, fullgraph=True)
    for shift in (0, 1):
        given, twin = data + shift, data + shift
        assert_same(compiled(given), workout(twin))
        assert_same(given, twin)
    assert counter.frame_count == 1


def test_compile_gives_the_eager_gradients():
    def loss(x):
        return (Derived(x, x.sum(-1), batch_size=[4])[1:] * 2).y.square().sum()

    x = torch.rand(4, 2, requires_grad=True)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*[torch.autograd.grad(f(x), x) for f in (compiled, loss)])


def test_compile_runs_the_code_of_the_class():
    class Own(TensorClass["nocast"]):
        x: Tensor
        factor: int = 2

        def __init__(self, x):
            self.x = x

        def __setattr__(self, name, value):
            super().__setattr__(name, value + 1)

    class Fixed(TensorClass["frozen"]):
        x: Tensor

    def run(x):
        own, shifted = Own(x, batch_size=[2]), Shifted(x, batch_size=[2])
        wrapped = Derived.from_tensordict(TensorDict(x=x))
        return own.x * own.factor, shifted.x, shifted.tag, Fixed(x).x, wrapped.x

    got = torch.compile(run, backend="eager", fullgraph=True)(torch.zeros(2))
    assert [got[0].tolist(), got[1].tolist(), got[2]] == [[2, 2], [-10, -10], "t"]


@pytest.mark.parametrize("base", [TypedTensorDict, TensorClass, TensorClass["nocast"]])
def test_compile_over_a_lazy_source_and_missing_attributes(base):
    class Rows(base):
        x: Tensor

    def run(rows):
        rows.x = rows.x + getattr(rows, "offset", 1)
        rows.names = ["n"]
        return rows[0].x

    rows = Rows.from_tensordict(TensorDict({"x": torch.zeros(2)}, [2]).to_lazystack())
    assert torch.compile(run, backend="eager", fullgraph=True)(rows) == 1
    assert (rows.x.tolist(), rows.names) == ([1, 1], ["n"])


def test_pytree(data):
    assert_same(pytree.tree_map(torch.neg, data), -data)


def test_vmap(data):
    result = torch.vmap(lambda row: type(row)(x=row.x * row.y, y=row.y))(data)
    assert_same(result, data.replace(x=data.x * data.y[:, None]))


def test_export(data):
    class Double(torch.nn.Module):
        def forward(self, batch):
            return type(batch)(x=batch.x * 2, y=batch.y * 2, batch_size=batch.batch_size)

    program = torch.export.export(Double(), (data,))
    assert_same(program.module()(data + 1), (data + 1) * 2)


def test_data_loading(data):
    assert_same(default_collate(list(data)), data)
    assert_same(next(iter(DataLoader(data, batch_size=2, collate_fn=lambda b: b))), data[:2])


def saved(data, folder):
    buffer = io.BytesIO()
    torch.save(data, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def mapped(data, folder):
    data.memmap(folder)
    return type(data).load_memmap(folder)


def packed(data, folder):
    data.consolidate(folder / "data.td")
    return type(data).from_consolidated(folder / "data.td")


def pickled(data, folder):
    return pickle.loads(pickle.dumps(data))


@pytest.mark.parametrize("round_trip", [saved, mapped, packed, pickled])
def test_round_trips_keep_the_class(data, round_trip, tmp_path):
    back = round_trip(data, tmp_path)
    assert type(back) is type(data)
    assert back.z is None
    assert (back == data).all()


@pytest.mark.parametrize(
    "carry",
    [
        lambda data: pickled(data, None),
        lambda data: saved(data, None),
        copy.copy,
        lambda data: data.consolidate(),
        lambda data: data.memmap(),
        lambda data: pickled(data.consolidate(), None),
        lambda data: TensorDict(inner=data).consolidate()["inner"],
        lambda data: TensorDict(inner=data).memmap()["inner"],
    ],
)
def test_moving_the_bytes_does_not_run_post_init(carry):
    back = carry(Shifted(torch.zeros(2), batch_size=[2]))
    assert (back.x.tolist(), back.tag) == ([-10, -10], "t")
