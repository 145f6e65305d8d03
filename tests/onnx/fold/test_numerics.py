"""Folds that are exact in algebra, and wrong in floating point, must not be made."""

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from tests.onnx.builder import Builder, feed_for, fold, kinds


def centred_on(model, mean):
    return {"x": feed_for(model)["x"] + np.float32(mean)}


def subtracted(b, mean):
    return b.Div(b.Sub(b.x, b.floats(np.full(4, mean))), b.floats([1, 2, 3, 4]))


def normalised(b, mean):
    return b.BatchNormalization(b.x, *map(b.floats, ([1, 2, 3, 4], [0] * 4, [mean] * 4, [1] * 4)))


@pytest.mark.parametrize("centre", [subtracted, normalised])
@pytest.mark.parametrize(("mean", "operators"), [(3, 1), (1e6, 2)])
def test_a_large_mean_is_subtracted_before_a_layer_sums_over_it(centre, mean, operators):
    b = Builder((3, 4))
    model = b.model(b.Gemm(centre(b, mean), b.normal(4, 2)))
    result = fold(model, centred_on(model, mean))
    assert len(result.model.graph.node) == operators


def test_a_chain_that_subtracts_a_large_mean_is_not_respelled_as_mul_and_add():
    b = Builder((3, 4))
    model = b.model(b.Tanh(b.bn(subtracted(b, 1e6))))
    assert kinds(fold(model, centred_on(model, 1e6)).model) == {
        "Add": 1,
        "BatchNormalization": 1,
        "Tanh": 1,
    }


@pytest.mark.parametrize(
    ("deviation", "reasons"), [(1, []), (1e5, ["out-of-range"]), (1e-7, ["out-of-range"])]
)
def test_a_cast_to_float16_does_not_get_values_that_it_cannot_hold(deviation, reasons):
    b = Builder((3, 4))
    statistics = map(b.floats, ([deviation**0.5] * 4, [0] * 4, [0] * 4, [deviation**2] * 4))
    narrow = b.Cast(b.BatchNormalization(b.x, *statistics, epsilon=1e-30), to=TensorProto.FLOAT16)
    weight = b.normal(4, 2).astype(np.float16)
    model = b.model(b.Cast(b.Gemm(narrow, weight), to=TensorProto.FLOAT))
    result = fold(model, {"x": feed_for(model)["x"] * np.float32(deviation)}, tolerance=1e-2)
    assert [kept.reason for kept in result.report.kept] == reasons


def test_a_float64_leftover_is_no_conv_since_none_would_run():
    b = Builder(dtype=np.float64)
    assert kinds(bnfold.fold(b.model(b.bn(b.x)), leftover="conv", bench=False).model) == {
        "Mul": 1,
        "Add": 1,
    }


def test_a_large_shift_is_not_cancelled_in_a_sum():
    b = Builder()
    stream = b.conv(b.x)
    norm = b.BatchNormalization(
        stream, *map(b.floats, ([1e-4, 1, 1, 1], [2, 0, 0, 0], [0] * 4, [1] * 4))
    )
    result = fold(b.model(b.Tanh(b.Add(stream, b.conv(b.Relu(norm))))))
    assert len(result.report.kept) == 1


def test_a_scale_near_zero_in_one_norm_does_not_excuse_a_large_shift_in_the_next():
    b = Builder()
    shared = b.conv(b.x)
    twice = b.bn(b.bn(shared, gamma=[1e-4, 1, 1, 1]))
    assert len(fold(b.model(b.Tanh(twice), b.Tanh(b.conv(shared)))).report.kept) == 1


def shifted_forward(b, faint):
    return b.Add(b.Add(b.Tanh(b.x), b.floats([[[3]], [[1]], [[2]], [[1]]])), faint)


def shifted_backward(b, faint):
    total = b.Add(b.Relu(b.conv(b.x)), faint)
    return b.bn(total, gamma=[1, 2, 1, 2])


@pytest.mark.parametrize("shifted", [shifted_forward, shifted_backward])
@pytest.mark.parametrize(("size", "removed"), [(1, 1), (1e-5, 0)])
def test_a_shift_is_not_added_to_a_faint_channel_that_a_layer_amplifies(shifted, size, removed):
    b = Builder()
    sizes = b.floats([size, 1, 1, 1]).reshape(4, 1, 1)
    faint = b.Conv(b.x, b.normal(4, 4, 1, 1) * sizes[:, None])
    amplified = b.Conv(faint, b.normal(4, 4, 1, 1) / sizes)
    model = b.model(b.Tanh(shifted(b, faint)), b.Tanh(amplified))
    assert len(fold(model, merge=False).report.folded) == removed
