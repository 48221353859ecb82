"""What the author of a tensorclass may write: options, special methods and decorators."""

import dataclasses
import functools
import types
from dataclasses import InitVar, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pytest
import torch
from torch import Tensor

from tensordict_core import TensorCollection, TensorDict, lazy_stack
from tensordict_typed import TensorClass, from_dataclass, tensorclass


class Point(TensorClass):
    x: Tensor


def test_field_options():
    class Options(TensorClass["nocast"]):
        seen: dict = field(default_factory=dict, metadata={"unit": "m"})
        secret: str = field(default="s", repr=False)
        derived: int = field(default=4, init=False)
        named: int = field(default=5, kw_only=True)

    assert Options().seen is not Options().seen
    assert "secret" not in repr(Options())
    assert (Options().derived, Options(named=6).named) == (4, 6)
    assert dataclasses.fields(Options)[0].metadata["unit"] == "m"
    with pytest.raises(TypeError, match="unexpected keyword argument 'derived'"):
        Options(derived=1)
    with pytest.raises(TypeError, match="takes 2"):
        Options({}, "s", 1)


def test_kw_only_covers_one_class():
    class Base(TensorClass, kw_only=True):
        a: Tensor = None

    class Child(Base):
        b: Tensor

    assert Child(1, a=2).to_dict() == {"a": 2, "b": 1}


def test_init_vars_go_to_post_init():
    class Scaled(TensorClass):
        x: Tensor
        factor: InitVar[int]

        def __post_init__(self, factor):
            self.x = self.x * factor

    class Once(Scaled):
        factor: InitVar[int] = 1

    assert Scaled(2, 3).clone().to_dict() == {"x": 6}
    assert Once(2, factor=3).clone().x == 6


def test_properties_and_their_errors():
    class Circle(TensorClass["nocast"]):
        radius: Tensor

        @property
        def width(self):
            return 2 * self.radius

        @width.setter
        def width(self, value):
            self.radius = value / 2

        @property
        def broken(self):
            return self.radius.no_such_thing

    circle = Circle(torch.ones(2), batch_size=[2])
    circle.width = torch.tensor([4.0, 6.0])
    assert circle[1].radius == 3
    with pytest.raises(AttributeError, match="no_such_thing"):
        circle.broken


def test_a_property_can_stand_in_front_of_a_field():
    class Clipped(Point):
        @property
        def x(self):
            return self.get("x")

        @x.setter
        def x(self, value):
            self.set("x", value.clamp_max(1))

    class Child(Clipped):
        y: Tensor = None

    child = Child(torch.zeros(()))
    child.x = torch.tensor(5.0)
    assert child.x == 1


def test_an_own_constructor():
    class Zeros(Point):
        y: Tensor
        tag: str = "t"

        def __init__(self, n, **keywords):
            super().__init__(x=torch.zeros(n), **keywords)
            self.y = torch.ones(n)

    class Same(Zeros):
        pass

    made = Same(3, batch_size=[3], lock=True)
    assert (made[0].y, made.tag, made.is_locked) == (1, "t", True)


def test_an_own_constructor_that_passes_the_keywords_up():
    class Sized(TensorClass):
        x: Tensor

        def __init__(self, n):
            super().__init__(
                x=torch.zeros(n), batch_size=[n], names=["n"], device="meta", lock=True
            )

    class Doubled(Sized):
        def __init__(self, n):
            super().__init__(2 * n)

    made = Doubled(2)
    assert (made.shape, made.names, made.x.is_meta, made.is_locked) == ((4,), ["n"], True, True)


def test_frozen():
    class Fixed(TensorClass["frozen"]):
        x: Tensor
        twice: Tensor = None

        def __post_init__(self):
            if self.twice is None:
                object.__setattr__(self, "twice", self.x * 2)

    fixed = Fixed(torch.ones(()))
    assert fixed.is_locked
    assert fixed["twice"] == 2
    assert {fixed: 1}[fixed] == 1
    for change in (lambda c: setattr(c, "x", fixed.x), lambda c: delattr(c, "x")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            change(fixed.clone())
    assert Fixed(1, lock=False).set("x", 3).x == 3
    with pytest.raises(TypeError, match="both be frozen"):
        types.new_class("Child", (Point,), {"frozen": True})


class Cast(TensorClass, autocast=True):
    count: int = None
    text: str | None = None
    path: Path = None
    tensor: "Tensor" = None
    array: np.ndarray = None
    point: Point = None
    tree: TensorDict = None
    either: int | str = None
    pair: tuple[int, ...] = None


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("count", torch.ones(()), int),
        ("text", 3, str),
        ("path", "a/b", Path),
        ("tensor", (1, 2), Tensor),
        ("array", [1, 2], np.ndarray),
        ("point", {"x": 1}, Point),
        ("point", TensorDict(x=1), Point),
        ("tree", Point(1), TensorDict),
        ("either", "a", str),
        ("pair", (1,), tuple),
    ],
)
def test_autocast(name, value, kind):
    assigned = Cast()
    setattr(assigned, name, value)
    assert isinstance(getattr(assigned, name), kind)
    assert isinstance(getattr(Cast(**{name: value}), name), kind)


@pytest.mark.parametrize("name", ["count", "tensor", "point"])
def test_a_failed_autocast_names_the_field(name):
    with pytest.raises(TypeError, match=f"Failed to cast the value of '{name}'"):
        Cast(**{name: "text"})


def test_tensor_only():
    class Tensors(TensorClass["tensor_only"]):
        x: Tensor | None
        point: Point = None

    assert Tensors((1, 2)).x.tolist() == [1, 2]
    with pytest.raises(TypeError, match="'name'"):

        class Named(Tensors):
            name: str = ""


def test_options_are_checked():
    with pytest.raises(TypeError, match="exclusive"):
        TensorClass["nocast", "autocast"]
    with pytest.raises(TypeError, match="Unknown option"):
        TensorClass["nocats"]
    assert TensorClass["nocast", "shadow"] is TensorClass["shadow", "nocast"]


def test_cast_filter_is_inherited():
    @tensorclass(cast_filter=lambda key, value: value.is_floating_point())
    class Mesh:
        points: Tensor
        cells: Tensor

    class Child(Mesh):
        pass

    half = Child(torch.ones(2), torch.arange(2)).half()
    assert (half.points.dtype, half.cells.dtype) == (torch.float16, torch.int64)


def test_reserved_and_free_names():
    class Free(TensorClass):
        data: Tensor
        _parent: str

    assert Free(1, "p").clone()._parent == "p"
    with pytest.raises(AttributeError, match="reserved"):

        class Clashing(TensorClass["shadow"]):
            _tensordict: Tensor


@pytest.mark.parametrize(
    "operation",
    [
        lambda data: data[:],
        lambda data: data[[0, 1]],
        lambda data: data + 0,
        lambda data: torch.stack([data])[0],
        lambda data: torch.cat([data]),
        lambda data: lazy_stack([data])[0],
        lambda data: TensorDict(a=data, batch_size=[2]).clone()["a"],
        lambda data: TensorDict(a=data, batch_size=[2]).to("cpu")["a"],
        lambda data: TensorDict(a=data, batch_size=[2]).apply(torch.clone)["a"],
        lambda data: TensorDict(a=data, batch_size=[2]).view(1, 2)["a"][0],
        lambda data: TensorDict(a=data).update(TensorDict(a=data)).lock_()["a"],
        lambda data: TensorDict(a=data).filter_empty_().filter_non_tensor_data()["a"],
    ],
)
def test_operations_work_with_every_public_name_hidden(operation):
    names = [name for name in dir(TensorCollection) if not name.startswith("_")]
    body = {"__annotations__": dict.fromkeys(names, Tensor)}
    cls = type("Hiding", (TensorClass["shadow"],), body)
    data = cls._from_tensordict(TensorDict(dict.fromkeys(names, torch.arange(2.0)), [2]))
    result = operation(data)
    assert all(getattr(result, name).tolist() == [0, 1] for name in names)


def logged(method):
    def wrapper(*args):
        return method(*args)

    return wrapper


@pytest.mark.parametrize("decorate", [lambda f: f, logged, functools.partialmethod])
def test_super_works_in_a_decorated_class(decorate):
    seen = []

    @tensorclass
    class Watched:
        x: Tensor = None

        @decorate
        def __setattr__(self, name, value):
            seen.append(name)
            super().__setattr__(name, value)

    watched = Watched(1)
    watched.x = torch.ones(2)
    assert watched["x"].shape == (2,)
    assert seen == ["x", "x"]


def test_decorated_classes_inherit():
    kind = TypeVar("kind")

    @tensorclass(nocast=True)
    class Base(Generic[kind]):
        """Doc."""

        a: Any

        def total(self):
            return self.a

    @tensorclass()
    class Child(Base[int]):
        b: Any = field(default_factory=lambda: 2)

        def total(self):
            return super().total() + self.b

    assert Child(1).clone().total() == 3
    assert type(Child(1).a) is int
    assert (Base.__doc__, Child.__name__) == ("Doc.", "Child")
    with pytest.raises(TypeError, match="decorates a class"):
        tensorclass(3)


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}], ids=str)
def test_the_decorator_over_a_dataclass(options):
    @tensorclass
    @dataclasses.dataclass(**options)
    class Ported:
        x: Tensor
        tag: str = field(default_factory=lambda: "t")

    ported = Ported(torch.ones(2), batch_size=[2])
    assert (ported == ported).x.tolist() == [True, True]
    assert (ported[0].tag, ported.is_locked) == ("t", "frozen" in options)


def test_under_beartype():
    beartype = pytest.importorskip("beartype")

    @beartype.beartype
    @tensorclass
    class Checked:
        x: Tensor

        def scaled(self, factor: float) -> Tensor:
            return self.x * factor

    checked = Checked(torch.ones(2), batch_size=[2])
    checked.x = [2.0, 3.0]
    assert checked[1].scaled(2.0) == 6
    with pytest.raises(beartype.roar.BeartypeCallHintViolation):
        checked.scaled("twice")


@dataclasses.dataclass
class Ray:
    x: Tensor

    def __post_init__(self):
        self.x = self.x + 1

    def doubled(self):
        return 2 * self.x


def test_from_dataclass_of_a_class():
    cls = from_dataclass(Ray)
    assert cls is from_dataclass(Ray) is from_dataclass(cls)
    assert cls is not from_dataclass(Ray, nocast=True)
    rays = cls(torch.zeros(2), batch_size=[2])
    assert rays.doubled().tolist() == [2, 2]
    assert repr(rays).startswith("Ray_tc(batch_size=[2]")


def test_from_dataclass_of_an_instance():
    ray = Ray(torch.zeros(2, 3))
    assert from_dataclass(ray).x is ray.x
    assert from_dataclass(ray, batch_dims=1).batch_size == (2,)
    assert from_dataclass(ray, batch_size=[2], device="meta", frozen=True).is_locked
    assert type(from_dataclass(ray, dest_cls=Point)) is Point
    assert TensorDict.from_dataclass(ray, as_tensorclass=True).doubled().sum() == 12


def test_from_dataclass_batches_an_inner_dataclass():
    leaf = dataclasses.make_dataclass("Leaf", ["x"], frozen=True)
    pair = dataclasses.make_dataclass("Pair", ["leaf", "config"])
    config = leaf("text")
    made = from_dataclass(pair(leaf(torch.arange(3)), config), auto_batch_size=True)
    assert made[2].leaf.x == 2
    assert made.config is config


@pytest.mark.parametrize(
    ("obj", "keywords"),
    [
        (3, {}),
        (Ray, {"batch_size": [1]}),
        (Ray(1), {"batch_size": [], "auto_batch_size": True}),
        (Ray(1), {"dest_cls": Point, "nocast": True}),
        (Ray(1), {"dest_cls": dict}),
    ],
)
def test_from_dataclass_refuses(obj, keywords):
    with pytest.raises(TypeError, match=r"dataclass|dest_cls|exclusive"):
        from_dataclass(obj, **keywords)
