"""What each aten operator without weights means to a fold. One that is not listed is opaque."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bnfold.core import ops
from bnfold.core.graph import Value
from bnfold.core.ops import Op, Opaque, Pass
from bnfold.core.reasons import Reason
from bnfold.torch.lift import spatial
from bnfold.torch.model.operators import COPIES, DROPOUTS
from bnfold.torch.trace.calls import Call, Constant, rank

Rule = Callable[[Call], Op]

RULES: dict[str, Rule] = {}
"""The rule for each operator. It covers the first tensor: any other gives a shape or a slope."""
SHAPE_ONLY = frozenset(
    {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
)
SHAPE_ONLY |= {"_assert_tensor_metadata"}
STRICT_VIEWS = frozenset({"view", "view_as", "_unsafe_view", "as_strided", "view_as_complex"})
"""Views that fail, or mean something else, when their input has other strides."""
GUESSED_RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as")
"""These take a whole new shape, so only the sizes say which axis went where."""
RESHAPES = (*GUESSED_RESHAPES, "flatten", "unflatten", "squeeze", "unsqueeze")
PERMUTES = (
    "permute",
    "transpose",
    "swapaxes",
    "swapdims",
    "t",
    "mT",
    "numpy_T",
    "movedim",
    "moveaxis",
)
CONCATS = ("cat", "concat", "concatenate")
SLICES = ("slice", "narrow", "select")
SPLITS = ("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
CUTS = (*SLICES, *SPLITS)
CHANNEL_PICKS = ("flip", "index", "index_select")
BOUNDS = ("start", "end", "step", "length", "index", "chunks", "split_size", "split_sizes")
"""The arguments that say where a slice or a split cuts."""
_AXES = ("dim", "dims", "dim0", "dim1", "axis0", "axis1", "source", "destination", "keepdim")
UNKNOWN_ORDER = Pass(mixes=None)
"""For an operator that moves values to places that are not known."""


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _in_each_rank(*patterns: str) -> list[str]:
    return [pattern.format(f"{count}d") for pattern in patterns for count in (1, 2, 3)]


def read(call: Call) -> Op:
    """Apply an operator's rule, and weaken it if the axes may differ on another call."""
    op = RULES[call.name](call)
    if call.is_fixed(*_AXES) or not any(name in call.named for name in _AXES):
        return op
    if isinstance(op, Pass):
        return replace(op, mixes=None, drops=())
    if isinstance(op, Opaque):
        return op
    return Opaque(Reason.UNKNOWN_SHAPE) if isinstance(op, ops.Split) else UNKNOWN_ORDER


def axis_of(value: Value, dim: int) -> int:
    return dim - rank(value.shape) if dim >= 0 else dim


def axes_of(call: Call, dims: Any) -> tuple[int, ...]:
    source = call.inputs[0]
    dims = [dims] if isinstance(dims, int) else dims or range(rank(source.shape))
    return tuple(axis_of(source, dim) for dim in dims)


def window_axes(call: Call) -> tuple[int, ...]:
    count = next(int(letter) for letter in call.name if letter.isdigit())
    return tuple(range(-count, 0))


@_rule(*COPIES, *DROPOUTS)
def _copy(call: Call) -> Op:
    return ops.IDENTITY if call.is_copy or call.is_idle_dropout else Opaque()


@_rule("relu", "leaky_relu", "prelu", "abs")
def _rectifier(call: Call) -> Op:
    if call.named.get("negative_slope") == 1 and call.is_fixed("negative_slope"):
        return ops.IDENTITY
    return ops.RECTIFIER if len(call.inputs) == 1 else Opaque(Reason.NONLINEAR)


@_rule("clamp", "clamp_min", "clip")
def _clamp(call: Call) -> Op:
    is_relu = call.named["min"] == 0 and call.named.get("max") is None and not call.symbolic
    return ops.RECTIFIER if is_relu else Opaque(Reason.NONLINEAR)


@_rule(*RESHAPES)
def _reshape(call: Call) -> Op:
    before = call.inputs[0].shape or ()
    after = call.outputs[0].shape or ()
    if (
        len(before) == len(after)
        and before != after
        and [n for n in before if n != 1] == [n for n in after if n != 1]
    ):
        return Opaque(
            Reason.UNKNOWN_SHAPE
        )  # it looks like a transpose only while that axis has size one
    if call.name == "squeeze" and any(
        call.inputs[0].size_on(a) is None for a in axes_of(call, call.named.get("dim"))
    ):
        return UNKNOWN_ORDER  # a dynamic axis goes too whenever it has size one
    return ops.Reshape() if call.is_fixed("dim", "start_dim", "end_dim") else UNKNOWN_ORDER


@_rule("expand", "expand_as")
def _expand(_call: Call) -> Op:
    return Pass()


@_rule(*PERMUTES)
def _permute(call: Call) -> Op:
    count = rank(call.inputs[0].shape)
    order = list(range(count))
    if call.name == "permute":
        order = [dim % count for dim in call.named["dims"]]
    elif call.name in ("t", "numpy_T"):
        order.reverse()
    elif call.name in ("movedim", "moveaxis"):
        moved = np.moveaxis(np.empty(order), call.named["source"], call.named["destination"])
        order = list(moved.shape)
    elif count:
        first, second = (-2, -1) if call.name == "mT" else list(call.named.values())[1:]
        order[first], order[second] = order[second], order[first]
    return ops.Permute(tuple(order))


def cut_of_any_length(call: Call, axis: int) -> Pass:
    """A slice, narrow or select, where the positions that it takes are not known."""
    if call.name == "select":
        return Pass(mixes=(axis,), drops=(axis,))
    return Pass(mixes=(axis,), filter=spatial.slice_filter(call, axis))


@_rule(*SLICES)
def _slice(call: Call) -> Op:
    named = call.named
    axis = axis_of(call.inputs[0], named["dim"])
    size = call.inputs[0].size_on(axis)
    if size is None or not call.is_fixed(*BOUNDS) or len(call.inputs) > 1 or call.constants:
        return cut_of_any_length(call, axis)
    positions = np.arange(size)
    if call.name == "select":
        return ops.Take(axis, positions[[named["index"]]], Pass(drops=(axis,)))
    if call.name == "narrow":
        return ops.Take(axis, positions[named["start"] :][: named["length"]])
    picked = positions[named["start"] : named["end"] : named["step"]]
    return ops.Take(axis, picked, Pass(filter=spatial.slice_filter(call, axis)))


@_rule("index", "index_select")
def _pick_channels(call: Call) -> Op:
    """`x[:, order]` with a stored order, as from BGR to RGB."""
    if call.name == "index":
        *skipped, order = call.named["indices"]
        is_on_channels = skipped == [None]
    else:
        order = call.named["index"]
        is_on_channels = call.named["dim"] == 1
    if not is_on_channels or not isinstance(order, Constant) or not order.is_stable:
        return Opaque()
    axis = axis_of(call.inputs[0], 1)
    size = call.inputs[0].size_on(axis)
    indices = order.exact().numpy()
    if size is None or indices.ndim != 1 or indices.dtype.kind != "i" or not indices.size:
        return Opaque()
    return ops.Take(axis, np.arange(size)[indices])


@_rule("channel_shuffle")
def _channel_shuffle(call: Call) -> Op:
    axis = axis_of(call.inputs[0], 1)
    size = call.inputs[0].size_on(axis)
    if size is None or not call.is_fixed("groups"):
        return UNKNOWN_ORDER
    return ops.Take(axis, np.arange(size).reshape(call.named["groups"], -1).T.ravel())


@_rule("pixel_shuffle", "pixel_unshuffle")
def _pixel_shuffle(call: Call) -> Op:
    factor = "upscale_factor" if call.name == "pixel_shuffle" else "downscale_factor"
    return (
        ops.Shuffle(call.named[factor], call.name == "pixel_shuffle")
        if call.is_fixed(factor)
        else UNKNOWN_ORDER
    )


@_rule("flip", "roll")
def _reorder(call: Call) -> Op:
    source = call.inputs[0]
    axes = axes_of(call, call.named["dims"])
    size = source.size_on(axes[0]) if axes else None
    if call.name == "flip" and axes == (axis_of(source, 1),) and size:
        return ops.Take(axes[0], np.arange(size)[::-1])
    return Pass(mixes=axes)


@_rule(*SPLITS)
def _split(call: Call) -> Op:
    return ops.Split(axis_of(call.inputs[0], call.named["dim"]))


PADS = ("pad", "constant_pad_nd", *_in_each_rank("reflection_pad{}", "replication_pad{}"))


def padded_axes(call: Call) -> tuple[int, ...]:
    amounts = call.named.get("pad") or call.named.get("padding") or []
    pairs = range(len(amounts) // 2)
    is_fixed = call.is_fixed("pad", "padding")
    return tuple(
        -1 - pair for pair in pairs if not is_fixed or any(amounts[2 * pair : 2 * pair + 2])
    )


@_rule(*PADS)
def _pad(call: Call) -> Op:
    axes = padded_axes(call)
    if (
        call.name != "constant_pad_nd"
        and call.named.get("mode") != "constant"
        and call.is_fixed("mode")
    ):
        return Pass(mixes=axes, filter=spatial.pad_filter(call, ops.NOT_ZERO_PADDING))
    if call.named.get("value") or not call.is_fixed("value"):
        return Opaque(filter=spatial.pad_filter(call, ops.NOT_ZERO_PADDING))
    # Zero padding stops a shift even if it is empty here: at another input size it may not be.
    return Pass(mixes=axes, stops_shift=Reason.ZERO_PADDING, filter=spatial.pad_filter(call))


@_rule(*_in_each_rank("max_pool{}", "max_pool{}_with_indices", "adaptive_max_pool{}"))
def _max_pool(call: Call) -> Op:
    return Pass(mixes=window_axes(call), positive_only=True)


@_rule(*_in_each_rank("avg_pool{}"))
def _average_pool(call: Call) -> Op:
    # Under ceil_mode PyTorch divides by the part of the window inside the padded input.
    may_pad = bool(np.any(call.named["padding"])) or not call.is_fixed("padding")
    counts_zeros = may_pad and (
        call.named["count_include_pad"] or not call.is_fixed("count_include_pad")
    )
    counts_zeros = (
        counts_zeros or call.named.get("divisor_override") or not call.is_fixed("divisor_override")
    )
    axes = window_axes(call)
    return Pass(
        mixes=axes,
        stops_shift=Reason.ZERO_PADDING if counts_zeros else None,
        filter=spatial.pool_filter(call, len(axes)),
        resamples=spatial.resampling(call, len(axes)),
    )


@_rule(*_in_each_rank("adaptive_avg_pool{}", "upsample_nearest{}", "_upsample_nearest_exact{}"))
@_rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@_rule("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
def _resample(call: Call) -> Op:
    axes = window_axes(call)
    return Pass(mixes=axes, resamples=spatial.resampling(call, len(axes)))


@_rule("mean", "sum", "amax", "amin", "max", "min")
def _reduce(call: Call) -> Op:
    if "other" in call.named:
        return Opaque(Reason.NONLINEAR)
    axes = axes_of(call, call.named.get("dim"))
    if call.name == "mean" and call.named.get("keepdim"):
        return Pass(mixes=axes, resamples=ops.GLOBAL_POOLING)
    return Pass(
        mixes=axes,
        positive_only=call.name not in ("mean", "sum"),
        stops_shift=Reason.NO_RULE if call.name == "sum" else None,
        drops=() if call.named.get("keepdim") else axes,
    )
