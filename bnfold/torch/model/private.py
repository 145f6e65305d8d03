"""The private names of PyTorch that bnfold uses, in one place, since a release may move them."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch import python as python_dispatch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
InstanceNorm = torch.nn.modules.instancenorm._InstanceNorm
NormBase = torch.nn.modules.batchnorm._NormBase
Convolution = torch.nn.modules.conv._ConvNd
Dropout = torch.nn.modules.dropout._DropoutNd

OperatorBase = torch._ops.OperatorBase
OpOverloadPacket = torch._ops.OpOverloadPacket
OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
DisableTorchFunction = torch._C.DisableTorchFunction
assert_in_script = torch._assert
has_kernel = torch._C._dispatch_has_kernel
detect_fake_mode = torch._guards.detect_fake_mode
enable_python_dispatcher = python_dispatch.enable_python_dispatcher
inference_batch_norm = torch.ops.aten._native_batch_norm_legit_no_training.default
pytree = torch.utils._pytree
tree_leaves = pytree.tree_leaves
tree_map_only = pytree.tree_map_only

# A module's own dicts. They can be written to, and they list None and repeated entries too.
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
pre_hooks_of: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
forward_hooks_of: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(
    "_forward_pre_hooks", "_forward_hooks"
)
load_hooks_of: Callable[[nn.Module], dict[int, Any]] = attrgetter("_load_state_dict_pre_hooks")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

pruned_name: Callable[[Any], str] = attrgetter("_tensor_name")  # of a pruning hook
signature_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")  # of an operator

# Of an exported program or its module: the conditions on its input sizes, the nesting of its
# arguments, and the method that checks those arguments and flattens them.
guards_of: Callable[[Any], list[str]] = attrgetter("_guards_code")
input_layout_of: Callable[[Any], Any] = attrgetter("_in_spec")
checked_flattener: Callable[[Any], Any] = attrgetter("_get_flat_args_with_check")

COMPILED_MODULE = "_orig_mod"  # the child of torch.compile's wrapper
VERSIONS = "_metadata"  # the attribute of a state dict that holds its modules' versions
# The attributes that `ExportedProgram.module()` adds to those of any GraphModule.
ADDED_BY_UNLIFTING = ("_in_spec", "_out_spec", "_guards_fn", "range_constraints", "validate_inputs")
# The attributes of `torch` that run code, such as an import, when they are read.
MADE_ON_DEMAND = frozenset({*torch._lazy_modules, *torch._deprecated_attrs})  # type: ignore[attr-defined]


class OperatorMode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """While it is active, `run(func, args, kwargs)` is called in place of each aten operator."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes longer than a whole fold


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward hook runs with the module: one of its own, or a global one."""
    registry = torch.nn.modules.module
    global_hooks = registry._global_forward_pre_hooks, registry._global_forward_hooks
    return any(global_hooks) or any(forward_hooks_of(module))


def is_compiler_loaded() -> bool:
    """Whether anything can be compiled yet. If not, skip `torch.compiler`: its import is slow."""
    return "torch._dynamo" in sys.modules


def set_tensors(exported: Any, state: dict[str, Any], constants: dict[str, Any]) -> None:
    """Replace the weights and constants of an `ExportedProgram`, which has no setter for them."""
    exported._state_dict = state
    exported._constants = constants


def pt2_loaders() -> tuple[Any, Any]:
    """The reader class and the function behind `torch.export.load`, which are slow to import."""
    from torch.export.pt2_archive._package import PT2ArchiveReader, load_pt2

    return PT2ArchiveReader, load_pt2
