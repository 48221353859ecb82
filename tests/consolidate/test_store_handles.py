"""Opening stores, and what several handles on one store see of each other."""

import copy
import multiprocessing
import pickle
import threading

import pytest
import torch

from support.stores import grid, plain, ragged, raw_client, sample, traffic
from tensordict_consolidate.store import LazyStackedTensorDictStore, StoreError, TensorDictStore
from tensordict_core import MetaData, NonTensorData, NonTensorStack, TensorDict
from tensordict_typed import TensorClass, TypedTensorDict


class Step(TensorClass):
    x: torch.Tensor
    label: str


class State(TypedTensorDict):
    x: torch.Tensor
    y: torch.Tensor


@pytest.fixture
def reopen(redis_address):
    return lambda store, **more: TensorDictStore.from_store(
        td_id=store.td_id, **redis_address, **more
    )


@pytest.fixture
def store(redis_address):
    return sample().to_store(**redis_address)


def test_a_second_handle_finds_order_names_and_empty_levels(store, reopen):
    td = sample()
    for container in (td, store):
        container["empty"] = {}
        container["z"] = grid(4, 3, dtype=torch.int8)
        del container["n", "b"]
        container.names = ["a", "b"]
        container.batch_size = [4]
        container["s"] = "again"
    assert plain(reopen(store)) == plain(td)


@pytest.mark.parametrize("cache", [True, False])
def test_a_second_handle_never_uses_a_stale_layout(store, reopen, cache):
    second = reopen(store, cache_metadata=cache)
    readers = [
        lambda: second["z"],
        lambda: second[:]["z"],
        lambda: second.get_at("z", slice(None)),
        lambda: dict(second.items())["z"],
    ]
    for width, read in enumerate(readers, 1):
        for dtype in (torch.int32, torch.float32):
            store["z"] = grid(4, 3, width, dtype=dtype)
            assert read().dtype is dtype
            assert torch.equal(read(), store["z"])
    store["z"] = grid(4, 3, 9, dtype=torch.int32)
    second["z"]
    store["z"] = grid(4, 3, 2)
    second[0] = {"z": torch.full((3, 2), 0.5)}
    assert store["z"][0].eq(0.5).all()
    store["fresh"] = grid(4, 3)
    assert "fresh" in second[0]
    del store["z"]
    assert second.get("z") is None
    assert "z" not in second


def test_writers_that_both_bring_a_new_key_keep_each_others_rows(redis_address, reopen):
    first = TensorDictStore(batch_size=[2], **redis_address)
    second = reopen(first)
    first[0] = TensorDict(x=1.0, s="first")
    second[1] = TensorDict(x=2.0, s="second")
    assert (first["x"].tolist(), first["s"]) == ([1, 2], ["first", "second"])


def test_threads_never_read_half_a_write(redis_address):
    store = TensorDict({f"k{i}": torch.zeros(2, 64) for i in range(8)}, [2]).to_store(
        **redis_address
    )

    def write():
        for value in range(60):
            store[0] = value
            store[f"new{value % 3}"] = torch.zeros(2, value)

    writer = threading.Thread(target=write)
    writer.start()
    while writer.is_alive():
        row = store[0]
        assert len({row[f"k{i}"][-1].item() for i in range(8)}) == 1
    assert store["k7"][0, 0] == 59


def test_unusual_keys_stay_apart(redis_address, reopen):
    keys = ["a.b", ("a", "b"), "a%2Eb", "", ("x", ""), "h:idx", "h", "日本", "\0", "\ud800", "{}"]
    td = TensorDict({key: grid(2) + i for i, key in enumerate(keys)}, [2])
    assert plain(reopen(td.to_store(**redis_address))) == plain(td)


def test_objects_keep_their_types(redis_address, reopen):
    values = [(1, 2), {1: "a"}, b"bytes", None, [1, 2], {"$": 1}, float("inf")]
    td = TensorDict({"column": NonTensorStack(*map(NonTensorData, values))}, [len(values)])
    for number, value in enumerate(values):
        td.set_non_tensor(str(number), value)
    assert plain(reopen(td.to_store(**redis_address))) == plain(td)


def test_a_shared_object_stays_shared_until_a_row_differs(store):
    store.set_("s", "all")
    store[0] = {"s": "all"}
    assert store.entry_class("s") is NonTensorData
    store[0, 1] = {"s": "other"}
    assert store.entry_class("s") is NonTensorStack
    assert store[0]["s"] == ["all", "other", "all"]


def test_typed_classes(redis_address, reopen):
    step = Step(x=grid(2), label="go", batch_size=[2])
    opened = reopen(TensorDictStore.from_tensordict(step, **redis_address))
    assert type(opened) is type(opened[0]) is Step
    assert (opened.label, opened[1].x) == ("go", 1)
    nested = reopen(TensorDict(step=step, batch_size=[2]).to_store(**redis_address))
    assert type(nested["step"]) is type(nested[0]["step"]) is Step
    for given in (Step, f"{__name__}.Step"):
        bare = step.to_tensordict().to_store(**redis_address)
        assert type(reopen(bare, tensorclass_cls=given)) is Step
    with pytest.raises(ValueError, match="nowhere.Step"):
        reopen(nested, tensorclass_cls="nowhere.Step")


def test_a_typed_tensordict_wraps_a_preallocated_store(redis_address):
    store = TensorDictStore.from_schema({"x": ([3], torch.int8)}, batch_size=[4], **redis_address)
    state = State.from_tensordict(store, check=False)
    with pytest.raises(AttributeError):
        state.y
    with traffic(redis_address) as seen:
        state[1] = State(x=torch.ones(3), y=torch.tensor(2.0))
    assert seen.trips == 1
    assert (state.x.dtype, state.x.sum(), store["y"].tolist()) == (torch.int8, 3, [0, 2, 0, 0])


@pytest.mark.parametrize("kind", [TensorDictStore, LazyStackedTensorDictStore])
def test_from_schema(redis_address, kind):
    schema = {
        "a": ([2], torch.bfloat16),
        ("n", "b"): ((), torch.bool),
        ("n", "e"): ([0], torch.int),
    }
    more = {"stack_dim": -1} if kind is LazyStackedTensorDictStore else {}
    store = kind.from_schema(schema, batch_size=[3, 4], **redis_address, **more)
    zeros = {key: torch.zeros(3, 4, *shape, dtype=dtype) for key, (shape, dtype) in schema.items()}
    assert plain(store) == plain(TensorDict(zeros, [3, 4]))
    leaf = ((), torch.int)
    for bad in (
        {"a": [2]},
        {"a": ([2], "int")},
        {"a": ([-1], torch.int)},
        {"a": leaf, ("a", "b"): leaf},
    ):
        with pytest.raises(ValueError, match="'a'"):
            kind.from_schema(bad, batch_size=[3], **redis_address)


def test_constructors(redis_address, reopen):
    store = TensorDictStore.from_dict(
        {"a": grid(2, 3)}, batch_dims=1, device="cpu", **redis_address
    )
    assert (store.batch_size, reopen(store).device) == ((2,), torch.device("cpu"))
    assert reopen(store, device="meta")[0]["a"].is_meta
    assert TensorDictStore.from_dict(sample(), **redis_address).names == ["row", None]
    lazy = LazyStackedTensorDictStore(count=2, stack_dim=1, inner_batch_size=[3], **redis_address)
    lazy["a"] = grid(3, 2)
    again = LazyStackedTensorDictStore.from_store(td_id=lazy.td_id, **redis_address)
    assert (again.stack_dim, again[:, 1]["a"].tolist()) == (1, [1, 3, 5])
    assert type(reopen(lazy)) is type(lazy.to_store(**redis_address)) is LazyStackedTensorDictStore

    refusals = {
        KeyError: lambda: TensorDictStore.from_store(td_id="absent", **redis_address),
        LookupError: lambda: type(lazy).from_store(td_id=store.td_id, **redis_address),
        TypeError: lambda: type(lazy).from_lazy_stack(sample(), **redis_address),
        IndexError: lambda: type(lazy)(count=2, stack_dim=2, inner_batch_size=[], **redis_address),
        NotImplementedError: lambda: type(lazy).from_dict({}),
        RuntimeError: lambda: setattr(lazy, "batch_size", [3]),
        ValueError: lambda: TensorDictStore(batch_size=[-1], **redis_address),
    }
    for error, action in refusals.items():
        with pytest.raises(error):
            action()


def test_an_identifier_that_is_taken(store, redis_address):
    place = {"td_id": store.td_id, **redis_address}
    assert plain(TensorDictStore(**place)) == plain(sample())
    with pytest.raises(ValueError, match="clear_redis"):
        TensorDictStore(batch_size=[9], **place)
    TensorDict(extra=grid(4, 3), batch_size=[4, 3]).to_store(**place)
    assert list(store.keys()) == [*sample().keys(), "extra"]
    smaller = store[:2]
    before = plain(store)
    for td in (smaller, store[:].zero_(), TensorDict(new=grid(4, 3), n={}, batch_size=[4, 3])):
        with pytest.raises(ValueError, match="overwrite=True"):
            td.to_store(**place)
    assert plain(store) == before
    smaller.to_store(overwrite=True, **place)
    assert plain(store[:]) == plain(smaller)


def test_clearing_leaves_no_key_and_a_handle_that_works(redis_address, reopen):
    client = raw_client(redis_address)
    for td in (sample(), ragged()):
        store = td.to_store(**redis_address)
        store["n"].clear_redis()
        assert not store["n"].keys()
        store.clear_redis()
        assert not client.keys(f"*{store.td_id}*")
        store["again"] = torch.ones(td.batch_size)
        assert (reopen(store).batch_size, list(store.keys())) == (td.batch_size, ["again"])


def test_a_nested_handle_follows_the_lock_and_outlives_its_container(store):
    nested = store["n"]
    with store.lock_():
        for refused in (nested.unlock_, store.clear_redis, lambda: nested.set("c", nested["b"])):
            with pytest.raises(RuntimeError, match="locked"):
                refused()
        nested.zero_()
    assert not nested.is_locked
    assert not store.pop("n")["b"].any()
    assert (nested.batch_size, list(nested.keys())) == ((4, 3, 2), [])
    with pytest.raises(KeyError, match="'n'"):
        nested["c"] = grid(4, 3, 2)


def test_what_the_pages_say_of_keys(store):
    with pytest.warns(FutureWarning):
        assert ("n", "b") in store.keys()
    assert "n" not in store.keys(leaves_only=True)
    with pytest.raises(NotImplementedError):
        store.rename_keys({"z": "y"})


def test_handles_survive_pickle(store):
    twin = pickle.loads(pickle.dumps(store["n"]))
    twin[0] = 9
    assert store["n", "b"][0].eq(9).all()
    twin.close()
    with pytest.raises(StoreError, match="closed"):
        twin["b"]
    copy.deepcopy(store)["z"] = grid(4, 3)
    assert store["z"].shape == (4, 3, 5)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_handles_survive_fork(store):
    def count(row):
        for _ in range(30):
            store.set_at_("z", store.get_at("z", row) + 1, row)

    child = multiprocessing.get_context("fork").Process(target=count, args=(0,))
    child.start()
    count(1)
    child.join(30)
    assert torch.equal(store["z"][:2], sample()["z"][:2] + 30)


def test_a_client_of_the_caller(redis_address):
    import redis.asyncio

    client = raw_client(redis_address)
    for given in (
        client,
        redis.asyncio.Redis(**redis_address),
        redis.Redis(protocol=2, **redis_address),
    ):
        store = TensorDictStore.from_tensordict(sample(), client=given)
        assert plain(pickle.loads(pickle.dumps(store))) == plain(store[:]) == plain(sample())
        store.close()
    assert client.ping()
    with pytest.raises(ValueError, match="decode_responses"):
        TensorDictStore(client=redis.Redis(decode_responses=True, **redis_address))
    with pytest.raises(TypeError, match="socket_timeout"):
        TensorDictStore(client=client, socket_timeout=1)
    with pytest.raises(TypeError, match="redis.Redis"):
        TensorDictStore(client="client", **redis_address)


def test_metadata_keeps_its_class_as_it_does_in_memory(redis_address, reopen):
    td = TensorDict(about=MetaData({"run": 1}), label="a", batch_size=[3])
    store = td.to_store(**redis_address)

    def assert_alike():
        other = reopen(store)
        for ours, theirs in [(other, td), (other[1:], td[1:]), (other.to_local(), td)]:
            for key in td.keys():
                assert type(ours.get(key)) is type(theirs.get(key))
                assert ours.get(key).tolist() == theirs.get(key).tolist()
        assert other.entry_class("about") is td.entry_class("about")

    assert type(store.get("about")) is MetaData
    for change in (
        lambda both: both.update_(TensorDict(about="other", batch_size=[3])),
        lambda both: both.set("label", MetaData("a")),
        lambda both: both.set("label", NonTensorData("a")),
        lambda both: both.__setitem__(0, TensorDict(about="first")),
    ):
        change(td)
        change(store)
        assert_alike()


@pytest.mark.parametrize("way", ["arithmetic", "apply"])
def test_an_operation_in_place_loses_no_write_of_another(redis_address, reopen, monkeypatch, way):
    store = TensorDict(x=torch.zeros(2), batch_size=[2]).to_store(**redis_address)
    other, fetch, rows = reopen(store), type(store._session).fetch, [5.0]

    def fetch_and_be_overtaken(*arguments):
        replies = fetch(*arguments)
        if rows:
            other.set_at_("x", rows.pop(), 0)
        return replies

    monkeypatch.setattr(type(store._session), "fetch", fetch_and_be_overtaken)
    store.add_(1) if way == "arithmetic" else store.apply_(lambda x: x + 1)
    assert other["x"].tolist() == [6, 1]


def test_a_level_can_be_replaced_by_what_is_read_from_it(redis_address):
    td = TensorDict({"n": {"x": torch.ones(2), "k": {"y": torch.ones(2)}}}, [2])
    store = td.to_store(**redis_address)
    for container in (td, store):
        container["n"] += 1
    assert plain(store) == plain(td)
    for container in (td, store):
        container["n"] = container["n", "k"]
    assert plain(store) == plain(td)
    for container in (td, store):
        container["n"] = {"old": container["n"]}
    assert plain(store) == plain(td)


def test_a_removed_level_is_not_copied_as_an_empty_one(store):
    level = store["n"]
    del store["n"]
    with pytest.raises(KeyError, match="no longer a container"):
        store["m"] = level
    assert "m" not in store.keys()
