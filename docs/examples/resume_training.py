"""A run that is stopped and resumed ends with the same weights as one that never stopped.

Run it with ``python docs/examples/resume_training.py``.
"""

import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tensordict import load_checkpoint, save_checkpoint

STEPS, SAVE_EVERY, WORDS = 40, 10, 50


def train(checkpoint, stop_at=STEPS, seed=0):
    """Go on from the checkpoint if there is one, and return the model."""
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    model = nn.Sequential(nn.Embedding(WORDS, 16), nn.Dropout(0.1), nn.Linear(16, WORDS))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[15, 30])

    run = {"model": model, "optimizer": optimizer, "schedule": schedule}
    step = load_checkpoint(checkpoint, run)["step"] if checkpoint.exists() else 0
    print(f"{checkpoint.name}: starting at step {step}")
    saving = None
    while step < stop_at:
        words = torch.from_numpy(np.random.randint(WORDS, size=random.randint(8, 32)))
        loss = nn.functional.cross_entropy(model(words), (words + 1) % WORDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        step += 1
        if step % SAVE_EVERY == 0:
            saving = save_checkpoint(checkpoint, {**run, "step": step}, background=True)
    if saving is not None:
        saving.result()
    return model


def main():
    with tempfile.TemporaryDirectory() as name:
        unbroken = train(Path(name, "unbroken.ckpt"))
        train(Path(name, "stopped.ckpt"), stop_at=27)
        # Another seed: all that matters now comes from the checkpoint.
        resumed = train(Path(name, "stopped.ckpt"), seed=1)
    same = all(map(torch.equal, unbroken.parameters(), resumed.parameters()))
    print(f"the same weights, bit for bit: {same}")
    return 0 if same else 1


if __name__ == "__main__":
    raise SystemExit(main())
