"""Builds the same content in every container, so that one test holds them all to one contract."""

import functools
import itertools

import pytest
import torch

import tensordict
from support.sqlite_backend import SqliteTensorDict
from tensordict import TensorDict, is_non_tensor, is_tensor_collection
from tensordict_core import IndexView

IN_MEMORY = ["dense", "lazy", "lazy_last", "view", "typed", "typed_lazy", "tensorclass", "params"]
PACKED = ["consolidated", "memmap"]
BLOCKS = ["unread_block", "partly_read_block", "read_block", "cloned_block", "columns"]
BLOCKS += ["shared_block"]
REMOTE = ["h5", "zarr", "sqlite", "store", "lazy_store"]
KINDS = IN_MEMORY + PACKED + REMOTE
# Their keys are fixed: by a lock, or by the fields of a class.
FIXED_KEYS = ["consolidated", "memmap", "tensorclass"]

_serial = itertools.count()


def grid(*shape, start=0.0):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape) + start


def sample(*size, start=0.0, **options):
    """Three leaves on three levels, of which the deepest has one more batch dimension."""
    deep = TensorDict({"z": grid(*size, 2, 2, start=start + 200)}, [*size, 2])
    return TensorDict(
        {"x": grid(*size, start=start), "n": {"y": grid(*size, 5, start=start + 100), "d": deep}},
        size,
        **options,
    )


def _lazy(td, dim):
    if not td.batch_size or not td.batch_size[dim]:
        pytest.skip("a lazy stack needs a row to stack")
    return td.clone().to_lazystack(dim).clone()


def _typed_class(base, td):
    return _class_with(base, tuple(td.keys()))


@functools.cache
def _class_with(base, keys):
    return type("Record", (base,), {"__annotations__": dict.fromkeys(keys, object)})


def build(kind, td, folder=None, redis_address=None):
    """Return a copy of a dense tensordict in the container of that kind."""
    td = td.clone()
    if kind == "dense":
        return td
    if kind in ("lazy", "lazy_last"):
        return _lazy(td, 0 if kind == "lazy" else -1)
    if kind == "view":
        return IndexView(torch.stack([td, td]), 1)
    if kind in ("typed", "typed_lazy"):
        source = td if kind == "typed" else _lazy(td, 0)
        return _typed_class(tensordict.TypedTensorDict, td).from_tensordict(source)
    if kind == "tensorclass":
        return _typed_class(tensordict.TensorClass, td).from_tensordict(td)
    if kind == "params":
        return tensordict.TensorDictParams(td, no_convert=True)
    if kind in ("consolidated", "unread_block"):
        return td.consolidate()
    if kind in ("partly_read_block", "read_block"):
        block = TensorDict.from_bytes(td.to_bytes())
        keys = list(td.keys(True, True))
        for key in keys[::2] if kind == "partly_read_block" else ():
            block.get(key)
        return block if kind == "partly_read_block" else block.apply_(lambda leaf: leaf)
    if kind == "cloned_block":
        return td.consolidate().clone()
    if kind == "columns":
        td.consolidate(path := folder / f"block{next(_serial)}.td", portable=False)
        return tensordict.from_consolidated(path)
    if kind == "shared_block":
        return td.consolidate(share_memory=True)
    if kind == "consolidated_file":
        return td.consolidate(folder / f"block{next(_serial)}.td")
    if kind == "shared":
        return td.share_memory_()
    if kind == "memmap":
        return td.memmap(folder / f"memmap{next(_serial)}")
    if kind == "h5":
        return td.to_h5(folder / f"data{next(_serial)}.h5")
    if kind == "zarr":
        return td.to_zarr(folder / f"data{next(_serial)}.zarr")
    if kind == "sqlite":
        return SqliteTensorDict(td.batch_size).update(td)
    if kind == "store":
        return tensordict.TensorDictStore.from_tensordict(td, **redis_address)
    assert kind == "lazy_store"
    return tensordict.LazyStackedTensorDictStore.from_lazy_stack(_lazy(td, 0), **redis_address)


def _maker(request, folder):
    kind = request.param
    address = request.getfixturevalue("redis_address") if "store" in kind else None
    opened = []

    def make(td):
        opened.append(build(kind, td, folder, address))
        return opened[-1]

    make.kind = kind
    yield make
    if kind in ("h5", "zarr"):
        for handle in opened:
            handle.close()


@pytest.fixture(params=KINDS)
def make(request, tmp_path):
    """``make(td)`` gives a copy of ``td`` in each container in turn; ``make.kind`` says which."""
    yield from _maker(request, tmp_path)


@pytest.fixture(params=IN_MEMORY)
def make_in_memory(request, tmp_path):
    yield from _maker(request, tmp_path)


@pytest.fixture(params=[kind for kind in KINDS if kind not in FIXED_KEYS])
def make_open(request, tmp_path):
    """As ``make``, for the containers that take any new key."""
    yield from _maker(request, tmp_path)


def contents(td, prefix=()):
    """Return every leaf by its path: tensors as they are, and objects as nested lists."""
    found = {}
    for key, value in td._entries().items():
        if is_non_tensor(value):
            found[(*prefix, key)] = value.tolist()
        elif is_tensor_collection(value):
            found.update(contents(value, (*prefix, key)))
        else:
            found[(*prefix, key)] = value
    return found


def assert_holds(td, expected):
    """Check ``td`` against a tensordict, or against a dictionary such as ``contents`` gives."""
    if is_tensor_collection(expected):
        assert td.batch_size == expected.batch_size
        expected = contents(expected)
    found = contents(td)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                found[key], value, equal_nan=True, msg=lambda m, k=key: f"{k}: {m}"
            )
        else:
            assert found[key] == value, key
