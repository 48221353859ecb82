"""Containers to store, and ways to compare them, for the tests of the memmap directory and HDF5."""

import itertools
import os
import signal
import sys
import traceback
import warnings

import pytest
import torch
from hypothesis import strategies as st

from tensordict import MetaData, NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor
from tensordict_consolidate.common.dtypes import as_bytes

_NAMES = "bool uint8 int16 uint64 float16 bfloat16 float32 float8_e4m3fn complex128"
DTYPES = [getattr(torch, name) for name in _NAMES.split()]
ODD_KEYS = [
    *["", ".", "..", "../up", "a/b", "a%2Fb", "a b", "a\0b", "日本", "\ud800", "A", "a", "k" * 300],
    *["shape", "shape~1", "device", "_type", "_names", "_class", "_format_version", "meta.json"],
    *["a.memmap", "a.shape", "__tensordict__", "_tensordict", "%next", "%key:a", "type", "0"],
]


def content(value):
    """Everything that must survive a round trip, as plain values. Tensors compare bit for bit."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return [str(value.layout), *[content(row) for row in value.unbind(0)]]
        kind = isinstance(value, UnbatchedTensor)
        return kind, value.dtype, tuple(value.shape), bytes(as_bytes(value).tolist())
    if isinstance(value, (NonTensorData, MetaData, NonTensorStack)):
        return type(value).__name__, tuple(value.batch_size), repr(value.tolist())
    if hasattr(value, "tensordicts"):
        return value.stack_dim, value.names, [content(member) for member in value.tensordicts]
    entries = [(key, content(entry)) for key, entry in value._entries().items()]
    return tuple(value.batch_size), value.names, entries


def rows(count=4, start=0):
    ramp = torch.arange(start, start + count, dtype=torch.float32)
    return TensorDict({"a": ramp, "n": {"b": ramp[:, None].repeat(1, 2) + 10}}, [count])


def random_tensor(shape, dtype, seed):
    if dtype is torch.bool:
        return random_tensor(shape, torch.uint8, seed) > 127
    count = torch.Size(shape).numel() * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    raw = torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed))
    return raw.to(torch.uint8).view(dtype).view(shape)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=2)
    ),
    max_leaves=3,
)
_SIZES = st.lists(st.integers(0, 3), max_size=2)


@st.composite
def trees(draw, parent=(), depth=0):
    size = (*parent, *draw(_SIZES))[:3]
    td = TensorDict(batch_size=size)
    for key in draw(
        st.lists(st.sampled_from(ODD_KEYS) | st.text(max_size=3), max_size=4, unique=True)
    ):
        kind = draw(st.sampled_from(["tensor", "tensor", "shared", "column", "tree"]))
        if kind == "tree" and depth < 2:
            value = draw(trees(size, depth + 1))
        elif kind == "shared":
            value = draw(st.sampled_from([NonTensorData, MetaData]))(draw(VALUES), batch_size=size)
        elif kind == "column" and size:
            count = torch.Size(size).numel()
            cells = draw(st.lists(VALUES, min_size=count, max_size=count))
            value = NonTensorStack._of(cells, torch.Size(size))
        else:
            shape = (*size, *draw(_SIZES))
            value = random_tensor(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 9)))
        td.set(key, value)
    if size and not depth and draw(st.booleans()):
        td.names = ["row", *[None] * (len(size) - 1)]
    return td


def in_fork(action):
    """Run ``action`` in a copy of this process, and return its exit code: 0 if it returned."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        code = 1
        try:
            signal.alarm(120)
            action()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_at_call(number):
    """Kill this process just before its nth change to the file system."""
    calls = itertools.count()
    changes = {"open", "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.truncate"}

    def hook(event, args):
        if event in changes and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
