"""The private names of PyTorch that bnfold uses to catch train/eval mistakes as a program runs.

`bnfold.watch` and `bnfold.require_eval` get them from here, since a PyTorch release may move them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch
from torch import nn

# The children of the wrappers that torch.compile and torch.export put around a model.
WRAPPED_MODULES = ("_orig_mod", "_export_root")
# Every `backward()` and `autograd.grad()` ends here.
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
# The tracer of torch.fx keeps its own copy of `Module.__call__`.
MODULE_CALL_IN_FX = torch.fx._symbolic_trace, "_orig_module_call"

# Autograd numbers each thread's nodes in order, which shows the model call that made a node.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
# This returns None outside compiled code.
compiler_callback: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_initialised(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run on it."""
    return "_modules" in vars(module)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` was applied to the module or its `forward`."""
    has_compiled_forward = hasattr(module.forward, "_torchdynamo_orig_callable")
    return has_compiled_forward or module._compiled_call_impl is not None


def compiled_graphs() -> int:
    """How many graphs `torch.compile` has made. It does not import the compiler, which is slow."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def hide_from_compiler(function: Any, with_callees: bool = True) -> Any:
    """Make `torch.compile` run this function as it is, without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's operators from the program's own function modes and dispatch modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
