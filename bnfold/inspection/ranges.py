"""Measure how far apart the weights of a layer's output channels lie, before and after a fold.

Folding a BatchNorm multiplies each channel's weights by its own γ/σ. Per-tensor quantization gives
all channels one step size, so the narrow ones lose precision, and `bnfold inspect` warns of that.

A `Plan` lists the graph nodes that folds will edit, and its `merges`, which each replace several
nodes with one `layer`. A Conv or Linear node has a `Layer` as its `op`, which can read its old
weight and compute its new one.
"""

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.layer import Layer
from bnfold.core.plan import Plan
from bnfold.report.weights import ChannelRanges, WeightRange


def weight_ranges(plan: Plan) -> list[WeightRange]:
    """For each layer that the plan rescales, in running order. Call it before applying the plan."""
    # Each pair is a node before the fold, and the same node or its replacement afterwards.
    pairs = [
        (node, node)
        for node in plan.edited
        if isinstance(node.op, Layer) and node.op.weight_changes
    ]
    # A merged layer takes over the operator (`source`) of its largest branch, so compare with that.
    for merge in plan.merges:
        pairs += [
            (branch, merge.layer)
            for branch in merge.replaced
            if branch.source is merge.layer.source
        ]
    found: dict[str, WeightRange] = {}
    for old, new in sorted(pairs, key=lambda pair: pair[1].order):
        if isinstance(old.op, Layer) and isinstance(new.op, Layer) and new.name not in found:
            before = _ranges(old.op, old.op.read_weight())
            after = _ranges(new.op, new.op.new_weight(np.float64))
            if before and after:
                found[new.name] = WeightRange(new.name, before, after)
    return list(found.values())


def _ranges(layer: Layer, weight: Array) -> ChannelRanges | None:
    """The smallest, the median and the largest of the output channels' largest weights."""
    # A weight is (out, in/groups, *kernel), or (in, out/groups, *kernel) if `inputs_first`.
    rows, columns = layer.weight_shape[:2]
    sizes = np.abs(weight).reshape(layer.groups, rows // layer.groups, columns, -1)
    peaks = sizes.max(axis=(1, 3) if layer.inputs_first else (2, 3)).astype(np.float64)
    peaks = peaks[np.isfinite(peaks) & (peaks > 0)]
    return ChannelRanges(*np.quantile(peaks, [0, 0.5, 1]).tolist()) if peaks.size else None
