"""Runs mypy over a program in which each line that should be flagged says so."""

import re
import subprocess
import sys

import pytest

from support import REPOSITORY

PROGRAM = """
from typing import assert_type

import torch
from torch import Tensor

from tensordict_typed import TensorClass, TypedTensorDict, tensorclass

class Step(TypedTensorDict):
    obs: Tensor
    mask: Tensor | None = None

class Rewarded(Step):
    reward: Tensor

class Fixed(TypedTensorDict, frozen=True):
    obs: Tensor

class Sample(TensorClass, nocast=True):
    image: Tensor
    subset: str = "train"

@tensorclass
class Decorated:
    image: Tensor

x = torch.zeros(3)
step = Rewarded(obs=x, reward=x, batch_size=[3], device="cpu", names=["t"], lock=False)
assert_type(step.obs, Tensor)
assert_type(step.batch_size, torch.Size)
assert_type(step[0], Rewarded)
assert_type(step[1:].clone().unsqueeze(0) + 1, Rewarded)
assert_type(Step.from_tensordict(step).validate(), Step)
Step(obs=x, maks=x)  # call-arg
Rewarded(obs=x)  # call-arg
Step(obs="text")  # arg-type
step.rewrad  # attr-defined
step[0].rewrad = x  # attr-defined
step.obs = "text"  # assignment
Fixed(obs=x).obs = x  # misc

sample = Sample(x, "test", batch_size=[3])
assert_type(sample[0], Sample)
assert_type(sample[0].subset, str)
Sample()  # call-arg
Sample(x, subset=1)  # arg-type
sample.imgae  # attr-defined
assert_type(Decorated(x).image, Tensor)
Decorated(imgae=x)  # call-arg
"""


def test_mypy_flags_the_marked_lines_and_no_other(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # Run from the root, mypy finds the cache that the lint left there.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    run = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    flagged = set(re.findall(r"program\.py:(\d+): error: .*\[([\w-]+)\]$", run.stdout, re.M))
    lines = enumerate(PROGRAM.split("\n"), start=1)
    marked = {(str(number), line.split("# ")[1]) for number, line in lines if "# " in line}
    assert flagged == marked, run.stdout + run.stderr
