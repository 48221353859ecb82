"""To and from dictionaries, lists, tuples, dataclasses and arrays."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

import tensordict
from support.containers import assert_holds, contents, grid, sample
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)

Pair = collections.namedtuple("Pair", ["a", "b"])


@dataclasses.dataclass
class Box:
    a: object
    b: object = None


class Shot(TensorClass):
    image: torch.Tensor
    note: str | None = None


def labelled():
    entries = {"x": grid(2), "task": "walk", "id": NonTensorStack("a", "b"), "nothing": None}
    return TensorDict(entries, [2])


def test_dictionaries_round_trip(make):
    dense = sample(2, 3)
    plain = make(dense).to_dict()
    assert type(plain["n"]["d"]) is dict
    rebuilt = TensorDict.from_dict(plain, auto_batch_size=True)
    assert_holds(rebuilt, dense)
    assert_holds(TensorDict.from_dict(make(dense).numpy(), batch_size=[2, 3]), dense)


def test_rows_round_trip(make):
    dense = sample(2, 3)
    rows = make(dense).tolist(convert_tensors=True)
    assert rows[1][2] == dense[1, 2].to_dict(convert_tensors=True)
    assert rows[1][2]["x"] == 5
    assert_holds(TensorDict.from_list(rows[0]), dense[0])
    assert_holds(make(dense).tolist(convert_nodes=False)[1][0], dense[1, 0])


def test_named_tuples_and_records_round_trip(make):
    dense = sample(2, 3)
    assert_holds(tensordict.from_namedtuple(make(dense).to_namedtuple(), batch_size=[2, 3]), dense)
    records = make(dense).to_struct_array()
    assert records.shape == (2, 3)
    assert_holds(tensordict.from_struct_array(records), dense)


def test_objects_become_their_values():
    plain = labelled().to_dict(convert_tensors=True)
    assert plain == {"x": [0, 1], "task": "walk", "id": ["a", "b"], "nothing": None}
    assert_holds(TensorDict.from_dict(plain | {"x": grid(2)}, batch_size=[2]), labelled())
    assert "nothing" not in labelled().to_dict(retain_none=False)
    assert (
        list(labelled().numpy()) == list(labelled().to_namedtuple()._fields) == ["x", "task", "id"]
    )
    assert labelled().to_dict(tolist_first=True)["task"] == ["walk", "walk"]
    assert labelled().tolist()[1]["id"] == "b"


def test_tolist_first_turns_nested_levels_into_rows():
    td = TensorDict({"n": {"x": torch.arange(2)}}, [2])
    assert td.to_dict(tolist_first=True, convert_tensors=True) == {"n": [{"x": 0}, {"x": 1}]}


def test_a_linked_list_writes_back():
    td = TensorDict({"x": grid(2)}, [2])
    td.tolist(as_linked_list=True)[0] = {"x": 9.0}
    assert td["x"].tolist() == [9, 1]


def test_arrays_share_memory_and_a_failure_names_its_key():
    td = sample(2)
    td.numpy()["x"][0] = 7
    assert td["x"][0] == 7
    td["n", "y"].requires_grad_()
    for convert in (td.numpy, td.to_struct_array):
        with pytest.raises(RuntimeError) as caught:
            convert()
        assert "('n', 'y')" in caught.value.__notes__[-1]


def test_nested_tensors_give_their_rows():
    rows = torch.nested.as_nested_tensor([grid(1), grid(2)], layout=torch.jagged)
    td = TensorDict({"j": rows}, [2])
    assert td.to_dict(convert_tensors=True) == {"j": [[0], [0, 1]]}
    assert [row.shape for row in td.numpy()["j"]] == [(1,), (2,)]
    with pytest.raises(TypeError, match="Pad it"):
        td.to_struct_array()


def test_a_stack_with_exclusive_keys_is_not_cut_short():
    td = lazy_stack([TensorDict({"n": {"a": 1, "b": 2}}), TensorDict({"n": {"a": 3}})])
    for convert in (td.to_dict, td.numpy, td.state_dict, td.to_namedtuple, td.cat_from_tensordict):
        with pytest.raises(RuntimeError, match=r"exclusive keys.*'b'"):
            convert()
    assert td.tolist(convert_tensors=True) == [{"n": {"a": 1, "b": 2}}, {"n": {"a": 3}}]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, []),
        ({"auto_batch_size": True}, [2, 3]),
        ({"batch_dims": 1}, [2]),
        ({"batch_size": [2]}, [2]),
    ],
    ids=str,
)
def test_every_builder_finds_the_batch_size_alike(options, size):
    a, b = grid(2, 3, 4), grid(2, 3, 5)
    built = [
        tensordict.from_dict({"a": a, "b": b}, **options),
        tensordict.from_any({"a": a, "b": b}, **options),
        tensordict.from_tuple((a, b), **options),
        tensordict.from_namedtuple(Pair(a, b), **options),
        tensordict.from_pytree([a, b], **options),
        TensorDict.from_dataclass(Box(a, b), **options),
        TensorDict().from_dict_instance({"a": a, "b": b}, **options),
    ]
    assert [list(td.batch_size) for td in built] == [size] * len(built)


def test_names_and_device_reach_nested_levels():
    td = TensorDict.from_dict({("n", "x"): grid(2)}, batch_dims=1, names=["env"], device="meta")
    assert td["n"].names == ["env"]
    assert td["n", "x"].is_meta


def test_finding_the_batch_size_leaves_the_input_alone():
    inner = TensorDict({"x": grid(2)})
    assert TensorDict.from_dict({"n": inner}, auto_batch_size=True).batch_size == (2,)
    assert TensorDict.from_dict(inner, auto_batch_size=True).batch_size == (2,)
    assert inner.batch_size == ()
    assert TensorDict.from_dict(inner) is inner


def test_values_are_converted_by_type():
    td = tensordict.from_any(
        {"n": 1, "numbers": [[1], [2]], "words": ["a", "b"], "t": (1, "s"), "box": Box(Pair(1, 2))}
        | {"uneven": [[1], [1, 2]], "arrays": [np.zeros(2), np.ones(2)], "tensors": [grid(1)]}
    )
    assert td["n"].dtype == torch.int64
    assert td["numbers"].shape == (2, 1)
    assert td["arrays"][1].tolist() == [1, 1]
    assert isinstance(td.get("arrays"), NonTensorStack)
    assert (td["words"], td["uneven"]) == (["a", "b"], [[1], [1, 2]])
    assert isinstance(td.get("tensors"), NonTensorStack)
    assert (td["t", "1"], td["box", "a", "b"], td["box", "b"]) == ("s", 2, None)
    assert tensordict.from_any("text") == "text"
    assert tensordict.from_any([1, 2]).tolist() == [1, 2]


def test_lists_of_objects_are_as_deep_as_the_batch_size():
    chats = {"chat": [["hi", "ho"], ["a", "b"]], "turn": 3}
    assert TensorDict.from_dict(chats, batch_size=[2]).get("chat").batch_size == (2,)
    assert TensorDict.from_dict(chats, batch_size=[2])[1].to_dict() == {
        "chat": ["a", "b"],
        "turn": 3,
    }
    assert TensorDict.from_dict(chats).get("chat").batch_size == (2, 2)


def test_results_of_torch_have_named_fields():
    assert list(tensordict.from_namedtuple(grid(3).max(0)).keys()) == ["values", "indices"]
    with pytest.warns(FutureWarning, match="from_namedtuple"):
        assert list(tensordict.from_any(grid(3).max(0)).keys()) == ["0", "1"]


def test_to_namedtuple_uses_the_class_where_it_fits():
    result = TensorDict({"b": {"a": 1, "b": 2}, "a": {"c": 3}}).to_namedtuple(Pair)
    assert type(result) is type(result.b) is Pair
    assert result.a._fields == ("c",)


def test_typed_levels_come_back():
    td = TensorDict({"shot": Shot(image=grid(2), batch_size=[2])}, [2])
    assert td.to_dict()["shot"]["note"] is None
    again = td.from_dict_instance(td.to_dict(), batch_size=[2])
    assert type(again["shot"]) is Shot
    assert_holds(again, td)
    assert type(Shot.from_dict({"image": grid(2)})) is Shot
    assert type(TensorDict.from_dataclass(td["shot"])) is TensorDict


def test_a_dataclass_can_become_a_tensorclass():
    made = TensorDict.from_dataclass(Box(grid(2)), as_tensorclass=True, auto_batch_size=True)
    assert tensordict.is_tensorclass(made)
    assert made[1].a == 1


def test_from_list_is_lazy_only_when_it_must_be():
    even, uneven = [{"x": grid(2)}] * 3, [{"x": grid(1)}, {"x": grid(2)}]
    assert type(TensorDict.from_list(even)) is TensorDict
    assert type(TensorDict.from_list(uneven)) is LazyStackedTensorDict
    named = TensorDict.from_list(even, batch_dims=2, names=["row", "time"], lazy=True)
    assert (type(named), named.shape, named.names) == (
        LazyStackedTensorDict,
        (3, 2),
        ["row", "time"],
    )
    with pytest.raises(RuntimeError):
        TensorDict.from_list(uneven, lazy=False)


def test_from_list_applies_its_options_to_tensordicts_too():
    rows = [TensorDict({"x": grid(2)})] * 3
    assert TensorDict.from_list(rows, batch_size=[3, 2], device="meta")[0, 0]["x"].is_meta
    assert TensorDict.from_list(rows, auto_batch_size=True).batch_size == (3, 2)
    assert rows[0].batch_size == ()


def test_fields_of_records_are_shared_where_torch_can_view_them():
    layout = [("n", "i4"), ("wide", "i8"), ("swapped", ">f4"), ("name", "U3"), ("day", "M8[D]")]
    records = np.array([(1, 2, 3, "ant", "2020-01-01"), (4, 5, 6, "bee", "2020-01-02")], layout)
    td = tensordict.from_any(records)
    records["n"] += 10
    assert td["n"].tolist() == [11, 14]
    assert (td["wide"].tolist(), td["swapped"].tolist()) == ([2, 5], [3, 6])
    assert (td[1]["name"], td[1]["day"]) == ("bee", np.datetime64("2020-01-02"))
    assert tensordict.from_struct_array(records[:1].reshape(()))["name"] == "ant"


def test_records_hold_objects_unchanged():
    td = labelled().set("long", "x" * 30).set("table", UnbatchedTensor(grid(3)))
    record = td.to_struct_array()[1]
    assert (record["id"], record["long"], record["nothing"]) == ("b", "x" * 30, None)
    assert record["table"].tolist() == [0, 1, 2]


def test_pytrees_round_trip():
    one = torch.ones(())
    odd_keys = {3: one, ("x", "y"): one, "_pytree_type": one}
    tree = [(one,), odd_keys, Pair([one], {}), [one] * 12, grid(2).max(0)]
    tree += [collections.OrderedDict(z=one), collections.defaultdict(list, k=one)]
    td = tensordict.from_pytree(tree)
    assert td.to_pytree() == tree
    assert [type(part) for part in td.to_pytree()] == [type(part) for part in tree]
    assert torch.stack([td, td]).to_pytree()[1][3].shape == (2,)


def same_nest(got, wanted):
    assert type(got) is type(wanted)
    assert repr(got) == repr(wanted)


def awkward_nest():
    return {
        "z": [0.1, 1e-300, 3, True, 2j, 2**70, None, "text", (), {}],
        "a": {7: (grid(2),), (1, ("x", 2.5)): 0.3, None: [], "7": 1},
        "": collections.Counter({30: 1, 80: 2}),
        "kinds": [Pair(1.5, []), collections.deque([1], 4), collections.defaultdict(list, k=[2])],
        "size": torch.Size([2, 3]),
    }


@pytest.mark.parametrize("way", ["memory", "bytes", "consolidate", "memmap", "h5", "torch"])
def test_a_pytree_comes_back_exactly_from_storage_without_a_pickle(way, tmp_path):
    td, path = tensordict.from_pytree(awkward_nest()), tmp_path / "nest"
    if way == "bytes":
        td = TensorDict.from_bytes(td.to_bytes())
    elif way == "consolidate":
        td.consolidate(path)
        td = tensordict.from_consolidated(path)
    elif way == "memmap":
        td.save(path)
        td = TensorDict.load(path).clone()
    elif way == "h5":
        td = td.exclude("").to_h5(path).to_tensordict().set("", td[""])
    elif way == "torch":
        torch.save(td, path)
        td = torch.load(path, weights_only=True)
    same_nest(td.to_pytree(), awkward_nest())


def test_an_optimizer_goes_on_bit_for_bit_from_a_stored_pytree():
    def step(layer, optimizer):
        optimizer.zero_grad()
        layer(grid(3)).square().sum().backward()
        optimizer.step()

    layer, twin = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(layer.named_parameters(), lr=0.01)
    resumed = torch.optim.AdamW(twin.named_parameters(), lr=0.5)
    step(layer, optimizer)
    message = tensordict.from_pytree([layer.state_dict(), optimizer.state_dict()]).to_bytes()
    weights, state = TensorDict.from_bytes(message).to_pytree()
    twin.load_state_dict(weights)
    resumed.load_state_dict(state)
    step(layer, optimizer)
    step(twin, resumed)
    assert torch.equal(twin.weight, layer.weight)
    same_nest(resumed.state_dict(), optimizer.state_dict())


def test_a_stored_pytree_builds_no_class_that_it_only_names():
    td = tensordict.from_pytree({"pair": Pair(1, 2), "table": collections.OrderedDict(a=1)})
    for key, name in [("pair", "Pair"), ("table", "OrderedDict")]:
        td[key, "_pytree_type"] = td[key, "_pytree_type"].replace(name, "Gone")
    nest = td.to_pytree()
    assert (type(nest["pair"]).__name__, nest["pair"]._fields) == ("Gone", Pair._fields)
    same_nest(nest["table"], {"a": 1})


def test_a_pytree_that_holds_its_classes_as_objects_is_rebuilt():
    inner = {"1": grid(1), "0": grid(2), "_pytree_type": tensordict.NonTensorData(tuple)}
    td = TensorDict(a=inner, _pytree_type=tensordict.NonTensorData(dict))
    same_nest(td.to_pytree(), {"a": (grid(2), grid(1))})


def test_what_is_no_nest_passes_through():
    td = sample(2)
    assert tensordict.from_pytree(td) is td.to_pytree() is td
    assert tensordict.from_pytree([2, td]).to_pytree()[1] is td


def test_fromkeys_and_make_tensordict():
    td = tensordict.fromkeys(["a", ("n", "b")], 2)
    td["a"] += 1
    assert td.to_dict(convert_tensors=True) == {"a": 3, "n": {"b": 2}}
    made = tensordict.make_tensordict({"a": grid(2)}, a=grid(5), b=grid(2), auto_batch_size=True)
    assert_holds(made, TensorDict({"a": grid(2), "b": grid(2)}, [2]))


def circular():
    outer = {}
    outer["self"] = outer
    return outer


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: TensorDict.from_dict({}, batch_size=[1], batch_dims=1), ValueError),
        (lambda: TensorDict.from_dict([1]), TypeError),
        (lambda: TensorDict.from_dict({1: 2}), KeyError),
        (lambda: TensorDict.from_dict(circular()), ValueError),
        (lambda: TensorDict.from_dict({"a": ["x"]}, batch_size=[2]), RuntimeError),
        (lambda: TensorDict.from_tuple((), batch_size=[1], auto_batch_size=True), TypeError),
        (lambda: TensorDict.from_namedtuple((1, 2)), TypeError),
        (lambda: TensorDict.from_dataclass(Box), TypeError),
        (lambda: TensorDict.from_dataclass(Box(1), dest_cls=Shot), TypeError),
        (lambda: TensorDict.from_struct_array(np.zeros(2)), TypeError),
        (lambda: TensorDict.from_list([{}], batch_size=[2]), ValueError),
        (lambda: sample(2).to_dict(convert_tensors="lists"), ValueError),
        (lambda: sample(2).tolist(convert_nodes=False, convert_tensors=True), TypeError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call()


def test_all_tensors_join_into_one(make):
    td = make(TensorDict({"b": grid(2, 1), "a": {"c": grid(2, 1, start=5)}}, [2]))
    assert td.cat_from_tensordict(1, sorted=True).tolist() == [[5, 0], [6, 1]]
    out = torch.empty(2, 2, 1)
    assert td.stack_from_tensordict(sorted=["b", ("a", "c")], out=out) is out
    assert out.flatten().tolist() == [0, 1, 5, 6]
    with pytest.raises(RuntimeError, match="differs"):
        td.cat_from_tensordict(sorted=["b"])


def test_some_entries_join_into_another(make_open):
    dense = TensorDict({"a": grid(2, 1), "n": {"b": grid(2, 1, start=5)}}, [2])
    td = make_open(dense).stack_tensors("a", "a", out_key="twice", dim=1, keep_entries=True)
    assert td.cat_tensors("a", ("n", "b"), out_key="both", dim=-1) is td
    assert {key: leaf.flatten().tolist() for key, leaf in contents(td).items()} == {
        ("twice",): [0, 0, 1, 1],
        ("both",): [0, 5, 1, 6],
    }


def test_a_join_may_go_inside_an_entry_that_it_replaces():
    td = TensorDict({"a": {"x": grid(2)}, "b": {"x": grid(2, start=5)}}, [2])
    td.stack_tensors("a", "b", out_key=("a", "both"), dim=1)
    assert td.to_dict(convert_tensors=True) == {"a": {"both": {"x": [[0, 5], [1, 6]]}}}


def test_a_failed_join_loses_nothing():
    td = TensorDict({"a": grid(2, 1), "n": {"b": grid(2, 1)}}, [2])
    before = td.clone()
    with pytest.raises(RuntimeError, match="batch dimension"):
        td.cat_tensors("a", ("n", "b"), out_key="c")
    td["n"].lock_()
    with pytest.raises(RuntimeError, match="locked"):
        td.cat_tensors("a", ("n", "b"), out_key="c", dim=1)
    assert_holds(td, before)
    assert td.cat_tensors("a", "a", out_key="a", dim=1)["a"].shape == (2, 2)


def test_objects_are_read_from_any_container(make):
    dense = labelled().exclude("nothing", "task")
    td = make(dense)
    assert td.to_dict(convert_tensors=True) == {"x": [0, 1], "id": ["a", "b"]}
    assert td.to_struct_array()["id"].tolist() == ["a", "b"]
    assert contents(td.pad([1, 0]))[("id",)] == [None, "a", "b"]
    assert contents(td.softmax(0))[("id",)] == ["a", "b"]
    assert td.sum().to_dict(retain_none=False) == td.sum(0).to_dict(retain_none=False) == {"x": 1}
    assert "id" in repr(td)


def test_an_open_hdf5_file_is_wrapped(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = grid(2, 3).numpy()
    with h5py.File(tmp_path / "data.h5", "r") as file:
        td = tensordict.from_any(file, batch_dims=1)
        assert (type(td), td.batch_size) == (tensordict.PersistentTensorDict, (2,))
        assert td[1]["x"].tolist() == [3, 4, 5]


@pytest.mark.parametrize("defaults", [(), (5,)])
def test_a_field_that_is_none_returns_to_its_named_tuple(defaults):
    step = collections.namedtuple("Step", "obs info", defaults=defaults)
    assert TensorDict.from_namedtuple(step(torch.ones(2), None)).to_namedtuple(step).info is None


@pytest.mark.parametrize("depth", [0, 1])
def test_a_tensor_in_a_list_of_numbers_keeps_its_gradient(depth):
    weight = torch.tensor(2.0, requires_grad=True)
    values = [0.0, weight * 3]
    TensorDict.from_dict({"x": [values] if depth else values})["x"].sum().backward()
    assert weight.grad == 3
