"""Makes ``td * tensor`` and the other operators work under ``torch.compile``.

The compiler never asks the container for an operator whose other operand is a tensor. It calls a
method of the tensor instead, the reflected one if need be, and that arrives here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from tensordict_core._node.kernels import Node
from tensordict_core._registry import torch_functions
from tensordict_core._torch_private import operator_being_compiled

# For a method called as ``tensor.method(td)``, the operator that ``td`` has to run.
_OF_TENSOR = {
    "add": "add",
    "mul": "mul",
    "sub": "rsub",
    "__rsub__": "sub",
    "div": "rtruediv",
    "__rdiv__": "truediv",
    "pow": "rpow",
    "__rpow__": "pow",
    "__rmod__": "mod",
    "__and__": "and",
    "bitwise_and": "and",
    "__or__": "or",
    "bitwise_or": "or",
    "__xor__": "xor",
    "bitwise_xor": "xor",
    "__eq__": "eq",
    "ne": "ne",
    "lt": "gt",
    "le": "ge",
    "gt": "lt",
    "ge": "le",
}
# A strict export passes Python's own operators, with the operands in their order.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_IN_PLACE = ("+=", "-=", "*=", "/=", "**=")


def _tensor_method(name: str) -> Callable[..., Any]:
    def call(*operands: Any, **options: Any) -> Any:
        # ``td += tensor`` arrives just as ``td + tensor`` does. Only the bytecode tells them apart.
        symbol = operator_being_compiled() if is_dynamo_compiling() else None
        if symbol is None or not isinstance(operands[1], Node):
            return NotImplemented
        method = f"__i{name}__" if symbol in _IN_PLACE else f"__{name}__"
        return getattr(operands[1], method)(operands[0])

    return call


def _python_operator(name: str, reflected: str) -> Callable[..., Any]:
    def call(left: Any, right: Any) -> Any:
        if isinstance(left, Node):
            return getattr(left, f"__{name}__")(right)
        return getattr(right, f"__{reflected}__")(left)

    return call


# By name, since the compiler does not find by identity the methods that torch writes in Python.
for _method, _name in _OF_TENSOR.items():
    torch_functions[_method] = _tensor_method(_name)
for _name in _ARITHMETIC:
    torch_functions[getattr(operator, _name)] = _python_operator(_name, f"r{_name}")
    torch_functions[getattr(operator, f"i{_name}")] = _python_operator(f"i{_name}", f"r{_name}")
