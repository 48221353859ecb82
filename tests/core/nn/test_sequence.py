"""A sequence runs its modules in turn, and knows the keys of the whole."""

import pytest
import torch

from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential


def step(in_keys, out_key):
    return TensorDictModule(lambda *values: sum(values) + 1, in_keys, [out_key])


def chain(**options):
    return TensorDictSequential(
        step(["a"], "x"), step(["x", "b"], ("n", "y")), step(["b"], "z"), **options
    )


def data():
    return TensorDict(a=[1, 1], b=[10, 10], n={"c": [0, 0]}, batch_size=[2])


def leaves(td):
    return set(td.keys(True, True))


def test_inputs_are_what_no_earlier_module_wrote():
    sequence = TensorDictSequential(step(["a"], "x"), step(["x", "a"], "a"), step(["b"], "x"))
    assert (sequence.in_keys, sequence.out_keys) == (["a", "b"], ["a", "x"])


def test_it_runs_on_a_tensordict_or_on_tensors():
    td = data()
    assert chain()(td) is td
    assert td["n", "y"].tolist() == [13, 13]
    assert [int(value) for value in chain()(1, b=10)] == [2, 13, 11]
    with pytest.raises(RuntimeError, match="typo"):
        chain()(td, typo=1)


def test_a_missing_input_names_the_module_that_wanted_it():
    with pytest.raises(KeyError, match=r"missing: \['b'\].*in_keys=\['x', 'b'\]"):
        chain()(data().exclude("b"))


@pytest.mark.parametrize(
    "form", [lambda m: [m], lambda m: m, lambda m: [dict(zip("pq", m, strict=True))]]
)
def test_modules_come_as_arguments_a_list_or_a_dict(form):
    sequence = TensorDictSequential(*form([step(["a"], "x"), lambda td: td.reshape(1, 2)]))
    assert sequence(data())["x"].tolist() == [[2, 2]]
    assert (len(sequence), sequence[0].out_keys, sequence[:1].out_keys) == (2, ["x"], ["x"])


def test_a_plain_callable_with_keys_keeps_them():
    def double(td):
        return td.set("x", 2 * td["a"])

    double.in_keys, double.out_keys = ["a"], ["x"]
    assert TensorDictSequential(double)(a=4) == 8
    with pytest.raises(ValueError, match="not callable"):
        TensorDictSequential(3)


@pytest.mark.parametrize(("inplace", "batch_size"), [(False, ()), ("empty", (2,))])
def test_outputs_can_go_elsewhere(inplace, batch_size):
    td, out = data(), TensorDict()
    result = chain(inplace=inplace)(td)
    assert chain()(td, out) is out
    assert leaves(result) == leaves(out) == {"x", ("n", "y"), "z"}
    assert (result.batch_size, leaves(td)) == (batch_size, leaves(data()))


def test_inplace_brings_back_what_a_module_wrote_elsewhere():
    td, module = data(), TensorDictModule(torch.neg, "a", "x", inplace=False)
    assert TensorDictSequential(module)(td) is not td
    assert TensorDictSequential(module, inplace=True)(td) is td
    assert td["x"].tolist() == [-1, -1]


def test_a_selection_keeps_the_input_and_the_selected():
    td, sequence = data(), chain(selected_out_keys=[("n", "y")])
    assert sequence(td) is td
    assert leaves(td) == leaves(data()) | {("n", "y")}
    assert sequence(1, 10) == 13
    assert "x" in sequence.reset_out_keys()(td)
    with pytest.raises(ValueError, match="'typo'"):
        chain(selected_out_keys=["typo"])


def test_a_selection_survives_a_change_of_batch_size():
    sequence = TensorDictSequential(chain(), lambda td: td.expand(3, 2), selected_out_keys=["z"])
    result = sequence(data())
    assert (result.batch_size, leaves(result)) == ((3, 2), leaves(data()) | {"z"})


def test_partial_tolerance_runs_what_it_can_on_each_member():
    tolerant = chain(partial_tolerant=True)
    assert leaves(tolerant(TensorDict(b=1))) == {"b", "z"}
    members = [TensorDict(a=1), TensorDict(b=1), TensorDict(a=1, b=1)]
    tolerant(lazy_stack(members))
    assert [len(leaves(member)) for member in members] == [2, 2, 5]
    assert members[2]["n", "y"] == 4


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({}, [0, 1, 2]),
        ({"in_keys": ["b"]}, [2]),
        ({"in_keys": ["x", "b"]}, [1, 2]),
        ({"out_keys": [("n", "y")]}, [0, 1]),
        ({"in_keys": ["x", "b"], "out_keys": [("n", "y")]}, [1]),
    ],
)
def test_a_subsequence_shares_the_modules_that_it_needs(arguments, kept):
    whole = chain(inplace="empty")
    part = whole.select_subsequence(**arguments)
    assert (list(part), part.inplace) == ([whole[i] for i in kept], "empty")
    nested = TensorDictSequential({"all": whole}).select_subsequence(**arguments)
    assert list(nested["all"]) == list(part)


def test_an_empty_subsequence_is_refused():
    with pytest.raises(ValueError, match="No modules left"):
        chain().select_subsequence(["b"], ["x"])


def test_a_subclass_with_its_own_constructor_can_be_sliced():
    class Fixed(TensorDictSequential):
        def __init__(self, key):
            super().__init__(step([key], "x"), step(["x"], "y"))

    assert Fixed("a")[1:].in_keys == ["x"]


def test_edits_keep_the_keys_and_the_selection_true():
    sequence = chain(selected_out_keys=["x", "z"])
    sequence[-1] = step(["c"], "w")
    assert (sequence.in_keys, sequence.out_keys) == (["a", "b", "c"], ["x"])
    del sequence[1:]
    assert sequence.in_keys == ["a"]

    named = TensorDictSequential({"first": step(["a"], "x")})
    named["second"] = step(["x"], "y")
    assert named(a=0)[1] == 2
    del named["first"]
    assert (named.in_keys, len(named)) == (["x"], 1)
    with pytest.raises(KeyError, match="'first'"):
        named["first"]
    with pytest.raises(IndexError, match="index 1"):
        named[1]


def test_adding_and_popping_keep_the_keys_true():
    sequence = TensorDictSequential(step(["x"], "y"))
    sequence.append(step(["y"], "z")).insert(0, step(["a"], "x")).extend([step(["b"], "w")])
    assert (sequence.in_keys, sequence.out_keys) == (["a", "b"], ["x", "y", "z", "w"])
    assert sequence.pop().out_keys == ["w"]
    assert (sequence.in_keys, sequence(a=0)) == (["a"], (1, 2, 3))
    with pytest.raises(TypeError, match="have names"):
        TensorDictSequential({"first": step(["a"], "x")}).append(step(["x"], "y"))


@pytest.mark.parametrize("given", [None, ["a"]])
@pytest.mark.parametrize(
    "modules",
    [
        (TensorDictModule(lambda a: TensorDict(c=a + 1), "a", "n"), step([("n", "c")], "z")),
        (step(["a"], ("n", "c")), TensorDictModule(lambda n: n["c"] + 1, "n", "z")),
    ],
)
def test_a_subsequence_follows_levels_and_their_entries(modules, given):
    whole = TensorDictSequential(step(["a"], ("other", "c")), *modules)
    part = whole.select_subsequence(given, ["z"])
    assert list(part) == list(modules)
    assert part(data())["z"].tolist() == [3, 3]
