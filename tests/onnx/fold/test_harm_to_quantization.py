"""Folds that are exact in floats are not made where they would spoil a quantized model."""

import numpy as np
import onnxruntime as ort
import pytest

import bnfold
from tests.onnx.builder import Builder, feed_for, fold, ints, kinds, run

UNLIKE = np.geomspace(0.05, 50, 16)


def served(model, feed):
    """The first output, with ONNX Runtime's optimiser on."""
    return ort.InferenceSession(model.SerializeToString()).run(None, feed)[0]


def test_a_layer_is_not_left_between_quantizers():
    """One channel is dead, so its folded weights would dwarf the others'."""
    b = Builder((8, 4))
    x = b.rounded(b.Mul(b.x, b.floats([0, 1, 1, 1])))
    statistics = map(b.floats, ([1] * 4, [0] * 4, [0] * 4, [0, 1, 1, 1]))
    model = b.model(b.rounded(b.Gemm(b.BatchNormalization(x, *statistics), b.normal(4, 4))))
    result = bnfold.fold(model, bench=False)
    feed = feed_for(model)
    np.testing.assert_allclose(served(result.model, feed), run(model, feed)[0], atol=0.031)
    (kept,) = result.report.kept
    assert kept.reason == "quantized" and "between two quantizers" in kept.detail


RUNS = {
    "backward": lambda b, x: b.bn(b.conv(x)),
    "before a rectifier": lambda b, x: b.Relu(b.bn(b.conv(b.MaxPool(x, kernel_shape=[2, 2])))),
    "only a shift": lambda b, x: b.Add(b.conv(x), b.normal(4, 1, 1)),
    "branches": lambda b, x: b.Add(b.conv(x), b.conv(x)),
    "with the input": lambda b, x: b.Add(b.conv(x), x),
    "in series": lambda b, x: b.conv(b.conv(x)),
    "padded": lambda b, x: b.conv(b.Pad(x, ints(0, 0, 1, 1, 0, 0, 1, 1)), kernel=(3, 3)),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_linear_run_between_quantizers_is_unchanged(name):
    b = Builder()
    model = b.model(b.rounded(RUNS[name](b, b.rounded(b.x))))
    assert bnfold.fold(model, verify=False).model == model


NOT_BETWEEN = {
    "float input": lambda b: b.rounded(b.bn(b.conv(b.x))),
    "float output": lambda b: b.bn(b.conv(b.rounded(b.x))),
    "a curve follows": lambda b: b.rounded(b.Tanh(b.bn(b.conv(b.rounded(b.x))))),
    "a residual follows": lambda b: b.rounded(b.Add(b.bn(b.conv(b.rounded(b.x))), b.Tanh(b.x))),
}


@pytest.mark.parametrize("name", NOT_BETWEEN)
def test_a_layer_with_a_float_side_takes_its_fold(name):
    b = Builder()
    assert not bnfold.fold(b.model(NOT_BETWEEN[name](b)), verify=False).report.kept


def test_a_leftover_between_quantizers_is_not_written_as_a_conv():
    b = Builder()
    model = b.model(b.rounded(b.bn(b.rounded(b.x))))
    left = kinds(bnfold.fold(model, leftover="conv", verify=False).model)
    assert (left["Conv"], left["Mul"], left["BatchNormalization"]) == (0, 1, 0)


def with_int32_bias(b, step):
    steps = b.floats([step] * 2)
    weight = b.DequantizeLinear(np.eye(2, dtype=np.int8), b.floats([1, 1]), axis=0)
    return b.Gemm(b.x, weight, b.DequantizeLinear(np.zeros(2, np.int32), steps, axis=0), transB=1)


@pytest.mark.parametrize("is_written_out", [False, True])
@pytest.mark.parametrize(("step", "folds"), [(4, False), (0.07, False), (0.007, True)])
def test_an_int32_bias_is_rounded_only_by_a_little(step, folds, is_written_out):
    b = Builder((16, 2))
    y = with_int32_bias(b, step)
    shift = b.floats([-0.45, 0.45])
    if is_written_out:
        y = b.Add(b.Mul(y, b.floats([1, 1.1])), shift)
    else:
        y = b.BatchNormalization(y, b.floats([1, 1.1]), shift, b.floats([0, 0]), b.floats([1, 1]))
    model = b.model(y)
    result = bnfold.fold(model, verify=False)
    assert result.report.batch_norms.after == (0 if folds else 1)
    feed = feed_for(model)
    np.testing.assert_allclose(run(result.model, feed)[0], run(model, feed)[0], atol=0.011)


def batch_norm(b, x, deviations):
    ones = np.ones(len(deviations))
    return b.BatchNormalization(x, *map(b.floats, (ones, 0 * ones, deviations, deviations**2)))


NORMALISERS = {
    "Div": lambda b, x, ranges: b.Div(x, b.floats(ranges)),
    "Sub and Mul": lambda b, x, ranges: b.Mul(b.Sub(x, b.floats(ranges)), b.floats(1 / ranges)),
    "BatchNorm": batch_norm,
    "after a clip": lambda b, x, ranges: batch_norm(b, b.Clip(x, *b.floats([-9, 9])), ranges),
}


@pytest.mark.parametrize("name", NORMALISERS)
def test_raw_inputs_of_unlike_ranges_stay_normalised(name):
    b = Builder((8, 16))
    model = b.model(b.Gemm(NORMALISERS[name](b, b.x, UNLIKE), b.normal(16, 4), b.normal(4)))
    result = bnfold.fold(model, verify=False)
    assert result.model == model
    assert [kept.reason for kept in result.report.kept] == ["unlike-ranges"]


@pytest.mark.parametrize("name", NORMALISERS)
def test_like_ranges_and_inner_tensors_fold(name):
    b = Builder((8, 16))
    first = b.Gemm(NORMALISERS[name](b, b.x, np.linspace(40, 70, 16)), b.normal(16, 16))
    second = b.Gemm(NORMALISERS[name](b, b.Tanh(first), UNLIKE), b.normal(16, 4))
    assert kinds(fold(b.model(second)).model).keys() <= {"Gemm", "Tanh", "Clip"}
