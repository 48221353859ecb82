"""Says which module failed, and which of its inputs were missing."""

from __future__ import annotations

from typing import Any

from tensordict_core import TensorCollection
from tensordict_core.nn._keys import absent_keys

_LONGEST_NAME = 200


def explain(error: Exception, module: Any, callee: object, tensordict: TensorCollection) -> None:
    """Note on ``error`` that it arose in ``module``, which was calling ``callee``.

    Raises:
        KeyError: If it looks caused by the ``None`` that stood in for a missing input.
    """
    who = describe(module, callee)
    missing = absent_keys(tensordict, module.in_keys)
    if missing and (isinstance(error, (TypeError, AttributeError)) or "None" in str(error)):
        raise _missing_inputs_error(who, missing, tensordict) from error
    error.add_note(f"In {who}." + (f" The input has no entry at {missing}." if missing else ""))


def describe(module: Any, callee: object) -> str:
    """Return one line that tells a module from its neighbours."""
    name = getattr(callee, "__qualname__", None) or " ".join(repr(callee).split())
    return (
        f"{type(module).__name__}({name[:_LONGEST_NAME]}, in_keys={module.in_keys}, "
        f"out_keys={module.out_keys})"
    )


def require(module: Any, callee: object, tensordict: TensorCollection, keys: list[Any]) -> None:
    """Raise ``KeyError`` if one of the entries that a module cannot do without is missing."""
    if missing := absent_keys(tensordict, keys):
        raise _missing_inputs_error(describe(module, callee), missing, tensordict)


def _missing_inputs_error(who: str, missing: list[Any], tensordict: TensorCollection) -> KeyError:
    return KeyError(
        f"Some tensors that are necessary for the module call are missing: {missing}, wanted by "
        f"{who}. The tensordict has the keys {sorted(tensordict.keys(True, True), key=str)!r:.500}."
    )
