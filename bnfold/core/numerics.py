"""Refuse folds that are exact in algebra and wrong in floating point."""

from collections.abc import Iterable

import numpy as np

from bnfold.core import quantized
from bnfold.core.arrays import Array
from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Affine
from bnfold.core.precision import Precision
from bnfold.core.reasons import Reason

# Edits below this factor skip the overflow check, which reads the weights. Only weights over 1e35 could overflow.
_SAFE_FACTOR = 1e3
# A forward fold may cancel this many times more than others, since the BatchNorm itself rounds as badly.
_FORWARD_ROOM = 4
_HEADROOM = 64  # for values far above the typical ones


def check_division(node: Node, op: Affine, precision: Precision) -> None:
    """Refuse a scale too far from 1 to be applied in one place and divided out in another."""
    size = np.abs(op.scale)
    if size.min() * precision.max_divisor < 1 or size.max() > precision.max_divisor:
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_compensation(node: Node, op: Affine, precision: Precision) -> None:
    """Refuse a shift so large that adding it to the input, and subtracting it later, would lose the input's digits."""
    size = np.abs(op.scale)
    seen = op.statistics
    typical_input = np.abs(seen.mean) + seen.deviation if seen else 1 / max(size.max(), 1)
    if (np.abs(op.shift) > precision.max_cancellation * size * typical_input).any():
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_centring(
    node: Node, op: Affine, precision: Precision, absorbers: Iterable[Layer | Affine]
) -> None:
    """Refuse a forward fold of a large mean: it would be subtracted after the next layer's sum, losing digits."""
    offsets = [op.scale * op.statistics.mean if op.statistics else op.shift]
    offsets += [
        layer.edit.in_shift for layer in absorbers if isinstance(layer, Layer)
    ]  # with what earlier folds left
    if any(_cancels(offset / _typical_output(op), precision) for offset in offsets):
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_respelling(node: Node) -> None:
    """Refuse to rewrite `(x - mean) / deviation` as Mul and Add if the mean is large: that form loses digits."""
    op = node.op
    if (
        isinstance(op, Affine)
        and (op.operators or 0) > 1
        and _cancels(op.shift, node.outputs[0].precision)
    ):
        raise node.blocked(Reason.ILL_CONDITIONED)


def _cancels(offset: Array, precision: Precision) -> bool:
    return bool(np.abs(offset).max() > _FORWARD_ROOM * precision.max_cancellation)


def check_narrowing(node: Node, op: Affine, precision: Precision, holds_input: bool) -> None:
    """Refuse a fold across a cast if the narrower type cannot hold the affine's input or output, as it then must."""
    if not holds_input:
        low, high = 1.0, _typical_output(op) + (0 if op.statistics else np.abs(op.shift).max())
    elif op.statistics:
        low, high = (
            op.statistics.deviation.min(),
            (np.abs(op.statistics.mean) + op.statistics.deviation).max(),
        )
    else:
        spread = 1 / np.abs(op.scale[op.scale != 0]) if op.scale.any() else np.ones(())
        low, high = spread.min(), spread.max() * (1 + np.abs(op.shift).max())
    if high * _HEADROOM > precision.largest or low < precision.smallest / precision.eps:
        raise node.blocked(Reason.OUT_OF_RANGE)


def _typical_output(op: Affine) -> float:
    if op.statistics is None:
        return 1.0
    mean, deviation = op.statistics
    return float((np.abs(op.scale) * deviation + np.abs(op.scale * mean + op.shift)).max()) or 1.0


def check_range(node: Node, new: Layer | Affine, folded: Affine | None = None) -> None:
    """Refuse new weights that overflow their type, or underflow by enough to change the result."""
    if isinstance(new, Affine):
        deviation = new.statistics.deviation if new.statistics else 1
        _check_fits(node, node.outputs[0].precision, new.scale, new.scale * deviation, new.shift)
        return
    if new.grid:
        quantized.check(node, new, folded)
    precision = new.precision
    narrow = precision.largest < 1e30
    if not narrow and max(np.abs(vector).max() for vector in new.edit) <= _SAFE_FACTOR:
        return
    weight, bias = new.new_weight(np.float64), new.new_bias(np.float64)
    _check_fits(node, precision, weight, *([] if bias is None else [bias]))
    if narrow and folded is not None and new.rescaled and folded.scale.any():
        # Underflow costs each weight up to the smallest subnormal, however large the input that it multiplies.
        largest_input = (
            folded.statistics.deviation.max()
            if folded.statistics
            else 1 / np.abs(folded.scale).max()
        )
        typical_weight = np.sqrt(np.mean(np.square(new.read_weight(), dtype=np.float64)))
        if (
            precision.smallest * largest_input
            > precision.eps * typical_weight * _typical_output(folded)
            > 0
        ):
            raise node.blocked(Reason.OUT_OF_RANGE)


def _check_fits(node: Node, precision: Precision, *arrays: Array) -> None:
    if not all(np.abs(array).max() <= precision.largest for array in arrays):
        raise node.blocked(Reason.OUT_OF_RANGE)
