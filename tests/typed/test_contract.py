"""An instance keeps its class, its defaults and its rows, wherever its data goes."""

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensordict import (
    TensorClass,
    TensorDict,
    TypedTensorDict,
    group_by,
    lazy_stack,
    maybe_dense_stack,
)


def define(base, name, module, **fields):
    return type(name, (base,), {"__annotations__": fields, "__module__": module})


def robot_classes(base, module):
    lens = define(base, "Lens", module, focus=Tensor)
    camera = define(base, "Camera", module, lens=lens | None)
    return define(base, "Robot", module, camera=camera), camera, lens


LOADERS = {
    "memmap": "load_memmap",
    "consolidate": "from_consolidated",
    "to_h5": "from_h5",
    "to_bytes": "from_bytes",
}


@pytest.mark.parametrize("base", [TensorClass, TypedTensorDict])
@pytest.mark.parametrize("writer", LOADERS)
@pytest.mark.parametrize("written_as", ["plain", "lazy", "script"])
def test_loading_restores_the_declared_classes(base, writer, written_as, tmp_path):
    data = TensorDict({"camera": {"lens": {"focus": torch.arange(2)}}}, [2])
    if written_as == "script":
        old = robot_classes(base, "script")
        inner = old[1](lens=old[2](focus=torch.arange(2), batch_size=[2]), batch_size=[2])
        data = old[0](camera=inner, batch_size=[2])
    elif written_as == "lazy":
        data = data.to_lazystack()
    robot, camera, lens = robot_classes(base, "library")
    place = data.to_bytes() if writer == "to_bytes" else tmp_path / "data"
    if writer != "to_bytes":
        getattr(getattr(data, writer)(place), "close", int)()

    loaded = getattr(robot, LOADERS[writer])(place)

    for each in (loaded, loaded[1], loaded.clone()):
        assert [type(each), type(each.camera), type(each.camera.lens)] == [robot, camera, lens]
    assert loaded.camera.lens.focus.tolist() == [0, 1]
    if writer == "consolidate":
        assert loaded.is_consolidated()
    if writer == "memmap":
        assert loaded.saved_path == place


class Cloud(TensorClass):
    x: Tensor


class Thinned(Cloud):
    pass


class Velocities(TensorClass):
    x: Tensor


def nested(join):
    return lambda items: join([TensorDict(a=item, batch_size=[2]) for item in items])["a"]


JOINS = [torch.stack, torch.cat, default_collate, TensorDict.stack]


@pytest.mark.parametrize("join", JOINS + [nested(join) for join in JOINS])
def test_no_tensorclass_turns_into_another(join):
    cloud, thinned, velocities = [
        cls(torch.ones(2), batch_size=[2]) for cls in (Cloud, Thinned, Velocities)
    ]
    with pytest.raises(TypeError, match=r"\['Cloud', 'Velocities'\]"):
        join([cloud, velocities])
    assert type(join([thinned, cloud])) is type(join([cloud, thinned])) is Cloud
    assert type(join([thinned, thinned])) is Thinned


@pytest.mark.parametrize("join", [lazy_stack, maybe_dense_stack])
def test_a_lazy_stack_keeps_the_class_of_each_member(join):
    stack = join([Cloud(torch.ones(2)), Velocities(torch.ones(2))])
    assert [type(member) for member in stack] == [Cloud, Velocities]


def test_unrelated_typed_tensordicts_join_as_a_plain_one():
    items = [define(TypedTensorDict, name, __name__, x=Tensor)(x=1) for name in "AB"]
    assert type(torch.stack(items)) is TensorDict


@pytest.mark.parametrize("base", [TensorClass, TypedTensorDict])
def test_a_default_belongs_to_the_instance(base):
    class Meter(base):
        total: Tensor = torch.zeros(2)
        parts: TensorDict = TensorDict(seen=torch.zeros(2))
        gain: Tensor = torch.nn.Parameter(torch.ones(2))

    used = Meter()
    used.total.add_(1)
    used.parts["seen"] += 2
    used.gain.sum().backward()
    twin = used.clone()
    twin.total.add_(1)
    assert (used.total[0], used.parts["seen"][0], twin.total[0]) == (1, 2, 2)
    assert (Meter().total[0], Meter().parts["seen"][0], Meter().gain.grad) == (0, 0, None)


def columns():
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    return [kind(["a", "b", "c"]) for kind in (list, np.array, pandas.Series, pyarrow.array)]


@pytest.mark.parametrize("options", [{}, {"nocast": True}, {"autocast": True}], ids=str)
def test_a_column_of_strings_follows_the_rows(options):
    class Labelled(TensorClass, **options):
        label: str

    for column in columns():
        data = Labelled(column, batch_size=[3])
        assert data[[2, 0]].label == ["c", "a"]
        data.label = column[::-1]
        assert data[0].label == "c"


def test_rows_are_grouped_where_a_field_hides_shape():
    class Item(TensorClass, shadow=True):
        shape: Tensor

    values, groups = group_by(Item(torch.tensor([4, 3, 4]), batch_size=[3]), "shape")
    assert (values.tolist(), [len(group) for group in groups]) == ([3, 4], [1, 2])
