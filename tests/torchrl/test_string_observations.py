"""Observations that are strings stay with their rows, from the environment to the buffer."""

from functools import partial

import pytest
import torch

pytest.importorskip("torchrl")


from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.envs import ParallelEnv, SerialEnv, check_env_specs
from torchrl.testing.mocking_classes import EnvWithMetadata

from support.rl_jobs import Spelling


def assert_rows_agree(steps):
    assert steps.numel()
    for step in steps.reshape(-1).unbind(0):
        text = step["text"] + Spelling.LETTERS[step["action"]]
        assert step["next", "text"] == text
        assert step["size"] == len(text) - 1
        assert step["next", "reward"] == text.count("a")


@pytest.fixture
def steps():
    # The two lengths make the environments reset at different times.
    env = SerialEnv(2, [partial(Spelling, 3), partial(Spelling, 4)])
    collector = Collector(env, None, frames_per_batch=12, total_frames=24)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    return torch.cat(batches, 1)


def test_the_environment_matches_its_specs():
    check_env_specs(Spelling())
    assert_rows_agree(Spelling().rollout(5))


def test_each_environment_keeps_its_own_text(steps):
    assert [[len(text) for text in row] for row in steps["text"]] == [
        [1, 2, 3] * 4,
        [1, 2, 3, 4] * 3,
    ]
    assert_rows_agree(steps)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_buffer_and_its_checkpoint_keep_the_text(steps, storage, tmp_path):
    rows, buffer = steps.reshape(-1), ReplayBuffer(storage=storage(20), batch_size=16)
    buffer.extend(rows[:12])
    buffer.extend(rows[12:])
    texts = list(rows["next", "text"])
    assert list(buffer[:]["next", "text"]) == texts[20:] + texts[4:20]
    assert_rows_agree(buffer.sample())

    buffer.dumps(tmp_path)
    restored = ReplayBuffer(storage=storage(20), batch_size=16)
    restored.loads(tmp_path)
    assert list(restored[:]["next", "text"]) == texts[20:] + texts[4:20]
    assert_rows_agree(restored.sample())


def test_workers_step_with_an_object_in_their_state():
    env = ParallelEnv(2, EnvWithMetadata, mp_start_method="fork")
    try:
        assert env.rollout(3)["next", "non_tensor"] == [[1, 2, 3]] * 2
    finally:
        env.close(raise_if_closed=False)
