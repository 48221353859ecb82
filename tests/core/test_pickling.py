"""``pickle``, ``copy``, ``torch.save``, multiprocessing and data loaders."""

import copy
import functools
import io
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from support.containers import assert_holds, grid, make_in_memory, sample  # noqa: F401
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict.nn import TensorDictModule, TensorDictSequential
from tensordict_core._registry import _classes


class Point(TensorClass):
    x: torch.Tensor
    label: str


class State(TypedTensorDict):
    x: torch.Tensor


class Tagged(TensorDict):
    pass


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


CODECS = {
    "protocol_4": (lambda value: pickle.dumps(value, 4), pickle.loads),
    "protocol_5": (lambda value: pickle.dumps(value, 5), pickle.loads),
    "torch_save": (saved, loaded),
}


@pytest.fixture(params=CODECS)
def codec(request):
    return CODECS[request.param]


@pytest.fixture(params=[*CODECS, "process", "deepcopy"])
def twin_of(request):
    if request.param == "deepcopy":
        return copy.deepcopy
    dumps, loads = CODECS.get(request.param, (ForkingPickler.dumps, pickle.loads))
    return lambda value: loads(dumps(value))


def test_every_container_round_trips(make_in_memory, twin_of):  # noqa: F811
    td = make_in_memory(sample(2, 3, names=["a", "b"], device="cpu"))
    twin = twin_of(td)
    assert_holds(twin, sample(2, 3))
    assert twin.names == ["a", "b"] and twin.device == td.device
    assert type(twin) is type(td) or make_in_memory.kind == "view"


LEAVES = {
    "bfloat16": lambda: grid(2, 3).bfloat16(),
    "bool": lambda: grid(4) > 1,
    "conjugate": lambda: torch.tensor([1j, 2]).conj(),
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.zeros(0, 3),
    "transposed": lambda: grid(2, 3).t(),
    "strided": lambda: grid(4, 6)[1:, ::2],
    "expanded": lambda: grid(50, 2)[3].expand(4, 2),
    "trained": lambda: grid(3).requires_grad_(),
    "parameter": lambda: nn.Parameter(grid(3)),
    "unbatched": lambda: UnbatchedTensor(grid(7)),
    "sparse": lambda: grid(3).to_sparse(),
    "meta": lambda: torch.zeros(3, device="meta"),
}


@pytest.mark.parametrize("build", LEAVES.values(), ids=LEAVES)
def test_every_kind_of_leaf_round_trips(build, twin_of):
    leaf = build()
    twin = twin_of(TensorDict(leaf=leaf))["leaf"]
    assert type(twin) is type(leaf) and twin.requires_grad == leaf.requires_grad
    torch.testing.assert_close(twin, leaf)


def test_jagged_leaves_round_trip(twin_of):
    rows = torch.nested.as_nested_tensor([grid(3), grid(1), grid(2)], layout=torch.jagged)
    twin = twin_of(TensorDict(rows=rows, batch_size=[3])[1:])
    assert [row.tolist() for row in twin["rows"].unbind()] == [[0], [0, 1]]


def test_objects_round_trip(twin_of):
    entries = {"rows": NonTensorStack("a", "b", "c"), "all": "x", "meta": MetaData[int](3)}
    twin = twin_of(TensorDict(entries, [3])[1:])
    assert twin["rows"] == ["b", "c"] and twin["all"] == "x"
    assert isinstance(twin.get("meta"), MetaData) and twin["meta"] == 3


def test_subclasses_and_attributes_round_trip(twin_of):
    td = Tagged(x=grid(2), point=Point(x=grid(2), label="p"), state=State(x=grid(2)))
    td.origin = "camera"
    twin = twin_of(td)
    assert type(twin) is Tagged and twin.origin == copy.copy(td).origin == "camera"
    assert type(twin["state"]) is State and twin["point"].label == "p"


def test_uneven_and_empty_lazy_stacks_round_trip(twin_of):
    stack = lazy_stack([TensorDict(x=grid(1)), TensorDict(x=grid(2), y=grid(1))])
    assert_holds(twin_of(stack)[1], stack[1])
    assert twin_of(LazyStackedTensorDict(batch_size=[3], stack_dim=1)).batch_size == (3, 0)


def test_tied_leaves_and_shared_children_stay_so(twin_of):
    leaf, child = grid(9)[:3], TensorDict(x=grid(2))
    twin = twin_of(TensorDict({"a": leaf, "n": {"b": leaf}, "left": child, "right": child}))
    assert twin["a"] is twin["n", "b"] and twin["left"] is twin["right"]


def test_a_few_rows_cost_only_those_rows(codec):
    dumps, loads = codec
    td = TensorDict(x=grid(1024, 256), batch_size=[1024])
    for rows in (td[:8], td[::128], td.clone().share_memory_()[:8], td[:8].to_lazystack()):
        data = dumps(rows)
        assert len(data) < 3 * 8 * 256 * 4
        assert_holds(loads(data), rows)


def test_views_of_one_storage_write_it_once_and_still_share_it(codec):
    dumps, loads = codec
    whole = grid(4096)
    td = TensorDict({str(at): whole[at:] for at in range(10)}, [])
    td["bits"] = whole.view(torch.int16)
    data = dumps(td)
    twin = loads(data)
    assert len(data) < 1.5 * whole.nbytes
    assert_holds(twin, td)
    twin["0"].zero_()
    assert not twin["9"].any() and not twin["bits"].any()


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_out_of_band_buffers_are_not_copied_into_the_pickle(kind):
    td, buffers = TensorDict(x=grid(4096)), []
    data = pickle.dumps(td, 5, buffer_callback=buffers.append)
    assert len(data) < 1000 and len(buffers) == 1
    twin = pickle.loads(data, buffers=[kind(buffer.raw()) for buffer in buffers])
    assert_holds(twin.add_(1), td + 1)


def test_locks_come_back_with_their_own_holders(codec):
    dumps, loads = codec
    td = sample(2).set("stack", lazy_stack([sample(), sample()])).lock_()
    twin = loads(dumps(td))
    for child in (twin["n"], twin["stack"], twin["stack"][0]):
        with pytest.raises(RuntimeError, match="locked graph"):
            child.unlock_()
    twin.unlock_()
    assert not twin["stack"][0]["n"].is_locked and td["n"].is_locked


def test_copies_are_unlocked_and_a_deep_one_shares_nothing():
    td = sample(2).set_non_tensor("notes", [[]]).lock_()
    shallow, deep = copy.copy(td), copy.deepcopy(td)
    assert not shallow.is_locked and not deep.is_locked
    assert shallow["x"] is td["x"] and shallow["n"] is not td["n"]
    deep.zero_()["notes"].append(1)
    assert td["x"].any() and td["notes"] == [[]]


def test_a_deep_copy_keeps_the_graph():
    leaf = grid(2).requires_grad_()
    copy.deepcopy(TensorDict(x=leaf * 2))["x"].sum().backward()
    assert leaf.grad.tolist() == [2, 2]


def test_shared_memory_goes_to_another_process_as_a_handle():
    td = sample(4).share_memory_()
    for protocol in (4, 5):
        pickle.loads(ForkingPickler.dumps(td[1:3], protocol)).add_(1)
    assert td["x"].tolist() == [0, 3, 4, 3]


def test_a_few_private_rows_do_not_move_the_rest_to_shared_memory():
    td = sample(4)
    assert_holds(pickle.loads(ForkingPickler.dumps(td[1:3])), td[1:3])
    assert not td["x"].is_shared()


def test_a_memory_map_travels_as_a_path(tmp_path):
    td = TensorDict(x=grid(4096), batch_size=[4096]).memmap(tmp_path)
    data = ForkingPickler.dumps(td)
    twin = pickle.loads(data)
    assert len(data) < 2000 and twin.saved_path == td.saved_path
    twin.zero_()
    assert not td["x"].any()
    copy.deepcopy(td).add_(1)
    assert not td["x"].any()


def test_a_checkpoint_of_a_memory_map_holds_its_data(tmp_path):
    td = sample(2).set("word", NonTensorStack("a", "b"))
    mapped = td.memmap(tmp_path)
    data = saved(mapped)
    mapped.zero_()
    assert_holds(loaded(data), td)
    assert not loaded(data).is_memmap()


def test_map_location_leaves_the_device_true(make_in_memory):  # noqa: F811
    twin = loaded(saved(make_in_memory(sample(2, device="cpu"))), map_location="meta")
    assert twin.is_meta and twin["n", "d"].is_meta and twin["x"].is_meta
    outer = loaded(saved(TensorDict(inner=sample(2, device="cpu"))), map_location="meta")
    assert outer.device is None and outer["inner"].is_meta


@pytest.mark.cuda
def test_tensors_on_a_gpu(codec):
    dumps, loads = codec
    td = sample(4).cuda()[1:3]
    assert loads(dumps(td)).device == td.device
    assert_holds(loads(dumps(td)), td)
    assert loaded(saved(td), map_location="cpu").is_cpu


def test_a_safe_globals_block_takes_nothing_away():
    data = saved(sample(2))
    with torch.serialization.safe_globals([TensorDict]):
        loaded(data)
    assert_holds(loaded(data), sample(2))


def test_weights_only_builds_no_other_object():
    with pytest.raises(pickle.UnpicklingError, match="StringIO"):
        loaded(saved(TensorDict(file=io.StringIO())))


def test_a_class_of_a_script_is_found_by_its_name_and_fields():
    script = type("Moved", (TypedTensorDict,), {"__annotations__": {"x": torch.Tensor}})
    data = saved(script(x=grid(1)))
    del _classes[f"{script.__module__}.Moved"]
    moved = type(
        "Moved", (TypedTensorDict,), {"__annotations__": {"x": torch.Tensor}, "__module__": "a"}
    )
    assert type(loaded(data)) is moved


WRITE_WITH_THE_RELEASE = """
import pickle, sys, torch
from tensordict import NonTensorStack, TensorClass, TensorDict, TensorDictParams, lazy_stack

class Point(TensorClass):
    x: torch.Tensor
    label: str

x = torch.arange(2.0)
plain = TensorDict({"x": x, "n": {"y": x + 1}}, [2], device="cpu", names=["t"], lock=True)
torch.save([plain, lazy_stack([TensorDict(x=x), TensorDict(x=x[:1])])], sys.argv[1])
objects = TensorDict(all="a", rows=NonTensorStack("b", "c"), batch_size=[2])
with open(sys.argv[2], "wb") as file:
    pickle.dump([plain, objects, Point(x=x, label="p"), TensorDictParams(w=x)], file)
"""


def test_files_of_the_pypi_release_load(pypi_release, tmp_path, monkeypatch):
    pypi_release.run(WRITE_WITH_THE_RELEASE, tmp_path / "saved.pt", tmp_path / "pickled")
    plain, stack = torch.load(tmp_path / "saved.pt", weights_only=True)
    assert_holds(plain, {("x",): grid(2), ("n", "y"): grid(2) + 1})
    assert plain.names == ["t"] and plain["n"].is_locked and stack[1]["x"].shape == (1,)
    assert torch.load(tmp_path / "saved.pt", map_location="meta")[0].is_meta
    monkeypatch.setattr("__main__.Point", Point, raising=False)
    twin, objects, point, params = pickle.loads((tmp_path / "pickled").read_bytes())
    assert_holds(twin, plain)
    assert objects["all"] == "a" and objects["rows"] == ["b", "c"]
    assert point.label == "p" and point.x.tolist() == [0, 1]
    assert list(dict(params.named_parameters())) == ["w"]


def test_default_collate_stacks_containers():
    points = [Point(x=grid(2) + at, label=str(at)) for at in range(3)]
    batch = default_collate([{"point": point, "tree": sample()} for point in points])
    assert type(batch["point"]) is Point and batch["point"].label == ["0", "1", "2"]
    assert_holds(batch["tree"], torch.stack([sample()] * 3))


def test_a_data_loader_reads_any_container(make_in_memory):  # noqa: F811
    batches = list(DataLoader(make_in_memory(sample(5)), batch_size=2))
    for batch, rows in zip(batches, sample(5).split(2), strict=True):
        assert_holds(batch, rows)


@pytest.mark.parametrize("typed", [False, True])
def test_a_data_loader_with_workers(typed):
    entries = {"x": grid(6, 2), "label": NonTensorStack(*"abcdef")}
    dataset = (Point if typed else TensorDict)(**entries, batch_size=[6])
    # Importing TorchRL makes spawn the default, and a spawned worker cannot import this module.
    context = "fork" if "fork" in torch.multiprocessing.get_all_start_methods() else None
    if typed and context is None:
        pytest.skip("the class reaches the workers only by fork")
    loader = DataLoader(
        dataset, batch_size=4, num_workers=2, timeout=60, multiprocessing_context=context
    )
    batches = list(loader)
    assert type(batches[0]) is type(dataset)
    assert_holds(torch.cat(batches), dataset)


@pytest.mark.cuda
def test_a_data_loader_pins_its_batches():
    batch = next(iter(DataLoader(sample(4), batch_size=2, pin_memory=True)))
    assert type(batch) is TensorDict and batch["n", "y"].is_pinned()


@pytest.mark.parametrize("base", [TensorDict, TypedTensorDict, TensorClass])
def test_a_class_that_is_gone_leaves_its_data(codec, base, monkeypatch):
    module = types.ModuleType("gone")
    monkeypatch.setitem(sys.modules, "gone", module)
    body = {"__module__": "gone", "__annotations__": {"x": torch.Tensor}}
    module.Gone1 = type("Gone1", (base,), body)
    value = module.Gone1(x=grid(2), batch_size=[2])
    data = codec[0](TensorDict(n=value, batch_size=[2]))
    assert type(codec[1](data).get("n")) is module.Gone1
    monkeypatch.delitem(sys.modules, "gone")
    del _classes["gone.Gone1"]
    found = codec[1](data).get("n")
    assert type(found) is TensorDict
    assert_holds(found, {("x",): grid(2)})


@pytest.mark.parametrize("offset", [1, torch.ones(())])
def test_a_module_pickles_its_nameless_functions(offset, monkeypatch):
    add = TensorDictModule(lambda x: x + offset, ["x"], ["y"])
    scale = TensorDictModule(functools.partial(lambda by, y: y * by, 3), ["y"], ["z"])
    module = TensorDictSequential(add, scale, lambda td: td.set("last", td["z"] - 1))
    twins = [pickle.loads(pickle.dumps(module))]
    twins.append(torch.load(io.BytesIO(saved(module)), weights_only=False))
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    for twin in [*twins, copy.deepcopy(module)]:
        assert twin(TensorDict(x=1.0))["last"] == 5
    assert copy.copy(add).module is add.module
    with pytest.raises(ImportError, match="pip install cloudpickle"):
        pickle.dumps(module)


def test_a_lambda_that_the_pypi_release_pickled_runs(pypi_release, tmp_path):
    code = (
        "import sys, torch; from tensordict.nn import TensorDictModule as Module; "
        "torch.save(Module(lambda x: x + 1, ['x'], ['y']), sys.argv[1])"
    )
    pypi_release.run(code, tmp_path / "module.pt")
    assert torch.load(tmp_path / "module.pt", weights_only=False)(TensorDict(x=1))["y"] == 2


def test_a_leaf_of_two_containers_is_one_tensor_again(codec):
    first = TensorDict(x=grid(1000))
    data = codec[0]([first, first.copy()])
    one, other = codec[1](data)
    one["x"].add_(1)
    assert torch.equal(other["x"], grid(1000, start=1))
    assert len(data) < 8000


@pytest.mark.parametrize("form", ["copy", "consolidate"])
def test_memory_stays_where_it_is_while_buffers_show_it(form):
    td, buffers = getattr(TensorDict(x=torch.ones(1 << 20)), form)(), []
    data = pickle.dumps(td, 5, buffer_callback=buffers.append)
    with pytest.raises(BufferError, match="out-of-band"):
        td.share_memory_()
    assert pickle.loads(ForkingPickler.dumps(td))["x"].eq(1).all()
    assert pickle.loads(data, buffers=buffers)["x"].eq(1).all()
    buffers.clear()
    assert td.share_memory_().is_shared()
