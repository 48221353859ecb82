"""Whether a tensor is in its file already, and what keeps it from being written there."""

from __future__ import annotations

import os

from torch import Tensor

from tensordict_consolidate.common.mapped import ArenaOrigin, FileOrigin, Mode, origin_of


def lives_at(tensor: Tensor, path: str | None) -> bool:
    """Tell whether ``tensor`` writes through to the start of that file, or to anonymous memory."""
    origin = origin_of(tensor)
    if path is None or not isinstance(origin, FileOrigin):
        return path is None and isinstance(origin, ArenaOrigin)
    return (
        origin.shared
        and origin.is_at(path)
        and tensor.is_contiguous()
        and tensor.data_ptr() == tensor.untyped_storage().data_ptr()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def refuse_second_copy(tensor: Tensor, path: str, copy_existing: bool) -> None:
    """Refuse to write to ``path`` a tensor that another file holds, unless that is wanted."""
    origin = None if copy_existing else origin_of(tensor)
    if not isinstance(origin, FileOrigin) or origin.identity is None:
        return
    if not origin.is_at(path) and origin.path != path:
        raise RuntimeError(
            f"A filename was provided but the tensor already has a file associated "
            f"({origin.path}). To copy it to {path}, pass copy_existing=True."
        )


def exists_error(path: str) -> RuntimeError:
    """Return the error for a file that is in the way."""
    return RuntimeError(f"The file {path} already exists. To replace it, pass existsok=True.")


def check_mode(mode: Mode) -> None:
    """Raise ``ValueError`` for an unknown way to map a file."""
    if mode not in (None, "r", "r+"):
        raise ValueError(f"mode must be None, 'r' or 'r+', got {mode!r}.")


def is_writable(path: str) -> bool:
    """Tell whether this process may write to a file or directory."""
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
