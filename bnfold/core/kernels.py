"""Add the kernels of parallel branches into one.

Along each spatial axis a convolution reads the input at `stride * output + tap`, where its taps are
`dilation * index - pad_begin`, and zeros outside. Branches with equal strides and output sizes therefore add
tap by tap. A branch without a layer is a depthwise kernel with the single tap 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import Array, along, is_vector, to_vector
from bnfold.core.graph import Value
from bnfold.core.layer import Layer, Window
from bnfold.core.plan import NotMerged

# How many times the branches' multiplications a merged layer may do. Over 1, as it saves additions and memory traffic.
MAX_GROWTH = 1.05


class Branch(NamedTuple):
    """`scale * layer(x) + shift`, or `scale * x + shift`."""

    layer: Layer | None
    scale: Array
    shift: Array


def choose_branches(branches: Sequence[Branch], source: Value) -> list[int]:
    """The positions of the branches worth merging, with the largest layer first. Raises `NotMerged` if none are."""
    cause = "they differ in stride, padding, channels or type"
    layers = {
        index: branch.layer for index, branch in enumerate(branches) if branch.layer is not None
    }
    for lead in sorted(layers, key=lambda index: -math.prod(layers[index].weight_shape)):
        fitting = [i for i, branch in enumerate(branches) if _fits(branch, layers[lead], source)]
        if lead not in fitting:
            continue
        fitting.sort(key=lambda index: index != lead)
        free = [
            i for i in fitting if _cost([branches[lead], branches[i]]) == _cost([branches[lead]])
        ]
        for chosen in (fitting, free):
            group = [branches[index] for index in chosen]
            separate = sum(math.prod(branch.layer.weight_shape) for branch in group if branch.layer)
            if len(group) < 2 or min(_frame(group)[1].pads_end, default=0) < 0:
                continue
            if _cost(group) <= MAX_GROWTH * separate:
                return chosen
            cause = "one layer would multiply more than they do"
    raise NotMerged(cause)


def _window(layer: Layer) -> Window:
    assert layer.window is not None
    return layer.window


def _taps(layer: Layer | None, axis: int) -> range:
    if layer is None:
        return range(1)
    first, step = -_window(layer).pads_begin[axis], _window(layer).dilations[axis]
    return range(first, first + step * layer.weight_shape[2 + axis], step)


def _overhang(layer: Layer | None, axis: int) -> int:
    """The end padding less the last tap, such that the output has `(size - 1 + overhang) // stride + 1` positions."""
    return 0 if layer is None else _window(layer).pads_end[axis] - _taps(layer, axis)[-1]


def _fits(branch: Branch, lead: Layer, source: Value) -> bool:
    layer, strides = branch.layer, _window(lead).strides
    if not all(
        is_vector(array, lead.out_axis, lead.out_channels) for array in (branch.scale, branch.shift)
    ):
        return False
    if layer is None:
        if (
            lead.in_channels != lead.out_channels
            or lead.in_axis != lead.out_axis
            or any(s != 1 for s in strides)
        ):
            return False
    elif _signature(layer) != _signature(lead) or not _has_plain_bias(layer):
        return False
    for axis, stride in enumerate(strides):
        size, overhangs = (
            source.size_on(axis - len(strides)),
            {_overhang(layer, axis), _overhang(lead, axis)},
        )
        if len(overhangs) > 1 and (
            size is None or len({(size - 1 + over) // stride for over in overhangs}) > 1
        ):
            return False
    return True


def _has_plain_bias(layer: Layer) -> bool:
    return layer.bias is None or is_vector(layer.bias, layer.out_axis, layer.out_channels)


def _signature(layer: Layer) -> tuple[object, ...]:
    channels = layer.in_channels, layer.out_channels, layer.in_axis, layer.out_axis
    return *channels, _window(layer).strides, layer.precision


def _lead(branches: Sequence[Branch]) -> Layer:
    assert branches[0].layer is not None
    return branches[0].layer


def _frame(branches: Sequence[Branch]) -> tuple[tuple[int, ...], Window, int]:
    """The weight shape, window and groups of the smallest convolution that holds every branch."""
    lead = _lead(branches)
    groups = math.gcd(*(branch.layer.groups for branch in branches if branch.layer))
    kernel, dilations, begins, ends = [], [], [], []
    for axis in range(len(_window(lead).strides)):
        taps = sorted({tap for branch in branches for tap in _taps(branch.layer, axis)})
        step = math.gcd(*(tap - taps[0] for tap in taps)) or 1
        kernel.append((taps[-1] - taps[0]) // step + 1)
        dilations.append(step)
        begins.append(-taps[0])
        ends.append(_overhang(lead, axis) + taps[-1])
    window = Window(_window(lead).strides, tuple(dilations), tuple(begins), tuple(ends))
    return (lead.out_channels, lead.in_channels // groups, *kernel), window, groups


def _cost(branches: Sequence[Branch]) -> int:
    return math.prod(_frame(branches)[0])


def merged_layer(branches: Sequence[Branch]) -> Layer:
    """Build one layer from the branches that `choose_branches` chose. Its weight is (out, in/groups, *kernel)."""
    lead = _lead(branches)
    shape, window, groups = _frame(branches)
    bias = along(np.zeros(lead.out_channels), lead.out_axis)
    for layer, scale, shift in branches:
        own = layer.new_bias(np.float64) if layer else None
        bias = bias + shift + (0 if own is None else scale * own)
    return Layer(
        lambda: _summed_weight(branches, shape, window),
        shape,
        bias if bias.any() else None,
        lead.precision,
        groups=groups,
        in_axis=lead.in_axis,
        out_axis=lead.out_axis,
        sees_zeros=any(window.pads_begin + window.pads_end),
        bias_slot=lead.bias_slot,
        window=window,
    )


def _summed_weight(branches: Sequence[Branch], shape: tuple[int, ...], window: Window) -> Array:
    outputs, spatial = shape[0], len(shape) - 2
    total = np.zeros(shape)
    rows = np.arange(outputs)[:, None]
    for layer, scale, _ in branches:
        if layer is None:
            weight, groups = np.ones((outputs, 1) + (1,) * spatial), outputs
        else:
            weight, groups = layer.gain * layer.new_weight(np.float64), layer.groups
            weight = weight.T if layer.inputs_first else weight
        # A branch with more groups fills a block of the columns that the merged layer gives each output.
        first_input = rows // (outputs // groups) * weight.shape[1]
        columns = (first_input + np.arange(weight.shape[1])) % shape[1]
        place = []
        for axis, (begin, step) in enumerate(zip(window.pads_begin, window.dilations, strict=True)):
            taps = _taps(layer, axis)
            place.append(
                slice(
                    (taps[0] + begin) // step,
                    (taps[-1] + begin) // step + 1,
                    max(taps.step // step, 1),
                )
            )
        total[(slice(None), slice(None), *place)][rows, columns] += weight * along(
            to_vector(scale, outputs), -len(shape)
        )
    return total
