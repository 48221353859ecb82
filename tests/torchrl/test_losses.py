"""Losses give under ``torch.compile(fullgraph=True)`` what they give without it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytest.importorskip("torchrl")

from torchrl.data import Bounded, OneHot
from torchrl.modules import MLP, Actor, QValueActor, ValueOperator
from torchrl.objectives import DQNLoss, SoftUpdate, TD3Loss

from tensordict import TensorDict


def dqn():
    actor = QValueActor(nn.Linear(3, 2), spec=OneHot(2))
    return DQNLoss(actor, action_space="one_hot", double_dqn=True)


def td3():
    spec = Bounded(-1, 1, (2,))
    critic = ValueOperator(MLP(5, 1, num_cells=[4]), in_keys=["observation", "action"])
    return TD3Loss(Actor(nn.Linear(3, 2), spec=spec), critic, action_spec=spec, policy_noise=0.0)


def transitions():
    done = torch.rand(8, 1) > 0.7
    after = {"observation": torch.randn(8, 3), "reward": torch.randn(8, 1), "done": done}
    action = torch.eye(2)[torch.randint(2, (8,))]
    return TensorDict(observation=torch.randn(8, 3), action=action, next=after, batch_size=[8])


def total_and_gradients(call, loss, batch):
    total = sum(value for key, value in call(batch.clone()).items() if key.startswith("loss"))
    return total, torch.autograd.grad(total, list(loss.parameters()))


@pytest.mark.parametrize("build", [dqn, td3])
def test_a_loss_compiles_whole_and_sees_updated_targets(build):
    loss = build()
    targets = SoftUpdate(loss, eps=0.5)
    loss(transitions())
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    for attempt in range(2):
        batch = transitions()
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            got = total_and_gradients(compiled, loss, batch)
        assert_close(got, total_and_gradients(loss, loss, batch))
        with torch.no_grad():
            for weight in loss.parameters():
                weight.add_(0.1)
        targets.step()
