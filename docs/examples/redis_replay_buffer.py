"""A replay buffer in Redis: two processes fill it while a third samples from it.

Start a server with: redis-server --port 7777 --save ""
Then run: python docs/examples/redis_replay_buffer.py --port 7777
"""

import argparse
import multiprocessing
import time

import torch

from tensordict import TensorDict, TensorDictStore

CAPACITY = 1000
WRITERS = 2
ROWS_PER_WRITE = 25
SCHEMA = {
    "observation": ([4], torch.float32),
    ("next", "observation"): ([4], torch.float32),
    "reward": ([], torch.float32),
    "writer": ([], torch.int8),
    "filled": ([], torch.bool),
}


def write(buffer: TensorDictStore, writer: int) -> None:
    """Go three times round this writer's share of the rows."""
    torch.manual_seed(writer)
    own_rows = torch.arange(writer, CAPACITY, WRITERS)
    for rows in own_rows.repeat(3).split(ROWS_PER_WRITE):
        observation = torch.randn(len(rows), 4)
        steps = {
            "observation": observation,
            ("next", "observation"): observation + 1,
            "reward": observation[:, 0],
            "writer": torch.full((len(rows),), writer),
            "filled": torch.ones(len(rows), dtype=torch.bool),
        }
        buffer[rows] = TensorDict(steps, batch_size=[len(rows)])
        time.sleep(0.005)


def sample(buffer: TensorDictStore, size: int) -> TensorDict:
    """Read random rows. Each is from one write, however the writers interleave."""
    batch = buffer[torch.randint(CAPACITY, (size,))]
    batch = batch[batch["filled"]]
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1)
    assert torch.equal(batch["reward"], batch["observation"][:, 0])
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    address = vars(parser.parse_args())

    buffer = TensorDictStore.from_schema(SCHEMA, batch_size=[CAPACITY], **address)
    # The handle is pickled for each process, which opens a connection of its own.
    context = multiprocessing.get_context("spawn")
    writers = [context.Process(target=write, args=(buffer, number)) for number in range(WRITERS)]
    try:
        for writer in writers:
            writer.start()
        sampled = 0
        while any(writer.is_alive() for writer in writers):
            sampled += len(sample(buffer, 256))
            time.sleep(0.01)
        assert [writer.exitcode for writer in writers] == [0] * WRITERS
        counts = buffer["writer"][buffer["filled"]].bincount().tolist()
        print(f"rows by writer: {counts}; rows sampled meanwhile: {sampled}")
    finally:
        buffer.clear_redis()
        buffer.close()


if __name__ == "__main__":
    main()
