"""Spell a BatchNorm that stays with operators that every accelerator has."""

from typing import Any

import torch

from bnfold.core.ops import Affine
from bnfold.core.plan import Kept
from bnfold.options import Leftover
from bnfold.torch.lift.affines import NORMS
from bnfold.torch.trace.calls import rank

_MAX_SPATIAL = 3


def module_spec(kept: Kept, form: Leftover) -> dict[str, Any] | None:
    """Describe what replaces the norm: a convolution if its channels come second, or Mul and Add.

    `form` is the user's choice, "conv" or "affine". The result gives the type and sizes of the new
    module, and the caller fills in its weights. Returns None if the norm must stay as it is.
    """
    nodes = kept.calls  # The norm has one node in the graph for each time that it ran.
    op = nodes[0].op
    if not isinstance(op, Affine) or op.channels is None:
        return None
    if not all(isinstance(node.op, Affine) for node in nodes):
        return None
    first_call = nodes[0].source[0]  # A node's source lists the recorded operators behind it.
    # The scale and shift are stored in the input's type, so they must fit in it.
    largest = torch.finfo(first_call.inputs[0].dtype).max
    if not max(abs(op.scale).max(), abs(op.shift).max()) <= largest:
        return None
    axis, channels = op.channels
    spatial = -1 - axis  # The axis counts from the end, so this many axes follow the channels.
    ranks = {rank(node.inputs[0].shape) for node in nodes}
    if form == "affine" or ranks != {spatial + 2} or not 0 < spatial <= _MAX_SPATIAL:
        # A norm operator has its channels second at any rank. Plain arithmetic counts from the end.
        channel_axis = 1 if first_call.name in NORMS else axis
        return {"type": "affine", "outputs": channels, "axis": channel_axis}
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
