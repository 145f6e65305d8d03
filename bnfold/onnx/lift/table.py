"""The table from ONNX operators to neutral ops. An operator that is not here is opaque, as `no-rule`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bnfold.core import ops
from bnfold.core.ops import IDENTITY, RECTIFIER, Op, Opaque, Pass
from bnfold.core.reasons import Reason
from bnfold.core.reshape import MAX_ELEMENTS
from bnfold.onnx.lift import affines, layers
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.modes import is_inactive_dropout
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.evaluation import python_slice
from bnfold.onnx.model.scope import RECURRENT, OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS

Rule = Callable[[Context, OnnxNode], Lifted]


def _unary(rule: Op | Callable[[Context, OnnxNode], Op]) -> Rule:
    """Make a rule for an operator whose first input is the data and whose first output is the result."""

    def lift(context: Context, node: OnnxNode) -> Lifted:
        op = rule(context, node) if callable(rule) else rule
        return Lifted(op, [node.inputs[0]], [node.outputs[0]], [node])

    return lift


def _arithmetic(context: Context, node: OnnxNode) -> Lifted:
    first, second = node.inputs
    if context.is_constant(first) or context.is_constant(second):
        return affines.lift_step(context, node)
    if lifted := affines.lift_spread_step(context, node):
        return lifted
    if node.kind in ("Mul", "Div"):
        reasons = (context.constants.obstacle(context.scope, [name]) for name in node.inputs)
        raise Unliftable(Reason.OVERRIDABLE if Reason.OVERRIDABLE in reasons else Reason.NONLINEAR)
    return Lifted(
        ops.Sum((1.0, -1.0 if node.kind == "Sub" else 1.0)), node.inputs, node.outputs, [node]
    )


def _sum(_context: Context, node: OnnxNode) -> Lifted:
    weight = 1 / len(node.inputs) if node.kind == "Mean" else 1.0
    return Lifted(ops.Sum((weight,) * len(node.inputs)), node.inputs, node.outputs, [node])


def _concat(context: Context, node: OnnxNode) -> Lifted:
    return Lifted(
        ops.Concat(context.from_end(node.get("axis"), node.outputs[0])),
        node.inputs,
        node.outputs,
        [node],
    )


def _split(context: Context, node: OnnxNode) -> Lifted:
    axis = context.from_end(node.get("axis", 0), node.inputs[0])
    return Lifted(ops.Split(axis), node.inputs[:1], node.outputs, [node])


def _cast(context: Context, node: OnnxNode) -> Op:
    before, after = (
        context.scope.type_of(name).dtype for name in (node.inputs[0], node.outputs[0])
    )
    if before not in PRECISIONS or after not in PRECISIONS:
        raise Unliftable(Reason.NONLINEAR)
    return IDENTITY if before == after else Pass()


def _dropout(context: Context, node: OnnxNode) -> Op:
    if not is_inactive_dropout(context, node):
        raise Unliftable
    return Pass() if any(node.outputs[1:2]) else IDENTITY


def _clip(context: Context, node: OnnxNode) -> Op:
    low, high = (
        context.constant(node.input(position)) if node.input(position) else node.get(name)
        for position, name in ((1, "min"), (2, "max"))
    )
    if low is None or low != 0 or not (high is None or high >= np.finfo(np.float32).max):
        raise Unliftable(Reason.NONLINEAR)
    return RECTIFIER


def _spatial_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


class _PoolAxis(NamedTuple):
    """A pool along one spatial axis. `size` is the smallest that the input can have there."""

    size: int
    reach: int
    stride: int
    dilation: int
    padding: int

    @property
    def may_miss_input(self) -> bool:
        """Whether a window can hold padding alone."""
        return self.padding >= self.reach or (self.padding > 0 and self.size < self.dilation)

    @property
    def may_overhang(self) -> bool:
        """Whether a window can reach past the input. ONNX Runtime runs a strided pool even on too small an input."""
        return self.padding > 0 or (self.stride > 1 and self.size < self.reach)


def _pool_axes(context: Context, node: OnnxNode) -> list[_PoolAxis]:
    kernel = node.get("kernel_shape")
    rank = len(kernel)
    is_same = node.get("auto_pad", "").startswith("SAME")
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    sizes = ((context.has_exact_sizes and context.shape(node.inputs[0])) or (None,) * rank)[-rank:]
    found = []
    for axis, size in enumerate(sizes):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        padding = reach - 1 if is_same else max(pads[axis], pads[axis + rank])
        found.append(
            _PoolAxis(
                size if isinstance(size, int) else 1, reach, strides[axis], dilations[axis], padding
            )
        )
    return found


def _max_pool(context: Context, node: OnnxNode) -> Op:
    if any(node.outputs[1:]):  # a scale of zero would move the indices
        raise Unliftable(Reason.NONLINEAR)
    axes = _pool_axes(context, node)
    if any(
        axis.may_miss_input for axis in axes
    ):  # such a window gives the type's lowest number, whatever the input
        raise Unliftable(Reason.NONLINEAR)
    return Pass(_spatial_axes(len(axes)), positive_only=True)


def _average_pool(context: Context, node: OnnxNode) -> Op:
    axes = _pool_axes(context, node)
    overhangs = node.get("ceil_mode", 0) or any(axis.may_overhang for axis in axes)
    sees_zeros = (overhangs and node.get("count_include_pad", 0)) or any(
        axis.may_miss_input for axis in axes
    )
    return Pass(
        _spatial_axes(len(axes)),
        stops_shift=Reason.ZERO_PADDING if sees_zeros else None,
        filter=_pool_filter(context, node, axes),
        resamples=ops.Resampling(1 / math.prod(axis.stride for axis in axes)),
    )


def _pool_filter(context: Context, node: OnnxNode, axes: list[_PoolAxis]) -> ops.Filter | None:
    kernel = tuple(node.get("kernel_shape"))
    is_dilated = any(axis.dilation > 1 for axis in axes)
    if node.get("ceil_mode", 0) or (is_dilated and node.get("auto_pad", "").startswith("SAME")):
        return None
    window = layers.sliding_window(context, node, kernel)
    if window is None:
        return None
    pads = [begin + end for begin, end in zip(window.pads_begin, window.pads_end, strict=True)]
    flaw = ops.UNCOUNTED_PADDING if any(pads) and not node.get("count_include_pad", 0) else None
    runs_on_less = any(
        axis.stride > 1 and axis.size + pad < axis.reach
        for axis, pad in zip(axes, pads, strict=True)
    )
    return ops.Filter(kernel, window, flaw, runs_on_less)


def _global_pool(context: Context, node: OnnxNode) -> Op:
    axes = _spatial_axes(context.rank(node.inputs[0]) - 2)
    if node.kind == "GlobalMaxPool":
        return Pass(axes, positive_only=True)
    return Pass(axes, resamples=ops.GLOBAL_POOLING)


def _leaky_relu(_context: Context, node: OnnxNode) -> Op:
    return IDENTITY if node.get("alpha") == 1 else RECTIFIER


def _reduce(context: Context, node: OnnxNode) -> Op:
    source = node.inputs[0]
    axes = context.integers(node, "axes", 1)
    if not axes and node.get("noop_with_empty_axes", 0):
        return Pass()
    reduced = tuple(
        {context.from_end(axis, source) for axis in axes or range(context.rank(source))}
    )
    return Pass(
        reduced,
        positive_only=node.kind in ("ReduceMax", "ReduceMin"),
        stops_shift=Reason.NO_RULE if node.kind == "ReduceSum" else None,
        drops=() if node.get("keepdims", 1) else reduced,
    )


def _pad(context: Context, node: OnnxNode) -> Op:
    pads = context.integers(node, "pads", 1) or []
    source = node.inputs[0]
    half = len(pads) // 2
    named = context.integers(node, "axes", 3)
    axes = [context.from_end(axis, source) for axis in named] if named else range(-half, 0)
    padded = tuple(
        axis for axis, *ends in zip(axes, pads[:half], pads[half:], strict=True) if any(ends)
    )
    begins = [0] * -min(padded, default=0)
    ends = list(begins)
    for axis, begin, end in zip(axes, pads[:half], pads[half:], strict=True):
        if axis in padded:
            begins[axis] = begin
            ends[axis] = end
    as_filter = ops.pad_or_slice(begins, ends, [1] * len(begins))
    if max(pads, default=0) <= 0:
        return Pass(padded, filter=as_filter)
    if node.get("mode", "constant") != "constant":
        return Pass(padded, filter=as_filter._replace(flaw=ops.NOT_ZERO_PADDING))
    fill = context.constant(node.inputs[2]) if node.input(2) else np.array(node.get("value", 0.0))
    if fill.any():
        raise Unliftable
    return Pass(padded, stops_shift=Reason.ZERO_PADDING, filter=as_filter)


def _resize(context: Context, node: OnnxNode) -> Op:
    if node.get("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        raise Unliftable  # these move values even along an axis that keeps its size
    source = node.inputs[0]
    position = 1 if node.kind == "Upsample" or context.opset < 11 else 2
    scales = node.get("scales") or context.optional(node.input(position))
    named = [context.from_end(axis, source) for axis in node.get("axes", ())]
    if scales is not None and len(scales):
        axes = named or range(-len(scales), 0)
        resized = tuple(axis for axis, scale in zip(axes, scales, strict=True) if scale != 1)
        growth = math.prod(map(float, scales))
        return Pass(resized, resamples=ops.Resampling(growth) if growth > 0 else None)
    before = context.shape(source)
    after = context.shape(node.outputs[0])
    is_stretched = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (node.input(3) and is_stretched and before and after):
        return Pass(tuple(named) or None)
    if before == after and context.has_exact_sizes and all(isinstance(n, int) for n in before):
        return IDENTITY
    axes = named or range(-len(before), 0)
    resized = tuple(axis for axis in axes if before[axis] is None or before[axis] != after[axis])
    if any(isinstance(before[a], int) and not isinstance(after[a], int) for a in resized[:2]):
        return Pass(None, resamples=ops.Resampling())
    return Pass(resized, resamples=ops.Resampling())


def _transpose(context: Context, node: OnnxNode) -> Op:
    order = node.get("perm") or range(context.rank(node.inputs[0]))[::-1]
    if sorted(order) != list(range(len(order))):
        raise Malformed("perm is not a permutation")
    return ops.Permute(tuple(order))


def _shuffle(_context: Context, node: OnnxNode) -> Op:
    if node.get("blocksize", 0) < 1:
        raise Malformed("blocksize is not positive")
    return ops.Shuffle(
        node.get("blocksize"), node.kind == "DepthToSpace", adjacent=node.get("mode") == "CRD"
    )


def _squeeze(context: Context, node: OnnxNode) -> Op:
    axes = context.integers(node, "axes", 1)
    if not axes:
        return ops.Reshape()
    if node.kind == "Squeeze":
        return Pass(drops=tuple({context.from_end(axis, node.inputs[0]) for axis in axes}))
    return Pass(adds=tuple({context.from_end(axis, node.outputs[0]) for axis in axes}))


def _slice(context: Context, node: OnnxNode) -> Op:
    source = node.inputs[0]
    named = context.integers(node, "axes", 3) or range(
        len(context.integers(node, "starts", 1) or ())
    )
    axes = [context.from_end(axis, source) for axis in named]
    try:
        starts = context.integers(node, "starts", 1) or []
        ends = context.integers(node, "ends", 2) or []
        steps = context.integers(node, "steps", 4) or [1] * len(axes)
    except Unliftable:
        return Pass(tuple(axes))
    cuts: dict[int, range | None] = {}
    bounds: dict[int, tuple[int, int, int]] = {}
    for axis, start, end, step in sorted(zip(axes, starts, ends, steps, strict=True)):
        size = (context.shape(source) or (None,) * -axis)[axis]
        if not isinstance(size, int):
            cuts[axis] = None
            bounds[axis] = start, end, step
        elif (picked := range(size)[python_slice(start, end, step, size)]) != range(size):
            cuts[axis] = picked
            bounds[axis] = start, end, step
            if context.has_exact_sizes:
                bounds[axis] = picked.start, picked.stop - size or ops.TO_THE_END, step
    as_filter = ops.slice_filter(bounds)
    for axis, cut in cuts.items():
        if cut and len(cut) <= MAX_ELEMENTS:
            others = tuple(other for other in cuts if other != axis)
            return ops.Take(axis, np.array(cut), Pass(others, filter=as_filter))
    return Pass(tuple(cuts), filter=as_filter)


def _gather(context: Context, node: OnnxNode) -> Lifted:
    return (layers.lift_table if context.is_constant(node.inputs[0]) else _unary(_pick))(
        context, node
    )


def _pick(context: Context, node: OnnxNode) -> Op:
    source = node.inputs[0]
    axis = context.from_end(node.get("axis", 0), source)
    rank = context.rank(node.inputs[1])
    size = (context.shape(source) or (None,) * -axis)[axis]
    if (
        rank <= 1
        and isinstance(size, int)
        and size <= MAX_ELEMENTS
        and context.is_constant(node.inputs[1])
    ):
        indices = context.constant(node.inputs[1]).ravel()
        if ((indices < -size) | (indices >= size)).any():
            raise Malformed(f"an index is out of range for an axis of {size}")
        if indices.size:
            return ops.Take(axis, np.arange(size)[indices], Pass(drops=() if rank else (axis,)))
    return Pass(drops=(axis,), adds=tuple(range(axis - rank + 1, axis + 1)))


def _nonlinear(_context: Context, _node: OnnxNode) -> Lifted:
    raise Unliftable(Reason.NONLINEAR)


# Operators known to be nonlinear. They block a fold as unknown ones do, but are reported as `nonlinear`.
_NONLINEAR = """
    Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Attention Ceil Celu Cos Cosh Elu Equal Erf Exp Expm1 Floor Gelu
    GlobalLpPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization LRN
    LayerNormalization Less LessOrEqual Log Log1p LogSoftmax LpNormalization LpPool Max MeanVarianceNormalization Min
    Mish Mod NonMaxSuppression NonZero Pow RMSNormalization Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceProd ReduceSumSquare Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu TopK
""".split()  # noqa: SIM905

RULES: dict[str, Rule] = {
    "BatchNormalization": affines.lift_batch_norm,
    "Conv": layers.lift_conv,
    "ConvTranspose": layers.lift_conv,
    "Gemm": layers.lift_gemm,
    "MatMul": layers.lift_matmul,
    **dict.fromkeys(RECURRENT, layers.lift_recurrent),
    **dict.fromkeys(affines.ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Sum", "Mean"), _sum),
    **dict.fromkeys(_NONLINEAR, _nonlinear),
    "Concat": _concat,
    "Split": _split,
    "Identity": _unary(IDENTITY),
    "Dropout": _unary(_dropout),
    **dict.fromkeys(("Cast", "CastLike"), _unary(_cast)),
    "LeakyRelu": _unary(_leaky_relu),
    **dict.fromkeys(("Relu", "PRelu", "Abs"), _unary(RECTIFIER)),
    "Clip": _unary(_clip),
    "MaxPool": _unary(_max_pool),
    "AveragePool": _unary(_average_pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _unary(_global_pool)),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _unary(_reduce)),
    "Pad": _unary(_pad),
    **dict.fromkeys(("Resize", "Upsample"), _unary(_resize)),
    "Transpose": _unary(_transpose),
    **dict.fromkeys(("Reshape", "Flatten"), _unary(ops.Reshape())),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _unary(_squeeze)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _unary(_shuffle)),
    "Slice": _unary(_slice),
    "Gather": _gather,
    **dict.fromkeys(("Shape", "Size"), _unary(ops.ShapeOnly())),
    **dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
        _unary(Opaque(Reason.QUANTIZER)),
    ),
}

# Before opset 7, broadcasting and several attributes meant something else.
LEGACY_RULES = {
    kind: RULES[kind] for kind in ("BatchNormalization", "Conv", "ConvTranspose", *_NONLINEAR)
}
