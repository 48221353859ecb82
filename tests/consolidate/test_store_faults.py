"""A server that dies, stalls, fills up or holds bad data gives a clear error, never wrong data."""

import fractions
import pickle
import signal
import sys
import traceback

import pytest
import torch

from support.stores import grid, plain, ragged, raw_client, sample
from tensordict_consolidate.common.errors import FormatError, PickleRefusedError
from tensordict_consolidate.store import StoreError, StoreUnavailableError, TensorDictStore
from tensordict_core import TensorDict


def test_a_handle_works_again_once_a_dead_server_is_back(own_redis):
    server = own_redis()
    store = sample().to_store(**server.address)
    raw_client(server.address).save()
    server.stop()
    for action in (lambda: store.get("z", None), lambda: store[0], lambda: store.set("s", "x")):
        with pytest.raises(StoreUnavailableError, match=str(server.address["port"])):
            action()
    server.start()
    assert plain(store) == plain(sample())

    server.stop()
    (server.folder / "dump.rdb").unlink()
    server.start()
    assert list(store.keys()) == []
    store[0] = {"z": grid(3)}
    assert TensorDictStore.from_store(td_id=store.td_id, **server.address)["z"].shape == (4, 3)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_stalled_server_times_out_and_its_late_reply_is_not_taken(own_redis):
    server = own_redis()
    store = sample().to_store(socket_timeout=0.5, **server.address)
    schema = {"x": ([2**25], torch.uint8)}
    large = TensorDictStore.from_schema(schema, socket_timeout=0.5, **server.address)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreUnavailableError, match=r"0\.5 s"):
        store[0]
    with pytest.raises(StoreUnavailableError, match=r"1\.5 s"):
        large["x"]
    server.process.send_signal(signal.SIGCONT)
    assert plain(store[1]) == plain(sample()[1])


def test_a_full_server_refuses_by_name_and_keeps_the_old_entries(own_redis):
    server = own_redis("--maxmemory", "8mb")
    store = sample().to_store(**server.address)
    with pytest.raises(StoreError, match=r"'huge'.*memory"):
        store.update({"z": grid(4, 3), "huge": torch.zeros(4, 3, 400_000)})
    assert plain(store) == plain(sample())
    assert not raw_client(server.address).keys("*upload*")


def test_a_limit_that_the_server_keeps_secret_refuses_by_name(own_redis):
    server = own_redis("--proto-max-bulk-len", "1mb", "--rename-command", "CONFIG", "")
    with pytest.raises(StoreError, match=r"'big'.*maximum allowed size"):
        TensorDictStore.from_schema({"big": ([2**21], torch.uint8)}, **server.address)


def test_the_password_shows_nowhere(own_redis, tmp_path_factory):
    secret, wrong = "open" + "sesame", "shut" + "sesame"
    socket = tmp_path_factory.mktemp("s") / "s"
    server = own_redis(
        "--requirepass", secret, "--unixsocket", socket, "--proto-max-bulk-len", "1mb"
    )
    store = sample().to_store(password=secret, **server.address)
    by_socket = TensorDictStore(td_id=store.td_id, unix_socket_path=socket, password=secret)
    assert plain(pickle.loads(pickle.dumps(by_socket))) == plain(sample())
    texts = [repr(store), str(store["n"]), repr(vars(store))]
    failures = [
        lambda: TensorDictStore(password=wrong, **server.address),
        lambda: TensorDictStore.from_store(td_id="absent", password=secret, **server.address),
        lambda: TensorDictStore(host=f"redis://:{secret}@127.0.0.1", port=server.address["port"]),
        lambda: store.set("long", "x" * 2**21),
        lambda: (server.stop(), store["z"]),
    ]
    for failure in failures:
        with pytest.raises((StoreError, KeyError, ValueError, TypeError)) as caught:
            failure()
        texts += traceback.format_exception(caught.value)
    assert "sesame" not in "".join(texts)


def test_pickles_are_written_and_read_on_request_only(redis_address):
    third = fractions.Fraction(1, 3)
    store = TensorDictStore(batch_size=[2], **redis_address)
    with pytest.raises(TypeError, match="'ours'"):
        store.set_non_tensor("ours", third)
    trusting = TensorDictStore.from_store(td_id=store.td_id, allow_pickle=True, **redis_address)
    trusting.set_non_tensor("ours", third)
    client, prefix = raw_client(redis_address), f"tensordict:{{{store.td_id}}}:"
    client.sadd(prefix + "__keys__", "theirs")
    client.hset(prefix + "m:theirs", mapping={"is_non_tensor": 1, "encoding": "pickle"})
    client.set(prefix + "d:theirs", pickle.dumps(third))
    for key in ("ours", "theirs"):
        assert trusting[key] == third
        with pytest.raises(PickleRefusedError, match=key):
            store[key]
    client.set(prefix + "d:theirs", pickle.dumps(third)[:-5])
    with pytest.raises(FormatError, match="'theirs'.*pickle does not load"):
        trusting["theirs"]


def test_a_class_that_the_server_names_is_not_imported(redis_address, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    store = sample().to_store(**redis_address)
    raw_client(redis_address).set(f"tensordict:{{{store.td_id}}}:__tensorclass__", "planted.Thing")
    with pytest.warns(UserWarning, match="planted.Thing"):
        opened = TensorDictStore.from_store(td_id=store.td_id, **redis_address)
    assert type(opened) is TensorDictStore
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("z", ("SET", "d:z", "short")),
        ("z", ("DEL", "d:z")),
        ("z", ("DEL", "m:z")),
        ("z", ("HSET", "m:z", "dtype", "os.system")),
        ("z", ("HSET", "m:z", "shape", "[4, 3, -1]")),
        ("z", ("HSET", "m:z", "shape", "[3, 4, 5]")),
        ("z", ("HSET", "m:z", "shape", "[4, 3, 1000000000000]")),
        ("z", ("HSET", "m:z", "page", "7", "tag", "")),
        ("s", ("DEL", "d:s")),
        ("s", ("SET", "d:s", "{")),
        ("s", ("HSET", "m:s", "encoding", "marshal")),
        ("s", ("HSET", "m:s", "encoding", "json_array")),
    ],
)
def test_a_damaged_entry_is_refused_and_can_be_replaced(redis_address, key, damage):
    store = sample().to_store(**redis_address)
    command, name, *rest = damage
    raw_client(redis_address).execute_command(
        command, f"tensordict:{{{store.td_id}}}:{name}", *rest
    )
    for read in (lambda: store[key], lambda: store[[3, 1]]):
        with pytest.raises(FormatError, match=store.td_id):
            read()
    assert torch.equal(store["n", "b"], sample()["n", "b"])
    store[key] = sample().get(key)
    assert plain(store.select(key)) == plain(sample().select(key))


@pytest.mark.parametrize(
    "damage",
    [
        ("SET", "__count__", "many"),
        ("SET", "__stack_dim__", "5"),
        ("SET", "__device__", "abacus"),
        ("HSET", "__nodes__", '["n"]', "[]"),
        ("HSET", "m:a", "key", "[]"),
        ("HSET", "m:a", "shape", "[]"),
        ("HSET", "m:n.h", "shapes", "[[2, 1]]"),
    ],
)
def test_a_damaged_layout_is_refused(redis_address, damage):
    td_id = ragged().to_store(**redis_address).td_id
    command, name, *rest = damage
    raw_client(redis_address).execute_command(command, f"tensordict:{{{td_id}}}:{name}", *rest)
    with pytest.raises(FormatError):
        TensorDictStore.from_store(td_id=td_id, **redis_address).to_local()


def test_rows_are_not_written_into_an_evicted_leaf(redis_address):
    store = sample().to_store(**redis_address)
    raw_client(redis_address).delete(f"tensordict:{{{store.td_id}}}:d:z")
    with pytest.raises(StoreError, match="'z'"):
        store[3] = 1
    assert torch.equal(store["n", "b"], sample()["n", "b"])


def test_tensors_that_are_not_plain_bytes_are_refused_by_name(redis_address):
    jagged = torch.nested.nested_tensor([grid(1), grid(2)], layout=torch.jagged)
    for leaf in (jagged, grid(2).to_sparse(), grid(2).to("meta")):
        with pytest.raises(TypeError, match="'odd'"):
            TensorDict(odd=leaf, batch_size=[2]).to_store(**redis_address)
