"""Training checkpoints: the state of several objects, saved and restored as one."""

from tensordict_consolidate.checkpoint._calls import load_checkpoint, read_states, save_checkpoint
from tensordict_consolidate.checkpoint._file import VERSION, is_checkpoint, open_files
from tensordict_consolidate.checkpoint._parts import CheckpointMismatchError
from tensordict_consolidate.checkpoint._values import as_tensordict

__all__ = [
    "VERSION",
    "CheckpointMismatchError",
    "as_tensordict",
    "is_checkpoint",
    "load_checkpoint",
    "open_files",
    "read_states",
    "save_checkpoint",
]
