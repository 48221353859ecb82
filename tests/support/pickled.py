"""One sample of each container, leaf class and module, for every release to pickle.

Run in an empty folder with a release on the path, ``python -m support.pickled write ARCHIVE`` makes
the archive of that release for ``tests/core/frozen``, and ``read`` prints how its samples load. The
samples use only documented names, so the PyPI release can write them too.
"""

import contextlib
import io
import json
import os
import pickle
import pickletools
import struct
import sys
import traceback
import zipfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

import tensordict as td
import tensordict.nn.distributions
from tensordict import MetaData, NonTensorData, NonTensorStack, TensorDict, lazy_stack

# Stands for the folder in which the samples were made, in those that refer to a file.
FOLDER = "$FOLDER"


@td.tensorclass
class Shot:
    x: torch.Tensor
    label: str


class Point(td.TensorClass):
    x: torch.Tensor
    note: str | None = None


class Pose(td.TypedTensorDict):
    x: torch.Tensor


class Tagged(TensorDict):
    pass


def grid(*shape, dtype=torch.float32):
    return torch.arange(1, torch.Size(shape).numel() + 1).view(shape).to(dtype)


def plain():
    entries = {"x": grid(2, 3), "n": {"i": grid(2, dtype=torch.int64)}}
    return TensorDict(entries, [2], names=["time"])


def text():
    return TensorDict(x=grid(2), one="ünï", each=NonTensorStack("a", "b"), batch_size=[2])


def holding(leaf):
    return TensorDict(leaf=leaf, batch_size=[2])


def ragged(layout=torch.jagged):
    return holding(torch.nested.nested_tensor([grid(3), grid(1)], layout=layout))


def uneven():
    return lazy_stack([TensorDict(x=grid(1)), TensorDict(x=grid(2), y=grid(1))])


def shot():
    return Shot(x=grid(2), label="dusk", batch_size=[2])


def views():
    whole = grid(2, 4)
    return TensorDict(whole=whole, part=whole[:, 1:], batch_size=[2])


def float8():
    return holding(grid(2, dtype=torch.float8_e4m3fn))


# Each takes the name of a file or folder that it may create.
CONTAINERS = {
    "plain": lambda path: plain(),
    "locked": lambda path: plain().to("cpu").lock_(),
    "text": lambda path: text(),
    "metadata": lambda path: TensorDict(about=MetaData("a"), count=MetaData[int](3)),
    "object": lambda path: NonTensorData("a", batch_size=[2]),
    "column": lambda path: NonTensorStack("a", "b"),
    "linked_list": lambda path: text()["each"],
    "lazy": lambda path: uneven(),
    "lazy_typed": lambda path: lazy_stack([shot(), shot()]),
    "view": lambda path: plain()._get_sub_tensordict(1),
    "tensorclass": lambda path: shot(),
    "tensorclass_base": lambda path: Point(x=grid(2), batch_size=[2]),
    "typed": lambda path: holding(Pose(x=grid(2), batch_size=[2])),
    "subclass": lambda path: Tagged(x=grid(2)),
    "params": lambda path: td.TensorDictParams(plain()),
    "module_tree": lambda path: TensorDict.from_module(nn.BatchNorm1d(2)),
    "jagged": lambda path: ragged(),
    "nested": lambda path: ragged(torch.strided),
    "unbatched": lambda path: holding(td.UnbatchedTensor(grid(3))),
    "unbatched_leaf": lambda path: td.UnbatchedTensor(grid(3)),
    "views": lambda path: views(),
    "shared": lambda path: text().share_memory_(),
    "typed_root": lambda path: Pose(x=grid(2), batch_size=[2]),
    "lazy_empty": lambda path: td.LazyStackedTensorDict(stack_dim=0, batch_size=[2]),
    "block_tensorclass": lambda path: shot().consolidate(),
    "block": lambda path: plain().consolidate(),
    "block_text": lambda path: text().consolidate(),
    "block_lazy": lambda path: uneven().consolidate(),
    "block_jagged": lambda path: ragged().consolidate(),
    "block_typed": lambda path: holding(shot()).consolidate(),
    "block_file": lambda path: plain().consolidate(path),
    "block_float8_leaf": lambda path: float8().consolidate(path)["leaf"],
    "memmap": lambda path: plain().memmap(path),
    "memmap_text": lambda path: text().memmap(path),
    "memmap_text_rows": lambda path: text().memmap(path)[1:],
    "memmap_leaf": lambda path: plain().memmap(path)["x"][1:],
    "memmap_nested": lambda path: ragged(torch.strided).memmap(path),
    "memmap_state": lambda path: plain().memmap(path).state_dict(),
    "state": lambda path: text().state_dict(),
    "h5": lambda path: plain().to_h5(path),
}


def linear():
    layer = nn.Linear(2, 4)
    layer.load_state_dict({"weight": grid(4, 2) / 8, "bias": grid(4) / 8})
    return td.nn.TensorDictModule(layer, ["x"], ["h"])


def split_in_two():
    return td.nn.TensorDictModule(td.nn.NormalParamExtractor(), ["h"], ["loc", "scale"])


def policy(distribution, **options):
    keys = options.pop("in_keys", ["loc", "scale"])
    last = td.nn.ProbabilisticTensorDictModule(
        keys, ["a"], distribution_class=distribution, return_log_prob=True, **options
    )
    return td.nn.ProbabilisticTensorDictSequential(linear(), split_in_two(), last)


def ensemble():
    module = td.nn.EnsembleModule(linear(), 2)
    module.params_td.data.fill_("module", 0.5)
    return module


def doubled(data):
    return data.set("y", data["x"] * 2)


MODULES = {
    "module": linear,
    "selected_keys": lambda: td.nn.TensorDictSequential(linear(), split_in_two()).select_out_keys(
        "loc"
    ),
    "selected_outputs": lambda: td.nn.TensorDictModule(
        td.nn.NormalParamExtractor(), ["x"], ["loc", "scale"]
    ).select_out_keys("scale"),
    "named_inputs": lambda: td.nn.TensorDictModule(
        torch.sub, {"other": "x", "input": "x"}, ["y"], out_to_in_map=True
    ),
    "log_prob_key": lambda: policy(torch.distributions.Normal, log_prob_key="score", generator=3),
    "named_sequence": lambda: td.nn.TensorDictSequential({"one": linear(), "two": split_in_two()}),
    "normal": lambda: policy(torch.distributions.Normal),
    "one_hot": lambda: policy(td.nn.OneHotCategorical, in_keys={"logits": "h"}),
    "delta": lambda: policy(td.nn.distributions.Delta, in_keys={"param": "h"}),
    "truncated": lambda: policy(td.nn.TruncatedNormal, distribution_kwargs={"a": -9.0, "b": 9.0}),
    "scale": lambda: td.nn.TensorDictModule(
        td.nn.AddStateIndependentNormalScale(2), ["x"], ["loc", "scale"]
    ),
    "ensemble": ensemble,
    "wrap": lambda: td.nn.WrapModule(doubled, in_keys=["x"], out_keys=["y"]),
    "wrapper": lambda: td.nn.TensorDictModuleWrapper(linear()),
}
SAMPLES = CONTAINERS | {name: lambda path, make=make: make() for name, make in MODULES.items()}


def facts(value):
    """What must survive, as plain values. For a module, that is what it computes."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return [str(value.layout), *[facts(row) for row in value.unbind(0)]]
        kind = isinstance(value, td.UnbatchedTensor), isinstance(value, nn.Parameter)
        return kind, value.dtype, value.double().tolist()
    if isinstance(value, (NonTensorData, MetaData, NonTensorStack)):
        return tuple(value.batch_size), value.tolist()
    if td.is_tensor_collection(value):
        kind = type(value).__module__ == __name__ or isinstance(value, nn.Module)
        members = getattr(value, "tensordicts", None)
        entries = {key: value.get(key) for key in value.keys()} if members is None else members
        return kind and type(value).__name__, tuple(value.batch_size), value.names, facts(entries)
    if isinstance(value, nn.Module):
        torch.manual_seed(0)
        with td.nn.set_interaction_type("random"):
            result = value(TensorDict(x=grid(3, 2) / 4, batch_size=[3]))
        return type(value).__name__, value.in_keys, value.out_keys, facts(result)
    if isinstance(value, dict):
        return {key: facts(item) for key, item in value.items()}
    return [facts(item) for item in value] if isinstance(value, list) else value


def with_folder(data, old, new):
    """Return a pickle in whose strings another folder stands. Frames are optional, and go."""
    operations, pieces = list(pickletools.genops(data)), []
    ends = [*(start for _, _, start in operations[1:]), len(data)]
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        if "UNICODE" in operation.name and old in argument:
            string = argument.replace(old, new).encode()
            pieces.append(pickle.BINUNICODE + struct.pack("<I", len(string)) + string)
        elif operation.name != "FRAME":
            pieces.append(data[start:end])
    return b"".join(pieces)


def checkpoint_with_folder(data, old, new):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            record = source.read(name)
            target.writestr(name, with_folder(record, old, new) if name.endswith("pkl") else record)
    return result.getvalue()


def write_archive(archive):
    """Store each sample in each way that this release can. ``.safe`` loads with weights_only."""
    folder = os.getcwd()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as members:
        for name, make in SAMPLES.items():
            value, saved, suffix = make(os.path.abspath(name)), io.BytesIO(), "pt"
            try:
                torch.save(value, saved)
            except RuntimeError as error:
                print(f"This release cannot save {name}: {error}")
                continue
            with contextlib.suppress(pickle.UnpicklingError):
                torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
                suffix = "safe"
            data = checkpoint_with_folder(saved.getvalue(), folder, FOLDER)
            members.writestr(f"{name}.{suffix}", data)
            for protocol in () if "float8" in name else (4, 5):  # torch cannot unpickle those.
                data = with_folder(pickle.dumps(value, protocol), folder, FOLDER)
                members.writestr(f"{name}.pickle{protocol}", data)
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path.parts[0].startswith(("memmap", "h5")):
                members.writestr(f"files/{path.as_posix()}", path.read_bytes())


def loaders(members, name):
    """Yield each way to load a sample, the strictest first: it can rely on no earlier import."""
    folder = os.path.abspath("files")
    for member in [member for member in members.namelist() if member.startswith(f"{name}.")]:
        if ".pickle" in member:
            yield member, partial(pickle.loads, with_folder(members.read(member), FOLDER, folder))
            continue
        data = checkpoint_with_folder(members.read(member), FOLDER, folder)
        if member.endswith(".safe"):
            yield "weights_only", partial(torch.load, io.BytesIO(data), weights_only=True)
        yield "torch.load", partial(torch.load, io.BytesIO(data), weights_only=False)


def read_archive(archive):
    """Print, for each sample and way to load it, what went wrong or nothing."""
    found, outcomes = {}, {name: {} for name in SAMPLES}
    with zipfile.ZipFile(archive) as members:
        members.extractall(members=[name for name in members.namelist() if "/" in name])
        for name in SAMPLES:
            for way, load in loaders(members, name):
                try:
                    found[name, way] = facts(load())
                except Exception:
                    outcomes[name][way] = traceback.format_exc()
    expected = {name: facts(make(name)) for name, make in SAMPLES.items()}
    for (name, way), got in found.items():
        outcomes[name][way] = None if got == expected[name] else f"{got} is not {expected[name]}"
    print(json.dumps(outcomes))


if __name__ == "__main__":
    from support import pickled  # So that the classes are not those of a script.

    {"write": pickled.write_archive, "read": pickled.read_archive}[sys.argv[1]](sys.argv[2])
