"""The two examples that span processes run as their docstrings say."""

import os
import subprocess
import sys

import pytest

from support import REPOSITORY
from support.ranks import LOOPBACK
from support.redis_server import free_port

EXAMPLES = REPOSITORY / "docs" / "examples"


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named loopback interface")
def test_weights_are_broadcast_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    output = run(*launcher, *rendezvous, EXAMPLES / "broadcast_weights.py")
    assert [f"v{step}: 2 ranks agree" in output for step in range(3)] == [True] * 3


ENDS_WITH_A_COLLECTIVE = """
import os, torch, torch.distributed as dist
from tensordict import TensorDict

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
import torch.distributed.nn  # Its default arguments hold the group, as after the first optimizer.

# The main thread goes on the moment that a result is there, ahead of the thread that made it.
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, {min(os.sched_getaffinity(0))})
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
totals = TensorDict(a=torch.ones(2), b=torch.ones(2))
totals.all_reduce()
dist.destroy_process_group()
print(totals["a"].tolist())

# That race is lost only now and then. This thread loses it every time.
import threading, time
from tensordict_consolidate.transport._work import lend
def hold(buffer):
    time.sleep(0.3)
    print("released")
threading.Thread(target=hold, args=[lend(torch.ones(1))], daemon=True).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_a_program_that_ends_with_a_collective_exits_cleanly():
    assert run("-c", ENDS_WITH_A_COLLECTIVE) == "[1.0, 1.0]\nreleased\n"


def test_a_replay_buffer_has_two_writers_and_a_reader(redis_address):
    address = ["--host", redis_address["host"], "--port", redis_address["port"]]
    assert "rows by writer: [500, 500]" in run(EXAMPLES / "redis_replay_buffer.py", *address)
