"""TorchRL's checkpoints, other than the default one of a storage."""

import pytest
import torch

pytest.importorskip("torchrl")

from torchrl.checkpoint import Checkpoint, StateDictCheckpointAdapter
from torchrl.data import Flat2TED, FlatStorageCheckpointer, LazyTensorStorage, OneHot, ReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss
from torchrl.testing.mocking_classes import CountingEnv

from support.rl_jobs import assert_holds


def flat_checkpointer():
    class TensorsOnly(Flat2TED):
        def _call(self, *, data, **options):
            return super()._call(data=data.filter_non_tensor_data(), **options)

    checkpointer = FlatStorageCheckpointer()
    checkpointer._load_hooks = [TensorsOnly()]
    return checkpointer


def steps():
    return CountingEnv(max_steps=3).rollout(20, break_when_any_done=False)


def test_a_flat_checkpoint_loads_through_the_hook_of_the_manual(tmp_path):
    data = steps()
    saved, loaded = (ReplayBuffer(storage=LazyTensorStorage(20)) for _ in range(2))
    saved.storage.checkpointer = FlatStorageCheckpointer()
    loaded.storage.checkpointer = flat_checkpointer()
    saved.extend(data)
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert_holds(loaded[:], data)


@pytest.mark.parametrize("payload", ["directory", "archive", "consolidated", "torch"])
def test_a_run_comes_back_from_its_checkpoint(payload, tmp_path):
    def run():
        loss = DQNLoss(QValueActor(torch.nn.Linear(3, 2), spec=OneHot(2)), action_space="one_hot")
        buffer = ReplayBuffer(storage=LazyTensorStorage(20))
        checkpoint = Checkpoint(buffer=buffer)
        checkpoint.register("loss", loss, adapter=StateDictCheckpointAdapter(payload))
        return checkpoint, loss, buffer

    data, (first, loss, buffer), (second, new_loss, new_buffer) = steps(), run(), run()
    buffer.extend(data)
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    assert_holds(new_buffer[:], data)
    assert_holds(new_loss.value_network_params, loss.value_network_params)
    assert_holds(new_loss.target_value_network_params, loss.target_value_network_params)
