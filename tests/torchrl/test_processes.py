"""Environments and collectors in spawned processes, which share memory with the parent."""

import pytest
import torch

pytest.importorskip("torchrl")
pytest.importorskip("gymnasium")

from torchrl.collectors import MultiSyncCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import ParallelEnv, SerialEnv

from support.rl_jobs import assert_holds, short_cart_pole
from tensordict import from_module
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential


def lean_into_the_fall(td):
    return td.set("action", (td["observation"][..., 2] > 0.02).long())


def rollout(env):
    try:
        env.set_seed(7)
        return env.rollout(100, lean_into_the_fall, break_when_any_done=False)
    finally:
        env.close()


def test_parallel_env_gives_the_rollout_of_serial_env():
    serial = rollout(SerialEnv(2, short_cart_pole))
    parallel = rollout(ParallelEnv(2, short_cart_pole, mp_start_method="spawn"))
    assert (parallel.batch_size, parallel.names) == ((2, 100), [None, "time"])
    assert set(parallel.keys(True, True)) == set(serial.keys(True, True))
    assert_holds(parallel, serial)
    done = parallel["next", "done"][..., 0]
    assert (done[0] != done[1]).any(), "no worker was reset without the other"
    assert (parallel["step_count"][:, 1:, 0][done[:, :-1]] == 0).all()

    parallel["episode"] = (parallel["step_count"] == 0).flatten().cumsum(0).view(2, 100)
    padded = split_trajectories(parallel, trajectory_key="episode")
    assert padded.batch_size[0] == parallel["episode"].max()
    assert_holds(padded[padded["mask"]], parallel.reshape(-1))


def test_collector_processes_act_on_updated_weights():
    net = torch.nn.Linear(4, 2)
    policy = TensorDictSequential(
        TensorDictModule(net, ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=torch.distributions.Categorical
        ),
    )
    weights = from_module(policy).data.clone()
    collector = MultiSyncCollector(
        [short_cart_pole] * 2, policy, frames_per_batch=40, total_frames=-1
    )
    try:
        batches = iter(collector)
        first = next(batches).clone()
        assert first.batch_size == (2, 20)
        torch.testing.assert_close(first["logits"], net(first["observation"]).detach())
        for action in (0, 1):
            bias = 50 * torch.eye(2)[action]
            weights.zero_()["module", "0", "module", "bias"].copy_(bias)
            collector.update_policy_weights_(weights)
            batch = next(batches)
            assert (batch["logits"] == bias).all()
            assert (batch["action"] == action).all()
    finally:
        collector.shutdown()
