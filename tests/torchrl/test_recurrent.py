"""A policy whose state travels in the tensordict from step to step."""

import pytest
import torch

pytest.importorskip("torchrl")
pytest.importorskip("gymnasium")

from torchrl.collectors import Collector
from torchrl.envs import InitTracker
from torchrl.modules import LSTMModule, QValueModule, set_recurrent_mode

from support.rl_jobs import cart_pole
from tensordict.nn import TensorDictModule, TensorDictSequential


def test_a_recurrent_policy_agrees_with_its_plain_lstm():
    memory = LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="features")
    env = (
        cart_pole(7)
        .append_transform(InitTracker())
        .append_transform(memory.make_tensordict_primer())
    )
    head = TensorDictModule(torch.nn.Linear(8, 2), ["features"], ["action_value"])
    policy = TensorDictSequential(memory, head, QValueModule(spec=env.action_spec))
    collector = Collector(env, policy, frames_per_batch=30, total_frames=30)
    (batch,) = [batch.clone() for batch in collector]
    collector.shutdown()

    starts = batch["is_init"].flatten().nonzero().flatten().tolist()
    assert len(starts) >= 5
    for episode in batch.tensor_split(starts[1:]):
        features, (last_state, _) = memory.lstm(episode["observation"])
        torch.testing.assert_close(episode["features"], features.detach())
        torch.testing.assert_close(episode[-1]["next", "recurrent_state_h"], last_state.detach())
        assert not episode[0]["recurrent_state_h"].any()

    # Training reads whole sequences at once, and must restart the state where an episode does.
    with set_recurrent_mode(True):
        again = policy(batch.exclude("features", "action_value"))
    torch.testing.assert_close(again["action_value"].detach(), batch["action_value"])
    again["action_value"].sum().backward()
    assert memory.lstm.weight_hh_l0.grad.abs().sum() > 0
