"""Folds into each kind of layer, backward and forward."""

import itertools

import numpy as np
import pytest

from tests.onnx.builder import Builder, fold, kinds


def methods(result):
    return [layer.method for layer in result.report.folded]


@pytest.mark.parametrize("spatial", [1, 2, 3])
@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("bias", [True, False])
def test_conv_takes_the_norm_on_either_side(spatial, group, bias):
    b = Builder((2, 4, *[6] * spatial))
    x = b.conv(
        b.bn(b.Tanh(b.x)), kernel=[2] * spatial, group=group, bias=bias, dilations=[2] * spatial
    )
    result = fold(b.model(b.bn(x)))
    assert sorted(methods(result)) == ["backward", "forward"]
    assert kinds(result.model) == {"Tanh": 1, "Conv": 1}


@pytest.mark.parametrize("group", [1, 2])
def test_conv_transpose_keeps_its_inputs_first(group):
    b = Builder()
    x = b.ConvTranspose(b.x, b.normal(4, 6 // group, 3, 3), group=group, strides=[2, 2])
    assert kinds(fold(b.model(b.bn(x, 6))).model) == {"ConvTranspose": 1}


@pytest.mark.parametrize(
    ("trans_a", "trans_b", "beta"), list(itertools.product([0, 1], [0, 1], [0.0, 0.5, 1.0]))
)
@pytest.mark.parametrize("bias_shape", [None, (), (5,), (1, 5), (3, 1), (3, 5)])
def test_gemm_with_every_attribute(trans_a, trans_b, beta, bias_shape):
    b = Builder((4, 3) if trans_a else (3, 4))
    operands = [
        b.normal(5, 4) if trans_b else b.normal(4, 5),
        *([] if bias_shape is None else [b.normal(*bias_shape)]),
    ]
    x = b.Gemm(b.x, *operands, transA=trans_a, transB=trans_b, alpha=1.5, beta=beta)
    assert kinds(fold(b.model(b.bn(x, 5))).model) == {"Gemm": 1}


def test_a_transposed_gemm_reads_the_other_axis():
    b = Builder((4, 4))
    result = fold(b.model(b.Gemm(b.bn(b.x), b.normal(4, 4), transA=1)))
    assert [kept.reason for kept in result.report.kept] == ["other-axis"]


@pytest.mark.parametrize("with_add", [True, False])
def test_matmul_gets_a_bias(with_add):
    b = Builder((3, 4))
    x = b.MatMul(b.x, b.normal(4, 4))
    x = b.Add(b.normal(4), x) if with_add else x
    assert kinds(fold(b.model(b.bn(x))).model) == {"MatMul": 1, "Add": 1}


def test_a_weight_on_the_left_of_a_matmul_mixes_channels():
    b = Builder((2, 4, 4))
    assert methods(fold(b.model(b.bn(b.MatMul(b.normal(4, 4), b.x))))) == ["backward"]


def test_the_worked_example():
    b = Builder((4, 1))
    x = b.Gemm(b.x, b.floats([[1]]))
    model = b.model(b.BatchNormalization(x, *(b.floats([n]) for n in (2, 1, 4, 5)), epsilon=1e-12))
    weight, bias = (
        np.frombuffer(t.raw_data, np.float32) for t in fold(model).model.graph.initializer
    )
    np.testing.assert_allclose(
        weight * [1, 3, 5, 7] + bias, [-1.683, 0.106, 1.894, 3.683], atol=5e-4
    )


def test_shared_weights_are_copied_and_the_other_reader_keeps_its_own():
    b = Builder()
    weight = b.constant(b.normal(4, 4, 1, 1))
    result = fold(
        b.model(
            b.bn(b.Conv(b.x, weight)), b.bn(b.Conv(b.Tanh(b.x), weight)), b.Conv(b.Sin(b.x), weight)
        )
    )
    assert result.report.batch_norms.after == 0
    assert weight in {tensor.name for tensor in result.model.graph.initializer}


def test_subnormal_weights_are_flushed():
    b = Builder()
    result = fold(b.model(b.bn(b.conv(b.x), gamma=[1e-39, 1, 1, 1])))
    (stored,) = (tensor for tensor in result.model.graph.initializer if len(tensor.dims) == 4)
    weight = np.frombuffer(stored.raw_data, np.float32)
    assert not weight[:4].any()
    assert weight[4:].all()
