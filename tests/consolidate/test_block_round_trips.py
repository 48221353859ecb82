"""Every container comes back whole, by every route that a block takes."""

import collections
import datetime
import io
import json
import pathlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensordict_consolidate as stored
from support.blocks import CONTAINERS, Pair, State, grid, one_storage, plain, robot, split_file
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictParams, lazy_stack
from tensordict_consolidate.block.message import from_message, read_message, to_message
from tensordict_consolidate.common import streaming
from tensordict_consolidate.common.dtypes import DTYPES
from tensordict_consolidate.common.values import decode_value, encode_value

VERSION_1 = pathlib.Path(__file__).with_name("version_1")


def through_file(td, path, **options):
    assert plain(td.consolidate(path, **options)) == plain(td)
    return stored.from_consolidated(path, verify="checksum" in options)


def through_torch_save(td, path):
    torch.save(td.consolidate(), path)
    with torch.serialization.safe_globals([Pair, State]):
        return torch.load(path, weights_only=True)


def through_message(td, path):
    metadata, block = to_message(td)
    return from_message(read_message(metadata, "a rank"), block.clone())


ROUTES = {
    "memory": lambda td, path: td.consolidate(),
    "threads": lambda td, path: td.consolidate(num_threads=3, return_early=True).result(),
    "file": through_file,
    "buffered": lambda td, path: through_file(td, path, use_buffer=True, checksum=True),
    "in_place": lambda td, path: through_file(td, path, atomic=False, checksum=True),
    "columns": lambda td, path: through_file(td, path, portable=False, checksum=True),
    "column_bytes": lambda td, path: stored.from_bytes(td.to_bytes(portable=False)),
    "bytes": lambda td, path: stored.from_bytes(td.to_bytes(checksum=True), verify=True),
    "packed_bytes": lambda td, path: stored.from_bytes(td.consolidate().to_bytes()),
    "pickle_4": lambda td, path: pickle.loads(pickle.dumps(td.consolidate(), 4)),
    "pickle_5": lambda td, path: pickle.loads(pickle.dumps(td.consolidate(), 5)),
    "torch_save": through_torch_save,
    "message": through_message,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_comes_back_whole_in_one_block(name, route, tmp_path):
    td = CONTAINERS[name]()
    back = ROUTES[route](td, tmp_path / "data")
    assert plain(back) == plain(td)
    assert back.is_consolidated() == one_storage(back) == (name != "nested")


def test_a_write_to_a_strided_nested_tensor_leaves_its_neighbours_alone():
    td = CONTAINERS["nested"]().consolidate()
    td["n"].mul_(2)
    assert td["a"].tolist() == [0, 1]


@pytest.mark.parametrize("name", CONTAINERS)
def test_inplace_keeps_the_container(name):
    td, wanted = CONTAINERS[name](), plain(CONTAINERS[name]())
    assert td.consolidate(inplace=True) is td
    assert plain(td) == wanted
    assert td.is_consolidated() == one_storage(td) == (name != "nested")
    assert plain(pickle.loads(pickle.dumps(td))) == wanted


@pytest.mark.parametrize("name", CONTAINERS)
def test_files_of_version_1_still_open(name):
    back = stored.from_consolidated(VERSION_1 / f"{name}.td", verify=True)
    assert plain(back) == plain(CONTAINERS[name]())


def test_pickles_of_version_1_still_load():
    assert plain(pickle.loads((VERSION_1 / "robot.pickle").read_bytes())) == plain(robot())
    assert plain(torch.load(VERSION_1 / "robot.pt", weights_only=True)) == plain(robot())


@pytest.mark.parametrize(
    "td", [Pair(x=grid(2), label="hi", batch_size=[2]), State(x=grid(2), batch_size=[2])], ids=type
)
def test_a_typed_root_keeps_its_class(td, tmp_path):
    cls = type(td)
    packed = td.consolidate(tmp_path / "data")
    twins = [packed, pickle.loads(pickle.dumps(packed)), cls.from_consolidated(tmp_path / "data")]
    for twin in [*twins, cls.from_bytes(td.to_bytes()), stored.from_bytes(td.to_bytes())]:
        assert plain(twin) == plain(td)
        assert twin.is_consolidated()
    assert type(stored.from_consolidated(tmp_path / "data")) is TensorDict


def test_a_subclass_keeps_its_class(tmp_path):
    class Mine(TensorDict):
        pass

    assert type(Mine(a=grid(2)).consolidate(tmp_path / "data")) is Mine
    loaded = Mine.from_consolidated(tmp_path / "data")
    assert (type(loaded), loaded.is_consolidated()) == (Mine, True)


def test_parameters_are_copied_detached_or_moved_in_place():
    params = TensorDictParams(TensorDict(w=grid(2), n={"b": grid(3)}))
    weight, copy = params["w"], params.consolidate()
    assert (type(copy), copy["w"].requires_grad) == (TensorDict, False)
    assert params.consolidate(inplace=True).is_consolidated()
    assert (params["w"] is weight, weight.requires_grad, one_storage(params)) == (True, True, True)
    assert pickle.loads(pickle.dumps(params))["w"].requires_grad


def test_an_index_view_is_copied_and_cannot_be_packed_in_place():
    view = robot()._get_sub_tensordict(1)
    assert plain(view.consolidate()) == plain(robot()[1])
    with pytest.raises(RuntimeError, match="does not hold its own leaves"):
        view.consolidate(inplace=True)


def test_a_file_has_the_lock_of_its_source(tmp_path):
    for locked in (False, True):
        td = robot()
        td.is_locked = locked
        td.consolidate(tmp_path / "data").consolidate(tmp_path / "data")
        back = stored.from_consolidated(tmp_path / "data")
        assert back.is_locked == back["arm"].is_locked == locked


def test_the_specification_is_enough_to_read_a_leaf():
    data, description, index = split_file(robot().to_bytes())
    _, _, keys, entries = description["tree"]
    dtype, shape, _, start = description["slabs"][entries[keys.index("u")]]
    assert (dtype, shape) == ("torch.float32", [2])
    assert np.frombuffer(data, "<f4", 2, start + 64).tolist() == [0, 1]  # The slab's second.
    assert all(record[2] % 64 == 0 for record in json.loads(index)["leaves"].values())


def test_a_writable_buffer_is_not_copied_and_any_other_is():
    content = robot().to_bytes()
    buffer = bytearray(content)
    stored.from_bytes(buffer)["id"].fill_(9)
    assert buffer[:2] == b"\x09\x09"
    shifted = memoryview(bytearray(b"x" + content))[1:]
    for data in (content, shifted):
        stored.from_bytes(data)["id"].fill_(9)
        assert plain(stored.from_bytes(data)) == plain(robot())


def test_large_leaves_are_split_between_threads(tmp_path):
    td = TensorDict(big=grid(3, 800_000).t(), other=grid(5), more=grid(300_000))
    assert (td.consolidate(num_threads=4) == td).all()
    td.consolidate(tmp_path / "data", num_threads=2, return_early=True).result()
    assert (stored.from_consolidated(tmp_path / "data") == td).all()


def test_chunks_never_pass_their_limit(monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 50)
    tensor = grid(4, 5, 6).permute(2, 0, 1)
    chunks = [bytes(chunk) for chunk in streaming.chunks_of(tensor)]
    assert max(map(len, chunks)) <= 50
    assert b"".join(chunks) == tensor.contiguous().numpy().tobytes()


def test_every_dtype_of_torch_keeps_its_bytes():
    raw = grid(32, dtype=torch.uint8) % 2
    td = TensorDict({f"{name}{at}": raw.view(d) for name, d in DTYPES.items() for at in range(8)})
    for back in (stored.from_bytes(td.to_bytes()), td.consolidate()):
        assert [leaf.dtype for leaf in back.values()] == [leaf.dtype for leaf in td.values()]
        assert all(leaf.view(torch.uint8).equal(raw) for leaf in back.values())


@pytest.mark.parametrize(
    "value",
    [
        2**70,
        float("-inf"),
        1j,
        bytearray(b"a"),
        {1: "a", "1": "b"},
        {(1, 2): frozenset([3])},
        {4},
        collections.OrderedDict(b=1, a=2),
        range(3),
        slice(None, 2),
        pathlib.Path("a/b"),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        torch.Size([2]),
        [torch.float16, torch.device("cpu"), grid(2, 2)],
        [np.arange(3, dtype=">i2"), np.array(["ab", "c"]), np.float32(2)],
        [np.str_(""), np.bytes_(b""), np.void(b"")],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_keeps_its_type_without_pickle(value):
    text = json.dumps(encode_value(value), allow_nan=False)
    assert repr(decode_value(json.loads(text), "text")) == repr(value)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_array_that_would_not_come_back_is_refused_by_its_key():
    for array in (torch.nested.nested_tensor([grid(1), grid(2)]), np.zeros(2, "V0")):
        with pytest.raises(stored.UnstorableError, match="'k'"):
            encode_value([array], ("k",))


def test_other_values_need_pickle_on_both_sides():
    value = [io.BytesIO(b"x"), np.array([None]), 2**20000]
    with pytest.raises(stored.UnstorableError, match=r"'k'.*BytesIO"):
        encode_value(value, ("k",))
    encoded = encode_value(value, allow_pickle=True)
    with pytest.raises(stored.PickleRefusedError):
        decode_value(encoded, "text")
    back = decode_value(encoded, "text", allow_pickle=True)
    assert (back[0].read(), back[2] == 2**20000) == (b"x", True)
    with pytest.raises(stored.UnstorableError, match="cannot be pickled"):
        encode_value(lambda: 0, allow_pickle=True)


KEYS = st.text(st.characters(exclude_characters="."), max_size=3) | st.sampled_from(["leaves"])
ATOMS = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.tuples(inner) | st.dictionaries(st.integers() | KEYS, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def trees(draw, batch=(), depth=0):
    batch = (*batch, *draw(st.lists(st.integers(0, 2), max_size=1)))
    td = TensorDict({}, batch)
    for key in draw(st.lists(KEYS, max_size=4, unique=True)):
        kind = draw(st.integers(0, 5 if depth < 2 else 3))
        if kind < 2:
            dtype = draw(st.sampled_from([torch.uint8, torch.float64, torch.bfloat16]))
            shape = (*batch, *draw(st.lists(st.integers(0, 3), max_size=1)))
            td[key] = grid(*shape, dtype=dtype, start=draw(st.integers(0, 99)))
        elif kind == 2:
            td[key] = NonTensorData(draw(VALUES), batch_size=batch)
        elif kind == 3:
            rows = [draw(VALUES) for _ in range(torch.Size(batch).numel())]
            td[key] = NonTensorStack._of(rows, torch.Size(batch))
        else:
            child = draw(trees(batch, depth + 1))
            td[key] = child if kind == 4 else lazy_stack([child, child.clone()], child.ndim)
    return td


@given(trees())
def test_any_tree_round_trips(tmp_path_factory, td):
    folder = tmp_path_factory.getbasetemp()
    assert plain(through_file(td, folder / "any.td")) == plain(td)
    assert plain(ROUTES["pickle_5"](td, None)) == plain(td)
    stored.to_safetensors(td, folder / "any.safetensors")
    assert plain(stored.from_safetensors(folder / "any.safetensors")) == plain(td)
