"""Replace the tensors of a module in place. Use it on a copy, and never on the user's model.

Folding a BatchNorm rewrites a layer's weight. So `bake` first makes a computed weight a stored one:

    weight = weight_g * weight_v / norm(weight_v), on each call   ->   weight, a plain parameter
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bnfold.torch.model.private import (
    buffers_of,
    children_of,
    load_hooks_of,
    parameters_of,
    pre_hooks_of,
    pruned_name,
)


def replace_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or buffer. The old tensor is not overwritten, since it may be tied."""
    if name in buffers_of(module):
        buffers_of(module)[name] = tensor
        return
    parameters = parameters_of(module)
    # Take `requires_grad` from the old parameter or, for a new bias, from the layer's weight.
    peers = [parameters.get(name), *parameters.values()]
    trains = next((peer.requires_grad for peer in peers if peer is not None), True)
    can_train = tensor.is_floating_point() or tensor.is_complex()
    parameters[name] = nn.Parameter(tensor, trains and can_train)
    if isinstance(module, nn.RNNBase):
        setattr(module, name, parameters[name])  # an RNN then updates its own list of its weights


@torch.no_grad()
def bake(module: nn.Module) -> None:
    """Store the weights that a parametrization, weight_norm, spectral_norm or pruning computes."""
    for hook in list(pre_hooks_of(module).values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            # prune.remove overwrites the unpruned tensor, which may be tied.
            unpruned = f"{pruned_name(hook)}_orig"
            replace_tensor(module, unpruned, getattr(module, unpruned).clone())
            prune.remove(module, pruned_name(hook))  # type: ignore[no-untyped-call]
    if parametrize.is_parametrized(module):
        # remove_parametrizations would edit the generated class, which the original model shares.
        names = children_of(module.get_submodule("parametrizations"))
        computed = {name: getattr(module, name).clone() for name in names}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        load_hooks_of(module).clear()  # weight_norm's hook renames keys that no longer exist
        for name, tensor in computed.items():
            replace_tensor(module, name, tensor)
