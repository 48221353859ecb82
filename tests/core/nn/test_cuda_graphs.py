"""Recorded calls: on a GPU as real graphs, and on the CPU with a stand-in for the capture alone."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tensordict import TensorDict
from tensordict.nn import (
    CudaGraphModule,
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)


class Tape(TorchDispatchMode):
    """Like a graph, it runs the same kernels on the same buffers again, and no Python code."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.kernels.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.kernels:
            if isinstance(result, torch.Tensor):
                result.copy_(func(*args, **kwargs))


class TapedModule(CudaGraphModule):
    def _graph_device(self, device):
        return torch.device("cpu")

    def _warm_up(self, call):
        return call()

    def _capture(self, call):
        with Tape() as tape:
            return call(), tape.replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def graphed(request):
    with torch.device(request.param):
        yield CudaGraphModule if request.param == "cuda" else TapedModule


@pytest.mark.parametrize("warmup", [1, 3])
def test_replays_follow_new_inputs_and_run_no_python(graphed, warmup):
    calls = []

    def func(x, pair, *, gain):
        calls.append(1)
        return {"sum": gain * x + pair[0], "parts": (x * 2, TensorDict(y=pair[1]["y"] + 1))}

    module = graphed(func, warmup)
    inputs = torch.randn(6, 3, 4).unbind()
    results = [module(x, (y, TensorDict(y=z)), gain=2) for x, y, z in inputs]
    assert len(calls) == warmup
    for (x, y, z), result in zip(inputs, results, strict=True):
        assert_close((result["sum"], result["parts"][1]["y"]), (2 * x + y, z + 1))


def test_a_tensordict_gets_its_results_in_place(graphed):
    net = nn.Linear(4, 2)
    module = graphed(TensorDictModule(net, [("n", "x")], [("n", "y")]))
    batches = [TensorDict(n={"x": torch.randn(3, 4)}, tag=str(i), batch_size=[3]) for i in range(4)]
    batches[1]["unused"] = torch.zeros(3)
    for td in batches:
        assert module(td) is td
    for i, td in enumerate(batches):
        assert_close(td["n", "y"], net(td["n", "x"]))
        assert (td["tag"], "unused" in td) == (str(i), i == 1)
    x = torch.randn(3, 4)
    assert_close(module(n_x=x), net(x))

    module.load_state_dict({key: torch.ones_like(v) for key, v in module.state_dict().items()})
    assert_close(module(n_x=x)[:, 0], x.sum(-1) + 1)


def test_results_can_go_to_another_tensordict(graphed):
    fresh = graphed(TensorDictModule(torch.neg, "x", "y", inplace=False))
    given = graphed(TensorDictModule(torch.neg, "x", "y"))
    for x in torch.randn(4, 2):
        td, out = TensorDict(x=x), TensorDict()
        assert given(td, tensordict_out=out) is out
        assert_close((fresh(td)["y"], out["y"]), (-x, -x))
        assert "y" not in td
    with pytest.raises(ValueError, match="tensordict_out"):
        given(td)


def test_without_declared_keys_every_entry_counts(graphed):
    module = graphed(lambda td: td.set("y", td["x"] + len(td["unit"])), in_keys=[])
    for x in torch.randn(4, 2):
        assert_close(module(TensorDict(x=x, unit="cm"))["y"], x + 2)
    with pytest.raises(ValueError, match="'unit'"):
        module(TensorDict(x=x, unit="m"))
    with pytest.raises(KeyError, match="'x'"):
        module(TensorDict(unit="cm"))


def test_inputs_that_the_graph_cannot_follow_are_refused(graphed):
    module = graphed(lambda x, gain=1, shift=0: gain * x + shift, warmup=1)
    x = torch.ones(3)
    module(x, gain=2)
    for args, kwargs in [(x[:1], {}), (x.double(), {}), (x, {"gain": 3}), (x, {"shift": 1})]:
        with pytest.raises(ValueError, match="when the graph was made"):
            module(args, **{"gain": 2, **kwargs})
    with pytest.raises(RuntimeError, match="gradients"):
        module(x.clone().requires_grad_(), gain=2)
    with pytest.raises(ValueError, match="is on meta"):
        graphed(torch.neg, warmup=1)(x.to("meta"))
    assert_close(module(2 * x, gain=2), 4 * x)


def test_sampling_goes_on_and_a_new_interaction_type_warns(graphed):
    sampler = ProbabilisticTensorDictModule(
        ["loc", "scale"],
        "x",
        distribution_class=torch.distributions.Normal,
        distribution_kwargs={"validate_args": False},
    )
    module, ones = graphed(TensorDictSequential(sampler)), torch.ones(())
    with set_interaction_type("random"):
        assert len({module(ones, ones).item() for _ in range(5)}) == 5
    with pytest.warns(UserWarning, match="random"):
        module(ones, ones)


@pytest.mark.cuda
def test_a_graphed_training_step_equals_the_eager_one():
    def train(wrap):
        torch.manual_seed(0)
        net = nn.Linear(4, 1, device="cuda")
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1, capturable=True)

        def step(td):
            optimizer.zero_grad()
            loss = (net(td["x"]) - td["y"]).square().mean()
            loss.backward()
            optimizer.step()
            return TensorDict(loss=loss.detach())

        step, rows = wrap(step), torch.randn(8, 16, 5, device="cuda")
        losses = [step(TensorDict(x=r[:, :4], y=r[:, 4:], batch_size=[16]))["loss"] for r in rows]
        return losses, net.state_dict()

    assert_close(
        train(lambda step: CudaGraphModule(step, warmup=3, in_keys=[])), train(lambda step: step)
    )


@pytest.mark.cuda
def test_a_cuda_generator_makes_samples_repeat():
    def draw():
        generator = torch.Generator("cuda").manual_seed(3)
        sampler = ProbabilisticTensorDictModule(
            ["loc", "scale"],
            "x",
            distribution_class=torch.distributions.Normal,
            default_interaction_type="random",
            generator=generator,
        )
        ones = torch.ones((), device="cuda")
        return [sampler(ones, ones).item() for _ in range(2)]

    first = draw()
    assert first == draw()
    assert first[0] != first[1]


def test_without_a_gpu_it_warns_and_calls_the_module():
    with pytest.warns(UserWarning, match="no CUDA device"):
        module = CudaGraphModule(TensorDictModule(torch.neg, "x", "y"), device="cpu")
    assert [module(x=torch.ones(n)).sum() for n in (1, 2, 3)] == [-1, -2, -3]
    assert "in_keys=['x']" in repr(module)


def test_bad_arguments_are_reported():
    with pytest.raises(ValueError, match="warmup"):
        CudaGraphModule(torch.neg, warmup=0)
    with pytest.warns(UserWarning, match="own in_keys"):
        TapedModule(TensorDictModule(torch.neg, "x", "y"), in_keys=["other"])
    assert TapedModule(torch.neg).state_dict() == {}
    with pytest.raises(ValueError, match="load_state_dict"):
        TapedModule(torch.neg).load_state_dict({"weight": torch.ones(1)})
