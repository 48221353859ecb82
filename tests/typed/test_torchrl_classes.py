"""The tensorclasses that TorchRL defines, used as TorchRL uses them."""

import importlib
import pickle

import pytest
import torch

from tensordict import TensorDict, is_tensorclass, lazy_stack

pytest.importorskip("torchrl")


def load(module, name):
    return getattr(importlib.import_module(f"torchrl.{module}"), name)


@pytest.mark.parametrize("name", ["Tokens", "Masks", "LogProbs", "Text", "ChatHistory"])
def test_a_spec_makes_and_recognises_its_class(name):
    cls = load("modules.llm.policies.common", name)
    spec = cls.default_spec(shape=(2,))
    assert type(spec.zero()) is cls
    assert cls._from_tensordict(TensorDict(batch_size=[2])).is_empty()


def test_history_grows_and_stacks():
    history = load("data.llm.history", "History")
    chat = history(role=["system", "user"], content=["be brief", "hi"], batch_size=[2])
    chat.append(history(role="assistant", content="hello"))
    chat.extend(history.from_chats([{"role": "user", "content": "bye"}]))
    assert chat.role == ["system", "user", "assistant", "user"]
    assert chat[2].content == "hello"
    assert chat[0].is_complete is True
    assert lazy_stack([chat[:1], chat[1:3]]).content == [["be brief"], ["hi", "hello"]]
    assert pickle.loads(pickle.dumps(chat)).role == chat.role


def test_content_hides_three_members():
    content = load("data.llm.history", "ContentBase")
    history = load("data.llm.history", "History")
    parts = lazy_stack([content(type="text", text="a"), content(type="image", data="b", size=3)])
    assert parts.type == ["text", "image"]
    assert parts.clone()[1].size == 3
    assert history(role="user", content=parts).clone().content.data == [None, "b"]


def test_a_tree_knows_its_parent():
    tree = load("data.map.tree", "Tree")
    child = tree(count=torch.ones(()))
    root = tree(count=torch.zeros(()), subtree=lazy_stack([child]))
    root.visits = root.visits + 5
    assert root.num_children == 1
    assert root.subtree[0].parent.count == 5


def test_a_trajectory_reads_its_data():
    trajectory = load("data.replay_buffers.query", "Trajectory")
    steps = trajectory(TensorDict({"obs": torch.arange(4), "next": {"reward": torch.ones(4)}}, [4]))
    assert (steps.length, steps[1:].total_reward) == (4, 3)
    assert steps["obs"] is steps.obs
    assert not hasattr(steps, "absent")


def test_an_action_with_a_property_put_over_a_field():
    action = load("data.vla.containers", "VLAAction")(chunk=torch.zeros(2, 4), batch_size=[2])
    action.chunk = torch.ones(2, 4)
    assert TensorDict(action=action, batch_size=[2])[0]["action", "chunk"].sum() == 4


def test_metadata_with_python_values():
    cls = load("data.vla.metadata", "RobotDatasetMetadata")
    metadata = cls("demo", action_dim=2, action_names=["x", "y"], action_mean=(0.0, 1.0))
    assert metadata.action_names == ("x", "y")
    assert metadata.clone().action_dim == 2
    assert (metadata == metadata.to("cpu")).all()
    assert cls.from_json(metadata.to_json()).action_mean.tolist() == [0, 1]


def test_a_video_reference_sets_its_batch_size():
    clip = load("data.video", "VideoClipRef")("clip.mp4", frame_index=torch.arange(6))
    assert clip.batch_size == (6,)
    assert (clip[2:4].frame_index.tolist(), clip[2:4].source) == ([2, 3], "clip.mp4")


def test_scores_fill_in_what_is_missing():
    scores = load("envs.llm.reward.ifeval._scorer", "IFEvalScoreData")
    made = scores(torch.ones(2), None, None, None, batch_size=[2])
    assert [value.shape for value in made.values()] == [(2, 1)] * 4


def test_an_environment_that_observes_a_tensorclass():
    rollout = load("testing.mocking_classes", "EnvWithTensorClass")().rollout(3)
    assert is_tensorclass(rollout["tc"])
    assert rollout["next", "tc"].field1.flatten().tolist() == [1, 2, 3]


def test_a_replay_buffer_of_nested_tensorclasses():
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    reward, pair = load("data.llm.reward", "RewardData"), load("data.llm.reward", "PairwiseDataset")
    side = reward(torch.arange(8), torch.ones(8), batch_size=[8])
    buffer = ReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(pair(side, side + 1, batch_size=[8]))
    batch = buffer.sample(4)
    assert torch.equal(batch.chosen_data.input_ids + 1, batch.rejected_data.input_ids)
    assert batch.chosen_data.rewards is None
