"""Modules whose input and output are tensorclasses."""

import pickle
from typing import TypeVar

import pytest
import torch
from torch import Tensor

from tensordict import TensorClass, TensorClassModuleBase, TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential, set_skip_existing

T = TypeVar("T")


class Pose(TensorClass):
    angle: Tensor


class Sensed(TensorClass):
    pose: Pose
    noise: Tensor | None
    earlier: "Sensed" = None


class Command(TensorClass):
    target: Pose


class Commanding(TensorClassModuleBase[T, Command]):
    pass


class Steer(Commanding[Sensed]):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        assert (type(x), type(x.pose)) == (Sensed, Pose)
        return Command(x.pose * self.gain, batch_size=x.batch_size)


def readings():
    return TensorDict({"pose": {"angle": torch.ones(2), "id": "a"}, "t": torch.zeros(2)}, [2])


def test_the_keys_are_the_fields():
    module = Steer().as_td_module()
    assert (Steer.input_type, Steer.output_type) == (Sensed, Command)
    assert module.in_keys == [("pose", "angle"), "noise", "earlier"]
    assert module.out_keys == [("target", "angle")]
    assert list(module.state_dict()) == ["tc_module.gain"]


def test_the_output_is_a_new_plain_tensordict_that_trains():
    module, given = pickle.loads(pickle.dumps(Steer().as_td_module())), readings()
    output = module(given)
    assert (list(output.keys()), type(output["target"])) == (["target"], TensorDict)
    assert "target" not in given
    output["target", "angle"].sum().backward()
    assert module.tc_module.gain.grad == 2
    assert module(given, tensordict_out=given) is given
    assert given["target", "angle"].tolist() == [2, 2]


def test_in_a_sequence_and_on_tensors():
    module = Steer().as_td_module()
    chain = TensorDictSequential(module, TensorDictModule(torch.neg, [("target", "angle")], ["y"]))
    assert chain(readings())["y"].tolist() == [-2, -2]
    assert module(pose_angle=torch.tensor(3.0)) == 6


def test_mistakes():
    class Plain(TensorClassModuleBase[Tensor, Command]):
        def forward(self, x): ...

    with pytest.raises(KeyError, match="angle"):
        Steer().as_td_module()(readings().exclude(("pose", "angle")))
    with pytest.raises(ValueError, match="Plain has"):
        Plain().as_td_module()
    with pytest.raises(TypeError, match="abstract"):
        Commanding()


def test_a_tensorclass_for_the_only_output_key_is_stored_whole():
    module = TensorDictModule(lambda x: Pose(x), "x", "angle")
    assert type(module(TensorDict(x=1.0))["angle"]) is Pose


def test_modules_take_a_class_whose_field_hides_keys():
    class Cache(TensorClass, shadow=True):
        keys: Tensor
        values: Tensor | None = None

    double = TensorDictModule(lambda keys: keys * 2, "keys", "values")
    cache = TensorDictSequential(double, selected_out_keys=["values"])(Cache(torch.ones(())))
    assert cache.values == 2
    with set_skip_existing():
        assert double(Cache(torch.ones(()), torch.zeros(()))).values == 0
    unpack = TensorDictModule(lambda x: Cache(x, x + 1), "x", ["keys", "values"])
    assert unpack(TensorDict(x=1))["values"] == 2
