"""Runs a function on several real gloo ranks, which talk over loopback."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_ranks(size, seconds=90):
    """Decorate `function(rank)` to run it at once on `size` ranks, and raise what they raise.

    The ranks are forks, which start much sooner than new interpreters.
    """
    if sys.platform != "linux" or not dist.is_available():
        pytest.skip("needs fork and torch.distributed")

    def run(function):
        with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            folder, context = Path(name), multiprocessing.get_context("fork")
            ranks = [
                context.Process(target=_serve, args=(function, rank, size, folder))
                for rank in range(size)
            ]
            for process in ranks:
                process.start()
            deadline = time.monotonic() + seconds
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()
            reports = [path.read_text() for path in sorted(folder.glob("*.txt"))]
            assert [process.exitcode for process in ranks] == [0] * size, (
                "\n".join(reports) or "a rank died or ran out of time"
            )

    return run


def _serve(function, rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    try:
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=30)
        )
        function(rank)
        # gloo's barrier can raise the error of an earlier collective that was meant to fail.
        dist.all_reduce(torch.zeros(1))
        dist.destroy_process_group()
    except BaseException:
        (folder / f"{rank}.txt").write_text(f"Rank {rank}: {traceback.format_exc()}")
        sys.exit(1)
