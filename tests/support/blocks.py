"""Containers of every kind, and a view of them as plain values, for the tests of stored data."""

import json
import struct
import zlib

import torch

from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    is_non_tensor,
    lazy_stack,
)


class Pair(TensorClass):
    x: torch.Tensor
    label: str


class State(TypedTensorDict):
    x: torch.Tensor


def grid(*shape, dtype=torch.float32, start=0):
    return (torch.arange(torch.Size(shape).numel()) + start).reshape(shape).to(dtype)


def robot():
    arm = TensorDict({"pos": grid(2, 3, 2), "on": grid(2, 3, dtype=torch.bool)}, [2, 3])
    entries = {"id": grid(2, dtype=torch.uint8), "arm": arm, "t": grid(2, start=5), "u": grid(2)}
    return TensorDict(entries, [2], names=["env"])


def jagged(values, offsets, lengths=None, dim=1):
    lengths = None if lengths is None else torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(
        values, torch.tensor(offsets), lengths, jagged_dim=dim
    )


def every_dtype():
    names = "uint8 complex128 bool bfloat16 float16 float8_e4m3fn uint64 int16 complex64 float64"
    return TensorDict({name: grid(3, dtype=getattr(torch, name)) for name in names.split()}, [3])


def strided_views():
    z = torch.tensor([1 + 2j, 3 - 4j])
    leaves = {"t": grid(3, 2).t(), "wide": grid(1, 3).expand(2, 3), "step": grid(9)[1:2:3]}
    return TensorDict({**leaves, "conj": z.conj(), "neg": z.conj().imag})


def words(*shape):
    flat = NonTensorStack(*(f"w{at}" for at in range(torch.Size(shape).numel())))
    return flat.reshape(shape)


def row(start, width=1):
    return TensorDict({"a": grid(2, width, start=start), "n": {"b": grid(2, start=start)}}, [2])


# What the PyPI release can hold too.
COMMON = {
    "robot": robot,
    "dtypes": every_dtype,
    "strided": strided_views,
    "many": lambda: TensorDict({f"k{at}": grid(3, 2, start=at).t() for at in range(20)}, [2]),
    "empty": lambda: TensorDict({}, [3]),
    "no_elements": lambda: TensorDict(e=grid(0, 3), f=grid(0, 3), s=torch.tensor(1.5), n={}),
    "keys": lambda: TensorDict({key: grid(1) for key in ["", "a/b", '"', "日本", "cls", "\0"]}),
    "lazy": lambda: lazy_stack([row(0), row(5), row(9)], 1, stack_dim_name="t"),
    "lazy_unequal": lambda: lazy_stack([row(0), row(5, 2).set("extra", grid(2))]),
    "text": lambda: TensorDict(s="hé", a=grid(2), d=NonTensorData({"k": [1]}), batch_size=[2]),
    "column": lambda: TensorDict(s=words(2), m=words(2, 3), batch_size=[2]),
    "jagged": lambda: TensorDict(j=jagged(grid(3, 2), [0, 1, 3]), a=grid(2), batch_size=[2]),
    "jagged_holes": lambda: TensorDict(j=jagged(grid(5), [0, 2, 5], [1, 2]), batch_size=[2]),
    "jagged_last": lambda: TensorDict(j=jagged(grid(2, 3), [0, 1, 3], dim=2), batch_size=[2]),
}
OURS_ONLY = {
    "reserved_children": lambda: TensorDict({(key, "x"): grid(2) for key in ["leaves", "cls"]}),
    "reserved_prefix": lambda: TensorDict({"<NJT_VALUES>j": grid(2)}),
    "values": lambda: TensorDict(
        {"b": NonTensorData(b"\xff"), "t": NonTensorData((1, {2: {"$": (3,)}})), "m": MetaData(7)}
    ),
    "unbatched": lambda: TensorDict(u=UnbatchedTensor(grid(7)), a=grid(2), batch_size=[2]),
    "nested": lambda: TensorDict(
        a=grid(2), n=torch.nested.nested_tensor([grid(2, 3), grid(1, 2, start=7)]), batch_size=[2]
    ),
    "lazy_empty": lambda: TensorDict(s=LazyStackedTensorDict(batch_size=[2], stack_dim=1)),
}
OTHERS = {
    "lazy_in_lazy": lambda: lazy_stack([lazy_stack([row(0), row(1)], 1)] * 2),
    "lazy_ragged": lambda: TensorDict(s=lazy_stack([row(0), row(1)[:1]]), batch_size=[2]),
    "typed_children": lambda: TensorDict(
        p=Pair(x=grid(2), label="hi", batch_size=[2]), s=State(x=grid(2), batch_size=[2])
    ),
    "bare_column": lambda: words(3),
}
CONTAINERS = {**COMMON, **OURS_ONLY, **OTHERS}


def plain(entry):
    """Return all that must survive storage, in values that ``==`` compares exactly."""
    if isinstance(entry, torch.Tensor):
        if entry.is_nested:
            return [str(entry.layout), *map(plain, entry.unbind(0))]
        flat = entry.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().reshape(-1)
        raw = (
            flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            if len(flat)
            else flat
        )
        return [isinstance(entry, UnbatchedTensor), str(entry.dtype), [*entry.shape], raw.tolist()]
    head = [type(entry).__name__, [*entry.batch_size]]
    if is_non_tensor(entry):
        return [*head, repr(entry.tolist())]
    return [*head, [*entry.names], [[key, plain(child)] for key, child in entry._parts().items()]]


def one_storage(td):
    leaves = [leaf.values() if leaf.is_nested else leaf for leaf in td._leaves()]
    return len({leaf.untyped_storage().data_ptr() for leaf in leaves if leaf.numel()}) <= 1


def split_file(content):
    """Return the data, description and index of a file, by the manual's specification alone."""
    (length,) = struct.unpack("<q", content[-8:])
    start = len(content) - 8 - length
    index = content[start:-8]
    crc, version, size, magic = struct.unpack("<IIQ8s", content[start - 24 : start])
    text = content[start - 24 - size : start - 24]
    assert version in (1, 2)
    assert (magic, crc) == (b"\x89TDICT\r\n", zlib.crc32(text + index))
    assert index.endswith(b"\t\n\t\n")
    return content[: start - 24 - size], json.loads(text), index


def join_file(data, description, index, version=1, compact=True):
    text = json.dumps(description, separators=(",", ":") if compact else None).encode()
    footer = struct.pack("<IIQ8s", zlib.crc32(text + index), version, len(text), b"\x89TDICT\r\n")
    return data + text + footer + index + struct.pack("<q", len(index))


def pypi_file(data, index):
    text = json.dumps(index).encode()
    return data + text + struct.pack("<q", len(text))
