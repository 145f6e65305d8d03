"""Translate ONNX pools, reductions, pads, resizes and slices to ops of the planner's graph.

Each becomes a `Pass`, which says whether a BatchNorm's scale and shift may cross the operator on
their way into a layer. They must not vary along the axes in `mixes`, along which it combines or
moves numbers. Axes count from the end; () means none, and None that they are unknown.
`positive_only` stops a negative scale, and `stops_shift` is the reason why no shift may cross. A
slice of known positions is a `Take`, which slices the scale and shift too. Raising `Unliftable` or
returning `Opaque` stops every fold.

Two more fields serve to merge linear operators. A `Filter` is the operator as a fixed kernel that
can join a Conv's, unless `why_inexact` says how it differs. A `Resampling` marks one that a 1×1
Conv can be moved past, and holds the number of output pixels for each input pixel, if known.
"""

import math
from typing import NamedTuple

import numpy as np

from bnfold.core import ops
from bnfold.core.ops import IDENTITY, Op, Opaque, Pass
from bnfold.core.reasons import Reason
from bnfold.core.reshape import MAX_ELEMENTS
from bnfold.onnx.lift.context import Context, Unliftable
from bnfold.onnx.lift.windows import as_written, sliding_window
from bnfold.onnx.model.evaluation import python_slice
from bnfold.onnx.model.scope import OnnxNode


def _last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


class _PoolAxis(NamedTuple):
    """A pool along one spatial axis."""

    size: int
    """The input's length, or 1, the worst case, if that is not known."""
    reach: int
    """The window's length, with the gaps of a dilation."""
    stride: int
    dilation: int
    padding: int

    @property
    def may_miss_input(self) -> bool:
        """Whether a window can hold padding alone."""
        return self.padding >= self.reach or (self.padding > 0 and self.size < self.dilation)

    def accepts_small_input(self, padding: int) -> bool:
        """ONNX Runtime runs a strided pool even on an input that is smaller than its window."""
        return self.stride > 1 and self.size + padding < self.reach

    @property
    def may_overhang(self) -> bool:
        """Whether a window can reach past the input."""
        return self.padding > 0 or self.accepts_small_input(padding=0)


def _pool_axes(context: Context, node: OnnxNode) -> list[_PoolAxis]:
    kernel = node.get("kernel_shape")
    rank = len(kernel)
    sizes = context.exact_sizes(node.inputs[0], rank)
    window = as_written(node, rank)
    axes = []
    for size, taps, stride, dilation, *pads in zip(sizes, kernel, *window, strict=True):
        reach = (taps - 1) * dilation + 1
        padding = reach - 1 if node.get("auto_pad", "").startswith("SAME") else max(pads)
        axes.append(_PoolAxis(size or 1, reach, stride, dilation, padding))
    return axes


def max_pool(context: Context, node: OnnxNode) -> Op:
    if any(node.outputs[1:]):  # a scale of zero would move the indices
        raise Unliftable(Reason.NONLINEAR)
    axes = _pool_axes(context, node)
    # A window of padding alone gives the type's lowest number, whatever the input.
    if any(axis.may_miss_input for axis in axes):
        raise Unliftable(Reason.NONLINEAR)
    return Pass(mixes=_last_axes(len(axes)), positive_only=True)


def average_pool(context: Context, node: OnnxNode) -> Op:
    axes = _pool_axes(context, node)
    overhangs = node.get("ceil_mode", 0) or any(axis.may_overhang for axis in axes)
    counts_zeros = overhangs and node.get("count_include_pad", 0)
    reads_zero_padding = counts_zeros or any(axis.may_miss_input for axis in axes)
    return Pass(
        mixes=_last_axes(len(axes)),
        stops_shift=Reason.ZERO_PADDING if reads_zero_padding else None,
        filter=_pool_filter(context, node, axes),
        resamples=ops.Resampling(1 / math.prod(axis.stride for axis in axes)),
    )


def _pool_filter(context: Context, node: OnnxNode, axes: list[_PoolAxis]) -> ops.Filter | None:
    """The average pool as a kernel, or None if its pads are not fixed numbers."""
    kernel = tuple(node.get("kernel_shape"))
    is_dilated = any(axis.dilation > 1 for axis in axes)
    if node.get("ceil_mode", 0) or (is_dilated and node.get("auto_pad", "").startswith("SAME")):
        return None
    window = sliding_window(context, node, kernel)
    if window is None:
        return None
    pads = [begin + end for begin, end in zip(window.pads_begin, window.pads_end, strict=True)]
    why_inexact = None
    if any(pads) and not node.get("count_include_pad", 0):
        why_inexact = ops.UNCOUNTED_PADDING
    accepts_small_input = any(
        axis.accepts_small_input(pad) for axis, pad in zip(axes, pads, strict=True)
    )
    return ops.Filter(kernel, window, why_inexact, accepts_small_input)


def global_pool(context: Context, node: OnnxNode) -> Op:
    axes = _last_axes(context.rank(node.inputs[0]) - 2)
    return ops.reduction("max" if node.kind == "GlobalMaxPool" else "mean", axes, keeps_axes=True)


def reduce(context: Context, node: OnnxNode) -> Op:
    source = node.inputs[0]
    axes = context.integers(node, "axes", 1)
    if not axes and node.get("noop_with_empty_axes", 0):
        return Pass()
    named = axes or range(context.rank(source))
    reduced = tuple({context.from_end(axis, source) for axis in named})
    kind = node.kind.removeprefix("Reduce").lower()
    return ops.reduction(kind, reduced, keeps_axes=node.get("keepdims", 1))


def pad(context: Context, node: OnnxNode) -> Op:
    pads = context.integers(node, "pads", 1) or []
    half = len(pads) // 2
    named = context.integers(node, "axes", 3) or ()
    axes = [context.from_end(axis, node.inputs[0]) for axis in named] or range(-half, 0)
    amounts = {
        axis: (begin, end)
        for axis, begin, end in zip(axes, pads[:half], pads[half:], strict=True)
        if begin or end
    }
    with_zeros = ops.pad_filter(amounts)  # a pad with other numbers cannot merge, and says why
    if max(pads, default=0) <= 0:  # it only crops
        return Pass(mixes=tuple(amounts), filter=with_zeros)
    with_others = with_zeros._replace(why_inexact=ops.NOT_ZERO_PADDING)
    if node.get("mode", "constant") != "constant":
        return Pass(mixes=tuple(amounts), filter=with_others)
    fill = context.constant(node.inputs[2]) if node.input(2) else node.get("value", 0.0)
    if np.any(fill):
        return Opaque(filter=with_others)
    return Pass(mixes=tuple(amounts), stops_shift=Reason.ZERO_PADDING, filter=with_zeros)


def resize(context: Context, node: OnnxNode) -> Op:
    if node.get("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        raise Unliftable  # these move values even along an axis that keeps its size
    position = 1 if node.kind == "Upsample" or context.opset < 11 else 2
    scales = node.get("scales") or context.optional(node.input(position))
    named = [context.from_end(axis, node.inputs[0]) for axis in node.get("axes", ())]
    if scales is None or not len(scales):
        return _resize_to_sizes(context, node, named)
    axes = named or range(-len(scales), 0)
    resized = tuple(axis for axis, scale in zip(axes, scales, strict=True) if scale != 1)
    growth = math.prod(map(float, scales))
    return Pass(mixes=resized, resamples=ops.Resampling(growth) if growth > 0 else None)


def _resize_to_sizes(context: Context, node: OnnxNode, named: list[int]) -> Op:
    """A Resize that states its output's sizes. `named` are its `axes`, if it lists any."""
    before = context.shape(node.inputs[0])
    after = context.shape(node.outputs[0])
    is_stretched = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (node.input(3) and is_stretched and before and after):
        return Pass(mixes=tuple(named) or None)
    if before == after and None not in context.exact_sizes(node.inputs[0], len(before)):
        return IDENTITY
    axes = named or range(-len(before), 0)
    resized = tuple(axis for axis in axes if before[axis] is None or before[axis] != after[axis])
    if any(isinstance(before[a], int) and not isinstance(after[a], int) for a in resized[:2]):
        # Shape inference may have lost the channel count, so any axis may be resized.
        return Pass(mixes=None, resamples=ops.Resampling())
    return Pass(mixes=resized, resamples=ops.Resampling())


def slice_(context: Context, node: OnnxNode) -> Op:
    source = node.inputs[0]
    named = context.integers(node, "axes", 3)
    if not named:
        named = list(range(len(context.integers(node, "starts", 1) or ())))
    axes = [context.from_end(axis, source) for axis in named]
    try:
        starts = context.integers(node, "starts", 1) or []
        ends = context.integers(node, "ends", 2) or []
        steps = context.integers(node, "steps", 4) or [1] * len(axes)
    except Unliftable:  # the bounds are computed at run time
        return Pass(mixes=tuple(axes))
    bounds: dict[int, tuple[int, int, int]] = {}  # start, end and step, for each axis that it cuts
    positions: dict[int, range] = {}  # what it picks, on those of them that have a known size
    for axis, start, end, step in sorted(zip(axes, starts, ends, steps, strict=True)):
        size = context.size(source, axis)
        if size is None:
            bounds[axis] = start, end, step
            continue
        picked = range(size)[python_slice(start, end, step, size)]
        # A crop to the known size does nothing, unless that size may be stale.
        is_open_ended = start == 0 and end >= ops.TO_THE_END
        if picked == range(size) and (context.has_exact_sizes or is_open_ended):
            continue
        positions[axis] = picked
        if context.has_exact_sizes:  # a filter crops fixed margins, so count the end from the back
            start = picked.start
            end = picked.stop - size or ops.TO_THE_END
        bounds[axis] = start, end, step
    as_filter = ops.slice_filter(bounds)
    for axis, picked in positions.items():  # a `Take` has one axis, and the others count as mixed
        if 0 < len(picked) <= MAX_ELEMENTS:
            others = tuple(other for other in bounds if other != axis)
            return ops.Take(axis, np.array(picked), Pass(mixes=others, filter=as_filter))
    return Pass(mixes=tuple(bounds), filter=as_filter)
