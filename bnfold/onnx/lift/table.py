"""The table from ONNX operators to neutral ops.

A rule takes a node, and returns its op or raises `Unliftable`. An operator that is not in `RULES`
is opaque: no fold crosses it, and the reason is `no-rule`.
"""

from collections.abc import Callable

import numpy as np

from bnfold.core import ops
from bnfold.core.ops import IDENTITY, RECTIFIER, Op, Opaque, Pass
from bnfold.core.reasons import Reason
from bnfold.core.reshape import MAX_ELEMENTS
from bnfold.onnx.lift import affines, layers, spatial
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.modes import is_inactive_dropout
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import RECURRENT, OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS

Rule = Callable[[Context, OnnxNode], Lifted]


def _unary(rule: Op | Callable[[Context, OnnxNode], Op]) -> Rule:
    """Make a rule for an operator that turns its first input into its first output."""

    def lift(context: Context, node: OnnxNode) -> Lifted:
        op = rule(context, node) if callable(rule) else rule
        return Lifted(op, [node.inputs[0]], [node.outputs[0]], [node])

    return lift


def _arithmetic(context: Context, node: OnnxNode) -> Lifted:
    first, second = node.inputs
    if context.is_constant(first) or context.is_constant(second):
        return affines.lift_step(context, node)
    spread = affines.lift_spread_step(context, node)
    if spread:
        return spread
    if node.kind in ("Mul", "Div"):
        reasons = (context.constants.obstacle(context.scope, [name]) for name in node.inputs)
        raise Unliftable(Reason.OVERRIDABLE if Reason.OVERRIDABLE in reasons else Reason.NONLINEAR)
    sign = -1.0 if node.kind == "Sub" else 1.0
    return Lifted(ops.Sum((1.0, sign)), node.inputs, node.outputs, [node])


def _sum(_context: Context, node: OnnxNode) -> Lifted:
    weight = 1 / len(node.inputs) if node.kind == "Mean" else 1.0
    return Lifted(ops.Sum((weight,) * len(node.inputs)), node.inputs, node.outputs, [node])


def _concat(context: Context, node: OnnxNode) -> Lifted:
    axis = context.from_end(node.get("axis"), node.outputs[0])
    return Lifted(ops.Concat(axis), node.inputs, node.outputs, [node])


def _split(context: Context, node: OnnxNode) -> Lifted:
    axis = context.from_end(node.get("axis", 0), node.inputs[0])
    return Lifted(ops.Split(axis), node.inputs[:1], node.outputs, [node])


def _cast(context: Context, node: OnnxNode) -> Op:
    before = context.scope.type_of(node.inputs[0]).dtype
    after = context.scope.type_of(node.outputs[0]).dtype
    if before not in PRECISIONS or after not in PRECISIONS:
        raise Unliftable(Reason.NONLINEAR)
    return IDENTITY if before == after else Pass()


def _dropout(context: Context, node: OnnxNode) -> Op:
    if not is_inactive_dropout(context, node):
        raise Unliftable
    return Pass() if any(node.outputs[1:2]) else IDENTITY


def _clip(context: Context, node: OnnxNode) -> Op:
    low = context.constant(node.inputs[1]) if node.input(1) else node.get("min", -np.inf)
    high = context.constant(node.inputs[2]) if node.input(2) else node.get("max", np.inf)
    if low != 0 or not high >= np.finfo(np.float32).max:
        raise Unliftable(Reason.NONLINEAR)
    return RECTIFIER


def _leaky_relu(_context: Context, node: OnnxNode) -> Op:
    return IDENTITY if node.get("alpha") == 1 else RECTIFIER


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


def _gather(context: Context, node: OnnxNode) -> Lifted:
    if context.is_constant(node.inputs[0]):
        return layers.lift_table(context, node)
    return _unary(_pick)(context, node)


def _pick(context: Context, node: OnnxNode) -> Op:
    source = node.inputs[0]
    axis = context.from_end(node.get("axis", 0), source)
    rank = context.rank(node.inputs[1])
    size = context.size(source, axis)
    if rank <= 1 and size and size <= MAX_ELEMENTS and context.is_constant(node.inputs[1]):
        indices = context.constant(node.inputs[1]).ravel()
        if ((indices < -size) | (indices >= size)).any():
            raise Malformed(f"an index is out of range for an axis of {size}")
        if indices.size:
            return ops.Take(axis, np.arange(size)[indices], Pass(drops=() if rank else (axis,)))
    return Pass(drops=(axis,), adds=tuple(range(axis - rank + 1, axis + 1)))


def _nonlinear(_context: Context, _node: OnnxNode) -> Lifted:
    raise Unliftable(Reason.NONLINEAR)


# These block a fold as unknown operators do, but are reported as `nonlinear`.
_NONLINEAR = """
    Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Attention Ceil Celu Cos Cosh Elu Equal Erf Exp
    Expm1 Floor Gelu GlobalLpPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish
    Hardmax InstanceNormalization LRN LayerNormalization Less LessOrEqual Log Log1p LogSoftmax
    LpNormalization LpPool Max MeanVarianceNormalization Min Mish Mod NonMaxSuppression NonZero Pow
    RMSNormalization Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd
    ReduceSumSquare Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan
    Tanh ThresholdedRelu TopK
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
    "MaxPool": _unary(spatial.max_pool),
    "AveragePool": _unary(spatial.average_pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _unary(spatial.global_pool)),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _unary(spatial.reduce)),
    "Pad": _unary(spatial.pad),
    **dict.fromkeys(("Resize", "Upsample"), _unary(spatial.resize)),
    "Transpose": _unary(_transpose),
    **dict.fromkeys(("Reshape", "Flatten"), _unary(ops.Reshape())),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _unary(_squeeze)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _unary(_shuffle)),
    "Slice": _unary(spatial.slice_),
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
