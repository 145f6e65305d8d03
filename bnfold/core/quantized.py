"""Fold into a layer whose weight is `step * (level - zero)`, without touching what was trained.

A factor `a` on a channel's output makes its step `|a| * step`. If `a` is negative, the levels are mirrored too.
A channel that `a` silences keeps its step, and all its levels become the zero point.
"""

from dataclasses import replace

import numpy as np

from bnfold.core.arrays import Array, to_vector
from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason

# Factors that differ by this many roundings are one factor, as when a Div undoes a BatchNorm's own scale.
_ROUNDINGS = 4
_LARGEST_BIAS = 2**30  # in steps: half of int32, since the products are added to it


def step_factors(layer: Layer) -> Array:
    """The factor for each step: exactly 1 where it stays, and 0 where the channel is silenced."""
    grid = layer.grid
    assert grid is not None
    factors = np.ones(len(grid.steps))
    factors[grid.step_of] = to_vector(layer.edit.out_scale, layer.out_channels)
    factors[np.abs(factors - 1) <= _ROUNDINGS * layer.precision.eps] = 1
    is_heard = np.abs(factors) * grid.steps >= FLOAT32.smallest / FLOAT32.eps
    if (drowned := _bias_overflows(layer, factors)).any():
        needed = ~(drowned & _bias_alone_counts(layer))
        is_heard &= np.bincount(grid.step_of, needed, len(factors)) > 0
    return np.where(is_heard, factors, 0)


def check(node: Node, layer: Layer) -> None:
    """Raises `Blocked` unless the steps can take the layer's edit exactly."""
    grid = layer.grid
    assert grid is not None
    wanted = to_vector(layer.edit.out_scale, layer.out_channels)
    shared = np.ones(len(grid.steps))
    shared[grid.step_of] = wanted
    if not np.allclose(wanted, shared[grid.step_of], rtol=_ROUNDINGS * layer.precision.eps, atol=0):
        raise node.blocked(Reason.SHARED_STEP)
    factors = step_factors(layer)
    if (factors < 0).any() and not grid.can_mirror()[factors < 0].all():
        raise node.blocked(Reason.UNMIRRORED)
    steps = (np.abs(factors) * grid.steps)[(factors != 0) & (factors != 1)]
    if (
        (steps < grid.precision.smallest / grid.precision.eps) | (steps > grid.precision.largest)
    ).any():
        raise node.blocked(Reason.OUT_OF_RANGE)
    if (
        of_bias := bias_steps(layer, factors)
    ) is not None and of_bias.min() < grid.precision.smallest:
        raise node.blocked(Reason.OUT_OF_RANGE)
    if _bias_overflows(layer, factors).any():
        raise node.blocked(Reason.BIAS_TOO_LARGE)


def bias_steps(layer: Layer, factors: Array) -> Array | None:
    """The step of each channel's int32 bias after the edit, if the layer has one or a runtime will make one."""
    grid = layer.grid
    assert grid is not None
    return (
        None
        if grid.bias_steps is None
        else grid.bias_steps * np.where(factors, np.abs(factors), 1)[grid.step_of]
    )


def _bias_sizes(layer: Layer) -> Array:
    bias = layer.new_bias(np.float64)
    if bias is None:
        return np.zeros(layer.out_channels)
    return np.asarray(
        np.abs(np.moveaxis(bias, layer.out_axis, 0)).reshape(layer.out_channels, -1).max(1)
    )


def _bias_overflows(layer: Layer, factors: Array) -> Array:
    """For each channel, whether its bias is too large for int32. A runtime would clip it without a word."""
    steps = bias_steps(layer, factors)
    return (
        np.zeros(layer.out_channels, bool)
        if steps is None
        else _bias_sizes(layer) > _LARGEST_BIAS * steps
    )


def _bias_alone_counts(layer: Layer) -> Array:
    """For each channel, whether the largest sum of products would be lost in rounding its bias."""
    assert layer.grid is not None
    unsigned = replace(layer, read_weight=lambda: np.abs(layer.read_weight()))
    largest = abs(layer.gain) * unsigned.response_to(np.ones(())) * layer.grid.largest_input
    scale = np.abs(to_vector(layer.edit.out_scale, layer.out_channels))
    with np.errstate(invalid="ignore"):  # an input that is not quantized has no bound
        return np.asarray(largest * scale <= FLOAT32.eps * _bias_sizes(layer))
