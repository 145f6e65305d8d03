"""What each aten operator without weights means to a fold. To support an operator, add it here.

A fold moves a BatchNorm's scale and shift for each channel through the operators between it and a
layer. A rule takes a recorded `Call`, whose arguments are in `call.named`, and returns an op that
says how they move. Axes count from the end.

    Pass      They pass unchanged, unless they vary along an axis that the operator `mixes`, where
              None means every axis. `drops` lists the axes that the result lacks, `stops_shift` is
              the reason if no shift passes, and `positive_only` stops a negative scale.
    Take      The operator picks known positions along one axis, so the same entries are picked
              from them. `then` is a `Pass` for the rest of what it does.
    Opaque    Nothing passes, for the reason given. An operator without a rule becomes this too.

The other ops do as their names say. An op's `filter` or `resamples` describes the operator as a
fixed kernel or as a resize, so that it can merge with a convolution. A filter's `why_inexact` says
how the operator differs from that kernel at the borders. It blocks the merge, and is reported.

An input's `size_on(axis)` is its size in the recorded run, or None if an exported program declares
that axis dynamic. An `nn.Module` declares no such thing, and its next input may have other sizes.
So `size_on_every_call(axis)` is None for any axis whose size could differ from the recorded one.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bnfold.core import ops
from bnfold.core.layer import Window
from bnfold.core.ops import Op, Opaque, Pass
from bnfold.core.reasons import Reason
from bnfold.torch.lift.affines import sum_weights
from bnfold.torch.model.operators import COPIES, DROPOUTS
from bnfold.torch.trace.calls import Call, Constant, rank

Rule = Callable[[Call], Op]

RULES: dict[str, Rule] = {}
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
SHAPE_ONLY |= {"_assert_tensor_metadata"}
"""These read the shape of their input and none of its values."""
CONCATS = ("cat", "concat", "concatenate")
PICKS = ("index", "index_select")
RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as"}
RESHAPES |= {"flatten", "unflatten", "squeeze", "unsqueeze"}
UNKNOWN_ORDER = Pass(mixes=None)
"""For an operator that moves values to places that are not known."""


def _rule(*names: str, dynamic: tuple[str, ...] = ()) -> Callable[[Rule], Rule]:
    """Register a rule for these operators. `{n}` in a name stands for 1, 2 and 3.

    In an exported program, a number among the arguments may be computed from a dynamic size. Such
    a call is opaque, unless `dynamic` names the argument. The rule must then not rely on the
    example's number if the name is in `call.dynamic_arguments`.
    """

    def register(rule: Rule) -> Rule:
        def guarded(call: Call) -> Op:
            if call.dynamic_arguments.issubset(dynamic):
                return rule(call)
            return Opaque(Reason.UNKNOWN_SHAPE)

        RULES.update({name.format(n=n): guarded for name in names for n in (1, 2, 3)})
        return rule

    return register


def axes_of(call: Call, dims: Any) -> tuple[int, ...]:
    """A `dim` or `dims` argument as axes of the first input, counted from the end. None is all."""
    count = rank(call.inputs[0].shape)
    if isinstance(dims, int):
        dims = [dims]
    elif not dims:
        dims = range(count)
    return tuple(dim - count if dim >= 0 else dim for dim in dims)


@_rule(*COPIES, *DROPOUTS)
def _copy(call: Call) -> Op:
    return ops.IDENTITY if call.is_copy else Opaque()  # a dropout is a copy only when it is off


@_rule("relu", "leaky_relu", "prelu", "abs")
def _rectifier(call: Call) -> Op:
    """f(s * x) = s * f(x) for s >= 0, so a `RECTIFIER` passes such a scale, and no shift."""
    return ops.IDENTITY if call.named.get("negative_slope") == 1 else ops.RECTIFIER


@_rule("clamp", "clamp_min", "clip")
def _clamp(call: Call) -> Op:
    is_relu = call.named["min"] == 0 and call.named.get("max") is None
    return ops.RECTIFIER if is_relu else Opaque(Reason.NONLINEAR)


@_rule("add", "sub", "rsub", dynamic=("self", "other"))
def _sum(call: Call) -> Op:
    return ops.Sum(sum_weights(call.name, call.named["alpha"]))


@_rule(*CONCATS)
def _concat(call: Call) -> Op:
    if any(rank(part.shape) != rank(call.outputs[0].shape) for part in call.named["tensors"]):
        return Opaque()  # PyTorch skips a part of shape (0,)
    return ops.Concat(*axes_of(call, call.named["dim"]))


@_rule("split", "unsafe_split", "split_with_sizes", dynamic=("split_size", "split_sizes"))
@_rule("chunk", "unsafe_chunk")
def _split(call: Call) -> Op:
    return ops.Split(*axes_of(call, call.named["dim"]))


@_rule(*RESHAPES, dynamic=("size", "sizes", "shape"))
def _reshape(call: Call) -> Op:
    source = call.inputs[0]
    before, after = (value.shape or () for value in (source, call.outputs[0]))
    # (1, 8, 1) to (1, 1, 8) looks like a transpose, which it is only while those sizes are one.
    only_moves_ones = [n for n in before if n != 1] == [n for n in after if n != 1]
    if only_moves_ones and len(before) == len(after) and before != after:
        return Opaque(Reason.UNKNOWN_SHAPE)
    if call.name == "squeeze":
        sizes = [source.size_on(axis) for axis in axes_of(call, call.named.get("dim"))]
        if None in sizes:  # a dynamic axis is squeezed too, but only when its size is one
            return UNKNOWN_ORDER
    return ops.Reshape()


@_rule("expand", "expand_as", dynamic=("size",))
def _expand(_call: Call) -> Op:
    return Pass()


@_rule("permute", "transpose", "swapaxes", "swapdims", "t", "mT", "numpy_T", "movedim", "moveaxis")
def _permute(call: Call) -> Op:
    # Run it on an empty tensor of shape (0, 1, 2, ...), whose sizes number its axes.
    numbered = torch.empty(tuple(range(rank(call.inputs[0].shape))))
    return ops.Permute(tuple(call.func(numbered, *call.args[1:], **call.kwargs).shape))


@_rule("slice", "narrow", "select", dynamic=("start", "end", "step", "length", "index"))
def _slice(call: Call) -> Op:
    named = call.named
    (axis,) = axes_of(call, named["dim"])
    drops = (axis,) if call.name == "select" else ()
    has_tensor_bound = bool(call.constants) or len(call.inputs) > 1  # as in `x.narrow(1, t, 4)`
    if call.dynamic_arguments or has_tensor_bound:  # the positions are not known
        return Pass(mixes=(axis,), drops=drops)

    crop = None  # the slice as a kernel of one pixel, with a stride and negative padding
    if call.name == "slice":
        end = ops.TO_THE_END if named["end"] is None else min(named["end"], ops.TO_THE_END)
        bounds = named["start"] or 0, end, named["step"]
        takes_all = bounds == (0, ops.TO_THE_END, 1)
        crop = ops.slice_filter({} if takes_all else {axis: bounds})
    size = call.inputs[0].size_on_every_call(axis)
    if size is None:
        return Pass(mixes=(axis,), drops=drops, filter=crop)
    positions = np.arange(size)
    if call.name == "select":
        return ops.Take(axis, positions[[named["index"]]], then=Pass(drops=drops))
    if call.name == "narrow":
        return ops.Take(axis, positions[named["start"] :][: named["length"]])
    picked = positions[named["start"] : named["end"] : named["step"]]
    return ops.Take(axis, picked, then=Pass(filter=crop))


@_rule(*PICKS)
def _pick(call: Call) -> Op:
    """`x[:, order]` along any one axis, as from BGR to RGB, or from nodes to their edges."""
    if call.name == "index":
        *skipped, order = call.named["indices"]  # each `:` before the index is a None
        if any(skipped):  # there is an index for more than one axis
            return Opaque()
        (axis,) = axes_of(call, len(skipped))
    else:
        order = call.named["index"]
        (axis,) = axes_of(call, call.named["dim"])
    ranks = (0, 1) if call.name == "index_select" else (1,)  # it takes a scalar as one position
    if order is None or rank(order.shape) not in ranks:
        return Opaque()
    size = call.inputs[0].size_on_every_call(axis)
    if size and isinstance(order, Constant) and order.is_same_on_every_call:
        indices = order.numbers().ravel()
        if indices.dtype.kind == "i" and indices.size:  # they are positions, and not a mask
            return ops.Take(axis, np.arange(size)[indices])
    # The positions are not known, so a scale for each channel passes only a pick on another axis.
    picks_channels = (axis,) == axes_of(call, 1)
    return Opaque() if picks_channels else Pass(mixes=(axis,))


@_rule("channel_shuffle")
def _channel_shuffle(call: Call) -> Op:
    (axis,) = axes_of(call, 1)
    size = call.inputs[0].size_on(axis)
    if size is None:
        return UNKNOWN_ORDER
    return ops.Take(axis, np.arange(size).reshape(call.named["groups"], -1).T.ravel())


@_rule("pixel_shuffle", "pixel_unshuffle")
def _pixel_shuffle(call: Call) -> Op:
    to_space = call.name == "pixel_shuffle"
    factor = call.named["upscale_factor" if to_space else "downscale_factor"]
    return ops.Shuffle(block=factor, to_space=to_space)


@_rule("flip", "roll", dynamic=("shifts",))
def _reorder(call: Call) -> Op:
    axes = axes_of(call, call.named["dims"])
    flips_channels = call.name == "flip" and call.named["dims"] and axes == axes_of(call, 1)
    if flips_channels:
        size = call.inputs[0].size_on_every_call(*axes)
        if size:
            return ops.Take(axes[0], np.arange(size)[::-1])
    return Pass(mixes=axes)


@_rule("pad", "constant_pad_nd", dynamic=("pad",))
@_rule("reflection_pad{n}d", "replication_pad{n}d", dynamic=("padding",))
def _pad(call: Call) -> Op:
    listed = call.named.get("pad") or call.named.get("padding") or []  # from the last axis back
    pairs = enumerate(zip(listed[::2], listed[1::2], strict=True))
    amounts = {}  # the pixels added before and after, for each axis that is or may be padded
    for position, pair in pairs:
        if call.dynamic_arguments or any(pair):
            amounts[-1 - position] = pair
    is_constant = call.name == "constant_pad_nd" or call.named.get("mode") == "constant"
    adds_zeros = is_constant and not call.named["value"]
    padding = None
    if not call.dynamic_arguments:
        why_inexact = None if adds_zeros else ops.NOT_ZERO_PADDING
        padding = ops.pad_filter(amounts)._replace(why_inexact=why_inexact)
    if adds_zeros:
        # A shift would miss the new zeros. That goes for a pad of no pixels too, since a model may
        # compute its amounts from the input's size.
        return Pass(mixes=tuple(amounts), stops_shift=Reason.ZERO_PADDING, filter=padding)
    if is_constant:  # any other constant would have to be scaled too
        return Opaque(filter=padding)
    return Pass(mixes=tuple(amounts), filter=padding)


def _window_axes(call: Call) -> tuple[int, ...]:
    """The last one, two or three axes, as the operator's name says."""
    count = next(int(letter) for letter in call.name if letter.isdigit())
    return tuple(range(-count, 0))


@_rule("max_pool{n}d", "max_pool{n}d_with_indices", "adaptive_max_pool{n}d")
def _max_pool(call: Call) -> Op:
    return Pass(mixes=_window_axes(call), positive_only=True)


@_rule("avg_pool{n}d")
def _average_pool(call: Call) -> Op:
    named = call.named
    axes = _window_axes(call)
    given = named["kernel_size"], named["stride"] or named["kernel_size"], named["padding"]
    kernel, strides, pads = (tuple(np.broadcast_to(each, len(axes)).tolist()) for each in given)
    has_divisor = bool(named.get("divisor_override"))
    # A shift passes only if each output is a true mean of input pixels. ceil_mode does not spoil
    # that, since PyTorch divides by the part of the window that lies inside the padded input.
    counts_zeros = has_divisor or (any(pads) and named["count_include_pad"])
    as_kernel = None
    if not named["ceil_mode"] and not has_divisor:
        why_inexact = ops.UNCOUNTED_PADDING if any(pads) and not counts_zeros else None
        window = Window(strides, dilations=(1,) * len(axes), pads_begin=pads, pads_end=pads)
        as_kernel = ops.Filter(kernel, window, why_inexact)
    return Pass(
        mixes=axes,
        stops_shift=Reason.ZERO_PADDING if counts_zeros else None,
        filter=as_kernel,
        resamples=ops.Resampling(growth=1 / math.prod(strides)),
    )


_RESIZES = {"adaptive_avg_pool{n}d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"}
_RESIZES |= {"upsample_nearest{n}d", "_upsample_nearest_exact{n}d", "upsample_linear1d"}
_RESIZES |= {"upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"}


@_rule(*_RESIZES, dynamic=("output_size",))
def _resample(call: Call) -> Op:
    resampling = ops.Resampling()  # its `growth`, in outputs for each input pixel, serves for costs
    if call.named.get("scale_factors"):
        resampling = ops.Resampling(growth=math.prod(call.named["scale_factors"]))
    elif not call.dynamic_arguments and np.all(np.equal(call.named["output_size"], 1)):
        resampling = ops.GLOBAL_POOLING
    return Pass(mixes=_window_axes(call), resamples=resampling)


@_rule("mean", "sum", "amax", "amin", "max", "min")
def _reduce(call: Call) -> Op:
    if "other" in call.named:  # the larger or smaller of two tensors
        return Opaque(Reason.NONLINEAR)
    axes = axes_of(call, call.named.get("dim"))
    kind = call.name.removeprefix("a")  # amax and amin count as max and min
    return ops.reduction(kind, axes, keeps_axes=bool(call.named.get("keepdim")))


# A call that no rule covers blocks every fold. The rest of this file only chooses the reason that
# is reported: "nonlinear", or else "has no rule". Operators such as relu are listed although they
# have a rule, since rules cover only dense floats.
_NONLINEAR = """
    relu relu6 leaky_relu prelu rrelu rrelu_with_noise elu selu celu gelu glu silu mish sigmoid
    log_sigmoid tanh hardtanh hardsigmoid hardswish hardshrink softshrink softplus threshold

    abs sign sgn round floor ceil trunc frac remainder fmod clamp clamp_min clamp_max clip pow
    square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p logit erf erfc sin cos tan sinh
    cosh asin acos atan atan2 hypot maximum minimum eq ne lt le gt ge floor_divide

    max min amax amin argmax argmin median sort argsort topk cummax cummin prod cumprod std var
    std_mean var_mean logsumexp cdist cosine_similarity
"""
_NONLINEAR_NAMES = frozenset(_NONLINEAR.split())
_NONLINEAR_FAMILIES = ("softmax", "attention", "_norm", "max_pool")
_PRODUCTS = ("mul", "addcmul", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "dot", "outer")


def is_nonlinear(call: Call) -> bool:
    """Whether a call is known to be nonlinear in the model's input."""
    if call.is_custom_operator:
        return False
    varying = [value for value in call.inputs if value.depends_on_input]
    if call.name in _PRODUCTS:
        return len(varying) > 1
    if call.name in ("div", "true_divide"):
        return bool(call.named.get("rounding_mode")) or call.named["other"] in varying
    is_in_family = any(word in f"_{call.name}" for word in _NONLINEAR_FAMILIES)
    return is_in_family or call.name in _NONLINEAR_NAMES
