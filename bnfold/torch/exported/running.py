"""Make an exported program into a module that can be run, compared and timed.

To verify a fold, bnfold compares inner tensors of the original and the folded model. It reads them
by wrapping submodules, but a program's module calls aten operators, not layers. So each node of
interest gets a *probe*: an `nn.Identity` that is called on the node's result.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.torch.files.given_inputs import own_example
from bnfold.torch.model.examples import Example, read_examples
from bnfold.torch.model.private import set_tensors
from bnfold.torch.model.running import quiet
from bnfold.torch.trace.calls import widened

PROBES = "graph_node"
"""The name of the submodule that holds the probes."""


def exported_examples(
    exported: ExportedProgram, args: Any, kwargs: Any, calls: Sequence[Any]
) -> list[Example]:
    """The calls to run the program on: `args` and `kwargs` first, and then the further `calls`.

    Without `args` and `kwargs`, the first is the example that the program was exported with.
    """
    if args is None and kwargs is None:
        args, kwargs = own_example(exported)
    listed = [calls] if isinstance(calls, str | Mapping | Tensor) else calls
    methods = (call.get("method") if isinstance(call, Mapping) else call for call in listed)
    if any(isinstance(method, str) and method != "forward" for method in methods):
        raise InputError(
            "an exported program has no other method than forward. Leave the name out of calls"
        )
    return read_examples(nn.Identity(), args, kwargs, listed)  # any module with a forward will do


def as_module(
    exported: ExportedProgram, probes: Mapping[str, str] | None = None, in_float64: bool = False
) -> nn.Module:
    """A copy of a program that can be called.

    Args:
        exported: The program.
        probes: For each probe's name, the node whose result it gets.
        in_float64: Whether to widen all tensors, and all casts.
    """

    def own_copy(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        tensor = item.detach().to(widened(item.dtype) if in_float64 else item.dtype, copy=True)
        if isinstance(item, nn.Parameter):
            return nn.Parameter(tensor, requires_grad=False)
        return tensor

    with torch.inference_mode(False), quiet():
        # `module()` shares the program's tensors, so call it on a twin that has its own.
        twin = copy.copy(exported)
        state = {name: own_copy(item) for name, item in exported.state_dict.items()}
        constants = {name: own_copy(item) for name, item in exported.constants.items()}
        set_tensors(twin, state, constants)
        module = twin.module()
    # The module's nodes may have new names, and `from_node` gives those in the program.
    copied = (node for node in module.graph.nodes if node.meta.get("from_node"))
    nodes = {node.meta["from_node"][0].name: node for node in copied}
    for probe, name in (probes or {}).items():
        module.add_submodule(f"{PROBES}.{probe}", nn.Identity())
        with module.graph.inserting_after(nodes[name]):
            module.graph.call_module(f"{PROBES}.{probe}", (nodes[name],))
    if in_float64:
        for node in module.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _widened)
    module.recompile()
    return module


def _widened(item: Any) -> Any:
    return widened(item) if isinstance(item, torch.dtype) else item
