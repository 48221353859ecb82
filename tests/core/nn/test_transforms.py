"""Modules under ``torch.compile`` and ``vmap``, and the ensemble that is built on the latter."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    EnsembleModule,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    TruncatedNormal,
    set_interaction_type,
    set_skip_existing,
)


def linear(source="x", target=("n", "h"), **options):
    return TensorDictModule(nn.Linear(4, 4), [source], [target], **options)


def policy(distribution_class=torch.distributions.Normal, **constants):
    return ProbabilisticTensorDictSequential(
        linear(),
        TensorDictModule(NormalParamExtractor(), [("n", "h")], ["loc", "scale"]),
        ProbabilisticTensorDictModule(
            ["loc", "scale"],
            ["action"],
            distribution_class=distribution_class,
            distribution_kwargs=constants,
            return_log_prob=True,
        ),
    )


def composite_policy():
    components = {"u": torch.distributions.Normal, "k": torch.distributions.Categorical}
    return ProbabilisticTensorDictSequential(
        linear(target=("params", "k", "logits")),
        TensorDictModule(
            NormalParamExtractor(), ["x"], [("params", "u", "loc"), ("params", "u", "scale")]
        ),
        ProbabilisticTensorDictModule(
            "params",
            distribution_class=CompositeDistribution,
            distribution_kwargs={"distribution_map": components},
            return_log_prob=True,
        ),
    )


MODULES = {
    "module": linear,
    "new output": lambda: linear(inplace="empty"),
    "selected module": lambda: TensorDictModule(
        NormalParamExtractor(), "x", ["p", "q"]
    ).select_out_keys("q"),
    "selected sequence": lambda: TensorDictSequential(
        linear(), linear(("n", "h"), "y"), selected_out_keys=["y"]
    ),
    "tolerant": lambda: TensorDictSequential(
        {"a": linear("gone", "y"), "b": linear()}, partial_tolerant=True
    ),
    "policy": policy,
    "truncated": lambda: policy(TruncatedNormal, a=-1.0, b=1.0),
    "composite": composite_policy,
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def batch():
    return TensorDict(x=torch.randn(3, 4), batch_size=[3])


def assert_same(got, want):
    assert got.batch_size == want.batch_size
    assert_close(dict(got.items(True, True)), dict(want.items(True, True)))


@pytest.mark.parametrize("name", MODULES)
def test_a_compiled_module_equals_eager_and_compiles_once(name):
    module, graphs = MODULES[name](), []
    compiled = torch.compile(module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for td in (batch(), batch()):
        assert_same(compiled(td.clone()), module(td.clone()))
    assert len(graphs) == 1


def test_compiled_code_samples_with_gradients_and_follows_the_modes():
    module, td = policy(), batch()

    def sampled(td):
        with set_interaction_type("random"):
            return module(td)["action"].sum() + module(x=td["x"])[-1].sum()

    results = []
    for run in (sampled, torch.compile(sampled, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        total = run(td.clone())
        results.append((total, torch.autograd.grad(total, list(module.parameters()))))
    assert_close(*results)

    compiled = torch.compile(module, fullgraph=True, backend="eager")
    done = compiled(td.clone())
    assert_close(done["action"], done["loc"])
    with set_interaction_type("random"):
        assert not torch.equal(compiled(td.clone())["action"], done["action"])
        with set_skip_existing():
            assert_close(compiled(done.clone())["action"], done["action"])


@pytest.mark.parametrize("name", MODULES)
def test_vmap_over_rows_equals_the_batched_call(name):
    module, td = MODULES[name](), batch()
    assert_same(torch.vmap(module)(td.clone()), module(td.clone()))


def test_each_copy_of_an_ensemble_has_its_own_weights():
    first = EnsembleModule(linear(), 2)
    second = EnsembleModule(linear(("n", "h"), "y"), 2, expand_input=False)
    td = batch()
    result = TensorDictSequential(first, second)(td)
    assert (result.batch_size, list(td.keys())) == ((2, 3), ["x"])
    for row in range(2):
        wanted = td["x"]
        for layer in (first.params_td["module"], second.params_td["module"]):
            wanted = nn.functional.linear(wanted, layer["weight"][row], layer["bias"][row])
        assert_close(result["y"][row], wanted)
    assert not torch.equal(result["y"][0], result["y"][1])
    result["y"].sum().backward()
    assert first.params_td["module", "weight"].grad.abs().min() > 0
    assert "params_td.module.weight" in dict(first.named_parameters())


def test_an_ensemble_keeps_buffers_apart_and_can_be_reset():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    ensemble = EnsembleModule(TensorDictModule(net, "x", "y"), 2)
    ensemble(batch())
    means = ensemble.params_td["module", "1", "running_mean"]
    assert not torch.equal(means[0], means[1]) and not net[1].running_mean.any()
    before = ensemble.params_td["module", "0", "weight"].clone()
    assert ensemble.reset_parameters_recursive(ensemble.params_td).batch_size == (2,)
    assert not means.any() and (ensemble.params_td["module", "0", "weight"] != before).all()
    with pytest.raises(ValueError, match="params_td"):
        ensemble.reset_parameters_recursive()
    with pytest.raises(ValueError, match="num_copies"):
        EnsembleModule(linear(), 0)
