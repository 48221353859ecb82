import dataclasses
import inspect
import warnings
from typing import Any, Optional

import numpy as np
import pytest
import torch
from torch import Tensor

from tensordict_core import NonTensorStack, TensorDict, TensorDictBase, is_tensorclass, lazy_stack
from tensordict_typed import TensorClass


class Sample(TensorClass):
    x: Tensor
    label: str = "cat"
    mask: Tensor | None = None


class Outer(TensorClass):
    inner: "Sample | None" = None
    extras: TensorDict | None = None
    later: Optional["Later"] = None


class Later(TensorClass):
    x: Tensor


class Box(TensorClass):
    item: Any = None


class RawBox(TensorClass["nocast"]):
    item: Any = None


def sample(**fields):
    return Sample(torch.arange(3.0), batch_size=[3], **fields)


def test_it_is_a_dataclass_and_no_tensordict():
    assert is_tensorclass(Sample)
    assert dataclasses.is_dataclass(sample())
    assert not isinstance(sample(), TensorDictBase)
    assert [spec.name for spec in dataclasses.fields(Sample)] == ["x", "label", "mask"]
    with pytest.warns(DeprecationWarning, match="dataclasses.fields"):
        assert Sample.fields() == dataclasses.fields(Sample)
    assert dataclasses.replace(sample(), label="dog").label == "dog"
    assert list(inspect.signature(Sample).parameters)[:4] == ["x", "label", "mask", "batch_size"]
    assert Sample.__match_args__ == ("x", "label", "mask")


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((), {}, "missing 1 required positional argument: 'x'"),
        ((1, 2, 3, 4), {}, "takes 3 field"),
        ((1,), {"x": 1}, "multiple values"),
        ((1,), {"lable": 1}, 'Did you mean "label"'),
    ],
)
def test_bad_arguments(args, keywords, message):
    with pytest.raises(TypeError, match=message):
        Sample(*args, **keywords)


def test_the_constructor_takes_the_keywords_of_a_tensordict():
    made = sample(device="meta", names=["n"], lock=True)
    assert (made.x.is_meta, made.names, made.is_locked) == (True, ["n"], True)


def test_a_misspelt_attribute_gets_a_guess():
    with pytest.raises(AttributeError, match='Did you mean "label"'):
        sample().lable = "dog"


def test_a_class_with_options_in_brackets_has_a_getattr_to_chain_to():
    with pytest.raises(AttributeError, match="'RawBox' object has no attribute 'other'"):
        RawBox.__getattr__(RawBox(), "other")


def test_none_is_an_absent_key():
    data = sample()
    assert list(data.keys()) == ["x", "label"]
    assert data.to_dict()["mask"] is None
    assert repr(data) == "Sample(batch_size=[3], fields={label: str, x: f32[], mask: None})"
    assert data.select("x").label is None
    assert data.empty().x is None


@pytest.mark.parametrize(
    "unset",
    [
        lambda data: setattr(data, "x", None),
        lambda data: delattr(data, "x"),
        lambda data: data.set("x", None),
        lambda data: data.update({"x": None}),
        lambda data: data.del_("x").del_("x"),
        lambda data: data.pop("x"),
    ],
)
def test_ways_to_unset_a_field(unset):
    data = sample()
    with data.lock_(), pytest.raises(RuntimeError, match="locked"):
        unset(data)
    unset(data)
    assert data.x is None
    assert "x" not in data._tensordict


@pytest.mark.parametrize(
    "write",
    [
        lambda data, new: setattr(data, "oops", new["oops"]),
        lambda data, new: data.set("oops", new["oops"]),
        lambda data, new: data.set(("oops", "deep"), new["oops"]),
        lambda data, new: data.update(new),
        lambda data, new: data.update(new.to_dict()),
        lambda data, new: data.__setitem__(0, new[0]),
        lambda data, new: data.rename_key_("x", "oops"),
        lambda data, new: data.rename_keys({"x": "oops"}),
        lambda data, new: Sample.from_tensordict(new),
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_no_write_adds_a_key_that_is_not_a_field(write, lazy):
    data = sample().to_lazystack() if lazy else sample()
    with pytest.raises(AttributeError, match="'oops': Sample has no such field"):
        write(data, TensorDict(oops=torch.ones(3), batch_size=[3]))
    assert list(data[0].keys()) == ["x", "label"]


def test_get_gives_plain_values():
    outer = Outer(sample(), TensorDict(note="n"))
    assert outer.get(("inner", "label")) == "cat"
    assert outer.get(("inner", "mask"), 1) is None
    assert outer.get(("extras", "note")).data == "n"
    assert outer.get(("extras", "absent"), 1) == outer.get("absent", 1) == 1
    with pytest.raises(KeyError):
        outer.del_("absent")


def test_set_by_nested_key_and_in_place():
    outer = Outer(sample(), batch_size=[3])
    x = outer.inner.x
    outer.set(("inner", "x"), torch.ones(3), inplace=True).set(("extras", "a"), x)
    assert outer.inner.x is x is outer.extras["a"]
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("value", ["text", (1, 2), {"a": 1}, range(2), b"raw", print])
def test_python_values_come_back_as_they_are(value):
    box = Box(value, batch_size=[2])
    assert box.item is value
    assert box[0].item == value
    box.item = "other"
    box.item = value
    assert box.item is value


@pytest.mark.parametrize("value", [1, 1.5, True, np.ones(2)], ids=repr)
def test_numbers_become_tensors_unless_nocast(value):
    assert isinstance(Box(value).item, Tensor)
    assert RawBox(value).item is value
    assert RawBox().update({"item": value}).item is value


def test_a_field_annotated_as_a_number():
    class Counted(TensorClass):
        count: int | None

    assert type(Counted(2, batch_size=[3]).count) is int
    with pytest.warns(FutureWarning, match="'count'"):
        assert isinstance(Counted(2).count, Tensor)


def test_a_dictionary_becomes_the_container_that_its_field_names():
    outer = Outer({"x": torch.arange(3.0), "label": "a"}, {"y": torch.ones(3)}, batch_size=[3])
    assert (type(outer.inner), type(outer.extras)) == (Sample, TensorDict)
    assert outer[2].inner.x == 2
    assert isinstance(Box().update({"item": {"a": 1}}).item, TensorDict)


def test_objects_stay_with_their_rows():
    data = sample(label=NonTensorStack("a", "b", "c"))
    assert data[[2, 0]].label == ["c", "a"]
    data[1] = sample(label="z")[0]
    assert data.label == ["a", "z", "c"]
    assert torch.cat([sample(), data]).label == ["cat"] * 3 + ["a", "z", "c"]
    assert torch.stack([data[0], data[2]]).label == ["a", "c"]


def test_a_lazy_stack_whose_members_disagree():
    assert lazy_stack([RawBox("a"), RawBox()]).item == ["a", None]
    nested = lazy_stack([lazy_stack([RawBox("a"), RawBox()]), lazy_stack([RawBox(), RawBox()])])
    assert nested.item == [["a", None], [None, None]]
    ragged = lazy_stack([RawBox(["a"], batch_size=[1]), RawBox(["b", "c"], batch_size=[2])])
    assert ragged.item == ragged.get("item", as_list=True) == [["a"], ["b", "c"]]
    tensors = lazy_stack([RawBox(torch.ones(1)), RawBox(torch.ones(2))])
    assert tensors.get("item", as_padded_tensor=True).tolist() == [[1, 0], [1, 1]]


def test_the_source_can_be_replaced_in_the_instance_dictionary():
    data = sample()
    data.__dict__["_tensordict"] = lazy_stack([*data._tensordict.unbind(0)] * 2)
    data.append(sample()[1])
    assert data.x.tolist() == [0, 1, 2, 0, 1, 2, 1]
    assert data[6]._tensordict.batch_size == ()
    assert isinstance(data[6]._tensordict, TensorDict)


def test_from_tensordict_wraps_nested_levels_in_a_copy():
    source = TensorDict(inner={"x": 1}, later={"x": 2})
    outer = Outer.from_tensordict(source)
    assert (type(outer.inner), type(outer.later)) == (Sample, Later)
    assert type(source["inner"]) is TensorDict
    assert type(Outer.from_tensordict(TensorDict(inner={"y": 1})).inner) is TensorDict
    with pytest.raises(RuntimeError, match="Expected a TensorDictBase"):
        Outer.from_tensordict({})


def test_from_tensordict_with_python_values():
    source = TensorDict(x=1)
    assert Sample.from_tensordict(source, {"mask": None})._tensordict is source
    assert Sample.from_tensordict(source, {"label": 5}).label == 5
    assert list(source.keys()) == ["x"]
    with pytest.raises(KeyError, match="both"):
        Sample.from_tensordict(source, {"x": 5})


def test_a_dictionary_round_trips():
    outer = Outer(sample(), batch_size=[3])
    with warnings.catch_warnings(action="error"):
        back = Outer.from_dict(outer.to_dict(), batch_size=[3])
    assert type(back.inner) is Sample
    assert set(back.keys(True)) == set(outer.keys(True))
    with pytest.warns(FutureWarning, match="label"):
        assert Sample.from_dict({"x": 1}).label is None


def test_rename_keys_keeps_a_field_that_it_empties():
    outer = Outer(extras=TensorDict(x=1), inner=Sample(None))
    renamed = outer.rename_keys({("extras", "x"): ("inner", "x")})
    assert type(renamed) is Outer
    assert renamed.inner.x == 1
    assert list(renamed.extras.keys()) == []


def test_an_empty_list_is_a_plain_value_in_a_record_without_rows():
    class Cameras(TensorClass["nocast"]):
        keys_in_use: list

    assert Cameras([]).keys_in_use == []
    assert (Cameras([]) == Cameras([])).all()
