"""Describe a model's norms from its modules' classes and tensors, without running it."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.inspection.norms import Norm, Stored, axes_from, batch_axes
from bnfold.report.types import NormKind
from bnfold.torch.model.private import InstanceNorm, NormBase, buffers_of
from bnfold.torch.model.tensors import to_numpy

# The rank of each class's batched input. BatchNorm1d is missing because it takes either of two.
_RANKS = {
    nn.BatchNorm2d: 4,
    nn.BatchNorm3d: 5,
    nn.InstanceNorm1d: 3,
    nn.InstanceNorm2d: 4,
    nn.InstanceNorm3d: 5,
}
_USUAL_EPSILON = 1e-5


def declared_norms(model: nn.Module) -> dict[str, Norm]:
    """The norm modules by path: PyTorch's own, and whatever holds a running mean and variance."""
    norms = {}
    for path, module in model.named_modules():
        norm = _describe(path or type(module).__name__, module)
        if norm is not None:
            norms[path] = norm
    return norms


def _describe(name: str, module: nn.Module) -> Norm | None:
    spelling = type(module).__name__
    stored = _running_statistics(module)
    rank = next((rank for cls, rank in _RANKS.items() if isinstance(module, cls)), None)
    if isinstance(module, InstanceNorm):
        norm = Norm(name, "InstanceNorm", spelling, axes_from(2, rank), module.track_running_stats)
    elif isinstance(module, NormBase) or stored is not None:
        norm = Norm(name, "BatchNorm", spelling, batch_axes(rank), frozen=stored is not None)
        norm.is_arithmetic = not isinstance(module, NormBase)
    elif isinstance(module, nn.GroupNorm):
        norm = Norm(name, "GroupNorm", spelling, None, frozen=False, groups=module.num_groups)
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        kind: NormKind = "LayerNorm" if isinstance(module, nn.LayerNorm) else "RMSNorm"
        axes = axes_from(-len(module.normalized_shape), None)
        norm = Norm(name, kind, spelling, axes, frozen=False)
    else:
        return None

    affine = _arrays(module, "weight", "bias")
    norm.parameters = list(affine.values())
    norm.stored = stored
    if stored is not None:
        norm.stored_numbers = stored.mean.size + stored.variance.size
    for part, array in affine.items():
        if part in buffers_of(module):  # as in a frozen BatchNorm
            norm.stored_numbers += array.size
        else:
            norm.trainable += array.size
    return norm


def _arrays(module: nn.Module, *names: str) -> dict[str, Array]:
    """Those of the named attributes that are tensors, in float64."""
    found = {name: getattr(module, name, None) for name in names}
    return {k: to_numpy(x).astype(np.float64) for k, x in found.items() if isinstance(x, Tensor)}


def _running_statistics(module: Any) -> Stored | None:
    arrays = _arrays(module, "running_mean", "running_var")
    if len(arrays) < 2:
        return None
    mean, variance = arrays.values()
    if mean.shape != variance.shape or not mean.size:
        return None
    stored = Stored(mean.ravel(), variance.ravel(), float(getattr(module, "eps", _USUAL_EPSILON)))
    if isinstance(module, NormBase):  # other classes may count momentum the other way round
        stored.momentum = module.momentum
        stored.set_in_pytorch = True
        if module.num_batches_tracked is not None:
            stored.batches = int(module.num_batches_tracked)
    return stored
