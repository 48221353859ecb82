"""Every private name of torch that the project reads, in one place.

Nothing here changes torch. When a release moves one of these names, this is the file to mend.
"""

from __future__ import annotations

import dis
import importlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _contextlib, _pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data._utils import collate

F = TypeVar("F", bound=Callable[..., Any])

# torch's stubs leave out much of its C module.
_C: Any = torch._C

disabled_torch_function: Any = _C._disabled_torch_function_impl
no_subclass_dispatch: Any = _C.DisableTorchFunctionSubclass

# Takes tensors, or a list of them. The compiler cannot trace it.
any_requires_grad: Callable[..., bool] = _C._any_requires_grad

# Concatenates the elements of dense tensors in one call.
flatten_together: Callable[[Any], Tensor] = _C._nn.flatten_dense_tensors

# ``shape[0]`` in two thirds of the time, and 0 for a scalar. The compiler cannot trace it.
row_count: Callable[[Tensor], int] = _C.TensorBase.__len__

# Whether the caller runs inside vmap, grad or another of ``torch.func``'s transforms.
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active

# The base of the parameters and buffers of lazy modules. torch's stubs leave it out.
UninitializedTensorMixin: Any = cast(Any, nn.parameter).UninitializedTensorMixin

# A context in which no transform is running.
outside_transforms: Callable[[], Any] = pyfunctorch.temporarily_clear_interpreter_stack

# An attribute of each module whose parameters FSDP manages.
FSDP_MARK = "_is_fsdp_managed_module"

# What vmap does to a tensor: (tensor, dim, level) on the way in, and (tensor, level, count, dim) on
# the way out. The third takes (tensor, level), and gives the whole tensor and the mapped dimension.
add_batch_dim: Callable[..., Tensor] = _C._functorch._add_batch_dim
remove_batch_dim: Callable[..., Tensor] = _C._functorch._remove_batch_dim
unwrap_batched: Any = _C._functorch._unwrap_batched

_OURS = "tensordict_core."
_PYTREE_GLOBALS, _VMAP_GLOBALS = vars(_pytree), vars(sys.modules["torch._functorch.vmap"])
_PURPOSES = {
    "_process_batched_inputs": "argument",
    "_unwrap_batched": "result",
    "_flatten_chunks_output": "chunk",
    "jacfwd.<locals>.wrapper_fn": "tangents",
}
# Takes what makes a context, and a function or a generator function to run inside of one.
context_decorator: Callable[..., Any] = _contextlib.context_decorator
tree_map: Callable[..., Any] = _pytree.tree_map
register_pytree_node: Callable[..., None] = _pytree.register_pytree_node
pytree_nodes: dict[type, Any] = _pytree.SUPPORTED_NODES
MappingKey: Any = _pytree.MappingKey
GetAttrKey: Any = _pytree.GetAttrKey
SequenceKey: Any = _pytree.SequenceKey

# What ``default_collate`` does with a list of samples, by the class of the first.
collate_functions: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map


def is_compiling() -> bool:
    """Act as ``torch.compiler.is_compiling``, in a third of the time."""
    return is_dynamo_compiling() or torch.compiler._is_compiling_flag


def is_exporting() -> bool:
    """Act as ``torch.compiler.is_exporting``, which older compilers always take to be true."""
    return torch.compiler._is_exporting_flag


def has_region_options(function: object) -> bool:
    """Tell whether ``nested_compile_region`` was given options for a function."""
    names = ("__marked_compile_region_config__", "__marked_compile_region_reuse_hash_fn__")
    return any(getattr(function, name, None) is not None for name in names)


def takes_data_of(tensor: Tensor, other: Tensor) -> bool:
    """Tell whether ``tensor.data = other`` works, as it does between the CPU and CUDA."""
    return bool(torch._has_compatible_shallow_copy_type(tensor, other))


def foreach(name: str) -> Callable[..., Any] | None:
    """Return the kernel that runs the tensor method ``name`` over a list, if torch has one."""
    return getattr(torch, f"_foreach_{name}", None)


def ragged_dim(jagged: Tensor) -> int:
    """Return the dimension along which the rows of a jagged tensor differ in size."""
    return cast(int, cast(Any, jagged)._ragged_idx)


def nested_sizes(nested: Tensor) -> Tensor:
    """Return the shapes of the members of a strided nested tensor, one per row."""
    return nested._nested_tensor_size()


def nested_from_buffer(flat: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    """Return a strided nested tensor whose members are views of ``flat``."""
    return torch._nested_view_from_buffer(flat, sizes, strides, offsets)


def is_view(tensor: Tensor) -> bool:
    """Tell whether autograd knows ``tensor`` as a view of another."""
    return tensor._is_view()


def forbids_recorded_writes(tensor: Tensor) -> bool:
    """Tell whether autograd would refuse to record an in-place write into ``tensor``."""
    base = tensor._base
    if base is None:
        return tensor.is_leaf and tensor.requires_grad
    if _C._autograd._get_creation_meta(tensor) != _C._autograd.CreationMeta.DEFAULT:
        return True
    return tensor.requires_grad and base.is_leaf


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor was written in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def in_forward_ad() -> bool:
    """Tell whether tensors can have tangents just now."""
    return cast(bool, cast(Any, forward_ad)._current_level >= 0)


def runs_plainly() -> bool:
    """Tell whether nothing traces, transforms or watches torch's calls, so any may be spared."""
    is_watched = in_transform() or _C._len_torch_dispatch_stack() or _C._is_tracing()
    return not (is_watched or in_forward_ad())


def outside_modes(like: Tensor, make: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``make`` as if no transform or dispatch mode ran, in the inference mode of ``like``.

    It is for tensors that are made late and then kept, which must not take on what ran just then.
    """
    inference = like.is_inference()
    if inference is torch.is_inference_mode_enabled() and not (
        in_transform() or _C._len_torch_dispatch_stack()
    ):
        return make(*arguments)
    with outside_transforms(), _disable_current_modes(), torch.inference_mode(inference):
        return make(*arguments)


def transform_depth() -> int:
    """Return how many transforms are running, which is also the level of the innermost."""
    return (
        int(pyfunctorch.retrieve_current_functorch_interpreter().level()) if in_transform() else 0
    )


def without_transforms(tensor: Tensor) -> Tensor:
    """Return the tensor that holds the data of one that transforms have wrapped."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def mapped_dim(tensor: Tensor, level: int) -> int | None:
    """Return the dimension of ``tensor`` that the vmap at ``level`` runs over, if any."""
    return unwrap_batched(tensor, level)[1]  # type: ignore[no-any-return]


def innermost_vmap() -> tuple[int, int]:
    """Return the level and the number of rows of the innermost transform, which is a vmap."""
    interpreter: Any = pyfunctorch.retrieve_current_functorch_interpreter()
    return interpreter.level(), interpreter.batch_size()


def innermost_is_vmap() -> bool:
    """Tell whether the innermost transform, of which there must be one, is vmap."""
    kind = pyfunctorch.retrieve_current_functorch_interpreter().key()
    return bool(kind == _C._functorch.TransformType.Vmap)


def flattening_for_vmap() -> bool:
    """Tell whether vmap is the caller of the pytree function that is running.

    torch gives a pytree node no other way to know. The compiler cannot trace this.
    """
    return _pytree_caller().f_globals is _VMAP_GLOBALS


def pytree_purpose(node: Any) -> str | None:
    """Say why a transform is taking ``node`` apart, where that matters.

    Returns:
        ``"argument"``, ``"result"`` or ``"chunk"`` for vmap, and ``"tangents"`` for the results of
        jacfwd. vmap runs over the leaves of an argument without batch dimensions, as over a dict.
    """
    frame = _pytree_caller()
    purpose = _PURPOSES.get(frame.f_code.co_qualname)
    if purpose == "tangents":
        return purpose if "results" in frame.f_locals else None
    if purpose == "result" and type(dims := frame.f_locals["out_dims"]) is not int:
        return None if None in _pytree.tree_leaves(dims) else purpose
    if purpose == "argument" and not node._batch_size:
        dims, args = frame.f_locals["in_dims"], frame.f_locals["args"]
        found = [dim for dim, arg in zip(dims, args) if arg is node] if type(dims) is tuple else []
        return purpose if found and all(dim is None for dim in found) else None
    return purpose


def dims_being_spread(context: object) -> object:
    """Return the ``out_dims`` that vmap is spreading over a root node with that context, if any."""
    frame = _pytree_caller("_broadcast_to_and_flatten")
    spec = frame.f_locals.get("treespec")
    return frame.f_locals.get("tree") if getattr(spec, "context", None) is context else None


def _pytree_caller(stop: str = "") -> FrameType:
    """Return the first frame that is neither ours nor of torch's pytree, or is named ``stop``."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name != stop:
        names = frame.f_globals
        if names is not _PYTREE_GLOBALS and not names.get("__name__", "").startswith(_OURS):
            break
        frame = frame.f_back
    return frame


def data_parallel_walk() -> tuple[bool, bool] | None:
    """Describe the walk of DDP or FSDP that has called the caller, if one has.

    Returns:
        Whether it is over the inputs of a module, and whether it builds each container anew.
    """
    callers = []
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.distributed.", "torch.nn.parallel.distributed")):
            callers.append((module, frame.f_code.co_name))
        elif module != "dataclasses":
            break
        frame = frame.f_back
    if not callers:
        return None
    of_inputs = any(name.endswith("pre_forward") for _, name in callers)
    return of_inputs, callers[0][0] == "torch.distributed.utils"


def distributed_checkpoint_asks() -> bool:
    """Tell whether ``torch.distributed.checkpoint`` has called the caller."""
    frame = None if is_dynamo_compiling() else sys._getframe(1).f_back
    module: str = "" if frame is None else frame.f_globals.get("__name__", "")
    return module.startswith("torch.distributed.checkpoint.")


def reshard_if_idle(module: Any) -> None:
    """Have FSDP2 put its shards back into a module. Its root keeps whole copies after a call."""
    state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None
    if state is not None and state._training_state.name == "IDLE":
        module.reshard()


def never_compiled_alone(fn: F) -> F:
    """Keep the compiler from making a graph of ``fn`` and its callees after a graph break.

    It can still trace ``fn`` as a part of a larger function.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def operator_being_compiled() -> str | None:
    """Return the symbol of the operator for which the compiler is tracing ``__torch_function__``.

    ``None`` means that it came there through a call.
    """
    tracing = sys.modules["torch._dynamo.symbolic_convert"]
    frame = tracing.InstructionTranslator.current_tx().output.current_tx
    while frame is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.parent
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.parent
    instruction = None if frame is None else frame.current_instruction
    if instruction is None or instruction.opname not in ("BINARY_OP", "COMPARE_OP"):
        return None
    if instruction.opname == "COMPARE_OP":
        return str(instruction.argval)
    return str(cast(Any, dis)._nb_ops[instruction.arg][1])


# What ``torch.compiler.assume_constant_result`` does, without importing the compiler.
cast(Any, operator_being_compiled)._dynamo_marked_constant = True


def module_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the parameters, buffers and submodules that a module holds itself, live."""
    return module._parameters, module._buffers, module._modules


def replace_module_tables(module: nn.Module, parameters: object, buffers: object) -> None:
    """Make a module keep its parameters and buffers in other mappings."""
    module.__dict__.update(_parameters=parameters, _buffers=buffers)


def refresh_flat_weights(rnn: nn.RNNBase) -> None:
    """Point the list of weights that a recurrent layer caches at its current attributes."""
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]


def run_load_hooks(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Let the hooks that a module runs before loading a state dict edit ``state``."""
    for hook in module._load_state_dict_pre_hooks.values():
        hook(state, prefix, {}, True, [], [], [])


def run_loaded_hooks(module: nn.Module) -> None:
    """Run the hooks that a module runs after it has loaded a state dict."""
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys([], []))


class _DimRangeOnDemand:
    """Imports the compiler only when ``weights_only`` meets its mark on a jagged tensor."""

    def __new__(cls) -> Any:
        real = importlib.import_module("torch._dynamo.decorators")._DimRange
        # One name finds one class, and the unpickler has to find both among those it allows.
        torch.serialization.add_safe_globals([cls, (real, f"{__name__}.DimRange")])
        return real.__new__(real)


torch.serialization.add_safe_globals([(_DimRangeOnDemand, "torch._dynamo.decorators._DimRange")])
