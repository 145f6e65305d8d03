"""Turn what a flood found into new ops for the nodes that absorb it.

A node absorbs a change of its output by making it, and a change of its input by undoing it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from bnfold.core.arrays import ONE, ZERO, Array, same
from bnfold.core.flood import Flood
from bnfold.core.graph import Node
from bnfold.core.layer import Edit, Layer
from bnfold.core.ops import Affine, Holds, Statistics
from bnfold.core.reasons import Reason

Edits = dict[Node, Layer | Affine]


def divides(flood: Flood) -> bool:
    """Whether some node must divide by the flood's scale, which is unsafe for a scale near zero."""
    inverse = flood.changes.inverse
    if inverse and _carried_shifts(flood):
        return True
    return any((value.producer is node) == inverse for node, value in flood.absorbed)


def record(flood: Flood, edits: Edits) -> None:
    """Add the flood's changes to `edits`, on top of those that are there."""
    changes = flood.changes
    for node, value in flood.absorbed:
        op = edits.get(node, node.op)
        assert isinstance(op, Layer | Affine)
        change = changes.of[value]
        is_output = value.producer is node
        if changes.is_scale and is_output == changes.inverse:
            change = 1 / change
        if changes.is_scale and is_output:
            edits[node] = _scale_output(op, change)
        elif changes.is_scale:
            edits[node] = _scale_input(op, change)
        elif is_output:
            edits[node] = _shift_output(op, change)
        else:
            edits[node] = _shift_input(op, -change)
    if not changes.is_scale:
        return
    for node in _carried_shifts(flood):
        op = edits.get(node, node.op)
        assert isinstance(op, Affine)
        change = changes.of[node.outputs[0]]
        shift = op.shift / change if changes.inverse else op.shift * change
        edits[node] = replace(op, shift=shift)


def hand_on_statistics(sites: list[Node], edits: Edits) -> None:
    """After a BatchNorm folds forward into another, give the second the statistics of the first.

    It now reads the first one's input. Its own statistics, divided by a tiny scale, would overstate
    that input.
    """
    for site in sites:
        gone = site.op
        if not isinstance(gone, Affine) or not gone.statistics:
            continue
        for reader in site.outputs[0].readers:
            op = edits.get(reader)
            if isinstance(op, Affine) and op.channels == gone.channels:
                edits[reader] = replace(op, statistics=gone.statistics)


def _carried_shifts(flood: Flood) -> list[Node]:
    """The constant Adds that a scale passed through. Their constants must be scaled too."""
    return [
        node
        for node in flood.crossed
        if isinstance(node.op, Affine) and node.op.holds is Holds.SHIFT
    ]


def _with(layer: Layer, **vectors: Array) -> Layer:
    return replace(layer, edit=layer.edit._replace(**vectors))


def _times(first: Array, second: Array) -> Array:
    # Keep the ONE and ZERO objects themselves, which mark the parts of a layer that are unchanged.
    if first is ZERO:
        return ZERO
    if first is ONE:
        return second
    return np.asarray(first * second)


def _scale_output(op: Layer | Affine, scale: Array) -> Layer | Affine:
    if isinstance(op, Layer):
        return _with(
            op,
            out_scale=_times(op.edit.out_scale, scale),
            out_shift=_times(op.edit.out_shift, scale),
        )
    return replace(op, scale=op.scale * scale, shift=op.shift * scale)


def _shift_output(op: Layer | Affine, shift: Array) -> Layer | Affine:
    if isinstance(op, Layer):
        return _with(op, out_shift=op.edit.out_shift + shift)
    return replace(op, shift=op.shift + shift)


def _scale_input(op: Layer | Affine, scale: Array) -> Layer | Affine:
    """The op that gives the same result from a new input, where `old = scale * new`."""
    if isinstance(op, Layer):
        return _with(op, in_scale=_times(op.edit.in_scale, scale))
    seen = op.statistics
    moved = None
    if seen and scale.all():
        moved = Statistics(seen.mean / scale, seen.deviation / abs(scale))
    return replace(op, scale=op.scale * scale, statistics=moved)


def _shift_input(op: Layer | Affine, shift: Array) -> Layer | Affine:
    """The op that gives the same result from a new input, where `old = new + shift`."""
    if isinstance(op, Layer):
        return _with(op, in_shift=op.edit.in_shift + op.edit.in_scale * shift)
    seen = op.statistics
    moved = Statistics(seen.mean - shift, seen.deviation) if seen else None
    return replace(op, shift=op.shift + op.scale * shift, statistics=moved)


def check_shared(edits: Edits, calls: Mapping[Hashable, list[Node]]) -> None:
    """Refuse edits that differ between calls of one module, since the calls share their weights."""
    for node, op in edits.items():
        for other in calls.get(node.owner, ()):
            if other not in edits:
                raise node.blocked(Reason.SHARED)
            if not all(map(_same_vector, _numbers(op), _numbers(edits[other]))):
                raise node.blocked(Reason.SHARED)


def _numbers(op: Layer | Affine) -> Edit | tuple[Array, Array]:
    return op.edit if isinstance(op, Layer) else (op.scale, op.shift)


def _same_vector(first: Array, second: Array) -> bool:
    return same(first.ravel(), second.ravel())  # calls may differ in rank
