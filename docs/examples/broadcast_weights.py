"""Hands a trainer's weights to workers, and sums what the workers measure with them.

Run it with: torchrun --standalone --nproc-per-node 3 docs/examples/broadcast_weights.py
"""

import os

import torch
import torch.distributed as dist

from tensordict import TensorDict

TRAINER = 0
STEPS = 3


def main() -> None:
    torch.manual_seed(int(os.environ["RANK"]))
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    weights = TensorDict.from_module(model).data
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    probe = torch.ones(8)

    # Last, because the first optimizer imports a module of torch that would hold on to the group,
    # whose threads would then outlive destroy_process_group().
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    for step in range(STEPS):
        message = TensorDict()
        if rank == TRAINER:
            optimizer.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
            message.update({"weights": weights, "version": f"v{step}"})

        # All weights travel as one block. The workers need not know what is coming.
        message = message.broadcast(TRAINER)
        weights.update_(message["weights"])

        with torch.no_grad():
            output = model(probe)
        totals = TensorDict(output=output.clone(), ranks=torch.tensor(1))
        totals.all_reduce()
        torch.testing.assert_close(totals["output"], output * world_size)
        if rank == world_size - 1:
            print(f"{message['version']}: {totals['ranks']} ranks agree")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
