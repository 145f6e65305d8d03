"""Make an exported program into a module that can be run, compared and timed."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.torch.exported.modes import refuse_training
from bnfold.torch.files.archives import quiet
from bnfold.torch.files.given_inputs import own_example
from bnfold.torch.model.examples import Example, read_examples
from bnfold.torch.model.private import set_tensors

PROBES = "graph_node"
"""The submodule whose children hand on the inner tensors that verification hooks."""


def exported_examples(
    exported: ExportedProgram, args: Any, kwargs: Any, calls: Sequence[Any]
) -> list[Example]:
    """The given calls, or else the one that the program was exported with."""
    if args is None and kwargs is None:
        args, kwargs = own_example(exported)
    listed = [calls] if isinstance(calls, str | Mapping | Tensor) else calls
    methods = (call.get("method") if isinstance(call, Mapping) else call for call in listed)
    if any(isinstance(method, str) and method != "forward" for method in methods):
        raise InputError(
            "an exported program has no other method than forward. Leave the name out of calls"
        )
    return read_examples(nn.Identity(), args, kwargs, listed)


def runnable(exported: ExportedProgram) -> nn.Module:
    refuse_training(exported)
    return as_module(exported)


def as_module(
    exported: ExportedProgram,
    probes: Mapping[str, str] | None = None,
    exact: Mapping[str, Tensor] | None = None,
) -> nn.Module:
    """A runnable copy. `probes` gives a node's name for each probe. With `exact` tensors, it runs in float64."""

    def own(name: str, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        dtype = torch.float64 if exact is not None and item.is_floating_point() else item.dtype
        tensor = (exact or {}).get(name, item).detach().to(dtype, copy=True)
        return (
            nn.Parameter(tensor, requires_grad=False) if isinstance(item, nn.Parameter) else tensor
        )

    with torch.inference_mode(False), quiet():
        twin, tables = copy.copy(exported), (exported.state_dict, exported.constants)
        set_tensors(
            twin, *({name: own(name, item) for name, item in table.items()} for table in tables)
        )
        module = twin.module()
    nodes = {
        node.meta["from_node"][0].name: node
        for node in module.graph.nodes
        if node.meta.get("from_node")
    }
    for probe, name in (probes or {}).items():
        module.add_submodule(f"{PROBES}.{probe}", nn.Identity())
        with module.graph.inserting_after(nodes[name]):
            module.graph.call_module(f"{PROBES}.{probe}", (nodes[name],))
    for node in module.graph.nodes if exact is not None else ():
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _widened)
    module.recompile()
    return module


def _widened(item: Any) -> Any:
    return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item
