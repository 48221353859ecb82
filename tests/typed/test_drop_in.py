"""Programs written for the PyPI release get from a typed class what they get there."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
from torch import Tensor

from tensordict import TensorClass, TensorDict, TypedTensorDict, dense_stack_tds, from_dataclass


class Sample(TensorClass):
    x: Tensor
    tag: str | None = None

    @property
    def doubled(self):
        return self.x * 2


class Step(TypedTensorDict):
    x: Tensor


class Settings(TensorClass, autocast=True):
    rate: float
    sizes: list[int] | None = None


def sample(tag=None):
    return Sample(torch.ones(2), tag, batch_size=[2])


@pytest.mark.parametrize("cls", [Sample, Step])
def test_data_and_grad_are_set_on_the_leaves(cls):
    x = torch.zeros(2, requires_grad=True)
    container = cls(x=x, batch_size=[2])
    container.data = cls(x=torch.ones(2), batch_size=[2])
    container.grad = cls(x=torch.full((2,), 3.0), batch_size=[2])
    assert (list(container.keys()), x.tolist(), x.grad.tolist()) == (["x"], [1, 1], [3, 3])


def test_get_finds_a_property_of_the_author_and_no_other_member():
    assert sample().get("doubled").tolist() == [2, 2]
    assert [sample().get(name, 0) for name in ("shape", "clone", "absent")] == [0, 0, 0]


@pytest.mark.parametrize(("tag", "row"), [(None, None), ("a", "a"), (["a", "b"], "b")])
def test_get_at_gives_python_values(tag, row):
    assert sample(tag).get_at("tag", 1, "default") == row
    assert sample(tag).get_at("absent", 1, "default") == "default"


def test_a_field_that_is_none_equals_none_and_is_listed():
    plain = sample().to_tensordict(retain_none=True)
    assert (sample() == plain).all() and (plain == sample()).all()
    assert not (sample() != sample().to_dict()).any()
    assert not (sample() == sample("a").to_tensordict()).all()
    assert sample().non_tensor_items() == (("tag", None),)


@pytest.mark.parametrize("size", [[], [3]])
def test_from_dict_instance_keeps_python_numbers(size):
    td = TensorDict(settings=Settings(0.1, batch_size=size), batch_size=size)
    rate = td.from_dict_instance(td.to_dict(), batch_size=size)["settings"].rate
    assert (type(rate), rate) == (float, 0.1)


def test_without_rows_a_declared_list_and_an_array_of_strings_stay_whole():
    assert Settings(0.1, [1, 2]).sizes == [1, 2]
    words = np.array(["a", "b"])
    assert Sample(torch.ones(2), words).tag is words


def test_a_legacy_tensor_type_stands_for_a_tensor():
    class Tokens(TensorClass, tensor_only=True):
        ids: torch.LongTensor

    assert Tokens(torch.arange(2)).validate().ids.tolist() == [0, 1]


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_joining_a_tensor_with_a_class_is_a_type_error(join):
    with pytest.raises(TypeError, match="different kinds"):
        join([sample(), Sample(sample(), batch_size=[2])])


def test_the_class_describes_its_fields():
    assert list(inspect.signature(Sample).parameters)[2:] == ["batch_size", "device", "names"]
    assert (Sample.__expected_keys__, Step.__expected_keys__) == ({"x", "tag"}, {"x"})
    with pytest.raises(TypeError, match="derive a class"):
        TypedTensorDict()


def test_from_tensordict_keeps_the_lock_and_takes_safe():
    assert Sample.from_tensordict(TensorDict(x=1).lock_(), {"tag": "a"}).is_locked
    with pytest.warns(DeprecationWarning):
        assert Sample.from_tensordict(sample(), safe=False).x.tolist() == [1, 1]
    with pytest.warns(DeprecationWarning), pytest.raises(RuntimeError, match="TensorDictBase"):
        Sample.from_tensordict(sample(), safe=True)


def test_from_dataclass_never_changes_the_dataclass():
    plain = dataclasses.make_dataclass("Plain", ["x"])
    assert issubclass(from_dataclass(plain, inplace=False), TensorClass)
    with pytest.raises(TypeError, match="inplace=True"):
        from_dataclass(plain, inplace=True)


def test_flatten_gives_a_new_tree_even_with_nothing_to_merge(make_in_memory):
    container = make_in_memory(TensorDict(x=torch.ones(2), batch_size=[2], names=["n"]))
    flat = container.flatten()
    assert flat is not container and flat.names == container.names
    assert flat["x"].tolist() == [1, 1]


@pytest.mark.parametrize(("features", "mean"), [((), (1,)), ((3,), (1, 3)), ((3,), (1,))])
def test_statistics_without_a_batch_size_add_no_dimension(features, mean):
    x, mean = torch.rand(5, *features), torch.rand(mean)
    step, statistics = Step(x=x.clone(), batch_size=[5]), TensorDict(x=mean)
    assert torch.equal((step - statistics).x, x - mean)
    assert torch.equal(step.sub_(statistics).x, x - mean)


def test_dense_stack_tds_returns_what_is_dense_already():
    dense = sample()
    assert dense_stack_tds(dense) is dense
