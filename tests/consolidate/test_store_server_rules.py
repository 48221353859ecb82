"""The store under what Redis itself documents: memory limits, eviction, rights and credentials."""

import io
import json
import pickle
import traceback

import pytest
import torch

from support.redis_server import RedisServer
from support.stores import grid, plain, ragged, raw_client, sample
from tensordict_consolidate import (
    LazyStackedTensorDictStore,
    StoreError,
    TensorDictStore,
    TruncatedError,
)
from tensordict_consolidate.common.errors import FormatError
from tensordict_core import IndexView, NonTensorStack, TensorDict
from tensordict_typed import TensorClass

redis = pytest.importorskip("redis")
SECRET = "open" + "sesame"


class Shot(TensorClass):
    x: torch.Tensor


def content(td):
    return [plain(row) for row in td.unbind(0)], td.names, td.device, type(td)


def test_a_full_server_is_read_and_emptied_but_takes_no_more(own_redis):
    address = own_redis().address
    words = NonTensorStack(*map(str, range(9000)))
    td = TensorDict(obs=grid(9000, 8), word=words, tag="all", batch_size=[9000])
    store, client = td.to_store(**address), raw_client(address)
    client.config_set("maxmemory", 1)
    other = TensorDictStore.from_store(td_id=store.td_id, **address)
    assert plain(other) == plain(td)
    assert plain(other[[8000, 3]]) == plain(td[[8000, 3]])
    for key, value in {"obs": grid(9000), "tag": "new", "more": grid(9000)}.items():
        with pytest.raises(StoreError, match="nothing changed.*memory"):
            store[key] = value
    assert plain(store) == plain(td)
    del store["tag"]
    assert plain(other[:]) == plain(td.exclude("tag"))
    store.clear_redis()
    assert not client.keys()


def with_a_class():
    return sample().set("shot", Shot(x=grid(4, 3), batch_size=[4, 3])).set("empty", {}).to("cpu")


@pytest.mark.parametrize("make", [with_a_class, ragged, lambda: Shot(x=grid(2), batch_size=[2])])
def test_an_evicted_key_is_made_up_for_or_noticed(redis_address, make):
    td_id, client = make().to_store(**redis_address).td_id, raw_client(redis_address)

    def read():
        return content(TensorDictStore.from_store(td_id=td_id, **redis_address)[:])

    whole, prefix = read(), f"tensordict:{{{td_id}}}:".encode()
    for key in client.keys(prefix + b"*"):
        name, saved = key.removeprefix(prefix), client.dump(key)
        client.delete(key)
        is_empty_tensor = name == b"d:none"
        if (name.startswith(b"__") and name != b"__keys__") or is_empty_tensor or b":idx" in name:
            assert read() == whole, name
        else:
            with pytest.raises(FormatError, match=td_id):
                read()
        client.restore(key, 0, saved)


def test_rows_of_objects_that_were_evicted_are_neither_read_nor_added_to(redis_address):
    store = sample().to_store(**redis_address)
    store[0] = {"s": "first"}
    for key in ("s", "w"):
        raw_client(redis_address).delete(f"tensordict:{{{store.td_id}}}:o:{key}")
        with pytest.raises(StoreError, match=f"'{key}'"):
            store[1] = {"z": torch.zeros(3, 5), key: "new"}
        with pytest.raises(TruncatedError, match=f"'{key}'"):
            store[key]
        store[key] = sample().get(key)
    assert plain(store) == plain(sample())


@pytest.mark.parametrize("way", ["clear", "overwrite"])
def test_a_store_that_lost_its_list_of_entries_can_be_made_anew(redis_address, way):
    place, client = {"td_id": f"[{way}]*", **redis_address}, raw_client(redis_address)
    store, neighbour = (
        sample().to_store(**place),
        sample().to_store(td_id="c", **redis_address, overwrite=True),
    )
    client.delete(f"tensordict:{{{store.td_id}}}:__keys__")
    for call in (
        store.to_local,
        lambda: store.set("z", grid(4, 3)),
        lambda: TensorDictStore(**place),
    ):
        with pytest.raises(TruncatedError, match="overwrite=True"):
            call()
    if way == "clear":
        store.clear_redis()
    new = TensorDict(a=grid(2), batch_size=[2])
    assert plain(new.to_store(overwrite=way == "overwrite", **place)) == plain(new)
    assert not client.exists(f"tensordict:{{{store.td_id}}}:d:z")
    assert plain(neighbour) == plain(sample())


WRITES = [
    lambda td: td.set("z", grid(4, 3, 2)),
    lambda td: td.update({"w": "one", "big": grid(4, 3, 9000), "n": {"c": grid(4, 3, 2)}}),
    lambda td: td.__setitem__(1, {"z": grid(3, 5) + 7, "s": "other", "w": "word"}),
    lambda td: td.__delitem__("n"),
]
COMMANDS = "append del hdel hset persist rename sadd set setrange srem"


@pytest.mark.parametrize("command", COMMANDS.split())
def test_a_write_that_needs_a_forbidden_command_changes_nothing(redis_address, command):
    client, refusals = raw_client(redis_address), 0
    client.execute_command("ACL SETUSER", command, "on", f">{SECRET}", "~*", "+@all", f"-{command}")
    for write in WRITES:
        td, store = sample(), sample().to_store(**redis_address)
        login = {"username": command, "password": SECRET, **redis_address}
        try:
            write(TensorDictStore.from_store(td_id=store.td_id, **login))
            write(td)
        except StoreError:
            refusals += 1
        assert plain(TensorDictStore.from_store(td_id=store.td_id, **redis_address)) == plain(td)
    assert refusals


def test_a_user_who_may_only_read(redis_address):
    rights = ["on", f">{SECRET}", "~*", "+@read", "+@connection", "+eval"]
    raw_client(redis_address).execute_command("ACL SETUSER", "reader", *rights)
    td_id = sample().to_store(**redis_address).td_id
    login = {"username": "reader", "password": SECRET, **redis_address}
    assert plain(TensorDictStore.from_store(td_id=td_id, **login)) == plain(sample())


def test_a_pickle_keeps_the_credential_provider(own_redis):
    address = own_redis("--requirepass", SECRET).address
    login = {"credential_provider": redis.UsernamePasswordCredentialProvider("default", SECRET)}
    for options in (
        {**login, **address},
        {"client": redis.Redis(**login, **address)},
        {"connection_pool": redis.ConnectionPool(**login, **address), **address},
    ):
        assert plain(pickle.loads(pickle.dumps(sample().to_store(**options)))[:]) == plain(sample())


def test_a_server_that_repeats_the_login_does_not_reveal_it(own_redis):
    address = own_redis("--rename-command", "AUTH", "").address
    provider = redis.UsernamePasswordCredentialProvider("default", SECRET)
    with pytest.raises(StoreError, match="unknown command") as caught:
        TensorDictStore(credential_provider=provider, protocol=2, **address)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_client_of_a_sentinel_works_and_is_not_pickled(redis_address, tmp_path):

    settings = tmp_path / "sentinel.conf"
    settings.write_text("sentinel monitor runs {host} {port} 1\n".format(**redis_address))
    with RedisServer(tmp_path, sentinel=settings) as watcher:
        sentinel = redis.Sentinel([tuple(watcher.address.values())])
        store = sample().to_store(client=sentinel.master_for("runs"))
        assert plain(store) == plain(sample())
        with pytest.raises(TypeError, match="service 'runs'.*from_store"):
            pickle.dumps(store)
        with pytest.raises(StoreError, match="service 'absent'") as caught:
            sample().to_store(client=sentinel.master_for("absent", password=SECRET))
        assert SECRET not in str(caught.value)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_checkpoint_holds_the_values_and_no_way_to_the_server(own_redis, protocol):
    address = own_redis("--requirepass", SECRET).address | {"password": SECRET}
    store, lazy = sample().to_store(**address), ragged().to_store(**address)
    parts = {
        "store": (store, sample()),
        "nested": (store["n"], sample()["n"]),
        "view": (IndexView(store, 1), sample()[1]),
        "member": (lazy[1], ragged()[1]),
        "typed": (Shot.from_tensordict(Shot(x=grid(2)).to_store(**address)), Shot(x=grid(2))),
    }
    file, state = io.BytesIO(), store.state_dict()
    torch.save(
        [state, {name: pair[0] for name, pair in parts.items()}], file, pickle_protocol=protocol
    )
    store.zero_()
    for trace in (SECRET, address["host"], store.td_id):
        assert trace.encode() not in file.getvalue()
    file.seek(0)
    state, loaded = torch.load(file, weights_only=protocol == 2)
    assert torch.equal(state["z"], sample()["z"])
    for name, (_, expected) in parts.items():
        assert plain(loaded[name]) == plain(expected), name


@pytest.mark.parametrize("kind", [TensorDictStore, LazyStackedTensorDictStore])
def test_from_schema_again_keeps_the_rows(redis_address, kind):
    schema = {"a": ([2], torch.int), "n": {"b": ([], torch.float)}}
    store = kind.from_schema(schema, batch_size=[3], **redis_address)
    store[1] = {"a": torch.tensor([1, 2]), ("n", "b"): 3.0}
    store.names = ["row"]
    place, before = {"td_id": store.td_id, **redis_address}, store.to_local()
    assert plain(kind.from_schema(schema, batch_size=[3], **place)) == plain(before)
    for key, other, size in [
        ("'a'", {"new": ([], torch.int), "a": ([2], torch.long)}, 3),
        ("'a'", {"a": ([3], torch.int)}, 3),
        ("'a'", {("a", "below"): ([], torch.int)}, 3),
        ("'n'", {"n": ([], torch.int)}, 3),
        ("batch size", schema, 4),
    ]:
        with pytest.raises(ValueError, match=f"{key}.*overwrite=True"):
            kind.from_schema(other, batch_size=[size], **place)
        assert plain(store[:]) == plain(before)
    kind.from_schema({**schema, ("n", "c"): ([], torch.float)}, batch_size=[3], **place)
    assert plain(store[:]) == plain(before.set(("n", "c"), torch.zeros(3)))
    fresh = kind.from_schema(schema, batch_size=[3], overwrite=True, **place)
    assert not fresh.to_local().any()


def test_a_store_with_no_backup_and_no_marks_opens_and_takes_writes(redis_address):
    """Such are the stores of tensordict-consolidate 0.1.0."""
    client, prefix = raw_client(redis_address), "tensordict:{first release}:"
    record = {"is_non_tensor": 1, "encoding": "rows", "base": "json", "shape": "[3]", "order": 1}
    client.mset({prefix + "__batch_size__": "[3]", prefix + "__version__": "a" * 32})
    client.sadd(prefix + "__keys__", "n.w")
    client.hset(prefix + "m:n.w", mapping={**record, "key": '["n", "w"]'})
    client.set(prefix + "d:n.w", "null")
    client.hset(prefix + "o:n.w", mapping={0: '"a"', 2: '"c"'})
    branch = {"batch_size": [3], "names": ["row"], "typed": None, "order": 1}
    client.hset(prefix + "__nodes__", '["n"]', json.dumps(branch))
    store = TensorDictStore.from_store(td_id="first release", **redis_address)
    assert (store["n", "w"], store["n"].names) == (["a", None, "c"], ["row"])
    store[1] = {("n", "w"): "b", "x": 1.0}
    assert (store["n", "w"], store["x"].tolist()) == (["a", "b", "c"], [0, 1, 0])
