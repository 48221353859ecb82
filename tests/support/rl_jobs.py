"""Environments and checks for the TorchRL jobs. Worker processes import them from here."""

import torch
from torchrl.data import Binary, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase, GymEnv, RewardSum, StepCounter, TransformedEnv

import tensordict
from tensordict import TensorDict


def cart_pole(max_steps=200, **options):
    assert "+" in tensordict.__version__, "a worker process imported the PyPI release"
    env = TransformedEnv(GymEnv("CartPole-v1", **options), StepCounter(max_steps))
    env.append_transform(RewardSum())
    env.set_seed(0)
    return env


def short_cart_pole():
    return cart_pole(30, categorical_action_encoding=True)


def mlp(inputs, outputs, width=64):
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, outputs),
    )


def assert_holds(got, want):
    """Every tensor of ``want`` is in ``got``, with the same dtype and values."""
    pairs = list(want.items(True, True))
    assert pairs
    for key, value in pairs:
        assert got[key].dtype == value.dtype, key
        assert torch.equal(got[key], value), key


class Matching(EnvBase):
    """Each of three agents sees one of two cues, and is paid for naming it."""

    AGENTS, LENGTH = 3, 4

    def __init__(self):
        super().__init__()

        def per_agent(**specs):
            return Composite(agents=Composite(specs, shape=(self.AGENTS,)))

        self.observation_spec = per_agent(cue=Unbounded((self.AGENTS, 2)))
        self.action_spec = per_agent(action=Categorical(2, (self.AGENTS,)))
        self.reward_spec = per_agent(reward=Unbounded((self.AGENTS, 1)))
        self.done_spec = Binary(1, dtype=torch.bool)
        self.steps = 0

    def _observe(self):
        cue = torch.eye(2)[torch.randint(2, (self.AGENTS,))]
        agents = TensorDict(cue=cue, batch_size=[self.AGENTS])
        return TensorDict(agents=agents, done=torch.tensor([self.steps == self.LENGTH]))

    def _reset(self, tensordict):
        self.steps = 0
        return self._observe()

    def _step(self, tensordict):
        self.steps += 1
        right = tensordict["agents", "action"] == tensordict["agents", "cue"].argmax(-1)
        return self._observe().set(("agents", "reward"), right.float().unsqueeze(-1))

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Spelling(EnvBase):
    """The observation is the text written so far. Each action adds a letter, until it is full."""

    LETTERS = "abc"

    def __init__(self, length=3):
        super().__init__()
        self.length = length
        self.observation_spec = Composite(
            text=NonTensor((), example_data=">"), size=Unbounded((1,))
        )
        self.action_spec = Categorical(len(self.LETTERS))
        self.reward_spec = Unbounded((1,))

    def _observe(self, text):
        done = torch.tensor([len(text) > self.length])
        return TensorDict(text=text, size=torch.tensor([float(len(text))]), done=done)

    def _reset(self, tensordict):
        return self._observe(">")

    def _step(self, tensordict):
        text = tensordict["text"] + self.LETTERS[tensordict["action"]]
        return self._observe(text).set("reward", torch.tensor([float(text.count("a"))]))

    def _set_seed(self, seed):
        torch.manual_seed(seed)
