"""Every job here runs TorchRL as released, and only ever on this project's tensordict."""

import pytest


@pytest.fixture(autouse=True)
def _seeded_on_our_tensordict():
    import torch

    import tensordict
    import tensordict_core

    assert "+" in tensordict.__version__, f"this is the PyPI release: {tensordict.__file__}"
    assert tensordict.TensorDict is tensordict_core.TensorDict
    torch.manual_seed(0)
