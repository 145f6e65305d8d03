"""Split an ONNX norm into its normalising part, which stays, and its γ and β, which can fold.

    LayerNormalization(x, γ, β)    becomes two nodes    x → normalise → Affine(γ, β)

This serves the `norm_affine` option. Each `Lifted` is a node for the core's framework-neutral
graph, on which folds are planned. The `Affine`, `scale * x + shift`, then moves into the weights of
the layers after it, and the ONNX node is left with ones and zeros. The normalising part is
`Opaque`, which blocks folds, or `Normalize`, which also cancels a bias before it.
"""

import numpy as np

from bnfold.core.arrays import along, compact, varying_axes
from bnfold.core.ops import Affine, Normalize, Op, Opaque, Rewritable, Role
from bnfold.core.reasons import Reason
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.model.scope import OnnxNode

PER_CHANNEL = ("InstanceNormalization", "GroupNormalization")
"""The norms whose γ and β are vectors along axis 1. In the other norms they broadcast as stored."""
WITHOUT_SHIFT = ("RMSNormalization", "SimplifiedLayerNormalization")
NORM_OPERATORS = (*PER_CHANNEL, *WITHOUT_SHIFT, "LayerNormalization")


def split_norm(context: Context, node: OnnxNode) -> list[Lifted]:
    """The nodes for the core's graph. Raises `Unliftable` if the norm must stay as it is."""
    source = node.inputs[0]
    result = node.outputs[0]
    if node.kind == "GroupNormalization" and context.opset < 21:
        raise Unliftable  # there γ and β are one for each group
    normalise: Op = Opaque(Reason.NONLINEAR)
    if node.kind == "InstanceNormalization":
        normalise = Normalize(tuple(range(2 - context.rank(source), 0)))
    scale = context.constant(node.inputs[1]).astype(np.float64)
    shift = context.constant(node.inputs[2]).astype(np.float64) if node.input(2) else np.zeros(())
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise Unliftable(Reason.OUT_OF_RANGE)
    if (scale == 1).all() and not shift.any():  # there is nothing to fold
        outputs = list(filter(None, node.outputs))
        return [Lifted(normalise, inputs=[source], outputs=outputs, nodes=[node])]
    channels = None  # (axis, count), if γ and β are vectors along one axis
    if node.kind in PER_CHANNEL:
        channels = 1 - context.rank(source), scale.size
        scale = along(scale, channels[0])
        shift = along(shift, channels[0])
    elif varying_axes(scale) == [-1] and varying_axes(shift) in ([], [-1]):
        channels = -1, scale.size
    # It can absorb another fold only if it has a γ and a β for each channel.
    rewritable = Rewritable.NOTHING
    if channels and node.kind not in WITHOUT_SHIFT:
        rewritable = Rewritable.SCALE_AND_SHIFT
    affine = Affine(compact(scale), compact(shift), Role.NORM_AFFINE, rewritable, channels)
    between = f"{result}\0normalised"  # only the core's graph has it; the NUL avoids a name clash
    statistics = filter(None, node.outputs[1:])  # the optional mean and inverse deviation
    return [
        Lifted(normalise, inputs=[source], outputs=[between, *statistics], nodes=[node]),
        Lifted(affine, inputs=[between], outputs=[result], nodes=[node]),
    ]
