"""Refuse folds that are exact in algebra and wrong in floating point.

A fold removes an affine `scale * x + shift`, here `op` or `folded`, by moving its numbers into the
layers before it (backward) or after it (forward). `folding.py` runs these checks on each fold that
it finds. A check that fails raises `Blocked`, with `node` as the one to blame in the report.

A BatchNorm's `statistics` tell how large its input is. Any other affine has None there, and its
output is taken to be about 1. A `Precision` holds the bounds for a number type: a tensor may be
scaled by up to `max_divisor` and back, or shifted by up to `max_cancellation` times its size and
back. A `Layer` is a Conv or Linear, whose `edit` holds the scales and shifts folded into it so far.
"""

from collections.abc import Iterable

import numpy as np

from bnfold.core import quantized
from bnfold.core.arrays import Array
from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Affine, Op
from bnfold.core.precision import Precision
from bnfold.core.reasons import Reason

# Edits under this factor skip the overflow check, which reads the weights. With an input scale and
# an output scale of this size, only weights over 1e32 could overflow.
_SAFE_FACTOR = 1e3
# Where a bias takes a mean out again, the offset may be this many times `max_cancellation`. The
# BatchNorm's own subtraction of that mean loses as many digits.
_CANCELLATION_SLACK = 4
# A type must hold values this many times the typical ones.
_HEADROOM = 64


def check_division(node: Node, op: Affine, precision: Precision) -> None:
    """Refuse a scale too far from 1 to be applied in one place and divided out in another.

    For example, a Conv with two readers takes the scale, and its other reader undoes it.
    """
    size = np.abs(op.scale)
    if size.min() * precision.max_divisor < 1 or size.max() > precision.max_divisor:
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_subtraction(node: Node, op: Affine, precision: Precision) -> None:
    """Refuse a shift so large that adding it, and subtracting it later, loses digits.

    As in `check_division`, the other reader of a Conv would have to undo the shift.
    """
    size = np.abs(op.scale)
    if op.statistics:
        typical_input = np.abs(op.statistics.mean) + op.statistics.deviation
    else:
        typical_input = np.asarray(1 / max(size.max(), 1))
    if (np.abs(op.shift) > precision.max_cancellation * size * typical_input).any():
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_centring(
    node: Node, op: Affine, precision: Precision, absorbers: Iterable[Layer | Affine]
) -> None:
    """Refuse a forward fold of a large mean. Subtracting it after a layer's sum loses digits.

    `absorbers` are the later layers that receive the fold.
    """
    offsets = [op.scale * op.statistics.mean if op.statistics else op.shift]
    # A layer's input shift includes what earlier folds left there.
    offsets += [layer.edit.in_shift for layer in absorbers if isinstance(layer, Layer)]
    if any(_cancels(offset / _typical_output(op), precision) for offset in offsets):
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_undoing(node: Node, op: Affine, precision: Precision, old: Op, new: Op) -> None:
    """Refuse to add a shift to a tensor if a reader, edited from `old` to `new`, then loses digits.

    This is a second reader, whose bias must take the shift out again. The tensor's values may be
    far smaller than the affine's, as after an earlier fold of a tiny γ. The reader's weights are
    then large, and so is that bias.
    """
    if _cancels((_bias(new) - _bias(old)) / max(_typical_output(op), 1), precision):
        raise node.blocked(Reason.ILL_CONDITIONED)


def _bias(op: Op) -> Array:
    assert isinstance(op, Layer | Affine)
    bias = op.new_bias(np.float64) if isinstance(op, Layer) else op.shift
    return np.zeros(()) if bias is None else bias


def check_mul_add_form(node: Node) -> None:
    """Refuse to rewrite `(x - mean) / deviation` as Mul and Add if the mean is large."""
    op = node.op
    # `operators` counts its Mul, Add, Sub and Div nodes, and is None for a BatchNorm. With only one
    # of them, there is no subtraction and division whose order could change.
    if not isinstance(op, Affine) or op.operators is None or op.operators < 2:
        return
    if _cancels(op.shift, node.outputs[0].precision):
        raise node.blocked(Reason.ILL_CONDITIONED)


def check_narrowing(node: Node, op: Affine, precision: Precision, holds_input: bool) -> None:
    """Refuse a fold across a cast if the narrower type cannot hold the numbers that it would get.

    Those are the affine's input if `holds_input`, and otherwise its output.
    """
    low, high = _input_range(op) if holds_input else _output_range(op)
    if high * _HEADROOM > precision.largest or low < precision.smallest_normal:
        raise node.blocked(Reason.OUT_OF_RANGE)


def check_range(node: Node, new: Layer | Affine, folded: Affine) -> None:
    """Refuse new weights that overflow their type, or underflow by enough to change the result.

    `new` is the node's op after the fold of `folded`.
    """
    if isinstance(new, Affine):
        if not affine_fits(node, new):
            raise node.blocked(Reason.OUT_OF_RANGE)
        return
    if new.quantization:  # the weights are integers, so their quantization scales take the edit
        quantized.check(node, new, folded)
    is_narrow = new.precision.largest < 1e30  # only float16
    largest_edit = max(np.abs(vector).max() for vector in new.edit)  # of its scales and shifts
    if not is_narrow and largest_edit <= _SAFE_FACTOR:
        return
    if not _fits(new.precision, new.new_weight(np.float64), new.new_bias(np.float64)):
        raise node.blocked(Reason.OUT_OF_RANGE)
    if is_narrow and new.weight_changes and folded.scale.any():
        _check_underflow(node, new, folded)


def _check_underflow(node: Node, new: Layer, folded: Affine) -> None:
    """Refuse if underflow would cost more than ordinary rounding does.

    A weight that underflows is off by up to the smallest subnormal, and its input multiplies that.
    """
    if folded.statistics:
        input_size = folded.statistics.deviation.max()
    else:  # the input that brings the output's largest channel to about 1
        input_size = 1 / np.abs(folded.scale).max()
    typical_weight = np.sqrt(np.mean(np.square(new.read_weight(), dtype=np.float64)))
    loss = new.precision.smallest * input_size
    rounding = new.precision.eps * typical_weight * _typical_output(folded)
    if loss > rounding > 0:
        raise node.blocked(Reason.OUT_OF_RANGE)


def affine_fits(node: Node, op: Affine) -> bool:
    """Whether the node's type can hold the scale, the shift and, for a BatchNorm, γ."""
    deviation = op.statistics.deviation if op.statistics else 1
    return _fits(node.outputs[0].precision, op.scale, op.scale * deviation, op.shift)


def _fits(precision: Precision, *arrays: Array | None) -> bool:
    return all(array is None or np.abs(array).max() <= precision.largest for array in arrays)


def _cancels(offset: Array, precision: Precision) -> bool:
    """Whether adding and subtracting this offset loses too many digits of a value of about 1."""
    return bool(np.abs(offset).max() > _CANCELLATION_SLACK * precision.max_cancellation)


def _input_range(op: Affine) -> tuple[float, float]:
    """The narrowest channel's spread, and the largest typical value."""
    if op.statistics:
        mean, deviation = op.statistics
        return deviation.min(), (np.abs(mean) + deviation).max()
    # Without statistics, assume that the affine brings its input to about 1.
    spread = 1 / np.abs(op.scale[op.scale != 0]) if op.scale.any() else np.ones(())
    return spread.min(), spread.max() * (1 + np.abs(op.shift).max())


def _output_range(op: Affine) -> tuple[float, float]:
    """The same two for the output, whose spread is taken to be 1."""
    if op.statistics:
        return 1, _typical_output(op)
    return 1, 1 + np.abs(op.shift).max()


def _typical_output(op: Affine) -> float:
    """The size of the largest channel of the output: |γ| + |β| for a BatchNorm."""
    if op.statistics is None:
        return 1.0
    mean, deviation = op.statistics
    return float((np.abs(op.scale) * deviation + np.abs(op.scale * mean + op.shift)).max()) or 1.0
