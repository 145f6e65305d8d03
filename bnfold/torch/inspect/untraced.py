"""What a PyTorch model's modules say about its norms, without running it."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.inspection.norms import Norm, Stored, axes_from, batch_axes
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
    """The norm modules by path: torch's own classes, and whatever holds a running mean and variance."""
    found = (
        (path, _norm(path or type(module).__name__, module))
        for path, module in model.named_modules()
    )
    return {path: norm for path, norm in found if norm is not None}


def _norm(name: str, module: nn.Module) -> Norm | None:
    spelling, stored = type(module).__name__, _stored(module)
    rank = next((rank for cls, rank in _RANKS.items() if isinstance(module, cls)), None)
    if isinstance(module, InstanceNorm):
        norm = Norm(
            name, "InstanceNorm", spelling, axes_from(2, rank), frozen=module.track_running_stats
        )
    elif isinstance(module, NormBase) or stored is not None:
        norm = Norm(name, "BatchNorm", spelling, batch_axes(rank), frozen=stored is not None)
        norm.is_arithmetic = not isinstance(module, NormBase)
    elif isinstance(module, nn.GroupNorm):
        norm = Norm(name, "GroupNorm", spelling, None, frozen=False, groups=module.num_groups)
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        axes = axes_from(-len(module.normalized_shape), None)
        norm = Norm(
            name,
            "LayerNorm" if isinstance(module, nn.LayerNorm) else "RMSNorm",
            spelling,
            axes,
            frozen=False,
        )
    else:
        return None
    norm.stored = stored
    norm.parameters = [
        array for part in ("weight", "bias") if (array := _numbers(module, part)) is not None
    ]
    frozen = sum(
        buffer.numel()
        for buffer in map(buffers_of(module).get, ("weight", "bias"))
        if buffer is not None
    )
    norm.trainable = sum(array.size for array in norm.parameters) - frozen
    norm.stored_numbers = frozen + (2 * stored.mean.size if stored else 0)
    return norm


def _numbers(module: nn.Module, name: str) -> Array | None:
    tensor = getattr(module, name, None)
    return to_numpy(tensor).astype(np.float64) if isinstance(tensor, Tensor) else None


def _stored(module: Any) -> Stored | None:
    mean, variance = _numbers(module, "running_mean"), _numbers(module, "running_var")
    if mean is None or variance is None or mean.shape != variance.shape or not mean.size:
        return None
    stored = Stored(mean.ravel(), variance.ravel(), float(getattr(module, "eps", _USUAL_EPSILON)))
    if isinstance(
        module, NormBase
    ):  # other classes may count momentum the other way, or not at all
        counter = module.num_batches_tracked
        stored.momentum, stored.set_in_pytorch = module.momentum, True
        stored.batches = None if counter is None else int(counter)
    return stored
