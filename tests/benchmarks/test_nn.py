"""What a module adds to the function that it wraps."""

import pytest
import torch

from tensordict import TensorDict, nn


def copies(count):
    return [nn.TensorDictModule(torch.nn.Identity(), "x", ("y", str(i))) for i in range(count)]


def policy():
    return nn.ProbabilisticTensorDictSequential(
        nn.TensorDictModule(nn.NormalParamExtractor(), "x", ["loc", "scale"]),
        nn.ProbabilisticTensorDictModule(
            ["loc", "scale"],
            "y",
            distribution_class=torch.distributions.Normal,
            default_interaction_type="random",
            return_log_prob=True,
        ),
    )


MODULES = {
    "module": lambda: copies(1)[0],
    "sequence": lambda: nn.TensorDictSequential(*copies(5)),
    "policy": policy,
}


@pytest.mark.benchmark(group="nn")
@pytest.mark.parametrize("name", MODULES)
def test_call(benchmark, name):
    assert "y" in benchmark(MODULES[name](), TensorDict(x=torch.zeros(32, 4), batch_size=[32]))
