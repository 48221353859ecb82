"""A module reads its inputs by key and writes its results by key."""

import copy
import dataclasses
import io
import pickle
from collections import namedtuple

import pytest
import torch
from torch import nn

from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass
from tensordict.nn import (
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictModuleWrapper,
    WrapModule,
    as_tensordict_module,
    dispatch,
)
from tensordict.nn.utils import _set_dispatch_td_nn_modules

ONES = torch.ones(2)


def data():
    return TensorDict(a=ONES, b=2 * ONES, n={"c": 3 * ONES}, batch_size=[2])


def spread(x):
    return x + 1, x + 2


def values(td):
    return {key: value.tolist() for key, value in td.items(True, True)}


@pytest.mark.parametrize(
    ("in_keys", "options"),
    [
        ([("n", "c"), ("a",)], {}),
        ({"y": "a", "x": ("n", "c")}, {}),
        ({"a": "y", ("n", "c"): "x"}, {"out_to_in_map": False}),
    ],
)
def test_inputs_go_by_position_or_by_name(in_keys, options):
    td = data()
    assert TensorDictModule(lambda x, y: x - y, in_keys, ("m", "d"), **options)(td) is td
    assert td["m", "d"].tolist() == [2, 2]


@pytest.mark.parametrize(
    "func",
    [spread, lambda x: {"y": x + 2, "z": x, "x": x + 1}, lambda x: TensorDict(y=x + 2, x=x + 1)],
)
def test_results_come_in_order_or_by_key(func):
    result = TensorDictModule(func, "a", ["x", "y"], inplace=False)(data())
    assert values(result) == {"x": [2, 2], "y": [3, 3]}


def test_a_dict_without_the_keys_is_one_nested_result():
    assert TensorDictModule(lambda x: {"y": x}, "a", "x")(data())["x", "y"] is ONES


def test_the_underscore_key_is_dropped():
    module = TensorDictModule(spread, "a", ["_", "y"])
    assert "_" not in module(data())
    assert module(ONES).tolist() == [3, 3]


@pytest.mark.parametrize(("inplace", "batch_size"), [(False, ()), ("empty", (2,))])
def test_results_can_go_to_a_new_tensordict(inplace, batch_size):
    td = data()
    result = TensorDictModule(torch.neg, "a", "x", inplace=inplace)(td)
    assert (list(result.keys()), result.batch_size) == (["x"], batch_size)
    assert "x" not in td


def test_tensordict_out_wins_over_inplace():
    td, out = data(), TensorDict()
    assert TensorDictModule(torch.neg, "a", "x")(td, tensordict_out=out) is out
    assert ("x" in out, "x" in td) == (True, False)


def test_a_method_is_called_with_constant_and_given_keywords():
    class Affine(nn.Module):
        def apply_to(self, x, *, gain, shift):
            return gain * x + shift

    module = TensorDictModule(Affine(), "a", "x", method="apply_to", method_kwargs={"gain": 5})
    assert module(data(), shift=1)["x"].tolist() == module(a=ONES, shift=1).tolist() == [6, 6]


def test_objects_arrive_as_python_values():
    td = TensorDict(unit="m", name=NonTensorStack("ab", "c"), batch_size=[2])
    module = TensorDictModule(lambda unit, names: [n + unit for n in names], ["unit", "name"], "x")
    assert list(module(td)["x"]) == ["abm", "cm"]


def test_ragged_inputs_are_read_with_get_kwargs():
    rows = lazy_stack([TensorDict(a=torch.ones(1)), TensorDict(a=torch.ones(3))])
    module = TensorDictModule(lambda a: a.sum(-1), "a", "n", get_kwargs={"as_padded_tensor": True})
    assert module(rows)["n"].tolist() == [1, 3]


def test_a_tensorclass_keeps_its_class():
    @tensorclass
    class Pair:
        a: torch.Tensor
        x: torch.Tensor = None

    assert TensorDictModule(torch.neg, "a", "x")(Pair(ONES, batch_size=[2])).x.tolist() == [-1, -1]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("inner", [nn.Linear(2, 2), nn.Identity()])
def test_a_missing_input_is_named_with_its_module(inner, strict):
    with pytest.raises(KeyError, match=rf"\('n', 'gone'\).*{type(inner).__name__}.*out_keys=.*x"):
        TensorDictModule(inner, ("n", "gone"), "x", strict=strict)(data())


def test_an_optional_input_is_none():
    module = TensorDictModule(lambda x, mask: x if mask is None else -x, ["a", "mask"], "x")
    assert module(data())["x"] is ONES
    assert module(ONES) is ONES


def test_another_failure_keeps_its_class_and_gains_a_note():
    with pytest.raises(ZeroDivisionError) as caught:
        TensorDictModule(lambda x, mask: 1 / 0, ["a", "mask"], "x")(data())
    assert "in_keys=['a', 'mask']" in caught.value.__notes__[-1]


@pytest.mark.parametrize(("func", "out_keys"), [(spread, ["x"]), (torch.neg, ["x", "y"])])
def test_a_wrong_number_of_results_writes_nothing(func, out_keys):
    td = data()
    with pytest.raises(RuntimeError, match="value.s. for the out_keys"):
        TensorDictModule(func, "a", out_keys)(td)
    assert "x" not in td


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"in_keys": 3}, "in_keys"),
        ({"in_keys": ["a", 3]}, "in_keys"),
        ({"out_keys": None}, "out_keys"),
        ({"module": 3}, "not callable"),
        ({"method": "nothing"}, "'nothing'"),
        ({"inplace": "yes"}, "inplace"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        TensorDictModule(**{"module": torch.neg, "in_keys": "a", "out_keys": "x", **arguments})


def test_doubtful_arguments_warn():
    with pytest.warns(UserWarning, match="discards"):
        TensorDictModule(torch.neg, "_", "x")
    with pytest.warns(UserWarning, match="out_to_in_map"):
        TensorDictModule(torch.neg, "a", "x", out_to_in_map=True)


def test_keys_can_be_changed_after_construction():
    module = TensorDictModule(torch.neg, "a", "x")
    module.in_keys[0] = "b"
    module.out_keys = [("y",)]
    assert module(data())["y"].tolist() == [-2, -2]


def test_options_can_be_changed_after_construction():
    module, td = TensorDictModule(torch.neg, "a", "x"), data()
    module.inplace = False
    assert module(td) is not td
    module.inplace = True
    assert module(td) is td
    module.strict, module.in_keys = True, ["gone"]
    with pytest.raises(KeyError, match="gone") as caught:
        module(td)
    assert caught.value.__cause__ is None


def test_attributes_of_the_wrapped_module_show_through():
    module = TensorDictModule(nn.Linear(2, 3), "a", "x")
    assert module.out_features == 3
    assert module.to("meta").device.type == "meta"
    assert list(module.state_dict()) == ["module.weight", "module.bias"]
    assert "module=Linear(" in repr(module)
    with pytest.raises(AttributeError, match="nothing"):
        module.nothing


class Both(TensorDictModuleBase):
    in_keys = ["a"]
    out_keys = ["x", ("m", "y")]

    @dispatch
    def forward(self, tensordict):
        return tensordict.update({"x": tensordict["a"] + 1, ("m", "y"): tensordict["a"] + 2})


@pytest.mark.parametrize(
    "make",
    [
        Both,
        lambda: TensorDictModule(spread, "a", ["x", ("m", "y")]),
        lambda: TensorDictModuleWrapper(Both()),
    ],
)
def test_a_selection_hides_outputs_until_it_is_reset(make):
    module = make().select_out_keys("x")
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert (twin.out_keys, twin.out_keys_source) == (["x"], ["x", ("m", "y")])
        assert list(twin(data()).keys()) == ["a", "b", "n", "x"]
        assert twin(a=ONES).tolist() == [2, 2]
        with pytest.raises(ValueError, match="'y'"):
            twin.select_out_keys(("m", "y"))
    assert module.reset_out_keys()(data())["m", "y"].tolist() == [3, 3]


def test_a_selection_keeps_the_level_that_holds_an_input_or_a_selected_key():
    reads_it = TensorDictModule(lambda x: ({"x": x}, x + 1), [("n", "x")], ["n", "y"])
    assert reads_it.select_out_keys("y")(TensorDict(n={"x": 1}))["n", "x"] == 1
    fills_it = TensorDictModule(lambda x: ({"x": x}, x + 1), "x", ["n", ("n", "y")])
    assert fills_it.select_out_keys(("n", "y"))(TensorDict(x=1))["n", "y"] == 2


def test_a_wrapper_follows_its_module():
    inner = TensorDictModule(nn.Linear(2, 3), "a", "x")
    wrapper = TensorDictModuleWrapper(inner)
    inner.out_keys = ["y"]
    assert (wrapper.in_keys, wrapper.out_keys, wrapper.in_features) == (["a"], ["y"], 2)
    assert torch.equal(wrapper(TensorDict(a=ONES))["y"], inner(ONES))
    wrapper.in_keys = ["a", "extra"]
    assert (wrapper.in_keys, inner.in_keys) == (["a", "extra"], ["a"])


def test_a_wrapped_function_can_write_back():
    td = data()
    assert list(WrapModule(lambda t: t.select("a") * 4)(td).keys()) == ["a"]
    assert WrapModule(lambda t: t.select("a") * 4, inplace=True)(td) is td
    assert (td["a"].tolist(), td["b"].tolist()) == ([4, 4], [2, 2])


def test_a_decorated_method_sees_its_own_instance():
    class Scaler:
        def __init__(self, gain):
            self.gain = gain

        @as_tensordict_module(in_keys="a", out_keys="x")
        def scale(self, a):
            return self.gain * a

    assert Scaler(2).scale(data())["x"].tolist() == [2, 2]
    assert Scaler(3).scale(a=ONES).tolist() == [3, 3]


def test_dispatch_mixes_positions_names_and_other_arguments():
    @dispatch(separator="__", source=["a", ("n", "c")], dest=["x", "size"])
    def combine(tensordict, gain=1):
        x = gain * tensordict["a"] - tensordict["n", "c"]
        return TensorDict(x=x, size=tensordict.ndim)

    for x, size in (combine(ONES, ONES, 5), combine(ONES, n__c=ONES, gain=5)):
        assert (x.tolist(), size) == ([4, 4], 1)
    assert combine(tensordict=data())["x"].tolist() == [-2, -2]
    with pytest.raises(RuntimeError, match="Duplicated argument.*'a'"):
        combine(ONES, a=ONES)


def test_dispatch_refuses_a_function_that_it_cannot_serve():
    with pytest.raises(RuntimeError, match="named 'tensordict'"):
        dispatch(lambda self, td: td)
    with pytest.raises(RuntimeError, match="lists of keys"):
        dispatch(lambda tensordict: tensordict)
    with pytest.raises(ValueError, match="too many"):
        TensorDictModule(torch.neg, "a", "x")(ONES, ONES)


def test_dispatch_can_be_turned_off():
    identity = dispatch(source=["a"], dest=["a"])(lambda tensordict: tensordict)
    plain = {"k": 1}
    with _set_dispatch_td_nn_modules(False):
        assert identity(plain) is plain
    assert isinstance(identity(plain), TensorDict)


def test_reset_reaches_the_module_or_the_given_weights():
    module = TensorDictModule(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), "a", "x")
    own = TensorDict.from_module(module).data.zero_()
    other = own.clone()
    result = module.reset_parameters_recursive(other)
    key = ("module", "0", "weight")
    assert other[key].any() and result[key].requires_grad and torch.equal(result[key], other[key])
    assert not own[key].any()
    assert module.reset_parameters_recursive() is None
    assert own[key].any()
    with pytest.raises(RuntimeError, match="batch size"):
        module.reset_parameters_recursive(other.expand(2))
    with pytest.warns(UserWarning, match="changed nothing"):
        Both().reset_parameters_recursive()


def test_a_saved_module_computes_the_same():
    module, file = TensorDictModule(nn.Linear(2, 3), "a", "x"), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(ONES), module(ONES))


State = namedtuple("State", "h c")
Memory = dataclasses.make_dataclass("Memory", ["h", "c"])


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("pack", "second"),
    [
        (lambda h, c: (h, c), "1"),
        (lambda h, c: State(h, c), "c"),
        (lambda h, c: Memory(h, c), "c"),
        (lambda h, c: {"inner": (h, c)}, ("inner", "1")),
    ],
)
def test_an_output_with_several_tensors_keeps_its_rows(pack, second, compiled, rows):
    module = TensorDictModule(lambda x: (x, pack(x + 10, x + 20), "tag"), "x", ["y", "state", "t"])
    if compiled:
        torch.compiler.reset()
        module = torch.compile(module, fullgraph=True, backend="eager")
    result = module(TensorDict(x=torch.arange(rows), batch_size=[rows]))
    assert result[1]["state", second].tolist() == 21
    assert result[1]["t"] == "tag"


def test_an_output_tuple_without_tensors_is_one_entry():
    module = TensorDictModule(lambda x: (x, ("a", "b")), "x", ["y", "tags"])
    assert module(TensorDict(x=1))["tags"] == ("a", "b")
