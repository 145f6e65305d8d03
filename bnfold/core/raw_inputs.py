"""Keep a model's input normalisation out of its first layer, if the features' ranges differ widely.

    x → (x - mean) / deviation → Linear         with deviations from 0.05 to 50

Folding it into the weights is exact in floats. But the layer then reads the raw features, and an
int8 quantizer must cover them all with one scale, so that the narrow ones round to zero. An image's
channels have similar ranges, so their normalisation is folded.

The planner runs this first. Such a step is an `Affine` op, `scale * x + shift`, and it is kept by
*pinning* its result: no fold or merge changes a pinned value. Inputs are pinned as `BOUNDARY`.
"""

import numpy as np

from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Layer
from bnfold.core.ops import Affine, Normalize, Opaque, Role, ShapeOnly
from bnfold.core.reasons import Reason

MAX_NOISE_GROWTH = 6
"""The most by which a fold may multiply the rounding noise of a quantized input."""

_NORMALISING = (Role.BATCH_NORM, Role.SCALE_AND_SHIFT, Role.CONSTANT)
"""The affines that the planner folds by default: BatchNorms, `a * x + c`, and a lone Mul or Add."""


def pin_normalised_inputs(graph: Graph) -> None:
    """Pin the result of each such step, so that no fold or merge changes it."""
    raw: set[Value] = set()  # the inputs, and what is computed from them alone before any layer
    for node in graph.nodes:
        given = [value for value in node.inputs if value.producer is None]
        raw.update(value for value in given if value.pinned is Reason.BOUNDARY)
        reads_raw = not raw.isdisjoint(node.inputs)
        reads_other = any(value.producer and value not in raw for value in node.inputs)
        if not reads_raw or reads_other or not _keeps_raw(node):
            continue
        op = node.op
        if isinstance(op, Affine) and op.role in _NORMALISING and _has_unlike_ranges(op):
            result = node.outputs[0]
            result.pinned = result.pinned or Reason.UNLIKE_RANGES
        else:
            raw.update(node.outputs)


def _keeps_raw(node: Node) -> bool:
    """Whether the node only moves, clips or rescales features. An unknown one may be a layer."""
    if isinstance(node.op, Opaque):  # an operator that no fold crosses
        return node.op.reason is Reason.NONLINEAR
    return not isinstance(node.op, Layer | Normalize | ShapeOnly)


def _has_unlike_ranges(op: Affine) -> bool:
    """Whether one quantizer for all raw features would add too much rounding noise.

    Its range must span the widest feature, so a feature's noise grows by widest range / own range.
    """
    # A feature's range is a BatchNorm's deviation, or else is taken to be 1 / scale.
    scales = 1 / op.statistics.deviation if op.statistics else np.abs(op.scale)
    scales = scales[scales > 0]
    if not scales.size:
        return False
    growth = scales / scales.min()
    return bool(np.sqrt(np.mean(np.square(growth))) > MAX_NOISE_GROWTH)
