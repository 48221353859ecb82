"""``save_checkpoint`` and ``load_checkpoint``."""

import collections
import copy
import io
import json
import random
import runpy
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn, optim

from support import REPOSITORY
from support.containers import assert_holds, grid, sample
from support.ranks import on_ranks
from tensordict import (
    NonTensorStack,
    TensorDict,
    TensorDictParams,
    from_safetensors,
    lazy_stack,
    load_checkpoint,
    save_checkpoint,
)
from tensordict_consolidate import (
    CheckpointMismatchError,
    ChecksumError,
    FormatError,
    UnstorableError,
)
from tensordict_consolidate.checkpoint import _file
from tensordict_consolidate.cli import main

schedules = optim.lr_scheduler


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def assert_same(first, second):
    """The same types and values, at every depth."""
    assert type(first) is type(second)
    if isinstance(first, torch.Tensor):
        assert (first.dtype, first.layout) == (second.dtype, second.layout)
        assert torch.equal(first.to_dense(), second.to_dense())
    elif isinstance(first, np.ndarray):
        assert first.dtype == second.dtype
        assert np.array_equal(first, second)
    elif isinstance(first, dict):
        assert_same(list(first), list(second))
        assert_same(list(first.values()), list(second.values()))
        assert_same(getattr(first, "_metadata", None), getattr(second, "_metadata", None))
    elif isinstance(first, (list, tuple)):
        for mine, theirs in zip(first, second, strict=True):
            assert_same(mine, theirs)
    else:
        assert repr(first) == repr(second)


def network(width=4):
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 2)
    return nn.Sequential(*layers)


def run_of(make_optimizer=optim.Adam, make_schedule=None, model=None):
    model = network() if model is None else model
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    schedule = (make_schedule or (lambda o: schedules.MultiStepLR(o, [2, 4])))(optimizer)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(run, steps):
    for _ in range(steps):
        inputs = torch.randn(5, 3) * random.random() + np.random.normal()

        def loss(inputs=inputs):
            run["optimizer"].zero_grad()
            value = run["model"](inputs).square().mean()
            value.backward()
            return value

        run["optimizer"].step(loss)
        run["schedule"].step()
    return run


def states(run):
    return copy.deepcopy({name: part.state_dict() for name, part in run.items()})


@pytest.mark.parametrize(
    ("make_optimizer", "make_schedule"),
    [
        (optim.Adam, None),
        (optim.AdamW, lambda o: schedules.OneCycleLR(o, 0.1, total_steps=9)),
        (optim.Adafactor, lambda o: schedules.LambdaLR(o, lambda step: 0.9**step)),
        (optim.NAdam, lambda o: schedules.CosineAnnealingWarmRestarts(o, 2)),
        (optim.LBFGS, lambda o: schedules.ChainedScheduler([schedules.StepLR(o, 1)])),
        (optim.SGD, lambda o: schedules.CyclicLR(o, 0.01, 0.1)),
    ],
)
def test_training_goes_on_bit_for_bit(path, make_optimizer, make_schedule):
    first = train(run_of(make_optimizer, make_schedule), 3)
    save_checkpoint(path, {**first, "step": 3})
    expected = states(train(first, 3))
    second = run_of(make_optimizer, make_schedule)
    before = path.read_bytes()
    assert load_checkpoint(path, second) == {"step": 3}
    assert_same(states(train(second, 3)), expected)
    assert path.read_bytes() == before


def test_the_example_resumes_to_the_same_weights(capsys):
    assert runpy.run_path(str(REPOSITORY / "docs/examples/resume_training.py"))["main"]() == 0
    assert "stopped.ckpt: starting at step 20" in capsys.readouterr().out


VALUES = {
    "floats": [0.1, -0.0, float("inf"), float("nan"), 1e-320],
    "keys": {0: "a", "0": "b", (1, 2): None, None: (1, [2, (3,)]), 1.5: b"\xff", "$": 2**80},
    "counter": collections.Counter({3: 2, "a": 1}),
    "ordered": collections.OrderedDict(b=grid(2), a=()),
    "default": collections.defaultdict(list, a=[grid(1)]),
    "window": collections.deque([1.5, grid(2)], maxlen=3),
    "names": {"a.b": grid(1), "a": {"b": grid(2)}, "\ud800": grid(3)},
    "__checksums__": grid(2),
    "__metadata__": grid(3),
    "numpy": [
        np.arange(6, dtype="u2").reshape(2, 3).T,
        np.float32(2),
        np.array(["é"]),
        np.ones(()),
        np.ones((0, 2)),
        np.ones((1, 3))[::-1],
        np.ones(2, ">f4"),
        np.ones(1, "u1,f4")["f1"],
        np.array([2**63], np.ulonglong),
    ],
    "dtypes": [grid(3).to(d) for d in (torch.bool, torch.bfloat16, torch.complex128, torch.int8)],
    "shapes": [torch.empty(0, 3), torch.empty(0, dtype=torch.complex128), grid(2, 3).T, grid(1)[0]],
    "sparse": torch.eye(3).to_sparse(),
    "empty": [{}, [], ()],
}


def test_values_come_back_exactly(path):
    save_checkpoint(path, VALUES)
    found = load_checkpoint(path)
    assert_same(found, VALUES)
    assert found["default"].default_factory is list


def test_ties_are_stored_once_and_come_back(path):
    weight = torch.randn(100, 100)
    save_checkpoint(path, {"a": weight, "b": [weight.detach()], "t": weight.T}, random_state=False)
    assert path.stat().st_size < 2.1 * weight.nbytes
    found = load_checkpoint(path)
    assert found["a"] is found["b"][0]
    assert torch.equal(found["t"], weight.T)


def test_what_is_returned_does_not_depend_on_the_file(path):
    save_checkpoint(path, {"x": torch.ones(5000)})
    found = load_checkpoint(path)["x"]
    path.write_bytes(bytes(path.stat().st_size))
    assert found.sum() == 5000


def test_every_container_is_restored_in_place(make, path):
    save_checkpoint(path, {"data": make(sample(2, 3))})
    target = make(sample(2, 3, start=50))
    assert load_checkpoint(path, {"data": target}) == {}
    assert_holds(target, sample(2, 3))


def test_ragged_data_and_objects_are_restored(path):
    def data(start, word):
        members = [TensorDict(x=grid(n, start=start), tag=word) for n in (1, 2)]
        rows = torch.nested.nested_tensor([m["x"] for m in members], layout=torch.jagged)
        words = NonTensorStack(word, "b")
        return TensorDict(lazy=lazy_stack(members), rows=rows, words=words, batch_size=[2])

    save_checkpoint(path, {"data": data(5, "new")})
    target = data(0, "old")
    load_checkpoint(path, {"data": target})
    assert target["words"] == ["new", "b"]
    assert (target["lazy"][1]["tag"], target["lazy"][1]["x"].tolist()) == ("new", [5, 6])
    assert target["rows"].values().tolist() == [5, 5, 6]


def test_tensors_parameters_and_generators_are_restored_in_place(path):
    def parts(seed):
        (numpy := np.random.default_rng(seed)).spawn(seed)
        return {
            "alpha": nn.Parameter(torch.full((), float(seed))),
            "params": TensorDictParams(TensorDict(w=torch.full((2,), float(seed)), note=f"{seed}")),
            "torch": torch.Generator().manual_seed(seed),
            "numpy": numpy,
            "legacy": np.random.RandomState(seed),
            "python": random.Random(seed),
        }

    def draws(p):
        numbers = [p[name].random() for name in ("numpy", "legacy", "python")]
        numbers.append(p["numpy"].spawn(1)[0].random())
        held = [p["alpha"].item(), p["params"]["w"].tolist(), p["params"]["note"]]
        return [*numbers, *held, torch.rand((), generator=p["torch"]).item()]

    save_checkpoint(path, parts(1))
    restored = parts(2)
    load_checkpoint(path, restored)
    assert draws(restored) == draws(parts(1))


@pytest.mark.parametrize("side", ["save", "load"])
def test_the_random_states_can_be_left_alone(path, side):
    save_checkpoint(path, {}, random_state=side != "save")
    torch.rand(1)
    before = torch.get_rng_state()
    load_checkpoint(path, random_state=side != "load")
    assert torch.equal(torch.get_rng_state(), before)


def test_an_optimizer_keeps_the_dtype_and_layout_of_its_moments(path):
    def optimizer():
        weight = torch.zeros(2, 3, 4, 4).to(torch.bfloat16, memory_format=torch.channels_last)
        return weight, optim.SGD([weight.requires_grad_()], momentum=0.9)

    weight, first = optimizer()
    first.state[weight]["momentum_buffer"] = wide = torch.rand_like(weight, dtype=torch.float32)
    save_checkpoint(path, {"optimizer": first})
    weight, second = optimizer()
    load_checkpoint(path, {"optimizer": second})
    assert_same(second.state[weight]["momentum_buffer"], wide)
    assert second.state[weight]["momentum_buffer"].stride() == weight.stride()


def test_wrapped_and_lazy_modules_take_the_same_checkpoint(path):
    model = nn.Linear(3, 2)
    save_checkpoint(path, {"model": nn.DataParallel(model)})
    for target in (nn.LazyLinear(2), torch.compile(nn.Linear(3, 2), backend="eager")):
        load_checkpoint(path, {"model": target})
        assert torch.equal(target.weight, model.weight)


class Meter:
    """Takes the state, and only then refuses it."""

    def __init__(self, count, limit=10):
        self.count, self.limit = torch.tensor(count), limit

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        if self.count.copy_(state["count"]) > self.limit:
            raise KeyError("count")


class Choosy(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.register_load_state_dict_pre_hook(lambda *args: None)


def tied_network():
    model = network()
    model[1].bias = model[1].weight
    return model


MISFITS = {
    "shape": ({"model": lambda: network(5)}, r"'model': at '0.weight'.*\[5, 3\] here.*\[4, 3\]"),
    "dtype": ({"model": lambda: network().double()}, "'model': at '0.weight'.*float64"),
    "missing": ({"model": lambda: network().append(nn.PReLU())}, "'model'.*checkpoint.*4.weight"),
    "surplus": ({"model": lambda: network()[:3]}, "'model'.*object lacks.*3.weight"),
    "tie": ({"model": tied_network}, "'model': at '1.bias'.*tied to .'model', '1.weight'"),
    "hooks": ({"model": lambda: Choosy(*network()[:3])}, "(?s)'model'.*3.weight"),
    "groups": ({"optimizer": lambda: optim.Adam([grid(1)])}, "'optimizer': at 'param_groups'"),
    "moments": (
        {"optimizer": lambda: optim.Adam(network(5).parameters())},
        r"'optimizer': at \('state', 0\)",
    ),
    "algorithm": ({"optimizer": lambda: optim.SGD(network().parameters())}, "Adam.*momentum"),
    "schedule": (
        {"schedule": lambda: schedules.StepLR(optim.SGD([grid(1)]), 1)},
        "'schedule'.*MultiStepLR.*step_size",
    ),
    "late": ({"meter": lambda: Meter(0, limit=1)}, "'meter'.*count"),
    "name": ({"other": network}, "'other': it has only"),
    "kind": ({"step": network}, "'step': it holds a value"),
    "data": ({"data": lambda: TensorDict(n={"x": grid(3)})}, r"'data': at \('n', 'x'\)"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_load_that_does_not_fit_says_where_and_changes_nothing(path, misfit):
    saved = {"meter": Meter(5), "data": TensorDict(n={"x": grid(2)}), "step": 2}
    save_checkpoint(path, train(run_of(), 2) | saved)
    makers, message = MISFITS[misfit]
    run = train(run_of(), 1) | {"meter": Meter(0), "data": TensorDict(n={"x": torch.zeros(2)})}
    run |= {name: make() for name, make in makers.items()}
    before = states(run), torch.get_rng_state(), random.getstate()
    with pytest.raises(CheckpointMismatchError, match=message):
        load_checkpoint(path, run)
    assert_same((states(run), torch.get_rng_state(), random.getstate()), before)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"when": object()}, r"\('extra', 'when'\).*without pickle"),
        ([nn.ReLU()], r"\('extra', 0\).*name of its own"),
        (torch.empty(1, device="meta"), "'extra'.*meta"),
    ],
)
def test_what_has_no_encoding_is_refused_by_key(path, value, message):
    with pytest.raises(UnstorableError, match=message):
        save_checkpoint(path, {"extra": value})
    assert not list(path.parent.iterdir())


def test_damage_to_any_byte_is_noticed_or_harmless(path):
    save_checkpoint(path, {"a": grid(2), "b": grid(2, start=5), "n": 12}, random_state=False)
    good, expected, harmless = path.read_bytes(), load_checkpoint(path), 0
    for at in range(len(good)):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        try:
            assert_same(load_checkpoint(path), expected)
            harmless += 1
        except FormatError:
            pass
    assert harmless <= len("format" + "pt")


def test_another_kind_of_file_is_named(path):
    torch.save({"step": 1}, path)
    with pytest.raises(FormatError, match="run.ckpt"):
        load_checkpoint(path)


def test_a_background_save_holds_the_values_of_its_moment(path, monkeypatch):
    go, write = threading.Event(), _file.plan_file
    monkeypatch.setattr(_file, "plan_file", lambda *args: go.wait() and write(*args))
    run, history = train(run_of(), 1), [1.0]
    expected = states(run)
    future = save_checkpoint(path, {**run, "history": history}, background=True)
    train(run, 1), history.append(2.0)
    assert not future.done()
    threading.Timer(0.05, go.set).start()
    assert load_checkpoint(path, run) == {"history": [1.0]}
    assert_same(states(run), expected)


def test_a_background_save_that_fails_is_logged_and_raised(tmp_path, caplog):
    future = save_checkpoint(tmp_path / "absent" / "run.ckpt", {"step": 1}, background=True)
    with pytest.raises(FileNotFoundError):
        future.result()
    assert "was not saved" in caplog.text


def test_the_command_line_and_safetensors_read_a_checkpoint(path, tmp_path, capsys):
    run = train(run_of(), 1)
    save_checkpoint(path, {**run, **VALUES})
    assert torch.equal(from_safetensors(path)["model", "0", "weight"], run["model"][0].weight)
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == "checkpoint"
    assert main(["verify", str(path), "--require-checksums"]) == 0
    run["model"][3].bias.data[0] += 1
    save_checkpoint(tmp_path / "next.ckpt", {**run, **VALUES})
    capsys.readouterr()
    assert main(["diff", str(path), str(tmp_path / "next.ckpt")]) == 1
    assert capsys.readouterr().out.startswith("('model', '3', 'bias'): 1 of 2 values differ")
    path.write_bytes(path.read_bytes().replace(b"MultiStepLR", b"MultiStepLX"))
    assert main(["verify", str(path)]) == 1


def sharded_run(shard):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    # Uneven shards, and for the last bias an empty one.
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    return run_of(model=fully_shard(model) if shard else model)


def whole(run):
    return torch.utils._pytree.tree_map(
        lambda v: v.full_tensor() if hasattr(v, "full_tensor") else v,
        {name: dict(part.state_dict()) for name, part in run.items()},
    )


def test_two_ranks_under_fsdp2_are_resumed_by_two_and_by_one(path, tmp_path, capsys):
    import torch.distributed.checkpoint
    import torch.distributed.fsdp

    @on_ranks(2)
    def _(rank):
        run = sharded_run(True)
        torch.manual_seed(rank)
        save_checkpoint(path, {**train(run, 1), "step": 1})
        saving = save_checkpoint(path, {**train(run, 1), "step": 2}, background=True)
        torch.save(whole(run), tmp_path / "expected.pt" if rank == 0 else io.BytesIO())
        expected = whole(train(run, 2))
        saving.result()
        resumed = sharded_run(True)
        assert load_checkpoint(path, resumed) == {"step": 2}
        assert_same(whole(train(resumed, 2)), expected)

        # If one rank cannot write, all hear of it and the checkpoint stays.
        if rank == 1:
            _file.plan_file = lambda *args: open(tmp_path / "absent" / "file")  # noqa: SIM115
        with pytest.raises(FileNotFoundError):
            save_checkpoint(path, {**run, "step": 4})

    assert len(list(path.iterdir())) == 3
    alone = sharded_run(False)
    assert load_checkpoint(path, alone) == {"step": 2}
    expected = torch.load(tmp_path / "expected.pt")
    assert_same(whole(alone), expected)
    save_checkpoint(tmp_path / "one.ckpt", {**alone, "step": 2})
    assert main(["diff", str(path), str(tmp_path / "one.ckpt")]) == 0

    @on_ranks(3)
    def _(rank):
        for source in (path, tmp_path / "one.ckpt"):
            run = sharded_run(True)
            load_checkpoint(source, run)
            assert_same(whole(run), expected)

    save_checkpoint(shutil.copytree(path, tmp_path / "goes_on"), {**alone, "step": 3})
    assert load_checkpoint(tmp_path / "goes_on", alone) == {"step": 3}
    assert len(list((tmp_path / "goes_on").iterdir())) == 2

    (second,) = path.glob("rank-1-*")
    data = bytearray(second.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start : start + 200] = bytes(200)
    second.write_bytes(data)
    with pytest.raises(ChecksumError, match="rank-1"):
        load_checkpoint(path, alone)
    second.unlink()
    with pytest.raises(FormatError, match="rank-1.*missing"):
        load_checkpoint(path, alone)


@pytest.mark.parametrize("count", [1000, 5_000_000])
def test_a_tensor_that_changes_during_the_save_leaves_a_readable_file(path, count):
    weights, saved = torch.zeros(count, dtype=torch.int32), threading.Event()

    def change():
        while not saved.is_set():
            weights.add_(1)

    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(2):
            save_checkpoint(path, {"weights": weights})
    finally:
        saved.set()
        thread.join()
    assert load_checkpoint(path)["weights"].shape == (count,)
    with path.open("r+b") as file:
        file.seek(-count, 2)
        file.write(b"damage")
    with pytest.raises(ChecksumError):
        load_checkpoint(path)


def test_a_program_that_ends_finishes_its_background_save(path):
    code = (
        "import sys, torch, tensordict; "
        "tensordict.save_checkpoint(sys.argv[1], {'x': torch.ones(5_000_000)}, background=True)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert load_checkpoint(path)["x"].sum() == 5_000_000


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: {"a": a.bias, "b": b.bias},
        lambda a, b: {"a": a, "b": b},
        lambda a, b: {"a": a, "b": b.bias},
        lambda a, b: {"both": TensorDict(a=a.bias, n={"b": b.bias})},
    ],
    ids=["tensors", "modules", "mixed", "tensordict"],
)
def test_one_tensor_cannot_take_two_saved_values(path, arrange):
    first, second, tied = (nn.Linear(2, 2) for _ in range(3))
    before = tied.bias.clone()
    save_checkpoint(path, arrange(first, second))
    with pytest.raises(CheckpointMismatchError, match="it is tied to"):
        load_checkpoint(path, arrange(tied, tied))
    assert torch.equal(tied.bias, before)
    save_checkpoint(path, arrange(first, copy.deepcopy(first)))
    load_checkpoint(path, arrange(tied, tied))
    assert torch.equal(tied.bias, first.bias)


def test_an_empty_dict_asks_for_the_state_of_an_object(path):
    model = tied_network()
    save_checkpoint(path, {"model": model, "unasked": model, "config": {"lr": 0.1}})
    found = load_checkpoint(path, {"model": {}, "config": {}})
    assert (list(found), found["config"]) == (["model", "config"], {"lr": 0.1})
    torch.testing.assert_close(found["model"], model.state_dict(), rtol=0, atol=0)
    assert found["model"]["1.bias"] is found["model"]["1.weight"]
    with pytest.raises(CheckpointMismatchError, match="the state of an object"):
        load_checkpoint(path, {"model": model.state_dict()})


def test_named_parameters_do_not_get_each_others_moments(path):
    named = list(nn.LayerNorm(2).named_parameters())
    save_checkpoint(path, {"optimizer": optim.Adam(named)})
    with pytest.raises(CheckpointMismatchError, match=r"another order, \['weight', 'bias'\]"):
        load_checkpoint(path, {"optimizer": optim.Adam(named[::-1])})
    load_checkpoint(path, {"optimizer": optim.Adam([(f"new.{name}", p) for name, p in named])})


def test_an_optimizer_keeps_its_state_at_any_depth(path):
    def optimizer():
        weight = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
        return weight, optim.SGD([weight])

    weight, first = optimizer()
    first.state[weight] = state = {
        "factors": [torch.tensor([1.0001]), (torch.tensor([1001]), None)],
        "phase": "warm",
        "window": collections.deque([torch.tensor(0.1)], maxlen=2),
        "seen": collections.Counter(a=2),
        "blocks": collections.defaultdict(list, a=[torch.tensor(0.1)]),
    }
    save_checkpoint(path, {"optimizer": first})
    weight, second = optimizer()
    load_checkpoint(path, {"optimizer": second})
    assert_same(second.state[weight], state)
    assert second.state[weight]["window"].maxlen == 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_lazy_module_resumes_with_its_optimizer(path, order):
    def step(run):
        run["optimizer"].zero_grad()
        run["model"](torch.ones(3)).square().sum().backward()
        run["optimizer"].step()
        return run["model"].weight

    first, second = run_of(model=nn.LazyLinear(2)), run_of(model=nn.LazyLinear(2))
    step(first)
    save_checkpoint(path, first)
    load_checkpoint(path, dict(list(second.items())[::order]))
    assert torch.equal(step(second), step(first))


def test_an_expanded_buffer_is_refused_before_any_weight_changes(path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    for model in (first, second):
        model.register_buffer("mask", torch.ones(1).expand(3))
    save_checkpoint(path, {"model": first})
    with pytest.raises(CheckpointMismatchError, match="'mask', it is expanded"):
        load_checkpoint(path, {"model": second})
    assert not torch.equal(second.weight, first.weight)


def test_the_command_line_looks_into_a_deque(path, tmp_path):
    frames, losses = collections.deque([grid(2), grid(3)]), collections.deque([0.5, 0.25])
    save_checkpoint(path, {"frames": frames, "losses": losses})
    assert main(["diff", str(path), str(path)]) == 0
    assert main(["convert", str(path), str(tmp_path / "run.td")]) == 0
    frames[1][0] += 1
    save_checkpoint(path, {"frames": frames, "losses": losses})
    assert main(["diff", str(path), str(tmp_path / "run.td")]) == 1


def test_each_rank_gets_back_the_random_states_that_it_saved(tmp_path):
    @on_ranks(2)
    def _(rank):
        torch.manual_seed(rank)
        save_checkpoint(tmp_path / f"{rank}.ckpt", {})
        expected = torch.rand(2)
        load_checkpoint(tmp_path / f"{rank}.ckpt")
        assert torch.equal(torch.rand(2), expected)
        torch.distributed.barrier()
        own = torch.get_rng_state()
        load_checkpoint(tmp_path / f"{1 - rank}.ckpt")
        assert torch.equal(torch.get_rng_state(), own)

    load_checkpoint(tmp_path / "1.ckpt")
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(1)))


def test_a_signal_handler_saves_in_the_middle_of_a_save(path, monkeypatch):
    chunks_of = _file.streaming.chunks_of

    def preempted(source):
        monkeypatch.setattr(_file.streaming, "chunks_of", chunks_of)
        save_checkpoint(path, {"by": "handler"})
        sys.exit()

    monkeypatch.setattr(_file.streaming, "chunks_of", preempted)
    with pytest.raises(SystemExit):
        save_checkpoint(path, {"by": "loop"})
    assert load_checkpoint(path) == {"by": "handler"}
    assert list(path.parent.iterdir()) == [path]
