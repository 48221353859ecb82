import pytest
import torch

from tensordict_typed import TensorClass, TypedTensorDict

FIELDS = {name: torch.zeros(32, 4) for name in ("obs", "action", "reward", "done")}
OPERATIONS = {
    "construct": lambda step: type(step)(**FIELDS, batch_size=[32]),
    "read": lambda step: step.obs,
    "write": lambda step: setattr(step, "obs", FIELDS["obs"]),
    "index": lambda step: step[3],
    "stack": lambda step: torch.stack([step] * 8),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("base", [TypedTensorDict, TensorClass])
def test_typed(benchmark, base, operation):
    cls = type("Step", (base,), {"__annotations__": dict.fromkeys(FIELDS, torch.Tensor)})
    benchmark(OPERATIONS[operation], cls(**FIELDS, batch_size=[32]))
