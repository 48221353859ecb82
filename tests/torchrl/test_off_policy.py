"""Off-policy training from a replay buffer in memory-mapped files, and its checkpoint."""

import pytest
import torch

pytest.importorskip("torchrl")
pytest.importorskip("gymnasium")

from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from support.rl_jobs import assert_holds, mlp
from tensordict import MemoryMappedTensor
from tensordict.nn import NormalParamExtractor, TensorDictModule

CAPACITY, TOTAL, TAU = 250, 300, 0.05


def make_loss(env, **options):
    net = torch.nn.Sequential(mlp(3, 2, 16), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[32, 32]), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, **options)
    loss.make_value_estimator(gamma=0.1)
    return actor, loss, SoftUpdate(loss, tau=TAU)


def make_buffer(folder):
    storage = LazyMemmapStorage(CAPACITY, scratch_dir=folder)
    return TensorDictReplayBuffer(storage=storage, batch_size=64)


def seeded_terms(loss, batch):
    torch.manual_seed(1)
    return loss(batch.clone()).detach()


@pytest.fixture
def env():
    env = GymEnv("Pendulum-v1")
    env.set_seed(0)
    return env


def test_sac_trains_from_files_and_resumes_from_a_checkpoint(env, tmp_path):
    actor, loss, updater = make_loss(env)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-2)
    buffer, history, errors = make_buffer(tmp_path / "live"), [], []
    collector = Collector(env, actor, frames_per_batch=50, total_frames=TOTAL)
    for batch in collector:
        history.append(batch.clone())
        buffer.extend(batch)
        for _ in range(25):
            terms = loss(buffer.sample())
            optimizer.zero_grad()
            (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
            optimizer.step()
            updater.step()
            errors.append(terms["loss_qvalue"].item())
    collector.shutdown(close_env=False)
    assert sum(errors[-10:]) < sum(errors[:10]) / 5

    # The newest frames have replaced the oldest.
    history = torch.cat(history)
    ring = torch.cat([history[CAPACITY:], history[TOTAL - CAPACITY : CAPACITY]])
    assert_holds(buffer[:], ring)
    assert isinstance(buffer.storage[:]["observation"], MemoryMappedTensor)
    assert (tmp_path / "live" / "observation.memmap").exists()
    sample = buffer.sample()
    assert_holds(sample, ring[sample["index"]])

    buffer.dumps(tmp_path / "checkpoint")
    restored = make_buffer(tmp_path / "restored")
    restored.loads(tmp_path / "checkpoint")
    assert_holds(restored[:], ring)
    assert restored.extend(history[:2].clone()).tolist() == [TOTAL - CAPACITY, TOTAL - CAPACITY + 1]
    assert_holds(buffer[:], ring)

    torch.save(loss.state_dict(), tmp_path / "loss.pt")
    _, twin, _ = make_loss(env)
    assert seeded_terms(twin, sample)["loss_qvalue"] != seeded_terms(loss, sample)["loss_qvalue"]
    twin.load_state_dict(torch.load(tmp_path / "loss.pt"))
    assert_holds(seeded_terms(twin, sample), seeded_terms(loss, sample))


def test_the_target_critics_follow_the_trained_ones(env):
    _, loss, updater = make_loss(env)
    online, target = loss.qvalue_network_params, loss.target_qvalue_network_params
    online.data.add_(1.0)
    before = {key: value.clone() for key, value in target.items(True, True)}
    updater.step()
    assert len(before) == 6
    for key, old in before.items():
        assert not target[key].requires_grad
        torch.testing.assert_close(target[key].data, old + TAU)


def test_critics_give_the_same_loss_with_and_without_vmap(env):
    _, batched, _ = make_loss(env)
    _, looped, _ = make_loss(env, deactivate_vmap=True)
    looped.load_state_dict(batched.state_dict())
    batch = env.rollout(16)
    torch.testing.assert_close(
        seeded_terms(looped, batch).to_dict(), seeded_terms(batched, batch).to_dict()
    )
