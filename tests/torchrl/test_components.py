"""Parts of TorchRL that lean on an unusual corner of the container."""

import pytest
import torch

pytest.importorskip("torchrl")

from torchrl.data.llm import History
from torchrl.envs import Hash, ParallelEnv, check_env_specs
from torchrl.modules import MultiAgentMLP, VmapModule
from torchrl.testing.mocking_classes import HeterogeneousCountingEnv

from support.rl_jobs import Spelling
from tensordict import TensorDict
from tensordict.nn import TensorDictModule


def test_agents_may_have_actions_of_different_sizes():
    env = HeterogeneousCountingEnv()
    check_env_specs(env)
    steps = env.rollout(3, return_contiguous=False)
    assert [agent["action"].shape for agent in steps[0]["lazy"].unbind(0)] == [(3,), (2,), (2,)]


def test_worker_processes_send_strings_beside_their_buffers():
    env = ParallelEnv(2, Spelling, mp_start_method="spawn", use_buffers=True)
    try:
        steps = env.rollout(3)
    finally:
        env.close()
    words = [">" + "".join(Spelling.LETTERS[i] for i in row) for row in steps["action"].tolist()]
    assert list(steps[:, -1]["next", "text"]) == words


def test_a_transform_reads_the_string_of_each_step():
    measure = Hash(["text"], ["length"], hash_fn=lambda text: torch.tensor(len(text)))
    assert Spelling().append_transform(measure).rollout(3)["length"].tolist() == [1, 2, 3]


def test_conversations_may_differ_in_length():
    def chat(*texts):
        return [{"role": "user", "content": text} for text in texts]

    history = History.from_chats([chat("a"), chat("b", "c")])
    assert [list(texts) for texts in history.content] == [["a"], ["b", "c"]]


def test_vmap_module_maps_over_a_batch_dimension():
    td = TensorDict(x=torch.arange(6.0).view(3, 2), batch_size=[3])
    VmapModule(TensorDictModule(lambda row: row.dot(row), "x", "y"), 0)(td)
    assert td["y"].tolist() == [1, 13, 41]


@pytest.mark.parametrize("share_params", [True, False])
def test_lazy_layers_of_agents_learn_their_size(share_params):
    net = MultiAgentMLP(None, 2, 3, centralized=False, share_params=share_params, num_cells=[4])
    assert net(torch.ones(5, 3, 7)).shape == (5, 3, 2)
    assert net.params["0", "weight"].shape[-2:] == (4, 7)
