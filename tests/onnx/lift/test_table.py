"""Every row of the operator table, and what it does to a fold."""

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.onnx.lift.table import RULES
from tests.onnx.builder import GATES, Builder, fold, ints, kinds

# A BatchNorm after the operator is tried with each: the signs of its γ, and whether it shifts.
NORMS = {"positive scale": (1, False), "signed scale": (-1, False), "scale and shift": (1, True)}
# For each of those in turn, the reason that it stays. None: it folds.
LINEAR = None, None, None
RECTIFIER = None, "negative-scale", "nonlinear"
MAXIMUM = None, "negative-scale", None
QUANTIZED = ("quantized",) * 3


def other(b):
    return b.conv(b.Tanh(b.x))


def unary(kind, *arguments, **attributes):
    return lambda b, x: getattr(b, kind)(x, *arguments, **attributes)


def by_constant(kind):
    return lambda b, x: getattr(b, kind)(x, b.floats([[[0.5]], [[-2]], [[3]], [[1.5]]]))


def of_two(kind):
    return lambda b, x: getattr(b, kind)(x, other(b))


def also_read_by(kind, *arguments, **attributes):
    """The operator is a second reader of the value that the fold changes."""

    def build(b, x):
        result = getattr(b, kind)(x, *arguments, **attributes)
        b.more_outputs = [
            b.Cast(result if isinstance(result, str) else result[0], to=onnx.TensorProto.FLOAT)
        ]
        return x

    return build


def split(b, x):
    first, second = b.Split(x, ints(1, 3), axis=1, outputs=2)
    return b.Concat(second, first, axis=1)


def feeding(kind):
    """A recurrent layer also reads the value that the fold changes, and undoes the change."""

    def build(b, x):
        steps, weights = (
            b.Transpose(b.ReduceMean(x, ints(3), keepdims=0), perm=[2, 0, 1]),
            (1, 4 * GATES[kind], 4),
        )
        b.more_outputs = [
            getattr(b, kind)(steps, b.normal(*weights), b.normal(*weights), hidden_size=4)
        ]
        return x

    return build


# Each gets a Conv's output, and gives a tensor with four channels.
ROWS = {
    "BatchNormalization": (LINEAR, lambda b, x: b.bn(b.Tanh(x), name="earlier")),
    "Conv": (LINEAR, lambda b, x: b.conv(b.Tanh(x), kernel=(3, 3), group=2, pads=[1] * 4)),
    "ConvTranspose": (
        LINEAR,
        lambda b, x: b.ConvTranspose(b.Tanh(x), b.normal(4, 2, 2, 2), group=2, strides=[2, 2]),
    ),
    "Gemm": (
        LINEAR,
        lambda b, x: b.Gemm(
            b.Flatten(x), b.normal(4, 144), b.normal(4), transB=1, alpha=0.5, beta=2.0
        ),
    ),
    "MatMul": (LINEAR, lambda b, x: b.MatMul(b.Flatten(x), b.normal(144, 4))),
    **{kind: (LINEAR, by_constant(kind)) for kind in ("Add", "Sub", "Mul", "Div")},
    **{f"{kind} of two": (LINEAR, of_two(kind)) for kind in ("Add", "Sub", "Sum", "Mean")},
    **{f"{kind} of two": (("nonlinear",) * 3, of_two(kind)) for kind in ("Mul", "Div")},
    "Concat": (LINEAR, lambda b, x: b.Concat(x, other(b), axis=2)),
    "Split": (LINEAR, split),
    **{kind: (LINEAR, unary(kind)) for kind in ("Identity", "Dropout", "GlobalAveragePool")},
    "Cast": (
        LINEAR,
        lambda b, x: b.Cast(b.Cast(x, to=onnx.TensorProto.DOUBLE), to=onnx.TensorProto.FLOAT),
    ),
    "CastLike": (LINEAR, unary("CastLike", np.float32([0]))),
    **{kind: (RECTIFIER, unary(kind)) for kind in ("Relu", "LeakyRelu", "Abs")},
    "PRelu": (RECTIFIER, by_constant("PRelu")),
    "Clip": (RECTIFIER, unary("Clip", np.float32(0))),
    "MaxPool": (MAXIMUM, unary("MaxPool", kernel_shape=[2, 2])),
    "GlobalMaxPool": (MAXIMUM, unary("GlobalMaxPool")),
    "AveragePool": (LINEAR, unary("AveragePool", kernel_shape=[2, 2])),
    "ReduceMean": (LINEAR, unary("ReduceMean", ints(2))),
    "ReduceSum": ((None, None, "no-rule"), unary("ReduceSum", ints(2))),
    **{kind: (MAXIMUM, unary(kind, ints(2), keepdims=0)) for kind in ("ReduceMax", "ReduceMin")},
    "Pad": ((None, None, "zero-padding"), unary("Pad", ints(0, 0, 1, 1, 0, 0, 1, 1))),
    "Resize": (LINEAR, unary("Resize", "", np.float32([1, 1, 2, 2]), mode="linear")),
    "Upsample": (LINEAR, unary("Upsample", np.float32([1, 1, 2, 2]))),
    "Transpose": (LINEAR, unary("Transpose", perm=[2, 1, 3, 0])),
    "Reshape": (LINEAR, unary("Reshape", ints(2, 4, 36))),
    "Flatten": (LINEAR, lambda b, x: b.Flatten(b.GlobalAveragePool(x))),
    "Squeeze": (LINEAR, lambda b, x: b.Squeeze(b.GlobalAveragePool(x), ints(2))),
    "Unsqueeze": (LINEAR, unary("Unsqueeze", ints(2))),
    "Slice": (LINEAR, unary("Slice", ints(3), ints(-9), ints(1), ints(-1))),
    "Gather": (LINEAR, unary("Gather", ints(2, 0, 3, 1), axis=1)),
    "Gather from a table": (
        LINEAR,
        lambda b, x: b.Gather(b.normal(144, 4), b.ArgMax(b.Flatten(x), axis=1, keepdims=0)),
    ),
    **{kind: (LINEAR, feeding(kind)) for kind in GATES},
    **{
        f"DepthToSpace {mode}": (
            LINEAR,
            lambda b, x, m=mode: b.DepthToSpace(b.conv(x, gives=16), blocksize=2, mode=m),
        )
        for mode in ("DCR", "CRD")
    },
    "SpaceToDepth": (
        LINEAR,
        lambda b, x: b.DepthToSpace(b.SpaceToDepth(x, blocksize=3), blocksize=3),
    ),
    **{kind: (LINEAR, also_read_by(kind)) for kind in ("Shape", "Size")},
    "QuantizeLinear": (QUANTIZED, also_read_by("QuantizeLinear", np.float32(0.1))),
    "DynamicQuantizeLinear": (QUANTIZED, also_read_by("DynamicQuantizeLinear", outputs=3)),
    "DequantizeLinear": (
        QUANTIZED,
        lambda b, x: b.DequantizeLinear(b.Cast(x, to=3), np.float32(0.1)),
    ),
}

NONLINEAR = """
    Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Attention Ceil Celu Cos Cosh Elu Equal Erf Exp
    Expm1 Floor Gelu GlobalLpPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish
    Hardmax InstanceNormalization LRN LayerNormalization Less LessOrEqual Log Log1p LogSoftmax
    LpNormalization LpPool Max MeanVarianceNormalization Min Mish Mod NonMaxSuppression NonZero Pow
    RMSNormalization Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd
    ReduceSumSquare Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan
    Tanh ThresholdedRelu TopK
""".split()  # noqa: SIM905


def test_every_row_has_a_case():
    assert {case.split()[0] for case in (*ROWS, *NONLINEAR)} == RULES.keys()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("case", ROWS)
def test_what_folds_back_through_an_operator(case, norm):
    kind, (reasons, build), (sign, shifts) = case.split()[0], ROWS[case], NORMS[norm]
    # The batch is dynamic, or a Shape would be a constant and need no rule.
    b = Builder(("n" if kind == "Shape" else 2, 4, 6, 6), opset=9 if kind == "Upsample" else 18)
    b.more_outputs = []
    gamma, beta, mean, variance = b.statistics(gamma=[0.5, 3 * sign, 2, 1.5])
    result = b.BatchNormalization(
        build(b, b.conv(b.x)), gamma, shifts * beta, shifts * mean, variance
    )
    model = b.model(result, *b.more_outputs)
    assert kinds(model)[kind]

    folded = fold(model)  # which also compares the numbers
    expected = dict(zip(NORMS, reasons, strict=True))[norm]
    assert kinds(folded.model)["BatchNormalization"] == (
        1 if expected or kind == "BatchNormalization" else 0
    )
    if expected:
        [kept] = folded.report.kept
        assert kept.reason == expected and kept.blocker.startswith(kind)


@pytest.mark.parametrize("kind", NONLINEAR)
def test_a_nonlinear_operator_stops_even_a_positive_scale(kind):
    """The rule reads no attribute and no other input, so the node gets the fewest inputs."""
    b = Builder(opset=onnx.defs.onnx_opset_version())
    scaled = b.BatchNormalization(b.x, *map(b.floats, ([2] * 4, [0] * 4, [0] * 4, [1] * 4)))
    others = [b.x] * (onnx.defs.get_schema(kind).min_input - 1 if onnx.defs.has(kind) else 0)
    model = b.model(b.conv(getattr(b, kind)(scaled, *others, name="operator")))
    result = bnfold.fold(model, verify=False)
    assert [(kept.reason, kept.blocker) for kept in result.report.kept] == [
        ("nonlinear", "operator")
    ]
    assert result.model == model
