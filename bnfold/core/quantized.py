"""Fold a BatchNorm into a layer whose weight is quantized, without rounding that weight again.

Such a weight is `step * (level - zero)`: ONNX calls the step a scale, and a level is an integer.
`layer.quantization` holds the steps, and `layer.edit.out_scale` the factor `a` that folds put on
each output channel. That factor makes the channel's step `|a| * step`. If `a` is negative, the
levels are *mirrored* around the zero point too. A channel whose `a` is almost zero is *silenced*:
it keeps its step, and all its levels become the zero point.

The new bias is rounded to int32, by bnfold or by the runtime. That is the one inexact part.
`check` decides whether a fold is allowed, and the ONNX writer then stores the new steps.
"""

from dataclasses import replace

import numpy as np

from bnfold.core.arrays import Array, to_vector
from bnfold.core.graph import Node
from bnfold.core.layer import Layer, Quantization
from bnfold.core.ops import Affine
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason

MAX_BIAS_ROUNDING = 0.01
"""The most that rounding a bias may move a channel, as a share of the channel's deviation."""

# Factors within this many roundings count as equal, as when a Div undoes a BatchNorm's own scale.
_ROUNDINGS = 4
_LARGEST_BIAS = 2**30  # in steps: half of int32, since the products are added to it
# With no statistics, a quantized input's deviation is taken to be its range divided by this.
_DEVIATIONS_IN_RANGE = 16


def step_factors(layer: Layer) -> Array:
    """The factor for each step: exactly 1 where it stays, and 0 where the channel is silenced."""
    stored = _quantization(layer)
    factors = np.ones(len(stored.steps))
    factors[stored.step_of] = _channel_factors(layer)  # `step_of` indexes each channel's step
    factors[np.abs(factors - 1) <= _ROUNDINGS * layer.precision.eps] = 1
    # Silence a step that would become subnormal. Also silence one under which the bias would
    # overflow int32, if the products in all its channels are too small to matter.
    is_needed = np.abs(factors) * stored.steps >= FLOAT32.smallest_normal
    overflows = _bias_overflows(layer, factors)
    if overflows.any():
        channel_is_needed = ~(overflows & _bias_alone_counts(layer))
        is_needed &= np.bincount(stored.step_of, channel_is_needed, len(factors)) > 0
    return np.where(is_needed, factors, 0)


def bias_steps(layer: Layer, factors: Array) -> Array | None:
    """The new step of each channel's int32 bias, if the layer has one or a runtime makes one."""
    stored = _quantization(layer)
    if stored.bias_steps is None:
        return None
    return np.asarray(stored.bias_steps * np.where(factors, np.abs(factors), 1)[stored.step_of])


def check(node: Node, layer: Layer, folded: Affine) -> None:
    """Raise `Blocked` unless `layer.edit` can be stored. `folded` is the BatchNorm behind it."""
    stored = _quantization(layer)
    # Channels that share a step must want the same factor.
    wanted = _channel_factors(layer)
    by_step = np.ones(len(stored.steps))
    by_step[stored.step_of] = wanted
    rtol = _ROUNDINGS * layer.precision.eps
    if not np.allclose(wanted, by_step[stored.step_of], rtol=rtol, atol=0):
        raise node.blocked(Reason.SHARED_STEP)

    factors = step_factors(layer)
    is_mirrored = factors < 0
    if is_mirrored.any() and not stored.can_mirror()[is_mirrored].all():
        raise node.blocked(Reason.UNMIRRORED)
    new_steps = (np.abs(factors) * stored.steps)[(factors != 0) & (factors != 1)]
    smallest_normal = stored.precision.smallest_normal
    if (new_steps < smallest_normal).any() or (new_steps > stored.precision.largest).any():
        raise node.blocked(Reason.OUT_OF_RANGE)

    steps = bias_steps(layer, factors)
    if steps is None:  # the bias stays in floats
        return
    if steps.min() < stored.precision.smallest:
        raise node.blocked(Reason.OUT_OF_RANGE)
    if _bias_overflows(layer, factors).any():
        raise node.blocked(Reason.BIAS_TOO_LARGE)
    if _rounding_shows(layer, factors, steps, folded):
        raise node.blocked(Reason.BIAS_TOO_COARSE)


def _quantization(layer: Layer) -> Quantization:
    assert layer.quantization is not None
    return layer.quantization


def _channel_factors(layer: Layer) -> Array:
    return to_vector(layer.edit.out_scale, layer.out_channels)


def _bias_by_channel(layer: Layer) -> Array:
    """The new bias, with a row for each channel."""
    bias = layer.new_bias(np.float64)
    if bias is None:
        return np.zeros((layer.out_channels, 1))
    return np.moveaxis(bias, layer.out_axis, 0).reshape(layer.out_channels, -1)


def _bias_sizes(layer: Layer) -> Array:
    return np.asarray(np.abs(_bias_by_channel(layer)).max(1))


def _bias_overflows(layer: Layer, factors: Array) -> Array:
    """For each channel, whether its bias is too large for int32. A runtime would clip it."""
    steps = bias_steps(layer, factors)
    if steps is None:
        return np.zeros(layer.out_channels, bool)
    return np.asarray(_bias_sizes(layer) > _LARGEST_BIAS * steps)


def _bias_alone_counts(layer: Layer) -> Array:
    """For each channel, whether even the largest `W @ x` is lost beside its bias in float32."""
    # `response_to(1)` sums each channel's weights. `gain` is a factor such as Gemm's alpha.
    unsigned = replace(layer, read_weight=lambda: np.abs(layer.read_weight()))
    largest = (
        abs(layer.gain) * unsigned.response_to(np.ones(())) * _quantization(layer).largest_input
    )
    with np.errstate(invalid="ignore"):  # an input that is not quantized has no bound
        largest = largest * np.abs(_channel_factors(layer))
        return np.asarray(largest <= FLOAT32.eps * _bias_sizes(layer))


def _rounding_shows(layer: Layer, factors: Array, steps: Array, folded: Affine) -> bool:
    """Whether rounding the new bias to `steps` moves some channel by more than is allowed."""
    levels = _bias_by_channel(layer) / steps[:, None]
    moved = np.abs(levels - np.rint(levels)).max(1) * steps
    deviations = _output_deviations(layer, folded)
    # A channel that varies little is judged against the average, and a silenced one by its bias.
    sizes = np.maximum(deviations, deviations.mean())
    is_silenced = factors[_quantization(layer).step_of] == 0
    sizes = np.maximum(sizes, is_silenced * _bias_sizes(layer))
    return bool((moved > MAX_BIAS_ROUNDING * sizes).any())


def _output_deviations(layer: Layer, folded: Affine) -> Array:
    """How far each output channel varies: as a BatchNorm measured it, or else by the weights."""
    if folded.statistics is not None:
        measured = np.abs(folded.scale * folded.statistics.deviation).ravel()
        is_same_layout = measured.size == layer.out_channels
        return measured if is_same_layout else np.full(layer.out_channels, measured.mean())
    largest_input = _quantization(layer).largest_input
    input_deviation = largest_input / _DEVIATIONS_IN_RANGE if np.isfinite(largest_input) else 1
    squared = replace(layer, read_weight=lambda: np.square(layer.read_weight()))
    gains = abs(layer.gain) * np.sqrt(squared.response_to(np.ones(())))
    return np.asarray(gains * np.abs(_channel_factors(layer)) * input_deviation)
