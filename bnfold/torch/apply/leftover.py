"""Spell a BatchNorm that stays with operators that every accelerator has."""

from typing import Any

import torch

from bnfold.core.ops import Affine
from bnfold.core.plan import Kept
from bnfold.options import Leftover
from bnfold.torch.lift.weighted import NORMS
from bnfold.torch.trace.calls import Trace, rank

_MAX_SPATIAL = 3


def module_spec(kept: Kept, form: Leftover, trace: Trace) -> dict[str, Any] | None:
    """Describe what replaces the norm: a convolution if its channels come second, or Mul and Add.

    Returns None if the norm must stay as it is.
    """
    op = kept.calls[0].op
    if not isinstance(op, Affine) or op.channels is None:
        return None
    if not all(isinstance(site.op, Affine) for site in kept.calls):
        return None
    first = kept.calls[0].source[0]
    largest = torch.finfo(trace.facts[first.inputs[0]].dtype).max
    if not max(abs(op.scale).max(), abs(op.shift).max()) <= largest:
        return None
    axis, channels = op.channels
    spatial = -1 - axis
    ranks = {rank(site.inputs[0].shape) for site in kept.calls}
    if form == "affine" or ranks != {spatial + 2} or not 0 < spatial <= _MAX_SPATIAL:
        return {"type": "affine", "outputs": channels, "axis": 1 if first.name in NORMS else axis}
    ones = [1] * spatial
    sizes = {"inputs": channels, "outputs": channels, "groups": channels, "bias": True}
    return {
        "type": "conv",
        **sizes,
        "kernel": ones,
        "stride": ones,
        "dilation": ones,
        "padding": [0] * spatial,
    }
