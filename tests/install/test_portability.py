"""The packages import where the Unix-only parts of the standard library are missing."""

import sys

from support import public_api
from support.environments import call

# The libraries come first: their Linux builds need some of what is then taken away.
WITHOUT_UNIX = """
import importlib, mmap, os, signal, sys
import ctypes, multiprocessing.heap, multiprocessing.pool, subprocess, tempfile, uuid
import numpy, torch, torch._dynamo, torch.distributed.checkpoint

sys.platform = "win32"
for name in ("fcntl", "grp", "posix", "pwd", "resource", "termios"):
    sys.modules[name] = None
removed = {
    os: "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE fchmod fdatasync fork getuid "
        "memfd_create posix_ pread pwrite readv register_at_fork sched_ statvfs sysconf writev",
    mmap: "MADV_ MAP_ PROT_",
    signal: "SIGALRM SIGBUS SIGKILL",
}
for module, prefixes in removed.items():
    for name in dir(module):
        if name.startswith(tuple(prefixes.split())):
            delattr(module, name)

for name in sys.argv[1:]:
    importlib.import_module(name)
packed = sys.modules["tensordict"].TensorDict(a=torch.ones(2**22)).consolidate()
print(packed["a"].sum().item())
"""


def test_every_module_imports_and_a_large_block_is_packed():
    printed = call(sys.executable, "-c", WITHOUT_UNIX, *public_api.module_names())
    assert float(printed) == 2**22
