# ruff: noqa: F722, F821, UP037 - jaxtyping writes shapes as strings.
from __future__ import annotations

import pickle
from typing import Any, Literal, NotRequired

import pytest
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tensordict_core import TensorDict, lazy_stack
from tensordict_typed import TensorClass, TypedTensorDict, ValidationError


def problems(data):
    with pytest.raises(ValidationError) as caught:
        data.validate()
    return caught.value.problems


@pytest.fixture(params=[TypedTensorDict, TensorClass])
def mesh(request):
    class Mesh(request.param):
        points: Float[Tensor, "n 3"]
        ids: Int[Tensor, "n"]
        mask: Bool[Tensor, "n"] | None = None
        note: str = "any"

    return Mesh


def test_valid_data_is_returned(mesh):
    data = mesh(points=torch.zeros(4, 3), ids=torch.arange(4), batch_size=[4])
    assert data.validate() is data
    assert data[:2].validate().batch_size == (2,)


def test_every_offending_field_is_reported(mesh):
    data = mesh(points=torch.zeros(4, 2), ids=torch.zeros(4), mask="text")
    assert list(problems(data)) == ["points", "ids", "mask"]
    with pytest.raises(TypeError, match=r"(?s)3 invalid.*float32 of shape \[4, 2\]") as caught:
        data.validate()
    assert pickle.loads(pickle.dumps(caught.value)).problems == caught.value.problems


def test_named_dimensions_agree_across_fields(mesh):
    found = problems(mesh(points=torch.zeros(4, 3), ids=torch.arange(5)))
    assert list(found) == ["ids"]
    assert "disagrees with 'points'" in found["ids"]


def test_a_required_field_must_be_set(mesh):
    data = mesh(points=torch.zeros(4, 3), ids=torch.arange(4))
    assert problems(data.exclude("ids")) == {"ids": "it is not set"}


def test_nested_classes_have_their_own_dimensions(mesh):
    class Scene(TypedTensorDict):
        lights: Float[Tensor, "n"]
        parts: TensorDict
        sky: NotRequired[Float[Tensor, "3"]]

    part = mesh(points=torch.zeros(4, 3), ids=torch.arange(4))
    scene = Scene(lights=torch.ones(2), parts={"floor": part}).validate()
    part.ids = torch.ones(4)
    assert list(problems(scene)) == [("parts", "floor", "ids")]


def test_a_computed_size_may_come_before_its_name():
    class Bins(TensorClass):
        edges: Float[Tensor, "n+1"]
        counts: Int[Tensor, "n"]

    Bins(torch.zeros(4), torch.arange(3)).validate()
    assert list(problems(Bins(torch.zeros(3), torch.arange(3)))) == ["edges"]
    assert list(problems(Bins(torch.zeros(4), torch.zeros(3)))) == ["edges", "counts"]


def test_a_union_with_a_plain_type():
    class Weight(TensorClass["nocast"]):
        value: Float[Tensor, ""] | float

    Weight(0.5).validate()
    assert "type str" in problems(Weight("half"))["value"]


def test_a_ragged_stack_is_reported(mesh):
    rows = [TensorDict(points=torch.zeros(n), ids=0) for n in (3, 2)]
    assert "one tensor" in problems(mesh.from_tensordict(lazy_stack(rows)))["points"]


def test_local_names_are_resolved_and_unknown_ones_warn():
    row = Float[Tensor, "3"]

    class Local(TensorClass):
        x: row
        y: Undefined = None

    with pytest.warns(UserWarning, match="skips the field 'y'"):
        assert list(problems(Local(torch.zeros(2)))) == ["x"]


class Arm(TypedTensorDict):
    joints: Float[Tensor, "7"]


class Hand(TensorClass):
    force: Tensor


@pytest.mark.parametrize("base", [TypedTensorDict, TensorClass])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("hint", "right", "wrong"),
    [
        (Tensor, torch.ones(2), "text"),
        (Tensor | None, torch.ones(2), {"a": torch.ones(2)}),
        (str, ["a", "b"], ["a", None]),
        (str, "a", torch.ones(2)),
        (float, torch.ones(2), "1.5"),
        (int | str, "a", b"a"),
        (Literal["a", "b"], ["a", "b"], "c"),
        (TensorDict, {"a": torch.ones(2)}, torch.ones(2)),
        (Hand | Tensor, {"force": torch.ones(2)}, {"force": "hard"}),
    ],
    ids=str,
)
def test_the_kind_of_a_value(base, lazy, hint, right, wrong):
    def holding(value):
        source = TensorDict({"item": value}, [2])
        return cls.from_tensordict(source.to_lazystack() if lazy else source)

    cls = type("Holder", (base,), {"__annotations__": {"item": hint}})
    holding(right).validate()
    (problem,) = problems(holding(wrong)).values()
    assert problem.startswith("expected")


def test_an_unset_field_of_a_tensorclass_has_to_allow_none():
    class Request(TensorClass):
        features: Tensor
        anything: Any
        mask: Tensor | None
        weight: Tensor = None
        subset: str = "train"

    assert list(problems(Request.from_bytes(TensorDict().to_bytes()))) == ["features", "subset"]
    rows = lazy_stack([TensorDict(features=1, subset="a"), TensorDict(subset="a")])
    assert problems(Request.from_tensordict(rows)) == {"features": "it is not set in every member"}


@pytest.mark.parametrize("base", [TypedTensorDict, TensorClass])
def test_a_plain_level_is_checked_against_its_declared_class(base):
    class Robot(base):
        arm: Arm
        hand: Hand

    source = TensorDict(arm={"joints": torch.arange(3)}, hand={"grip": 1})
    keys = [("arm", "joints"), ("hand", "force"), ("hand", "grip")]
    assert list(problems(Robot.from_tensordict(source))) == keys
    assert list(problems(Robot.from_bytes(source.to_bytes()))) == keys[1:] + keys[:1]
    assert "got a Hand" in problems(Robot(arm=Hand(1), hand=Hand(1)))["arm"]


def test_a_file_is_checked(tmp_path):
    class Labelled(TensorClass):
        x: Tensor
        label: str

    TensorDict(x=torch.ones(2), label=["a", "b"], batch_size=[2]).to_h5(tmp_path / "a.h5").close()
    Labelled.from_h5(tmp_path / "a.h5").validate()
    TensorDict(x=["a", "b"], label=torch.ones(2), batch_size=[2]).to_h5(tmp_path / "b.h5").close()
    assert list(problems(Labelled.from_h5(tmp_path / "b.h5"))) == ["x", "label"]


def test_a_list_may_have_become_a_tensor_or_a_column():
    class Listed(TensorClass):
        items_: list

    for value in ([1, 2], ["a", "b"]):
        Listed(value, batch_size=[2]).validate().to_lazystack().validate()
    assert list(problems(Listed("ab", batch_size=[2]))) == ["items_"]
