"""Prepare the copy of a model that is run to record its operators, from which folds are planned.

A fold edits one module at a time, so each module of this copy holds tensors of its own: tied
weights are untied, and parametrized or pruned weights are computed once and stored ("baked").

Each parameter or buffer gets a `Slot`, in which the trace notes the operators that read it. That
tells whether a fold can give it new numbers without changing anything else. `is_plain` holds for an
ordinary dense tensor, and not for a sparse or quantized one, or a subclass with its own operators.
"""

import copy
from typing import Any

import torch
from torch import nn

from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.editing import bake, replace_tensor
from bnfold.torch.model.private import Convolution, NormBase, buffers_of, children_of, parameters_of
from bnfold.torch.model.tensors import is_plain, join, stored_tensors
from bnfold.torch.trace.calls import Slot

LAYERS = (nn.Linear, Convolution)


def baked_copy(model: nn.Module) -> nn.Module:
    """Copy a model, with its tied tensors untied and its computed weights stored."""
    # deepcopy would keep tied tensors tied. So its memo gets a ready copy of each module's dicts.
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
            # An RNN caches a list of its weights, which `to()` rebuilds. If the list were stale,
            # the RNN would rebuild it in its next forward, in the middle of the recording.
            module.to()
    return result


def _own_copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or isinstance(tensor, nn.Parameter) or not is_plain(tensor):
        return copy.deepcopy(tensor)
    return tensor.detach().clone()  # deepcopy refuses a buffer that autograd computed


def _is_bakeable(module: nn.Module) -> bool:
    """Whether it is a layer or a norm whose weights are the same on every call."""
    if not isinstance(module, (*LAYERS, NormBase)):
        return False
    parametrizations = children_of(module).get("parametrizations")
    if parametrizations is None:
        return True
    # In training mode, spectral_norm updates its buffers, and a dropout (which has `p`) is random.
    training = [part for part in parametrizations.modules() if part.training]
    return not any(buffers_of(part) or hasattr(part, "p") for part in training)


def python_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that are not TorchScript, by path."""
    modules = model.named_modules()
    return {path: each for path, each in modules if not isinstance(each, torch.jit.ScriptModule)}


def add_slots(model: nn.Module) -> dict[str, Slot]:
    """Make a slot for each stored tensor, and give each layer without a bias a dummy one of zeros.

    The trace then shows whether the layer's forward would use a bias that a fold adds.
    """
    modules = python_modules(model)
    dummies = set()
    for path, module in modules.items():
        parameters = parameters_of(module)
        weight = parameters.get("weight")
        lacks_bias = "bias" in parameters and parameters["bias"] is None
        if isinstance(module, LAYERS) and weight is not None and lacks_bias:
            channels = module.out_features if isinstance(module, nn.Linear) else module.out_channels
            replace_tensor(
                module, "bias", torch.zeros(channels, dtype=weight.dtype, device=weight.device)
            )
            dummies.add(join(path, "bias"))
    return {
        name: Slot(name, tensor, is_dummy_bias=name in dummies)
        for name, tensor in stored_tensors(model).items()
        if name.rpartition(".")[0] in modules and is_plain(tensor)
    }


def tied_to_embeddings(model: nn.Module) -> set[str]:
    """The names of the weights that are tied to an embedding's table.

    They are untied in the recorded copy like any others, so ask this of the user's model. No fold
    may edit them: untying would double a large table, and libraries tie it again on loading.
    """
    tables = {
        id(parameters_of(module)["weight"])
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and "weight" in parameters_of(module)
    }
    return {name for name, tensor in stored_tensors(model).items() if id(tensor) in tables}
