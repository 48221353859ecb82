"""Rows of a store read and write as those of a tensordict in memory do, and move few bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.stores import grid, plain, ragged, raw_client, sample, traffic
from tensordict_consolidate.common.dtypes import DTYPES, as_bytes
from tensordict_consolidate.store import LazyStackedTensorDictStore, TensorDictStore
from tensordict_core import NonTensorStack, TensorDict, UnbatchedTensor, lazy_stack

INDICES = [
    2, -1, None, slice(1, 3), slice(None, None, 2), slice(0, 0), [3, 0, 3], [], (1, 2),
    (slice(None), 1), (..., slice(1, None)), ([0, 2], [2, 1]), (None, 1), (slice(1, 3), [2, 0]),
    torch.tensor([[0, 1], [-1, 2]]), torch.tensor([True, False, False, True]),
    grid(4, 3) % 5 == 0, torch.tensor(1), True,
]  # fmt: skip


@pytest.fixture(params=["dense", "lazy 0", "lazy 1"])
def pair(request, redis_address):
    td = sample()
    source = td if request.param == "dense" else td.to_lazystack(int(request.param[-1]))
    return td, TensorDictStore.from_tensordict(source, **redis_address)


def test_every_index_reads_what_it_reads_in_memory(pair):
    td, store = pair
    assert plain(store) == plain(store.to_local()) == plain(td)
    for index in INDICES:
        assert plain(store[index]) == plain(td[index]), index
        assert torch.equal(store.get_at("z", index), td["z"][index]), index
        assert plain(store["n"][index]) == plain(td["n"][index]), index


def test_every_index_writes_what_it_writes_in_memory(pair):
    td, store = pair
    for number, index in enumerate(INDICES):
        rows = td[index].apply(lambda leaf: leaf + 1).set("s", f"write {number}")
        td[index] = store[index] = rows
        assert plain(store) == plain(td), index


def test_an_index_reaches_into_the_features_of_one_leaf(pair):
    td, store = pair
    index = (slice(1, 4), 2, [4, 0])
    for container in pair:
        container.set_at_("z", -grid(3, 2), index)
    assert torch.equal(store.get_at("z", index), -grid(3, 2))
    assert plain(store) == plain(td)


def test_in_place_operations_reach_the_server(pair):
    td, store = pair
    for container in pair:
        container.mul_(2).set_("z", container["z"] + 1)
        container["n"].zero_()
    assert plain(store) == plain(td)


def test_a_refused_write_changes_nothing(pair):
    td, store = pair
    with pytest.raises(RuntimeError, match="'b'"):
        store[0] = TensorDict({"new": grid(3), "z": grid(3, 5), "n": {"b": grid(3, 7)}}, [3])
    with pytest.raises(IndexError):
        store[[0, 4]] = 1
    with pytest.raises(IndexError):
        store[[0, 4]]
    assert plain(store) == plain(td)


def test_a_row_write_allocates_new_keys_on_the_server(redis_address):
    store = TensorDictStore(batch_size=[100_000], **redis_address)
    with traffic(redis_address) as seen:
        store[7] = TensorDict({"x": grid(16), "n": {"y": torch.tensor(3)}})
    assert seen.nbytes < 8000
    assert torch.equal(store[6:8]["x"], torch.stack([torch.zeros(16), grid(16)]))
    assert store["n", "y"].sum() == 3


def test_rows_take_one_round_trip_and_move_only_their_bytes(redis_address):
    td = TensorDict({"a": grid(5000, 64), "n": {"b": grid(5000, 64)}}, [5000])
    td["w"] = NonTensorStack.from_list([f"word {i}" for i in range(5000)])
    store = TensorDictStore.from_tensordict(td, **redis_address)
    rows = torch.arange(0, 5000, 100).flip(0)
    operations = [
        lambda: store[rows],
        lambda: store.__setitem__(rows, td[:50]),
        lambda: store.update_at_(td[:50], rows),
        lambda: store.get_at(("n", "b"), rows),
        lambda: store.set_at_(("n", "b"), grid(50, 64), rows),
        lambda: store[100:150],
    ]
    for operation in operations:
        with traffic(redis_address) as seen:
            operation()
        assert seen.trips == 1
        assert 50 * 256 <= seen.nbytes < 2 * 50 * 256 + 8000


def test_every_dtype_keeps_its_bytes(redis_address):
    td = TensorDict(batch_size=[3])
    for name, dtype in DTYPES.items():
        data = torch.randint(2, (3, 2 * dtype.itemsize), dtype=torch.uint8)
        td[name] = data.view(dtype)
    store = TensorDictStore.from_tensordict(td, **redis_address)
    store[[2, 0]] = store[[0, 2]]
    for name, leaf in store.to_local().items():
        assert leaf.dtype is DTYPES[name]
        assert torch.equal(as_bytes(leaf).view(3, -1), as_bytes(td[name]).view(3, -1).flip(0))


def test_views_and_unbatched_tensors_keep_their_values(redis_address):
    z = torch.tensor([1 + 2j, 3 - 4j])
    leaves = {"t": grid(3, 2).t(), "conj": z.conj(), "grad": grid(2).requires_grad_()}
    td = TensorDict({**leaves, "table": UnbatchedTensor(grid(7))}, [2])
    store = TensorDictStore.from_tensordict(td, **redis_address)
    assert plain(store) == plain(td)
    assert plain(store[1]) == plain(td[1])
    assert type(store[1]["table"]) is store.entry_class("table") is UnbatchedTensor


@pytest.fixture(scope="module")
def split(tmp_path_factory, redis_address):
    """A leaf of three pages, whose rows straddle them, and its copy in memory."""
    client = raw_client(redis_address)
    client.config_set("proto-max-bulk-len", "1mb")
    td = TensorDict({"x": grid(25, 25_001, dtype=torch.int32)}, [25])
    store = TensorDictStore.from_tensordict(td, td_id="split", **redis_address)
    client.config_set("proto-max-bulk-len", "512mb")
    assert len(client.keys("*{split}:d*")) == 3
    yield td, store
    store.clear_redis()
    assert not client.keys("*{split}*")


@given(rows=st.lists(st.integers(0, 24), unique=True), value=st.integers(0, 99))
def test_a_leaf_too_large_for_one_value_is_split(split, rows, value):
    td, store = split
    td[rows] = store[rows] = td[rows] + value
    assert torch.equal(store[rows]["x"], td[rows]["x"])
    assert torch.equal(store.get_at("x", (rows, 12_000)), td["x"][rows, 12_000])
    assert torch.equal(store["x"], td["x"])


@pytest.mark.parametrize("dim", [0, 1])
def test_members_of_a_lazy_store_may_differ_in_shape(redis_address, dim):
    stack = ragged(dim)
    store = LazyStackedTensorDictStore.from_lazy_stack(stack, **redis_address)
    at = (slice(None),) * dim

    def members(td):
        return [plain(member) for member in td.unbind(dim)]

    assert store.get_item_shape(("n", "h")) == (*stack.batch_size, -1)
    with pytest.raises(RuntimeError, match="'h'"):
        store["n", "h"]
    assert [part.shape[1] for part in store.get(("n", "h"), as_list=True)] == [0, 1, 2]
    assert store.get("missing", 5, as_list=True) == 5
    assert members(store.to_local()) == members(store.clone()) == members(stack)
    assert members(store + 1) == members(stack + 1)
    assert members(store[(*at, [2, 1])]) == members(stack[(*at, [2, 1])])
    assert plain(store[(*at, 2)]) == plain(stack[(*at, 2)])

    for td in (stack, store):
        td[(*at, 1)]["n", "h"] = grid(2, 1) + 50
        td[(*at, 2)].set_(("n", "h"), grid(2, 2) + 70)
        td[(*at, slice(1, 3))] = td[(*at, slice(1, 3))] * 2
        td.add_(1)
    assert members(store.to_local()) == members(stack)
    with pytest.raises(RuntimeError, match="'h'"):
        store[(*at, 1)]["n", "h"] = grid(2, 2)
    store.fill_(("n", "h"), 4)
    assert store[(*at, 2)]["n", "h"].tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("other", [{"a": grid(2), "b": grid(2)}, {"a": grid(2), "c": grid(2)}])
def test_members_that_differ_in_keys_or_dtypes_are_refused_by_name(redis_address, other):
    stack = lazy_stack([TensorDict(a=grid(2), b=grid(2).int()), TensorDict(other)])
    with pytest.raises(TypeError, match="'b'"):
        TensorDictStore.from_tensordict(stack, td_id="refused", **redis_address)
    assert not raw_client(redis_address).keys("*{refused}*")
