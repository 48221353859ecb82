import abc
import dataclasses
import pickle
import types
import warnings
from typing import Annotated, ClassVar, Generic, NotRequired, TypeVar

import pytest
import torch
from torch import Tensor

from tensordict_core import LazyStackedTensorDict, TensorDict, TensorDictBase
from tensordict_typed import TensorClass, TypedTensorDict


class Step(TypedTensorDict):
    obs: Tensor
    reward: Tensor


class Partial(Step):
    value: NotRequired[Tensor]
    mask: Tensor | None = None
    scale: Tensor = torch.ones(())


def step(cls=Step, **keywords):
    return cls(obs=torch.arange(6.0).view(3, 2), reward=torch.ones(3), batch_size=[3], **keywords)


def test_attributes_and_keys_are_the_same_entries():
    state = step()
    assert isinstance(state, TensorDictBase)
    state.reward = new = torch.zeros(3)
    assert state["reward"] is new
    state["obs"] = new
    assert state.obs is new
    assert list(dict(**state)) == ["obs", "reward"]


def test_entries_follow_the_order_of_the_fields():
    assert list(Step(reward=1, obs=2).keys()) == ["obs", "reward"]


def test_fields_can_come_as_one_mapping():
    assert Step({"obs": 1}, reward=2).to_dict() == {"obs": 1, "reward": 2}
    with pytest.raises(TypeError, match="by keyword"):
        Step(torch.ones(1))


def test_the_constructor_names_missing_and_unknown_fields():
    with pytest.raises(TypeError, match=r"Step\(\) missing required field\(s\): obs, reward"):
        Step()
    with pytest.raises(TypeError, match=r'unexpected field.*rewrad.*Did you mean "reward"'):
        Step(obs=1, rewrad=1)


def test_the_constructor_takes_the_keywords_of_a_tensordict():
    state = step(device="meta", names=["t"], non_blocking=False, lock=True)
    assert (state.obs.device.type, state.names, state.is_locked) == ("meta", ["t"], True)


@pytest.mark.parametrize(
    ("prepare", "value", "message"),
    [(Step.lock_, torch.ones(3), "locked"), (Step.clone, torch.ones(4), "batch dimension")],
)
def test_assignment_is_checked_as_set_is(prepare, value, message):
    state = prepare(step())
    with pytest.raises(RuntimeError, match=message):
        state.reward = value
    assert state.reward is not value


def test_assignment_moves_to_the_device():
    state = step(device="meta")
    state.reward = torch.ones(3)
    assert state.reward.is_meta


def test_a_misspelt_attribute_is_refused_with_a_guess():
    state = step()
    with pytest.raises(AttributeError, match='Did you mean "reward"'):
        state.rewrad = torch.ones(3)
    assert not hasattr(state, "rewrad")
    assert not hasattr(state, "stack_dim")
    with pytest.raises(AttributeError, match="no such field"):
        state.clone = 1


def test_properties_of_a_tensordict_can_still_be_set():
    state = step()
    state.names = ["t"]
    assert state.names == ["t"]
    state.batch_size = []
    assert state.ndim == 0


def test_defaults_are_read_but_not_stored():
    state = step(Partial, mask=None)
    assert state.mask is None
    assert state.scale == 1
    assert list(state.keys()) == ["obs", "reward"]
    with pytest.raises(AttributeError, match="'value' declared but not set"):
        state.value
    assert Partial.__required_keys__ == {"obs", "reward"}
    assert Partial.__optional_keys__ == {"value", "mask", "scale"}


def test_none_and_del_take_an_optional_field_out():
    state = step(Partial, mask=torch.ones(3), value=torch.ones(3))
    state.mask = None
    del state.value
    assert list(state.keys()) == ["obs", "reward"]


def test_a_default_factory_fills_each_instance():
    class Counted(TypedTensorDict):
        count: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(2))

    first, second = Counted(), Counted()
    first.count += 1
    assert second["count"].tolist() == [0, 0]
    assert Counted(count=5).count == 5


@pytest.mark.parametrize(
    "annotation",
    [
        "NotRequired[Tensor]",
        "typing.NotRequired[Undefined]",
        NotRequired["Undefined"],
        Annotated[NotRequired[Tensor], "note"],
    ],
    ids=["string", "unresolved string", "unresolved argument", "annotated"],
)
def test_not_required_in_every_spelling(annotation):
    cls = type("Spelt", (TypedTensorDict,), {"__annotations__": {"a": "Tensor", "b": annotation}})
    assert list(cls(a=1).keys()) == ["a"]
    with pytest.raises(TypeError, match=r"field\(s\): a$"):
        cls()


def test_class_variables_and_private_names_are_not_fields():
    class Quiet(TypedTensorDict):
        x: Tensor
        version: ClassVar[int] = 2
        other: "ClassVar[int]" = 3
        _cache: dict

    assert Quiet.__required_keys__ | Quiet.__optional_keys__ == {"x"}
    assert (Quiet(x=1).version, Quiet.other) == (2, 3)


def test_several_parents_and_a_new_default():
    class Valued(TypedTensorDict, frozen=True):
        value: Tensor

    class Both(Step, Valued):
        reward = torch.zeros(())

    both = Both(obs=1, value=2)
    assert both.reward == 0
    assert both.is_locked
    assert Both(obs=1, value=2, reward=3).reward == 3


def test_generic_and_abstract_bases():
    kind = TypeVar("kind")

    class Box(TypedTensorDict, abc.ABC, Generic[kind]):
        item: Tensor

        @abc.abstractmethod
        def weight(self): ...

    class Crate(Box[int]):
        def weight(self):
            return self.item * 2

    assert Crate(item=2).clone().weight() == 4
    with pytest.raises(TypeError, match="abstract"):
        Box(item=1)


@pytest.mark.parametrize("name", ["batch_size", "sum", "data"])
def test_a_field_may_hide_a_member_only_with_shadow(name):
    def define(base):
        return types.new_class(
            "Hiding", (base,), {}, lambda body: body.update(__annotations__={name: Tensor})
        )

    with pytest.raises(AttributeError, match="shadow=True"):
        define(TypedTensorDict)
    value = torch.ones(2)
    assert getattr(define(TypedTensorDict["shadow"])(**{name: value}), name) is value


def test_frozen_locks_new_instances():
    class Fixed(TypedTensorDict["frozen"]):
        x: Tensor

    assert Fixed(x=1).is_locked
    assert not Fixed(x=1).clone().is_locked
    with pytest.raises(ValueError, match="Unknown option"):
        TypedTensorDict["frosen"]


def test_casting_options_warn_and_do_nothing():
    with pytest.warns(DeprecationWarning, match="nocast has no effect"):

        class Old(TypedTensorDict, nocast=True):
            x: int

    assert isinstance(Old(x=1).x, Tensor)


def test_from_tensordict_shares_its_source():
    source = TensorDict(reward=torch.ones(3), extra=torch.ones(3), batch_size=[3])
    with pytest.raises(TypeError, match=r"from_tensordict\(\) missing required field\(s\): obs"):
        Step.from_tensordict(source)
    with pytest.raises(TypeError, match="not dict"):
        Step.from_tensordict({})
    state = Step.from_tensordict(source, check=False)
    state.obs = torch.zeros(3)
    assert source["obs"] is state.obs
    assert state["extra"] is source["extra"]


def test_from_tensordict_wraps_a_tensorclass():
    class Plain(TensorClass):
        obs: Tensor
        reward: Tensor

    inner = step(Plain)
    state = Step.from_tensordict(inner)
    state.reward = torch.zeros(3)
    assert inner.reward is state.reward
    assert type(state[0]) is Step


def test_a_lazy_source_takes_writes_and_shows_its_own_members():
    rows = list(step().to_tensordict().unbind(0))
    state = Step.from_tensordict(LazyStackedTensorDict(*rows))
    state.reward = torch.arange(3.0)
    assert rows[2]["reward"] == 2
    assert state.stack_dim == 0
    state.append(step()[0])
    assert state[3].obs.tolist() == [0, 1]
    assert state[3].flatten_keys()["reward"] == 1


def test_from_dict_warns_of_missing_fields_and_keeps_extra_keys():
    with pytest.warns(FutureWarning, match="obs"):
        state = Step.from_dict({"reward": torch.ones(3), "extra": torch.ones(3)}, batch_dims=1)
    assert (type(state), state.batch_size, "extra" in state) == (Step, (3,), True)
    with warnings.catch_warnings(action="error"):
        assert type(Step.from_dict({}, check=False)) is Step
    assert type(Partial.from_dict(step())) is Partial


def test_a_pickle_keeps_the_class():
    restored = pickle.loads(pickle.dumps(step(Partial)))
    assert type(restored) is Partial
    assert (restored == step()).all()
