"""The copy of a model that is recorded: each module holds its weights as plain tensors of its own."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from bnfold.torch.model.copies import bake, copy_model, put
from bnfold.torch.model.private import Convolution, NormBase, buffers_of, children_of, parameters_of
from bnfold.torch.model.tensors import is_plain, join, stored_tensors
from bnfold.torch.trace.calls import Slot

LAYERS = (nn.Linear, Convolution)


def baked_copy(model: nn.Module) -> nn.Module:
    """A copy with computed weights stored and tied tensors untied, since a fold edits one module at a time."""
    memo: dict[int, Any] = {}
    with torch.inference_mode(False):
        for module in python_modules(model).values():
            for registry in parameters_of(module), buffers_of(module):
                memo[id(registry)] = {name: _own_copy(tensor) for name, tensor in registry.items()}
    result = copy_model(model, memo)
    for module in list(result.modules()):
        if _is_bakeable(module):
            bake(module)
        elif isinstance(module, nn.RNNBase):
            module.to()  # lists its new weights now, or the first call would do so while it is recorded
    return result


def _own_copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    is_computed = tensor is not None and not isinstance(tensor, nn.Parameter) and is_plain(tensor)
    return tensor.detach().clone() if tensor is not None and is_computed else copy.deepcopy(tensor)


def _is_bakeable(module: nn.Module) -> bool:
    """Whether it is a layer or norm with constant weights. spectral_norm, for one, is so in eval mode only."""
    if not isinstance(module, (*LAYERS, NormBase)):
        return False
    computing = children_of(module).get("parametrizations")
    return computing is None or not any(
        p.training and (buffers_of(p) or hasattr(p, "p")) for p in computing.modules()
    )


def python_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {
        path: module
        for path, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    }


def add_slots(model: nn.Module) -> dict[str, Slot]:
    """Makes a slot for each stored tensor. A layer without a bias gets a placeholder of zeros."""
    modules, placeholders = python_modules(model), set()
    for path, module in modules.items():
        weight = parameters_of(module).get("weight")
        if (
            isinstance(module, LAYERS)
            and weight is not None
            and parameters_of(module).get("bias", ...) is None
        ):
            channels = module.out_features if isinstance(module, nn.Linear) else module.out_channels
            put(module, "bias", torch.zeros(channels, dtype=weight.dtype, device=weight.device))
            placeholders.add(join(path, "bias"))
    return {
        name: Slot(name, tensor, is_placeholder=name in placeholders)
        for name, tensor in stored_tensors(model).items()
        if name.rpartition(".")[0] in modules and is_plain(tensor)
    }


def tied_to_embeddings(model: nn.Module) -> set[str]:
    """The weights that are tied to an embedding. Untying would double that table, and libraries tie it again."""
    holders: dict[int, list[str]] = defaultdict(list)
    for path, module in python_modules(model).items():
        for name, tensor in parameters_of(module).items():
            holders[id(tensor)].append(join(path, name))
    tables = (
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    )
    return {
        name
        for table in tables
        if "weight" in parameters_of(table)
        for name in holders[id(table.weight)]
    }
