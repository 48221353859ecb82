"""``__post_init__`` works on new values, and leaves results and loaded data as they are."""

import copy
import pickle
from dataclasses import InitVar

import pytest
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import default_collate

from tensordict import TensorClass, TensorDict, collate, lazy_stack, pad_sequence


def assign(self):
    self.x = self.x / 2


def operator(self):
    self.x /= 2


def through_a_view(self):
    self.x.data.view(-1)[:] = self.x.flatten() / 2


def through_numpy(self):
    self.x.numpy()[...] /= 2


HALVINGS = {
    "assign": assign,
    "operator": operator,
    "view": through_a_view,
    "numpy": through_numpy,
    "method": lambda self: self.x.div_(2),
    "out": lambda self: torch.div(self.x, 2, out=self.x),
    "container": lambda self: self.div_(2),
}


class Image(TensorClass):
    x: Tensor
    how: str = "assign"
    steps: dict = None

    def __post_init__(self):
        HALVINGS[self.how if isinstance(self.how, str) else "assign"](self)
        if isinstance(self.steps, dict):
            self.steps["count"] += 1


class Measured(Image):
    def __post_init__(self):
        super().__post_init__()
        self._total = self.x.sum()


def made(cls, how="assign"):
    return cls(torch.tensor([[8.0], [16.0]]), how, {"count": 0}, batch_size=[2])


OPERATIONS = {
    "row": lambda data: data[1],
    "slice": lambda data: data[1:],
    "gather": lambda data: data[torch.tensor([1, 1, 0])],
    "clone": lambda data: data.clone(),
    "deepcopy": copy.deepcopy,
    "arithmetic": lambda data: data + 1,
    "cast": lambda data: data.double(),
    "reshape": lambda data: data.reshape(1, 2),
    "unbind": lambda data: data.unbind(0)[1],
    "stack": lambda data: torch.stack([data[0], data[0]]),
    "cat": lambda data: torch.cat([data, data]),
    "lazy": lambda data: lazy_stack([data, data])[0],
    "select": lambda data: data.select("x", "how", "steps"),
    "pytree": lambda data: pytree.tree_map(lambda leaf: leaf, data),
    "default_collate": lambda data: default_collate([data[0], data[0]]),
    "collate": lambda data: collate([data[0], data[0]]),
    "pad": lambda data: pad_sequence([data[0], data[0]]),
    "nested": lambda data: TensorDict(inner=data, batch_size=[2])[:1]["inner"],
    "pickle": lambda data: pickle.loads(pickle.dumps(data))[1],
}


@pytest.mark.parametrize("cls", [Image, Measured])
@pytest.mark.parametrize("how", HALVINGS)
def test_a_result_has_the_values_of_its_operation(cls, how):
    for name, operation in OPERATIONS.items():
        data = made(cls, how)
        expected = operation(data.to_tensordict())["x"]
        result = operation(data)
        if cls is Measured:
            assert result._total == expected.sum(), name
        assert torch.equal(result.x, expected), name
        assert (data.x.tolist(), data.steps) == ([[4], [8]], {"count": 1}), name


def through_directory(data, path):
    data.memmap(path)
    return lambda cls: cls.load_memmap(path)


def through_file(data, path):
    data.consolidate(path)
    return lambda cls: cls.from_consolidated(path)


def through_wrapping(data, path):
    data.to_tensordict().memmap(path)
    return lambda cls: cls.from_tensordict(TensorDict.load_memmap(path))


def through_bytes(data, path):
    return lambda cls: cls.from_bytes(data.to_bytes())


def through_h5(data, path):
    data.to_h5(path).close()
    return lambda cls: cls.from_h5(path)


WAYS = [through_directory, through_file, through_bytes, through_h5]


@pytest.mark.parametrize("way", [*WAYS, through_wrapping])
@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("how", ["assign", "operator"])
def test_loading_gives_what_was_saved(way, typed, how, tmp_path):
    data = made(Measured, how).exclude("steps")
    load = way(data if typed else data.to_tensordict(), tmp_path / "data")
    for _ in range(2):
        loaded = load(Measured)
        assert "_total" not in vars(loaded)
        assert (loaded.clone() if way is through_h5 else loaded)._total == 12
        assert loaded.x.tolist() == [[4], [8]]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: Image(x),
        lambda x: Image.from_dict({"x": x, "how": "assign"}),
        lambda x: Image.from_any({"x": x, "how": "assign"}),
        lambda x: Image.from_list([{"x": x, "how": "assign"}], lazy=True),
        lambda x: Image.from_tensordict(TensorDict(x=x, how="assign")),
    ],
)
def test_new_values_pass_through_it_once(build):
    assert build(torch.tensor(8.0)).x.item() == 4


@pytest.mark.parametrize(("skip", "runs"), [(False, 2), (True, 1)])
def test_an_operation_can_be_kept_from_running_it(skip, runs):
    calls = []

    class Counted(TensorClass, skip_post_init_on_rebuild=skip):
        x: Tensor

        def __post_init__(self):
            calls.append(self.clone())
            object.__setattr__(self, "rows", len(self.x))

    part = Counted(torch.ones(3), batch_size=[3])[:2]
    assert len(calls) == runs
    assert (part.rows, hasattr(part, "other"), len(calls)) == (2, False, 2)


def test_attributes_come_from_the_init_vars_of_the_source():
    class Scaled(TensorClass):
        x: Tensor
        factor: InitVar[int] = 1

        def __post_init__(self, factor):
            self._scale = factor * len(self.x)

    assert Scaled(torch.ones(3), 5, batch_size=[3])[:2]._scale == 10


def test_attributes_see_the_tensors_without_a_copy():
    class Flat(TensorClass):
        x: Tensor

        def __post_init__(self):
            self._flat = self.x.view(-1)

    data = Flat(torch.ones(3, 2), batch_size=[3])
    assert data[:2]._flat.data_ptr() == data.x.data_ptr()


@pytest.mark.parametrize("cls", [Image, Measured])
def test_under_transforms(cls):
    def run(x):
        row = cls(x.clone(), "operator", batch_size=[2])[1]
        return row.x + (row._total if cls is Measured else row.x)

    x = torch.tensor([8.0, 16.0])
    assert torch.compile(run, backend="eager", fullgraph=True)(x) == 16
    assert torch.vmap(run)(x[None]) == 16
