"""Folds into quantized weights: the steps change, and the trained integers at most change sign."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, numpy_helper

import bnfold
from tests.onnx.builder import Builder, feed_for, fold, ints, kinds, run

UNSIGNED = {"low": 0, "high": 255, "dtype": np.uint8}
SIGNS = np.array([1, -1, 1, -1]).reshape(4, 1, 1, 1)


def conv(b, **weight):
    return b.Conv(b.x, b.dequantized(4, 4, 3, 3, **weight))


def rounded_on_load(b, clip=None, dtype=np.int8):
    """Half of its weights lie on a tie between two levels."""
    steps = b.floats([0.01, 0.02, 0.03, 0.07])
    weight = b.floats(b.rng.integers(-40, 40, (4, 4, 3, 3)) / 2) * steps.reshape(4, 1, 1, 1)
    grid = (
        b.constant(steps),
        b.Cast(
            np.zeros(4, np.int32), to=TensorProto.INT8 if dtype is np.int8 else TensorProto.INT16
        ),
    )
    levels = b.QuantizeLinear(weight, *grid, axis=0)
    return b.DequantizeLinear(b.Clip(levels, *map(dtype, clip)) if clip else levels, *grid, axis=0)


def fused_for_training(b):
    """PyTorch's fused modules scale the weight by γ/σ before rounding, and undo that after."""
    gamma, beta, mean, variance = b.statistics()
    factor = gamma / np.sqrt(variance + np.float32(1e-5))
    y = b.Add(b.Div(conv(b, axis=None, low=-128), factor.reshape(4, 1, 1)), b.normal(4, 1, 1))
    return b.BatchNormalization(y, gamma, beta, mean, variance)


def shared(b):
    weight = b.dequantized(4, 4, 1, 1)
    return b.Mul(
        b.bn(b.Conv(b.x, weight)), b.Add(b.Tanh(b.Conv(b.x, weight)), b.bn(b.Conv(b.x, weight)))
    )


def in_a_branch(b):
    weight = b.dequantized(4, 4, 1, 1)
    branches = {
        name: b.body(lambda: b.bn(b.Conv(b.x, weight))) for name in ("then_branch", "else_branch")
    }
    return b.If(np.array(True), **branches)


def channels_last(b, y):
    return b.bn(b.Transpose(y, perm=[0, 3, 1, 2]))


FOLDS = {
    "signed": lambda b: b.bn(conv(b)),
    "the whole range, positive": lambda b: b.bn(conv(b, low=-128), gamma=[1, 2, 3, 4]),
    "unsigned, symmetric": lambda b: b.bn(conv(b, **UNSIGNED | {"low": 1, "zero": 128})),
    "zero points": lambda b: b.bn(conv(b, **UNSIGNED, zero=[0, 90, 200, 255])),
    "16 bits": lambda b: b.bn(b.Conv(b.x, rounded_on_load(b, dtype=np.int16))),
    "rounded on load": lambda b: b.bn(b.Conv(b.x, rounded_on_load(b))),
    "clipped": lambda b: b.bn(b.Conv(b.x, rounded_on_load(b, (-7, 7)))),
    "a silent channel": lambda b: b.bn(conv(b, low=-128), gamma=[0, 1, 1e-40, 2]),
    "transposed convolution": lambda b: b.bn(
        b.ConvTranspose(b.x, b.dequantized(4, 4, 2, 2, axis=1))
    ),
    "depthwise transposed": lambda b: b.bn(
        b.ConvTranspose(b.x, b.dequantized(4, 1, 2, 2), group=4)
    ),
    "product": lambda b: channels_last(b, b.MatMul(b.x, b.dequantized(6, 4, axis=1))),
    "behind a Transpose": lambda b: channels_last(
        b, b.MatMul(b.x, b.Transpose(b.dequantized(4, 6)))
    ),
    "behind a Cast": lambda b: b.bn(
        b.Conv(b.x, b.Cast(b.dequantized(4, 4, 1, 1), to=TensorProto.FLOAT))
    ),
    "Gemm": lambda b: b.bn(
        b.Gemm(b.Flatten(b.x), b.dequantized(4, 144), b.normal(4), transB=1, alpha=2.0, beta=0.5)
    ),
    "across a pool": lambda b: b.bn(b.GlobalAveragePool(conv(b))),
    "arithmetic, per tensor": lambda b: b.Add(
        b.Mul(conv(b, axis=None), b.floats(-3)), b.normal(4, 1, 1)
    ),
    "arithmetic, along the input": lambda b: b.Mul(conv(b, axis=1), b.floats(-3)),
    "fused for training": fused_for_training,
    "shared": shared,
    "in a branch": in_a_branch,
}


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def grids(model):
    """The stored operands of each DequantizeLinear."""
    values = stored(model)
    return [
        [values.get(name) for name in node.input]
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
    ]


@pytest.mark.parametrize("name", FOLDS)
def test_folds_and_stays_quantized(name):
    b = Builder(opset=21)
    model = b.model(FOLDS[name](b))
    result = fold(model, tolerance=2e-6)
    assert result.report.folded and not result.report.kept
    assert kinds(result.model)["DequantizeLinear"] >= kinds(model)["DequantizeLinear"]
    assert kinds(result.model)["Clip"] == kinds(model)["Clip"]
    assert all((steps > 0).all() for _, steps, _ in grids(result.model))
    assert not [
        array
        for array in stored(result.model).values()
        if array.dtype.kind == "f" and array.size > 4
    ]
    assert bnfold.fold(result.model, verify=False).model == result.model


def test_the_integers_are_the_trained_ones_and_stay_symmetric():
    b = Builder()
    model = b.model(b.bn(conv(b)))
    ((before, _, _),), ((after, _, zeros),) = grids(model), grids(fold(model).model)
    assert (after == SIGNS * before).all() and not zeros.any()


def test_a_fused_training_module_counts_as_one_batch_norm():
    b = Builder()
    assert fold(b.model(fused_for_training(b))).report.batch_norms.before == 1


def blocked(b):
    steps = b.floats(np.full((4, 2, 1, 1), 0.01))
    return b.DequantizeLinear(np.ones((4, 4, 1, 1), np.int8), steps, axis=1, block_size=2)


def eight_bit_float(b):
    return b.DequantizeLinear(
        b.Cast(b.normal(4, 4, 1, 1), to=TensorProto.FLOAT8E4M3FN), b.floats(0.1)
    )


def half_steps(b):
    steps = np.array([0.01, 0.02, 0.03, 0.07], np.float16)
    return b.Cast(
        b.DequantizeLinear(np.ones((4, 4, 1, 1), np.int8), steps, axis=0), to=TensorProto.FLOAT
    )


def runtime_quantizers(b):
    """quantize_static writes these for 4 and 16 bits before opset 21."""
    y = b.bn(b.Conv(b.rounded(b.x), b.dequantized(4, 4, 3, 3)))
    for node in b.nodes[:3]:
        node.domain = "com.microsoft"
    return y


STAYS = {
    "does not handle": runtime_quantizers,
    "narrower type": lambda b: b.bn(b.Conv(b.x, half_steps(b))),
    "mirror out of range": lambda b: b.bn(conv(b, low=-128)),
    "would mirror": lambda b: b.bn(b.Conv(b.x, rounded_on_load(b, (-8, 7)))),
    "per tensor": lambda b: b.bn(conv(b, axis=None)),
    "another axis": lambda b: b.bn(conv(b, axis=1)),
    "only one factor": lambda b: b.bn(
        b.ConvTranspose(b.x, b.dequantized(4, 2, 2, 2, axis=1), group=2)
    ),
    "blocked scales": lambda b: b.bn(b.Conv(b.x, blocked(b))),
    "type or form": lambda b: b.bn(b.Conv(b.x, eight_bit_float(b))),
    "is a quantizer": lambda b: b.bn(b.rounded(conv(b))),
    "of its own": lambda b: b.BatchNormalization(
        b.conv(b.x), b.dequantized(4, axis=None), *b.statistics()[1:]
    ),
    "at its input": lambda b: b.Conv(b.bn(b.x), b.dequantized(4, 4, 1, 1)),
    "int32": lambda b: b.bn(
        b.Conv(b.rounded(b.x), b.dequantized(4, 4, 3, 3)), gamma=[1, 1e-7, 1, 1]
    ),
}


@pytest.mark.parametrize("words", STAYS)
def test_stays_and_says_why(words):
    b = Builder(opset=21)
    model = b.model(STAYS[words](b))
    result = bnfold.fold(model, verify=False)
    (kept,) = result.report.kept
    assert (kept.reason, result.model) == ("quantized", model)
    assert words in kept.detail


def with_int32_bias(b, step=0.03):
    weight = b.dequantized(4, 4, 3, 3)
    steps = b.floats(step) * numpy_helper.to_array(b.initializers[-2])
    bias = b.DequantizeLinear(
        np.array([900, -4000, 20, 0], np.int32), steps, np.zeros(4, np.int32), axis=0
    )
    return b.Conv(b.rounded(b.x, step), weight, bias)


def test_an_int32_bias_keeps_the_step_of_input_times_weight():
    b = Builder()
    (_, input_step, _), (_, weight_steps, _), (bias, bias_steps, _) = grids(
        fold(b.model(b.bn(with_int32_bias(b)))).model
    )
    assert bias.dtype == np.int32
    np.testing.assert_allclose(bias_steps, input_step * weight_steps, rtol=3e-7)


def assert_same_in_integers(model):
    """ONNX Runtime's optimiser picks the integer kernels."""
    feed = feed_for(model)
    (actual,) = ort.InferenceSession(
        bnfold.fold(model, verify=False).model.SerializeToString()
    ).run(None, feed)
    assert abs(run(model, feed)[0] - actual).max() < 0.031  # one level


def faint_channel(b, x, gamma):
    return b.model(
        b.rounded(
            b.bn(b.Conv(x, b.dequantized(4, 4, 3, 3, low=-63, high=63)), gamma=[1, gamma, 1, 1])
        )
    )


@pytest.mark.parametrize("gamma", [1e-3, 1e-5, 1e-7, 1e-9, 1e-14, 1e-30])
def test_a_faint_channel_keeps_its_bias_when_the_runtime_computes_in_integers(gamma):
    b = Builder()
    assert_same_in_integers(faint_channel(b, b.rounded(b.x), gamma))


@pytest.mark.parametrize(
    "move",
    [
        lambda b, x: b.MaxPool(x, kernel_shape=[2, 2]),
        lambda b, x: b.Transpose(b.Reshape(x, ints(2, 4, 4, 9)), perm=[0, 1, 3, 2]),
        lambda b, x: b.Pad(x, ints(0, 0, 1, 1, 0, 0, 1, 1)),
    ],
)
def test_a_faint_channel_keeps_its_bias_when_the_quantizer_is_further_back(move):
    b = Builder()
    assert_same_in_integers(faint_channel(b, move(b, b.rounded(b.x)), 1e-7))


def test_steps_along_the_input_are_kept_from_the_integer_kernels():
    b = Builder()
    layer = b.Conv(b.rounded(b.x), b.dequantized(4, 4, 3, 3, axis=1))
    assert_same_in_integers(b.model(b.rounded(b.Mul(layer, b.floats(0.5)))))


def test_an_int32_bias_whose_step_holds_beta_is_kept_from_the_integer_kernels():
    b = Builder((3, 4))
    weight = b.dequantized(4, 4, low=-63, high=63)
    steps = np.float32(0.03 * 0.5) * numpy_helper.to_array(b.initializers[-2])
    bias = b.DequantizeLinear(np.array([900, -4000, 20, 0], np.int32), steps, axis=0)
    assert_same_in_integers(b.model(b.bn(b.Gemm(b.rounded(b.x), weight, bias, transB=1, beta=0.5))))


@pytest.mark.parametrize(
    ("opset", "levels"),
    [
        (
            11,
            lambda b, q: b.Cast(
                b.Clip(b.floats(q), b.floats(-7), b.floats(7)), to=TensorProto.INT8
            ),
        ),
        (
            21,
            lambda b, q: b.Cast(
                b.Clip(q.astype(np.int32), np.int32(-7), np.int32(7)), to=TensorProto.INT16
            ),
        ),
        (
            21,
            lambda b, q: b.Cast(
                b.Clip(q.astype(np.int8), np.int8(-7), np.int8(7)), to=TensorProto.UINT8
            ),
        ),
    ],
)
def test_a_clip_in_another_type_is_not_put_on_the_new_levels(opset, levels):
    b = Builder(opset=opset)
    weight = b.DequantizeLinear(levels(b, b.rng.integers(-9, 9, (4, 4, 1, 1))), b.floats(0.1))
    assert fold(b.model(b.Mul(b.Conv(b.x, weight), b.floats(2)))).report.folded


def test_a_clip_does_not_move_a_silenced_channel_off_its_zero_point():
    b = Builder()
    assert not fold(
        b.model(b.bn(b.Conv(b.x, rounded_on_load(b, (1, 15))), gamma=[1, 0, 1, 1]))
    ).report.kept


def test_the_float16_step_of_a_bias_never_becomes_zero():
    b = Builder(opset=21, dtype=np.float16)
    model = b.model(b.Mul(with_int32_bias(b, step=1e-4), b.floats(0.03)))
    assert all((steps > 0).all() for _, steps, _ in grids(fold(model, tolerance=1e-2).model))


def test_an_int32_bias_along_another_axis_stays():
    b = Builder((4, 4))
    bias = b.DequantizeLinear(np.array([900, -4000, 20, 0], np.int32), b.floats([1e-4] * 4), axis=0)
    (kept,) = fold(b.model(b.bn(b.Transpose(b.Gemm(b.dequantized(4, 4), b.x, bias))))).report.kept
    assert kept.reason == "quantized"


def test_quantized_branches_are_not_merged():
    b = Builder()
    result = fold(b.model(b.Add(b.bn(b.Conv(b.x, b.dequantized(4, 4, 1, 1))), b.bn(b.conv(b.x)))))
    assert (result.report.merged, result.report.kept) == ((), ())
