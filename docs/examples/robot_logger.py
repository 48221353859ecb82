"""A robot logs its steps, is killed, and goes on, while a trainer samples from the log.

Run: python docs/examples/robot_logger.py
"""

import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch

from tensordict import NonTensorStack, TensorDict, append_memmap

STEPS_PER_APPEND = 4
STEPS_PER_LIFE = 60


def readings(first: int) -> TensorDict:
    """Return a few steps. Each value follows from the step's number, so a trainer can check it."""
    numbers = range(first, first + STEPS_PER_APPEND)
    step = torch.tensor(numbers)
    clouds = [torch.full((number % 5, 3), float(number)) for number in numbers]
    return TensorDict(
        step=step,
        arm={"angles": step[:, None] * torch.ones(7)},
        points=torch.nested.nested_tensor(clouds, layout=torch.jagged),
        event=NonTensorStack(*(f"step {number}" for number in numbers)),
        batch_size=[STEPS_PER_APPEND],
    )


def record(log: Path) -> None:
    """Start a log, or go on where it ends, and never stop."""
    if not log.exists():
        readings(0).save(log)
    for first in itertools.count(len(TensorDict.load(log)), STEPS_PER_APPEND):
        append_memmap(log, readings(first))


def train_until(log: Path, steps: int, logger: multiprocessing.Process) -> int:
    """Sample from the log while it grows, and return its length once it has that many steps."""
    while logger.is_alive():
        if log.exists():
            data = TensorDict.load(log)
            batch = data[torch.randint(len(data), (16,))]
            rows = zip(
                batch["step"].tolist(), batch["event"], batch["points"].unbind(), strict=True
            )
            for number, event, cloud in rows:
                assert event == f"step {number}" and cloud.shape == (number % 5, 3)
            if len(data) >= steps:
                return len(data)
        time.sleep(0.01)
    raise RuntimeError("The logger has stopped.")


def main() -> None:
    """Kill the logger twice, and check that no step is lost, torn or logged twice."""
    with tempfile.TemporaryDirectory() as folder:
        log, seen = Path(folder, "log"), 0
        for _ in range(2):
            logger = multiprocessing.Process(target=record, args=(log,))
            logger.start()
            try:
                seen = train_until(log, seen + STEPS_PER_LIFE, logger)
            finally:
                logger.kill()
                logger.join()
            data = TensorDict.load(log)
            assert len(data) >= seen and data["step"].tolist() == list(range(len(data)))
            assert torch.equal(data["arm", "angles"][:, 0], data["step"].float())
            seen = len(data)
        print(f"The logger was killed twice, and all {seen} steps are whole and in order.")


if __name__ == "__main__":
    main()
