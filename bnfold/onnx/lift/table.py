"""The table from ONNX operators to the core's neutral ops, which say what a fold may do there.

A fold removes a BatchNorm by moving its scale and shift through the graph into a layer's weights.
A `Pass` lets both through, and a `RECTIFIER` only a positive scale. A `Pass` also lists the input
axes that it `drops` and the output axes that it `adds`. Axes count from the end.

A row holds an op, or a rule: a function that reads the node and returns its op. A rule may ask the
`Context` for constants and shapes. It raises `Unliftable` for a form that no fold may cross, and
`Malformed` for an invalid node.

The op turns the node's first input into its first output, but a `Sum` or `Concat` reads all inputs
and a `Split` gives all outputs. For any other wiring a rule returns a `Lifted`. An operator that is
not in `RULES` is opaque: no fold crosses it, and the reason is `no-rule`.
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

Rule = Callable[[Context, OnnxNode], Op | Lifted]


def _arithmetic(context: Context, node: OnnxNode) -> Op | Lifted:
    by_constant = affines.lift_step(context, node)  # set for `x * c`, `x + c` and the like
    if by_constant:
        return by_constant
    if node.kind in ("Mul", "Div"):
        # A product of activations is not linear. But if one operand is a weight that a caller may
        # override, that reason helps the user more.
        reasons = (context.constants.obstacle(context.scope, [name]) for name in node.inputs)
        raise Unliftable(Reason.OVERRIDABLE if Reason.OVERRIDABLE in reasons else Reason.NONLINEAR)
    return ops.Sum(weights=(1.0, -1.0 if node.kind == "Sub" else 1.0))


def _sum(_context: Context, node: OnnxNode) -> Op:
    weight = 1 / len(node.inputs) if node.kind == "Mean" else 1.0
    return ops.Sum((weight,) * len(node.inputs))


def _concat(context: Context, node: OnnxNode) -> Op:
    return ops.Concat(context.from_end(node.get("axis"), node.outputs[0]))


def _split(context: Context, node: OnnxNode) -> Op:
    return ops.Split(context.from_end(node.get("axis", 0), node.inputs[0]))


def _cast(context: Context, node: OnnxNode) -> Op:
    before = context.scope.type_of(node.inputs[0]).dtype
    after = context.scope.type_of(node.outputs[0]).dtype
    if before not in PRECISIONS or after not in PRECISIONS:
        raise Unliftable(Reason.NONLINEAR)
    # A fold crosses either. But a merge of layers deletes an `IDENTITY`, and a real cast must stay.
    return IDENTITY if before == after else Pass()


def _dropout(context: Context, node: OnnxNode) -> Op:
    if not is_inactive_dropout(context, node):
        raise Unliftable
    has_mask_output = any(node.outputs[1:2])  # then no merge may drop the node
    return Pass() if has_mask_output else IDENTITY


def _clip(context: Context, node: OnnxNode) -> Op:
    low = context.constant(node.inputs[1]) if node.input(1) else node.get("min", -np.inf)
    high = context.constant(node.inputs[2]) if node.input(2) else node.get("max", np.inf)
    is_relu = low == 0 and high >= np.finfo(np.float32).max
    if not is_relu:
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
    to_space = node.kind == "DepthToSpace"
    return ops.Shuffle(node.get("blocksize"), to_space, adjacent=node.get("mode") == "CRD")


def _squeeze(context: Context, node: OnnxNode) -> Op:
    axes = context.integers(node, "axes", 1)
    if not axes:
        return ops.Reshape()
    if node.kind == "Squeeze":
        return Pass(drops=tuple({context.from_end(axis, node.inputs[0]) for axis in axes}))
    return Pass(adds=tuple({context.from_end(axis, node.outputs[0]) for axis in axes}))


def _gather(context: Context, node: OnnxNode) -> Op | Lifted:
    source = node.inputs[0]
    if context.is_constant(source):
        return layers.lift_table(context, node)
    axis = context.from_end(node.get("axis", 0), source)
    rank = context.rank(node.inputs[1])
    size = context.size(source, axis)
    if rank <= 1 and size and size <= MAX_ELEMENTS and context.is_constant(node.inputs[1]):
        indices = context.constant(node.inputs[1]).ravel()
        if ((indices < -size) | (indices >= size)).any():
            raise Malformed(f"an index is out of range for an axis of {size}")
        if indices.size:
            dropped = () if rank else (axis,)  # a scalar index removes the axis
            return ops.Take(axis, np.arange(size)[indices], then=Pass(drops=dropped))
    # Otherwise the indices' axes replace `axis`. A scale or shift that varies there cannot pass.
    return Pass(drops=(axis,), adds=tuple(range(axis - rank + 1, axis + 1)))


def _nonlinear(_context: Context, _node: OnnxNode) -> Op:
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
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")

RULES: dict[str, Op | Rule] = {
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
    "Identity": IDENTITY,
    "Dropout": _dropout,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "LeakyRelu": _leaky_relu,
    **dict.fromkeys(("Relu", "PRelu", "Abs"), RECTIFIER),
    "Clip": _clip,
    "MaxPool": spatial.max_pool,
    "AveragePool": spatial.average_pool,
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), spatial.global_pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), spatial.reduce),
    "Pad": spatial.pad,
    **dict.fromkeys(("Resize", "Upsample"), spatial.resize),
    "Transpose": _transpose,
    **dict.fromkeys(("Reshape", "Flatten"), ops.Reshape()),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _squeeze),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _shuffle),
    "Slice": spatial.slice_,
    "Gather": _gather,
    **dict.fromkeys(("Shape", "Size"), ops.ShapeOnly()),
    **dict.fromkeys(_QUANTIZERS, Opaque(Reason.QUANTIZER)),
}

BEFORE_OPSET_7 = {"BatchNormalization", "Conv", "ConvTranspose", *_NONLINEAR}
"""The only rows used before opset 7, where broadcasting and several attributes differed."""
