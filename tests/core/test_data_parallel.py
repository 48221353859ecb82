"""DDP, FSDP2, DTensor leaves and ``torch.distributed.checkpoint``, on real gloo ranks."""

import dataclasses
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support.containers import grid
from support.ranks import on_ranks
from tensordict import (
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    from_module,
    lazy_stack,
)
from tensordict.nn import TensorDictModule, TensorDictSequential
from tensordict_core import IndexView

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2", "ignore:torch.distributed is disabled")


class Typed(TypedTensorDict):
    y: Tensor


class Record(TensorClass):
    y: Tensor


def rows(y):
    return lazy_stack([TensorDict(y=row * 1) for row in y])


def dense(y):
    return TensorDict(y=y, tag="a", ids=NonTensorStack(*"abc"), batch_size=[3])


# How to put an output into a container, and how to get it back.
OUTPUTS = {
    "dense": (dense, lambda out: out["y"]),
    "nested": (lambda y: (1, [TensorDict(n={"y": y})]), lambda out: out[1][0]["n", "y"]),
    "lazy": (rows, lambda out: out["y"]),
    "view": (lambda y: IndexView(dense(y), torch.arange(3)), lambda out: out["y"]),
    "typed": (lambda y: Typed(y=y, batch_size=[3]), lambda out: out.y),
    "tensorclass": (lambda y: Record(y=y, batch_size=[3]), lambda out: out.y),
    "lazy tensorclass": (lambda y: Record.from_tensordict(rows(y)), lambda out: out.y),
}


def layers():
    torch.manual_seed(0)
    return nn.Linear(2, 4), nn.Linear(4, 2), nn.Linear(2, 2)


class Network(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.head, self.unused = layers()
        self.pack = pack

    def forward(self, batch):
        return self.pack(self.head(self.body(batch["x"])))


def sequence():
    body, head, unused = layers()
    return TensorDictSequential(
        TensorDictModule(body, "x", "hidden"),
        TensorDictModule(head, "hidden", "y"),
        TensorDictModule(unused, "absent", "z"),
        partial_tolerant=True,
    )


def under_ddp(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def under_fsdp(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    parts = list(model)[:2] if isinstance(model, TensorDictSequential) else [model.body]
    for part in (*parts, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def whole(leaf):
    return leaf.full_tensor() if isinstance(leaf, DTensor) else leaf


def trained(model, batch, read):
    """Take steps on one batch, which keeps the outputs of the step before."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        read(model(batch)).float().square().mean().backward()
        optimizer.step()
    return [whole(weight).detach() for weight in model.parameters()]


@pytest.mark.parametrize("wrap", [under_ddp, under_fsdp])
def test_two_ranks_train_to_the_weights_that_dictionaries_give(wrap):
    @on_ranks(2)
    def _(rank):
        x = grid(3, 2, start=rank)
        wanted = trained(wrap(Network(lambda y: {"y": y})), {"x": x}, lambda out: out["y"])
        assert not torch.equal(wanted[0], layers()[0].weight)
        models = {name: (Network(pack), read) for name, (pack, read) in OUTPUTS.items()}
        for name, (model, read) in (
            models | {"modules": (sequence(), OUTPUTS["dense"][1])}
        ).items():
            weights = trained(wrap(model), TensorDict(x=x, batch_size=[3]), read)
            assert_close(weights, wanted, rtol=0, atol=0, msg=name)


def test_mixed_precision_casts_inputs_and_outputs():
    @on_ranks(2)
    def _(rank):
        policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
        x = grid(3, 2, start=rank)
        reference = under_fsdp(Network(lambda y: {"y": y}), mp_policy=policy)
        reference.head.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        wanted = reference({"x": x})["y"]
        batch = TensorDict(x=x, tag="a", batch_size=[3])
        result = under_fsdp(sequence(), mp_policy=policy)(batch)
        assert_close(result["y"], wanted, rtol=0, atol=0)
        assert (result.batch_size, result["tag"]) == ((3,), "a")
        # The module wrote into a cast copy, and the caller's tensordict has the entries too.
        assert_close(batch["y"].float(), wanted, rtol=0, atol=0)
        assert batch["x"] is x
        for name, (pack, read) in OUTPUTS.items():
            model = fully_shard(Network(pack), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
            if name in ("lazy", "view"):
                with pytest.raises(TypeError, match="output_dtype"):
                    model(batch.select("x"))
                continue
            out = model(batch.select("x"))
            assert_close(read(out), wanted, rtol=0, atol=0)
            assert type(out) is type(pack(x))
            assert name == "nested" or out.batch_size == (3,)


def test_other_callers_see_no_dataclass_in_a_tensordict():
    assert not dataclasses.is_dataclass(TensorDict())
    assert not hasattr(rows(grid(2)), "__dataclass_fields__")
    assert [field.name for field in dataclasses.fields(Record(y=grid(1)))] == ["y"]


def test_weights_for_a_sharded_model_are_used_or_refused():
    @on_ranks(2)
    def _(rank):
        model, reference = under_fsdp(Network(dense)), Network(dense)
        batch = {"x": grid(3, 2)}
        with torch.no_grad():
            model(batch)  # The root now holds gathered parameters.
        with pytest.raises(RuntimeError, match="reshard"):
            from_module(reference.head).to_module(model.head, inplace=True)
        halved = from_module(model).data / 2
        assert all(isinstance(leaf, DTensor) for leaf in halved.values(True, True))
        for target, weights in [(model, halved), (model.head, halved["head"])]:
            with pytest.raises(RuntimeError, match="inplace=True"):
                weights.to_module(target)
        original = reference(batch)["y"]
        assert_close(model(batch)["y"], original)
        from_module(reference).data.div_(2)
        for weights in (halved, from_module(reference)):
            with weights.to_module(model, inplace=True):
                assert_close(model(batch)["y"], reference(batch)["y"])
            assert_close(model(batch)["y"], original)


def _written(td):
    td[1:3] = td[:2].clone() * 2
    return td


OPERATIONS = {
    "arithmetic": lambda td: (td * 2 + td).sqrt().lerp(td, 0.5),
    "in place": lambda td: td.add_(td.clone(), alpha=2).mul_(0.5).lerp_(td * 3, 0.25),
    "own leaf": lambda td: td.div_(td + 1).add_(td),
    "update_": lambda td: td.update_(td + 1),
    "state": lambda td: td.clone().zero_().load_state_dict(td.state_dict()),
    "norm": lambda td: td.norm(),
    "sum": lambda td: td.sum(0),
    "row": lambda td: td[1],
    "slice": lambda td: td[1:3],
    "tensor index": lambda td: td[torch.tensor([3, 0])],
    "mask": lambda td: td[torch.tensor([True, False, True, False])],
    "rows beside the shards": lambda td: _written(td.exclude("w")),
    "number": lambda td: td.fill_("w", 3.0),
    "pieces": lambda td: torch.cat(list(td.split(2))),
    "unbind": lambda td: torch.stack(list(td.unbind(0))),
    "reshape": lambda td: td.reshape(2, 2).permute(1, 0).contiguous(),
    "cast": lambda td: td.double().to("cpu").detach(),
    "like": lambda td: torch.zeros_like(td).fill_("w", 2.0),
    "compare": lambda td: td == td,
}


REFUSED = [
    lambda spread, plain: spread.update_(plain + 1),
    lambda spread, plain: plain.update_(spread + 1),
    lambda spread, plain: spread.add_(plain + 1),
    lambda spread, plain: plain.mul_(spread + 1),
    lambda spread, plain: _written(spread),
    lambda spread, plain: spread.__setitem__(0, 7.0),
    lambda spread, plain: spread.update_at_(spread[:2] + 1, torch.tensor([3, 0])),
]


def test_dtensor_leaves_beside_plain_ones_give_what_whole_tensors_give():
    @on_ranks(2)
    def _(rank):
        mesh = init_device_mesh("cpu", (2,))

        def both():
            plain = TensorDict(
                b=grid(4), w=grid(4, 2), n={"v": grid(4, 2, start=9)}, batch_size=[4]
            )
            spread = plain.clone()
            for key, dim in [("w", 0), (("n", "v"), 1)]:
                spread[key] = distribute_tensor(spread[key], mesh, [Shard(dim)])
            return plain, spread

        failures = {}
        for name, operation in OPERATIONS.items():
            plain, spread = both()
            try:
                assert_close(operation(spread).apply(whole).to_dict(), operation(plain).to_dict())
            except Exception as error:
                failures[name] = f"{error!r:.300}"
        assert not failures
        assert "w" in repr(both()[1])
        for write in REFUSED:
            plain, spread = both()
            with pytest.raises(RuntimeError, match="DTensor"):
                write(spread, plain)
            assert_close(spread.apply(whole).to_dict(), both()[0].to_dict())
            assert_close(plain.to_dict(), both()[0].to_dict())


def progress(text, start):
    return TensorDict(
        offset=grid(2, start=start),
        data={"shard": text, "ids": NonTensorStack(text + "0", text + "1")},
        batch_size=[2],
    )


@pytest.mark.parametrize("form", ["stateful", "state", "nested state", "unflattened"])
def test_a_distributed_checkpoint_restores_objects(form, tmp_path):
    def contents(td):
        if form == "stateful":
            return {"progress": td}
        state = td.state_dict(flatten=form != "unflattened")
        return {"run": {"progress": state}} if form == "nested state" else state

    fresh = progress("old", 0)
    dcp.save(contents(progress("new", 5)), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(target := contents(fresh), checkpoint_id=tmp_path, no_dist=True)
    if form != "stateful":
        fresh.load_state_dict(target["run"]["progress"] if form == "nested state" else target)
    assert fresh["offset"].tolist() == [5, 6]
    assert (fresh["data", "shard"], fresh["data", "ids"]) == ("new", ["new0", "new1"])


def test_a_distributed_checkpoint_refuses_what_it_would_lose_of_a_tensordict_deep_inside(tmp_path):
    for td in (progress("a", 0), rows(grid(2))):
        with pytest.raises(dcp.CheckpointException, match="top level"):
            dcp.save({"run": {"progress": td}}, checkpoint_id=tmp_path / "other", no_dist=True)


def test_other_callers_see_only_tensors_in_a_state_dict():
    state, file = progress("a", 0).state_dict(), io.BytesIO()
    assert list(state.keys()) == [key for key, _ in state.items()] == ["offset"]
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert progress("b", 1).load_state_dict(loaded)["data", "ids"] == ["a0", "a1"]
