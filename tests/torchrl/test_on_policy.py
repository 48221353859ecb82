"""On-policy training: PPO on one agent, and on several with nested keys."""

import pytest
import torch

pytest.importorskip("torchrl")
pytest.importorskip("gymnasium")

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import ExplorationType, SerialEnv, check_env_specs, set_exploration_type
from torchrl.modules import MultiAgentMLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from support.rl_jobs import Matching, cart_pole, mlp
from tensordict.nn import TensorDictModule

GAMMA, LAMBDA = 0.98, 0.9


def descend(optimizer, terms):
    optimizer.zero_grad()
    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
    optimizer.step()


def advantage_by_loop(batch, value_net):
    after = batch["next"]
    future = GAMMA * value_net(after["observation"]) * ~after["terminated"]
    errors = (after["reward"] + future - value_net(batch["observation"])).flatten().tolist()
    advantages = [0.0]
    for error, done in zip(errors[::-1], after["done"].flatten().tolist()[::-1], strict=True):
        advantages.append(error + (0.0 if done else GAMMA * LAMBDA * advantages[-1]))
    return torch.tensor(advantages[:0:-1])


def test_ppo_learns_to_balance_the_pole():
    frames, env, value_net = 512, cart_pole(), mlp(4, 1)
    actor = ProbabilisticActor(
        TensorDictModule(mlp(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        spec=env.action_spec,
        distribution_class=OneHotCategorical,
        return_log_prob=True,
    )
    critic = ValueOperator(value_net, in_keys=["observation"])
    gae = GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.005, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=8 * frames,
        auto_register_policy_transforms=False,
    )
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(frames), sampler=SamplerWithoutReplacement(), batch_size=128
    )
    returns = []
    for batch in collector:
        assert batch.names == ["time"]
        running = ~batch["next", "done"][:-1, 0]
        assert torch.equal(
            batch[:-1][running]["next", "observation"], batch[1:][running]["observation"]
        )
        returns.append(batch["next", "episode_reward"][batch["next", "done"]])
        with torch.no_grad():
            wanted = advantage_by_loop(batch, value_net)
            torch.testing.assert_close(gae(batch)["advantage"][:, 0], wanted, atol=1e-3, rtol=1e-3)
        buffer.extend(batch)
        for _ in range(6):
            for rows in buffer:
                descend(optimizer, loss(rows))
    collector.shutdown()
    assert torch.cat(returns[-2:]).mean() > 2 * returns[0].mean()


def test_agents_with_nested_keys_each_learn_their_cue():
    env = SerialEnv(2, Matching)
    check_env_specs(env)

    def per_agent(outputs, key):
        net = MultiAgentMLP(
            2, outputs, Matching.AGENTS, centralized=False, share_params=False, depth=1, num_cells=8
        )
        return TensorDictModule(net, [("agents", "cue")], [("agents", key)])

    actor = ProbabilisticActor(
        per_agent(2, "logits"),
        in_keys=[("agents", "logits")],
        out_keys=[env.action_key],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    loss = ClipPPOLoss(actor, per_agent(1, "value"))
    ends = {name: ("agents", name) for name in ("done", "terminated", "value")}
    loss.set_keys(reward=env.reward_key, action=env.action_key, **ends)
    loss.make_value_estimator(gamma=0.1, lmbda=0.5)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-2)
    collector = Collector(env, actor, frames_per_batch=32, total_frames=32 * 12)
    rewards = []
    for batch in collector:
        assert batch["agents"].batch_size == (2, 16, Matching.AGENTS)
        assert batch["agents", "action_log_prob"].shape == (2, 16, Matching.AGENTS)
        reward = batch["next", "agents", "reward"]
        right = batch["agents", "action"] == batch["agents", "cue"].argmax(-1)
        assert torch.equal(reward[..., 0], right.float())
        for name in ("done", "terminated"):
            batch["next", "agents", name] = batch["next", name].unsqueeze(-1).expand_as(reward)
        rewards.append(reward.mean())
        with torch.no_grad():
            loss.value_estimator(batch, params=loss.critic_network_params)
        for _ in range(3):
            descend(optimizer, loss(batch))
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        final = env.rollout(20, actor, break_when_any_done=False)
    collector.shutdown()
    assert rewards[0] < 0.8
    assert final["next", "agents", "reward"].min() == 1
